"""Variational families on the unconstrained scale.

A member is a flat parameter vector that starts with the mean. `draw`, `entropy` and `log_density` are
autograd code in it. `metric` is the family's inverse curvature, which whitens the optimiser's steps.
"""

from collections.abc import Callable
from copy import copy
from functools import lru_cache
from typing import Self

import autograd.numpy as anp
import numpy as np
from scipy import special as sc

from bpsp_opt.arrays import Array, Floats
from bpsp_opt.model.special import LOG_SQRT_2PI
from bpsp_opt.sampling import matched_normals

_SCORES = np.linspace(0, 8.5, 512)
Metric = Callable[[Array], Array]


@lru_cache
def _student_table(df: float) -> Floats:
    return np.arcsinh(sc.stdtrit(df, sc.ndtr(-_SCORES)))


def student_quantile(df: float, points: Floats) -> Floats:
    """Ten times faster than SciPy's, by interpolation: asinh of the quantile is nearly linear in the normal score."""
    table, scores = _student_table(df), sc.ndtri(points)
    place = np.abs(scores) / _SCORES[1]
    below = place.astype(int)
    return -np.sign(scores) * np.sinh(table[below] + (place - below) * np.diff(table)[below])


class Family:
    """An affine map of independent standard normals."""

    name: str

    def __init__(self, mean: Array, *scale: Array) -> None:
        self.dim = self.width = len(mean)  # width: the noise that one draw takes
        self.parameters = np.concatenate([mean, *map(np.ravel, scale)])

    def at(self, parameters: Array) -> Self:
        member = copy(self)
        member.parameters = parameters
        return member

    def moved_to(self, mean: Array) -> Self:
        return self.at(anp.concatenate([mean, self.parameters[self.dim :]]))

    @property
    def mean(self) -> Array:
        return self.parameters[: self.dim]

    @property
    def sd(self) -> Array:
        raise NotImplementedError

    def noise(self, points: Array) -> Array:
        return sc.ndtri(points)

    def fixed_noise(self, points: Array) -> Array:
        """Noise with matched moments, so that few draws integrate a quadratic well."""
        return matched_normals(points)

    def draw(self, noise: Array) -> Array:
        raise NotImplementedError

    def log_volume(self) -> Array:
        """Half the log determinant of the covariance."""
        raise NotImplementedError

    def distance(self, z: Array) -> Array:
        """The squared Mahalanobis distance of each row from the mean."""
        raise NotImplementedError

    def metric(self, gradient: Array) -> Metric:
        raise NotImplementedError

    def entropy(self) -> Array:
        return self.log_volume() + self.dim * (0.5 + LOG_SQRT_2PI)

    def log_density(self, z: Array) -> Array:
        return -0.5 * self.distance(z) - self.log_volume() - self.dim * LOG_SQRT_2PI


class MeanField(Family):
    name = "meanfield"

    def __init__(self, mean: Array, sd: Array) -> None:
        super().__init__(mean, np.log(sd))

    @property
    def sd(self) -> Array:
        return anp.exp(self.parameters[self.dim :])

    def draw(self, noise: Array) -> Array:
        return self.mean + noise * self.sd

    def log_volume(self) -> Array:
        return anp.sum(self.parameters[self.dim :])

    def distance(self, z: Array) -> Array:
        return anp.sum(((z - self.mean) / self.sd) ** 2, axis=1)

    def metric(self, gradient: Array) -> Metric:
        # The gradient in log sd is 1 - curvature x variance. These weights step straight to where that is 0.
        ratio = np.clip(1 - gradient[self.dim :], 0.05, 1e100)
        ratio = np.where(np.abs(ratio - 1) < 1e-6, 1 + 1e-6, ratio)
        # A gradient above 1 is mostly the noise of few draws, and must not set the length of the whole step.
        widening = np.log(ratio) / (2 * (ratio - 1)) / np.maximum(gradient[self.dim :], 1)
        weights = np.concatenate([self.sd**2 / np.maximum(ratio, 1), widening])
        return lambda vector: weights * vector


