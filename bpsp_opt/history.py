"""A history as people keep it, put on a regular calendar or refused with the cause."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array
from bpsp_opt.errors import DataError, listing
from bpsp_opt.tables import refuse_cells, to_floats

MAX_CELLS = 20_000_000
SERIALS = 32_874, 54_789  # 1990 to 2050, as spreadsheets count days
TOTAL = re.compile(r"(?i)\s*(grand\s+)?(totals?|sum|summe|gesamt|all)\s*:?\s*")
DAY_AND_MONTH = re.compile(r"\s*(\d{1,2})[./-](\d{1,2})[./-](\d{2}|\d{4})\b.*")


def dated(index: Any, owner: str) -> Any:
    """Dates as a DatetimeIndex with no time zone. Whole numbers stay period numbers."""
    if isinstance(index, pd.MultiIndex):
        raise DataError(f"{owner} has several index levels. Pivot it to one row per date and one column per series.")
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp().as_unit("us")
    index = index.infer_objects()
    if index.dtype.kind in "iuf":
        if (index % 1 != 0).any():
            raise DataError(f"{owner} is indexed by {listing(index)}, which are not dates. Put the dates in the index.")
        index = index.astype("int64")
        if len(index) and index.min() >= SERIALS[0] and index.max() <= SERIALS[1]:
            raise DataError(
                f"{owner} is indexed by {listing(index, 3)}, which look like a spreadsheet's serial dates. Convert "
                "them with pandas.to_datetime(..., unit='D', origin='1899-12-30'), or number the periods from 1."
            )
        is_compact = ((index >= 19000101) & (index <= 21001231)).all() or ((index >= 190001) & (index <= 210012)).all()
        if not is_compact or not len(index):
            return index
        index = pd.Index([str(number) + "01" * (number < 10**6) for number in index])
    if not isinstance(index, pd.DatetimeIndex):
        index = _parsed(index.astype(str).str.strip(), owner)
    return index.tz_localize(None).as_unit("us")


def _parsed(text: Any, owner: str) -> Any:
    if totals := [label for label in text if TOTAL.fullmatch(label)]:
        raise DataError(f"{owner} has a totals row, {totals[0]!r}. Drop it.")
    pairs = np.array(
        [match.groups()[:2] for label in text if (match := DAY_AND_MONTH.fullmatch(label))], dtype=int
    ).reshape(-1, 2)
    day_first, month_first = (pairs[:, 0] > 12).any(), (pairs[:, 1] > 12).any()
    if (day_first and month_first) or (day_first == month_first and (pairs[:, 0] != pairs[:, 1]).any()):
        raise DataError(
            f"The dates of {owner[0].lower() + owner[1:]} are ambiguous: in {listing(text, 3)}, day and month "
            "could be either way round. Convert them with pandas.to_datetime(..., dayfirst=...)."
        )
    # Year-first dates among them must not be read day first too.
    dates = pd.Series(pd.NaT, range(len(text)), dtype="datetime64[us]")
    is_paired = np.array([bool(DAY_AND_MONTH.fullmatch(label)) for label in text], dtype=bool)
    for own, first in ((is_paired, bool(day_first)), (~is_paired, False)):
        with suppress(ValueError):  # time zones that differ
            found = pd.to_datetime(text[own], format="mixed", dayfirst=first, errors="coerce").tz_localize(None)
            dates[own] = found.where(found.year >= 1800).as_unit("us")
    if dates.isna().any():
        raise DataError(
            f"{owner} has the row label {text[dates.isna().argmax()]!r}, which is not a date. Put only dates in the "
            "index (index_col= in pandas.read_csv; also check sep=, and skiprows= for a title)."
        )
    return pd.DatetimeIndex(dates)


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
    months, days = (np.diff(dates.year * 12 + dates.month), np.diff(dates.normalize()) // np.timedelta64(1, "D"))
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
        table.index = self._snapped(table.index)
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

    def _snapped(self, dates: Any) -> Any:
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

    def following(self, count: int) -> Any:
        """The next periods. Weekdays that a history of three weeks or more never has a row for are skipped."""
        index = self.table.index
        if self.step == 1:
            return pd.RangeIndex(index[-1] + 1, index[-1] + 1 + count)
        dates = pd.date_range(
            index[-1], periods=7 * count + 8 if self.season == 7 else count + 1, freq=self.step, unit="us"
        )[1:]
        open_days = index[self.table.notna().any(axis=1)].day_of_week
        return (
            dates[dates.day_of_week.isin(open_days)]
            if self.season == 7 and len(index) >= 19 and len(open_days)
            else dates
        )[:count]

    def alongside(self, data: Any, dates: Any, owner: str) -> Array:
        """A Series by date as one column, or a DataFrame in the history's layout, at these dates; else NaN."""
        table, columns = _tidy(data, owner), self.table.columns
        if isinstance(table.index, pd.DatetimeIndex) != isinstance(dates, pd.DatetimeIndex):
            raise DataError(f"{owner} is indexed by {listing(table.index, 2)}, unlike the history. Index both by date.")
        table.index = self._snapped(table.index)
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
