"""Row labels as dates, however they are spelt; or refused, where that would be a guess."""

import re
from datetime import datetime
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.errors import DataError, listing
from bpsp_opt.tables import as_pandas, is_foreign


def _monday(week: re.Match[str]) -> str:
    return str(pd.to_datetime(f"{week[1]} {week[2]} 1", format="%G %V %u", errors="coerce"))


SERIALS = 32_874, 54_789  # 1990 to 2050, as spreadsheets count days
TOTAL = re.compile(r"(?i)\s*(grand\s+)?(totals?|sum|summe|gesamt|all)\s*:?\s*")
DAY_AND_MONTH = re.compile(r"(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})\b.*")
SPELLINGS: dict[str, Any] = {
    r"(?i)^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,?\s+": "",
    r"(?<=:\d\d)\s*(Z|[+-]\d\d:?\d\d)$": "",  # local time, whatever the offset
    r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$": r"\1",  # a week, as pandas writes it
    r"^(\d{4})[- ]?Q([1-4])$": lambda match: f"{match[1]}-{3 * int(match[2]) - 2:02}-01",
    r"^Q([1-4])[- /]?(\d{4})$": lambda match: f"{match[2]}-{3 * int(match[1]) - 2:02}-01",
    r"^(\d{4})[- ]?W(\d\d)$": _monday,
    r"^(\d{4})[- ]?M(\d\d?)$": r"\1-\2-01",
    r"^(\d\d?)[./-](\d{4})$": r"\2-\1-01",
}
MONTH_NAME = r"(?P<month>jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
NUMBER = r"(?P<number>\d{4}|\d\d?)"
NAMED_MONTHS = [re.compile(rf"(?i){a}[-\s/,']*{b}") for a, b in ((MONTH_NAME, NUMBER), (NUMBER, MONTH_NAME))]


def indexed_by_date(data: Any) -> Any:
    """A Polars or Arrow table has no index: its column of dates, or else a first column of text, stands for one."""
    table = as_pandas(data)
    if not is_foreign(data) or table.ndim != 2 or not isinstance(table.index, pd.RangeIndex):
        return table
    kinds = [pd.api.types.infer_dtype(column) for _, column in table.items()]
    found = [name for name, kind in zip(table, kinds) if kind.startswith("date")]
    found = found or [name for name, kind in zip(table, kinds[:1]) if kind == "string"]
    return table.set_index(found[0]) if found else table


def dated(index: Any, owner: str) -> Any:
    """Dates as a DatetimeIndex with no time zone. Whole numbers stay period numbers."""
    if isinstance(index, pd.MultiIndex):
        index = index.map(lambda key: " ".join(map(str, key)))  # a year and a month's name
        if not all(_named_month(label) for label in index):
            raise DataError(
                f"{owner} has several index levels. If it is long, name them: "
                "bp.tidy_history(table, date=..., series=..., value=...)."
            )
    if isinstance(index, pd.PeriodIndex):
        return index.to_timestamp().as_unit("us")
    index = index.infer_objects()
    if index.dtype.kind in "iuf":
        if (index.to_numpy(float) % 1 != 0).any():
            raise DataError(f"{owner} is indexed by {listing(index)}, which are not dates. Put the dates in the index.")
        index = pd.Index(index.to_numpy("int64"), name=index.name)
        if len(index) and index.min() >= SERIALS[0] and index.max() <= SERIALS[1]:
            raise DataError(
                f"{owner} is indexed by {listing(index, 3)}, which look like a spreadsheet's serial dates. Convert "
                "them with pandas.to_datetime(..., unit='D', origin='1899-12-30'), or number the periods from 1."
            )
        is_compact = ((index >= 19000101) & (index <= 21001231)).all() or ((index >= 190001) & (index <= 210012)).all()
        if not is_compact or not len(index):
            return index
        if (weeks := (index < 10**6) & (index % 100 > 12)).any():
            raise DataError(f"{owner} has the row label {index[weeks][0]}, no month. Write a week as '2024-W13'.")
        index = pd.Index([str(number) + "01" * (number < 10**6) for number in index])
    if not isinstance(index, pd.DatetimeIndex):
        index = _parsed(index.astype(str).str.strip(), owner)
    return index.tz_localize(None).as_unit("us")


