"""How HiGHS searches an integer program: a rounded relaxation first, and then as long as the effort asks."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats
from bpsp_opt.backends import highs
from bpsp_opt.backends.answer import Answer, Effort
from bpsp_opt.backends.highs import Highs
from bpsp_opt.program.instance import Instance

MANY_INTEGERS = 100
ACCEPTABLE = 10  # times the gap, for many integers: the last digit of a knapsack takes minutes
PATIENT_NODES = 200  # after these, a search settles for a wider gap
LONGEST_NODES = 2000  # and after these, for the best that it has, unless it is to prove
PROVING_WORK = 3e7  # nodes x nonzeros, after which that search ends too
HOPEFUL = 10  # times that work goes to a search that has no solution yet
SETTLING = 100  # times the gap
SPARE = 24  # whole values of the relaxation that stay free, to take up what rounding the others leaves over
WHOLE = 1e-7  # the distance from an integer at which a relaxed value is taken as whole
NO_PRICE = 1e-7  # HiGHS's dual tolerance
STRICT_TOLERANCE = 1e-9  # for integrality; the default is 1e-6
PLAIN_SEARCH = {"mip_heuristic_run_rins": False, "mip_heuristic_run_rens": False, "mip_allow_restart": False}
QUICK_SEARCH = PLAIN_SEARCH | {"mip_pscost_minreliable": 0, "mip_heuristic_run_root_reduced_cost": False}


def solve(instance: Instance, effort: Effort, strict: bool, presolve: bool) -> Answer:
    options: dict[str, Any] = {"mip_abs_gap": 1e-9, "mip_rel_gap": effort.gap}
    options |= {"mip_feasibility_tolerance": STRICT_TOLERANCE} if strict else {}
    if not effort.needs_every_column:  # on one scenario's recourse, this heuristic takes longer than the search
        options["mip_heuristic_run_feasibility_jump"] = False
    guess = Answer("time_limit")
    if instance.integer.sum() > MANY_INTEGERS and not strict:
        relaxed = highs.solve(instance.relaxed(), presolve)
        guess = Answer("time_limit", _near(instance, relaxed, effort.gap), bound=relaxed.bound)
    if guess.z is not None:
        value = instance.objective(guess.z)
        if value - guess.bound <= ACCEPTABLE * effort.gap * abs(value):
            return replace(guess, ending="converged")
        instance = _within_reach(instance, relaxed, value - guess.bound)
        options["mip_rel_gap"] *= ACCEPTABLE
    if instance.is_coupled or instance.is_minimax:  # their nodes are dear, and few
        options |= QUICK_SEARCH
    search = Highs(instance, **options)
    if guess.z is not None:
        search.suggest(guess.z)
    search.stop_when(_patience(instance, effort))
    answer = search.solve()
    if answer.ending in ("infeasible", "unbounded") and guess.z is None:
        return answer
    found = replace(guess, ending="stopped") if answer.ending == "infeasible" else answer
    return Answer(found.ending, guess.z if found.z is None else found.z, bound=max(found.bound, guess.bound))


def _patience(instance: Instance, effort: Effort) -> Callable[[int, float], bool]:
    """A search that drags on settles for a wider gap, and in the end for the best that it has."""
    # A user who sets a time limit has chosen their own budget.
    most = np.inf if clock.is_limited() else max(LONGEST_NODES, PROVING_WORK / max(instance.matrix.nnz, 1))
    longest = most if effort.proves else PATIENT_NODES if instance.is_coupled else LONGEST_NODES

    def is_enough(nodes: int, gap: float) -> bool:
        if not np.isfinite(gap):
            return nodes >= HOPEFUL * most
        return nodes >= longest or (nodes >= PATIENT_NODES and gap <= SETTLING * effort.gap)

    return is_enough


def _near(instance: Instance, relaxed: Answer, gap: float) -> Floats | None:
    """Fix most integers where the relaxation has them. With few linking rows, that all but closes the gap."""
    if relaxed.z is None or relaxed.duals is None:
        return None
    whole = np.rint(relaxed.z)
    is_settled = instance.integer & (np.abs(relaxed.z - whole) < WHOLE)
    fractional = (instance.integer & ~is_settled).sum()
    if fractional > MANY_INTEGERS:
        return None
    if not fractional:
        return relaxed.z
    cheapest = np.argsort(_cost_of_moving(instance, relaxed.duals)[is_settled])[:SPARE]
    is_settled[np.flatnonzero(is_settled)[cheapest]] = False
    restricted = instance.fixing(is_settled, whole)
    return Highs(restricted, mip_rel_gap=gap, mip_max_nodes=PATIENT_NODES, **PLAIN_SEARCH).solve().z


def _cost_of_moving(instance: Instance, duals: Floats) -> Floats:
    """A column's reduced cost or, if it is basic, the least among the columns that only one of its rows has."""
    matrix = instance.matrix.tocoo()
    prices = np.abs(instance.cost - instance.matrix.T @ duals)
    is_alone = np.bincount(matrix.col, minlength=len(prices)) == 1
    offers = (is_alone & (prices > NO_PRICE))[matrix.col]
    by_row, by_column = np.full(matrix.shape[0], np.inf), np.full(len(prices), np.inf)
    np.minimum.at(by_row, matrix.row[offers], prices[matrix.col[offers]])
    np.minimum.at(by_column, matrix.col, by_row[matrix.row])
    return np.where(prices > NO_PRICE, prices, by_column)


def _within_reach(instance: Instance, relaxed: Answer, gap: float) -> Instance:
    """Reduced-cost fixing: no better solution moves a column further than the guess's gap pays for."""
    assert relaxed.z is not None and relaxed.duals is not None
    prices = instance.cost - instance.matrix.T @ relaxed.duals
    reach = (gap + 10 * NO_PRICE * (1 + gap)) / np.maximum(np.abs(prices), NO_PRICE)
    return replace(
        instance,
        lower=np.where(prices < -NO_PRICE, np.maximum(instance.lower, relaxed.z - reach), instance.lower),
        upper=np.where(prices > NO_PRICE, np.minimum(instance.upper, relaxed.z + reach), instance.upper),
    )
