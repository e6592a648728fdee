"""Where a distribution's values lie, and the map onto that set from unconstrained coordinates.

`constrain` takes a batch of draws and returns the values and the log Jacobian, entry by entry.
"""

from collections.abc import Sequence

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval
from scipy import special as sc

from bpsp_opt.arrays import Array, Shape
from bpsp_opt.model import special
from bpsp_opt.model.linalg import ROUNDING


class Support:
    """The real line."""

    description = "finite"
    discrete = False
    ends = (-np.inf, np.inf)

    def contains(self, x: Array) -> Array:
        return np.isfinite(x)

    def free_shape(self, shape: Shape) -> Shape:
        return shape

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        return z, None

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        return x


class Positive(Support):
    ends = (0.0, np.inf)

    def __init__(self, with_zero: bool) -> None:
        self.with_zero = with_zero
        self.description = "zero or more" if with_zero else "above zero"

    def contains(self, x: Array) -> Array:
        return np.isfinite(x) & ((x >= 0) if self.with_zero else (x > 0))

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        return anp.exp(z), z

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        return np.log(x)


class Unit(Support):
    ends = (0.0, 1.0)

    def __init__(self, with_ends: bool) -> None:
        self.with_ends = with_ends
        self.description = "from 0 to 1" if with_ends else "strictly between 0 and 1"

    def contains(self, x: Array) -> Array:
        return (x >= 0) & (x <= 1) if self.with_ends else (x > 0) & (x < 1)

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        return special.expit(z), special.log_expit(z) + special.log_expit(-z)

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        return sc.logit(x)


class Interval(Support):
    """Between the distribution's first two parameters, which may be infinite."""

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        low, high = parameters[:2]
        has_low, has_high = np.isfinite(getval(low)), np.isfinite(getval(high))
        both = has_low & has_high
        if not both.all():
            low, high = special.where(has_low, low, 0.0), special.where(has_high, high, 0.0)
        width = high - low if both.all() else special.where(both, high - low, 1.0)
        share, log_jacobian = UNIT.constrain(z, ())
        x, log_jacobian = low + width * share, log_jacobian + anp.log(width)
        if both.all():
            return x, log_jacobian
        side = 1.0 * has_low - has_high  # 1 above a bound, -1 below one, and 0 with both or neither
        log_gap = np.abs(side) * z
        open_ended = special.where(side != 0, low + high + side * anp.exp(log_gap), z)
        return special.where(both, x, open_ended), special.where(both, log_jacobian, log_gap)

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        low, high = parameters[:2]
        above, below = (np.log(np.where(np.isinf(gap), 1.0, gap)) for gap in (x - low, high - x))
        one_sided = np.where(np.isinf(low) & np.isinf(high), x, above + below)
        return np.where(np.isinf(high - low), one_sided, above - below)


class Counts(Support):
    discrete = True

    def __init__(self, most: float = np.inf) -> None:
        self.most, self.ends = most, (0.0, most)
        self.description = "0 or 1" if most == 1 else "a whole number, zero or more"

    def contains(self, x: Array) -> Array:
        return np.isfinite(x) & (x >= 0) & (x <= self.most) & (x == np.floor(x))


class Simplex(Support):
    """By log ratios against the last share."""

    description = "positive shares that sum to 1"

    def contains(self, x: Array) -> Array:
        return (x > 0) & (np.abs(x.sum(axis=-1, keepdims=True) - 1) < ROUNDING * x.shape[-1])

    def free_shape(self, shape: Shape) -> Shape:
        return *shape[:-1], shape[-1] - 1

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        scores = anp.concatenate([z, np.zeros((*z.shape[:-1], 1))], axis=-1)
        scores = scores - anp.max(scores, axis=-1, keepdims=True)
        log_shares = scores - anp.log(anp.sum(anp.exp(scores), axis=-1, keepdims=True))
        return anp.exp(log_shares), log_shares

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        return np.log(x[..., :-1] / x[..., -1:])


class Covariance(Support):
    """As S U U' S, with S diagonal and U unit lower triangular, so that rescaling only shifts log S."""

    description = "a symmetric, positive definite matrix"

    def contains(self, x: Array) -> Array:
        if x.ndim < 2 or x.shape[-1] != x.shape[-2] or not np.isfinite(x).all():
            return np.zeros(x.shape, dtype=bool)
        symmetric = np.abs(x - x.swapaxes(-1, -2)) <= ROUNDING * np.abs(x).max()
        return symmetric & self._has_valid_eigenvalues(np.linalg.eigvalsh(x))[..., None, None]

    def _has_valid_eigenvalues(self, ascending: Array) -> Array:
        return ascending[..., 0] > 0

    def free_shape(self, shape: Shape) -> Shape:
        return *shape[:-2], shape[-1] * (shape[-1] + 1) // 2

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        k = int(np.sqrt(2 * z.shape[-1]))
        factor = anp.exp(z[..., :k, None]) * _unit_lower(z[..., k:], k)
        return _gram(factor), (k + 1) * z[..., :k] + np.log(2)

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        diagonal, ratios = _cholesky_parts(x)
        return np.concatenate([np.log(diagonal), ratios], axis=-1)


class Semidefinite(Covariance):
    """Covariances that may be singular, as one estimated from fewer rows than columns is."""

    description = "a symmetric, positive semidefinite matrix"

    def _has_valid_eigenvalues(self, ascending: Array) -> Array:
        return ascending[..., 0] >= -ROUNDING * ascending[..., -1]


class Correlation(Covariance):
    """As the Gram matrix of U's rows scaled to unit length."""

    description = "a correlation matrix"

    def contains(self, x: Array) -> Array:
        return super().contains(x) & ((np.abs(x - 1) < ROUNDING) | ~np.eye(x.shape[-1], dtype=bool))

    def free_shape(self, shape: Shape) -> Shape:
        return *shape[:-2], shape[-1] * (shape[-1] - 1) // 2

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        k = int(np.sqrt(2 * z.shape[-1])) + 1
        rows = _unit_lower(z, k)
        squares = anp.sum(rows * rows, axis=-1, keepdims=True)
        return _gram(rows / anp.sqrt(squares)), -(k + 1) / 2 * anp.log(squares)

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        return _cholesky_parts(x)[1]


def _unit_lower(below: Array, k: int) -> Array:
    slots = np.zeros((k, k), dtype=int)
    slots[np.tril_indices(k, -1)] = np.arange(below.shape[-1])
    return below[..., slots] * np.tri(k, k, -1) + np.eye(k) if k > 1 else np.ones((1, 1))


def _gram(factor: Array) -> Array:
    return anp.matmul(factor, anp.swapaxes(factor, -1, -2))


def _cholesky_parts(x: Array) -> tuple[Array, Array]:
    factor = np.linalg.cholesky(x)
    diagonal = np.diagonal(factor, axis1=-2, axis2=-1)
    return diagonal, (factor / diagonal[..., None])[(..., *np.tril_indices(x.shape[-1], -1))]


REAL = Support()
POSITIVE, NON_NEGATIVE = Positive(with_zero=False), Positive(with_zero=True)
UNIT, PROBABILITY = Unit(with_ends=False), Unit(with_ends=True)
COUNTS, BINARY = Counts(), Counts(most=1)
BY_NAME = {"real": REAL, "positive": POSITIVE, "non-negative": NON_NEGATIVE, "unit": UNIT, "counts": COUNTS}
