"""An arrival model for a table of days x intervals. It uses only the public `Model` API.

log rate = a profile across the day, with its weekday's shape + the day's level
           + the day's tilt between morning and evening + a wobble per interval
level    = its weekday's effect + a drift + a shock, and more after a closed day
"""

from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array
from bpsp_opt.errors import DataError
from bpsp_opt.history import History
from bpsp_opt.model.distributions.continuous import Gamma, LogNormal, Normal
from bpsp_opt.model.distributions.counts import NegativeBinomial, Poisson
from bpsp_opt.model.distributions.multivariate import MultivariateNormal
from bpsp_opt.model.model import Model
from bpsp_opt.tables import refuse_cells

MAX_DAYS = 60  # a drifting level leaves little to learn from older ones
SHAPES = 3  # smooth ways in which one day's profile departs from the usual


def arrival_model(history: pd.DataFrame) -> Model:
    """A model with the outcomes "rate" and "arrivals", by interval, for the next open day."""
    kept = History(history)
    calls, intervals = kept.table.to_numpy(), kept.table.columns
    why = "arrivals are whole numbers, zero or more. Write NaN for a gap."
    refuse_cells(
        (calls < 0) | (np.nan_to_num(calls) % 1 != 0),
        calls,
        "The history",
        why,
        (kept.table.index.astype(str), intervals),
    )
    totals = np.nansum(calls, axis=1)
    is_open = ~np.isnan(calls).all(axis=1) & ((totals > 0) | (np.median(totals) < 20))
    if not is_open.any():
        raise DataError("The history has no values at all. Give counts, with one row per day.")
    weekday, after_closure = _calendar(kept, is_open)
    calls, weekday, after_closure = (
        calls[is_open][-MAX_DAYS:],
        weekday[-MAX_DAYS - 1 :],
        after_closure[-MAX_DAYS - 1 :],
    )
    days, count = calls.shape

    model = Model()
    usual = np.log((np.nansum(calls, axis=0) + 0.5) / np.maximum(np.sum(~np.isnan(calls), axis=0), 1))
    profile = model.latent(
        "profile", Normal(np.where(np.isnan(calls).all(axis=0), usual.max(), usual), 1), labels=intervals
    )
    waves = _waves(intervals)
    week = model.latent(
        "weekday", Normal(0, np.append(0.3, np.full(len(waves) - 1, 0.05))), (weekday.max() + 1, len(waves))
    )
    expected = week[weekday] + np.outer(after_closure, np.eye(len(waves))[0]) * model.latent(
        "after_closure", Normal(0.1, 0.15)
    )

    # Each day's level and shapes are latents; their drift is integrated out, which leaves no funnel.
    shock = model.latent("shock_sd", LogNormal(np.log(np.append(0.06, np.full(len(waves) - 1, 0.025))), 0.6))
    drift = model.latent("drift_sd", LogNormal(np.log(0.015), 0.7))
    age = np.arange(days, 0, -1.0)
    covariance = shock[0] ** 2 * np.eye(days) + drift**2 * np.minimum.outer(age, age)
    today = model.latent("today", Normal(0, 0.3))
    level = model.latent("level", MultivariateNormal(today + expected[:-1, 0], covariance))
    next_level = model.predict("next_level", Normal(today + expected[-1, 0], shock[0]))
    past, future = profile + level[:, None], profile + next_level
    if len(waves) > 1:
        past = past + model.latent("shape", Normal(expected[:-1, 1:], shock[1:])) @ waves[1:]
        future = future + model.predict("next_shape", Normal(expected[-1, 1:], shock[1:])) @ waves[1:]

    steadiness = model.latent("steadiness", LogNormal(np.log(200), 2))  # 1 / the wobble's variance
    model.observe("calls", NegativeBinomial(np.exp(past), steadiness), calls)
    rate = model.derive(
        "rate", np.exp(future) * model.predict("wobble", Gamma(steadiness, steadiness), count), labels=intervals
    )
    model.predict("arrivals", Poisson(rate))
    return model


def _calendar(kept: History, is_open: Array) -> tuple[Array, Array]:
    """For each open day and the next: its weekday, numbered from 0, and whether a usual day was closed before it."""
    dates: Any = kept.table.index[is_open].append(kept.following(1))
    if kept.season != 7:
        return np.zeros(len(dates), dtype=int), np.zeros(len(dates))
    usual_days = np.isin(np.arange(7), dates.day_of_week)
    days = dates.to_numpy().astype("datetime64[D]")
    skipped = np.busday_count(days[:-1], days[1:], weekmask=usual_days) > 1
    return np.unique(dates.day_of_week, return_inverse=True)[1], np.append(0.0, skipped)


def _waves(intervals: Any) -> Array:
    """A constant, and cosines across the day. Intervals count in the order of their labels, where those are times."""
    times = (
        pd.to_datetime(intervals.astype(str), format="mixed", errors="coerce")
        if intervals.dtype.kind not in "iuf"
        else intervals
    )
    rank = np.arange(len(intervals)) if times.isna().any() else np.argsort(np.argsort(times))
    return np.cos(np.pi * np.outer(np.arange(1 + min(SHAPES, len(intervals) // 4)), (rank + 0.5) / len(intervals)))
