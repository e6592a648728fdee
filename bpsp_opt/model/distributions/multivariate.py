"""Distributions of vectors and matrices."""

from copy import copy
from functools import partial
from typing import Any, Self

import autograd.numpy as anp
import numpy as np
from scipy import special as sc

from bpsp_opt.arrays import Array, Shape, first_of_each, group_codes
from bpsp_opt.errors import DataError, ModelError, whole_number
from bpsp_opt.model import linalg, links
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.graph import Batched, Constant, Op, folded
from bpsp_opt.model.nodes import Node, aligned, in_label_order
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import LOG_SQRT_2PI, gammaln
from bpsp_opt.model.supports import POSITIVE, REAL, Correlation, Covariance, Semidefinite, Simplex
from bpsp_opt.tables import Labels


def _log_determinant(matrix: Array) -> Array:
    factor = linalg.cholesky(matrix)
    return 2 * anp.sum(anp.log(anp.sum(factor * np.eye(matrix.shape[-1]), axis=-1)), axis=-1)


def _symmetric(matrix: Array) -> Array:
    return (matrix + anp.swapaxes(matrix, -1, -2)) / 2


def _pooled_normal(count: int, centre: Array, scatter: Array, mean: Array, cov: Array) -> Array:
    gap = mean - centre
    squares = scatter + count * gap[:, :, None] * gap[:, None, :]
    quadratic = anp.sum(anp.linalg.inv(cov) * squares, axis=(1, 2))
    return -0.5 * (quadratic + count * _log_determinant(cov)) - count * len(centre) * LOG_SQRT_2PI


class Multivariate(Distribution):
    event_ndim = 1

    def row_likelihood(self, data: Array, nodes: list[Node]) -> Op:
        """The log density of each row of `data`, under parameters that broadcast against those rows."""
        rows = copy(self)
        rows.nodes = nodes
        shape = data.shape[: data.ndim - self.event_ndim]
        rule = partial(links.by_row, tuple(self.parameter_ndims))
        return folded(Batched(partial(rows._padded_density, data), shape, *rows.parameters, rule=rule))

    def _padded_density(self, data: Array, *batches: Array) -> Array:
        values = (v[0] if isinstance(op, Constant) else v for v, op in zip(batches, self.parameters))
        return self.log_density(data[None], *self.aligned(values, data.ndim))

    def _rows_of(self, shape: Shape, rows: Array) -> list[Node]:
        """The parameters of some rows of a table; those that all rows share stay as they are."""
        batch = shape[: len(shape) - self.event_ndim]
        picked = []
        for node, own in zip(self.nodes, self.parameter_ndims):
            event = node.shape[node.ndim - own :]
            spread: Any = np.broadcast_to(node, (*batch, *event)) if node.ndim > own else None  # type: ignore[call-overload]
            picked.append(node if spread is None else spread.reshape(-1, *event)[rows])
        return picked

    def likelihood(self, cells: Cells) -> list[Op]:
        table = cells.data.value.reshape(-1, *self.shape[-self.event_ndim :])
        present = ~np.isnan(table).reshape(len(table), -1)
        if (present.any(axis=1) != present.all(axis=1)).any():
            raise DataError(f"A value of {self.name} must be complete or wholly missing. Drop partial rows.")
        rows = np.flatnonzero(present[:, 0])
        return [self.row_likelihood(table[rows], self._rows_of(cells.shape, rows))]

    def censored_likelihood(self, cells: Cells) -> list[Op]:
        raise ModelError(f"Data of {self.name} cannot be censored. Model each column on its own.")

    def interval_likelihood(self, cells: Cells, upper: Array) -> list[Op]:
        return self.censored_likelihood(cells)


