"""A flat program as a Pyomo model, and its solution by a Pyomo solver."""

import threading
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.log import LoggingIntercept
from pyomo.core.expr import LinearExpression, MaxExpression, MinExpression
from pyomo.opt import TerminationCondition as Ended

from bpsp_opt.errors import ModelError, SolverError
from bpsp_opt.program.flat import Answer, Flat, Status
from bpsp_opt.program.form import AT_MOST, EQUAL, Name
from bpsp_opt.program.polynomials import INVERSE, OPERATORS, UNARY

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    **{name: getattr(pyo, name) for name in UNARY + INVERSE},
    "max": lambda *args: MaxExpression(args),
    "min": lambda *args: MinExpression(args),
    "if": pyo.Expr_if,
}
STATUS: dict[Any, Status] = {
    Ended.optimal: "optimal",
    Ended.globallyOptimal: "optimal",
    Ended.locallyOptimal: "local",
    Ended.maxTimeLimit: "time_limit",
    Ended.infeasible: "infeasible",
    Ended.infeasibleOrUnbounded: "unbounded",
    Ended.unbounded: "unbounded",
}
_ONE_AT_A_TIME = threading.RLock()  # Pyomo's solver interfaces share temporary files and captured output
IPOPT_OPTIONS = {"tol": 1e-9, "bound_relax_factor": 0.0}  # or it returns points just outside the bounds


def _add(model: Any, names: list[Name], make: Callable[..., Any]) -> list[Any]:
    """Indexed components for the names. Returns (component, key) for each, in order."""
    keys: dict[str, dict[Any, None]] = defaultdict(dict)
    places = []
    for component, key in names:
        while key in keys[component]:  # the second side of a ranged constraint
            component += "_upper"
        keys[component][key] = None
        places.append((component, key))
    made = {}
    for component, own in keys.items():
        made[component] = make() if None in own else make(pyo.Set(initialize=list(own), dimen=None))
        name = component
        while hasattr(model, name):
            name += "_"
        model.add_component(name, made[component])
    return [(made[component], key) for component, key in places]


def model_of(flat: Flat, columns: list[Name], rows: list[Name], sign: float = 1.0) -> tuple[Any, list[Any], list[Any]]:
    """The model, with its variables and constraints in the flat program's order."""
    model = pyo.ConcreteModel("extensive_form")
    z = [component[key] for component, key in _add(model, columns, pyo.Var)]
    for var, low, high, integer in zip(z, flat.lower.tolist(), flat.upper.tolist(), flat.integer):
        var.bounds = (low, high)
        if integer:
            var.domain = pyo.Binary if (low, high) == (0, 1) else pyo.Integers

    def linear(indices: list[int], values: list[float]) -> Any:
        pairs = [(z[j], value) for j, value in zip(indices, values) if value] or [(z[0], 0.0)]
        return LinearExpression(linear_vars=[v for v, _ in pairs], linear_coefs=[c for _, c in pairs])

    starts, indices, values = (x.tolist() for x in (flat.matrix.indptr, flat.matrix.indices, flat.matrix.data))
    bodies = [linear(indices[a:b], values[a:b]) for a, b in pairwise(starts)]
    for term, features in flat.nonlinear:
        bodies[term.row] = bodies[term.row] + term.value(features.tolist(), z, FUNCTIONS)
    constraints = []
    for (component, key), body, sense, rhs in zip(
        _add(model, rows, pyo.Constraint), bodies, flat.sense, flat.rhs.tolist()
    ):
        component[key] = body == rhs if sense == EQUAL else body <= rhs if sense == AT_MOST else body >= rhs
        constraints.append(component[key])
    for number, sos in enumerate(flat.sos):
        members = [z[j] for j in sos.columns]
        rule = lambda _, members=members: (members, list(range(1, len(members) + 1)))  # noqa: E731
        model.add_component(f"sos_{number}", pyo.SOSConstraint(rule=rule, sos=sos.level))

    objective = linear(list(range(len(z))), (sign * flat.cost).tolist()) + sign * flat.offset
    if flat.quadratic is not None:
        terms = flat.quadratic.tocoo()
        objective += pyo.quicksum(sign * float(c) * z[i] * z[j] for i, j, c in zip(terms.row, terms.col, terms.data))
    [(component, _)] = _add(model, [Name("objective")], pyo.Objective)
    component.set_value(objective)
    component.sense = pyo.minimize if sign > 0 else pyo.maximize
    return model, z, constraints


