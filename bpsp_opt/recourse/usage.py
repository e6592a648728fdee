"""Rows that hold on average, where the cheapest recourse is also the one that uses least of them.

A fill rate is such a row: nothing is gained by leaving more demand unmet. The scenarios then need not be tied
together. Each row limits the expected *usage* of its blocks, which has a closed form as their cost has.
"""

from copy import copy
from dataclasses import replace

import numpy as np

from bpsp_opt.arrays import Floats, Ints, largest_by, quietly, sum_by
from bpsp_opt.program.entries import Entries, numbering
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.samples import Average
from bpsp_opt.recourse.closed_form import ClosedForm
from bpsp_opt.recourse.program import Program
from bpsp_opt.reformulate.units import TYPICAL_SIZE, Units, typical_cost

TRIALS = 8  # random decisions and scenarios, on which a conflict between cost and usage is first looked for
AGREEMENT = 1e-9  # the share by which two sums of the same least values may differ


class Usage:
    """For some rows of a program, in its scaled units. Each row reads usage + on_decisions @ x <= limit.

    `untied` is the program without the rows. `obstacle` says why this does not apply, or is None.
    """

    def __init__(self, program: Program, rows: Ints) -> None:
        form, (m, n) = program.form, program.form.shape
        kept = np.setdiff1d(np.arange(m), rows)
        scaling = form.part(kept, np.arange(n)), Units(program.units.rows[kept], program.units.columns)
        self.untied = Program(program.original.part(kept, np.arange(n)), program.typical, program.backend, scaling)
        self.signs = -1.0 * form.sense[rows]
        terms = form.matrix.renumbered(numbering(rows, m), np.arange(n))
        terms = replace(terms, value=terms.value.times(self.signs[terms.row]))
        self.on_decisions = terms.where(terms.column < form.decisions)
        self.limit = form.rhs[rows].times(self.signs)
        self._on_recourse = terms.where(terms.column >= form.decisions)
        structure = self.untied.structure
        self._blocks = structure.column_block[self._on_recourse.column]
        self.row_of_block = np.full(structure.count + 1, -1)  # the last entry is for what is shared
        self.row_of_block[self._blocks] = self._on_recourse.row

        self.obstacle: str | None = None
        if (form.sense[rows] == EQUAL).any() or self._on_recourse.value.slopes.nnz:
            self.obstacle = "a row that holds on average is an equality, or has uncertain coefficients on recourse"
        elif (self._blocks < 0).any() or not np.array_equal(kept[structure.shared_rows], program.structure.shared_rows):
            self.obstacle = "a row that holds on average is all that ties some recourse to the scenario"
        elif (self.row_of_block[self._blocks] != self._on_recourse.row).any():
            self.obstacle = "some recourse counts in two rows that hold on average"
        elif not (structure.is_linear.all() and self._has_closed_forms()):
            self.obstacle = "constraints that hold on average tie together recourse that has no closed form"
        elif not self._agrees_in_trials():
            self.obstacle = "a constraint that holds on average calls for dearer recourse than the cheapest"

    def _has_closed_forms(self) -> bool:
        form = self.untied.form
        per_unit = sum_by(self._on_recourse.column, self._on_recourse.value.base, form.shape[1])
        self._weight = typical_cost(self.untied.typical.size_of(form.cost)) / typical_cost(per_unit)
        usage = Entries.certain(per_unit, form.features)
        self.closed_form, self._both = self._with_cost(usage), self._with_cost(form.cost - usage.times(-self._weight))
        return all(own.covered.all() for own in (self.untied.evaluator.closed_form, self.closed_form, self._both))

    def _with_cost(self, cost: Entries) -> ClosedForm:
        structure = copy(self.untied.structure)
        structure.form = replace(structure.form, cost=cost)
        return ClosedForm(structure)

    def _agrees_in_trials(self) -> bool:
        rng, typical = np.random.default_rng(0), self.untied.typical
        features = typical.scenario * rng.lognormal(size=(len(typical.sizes), TRIALS))
        decisions = TYPICAL_SIZE * rng.lognormal(size=(TRIALS, self.untied.form.decisions)) ** 2
        return all(self.least(x, features, np.ones(TRIALS)) is not None for x in decisions)

    @quietly
    def least(self, x: Floats, features: Floats, weights: Floats) -> Floats | None:
        """Each block's weighted least usage; None if some block cannot have it and its least cost at once."""
        forms = (self.untied.evaluator.closed_form, self.closed_form, self._both)
        cost, usage, both = (own.totals(x, features, weights) for own in forms)
        doubt = AGREEMENT * (np.abs(cost) + self._weight * (np.abs(usage) + TYPICAL_SIZE))
        return None if (both - cost - self._weight * usage > doubt).any() else usage

    def sides(self, x: Floats, average: Average) -> tuple[Floats, Floats] | None:
        """The rows' mean left and right sides, as the program has them; None where cost and usage conflict."""
        features, weights, count = average.sample.features, average.weights, len(self.signs)
        if (by_block := self.least(x, features, weights)) is None:
            return None
        usage = sum_by(self.row_of_block[:-1] + 1, by_block, count + 1)[1:]
        usage += self.on_decisions.times(x, count).weighted(features, weights)
        return self.signs * usage, self.signs * self.limit.weighted(features, weights)

    def row_of_link(self) -> Ints | None:
        """For the separable algorithm, with -1 for none. None unless each link counts in one row at most."""
        if (links := self.untied.links) is None:
            return None
        rows = self.row_of_block[:-1]
        by_link = largest_by(links.of_block, 1.0 * rows, len(links)).astype(int)
        return by_link if ((rows < 0) | (rows == by_link[links.of_block])).all() else None
