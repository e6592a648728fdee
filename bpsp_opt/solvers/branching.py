"""Cutting planes for a decision with integers: the master picks them, and linear rounds refine the rest.

Cuts hide the structure that a solver uses on set-up binaries, so a proof can take hours where the best plan
is met in seconds. On a sample from a posterior the search is then narrowed to the binaries on which the
optima of small samples disagree, and the result is "local".
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.program.flat import Answer
from bpsp_opt.solvers.cutting_planes import MAX_ROUNDS, CuttingPlanes, GaveUp

NODES = 300  # of one master solve, unless a proof is required
NARROWED_ROUNDS = 6
ROUGH = 3e-3  # the relative gap to which a candidate is refined before it is compared
TRIED = 3  # of the solutions that one master solve meets


class Branching(CuttingPlanes):
    """`second_opinion` gives the optimal decision for another small sample, or None."""

    def __init__(self, *arguments: Any, second_opinion: Callable[[], Array]) -> None:
        super().__init__(*arguments)
        self.second_opinion, self.whole = second_opinion, np.flatnonzero(self.flat.integer).astype(np.int32)
        self.binaries = self.whole[self.flat.upper[self.whole] - self.flat.lower[self.whole] == 1]
        self.best: Array = None
        self.master.model.setOptionValue("mip_improving_solution_save", True)
        if self.binaries.size and not self.settings.proves:
            self.master.model.setOptionValue("mip_max_nodes", NODES)

    def _clusters(self, scenarios: int, microseconds: float) -> float:
        """Branching pays for every row."""
        return 1 if self.structure.form.integer[: self.decisions].mean() < 1 else 8

    def _search(self, start: Array) -> tuple[Answer, Array, float]:
        self._descend(start, ROUGH)
        if np.abs(start[self.whole] - np.rint(start[self.whole])).max() < 1e-9:
            self._consider(start)
        answer, bound = self._rounds(MAX_ROUNDS, stops_when_hard=True)
        if answer.status == "local" and self.best is not None and not self.settings.proves:
            opinions = [self.best[: self.decisions], start[: self.decisions], self.second_opinion()]
            votes = np.rint([x for x in opinions if x is not None])
            own = self.binaries[self.binaries < self.decisions]
            self._fix(own[np.ptp(votes[:, own], axis=0) == 0], self.best)
            status = self._rounds(NARROWED_ROUNDS, stops_when_hard=False)[0].status
            answer = replace(answer, status="time_limit" if status == "time_limit" else "local")
        elif answer.status == "local":
            raise GaveUp
        return answer, self.best, np.inf if self.best is None else max(0.0, self._objective(self.best) - bound)

    def _rounds(self, most: int, stops_when_hard: bool) -> tuple[Answer, float]:
        """The master's last answer, "local" if nothing was proven, and its bound."""
        bound = -np.inf
        for _ in range(most):
            self._set_integral(True)
            if self.best is not None:
                self.master.model.setSolution(len(self.best), np.arange(len(self.best), dtype=np.int32), self.best)
            answer, _ = self._propose(np.zeros(self.decisions), np.inf)
            if answer.status == "unbounded":
                raise GaveUp
            if answer.z is None:
                return answer, bound
            self.tick()
            bound = self._objective(answer.z) - answer.gap * self.master_unit
            met = [np.array(saved.col_value) for saved in self.master.model.getSavedMipSolutions()][-TRIED:-1]
            for z in [] if self._is_within(bound) else [answer.z, *met]:
                if (there := self._visit(np.where(self.flat.integer, np.rint(z), z), is_modelled=True)) is not None:
                    self._consider(there)
            if self._is_within(bound):
                return replace(answer, status="optimal"), bound
            if answer.status == "time_limit" or (answer.status == "local" and stops_when_hard):
                return answer, bound
        return Answer("local"), bound

    def _is_within(self, bound: float) -> bool:
        return self.best is not None and self._objective(self.best) - bound <= self._tolerance(self.best)

    def _consider(self, z: Array) -> None:
        """Keep the best point with z's integers, if it is the best so far."""
        least = np.inf if self.best is None else self._objective(self.best)
        if not self.flat.integer[: self.decisions].all():
            before = self.lower.copy(), self.upper.copy()
            self._set_integral(False)
            self._fix(self.whole, z)
            z = self._descend(z, ROUGH)[1]
            if self._objective(z) - self._tolerance(z, ROUGH) < least:
                z = self._descend(z)[1]
            self.lower, self.upper = before
            self.master.model.changeColsBounds(len(self.whole), self.whole, *(side[self.whole] for side in before))
        if self._objective(z) < least:
            self.best = z

    def _fix(self, columns: Array, z: Array) -> None:
        self.lower[columns] = self.upper[columns] = z[columns]
        self.master.model.changeColsBounds(len(columns), columns, z[columns], z[columns])

    def _set_integral(self, is_integral: bool) -> None:
        self.master.model.changeColsIntegrality(
            len(self.whole), self.whole, np.full(len(self.whole), is_integral, np.uint8)
        )
