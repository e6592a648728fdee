"""`Program`: a form, scaled and split into blocks once, that can then meet any sample."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.backends.backend import Backend
from bpsp_opt.errors import UnboundedError
from bpsp_opt.program.form import Form
from bpsp_opt.program.samples import Sample
from bpsp_opt.program.structure import Structure
from bpsp_opt.program.tiling import Tiling
from bpsp_opt.recourse.evaluator import Evaluator, Losses
from bpsp_opt.recourse.links import Links, links_of
from bpsp_opt.recourse.tiled import TiledRecourse
from bpsp_opt.reformulate.big_m import BigM
from bpsp_opt.reformulate.magnitudes import Typical
from bpsp_opt.reformulate.penalties import with_milder_penalties
from bpsp_opt.reformulate.units import TYPICAL_SIZE, Units, scaled, typical_cost
from bpsp_opt.risk.measure import Risk


def unbounded() -> UnboundedError:
    return UnboundedError(
        "The program is unbounded: its objective improves without limit. Look for a variable with no bound, "
        "a cost of the wrong sign (an uncertain one may be, in some scenarios), or the wrong sense."
    )


class Program:
    """`original` is in the user's units, as are the decisions that this class takes and gives.

    `form`, `structure` and `evaluator` are in the scaled units that algorithms work in. Losses have the
    user's unit on both sides.
    """

    def __init__(
        self, original: Form, typical: Typical, backend: Backend, scaling: tuple[Form, Units] | None = None
    ) -> None:
        self.original, self.typical, self.backend = original, typical, backend
        self.form, self.units = scaling or scaled(original, typical)
        self.structure = Structure(self.form)

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.structure, self.backend)

    @cached_property
    def links(self) -> Links | None:
        return links_of(self.structure, self.evaluator.closed_form)

    @cached_property
    def big_m_rows(self) -> Mask:
        if not self.form.integer.any():
            return np.zeros(self.form.shape[0], dtype=bool)
        big_m = BigM(Tiling.of_recourse(self.form, self.typical.sizes[:, None]).instance)
        return big_m.rows | big_m.equalities

    @cached_property
    def typical_cost(self) -> float:
        """What one column usually adds to the loss: the scale against which a loss can be called zero."""
        costs, squares = self.typical.size_of(self.form.cost), self.typical.size_of(self.form.quadratic.value)
        milder = self.with_milder_penalties
        return milder.typical_cost if milder else TYPICAL_SIZE * typical_cost(costs, TYPICAL_SIZE * squares)

    def variant(self, form: Form) -> Program:
        """For another form of the same problem."""
        return Program(form, self.typical, self.backend)

    @cached_property
    def relaxation(self) -> Program:
        """Without integers, and in the same units."""
        return Program(self.original.relaxed(), self.typical, self.backend, (self.form.relaxed(), self.units))

    @cached_property
    def with_continuous_recourse(self) -> Program:
        """In the same units."""
        integer = self.form.integer & (self.structure.column_block < 0)
        if np.array_equal(integer, self.form.integer):
            return self
        return Program(self.original, self.typical, self.backend, (replace(self.form, integer=integer), self.units))

    @cached_property
    def with_milder_penalties(self) -> Program | None:
        """A relaxation in the same units, if there are penalties that dwarf the other costs."""
        form = with_milder_penalties(self.form, self.typical)
        return None if form is None else Program(self.original, self.typical, self.backend, (form, self.units))

    @cached_property
    def foresight(self) -> Program:
        """With every column chosen knowing the scenario."""
        return self.variant(replace(self.original, decisions=0))

    def near(self, x: Floats, share: float) -> Program:
        """For the library's own solvers, with the scaled decision within that share of its size from `x`."""
        form, own = self.form, slice(len(x))
        reach = np.where(form.integer[own], 0.5, share * (TYPICAL_SIZE + np.abs(x)))
        lower, upper = form.lower.copy(), form.upper.copy()
        lower[own], upper[own] = np.maximum(lower[own], x - reach), np.minimum(upper[own], x + reach)
        scaling = replace(form, lower=lower, upper=upper), self.units
        return Program(self.original, self.typical, replace(self.backend, solver=None), scaling)

    def obstacle_to_rows_of(self, risk: Risk) -> str | None:
        """Why that measure cannot be written into the extensive form."""
        form = self.form
        if risk.cone is None:
            return f"{risk} has no rows"
        if len(form.quadratic):
            return "a risk measure's rows cannot hold a quadratic objective"
        needs_another_solver = self.backend.solver is not None or form.integer.any() or form.nonlinear or form.sos
        if risk.cone == "exponential" and needs_another_solver:
            return f"the exponential cones of {risk} need Clarabel, and a continuous conic program"
        return None

    def to_scaled(self, x: Floats) -> Floats:
        return x / self.units.columns[: len(x)]

    def to_users(self, z: Floats) -> Floats:
        return z * self.units.columns[: len(z)]

    def evaluate(self, x: Floats, sample: Sample, weights: Floats | None = None) -> Losses:
        losses = self.evaluator.losses(self.to_scaled(x), sample, weights)
        if (losses.total == -np.inf).any():
            raise unbounded()
        return losses

    def losses(self, x: Floats, sample: Sample) -> Floats:
        """Infinite where the scenario has no feasible recourse."""
        return self.evaluate(x, sample).total

    def with_recourse(self, x: Floats, features: Floats) -> Floats:
        """All columns' values in one scenario; NaN if it is infeasible."""
        whole = TiledRecourse(self.form, np.arange(self.form.shape[1]), self.backend)
        z = self.to_users(whole.solve(self.to_scaled(x), features[:, None])[1][:, 0])
        return np.append(x, z[len(x) :])
