"""A flat program as a CVXPY problem, with stacked constraints, and its solution by a CVXPY solver."""

import threading
import warnings
from itertools import groupby
from typing import Any

import cvxpy as cp
import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError, SolverError
from bpsp_opt.program.flat import Answer, Flat, Status
from bpsp_opt.program.form import EQUAL, Cones, Name

LINEAR = (cp.constraints.Equality, cp.Zero, cp.constraints.Inequality, cp.NonNeg)
STATUS: dict[str, Status] = {
    cp.OPTIMAL: "optimal",
    cp.OPTIMAL_INACCURATE: "optimal",
    cp.INFEASIBLE: "infeasible",
    cp.INFEASIBLE_INACCURATE: "infeasible",
    cp.UNBOUNDED: "unbounded",
    cp.UNBOUNDED_INACCURATE: "unbounded",
    "infeasible_or_unbounded": "unbounded",
}
_ONE_AT_A_TIME = threading.RLock()  # warning filters belong to the whole process
TIME_OPTIONS = {
    **dict.fromkeys(("CLARABEL", "HIGHS", "OSQP"), "time_limit"),
    **{"SCS": "time_limit_secs", "GUROBI": "TimeLimit", "CBC": "maximumSeconds", "COPT": "TimeLimit"},
}


def _in_cones(cones: Cones, slack: Any) -> list[Any]:
    count, size = cones.rows.shape
    table = cp.reshape(slack, (count, size), order="C")
    if cones.kind == "soc":
        return [cp.SOC(table[:, 0], table[:, 1:], axis=1)]
    if cones.kind == "exp":
        return [cp.ExpCone(table[:, 0], table[:, 1], table[:, 2])]
    if cones.kind == "power":
        return [cp.PowCone3D(table[:, 0], table[:, 1], table[:, 2], cones.parameter)]
    if cones.kind == "genpower":
        return [cp.PowConeND(table[:, :-1].T, table[:, -1], np.tile(cones.parameter, (count, 1)).T, axis=0)]
    side = cones.parameter
    slot = np.zeros((side, side), dtype=int)
    slot[np.tril_indices(side)] = np.arange(size)
    scale = np.where(np.eye(side), 1, np.sqrt(0.5)).ravel()
    full = cp.multiply(table[:, np.maximum(slot, slot.T).ravel()], np.tile(scale, (count, 1)))
    return [cp.reshape(full[i], (side, side), order="C") >> 0 for i in range(count)]


def _problem(flat: Flat, z: Any, sign: float = 1.0) -> tuple[Any, list[tuple[Array, Array, Any]]]:
    """The problem, and (rows, the sign of their duals, constraint) for its linear rows."""
    linear = []
    if (rows := np.flatnonzero(flat.sense == EQUAL)).size:
        linear.append((rows, -1.0, flat.matrix[rows] @ z == flat.rhs[rows]))
    if (rows := np.flatnonzero((flat.sense != EQUAL) & flat.plain_rows)).size:
        sense = flat.sense[rows]
        linear.append((rows, sense, cp.multiply(sense, flat.matrix[rows] @ z - flat.rhs[rows]) >= 0))
    constraints = [constraint for _, _, constraint in linear]
    if (columns := np.flatnonzero(np.isfinite(flat.lower))).size:
        constraints.append(z[columns] >= flat.lower[columns])
    if (columns := np.flatnonzero(np.isfinite(flat.upper))).size:
        constraints.append(z[columns] <= flat.upper[columns])
    for cones in flat.cones:
        rows = cones.rows.ravel()
        constraints += _in_cones(cones, flat.matrix[rows] @ z - flat.rhs[rows])
    loss = flat.cost @ z + flat.offset
    if flat.quadratic is not None:
        loss += cp.quad_form(z, flat.quadratic, assume_PSD=True)
    return cp.Problem(cp.Minimize(loss) if sign > 0 else cp.Maximize(-loss), constraints), linear


def _variable(integer: Array, name: str | None = None) -> Any:
    marks = bool(integer[0]) if integer.all() == integer.any() else [(j,) for j in np.flatnonzero(integer)]
    return cp.Variable(len(integer), name=name, integer=marks)


def named_problem(flat: Flat, decide: list[Any], columns: list[Name], sign: float) -> Any:
    """In the user's own decision variables, with one vector per recourse variable: scenario by scenario."""
    decided = sum(variable.size for variable in decide)
    later = sorted(range(decided, len(columns)), key=lambda j: columns[j].component)
    parts = [cp.vec(variable, order="F") for variable in decide]
    for name, own in groupby(later, key=lambda j: columns[j].component):
        parts.append(_variable(flat.integer[list(own)], name))
    return _problem(flat, cp.hstack(parts)[np.argsort([*range(decided), *later])], sign)[0]


def solve(flat: Flat, solver: Any, seconds: float) -> Answer:
    """`solver` is a name, a CVXPY solver object, or either in a pair with its options."""
    solver, options = solver if isinstance(solver, tuple) and len(solver) == 2 else (solver, {})
    if not (solver is None or isinstance(solver, str) or hasattr(solver, "solve_via_data")):
        raise ModelError(f"A CVXPY program needs a CVXPY solver: a name, or (name, options); not {solver!r}.")
    if np.isfinite(seconds) and str(solver).upper() in TIME_OPTIONS:
        options = {TIME_OPTIONS[str(solver).upper()]: max(seconds, 0.01), **options}
    z = _variable(flat.integer)
    problem, linear = _problem(flat, z)
    try:
        with _ONE_AT_A_TIME, warnings.catch_warnings(action="ignore", category=UserWarning):  # the status says the same
            problem.solve(solver=solver, **options)
    except Exception as error:
        raise SolverError(
            f"CVXPY could not solve the program with {solver or 'any installed solver'}: {error} Installed: "
            f"{cp.installed_solvers()}. Integers with cones or squares need one such as SCIP or Gurobi."
        ) from error
    status = "time_limit" if problem.status == cp.USER_LIMIT and np.isfinite(seconds) else STATUS.get(problem.status)
    if status is None:
        raise SolverError(f"The solver {solver!r} stopped without an optimum ({problem.status}). Check its options.")
    if z.value is None or (status == "time_limit" and not flat.integer.any()):
        return Answer(status)
    duals = None
    if all(constraint.dual_value is not None for _, _, constraint in linear):
        duals = np.zeros(len(flat.rhs))
        for rows, signs, constraint in linear:
            duals[rows] = signs * constraint.dual_value
    return Answer(status, z.value, duals)