class FullRank(Family):
    name = "fullrank"

    def __init__(self, mean: Array, factor: Array) -> None:
        super().__init__(mean, factor)
        self._lower = np.tri(self.dim)

    @staticmethod
    def from_root(mean: Floats, root: Floats) -> FullRank:
        """With the covariance root root'."""
        lower = np.linalg.qr(root.T).R.T
        return FullRank(mean, lower * np.sign(np.diag(lower)))

    @property
    def factor(self) -> Array:
        return anp.reshape(self.parameters[self.dim :], (self.dim, self.dim)) * self._lower

    @property
    def sd(self) -> Array:
        return np.linalg.norm(self.factor, axis=1)

    def draw(self, noise: Array) -> Array:
        return self.mean + anp.dot(noise, self.factor.T)

    def log_volume(self) -> Array:
        return anp.sum(anp.log(self.parameters[self.dim :: self.dim + 1]))

    def whiten(self, z: Array) -> Array:
        return anp.dot(z - self.mean, anp.linalg.inv(self.factor).T)

    def distance(self, z: Array) -> Array:
        return anp.sum(self.whiten(z) ** 2, axis=1)

    def metric(self, gradient: Array) -> Metric:
        factor, dim = self.factor, self.dim
        mask = self._lower - np.eye(dim) / 2

        def natural(vector: Array) -> Array:
            scale = factor @ (mask * (factor.T @ vector[dim:].reshape(dim, dim)))
            return np.concatenate([factor @ (factor.T @ vector[:dim]), scale.ravel()])

        return natural


class StudentT(FullRank):
    """An affine map of independent Student t variables, for posteriors with heavier tails."""

    name = "student"

    def __init__(self, mean: Array, factor: Array, df: float) -> None:
        super().__init__(mean, factor)
        self.df = df
        self._log_normaliser = 0.5 * np.log(df) + sc.betaln(0.5, df / 2)

    def noise(self, points: Array) -> Array:
        return student_quantile(self.df, points)

    def fixed_noise(self, points: Array) -> Array:
        return self.noise(points)

    def entropy(self) -> Array:
        each = (self.df + 1) / 2 * (sc.digamma((self.df + 1) / 2) - sc.digamma(self.df / 2))
        return self.log_volume() + self.dim * (each + self._log_normaliser)

    def log_density(self, z: Array) -> Array:
        kernel = -(self.df + 1) / 2 * anp.sum(anp.log1p(self.whiten(z) ** 2 / self.df), axis=1)
        return kernel - self.log_volume() - self.dim * self._log_normaliser


class LowRank(Family):
    """Covariance diag(own^2) + loadings loadings'."""

    name = "lowrank"

    def __init__(self, mean: Array, own: Array, loadings: Array) -> None:
        super().__init__(mean, np.log(own), loadings)
        self.rank = loadings.shape[1]
        self.width = self.dim + self.rank

    @property
    def own(self) -> Array:
        return anp.exp(self.parameters[self.dim : 2 * self.dim])

    @property
    def loadings(self) -> Array:
        return anp.reshape(self.parameters[2 * self.dim :], (self.dim, self.rank))

    @property
    def sd(self) -> Array:
        return np.sqrt(self.own**2 + np.sum(self.loadings**2, axis=1))

    def fixed_noise(self, points: Array) -> Array:
        """A chance correlation between own and shared noise would let the loadings cancel the former."""
        if len(points) >= 4 * self.width:
            return matched_normals(points)
        shared, own = matched_normals(points[:, : self.rank]), sc.ndtri(points[:, self.rank :])
        own -= shared @ (shared.T @ own) / len(points)
        return np.hstack([shared, own / np.sqrt(np.mean(own**2, axis=0))])

    def draw(self, noise: Array) -> Array:
        return self.mean + noise[:, self.rank :] * self.own + anp.dot(noise[:, : self.rank], self.loadings.T)

    def _capacitance(self) -> tuple[Array, Array]:
        relative = self.loadings / self.own[:, None]
        return relative, np.eye(self.rank) + anp.dot(relative.T, relative)

    def log_volume(self) -> Array:
        return anp.sum(anp.log(self.own)) + 0.5 * anp.linalg.slogdet(self._capacitance()[1])[1]

    def distance(self, z: Array) -> Array:
        relative, capacitance = self._capacitance()
        scores = (z - self.mean) / self.own
        along = anp.dot(scores, relative)
        return anp.sum(scores**2, axis=1) - anp.sum(anp.dot(along, anp.linalg.inv(capacitance)) * along, axis=1)

    def metric(self, gradient: Array) -> Metric:
        variance, loadings, dim = self.own[:, None] ** 2, self.loadings, self.dim

        def natural(vector: Array) -> Array:
            columns = np.column_stack([vector[:dim], vector[2 * dim :].reshape(dim, -1)])
            columns = variance * columns + loadings @ (loadings.T @ columns)
            return np.concatenate([columns[:, 0], vector[dim : 2 * dim] / 2, columns[:, 1:].ravel()])

        return natural
