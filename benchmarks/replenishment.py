"""A year of weekly replenishment on M5, against order-up-to with the settings that were best in hindsight.

Run `python -m benchmarks.replenishment`. With `--tuning` it takes the year before, on which defaults may be chosen.
"""

import argparse
from itertools import product

import numpy as np
import pandas as pd

import bpsp_opt as bp
from benchmarks.sales_cases import Table, m5_weekly
from bpsp_opt.analysis.record import paired_stderr
from bpsp_opt.analysis.rolling.shelves import within_limits

WEEKS, WINDOW = 52, 104
# The rule's settings: its smoothing rate, safety stock in sd, and the share of a pack that a need must reach.
SETTINGS = list(product([0.05, 0.1, 0.2, 0.3, 0.5, 0.7], np.arange(0, 2.6, 0.25), [0, 0.1, 0.25, 0.5]))


def job(first):
    """Holding costs 2% of the price a week, and a lost sale 18%. The budget is a tenth over last year's spending."""
    table = m5_weekly(every=1)
    listed = table.sales.columns[table.sales.iloc[first - 1].notna()]
    table = Table(table.sales[listed], table.season, {"snap": table.features["snap"][listed]}, table.prices[listed])
    usual, price = table.sales.iloc[first - WEEKS : first].mean(), table.prices.iloc[:first].mean()
    places = np.arange(len(price))
    items = pd.DataFrame({"price": price, "holding": 0.02 * price, "shortage": 0.18 * price})
    items = items.assign(lead_time=places % 3, pack=np.array([1, 4, 6, 12])[places % 4])
    on_hand = np.ceil(usual * (1 + items["lead_time"]))
    return table, bp.replenishment(items, on_hand, budget=1.1 * usual @ price)


def order_up_to(problem, sales, origins, rate, safety, threshold):
    """Weekly costs. The level and the squared error are both smoothed."""
    items, stock, costs = problem.items, problem.stock, []
    level, variance, periods = np.full(sales.shape[1], np.nan), np.zeros(sales.shape[1]), items.lead_time + 1
    for week in range(origins[0] - WINDOW, origins[-1] + 1):
        if week >= origins[0]:
            target = np.nan_to_num(periods * level + safety * np.sqrt(periods * variance))
            position = stock.position[:, 0]
            need, cover = target - position - threshold * items.pack, position / np.maximum(target, 1e-9)
            order = within_limits(items, problem.budget, need, 0, cover)
            stock, period = stock.after(order[:, None], np.nan_to_num(sales[week])[:, None])
            costs.append(period.cost.sum())
        level = np.where(np.isnan(level), sales[week], level)
        miss = np.nan_to_num(sales[week] - level)
        level, variance = level + rate * miss, variance + 0.1 * (miss**2 - variance)
    return np.array(costs)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tuning", action="store_true")
    parser.add_argument("--weeks", type=int, default=WEEKS)
    arguments = parser.parse_args()
    last = len(m5_weekly(every=1).sales) - 8 - WEEKS * arguments.tuning
    origins = range(last - WEEKS, last - WEEKS + arguments.weeks)
    table, problem = job(origins[0])
    dates = table.sales.index[origins]
    found = bp.backtest(problem, table.sales, dates, WINDOW, features=table.features, prices=table.prices)
    tried = {each: order_up_to(problem, table.sales.to_numpy(), origins, *each) for each in SETTINGS}
    best = min(tried, key=lambda each: tried[each].sum())
    savings = pd.DataFrame({"saving": tried[best] - found.values["model"].to_numpy()}) / tried[best].mean()
    print(found, f"\n{len(problem.items)} series. Best in hindsight: {np.round(best, 2)}, at {tried[best].mean():.1f}.")
    print(f"Saving: {100 * savings['saving'].mean():.1f}% +/- {100 * paired_stderr(savings, 3).iloc[0]:.1f}")


if __name__ == "__main__":
    main()
