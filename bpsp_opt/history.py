"""A history as people keep it, put on a regular calendar or refused with the cause."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import long_tables
from bpsp_opt.arrays import Floats, Ints, quietly
from bpsp_opt.calendars import DAY, Fiscal, read_calendar
from bpsp_opt.dates import TOTAL, dated, indexed_by_date
from bpsp_opt.errors import DataError, listing
from bpsp_opt.tables import as_pandas, is_foreign, refuse_cells, to_floats

MAX_CELLS = 20_000_000


def _tidy(data: Any, owner: str) -> pd.DataFrame:
    """Floats by sorted, distinct dates, without rows and columns that are blank, label and all."""
    data = indexed_by_date(data)
    if not isinstance(data, pd.DataFrame | pd.Series):
        raise DataError(
            f"{owner} must be a DataFrame or a Series, with dates in its index; not a {type(data).__name__}."
        )
    table = data.to_frame() if isinstance(data, pd.Series) else data
    is_blank = table.isna().to_numpy()
    unnamed = table.columns.to_flat_index().astype(str).str.match(r"Unnamed: \d+$|\s*$") & is_blank.all(axis=0)
    undated = pd.isna(table.index.to_flat_index()) | (table.index.to_flat_index().astype(str).str.strip() == "")
    if (undated & ~is_blank.all(axis=1)).any():
        raise DataError(f"{owner} has a row with values but no date, perhaps of totals. Date it or drop it.")
    table = table.loc[~undated, ~unnamed]
    long_tables.refuse_if_long(table, owner)
    dates = dated(table.index, owner)
    values = to_floats(table, owner)
    if table.columns.has_duplicates:
        raise DataError(
            f"{owner} has duplicate columns: {listing(table.columns[table.columns.duplicated()])}. Merge or rename."
        )
    keep = ~(dates.duplicated(keep=False) & np.isnan(values).all(axis=1))
    if dates[keep].has_duplicates:
        twice = listing(str(date).removesuffix(" 00:00:00") for date in dates[keep][dates[keep].duplicated()].unique())
        raise DataError(
            f"{owner} has duplicate dates: {twice}. Sum or drop the repeats, so that each date has one row. "
            f"If the table is long, name its columns: {long_tables.CALL}."
        )
    refuse_cells(np.isinf(values), values, owner, "values must be finite. Write NaN for a gap.", tuple(table.axes))
    return pd.DataFrame(values[keep], dates[keep], table.columns).sort_index()


class History:
    """`table` has one row for every period from the first to the last, NaN where the history had none.

    `season` is 7 for days, 52 for weeks, 12 for months, and 1 for period numbers.
    """

    def __init__(self, history: Any, owner: str = "The history", sparse: bool = False) -> None:
        if np.prod(np.shape(history) if hasattr(history, "shape") else 0) > MAX_CELLS:
            raise DataError(f"{owner} is past the limit of {MAX_CELLS:,} cells. Split it by series.")
        table = _tidy(history, owner)
        if table.empty:
            raise DataError(f"{owner} has no data. Check sep= and index_col= in pandas.read_csv.")
        self.calendar = read_calendar(table.index, owner, sparse)
        self.season, self.is_dated = self.calendar.season, isinstance(table.index, pd.DatetimeIndex)
        table.index = self.snapped(table.index)
        first, last = table.index[[0, -1]]
        periods = int((last - first).days / self.calendar.days if self.is_dated else last - first) + 1
        if periods > max(1000, 50 * len(table)) or periods * table.shape[1] > MAX_CELLS:
            raise DataError(
                f"{owner} has {len(table)} rows between {first} and {last}. One of those dates may be mistyped."
            )
        stamps = self.calendar.stamps(first, periods + periods // 50 + 3)  # some years have a period more
        self.table = table.reindex(stamps[: stamps.searchsorted(last, "right")])
        self._refuse_totals(table, owner)

    def snapped(self, dates: pd.Index) -> pd.Index:
        return self.calendar.snapped(dates) if isinstance(dates, pd.DatetimeIndex) and self.is_dated else dates

    def _refuse_totals(self, table: pd.DataFrame, owner: str) -> None:
        """A totals row that carries a date or a number, and a column named as a total that is one."""
        values = np.nan_to_num(table.to_numpy())
        if len(values) > 4 and (values[:-1] != 0).sum() > 6 and np.allclose(values[-1], values[:-1].sum(axis=0)):
            raise DataError(f"{owner}'s last row is the sum of the others: a totals row. Drop it.")
        for j, name in enumerate(table.columns):
            if TOTAL.fullmatch(str(name)) and values.shape[1] > 2 and np.allclose(2 * values[:, j], values.sum(axis=1)):
                raise DataError(
                    f"{owner}'s column {name!r} is the sum of the others. Drop it: totals follow from the series."
                )

    @property
    def is_daily(self) -> bool:
        return self.is_dated and self.calendar.days == 1

    @property
    def open_weekdays(self) -> Ints:
        """All but those that have passed twice with no value; or once, for a whole weekend."""
        weekday = self.table.index.day_of_week
        passed, filled = np.bincount(weekday, minlength=7), np.bincount(weekday, self.table.notna().any(axis=1), 7) > 0
        is_closed = ~filled & (passed >= 2)
        is_closed[5:] |= passed[5:].all() and not filled[5:].any()
        return np.flatnonzero(~is_closed | ~filled.any())

    def following(self, count: int) -> pd.Index:
        """The next periods, without the weekdays that are always blank."""
        last = self.table.index[-1]
        if not self.is_daily:
            return self.calendar.stamps(last, count + 1)[1:]
        dates = self.calendar.stamps(last, 7 * count + 1)[1:]
        return dates[dates.day_of_week.isin(self.open_weekdays)][:count]

    def spans(self, horizon: int) -> tuple[pd.DatetimeIndex, Floats]:
        """The middle day and the length in days of each period, through the horizon of a dated history."""
        stamps, calendar = self.table.index.append(self.following(horizon)), self.calendar
        lengths, at_ends = np.full(len(stamps), float(calendar.days)), False
        if not calendar.is_even:
            gaps = np.diff(calendar.stamps(stamps[0], len(stamps) + 3)) / np.timedelta64(1, "D")
            # The gap before the first stamp is unknown. It is that of the same period in the next cycle.
            before = gaps[2] if isinstance(calendar, Fiscal) else calendar.days
            forward, backward = gaps[: len(stamps)], np.append(before, gaps)[: len(stamps)]
            at_ends = bool(calendar.stamps_ends)
            if calendar.stamps_ends is None:
                at_ends = self._roughness(backward) < self._roughness(forward)
            lengths = backward if at_ends else forward
        return stamps + pd.to_timedelta((lengths - 1) // 2 * (-1 if at_ends else 1), "D"), lengths

    @quietly
    def _roughness(self, lengths: Floats) -> float:
        """How much sales per day jump from one period to the next, if the periods have these lengths."""
        rates = self.table.mean(axis=1).to_numpy() / lengths[: len(self.table)]
        return float(np.nansum(np.abs(np.diff(rates)) / (rates[1:] + rates[:-1])))

    def alongside(self, data: Any, dates: Any, owner: str) -> Floats:
        """A Series by date as one column, or a DataFrame in the history's layout, at these dates; else NaN."""
        table, columns = _tidy(data, owner), self.table.columns
        if isinstance(table.index, pd.DatetimeIndex) != isinstance(dates, pd.DatetimeIndex):
            raise DataError(f"{owner} is indexed by {listing(table.index, 2)}, unlike the history. Index both by date.")
        table.index = self.snapped(table.index)
        is_finer = self.is_dated and len(table) > 2 and np.median(np.diff(table.index)) < self.calendar.days / 2 * DAY
        if table.index.has_duplicates or is_finer:
            raise DataError(
                f"{owner} has several rows in one of the history's periods. Resample it to the same periods."
            )
        if as_pandas(data).ndim == 2 and not (is_foreign(data) and table.shape[1] == 1):
            if len(missing := columns.difference(table.columns, sort=False)):
                raise DataError(
                    f"{owner} lacks the series {listing(missing)}. Give it the history's columns, or pass a Series."
                )
            table = table[columns]
        return table.reindex(dates).to_numpy()

    def features(self, features: Mapping[str, Any] | None, future: Any) -> dict[str, Floats]:
        """Each over the history and then the horizon. A gap is allowed only where the history has one."""
        features = indexed_by_date(features)
        if not isinstance(features, Mapping | pd.DataFrame | None):
            raise DataError("`features` must be a dict from names to Series or DataFrames by date.")
        dates, found = self.table.index.append(future), {}
        needed = np.vstack([self.table.notna(), np.ones((len(future), self.table.shape[1]), dtype=bool)])
        for name, data in ({} if features is None else features).items():
            values = self.alongside(data, dates, f"The feature {name!r}")
            if (gaps := (np.isnan(values) & needed).any(axis=1)).any():
                part = "the horizon" if gaps[len(self.table) :].any() else "the history"
                where = listing(str(date).removesuffix(" 00:00:00") for date in dates[gaps][::-1])
                raise DataError(f"The feature {name!r} does not cover {part}: it has no value for {where}. Extend it.")
            found[str(name)] = values
        return found


