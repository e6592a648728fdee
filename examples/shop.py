"""What inventory.py and inventory_cvxpy.py share: the history, the demand model and the costs."""

import argparse
import sys
import time

import numpy as np
import pandas as pd

import bpsp_opt as bp


def simulated_sales():
    print("No table given: these sales are simulated.")
    rng = np.random.default_rng(0)
    sales = rng.negative_binomial(5, 5 / (5 + rng.lognormal(2, 1, 40)), (60, 40))
    return pd.DataFrame(sales, pd.date_range("2025-01-01", periods=60), [f"product {i}" for i in range(40)])


def read_sales(path):
    table = pd.read_csv(path, index_col=0, skipinitialspace=True)
    if "is_closed" in table:  # the public YAZ table: calendar and weather first, and zeros on closed days
        table = table.loc[:, "calamari":].mask(table["is_closed"] == 1)
    return bp.tidy_history(table)


def demand_model(sales):
    """Each product has its own level, pulled towards the others' as far as the data warrant."""
    model = bp.Model()
    typical = model.latent("typical", bp.Normal(0, 3))
    spread = model.latent("spread", bp.HalfNormal(2))
    level = model.latent("level", bp.Normal(typical, spread), labels=sales.columns)
    demand = bp.NegativeBinomial(np.exp(level), model.latent("dispersion", bp.LogNormal(1, 1)))
    model.observe("sales", demand, sales)
    model.predict("demand", demand)
    return model


def costs(sales):
    """Made-up prices, and a budget a quarter above the cost of average demand."""
    price = pd.Series(1.0 + np.arange(sales.shape[1]) % 7, sales.columns)
    return {
        "price": price,
        "overage": 0.25 * price,
        "shortage": 2 * price,
        "budget": round(1.25 * (price * sales.mean()).sum()),
    }


def main(build_problem):
    parser = argparse.ArgumentParser(description="Whole orders for many products, within a budget.")
    parser.add_argument("table", nargs="?", help="a CSV file: dates, then one column of sales per product")
    parser.add_argument("--method", nargs="+", default=["nvb", "lcvb"], choices=["nvb", "lcvb", "bayes"])
    arguments = parser.parse_args()
    try:
        sales = read_sales(arguments.table) if arguments.table else simulated_sales()
        problem, posterior = build_problem(**costs(sales)), bp.fit(demand_model(sales))
        for method in arguments.method:
            start = time.perf_counter()
            print(bp.solve(problem, posterior, method=method), end="\n\n")
            print(f"Solved in {time.perf_counter() - start:.1f} s\n", file=sys.stderr)
    except (bp.Error, OSError, pd.errors.ParserError, pd.errors.EmptyDataError, UnicodeError) as error:
        sys.exit(f"{arguments.table}: {error}")
