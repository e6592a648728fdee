"""From a sales table to quantiles of tomorrow's demand: python -m benchmarks.demand_speed WHO SERIES DAYS

WHO is "ours" (build, fit, refine and 1,024 scenarios) or "chronos". Imports and loading weights are not timed.
"""

import resource
import sys
import time

import numpy as np
import pandas as pd

from benchmarks import forecasters


def simulated_sales(series, days):
    rng, dates = np.random.default_rng(0), pd.date_range("2024-01-01", periods=days)
    logs = rng.normal(1.5, 1.2, series) + rng.normal(0, 0.02, (days, series)).cumsum(axis=0)
    mean = np.exp(logs + 0.3 * (dates.day_of_week.to_numpy()[:, None] > 4) + rng.normal(0, 0.05, (days, 1)))
    return pd.DataFrame(rng.negative_binomial(5, 5 / (5 + mean)), dates)


def ours(sales):
    import bpsp_opt as bp

    scenarios = bp.fit(bp.demand_model(sales)).refine().scenarios(1024)
    return np.quantile(scenarios["demand"], forecasters.QUANTILES, axis=0)


def chronos(sales):
    return forecasters.chronos_quantiles(sales.to_numpy(float, copy=True), {}, 1)


if __name__ == "__main__":
    who, series, days = sys.argv[1], *map(int, sys.argv[2:])
    forecast, sales = {"ours": ours, "chronos": chronos}[who], simulated_sales(series, days)
    forecast(simulated_sales(70, 14))
    start = time.perf_counter()
    forecast(sales)
    seconds, gigabytes = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{who}, {series:,} x {days}: {seconds:.2f} s, {gigabytes:.1f} GB")
