"""Long tables, with a row per date and series: turned into dates x series, or told how to be."""

import re
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints, Mask
from bpsp_opt.dates import TOTAL, dated
from bpsp_opt.errors import DataError, listing
from bpsp_opt.tables import as_pandas, to_floats

CALL = "bp.tidy_history(table, date=..., series=..., value=...)"
DATE_NAME = re.compile(r"(?i)(.*[\s_])?(date|ds|day|week|month|period|time|timestamp)([\s_](id|no|number))?")
DATE_TEXT = re.compile(r"\s*\d{1,4}[./-]\d\d?[./-]\d{1,4}")
STRAY = 5  # ones per zero, beyond which the zeros of slow days are missing
RARE = 0.01  # the chance below which a weekday with no rows was closed, and not just quiet


def refuse_if_long(table: pd.DataFrame, owner: str) -> None:
    """A table whose dates repeat, in a column or beside a column of names, is told how to name its columns."""
    text = [j for j, dtype in enumerate(table.dtypes) if dtype.kind not in "biuf"]
    if table.index.dtype.kind in "iu" and table.index.is_unique and table.shape[1] > 1:
        named = np.flatnonzero(table.columns.to_flat_index().astype(str).str.fullmatch(DATE_NAME.pattern))
        dates = [j for j in (*text, *named) if j in named or _holds_dates(table.iloc[:, j])]
        is_long = bool(dates) and table.iloc[:, dates[0]].dropna().duplicated().any()
    else:
        dates, is_long = [], bool(text) and table.index.has_duplicates
    if not is_long and not dates:
        return
    date = f"date={table.columns[dates[0]]!r}" if dates else None
    if not is_long:
        raise DataError(
            f"{owner} has its dates in a column, but dates belong in the index: bp.tidy_history(table, {date})."
        )
    names = [table.columns[j] for j in text if j not in dates]
    series = f"series={names[0] if len(names) == 1 else names!r}" if names else "series=..."
    raise DataError(
        f"{owner} looks like a long table, with duplicate dates and the columns {listing(table.columns)}. Name "
        f"them: bp.tidy_history(table, {date or 'date=...'}, {series}, value=...)."
    )


def _holds_dates(column: pd.Series) -> bool:
    first = column.dropna().head(1)
    return column.dtype.kind == "M" or any(DATE_TEXT.match(str(cell)) for cell in first)


def _with_columns(table: Any, names: list[Any]) -> pd.DataFrame:
    """The table with these among its columns, though they were levels of its index."""
    rows = as_pandas(table)
    rows = rows.to_frame() if isinstance(rows, pd.Series) else rows
    if not isinstance(rows, pd.DataFrame):
        raise DataError(f"A table with named columns must be a DataFrame, not a {type(table).__name__}.")
    if not all(pd.api.types.is_hashable(name) for name in names) or len(set(names)) < len(names):
        raise DataError(f"`date`, `series` and `value` must name different columns, not {listing(names)}.")
    if levels := [name for name in names if name not in rows and name in rows.index.names]:
        rows = rows.reset_index(levels)
    if wrong := [name for name in names if list(rows.columns).count(name) != 1]:
        raise DataError(f"The table needs one column named {listing(wrong)}. It has {listing(rows.columns, 20)}.")
    return rows


def with_index(table: Any, date: Any) -> pd.DataFrame:
    return _with_columns(table, [date]).set_index(date)


def pivoted(table: Any, date: Any, series: Any, value: Any, max_cells: int) -> tuple[pd.DataFrame, bool]:
    """Sums by day and series, and whether the table lists only what was sold."""
    keys = [] if series is None else list(series) if isinstance(series, list | tuple) else [series]
    rows = _with_columns(table, [name for name in (date, *keys, value) if name is not None])
    if value is None:
        others = [name for name in rows if name != date and name not in keys]
        if len(others) != 1:
            raise DataError(f"Say which of the columns {listing(others)} holds the numbers, with value=.")
        value = others[0]
    rows = (rows if date is None else rows.set_index(date))[[*keys, value]]
    rows = rows[rows.notna().any(axis=1).to_numpy()]
    if rows.empty:
        raise DataError("The table has no data. Check sep= in pandas.read_csv.")
    day_codes, labels = rows.index.factorize()
    if (day_codes < 0).any():
        raise DataError("The table has a row with values but no date, perhaps of totals. Date it or drop it.")
    days = dated(labels, "The table")
    day_of_label, days = (days.normalize() if isinstance(days, pd.DatetimeIndex) else days).factorize(sort=True)
    series_codes, columns = _series(rows[keys]) if keys else (0, pd.Index([value]))
    if len(days) * len(columns) > max_cells:
        raise DataError(f"{len(days):,} dates x {len(columns):,} series are past the limit of {max_cells:,} cells.")

    values = to_floats(rows[value], f"The column {value!r}")
    cells, size = day_of_label[day_codes] * len(columns) + series_codes, len(days) * len(columns)
    listed, known = np.bincount(cells, minlength=size), np.bincount(cells, ~np.isnan(values), size)
    sums = np.bincount(cells, np.where(np.isnan(values), 0, values), size)
    lists_only_sales = _lists_only_sales(values, listed)
    sums[(known == 0) & ((listed > 0) | (not lists_only_sales))] = np.nan
    return pd.DataFrame(sums.reshape(len(days), -1), days, columns), lists_only_sales


def _lists_only_sales(values: Floats, listed: Ints) -> bool:
    """Whether any zeros are strays, such as a void line or a sale that was returned. `listed` counts each cell's rows.

    A table that keeps its zeros repeats no cell, and has nearly as many zeros as ones, or else few cells left out.
    """
    zeros = np.sum(values == 0)
    are_too_few = STRAY * zeros < min(np.sum(values == 1), np.sum(listed == 0))
    return bool(zeros == 0 or (zeros < RARE * len(values) and (listed.max() > 1 or are_too_few)))


def _series(keys: pd.DataFrame) -> tuple[np.ndarray, pd.Index]:
    """Each row's series, and the series in order."""
    for name, column in keys.items():
        if column.isna().any():
            raise DataError(
                f"The table has a row with no {name!r}, on {column.index[column.isna()][0]}. Fill or drop it."
            )
        if totals := [label for label in column.unique() if TOTAL.fullmatch(str(label))]:
            raise DataError(f"The table has totals rows, whose {name!r} is {totals[0]!r}. Drop them.")
        _refuse_two_spellings(name, column.unique())
    groups = keys.reset_index(drop=True).astype(object).infer_objects().groupby(list(keys.columns))
    return groups.ngroup().to_numpy(), groups.size().index


def _refuse_two_spellings(name: Any, labels: Any) -> None:
    """They would split one series' sales between two."""
    seen: dict[str, Any] = {}
    for label in labels:
        other = seen.setdefault(normalize("NFKC", str(label)).strip(" \t.").casefold(), label)
        if other is not label:
            raise DataError(f"The column {name!r} holds both {other!a} and {label!a}. Spell them alike, or rename one.")


def on_closed_weekdays(days: pd.DatetimeIndex, listed: pd.DatetimeIndex) -> Mask:
    """Which days fall on a weekday that has no row, though chance would have given it one."""
    passed, seen = (np.bincount(dates.day_of_week, minlength=7) for dates in (days, listed))
    quiet = 1 - seen.sum() / passed[seen > 0].sum()
    return ((seen == 0) & (quiet**passed < RARE))[days.day_of_week]
