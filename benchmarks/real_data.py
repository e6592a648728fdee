"""Out-of-sample cost of the ready-made models on public data: python -m benchmarks.real_data

Needs BPSP_DATA and the `bench` extra. With --tuning it uses the earlier origins, on which the defaults were chosen.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

import bpsp_opt as bp
from benchmarks import forecasters
from benchmarks.jobs import public
from benchmarks.sales_cases import CASES, HORIZON, LEVELS, SHORTAGES
from bpsp_opt.analysis.backtest import paired_stderr
from bpsp_opt.analysis.baselines import smoothing
from bpsp_opt.sampling import uniforms

PEERS = ("Smoothing", "LightGBM", "AutoETS", "Chronos-2")
CORRELATIONS = (0.0, 0.3, 0.6, 0.9)  # between the periods of a peer that forecasts each alone


def orders(paths):
    """Spans x levels x series, from paths x periods x series. A newsvendor's order is a quantile."""
    return np.array([np.quantile(x, LEVELS, axis=0, method="inverted_cdf") for x in (paths[:, 0], paths.sum(axis=1))])


def model_orders(case, origin, refine=True, n=2048, **options):
    table = case.load()
    model = bp.demand_model(
        table.sales.iloc[case.past(origin)], HORIZON, table.features, prices=table.prices, **options
    )
    posterior = bp.fit(model)
    predictive = (posterior.refine() if refine else posterior).predictive(["demand_by_period"])
    return orders(predictive.at(predictive.points(n, np.random.default_rng(0), centred=True))["demand_by_period"])


def joined(quantiles, correlation):
    """Orders from quantiles x periods x series, whose periods a Gaussian copula joins."""
    scores = ndtri(uniforms(1000, HORIZON + 1, np.random.default_rng(0), centred=True))
    levels = ndtr(np.sqrt(correlation) * scores[:, :1] + np.sqrt(1 - correlation) * scores[:, 1:])
    quantiles = np.sort(quantiles, axis=0).clip(0)
    paths = [[np.interp(u, forecasters.QUANTILES, q) for q in quantiles[:, t].T] for t, u in enumerate(levels.T)]
    found = orders(np.transpose(paths, (2, 0, 1)))
    found[0] = quantiles[np.searchsorted(forecasters.QUANTILES, LEVELS.round(2)), 0]
    return found


def costs(case, origins, ordered):
    """Origins x (span, shortage), summed over the series that have some history. Counts get whole orders."""
    sales = case.load().sales.to_numpy()
    actual = np.array([[sales[t], sales[t : t + HORIZON].sum(axis=0)] for t in origins])[:, :, None]
    is_listed = np.array([np.isfinite(sales[case.past(t)]).any(axis=0) for t in origins])[:, None, None]
    ordered = np.clip(ordered if (np.nan_to_num(sales) % 1).any() else np.rint(ordered), 0, None)
    miss = np.where(is_listed, actual - ordered, np.nan)
    return np.nansum(np.maximum(-miss, SHORTAGES[:, None] * miss), axis=3).reshape(len(origins), -1)


def peer_costs(peer, case, origins):
    table = case.load()
    if peer == "Smoothing":
        pasts = (table.sales.to_numpy()[case.past(t)] for t in origins)
        return costs(case, origins, [orders(smoothing(past, HORIZON, table.season)) for past in pasts])
    found = forecasters.forecasts(peer, case, origins)
    if peer == "LightGBM":
        return costs(case, origins, found)
    # The peer gets the correlation that was best in hindsight.
    tried = np.array([costs(case, origins, [joined(q, correlation) for q in found]) for correlation in CORRELATIONS])
    return np.column_stack([each[each.sum(axis=1).argmin()] for each in tried.transpose(2, 0, 1)])


def retail(tuning):
    changes, errors = np.zeros((2, len(CASES), len(PEERS), 4))
    for i, case in enumerate(CASES):
        origins = case.origins(tuning)[:: 3 if tuning else 1]
        ours = costs(case, origins, [model_orders(case, origin) for origin in origins])
        for j, peer in enumerate(PEERS):
            theirs = peer_costs(peer, case, origins)
            overlap = (HORIZON - 1) // int(np.diff(origins).min())
            changes[i, j] = ours.sum(axis=0) / theirs.sum(axis=0) - 1
            errors[i, j] = paired_stderr(pd.DataFrame(ours - theirs), overlap) / theirs.mean(axis=0)
    for title, cells in (("One period ahead", slice(0, 2)), (f"Summed over {HORIZON}", slice(2, 4))):
        print(f"\n{title}\n\n| Table, history | {' | '.join(PEERS)} |\n|{' --- |' * (len(PEERS) + 1)}")
        for case, change, error in zip(CASES, 100 * changes[..., cells], 100 * errors[..., cells]):
            row = (" / ".join(f"{c:+.0f}% ± {e:.0f}" for c, e in zip(*pair)) for pair in zip(change, error))
            print(f"| {case.name} | {' | '.join(row)} |")
        print(f"| Geometric mean | {_means(changes[..., cells])} |")
    print(f"\nOver both: {_means(changes)}")
    for j, peer in enumerate(PEERS):
        print(f"{peer}: {np.sum(changes[:, j] > 0.02)} cells over 2% dearer; the worst by {changes[:, j].max():+.1%}")


def _means(changes):
    return " | ".join(f"{mean:+.1%}" for mean in np.expm1(np.log1p(changes).mean(axis=(0, 2))))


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


def bank(origins):
    """Staffing answers 80% of calls in 20 s, at 2 minutes a call; a half hour is met if its real calls allowed that."""
    long = pd.read_csv(public("bank_calls_5min.csv"), parse_dates=["date"])
    calls = long.pivot(index="date", columns="time", values="calls").iloc[:, :168]
    calls = calls.T.groupby(calls.columns[np.arange(168) // 6 * 6]).sum().T
    # A row of NaN tells the model of a closed day between the history and the origin.
    pasts = [calls.iloc[t - 20 : t].reindex(pd.bdate_range(calls.index[t - 20], calls.index[t])[:-1]) for t in origins]
    halves, totals, quantiles, means = map(np.array, zip(*map(bank_day, pasts)))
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
    parser.add_argument("sets", nargs="*", default=["sales", "bank"])
    parser.add_argument("--tuning", action="store_true", help="the earlier origins")
    arguments = parser.parse_args()
    if "sales" in arguments.sets:
        retail(arguments.tuning)
    if "bank" in arguments.sets:
        bank(list(range(20, 70) if arguments.tuning else range(70, 164)))


if __name__ == "__main__":
    main()
