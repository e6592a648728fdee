"""`Distribution`: what every distribution provides, and what a user's subclass must."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import autograd.numpy as anp
import numpy as np

from bpsp_opt.arrays import Array, Floats, Mask, Shape
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special, supports
from bpsp_opt.model.graph import Constant, Op, elementwise, pad
from bpsp_opt.model.linalg import ROUNDING
from bpsp_opt.model.nodes import Node, aligned, as_node, in_label_order
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import IMPOSSIBLE
from bpsp_opt.model.supports import Support
from bpsp_opt.tables import Labels, first_true, place


class Fault(NamedTuple):
    """Where the values of a parameter, which is `what`, are not as they `must` be."""

    where: Mask
    values: Floats
    what: str
    must: str

    def within(self, used: Mask) -> Fault:
        return self._replace(where=self.where & used)


class Distribution:
    """The parent of all distributions. Subclass it to add your own.

    A subclass sets `support` to "real", "positive", "non-negative", "unit" or "counts", and defines `log_density`. It
    adds `quantile` to be used in `predict`, and `log_survival`, the log of P(value >= x), for censored data. `log_cdf`
    is optional: it keeps the digits of censored data far out in the lower tail. Each method gets the parameters as
    arrays that broadcast against its first argument. The logarithms must be written with `autograd.numpy`.

    Parameters
    ----------
    *parameters
        As for every distribution, each is a number, an array, a pandas object or a node.

    Examples
    --------
    >>> import autograd.numpy as anp
    >>> class Rayleigh(bp.Distribution):
    ...     support = "positive"
    ...
    ...     def log_density(self, x, scale):
    ...         return anp.log(x / scale**2) + self.log_survival(x, scale)
    ...
    ...     def log_survival(self, x, scale):
    ...         return -(x**2) / (2 * scale**2)
    ...
    ...     def quantile(self, u, scale):
    ...         return scale * np.sqrt(-2 * np.log1p(-u))
    >>> model = bp.Model()
    >>> model.observe("wind", Rayleigh(model.latent("scale", bp.HalfNormal(10))), [4.1, 7.3, 5.2])
    >>> round(bp.fit(model).draws(1000)["scale"].mean())
    5
    """

    support: Support | str = "real"
    domains: dict[str, Support] = {}  # the parameters' names, and where they must lie
    width_parameters: Sequence[int] = ()  # those that set the scale of `location_and_scale`, if it has one
    parts: Sequence[Distribution] = ()  # the distributions that it is built from
    has_atoms = False  # whether one value of a continuous distribution can have a probability of its own
    has_monotone_quantile = True
    event_ndim = 0  # axes of one value
    parameter_ndims: Sequence[int] = ()  # the same for each parameter, if any has such axes

    def __init__(self, *parameters: Any) -> None:
        names = [*self.domains, *(f"parameter {i + 1}" for i in range(len(self.domains), len(parameters)))]
        nodes = [as_node(value, f"{self.name}'s {name}") for name, value in zip(names, parameters)]
        for node, (name, domain) in zip(nodes, self.domains.items()):
            if isinstance(node.op, Constant):
                values = node.op.value
                wrong = ~domain.contains(values) & ~(np.isnan(values) & (values.ndim > 0))
                if wrong.any():
                    at = first_true(wrong)
                    raise ModelError(
                        f"{self.name}'s {name} must be {domain.description}, but it is "
                        f"{values[at]:g}{place(at, node.labels)}."
                    )
        self.nodes, self.shape, self.labels = self.broadcast(nodes)

    def log_density(self, x: Array, *parameters: Array) -> Array:
        """The log density or log probability of `x`."""
        raise ModelError(f"{self.name} has no log_density method, so it can only be used in predict.")

    def quantile(self, u: Array, *parameters: Array) -> Array:
        """The inverse CDF at `u`."""
        raise ModelError(f"{self.name} has no quantile method, so it cannot be used in predict.")

    def log_survival(self, x: Array, *parameters: Array) -> Array:
        """The log probability of a value of at least `x`."""
        raise ModelError(f"{self.name} has no log_survival method, so it cannot be censored or truncated.")

    def log_cdf(self, x: Array, *parameters: Array) -> Array:
        """The log probability of a value of at most `x`."""
        return special.log_complement(self.log_survival(x + self.values_lie_in.discrete, *parameters))

    def log_between(self, low: Array, high: Array, *parameters: Array) -> Array:
        """The log probability of a value from `low` to `high`, which may lie beyond the ends of the support."""
        (first, last), step = self.values_lie_in.ends, self.values_lie_in.discrete

        def at_least(x: Array) -> Array:
            return self._tail(self.log_survival, x, x <= first, x >= last + step, parameters)

        def at_most(x: Array) -> Array:
            return self._tail(self.log_cdf, x, x >= last, x <= first - step, parameters)

        if np.all(high >= last):
            return at_least(low)
        if np.all(low <= first):
            return at_most(high)
        # The difference is taken within the smaller tail, where it keeps its digits.
        from_low, to_high = at_least(low), at_most(high)
        is_upper = from_low < to_high
        whole = special.where(is_upper, from_low, to_high)
        excess = special.where(is_upper, at_least(high + step), at_most(low - step))
        return whole + special.log_complement(anp.minimum(excess - whole, 0.0))

    def _tail(self, function: Callable[..., Array], x: Array, sure: Mask, never: Mask, parameters: Any) -> Array:
        outside = sure | never
        if not np.any(outside):
            return function(x, *parameters)
        known = np.where(sure, 0.0, IMPOSSIBLE)
        if np.all(outside):
            return known
        # A count of 1 has values below it, and a count of 0 has values above it.
        inside = float(function == self.log_survival) if self.values_lie_in.discrete else 0.5
        return special.where(outside, known, function(special.where(outside, inside, x), *parameters))

    def bounds(self) -> tuple[Any, Any]:
        """The least and the greatest value, as numbers or nodes."""
        return self.values_lie_in.ends

    def log_prior(self, x: Array, *parameters: Array) -> Array:
        """Values by draw, on axis 0, whose sum is the log density. A subclass may fuse the sum."""
        return self.log_density(x, *parameters)

    def location_and_scale(self, *parameters: Array) -> tuple[Array, Array]:
        """Roughly the centre and the width of a value on the unconstrained scale, as autograd code."""
        return parameters[-2], parameters[-1]

    def log_zero(self, *parameters: Array) -> Array:
        """The log probability of exactly zero, for counts."""
        return self.log_density(np.zeros(()), *parameters)

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def parameters(self) -> list[Op]:
        return [node.op for node in self.nodes]

    @property
    def values_lie_in(self) -> Support:
        if isinstance(self.support, str) and self.support not in supports.BY_NAME:
            raise ModelError(f"{self.name}.support is {self.support!r}. Use one of {list(supports.BY_NAME)}.")
        return supports.BY_NAME[self.support] if isinstance(self.support, str) else self.support

    @property
    def is_users(self) -> bool:
        return not type(self).__module__.startswith("bpsp_opt.")

    def with_parts(self) -> list[Distribution]:
        """This distribution, and all that it is built from."""
        return [self, *(inner for part in self.parts for inner in part.with_parts())]

    @property
    def has_quantile(self) -> bool:
        return type(self).quantile is not Distribution.quantile

    def broadcast(self, nodes: list[Node]) -> tuple[list[Node], Shape, Labels]:
        """The parameters in one order of labels, and the shape and labels of a value."""
        return aligned(nodes)

    def with_nodes(self, nodes: list[Node]) -> Self:
        changed = copy(self)
        changed.nodes, changed.shape, changed.labels = self.broadcast(nodes)
        return changed

    def with_parameters(self, parameters: list[Op]) -> Self:
        """With other operations of the same shapes and labels."""
        changed = copy(self)
        changed.nodes = [Node(op, node.labels) for op, node in zip(parameters, self.nodes)]
        return changed

    def in_label_order(self, labels: Labels) -> Self:
        return self.with_nodes([in_label_order(node, labels) for node in self.nodes])

    def aligned(self, values: Iterable[Array], ndim: int) -> list[Array]:
        """Batches of parameter values, padded to broadcast against a batch of `ndim`-axis values."""
        own = self.parameter_ndims or [0] * len(self.nodes)
        return [pad(v, op, ndim - self.event_ndim + k) for v, op, k in zip(values, self.parameters, own)]

    def check_has_density(self, owner: str) -> None:
        """Refuse parameters at which values can be drawn, but have no density."""

    def faults(self, *parameters: Floats) -> Iterator[Fault]:
        """Each rule on the parameters of an outcome, with the draws that break it."""
        for (name, domain), values in zip(self.domains.items(), () if self.event_ndim else parameters):
            yield Fault(~domain.contains(values), values, f"{name} of the {self.name}", domain.description)

    def typical(self, shape: Shape, parameters: list[Array], is_outcome: bool) -> Array:
        """A central value, for starting points and for finding shapes."""
        support = self.values_lie_in
        origin = support.constrain(np.zeros((shape[0], *support.free_shape(shape[1:]))), parameters)[0]
        if not self.has_quantile:
            return origin
        median = np.broadcast_to(self.quantile(np.full(shape, 0.5), *parameters), shape)
        if is_outcome or self.event_ndim:
            return median
        # A vague prior, such as Gamma(0.001, 0.001), has its median at an absurd distance.
        sensible = np.abs(support.unconstrain(median, parameters)) < (np.inf if support is supports.REAL else 30)
        return np.where(sensible, median, origin)

    def impossible(self, x: Floats, censored: Mask) -> tuple[Mask, str]:
        """Which data cannot have come from this distribution, and what they should be."""
        support = self.values_lie_in
        at_least_zero = censored & (x == 0) & isinstance(support, supports.Positive | supports.Unit)
        return ~support.contains(x) & ~at_least_zero, support.description

    def likelihood(self, cells: Cells) -> list[Op]:
        """Nodes whose entries sum to the cells' log likelihood. Sufficient statistics can shorten them."""
        groups = cells.pool(cells.data, *self.parameters)
        return [elementwise("multiply", groups.sum(), elementwise(self.log_density, *groups.ops))]

    def censored_likelihood(self, cells: Cells) -> list[Op]:
        groups = cells.pool(cells.data, *self.parameters)
        return [elementwise("multiply", groups.sum(), elementwise(self.log_survival, *groups.ops))]

    def interval_likelihood(self, cells: Cells, upper: Floats) -> list[Op]:
        groups = cells.pool(cells.data, Constant(upper), *self.parameters)
        return [elementwise("multiply", groups.sum(), elementwise(self.log_interval, *groups.ops))]

    def log_interval(self, low: Array, high: Array, *parameters: Array) -> Array:
        """`log_between`, with an axis of draws, even where the interval holds every value."""
        return self.log_between(low, high, *parameters) + sum(0.0 * anp.isfinite(x) for x in parameters)

    def __repr__(self) -> str:
        return f"{self.name}(shape={self.shape})"


def check_part(owner: str, part: Any) -> None:
    if not isinstance(part, Distribution) or part.event_ndim:
        raise ModelError(f"{owner} is built from distributions of one number, such as Poisson; not {part!r}.")


def share_fault(what: str, share: Floats) -> Fault:
    return Fault(~(share >= -ROUNDING), share, what, supports.PROBABILITY.description)


def checked_shares(value: Any, owner: str) -> Node:
    """Probabilities on the last axis, made to sum to exactly 1."""
    shares = as_node(value, owner)
    if not shares.ndim:
        raise ModelError(f"{owner} must have one entry for each category, on the last axis.")
    if isinstance(shares.op, Constant):
        values = shares.op.value
        if (values < 0).any() or not np.allclose(values.sum(axis=-1), 1, atol=ROUNDING):
            raise ModelError(f"{owner} must not be negative, and must sum to 1.")
    return shares / shares.sum(-1, keepdims=True)
