"""The programs of one period, with their integers exact: in a batch where they are small, and else by HiGHS."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask, chunks, first_of_each, group_codes
from bpsp_opt.backends.answer import Effort
from bpsp_opt.backends.backend import Backend
from bpsp_opt.backends.highs import Highs
from bpsp_opt.periods import simplex
from bpsp_opt.periods.simplex import INFEASIBLE, OPTIMAL, UNSOLVED, Batch, Tables
from bpsp_opt.program.form import AT_LEAST
from bpsp_opt.program.instance import Instance

BATCH_VARIABLES = 48  # with more, HiGHS's sparse pivots beat dense ones
HELD_VALUES = 1 << 19  # worked on at once, which then stay in the cache
MOST_NODES, MOST_LEVELS = 64, 40  # of one program's tree, open at once and in depth: a larger one is left to HiGHS
WHOLE = 1e-10  # from a whole number. It is so small since a big M multiplies it.
UNLIMITED = 1e12  # stands for an infinite parameter
REPEATED = 0.9  # under this share of distinct programs, each is solved once
FOLLOWERS, FEWEST_FOLLOWERS = 12, 500  # of one pilot; and in all, for a second round of pivots to pay
TIE = 1e-9  # a node must promise to gain this share of the value
EFFORT = Effort(gap=1e-4, proves=False, needs_every_column=False)  # the future cost is no more exact than that


@dataclass(frozen=True)
class Solved:
    """By program. Where one is infeasible, `slopes` has the proof; or zeros, if only its integers are at fault."""

    z: Floats
    values: Floats
    slopes: Floats  # in the parameters
    is_feasible: Mask


@dataclass(frozen=True)
class Programs:
    """Each minimises costs . z over one of the `tables`. The first parameters are the integers' two bounds."""

    tables: Tables
    table: Ints
    costs: Floats  # variables x programs
    parameters: Floats
    integers: Ints

    def solve(self, whole: bool) -> Solved:
        """With `whole`, slopes are those that hold while the integers stay as they are."""
        # Counts lead to the same state again and again. Equal hashes only suggest that, so it is checked.
        numbers = np.column_stack([self.table, self.costs.T, self.parameters])
        mixing = np.random.default_rng(0).random(numbers.shape[1])
        codes = group_codes(np.where(np.abs(numbers) < UNLIMITED, numbers, -1) @ mixing)
        first = first_of_each(codes)
        if len(first) > REPEATED * len(codes) or not np.array_equal(numbers[first[codes]], numbers):
            return self._solved(whole)
        own = replace(self, table=self.table[first], costs=self.costs[:, first], parameters=self.parameters[first])
        found = own._solved(whole)
        return Solved(found.z[codes], found.values[codes], found.slopes[codes], found.is_feasible[codes])

    def _solved(self, whole: bool) -> Solved:
        (n, count), width = self.costs.shape, self.tables.rows.shape[2]
        found = Solved(
            np.zeros((count, n)), np.full(count, np.inf), np.zeros((count, width - n)), np.zeros(count, bool)
        )
        order = np.argsort(self.table, kind="stable")
        if n <= BATCH_VARIABLES:
            parts = chunks(count, width + n * n, HELD_VALUES)
            order = np.concatenate([self._in_a_batch(order[part], whole, found) for part in parts])
        for own in np.split(order, np.flatnonzero(np.diff(self.table[order])) + 1) if order.size else ():
            self._one_by_one(own, whole, found)
        return found

    def _in_a_batch(self, chosen: Ints, whole: bool, found: Solved) -> Ints:
        """Branch and bound, on one level of all the trees at a time. It returns the programs that it left unsolved."""
        clock.check()
        tables, n, count = self.tables, len(self.costs), len(self.integers)
        batch, owner = self._started(chosen), chosen
        proofs, unsolved = np.zeros((len(chosen), found.slopes.shape[1])), []
        for level in range(MOST_LEVELS):
            endings = simplex.solve(tables, batch, None if level else proofs)
            if not level:
                found.slopes[chosen[endings == INFEASIBLE]] = proofs[endings == INFEASIBLE]
            unsolved.append(owner[endings == UNSOLVED])
            values = np.where(
                endings == OPTIMAL, np.einsum("is,si->s", self.costs[:, owner], batch.points[:, :n]), np.inf
            )
            low, high = batch.points[:, n : n + count], batch.points[:, n + count : n + 2 * count]
            z = batch.points[:, self.integers].clip(low, high)
            doubt = np.abs(z - np.rint(z)) * whole
            doubt = (doubt > WHOLE * (1 + np.abs(z))) * (doubt + (high - low == 1))  # binaries settle the most
            is_whole = ~doubt.any(axis=1)
            self._keep(batch, owner, np.where(is_whole, values, np.inf), found)
            with np.errstate(invalid="ignore"):
                nodes = np.flatnonzero(~is_whole & (values + TIE * np.abs(values) < found.values[owner]))
            is_large = np.bincount(owner[nodes], minlength=len(found.values))[owner[nodes]] > MOST_NODES
            unsolved.append(owner[nodes[is_large]])
            nodes = np.repeat(nodes[~is_large], 2)
            batch, owner = batch.taken(nodes), owner[nodes]
            if not nodes.size:
                break
            branch, is_up = doubt[nodes].argmax(axis=1), np.arange(len(nodes)) % 2
            batch.points[np.arange(len(nodes)), n + branch + count * (1 - is_up)] = np.floor(z[nodes, branch]) + is_up
            batch.reprice(tables.rows)
        left = np.unique(np.concatenate([owner, *unsolved]))
        return left[np.argsort(self.table[left], kind="stable")]

    def _started(self, chosen: Ints) -> Batch:
        """Neighbours are alike. So a few are solved from scratch, and the others start from their bases."""
        table, costs, n = self.table[chosen], self.costs[:, chosen], len(self.costs)
        is_pilot = np.arange(len(chosen)) % FOLLOWERS == 0
        is_pilot[1:] |= (table[1:] != table[:-1]) | (costs[:, 1:] != costs[:, :-1]).any(axis=0)
        if len(chosen) - 2 * is_pilot.sum() < FEWEST_FOLLOWERS:
            return Batch.at_bounds(self.tables.rows, table, costs, self.parameters[chosen])
        pilots = Batch.at_bounds(
            self.tables.rows, table[is_pilot], costs[:, is_pilot], self.parameters[chosen[is_pilot]]
        )
        simplex.solve(self.tables, pilots)
        batch = pilots.taken(np.cumsum(is_pilot) - 1)
        batch.points[:, n:] = self.parameters[chosen]
        batch.reprice(self.tables.rows)
        return batch

    def _keep(self, batch: Batch, owner: Ints, values: Floats, found: Solved) -> None:
        """The best of these nodes for each program, if it is better than any before."""
        better = np.flatnonzero(values < found.values[owner])
        np.minimum.at(found.values, owner[better], values[better])
        better = better[values[better] == found.values[owner[better]]]
        best, own = batch.taken(better), owner[better]
        found.z[own], found.slopes[own] = best.points[:, : len(self.costs)], best.slopes(self.tables.rows)
        found.is_feasible[own] = True

    def instance(self, program: int) -> Instance:
        n, table = len(self.costs), self.tables.rows[self.table[program]]
        rhs = -table[:, n:] @ self.parameters[program]
        lower, upper = (rhs[: 2 * n] / table[np.arange(2 * n), np.tile(np.arange(n), 2)]).reshape(2, n)
        matrix, sense = sparse.csr_array(table[2 * n :, :n]), np.full(len(table) - 2 * n, AT_LEAST)
        is_integer = np.isin(np.arange(n), self.integers)
        return Instance(self.costs[:, program], lower, upper, is_integer, matrix, sense, rhs[2 * n :])

    def _one_by_one(self, chosen: Ints, whole: bool, found: Solved) -> None:
        """Programs of one table, on one warm solver."""
        n, first = len(self.costs), self.instance(chosen[0])
        moving, highs = self.tables.rows[self.table[chosen[0]], 2 * n :, n:], Highs(first.relaxed(), presolve="off")
        columns, rows = np.arange(n, dtype=np.int32), np.arange(len(moving), dtype=np.int32)
        for program in chosen.tolist():
            clock.check()
            costs = np.ascontiguousarray(self.costs[:, program])
            highs.model.changeRowsBounds(
                len(rows), rows, -moving @ self.parameters[program], np.full(len(rows), np.inf)
            )
            highs.model.changeColsCost(n, columns, costs)
            highs.set_bounds(columns, first.lower, first.upper)
            answer = highs.solve()
            found.values[program], found.slopes[program], found.is_feasible[program] = np.inf, 0, False
            if answer.ending == "infeasible":
                found.slopes[program] = self._proof(highs, first, moving, program)
            if whole and answer.z is not None and np.abs(answer.z - first.rounded(answer.z)).max() > WHOLE:
                answer = Backend("").solve(self.instance(program), EFFORT)
                if answer.z is not None:
                    fixed = first.fixing(first.integer, answer.z)
                    highs.set_bounds(columns, fixed.lower, fixed.upper)
                    answer = highs.solve()
            clock.check()
            if answer.z is not None and answer.duals is not None:
                found.z[program], found.values[program] = answer.z, costs @ answer.z
                found.slopes[program], found.is_feasible[program] = -answer.duals @ moving, True

    def _proof(self, highs: Highs, instance: Instance, moving: Floats, program: int) -> Floats:
        """Farkas's: a sum of rows that no point within the bounds can meet."""
        ray = np.abs(highs.model.getDualRay()[2])
        summed, proof = instance.matrix.T @ ray, -ray @ moving
        proof[-1] -= np.maximum(summed * instance.lower, summed * instance.upper).sum()
        return proof * (proof @ self.parameters[program] > 0)
