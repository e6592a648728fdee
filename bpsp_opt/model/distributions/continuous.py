"""Distributions of one real number."""

from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np
from scipy import special as sc

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.graph import Constant, Op, elementwise
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import LOG_SQRT_2PI, gammaln
from bpsp_opt.model.supports import NON_NEGATIVE, POSITIVE, REAL, UNIT, Interval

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


def _pooled_gamma(shape: Array, rate: Array, count: Array, total: Array, log_total: Array) -> Array:
    return count * (shape * anp.log(rate) - gammaln(shape)) + (shape - 1) * log_total - rate * total


def _pooled_exponential(rate: Array, count: Array, total: Array) -> Array:
    return count * anp.log(rate) - rate * total


def _gamma_kernel(shape: Array, ratio: Array) -> Array:
    """The log density of the log of a gamma value, at `ratio` times its mean.

    The usual formula cancels at a huge shape, and a sampler would take the rounding errors for a mode.
    """
    return shape * (anp.log(ratio) - (ratio - 1)) + special.log_gamma_peak(shape)


def _log_gamma_variance(shape: Array) -> Array:
    """Close to the trigamma function, at both ends."""
    return 1 / shape + shape**-2


class Normal(Distribution):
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
    """The exponential of Normal(mu, sigma)."""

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


class Exponential(Distribution):
    support = NON_NEGATIVE
    domains = {"rate": POSITIVE}

    def __init__(self, rate: Any) -> None:
        super().__init__(rate)

    def log_density(self, x: Array, rate: Array) -> Array:
        return _pooled_exponential(rate, 1.0, x)

    def quantile(self, u: Array, rate: Array) -> Array:
        return -np.log1p(-u) / rate

    def log_survival(self, x: Array, rate: Array) -> Array:
        return -rate * x

    def likelihood(self, cells: Cells) -> list[Op]:
        groups = cells.pool(*self.parameters)
        return [elementwise(_pooled_exponential, *groups.ops, groups.sum(), groups.sum(cells.values))]


class Gamma(Distribution):
    support = POSITIVE
    domains = {"shape": POSITIVE, "rate": POSITIVE}
    width_parameters = (0,)

    def __init__(self, shape: Any, rate: Any) -> None:
        super().__init__(shape, rate)

    def log_density(self, x: Array, shape: Array, rate: Array) -> Array:
        return _gamma_kernel(shape, x * (rate / shape)) - anp.log(x)

    def quantile(self, u: Array, shape: Array, rate: Array) -> Array:
        return sc.gammaincinv(shape, u) / rate

    def location_and_scale(self, shape: Array, rate: Array) -> tuple[Array, Array]:
        return anp.log(shape / rate), anp.sqrt(_log_gamma_variance(shape))

    def log_survival(self, x: Array, shape: Array, rate: Array) -> Array:
        return special.log_gammaincc(shape, rate * x)

    def log_cdf(self, x: Array, shape: Array, rate: Array) -> Array:
        return special.log_gammainc(shape, rate * x)

    def likelihood(self, cells: Cells) -> list[Op]:
        groups = cells.pool(*self.parameters)
        statistics = groups.sum(), groups.sum(cells.values), groups.sum(np.log(cells.values))
        return [elementwise(_pooled_gamma, *groups.ops, *statistics)]


class InverseGamma(Distribution):
    support = POSITIVE
    domains = {"shape": POSITIVE, "scale": POSITIVE}
    width_parameters = (0,)

    def __init__(self, shape: Any, scale: Any) -> None:
        super().__init__(shape, scale)

    def log_density(self, x: Array, shape: Array, scale: Array) -> Array:
        return _gamma_kernel(shape, scale / shape / x) - anp.log(x)

    def quantile(self, u: Array, shape: Array, scale: Array) -> Array:
        return scale / sc.gammainccinv(shape, u)

    def location_and_scale(self, shape: Array, scale: Array) -> tuple[Array, Array]:
        return anp.log(scale / shape), anp.sqrt(_log_gamma_variance(shape))

    def log_survival(self, x: Array, shape: Array, scale: Array) -> Array:
        return special.log_gammainc(shape, scale / x)

    def log_cdf(self, x: Array, shape: Array, scale: Array) -> Array:
        return special.log_gammaincc(shape, scale / x)


class Weibull(Distribution):
    support = POSITIVE
    domains = {"shape": POSITIVE, "scale": POSITIVE}
    width_parameters = (0,)

    def __init__(self, shape: Any, scale: Any) -> None:
        super().__init__(shape, scale)

    def log_density(self, x: Array, shape: Array, scale: Array) -> Array:
        log_power = shape * anp.log(x / scale)
        return anp.log(shape / x) + log_power - anp.exp(log_power)

    def quantile(self, u: Array, shape: Array, scale: Array) -> Array:
        return scale * (-np.log1p(-u)) ** (1 / shape)

    def location_and_scale(self, shape: Array, scale: Array) -> tuple[Array, Array]:
        return anp.log(scale), 1 / shape

    def log_survival(self, x: Array, shape: Array, scale: Array) -> Array:
        return -((x / scale) ** shape)


class Beta(Distribution):
    support = UNIT
    domains = {"a": POSITIVE, "b": POSITIVE}
    width_parameters = (0, 1)

    def __init__(self, a: Any, b: Any) -> None:
        super().__init__(a, b)

    def log_density(self, x: Array, a: Array, b: Array) -> Array:
        total = a + b
        kernels = _gamma_kernel(a, x * (total / a)) + _gamma_kernel(b, (1 - x) * (total / b))
        return kernels - special.log_gamma_peak(total) - anp.log(x * (1 - x))

    def quantile(self, u: Array, a: Array, b: Array) -> Array:
        return sc.betaincinv(a, b, u)

    def location_and_scale(self, a: Array, b: Array) -> tuple[Array, Array]:
        return anp.log(a / b), anp.sqrt(_log_gamma_variance(a) + _log_gamma_variance(b))

    def log_survival(self, x: Array, a: Array, b: Array) -> Array:
        return special.log_betainc(b, a, 1 - x)

    def log_cdf(self, x: Array, a: Array, b: Array) -> Array:
        return special.log_betainc(a, b, x)


class Uniform(Distribution):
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

    def bounds(self) -> tuple[Any, Any]:
        return self.nodes[0], self.nodes[1]

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
        low, high = (op.value if isinstance(op, Constant) else np.nan for op in self.parameters)
        return ((x < low) & ~censored) | (x > high), "between its low and its high"


class Flat(Distribution):
    """The improper prior that is constant on the real line."""

    def __init__(self) -> None:
        super().__init__()

    def log_density(self, x: Array) -> Array:
        return 0.0 * x


class HalfFlat(Flat):
    """The improper prior that is constant above zero."""

    support = NON_NEGATIVE
