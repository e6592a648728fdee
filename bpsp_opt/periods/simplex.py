"""Thousands of tiny linear programs at once, by the dual simplex method on their active rows.

A *table* lists rows that must not be negative at a *point*: the variables, and then some parameters that end in a 1.
Its first rows are the variables' lower bounds, and then their upper bounds. Many programs share a table, so one matrix
product finds the most violated row of them all. A period has few variables and many cuts, so a basis is tiny.
"""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats, Ints, Mask, chunks, quietly

TOLERANCE = 1e-9  # of a row, as a share of its terms, or of a typical size of 1
PIVOT = 1e-10  # the smallest pivot, as a share of the largest on offer
PIVOTS_PER_VARIABLE = 12  # after which a program is left to HiGHS
MANY_CUTS = 100
TILE_VALUES = 1 << 16  # slacks computed at once, which then stay in the cache
OPTIMAL, INFEASIBLE, UNSOLVED = range(3)


class Tables:
    """`rows` is tables x rows x the numbers of a point. Those from `soft` on only estimate a cost."""

    def __init__(self, rows: Floats, soft: int) -> None:
        self.rows, self.soft = rows, soft
        self._parts: list[tuple[int, slice | Ints, Floats]] = [(0, slice(None), rows)]
        if rows.shape[1] - soft > MANY_CUTS:
            # Cuts use few of a point's numbers, and single precision is enough to pick one. That is four times as fast.
            used = np.flatnonzero(rows[:, soft:].any(axis=(0, 1)))
            self._parts = [(0, slice(None), rows[:, :soft]), (soft, used, rows[:, soft:, used].astype(np.float32))]

    def most_violated(self, table: Ints, points: Floats) -> tuple[Ints, Floats]:
        """Each program's row with the least slack, and its numbers.

        The programs of each table are cut into tiles of one size, which makes the product a single call.
        """
        starts = np.flatnonzero(table != np.append(-1, table[:-1]))
        counts = np.append(starts[1:], len(table)) - starts
        size = min(-(-len(table) // len(starts)), max(TILE_VALUES // self.rows.shape[1], 16))
        tiles = -(-counts // size)
        places = np.arange(len(table)) + np.repeat((np.cumsum(tiles) - tiles) * size - starts, counts)
        own, found = np.repeat(table[starts], tiles), []
        for first, used, rows in self._parts:
            padded = np.zeros((len(own), size, rows.shape[2]), rows.dtype)
            padded.reshape(-1, rows.shape[2])[places] = points[:, used]
            parts = chunks(len(own), size * rows.shape[1], TILE_VALUES)
            least = [(padded[part] @ rows[own[part]].swapaxes(1, 2)).argmin(axis=2) for part in parts]
            found.append(first + np.concatenate(least).ravel()[places])
        row = found[0]
        if len(found) > 1:
            hard, soft = (np.einsum("sp,sp->s", self.rows[table, each], points) for each in found)
            row = np.where(hard <= np.minimum(soft, 0), *found)
        return row, self.rows[table, row]


@dataclass
class Batch:
    """Programs in order of their tables, each with a dual feasible basis. They are on the last axis but in `points`."""

    table: Ints
    points: Floats
    active: Ints  # as many rows as there are variables
    inverse: Floats  # of those rows: variables x rows
    rhs: Floats  # what the variables must give in each
    duals: Floats

    @classmethod
    def at_bounds(cls, tables: Floats, table: Ints, costs: Floats, parameters: Floats) -> Batch:
        """With each variable at the bound that its cost prefers."""
        n, count = costs.shape
        own = np.arange(n)[:, None]
        active = own + n * (costs < 0)
        rows = tables[table, active]
        scales = np.take_along_axis(rows, own[:, :, None], axis=2)[:, :, 0]
        inverse = np.zeros((n, n, count))
        inverse[own[:, 0], own[:, 0]] = 1 / scales
        rhs = -np.einsum("rsp,sp->rs", rows[:, :, n:], parameters)
        return cls(table, np.hstack([(rhs / scales).T, parameters]), active, inverse, rhs, costs / scales)

    def __len__(self) -> int:
        return len(self.table)

    def taken(self, places: Ints) -> Batch:
        numbers = (array.take(places, axis=-1) for array in (self.inverse, self.rhs, self.duals))
        return Batch(self.table[places], self.points.take(places, axis=0), self.active.take(places, axis=1), *numbers)

    def put(self, places: Ints, other: Batch) -> None:
        self.points[places], self.active[:, places] = other.points, other.active
        self.inverse[..., places], self.rhs[:, places], self.duals[:, places] = other.inverse, other.rhs, other.duals

    def reprice(self, tables: Floats) -> None:
        """After the parameters have changed. The bases stay dual feasible."""
        n = len(self.active)
        self.rhs = -np.einsum("rsp,sp->rs", tables[self.table, self.active, n:], self.points[:, n:])
        self._locate()

    def _locate(self) -> None:
        self.points[:, : len(self.active)] = np.einsum("irs,rs->is", self.inverse, self.rhs).T

    def slopes(self, tables: Floats) -> Floats:
        """Of each value, in the parameters."""
        return -np.einsum("rs,rsp->sp", self.duals, tables[self.table, self.active, len(self.active) :])


@quietly
def solve(tables: Tables, batch: Batch, proofs: Floats | None = None) -> Ints:
    """Pivot the batch in place, and say how each program ended.

    For an infeasible program, `proofs` gets a linear function of the parameters that is positive at its own, and
    is not at any that are feasible.
    """
    n = len(batch.active)
    endings, left, work = np.full(len(batch), UNSOLVED), np.arange(len(batch)), batch
    for _ in range(10 + PIVOTS_PER_VARIABLE * n):
        row, entering = tables.most_violated(work.table, work.points)
        terms = entering * work.points
        needed = -terms[:, n:] @ np.ones(terms.shape[1] - n)
        is_violated = needed - terms[:, :n] @ np.ones(n) > TOLERANCE * (1 + np.abs(needed))
        weights = np.einsum("is,irs->rs", np.ascontiguousarray(entering[:, :n].T), work.inverse)
        can_leave = weights > PIVOT * np.abs(weights).max(axis=0)
        is_going: Mask = is_violated & can_leave.any(axis=0)
        if not is_going.all():
            done, going = np.flatnonzero(~is_going), np.flatnonzero(is_going)
            endings[left[done]] = np.where(is_violated[done], INFEASIBLE, OPTIMAL)
            if work is not batch:
                batch.put(left[done], work.taken(done))
            if proofs is not None and (stuck := done[is_violated[done]]).size:
                rows = tables.rows[work.table[stuck], work.active[:, stuck], n:]
                proofs[left[stuck]] = np.einsum("rs,rsp->sp", weights[:, stuck], rows) - entering[stuck, n:]
            if not going.size:
                break
            work, left, row, needed = work.taken(going), left[going], row[going], needed[going]
            weights, can_leave = weights.take(going, axis=1), can_leave.take(going, axis=1)
        _pivot(work, row, needed, weights, can_leave)
    return endings


def _pivot(batch: Batch, row: Ints, needed: Floats, weights: Floats, can_leave: Mask) -> None:
    """`row` becomes active. It is the sum of the active rows times `weights`."""
    every = np.arange(len(batch))
    ratios = np.where(can_leave, (batch.duals + TOLERANCE**2) / weights, np.inf)  # a tie goes to the larger pivot
    leaving = ratios.argmin(axis=0)
    pivot = weights[leaving, every]
    step, column = batch.duals[leaving, every] / pivot, batch.inverse[:, leaving, every] / pivot
    batch.inverse -= column[:, None] * weights
    batch.inverse[:, leaving, every] = column
    np.maximum(batch.duals - step * weights, 0, out=batch.duals)
    batch.duals[leaving, every], batch.active[leaving, every], batch.rhs[leaving, every] = step, row, needed
    batch._locate()
