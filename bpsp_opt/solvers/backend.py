"""A flat program goes to the solver that suits it, in costs of a size that solvers resolve."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bpsp_opt.program.flat import Answer, Flat
from bpsp_opt.solvers import conic, highs
from bpsp_opt.solvers.samples import Settings
from bpsp_opt.solvers.scaling import cost_unit

SIMPLEX_ROWS = 2000
Native = Callable[[Flat, Any, float], Answer]  # solves through the user's modelling language


def is_ours(solver: Any) -> bool:
    """Whether the library's own routes, which run on HiGHS, honour this choice for a linear program."""
    return solver is None or (isinstance(solver, str) and solver.lower() == "highs")


def solve(flat: Flat, settings: Settings, native: Native, **highs_options: Any) -> Answer:
    answer = _solve(flat, settings, native, highs_options)
    if answer.status == "unbounded":  # solvers often mean "or infeasible"
        feasibility = _solve(replace(flat, cost=0 * flat.cost, quadratic=None), settings, native, highs_options)
        return feasibility if feasibility.status == "infeasible" else answer
    return answer


def _solve(flat: Flat, settings: Settings, native: Native, highs_options: dict[str, Any]) -> Answer:
    if (flat.lower > flat.upper).any():
        return Answer("infeasible")
    squares = flat.quadratic
    unit = cost_unit(flat.cost) if squares is None else cost_unit(flat.cost, squares.data)
    flat = replace(flat, cost=flat.cost / unit, offset=0.0, quadratic=None if squares is None else squares / unit)
    is_convex = not flat.nonlinear and (squares is None or conic.square_root(squares) is not None)
    is_interior = is_convex and settings.solver is None and not flat.integer.any() and not flat.sos
    if (
        flat.is_linear
        and is_ours(settings.solver)
        and not (is_interior and flat.is_coupled and len(flat.rhs) > SIMPLEX_ROWS)
    ):
        answer = highs.solve(flat, settings.seconds, settings.gap, settings.proves, **highs_options)
    elif is_interior:
        answer = conic.solve(flat, settings.seconds)
    else:
        answer = native(flat, settings.solver, settings.seconds)
        if answer.status in ("optimal", "local"):
            answer = replace(answer, status="optimal" if is_convex else "local")
    if answer.z is None:
        return answer
    z = np.clip(np.where(flat.integer, np.rint(answer.z), answer.z), flat.lower, flat.upper)
    return Answer(answer.status, z, None if answer.duals is None else answer.duals * unit, answer.gap * unit)
