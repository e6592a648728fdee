"""Differentiable special functions that autograd lacks, gets wrong, or loads `scipy.stats` for.

Tail probabilities are in log space throughout: where SciPy's value underflows, a continued fraction
takes over.
"""

from collections.abc import Callable
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp, defvjp_argnum, primitive
from autograd.tracer import getval, isbox
from scipy import special as sc

from bpsp_opt.arrays import Array, Shape
from bpsp_opt.model.linalg import ROUNDING

LOG_SQRT_2PI = 0.5 * np.log(2 * np.pi)
UNDERFLOW = 1e-250
TINY = 1e-300  # keeps the log of an exact zero finite
IMPOSSIBLE = -1e300  # a log density of minus infinity whose gradients stay finite
STIRLING = 1e5  # from here on, two terms of the series are exact to rounding
FRACTION_DEPTH = 40  # ample so far out in a tail


def unbroadcast(gradient: Array, shape: Shape) -> Array:
    if gradient.shape == shape:
        return gradient
    extra = gradient.ndim - len(shape)
    axes = (*range(extra), *(extra + i for i, n in enumerate(shape) if n != gradient.shape[extra + i]))
    return gradient.sum(axis=axes).reshape(shape) if axes else gradient


def _with_partials(function: Callable[..., Array], *partials: Any) -> Any:
    """An elementwise primitive; a partial derivative is 1.0, a function of the result and the arguments, or None."""

    def vjp(argnum: int, result: Array, args: tuple[Array, ...], _: Any) -> Callable[[Array], Array]:
        if partials[argnum] == 1.0:
            return lambda g: unbroadcast(g, np.shape(args[argnum]))
        partial = partials[argnum] or _numeric_partial(function, argnum)
        return lambda g: unbroadcast(g * partial(result, *args), np.shape(args[argnum]))

    wrapped = primitive(lambda *args: function(*args))
    defvjp_argnum(wrapped, vjp)
    return wrapped


def _numeric_partial(function: Callable[..., Array], argnum: int) -> Callable[..., Array]:
    """For shape arguments, which have no closed derivative: the log tail varies on the scale sqrt(a)."""

    def partial(_: Array, *args: Array) -> Array:
        at = args[argnum]
        step = 1e-4 * np.minimum(at, np.sqrt(at))
        above, below = (function(*args[:argnum], at + s, *args[argnum + 1 :]) for s in (step, -step))
        return (above - below) / (2 * step)

    return partial


gammaln = _with_partials(sc.gammaln, lambda _, x: sc.digamma(x))
expit = _with_partials(sc.expit, lambda p, _: p * (1 - p))
logit = _with_partials(sc.logit, lambda _, p: 1 / (p * (1 - p)))
log_expit = _with_partials(sc.log_expit, lambda _, x: sc.expit(-x))
erf = _with_partials(sc.erf, lambda _, x: 2 / np.sqrt(np.pi) * np.exp(-x * x))
ndtr = _with_partials(sc.ndtr, lambda _, x: np.exp(-x * x / 2 - LOG_SQRT_2PI))
log_ndtr = _with_partials(sc.log_ndtr, lambda result, x: np.exp(-x * x / 2 - LOG_SQRT_2PI - result))
xlogy = _with_partials(sc.xlogy, lambda _, x, y: np.log(y), lambda _, x, y: x / np.where(x == 0, 1, y))
where = _with_partials(np.where, lambda *_: 0.0, lambda _, c, *__: c != 0, lambda _, c, *__: c == 0)


def _log_chances(count: Array, p: Array) -> Array:
    """count x log(p). A negative p is undefined even if it never came up, or the other chances could pass 1."""
    return np.where(p < -ROUNDING, np.nan, sc.xlogy(count, p))


log_chances = _with_partials(_log_chances, lambda _, x, p: np.log(p), lambda _, x, p: x / np.where(x == 0, 1, p))


def log_complement(log_p: Array) -> Array:
    """log(1 - p), from log(p)."""
    return anp.log(TINY - anp.expm1(log_p))


def _log_rising(r: Array, k: Array) -> Array:
    """log(Gamma(r + k) / Gamma(r) / r^k); by Stirling's series where the difference would cancel."""
    direct = sc.gammaln(r + k) - sc.gammaln(r) - k * np.log(r)
    if np.max(r) < STIRLING:
        return direct
    return np.where(r < STIRLING, direct, (r + k - 0.5) * np.log1p(k / r) - k - k / (12 * r * (r + k)))


def _log_rising_slope(_: Array, r: Array, k: Array) -> Array:
    direct = sc.digamma(r + k) - sc.digamma(r) - k / r
    if np.max(r) < STIRLING:
        return direct
    return np.where(r < STIRLING, direct, np.log1p(k / r) - k / r + k / (2 * r * (r + k)))


log_rising = _with_partials(_log_rising, _log_rising_slope, lambda _, r, k: sc.digamma(r + k) - np.log(r))


def _log_gamma_peak(a: Array) -> Array:
    """log(a^a exp(-a) / Gamma(a)); by Stirling's series where the difference would cancel."""
    return np.where(a < STIRLING, sc.xlogy(a, a) - a - sc.gammaln(a), np.log(a) / 2 - LOG_SQRT_2PI - 1 / (12 * a))