def _named_month(label: str) -> re.Match[str] | None:
    return NAMED_MONTHS[0].fullmatch(label) or NAMED_MONTHS[1].fullmatch(label)


def _with_months_spelt_out(text: Any, owner: str) -> Any:
    """'Jan-23' becomes '1 Jan 2023', unless the 23 may be a day."""
    matches = [_named_month(label) for label in text]
    short = [(match["month"].lower(), match["number"]) for match in matches if match and len(match["number"]) < 4]
    names, numbers = ({pair[k] for pair in short} for k in (0, 1))
    if short and not _are_years(names, numbers, len(short)):
        raise DataError(f"{owner} has the row labels {listing(text, 3)}, which may be days. Add a four-digit year.")
    if any(re.fullmatch(f"(?i){MONTH_NAME}", label) for label in text):
        raise DataError(f"{owner} has the row labels {listing(text, 3)}, with no year. Write them as 'Jan 2024'.")

    def spelt(match: re.Match[str]) -> str:
        number = match["number"]
        year = number if len(number) == 4 else datetime.strptime(number, "%y").year
        return f"1 {match['month']} {year}"

    return pd.Index([spelt(match) if match else label for label, match in zip(text, matches)])


def _are_years(names: set[str], numbers: set[str], rows: int) -> bool:
    """Years follow one another, and have several names each. Days would run from 1 to 28 and beyond."""
    values = sorted(int(number) for number in numbers)
    is_run = np.sum(np.diff(values) > 1) <= (values[-1] == 99)  # a century may turn
    are_days = (values[0] == 1 and values[-1] <= 31 and (len(values) == 1 or len(values) >= 28)) or rows < 2 * len(
        values
    )
    return bool(is_run) and not are_days and (len(names) > len(values) or len(names) == 12)


def _parsed(text: Any, owner: str) -> Any:
    if totals := [label for label in text if TOTAL.fullmatch(label)]:
        raise DataError(f"{owner} has a totals row, {totals[0]!r}. Drop it.")
    given = text
    for pattern, replacement in SPELLINGS.items():
        text = pd.Index([re.sub(pattern, replacement, label) for label in text])
    text = _with_months_spelt_out(text, owner)
    matches = [DAY_AND_MONTH.fullmatch(label) for label in text]
    first, second, year = np.array([match.groups() for match in matches if match], dtype=int).reshape(-1, 3).T
    if (year < 100).all() and len(set(year)) > max(len(set(first)), len(set(second))):
        raise DataError(f"{listing(given, 3)} are ambiguous: the year could be first. Give it four digits.")
    day_first, month_first = (first > 12).any(), (second > 12).any()
    if not (day_first or month_first) and len(set(year)) > 1:  # over years, what never changes is the day
        day_first, month_first = len(set(first)) == 1, len(set(second)) == 1
    if (day_first and month_first) or (day_first == month_first and (first != second).any()):
        raise DataError(
            f"The dates of {owner[0].lower() + owner[1:]} are ambiguous: in {listing(text, 3)}, day and month "
            "could be either way round. Convert them with pandas.to_datetime(..., dayfirst=...)."
        )
    # Year-first dates among them must not be read day first too.
    dates = pd.Series(pd.NaT, range(len(text)), dtype="datetime64[us]")
    is_paired = np.array([bool(match) for match in matches], dtype=bool)
    for own, dayfirst in ((is_paired, bool(day_first)), (~is_paired, False)):
        found = pd.to_datetime(text[own], format="mixed", dayfirst=dayfirst, errors="coerce", utc=True)
        dates[own] = found.where(found.year >= 1800).tz_localize(None).as_unit("us")
    if dates.isna().any():
        raise DataError(
            f"{owner} has the row label {given[dates.isna().argmax()]!r}, which is not a date. Put only dates in the "
            "index (index_col= in pandas.read_csv; also check sep=, and skiprows= for a title)."
        )
    return pd.DatetimeIndex(dates)
