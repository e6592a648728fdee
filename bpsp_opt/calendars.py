"""The calendar that a table's dates lie on, read from their spacing."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bpsp_opt.errors import DataError, listing

YEAR = 365.25
MONTH = YEAR / 12
DAY = pd.Timedelta(days=1)
FISCAL_WEEKS = ((13,), (4,), (4, 4, 5), (4, 5, 4), (5, 4, 4))
MOSTLY = 0.75  # the share of rows that must fit a pattern: the rest are holidays and 53rd weeks
DAYS_OF_MONTH = ((1, 16), (1, 15), (15, 31), (1, 11, 21), (10, 20, 31))  # 31 is a month's last day
SLIP = 3  # days by which a weekend or a holiday may move a stamp


class Calendar:
    """Periods of about `days` days, each known by one date: its stamp."""

    days: float = 1.0
    is_even = True  # whether all periods are equally long
    stamps_ends: bool | None = False  # whether a stamp is its period's last day; None if the dates cannot tell

    @property
    def season(self) -> int:
        """The periods in a week, for days; else those in a year."""
        return 7 if self.days == 1 else max(1, round(YEAR / self.days))

    def snapped(self, dates: pd.Index) -> pd.Index:
        """The stamp of each date's period."""
        return dates.normalize()

    def stamps(self, first: pd.Timestamp, count: int) -> pd.Index:
        """`count` stamps, from the stamp `first` on."""
        raise NotImplementedError


class Numbers(Calendar):
    """Plain period numbers, with no seasons."""

    season = 1

    def snapped(self, dates: pd.Index) -> pd.Index:
        return dates

    def stamps(self, first: int, count: int) -> pd.Index:
        return pd.RangeIndex(first, first + count)


@dataclass
class Days(Calendar):
    """Every so many days. With `weekday`, weeks whose stamps sometimes slip from that day."""

    days: float = 1
    weekday: int | None = None

    def snapped(self, dates: pd.Index) -> pd.Index:
        slip = 0 if self.weekday is None else (dates.day_of_week - self.weekday + 3) % 7 - 3
        return dates.normalize() - pd.to_timedelta(slip, "D")

    def stamps(self, first: pd.Timestamp, count: int) -> pd.Index:
        return pd.date_range(first, periods=count, freq=f"{self.days}D", unit="us")


class Months(Calendar):
    """Months, quarters or years. A stamp moved by `slip` days lies in its own month."""

    is_even = False

    def __init__(self, months: int, slip: int) -> None:
        self.months, self.slip, self.days = months, slip, months * MONTH

    def snapped(self, dates: pd.Index) -> pd.Index:
        starts = (dates + self.slip * DAY).to_period("M").to_timestamp().as_unit("us")
        return starts.where(dates.day != 1, dates.normalize())

    def stamps(self, first: pd.Timestamp, count: int) -> pd.Index:
        months = np.datetime64(first, "M") + np.timedelta64(self.months, "M") * np.arange(count)
        return pd.DatetimeIndex(months.astype("datetime64[us]"))


class Marked(Calendar):
    """Periods that begin afresh each month or year, such as half-months."""

    is_even = False

    def __init__(self, days: float, stamps_ends: bool | None) -> None:
        self.days, self.stamps_ends = days, stamps_ends

    def marks(self, dates: pd.DatetimeIndex) -> np.ndarray:
        """Which dates are stamps."""
        raise NotImplementedError

    def stamps(self, first: pd.Timestamp, count: int) -> pd.Index:
        dates = pd.date_range(first, periods=int((count + 2) * (self.days + 1)), unit="us")
        return dates[self.marks(dates)][:count]


class PartsOfMonths(Marked):
    def __init__(self, days_of_month: tuple[int, ...]) -> None:
        stamps_ends = True if days_of_month[-1] >= 30 else False if days_of_month[0] == 1 else None
        super().__init__(MONTH / len(days_of_month), stamps_ends)
        self.days_of_month = days_of_month

    def snapped(self, dates: pd.Index) -> pd.Index:
        found = dates.normalize()
        for slip in sorted(range(-SLIP, SLIP + 1), key=abs, reverse=True):  # the nearest stamp comes last
            moved = dates.normalize() + slip * DAY
            found = found.where(~self.marks(moved), moved)
        return found

    def marks(self, dates: pd.DatetimeIndex) -> np.ndarray:
        is_cut_short = dates.is_month_end & (dates.day < self.days_of_month[-1]) & (self.days_of_month[-1] >= 30)
        return np.isin(dates.day, self.days_of_month) | is_cut_short


