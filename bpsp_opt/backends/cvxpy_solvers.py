"""The user's own solver, through CVXPY."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.reductions.solvers.defines import MI_SOCP_SOLVERS

from bpsp_opt import clock
from bpsp_opt.backends.answer import Answer, Ending
from bpsp_opt.backends.threads import make_way_for
from bpsp_opt.errors import ModelError, SolverError
from bpsp_opt.program.cvxpy import writer
from bpsp_opt.program.instance import Instance

ENDINGS: dict[str, Ending] = {
    cp.OPTIMAL: "converged",
    cp.OPTIMAL_INACCURATE: "stopped",  # which is how several solvers report their limits
    cp.USER_LIMIT: "stopped",
    cp.INFEASIBLE: "infeasible",
    cp.INFEASIBLE_INACCURATE: "infeasible",
    cp.UNBOUNDED: "unbounded",
    cp.UNBOUNDED_INACCURATE: "unbounded",
    "infeasible_or_unbounded": "unbounded",
}
# Each solver's option for its time limit, as the path to it among CVXPY's arguments, and its units per second.
TIME_OPTIONS: dict[str, tuple[tuple[str, ...], int]] = {
    **dict.fromkeys(("CLARABEL", "HIGHS", "OSQP"), (("time_limit",), 1)),
    **dict.fromkeys(("GUROBI", "COPT"), (("TimeLimit",), 1)),
    **dict.fromkeys(("GLOP", "PDLP"), (("time_limit_sec",), 1)),
    **dict.fromkeys(("GLPK", "GLPK_MI"), (("tm_lim",), 1000)),
    "SCS": (("time_limit_secs",), 1),
    "CBC": (("maximumSeconds",), 1),
    "XPRESS": (("timelimit",), 1),
    "SCIP": (("scip_params", "limits/time"), 1),
    "SCIPY": (("scipy_options", "time_limit"), 1),
    "CPLEX": (("cplex_params", "timelimit"), 1),
    "MOSEK": (("mosek_params", "MSK_DPAR_OPTIMIZER_MAX_TIME"), 1),
}
# How each solver's extra statistics give the distance from its integer solution to its bound.
GAPS: dict[str, Callable[[Any], float]] = {
    "HIGHS": lambda info: info.objective_function_value - info.mip_dual_bound,
    "SCIPY": lambda stats: stats["fun"] - stats["mip_dual_bound"],
    "SCIP": lambda stats: stats["model"].getPrimalbound() - stats["model"].getDualbound(),
    "GUROBI": lambda model: model.ObjVal - model.ObjBound,
}
LEAST_SECONDS = 0.01  # some solvers read a limit of zero as none
_ONE_AT_A_TIME = threading.RLock()  # warning filters belong to the whole process


def solve(instance: Instance, solver: Any) -> Answer:
    """`solver` is a name, a CVXPY solver object, or either in a pair with its options."""
    solver, options = solver if isinstance(solver, tuple) and len(solver) == 2 else (solver, {})
    if not (solver is None or isinstance(solver, str) or hasattr(solver, "solve_via_data")):
        raise ModelError(f"A CVXPY program needs a CVXPY solver: a name, or (name, options); not {solver!r}.")
    if solver is None:  # named here, so that it can be given the time limit
        solver = next((name for name in MI_SOCP_SOLVERS if name in cp.installed_solvers() and name != cp.ECOS_BB), None)
    name = solver.name() if hasattr(solver, "name") else str(solver).upper()
    make_way_for(name)
    z = writer.vector_of(instance.integer)
    problem, rows = writer.problem_of(instance, z, with_cone_duals=not instance.integer.any())
    try:
        with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore", category=UserWarning):  # the status says the same
            data, chain, inverse = problem.get_problem_data(solver, solver_opts=options)
            # Compiling takes time too, so the limit is set only now.
            found = chain.solve_via_data(problem, data, False, options.get("verbose", False), _limited(options, name))
            problem.unpack_results(found, chain, inverse)
    except Exception as error:
        if clock.is_late():
            return Answer("time_limit")
        raise SolverError(
            f"CVXPY could not solve the program with {solver or 'any installed solver'}: {error} Installed: "
            f"{cp.installed_solvers()}. Integers with cones or squares need one such as SCIP or Gurobi."
        ) from error
    ending = ENDINGS.get(problem.status)
    if ending is None:
        raise SolverError(f"The solver {solver!r} stopped without an optimum ({problem.status}). Check its options.")
    if ending != "converged" and clock.is_late():
        ending = "time_limit"
    if z.value is None:
        return Answer(ending)
    value = instance.objective(z.value)
    if instance.integer.any() and name in GAPS:
        stats = found if name == "SCIPY" else problem.solver_stats.extra_stats
        return Answer(ending, z.value, bound=value - GAPS[name](stats))
    if ending != "converged":
        return Answer(ending, z.value)
    duals = None
    if all(constraint.dual_value is not None for _, _, constraint in rows):
        duals = np.zeros(len(instance.rhs))
        for own, signs, constraint in rows:
            duals[own] = signs * constraint.dual_value
    return Answer(ending, z.value, duals, value)


def _limited(options: dict[str, Any], name: str) -> dict[str, Any]:
    """A copy of the options, with the time that is left unless the user's own limit is less."""
    options = {key: dict(value) if isinstance(value, dict) else value for key, value in options.items()}
    options.pop("verbose", None)
    if clock.is_limited() and name in TIME_OPTIONS:
        (*path, key), units = TIME_OPTIONS[name]
        own = options.setdefault(path[0], {}) if path else options
        seconds = max(clock.seconds_left(), LEAST_SECONDS)
        own[key] = min(own.get(key, np.inf), seconds if units == 1 else int(seconds * units))
    return options
