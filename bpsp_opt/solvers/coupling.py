"""Rows that hold on average. They tie scenarios together, so both solving and evaluating are joint."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array
from bpsp_opt.errors import SolverError
from bpsp_opt.program.flat import Answer, Flat
from bpsp_opt.solvers.samples import Average
from bpsp_opt.solvers.tiling import Tiling

PENALTY = 1e4  # for missing a row, in multiples of the dearest recourse


@dataclass(frozen=True)
class Coupling:
    """The form's `rows` hold under the weights of `average`."""

    rows: Array
    average: Average


def averaging(tiling: Tiling, rows: Array, weights: Array) -> sparse.csr_array:
    """The matrix that takes each row's weighted mean over its copies."""
    copies = tiling.rows.of(rows)
    entries = np.tile(weights, len(rows)), (np.repeat(np.arange(len(rows)), len(weights)), copies.ravel())
    return sparse.csr_array(entries, (len(rows), tiling.rows.total))


def coupled(flat: Flat, tiling: Tiling, rows: Array, weights: Array) -> Flat:
    """With the copies of those rows emptied, and their means added at the end. Other rows keep their places."""
    means, keep = averaging(tiling, rows, weights * len(weights)), np.ones(len(flat.rhs))  # weights near 1
    keep[tiling.rows.of(rows)] = 0
    emptied = sparse.csr_array(sparse.diags_array(keep) @ flat.matrix)
    emptied.eliminate_zeros()
    rest = replace(flat, matrix=emptied, rhs=flat.rhs * keep - flat.sense * (1 - keep), is_coupled=True)
    return rest.with_rows(means @ flat.matrix, tiling.form.sense[rows], means @ flat.rhs)


def nearest(flat: Flat, count: int, solve: Callable[[Flat], Answer]) -> Array:
    """The optimum; or, if the last `count` rows cannot hold, the best among those that miss them least."""
    slack = sparse.eye_array(len(flat.rhs), count, k=count - len(flat.rhs))
    sizes = abs(flat.matrix[-count:]).max(axis=1).toarray()
    price = PENALTY * (np.abs(flat.cost[flat.lower < flat.upper]).max(initial=0) or 1.0) / np.where(sizes > 0, sizes, 1)
    elastic = flat.with_columns(2 * count, 0, np.inf, np.tile(price, 2))
    answer = solve(replace(elastic, matrix=sparse.hstack([flat.matrix, slack, -slack], format="csr")))
    if answer.z is None:
        raise SolverError("The constraints that hold on average could not be evaluated. Check the decision.")
    return answer.z[: len(flat.cost)]
