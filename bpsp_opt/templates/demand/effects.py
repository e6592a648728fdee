"""The parts of a demand model that multiply a series' level: seasons, a trend, prices and features."""

from dataclasses import dataclass, fields
from numbers import Real

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.calendars import YEAR
from bpsp_opt.errors import ModelError, number_between
from bpsp_opt.templates.demand.sales import Sales, without_extremes

NEARLY_A_YEAR = 0.9  # the years of history from which a yearly season and a trend are looked for
WILD_SHARE = 0.02  # of a feature's values, that may be mistakes
KINDS = ("level", "season", "price", "features")


@dataclass(frozen=True)
class Term:
    """Regressors for the log of demand, whose coefficients have one prior.

    Parameters
    ----------
    name : str
        A term of one regressor whose kind is "price" or "features" becomes a latent of this name.
    kind : {"level", "season", "price", "features"}
        Where `components` counts it.
    values : array
        Dates x regressors, or dates x regressors x series, through the horizon.
    mean, sd : float
        The normal prior of a coefficient that all series share.
    own_sd : float
        How far a series is expected to depart from that. The table revises both sds.
    """

    name: str
    kind: str
    values: Floats
    mean: float
    sd: float
    own_sd: float


@dataclass(frozen=True)
class Effect:
    """The parent of such parts. A subclass defines `terms`."""

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.name.endswith(("sd", "mean")):
                low = 0 if field.name.endswith("sd") else -np.inf
                number_between(f"{type(self).__name__}'s {field.name}", getattr(self, field.name), low, np.inf)

    def terms(self, sales: Sales) -> list[Term]:
        """This part's terms for a table; none, if it does not apply."""
        raise ModelError(f"{type(self).__name__} needs a method terms(sales) that returns a list of bp.demand.Term.")


def _waves(phase: Floats, harmonics: range) -> Floats:
    angles = 2 * np.pi * np.outer(phase, harmonics)
    return np.hstack([np.cos(angles), np.sin(angles)])


