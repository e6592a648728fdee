"""Out-of-sample cost of the ready-made models on public data: python -m benchmarks.real_data

Needs BPSP_DATA and LightGBM. The models were tuned on the earlier origins (--tuning), and only on those.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import pandas as pd

import bpsp_opt as bp
from benchmarks.harness import cached
from benchmarks.jobs import public
from bpsp_opt.analysis.backtest import paired_stderr
from bpsp_opt.analysis.baselines import smoothing

SHORTAGES = np.array([4.0, 19.0])
LEVELS = SHORTAGES / (1 + SHORTAGES)


def yaz():
    table = pd.read_csv(public("yaz_daily.csv"), index_col="date", parse_dates=True)
    sales = table.loc[:, "calamari":].mask(table["is_closed"] == 1)
    return sales, {"holiday": table["is_holiday"], "eve": table["is_holiday"].shift(-1, fill_value=0)}


def car_parts():
    return pd.read_csv(public("carparts_monthly_wide.csv"), index_col=0, parse_dates=True, date_format="%Y-%m"), {}


def model_orders(past, features, refine):
    """A newsvendor's order is a quantile of the predictive, so no program is needed."""
    posterior = bp.fit(bp.demand_model(past, features=features))
    predictive = (posterior.refine() if refine else posterior).predictive(["demand"])
    demand = predictive.at(predictive.points(2048, np.random.default_rng(0), centred=True))["demand"]
    return np.quantile(demand, LEVELS, axis=0, method="inverted_cdf")


def smoothing_orders(past, features):
    season = 7 if (past.index[1] - past.index[0]).days == 1 else 12
    return np.quantile(smoothing(past.to_numpy(), 1, season)[:, 0], LEVELS, axis=0)


def lightgbm_orders(past, features):
    """One quantile regression for all series, on lags, rolling means, the calendar and the features."""
    import lightgbm

    table = past.reindex(
        past.index.append(
            pd.DatetimeIndex([past.index[-1] + pd.tseries.frequencies.to_offset(pd.infer_freq(past.index))])
        )
    )
    before, daily = table.shift(1), (past.index[1] - past.index[0]).days == 1
    columns = [before.shift(lag) for lag in (0, 1, 2, 6)] + [
        before.rolling(n, min_periods=1).mean() for n in (3, 7, 14)
    ]
    columns += [
        before.expanding().mean(),
        before.expanding().std(),
        before.expanding().max(),
        (before == 0).rolling(6, min_periods=1).mean(),
    ]
    dated = [
        table.index.day_of_week if daily else table.index.month,
        *(feature.reindex(table.index) for feature in features.values()),
    ]
    x = np.stack(
        [*(c.to_numpy() for c in columns), *(np.broadcast_to(np.asarray(d)[:, None], table.shape) for d in dated)],
        axis=-1,
    )
    y = table.to_numpy()
    known = np.isfinite(y) & np.isfinite(x[..., 7])
    options = {
        "objective": "quantile",
        "learning_rate": 0.05,
        "num_leaves": 15,
        "min_data_in_leaf": 10 if daily else 50,
        "verbose": -1,
        "num_threads": 1,
    }
    return np.array(
        [
            lightgbm.train({**options, "alpha": a}, lightgbm.Dataset(x[known], y[known]), 200).predict(x[-1]).clip(0)
            for a in LEVELS
        ]
    )


def costs(orders, sales, features, window, origins, pool):
    """Origins x shortage costs, summed over the series."""
    found = np.array(list(pool.map(partial(orders, features=features), [sales.iloc[t - window : t] for t in origins])))
    miss = sales.to_numpy()[origins, None, :] - found
    return np.nansum(np.maximum(-miss, SHORTAGES[:, None] * miss), axis=2)


def retail(name, data, window, origins, pool, refine):
    sales, features = data
    origins = [t for t in origins if sales.iloc[t].notna().any()]
    ours = costs(partial(model_orders, refine=refine), sales, features, window, origins, pool)
    cells = []
    for rival in (smoothing_orders, lightgbm_orders):
        key = f"{name}-{rival.__name__}-{origins[0]}-{len(origins)}-{sales.shape[1]}"
        theirs = cached(key, partial(costs, rival, sales, features, window, origins, pool))
        change, error = (
            100 * (ours - theirs).mean(0) / theirs.mean(0),
            100 * paired_stderr(pd.DataFrame(ours - theirs)) / theirs.mean(0),
        )
        cells.append(" / ".join(f"{c:+.1f}% ± {e:.1f}" for c, e in zip(change, error)))
    print(f"| {name} | {len(origins)} | {' | '.join(cells)} |", flush=True)


