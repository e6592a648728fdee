"""Continuous programs with cones or convex squares, on Clarabel."""

from itertools import product
from typing import Any

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.backends.answer import Answer, Ending
from bpsp_opt.errors import SolverError
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Cones
from bpsp_opt.program.instance import Instance
from bpsp_opt.reformulate.units import TYPICAL_SIZE

ENDINGS: dict[str, Ending] = {
    "Solved": "converged",
    "AlmostSolved": "converged",  # its duals show how nearly
    "PrimalInfeasible": "infeasible",
    "AlmostPrimalInfeasible": "infeasible",
    "DualInfeasible": "unbounded",
    "AlmostDualInfeasible": "unbounded",
    "MaxTime": "time_limit",
}
TIGHT = {
    "tol_gap_rel": 1e-10,
    "tol_gap_abs": 1e-10,
    "reduced_tol_gap_rel": 1e-7,
    "reduced_tol_feas": 1e-7,
    "tol_infeas_rel": 1e-13,  # or large numbers pass for a certificate
    "reduced_tol_infeas_rel": 1e-10,
}
CAUTIOUS = {"max_step_fraction": 0.8, "max_iter": 500}  # exponential cones often stall at full steps
ATTEMPTS: list[dict[str, Any]] = [TIGHT, CAUTIOUS, CAUTIOUS | {"equilibrate_enable": False}]
# Clarabel's tolerances grow with the largest right-hand side, so a slack limit above this is scaled down to it.
LARGEST_LIMIT = 64 * TYPICAL_SIZE


def _cone(cones: Cones) -> Any:
    import clarabel

    return {
        "soc": lambda: clarabel.SecondOrderConeT(cones.rows.shape[1]),
        "psd": lambda: clarabel.PSDTriangleConeT(cones.parameter),
        "exp": clarabel.ExponentialConeT,
        "power": lambda: clarabel.PowerConeT(cones.parameter),
        "genpower": lambda: clarabel.GenPowerConeT(list(cones.parameter), 1),
    }[cones.kind]()


def _with_bounds_as_rows(instance: Instance) -> Instance:
    is_fixed = instance.lower == instance.upper
    low = np.flatnonzero(np.isfinite(instance.lower))
    high = np.flatnonzero(np.isfinite(instance.upper) & ~is_fixed)
    return instance.with_rows(
        sparse.eye_array(len(instance.cost), format="csr")[np.append(low, high)],
        np.append(np.where(is_fixed[low], EQUAL, AT_LEAST), np.full(len(high), AT_MOST)),
        np.append(instance.lower[low], instance.upper[high]),
    )


def solve(instance: Instance) -> Answer:
    import clarabel

    whole, n = _with_bounds_as_rows(instance), len(instance.cost)
    is_equality = whole.sense == EQUAL
    is_inequality = whole.plain_rows & ~is_equality
    order = np.concatenate(
        [np.flatnonzero(is_equality), np.flatnonzero(is_inequality), *(cones.rows.ravel() for cones in whole.cones)]
    )
    kinds = [clarabel.ZeroConeT(is_equality.sum()), clarabel.NonnegativeConeT(is_inequality.sum())]
    for cones in whole.cones:
        kinds += [_cone(cones)] * len(cones.rows)
    signs = np.where(is_equality, -1.0, -whole.sense)  # Clarabel wants b - A z in the cone
    factors = (signs / np.maximum(1, is_inequality * signs * whole.rhs / LARGEST_LIMIT))[order]
    matrix = sparse.csc_array(sparse.diags_array(factors) @ whole.matrix[order])
    squares = sparse.csc_array((n, n)) if whole.quadratic is None else sparse.triu(2 * whole.quadratic, format="csc")

    # Costs far above the usual one can stall it. In the largest one's unit, the smallest are found later.
    largest = max(np.abs(whole.cost).max(initial=1.0), np.abs(squares.data).max(initial=1.0))
    for attempt, unit in product(ATTEMPTS, dict.fromkeys([1.0, largest])):
        settings = clarabel.DefaultSettings()
        for name, value in {"verbose": False, "time_limit": clock.seconds_left(), **attempt}.items():
            setattr(settings, name, value)
        objective = (squares, whole.cost) if unit == 1 else (squares / unit, whole.cost / unit)
        found = clarabel.DefaultSolver(*objective, matrix, factors * whole.rhs[order], kinds, settings).solve()
        ending = ENDINGS.get(str(found.status))
        if ending == "converged":
            duals = np.zeros(len(whole.rhs))
            duals[order] = -unit * factors * np.array(found.z)
            return Answer(ending, np.array(found.x), duals[: len(instance.rhs)])
        if ending is not None:
            return Answer(ending)
    raise SolverError(
        f"Clarabel failed ({found.status}). Look for numbers of wildly different sizes within one constraint, "
        "or pass another `solver`."
    )
