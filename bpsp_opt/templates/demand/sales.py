"""A table of sales and what is known beside it, checked and turned into plain arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints, Mask, quietly
from bpsp_opt.calendars import YEAR
from bpsp_opt.errors import DataError
from bpsp_opt.history import History
from bpsp_opt.tables import refuse_cells
from bpsp_opt.templates import closures
from bpsp_opt.templates.demand.off_seasons import off_season
from bpsp_opt.templates.demand.siblings import groupings

MAX_PERIODS = 1500  # four years of days; older ones cost time and tell little
FINE_UNIT = 1e-6  # of the smallest series' mean sale: quantities that are not counts are counted in these
WHOLE_SALES = 5  # whole numbers in a row that are no chance among weights
PACK_NATS = 2.0  # how unlikely by chance a common factor must be, to count as a pack
Judge = Callable[
    [Floats, Any], tuple[Mask, Floats]
]  # the cells that were shut, and the horizon's chances of being open


class Sales:
    """The checked table, as `demand_model` hands it to the `terms` method of an `Effect`.

    Attributes
    ----------
    values : periods x series
        Sales in each series' `unit`. NaN where there is nothing to learn, as on a closed day.
    series, dates : Index
        The columns; and the rows of the history, followed by those of the horizon.
    periods, horizon : int
        How many of the dates are past, and how many are ahead.
    days : float
        The usual length of a period.
    middles, lengths : DatetimeIndex and array, or None
        The middle and the length in days of each period, if the history has dates.
    features : dict
        Arrays of dates x series, or dates x 1.
    prices : dates x series, or None

    Examples
    --------
    >>> class Peek(bp.demand.Effect):
    ...     def terms(self, sales):
    ...         print(sales.periods, sales.horizon, len(sales.dates))
    ...         return []
    >>> model = bp.demand_model(pd.Series([9, 12, 10], pd.date_range("2024-01-01", periods=3)), 2, parts=[Peek()])
    3 2 5
    """

    @quietly
    def __init__(
        self,
        history: Any,
        horizon: int,
        features: Mapping[str, Any] | None,
        stockouts: Any,
        prices: Any,
        attributes: Any,
    ) -> None:
        kept = History(history)
        why = "sales cannot be negative. Leave returns out, or write NaN."
        refuse_cells(kept.table.to_numpy() < 0, kept.table.to_numpy(), "The history", why, _labels(kept))
        kept.table = kept.table.iloc[-MAX_PERIODS:]
        self.values, ahead = np.array(kept.table, order="C"), kept.following(horizon)
        if np.isnan(self.values).all():
            raise DataError("The history has no values at all, so nothing gives demand a scale. Add at least one.")
        self.series, self.dates = kept.table.columns, kept.table.index.append(ahead)
        self.periods, self.horizon, self.days = len(self.values), horizon, kept.calendar.days
        self.middles: Any
        self.lengths: Any
        self.middles, self.lengths = kept.spans(horizon) if kept.is_dated else (None, None)
        self.features = kept.features(features, ahead)
        self.prices = None if prices is None else _prices(kept, prices, self.dates)
        self.groupings = groupings(self.series, attributes)

        self.censored = _censored(kept, stockouts)
        self.values[self.censored & (self.values == 0)] = np.nan  # "at least nothing" says nothing
        self.are_counts = _are_counts(self.values)
        self._set_openings()
        self.censored &= ~np.isnan(self.values)
        self._set_units()

    @property
    def years(self) -> float:
        """How long the history is; 0 if it has no dates."""
        return 0.0 if self.middles is None else self.periods * self.days / YEAR

    @property
    def launched(self) -> Mask:
        """The cells from each series' first sale on; all of them, for a series that has never sold."""
        sold = self.values > 0
        return np.logical_or.accumulate(sold) | ~sold.any(axis=0)

    def _set_openings(self) -> None:
        """Take out the zeros that the calendar explains, and note each period's chance of being open."""
        self.chance_open = np.ones((self.horizon, len(self.series)))
        is_daily = self.middles is not None and self.days == 1
        if is_daily:
            self._shut(self.middles.day_of_week.to_numpy(), _shut_weekdays)
        for values in map(np.nan_to_num, self.features.values()):
            if np.isin(values, (0, 1)).all():
                is_shared = bool((values == values[:, :1]).all())
                self._shut(values[:, 0 if is_shared else slice(None)].astype(int), _shut_cells, whole=is_shared)
        if self.years > 1:
            self._shut(
                self.middles, lambda values, middles: off_season(values, middles, self.days, _are_counts(values))
            )
        if self.years > 1 and is_daily:
            self._shut((self.middles.month * 31 + self.middles.day).to_numpy(), _shut_cells, by_series=False)
        self.values[closures.closed_periods(self.values)] = np.nan

    def _shut(self, phases: Any, judge: Judge, whole: bool = True, by_series: bool = True) -> None:
        """The whole table is judged first: a slow series alone cannot tell a closed day from a quiet one."""
        for is_whole in [True] * whole + [False] * (by_series and len(self.series) > 1):
            cells, chance = judge(closures.totals(self.values) if is_whole else self.values, phases)
            self.values[cells & (self.values == 0)] = np.nan
            self.chance_open *= chance

    def _set_units(self) -> None:
        selling, amounts = np.sum(self.values > 0, axis=0), np.nan_to_num(self.values)
        pack = np.maximum(np.gcd.reduce(amounts.clip(max=2**53).astype(np.int64), axis=0), 1)
        # Only slow series have packs: a steady 10 a day is not one pack by chance.
        is_slow = selling <= np.sum((self.values == 0) & self.launched, axis=0)
        self.unit = np.where((selling * np.log(pack) > PACK_NATS) & is_slow, pack, 1.0)
        if not self.are_counts.all():
            sale = (amounts.sum(axis=0) / selling)[(selling > 0) & ~self.are_counts]
            self.unit[~self.are_counts] = FINE_UNIT * max(sale.min(), FINE_UNIT * sale.max())
        self.values /= self.unit


