"""Small linear blocks in closed form, for all scenarios at once.

A block is min cost . y subject to G y >= r. Its value is the largest of a few dual vertices times r, and it
is feasible where no dual ray has a positive product with r. Enumerating both recognises a newsvendor
however it is written. Blocks of one shape are handled together.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from math import comb

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask, chunks, first_of_each, group_codes
from bpsp_opt.program.entries import Entries, Triplets, numbering
from bpsp_opt.program.form import AT_MOST, EQUAL
from bpsp_opt.program.structure import Structure
from bpsp_opt.reformulate.units import FEASIBILITY, TYPICAL_SIZE

MAX_BASES = 130  # to enumerate for one block
MAX_BASES_UNCERTAIN_COST = 24  # every basis must then be tried in every scenario
MAX_ROWS = 16
ZERO = 1e-10  # a dual below this share of the largest is rounding
SINGULAR = 1e-12  # a determinant, as a share of the largest that its rows allow
HELD_VALUES = 1 << 19  # products worked on at once, which then stay in the cache


@dataclass(frozen=True)
class Group:
    """`blocks` of m inequalities. `vertices` and `rays` have one row per block and candidate."""

    blocks: Ints
    inequalities: Ints  # blocks x m
    vertices: Entries  # blocks x candidates x m, flattened
    rays: Floats  # blocks x rays x m
    equalities: int  # the first inequalities are equalities, whose duals have no sign

    def parts(self, scenarios: int) -> Iterator[Group]:
        size = len(self.vertices) // len(self.blocks)
        m = self.inequalities.shape[1]
        width = max(size if self.vertices.slopes.nnz else size // max(m, 1), self.rays.shape[1], 1)
        parts = list(chunks(len(self.blocks), width * scenarios, HELD_VALUES))
        for part in parts:
            vertices = self.vertices[np.arange(part.start * size, part.stop * size)] if parts[1:] else self.vertices
            yield Group(self.blocks[part], self.inequalities[part], vertices, self.rays[part], self.equalities)

    def _products(self, duals: Floats, entries: Entries, features: Floats) -> Floats:
        """Certain duals times the blocks' entries: blocks x duals x (scenarios, or 1)."""
        count, per_block, m = duals.shape
        constants = np.einsum("bkm,bm->bk", duals, entries.base[self.inequalities])[..., None]
        if not entries.slopes.nnz:
            return constants
        columns = np.broadcast_to(self.inequalities[:, None, :], duals.shape).ravel()
        starts = np.arange(count * per_block + 1) * m
        matrix = sparse.csr_array((duals.ravel(), columns, starts), (count * per_block, len(entries)))
        values = ((matrix @ entries.slopes) @ features).reshape(count, per_block, features.shape[1])
        values += constants
        return values

    def ray_products(self, entries: Entries, features: Floats) -> Floats:
        return self._products(self.rays, entries, features)

    def vertex_products(self, features: Floats, *sides: Entries) -> list[Floats]:
        """NaN where no vertex exists, so that the recourse is unbounded."""
        count, m = self.inequalities.shape
        if not self.vertices.slopes.nnz:
            return [self._products(self.vertices.base.reshape(count, -1, m), side, features) for side in sides]
        duals = self.vertices.at(features).reshape(count, -1, m, features.shape[1])
        valid = _has_right_signs(np.moveaxis(duals, 2, -1), self.equalities)
        products = []
        for side in sides:
            values = side[self.inequalities.ravel()].each(features).reshape(count, m, -1)
            product = np.einsum("bkms,bms->bks", duals, values)
            stand_in = np.take_along_axis(product, valid.argmax(axis=1, keepdims=True), axis=1)
            products.append(np.where(valid, product, np.where(valid.any(axis=1, keepdims=True), stand_in, np.nan)))
        return products


def _has_right_signs(duals: Floats, equalities: int) -> Mask:
    size = np.abs(duals).max(axis=-1, initial=0)
    return duals[..., equalities:].min(axis=-1, initial=0) >= -ZERO * size


def _compacted(rows: Floats, keep: Mask, padding: float | None = None) -> Floats:
    """Each block's distinct kept rows, padded with `padding` or else with repeats of its first."""
    count, candidates, m = rows.shape
    # Rows are told apart by a hash of the leading bits of each entry, however small that entry is.
    mantissa, exponent = np.frexp(rows * keep[..., None])
    hashed = (np.round(mantissa, 10) + 2 * exponent) @ np.sqrt(np.arange(2, m + 2) + 0.1)
    mark = np.where(keep, hashed, np.nan)
    distinct = np.zeros(keep.size, dtype=bool)
    distinct[first_of_each(group_codes(np.repeat(np.arange(count), candidates), mark))] = True
    keep = keep & distinct.reshape(keep.shape)
    order = np.argsort(~keep, axis=1, kind="stable")[:, : keep.sum(axis=1).max(initial=0), None]
    rows, keep = np.take_along_axis(rows, order, axis=1), np.take_along_axis(keep[..., None], order, axis=1)
    return np.where(keep, rows, rows[:, :1] if padding is None else padding)


