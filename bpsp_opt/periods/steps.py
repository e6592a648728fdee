"""`Step`: one stage of one kind of block, as small dense arrays. `Rule`: a step with its future cost."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from bpsp_opt.arrays import MAX_VALUES, Floats, Ints, Mask, Sparse, chunks
from bpsp_opt.errors import ModelError
from bpsp_opt.periods.blocks import Kind
from bpsp_opt.periods.programs import BATCH_VARIABLES, UNLIMITED, Programs
from bpsp_opt.periods.simplex import Tables
from bpsp_opt.periods.stages import Stages
from bpsp_opt.program.entries import Entries, numbering
from bpsp_opt.program.form import EQUAL

SHARPNESS = 1e3  # multiplies the rows that bound an integer, so that a big M cannot hide in their tolerance
HELD_VALUES = 1 << 22


@dataclass(frozen=True)
class Affine:
    """Numbers of each block that are affine in the features that the step reads."""

    base: Floats  # blocks x entries
    slopes: Floats  # blocks x entries x features

    def at(self, block: Ints, features: Floats) -> Floats:
        """Cases x entries, from each case's block and features."""
        if not self.slopes.any():
            return self.base[block]
        return self.base[block] + np.einsum("sef,sf->se", self.slopes[block], features)


@dataclass(frozen=True)
class Cases:
    """Situations in which a step is taken, on axis 0. `prices` and `limits` apply to the rows that tie blocks."""

    block: Ints
    state: Floats
    features: Floats
    classes: Ints
    prices: Floats | None = None
    limits: Floats | None = None

    def __getitem__(self, chosen: Ints | slice) -> Cases:
        return Cases(*(None if part is None else part[chosen] for part in vars(self).values()))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Moves:
    """By case. `values` include the future cost, and `slopes` are theirs in the state.

    Where a case is infeasible, the two give a linear function that no feasible state makes positive.
    """

    z: Floats
    values: Floats
    slopes: Floats
    is_feasible: Mask


