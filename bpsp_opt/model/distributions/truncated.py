"""A distribution restricted to an interval."""

from collections.abc import Iterator
from typing import Any

import autograd.numpy as anp
import numpy as np

from bpsp_opt.arrays import Array, Floats, Mask, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special
from bpsp_opt.model.distributions.base import Distribution, Fault, check_part
from bpsp_opt.model.distributions.continuous import Flat
from bpsp_opt.model.graph import Constant, Op, elementwise
from bpsp_opt.model.nodes import as_node
from bpsp_opt.model.nodes import elementwise as node_function
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import IMPOSSIBLE
from bpsp_opt.model.supports import COUNTS, Interval
from bpsp_opt.sampling import EDGE

LEAST_MASS = 1e-6  # of an interval, below which the inverse CDF would lose too many digits
BISECTIONS = 60  # on the scale of asinh(x), which reach the last digit
FARTHEST = 1e100


class Truncated(Distribution):
    """A value of `dist`, given that it lies from `low` to `high`. For counts, both ends are included.

    Values outside cannot occur. If they occur but are recorded as the bound, the data are censored: see
    `Model.observe`.

    Parameters
    ----------
    dist : Distribution
        A distribution of one number.
    low, high : array or Node, optional
        None, or an infinite entry, is no bound.

    Examples
    --------
    >>> model = bp.Model()
    >>> basket = model.predict("basket", bp.Truncated(bp.Poisson(2), low=1))
    >>> print(model.prior().scenarios(1000)["basket"].min())
    1.0
    """

    def __init__(self, dist: Distribution, low: Any = None, high: Any = None) -> None:
        check_part(self.name, dist)
        is_discrete = dist.values_lie_in.discrete
        ends = []
        for given, own, tighter, whole in zip((low, high), dist.bounds(), ("maximum", "minimum"), ("ceil", "floor")):
            end = as_node(own if given is None else given, "A bound of Truncated")
            if isinstance(end.op, Constant) and np.isnan(end.op.value).any():
                raise ModelError("A bound of Truncated is NaN. Write None or an infinite number for no bound.")
            end = node_function(tighter, end, own)
            ends.append(node_function(whole, end) if is_discrete else end)
        super().__init__(*ends, *dist.nodes)
        width = elementwise("subtract", *self.parameters[1::-1])
        if isinstance(width, Constant) and not (width.value + is_discrete > 0).all():
            raise ModelError(f"No value of {dist.name} lies between Truncated's low and high. Widen them.")
        self.part, self.parts, self.has_atoms = dist, [dist], dist.has_atoms
        self.support = COUNTS if is_discrete else Interval()

    @property
    def has_quantile(self) -> bool:
        return self.part.has_quantile

    def bounds(self) -> tuple[Any, Any]:
        return self.nodes[0], self.nodes[1]

    def _log_mass(self, low: Array, high: Array, *rest: Array) -> Array:
        if isinstance(self.part, Flat):  # improper, unless both ends are finite
            return anp.log(special.where(np.isfinite(special.getval(high - low)), high - low, 1.0))
        return self.part.log_between(low, high, *rest)

    def log_density(self, x: Array, low: Array, high: Array, *rest: Array) -> Array:  # type: ignore[override]
        usual = self.part.log_density(x, *rest) - self._log_mass(low, high, *rest)
        return special.where((x >= low) & (x <= high), usual, -np.inf)

    def quantile(self, u: Array, low: Array, high: Array, *rest: Array) -> Array:  # type: ignore[override]
        return quantile_between(self.part, u, low, high, *rest)

    def log_between(self, start: Array, end: Array, low: Array, high: Array, *rest: Array) -> Array:  # type: ignore[override]
        start, end = special.where(start > low, start, low), special.where(end < high, end, high)
        overlaps = start <= end if self.values_lie_in.discrete or self.has_atoms else start < end
        inside = self._log_mass(special.where(overlaps, start, low), special.where(overlaps, end, high), *rest)
        return special.where(overlaps, inside - self._log_mass(low, high, *rest), IMPOSSIBLE)

    def log_survival(self, x: Array, *parameters: Array) -> Array:
        return self.log_between(x, np.inf, *parameters)

    def faults(self, low: Array, high: Array, *rest: Array) -> Iterator[Fault]:  # type: ignore[override]
        yield from self.part.faults(*rest)
        yield Fault(high < low, high, f"high of the {self.name}", "above its low")
        is_point = (low == high) & (not self.values_lie_in.discrete)
        is_empty = ~(self._log_mass(low, high, *rest) > IMPOSSIBLE / 2) & ~is_point
        yield Fault(is_empty, low, f"low of the {self.name}", f"one that leaves its {self.part.name} some value")

    def impossible(self, x: Floats, censored: Mask) -> tuple[Mask, str]:
        wrong, description = self.part.impossible(x, censored)
        low, high = (op.value if isinstance(op, Constant) else np.nan for op in self.parameters[:2])
        return wrong | ((x < low) & ~censored) | (x > high), f"{description}, and between its low and its high"

    def likelihood(self, cells: Cells) -> list[Op]:
        """Within known bounds, the part keeps its sufficient statistics."""
        if isinstance(self.part, Flat) or not all(isinstance(op, Constant) for op in self.parameters[:2]):
            return super().likelihood(cells)
        groups = cells.pool(*self.parameters)
        masses = elementwise("multiply", -groups.sum(), elementwise(self.part.log_interval, *groups.ops))
        return [*self.part.with_nodes(self.nodes[2:]).likelihood(cells), masses]


@quietly
def quantile_between(dist: Distribution, u: Floats, low: Floats, high: Floats, *parameters: Floats) -> Floats:
    """The inverse CDF of `dist`, given a value from `low` to `high`."""
    log_mass = dist.log_between(low, high, *parameters)
    below = -np.expm1(dist.log_between(low, np.inf, *parameters))
    level = np.clip(below + u * np.exp(log_mass), EDGE, 1 - EDGE)
    result = np.array(np.clip(dist.quantile(level, *parameters), low, high))
    hard = np.broadcast_to((log_mass < np.log(LEAST_MASS)) | (not dist.has_monotone_quantile), result.shape)
    if hard.any():
        picked = (np.broadcast_to(x, result.shape)[hard] for x in (np.log(u) + log_mass, low, high, *parameters))
        result[hard] = _bisected(dist, *picked)
    return result


def _bisected(dist: Distribution, target: Floats, low: Floats, high: Floats, *parameters: Floats) -> Floats:
    """The least x at which the log probability from `low` to x reaches `target`."""

    def value(place: Floats) -> Floats:
        return np.clip(np.floor(np.sinh(place)) if dist.values_lie_in.discrete else np.sinh(place), low, high)

    left, right = np.arcsinh(np.maximum(low, -FARTHEST)), np.arcsinh(np.minimum(high + 1, FARTHEST))
    for _ in range(BISECTIONS):
        middle = (left + right) / 2
        reached = dist.log_between(low, value(middle), *parameters) >= target
        left, right = np.where(reached, left, middle), np.where(reached, middle, right)
    return np.where(dist.has_atoms & (left <= 0) & (right >= 0), 0.0, value(right))