def tidy_history(table: Any, date: Any = None, series: Any = None, value: Any = None) -> pd.DataFrame:
    """The table as the ready-made models read it: floats, one row per period in order, NaN for gaps.

    Parameters
    ----------
    table : DataFrame or Series
        Dates x series with the dates in its index, or a long table whose columns are named below.
        A Polars or Arrow table will do.
    date : column name, optional
        The column of dates, if they are not the index.
    series : column name or list of them, optional
        The columns that say whose row it is. Several become a MultiIndex.
    value : column name, optional
        The column of numbers. Rows that repeat a date and series are transactions, and add up.

    Returns
    -------
    DataFrame
        Dates x series. A long table that never records a zero lists only what was sold, so what it
        leaves out is 0, except on weekdays that it never has. In any other, what is left out is NaN.

    Examples
    --------
    >>> days = ["2026-03-02", "2026-03-02", "2026-03-03", "2026-03-04"]
    >>> rows = pd.DataFrame({"day": days, "item": ["tea", "tea", "milk", "tea"], "units": [2, 1, 6, 4]})
    >>> bp.tidy_history(rows, date="day", series="item", value="units").to_dict("list")
    {'milk': [0.0, 6.0, 0.0], 'tea': [3.0, 0.0, 4.0]}
    """
    if series is None and value is None:
        return History(table if date is None else long_tables.with_index(table, date)).table
    wide, lists_only_sales = long_tables.pivoted(table, date, series, value, MAX_CELLS)
    kept = History(wide, sparse=lists_only_sales)
    if not lists_only_sales:
        return kept.table
    is_absent = ~kept.table.index.isin(kept.snapped(wide.index))
    if kept.is_daily:
        is_absent &= ~long_tables.on_closed_weekdays(kept.table.index, wide.index)
    kept.table.loc[is_absent] = 0.0
    return kept.table
