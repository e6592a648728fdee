"""Numbers of a program that may depend on the scenario.

Each is affine in the *features*: the uncertain values, and whatever other functions of them the program
uses. A sample's features are an array with one column per scenario.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array


@dataclass(frozen=True)
class Entries:
    base: Array
    slopes: Any  # sparse, entries x features

    @classmethod
    def certain(cls, base: Any, features: int) -> "Entries":
        return cls(np.asarray(base, dtype=float), sparse.csr_array((len(base), features)))

    @classmethod
    def summed(cls, entry: Array, feature: Array, value: Array, size: int, features: int) -> "Entries":
        """The sums of terms value x feature, where feature -1 stands for the number 1."""
        fixed = feature < 0
        slopes = sparse.csr_array((value[~fixed], (entry[~fixed], feature[~fixed])), shape=(size, features))
        slopes.eliminate_zeros()
        return cls(np.bincount(entry[fixed], value[fixed], minlength=size).astype(float), slopes)

    @classmethod
    def joined(cls, *parts: "Entries") -> "Entries":
        return cls(np.concatenate([p.base for p in parts]), sparse.vstack([p.slopes for p in parts], format="csr"))

    @cached_property
    def uncertain(self) -> Array:
        return np.diff(self.slopes.indptr) > 0

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, index: Array) -> "Entries":
        if not self.slopes.nnz:
            return Entries.certain(self.base[index], self.slopes.shape[1])
        return Entries(self.base[index], self.slopes[index])

    def __sub__(self, other: "Entries") -> "Entries":
        return Entries(self.base - other.base, self.slopes - other.slopes)

    def times(self, factors: Array) -> "Entries":
        slopes = self.slopes.copy()
        slopes.data *= np.repeat(np.broadcast_to(factors, len(self)), np.diff(slopes.indptr))
        return Entries(self.base * factors, slopes)

    def mapped(self, matrix: Any) -> "Entries":
        return Entries(matrix @ self.base, sparse.csr_array(matrix @ self.slopes))

    def at(self, features: Array) -> Array:
        """One column per scenario, or a single column if every entry is certain."""
        if not self.slopes.nnz:
            return self.base[:, None]
        values = self.slopes @ features
        values += self.base[:, None]
        return values

    def each(self, features: Array) -> Array:
        """Always one column per scenario."""
        return np.broadcast_to(self.at(features), (len(self), features.shape[1]))

    def weighted(self, features: Array, weights: Array) -> Array:
        """The weighted sum over scenarios."""
        varying = self.slopes @ np.einsum("fs,s->f", features, weights) if self.slopes.nnz else 0
        return self.base * weights.sum() + varying

    def dot(self, vector: Array, features: Array) -> Array:
        """The entries' product with a vector, in each scenario."""
        if not self.slopes.nnz:
            return np.full(features.shape[1], self.base @ vector)
        varying = np.einsum("f,fs->s", self.slopes.T @ vector, features)  # waking BLAS's threads would take longer
        return self.base @ vector + varying


@dataclass(frozen=True)
class Triplets:
    """A sparse matrix of entries, with no position twice."""

    row: Array
    column: Array
    value: Entries

    @classmethod
    def summed(cls, row: Array, column: Array, feature: Array, value: Array, features: int) -> "Triplets":
        width = int(column.max(initial=0)) + 1
        positions, entry = np.unique(row.astype(np.int64) * width + column, return_inverse=True)
        entries = Entries.summed(entry, feature, value, len(positions), features)
        return cls(positions // width, positions % width, entries).where(entries.uncertain | (entries.base != 0))

    @classmethod
    def certain(cls, row: Any, column: Any, value: Any, features: int) -> "Triplets":
        row, column, value = np.broadcast_arrays(np.asarray(row, int), np.asarray(column, int), value)
        return cls(row, column, Entries.certain(value, features))

    @classmethod
    def joined(cls, *parts: "Triplets") -> "Triplets":
        row, column = np.concatenate([p.row for p in parts]), np.concatenate([p.column for p in parts])
        return cls(row, column, Entries.joined(*(p.value for p in parts)))

    def __len__(self) -> int:
        return len(self.row)

    def where(self, keep: Array) -> "Triplets":
        index = np.flatnonzero(keep)
        return self if len(index) == len(self) else Triplets(self.row[index], self.column[index], self.value[index])

    def renumbered(self, rows: Array, columns: Array) -> "Triplets":
        """With new row and column numbers; those numbered -1 are dropped."""
        row, column = rows[self.row], columns[self.column]
        return Triplets(row, column, self.value).where((row >= 0) & (column >= 0))

    def times(self, vector: Array, rows: int) -> Entries:
        """The product with a certain vector."""
        summing = sparse.csr_array((vector[self.column], (self.row, np.arange(len(self)))), (rows, len(self)))
        return self.value.mapped(summing)

    def matrix(self, shape: tuple[int, int], values: Array = None) -> Any:
        """As a SciPy matrix, with the certain parts of the entries unless `values` are given."""
        return sparse.csr_array((self.value.base if values is None else values, (self.row, self.column)), shape)


def numbering(chosen: Array, size: int) -> Array:
    """Each of `size` items' place among the chosen ones, or -1."""
    places = np.full(size, -1)
    places[chosen] = np.arange(len(chosen))
    return places
