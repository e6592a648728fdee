"""Lower bounds on each scenario's loss under any decision."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.samples import Sample
from bpsp_opt.recourse.program import Program

NO_DECISION = np.zeros(0)


class Hindsight:
    """The continuous relaxation of a program, with every column chosen knowing the scenario."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._form = replace(program.original.relaxed(), decisions=0)
        self._needs_ties = False

    @cached_property
    def program(self) -> Program:
        return self._program.variant(self._form)

    @cached_property
    def _untied(self) -> Program:
        """Without the inequalities that tie decisions together, such as a budget. It often has a closed form."""
        form = self._form
        ties = (self._program.structure.row_block < 0) & (form.sense != EQUAL) & ~form.curved_rows
        ties &= np.bincount(form.matrix.row, minlength=form.shape[0]) > 1
        return self._program.variant(form.part(np.flatnonzero(~ties), np.arange(form.shape[1])))

    def losses(self, sample: Sample) -> Floats:
        """Infinite where no decision at all is feasible, and minus infinity where there is no least loss."""
        return self.program.evaluator.losses(NO_DECISION, sample).total

    def quick_bounds(self, sample: Sample) -> Floats:
        """Bounds that may be lower still."""
        if not self._needs_ties:
            losses = self._untied.evaluator.losses(NO_DECISION, sample).total
            if np.isfinite(losses).all():
                return losses
            self._needs_ties = True
        return self.losses(sample)
