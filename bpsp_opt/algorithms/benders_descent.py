"""Benders rounds on a continuous master, within a trust region (Linderoth and Wright, 2003)."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.benders_master import Master
from bpsp_opt.algorithms.contract import GaveUp
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Answer

MAX_ROUNDS = 500
WIDENING = 4  # of a box that holds the master back, or has no feasible point
UNLIMITED = 1e6  # times the first radius: from here a box no longer helps to find a feasible point
RUNAWAY = 1e11  # times the first radius: from here the program looks unbounded
# A step is judged by the share of its promised gain that it delivers.
ACCEPTED, GOOD, DREADFUL = 1e-4, 0.5, -3.0
SETBACKS = 3  # steps that lose, after which the box shrinks
MASTER_SHARE = 0.1  # of the gap is left to the master, so that the cuts' own error cannot use it up


class Descent:
    """`best` is the best point met by the last descent. `step` is called once in each round."""

    def __init__(self, master: Master, radius: float, step: Callable[[], None]) -> None:
        self.master, self.radius, self.step = master, radius, step
        self.best: Floats | None = None

    def feasible_start(self, x: Floats) -> Floats | None:
        """A point with true estimates, at or near `x`. None if the program is infeasible."""
        master, box = self.master, 0.0
        for _ in range(MAX_ROUNDS):
            answer, _ = master.propose(x, box)
            if answer.ending == "time_limit":
                raise clock.OutOfTime
            if answer.ending == "infeasible" and box == np.inf:
                return None
            if answer.ending == "infeasible":
                box = np.inf if box > UNLIMITED * self.radius else max(WIDENING * box, self.radius)
            elif answer.z is None:
                raise GaveUp("the master problem is unbounded")
            elif (start := master.visit(answer.z)) is not None:
                self.best = start
                return start
        raise GaveUp(f"it found no feasible decision in {MAX_ROUNDS} rounds")

    def descend(self, start: Floats, gap: float) -> Answer:
        """The best point within the master's bounds, with the master's own bound and duals."""
        master, radius, setbacks = self.master, self.radius, 0
        self.best, best, master.gap = start, start, gap
        for _ in range(MAX_ROUNDS):
            answer, is_held = master.propose(best, radius)
            if answer.ending == "time_limit":
                raise clock.OutOfTime
            if answer.z is None or radius > RUNAWAY * self.radius:
                raise GaveUp("the master problem looks unbounded")
            promised = master.objective(best) - master.objective(answer.z)
            if promised <= MASTER_SHARE * master.tolerance(best, gap):
                if is_held:
                    radius *= WIDENING
                elif not master.raises_penalties(best):  # the box plays no part, so the bound holds everywhere
                    return replace(answer, z=best)
                elif (again := master.visit(best)) is not None:
                    self.best = best = again
                continue
            self.step()
            if (there := master.visit(answer.z)) is None:
                continue
            delivered = (master.objective(best) - master.objective(there)) / promised
            setbacks += delivered < 0
            if delivered > ACCEPTED:
                self.best = best = there
                radius, setbacks = radius * (2 if delivered > GOOD and is_held else 1), 0
            elif setbacks >= SETBACKS or delivered < DREADFUL:
                radius, setbacks = radius / np.clip(-delivered, 1, WIDENING), 0
        raise GaveUp(f"its cuts had not converged after {MAX_ROUNDS} rounds")
