"""Importing this registers "bpsp.nvb", "bpsp.lcvb" and "bpsp.bayes" with Pyomo and CVXPY.

Each takes `source=`, the arguments of `Problem`, and those of `solve`.
"""

from functools import partial
from inspect import signature
from typing import Any, Self

import cvxpy as cp
import numpy as np
from pyomo.environ import SolverFactory
from pyomo.opt import SolverResults, SolverStatus, TerminationCondition

from bpsp_opt.errors import ModelError, listing
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.solve import solve
from bpsp_opt.program.problem import Problem

ENDINGS = {
    "optimal": TerminationCondition.optimal,
    "local": TerminationCondition.locallyOptimal,
    "time_limit": TerminationCondition.maxTimeLimit,
    "target_missed": TerminationCondition.other,
}
CVXPY_STATUSES = {
    "optimal": cp.OPTIMAL,
    "local": cp.OPTIMAL_INACCURATE,
    "time_limit": cp.USER_LIMIT,
    "target_missed": cp.OPTIMAL_INACCURATE,
}


def _solve(method: str, program: Any, arguments: dict[str, Any]) -> Result:
    for_problem, for_solve = (
        set(signature(call).parameters) - {"program", "problem", "method"} for call in (Problem, solve)
    )
    if unknown := set(arguments) - for_problem - for_solve:
        raise ModelError(f"bpsp.{method} does not take {listing(unknown)}. It takes {sorted(for_problem | for_solve)}.")
    if missing := {"source", "decide", "uncertain"} - set(arguments):
        raise ModelError(f"bpsp.{method} needs the arguments {listing(sorted(missing))}.")
    problem = Problem(program, **{key: value for key, value in arguments.items() if key in for_problem})
    return solve(problem, method=method, **{key: value for key, value in arguments.items() if key in for_solve})


class _PyomoSolver:
    """Arguments may go to `SolverFactory`, into `.options`, or to `solve`. `.result` is the last result."""

    def __init__(self, method: str, **options: Any) -> None:
        self.name, self.method, self.options = f"bpsp.{method}", method, options
        self.result: Result | None = None

    def available(self, exception_flag: bool = False) -> bool:
        return True

    def license_is_valid(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def solve(self, model: Any, tee: bool = False, options: dict[str, Any] | None = None, **arguments: Any) -> Any:
        self.result = result = _solve(self.method, model, {**self.options, **(options or {}), **arguments})
        if tee:
            print(result)
        results = SolverResults()
        results.solver.name, results.solver.termination_condition = self.name, ENDINGS[result.status]
        results.solver.status = SolverStatus.aborted if result.status == "time_limit" else SolverStatus.ok
        # The value is from fresh scenarios, so the bound is put the sample's gap away from it.
        room = result.gap * abs(result.value) if np.isfinite(result.gap) else np.inf
        sides = (result.value - room, result.value) if result.job.sign > 0 else (result.value, result.value + room)
        results.problem.lower_bound, results.problem.upper_bound = sides
        results.__dict__["result"] = result  # SolverResults turns other attributes into report sections
        return results


def _solve_cvxpy(method: str, problem: Any, verbose: bool = False, **arguments: Any) -> float:
    problem.result = result = _solve(method, problem, arguments)
    if verbose:
        print(result)
    # CVXPY has no public way to set these, short of unpacking values for the recourse as well.
    # As for its own nonconvex solvers, a local optimum that nothing could bound counts as optimal.
    problem._status = cp.OPTIMAL if result.status == "local" and np.isnan(result.gap) else CVXPY_STATUSES[result.status]
    problem._value = result.value
    return result.value


for _method in ("nvb", "lcvb", "bayes"):
    SolverFactory.register(f"bpsp.{_method}", doc=f"bpsp_opt's {_method} decision")(partial(_PyomoSolver, _method))
    cp.Problem.register_solve(f"bpsp.{_method}", partial(_solve_cvxpy, _method))
