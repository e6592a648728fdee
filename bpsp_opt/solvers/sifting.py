"""A large linear program, solved on the few columns that the duals of a similar one leave in doubt.

HiGHS takes time quadratic in the number of products that share a budget, in its pivots and in its presolve alike.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array
from bpsp_opt.program.flat import Answer, Flat
from bpsp_opt.program.form import EQUAL

LEAST_ROWS = 1000
DOUBTED = (0.1, 0.3)  # columns set free for each row: at first, and if those are too few to be feasible
TRIES = 6


def solve(flat: Flat, duals: Array, whole: Callable[[Flat], Answer]) -> Answer:
    """The others stay at their bounds, unless the optimum's duals disagree. `whole` solves any program."""
    if duals is None or not flat.is_linear or flat.integer.any() or len(flat.rhs) < LEAST_ROWS:
        return whole(flat)
    matrix = sparse.csc_array(flat.matrix)
    prices = flat.cost - matrix.T @ duals
    bound, sizes = np.where(prices > 0, flat.lower, flat.upper), np.abs(flat.cost) + abs(matrix).T @ np.abs(duals)
    order = np.argsort(np.abs(prices) / (sizes + 1e-300))
    for doubted in DOUBTED:
        free = np.isinf(bound)
        free[order[: int((1 + doubted) * len(duals))]] = True
        for _ in range(TRIES):
            answer = _on_columns(replace(flat, matrix=matrix), free, np.where(free, 0.0, bound), whole)
            if answer.status != "optimal" or answer.duals is None:
                break
            wrong = ~free & ((flat.cost - matrix.T @ answer.duals) * np.where(prices > 0, 1, -1) < -1e-9 * sizes)
            if not wrong.any():
                return answer
            free |= wrong
    return whole(flat)


def _on_columns(flat: Flat, free: Array, z: Array, whole: Callable[[Flat], Answer]) -> Answer:
    """With the others at `z`. An equality that has one free column settles it, and that column gives its dual."""
    terms = (flat.matrix @ sparse.diags_array(1.0 * free)).tocoo()
    terms.eliminate_zeros()
    alone = ((np.bincount(terms.row, minlength=len(flat.rhs)) == 1) & (flat.sense == EQUAL))[terms.row]
    level = (flat.rhs - flat.matrix @ z)[terms.row] / terms.data
    alone &= np.bincount(terms.col, alone, len(z))[terms.col] == 1
    alone &= (flat.lower[terms.col] <= level) & (level <= flat.upper[terms.col])
    settled, settling = terms.col[alone], terms.row[alone]
    rows, columns = np.ones(len(flat.rhs), dtype=bool), free.copy()
    z[settled], rows[settling], columns[settled] = level[alone], False, False
    if not columns.any():
        return Answer("infeasible")
    own = {name: getattr(flat, name)[columns] for name in ("cost", "lower", "upper", "integer")}
    rhs = (flat.rhs - flat.matrix @ z)[rows]
    answer = whole(replace(flat, matrix=flat.matrix[:, columns][rows], sense=flat.sense[rows], rhs=rhs, **own))
    if answer.z is None or answer.duals is None:
        return answer
    duals = np.zeros(len(rows))
    z[columns], duals[rows] = answer.z, answer.duals
    duals[settling] = (flat.cost - flat.matrix.T @ duals)[settled] / terms.data[alone]
    return replace(answer, z=z, duals=duals)
