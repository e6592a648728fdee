"""Decisions far smaller than the rest, in a program with squares or cones.

A series a millionth the size of another adds 1e-12 to a sum of squares, which no interior-point method sees.
So the small decisions are chosen again, in their own units, with the others held where they are.
"""

from dataclasses import replace

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.program.entries import Triplets
from bpsp_opt.program.form import EQUAL, Form
from bpsp_opt.solvers.structure import Structure

APART = 1e3  # the ratio of sizes from which decisions are in different tiers


def faint(sizes: Array) -> Array:
    """`sizes` has NaN for a decision of unknown size."""
    return sizes * APART < np.nanmax(sizes, initial=0)


def faint_part(form: Form, structure: Structure, sizes: Array, x: Array) -> Form:
    """The program of the faint decisions and of the blocks that they reach, given the others' values in `x`."""
    (m, n), terms, squares = form.shape, form.matrix, form.quadratic
    free, held, reach = np.zeros(n, dtype=bool), np.zeros(n), np.full(n, np.inf)
    free[: len(x)], held[: len(x)], reach[: len(x)] = faint(sizes), np.where(faint(sizes), 0, x), APART * sizes
    pairs = Triplets.joined(squares, Triplets(squares.column, squares.row, squares.value))
    reached = np.concatenate(
        [
            [-1],
            structure.row_block[terms.row[free[terms.column]]],
            structure.column_block[pairs.row[free[pairs.column]]],
        ]
    )
    free[len(x) :] = np.isin(structure.column_block[len(x) :], reached)
    rhs, cost = form.rhs - terms.times(held, m), form.cost - pairs.times(-held, n)

    # A limit far out of their reach, such as a slack budget, would only set the solver's tolerance.
    live = terms.where(free[terms.column])
    is_far = -form.sense * rhs.base > np.bincount(live.row, np.abs(live.value.base) * reach[live.column], m)
    is_idle = (np.bincount(live.row, minlength=m) == 0) | (is_far & (structure.row_block < 0) & (form.sense != EQUAL))
    rows = np.isin(structure.row_block, reached) & (form.curved_rows | ~is_idle)
    return replace(form, rhs=rhs, cost=cost).part(np.flatnonzero(rows), np.flatnonzero(free), int(faint(sizes).sum()))
