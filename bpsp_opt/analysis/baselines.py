"""What planners do without a model. Each turns a past (periods x series) into paths x periods x series."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy.special import ndtri

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import ModelError, check_type, listing
from bpsp_opt.sampling import uniforms

Baseline = Callable[[Array, int, int], Array]  # past, horizon, and the periods in a season
RATES = np.array([0.02, 0.05, 0.1, 0.2, 0.3, 0.5])[:, None]
PATHS = 400


@quietly
def _mean(values: Array, default: Array) -> Array:
    mean = np.nansum(values, axis=0) / np.sum(~np.isnan(values), axis=0)
    return np.where(np.isfinite(mean), mean, default)


@quietly
def smoothed(past: Array, horizon: int, season: int) -> tuple[Array, Array]:
    """The forecast and its error's sd: weekday factors x exponential smoothing, at each series' best rate."""
    overall, season = _mean(past, 0.0), season if season <= 7 and len(past) >= 2 * season else 1
    factors = np.array([_mean(past[k::season], overall) for k in range(season)]) / overall
    factors = np.maximum(np.nan_to_num(factors, nan=1.0), 0.05)[np.arange(len(past) + horizon) % season]
    adjusted = past / factors[: len(past)]
    level = _mean(adjusted[: max(2 * season, len(past) // 4)], overall) + 0 * RATES
    squares = np.zeros(level.shape)
    for value, factor in zip(adjusted, factors):
        miss = np.nan_to_num(value - level)
        squares, level = squares + (miss * factor) ** 2, level + RATES * miss
    best = squares.argmin(axis=0), np.arange(past.shape[1])
    return level[best] * factors[len(past) :], np.sqrt(squares[best] / np.maximum(np.isfinite(past).sum(axis=0), 1))


def point_forecast(past: Array, horizon: int, season: int) -> Array:
    return smoothed(past, horizon, season)[0][None]


def smoothing(past: Array, horizon: int, season: int) -> Array:
    """Normal errors around the smoothed forecast: in a newsvendor, the textbook safety stock."""
    forecast, sd = smoothed(past, horizon, season)
    scores = ndtri(uniforms(PATHS, forecast.size, np.random.default_rng(0), centred=True)).reshape(
        PATHS, *forecast.shape
    )
    return np.maximum(forecast + sd * scores, 0)


def raw_history(past: Array, horizon: int, season: int) -> Array:
    """Every stretch of the past as a scenario, with gaps at the series' mean."""
    past = past[np.isfinite(past).any(axis=1)]
    filled = np.where(np.isnan(past), _mean(past, 0.0), past)
    return filled[(np.arange(max(1, len(past) - horizon + 1))[:, None] + np.arange(horizon)) % len(past)]


BASELINES: dict[str, Baseline] = {"point forecast": point_forecast, "raw history": raw_history, "smoothing": smoothing}


def chosen(baselines: Any) -> Mapping[str, Baseline]:
    check_type("`baselines`", baselines, list | tuple | Mapping, "a list of names, or a dict of functions")
    if isinstance(baselines, Mapping):
        return baselines
    if unknown := set(baselines) - set(BASELINES):
        raise ModelError(f"The baselines {listing(unknown)} are unknown. Use {list(BASELINES)}.")
    return {name: BASELINES[name] for name in baselines}
