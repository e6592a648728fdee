"""Benders rounds for a decision with integers: the master picks them, and a descent refines the rest.

Cuts hide the structure that a solver uses on set-up binaries, so a proof can take hours where the best plan
is met in seconds. On a sample from a posterior, the search is then narrowed to the binaries on which the
optima of small samples disagree.
"""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.benders_descent import MAX_ROUNDS, Descent
from bpsp_opt.algorithms.contract import GaveUp
from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.backends.answer import Answer, Effort, Ending

NODES = 300  # of one master solve, unless a proof is required
SETTLING = 200  # times the gap will do, once a master solve has run out of nodes
LAST_ROUNDS = 6
ROUGH = 3e-3  # the relative gap to which a candidate is refined before it is compared
TRIED = 3  # of the solutions that one master solve meets
WHOLE = 1e-9


class IntegerSearch:
    """`second_opinion` gives the optimal decision for another small sample, or None."""

    def __init__(
        self, descent: Descent, binaries: Ints, effort: Effort, second_opinion: Callable[[], Floats | None]
    ) -> None:
        self.descent, self.master = descent, descent.master
        self.binaries, self.effort, self.second_opinion = binaries, effort, second_opinion
        self.integers = np.flatnonzero(self.master.instance.integer)
        self.best: Floats | None = None
        self.bound = -np.inf
        self.master.highs.set(mip_improving_solution_save=True)
        self.gap = effort.gap
        if not effort.proves:
            self.master.highs.set(mip_max_nodes=NODES)

    def run(self, start: Floats) -> Answer:
        ending: Ending = "time_limit"
        with suppress(clock.OutOfTime):
            ending = self._search(start)
        ending = "stopped" if ending == "converged" and self.gap > self.effort.gap else ending
        return Answer(ending, self.best, bound=self.bound)

    def _search(self, start: Floats) -> Ending:
        if np.abs(start - self.master.instance.rounded(start))[self.integers].max() < WHOLE:
            self._consider(start)
        self.bound = self.descent.descend(start, ROUGH).bound  # the relaxation's cuts are cheap, and mostly stay useful
        ending = self._rounds(MAX_ROUNDS)
        if ending != "stopped":
            return ending
        if self.best is None or self.effort.proves:
            raise GaveUp("its master problem is too hard")
        own = self.binaries[self.binaries < self.master.decisions]
        if own.size:
            opinions = [x[own] for x in (self.best, start, self.second_opinion()) if x is not None]
            own = own[np.ptp(np.rint(opinions), axis=0) == 0]
            self.master.restrict(own, self.best[own], self.best[own])
        ending = self._rounds(LAST_ROUNDS, is_last=True, is_narrowed=bool(own.size))
        return "time_limit" if ending == "time_limit" else "stopped"

    def _rounds(self, most: int, is_last: bool = False, is_narrowed: bool = False) -> Ending:
        master = self.master
        for _ in range(most):
            master.highs.set_integer(self.integers, True)
            if self.best is not None:
                master.highs.suggest(self.best)
            answer, _ = master.propose(np.zeros(master.decisions), np.inf)
            if answer.ending == "unbounded" or (answer.ending == "infeasible" and self.best is not None):
                raise GaveUp(f"its master problem is {answer.ending}")
            if answer.ending == "stopped":  # the sample's own error is larger than what is left to gain
                self.gap = SETTLING * self.effort.gap
                master.highs.set(mip_rel_gap=self.gap / 2)
            self.bound = self.bound if is_narrowed else max(self.bound, answer.bound)
            if answer.z is None:
                return answer.ending
            self.descent.step()
            met = [np.array(saved.col_value) for saved in master.highs.model.getSavedMipSolutions()][-TRIED:-1]
            for z in [] if self._is_within(answer.bound) else [answer.z, *met]:
                if (there := master.visit(np.where(master.instance.integer, np.rint(z), z))) is not None:
                    self._consider(there)
            if self._is_within(answer.bound):
                return "converged"
            if answer.ending == "time_limit" or (answer.ending == "stopped" and not is_last):
                return answer.ending
        return "stopped"

    def _is_within(self, bound: float) -> bool:
        if self.best is None:
            return False
        return self.master.objective(self.best) - bound <= self.master.tolerance(self.best, self.gap)

    def _consider(self, z: Floats) -> None:
        """Keep the best point with z's integers, if it is the best so far."""
        master, integers = self.master, self.integers
        least = self._keep(z)
        if master.instance.integer[: master.decisions].all():
            return
        lower, upper = master.lower[integers], master.upper[integers]
        master.highs.set_integer(integers, False)
        master.restrict(integers, z[integers], z[integers])
        rough = self.descent.descend(z, ROUGH).z
        assert rough is not None
        self._keep(rough)
        if master.objective(rough) - master.tolerance(rough, ROUGH) < least:
            self._keep(self.descent.descend(rough, self.effort.gap).z)
        master.restrict(integers, lower, upper)

    def _keep(self, z: Floats | None) -> float:
        """The least objective met, counting this point's."""
        known = [point for point in (self.best, z) if point is not None]
        self.best = min(known, key=self.master.objective)
        return self.master.objective(self.best)
