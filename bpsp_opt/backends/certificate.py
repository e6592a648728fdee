"""Checks of a solver's point and duals that take nothing on its word."""

import numpy as np

from bpsp_opt.arrays import Floats, Mask, quietly
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.instance import Instance, violation
from bpsp_opt.reformulate.units import FEASIBILITY, TYPICAL_SIZE

ROUNDING = 1e-14  # of a sum, as a share of its terms
DROPPED = 1e-9  # solvers take a smaller coefficient for zero
DUAL_FEASIBILITY = 1e-6  # of a reduced cost, as a share of its own terms


@quietly
def broken_rows(instance: Instance, z: Floats, tolerance: float = FEASIBILITY) -> Mask:
    """The rows outside cones that `z` misses by more than that share of their continuous terms, or of 1.

    Integer terms are exact, so a big M earns a row no slack.
    """
    left, sizes = instance.matrix @ z, abs(instance.matrix)
    activity = sizes @ np.where(instance.integer | (instance.lower == instance.upper), 0, np.abs(z))
    for term, features in instance.nonlinear:
        value = term.value(features, z)
        left[term.row] += value
        activity[term.row] += abs(value)
    allowed = tolerance * (1 + activity / TYPICAL_SIZE) + ROUNDING * (sizes @ np.abs(z))
    return instance.plain_rows & ~(violation(instance.sense, left - instance.rhs) <= allowed)


def _with_right_signs(instance: Instance, duals: Floats) -> Floats:
    is_wrong = instance.plain_rows & (instance.sense != EQUAL) & (instance.sense * duals < 0)
    return np.where(is_wrong, 0.0, duals)


def _gains(instance: Instance, z: Floats, duals: Floats) -> tuple[Floats, Floats]:
    """Each column's reduced cost, and how far it could move the way that this cost points."""
    reduced = instance.gradient(z) - instance.matrix.T @ duals
    room = np.where(reduced > 0, z - instance.lower, instance.upper - z)
    # No solver's reduced costs are exactly zero, so a column is taken to move by no more than its own size.
    return np.abs(reduced), np.minimum(room, np.maximum(np.abs(z), TYPICAL_SIZE))


def dual_bound(instance: Instance, z: Floats, duals: Floats) -> float:
    """The Lagrangian bound of a convex, continuous instance. `z` need not be feasible."""
    duals = _with_right_signs(instance, duals)
    reduced, room = _gains(instance, z, duals)
    return instance.objective(z) - float(duals @ (instance.matrix @ z - instance.rhs) + reduced @ room)


def ignores_a_cost(instance: Instance, z: Floats, duals: Floats) -> bool:
    """Whether some column's cost, or its coefficient in a priced row, was too small for the solver to act on."""
    reduced, room = _gains(instance, z, duals)
    own_terms = np.abs(instance.cost) + abs(instance.matrix).T @ np.abs(duals)
    matters, sizes = instance.cost != 0, np.abs(instance.matrix.data)
    matters[instance.matrix.indices[(sizes > 0) & (sizes < DROPPED)]] = True
    return bool((matters & (room > FEASIBILITY) & (reduced > DUAL_FEASIBILITY * own_terms)).any())