log_gamma_peak = _with_partials(
    _log_gamma_peak, lambda _, a: np.where(a < STIRLING, np.log(a) - sc.digamma(a), (0.5 + 1 / (12 * a)) / a)
)


def _log_tail(probability: Array, far: Callable[..., Array], *args: Array) -> Array:
    result = np.array(np.log(np.maximum(probability, UNDERFLOW)))
    tiny = probability < UNDERFLOW
    if np.any(tiny):
        result[tiny] = far(*(np.broadcast_to(arg, result.shape)[tiny] for arg in args))
    return result


def _gamma_kernel(a: Array, x: Array) -> Array:
    return sc.xlogy(a, x) - x - sc.gammaln(a)


def lower_gamma_fraction(a: Array, x: Array) -> Array:
    """For x well below a, the lower incomplete gamma function is x^a exp(-x) / (a + this)."""
    tail = 0.0
    for k in range(FRACTION_DEPTH, 0, -1):
        tail = (k // 2 if k % 2 == 0 else -(a + k // 2)) * x / (a + k + tail)
    return tail


def _far_lower_gamma(a: Array, x: Array) -> Array:
    return _gamma_kernel(a, x) - np.log(a + lower_gamma_fraction(a, x))


def _far_upper_gamma(a: Array, x: Array) -> Array:
    tail = 0.0
    for k in range(FRACTION_DEPTH, 0, -1):
        tail = k * (a - k) / (x + 2 * k + 1 - a + tail)
    return _gamma_kernel(a, x) - np.log(x + 1 - a + tail)


def _far_beta(a: Array, b: Array, x: Array) -> Array:
    tail = 0.0
    for k in range(FRACTION_DEPTH, 0, -1):
        m = k // 2
        numerator = m * (b - m) if k % 2 == 0 else -(a + m) * (a + b + m)
        tail = numerator * x / ((a + k - 1) * (a + k)) / (1 + tail)
    return sc.xlogy(a, x) + sc.xlog1py(b, -x) - sc.betaln(a, b) - np.log(a * (1 + tail))


def _gamma_hazard(log_tail: Array, a: Array, x: Array) -> Array:
    return np.where(x > 0, np.exp(_gamma_kernel(a, x) - log_tail) / x, 0)


def _beta_hazard(log_tail: Array, a: Array, b: Array, x: Array) -> Array:
    return np.exp(sc.xlogy(a - 1, x) + sc.xlog1py(b - 1, -x) - sc.betaln(a, b) - log_tail)


log_gammainc = _with_partials(lambda a, x: _log_tail(sc.gammainc(a, x), _far_lower_gamma, a, x), None, _gamma_hazard)
log_gammaincc = _with_partials(
    lambda a, x: _log_tail(sc.gammaincc(a, x), _far_upper_gamma, a, x), None, lambda *at: -_gamma_hazard(*at)
)
log_betainc = _with_partials(
    lambda a, b, x: _log_tail(sc.betainc(a, b, x), _far_beta, a, b, x), None, None, _beta_hazard
)


@primitive
def gather(values: Array, index: Array, scatter: Any) -> Array:
    """Each draw's entries at a flat `index`. `scatter` is the sparse transpose: far faster than `add.at`."""
    return values.reshape(len(values), -1).take(index, axis=1)


defvjp(gather, lambda _, values, index, scatter: lambda g: (scatter @ g.reshape(len(g), -1).T).T.reshape(values.shape))

# Autograd's own rules for these spend most of their time undoing broadcasting.
add = _with_partials(np.add, 1.0, 1.0)
subtract = _with_partials(np.subtract, 1.0, lambda *_: -1.0)
multiply = _with_partials(np.multiply, lambda _, x, y: y, lambda _, x, y: x)


@primitive
def held_at(gaps: Array, x: Array) -> Array:
    """`x` in the shape of `gaps`, where it takes no gradient, not even a NaN."""
    return np.broadcast_to(x, gaps.shape)


defvjp(held_at, None, lambda _, gaps, x: lambda g: unbroadcast(np.where(gaps, 0.0, g), np.shape(x)))


@primitive
def _attach(value: Array, partials: list[Array], *args: Array) -> Array:
    return value


def _attached_vjp(argnum: int, _: Array, args: tuple[Any, ...], __: Any) -> Callable[[Array], Array]:
    partial = unbroadcast(args[1][argnum - 2], np.shape(args[argnum]))
    return lambda g: partial * g.reshape(-1, *[1] * (partial.ndim - 1))


defvjp_argnum(_attach, _attached_vjp)


def per_draw_sum(value_and_partials: Callable[..., tuple[Array, list[Array]]], *args: Array) -> Array:
    """Trace a function that gives one number per draw together with its own partial derivatives.

    Its first argument says which of the others need their partial.
    """
    needed = [isbox(arg) for arg in args]
    value, partials = value_and_partials(needed, *map(getval, args))
    return _attach(value, partials, *args) if any(needed) else value


def logsumexp(terms: list[Array]) -> Array:
    total = terms[0]
    for term in terms[1:]:
        total = anp.logaddexp(total, term)
    return total
