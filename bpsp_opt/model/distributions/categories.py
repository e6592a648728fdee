"""Distributions of a choice among categories, and of the counts of many such choices."""

from collections.abc import Iterator
from typing import Any, Self

import autograd.numpy as anp
import numpy as np

from bpsp_opt.arrays import Array, Floats, Mask, Shape
from bpsp_opt.errors import DataError, ModelError
from bpsp_opt.model import special
from bpsp_opt.model.distributions.base import Distribution, Fault, checked_shares, share_fault
from bpsp_opt.model.distributions.counts import Binomial
from bpsp_opt.model.distributions.multivariate import Multivariate
from bpsp_opt.model.graph import Constant, Op, elementwise
from bpsp_opt.model.nodes import Node, aligned, in_label_order
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import TINY, gammaln, log_chances
from bpsp_opt.model.supports import COUNTS, PROBABILITY
from bpsp_opt.tables import Labels


class Categorical(Distribution):
    """One of the numbers 0 to K - 1.

    Parameters
    ----------
    p : array or Node
        K probabilities that sum to 1 along the last axis. If that axis is labelled with those numbers, as the
        result of `value_counts` is, they go by label.

    Examples
    --------
    >>> model = bp.Model()
    >>> days = model.predict("days", bp.Categorical([0.1, 0.2, 0.7]))
    >>> print(model.prior().scenarios(1000)["days"].mean().round(1))
    1.6
    """

    support = COUNTS

    def __init__(self, p: Any) -> None:
        shares = checked_shares(p, "Categorical's p")
        numbers, labels = range(shares.shape[-1]), shares.labels[-1]
        places = np.argsort(list(labels)) if labels is not None and set(labels) == set(numbers) else numbers
        super().__init__(*(shares[..., int(k)] for k in places))

    def bounds(self) -> tuple[Any, Any]:
        return 0.0, len(self.nodes) - 1.0

    def log_between(self, low: Array, high: Array, *shares: Array) -> Array:
        return anp.log(sum(((low <= k) & (high >= k)) * share for k, share in enumerate(shares)) + TINY)

    def log_density(self, x: Array, *shares: Array) -> Array:
        return self.log_between(x, x, *shares)

    def log_survival(self, x: Array, *shares: Array) -> Array:
        return self.log_between(x, np.inf, *shares)

    def quantile(self, u: Array, *shares: Array) -> Array:
        result, below = np.zeros(np.shape(u)), 0.0
        for k, share in enumerate(shares):
            result = np.where((u > below) & (share > 0), k, result)
            below = below + share
        return result

    def impossible(self, x: Floats, censored: Mask) -> tuple[Mask, str]:
        return ~COUNTS.contains(x) | (x >= len(self.nodes)), f"a whole number from 0 to {len(self.nodes) - 1}"

    def likelihood(self, cells: Cells) -> list[Op]:
        pools = enumerate(map(cells.pool, self.parameters))
        return [elementwise("log_chances", groups.sum(cells.values == k), *groups.ops) for k, groups in pools]

    def faults(self, *shares: Array) -> Iterator[Fault]:
        return (share_fault(f"p of the {self.name}", share) for share in shares)


class Multinomial(Multivariate):
    """How `n` choices fall among some categories, as counts on the last axis.

    Parameters
    ----------
    n : array or Node
        The total of each row: a number, an array with one entry per row, or a predicted count.
    p : array or Node
        Probabilities that sum to 1 along the last axis.

    Examples
    --------
    >>> model = bp.Model()
    >>> table = pd.DataFrame({"small": [3, 1], "large": [6, 8]})
    >>> shares = model.latent("shares", bp.Dirichlet([1, 1]), labels=table.columns)
    >>> model.observe("by_size", bp.Multinomial(table.sum(axis=1), shares), table)
    >>> model.predict("next_by_size", bp.Multinomial(model.predict("total", bp.Poisson(9)), shares))
    Node(next_by_size, shape=(2,))
    """

    support = COUNTS
    domains = {"n": COUNTS, "p": PROBABILITY}
    parameter_ndims = (0, 1)

    def __init__(self, n: Any, p: Any) -> None:
        super().__init__(n, checked_shares(p, "Multinomial's p"))

    def broadcast(self, nodes: list[Node]) -> tuple[list[Node], Shape, Labels]:
        n, p = nodes
        _, shape, labels = aligned([Node(n[..., None].op, (*n.labels, None)), p])
        return [in_label_order(n, labels[:-1]), in_label_order(p, labels)], shape, labels

    def in_label_order(self, labels: Labels) -> Self:
        n, p = self.nodes
        return self.with_nodes([in_label_order(n, labels[:-1]), in_label_order(p, labels)])

    def log_density(self, x: Array, n: Array, p: Array) -> Array:
        return gammaln(n + 1) + anp.sum(log_chances(x, p) - gammaln(x + 1), axis=-1)

    def quantile(self, u: Array, n: Array, p: Array) -> Array:
        """Each category in turn takes a binomial share of the choices that are left."""
        if not COUNTS.contains(n).all() or not PROBABILITY.contains(p).all():
            raise ModelError("In some draws, Multinomial's n is not a count or its p is not a probability.")
        later = np.cumsum(p[..., ::-1], axis=-1)[..., ::-1]
        result, left, binomial = np.empty(u.shape), n + np.zeros(u.shape[:-1]), Binomial(1, 0.5)
        for k in range(u.shape[-1] - 1):
            result[..., k] = binomial.quantile(u[..., k], left, np.minimum(p[..., k] / (later[..., k] + TINY), 1))
            left = left - result[..., k]
        result[..., -1] = left
        return result

    def impossible(self, x: Floats, censored: Mask) -> tuple[Mask, str]:
        n = self.parameters[0]
        if not isinstance(n, Constant):
            raise ModelError("The n of an observed Multinomial must be numbers: the totals of the data's rows.")
        wrong_total = np.abs(x.sum(axis=-1) - n.value) > 0
        return ~COUNTS.contains(x) | wrong_total[..., None], "a count, in a row that sums to its n"

    def likelihood(self, cells: Cells) -> list[Op]:
        table = cells.data.value
        gaps = np.isnan(table)
        if (gaps.any(axis=-1) != gaps.all(axis=-1)).any():
            raise DataError("A row of Multinomial counts must be complete or wholly missing. Drop partial rows.")
        groups = cells.pool(self.parameters[1])
        orderings = np.nansum(special.gammaln(table.sum(axis=-1) + 1)) - gammaln(cells.values + 1).sum()
        return [elementwise("log_chances", groups.sum(cells.values), *groups.ops), Constant(orderings)]
