"""The peers of `demand_model`. To fill their cache: python -m benchmarks.forecasters [--tuning] NAME ...

This module does not import bpsp_opt, so it can run in an environment of its own.
"""

import argparse
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtri

from benchmarks.sales_cases import CASES, HORIZON, LEVELS

CACHE = Path(__file__).parent / ".cache"
QUANTILES = np.array([0.01, *np.arange(1, 20) / 20, 0.99]).round(2)  # those that Chronos-2 was trained on


@cache
def _chronos():
    from chronos import Chronos2Pipeline

    return Chronos2Pipeline.from_pretrained("amazon/chronos-2", device_map="cpu")


def chronos_quantiles(past, covariates, horizon):
    """Quantiles x periods x series. Each covariate runs through the horizon."""
    inputs = [
        {
            "target": past[:, i],
            "past_covariates": {name: x[: len(past), i].copy() for name, x in covariates.items()},
            "future_covariates": {name: x[len(past) :, i].copy() for name, x in covariates.items()},
        }
        for i in range(past.shape[1])
    ]
    found, _ = _chronos().predict_quantiles(inputs, horizon, QUANTILES.tolist(), batch_size=64)
    return np.array([each[0].numpy() for each in found]).T


def chronos(table, rows):
    covariates = {name: x[rows.start : rows.stop + HORIZON] for name, x in table.covariates().items()}
    return chronos_quantiles(table.sales.to_numpy(float, copy=True)[rows], covariates, HORIZON)


def auto_ets(table, rows):
    """Quantiles x periods x series. AutoETS takes no covariates, and no season as long as 52."""
    from statsforecast.models import AutoETS

    found = np.zeros((len(QUANTILES), HORIZON, table.sales.shape[1]))
    for i, (_, series) in enumerate(table.sales.iloc[rows].items()):
        y = series.interpolate().dropna().to_numpy(float)
        if len(y) > 7 and y.std() > 0:
            season = table.season if table.season <= 12 and len(y) >= 2 * table.season else 1
            fitted = AutoETS(season_length=season).forecast(y, HORIZON, level=[80])
            mean, sd = fitted["mean"], (fitted["hi-80"] - fitted["mean"]) / ndtri(0.9)
            found[..., i] = mean + np.outer(ndtri(QUANTILES), sd)
        elif len(y):
            found[..., i] = y.mean() + y.std() * ndtri(QUANTILES)[:, None]
    return found


def lightgbm(table, rows):
    """Orders, as spans x levels x series: a quantile regression over all series for each span and level."""
    import lightgbm

    sales = table.sales.iloc[rows].reindex(table.sales.index[rows.start : rows.stop + HORIZON])
    scale = sales.mean().fillna(0) + 0.1 * sales.mean().mean()
    before = (sales / scale).shift(1)
    columns = [before.shift(lag) for lag in (0, 1, 2, table.season - 1)]
    columns += [before.rolling(n, min_periods=1).mean() for n in (3, 7, 14, 28)]
    columns += [before.rolling(14, min_periods=2).std(), (before == 0).rolling(6, min_periods=1).mean()]
    phase = sales.index.day_of_week if table.season == 7 else sales.index.month
    columns += [scale.to_numpy(), phase.to_numpy()[:, None]]
    known = [pd.DataFrame(x[rows.start : rows.stop + HORIZON]) for x in table.covariates().values()]
    options = {"objective": "quantile", "num_leaves": 15, "min_data_in_leaf": 20, "verbose": -1, "num_threads": 1}
    orders = []
    for span in (1, HORIZON):
        ahead = [(x - x.mean()).rolling(span).mean().shift(1 - span) for x in known]
        x = np.stack([np.broadcast_to(np.asarray(c, float), sales.shape) for c in columns + ahead], axis=-1)
        y = (sales / scale).rolling(span).sum().shift(1 - span).to_numpy()
        seen = np.isfinite(y) & before.notna().to_numpy()
        data = lightgbm.Dataset(x[seen], y[seen], weight=np.broadcast_to(scale, y.shape)[seen])
        fits = [lightgbm.train({**options, "alpha": level}, data, 60) for level in LEVELS]
        orders.append([fit.predict(x[-HORIZON]) * scale.to_numpy() for fit in fits])
    return np.array(orders)


PEERS = {"Chronos-2": chronos, "AutoETS": auto_ets, "LightGBM": lightgbm}


def forecasts(peer, case, origins):
    """The peer's forecast at each origin, each computed once."""
    CACHE.mkdir(exist_ok=True)
    paths = [CACHE / f"{peer}, {case.name}, {origin}.npy" for origin in origins]
    for origin, path in zip(origins, paths):
        if not path.exists():
            np.save(path, PEERS[peer](case.load(), case.past(origin)))
    return np.array([np.load(path) for path in paths])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="+", choices=list(PEERS))
    parser.add_argument("--tuning", action="store_true", help="every third of the earlier origins")
    arguments = parser.parse_args()
    for peer in arguments.peers:
        for case in CASES:
            start = time.process_time()
            forecasts(peer, case, case.origins(arguments.tuning)[:: 3 if arguments.tuning else 1])
            print(f"{peer}, {case.name}: {time.process_time() - start:.0f} s", flush=True)