class Step:
    """`columns` are chosen now. `incoming` is the state that earlier stages left, and `outgoing` what later ones read.

    A program's variables are the columns and the future cost. Its parameters are the integers' bounds, the parts of
    the right-hand sides that vary, the limits on tying rows, the state that is only passed on, and 1.
    """

    def __init__(self, stages: Stages, kind: Kind, stage: int, cost_reads: Sparse, uses: Sparse) -> None:
        form, first = stages.form, kind.terms[0]
        row_of, column_of = np.searchsorted(kind.rows[0], form.matrix.row[first]), form.matrix.column[first]
        column_of = np.searchsorted(kind.columns[0], column_of)
        chosen, due = stages.columns[kind.columns[0]], stages.rows[kind.rows[0]]
        last_read = np.full(len(chosen), -1)
        np.maximum.at(last_read, column_of, due[row_of])
        own, rows = np.flatnonzero(chosen == stage), np.flatnonzero(due == stage)
        incoming, outgoing = (np.flatnonzero((chosen <= t) & (last_read > t)) for t in (stage - 1, stage))
        self.columns, self.incoming, self.outgoing = (kind.columns[:, each] for each in (own, incoming, outgoing))
        self.lower, self.upper = form.lower[self.columns], form.upper[self.columns]
        self.integers = np.flatnonzero(form.integer[self.columns[0]])
        self._senses, self._passed_on = form.sense[kind.rows[0, rows]], np.flatnonzero(np.isin(incoming, outgoing))
        width = len(own) + len(incoming)
        _check_size(len(kind) * (len(rows) + width) * width, stages, stage)

        here = np.flatnonzero(due[row_of] == stage)
        terms, right = form.matrix.value[kind.terms[:, here].ravel()], form.rhs[kind.rows[:, rows].ravel()]
        self._kind = kind
        read = [self._local(each)[2] for each in (terms.slopes, right.slopes, cost_reads[self.columns.ravel()])]
        self.reads = np.unique(np.concatenate(read))  # among the kind's features
        self._right, entries = self.affine(right), self.affine(terms)
        row = numbering(rows, len(due))[row_of[here]]
        column = numbering(np.append(own, incoming), len(chosen))[column_of[here]]
        is_random = entries.slopes.any(axis=(0, 2))
        self._matrix = np.zeros((len(kind), len(rows), width))
        self._matrix[:, row, column] = entries.base
        self._random = (
            row[is_random],
            column[is_random],
            Affine(0 * entries.base[:, is_random], entries.slopes[:, is_random]),
        )
        self._moving = np.union1d(row[column >= len(own)], np.flatnonzero(self._right.slopes.any(axis=(0, 2))))
        self.uses = uses[:, self.columns.ravel()].toarray().reshape(uses.shape[0], *self.columns.shape).swapaxes(0, 1)

    def _local(self, slopes: Sparse) -> tuple[Ints, Ints, Ints, Floats]:
        """The block, entry, own feature and value of each slope, where the entries go block by block."""
        found, features = slopes.tocoo(), self._kind.features
        block, entry = np.divmod(found.row.astype(int), max(1, slopes.shape[0] // len(features)))
        keys = (np.arange(len(features))[:, None] * slopes.shape[1] + features).ravel()
        order = np.argsort(keys)
        places = order[np.searchsorted(keys, block * slopes.shape[1] + found.col, sorter=order)]
        return block, entry, places % max(1, features.shape[1]), found.data

    def affine(self, entries: Entries) -> Affine:
        base = entries.base.reshape(len(self._kind), -1)
        block, entry, feature, value = self._local(entries.slopes)
        slopes = np.zeros((*base.shape, len(self.reads)))
        slopes[block, entry, np.searchsorted(self.reads, feature)] = value
        return Affine(base, slopes)

    @property
    def is_idle(self) -> bool:
        return not (self.columns.size or self._senses.size or self.incoming.size)

    def microseconds(self, whole: bool) -> float:
        """A rough cost of one case."""
        n, count = self.columns.shape[1] + 1, whole * len(self.integers)
        if n > BATCH_VARIABLES:
            return 100 + 3 * n + 10_000 * (count > 0)
        each = (2.5 + 0.15 * n * n + 0.004 * n**3) * (10 if self._has_random_matrix else 1)
        return 0 if self.is_idle else min(each * 1.7**count, 10_000)

    @property
    def _has_random_matrix(self) -> bool:
        return bool((self._random[1] < self.columns.shape[1]).any())

    @cached_property
    def _sides(self) -> tuple[Ints, Floats]:
        """The rows as they stand in a table, and their signs there. An equality stands twice."""
        equalities = np.flatnonzero(self._senses == EQUAL)
        signs = np.append(np.where(self._senses == EQUAL, 1.0, self._senses), -np.ones(len(equalities)))
        return np.append(np.arange(len(self._senses)), equalities), signs

    @cached_property
    def _spans(self) -> list[Ints]:
        """Where a point has the integers' two bounds, the moving sides, the limits and the state passed on."""
        count = len(self.integers)
        ends = (
            self.columns.shape[1]
            + 1
            + np.cumsum([0, count, count, len(self._moving), self.uses.shape[1], len(self._passed_on)])
        )
        return [np.arange(start, end) for start, end in pairwise(ends)]

    @cached_property
    def _table(self) -> Floats:
        """Each block's rows, before any cuts."""
        (blocks, n), (low, high, moving, limits, _), (rows, signs) = self.columns.shape, self._spans, self._sides
        width, variables = n + 2 + sum(map(len, self._spans)), np.arange(n + 1)
        bounds = np.zeros((blocks, 2, n + 1, width))
        for side, (sign, ends, parameters) in enumerate([(1, self.lower, low), (-1, self.upper, high)]):
            bounds[:, side, variables, variables] = sign
            bounds[:, side, :n, -1], bounds[:, side, n, -1] = -sign * ends, UNLIMITED
            bounds[:, side, self.integers, -1], bounds[:, side, self.integers, parameters] = 0, -sign
        bounds[:, :, self.integers] *= SHARPNESS
        own = np.zeros((blocks, len(self._senses), width))
        own[:, :, :n], own[:, :, -1], own[:, self._moving, moving] = self._matrix[:, :, :n], -self._right.base, -1
        ties = np.zeros((blocks, len(limits), width))
        ties[:, :, :n], ties[:, np.arange(len(limits)), limits] = -self.uses, 1
        return np.hstack([bounds.reshape(blocks, -1, width), signs[:, None] * own[:, rows], ties])

    def tables(self, cuts: Floats) -> Tables:
        """One for each block and class. A cut has a slope for each outgoing column, a weight on the future cost and a
        constant: weight x future cost >= slopes . state + constant."""
        table, n = self._table, self.columns.shape[1]
        is_passed = np.isin(self.outgoing[0], self.incoming[0])
        places = np.searchsorted(self.columns[0], self.outgoing[0])
        places[is_passed] = self._spans[-1]
        tables = np.zeros((*cuts.shape[:2], table.shape[1] + cuts.shape[2], table.shape[2]))
        tables[:, :, : table.shape[1]] = table[:, None]
        tables[:, :, table.shape[1] :, [*places, n, -1]] = cuts * np.append(-np.ones(len(places)), [1, -1])
        is_soft = (cuts[..., -2] > 0).all()
        return Tables(tables.reshape(-1, *tables.shape[2:]), table.shape[1] if is_soft else tables.shape[2])


@dataclass(frozen=True)
class Rule:
    """What a policy does at one step. Costs, cuts and values are in each block's own `unit`."""

    step: Step
    costs: Affine
    unit: Floats
    cuts: Floats  # blocks x classes x cuts

    @cached_property
    def _tables(self) -> Tables:
        return self.step.tables(self.cuts)

    def moves(self, cases: Cases, whole: bool = True) -> Moves:
        _, rows, width = self._tables.rows.shape
        size = rows * width if self.step._has_random_matrix else 4 * width + self.step._matrix[0].size
        parts = [self._moves(cases[part], whole) for part in chunks(len(cases.block), size, HELD_VALUES)]
        return parts[0] if len(parts) == 1 else Moves(*map(np.concatenate, zip(*(vars(p).values() for p in parts))))

    def _moves(self, cases: Cases, whole: bool) -> Moves:
        step, n = self.step, self.step.columns.shape[1]
        programs, technology = self.programs(cases)
        found = programs.solve(whole)
        *_, moving, _, passed = (span - n - 1 for span in step._spans)
        slopes = -np.einsum("sr,srk->sk", found.slopes[:, moving], technology)
        slopes[:, step._passed_on] += found.slopes[:, passed]
        values, z = found.values, found.z[:, :n]
        if not found.is_feasible.all():
            values = np.where(found.is_feasible, values, np.einsum("sp,sp->s", found.slopes, programs.parameters))
        if whole:
            z[:, step.integers] = np.rint(z[:, step.integers])
        return Moves(z, values, slopes, found.is_feasible)

    def programs(self, cases: Cases) -> tuple[Programs, Floats]:
        """The cases' programs, and the coefficients of the state in their moving rows."""
        step, block, n = self.step, cases.block, self.step.columns.shape[1]
        tables, table = self._tables, block * self.cuts.shape[1] + cases.classes
        technology = step._matrix[:, step._moving, n:][block]
        row, column, entries = step._random
        if row.size:
            random = np.zeros((len(block), *step._matrix.shape[1:]))
            random[:, row, column] = entries.at(block, cases.features)
            technology += random[:, step._moving, n:]
            if step._has_random_matrix:  # then each case needs a table of its own
                (rows, signs), first = step._sides, 2 * (n + 1)
                tables, table = Tables(tables.rows[table], tables.rows.shape[1]), np.arange(len(block))
                tables.rows[:, first : first + len(rows), :n] += signs[:, None] * random[:, rows, :n]
        right = step._right.slopes[:, step._moving]
        moving = np.einsum("srf,sf->sr", right[block], cases.features) - np.einsum(
            "srk,sk->sr", technology, cases.state
        )
        costs = self.costs.at(block, cases.features)
        if cases.prices is not None:
            costs += np.einsum("sr,srn->sn", cases.prices, step.uses[block])
        limits = np.full((len(block), step.uses.shape[1]), UNLIMITED) if cases.limits is None else cases.limits
        bounds = np.ceil(step.lower[:, step.integers])[block], np.floor(step.upper[:, step.integers])[block]
        parameters = np.hstack([*bounds, moving, limits, cases.state[:, step._passed_on], np.ones((len(block), 1))])
        costs = np.vstack([costs.T / self.unit[block], np.ones(len(block))])
        return Programs(tables, table, costs, parameters, step.integers), technology


def _check_size(size: int, stages: Stages, stage: int) -> None:
    if size * stages.count > MAX_VALUES // 8:
        raise ModelError(
            f"The constraints around {stages.period_of(stage)} tie too many variables together for a policy. About a "
            "thousand a period is the limit, or any number in products that share only budgets and capacities."
        )
