"""Distributions built from others. Their parameters are their own followed by their parts'."""

from collections.abc import Iterator, Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special
from bpsp_opt.model.distributions.base import Distribution, Fault, check_part, checked_shares, share_fault
from bpsp_opt.model.graph import Constant, Op, elementwise
from bpsp_opt.model.nodes import as_node
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import IMPOSSIBLE, TINY
from bpsp_opt.model.supports import COUNTS, NON_NEGATIVE, PROBABILITY, REAL, Unit
from bpsp_opt.sampling import EDGE


def _is_non_negative(part: Distribution) -> bool:
    low = as_node(part.bounds()[0]).op
    return isinstance(low, Constant) and bool((low.value >= 0).all())


def _inside(part: Distribution, x: Array, parameters: Sequence[Array], wanted: Array) -> Array:
    """`log_density` where `wanted`, and next to nothing elsewhere."""
    safe = special.where(wanted, x, 0.0 if part.values_lie_in.discrete else 0.5)
    return special.where(wanted, anp.maximum(part.log_density(safe, *parameters), IMPOSSIBLE), IMPOSSIBLE)


def _log_complement(p: Array, count: Array) -> Array:
    return special.log_chances(count, 1 - p)


class ZeroInflated(Distribution):
    """Zero with the probability `p_zero`, and otherwise a value of `dist`.

    Parameters
    ----------
    dist : Distribution
        A distribution of one number. It may be continuous, and counts may be zero on their own too.
    p_zero : array or Node
        From 0 to 1.

    Examples
    --------
    >>> model = bp.Model()
    >>> demand = model.predict("demand", bp.ZeroInflated(bp.Poisson(10), 0.3))
    >>> round(model.prior().scenarios(1000)["demand"].mean())
    7
    """

    domains = {"p_zero": PROBABILITY}

    def __init__(self, dist: Distribution, p_zero: Any) -> None:
        check_part(self.name, dist)
        super().__init__(p_zero, *dist.nodes)
        self.part, self.parts = dist, [dist]
        inner = dist.values_lie_in
        self.support = COUNTS if inner.discrete else NON_NEGATIVE if _is_non_negative(dist) else REAL
        self.has_atoms = not inner.discrete
        self._part_has_zeros = inner.discrete or dist.has_atoms
        self.has_monotone_quantile = dist.has_monotone_quantile and self.support is not REAL

    def log_density(self, x: Array, p_zero: Array, *rest: Array) -> Array:
        usual = _inside(self.part, x, rest, (x != 0) | self._part_has_zeros) + anp.log1p(-p_zero)
        return anp.logaddexp(usual, special.where(x == 0, anp.log(p_zero + TINY), IMPOSSIBLE))

    def log_zero(self, p_zero: Array, *rest: Array) -> Array:  # type: ignore[override]
        inflated = anp.log(p_zero + TINY)
        return (
            anp.logaddexp(inflated, anp.log1p(-p_zero) + self.part.log_zero(*rest))
            if self._part_has_zeros
            else inflated
        )

    def quantile(self, u: Array, p_zero: Array, *rest: Array) -> Array:
        within = np.clip((u - p_zero) / np.maximum(1 - p_zero, EDGE), EDGE, 1 - EDGE)
        return np.where(u <= p_zero, 0.0, self.part.quantile(within, *rest))

    def log_between(self, low: Array, high: Array, p_zero: Array, *rest: Array) -> Array:  # type: ignore[override]
        usual = self.part.log_between(low, high, *rest) + anp.log1p(-p_zero)
        return anp.logaddexp(usual, special.where((low <= 0) & (high >= 0), anp.log(p_zero + TINY), IMPOSSIBLE))

    def log_survival(self, x: Array, *parameters: Array) -> Array:
        return self.log_between(x, np.inf, *parameters)

    def faults(self, p_zero: Array, *rest: Array) -> Iterator[Fault]:  # type: ignore[override]
        yield from super().faults(p_zero)
        yield from (fault.within(p_zero < 1) for fault in self.part.faults(*rest))

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
        wrong, description = self.part.impossible(x, censored)
        return wrong & (x != 0), f"zero or {description}"

    def likelihood(self, cells: Cells) -> list[Op]:
        """Cells that are not zero keep the part's own sufficient statistics."""
        terms = []
        if (cells.values == 0).any():
            groups = cells.where(cells.values == 0).pool(*self.parameters[: None if self._part_has_zeros else 1])
            terms.append(elementwise("multiply", groups.sum(), elementwise(self.log_zero, *groups.ops)))
        if cells.values.any():
            others = cells.where(cells.values != 0)
            groups = others.pool(self.parameters[0])
            terms += self.part.with_nodes(self.nodes[1:]).likelihood(others)
            terms.append(elementwise(_log_complement, *groups.ops, groups.sum()))
        return terms


