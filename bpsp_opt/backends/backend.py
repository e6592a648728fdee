"""`Backend`: an instance goes to the solver that suits it, in costs of a size that solvers resolve."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.backends import certificate, clarabel, highs, highs_integers, integers, isolated
from bpsp_opt.backends.answer import Answer, Effort
from bpsp_opt.errors import SolverError
from bpsp_opt.program.form import Form
from bpsp_opt.program.instance import Instance
from bpsp_opt.reformulate.minimax import square_root
from bpsp_opt.reformulate.tiers import Tiers
from bpsp_opt.reformulate.units import TYPICAL_SIZE, cost_unit

SIMPLEX_ROWS = 2000  # past this, a linear program with rows across all scenarios suits an interior-point method
ISOLATED_NONZEROS = 100_000  # from here, a solve with a deadline is worth the second that a new process takes
NO_WORSE = 1e-8  # the share of the objective's terms by which two solves of one optimum may differ


@dataclass(frozen=True)
class Backend:
    """`solver` is the user's choice, which is reached through their modelling `language`; or None."""

    language: str
    solver: Any = None

    @property
    def runs_on_highs(self) -> bool:
        """Whether algorithms that call HiGHS themselves honour the user's choice."""
        return self.solver is None or (isinstance(self.solver, str) and self.solver.lower() == "highs")

    @property
    def takes_cones(self) -> bool:
        return self.language == "cvxpy" or self.solver is None

    def for_recourse_of(self, form: Form) -> Backend:
        """A user's solver may be set to stop early, so it evaluates only what the library's own cannot."""
        has_integers = form.integer[form.decisions :].any()
        needs_users = form.nonlinear or form.sos or (has_integers and not form.is_linear)
        return self if needs_users else replace(self, solver=None)

    def solve(self, instance: Instance, effort: Effort, presolve: bool = True) -> Answer:
        """A point whose integers are whole, with a bound. It ends by the deadline."""
        run = partial(self._run, presolve=presolve)
        answer = integers.solve(instance, effort, run) if instance.integer.any() else run(instance, effort)
        if answer.ending == "unbounded":  # solvers often mean "or infeasible"
            feasibility = run(replace(instance, cost=0 * instance.cost, quadratic=None), effort)
            return feasibility if feasibility.ending == "infeasible" else answer
        return answer

    def _run(self, instance: Instance, effort: Effort, strict: bool = False, presolve: bool = True) -> Answer:
        answer = self._in_own_unit(instance, effort, strict, presolve)
        if effort.needs_every_column and answer.ending == "converged":
            with suppress(SolverError):
                return self._with_minor_part(instance, answer, effort)
        return answer

    def _in_own_unit(self, instance: Instance, effort: Effort, strict: bool, presolve: bool) -> Answer:
        if (instance.lower > instance.upper).any():
            return Answer("infeasible")
        if clock.is_late():
            return Answer("time_limit")
        instance = _without_fixed_terms(instance)
        offset, squares = instance.offset, instance.quadratic
        unit = cost_unit(instance.cost, np.zeros(0) if squares is None else TYPICAL_SIZE * squares.diagonal())
        instance = replace(
            instance,
            cost=instance.cost / unit,
            offset=0.0,
            quadratic=None if squares is None else squares / unit,
        )
        is_convex = not instance.nonlinear and (squares is None or square_root(squares) is not None)
        answer = self._call(instance, effort, is_convex, strict, presolve)
        if answer.z is None:
            return replace(answer, bound=answer.bound * unit + offset)
        z, bound = np.clip(answer.z, instance.lower, instance.upper), answer.bound
        if not is_convex:
            bound = np.nan
        elif answer.ending == "converged" and answer.duals is not None and not instance.is_discrete:
            bound = certificate.dual_bound(instance, z, answer.duals)
        duals = None if answer.duals is None else answer.duals * unit
        return Answer(answer.ending, z, duals, bound * unit + offset)

    def _call(self, instance: Instance, effort: Effort, is_convex: bool, strict: bool, presolve: bool) -> Answer:
        suits_clarabel = self.solver is None and is_convex and not instance.is_discrete
        is_hard_to_pivot = instance.is_coupled and len(instance.rhs) > SIMPLEX_ROWS
        if instance.is_linear and self.runs_on_highs and not (suits_clarabel and is_hard_to_pivot):
            if instance.integer.any():
                return highs_integers.solve(instance, effort, strict, presolve)
            return highs.solve(instance, presolve)
        solve = partial(clarabel.solve, instance) if suits_clarabel else partial(self._natively, instance)
        is_named = isinstance(self.solver, str | tuple | None)  # a solver object may hold a licence or a model
        if clock.is_limited() and is_named and instance.matrix.nnz > ISOLATED_NONZEROS:
            return isolated.run(solve)
        return solve()

    def _natively(self, instance: Instance) -> Answer:
        return import_module(f"bpsp_opt.backends.{self.language}_solvers").solve(instance, self.solver)

    def _with_minor_part(self, instance: Instance, answer: Answer, effort: Effort) -> Answer:
        """With the columns that the solver could not see chosen again, and then the others once more."""
        if answer.z is None or answer.duals is None or instance.is_discrete or np.isnan(answer.bound):
            return answer
        # The simplex method is exact on whatever it can see. An interior-point method never is.
        if instance.is_linear and not certificate.ignores_a_cost(instance, answer.z, answer.duals):
            return answer
        if (tiers := Tiers.of(instance, answer.z, answer.duals)) is None:
            return answer
        z, duals = answer.z.copy(), tiers.duals.copy()
        minor = self._run(tiers.minor(z), effort)
        if minor.ending != "converged" or minor.z is None or minor.duals is None:
            return answer
        z[tiers.columns], duals[tiers.rows] = minor.z[: tiers.columns.sum()], minor.duals[: tiers.rows.sum()]
        major = self._in_own_unit(tiers.major(z), effort, strict=False, presolve=True)
        if major.ending != "converged" or major.z is None:
            return answer
        z[~tiers.columns] = major.z
        terms = np.abs(instance.gradient(z)) @ np.abs(z) + np.abs(instance.cost) @ np.abs(z)
        if instance.objective(z) > instance.objective(answer.z) + NO_WORSE * terms:
            return answer
        return replace(answer, z=z, duals=duals, repairs=("its smallest parts were solved again in their own units",))


def _without_fixed_terms(instance: Instance) -> Instance:
    """With fixed columns' terms moved into the constants, where a big M or a large cost can do no harm."""
    is_fixed = instance.lower == instance.upper
    if not is_fixed.any():
        return instance
    matrix = sparse.csr_array(instance.matrix @ sparse.diags_array(1.0 * ~is_fixed))
    matrix.eliminate_zeros()
    values = np.where(is_fixed, instance.lower, 0)
    rhs, offset = instance.rhs - instance.matrix @ values, instance.offset + float(instance.cost @ values)
    return replace(instance, matrix=matrix, rhs=rhs, cost=instance.cost * ~is_fixed, offset=offset)
