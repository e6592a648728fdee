"""The decision half's two questions: what a decision gives, and which decision is best."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import ModelError, SolverError
from bpsp_opt.program.form import EQUAL, Form
from bpsp_opt.solvers import backend, diagnosis, extensive, tiers
from bpsp_opt.solvers.branching import Branching
from bpsp_opt.solvers.coupling import Coupling, nearest
from bpsp_opt.solvers.cutting_planes import CuttingPlanes, GaveUp
from bpsp_opt.solvers.evaluation import Evaluator
from bpsp_opt.solvers.linear_recourse import LinearRecourse
from bpsp_opt.solvers.samples import Average, Sample, Settings, Solution
from bpsp_opt.solvers.scaling import Typical, decision_sizes, scaled
from bpsp_opt.solvers.separable import Separable
from bpsp_opt.solvers.structure import Structure
from bpsp_opt.solvers.tiled_recourse import TiledRecourse
from bpsp_opt.solvers.tiling import losses_at

MAX_APART = 64
SMALL = 8_000  # entries of an extensive form that is quicker to solve than to decompose


class Engine:
    """Decisions and duals are in the user's units. `typical` features choose the units used inside."""

    def __init__(self, form: Form, typical: Typical, settings: Settings, native: backend.Native) -> None:
        self.original, self.typical, self.settings, self.native = form, typical, settings, native
        self.form, self._row_scale, self._column_scale = scaled(form, typical.sizes)
        self._unit = self._column_scale[: form.decisions]
        self.structure = Structure(self.form)
        self.evaluator = Evaluator(self.structure, settings, native)
        own_rows = self.structure.row_block >= 0
        self.entries = int(own_rows[form.matrix.row].sum() + (self.structure.column_block >= 0).sum())  # per scenario

    @cached_property
    def _separable(self) -> Separable:
        return Separable(self.structure, self.evaluator.small)

    @cached_property
    def _blocks(self) -> list[LinearRecourse]:
        evaluator = self.evaluator
        if self.form.integer.any() and self.structure.count <= MAX_APART:  # their own cuts combine in every way
            return evaluator.bundles(self.structure.is_plain, 1)
        return evaluator.bundles(self.structure.is_plain) if evaluator.small.covered.any() else evaluator.linear

    @cached_property
    def routes(self) -> list[str]:
        """The routes that apply, fastest first."""
        if not self.structure.count:
            return ["averaged"]
        ours = backend.is_ours(self.settings.solver)
        linear = self.structure.is_plain.all() and self.form.is_linear
        return (
            ["separable"] * (ours and self._separable.applies)
            + ["cutting planes"] * bool(ours and linear)
            + ["extensive"]
        )

    @property
    def is_hard(self) -> bool:
        """Whether one solve takes seconds however few its scenarios: many binaries, and recourse that ties them."""
        binaries = self.form.integer & (self.form.upper - self.form.lower == 1)
        return self.routes[0] in ("cutting planes", "extensive") and binaries[: self.form.decisions].sum() > 10

    def _route_for(self, averages: Sequence[Average]) -> str:
        if self.routes[0] != "cutting planes":
            return self.routes[0]
        scenarios = sum(len(average.sample.distinct[0]) for average in averages)
        return "extensive" if scenarios * self.entries < SMALL or scenarios < 32 else "cutting planes"

    def losses(self, x: Array, sample: Sample) -> Array:
        """Infinite where the scenario has no feasible recourse."""
        return self.losses_and_spread(x, sample, None)[0]

    def losses_and_spread(self, x: Array, sample: Sample, weights: Array) -> tuple[Array, float]:
        losses, spread = self.evaluator.losses(x / self._unit, sample, weights)
        if (losses == -np.inf).any():
            raise diagnosis.unbounded()
        return losses, spread

    def recourse(self, x: Array, features: Array) -> Array:
        """All columns' values in one scenario; NaN if it is infeasible."""
        whole = TiledRecourse(self.form, np.arange(self.form.shape[1]), self.settings, self.native)
        z = whole.solve(x / self._unit, features[:, None])[1][:, 0] * self._column_scale
        return np.append(x, z[len(x) :])

    def broken_by(self, x: Array) -> str | None:
        """What a decision breaks, whatever the scenario."""
        broken, shared = diagnosis.broken_by(self.form, x / self._unit), self.evaluator.shared
        is_checked = shared.form.is_linear and shared.form.shape[1] == shared.form.decisions
        if broken is None and not is_checked and shared.solve(x / self._unit, self.typical.scenario)[0][0] == np.inf:
            return "a constraint that has nothing uncertain"
        return broken

    def conflict(self, features: Array, x: Array = None) -> list[str]:
        return diagnosis.conflict(self.form, features, None if x is None else x / self._unit)

    def shared_conflict(self) -> list[str] | None:
        """The constraints in conflict, if those with nothing uncertain are infeasible on their own."""
        shared, features = self.structure.first_stage(), self.typical.scenario
        flat = extensive.tile(Structure(shared), features).flat
        is_feasible = backend.solve(flat, self.settings, self.native).status != "infeasible"
        return None if is_feasible else diagnosis.conflict(shared, features)

    @quietly
    def minimise(
        self,
        averages: Sequence[Average],
        start: Array = None,
        route: str | None = None,
        coupling: Coupling | None = None,
    ) -> Solution:
        """The decision that minimises the largest of the averages. `start` is a guess at it."""
        route = route or ("extensive" if coupling else self._route_for(averages))
        if route not in (*self.routes, "extensive"):
            raise ModelError(f"The route {route!r} does not apply to this program; {self.routes} do.")
        if route == "separable":
            solution = self._separable.minimise(averages, self.settings, self.native)
        elif route == "cutting planes":
            solution = self._by_cuts(averages, None if start is None else start / self._unit)
        else:
            solution = extensive.minimise(self.structure, averages, self.settings, self.native, coupling)
        solution = self.in_user_units(solution)
        return solution if coupling or solution.status != "optimal" else self._sharpened(solution, averages)

    @cached_property
    def _sizes(self) -> Array:
        return decision_sizes(self.original, self.typical.sizes)

    def _sharpened(self, solution: Solution, averages: Sequence[Average]) -> Solution:
        """With the decisions that are too small to show in a curved objective chosen again."""
        if self.form.is_linear or self.form.nonlinear or self.form.sos or not tiers.faint(self._sizes).any():
            return solution
        x = solution.x.copy()
        with suppress(SolverError):
            own = self.of(tiers.faint_part(self.original, self.structure, self._sizes, x)).minimise(averages[-1:])
            if own.status == "optimal":
                x[tiers.faint(self._sizes)] = own.x
                before, after = (max(a.of(self.losses(y, a.sample)) for a in averages) for y in (solution.x, x))
                if after <= before + 1e-8 * abs(before) and not self.broken_by(x):
                    return replace(solution, x=x)
        return solution

    @quietly
    def jointly(self, x: Array, average: Average, rows: Array) -> tuple[Array, Array, Array]:
        """The losses when `rows` hold on average, or come as near as they can; and those rows' mean sides."""
        merged, codes = average.merged(), average.sample.distinct[1]
        tiling, [flat] = extensive.program(self.structure, [merged], Coupling(rows, merged))
        flat.lower[: len(x)] = flat.upper[: len(x)] = x / self._unit[: len(x)]
        flat.integer[: len(x)] = False
        z = nearest(flat, len(rows), lambda program: backend.solve(program, self.settings.lasting(np.inf), self.native))
        scale = self._row_scale[rows] / len(merged.sample)
        losses = losses_at(self.form, tiling.by_scenario(z), merged.sample.features)[codes]
        return losses, scale * (flat.matrix[-len(rows) :] @ z), scale * flat.rhs[-len(rows) :]

    def in_user_units(self, solution: Solution) -> Solution:
        if solution.x is None:
            return solution
        duals = None
        if solution.duals is not None and not self.form.integer.any():
            duals = np.full(self.form.shape[0], np.nan)
            duals[self.structure.shared_rows] = solution.duals
        return replace(solution, x=solution.x * self._unit, duals=None if duals is None else duals / self._row_scale)

    def _by_cuts(self, averages: Sequence[Average], start: Array, looseness: float = 1.0) -> Solution:
        settings, reach = replace(self.settings, gap=self.settings.gap * looseness), 0.02
        least, is_integer = max(4, SMALL // 2 // self.entries), self.form.integer.any()

        def for_few(seed: int) -> Solution:
            few, loose = averages[0].thinned(min(least, 32) if is_integer else least, seed), max(settings.gap, 2e-3)
            return extensive.minimise(self.structure, [few], replace(settings, gap=loose), self.native)

        if start is None:  # from the solution for fewer scenarios
            if (count := len(averages[0].sample) // 8) > 4 * least and not is_integer:
                rough = self._by_cuts([averages[0].thinned(count)], None, max(looseness, 1e-4 / self.settings.gap))
            else:
                rough, reach = for_few(0), 0.1
            if rough.x is None and rough.status != "unbounded":
                return rough
            start = rough.x
        route = partial(Branching, second_opinion=lambda: for_few(1).x) if is_integer else CuttingPlanes
        with suppress(GaveUp):
            if start is not None:
                return route(self.structure, self._blocks, averages, settings).minimise(start, reach)
        return extensive.minimise(self.structure, averages, settings, self.native)

    def of(self, form: Form) -> "Engine":
        """An engine like this one, for a variant of its form."""
        return Engine(form, self.typical, self.settings, self.native)

    @cached_property
    def foresight(self) -> "Engine":
        """For the program in which every column is chosen knowing the scenario."""
        return self.of(replace(self.original, decisions=0))

    @cached_property
    def hindsight(self) -> "Engine":
        """For its continuous relaxation."""
        form = self.original
        return self.of(replace(form, decisions=0, integer=np.zeros_like(form.integer), sos=[]))

    @cached_property
    def _untied(self) -> "Engine":
        """`hindsight` without the inequalities that tie decisions together, such as a budget."""
        form = self.original
        ties = (self.structure.row_block < 0) & (form.sense != EQUAL) & ~form.curved_rows
        ties &= np.bincount(form.matrix.row, minlength=form.shape[0]) > 1
        relaxed = replace(form, decisions=0, integer=np.zeros_like(form.integer), sos=[])
        return self.of(relaxed.part(np.flatnonzero(~ties), np.arange(form.shape[1])))

    def hindsight_losses(self, sample: Sample) -> Array:
        return self.hindsight.evaluator.losses(np.zeros(0), sample)[0]

    def least_losses(self, sample: Sample) -> Array:
        """A lower bound on each scenario's loss under any decision: the minimum of a relaxation."""
        losses = self._untied.evaluator.losses(np.zeros(0), sample)[0]
        if not np.isfinite(losses).all():
            self._untied = self.hindsight
            losses = self.hindsight_losses(sample)
        return losses