def _installed(name: str) -> Any:
    with LoggingIntercept():  # Pyomo logs a page about an unknown name
        solver = pyo.SolverFactory(name)
        return solver if solver.available(exception_flag=False) else None


def _chosen(flat: Flat, solver: Any) -> Any:
    if isinstance(solver, str):
        if (found := _installed(solver) or _installed(solver.lower())) is None:
            raise SolverError(f"Pyomo cannot find the solver {solver!r}. Install it, or leave `solver` unset.")
        return found
    if solver is not None:
        if not hasattr(solver, "solve"):
            raise ModelError(f"`solver` must be a name or a Pyomo solver, not {solver!r}.")
        return solver
    curved = bool(flat.nonlinear) or flat.quadratic is not None
    if curved and not flat.integer.any() and not flat.sos:
        kind, names = "nonlinear", ["ipopt"]
    elif curved:
        kind, names = "mixed-integer and nonlinear", ["gurobi", "scip", "baron", "couenne", "bonmin"]
    else:
        kind, names = "one with an SOS set of unbounded variables", ["gurobi", "cplex", "scip", "cbc"]
    for name in names:
        if (found := _installed(name)) is not None:
            found.options.update(IPOPT_OPTIONS if name == "ipopt" else {})
            return found
    raise SolverError(f"The program is {kind}. Install one of {names}, or pass `solver=`.")


def solve(flat: Flat, solver: Any, seconds: float) -> Answer:
    with _ONE_AT_A_TIME:
        return _solve(flat, solver, seconds)


def _solve(flat: Flat, solver: Any, seconds: float) -> Answer:
    solver = _chosen(flat, solver)
    name = str(getattr(solver, "name", type(solver).__name__))
    if "ipopt" in name.lower() and (flat.integer.any() or flat.sos):
        raise SolverError("Ipopt would treat the program's integer variables as continuous. Use another solver.")
    columns, rows = ([Name(kind, i) for i in range(len(x))] for kind, x in (("z", flat.cost), ("row", flat.rhs)))
    model, z, constraints = model_of(flat, columns, rows)
    if flat.nonlinear or flat.quadratic is not None:
        margin = np.minimum(1.0, (flat.upper - flat.lower) / 2)  # off the bounds, logs and roots have slopes
        inside = np.clip(1.0, flat.lower + margin, flat.upper - margin)
        start = inside if flat.start is None else np.where(np.isnan(flat.start), inside, flat.start)
        for var, value in zip(z, start.tolist()):
            var.set_value(value, skip_validation=True)
    if not flat.integer.any() and not flat.sos:
        model.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    status = _run(solver, name, model, seconds)
    if status in ("infeasible", "unbounded") or (status == "time_limit" and all(v.stale for v in z)):
        return Answer(status)
    unused = np.clip(0.0, flat.lower, flat.upper)
    values = np.array([spare if var.value is None else var.value for var, spare in zip(z, unused)], dtype=float)
    duals = np.array([model.dual.get(c, 0.0) for c in constraints]) if len(getattr(model, "dual", ())) else None
    return Answer(status, values, duals)


def _run(solver: Any, name: str, model: Any, seconds: float) -> Status:
    options = getattr(solver, "options", {})
    settings: dict[str, Any] = {}
    before = dict(options)
    if np.isfinite(seconds) and "ipopt" in name.lower():
        settings["options"] = {"max_cpu_time": max(seconds, 0.01)}
    elif np.isfinite(seconds):
        settings["timelimit"] = max(1, int(seconds))
    try:
        with LoggingIntercept():
            if hasattr(solver, "set_instance") and hasattr(solver, "has_instance"):  # a persistent interface
                solver.set_instance(model)
            results = solver.solve(model, load_solutions=False, **settings)
            ended = results.solver.termination_condition
            if ended == Ended.maxIterations and "options" in settings:  # how Ipopt reports its clock
                return "time_limit"
            status = STATUS.get(ended)
            if status not in (None, "infeasible", "unbounded") and len(results.solution):
                model.solutions.load_from(results)
    except Exception as error:
        raise SolverError(f"The solver {name!r} failed: {error}. Check that it suits this kind of program.") from error
    finally:
        for key in set(options) - set(before):
            del options[key]
    if status is None:
        raise SolverError(
            f"The solver {name!r} stopped without an optimum ({ended}: {results.solver.message}). Check its "
            "options, and bound the variables away from where the program is undefined."
        )
    return status
