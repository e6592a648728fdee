"""Rows that may be missed at a price."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import Form, Name
from bpsp_opt.program.instance import Instance


def _slacks(rows: Ints, first: int) -> tuple[Ints, Ints, ArrayLike]:
    """The entries of two new columns for each row: one that adds to it, and one that takes away."""
    return np.tile(rows, 2), first + np.arange(2 * len(rows)), np.repeat([1.0, -1.0], len(rows))


def least_violation(form: Form) -> Form:
    """The form whose value is the least total violation of this one's rows. Its last columns are the slacks."""
    m, n = form.shape
    form = form.with_columns([Name("slack")] * 2 * m, 0, np.inf)
    form = form.with_terms(Triplets.certain(*_slacks(np.arange(m), n), form.features))
    return replace(without_costs(form), cost=Entries.certain(np.repeat([0.0, 1.0], [n, 2 * m]), form.features))


def without_costs(form: Form) -> Form:
    return replace(
        form,
        cost=Entries.certain(np.zeros(form.shape[1]), form.features),
        offset=Entries.certain([0.0], form.features),
        quadratic=form.quadratic.where(np.zeros(len(form.quadratic), dtype=bool)),
    )


def with_penalties(instance: Instance, rows: Ints, adding: Floats, taking: Floats) -> Instance:
    """With slack either way in those rows, at these prices for adding to a row and for taking from it."""
    row, column, value = _slacks(rows, len(instance.cost))
    instance = instance.with_columns(2 * len(rows), 0, np.inf, np.append(adding, taking))
    return replace(instance, matrix=instance.matrix + sparse.csr_array((value, (row, column)), instance.matrix.shape))
