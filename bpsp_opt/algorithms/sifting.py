"""Sifting: a large linear program, solved on the few columns that the duals of a similar one leave in doubt.

HiGHS takes time quadratic in the number of products that share a budget, in its pivots and in its presolve alike.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.backends.answer import Answer
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.instance import Instance

LEAST_ROWS = 1000  # below this, the whole program is as quick
DOUBTED = (0.1, 0.3)  # extra columns set free for each row: at first, and if those are too few to be feasible
TRIES = 6
DUAL_FEASIBILITY = 1e-9  # of a reduced cost, as a share of its own terms

Solve = Callable[[Instance], Answer]


def solve(instance: Instance, duals: Floats | None, whole: Solve) -> Answer:
    """The other columns stay at their bounds, unless the optimum's duals disagree. `whole` solves any instance."""
    if duals is None or not instance.is_linear or instance.integer.any() or len(instance.rhs) < LEAST_ROWS:
        return whole(instance)
    return _sifted(instance, duals, whole) or whole(instance)


def _sifted(instance: Instance, duals: Floats, whole: Solve) -> Answer | None:
    prices = instance.cost - instance.matrix.T @ duals
    terms = np.abs(instance.cost) + abs(instance.matrix).T @ np.abs(duals)
    side = np.where(prices > 0, 1, -1)
    bound = np.where(prices > 0, instance.lower, instance.upper)
    most_doubtful = np.argsort(np.abs(prices) / np.where(terms > 0, terms, 1))
    for doubted in DOUBTED:
        is_free = np.isinf(bound)
        is_free[most_doubtful[: int((1 + doubted) * len(duals))]] = True
        for _ in range(TRIES):
            answer = _on_columns(instance, is_free, np.where(is_free, 0.0, bound), whole)
            if answer.ending != "converged" or answer.duals is None:
                break
            is_wrong = ~is_free & (
                side * (instance.cost - instance.matrix.T @ answer.duals) < -DUAL_FEASIBILITY * terms
            )
            if not is_wrong.any():
                return answer
            is_free |= is_wrong
    return None


def _on_columns(instance: Instance, is_free: Mask, z: Floats, whole: Solve) -> Answer:
    """With the others at `z`. An equality that has one free column settles it, and that column gives its dual."""
    terms = instance.matrix.tocoo()
    used = is_free[terms.col] & (terms.data != 0)
    row, column, value = terms.row[used], terms.col[used], terms.data[used]
    level = (instance.rhs - instance.matrix @ z)[row] / value
    settles = (np.bincount(row)[row] == 1) & (instance.sense[row] == EQUAL)
    settles &= np.bincount(column, settles)[column] == 1
    settles &= (instance.lower[column] <= level) & (level <= instance.upper[column])
    row, column, value = row[settles], column[settles], value[settles]
    rows, columns = np.ones(len(instance.rhs), dtype=bool), is_free.copy()
    z[column], rows[row], columns[column] = level[settles], False, False
    if not columns.any():
        return Answer("infeasible")
    answer = whole(instance.part(rows, columns, z))
    if answer.z is None or answer.duals is None:
        return answer
    duals = np.zeros(len(rows))
    z[columns], duals[rows] = answer.z, answer.duals
    duals[row] = (instance.cost - instance.matrix.T @ duals)[column] / value
    return replace(answer, z=z, duals=duals)
