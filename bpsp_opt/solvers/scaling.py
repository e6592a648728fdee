"""Units in which solvers' absolute tolerances make sense. Powers of two lose no digits."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import Form

COMFORTABLE = (0.0, 13.0)  # log2 of the typical right-hand side
TOLERABLE = (-4.0, 17.0)  # and of any uncertain one
WIDE = 12.0  # log2 of a coefficient that calls for equilibration


class Typical(NamedTuple):
    """One scenario's features, as a column; and each feature's usual size."""

    scenario: Array
    sizes: Array

    @classmethod
    def of(cls, features: Array) -> "Typical":
        sizes = np.median(np.abs(features[:, :: max(1, features.shape[1] // 31)]), axis=1)
        sizes[sizes == 0] = np.abs(features[sizes == 0, :256]).mean(axis=1)
        return cls(features[:, :1].copy(), sizes)


def _log_sizes(entries: Entries, typical: Array) -> Array:
    """NaN for a zero."""
    sizes = np.abs(entries.base) + abs(entries.slopes) @ typical
    return np.log2(np.where(sizes > 0, sizes, np.nan))


def _log_vertices(form: Form, typical: Array) -> Array:
    """For each column with a square and an uncertain cost, where the two balance; otherwise NaN."""
    diagonal, vertices = (
        form.quadratic.where(form.quadratic.row == form.quadratic.column),
        np.full(form.shape[1], np.nan),
    )
    vertices[diagonal.row] = _log_sizes(form.cost, typical)[diagonal.row] - _log_sizes(diagonal.value, typical)
    return np.where(form.cost.uncertain, vertices, np.nan)


def decision_sizes(form: Form, typical: Array) -> Array:
    """The size of the uncertain values that each decision is set against; NaN if there are none."""
    terms, sizes = form.matrix.where(form.rhs.uncertain[form.matrix.row]), _log_vertices(form, typical)
    np.fmax.at(sizes, terms.column, _log_sizes(form.rhs, typical)[terms.row] - _log_sizes(terms.value, typical))
    return 2 ** sizes[: form.decisions]


def _equilibrated(form: Form, typical: Array) -> tuple[Array, Array]:
    """Log scales that bring coefficients near 1. Decisions and integers keep the user's units."""
    (m, n), terms = form.shape, form.matrix
    rows: Array = np.zeros(m)
    columns, sizes = np.zeros(n), _log_sizes(terms.value, typical)
    if not (np.abs(sizes) > WIDE).any():
        return rows, columns
    # A big M says nothing of units.
    weight, sizes = np.where(form.binary[terms.column], 0.01, 1.0) * ~np.isnan(sizes), np.nan_to_num(sizes)
    free = ~form.integer & (np.arange(n) >= form.decisions)
    for _ in range(30):
        rows = np.bincount(terms.row, weight * (sizes + columns[terms.column]), m)
        rows /= np.maximum(np.bincount(terms.row, weight, m), 1e-9)
        columns = free * np.bincount(terms.column, weight * (rows[terms.row] - sizes), n)
        columns /= np.maximum(np.bincount(terms.column, weight, n), 1e-9)
    return np.rint(rows), np.rint(columns)


def _with_outliers(form: Form, sizes: Array, rows: Array, columns: Array) -> tuple[Array, Array]:
    """Uncertain rows far smaller or larger than the rest get units of their own, which their columns follow."""
    (m, n), terms = form.shape, form.matrix
    counts = form.integer & ~form.binary
    is_sized = form.rhs.uncertain & ~np.isnan(sizes) & (np.bincount(terms.row, counts[terms.column], m) == 0)
    shifts = np.where(is_sized, np.rint(sizes - rows - np.clip(sizes - rows, *TOLERABLE)), 0.0)
    if not shifts.any():
        return rows, columns
    seen = np.bincount(terms.column, is_sized[terms.row], n)
    following = ~form.integer * np.rint(np.bincount(terms.column, shifts[terms.row], n) / np.maximum(seen, 1))
    largest, moves = np.full(m, -np.inf), ~form.integer[terms.column]
    np.maximum.at(largest, terms.row[moves], following[terms.column[moves]])
    return rows + np.where(is_sized | np.isinf(largest), shifts, largest), columns + following


def _usual(sizes: Array, form: Form) -> float:
    """In a curved objective the largest series outweigh all others, so the units must suit those."""
    sizes = sizes[~np.isnan(sizes)]
    if not sizes.size:
        return np.nan
    return float(np.median(sizes if form.is_linear else sizes[sizes >= sizes.max() - WIDE]))


def scaled(form: Form, typical: Array) -> tuple[Form, Array, Array]:
    """The form with each row divided by its scale, and each column in multiples of its own."""
    m, n = form.shape
    if form.nonlinear:
        return form, np.ones(m), np.ones(n)
    # The rows of a cone can only be scaled all together.
    rows, columns = (np.zeros(m), np.zeros(n)) if form.cones else _equilibrated(form, typical)
    sizes = _log_sizes(form.rhs, typical) - rows
    size = _usual(sizes[form.rhs.uncertain], form)
    if np.isnan(size) and not form.cones:
        size = np.fmin(_usual(sizes, form), _usual(_log_vertices(form, typical) - columns, form))
    shift = np.nan_to_num(np.rint(size - np.clip(size, *COMFORTABLE)))
    if not form.integer.any() or shift <= -WIDE / 2:  # scaling down would let whole units slip through the tolerance
        rows, columns = rows + shift, columns + shift * ~form.integer
    if not form.cones:
        rows, columns = _with_outliers(form, _log_sizes(form.rhs, typical), rows, columns)
    if not rows.any() and not columns.any():
        return form, np.ones(m), np.ones(n)
    r, c, terms, squares = 2**rows, 2**columns, form.matrix, form.quadratic
    changed = replace(
        form,
        lower=form.lower / c,
        upper=form.upper / c,
        cost=form.cost.times(c),
        rhs=form.rhs.times(1 / r),
        matrix=Triplets(terms.row, terms.column, terms.value.times(c[terms.column] / r[terms.row])),
        quadratic=Triplets(squares.row, squares.column, squares.value.times(c[squares.row] * c[squares.column])),
    )
    return changed, r, c


def cost_unit(*costs: Array) -> float:
    """Dividing by this keeps costs clear of the dual tolerance, 1e-7, and of what counts as infinite."""
    sizes = np.abs(np.concatenate([np.ravel(cost) for cost in costs]))
    sizes = sizes[sizes > 1e-15 * sizes.max(initial=0)]
    return float(2 ** np.rint(np.log2(max(np.median(sizes), sizes.max() * 1e-7)))) if sizes.size else 1.0
