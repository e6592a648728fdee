"""What moving each decision alone does to the loss, for all decisions at the price of a few evaluations.

A move changes only the blocks that its decision is in. So decisions that share no block move at once.
"""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask, Sparse, chunks
from bpsp_opt.backends.backend import Backend
from bpsp_opt.backends.certificate import ROUNDING
from bpsp_opt.program.colouring import independent_sets
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import Form
from bpsp_opt.program.instance import violation
from bpsp_opt.program.samples import Sample
from bpsp_opt.program.structure import Structure
from bpsp_opt.progress import progress
from bpsp_opt.recourse.closed_form import ClosedForm
from bpsp_opt.recourse.evaluator import MAX_APART, as_seen_by
from bpsp_opt.recourse.linear import LinearRecourse
from bpsp_opt.recourse.program import Program
from bpsp_opt.recourse.tiled import TiledRecourse
from bpsp_opt.reformulate.elastic import least_violation
from bpsp_opt.reformulate.units import FEASIBILITY, TYPICAL_SIZE

NARROW = 16  # decisions in a block. Wider ones are evaluated apart, since each of their decisions must move alone
PRICED = 1e-9  # a smaller dual of the least violation is rounding
UNNAMED = "implied"  # the rows that CVXPY adds for its atoms


class Moves:
    """For decision `x`, each of whose entries is moved by `step`, in the user's units.

    `changes` has a row for each entry: the change in each scenario's loss or, given `weights`, its weighted sum.
    `obstacles` has, for each entry that cannot move, the names of what it would break.
    """

    def __init__(self, program: Program, x: Floats, step: float, features: Floats, weights: Floats | None) -> None:
        form = program.form
        self._program, self._features, self._weights = program, features, weights
        self._x, self._steps = program.to_scaled(x), program.to_scaled(np.full(len(x), step))
        self.obstacles: dict[int, list[str]] = defaultdict(list)
        self._check_bounds(form)
        is_plain = ~form.rows_with_recourse & ~form.curved_rows
        self._check_rows(form.part(np.flatnonzero(is_plain), np.arange(len(x))))
        self.changes = self._own_costs(form)
        structure = Structure(form.part(np.flatnonzero(~is_plain), np.arange(form.shape[1])), shares=False)
        decision, block = incidence(structure)
        width = np.bincount(block, minlength=structure.count)
        shared = Structure(structure.form)
        is_uncertain = np.zeros(structure.count + 1, dtype=bool)
        is_uncertain[structure.row_block[shared.row_block >= 0]] = True
        is_uncertain[structure.column_block[shared.column_block >= 0]] = True
        for is_own, own_features in ((~is_uncertain[:-1], features[:, :1]), (is_uncertain[:-1], features)):
            for blocks in (is_own & (width > NARROW), is_own & (width > 0) & (width <= NARROW)):
                if blocks.any() and not set(decision[blocks[block]].tolist()) <= self.obstacles.keys():
                    self._move_in(*structure.recourse(blocks), own_features)

    def _check_bounds(self, form: Form) -> None:
        own, moved = slice(form.decisions), self._x + self._steps
        slack = FEASIBILITY * np.minimum(1 + np.abs(moved) / TYPICAL_SIZE, np.abs(self._steps) / np.sqrt(FEASIBILITY))
        for name, excess in (("lower bound", form.lower[own] - moved), ("upper bound", moved - form.upper[own])):
            for j in np.flatnonzero(excess > slack).tolist():
                self.obstacles[j].append(name)

    def _check_rows(self, form: Form) -> None:
        """For linear rows without recourse."""
        terms = form.matrix
        for place in np.flatnonzero(breaks(form, self._x, self._steps, self._features)).tolist():
            self.obstacles[int(terms.column[place])].append(str(form.row_names[terms.row[place]]))

    def _own_costs(self, form: Form) -> Floats:
        count, steps = form.decisions, self._steps
        squares = form.quadratic.where((form.quadratic.row < count) & (form.quadratic.column < count))
        a, b, each = squares.row, squares.column, np.arange(len(squares))
        factors = np.append(steps[a] * (self._x[b] + (a == b) * steps[b]), steps[b] * self._x[a])
        mixing = sparse.csr_array((factors, (np.append(a, b), np.tile(each, 2))), (count, len(squares)))
        changes = form.cost[np.arange(count)].times(steps) - squares.value.mapped(-mixing)
        if self._weights is None:
            return np.array(changes.each(self._features))
        return changes.weighted(self._features, self._weights)[:, None]

    def _move_in(self, form: Form, columns: Ints, features: Floats) -> None:
        """Add what happens in some blocks, given as a form of their own."""
        linked = columns[: form.decisions]
        parts = _Blocks(form, self._program.backend, features)
        x, (decision, block) = self._x[linked], incidence(parts.structure)
        is_free = ~np.isin(linked[decision], list(self.obstacles))
        decision, block = decision[is_free], block[is_free]
        before = parts.values(x, block)
        sets = independent_sets(decision, block)
        with progress("Moving each decision", len(sets)) as done:
            while sets:
                members = sets.pop()
                mover, own = np.full(parts.structure.count, -1), np.isin(decision, members)
                mover[block[own]] = decision[own]
                moved = x.copy()
                moved[members] += self._steps[linked[members]]
                touched = np.flatnonzero(mover >= 0)
                changes = parts.values(moved, touched)[touched] - before[touched]
                if np.isnan(changes).any() and len(members) > 1:  # one of a tile is infeasible, but which?
                    sets += np.array_split(members, 2)
                    continue
                is_broken = ~np.isfinite(changes)
                if (broken := np.flatnonzero(is_broken.any(axis=1))).size:
                    scenarios = np.zeros(parts.structure.count, dtype=int)
                    scenarios[touched] = is_broken.argmax(axis=1)
                    for failed, names in parts.conflicts(moved, touched[broken], scenarios).items():
                        self.obstacles[int(linked[mover[failed]])] += names
                    changes[is_broken] = 0
                if self._weights is not None and changes.shape[1] == len(self._weights):
                    changes = (changes @ self._weights)[:, None]
                np.add.at(self.changes, linked[mover[touched]], changes)
                done()