def bank_day(past):
    posterior = bp.fit(bp.arrival_model(past)).refine()
    scenarios = posterior.scenarios(2048)
    calls, rate = scenarios["arrivals"], scenarios["rate"]
    levels = np.linspace(0.5, 0.99, 50)
    return (
        np.quantile(calls, [0.05, 0.95], axis=0),
        np.quantile(calls.sum(axis=1), [0.05, 0.95]),
        np.quantile(rate, levels, axis=0),
        rate.mean(axis=0),
    )


def bank(origins, pool):
    """Staffing answers 80% of calls in 20 s, at 2 minutes a call; a half hour is met if its real calls allowed that."""
    long = pd.read_csv(public("bank_calls_5min.csv"), parse_dates=["date"])
    calls = long.pivot(index="date", columns="time", values="calls").iloc[:, :168]
    calls = calls.T.groupby(calls.columns[np.arange(168) // 6 * 6]).sum().T
    # A row of NaN tells the model of a closed day between the history and the origin.
    pasts = [calls.iloc[t - 20 : t].reindex(pd.bdate_range(calls.index[t - 20], calls.index[t])[:-1]) for t in origins]
    halves, totals, quantiles, means = map(np.array, zip(*pool.map(bank_day, pasts)))
    actual = calls.to_numpy()[origins]
    inside = ((halves[:, 0] <= actual) & (actual <= halves[:, 1])).mean(axis=1)
    total_inside = (totals[:, 0] <= actual.sum(axis=1)) & (actual.sum(axis=1) <= totals[:, 1])
    for name, hits in (("half hours", inside), ("day totals", total_inside)):
        error = hits.std() / np.sqrt(len(hits))
        print(f"90% intervals cover {hits.mean():.1%} ± {100 * error:.1f} of {name} ({len(hits)} days)")

    def agents(rate):
        return bp.queues.agents_needed(rate / 15, 0.8, 20, 120)

    ours, needed = agents(quantiles[:, 40]), agents(actual)
    weekday_means = np.array(
        [p[p.index.day_of_week == calls.index[t].weekday()].mean().fillna(p.mean()) for p, t in zip(pasts, origins)]
    )
    plain_means = np.array([past.mean() for past in pasts])
    for name, forecast in {
        "the mean": plain_means,
        "the weekday's mean": weekday_means,
        "the model's mean": means,
    }.items():
        flat = next(
            a
            for buffer in np.arange(1, 2, 0.001)
            if ((a := agents(forecast * buffer)) >= needed).mean() >= (ours >= needed).mean()
        )
        change, error = (
            (ours - flat).sum(axis=1).mean(),
            paired_stderr(pd.DataFrame((ours - flat).sum(axis=1))).item(),
        )
        hours = flat.sum(axis=1).mean()
        print(
            f"At {(ours >= needed).mean():.1%} service: {100 * change / hours:+.1f}% ± {100 * error / hours:.1f} "
            f"hours against a flat buffer on {name}"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", default=["yaz", "parts", "bank"])
    parser.add_argument(
        "--tuning", action="store_true", help="the earlier origins, and q in place of the exact posterior"
    )
    arguments = parser.parse_args()
    early = arguments.tuning
    print("| Data, history | Origins | Against smoothing | Against LightGBM |\n| --- | --- | --- | --- |")
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        for window in (28, 182) if "yaz" in arguments.sets else ():
            retail(
                f"YAZ, {window} days",
                yaz(),
                window,
                range(182, 460, 2) if early else range(460, 765, 2),
                pool,
                not early,
            )
        if "parts" in arguments.sets:
            sales, features = car_parts()
            retail(
                "Car parts, 24 months",
                (sales.iloc[:, ::3] if early else sales, features),
                24,
                range(24, 38) if early else range(38, 51),
                pool,
                not early,
            )
        if "bank" in arguments.sets:
            bank(list(range(20, 70) if early else range(70, 164)), pool)


if __name__ == "__main__":
    main()
