"""From a sales export and an items file to this week's orders: python replenishment.py [sales.csv items.csv]

The sales have the columns date, item and units, in any order. The items have item, holding and shortage, and may have
on_hand and the other columns of `bp.replenishment`. Costs and lead times are per week.
"""

import argparse
import csv
import sys

import numpy as np
import pandas as pd

import bpsp_opt as bp

NUMERIC = [
    "units",
    "on_hand",
    "holding",
    "shortage",
    "lead_time",
    "pack",
    "minimum",
    "price",
    "order_cost",
    "shelf_life",
]


def simulated():
    print("No files given: these sales are simulated.")
    rng, labels = np.random.default_rng(0), [f"{number:03}" for number in range(40)]
    rows = pd.MultiIndex.from_product([pd.date_range("2025-01-06", periods=182), labels], names=["date", "item"])
    rates, price = rng.lognormal(0.5, 1, len(labels)), rng.integers(2, 20, len(labels))
    sales = pd.DataFrame({"units": rng.poisson(rates, (182, len(labels))).ravel()}, rows).reset_index()
    items = pd.DataFrame({"item": labels, "price": price, "holding": 0.02 * price, "shortage": 0.3 * price})
    return sales, items.assign(lead_time=np.arange(40) % 3, pack=6, on_hand=np.ceil(10 * rates))


def read(path, needed, decimal):
    """An item such as 007 or NA is a label, so every cell is read as text."""
    options = {"sep": None, "engine": "python", "encoding": "utf-8-sig", "skipinitialspace": True}
    table = pd.read_csv(path, dtype=str, keep_default_na=False, na_values="", **options)
    table = table.rename(columns=lambda name: name.strip().lower().replace(" ", "_"))
    table = table.map(lambda cell: " ".join(cell.split()), na_action="ignore").dropna(how="all")
    if missing := [name for name in needed if name not in table]:
        sys.exit(f"{path} has no column {missing[0]!r}. Its first line must name them, and it has {list(table)}.")
    return table.assign(**{name: numbers(table[name].dropna(), decimal) for name in NUMERIC if name in table})


def numbers(cells, decimal):
    """What is no number is left as it is, for bpsp_opt to point out."""
    marked = cells[cells.str.contains("[.,]")]
    if decimal is None and len(marked) and marked.str.fullmatch(r".*,.*|[1-9]\d{0,2}\.\d{3}").all():
        sys.exit(f"{marked.iloc[0]} in {cells.name!r} can be read in two ways. Pass --decimal . or --decimal ,")
    plain = cells.str.replace({",": "[. ]", ".": "[, ]", None: " "}[decimal], "", regex=True)
    found = pd.to_numeric(plain.str.replace(decimal or ".", "."), errors="coerce")
    return found if found.notna().all() else cells


def whole_weeks(history):
    """Days are added up into weeks that end on the last one, so that none is short."""
    if history.index.to_series().diff().min() != pd.Timedelta(days=1):
        return history
    return history.iloc[len(history) % 7 :].resample("7D").sum(min_count=1)


def orders_for(sales, items, budget):
    history = whole_weeks(bp.tidy_history(sales, date="date", series="item", value="units"))
    items = items.set_index("item")
    problem = bp.replenishment(items, on_hand=items.get("on_hand", 0), budget=budget)
    return bp.solve(problem, bp.fit(bp.demand_model(history, horizon=problem.periods)))


def as_text(label):
    """A spreadsheet would take these for formulas."""
    return f"'{label}" if label.startswith(("=", "+", "-", "@")) else label


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="the sales and the items, as CSV files in UTF-8")
    parser.add_argument("--budget", type=float, help="the most to spend in a week")
    parser.add_argument("--decimal", choices=".,", help="the files' decimal mark; the other one marks thousands")
    parser.add_argument("--out", default="orders.csv")
    arguments = parser.parse_args()
    if len(arguments.files) not in (0, 2):
        parser.error("give two files: the sales, and then the items")
    try:
        columns = ["date", "item", "units"], ["item"]
        tables = [read(*each, arguments.decimal) for each in zip(arguments.files, columns)] or simulated()
        result = orders_for(*tables, arguments.budget)
        orders = result.decision["order"].rename(index=as_text)
        orders.to_csv(arguments.out, quoting=csv.QUOTE_NONNUMERIC, encoding="utf-8-sig")
    except UnicodeError:
        sys.exit("A file is not in UTF-8. Save it as CSV UTF-8.")
    except (bp.Error, OSError, csv.Error, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        sys.exit(str(error))
    print(
        f"{(orders > 0).sum()} of {len(orders)} items are to be ordered, {orders.sum():g} units: see {arguments.out}."
    )


if __name__ == "__main__":
    main()
