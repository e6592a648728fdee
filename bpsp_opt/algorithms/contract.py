"""What every algorithm takes and gives. Decisions and duals here are in the program's scaled units."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from bpsp_opt.algorithms.kinks import ExpectedCost
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Answer, Effort, Ending
from bpsp_opt.errors import SolverError
from bpsp_opt.program.samples import Average, Coupling, Measure, Sample
from bpsp_opt.recourse.closed_form import ClosedForm
from bpsp_opt.recourse.linear import KeptBases, LinearRecourse
from bpsp_opt.recourse.program import Program
from bpsp_opt.recourse.usage import Usage

SMALL = 8_000  # entries of an extensive form that is quicker to solve whole than to decompose
FEW_INTEGERS = 16  # in a decision: with no more, a search soon has a proof


@dataclass(frozen=True)
class SampledProgram:
    """Minimise the largest of `averages` or, if there is one, the `measure` of the only average's sample."""

    program: Program
    averages: Sequence[Average] = ()
    measure: Measure | None = None
    coupling: Coupling | None = None
    usage: Usage | None = None  # of the coupling's rows

    @property
    def scenarios(self) -> int:
        return sum(len(average.sample) for average in self.averages)

    def of(self, *averages: Average) -> SampledProgram:
        """The same program and coupling, with these averages for its objective."""
        return replace(self, averages=averages, measure=None)

    def value(self, losses: Sequence[Floats]) -> float:
        """The objective, given each average's losses."""
        if self.measure is not None:
            return self.measure.of(losses[0])
        return max(average.of(own) for average, own in zip(self.averages, losses))


@dataclass(frozen=True)
class Solution:
    """`x` is None without a decision. No decision has a value below `bound`.

    `duals` are those of the rows that all scenarios share, and `prices` those of the coupling's. `witness`
    gives each average's losses under the algorithm's own recourse, or None if that recourse is infeasible.
    """

    ending: Ending
    x: Floats | None = None
    bound: float = -np.inf
    duals: Floats | None = None
    witness: Callable[[], list[Floats] | None] | None = None
    repairs: tuple[str, ...] = ()
    prices: Floats | None = None

    @classmethod
    def of(cls, program: Program, answer: Answer) -> Solution:
        """From an instance that starts with the program's shared rows and columns."""
        x = None if answer.z is None else answer.z[: program.form.decisions]
        duals = None if answer.duals is None else answer.duals[: len(program.structure.shared_rows)]
        return cls(answer.ending, x, answer.bound, duals, repairs=answer.repairs)


@dataclass
class WarmStart:
    """What one solve of a program leaves for the next. Algorithms read it and update it."""

    x: Floats | None = None
    cut: Average | None = None  # lies below the risk measure, and nearly reaches its minimum
    bases: dict[tuple[LinearRecourse, Sample], KeptBases] = field(default_factory=dict)
    expected_costs: dict[tuple[ClosedForm, Average], ExpectedCost] = field(default_factory=dict)


class GaveUp(SolverError):
    """An algorithm cannot finish, and the next should try. `best` is what it had reached."""

    def __init__(self, reason: str, best: Solution | None = None) -> None:
        super().__init__(reason)
        self.best = best


class Algorithm(Protocol):
    """`name` is what `algorithm=` and `result.algorithm` use. `title` adds how it treats a risk measure."""

    name: str
    title: str
    is_for_risk: bool

    def refuses(self, sampled: SampledProgram) -> str | None:
        """Why it cannot solve this."""

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        """Why a later algorithm should be tried first."""

    def cost(self, program: Program) -> float:
        """A rough time for each scenario, in microseconds. It is never measured, so a seed fixes the result."""

    def solve(self, sampled: SampledProgram, effort: Effort, warm: WarmStart) -> Solution:
        """It ends by the deadline. Any `SolverError` passes the program to the next algorithm."""


def obstacle_to_decomposing(sampled: SampledProgram) -> str | None:
    """What stands in the way of any algorithm that solves the scenarios apart."""
    program = sampled.program
    if not program.structure.count:
        return "no recourse depends on the scenario"
    if not program.backend.runs_on_highs:
        return "it runs on HiGHS, and another `solver` was asked for"
    if (program.big_m_rows & (program.structure.row_block >= 0)).any():
        return "the recourse has a big M, which only the extensive form can cut down"
    return None
