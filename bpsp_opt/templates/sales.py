"""What the demand model needs to know about a table of sales, as plain arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import DataError
from bpsp_opt.history import History
from bpsp_opt.tables import refuse_cells
from bpsp_opt.templates import prior_scales, zeros

RECENT_CELLS = 50_000  # older periods have no shock, and their span's trend, so that their rows can be pooled
CLOSED = 20.0  # expected sales from which a period of nothing but zeros was a closed one


class Sales:
    @quietly
    def __init__(self, history: Any, horizon: int, features: Mapping[str, Any] | None, stockouts: Any) -> None:
        kept = History(history)
        dates, self.series, self.ahead = kept.table.index, kept.table.columns, kept.following(horizon)
        self.values, self.periods = kept.table.to_numpy(copy=True), len(dates)
        why = "sales cannot be negative. Leave returns out, or write NaN."
        refuse_cells(self.values < 0, self.values, "The history", why, (dates.astype(str), self.series))
        if np.isnan(self.values).all():
            raise DataError("The history has no values at all, so nothing gives demand a scale. Add at least one.")
        self.censored = self._censored(kept, stockouts)
        self.are_counts = bool((np.nan_to_num(self.values) % 1 == 0).all())
        self._drop_closed_periods()
        unlisted = zeros.before_launch(self.values)
        self.values[unlisted], self.censored[unlisted] = np.nan, False
        self.pack = zeros.packs(self.values) if self.are_counts else np.ones(len(self.series))
        self.values /= self.pack

        is_dated = isinstance(dates, pd.DatetimeIndex)
        days = (dates[-1] - dates[0]).days / (len(dates) - 1) if is_dated and len(dates) > 1 else 1.0
        self._set_seasons(dates.append(self.ahead), kept.season, days)
        uncensored = np.where(self.censored & (self.values == 0), np.nan, self.values)
        self.scales = prior_scales.measured(
            uncensored, self.phase[: self.periods], kept.season if kept.season <= 12 else 1, prior_scales.typical(days)
        )
        self.has_own_seasons = self.season == 7 or (self.scales.own_season > 0.12 and self.periods * days > 700)

        first = 4 if days < 7 else 2
        self.span, centres = _spans(np.arange(self.periods)[::-1], first)
        ages = (self.ahead - dates[-1]).days.to_numpy() / days if is_dated else np.arange(1.0, horizon + 1)
        self.span_ahead, ahead = _spans(np.rint(ages - ages[0]).astype(int), first)
        self.gaps, self.gaps_ahead = np.diff(centres), np.diff(ahead + ages[0], prepend=-centres[0])
        self.recent = min(self.periods, max(14, RECENT_CELLS // len(self.series)))
        back = np.arange(self.periods)[::-1]
        fading = self.periods * -np.expm1(-ages / self.periods)  # a trend runs on for about as long as it was seen
        self.years = np.append(-np.where(back < self.recent, back, centres[self.span]), fading) * days / 365
        self._set_levels()
        self.run_class = zeros.run_classes(uncensored)
        self.features = {
            name: _standardised(x, self.periods) for name, x in kept.features(features, self.ahead).items()
        }

    def _censored(self, kept: History, stockouts: Any) -> Array:
        if stockouts is None:
            return np.zeros(self.values.shape, dtype=bool)
        flags = np.broadcast_to(kept.alongside(stockouts, kept.table.index, "`stockouts`"), self.values.shape)
        if np.isnan(flags).all():
            raise DataError("`stockouts` has no value on any of the history's dates. Give it the history's layout.")
        why = "it must be True or False. For hours out of stock, pass `hours > 0`."
        refuse_cells(
            (flags != 0) & (flags != 1) & ~np.isnan(flags),
            flags,
            "`stockouts`",
            why,
            (kept.table.index.astype(str), self.series),
        )
        return (flags == 1) & ~np.isnan(self.values)

    def _drop_closed_periods(self) -> None:
        selling = np.nansum(self.values > 0, axis=1)
        if np.median(selling) >= 3 and (not self.are_counts or np.median(np.nansum(self.values, axis=1)) >= CLOSED):
            self.values[selling == 0], self.censored[selling == 0] = np.nan, False

    def _set_seasons(self, dates: Any, season: int, days: float) -> None:
        """Weekdays for daily tables, and months for the others; long daily tables get both."""
        self.season, self.phase, self.month = 1, np.zeros(len(dates), dtype=int), None
        if season == 7:
            self.season, self.phase = 7, dates.day_of_week.to_numpy()
            self.month = dates.month.to_numpy() - 1 if self.periods > 540 else None
        elif season > 1 and self.periods * days > 330:
            self.season = min(season, 12)
            self.phase = (dates.month.to_numpy() - 1) * self.season // 12

    def _set_levels(self) -> None:
        """Each series' log mean; and the centre and sd of those that sell, less what counting noise adds."""
        totals, counts = np.nansum(self.values, axis=0), np.sum(~np.isnan(self.values), axis=0)
        overall = totals.sum() / counts.sum() or 1 / counts.sum()
        floor = 0.5 if self.are_counts else 0.01 * np.min(totals[totals > 0], initial=overall)
        logs, seen = np.log((totals + floor) / np.maximum(counts, 1)), (totals if totals.any() else counts) > 0
        self.centre = float(np.mean(logs[seen]))
        self.log_means = np.where(counts > 0, logs, self.centre)
        noise = np.sum((np.nansum((self.values / totals) ** 2, axis=0) - 1 / counts)[totals > 0])
        squares = np.sum((logs[seen] - self.centre) ** 2)
        self.spread = float(np.sqrt((max(squares - noise, squares / 4) + 3) / (seen.sum() + 2)))


def _spans(ages: Array, first: int) -> tuple[Array, Array]:
    """Spans of `first`, `first`, twice that, and so on: each age's span, and each span's mean age."""
    span = np.unique(
        np.where(ages < first, 0, np.log2(np.maximum(ages // first, 1)).astype(int) + 1), return_inverse=True
    )[1]
    return span, np.bincount(span, ages) / np.bincount(span)


def _standardised(values: Array, periods: int) -> tuple[Array, bool]:
    """A 0/1 feature as it is; any other in standard deviations about each series' own mean."""
    if np.isin(values[~np.isnan(values)], (0, 1)).all():
        return np.nan_to_num(values), True
    counts = np.sum(~np.isnan(values[:periods]), axis=0)
    centred = np.nan_to_num(
        values - np.where(counts > 0, np.nansum(values[:periods], axis=0) / np.maximum(counts, 1), values[periods])
    )
    sd = np.sqrt(np.sum(centred[:periods] ** 2) / max(counts.sum(), 1))
    # A feature that has hardly varied must not make the horizon's value look a hundred sds away.
    return centred / (max(sd, np.abs(centred[periods:]).max() / 4) or 1.0), False
