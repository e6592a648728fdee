"""In which scenarios a decision meets each chance constraint's event, and what that adds to their losses.

Where recourse can meet an event at a price, it does so in the cheapest scenarios, up to the level. *Rivals* are
events that draw on one block of recourse, as wards do on a pool of staff. Where not all of them can be met, they
take turns to be served first.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bpsp_opt.arrays import Floats, Ints, Mask, quietly
from bpsp_opt.program.samples import Average, Sample
from bpsp_opt.program.structure import Structure
from bpsp_opt.recourse.program import Program
from bpsp_opt.reformulate.elastic import without_costs
from bpsp_opt.reformulate.excuses import typically_unexcused, with_excuses, with_holds
from bpsp_opt.reformulate.relaxed import TOLERANCE, Relaxed

FREE = 1e-7  # a price below this share of the losses is rounding
ROUNDING = 1e-12


@dataclass(frozen=True)
class _Group:
    """One event, or some rivals; and the blocks that they touch, without their rows and with them."""

    places: Ints
    without: Program
    within: Program

    def losses(self, program: Program, x: Floats, sample: Sample, is_held: Mask) -> Floats:
        """Under `within` or a variant of it. Rivals hold where `is_held` says, and a lone event everywhere."""
        return program.losses(x, sample if len(self.places) == 1 else with_holds(sample, is_held))

    @cached_property
    def costless(self) -> Program:
        """Without costs, any feasible recourse ends a solve."""
        return self.within.variant(without_costs(self.within.original))


class Events:
    def __init__(self, relaxed: Relaxed, program: Program) -> None:
        self.relaxed, self.program = relaxed, program
        self.levels = np.array([event.level for event in relaxed.events])
        self.is_direct = np.array([not relaxed.has_recourse[event.rows].any() for event in relaxed.events], bool)
        self.on_recourse = np.flatnonzero(~self.is_direct)

    @quietly
    def met(self, x: Floats, average: Average) -> tuple[Mask, Floats]:
        """Events x scenarios, and the cost of meeting them by scenario."""
        sample, weights = average.sample, average.weights
        is_met, extra = self._holding(x, sample), np.zeros(len(sample))
        for group in self._groups:
            before = group.without.losses(x, sample)
            is_possible = self._possible(group, x, sample) if len(group.places) > 1 else np.ones((1, len(sample)), bool)
            for place, is_open in zip(group.places, is_possible):
                is_met[place] = is_open
                after = group.losses(group.within, x, sample, is_met[group.places])
                price = np.where(is_open, np.nan_to_num(after - before, nan=np.inf, posinf=np.inf), np.inf)
                price[price <= FREE * np.abs(before[np.isfinite(before)]).max(initial=0)] = 0
                is_met[place] = _cheapest(price, weights, self.levels[place])
                extra += np.where(is_met[place], price, 0)
                before = np.where(is_met[place], after, before)
        return is_met, extra

    def attainable(self, x: Floats, average: Average) -> Floats:
        """The share of scenarios in which each event can be met, at whatever cost.

        What one rival lacks, the others have taken. So each counts as using as much of its risk as the worst does.
        """
        shares = self._holding(x, average.sample) @ average.weights
        for group in self._groups:
            own, risks = self._possible(group, x, average.sample) @ average.weights, 1 - self.levels[group.places]
            used = (1 - own) / risks
            shares[group.places] = own - risks * (used.max() - used)
        return shares

    @property
    def has_rivals(self) -> bool:
        return len(self._groups) < len(self.on_recourse)

    def sharing_recourse_with(self, rows: Ints) -> Mask:
        """Events x those rows."""
        terms, (_, column_block) = self.relaxed.terms(rows), self._blocks
        own = terms.where(terms.column >= self.relaxed.form.decisions)
        touched = sparse.csr_array(
            (np.ones(len(own)), (column_block[own.column], own.row)), (self._touched.shape[1], len(rows))
        )
        return np.asarray((self._touched @ touched).toarray() > 0)

    def _possible(self, group: _Group, x: Floats, sample: Sample) -> Mask:
        """The group's events x scenarios: some that can be met together, and that no other could join."""
        count = len(group.places)
        is_possible = np.ones((count, len(sample)), dtype=bool)
        is_possible &= np.isfinite(group.losses(group.costless, x, sample, is_possible))
        if count > 1 and (scarce := np.flatnonzero(~is_possible[0])).size:
            own, each = Sample(sample.features[:, scarce]), np.arange(len(scarce))
            # Higher levels go first. Among equal ones, the order moves on by one from scenario to scenario.
            turns = np.broadcast_arrays((np.arange(count)[:, None] + each) % count, -self.levels[group.places, None])
            for event in np.lexsort(turns, axis=0):
                is_possible[event, scarce] = True
                is_possible[event, scarce] = np.isfinite(group.losses(group.costless, x, own, is_possible[:, scarce]))
        return is_possible

    def _holding(self, x: Floats, sample: Sample) -> Mask:
        """Events x scenarios, filled in for the events without recourse."""
        relaxed, holds = self.relaxed, np.zeros((len(self.levels), len(sample)), dtype=bool)
        if events := [event for event, is_direct in zip(relaxed.events, self.is_direct) if is_direct]:
            rows = np.concatenate([event.rows for event in events])
            left, right = relaxed.terms(rows).times(x, len(rows)), relaxed.form.rhs[rows]
            slack = TOLERANCE * relaxed.row_sizes[rows] + ROUNDING * np.abs(left.base)
            starts = np.cumsum([0, *(len(event.rows) for event in events[:-1])])
            by_row = (left - right).each(sample.features) >= -slack[:, None]
            holds[self.is_direct] = np.logical_and.reduceat(by_row, starts)
        return holds

    @cached_property
    def _blocks(self) -> tuple[Ints, Ints]:
        """Of each row and column, where rows that hold on average join nothing. Block 0 is what is shared."""
        form = self.relaxed.form
        rows = np.setdiff1d(np.arange(form.shape[0]), self.relaxed.averaged)
        structure = Structure(form.part(rows, np.arange(form.shape[1])))
        row_block = np.full(form.shape[0], -1)
        row_block[rows] = structure.row_block + 1
        return row_block, structure.column_block + 1

    @cached_property
    def _touched(self) -> sparse.csr_array:
        """Events x blocks."""
        row_block, relaxed = self._blocks[0], self.relaxed
        touched = sparse.lil_array((len(self.levels), max(own.max(initial=0) for own in self._blocks) + 1))
        for place in self.on_recourse:
            rows = relaxed.events[place].rows
            touched[place, np.unique(row_block[rows[relaxed.has_recourse[rows]]])] = 1
        return sparse.csr_array(touched)

    @cached_property
    def _groups(self) -> list[_Group]:
        if not self.on_recourse.size:
            return []
        group = connected_components(self._touched @ self._touched.T, directed=False)[1][self.on_recourse]
        return [self._group(self.on_recourse[group == own]) for own in np.unique(group)]

    def _group(self, places: Ints) -> _Group:
        relaxed, form, (row_block, column_block) = self.relaxed, self.relaxed.form, self._blocks
        events, blocks = [relaxed.events[place] for place in places], self._touched[places].indices
        rows = relaxed.kept[np.isin(row_block[relaxed.kept], blocks)]
        columns = np.flatnonzero(np.isin(column_block, blocks) | (np.arange(form.shape[1]) < form.decisions))
        every = np.concatenate([rows, *(event.rows for event in events)])
        without = self.program.variant(form.part(rows, columns))
        if len(events) > 1:
            typical = typically_unexcused(self.program.typical, len(events))
            within = Program(with_excuses(relaxed, events).part(every, columns), typical, self.program.backend)
        elif (forced := relaxed.forced_by(events[0])) is not None:
            lower, upper = form.lower.copy(), form.upper.copy()
            lower[forced[0]] = upper[forced[0]] = forced[1]
            within = self.program.variant(replace(form, lower=lower, upper=upper).part(rows, columns))
        else:
            within = self.program.variant(form.part(every, columns))
        return _Group(places, without, within)


def _cheapest(price: Floats, weights: Floats, level: float) -> Mask:
    """The scenarios that reach the level at least cost, and all that are free."""
    order, is_chosen = np.argsort(price, kind="stable"), price == 0
    is_chosen[order] |= np.cumsum(weights[order]) - weights[order] < level - ROUNDING
    return np.asarray(is_chosen & np.isfinite(price))
