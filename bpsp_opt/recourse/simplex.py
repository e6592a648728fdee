"""The dual simplex method for one small LP under many right-hand sides, each pivot one array operation.

Every scenario starts from the optimal basis of another, or from its own last one, so most need few pivots
or none. A solver call per scenario costs ten times as much. Answers are verified, and the caller sends
any that fail to HiGHS.
"""

from dataclasses import dataclass

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask, chunks
from bpsp_opt.program.form import AT_LEAST, EQUAL
from bpsp_opt.program.instance import Instance, violation

PRIMAL = 1e-8  # the violation of a bound that needs no pivot, as a share of the largest demand on the rows
DUAL = 1e-7  # the wrong-signed reduced cost that an optimal basis may have, as in HiGHS
TIE = 1e-9  # reduced costs closer than this tie in the ratio test
PIVOT = 1e-8  # the smallest pivot
ROUNDING = 1e-13  # of a row's activity
PIVOTS_PER_ROW = 6  # after which a scenario is left to HiGHS
HELD_VALUES = 1 << 19  # worked on at once, which then stay in the cache


@dataclass
class Bases:
    """One basis per scenario. `side` is 1 for a column at zero, -1 at its upper bound, 0 if it cannot move."""

    basic: Ints
    inverse: Floats
    side: Ints

    def __getitem__(self, index: Ints | Mask | slice) -> Bases:
        return Bases(self.basic[index], self.inverse[index], self.side[index])

    def __setitem__(self, index: Ints | Mask | slice, other: Bases) -> None:
        self.basic[index], self.inverse[index], self.side[index] = other.basic, other.inverse, other.side