class Dirichlet(Multivariate):
    """Positive shares that sum to 1 along the last axis.

    Parameters
    ----------
    alpha : array or Node
        A number above zero for each of at least two shares. The mean shares are in proportion to them.

    Examples
    --------
    >>> model = bp.Model()
    >>> shares = model.latent("shares", bp.Dirichlet([2, 3, 5]))
    >>> model.prior().draws(1000)["shares"].mean(axis=0).round(1)
    array([0.2, 0.3, 0.5])
    """

    support = Simplex()
    domains = {"alpha": POSITIVE}
    parameter_ndims = (1,)

    def __init__(self, alpha: Any) -> None:
        super().__init__(alpha)
        if not self.shape or self.shape[-1] < 2:
            raise ModelError("Dirichlet's alpha needs one entry per share, and at least two.")

    def log_density(self, x: Array, alpha: Array) -> Array:
        return anp.sum((alpha - 1) * anp.log(x) - gammaln(alpha), axis=-1) + gammaln(anp.sum(alpha, axis=-1))

    def quantile(self, u: Array, alpha: Array) -> Array:
        sizes = np.maximum(sc.gammaincinv(alpha, u), 1e-300)
        return sizes / sizes.sum(axis=-1, keepdims=True)


class MultivariateNormal(Multivariate):
    """Correlated normals along the last axis. Missing entries of an observed row are integrated out.

    Parameters
    ----------
    mean : array or Node
        A vector, or one number for all entries.
    cov : array or Node
        The covariance matrix. It may be singular only in `predict`.

    Examples
    --------
    >>> model = bp.Model()
    >>> returns = model.predict("returns", bp.MultivariateNormal([1, 2], [[4, 3], [3, 9]]))
    >>> print(np.corrcoef(model.prior().scenarios(1000)["returns"].T)[0, 1].round(1))
    0.5
    """

    domains = {"mean": REAL, "cov": Semidefinite()}
    parameter_ndims = (1, 2)

    def __init__(self, mean: Any, cov: Any) -> None:
        super().__init__(mean, cov)

    def broadcast(self, nodes: list[Node]) -> tuple[list[Node], Shape, Labels]:
        mean, cov = nodes
        if cov.ndim < 2 or cov.shape[-1] != cov.shape[-2]:
            raise ModelError(f"MultivariateNormal's cov must be a square matrix, not of shape {cov.shape}.")
        row = Node(Constant(np.zeros(cov.shape[:-1])), (*cov.labels[:-2], cov.labels[-1]))
        (mean, _), shape, labels = aligned([mean, row])
        if mean.shape[-1:] != shape[-1:]:
            mean = mean + np.zeros(shape[-1])
        return [mean, in_label_order(cov, (labels[-1], labels[-1]))], shape, labels

    def in_label_order(self, labels: Labels) -> Self:
        mean, cov = self.nodes
        return self.with_nodes([in_label_order(mean, labels), in_label_order(cov, labels[-1:] * 2)])

    def check_has_density(self, owner: str) -> None:
        cov = self.parameters[1]
        if isinstance(cov, Constant) and not Covariance().contains(cov.value).all():
            raise ModelError(
                f"The MultivariateNormal of {owner!r} has a singular cov, so it has no density and can only be "
                "used in predict. Add a little to the diagonal, or drop the columns that others determine."
            )

    def log_density(self, x: Array, mean: Array, cov: Array) -> Array:
        gap, precision = x - mean, anp.linalg.inv(_symmetric(cov))
        if precision.ndim == 2 or (gap.ndim > 2 and precision.shape[-3] == 1):  # all rows share it
            pulled = anp.matmul(gap, precision if precision.ndim == 2 else precision[..., 0, :, :])
        else:
            pulled = anp.sum(gap[..., None] * precision, axis=-2)
        quadratic = anp.sum(gap * pulled, axis=-1)
        return -0.5 * (quadratic + _log_determinant(_symmetric(cov))) - x.shape[-1] * LOG_SQRT_2PI

    def quantile(self, u: Array, mean: Array, cov: Array) -> Array:
        return mean + np.einsum("...ij,...j->...i", linalg.covariance_root(cov), sc.ndtri(u))

    def likelihood(self, cells: Cells) -> list[Op]:
        table = cells.data.value.reshape(-1, self.shape[-1])
        present = ~np.isnan(table)
        patterns = group_codes(*present.T)
        terms = []
        for pattern, first in enumerate(first_of_each(patterns)):
            rows, columns = np.flatnonzero(patterns == pattern), np.flatnonzero(present[first])
            if not columns.size:
                continue
            data = table[np.ix_(rows, columns)]
            mean, cov = self._rows_of(cells.shape, rows)
            if not present[first].all():
                mean, cov = mean[..., columns], cov[..., columns[:, None], columns]
            if mean.ndim == 1 and cov.ndim == 2:
                centre = data.mean(axis=0)
                pooled = partial(_pooled_normal, len(data), centre, (data - centre).T @ (data - centre))
                terms.append(folded(Batched(pooled, (), mean.op, cov.op)))
            else:
                terms.append(self.row_likelihood(data, [mean, cov]))
        return terms


