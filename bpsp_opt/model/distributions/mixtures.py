"""Distributions built from others. Their parameters are their own followed by their parts'."""

from collections.abc import Iterator, Sequence
from typing import Any

import autograd.numpy as anp
import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.graph import Constant, Op, elementwise
from bpsp_opt.model.nodes import as_node
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.supports import COUNTS, NON_NEGATIVE, PROBABILITY, REAL, Interval, Positive, Unit
from bpsp_opt.sampling import EDGE

IMPOSSIBLE = -1e300  # a log density of minus infinity whose gradients stay finite


def _check_part(owner: str, part: Any) -> None:
    if not isinstance(part, Distribution) or part.event_ndim:
        raise ModelError(f"{owner} is built from distributions of one number, such as Poisson; not {part!r}.")


def _at_least(part: Distribution, x: Array, parameters: Sequence[Array]) -> Array:
    """`log_survival`, also for an `x` at or below the lower end of the support."""
    if part.values_lie_in is REAL or isinstance(part.values_lie_in, Interval):
        return part.log_survival(x, *parameters)
    safe = 1.0 if part.values_lie_in.discrete else 0.5
    return (x > 0) * part.log_survival(np.where(x > 0, x, safe), *parameters)


def _inside(part: Distribution, x: Array, parameters: Sequence[Array], wanted: Array) -> Array:
    """`log_density` where `wanted`, and next to nothing elsewhere."""
    safe = special.where(wanted, x, 0.0 if part.values_lie_in.discrete else 0.5)
    return special.where(wanted, anp.maximum(part.log_density(safe, *parameters), IMPOSSIBLE), IMPOSSIBLE)


def _log_complement(p: Array, count: Array) -> Array:
    return special.xlogy(count, 1 - p)


class ZeroInflated(Distribution):
    """Zero with probability `p_zero`, and otherwise a value of `dist`."""

    domains = {"p_zero": PROBABILITY}

    def __init__(self, dist: Distribution, p_zero: Any) -> None:
        _check_part(self.name, dist)
        super().__init__(p_zero, *dist.nodes)
        self.part = dist
        inner = dist.values_lie_in
        self.support = COUNTS if inner.discrete else NON_NEGATIVE if isinstance(inner, Positive | Unit) else REAL

    def log_density(self, x: Array, p_zero: Array, *rest: Array) -> Array:
        usual = _inside(self.part, x, rest, (x != 0) | self.values_lie_in.discrete) + anp.log1p(-p_zero)
        return anp.logaddexp(usual, special.where(x == 0, anp.log(p_zero + 1e-300), IMPOSSIBLE))

    def log_zero(self, p_zero: Array, *rest: Array) -> Array:  # type: ignore[override]
        inflated = anp.log(p_zero + 1e-300)
        return (
            anp.logaddexp(inflated, anp.log1p(-p_zero) + self.part.log_zero(*rest))
            if self.values_lie_in.discrete
            else inflated
        )

    def quantile(self, u: Array, p_zero: Array, *rest: Array) -> Array:
        within = np.clip((u - p_zero) / np.maximum(1 - p_zero, EDGE), EDGE, 1 - EDGE)
        return np.where(u <= p_zero, 0.0, self.part.quantile(within, *rest))

    def log_survival(self, x: Array, p_zero: Array, *rest: Array) -> Array:
        usual = _at_least(self.part, x, rest) + anp.log1p(-p_zero)
        return anp.logaddexp(usual, special.where(x <= 0, anp.log(p_zero + 1e-300), IMPOSSIBLE))

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
        wrong, description = self.part.impossible(x, censored)
        return wrong & (x != 0), f"zero or {description}"

    def likelihood(self, cells: Cells) -> list[Op]:
        """Cells that are not zero keep the part's own sufficient statistics."""
        terms = []
        if (cells.values == 0).any():
            groups = cells.where(cells.values == 0).pool(*self.parameters[: None if self.values_lie_in.discrete else 1])
            terms.append(elementwise("multiply", groups.sum(), elementwise(self.log_zero, *groups.ops)))
        if cells.values.any():
            others = cells.where(cells.values != 0)
            groups = others.pool(self.parameters[0])
            terms += self.part.with_nodes(self.nodes[1:]).likelihood(others)
            terms.append(elementwise(_log_complement, *groups.ops, groups.sum()))
        return terms


class Mixture(Distribution):
    """A value of one of `dists`, chosen with the probabilities on the last axis of `weights`."""

    def __init__(self, weights: Any, dists: Sequence[Distribution]) -> None:
        self.parts: list[Any] = list(dists) if isinstance(dists, list | tuple) else [dists]
        for part in self.parts:
            _check_part(self.name, part)
        shares = as_node(weights, "Mixture's weights")
        if shares.shape[-1:] != (len(self.parts),):
            raise ModelError(f"Mixture has {len(self.parts)} parts, but weights of shape {shares.shape}.")
        if isinstance(shares.op, Constant) and (
            (shares.op.value < 0).any() or not np.allclose(shares.op.value.sum(axis=-1), 1, atol=1e-6)
        ):
            raise ModelError("Mixture's weights must not be negative, and must sum to 1.")
        kinds = [part.values_lie_in for part in self.parts]
        if len({kind.discrete for kind in kinds}) > 1:
            raise ModelError("Mixture's parts must be all counts or all continuous. See ZeroInflated.")
        shares = shares / shares.sum(-1, keepdims=True)
        own = [shares[..., k] for k in range(len(self.parts))]
        super().__init__(*own, *(node for part in self.parts for node in part.nodes))
        if kinds[0].discrete:
            self.support = COUNTS
        elif all(isinstance(kind, Unit) for kind in kinds):
            self.support = kinds[0]
        elif all(isinstance(kind, Positive | Unit) for kind in kinds):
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
            density = part.log_density(x, *own) if np.all(possible) else _inside(part, x, own, possible)
            terms.append(anp.log(weight + 1e-300) + density)
        return special.logsumexp(terms)

    def quantile(self, u: Array, *parameters: Array) -> Array:
        """Not monotone, but it has the right distribution: `u` picks the part, then the place within it."""
        result, below = np.zeros(np.shape(u)), 0.0
        for weight, part, own in self._split(parameters):
            within = np.clip((u - below) / np.maximum(weight, EDGE), EDGE, 1 - EDGE)
            result = np.where((u >= below) & (weight > 0), part.quantile(within, *own), result)
            below = below + weight
        return result

    def log_survival(self, x: Array, *parameters: Array) -> Array:
        parts = self._split(parameters)
        return special.logsumexp([anp.log(w + 1e-300) + _at_least(part, x, own) for w, part, own in parts])

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
        verdicts = [part.impossible(x, censored) for part in self.parts]
        return np.all([wrong for wrong, _ in verdicts], axis=0), verdicts[0][1]
