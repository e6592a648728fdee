"""Observed cells whose distributions have equal arguments are computed once.

Equality is read from the graph's structure, never from sampled values, so pooling is exact.
"""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Array, Shape, first_of_each, group_codes
from bpsp_opt.model.graph import Constant, Elementwise, Gather, Op, Regression, folded, in_order

MAX_DEPTH = 100  # below this depth of the graph, whole nodes are computed and then indexed


def _is_opaque(op: Op) -> bool:
    return not isinstance(op, Elementwise | Gather | Regression)


def identities(target: Op) -> Array:
    """Integers in the node's shape: entries with the same integer are equal in every draw."""
    codes: dict[Op, Array] = {}
    for op in in_order([target], given=_is_opaque):
        if isinstance(op, Constant):
            codes[op] = group_codes(op.value)
        elif isinstance(op, Gather):
            codes[op] = codes[op.args[0]].ravel()[op.index].reshape(op.shape)
        elif isinstance(op, Regression):
            codes[op] = group_codes(*op.matrix.T)
        elif isinstance(op, Elementwise):
            codes[op] = _combined([codes[arg] for arg in op.args], op.shape)
        else:
            codes[op] = np.arange(op.size).reshape(op.shape)
    return codes[target]


def _combined(codes: list[Array], shape: Shape) -> Array:
    total = np.zeros((), dtype=np.int64)
    for more in codes:
        if (int(total.max(initial=0)) + 1) * (int(more.max(initial=0)) + 1) > 2**62:
            total, more = group_codes(total), group_codes(more)
        total = total * (more.max(initial=0) + 1) + more
    return np.broadcast_to(total, shape)


class _Picker:
    """Builds a node of chosen entries, computing no others where the graph allows."""

    def __init__(self) -> None:
        self.known: dict[tuple[Op, bytes], Op] = {}

    def broadcast(self, op: Op, shape: Shape, index: Array, depth: int = 0) -> Op:
        if not op.shape:
            return op
        if op.shape != shape:
            index = np.broadcast_to(np.arange(op.size).reshape(op.shape), shape).ravel()[index]
        key = (op, index.tobytes())
        if key not in self.known:
            self.known[key] = self._entries(op, index, depth + 1)
        return self.known[key]

    def _entries(self, op: Op, index: Array, depth: int) -> Op:
        if isinstance(op, Gather) and op.args[0].shape and depth < MAX_DEPTH:
            return self.broadcast(op.args[0], op.args[0].shape, op.index[index], depth)
        used = np.zeros(op.size, dtype=bool)
        used[index] = True
        if used.all() or depth >= MAX_DEPTH or not isinstance(op, Elementwise | Regression):
            return op if op.shape == index.shape and (np.diff(index) == 1).all() else folded(Gather(op, index))
        if used.sum() < len(index):
            return Gather(self._entries(op, np.flatnonzero(used), depth), np.cumsum(used)[index] - 1)
        if isinstance(op, Regression):
            return Regression(op.matrix[index], op.args[0])
        return Elementwise(op.function, *(self.broadcast(arg, op.shape, index, depth) for arg in op.args))


@dataclass
class Groups:
    """Cells pooled by argument. `ops` broadcast to `shape`, which has one entry per group."""

    ops: list[Op]
    member: Array  # each cell's group
    shape: Shape

    def sum(self, per_cell: Array = None) -> Array:
        """A statistic summed within each group; by default, the number of cells."""
        total = np.bincount(self.member, per_cell, minlength=int(np.prod(self.shape)))
        return total.astype(float).reshape(self.shape)

    def mean_and_spread(self, per_cell: Array) -> tuple[Array, Array]:
        """Each group's mean, and its sum of squares about that mean."""
        mean = self.sum(per_cell) / self.sum()
        return mean, self.sum((per_cell - mean.ravel()[self.member]) ** 2)


class Cells:
    """Some cells of a table of data: their `values`, and their flat `index` within `shape`."""

    def __init__(self, data: Array, chosen: Array) -> None:
        self.shape, self.index, self.values = data.shape, np.flatnonzero(chosen), data[chosen]
        self.data = Constant(data)
        self._picker = _Picker()

    def where(self, keep: Array) -> Cells:
        chosen = np.zeros(self.data.size, dtype=bool)
        chosen[self.index[keep]] = True
        return Cells(self.data.value, chosen.reshape(self.shape))

    def pool(self, *ops: Op) -> Groups:
        codes = group_codes(_combined([identities(op) for op in ops], self.shape).ravel()[self.index])
        first = first_of_each(codes)
        if len(self.index) == self.data.size and len(first) > self.data.size / 2 and self.data.size > 1:
            return Groups(list(ops), self.index, self.shape)  # broadcasting beats indexing
        picked = [self._picker.broadcast(op, self.shape, self.index[first]) for op in ops]
        return Groups(picked, codes, first.shape)
