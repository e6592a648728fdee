"""The user's own solver, or an installed one for what HiGHS and Clarabel cannot take, through Pyomo."""

import threading
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.log import LoggingIntercept
from pyomo.opt import TerminationCondition as Ended

from bpsp_opt import clock
from bpsp_opt.arrays import Floats
from bpsp_opt.backends import pyomo_interfaces
from bpsp_opt.backends.answer import Answer, Ending
from bpsp_opt.backends.threads import make_way_for
from bpsp_opt.errors import ModelError, SolverError
from bpsp_opt.program.form import Name
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.pyomo.writer import model_of

ENDINGS: dict[Any, Ending] = {
    Ended.optimal: "converged",
    Ended.globallyOptimal: "converged",
    Ended.locallyOptimal: "converged",
    Ended.feasible: "stopped",  # GLPK's word for any limit
    Ended.maxIterations: "stopped",
    Ended.maxEvaluations: "stopped",
    Ended.maxTimeLimit: "time_limit",
    Ended.intermediateNonInteger: "time_limit",  # CBC stopped with no integer solution
    Ended.infeasible: "infeasible",
    Ended.infeasibleOrUnbounded: "unbounded",
    Ended.unbounded: "unbounded",
}
IPOPT_OPTIONS = {"tol": 1e-9, "bound_relax_factor": 0.0}  # or it returns points just outside the bounds
LEAST_SECONDS = 0.01  # some solvers read a limit of zero as none
_ONE_AT_A_TIME = threading.RLock()  # Pyomo's solver interfaces share temporary files and captured output


def solve(instance: Instance, solver: Any) -> Answer:
    # Pyomo logs a page about an unknown name or an early stop. The application's other loggers are left alone.
    with _ONE_AT_A_TIME, LoggingIntercept(module="pyomo"):
        return _solve(instance, _chosen(instance, solver))


def _installed(name: str) -> Any:
    solver = pyo.SolverFactory(name)
    return solver if solver.available(exception_flag=False) else None


def _chosen(instance: Instance, solver: Any) -> Any:
    if isinstance(solver, str):
        if (found := _installed(solver) or _installed(solver.lower())) is None:
            raise SolverError(f"Pyomo cannot find the solver {solver!r}. Install it, or leave `solver` unset.")
        return found
    if solver is not None:
        if not hasattr(solver, "solve"):
            raise ModelError(f"`solver` must be a name or a Pyomo solver, not {solver!r}.")
        return solver
    is_curved = bool(instance.nonlinear) or instance.quadratic is not None
    if is_curved and not instance.is_discrete:
        kind, names = "nonlinear", ["ipopt"]
    elif is_curved:
        kind, names = "mixed-integer and nonlinear", ["gurobi", "scip", "baron", "couenne", "bonmin"]
    else:
        kind, names = "one with an SOS set of unbounded variables", ["gurobi", "cplex", "scip", "cbc"]
    for name in names:
        if (found := _installed(name)) is not None:
            found.options.update(IPOPT_OPTIONS if name == "ipopt" else {})
            return found
    raise SolverError(f"The program is {kind}. Install one of {names}, or pass `solver=`.")


def _starting_point(instance: Instance) -> Floats:
    """The user's values, or else a point off the bounds, where logs and roots have slopes."""
    margin = np.minimum(1.0, (instance.upper - instance.lower) / 2)
    inside = np.clip(1.0, instance.lower + margin, instance.upper - margin)
    return inside if instance.start is None else np.where(np.isnan(instance.start), inside, instance.start)


def _solve(instance: Instance, solver: Any) -> Answer:
    name = str(getattr(solver, "name", type(solver).__name__)).lower()
    if "ipopt" in name and instance.is_discrete:
        raise SolverError("Ipopt would treat the program's integer variables as continuous. Use another solver.")
    columns = [Name("z", j) for j in range(len(instance.cost))]
    model, variables, constraints = model_of(instance, columns, [Name("row", i) for i in range(len(instance.rhs))])
    if instance.nonlinear or instance.quadratic is not None:
        for variable, start in zip(variables, _starting_point(instance).tolist()):
            variable.set_value(start, skip_validation=True)
    if not instance.is_discrete:
        model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    ending, has_point, bound = _run(solver, name, model)
    if not has_point:
        return Answer(ending)
    unused = np.clip(0.0, instance.lower, instance.upper)
    z = np.array([spare if own.value is None else own.value for own, spare in zip(variables, unused)], dtype=float)
    value = instance.objective(z)
    if not (instance.is_discrete and np.isfinite(bound)):
        bound = value if ending == "converged" else -np.inf
    has_duals = ending == "converged" and len(getattr(model, "dual", ()))
    duals = np.array([model.dual.get(constraint, 0.0) for constraint in constraints]) if has_duals else None
    return Answer(ending, z, duals, min(bound, value))


def _run(solver: Any, name: str, model: Any) -> tuple[Ending, bool, float]:
    """How it ended, whether a point was loaded into the model, and the solver's bound."""
    left = clock.seconds_left()
    seconds = max(left, LEAST_SECONDS) if clock.is_limited() else None
    if seconds is not None and "glpk" in name:
        seconds = max(1, int(seconds))  # it takes whole seconds only
    make_way_for(name)
    try:
        reply = pyomo_interfaces.call(solver, name, model, seconds)
    except Exception as error:
        if clock.is_late():  # Pyomo kills a solver that overruns
            return "time_limit", False, -np.inf
        raise SolverError(f"The solver {name!r} failed: {error}. Check that it suits this kind of program.") from error
    ending = ENDINGS.get(reply.ended)
    if seconds is not None and ending in ("stopped", None) and left - clock.seconds_left() >= min(seconds, left):
        ending = "time_limit"
    if ending is None:
        raise SolverError(
            f"The solver {name!r} stopped without an optimum ({reply.ended}: {reply.message}). Check its "
            "options, and bound the variables away from where the program is undefined."
        )
    return ending, reply.has_point, float(reply.bound) if isinstance(reply.bound, int | float) else -np.inf