class WeeksOfYears(Marked):
    """Weeks counted from 1 January. The last day or two are a 53rd week, or belong to the 52nd."""

    def __init__(self, weeks: int, stamps_ends: bool) -> None:
        super().__init__(7, stamps_ends)
        self.weeks = weeks

    def marks(self, dates: pd.DatetimeIndex) -> np.ndarray:
        week, day = np.divmod(dates.day_of_year.to_numpy() - 1, 7)
        if self.stamps_ends:
            return ((day == 6) & (week < self.weeks - 1)) | dates.is_year_end
        return (day == 0) & (week < self.weeks)


class SplitWeeks(Marked):
    """Weeks from one weekday, cut in two at the new year."""

    def __init__(self, weekday: int, stamps_ends: bool) -> None:
        super().__init__(7, stamps_ends)
        self.weekday = weekday

    def marks(self, dates: pd.DatetimeIndex) -> np.ndarray:
        return (dates.day_of_week == self.weekday) | (dates.is_year_end if self.stamps_ends else dates.is_year_start)


class Fiscal(Calendar):
    """Periods of whole weeks in a repeating pattern, such as 4-4-5. `weeks` are the lengths that were seen."""

    is_even, stamps_ends = False, None

    def __init__(self, first: pd.Timestamp, weeks: np.ndarray, pattern: np.ndarray) -> None:
        self.first, self.weeks, self.pattern, self.days = first, weeks, pattern, 7 * pattern.mean()

    def stamps(self, first: pd.Timestamp, count: int) -> pd.Index:
        weeks = np.resize(self.pattern, len(self.weeks) + count + 1)
        weeks[: len(self.weeks)] = self.weeks
        dates = (self.first + pd.to_timedelta(7 * (np.cumsum(weeks) - weeks), "D")).as_unit("us")
        return dates[dates >= first][:count]


def read_calendar(dates: pd.Index, owner: str, sparse: bool = False) -> Calendar:
    """The calendar of sorted, distinct dates. If they may be `sparse`, what fits no other is daily."""
    if not isinstance(dates, pd.DatetimeIndex):
        return Numbers()
    dates = dates.normalize()
    gaps = np.diff(dates) // np.timedelta64(1, "D")
    if not len(gaps):
        return Days()
    if gaps.min() == 0:
        raise DataError(f"{owner} has several rows in one day. Sum them by day, or give each interval a column.")
    for reader in (_fiscal, _months, _even, _marked, _slipping_weeks, _slipping_parts):
        if calendar := reader(dates, gaps):
            return calendar
    if sparse or gaps.min() == 1 or np.median(gaps) < 5 or len(gaps) < 3:
        return Days()
    raise DataError(
        f"{owner} has rows {listing(gaps)} days apart, which fits no calendar. Sum them by week or month; "
        "or, if each row is one day, add the days between with .asfreq('D')."
    )


def _fiscal(dates: pd.DatetimeIndex, gaps: np.ndarray) -> Calendar | None:
    if (gaps % 7).any() or gaps.min() < 28 or not (gaps % gaps.min()).any():
        return None
    for pattern in map(np.array, FISCAL_WEEKS):
        ends = np.append(0, np.cumsum(np.rint(gaps / 7 / pattern.mean()).astype(int)))
        usual = np.resize(pattern, ends[-1])
        extra = gaps // 7 - np.diff(np.append(0, np.cumsum(usual))[ends])
        # A year has at most one extra week.
        if np.isin(extra, (0, 1)).all() and extra.sum() <= 1 + gaps.sum() / (5 * YEAR) and np.diff(ends).all():
            usual[ends[1:] - 1] += extra
            return Fiscal(dates[0], usual, pattern)
    return None