class ClosedForm:
    """`covered` marks the blocks that have a closed form. In them, r = rhs - technology @ x."""

    def __init__(self, structure: Structure) -> None:
        form, count = structure.form, structure.count
        owner, is_equality, terms, self.rhs = _inequalities(structure)
        self.technology = terms.where(terms.column < form.decisions)
        inner = terms.where(terms.column >= form.decisions)
        self.owner = owner  # each inequality's block
        self._is_continuous = ~form.integer[: form.decisions]

        columns = np.flatnonzero(structure.column_block >= 0)
        columns = columns[np.argsort(structure.column_block[columns], kind="stable")]
        order = np.lexsort((~is_equality, owner))
        # Each block has n columns and m inequalities, of which the first are equalities.
        n = np.bincount(structure.column_block[columns], minlength=count)
        m = np.bincount(owner, minlength=count)
        equalities = np.bincount(owner, is_equality, count).astype(int)
        priced = np.bincount(structure.column_block[columns], form.cost.uncertain[columns], count) > 0
        possible = structure.is_linear & (np.bincount(owner[inner.row], inner.value.uncertain, count) == 0)
        possible &= (equalities <= n) & (n <= m) & (m <= MAX_ROWS) & (m > 0)

        self.groups: list[Group] = []
        self.covered = np.zeros(count, dtype=bool)
        shape = group_codes(n, m, equalities, priced, possible) if count else np.zeros(0, dtype=int)
        for code, first in enumerate(first_of_each(shape)):
            limit = MAX_BASES_UNCERTAIN_COST if priced[first] else MAX_BASES
            fixed = equalities[first]
            if not possible[first] or (bases := comb(m[first] - fixed, n[first] - fixed)) > limit:
                continue
            members = np.flatnonzero(shape == code)
            for part in chunks(len(members), bases * m[first] ** 2):
                blocks = members[part]
                rows = order[(np.cumsum(m) - m)[blocks, None] + np.arange(m[first])]
                own = columns[(np.cumsum(n) - n)[blocks, None] + np.arange(n[first])]
                used = inner.renumbered(numbering(rows.ravel(), len(owner)), numbering(own.ravel(), form.shape[1]))
                dense = np.zeros((rows.size, n[first]))
                dense[used.row, used.column % max(n[first], 1)] = used.value.base
                self._add(blocks, rows, dense.reshape(*rows.shape, n[first]), form.cost[own.ravel()], int(fixed))

    def _add(self, blocks: Ints, rows: Ints, dense: Floats, cost: Entries, equalities: int) -> None:
        """Enumerate the dual vertices and rays of blocks of one shape, whose matrices G are `dense`."""
        count, m, n = dense.shape
        free = list(combinations(range(equalities, m), n - equalities))
        bases = np.array([[*range(equalities), *chosen] for chosen in free], dtype=int).reshape(len(free), n)
        square = dense[:, bases]
        norms = np.linalg.norm(square, axis=-1).prod(axis=-1)
        regular = np.abs(np.linalg.det(square)) > SINGULAR * norms
        inverse = np.linalg.inv(np.where(regular[..., None, None], square, np.eye(n)))
        inverse[np.abs(inverse) < np.finfo(float).eps * np.abs(inverse).max(axis=-1, keepdims=True, initial=0)] = 0
        # to_duals[block, basis] maps a cost vector to the duals that put all weight on that basis.
        to_duals = np.zeros((count, len(bases), m, n))
        to_duals[:, np.arange(len(bases))[:, None], bases] = inverse.swapaxes(-1, -2)

        # A ray is a row less the combination of a basis's rows that equals it.
        rays = np.eye(m) - np.einsum("bkmn,bjn->bkjm", to_duals, dense)
        rays[np.abs(rays) < ZERO] = 0
        is_ray = _has_right_signs(rays, equalities) & rays.any(axis=-1) & regular[..., None]
        rays /= np.abs(rays).max(axis=-1, keepdims=True) + 1e-300
        rays = _compacted(rays.reshape(count, -1, m), is_ray.reshape(count, -1), 0.0)

        if cost.slopes.nnz:
            good = regular.any(axis=1)
            maps = _compacted(to_duals.reshape(count, len(bases), m * n), regular)[good].reshape(good.sum(), -1, n)
            own = np.broadcast_to(np.arange(count * n).reshape(count, 1, n)[good], maps.shape)
            starts = np.arange(maps.size // n + 1) * n
            vertices = cost.mapped(sparse.csr_array((maps.ravel(), own.ravel(), starts), (len(starts) - 1, count * n)))
        else:
            duals = np.einsum("bkmn,bn->bkm", to_duals, cost.base.reshape(count, n))
            terms = np.einsum("bkmn,bn->bkm", np.abs(to_duals), np.abs(cost.base).reshape(count, n))
            duals[np.abs(duals) < ZERO * terms] = 0
            valid = regular & (duals[..., equalities:] >= 0).all(axis=-1)
            good = valid.any(axis=1)
            vertices = Entries.certain(_compacted(duals, valid)[good].ravel(), cost.slopes.shape[1])
        if good.any():
            self.groups.append(Group(blocks[good], rows[good], vertices, rays[good], equalities))
            self.covered[blocks[good]] = True

    @property
    def microseconds(self) -> float:
        """A rough cost per scenario, at two nanoseconds for each number in a vertex or a ray."""
        return 0.002 * sum(len(group.vertices) + group.rays.size for group in self.groups)

    @property
    def always_feasible(self) -> bool:
        return not any(group.rays.size for group in self.groups)

    def totals(self, x: Floats, features: Floats, weights: Floats) -> Floats:
        """Each block's weighted sum of values."""
        totals = np.zeros(len(self.covered))
        for blocks, values in self.values(x, features):
            totals[blocks] = values @ weights
        return totals

    def values(self, x: Floats, features: Floats) -> Iterator[tuple[Ints, Floats]]:
        """Some blocks at a time: their numbers, and their values by scenario, infinite where infeasible."""
        right = self.rhs - self.technology.times(x, len(self.rhs))
        terms = self.technology
        # Integer decisions are exact, so a big M earns a row no slack.
        activity = np.abs(terms.value.base * (x * self._is_continuous)[terms.column])
        slack = FEASIBILITY * (1 + np.bincount(terms.row, activity, len(self.rhs)) / TYPICAL_SIZE)
        for group in (part for whole in self.groups for part in whole.parts(features.shape[1])):
            values = group.vertex_products(features, right)[0].max(axis=1)
            if group.vertices.slopes.nnz:
                values[np.isnan(values)] = -np.inf
            if group.rays.size:
                allowed = np.abs(group.rays) @ slack[group.inequalities][..., None]
                values = np.where((group.ray_products(right, features) > allowed).any(axis=1), np.inf, values)
            yield group.blocks, np.broadcast_to(values, (len(values), features.shape[1]))


def _inequalities(structure: Structure) -> tuple[Ints, Mask, Triplets, Entries]:
    """The blocks' rows and bounds, as >= or ==: each one's block, whether it is ==, its terms and its rhs."""
    form = structure.form
    has_columns = np.bincount(structure.column_block + 1, minlength=structure.count + 1)[1:] > 0
    rows = np.flatnonzero(structure.row_block >= 0)
    is_equality = form.sense[rows] == EQUAL
    twice = is_equality & ~has_columns[structure.row_block[rows]]  # with nothing to solve for, two inequalities
    own = structure.column_block >= 0
    low, high = np.flatnonzero(own & np.isfinite(form.lower)), np.flatnonzero(own & np.isfinite(form.upper))

    parts, sides, start = [], [], 0
    for chosen, signs in (
        (rows, np.where(form.sense[rows] == AT_MOST, -1.0, 1.0)),
        (rows[twice], -np.ones(twice.sum())),
    ):
        terms = form.matrix.renumbered(numbering(chosen, form.shape[0]), np.arange(form.shape[1]))
        parts.append(Triplets(terms.row + start, terms.column, terms.value.times(signs[terms.row])))
        sides.append(form.rhs[chosen].times(signs))
        start += len(chosen)
    bounded, signs = np.append(low, high), np.repeat([1.0, -1.0], [len(low), len(high)])
    parts.append(Triplets.certain(start + np.arange(len(bounded)), bounded, signs, form.features))
    sides.append(Entries.certain(np.append(form.lower[low], -form.upper[high]), form.features))
    owner = np.concatenate(
        [structure.row_block[rows], structure.row_block[rows[twice]], structure.column_block[bounded]]
    )
    is_equality = np.append(is_equality & ~twice, np.zeros(len(owner) - len(rows), dtype=bool))
    return owner, is_equality, Triplets.joined(*parts), Entries.joined(*sides)