def breaks(form: Form, x: Floats, steps: Floats, features: Floats) -> Mask:
    """For each term of some rows without recourse: whether moving its decision breaks its row in some scenario."""
    terms, rows = form.matrix, form.shape[0]
    surplus = terms.times(x, rows) - form.rhs
    moved = surplus[terms.row] - terms.value.times(-steps[terms.column])
    sizes = np.abs(terms.value.weighted(features, np.full(features.shape[1], 1 / features.shape[1])))
    activity = np.bincount(terms.row, sizes * np.abs(x[terms.column]), rows)[terms.row]
    # A row of huge terms is held only roughly, but a move that plainly adds to its violation still breaks it.
    allowed = np.minimum(
        FEASIBILITY * (1 + activity / TYPICAL_SIZE), np.sqrt(FEASIBILITY) * sizes * np.abs(steps[terms.column])
    )
    found = np.zeros(len(terms), dtype=bool)
    for part in chunks(len(terms), features.shape[1] if moved.slopes.nnz else 1):
        own = np.arange(part.start, part.stop)
        sense = form.sense[terms.row[own], None]
        already = np.maximum(violation(sense, surplus[terms.row[own]].at(features)), 0)
        excess = violation(sense, moved[own].at(features)) - already
        found[own] = (excess > (allowed + ROUNDING * activity)[own, None]).any(axis=1)
    return found


def incidence(structure: Structure) -> tuple[Ints, Ints]:
    """Each pair of a decision and a block that it is in."""
    form, squares = structure.form, structure.form.quadratic
    pairs = [(form.matrix.column, structure.row_block[form.matrix.row])]
    pairs += [(a, structure.column_block[b]) for a, b in ((squares.row, squares.column), (squares.column, squares.row))]
    for term in form.nonlinear:
        pairs.append((np.array(list(term.columns.values())), np.full(len(term.columns), structure.row_block[term.row])))
    column, block = (np.concatenate(side) for side in zip(*pairs))
    is_pair = (column < form.decisions) & (block >= 0)
    return np.divmod(np.unique(column[is_pair] * (structure.count + 1) + block[is_pair]), structure.count + 1)


