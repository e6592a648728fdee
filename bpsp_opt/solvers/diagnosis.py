"""Why a program, or a decision in some scenario, is infeasible or unbounded."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array
from bpsp_opt.errors import SolverError, listing
from bpsp_opt.program.form import EQUAL, Form
from bpsp_opt.solvers import highs
from bpsp_opt.solvers.samples import FEASIBILITY
from bpsp_opt.solvers.tiling import Tiling


def conflict(form: Form, features: Array, x: Array = None) -> list[str]:
    """The linear constraints that stand in each other's way in these scenarios, for decision `x` or for any.

    They are the rows with a price in the least total violation.
    """
    if (crossed := np.flatnonzero(form.lower > form.upper)).size:
        return [f"the bounds of {form.column_names[j]}" for j in crossed]
    form = replace(form, sos=[]).part(np.flatnonzero(~form.curved_rows), np.arange(form.shape[1]))
    m, n = form.shape
    flat = Tiling(form, np.ones(m, dtype=bool), np.arange(n) >= form.decisions, features).flat
    if x is not None:
        flat.lower[: len(x)] = flat.upper[: len(x)] = x
    slack = sparse.eye_array(len(flat.rhs))
    elastic = replace(
        flat.with_columns(2 * len(flat.rhs), 0, np.inf, 1.0), matrix=sparse.hstack([flat.matrix, slack, -slack])
    )
    for integer in (np.zeros_like(elastic.integer), elastic.integer):
        answer = highs.solve(replace(elastic, integer=integer), 10.0, 1e-2)
        if answer.z is not None and answer.z @ elastic.cost > FEASIBILITY / 10:
            prices = answer.z[len(flat.cost) :].reshape(2, -1).sum(axis=0) if answer.duals is None else answer.duals
            return list(dict.fromkeys(str(form.row_names[i % m]) for i in np.flatnonzero(np.abs(prices) > 1e-9)))
    return []


def in_words(names: list[str]) -> str:
    return f"The constraints in conflict: {listing(names, 10)}." if names else "Its curved constraints conflict."


def broken_by(form: Form, x: Array) -> str | None:
    """The first bound, integrality or certain row of decisions alone that `x` breaks."""
    own, terms = np.arange(form.decisions), form.matrix
    slack = FEASIBILITY * (1 + np.abs(x))
    if (outside := np.flatnonzero((x < form.lower[own] - slack) | (x > form.upper[own] + slack))).size:
        return f"the bounds of {form.column_names[outside[0]]}"
    if (fractional := np.flatnonzero(form.integer[own] & (np.abs(x - np.rint(x)) > 1e-5))).size:
        return f"the integrality of {form.column_names[fractional[0]]}"
    elsewhere = terms.value.uncertain | (terms.column >= form.decisions)
    skipped = form.rhs.uncertain | form.curved_rows | (np.bincount(terms.row, elsewhere, form.shape[0]) > 0)
    matrix = terms.matrix(form.shape)[:, own]
    excess = matrix @ x - form.rhs.base
    excess = np.where(form.sense == EQUAL, np.abs(excess), -form.sense * excess)
    broken = np.flatnonzero(~skipped & (excess > FEASIBILITY + abs(matrix) @ slack))
    return f"the constraint {form.row_names[broken[0]]}" if broken.size else None


def unbounded() -> SolverError:
    return SolverError(
        "The program is unbounded: its objective improves without limit. Look for a variable with no bound, "
        "a cost of the wrong sign (an uncertain one may be, in some scenarios), or the wrong sense."
    )
