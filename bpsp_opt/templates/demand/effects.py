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

    Examples
    --------
    >>> dates = pd.date_range("2024-01-01", periods=60)
    >>> bp.demand.Term("pension", "features", dates.day == 25, mean=0.5, sd=0.5, own_sd=0.1).kind
    'features'
    """

    name: str
    kind: str
    values: Floats
    mean: float
    sd: float
    own_sd: float


@dataclass(frozen=True)
class Effect:
    """The parent of the parts that multiply a series' level. Subclass it to add your own.

    A subclass defines `terms(sales)`. That gets the checked table as a `Sales`, and returns a list of `Term`s, which
    is empty if the part does not apply.

    Examples
    --------
    >>> class PensionDay(bp.demand.Effect):
    ...     def terms(self, sales):
    ...         return [bp.demand.Term("pension", "features", sales.dates.day == 25, mean=0.5, sd=0.5, own_sd=0.1)]
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 28), pd.date_range("2024-01-01", periods=28))
    >>> bp.demand_model(sales, parts=[PensionDay()])["pension"].shape
    (1,)
    """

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
    """An effect on the log of demand for each day of the week. It applies to daily tables.

    Parameters
    ----------
    sd : float
        The prior standard deviation of each effect that all series share.
    own_sd : float
        How far one series is expected to depart from that. The table revises both.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 28), pd.date_range("2024-01-01", periods=28, freq="D"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Weekdays(sd=0.05)])
    """

    sd: float = 0.2
    own_sd: float = 0.08

    def terms(self, sales: Sales) -> list[Term]:
        if sales.middles is None or sales.days != 1:
            return []
        return [Term("weekdays", "season", np.eye(7)[sales.middles.day_of_week], 0, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Yearly(Effect):
    """Up to six waves over the year, in the log of demand. It applies from 11 months of history.

    The sds are those of the slowest wave. Faster ones are expected to be smaller.

    Parameters
    ----------
    sd : float
        The prior standard deviation of the wave that all series share.
    own_sd : float
        How far one series is expected to depart from that. The table revises both.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 24), pd.date_range("2024-01-01", periods=24, freq="MS"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Yearly(sd=0.3)])
    """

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
    """Two waves over the month, in the log of demand. It applies to half-months or finer, from two months of history.

    Parameters
    ----------
    sd : float
        The prior standard deviation of each wave that all series share.
    own_sd : float
        How far one series is expected to depart from that. The table revises both.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 16), pd.date_range("2024-01-01", periods=16, freq="W"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Paydays(sd=0.1)])
    """

    sd: float = 0.015
    own_sd: float = 0.015

    def terms(self, sales: Sales) -> list[Term]:
        if sales.years < 1 / 6 or sales.days > 16:
            return []
        phase = ((sales.middles.day - 0.5) / sales.middles.days_in_month).to_numpy()
        return [Term("month", "season", _waves(phase, range(1, 3)), 0, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Length(Effect):
    """The power of a period's length, where periods differ. It is 1 if demand is in proportion to the days.

    Parameters
    ----------
    mean, sd : float
        The normal prior of the power that all series share.
    own_sd : float
        How far one series is expected to depart from that. The table revises both sds.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 12), pd.date_range("2024-01-01", periods=12, freq="MS"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Length(mean=1, sd=0.01)])
    """

    mean: float = 1.0
    sd: float = 0.4
    own_sd: float = 0.1

    def terms(self, sales: Sales) -> list[Term]:
        if sales.lengths is None or np.ptp(sales.lengths) == 0:
            return []
        return [Term("length", "season", np.log(sales.lengths / sales.days)[:, None], self.mean, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Trend(Effect):
    """Growth per year in the log of demand. It applies from 11 months of history, or with period numbers.

    Ahead, it fades after about as long as it was seen.

    Parameters
    ----------
    sd : float
        The prior standard deviation of the growth that all series share.
    own_sd : float
        How far one series is expected to depart from that. The table revises both.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 24), pd.date_range("2024-01-01", periods=24, freq="MS"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Trend(sd=0.5)])
    """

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
    """An elasticity for each series, which is the power of its price. It applies with `prices`.

    Parameters
    ----------
    mean, sd : float
        The normal prior of the elasticity that all series share.
    own_sd : float
        How far one series is expected to depart from that. The table revises both sds.

    Examples
    --------
    >>> prices = pd.Series([2.0, 2.0, 1.5, 2.0, 2.0, 1.5], pd.date_range("2024-01-01", periods=6))
    >>> sales = pd.Series([10, 12, 21, 9, 11], prices.index[:5])
    >>> bp.demand_model(sales, prices=prices, parts=[bp.demand.Price(mean=-2)])["elasticity"].shape
    (1,)
    """

    mean: float = -1.0
    sd: float = 1.0
    own_sd: float = 0.5

    def terms(self, sales: Sales) -> list[Term]:
        if sales.prices is None:
            return []
        return [Term("elasticity", "price", np.log(sales.prices)[:, None], self.mean, self.sd, self.own_sd)]


@dataclass(frozen=True)
class Features(Effect):
    """An effect on the log of demand for each of the `features`.

    A feature of 0 and 1 is a switch, and the sds are for that. For any other they are half as large per sd of the
    feature, which is taken relative to each series' mean if it is positive.

    Parameters
    ----------
    sd : float
        The prior standard deviation of each effect that all series share.
    own_sd : float
        How far one series is expected to depart from that. The table revises both.

    Examples
    --------
    >>> offer = pd.Series([0, 0, 1, 0, 0, 1], pd.date_range("2024-01-01", periods=6))
    >>> sales = pd.Series([10, 12, 21, 9, 11], offer.index[:5])
    >>> bp.demand_model(sales, features={"offer": offer}, parts=[bp.demand.Features(sd=1)])["offer_effect"].shape
    (1,)
    """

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