class _Blocks:
    """The value of each block of a form apart, where an `Evaluator` gives only their sum."""

    def __init__(self, form: Form, backend: Backend, features: Floats) -> None:
        self.structure = structure = Structure(form, shares=False)
        self._closed_form, self._features = ClosedForm(structure), features
        every, is_tiled = np.arange(structure.count), ~structure.is_linear
        self._solved: list[tuple[LinearRecourse | TiledRecourse, Ints]] = [
            (LinearRecourse(*structure.recourse(every == block)), every[[block]])
            for block in every[structure.is_linear & ~self._closed_form.covered]
        ]
        is_apart = form.is_linear and is_tiled.sum() <= MAX_APART
        for blocks in every[is_tiled, None] if is_apart else [every[is_tiled]] * int(is_tiled.any()):
            self._solved.append((TiledRecourse(*structure.recourse(np.isin(every, blocks)), backend), blocks))

    def values(self, x: Floats, wanted: Ints) -> Floats:
        """Blocks x scenarios, for the wanted ones at least. Infinite if infeasible; NaN if it or another is."""
        values, features = np.zeros((self.structure.count, self._features.shape[1])), self._features
        is_wanted = np.isin(np.arange(len(values)), wanted)
        if (self._closed_form.covered & is_wanted).any():
            for blocks, own in self._closed_form.values(x, features):
                values[blocks] = own
        for part, blocks in self._solved:
            if not is_wanted[blocks].any():
                continue
            distinct, codes = as_seen_by(part, Sample(features))
            total, z = part.solve(x, distinct)
            if isinstance(part, LinearRecourse) or len(blocks) == 1:
                values[blocks[0]] = total[codes]
            else:
                by_block = self._costs_by_block(part, z, distinct)[blocks]
                values[blocks] = np.where(np.isfinite(total), by_block, np.nan)[:, codes]
        return values

    def _costs_by_block(self, part: TiledRecourse, z: Floats, features: Floats) -> Floats:
        form, block = part.form, self.structure.column_block[part.columns]
        squares = form.quadratic
        costs = [form.cost.at(features) * z, squares.value.at(features) * z[squares.row] * z[squares.column]]
        owner = np.append(block, np.maximum(block[squares.row], block[squares.column]))
        return _summing(owner + 1, self.structure.count + 1)[1:] @ np.vstack(costs)

    def conflicts(self, x: Floats, touched: Ints, scenarios: Ints) -> dict[int, list[str]]:
        """The names of the constraints that make each block infeasible in its own scenario."""
        form, row_block = self.structure.form, self.structure.row_block
        is_failing = np.isin(row_block, touched)
        rows = np.flatnonzero(is_failing & ~form.curved_rows)
        is_priced = np.zeros(form.shape[0], dtype=bool)
        if rows.size:
            is_own = np.isin(self.structure.column_block, touched) | (self.structure.column_block < 0)
            linear, at = replace(form, sos=[]).part(rows, np.flatnonzero(is_own)).relaxed(), scenarios[row_block[rows]]
            terms = linear.matrix
            linear = replace(
                linear,
                rhs=_each_in_its_own(linear.rhs, self._features, at),
                matrix=Triplets(terms.row, terms.column, _each_in_its_own(terms.value, self._features, at[terms.row])),
            )
            elastic = LinearRecourse(least_violation(linear), np.arange(form.decisions))
            elastic.is_batched = False  # which pays only over many scenarios
            is_priced[rows] = np.abs(elastic.solve(x, self._features[:, :1])[1][0]) > PRICED
        # Integers and cones give no prices, so there all of the block's constraints are named.
        is_named = is_priced | (is_failing & ~np.isin(row_block, row_block[is_priced]))
        found: dict[int, list[str]] = {block: [] for block in touched.tolist()}
        for row in np.flatnonzero(is_named).tolist():
            if form.row_names[row].component != UNNAMED:
                found[int(row_block[row])].append(str(form.row_names[row]))
        return {block: names or ["the domain of a function or variable"] for block, names in found.items()}


def _summing(groups: Ints, count: int) -> Sparse:
    return sparse.csr_array((np.ones(len(groups)), (groups, np.arange(len(groups)))), (count, len(groups)))


def _each_in_its_own(entries: Entries, features: Floats, scenarios: Ints) -> Entries:
    """Certain entries, each with its value in another scenario."""
    slopes = sparse.coo_array(entries.slopes)
    varying = np.bincount(slopes.row, slopes.data * features[slopes.col, scenarios[slopes.row]], len(entries))
    return Entries.certain(entries.base + varying, len(features))
