"""The bounds on columns that a form's certain linear rows imply."""

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.program.form import AT_LEAST, AT_MOST, Form

PASSES = 3  # each carries a bound across one more row


def implied_bounds(form: Form) -> tuple[Floats, Floats]:
    """Lower and upper bounds, tightened by what each row leaves for a column when the others take least."""
    terms, rows = form.matrix, form.shape[0]
    is_usable = form.certain_linear_rows[terms.row] & (terms.value.base != 0)
    # Each row is written as a . z <= b, and an equality twice.
    at_most = np.flatnonzero(is_usable & (form.sense[terms.row] != AT_LEAST))
    at_least = np.flatnonzero(is_usable & (form.sense[terms.row] != AT_MOST))
    row = np.append(terms.row[at_most], rows + terms.row[at_least])
    column = np.append(terms.column[at_most], terms.column[at_least])
    a = np.append(terms.value.base[at_most], -terms.value.base[at_least])
    b = np.append(form.rhs.base, -form.rhs.base)[row]

    lower, upper = form.lower.copy(), form.upper.copy()
    for _ in range(PASSES if len(row) else 0):
        least = a * np.where(a > 0, lower[column], upper[column])
        is_infinite = np.isinf(least)
        least[is_infinite] = 0
        others = np.bincount(row, least)[row] - least
        is_known = np.bincount(row, is_infinite)[row] == is_infinite
        limit = (b - others) / a
        np.minimum.at(upper, column[is_known & (a > 0)], limit[is_known & (a > 0)])
        np.maximum.at(lower, column[is_known & (a < 0)], limit[is_known & (a < 0)])
    return lower, upper
