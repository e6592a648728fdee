"""The gamma distribution, and those that are powers or ratios of gamma values."""

from typing import Any

import autograd.numpy as anp
import numpy as np
from scipy import special as sc

from bpsp_opt.arrays import Array
from bpsp_opt.model import special
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.graph import Op, elementwise
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import gammaln
from bpsp_opt.model.supports import NON_NEGATIVE, POSITIVE, UNIT

FAR = 40.0  # nats, beyond which a ratio is lost in rounding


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


class Exponential(Distribution):
    """The exponential distribution, for a number that is zero or more.

    Parameters
    ----------
    rate : array or Node
        One over the mean, above zero.

    Examples
    --------
    >>> model = bp.Model()
    >>> wait = model.predict("wait", bp.Exponential(0.25))
    >>> round(model.prior().scenarios(1000)["wait"].mean())
    4
    """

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
    """The gamma distribution, for a positive number. Its mean is shape / rate.

    Parameters
    ----------
    shape : array or Node
        Above zero. The standard deviation is the mean over the root of this.
    rate : array or Node
        One over the scale, above zero.

    Examples
    --------
    >>> model = bp.Model()
    >>> rate = model.latent("rate", bp.Gamma(2, 0.1))
    >>> round(model.prior().scenarios(1000)["rate"].mean())
    20
    """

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
    """One over a gamma value, for a positive number such as a variance.

    Parameters
    ----------
    shape : array or Node
        Above zero. If it is above 1, the mean is scale / (shape - 1).
    scale : array or Node
        Above zero. It is the rate of that gamma value.

    Examples
    --------
    >>> model = bp.Model()
    >>> variance = model.latent("variance", bp.InverseGamma(6, 20))
    >>> round(model.prior().scenarios(1000)["variance"].mean())
    4
    """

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
    """The Weibull distribution, for a positive number such as a lifetime.

    Parameters
    ----------
    shape : array or Node
        Above zero. The chance of failing rises with age if this is above 1, and falls if it is below.
    scale : array or Node
        Above zero. A value exceeds x with the probability exp(-(x / scale)^shape).

    Examples
    --------
    >>> model = bp.Model()
    >>> life = model.predict("life", bp.Weibull(2, 10))
    >>> round(model.prior().scenarios(1000)["life"].mean())
    9
    """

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

    def log_cdf(self, x: Array, shape: Array, scale: Array) -> Array:
        log_power = shape * anp.log(x / scale)
        held = anp.clip(log_power, -FAR, FAR)  # below, the CDF is the power itself; above, it is 1
        return special.log_complement(-anp.exp(held)) + anp.minimum(log_power + FAR, 0.0)


class Beta(Distribution):
    """The beta distribution, for a number strictly between 0 and 1. Its mean is a / (a + b).

    Parameters
    ----------
    a, b : array or Node
        Both are above zero. They weigh as much as a successes and b failures.

    Examples
    --------
    >>> model = bp.Model()
    >>> share = model.latent("share", bp.Beta(2, 8))
    >>> print(model.prior().scenarios(1000)["share"].mean().round(2))
    0.2
    """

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
