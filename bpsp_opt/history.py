"""A history as people keep it, put on a regular calendar or refused with the cause."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array
from bpsp_opt.dates import TOTAL, dated
from bpsp_opt.errors import DataError, listing
from bpsp_opt.tables import refuse_cells, to_floats

MAX_CELLS = 20_000_000


def _tidy(data: Any, owner: str) -> pd.DataFrame:
    """Floats by sorted, distinct dates, without rows and columns that are blank, label and all."""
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
            f"{owner} has duplicate dates: {twice}. Sum or drop the repeats, so that each date has one row."
        )
    refuse_cells(np.isinf(values), values, owner, "values must be finite. Write NaN for a gap.", tuple(table.axes))
    return pd.DataFrame(values[keep], dates[keep], table.columns).sort_index()


def _calendar(dates: Any, owner: str) -> tuple[Any, int]:
    """The offset from one period to the next, and how many make a season."""
    if not isinstance(dates, pd.DatetimeIndex):
        return 1, 1
    if len(dates) < 2:
        return pd.offsets.Day(), 7
    months, days = np.diff(dates.year * 12 + dates.month), np.diff(dates.normalize()) // np.timedelta64(1, "D")
    if days.min() == 0:
        raise DataError(f"{owner} has several rows in one day. Sum them by day, or give each interval a column.")
    if days.min() >= 25 and months.min() > 0 and (days % 7).any():
        step = int(np.gcd.reduce(months))
        return pd.DateOffset(months=step), 12 // step if 12 % step == 0 else 1
    step = int(np.gcd.reduce(days))
    if step % 7 == 0:
        return pd.offsets.Day(7 if len(dates) < 3 else step), 52 if step == 7 else 1
    return pd.offsets.Day(), 7


class History:
    """`table` has one row for every period from the first to the last, NaN where the history had none.

    `season` is 7 for days, 52 for weeks, 12 for months, and 1 for period numbers.
    """

    def __init__(self, history: Any, owner: str = "The history") -> None:
        if np.prod(np.shape(history) if hasattr(history, "shape") else 0) > MAX_CELLS:
            raise DataError(f"{owner} is past the limit of {MAX_CELLS:,} cells. Split it by series.")
        table = _tidy(history, owner)
        if table.empty:
            raise DataError(f"{owner} has no data. Check sep= and index_col= in pandas.read_csv.")
        self.step, self.season = _calendar(table.index, owner)
        table.index = self.snapped(table.index)
        first, last = table.index[[0, -1]]
        periods = (
            last - first + 1
            if self.step == 1
            else (last - first).days // getattr(self.step, "n", 1) // (28 if self._is_monthly else 1)
        )
        if periods > max(1000, 50 * len(table)) or periods * table.shape[1] > MAX_CELLS:
            raise DataError(
                f"{owner} has {len(table)} rows between {first} and {last}. One of those dates may be mistyped."
            )
        self.table = table.reindex(
            pd.RangeIndex(first, last + 1) if self.step == 1 else pd.date_range(first, last, freq=self.step, unit="us")
        )
        self._refuse_totals(table, owner)

    @property
    def _is_monthly(self) -> bool:
        return type(self.step) is pd.DateOffset

    def snapped(self, dates: Any) -> Any:
        if not isinstance(dates, pd.DatetimeIndex):
            return dates
        return dates.to_period("M").to_timestamp().as_unit("us") if self._is_monthly else dates.normalize()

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
    def open_weekdays(self) -> Array:
        """All but those that have passed twice with no value; or once, for a whole weekend."""
        weekday = self.table.index.day_of_week
        passed, filled = np.bincount(weekday, minlength=7), np.bincount(weekday, self.table.notna().any(axis=1), 7) > 0
        is_closed = ~filled & (passed >= 2)
        is_closed[5:] |= passed[5:].all() and not filled[5:].any()
        return np.flatnonzero(~is_closed | ~filled.any())

    def following(self, count: int) -> Any:
        """The next periods, without the weekdays that are always closed."""
        index = self.table.index
        if self.step == 1:
            return pd.RangeIndex(index[-1] + 1, index[-1] + 1 + count)
        if self.season != 7:
            return pd.date_range(index[-1], periods=count + 1, freq=self.step, unit="us")[1:]
        dates = pd.date_range(index[-1], periods=7 * count + 1, unit="us")[1:]
        return dates[dates.day_of_week.isin(self.open_weekdays)][:count]

    def alongside(self, data: Any, dates: Any, owner: str) -> Array:
        """A Series by date as one column, or a DataFrame in the history's layout, at these dates; else NaN."""
        table, columns = _tidy(data, owner), self.table.columns
        if isinstance(table.index, pd.DatetimeIndex) != isinstance(dates, pd.DatetimeIndex):
            raise DataError(f"{owner} is indexed by {listing(table.index, 2)}, unlike the history. Index both by date.")
        table.index = self.snapped(table.index)
        if table.index.has_duplicates:
            raise DataError(
                f"{owner} has several rows in one of the history's periods. Resample it to the same periods."
            )
        if isinstance(data, pd.DataFrame):
            if len(missing := columns.difference(table.columns, sort=False)):
                raise DataError(
                    f"{owner} lacks the series {listing(missing)}. Give it the history's columns, or pass a Series."
                )
            table = table[columns]
        return table.reindex(dates).to_numpy()

    def features(self, features: Mapping[str, Any] | None, future: Any) -> dict[str, Array]:
        """Each over the history and then the horizon. A gap is allowed only where the history has one."""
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


def tidy_history(history: Any) -> pd.DataFrame:
    """The table as the ready-made models read it: floats, one row per period in order, NaN for gaps."""
    return History(history).table