@dataclass(frozen=True)
class Weekdays(Effect):
    """An effect for each day of the week, in a daily table."""

    sd: float = 0.2
    own_sd: float = 0.08

    def terms(self, sales: Sales) -> list[Term]:
        if sales.middles is None or sales.days != 1:
            return []
        return [Term("weekdays", "season", np.eye(7)[sales.middles.day_of_week], 0, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Yearly(Effect):
    """Waves over the year. The sds are those of the slowest; faster ones are expected to be smaller."""

    sd: float = 0.08
    own_sd: float = 0.06

    def terms(self, sales: Sales) -> list[Term]:
        if sales.years < NEARLY_A_YEAR or sales.days > YEAR / 2:
            return []
        phase, most = sales.middles.day_of_year.to_numpy() / YEAR, round(YEAR / sales.days) // 2
        bands = [range(low, min(high, most) + 1) for low, high in ((1, 1), (2, 3), (4, 6)) if low <= most]
        return [
            Term("year", "season", _waves(phase, band), 0, self.sd / band[0] ** 0.75, self.own_sd / band[0] ** 0.75)
            for band in bands
        ]


@dataclass(frozen=True)
class Paydays(Effect):
    """Waves over the month, in a table of days, weeks or half-months."""

    sd: float = 0.015
    own_sd: float = 0.015

    def terms(self, sales: Sales) -> list[Term]:
        if sales.years < 1 / 6 or sales.days > 16:
            return []
        phase = ((sales.middles.day - 0.5) / sales.middles.days_in_month).to_numpy()
        return [Term("month", "season", _waves(phase, range(1, 3)), 0, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Peaks(Effect):
    """How far the same days or week stood out in other years, in the series and in the whole table.

    The coefficient is the share of such a peak that comes back.
    """

    mean: float = 0.2
    sd: float = 0.3
    own_sd: float = 0.15

    def terms(self, sales: Sales) -> list[Term]:
        if sales.years < 1 or sales.days > 7:
            return []
        stride = 7 if sales.days == 1 else 1  # days are compared with the same weekday
        # One series' peak may be a mistake, so none of it is expected back until the table shows otherwise.
        values = sales.values * (sales.days / sales.lengths[: sales.periods, None])
        found = [(_standing_out(values, stride), 0.0)]
        if len(sales.series) > 1:
            total = pd.DataFrame(without_extremes(values)).mean(axis=1).to_numpy()
            found.append((_standing_out(total[:, None] * len(sales.series), stride), self.mean))
        years = [YEAR, 364] if sales.days == 1 else [YEAR]  # some feasts keep their date, and some their weekday
        echoes = [(peaks, year, mean / len(years)) for year in years for peaks, mean in found]
        echoes.append((_plateaus(values, stride), YEAR, 0.0))
        return [
            Term("peaks", "season", _in_other_years(peaks, sales, year)[:, None], mean, self.sd, self.own_sd)
            for peaks, year, mean in echoes
        ]


@quietly
def _standing_out(values: Floats, stride: int, reach: int = 3, largest: float = 3.0) -> Floats:
    """The log ratio of each value to its neighbours' median, kept only as far as it is more than noise.

    A ratio beyond `largest` is taken for a mistake.
    """
    padded = np.pad(np.where(values > 0, values, np.nan), [(reach * stride,) * 2, (0, 0)], constant_values=np.nan)
    around = np.sort([padded[k * stride :][: len(values)] for k in range(2 * reach + 1) if k != reach], axis=0)
    count = np.sum(~np.isnan(around), axis=0, keepdims=True)
    usual = sum(np.take_along_axis(around, k, axis=0)[0] for k in ((count - 1) // 2, count // 2)) / 2
    ratios = np.where((values > 0) & (count[0] >= reach), np.log(values / usual), np.nan)
    noise = np.pi / 2 * (np.nansum(np.abs(ratios), axis=0) / np.sum(~np.isnan(ratios), axis=0)) ** 2 + 1 / usual
    return np.where(np.abs(ratios) > largest, 0, ratios**3 / (ratios**2 + 4 * noise))


def _plateaus(values: Floats, stride: int) -> Floats:
    """Stretches far from a series' median, as log ratios to it. Their edges are too sharp for waves."""
    logs = pd.DataFrame(np.log(np.where(values > 0, values, np.nan)))
    ratios = (logs.rolling(2 * stride + 1, center=True, min_periods=stride).median() - logs.median()).to_numpy()
    return ratios**3 / (ratios**2 + 1)


def _in_other_years(peaks: Floats, sales: Sales, year: float) -> Floats:
    """For each date, the mean of the peaks a whole number of years away."""
    past, total, count = sales.middles[: sales.periods], *np.zeros((2, len(sales.dates), peaks.shape[1]))
    for shift in range(-int(sales.years), int(sales.years + sales.horizon * sales.days / YEAR) + 1):
        if shift:
            then = sales.middles - (pd.DateOffset(years=shift) if year == YEAR else pd.Timedelta(days=year * shift))
            rows = past.get_indexer(then, "nearest", tolerance=pd.Timedelta(days=sales.days / 2))
            found = np.where((rows >= 0)[:, None], peaks[rows], np.nan)
            total, count = total + np.nan_to_num(found), count + ~np.isnan(found)
    return total / np.maximum(count, 1)


@dataclass(frozen=True)
class Length(Effect):
    """The power of a period's length, where periods differ: 1 if demand is in proportion to the days."""

    mean: float = 1.0
    sd: float = 0.4
    own_sd: float = 0.1

    def terms(self, sales: Sales) -> list[Term]:
        if sales.lengths is None or np.ptp(sales.lengths) == 0:
            return []
        return [Term("length", "season", np.log(sales.lengths / sales.days)[:, None], self.mean, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Trend(Effect):
    """Growth per year. Ahead, it fades after about as long as it was seen."""

    sd: float = 0.1
    own_sd: float = 0.05

    def terms(self, sales: Sales) -> list[Term]:
        if 0 < sales.years < NEARLY_A_YEAR:  # it would take up the drift, and leave the forecast too sure
            return []
        ahead = -sales.periods * np.expm1(-np.arange(1, sales.horizon + 1) / sales.periods)
        years = np.append(np.arange(1 - sales.periods, 1), ahead) * sales.days / YEAR
        return [Term("trend", "level", years[:, None], 0, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Price(Effect):
    """An elasticity per series: the power of its price."""

    mean: float = -1.0
    sd: float = 1.0
    own_sd: float = 0.5

    def terms(self, sales: Sales) -> list[Term]:
        if sales.prices is None:
            return []
        return [Term("elasticity", "price", np.log(sales.prices)[:, None], self.mean, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Features(Effect):
    """An effect per feature. The sds are for a switch of 0 and 1, and half as large per sd of any other."""

    sd: float = 0.3
    own_sd: float = 0.12

    def terms(self, sales: Sales) -> list[Term]:
        return [
            Term(f"{name}_effect", "features", _standardised(values, sales.periods)[:, None], 0, self.sd, self.own_sd)
            for name, values in sales.features.items()
        ]


@quietly
def _standardised(values: Floats, periods: int) -> Floats:
    """A switch as it is. Any other feature in units of two sds, about each series' own mean."""
    known = values[~np.isnan(values)]
    if np.isin(known, (0, 1)).all():
        return np.nan_to_num(values)
    # One mistyped value, or a code such as -999, would set the scale for all the others.
    middle = pd.DataFrame(values).median().to_numpy()
    values = middle + np.sign(values - middle) * without_extremes(np.abs(values - middle), WILD_SHARE)
    known, counts = values[~np.isnan(values)], np.sum(~np.isnan(values[:periods]), axis=0)
    mean = np.where(counts > 0, np.nansum(values[:periods], axis=0) / counts, values[periods])
    # A positive quantity, such as a price, has its own scale in each series.
    centred = np.nan_to_num(values / mean - 1 if known.min() > 0 else values - mean)
    sd = np.sqrt(np.sum(centred[:periods] ** 2) / max(counts.sum(), 1))
    # A feature that has hardly varied must not make the horizon's value look a hundred sds away.
    return centred / (2 * max(sd, np.abs(centred[periods:]).max() / 4) if np.abs(centred).max() > 1e-12 else 1.0)


def checked_terms(effects: list[Effect], sales: Sales) -> list[Term]:
    """All parts' terms, with values as dates x regressors x series (or x 1)."""
    found = []
    for term in (term for effect in effects for term in effect.terms(sales)):
        values = np.atleast_3d(
            np.reshape(term.values, (len(term.values), -1)) if np.ndim(term.values) < 3 else term.values
        )
        if len(values) != len(sales.dates) or values.shape[2] not in (1, len(sales.series)):
            raise ModelError(
                f"The term {term.name!r} has shape {np.shape(term.values)}. Give it a row for each of the "
                f"{len(sales.dates)} dates of the history and the horizon."
            )
        is_proper = isinstance(term.mean, Real) and term.sd > 0 and term.own_sd > 0
        if not (np.isfinite(values).all() and is_proper and term.kind in KINDS):
            raise ModelError(f"The term {term.name!r} needs finite values, positive sds and a kind among {KINDS}.")
        found.append(Term(term.name, term.kind, values.astype(float), term.mean, term.sd, term.own_sd))
    return found
