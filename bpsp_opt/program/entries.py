"""Numbers of a program that may depend on the scenario.

Each is affine in the *features*: the uncertain values, and whatever other functions of them the program
uses. A sample's features are an array with one column per scenario.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask, Sparse, sum_by


@lru_cache(maxsize=64)
def _no_slopes(entries: int, features: int) -> Sparse:
    """Shared, since SciPy takes longer to make an empty matrix than a small program takes to evaluate."""
    return sparse.csr_array((entries, features))


@dataclass(frozen=True)
class Entries:
    base: Floats
    slopes: Sparse  # entries x features

    @classmethod
    def certain(cls, base: ArrayLike, features: int) -> Entries:
        numbers = np.asarray(base, dtype=float)
        return cls(numbers, _no_slopes(len(numbers), features))

    @classmethod
    def summed(cls, entry: Ints, feature: Ints, value: Floats, size: int, features: int) -> Entries:
        """The sums of terms value x feature, where feature -1 stands for the number 1."""
        fixed = feature < 0
        slopes = sparse.csr_array((value[~fixed], (entry[~fixed], feature[~fixed])), shape=(size, features))
        slopes.eliminate_zeros()
        return cls(np.bincount(entry[fixed], value[fixed], minlength=size).astype(float), slopes)

    @classmethod
    def joined(cls, *parts: Entries) -> Entries:
        base = np.concatenate([part.base for part in parts])
        if not any(part.slopes.nnz for part in parts):
            return cls.certain(base, parts[0].slopes.shape[1])
        return cls(base, sparse.vstack([part.slopes for part in parts], format="csr"))

    @cached_property
    def uncertain(self) -> Mask:
        return np.diff(self.slopes.indptr) > 0

    def __len__(self) -> int:
        return len(self.base)

    def __getitem__(self, index: Ints) -> Entries:
        if not self.slopes.nnz:
            return Entries.certain(self.base[index], self.slopes.shape[1])
        return Entries(self.base[index], self.slopes[index])

    def __sub__(self, other: Entries) -> Entries:
        return Entries(self.base - other.base, self.slopes - other.slopes if other.slopes.nnz else self.slopes)

    def times(self, factors: Floats | Ints | float) -> Entries:
        if not self.slopes.nnz:
            return Entries(self.base * factors, self.slopes)
        slopes = self.slopes.copy()
        slopes.data *= np.repeat(np.broadcast_to(factors, len(self)), np.diff(slopes.indptr))
        return Entries(self.base * factors, slopes)

    def mapped(self, matrix: Sparse) -> Entries:
        if not self.slopes.nnz:
            return Entries.certain(matrix @ self.base, self.slopes.shape[1])
        return Entries(matrix @ self.base, sparse.csr_array(matrix @ self.slopes))

    def at(self, features: Floats) -> Floats:
        """One column per scenario, or a single column if every entry is certain."""
        if not self.slopes.nnz:
            return self.base[:, None]
        values = self.slopes @ features
        values += self.base[:, None]
        return values

    def each(self, features: Floats) -> Floats:
        """Always one column per scenario."""
        return np.broadcast_to(self.at(features), (len(self), features.shape[1]))

    def weighted(self, features: Floats, weights: Floats) -> Floats:
        """The weighted sum over scenarios."""
        varying = self.slopes @ np.einsum("fs,s->f", features, weights) if self.slopes.nnz else 0
        return self.base * weights.sum() + varying

    def dot(self, vector: Floats, features: Floats) -> Floats:
        """The entries' product with a vector, in each scenario."""
        if not self.slopes.nnz:
            return np.full(features.shape[1], self.base @ vector)
        varying = np.einsum("f,fs->s", self.slopes.T @ vector, features)  # waking BLAS's threads would take longer
        return self.base @ vector + varying


@dataclass(frozen=True)
class Triplets:
    """A sparse matrix of entries, with no position twice."""

    row: Ints
    column: Ints
    value: Entries

    @classmethod
    def summed(cls, row: Ints, column: Ints, feature: Ints, value: Floats, features: int) -> Triplets:
        width = int(column.max(initial=0)) + 1
        positions, entry = np.unique(row.astype(np.int64) * width + column, return_inverse=True)
        entries = Entries.summed(entry, feature, value, len(positions), features)
        return cls(positions // width, positions % width, entries).where(entries.uncertain | (entries.base != 0))

    @classmethod
    def certain(cls, row: ArrayLike, column: ArrayLike, value: ArrayLike, features: int) -> Triplets:
        rows, columns, values = np.broadcast_arrays(np.asarray(row, int), np.asarray(column, int), value)
        return cls(rows, columns, Entries.certain(values, features))

    @classmethod
    def joined(cls, *parts: Triplets) -> Triplets:
        row, column = np.concatenate([p.row for p in parts]), np.concatenate([p.column for p in parts])
        return cls(row, column, Entries.joined(*(p.value for p in parts)))

    def __len__(self) -> int:
        return len(self.row)

    def where(self, keep: Mask) -> Triplets:
        index = np.flatnonzero(keep)
        return self if len(index) == len(self) else Triplets(self.row[index], self.column[index], self.value[index])

    def renumbered(self, rows: Ints, columns: Ints) -> Triplets:
        """With new row and column numbers; those numbered -1 are dropped."""
        row, column = rows[self.row], columns[self.column]
        return Triplets(row, column, self.value).where((row >= 0) & (column >= 0))

    def times(self, vector: Floats, rows: int) -> Entries:
        """The product with a certain vector."""
        if not self.value.slopes.nnz:
            products = sum_by(self.row, self.value.base * vector[self.column], rows)
            return Entries.certain(products, self.value.slopes.shape[1])
        summing = sparse.csr_array((vector[self.column], (self.row, np.arange(len(self)))), (rows, len(self)))
        return self.value.mapped(summing)

    def on_paths(self, z: Floats, features: Floats, rows: int) -> Floats:
        """The product with a vector of its own in each scenario, as rows x scenarios."""
        summing = sparse.csr_array((np.ones(len(self)), (self.row, np.arange(len(self)))), (rows, len(self)))
        return summing @ (self.value.at(features) * z[self.column])

    def with_rows_mixed(self, mixing: Sparse) -> Triplets:
        """The product mixing @ self."""
        spread = sparse.coo_array(sparse.csc_array(mixing)[:, self.row])  # new rows x entries
        width = int(self.column.max(initial=0)) + 1
        places = spread.row.astype(np.int64) * width + self.column[spread.col]
        positions, entry = np.unique(places, return_inverse=True)
        value = self.value.mapped(sparse.csr_array((spread.data, (entry, spread.col)), (len(positions), len(self))))
        value.slopes.eliminate_zeros()
        return Triplets(positions // width, positions % width, value).where(value.uncertain | (value.base != 0))

    def matrix(self, shape: tuple[int, int], values: Floats | None = None) -> Sparse:
        """As a SciPy matrix, with the certain parts of the entries unless `values` are given."""
        return sparse.csr_array((self.value.base if values is None else values, (self.row, self.column)), shape)


def numbering(chosen: Ints, size: int) -> Ints:
    """Each of `size` items' place among the chosen ones, or -1."""
    places = np.full(size, -1)
    places[chosen] = np.arange(len(chosen))
    return places
