"""`Distribution`: what every distribution provides, and what a user's subclass must."""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Self

import numpy as np

from bpsp_opt.arrays import Array, Shape
from bpsp_opt.errors import ModelError
from bpsp_opt.model import supports
from bpsp_opt.model.graph import Constant, Op, elementwise, pad
from bpsp_opt.model.nodes import Node, aligned, as_node, in_label_order
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.supports import Support
from bpsp_opt.tables import Labels, first_true, place


class Distribution:
    """The parent of all distributions.

    A subclass passes its parameters to `super().__init__`, sets `support` ("real", "positive",
    "non-negative", "unit" or "counts") and defines `log_density`. It adds `quantile` to be used in
    `predict`, and `log_survival` for censored data. Each gets the parameters as arrays that broadcast
    against its first argument; the two logarithms must be autograd code.
    """

    support: Support | str = "real"
    domains: dict[str, Support] = {}  # the parameters' names, and where they must lie
    has_location_and_scale = False  # as its last two parameters, on the unconstrained scale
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
        raise ModelError(f"{self.name} has no log_survival method, so its data cannot be censored.")

    def log_prior(self, x: Array, *parameters: Array) -> Array:
        """Values by draw, on axis 0, whose sum is the log density. A subclass may fuse the sum."""
        return self.log_density(x, *parameters)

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

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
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

    def __repr__(self) -> str:
        return f"{self.name}(shape={self.shape})"