def _months(dates: pd.DatetimeIndex, gaps: np.ndarray) -> Calendar | None:
    is_even = len(gaps) > 2 and gaps.min() == gaps.max()
    on_one_day = dates.day.nunique() == 1 or dates.is_month_end.all()
    if not on_one_day and (np.median(gaps) < 25 or (is_even and gaps[0] != 365) or not (gaps % 28).any()):
        return None
    found = []
    for slip in (0, 7, -7):  # stamps near the turn of a month may fall on either side of it
        moved = dates + slip * DAY
        steps = np.diff(moved.year * 12 + moved.month)
        if steps.min() > 0:
            months = int(np.gcd.reduce(steps))
            found.append((steps / months, Months(months, slip)))
    steps, calendar = min(found, key=lambda pair: pair[0].sum(), default=(np.array([np.inf]), None))
    # A seasonal trade leaves out most of the year, but the months that it has follow one another.
    return calendar if on_one_day or steps.mean() <= 2 or np.mean(steps == 1) >= MOSTLY else None


def _even(dates: pd.DatetimeIndex, gaps: np.ndarray) -> Calendar | None:
    step = int(np.gcd.reduce(gaps))
    if step % 7 == 0:
        return Days(7 if len(gaps) < 2 else step)
    # A few rows that are two days apart may be a shop's Monday, Wednesday and Friday.
    is_steady = step > 1 and len(gaps) > 3 and np.mean(gaps == step) >= MOSTLY
    return Days(step) if is_steady else None


def _marked(dates: pd.DatetimeIndex, gaps: np.ndarray) -> Calendar | None:
    if np.median(gaps) < 6:
        return None
    weekday = int(np.bincount(dates.day_of_week).argmax())
    candidates: list[Marked] = [PartsOfMonths(days) for days in DAYS_OF_MONTH]
    candidates += [WeeksOfYears(weeks, ends) for weeks in (52, 53) for ends in (False, True)]
    candidates += [SplitWeeks(weekday, ends) for ends in (False, True)]
    candidates += [calendar for calendar in _own_parts(dates) if _is_filled(calendar, dates)]
    return next((calendar for calendar in candidates if calendar.marks(dates).all()), None)


def _own_parts(dates: pd.DatetimeIndex) -> list[PartsOfMonths]:
    """Parts of months that are stamped on the days which these dates keep returning to."""
    usual = []
    for days in (dates.day, np.where(dates.is_month_end, 31, dates.day)):
        counts = np.bincount(days)
        usual.append(tuple(np.flatnonzero(counts > max(counts.max() / 2, 1)).tolist()))
    return [PartsOfMonths(days) for days in usual if len(days) > 1]


def _is_filled(calendar: Marked, dates: pd.DatetimeIndex) -> bool:
    """Whether every date has a period of its own, and most periods have a date."""
    stamps = calendar.snapped(dates)
    periods = calendar.marks(pd.date_range(stamps[0], stamps[-1])).sum()
    return bool(calendar.marks(stamps).all() and stamps.is_unique and len(stamps) >= MOSTLY * periods)


def _slipping_parts(dates: pd.DatetimeIndex, gaps: np.ndarray) -> Calendar | None:
    """Parts of months whose stamps move to a working day."""
    candidates = [*map(PartsOfMonths, DAYS_OF_MONTH), *_own_parts(dates)] if np.median(gaps) > 2 * SLIP else []
    shares = {calendar: calendar.marks(dates).mean() for calendar in candidates if _is_filled(calendar, dates)}
    return max((calendar for calendar in shares if shares[calendar] > 0.5), key=shares.__getitem__, default=None)


def _slipping_weeks(dates: pd.DatetimeIndex, gaps: np.ndarray) -> Calendar | None:
    """One row in nearly every week, though not always on the same day."""
    usual = int(np.bincount(dates.day_of_week).argmax())
    for weekday in (usual, 3, 2):  # about a Thursday, weeks run from Monday; about a Wednesday, from Sunday
        steps = np.diff(Days(7, weekday).snapped(dates)) // np.timedelta64(7, "D")
        if len(steps) > 2 and steps.min() > 0 and np.mean(steps == np.gcd.reduce(steps)) >= MOSTLY:
            return Days(7 * int(steps.min()), weekday)
    return None