class InverseWishart(Multivariate):
    """A prior for a covariance matrix of size k. Its mean is scale / (df - k - 1).

    Parameters
    ----------
    df : float or Node
        The degrees of freedom, above k - 1. The more they are, the surer the prior.
    scale : array or Node
        A symmetric, positive definite matrix.

    Examples
    --------
    >>> model = bp.Model()
    >>> model.latent("cov", bp.InverseWishart(10, 7 * np.eye(2)))
    Node(cov, shape=(2, 2))
    """

    support = Covariance()
    domains = {"df": POSITIVE, "scale": Covariance()}
    event_ndim = 2
    parameter_ndims = (0, 2)

    def __init__(self, df: Any, scale: Any) -> None:
        super().__init__(df, scale)
        if np.any(getattr(self.parameters[0], "value", np.inf) <= self.shape[-1] - 1):
            raise ModelError(f"InverseWishart's df must be above {self.shape[-1] - 1}, its size less one.")

    def broadcast(self, nodes: list[Node]) -> tuple[list[Node], Shape, Labels]:
        df, scale = nodes
        if df.ndim or scale.ndim != 2 or scale.shape[0] != scale.shape[1]:
            raise ModelError("InverseWishart takes one number and one square matrix.")
        return nodes, scale.shape, scale.labels

    def log_density(self, x: Array, df: Array, scale: Array) -> Array:
        k = x.shape[-1]
        normaliser = sum(gammaln((df - j) / 2) for j in range(k)) + k * (k - 1) / 4 * np.log(np.pi)
        trace = anp.sum(scale * anp.linalg.inv(x), axis=(-1, -2))
        powers = df * (_log_determinant(scale) - k * np.log(2)) - (df + k + 1) * _log_determinant(x)
        return (powers - trace) / 2 - normaliser

    def quantile(self, u: Array, df: Array, scale: Array) -> Array:
        """By Bartlett's decomposition of the Wishart precision."""
        k = u.shape[-1]
        shapes = (np.asarray(df)[..., None] - np.arange(k)) / 2
        diagonal = np.sqrt(2 * sc.gammaincinv(shapes, np.diagonal(u, axis1=-2, axis2=-1)))
        bartlett = np.tril(sc.ndtri(u), -1) + diagonal[..., None] * np.eye(k)
        factor = np.linalg.cholesky(scale) @ np.linalg.inv(bartlett).swapaxes(-1, -2)
        return factor @ factor.swapaxes(-1, -2)


class LKJ(Multivariate):
    """A prior for a correlation matrix. With standard deviations, it makes a covariance.

    Parameters
    ----------
    dim : int
        The number of rows, at least 2.
    eta : float or Node
        Above zero. At 1 all correlation matrices are equally likely, and above 1 those near the identity are favoured.

    Examples
    --------
    >>> model = bp.Model()
    >>> sd = model.latent("sd", bp.HalfNormal(1), size=3)
    >>> model.latent("correlation", bp.LKJ(3, eta=2)) * np.outer(sd, sd)
    Node(expression, shape=(3, 3))
    """

    support = Correlation()
    domains = {"eta": POSITIVE}
    event_ndim = 2
    parameter_ndims = (0,)

    def __init__(self, dim: int, eta: Any = 1.0) -> None:
        self.dim = whole_number("LKJ's dim", dim, 2)
        super().__init__(eta)

    def broadcast(self, nodes: list[Node]) -> tuple[list[Node], Shape, Labels]:
        return nodes, (*nodes[0].shape, self.dim, self.dim), (*nodes[0].labels, None, None)

    def log_density(self, x: Array, eta: Array) -> Array:
        top = eta + (self.dim - 1) / 2
        normaliser = sum(k / 2 * np.log(np.pi) + gammaln(top - k / 2) - gammaln(top) for k in range(1, self.dim))
        return (eta - 1) * _log_determinant(x) - normaliser
