"""Integer programs on any solver, with answers that still hold once their integers are rounded."""

import heapq
from dataclasses import replace
from itertools import count
from typing import Protocol

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.backends import certificate
from bpsp_opt.backends.answer import Answer, Effort
from bpsp_opt.program.instance import Instance
from bpsp_opt.reformulate.big_m import HEADROOM, BigM
from bpsp_opt.reformulate.substitution import substituted
from bpsp_opt.reformulate.units import FEASIBILITY

MAX_BRANCHES = 100  # solves spent on a leak that a tighter tolerance does not close
LEAK = FEASIBILITY / 10  # a rounded point may miss a row by this much, which leaves `verify` some room


class Run(Protocol):
    """One call of a solver. A `strict` one has a tighter integrality tolerance, if the solver offers it."""

    def __call__(self, instance: Instance, effort: Effort, strict: bool = False) -> Answer: ...


def solve(instance: Instance, effort: Effort, run: Run) -> Answer:
    """Each big M is capped from the data. The caps grow until the solution is nowhere near them."""
    big_m = BigM(instance)
    # In `slack + make == M * open`, solving for the slack leaves the inequality that was meant.
    if big_m.equalities.any() and instance.is_linear and (without := substituted(instance, big_m.equalities)):
        answer = solve(without.instance, effort, run)
        return answer if answer.z is None else replace(answer, z=without.restored(answer.z))
    if not big_m:
        return _rounded(instance, effort, run)
    relaxation = run(big_m.switched_off(), replace(effort, needs_every_column=False))
    caps = big_m.caps(relaxation.z)
    while big_m.cut_by(caps).any() and relaxation.ending != "unbounded":
        answer = _rounded(big_m.capped(caps), effort, run)
        if answer.ending != "infeasible" and (answer.z is None or not big_m.is_cramped(answer.z, caps)):
            return replace(answer, repairs=(*answer.repairs, "a big M was cut down to the size of the data"))
        caps = caps * HEADROOM
    return _rounded(instance, effort, run)


def _rounded(instance: Instance, effort: Effort, run: Run) -> Answer:
    answer = run(instance, effort)
    if answer.z is None:
        return answer
    if not certificate.broken_rows(instance, z := instance.rounded(answer.z), LEAK).any():
        return replace(answer, z=z, duals=None)
    answer = _branch_on_leaks(instance, answer, effort, run)
    return replace(answer, repairs=("rounding broke a row, so the integers were settled and the rest solved again",))


def _branch_on_leaks(instance: Instance, first: Answer, effort: Effort, run: Run) -> Answer:
    """Best-first branch and bound, in which a node is split on an integer that was only nearly whole."""
    best, least, ending = _completed(instance, first, effort, run), np.inf, first.ending
    if best is not None:
        least = instance.objective(best)
    assert first.z is not None
    # The solver's own gap is not this search's to close.
    allowed = instance.objective(first.z) - first.bound + effort.gap * abs(instance.cost @ first.z)
    order = count()
    nodes = [(first.bound, next(order), instance)]
    settled = np.inf  # the least bound among the nodes that need no splitting
    for _ in range(MAX_BRANCHES):
        if not nodes or (best is not None and not least - nodes[0][0] > allowed):
            break
        node = nodes[0][2]
        answer = run(node, effort, strict=True)
        if answer.ending == "time_limit":
            ending = "time_limit"
            break
        heapq.heappop(nodes)
        if answer.z is None:
            continue
        if (z := _completed(node, answer, effort, run)) is not None and instance.objective(z) < least:
            best, least = z, instance.objective(z)
        if (column := _leaking_column(node, answer.z)) is None:
            settled = min(settled, answer.bound)
        else:
            for child in _split(node, column, np.rint(answer.z[column])):
                heapq.heappush(nodes, (answer.bound, next(order), child))
    else:
        ending = "stopped"
    if best is None and not nodes and settled == np.inf:
        return Answer("infeasible")
    bound = np.min([least, settled, *(node[0] for node in nodes)]) if not np.isnan(first.bound) else np.nan
    return Answer(ending, best, bound=float(bound))


def _completed(instance: Instance, answer: Answer, effort: Effort, run: Run) -> Floats | None:
    """The best point that has the answer's integers, rounded; None if there is none."""
    assert answer.z is not None
    rounded = instance.rounded(answer.z)
    completed = None if instance.integer.all() else run(instance.fixing(instance.integer, rounded), effort).z
    sound = (z for z in (completed, rounded) if z is not None and not certificate.broken_rows(instance, z).any())
    return next(sound, None)


def _leaking_column(instance: Instance, z: Floats) -> int | None:
    """The integer whose rounding does most to break a row."""
    broken = certificate.broken_rows(instance, instance.rounded(z), LEAK)
    weight = abs(instance.matrix).T @ (1.0 * broken) * (instance.integer & (instance.lower < instance.upper))
    # Some solvers round what they report, and then only the coefficients tell.
    return int(np.argmax(weight * (np.abs(z - np.rint(z)) + certificate.ROUNDING))) if weight.any() else None


def _split(instance: Instance, column: int, value: float) -> list[Instance]:
    """With that column at the value, below it, and above it."""
    children = []
    for low, high in ((value, value), (instance.lower[column], value - 1), (value + 1, instance.upper[column])):
        lower, upper = instance.lower.copy(), instance.upper.copy()
        lower[column], upper[column] = low, high
        children += [replace(instance, lower=lower, upper=upper)] * bool(low <= high)
    return children
