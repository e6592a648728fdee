"""Distributions of one real number."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np
from scipy import special as sc

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special
from bpsp_opt.model.distributions.base import Distribution, Fault
from bpsp_opt.model.graph import Constant, Op, elementwise
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import LOG_SQRT_2PI
from bpsp_opt.model.supports import NON_NEGATIVE, POSITIVE, REAL, Interval

LOG_2 = np.log(2)


def _normal(x: Array, mean: Array, sd: Array) -> Array:
    z = (x - mean) / sd
    return -0.5 * z * z - (anp.log(sd) + LOG_SQRT_2PI)


def location_scale_terms(
    df: Array, needed: list[bool], x: Array, loc: Array, scale: Array
) -> tuple[Array, list[Array]]:
    """The log density per draw and its partials, for a Student t; for a normal, if `df` is None."""
    z = (x - loc) / scale
    pull = z if df is None else z * (df + 1) / (df + z * z)
    each = -0.5 * z * z if df is None else special.log_rising(df / 2, 0.5) - (df + 1) / 2 * np.log1p(z * z / df)
    value = (each - (np.log(scale) + LOG_SQRT_2PI)).reshape(len(x), -1).sum(axis=1)
    slope = pull / scale if any(needed) else None
    return value, [-slope if needed[0] else None, slope, (pull * z - 1) / scale if needed[2] else None]  # type: ignore[operator]


def _pooled_normal(mean: Array, sd: Array, count: Array, centre: Array, spread: Array) -> Array:
    gap = centre - mean
    return (spread + count * gap * gap) * (-0.5 / (sd * sd)) - count * (anp.log(sd) + LOG_SQRT_2PI)


def _normal_likelihood(cells: Cells, values: Array, parameters: list[Op]) -> Op:
    groups = cells.pool(*parameters)
    return elementwise(_pooled_normal, *groups.ops, groups.sum(), *groups.mean_and_spread(values))


class Normal(Distribution):
    """The normal distribution, for a real number.

    Parameters
    ----------
    mean : array or Node
        The centre.
    sd : array or Node
        The standard deviation, above zero.

    Examples
    --------
    >>> model = bp.Model()
    >>> level = model.latent("level", bp.Normal(20, 5))
    >>> round(model.prior().scenarios(1000)["level"].mean())
    20
    """

    domains = {"mean": REAL, "sd": POSITIVE}
    width_parameters = (1,)

    def __init__(self, mean: Any, sd: Any) -> None:
        super().__init__(mean, sd)

    def log_density(self, x: Array, mean: Array, sd: Array) -> Array:
        return _normal(x, mean, sd)

    def log_prior(self, x: Array, mean: Array, sd: Array) -> Array:
        return special.per_draw_sum(partial(location_scale_terms, None), x, mean, sd)

    def quantile(self, u: Array, mean: Array, sd: Array) -> Array:
        return mean + sd * sc.ndtri(u)

    def log_survival(self, x: Array, mean: Array, sd: Array) -> Array:
        return special.log_ndtr((mean - x) / sd)

    def log_cdf(self, x: Array, mean: Array, sd: Array) -> Array:
        return special.log_ndtr((x - mean) / sd)

    def likelihood(self, cells: Cells) -> list[Op]:
        return [_normal_likelihood(cells, cells.values, self.parameters)]


class LogNormal(Distribution):
    """The exponential of Normal(mu, sigma), for a positive number.

    Parameters
    ----------
    mu : array or Node
        The mean of the log, so the median is exp(mu).
    sigma : array or Node
        The standard deviation of the log, above zero.

    Examples
    --------
    >>> model = bp.Model()
    >>> rate = model.latent("rate", bp.LogNormal(np.log(20), 0.5))
    >>> round(np.median(model.prior().scenarios(1000)["rate"]))
    20
    """

    support = POSITIVE
    domains = {"mu": REAL, "sigma": POSITIVE}
    width_parameters = (1,)

    def __init__(self, mu: Any, sigma: Any) -> None:
        super().__init__(mu, sigma)

    def log_density(self, x: Array, mu: Array, sigma: Array) -> Array:
        log_x = anp.log(x)
        return _normal(log_x, mu, sigma) - log_x

    def quantile(self, u: Array, mu: Array, sigma: Array) -> Array:
        return np.exp(mu + sigma * sc.ndtri(u))

    def log_survival(self, x: Array, mu: Array, sigma: Array) -> Array:
        return special.log_ndtr((mu - anp.log(x)) / sigma)

    def log_cdf(self, x: Array, mu: Array, sigma: Array) -> Array:
        return special.log_ndtr((anp.log(x) - mu) / sigma)

    def likelihood(self, cells: Cells) -> list[Op]:
        logs = np.log(cells.values)
        return [_normal_likelihood(cells, logs, self.parameters), Constant(-logs.sum())]


class StudentT(Distribution):
    """Student's t distribution, for a real number with outliers.

    Parameters
    ----------
    df : array or Node
        The degrees of freedom, above zero. The fewer they are, the heavier the tails.
    loc : array or Node
        The centre.
    scale : array or Node
        The width, above zero. With df above 2, the standard deviation is scale x sqrt(df / (df - 2)).

    Examples
    --------
    >>> model = bp.Model()
    >>> error = model.predict("error", bp.StudentT(4, 20, 5))
    >>> round(np.median(model.prior().scenarios(1000)["error"]))
    20
    """

    domains = {"df": POSITIVE, "loc": REAL, "scale": POSITIVE}
    width_parameters = (2,)

    def __init__(self, df: Any, loc: Any, scale: Any) -> None:
        super().__init__(df, loc, scale)

    def log_density(self, x: Array, df: Array, loc: Array, scale: Array) -> Array:
        z = (x - loc) / scale
        constant = special.log_rising(df / 2, 0.5) - LOG_SQRT_2PI - anp.log(scale)
        return constant - (df + 1) / 2 * anp.log1p(z * z / df)

    def log_prior(self, x: Array, df: Array, loc: Array, scale: Array) -> Array:
        if not isinstance(self.parameters[0], Constant):
            return self.log_density(x, df, loc, scale)
        return special.per_draw_sum(partial(location_scale_terms, df), x, loc, scale)

    def quantile(self, u: Array, df: Array, loc: Array, scale: Array) -> Array:
        return loc + scale * sc.stdtrit(df, u)

    def log_survival(self, x: Array, df: Array, loc: Array, scale: Array) -> Array:
        z = (x - loc) / scale
        z = z + 1e-6 * (anp.abs(z) < 1e-7)  # the formula is 0 x infinity at the centre
        tail = special.log_betainc(df / 2, 0.5, df / (df + z * z)) - LOG_2
        return special.where(z > 0, tail, anp.log1p(-anp.exp(tail)))

    def log_cdf(self, x: Array, df: Array, loc: Array, scale: Array) -> Array:
        return self.log_survival(-x, df, -loc, scale)


class HalfNormal(Distribution):
    """The absolute value of Normal(0, scale). It is the usual prior for a standard deviation.

    Parameters
    ----------
    scale : array or Node
        Above zero. The mean is about 0.8 times this.

    Examples
    --------
    >>> model = bp.Model()
    >>> sd = model.latent("sd", bp.HalfNormal(10))
    >>> round(model.prior().scenarios(1000)["sd"].mean())
    8
    """

    support = NON_NEGATIVE
    domains = {"scale": POSITIVE}

    def __init__(self, scale: Any) -> None:
        super().__init__(scale)

    def log_density(self, x: Array, scale: Array) -> Array:
        return _normal(x, 0.0, scale) + LOG_2

    def log_prior(self, x: Array, scale: Array) -> Array:
        return special.per_draw_sum(partial(location_scale_terms, None), x, 0.0, scale) + x.size / len(x) * LOG_2

    def quantile(self, u: Array, scale: Array) -> Array:
        return scale * np.sqrt(2) * sc.erfinv(u)

    def log_survival(self, x: Array, scale: Array) -> Array:
        return special.log_ndtr(-x / scale) + LOG_2


class HalfCauchy(Distribution):
    """The absolute value of a Cauchy variable: a prior for a scale, with a very heavy tail.

    Parameters
    ----------
    scale : array or Node
        The median, above zero.

    Examples
    --------
    >>> model = bp.Model()
    >>> sd = model.latent("sd", bp.HalfCauchy(5))
    >>> round(np.median(model.prior().scenarios(1000)["sd"]))
    5
    """

    support = NON_NEGATIVE
    domains = {"scale": POSITIVE}

    def __init__(self, scale: Any) -> None:
        super().__init__(scale)

    def log_density(self, x: Array, scale: Array) -> Array:
        return -anp.log(np.pi / 2 * scale) - anp.log1p((x / scale) ** 2)

    def quantile(self, u: Array, scale: Array) -> Array:
        return scale * np.tan(np.pi / 2 * u)

    def log_survival(self, x: Array, scale: Array) -> Array:
        return anp.log(anp.arctan(scale / x) * 2 / np.pi)


class Uniform(Distribution):
    """The uniform distribution on an interval.

    Parameters
    ----------
    low, high : array or Node
        The ends, which are finite. `high` must be above `low`.

    Examples
    --------
    >>> model = bp.Model()
    >>> price = model.latent("price", bp.Uniform(4, 10))
    >>> round(model.prior().scenarios(1000)["price"].mean())
    7
    """

    support = Interval()
    domains = {"low": REAL, "high": REAL}

    def __init__(self, low: Any, high: Any) -> None:
        super().__init__(low, high)
        width = elementwise("subtract", *self.parameters[::-1])
        if isinstance(width, Constant) and (width.value <= 0).any():
            raise ModelError("Uniform's high must be above its low.")

    def log_density(self, x: Array, low: Array, high: Array) -> Array:
        return np.where((x >= low) & (x <= high), 0.0, -np.inf) - anp.log(high - low)

    def quantile(self, u: Array, low: Array, high: Array) -> Array:
        return low + (high - low) * u

    def log_survival(self, x: Array, low: Array, high: Array) -> Array:
        return anp.log(anp.minimum((high - x) / (high - low), 1.0))

    def log_between(self, start: Array, end: Array, low: Array, high: Array) -> Array:  # type: ignore[override]
        overlap = special.where(end < high, end, high) - special.where(start > low, start, low)
        return special.where(
            overlap > 0, anp.log(special.where(overlap > 0, overlap, 1.0) / (high - low)), special.IMPOSSIBLE
        )

    def faults(self, low: Array, high: Array) -> Iterator[Fault]:  # type: ignore[override]
        yield from super().faults(low, high)
        yield Fault(high < low, high, f"high of the {self.name}", "above its low")

    def bounds(self) -> tuple[Any, Any]:
        return self.nodes[0], self.nodes[1]

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
        low, high = (op.value if isinstance(op, Constant) else np.nan for op in self.parameters)
        return ((x < low) & ~censored) | (x > high), "between its low and its high"


class Flat(Distribution):
    """The improper prior that is constant on the real line. The data must pin the latent down.

    Examples
    --------
    >>> model = bp.Model()
    >>> model.observe("y", bp.Normal(model.latent("mean", bp.Flat()), 1), [4, 5, 9])
    >>> round(bp.fit(model).draws(1000)["mean"].mean())
    6
    """

    def __init__(self) -> None:
        super().__init__()

    def log_density(self, x: Array) -> Array:
        return 0.0 * x


class HalfFlat(Flat):
    """The improper prior that is constant above zero. The data must pin the latent down.

    Examples
    --------
    >>> model = bp.Model()
    >>> model.observe("sales", bp.Poisson(model.latent("rate", bp.HalfFlat())), [4, 5, 8])
    >>> round(bp.fit(model).draws(1000)["rate"].mean())
    6
    """

    support = NON_NEGATIVE