class BatchSimplex:
    """Minimises cost . y subject to matrix y (sense) rhs, as A z = rhs - shift with 0 <= z <= width."""

    def __init__(self, instance: Instance) -> None:
        matrix, cost = instance.matrix.toarray(), instance.cost
        lower, upper = instance.lower, instance.upper
        self.sense = sense = instance.sense
        # Each column is counted from a finite bound. A free one is split in two, and each row gets a slack.
        origin = np.where(np.isfinite(lower), lower, np.where(np.isfinite(upper), upper, 0))
        direction = np.where(np.isinf(lower) & np.isfinite(upper), -1.0, 1.0)
        free = np.isinf(lower) & np.isinf(upper)
        self._origin, self._direction, self._free = origin, direction, free
        self.shift, self.constant = matrix @ origin, cost @ origin
        self.first_slack = len(cost)
        self.matrix = np.hstack([matrix * direction, np.diag(np.where(sense == AT_LEAST, -1.0, 1.0)), -matrix[:, free]])
        self.cost = np.concatenate([cost * direction, np.zeros(len(sense)), -cost[free]])
        self.width = np.concatenate([upper - lower, np.where(sense == EQUAL, 0, np.inf), np.full(free.sum(), np.inf)])
        self.boxed = np.flatnonzero(np.isfinite(self.width) & (self.width > 0))

    def basis(self, basic: Ints) -> Bases:
        """From an optimal basis as HiGHS lists it, where row i is -1 - i."""
        basic = np.where(basic < 0, self.first_slack - 1 - basic, basic)
        inverse = np.linalg.inv(self.matrix[:, basic])
        reduced = self.cost - self.cost[basic] @ inverse @ self.matrix
        side = np.where((reduced < 0) & np.isfinite(self.width), -1, 1).astype(np.int8) * (self.width > 0)
        side[basic] = 0
        return Bases(basic[None], inverse[None], side[None])

    def solve(self, rhs: Floats, bases: Bases) -> tuple[Floats, Floats]:
        """Values (NaN where not proven optimal) and duals, by scenario on axis 0. `bases` is updated."""
        values, duals = np.empty(len(rhs)), np.empty(rhs.shape)
        for part in chunks(len(rhs), len(self.cost) + rhs.shape[1] ** 2, HELD_VALUES):
            clock.check()
            values[part], duals[part] = self._solve(rhs[part] - self.shift, bases[part])
        return values + self.constant, duals

    def columns(self, rhs: Floats, bases: Bases) -> Floats:
        """The solutions y at the bases that `solve` has left, by scenario on axis 0."""
        z = np.where(bases.side < 0, self.width, 0.0)
        np.put_along_axis(z, bases.basic, self._primal(rhs - self.shift, bases)[0], axis=1)
        y = self._origin + self._direction * z[:, : self.first_slack]
        y[:, self._free] -= z[:, self.first_slack + len(self.sense) :]
        return y

    def is_dual_feasible(self, bases: Bases) -> Mask:
        """Whether `solve` can start from each of these."""
        return np.asarray(((self.cost - self._duals(bases) @ self.matrix) * bases.side).min(axis=1) >= -TIE)

    def _primal(self, rhs: Floats, bases: Bases) -> tuple[Floats, Floats, Floats]:
        """The basic values, the rhs that they must meet, and the cost of columns at their upper bounds."""
        raised = (bases.side[:, self.boxed] < 0) * self.width[self.boxed]
        left = rhs - raised @ self.matrix[:, self.boxed].T if self.boxed.size else rhs
        return np.einsum("sij,sj->si", bases.inverse, left), left, raised @ self.cost[self.boxed]

    def _duals(self, bases: Bases) -> Floats:
        return np.einsum("si,sij->sj", self.cost[bases.basic], bases.inverse)

    def _solve(self, rhs: Floats, bases: Bases) -> tuple[Floats, Floats]:
        level, _, raised_cost = self._primal(rhs, bases)
        # A slack limit, such as a big M, must not loosen the other rows. Nor may a far bound, through the shift.
        demands = np.maximum(violation(self.sense, -rhs - self.shift), 0)
        tolerance = PRIMAL * (1 + demands.max(axis=1, keepdims=True))
        moved = np.flatnonzero((np.maximum(-level, level - self.width[bases.basic]) > tolerance).any(axis=1))
        proven = np.ones(len(rhs), dtype=bool)
        if moved.size:
            changed = bases[moved]
            self._pivot(changed, level[moved], tolerance[moved])
            bases[moved] = changed
            level[moved], left, raised_cost[moved] = self._primal(rhs[moved], changed)
            proven[moved] = self._is_optimal(changed, level[moved], left, 10 * tolerance[moved])
            # A scenario that failed must not pass next time merely by needing no pivot.
            bases.inverse[~proven] = np.nan
        values = np.sum(self.cost[bases.basic] * level, axis=1) + raised_cost
        return np.where(proven, values, np.nan), self._duals(bases)

    def _is_optimal(self, bases: Bases, level: Floats, rhs: Floats, tolerance: Floats) -> Mask:
        rows = np.arange(len(level))[:, None]
        z = np.zeros(bases.side.shape)
        z[rows, bases.basic] = level
        reduced = self.cost - self._duals(bases) @ self.matrix
        residual = np.abs(z @ self.matrix.T - rhs) - ROUNDING * np.abs(rhs)
        primal = np.maximum(np.maximum(-level, level - self.width[bases.basic]), residual)
        dual = np.maximum(-(reduced * bases.side).min(axis=1), np.abs(reduced[rows, bases.basic]).max(axis=1))
        return (primal <= tolerance).all(axis=1) & (dual <= DUAL)

    def _pivot(self, bases: Bases, level: Floats, tolerance: Floats) -> None:
        """Pivot until primal feasible. Scenarios leave the working arrays as they finish or get stuck."""
        active, work = np.arange(len(level)), bases
        reduced = self.cost - self._duals(bases) @ self.matrix
        stuck = np.zeros(len(level), dtype=bool)
        for _ in range(10 + PIVOTS_PER_ROW * level.shape[1]):
            excess = np.maximum(-level, level - self.width[work.basic])
            going = (excess > tolerance).any(axis=1) & ~stuck
            if not going.all():
                bases[active[~going]] = work[~going]
                if not going.any():
                    return
                work = work[going]
                active, level, reduced, excess, tolerance = (
                    x[going] for x in (active, level, reduced, excess, tolerance)
                )
            # In each scenario s, the basic column in place p leaves, and column q enters.
            s = np.arange(len(active))
            norms = np.einsum("sij,sij->si", work.inverse, work.inverse)  # steepest edge
            p = np.argmax(np.where(excess > tolerance, excess * excess / norms, -1), axis=1)
            above = np.where(level[s, p] > 0, 1.0, -1.0)
            row = work.inverse[s, p]
            alpha = (row * above[:, None]) @ self.matrix
            merit = alpha * work.side
            merit -= PIVOT
            merit /= np.abs(reduced) + TIE  # the ratio test, with ties going to the larger pivot
            q = merit.argmax(axis=1)
            stuck = merit[s, q] <= 0  # infeasible: its state no longer matters
            pivot = np.where(stuck, 1.0, alpha[s, q])

            # Update the reduced costs, the basic values and the inverse, in place.
            alpha *= (reduced[s, q] / pivot)[:, None]
            reduced -= alpha
            column = np.einsum("sij,sj->si", work.inverse, self.matrix.T[q])
            step = np.where(stuck, 0.0, excess[s, p] / pivot)
            level -= step[:, None] * column
            level[s, p] = np.where(work.side[s, q] < 0, self.width[q], 0) + step
            row /= (pivot * above)[:, None]
            work.inverse -= np.einsum("si,sj->sij", column, row)
            work.inverse[s, p] = row
            leaving = work.basic[s, p]
            work.side[s, leaving] = -above * (self.width[leaving] > 0)
            work.side[s, q], work.basic[s, p] = 0, q
        bases[active] = work
