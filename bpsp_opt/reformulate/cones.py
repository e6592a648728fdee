"""The rescalings that leave a cone as it is.

The rows of a cone cannot each have any unit. But most cones allow more than one common factor, and they
need that freedom: in t x 1 >= x^2, an x near 1e6 puts twelve orders of magnitude between t and the 1.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Sparse
from bpsp_opt.program.form import Cones, Form

ROTATED = "rotated"  # rows u, v and w with u x v >= |w|^2


@dataclass(frozen=True)
class Balance:
    """The rows in each line of `products` share a unit: the geometric mean of those of the line's `factors`."""

    factors: Ints
    exponents: Floats  # one for each column of `factors`, with a sum of 1
    products: Ints


def balance(cones: Cones) -> Balance | None:
    """For the kinds of cone that bound some rows by a product of others."""
    rows, halves = cones.rows, np.full(2, 0.5)
    if cones.kind == ROTATED:
        return Balance(rows[:, :2], halves, rows[:, 2:])
    if cones.kind == "power":
        return Balance(rows[:, :2], np.array([cones.parameter, 1 - cones.parameter]), rows[:, 2:])
    if cones.kind == "genpower":
        return Balance(rows[:, :-1], np.array(cones.parameter), rows[:, -1:])
    if cones.kind == "psd" and cones.parameter > 1:  # D X D is semidefinite with X, for any diagonal D
        i, j = np.tril_indices(cones.parameter)
        diagonal = rows[:, i == j]
        factors = np.stack([diagonal[:, i[i != j]], diagonal[:, j[i != j]]], axis=-1)
        return Balance(factors.reshape(-1, 2), halves, rows[:, i != j].reshape(-1, 1))
    return None


def in_product_form(form: Form) -> Form:
    """With every cone |(u - v, 2 w)| <= u + v, which is how CVXPY writes a product, as u x v >= |w|^2."""
    kept, rotated = [], []
    terms = form.matrix
    pattern = terms.matrix(form.shape, np.ones(len(terms))) if form.cones else None
    for cones in form.cones:
        is_rotated = np.zeros(len(cones.rows), dtype=bool)
        if cones.kind == "soc" and cones.rows.shape[1] > 2 and pattern is not None:
            first, second = pattern[cones.rows[:, 0]], pattern[cones.rows[:, 1]]
            is_rotated = (abs(first - second).sum(axis=1) == 0) & (first.sum(axis=1) > 0)
        kept += [cones._replace(rows=cones.rows[~is_rotated])] * bool((~is_rotated).any())
        rotated += [Cones(ROTATED, cones.rows[is_rotated])] * bool(is_rotated.any())
    if not rotated:
        return form
    return replace(mixed(form, _sum_and_difference(rotated, form.shape[0])), cones=kept + rotated)


def in_standard_form(form: Form) -> Form:
    """The inverse of `in_product_form`."""
    rotated = [cones for cones in form.cones if cones.kind == ROTATED]
    if not rotated:
        return form
    cones = [own._replace(kind="soc") if own.kind == ROTATED else own for own in form.cones]
    return replace(mixed(form, _sum_and_difference(rotated, form.shape[0], 0.5)), cones=cones)


def _sum_and_difference(rotated: list[Cones], count: int, factor: float = 1.0) -> Sparse:
    """The matrix that replaces each cone's first two rows by `factor` times their sum and their difference."""
    first, second = (np.concatenate([cones.rows[:, k] for cones in rotated]) for k in (0, 1))
    diagonal = np.ones(count)
    diagonal[first], diagonal[second] = factor, -factor
    pairs = np.append(first, second), np.append(second, first)
    return sparse.diags_array(diagonal) + sparse.csr_array((np.full(2 * len(first), factor), pairs), (count, count))


def exponential_shifts(form: Form, row_units: Floats) -> Sparse:
    """What keeps y exp(x / y) <= z true when z has another unit than x and y: a multiple of y, added to x."""
    rows = np.concatenate([np.zeros((0, 3), dtype=int), *(c.rows for c in form.cones if c.kind == "exp")])
    x, y, z = rows.T
    shifts = sparse.csr_array((np.log(row_units[y] / row_units[z]), (x, y)), (len(row_units),) * 2)
    return sparse.eye_array(len(row_units)) + shifts


def mixed(form: Form, mixing: Sparse) -> Form:
    """With its rows replaced by these combinations of them."""
    return replace(form, matrix=form.matrix.with_rows_mixed(mixing), rhs=form.rhs.mapped(mixing))
