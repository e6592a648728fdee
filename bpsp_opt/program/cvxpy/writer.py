"""An instance as a CVXPY problem, with stacked constraints."""

from itertools import groupby
from typing import Any

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike

from bpsp_opt.arrays import Ints, Mask
from bpsp_opt.program.form import EQUAL, Cones, Name
from bpsp_opt.program.instance import Instance

LINEAR = (cp.constraints.Equality, cp.Zero, cp.constraints.Inequality, cp.NonNeg)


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


def problem_of(
    instance: Instance, z: cp.Expression, sign: float = 1.0, with_cone_duals: bool = False
) -> tuple[cp.Problem, list[tuple[Ints, ArrayLike, cp.Constraint]]]:
    """The problem, and (rows, the sign of their duals, constraint) for each linear constraint.

    CVXPY lays out the duals of each kind of cone in another way. With `with_cone_duals`, an equality ties
    each cone to its rows, and gives their duals.
    """
    linear: list[tuple[Ints, ArrayLike, cp.Constraint]] = []
    if (rows := np.flatnonzero(instance.sense == EQUAL)).size:
        linear.append((rows, -1.0, instance.matrix[rows] @ z == instance.rhs[rows]))
    if (rows := np.flatnonzero((instance.sense != EQUAL) & instance.plain_rows)).size:
        sense = instance.sense[rows]
        linear.append((rows, sense, cp.multiply(sense, instance.matrix[rows] @ z - instance.rhs[rows]) >= 0))
    constraints = []
    for cones in instance.cones:
        own = cones.rows.ravel()
        slack = instance.matrix[own] @ z - instance.rhs[own]
        if with_cone_duals:
            entries, slack = slack, cp.Variable(len(own))
            linear.append((own, -1.0, entries == slack))
        constraints += _in_cones(cones, slack)
    constraints = [*(constraint for _, _, constraint in linear), *constraints]
    if (columns := np.flatnonzero(np.isfinite(instance.lower))).size:
        constraints.append(z[columns] >= instance.lower[columns])
    if (columns := np.flatnonzero(np.isfinite(instance.upper))).size:
        constraints.append(z[columns] <= instance.upper[columns])
    loss = instance.cost @ z + instance.offset
    if instance.quadratic is not None:
        loss += cp.quad_form(z, instance.quadratic, assume_PSD=True)
    return cp.Problem(cp.Minimize(loss) if sign > 0 else cp.Maximize(-loss), constraints), linear


def vector_of(integer: Mask, name: str | None = None) -> Any:
    marks = bool(integer[0]) if integer.all() == integer.any() else [(j,) for j in np.flatnonzero(integer)]
    return cp.Variable(len(integer), name=name, integer=marks)


def named_problem(instance: Instance, decide: list[Any], columns: list[Name], sign: float) -> Any:
    """In the user's own decision variables, with one vector per recourse variable: scenario by scenario."""
    decided = sum(variable.size for variable in decide)
    later = sorted(range(decided, len(columns)), key=lambda j: columns[j].component)
    parts = [cp.vec(variable, order="F") for variable in decide]
    for name, own in groupby(later, key=lambda j: columns[j].component):
        parts.append(vector_of(instance.integer[list(own)], name))
    return problem_of(instance, cp.hstack(parts)[np.argsort([*range(decided), *later])], sign)[0]