def _are_counts(values: Floats) -> Mask:
    """Which series are counted, and not weighed. One with too few sales to tell is like most of the others."""
    is_whole = ~(np.nan_to_num(values) % 1).any(axis=0)
    is_plain = ~is_whole | (np.sum(values > 0, axis=0) >= WHOLE_SALES)
    return is_whole & (is_plain | (np.sum(is_plain & is_whole) >= np.sum(~is_whole)))


def without_extremes(values: Floats, share: float = 0.1, factor: float = 5.0) -> Floats:
    """Capped at `factor` times what a `share` of each column's positive values exceed, and at least one does."""
    ordered, positive = np.sort(np.nan_to_num(values), axis=0), np.sum(values > 0, axis=0)
    above = np.ceil(share * np.maximum(positive - 1, 0)).astype(int)
    return np.minimum(values, factor * np.take_along_axis(ordered, -1 - above[None], axis=0))


def _shut_cells(values: Floats, phases: Ints) -> tuple[Mask, Floats]:
    is_shut, chance = closures.shut_phases(values, phases)
    past, ahead = np.split(phases.reshape(len(phases), -1), [len(values)])
    return np.take_along_axis(is_shut, past, axis=0), np.take_along_axis(chance, ahead, axis=0)


def _shut_weekdays(values: Floats, weekdays: Ints) -> tuple[Mask, Floats]:
    cells, chance = closures.shut_weekdays(values, weekdays)
    return cells, chance[weekdays[len(values) :]]


def _labels(kept: History) -> tuple[pd.Index, pd.Index]:
    return kept.table.index.astype(str), kept.table.columns


def _censored(kept: History, stockouts: Any) -> Mask:
    if stockouts is None:
        return np.zeros(kept.table.shape, dtype=bool)
    flags = np.broadcast_to(kept.alongside(stockouts, kept.table.index, "`stockouts`"), kept.table.shape)
    if np.isnan(flags).all():
        raise DataError("`stockouts` has no value on any of the history's dates. Give it the history's layout.")
    why = "it must be True or False. For hours out of stock, pass `hours > 0`."
    refuse_cells((flags != 0) & (flags != 1) & ~np.isnan(flags), flags, "`stockouts`", why, _labels(kept))
    return np.array(flags == 1, order="C")


def _prices(kept: History, prices: Any, dates: pd.Index) -> Floats:
    """A gap or a zero keeps the price before it, as exports have none where nothing sold."""
    values, periods = kept.alongside(prices, dates, "`prices`"), len(kept.table)
    labels = dates.astype(str), kept.table.columns
    refuse_cells(values < 0, values, "`prices`", "a price cannot be negative. Write NaN for a gap.", labels)
    table = pd.DataFrame(np.where(values > 0, values, np.nan))
    is_blank = table.isna().all(axis=1).to_numpy()
    if is_blank[periods:].any():
        where = labels[0][periods + is_blank[periods:].argmax()]
        raise DataError(f"`prices` does not cover the horizon: it has no price for {where}. Extend it.")
    if is_blank[:periods].all():
        raise DataError("`prices` has no value on any of the history's dates. Give it the history's layout.")
    return table.ffill().bfill().fillna(1.0).to_numpy()
