"""Blocks of coordinates that are independent of each other, given those that are in no block."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array, Floats, Ints, Mask
from bpsp_opt.model.links import places_within

SHARED = -1  # the block of a coordinate that is in none


class Blocks:
    """A partition of some coordinates. Arrays by block let all of them be searched and sampled in one batch.

    `of` gives each coordinate's block. `terms` holds, for each term of the density, a matrix that sums its entries
    by block; it is None if there is one block, whose log density is the whole one.
    """

    def __init__(self, of: Ints, terms: list[sparse.csr_array] | None = None) -> None:
        self.of, self.terms = of, terms
        self.local, self.shared = np.flatnonzero(of != SHARED), np.flatnonzero(of == SHARED)
        self.sizes = np.bincount(of[self.local])
        self.count, self.largest = len(self.sizes), int(self.sizes.max(initial=0))

    @classmethod
    def whole(cls, dim: int) -> Blocks:
        return cls(np.zeros(dim, dtype=np.intp))

    @cached_property
    def places(self) -> Ints:
        """Each coordinate's place within its block."""
        places = np.full(len(self.of), SHARED)
        places[self.local] = places_within(self.of[self.local])
        return places

    @cached_property
    def groups(self) -> list[Ints]:
        """The coordinates of all blocks of one size, as blocks x places, for each size."""
        ordered = self.local[np.argsort(self.of[self.local], kind="stable")]
        size_of = self.sizes[self.of[ordered]]
        return [ordered[size_of == size].reshape(-1, size) for size in np.unique(self.sizes)]

    @cached_property
    def _membership(self) -> sparse.csr_array:
        return summing_matrix(self.of, self.count)

    @cached_property
    def _is_by_coordinate(self) -> bool:
        return np.array_equal(self.of, np.arange(len(self.of)))

    def total(self, by_coordinate: Floats) -> Floats:
        """Sums within each block, of rows x coordinates."""
        if self._is_by_coordinate:
            return by_coordinate
        if self.count == 1 and not self.shared.size:
            return by_coordinate.sum(axis=1, keepdims=True)
        return (self._membership @ by_coordinate.T).T

    def spread(self, by_block: Array) -> Array:
        """Each block's value at each of its coordinates, and zero at the others."""
        if self._is_by_coordinate:
            return by_block
        values = by_block.take(self.of, axis=-1)
        values[..., self.shared] = 0
        return values

    def restricted(self, moving: Mask) -> Blocks:
        """The same blocks, with only some of their coordinates free. Blocks that have none are dropped."""
        of = np.where(moving, self.of, SHARED)
        kept, renumbered = np.unique(of[of != SHARED], return_inverse=True)
        of[of != SHARED] = renumbered
        return Blocks(of, None if self.terms is None else [matrix[kept] for matrix in self.terms])


def summing_matrix(block_of: Ints, count: int) -> sparse.csr_array:
    """Blocks x items."""
    items = np.flatnonzero(block_of != SHARED)
    return sparse.csr_array((np.ones(len(items)), (block_of[items], items)), shape=(count, len(block_of)))


class BlockMatrix:
    """A block-diagonal matrix: for each group of blocks, a stack of matrices, or of diagonals."""

    def __init__(self, groups: list[Ints], stacks: list[Floats]) -> None:
        self.groups = groups
        self.stacks = [stack[..., 0] if stack.shape[1:] == (1, 1) else stack for stack in stacks]

    def mapped(self, dense: Callable[[Floats], Array], diagonal: Callable[[Floats], Array]) -> BlockMatrix:
        return BlockMatrix(self.groups, [dense(x) if x.ndim == 3 else diagonal(x) for x in self.stacks])

    @cached_property
    def T(self) -> BlockMatrix:
        return self.mapped(lambda x: x.swapaxes(1, 2), lambda x: x)

    def times(self, rows: Floats) -> Floats:
        """The product with each row. Coordinates in no block stay as they are."""
        result = rows.copy()
        for group, stack in zip(self.groups, self.stacks):
            if stack.ndim == 2:
                factors = np.ones(rows.shape[1])
                factors[group] = stack
                result *= factors
            else:
                result.T[group] = stack @ rows.T[group]
        return result
