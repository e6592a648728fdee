"""An arrival model for a table of days x intervals. It uses only the public `Model` API.

log rate = a profile across the day + the day's level and smooth changes of shape + a wobble per interval
level and shapes = the weekday's + a drift + a shock; the level also lifts after a closed day, and as a month turns
"""

from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array, Floats, Ints, Mask, quietly
from bpsp_opt.errors import DataError
from bpsp_opt.history import History
from bpsp_opt.model.distributions.continuous import LogNormal, Normal
from bpsp_opt.model.distributions.counts import NegativeBinomial, Poisson
from bpsp_opt.model.model import Model
from bpsp_opt.tables import refuse_cells
from bpsp_opt.templates import closures
from bpsp_opt.templates.demand.sales import without_extremes

MAX_DAYS = 60  # a drifting level leaves little to learn from older ones
BUSY = 15  # expected calls from which none at all means that the lines were closed
WEEK = 7
MISTYPED = 0.05  # the largest share of an interval's counts that may be mistakes
SHAPES = 4  # smooth ways in which one day's profile departs from the usual


def arrival_model(history: Any) -> Model:
    """Build a model of the next open day's arrivals, from a table of days x intervals.

    Parameters
    ----------
    history : DataFrame
        Counts, with a row per day and a column per interval. Closed days and hours may be zeros, NaN or left out.
        `bp.tidy_history` makes such a table from a long one. The last 60 open days are read.

    Returns
    -------
    Model
        With the outcomes "rate" and "arrivals", by interval. Both are 0 in the hours that this weekday is closed.

    Examples
    --------
    >>> counts, days = np.random.default_rng(0).poisson([40, 90, 60], (10, 3)), pd.bdate_range("2024-01-01", periods=10)
    >>> model = bp.arrival_model(pd.DataFrame(counts, days, ["9:00", "10:00", "11:00"]))
    >>> model.derive("needed", bp.queues.agents_needed(model["rate"] / 20, service=0.8, within=20, handling=180)).shape
    (3,)
    """
    kept = History(history)
    calls, intervals = kept.table.to_numpy(copy=True), kept.table.columns
    why = "arrivals are whole numbers, zero or more. Write NaN for a gap."
    wrong = (calls < 0) | (np.nan_to_num(calls) % 1 != 0)
    refuse_cells(wrong, calls, "The history", why, (kept.table.index.astype(str), intervals))
    if np.isnan(calls).all():
        raise DataError("The history has no values at all. Give counts, with one row per day.")
    ahead, open_hours = _take_out_closures(kept, calls)
    is_open = ~np.isnan(calls).all(axis=1)
    dates = kept.table.index[is_open].append(ahead)
    weekday, after_closure, turn_of_month = (part[-MAX_DAYS - 1 :] for part in _calendar(kept, dates))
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
    # The calls cannot tell the profile's own waves from those of every day. So the days take them over, which is the
    # same model without a long ridge that bends with the spread.
    weights = np.sqrt(np.nansum(calls, axis=0) + 0.5)
    smooth = (np.linalg.pinv((waves * weights).T) * weights) @ (profile - usual)
    by_day = model.latent("days", Normal(axes.T @ (expected[:-1] + smooth), spread))
    past = profile - smooth @ waves + axes @ by_day @ waves
    future = profile + model.predict("next_day", Normal(expected[-1], shock)) @ waves

    # 1 / the wobble's variance. The ends of a day are often far less steady than its middle.
    overall = model.latent("usual_steadiness", Normal(by_wave(np.log(200), 0), by_wave(2, 1)))
    steadiness = np.exp(overall @ waves + model.latent("own_steadiness", Normal(0, 0.3), count))
    model.observe("calls", NegativeBinomial(np.exp(past), steadiness), calls)
    variance = np.log1p(1 / steadiness)  # a lognormal with the gamma's two moments is many times cheaper to draw
    wobble = model.predict("wobble", Normal(-variance / 2, np.sqrt(variance)))
    rate = model.derive("rate", np.exp(future + wobble) * open_hours, labels=intervals)
    model.predict("arrivals", Poisson(rate))
    return model


def _take_out_closures(kept: History, calls: Floats) -> tuple[pd.Index, Mask]:
    """Blank the zeros of closed days and hours. Returns the next open day, and the intervals in which it is open."""
    ahead, is_shut = kept.following(7), np.zeros((7, calls.shape[1]), dtype=bool)
    if kept.is_daily:
        weekdays = kept.table.index.append(ahead).day_of_week.to_numpy()
        past = weekdays[: len(calls)]
        # An hour that is left blank on a day with calls is read as one of zeros.
        filled = np.where(np.isnan(closures.totals(calls)), np.nan, np.nan_to_num(calls))
        unused = _never_called(filled, past, weekdays.max() + 1)
        found = [closures.shut_weekdays(x, weekdays) for x in (closures.totals(calls), filled)]
        for cells, chance in [*found, (unused[past], 1.0 - unused)]:
            calls[cells & (calls == 0)] = np.nan
            is_shut |= chance[weekdays[len(calls) :]] < 0.5
    calls[closures.closed_periods(calls)] = np.nan
    is_shut |= _no_longer_called(calls)
    calls[(calls > BUSY) & (calls > without_extremes(calls, MISTYPED))] = np.nan
    calls[(calls == 0) & (_expected(calls) > BUSY)] = np.nan  # a day that closed early
    first = int(is_shut.all(axis=1).argmin())
    return ahead[first : first + 1], ~is_shut[first]


@quietly
def _expected(calls: Floats) -> Floats:
    """Each cell's count if the day had the usual profile, and the level of its own intervals with calls."""
    profile = np.nansum(calls, axis=0) / np.sum(~np.isnan(calls), axis=0)
    level = np.nansum(calls, axis=1) / ((calls > 0) @ np.nan_to_num(profile))
    return np.outer(np.nan_to_num(level, nan=1.0), profile)


def _never_called(calls: Floats, weekdays: Ints, count: int) -> Mask:
    """Weekdays x intervals with no call yet, though many were due. One such week is enough for part of a day."""
    by_weekday = np.arange(count)[:, None] == weekdays
    came, due = by_weekday @ np.nan_to_num(calls), by_weekday @ np.where(calls == 0, _expected(calls), 0)
    return (came == 0) & (due > BUSY) & came.any(axis=1, keepdims=True)


def _no_longer_called(calls: Floats) -> Mask:
    """Intervals that are always blank, or have had only zeros for a week of open days though many calls were due."""
    latest = np.flatnonzero((calls > 0).any(axis=1))[-WEEK:]
    due = np.sum(np.where(calls == 0, _expected(calls), 0)[latest], axis=0)
    return np.isnan(calls).all(axis=0) | ((due > WEEK * BUSY) & ~(calls[latest] > 0).any(axis=0))


def _calendar(kept: History, dates: Any) -> tuple[Ints, Floats, Floats]:
    """For each open day and the next: its weekday from 0, whether it follows a closure, and how near a month's turn."""
    if not kept.is_daily:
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
