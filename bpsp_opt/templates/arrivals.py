"""An arrival model for a table of days x intervals. It uses only the public `Model` API.

log rate = a profile across the day + the day's level and smooth changes of shape + a wobble per interval
level and shapes = the weekday's + a drift + a shock; the level also lifts after a closed day, and as a month turns
"""

from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array
from bpsp_opt.errors import DataError
from bpsp_opt.history import History
from bpsp_opt.model.distributions.continuous import LogNormal, Normal
from bpsp_opt.model.distributions.counts import NegativeBinomial, Poisson
from bpsp_opt.model.model import Model
from bpsp_opt.tables import refuse_cells

MAX_DAYS = 60  # a drifting level leaves little to learn from older ones
SHAPES = 4  # smooth ways in which one day's profile departs from the usual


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
    weekday, after_closure, turn_of_month = (part[-MAX_DAYS - 1 :] for part in _calendar(kept, is_open))
    calls = calls[is_open][-MAX_DAYS:]
    days, count = calls.shape

    model = Model()
    usual = np.log((np.nansum(calls, axis=0) + 0.5) / np.maximum(np.sum(~np.isnan(calls), axis=0), 1))
    profile = model.latent(
        "profile", Normal(np.where(np.isnan(calls).all(axis=0), usual.max(), usual), 1), labels=intervals
    )
    waves = _waves(intervals)

    def by_wave(level: float, shape: float) -> Array:
        return np.append(level, np.full(len(waves) - 1, shape))

    lift = after_closure * model.latent("after_closure", Normal(0.1, 0.15))
    lift = lift + turn_of_month * model.latent("turn_of_month", Normal(0, 0.05))
    week = model.latent("weekday", Normal(0, by_wave(0.3, 0.05)), (weekday.max() + 1, len(waves)))
    expected = model.latent("today", Normal(0, by_wave(0.3, 0.05))) + week[weekday] + lift[:, None] * by_wave(1, 0)

    # How much of each wave a day has is a shock plus a random walk back from today. Along the walk's principal
    # axes those are independent, so the walk needs no latents of its own.
    shock = model.latent("shock_sd", LogNormal(np.log(by_wave(0.04, 0.018)), by_wave(0.6, 0.35)))
    drift = model.latent("drift_sd", LogNormal(np.log(by_wave(0.02, 0.004)), 0.7))
    age = np.arange(days, 0, -1.0)
    variances, axes = np.linalg.eigh(np.minimum.outer(age, age))
    spread = np.sqrt(shock**2 + drift**2 * variances[:, None])
    past = profile + axes @ model.latent("days", Normal(axes.T @ expected[:-1], spread)) @ waves
    future = profile + model.predict("next_day", Normal(expected[-1], shock)) @ waves

    # 1 / the wobble's variance. The ends of a day are often far less steady than its middle.
    overall = model.latent("usual_steadiness", Normal(by_wave(np.log(200), 0), by_wave(2, 1)))
    steadiness = np.exp(overall @ waves + model.latent("own_steadiness", Normal(0, 0.3), count))
    model.observe("calls", NegativeBinomial(np.exp(past), steadiness), calls)
    variance = np.log1p(1 / steadiness)  # a lognormal with the gamma's two moments is many times cheaper to draw
    wobble = model.predict("wobble", Normal(-variance / 2, np.sqrt(variance)))
    rate = model.derive("rate", np.exp(future + wobble), labels=intervals)
    model.predict("arrivals", Poisson(rate))
    return model


def _calendar(kept: History, is_open: Array) -> tuple[Array, Array, Array]:
    """For each open day and the next: its weekday from 0, whether it follows a closure, and how near a month's turn."""
    dates: Any = kept.table.index[is_open].append(kept.following(1))
    if kept.season != 7:
        return np.zeros(len(dates), dtype=int), np.zeros(len(dates)), np.zeros(len(dates))
    usual_days = np.isin(np.arange(7), dates.day_of_week)
    days = dates.to_numpy().astype("datetime64[D]")
    skipped = np.busday_count(days[:-1], days[1:], weekmask=usual_days.tolist()) > 1
    distance = np.minimum(dates.day - 1.5, dates.days_in_month - dates.day + 1.5).to_numpy()
    weekday = np.unique(dates.day_of_week, return_inverse=True)[1]
    return weekday, np.append(0.0, skipped), np.exp(-((distance / 2.5) ** 2) / 2)


def _waves(intervals: Any) -> Array:
    """A constant, and cosines across the day. Intervals count in the order of their labels, where those are times."""
    times = intervals.to_flat_index()
    if not isinstance(intervals, pd.MultiIndex) and intervals.dtype.kind not in "iuf":
        times = pd.to_datetime(intervals.astype(str), format="mixed", errors="coerce", utc=True)
    rank = np.arange(len(intervals)) if times.isna().any() else np.argsort(np.argsort(times))
    return np.cos(np.pi * np.outer(np.arange(1 + min(SHAPES, len(intervals) // 4)), (rank + 0.5) / len(intervals)))
