"""How HiGHS searches an integer program: a rounded relaxation first, and then as long as the effort asks."""

from dataclasses import replace
from typing import Any

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.backends import highs
from bpsp_opt.backends.answer import Answer, Effort
from bpsp_opt.backends.highs import Highs
from bpsp_opt.program.instance import Instance

MANY_INTEGERS = 100
ACCEPTABLE = 10  # times the gap, for many integers: the last digit of a knapsack takes minutes
PATIENT_NODES = 200  # after these, a search that need not prove settles for a wider gap
LONGEST_NODES = 2000  # and after these, for the best that it has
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
    answer = search.solve() if effort.proves else _without_proof(search, instance, effort.gap)
    if answer.ending in ("infeasible", "unbounded") and guess.z is None:
        return answer
    found = replace(guess, ending="stopped") if answer.ending == "infeasible" else answer
    return Answer(found.ending, guess.z if found.z is None else found.z, bound=max(found.bound, guess.bound))


def _without_proof(search: Highs, instance: Instance, gap: float) -> Answer:
    """A search that drags on settles for a wider gap; or, with coupled rows, for the best that it has."""
    search.set(mip_max_nodes=PATIENT_NODES)
    answer = search.solve()
    if answer.ending != "stopped":
        return answer
    if answer.z is not None and (instance.is_coupled or search.model.getInfo().mip_gap <= SETTLING * gap):
        return answer
    nodes = np.iinfo(np.int32).max if answer.z is None else LONGEST_NODES
    search.set(mip_max_nodes=nodes, mip_rel_gap=SETTLING * gap)
    longer = search.solve()
    ending = "stopped" if longer.ending == "converged" else longer.ending
    return Answer(ending, answer.z if longer.z is None else longer.z, bound=max(answer.bound, longer.bound))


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
