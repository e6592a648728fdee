"""What a solver is asked for, and what it gives back."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from bpsp_opt.arrays import Floats

# How a search ended. "converged" is only the searcher's own opinion: `verify` alone says "optimal".
# "stopped" is an end for a reason other than time, such as a limit on nodes or iterations.
Ending = Literal["converged", "stopped", "time_limit", "infeasible", "unbounded"]


@dataclass(frozen=True)
class Effort:
    gap: float = 1e-6  # the relative gap to aim for, where a search can stop early
    proves: bool = True  # false where the scenarios are only a sample, and a long proof would mean little
    needs_every_column: bool = True  # false where only the objective's value is wanted
    is_brief: bool = False  # true for one of many solves of a hard program, whose errors average out


@dataclass(frozen=True)
class Answer:
    """`z` is None where no point was found. `duals` are d(objective) / d(rhs).

    No point has an objective below `bound`. It is NaN where nothing can be proven, as for a nonconvex program.
    `repairs` says what had to be done to the solver's first answer.
    """

    ending: Ending
    z: Floats | None = None
    duals: Floats | None = None
    bound: float = -np.inf
    repairs: tuple[str, ...] = ()