class Mixture(Distribution):
    """A value of one of several distributions, chosen at random for each cell.

    Parameters
    ----------
    weights : array or Node
        A probability for each part, on the last axis. They sum to 1.
    dists : list of Distribution
        The parts. Each is of one number, and they are all counts or all continuous.

    Examples
    --------
    >>> model = bp.Model()
    >>> demand = model.predict("demand", bp.Mixture([0.8, 0.2], [bp.Poisson(10), bp.Poisson(40)]))
    >>> round(model.prior().scenarios(1000)["demand"].mean())
    16
    """

    has_monotone_quantile = False

    def __init__(self, weights: Any, dists: Sequence[Distribution]) -> None:
        self.parts: list[Any] = list(dists) if isinstance(dists, list | tuple) else [dists]
        for part in self.parts:
            check_part(self.name, part)
        shares = checked_shares(weights, "Mixture's weights")
        if shares.shape[-1:] != (len(self.parts),):
            raise ModelError(f"Mixture has {len(self.parts)} parts, but weights of shape {shares.shape}.")
        kinds = [part.values_lie_in for part in self.parts]
        if len({kind.discrete for kind in kinds}) > 1:
            raise ModelError("Mixture's parts must be all counts or all continuous. See ZeroInflated.")
        self.has_atoms = any(part.has_atoms for part in self.parts)
        own = [shares[..., k] for k in range(len(self.parts))]
        super().__init__(*own, *(node for part in self.parts for node in part.nodes))
        if kinds[0].discrete:
            self.support = COUNTS
        elif all(isinstance(kind, Unit) for kind in kinds):
            self.support = kinds[0]
        elif all(map(_is_non_negative, self.parts)):
            self.support = NON_NEGATIVE

    def _split(self, parameters: Sequence[Array]) -> Iterator[tuple[Array, Distribution, Sequence[Array]]]:
        start = len(self.parts)
        for weight, part in zip(parameters, self.parts):
            yield weight, part, parameters[start : start + len(part.nodes)]
            start += len(part.nodes)

    def log_density(self, x: Array, *parameters: Array) -> Array:
        terms = []
        for weight, part, own in self._split(parameters):
            possible = part.values_lie_in.contains(special.getval(x))
            if self.has_atoms and not part.has_atoms:  # beside the probability of zero, a density there is nothing
                possible = possible & (x != 0)
            density = part.log_density(x, *own) if np.all(possible) else _inside(part, x, own, possible)
            terms.append(anp.log(weight + TINY) + density)
        return special.logsumexp(terms)

    def quantile(self, u: Array, *parameters: Array) -> Array:
        """Not monotone, but it has the right distribution: `u` picks the part, then the place within it."""
        result, below = np.zeros(np.shape(u)), 0.0
        for weight, part, own in self._split(parameters):
            within = np.clip((u - below) / np.maximum(weight, EDGE), EDGE, 1 - EDGE)
            result = np.where((u >= below) & (weight > 0), part.quantile(within, *own), result)
            below = below + weight
        return result

    def log_between(self, low: Array, high: Array, *parameters: Array) -> Array:
        parts = self._split(parameters)
        return special.logsumexp([anp.log(w + TINY) + part.log_between(low, high, *own) for w, part, own in parts])

    def log_survival(self, x: Array, *parameters: Array) -> Array:
        return self.log_between(x, np.inf, *parameters)

    def faults(self, *parameters: Array) -> Iterator[Fault]:
        for weight, part, own in self._split(parameters):
            yield share_fault(f"weights of the {self.name}", weight)
            yield from (fault.within(weight > 0) for fault in part.faults(*own))

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
        verdicts = [part.impossible(x, censored) for part in self.parts]
        return np.all([wrong for wrong, _ in verdicts], axis=0), verdicts[0][1]
