"""What a decision breaks, and which constraints stand in each other's way."""

from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats
from bpsp_opt.backends import certificate
from bpsp_opt.backends.answer import Effort
from bpsp_opt.errors import listing
from bpsp_opt.program.form import Form
from bpsp_opt.program.structure import Structure
from bpsp_opt.program.tiling import Tiling
from bpsp_opt.recourse.program import Program
from bpsp_opt.recourse.tiled import with_decision
from bpsp_opt.reformulate.elastic import least_violation
from bpsp_opt.reformulate.units import FEASIBILITY, TYPICAL_SIZE

WHOLE = 1e-5  # how far from an integer a user's own decision may be written
ROUGH = Effort(gap=1e-2, needs_every_column=False)
CONFLICT_SECONDS = 10.0  # an error message is not worth a long search
PRICED = 1e-9


def broken_by(program: Program, x: Floats) -> str | None:
    """The first thing that a decision breaks, whatever the scenario."""
    form, x = program.form, program.to_scaled(x)
    own = np.arange(form.decisions)
    whole = np.where(form.integer[own], np.rint(x), x)
    if (fractional := np.flatnonzero(np.abs(x - whole) > WHOLE)).size:
        return f"the integrality of {form.column_names[fractional[0]]}"
    slack = FEASIBILITY * (1 + ~form.integer[own] * np.abs(x) / TYPICAL_SIZE)
    if (outside := np.flatnonzero((whole < form.lower[own] - slack) | (whole > form.upper[own] + slack))).size:
        return f"the bounds of {form.column_names[outside[0]]}"

    rows = np.flatnonzero(form.certain_linear_rows & ~form.rows_with_recourse)
    if rows.size:
        instance = Tiling.of_recourse(replace(form, sos=[]).part(rows, own), program.typical.scenario).instance
        if (broken := rows[certificate.broken_rows(instance, whole)]).size:
            return f"the constraint {form.row_names[broken[0]]}"
    has_more = len(program.structure.shared_rows) > len(rows) or form.sos
    if has_more and program.evaluator.shared.solve(whole, program.typical.scenario)[0][0] == np.inf:
        return "a constraint that has nothing uncertain"
    return None


def conflict(program: Program, features: Floats, x: Floats | None = None) -> list[str]:
    """The linear constraints in conflict in these scenarios, for decision `x` or for any."""
    return _priced_rows(program, program.form, features, None if x is None else program.to_scaled(x))


def shared_conflict(program: Program) -> list[str] | None:
    """The constraints in conflict, if those with nothing uncertain are infeasible on their own."""
    shared, features = program.structure.first_stage(), program.typical.scenario
    instance = Tiling.of_blocks(Structure(shared), features).instance
    is_infeasible = program.backend.solve(instance, ROUGH).ending == "infeasible"
    return _priced_rows(program, shared, features, None) if is_infeasible else None


def in_words(names: list[str]) -> str:
    return f"The constraints in conflict: {listing(names, 10)}." if names else "Its curved constraints conflict."


def _priced_rows(program: Program, form: Form, features: Floats, x: Floats | None) -> list[str]:
    """The rows that have a price when the total violation is least."""
    if (crossed := np.flatnonzero(form.lower > form.upper)).size:
        return [f"the bounds of {form.column_names[j]}" for j in crossed]
    form = replace(form, sos=[]).part(np.flatnonzero(~form.curved_rows), np.arange(form.shape[1]))
    m, n = form.shape
    tiling = Tiling.of_recourse(least_violation(form), features)
    elastic = tiling.weighted(np.ones(features.shape[1]))
    elastic = elastic if x is None else with_decision(elastic, x)
    for instance in (elastic.relaxed(), elastic):
        with clock.overtime(), clock.limit(CONFLICT_SECONDS):
            answer = replace(program.backend, solver=None).solve(instance, ROUGH)
        if answer.z is not None and instance.objective(answer.z) > FEASIBILITY / 10:
            slacks = tiling.by_scenario(answer.z)[n:].reshape(2, m, -1).sum(axis=0).T.ravel()
            prices = slacks if answer.duals is None else answer.duals
            return list(dict.fromkeys(str(form.row_names[i % m]) for i in np.flatnonzero(np.abs(prices) > PRICED)))
    return []
