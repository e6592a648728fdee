"""What the algorithms for a risk measure share. Each is built on an algorithm for averages."""

from typing import ClassVar

import numpy as np

from bpsp_opt.algorithms.contract import SMALL, Algorithm, SampledProgram, Solution
from bpsp_opt.arrays import Floats
from bpsp_opt.program.samples import Measure
from bpsp_opt.recourse.program import Program

MANY_DECISIONS = 40  # from here, risk cuts come in their hundreds, and each adds a whole sample to the program


class ForRisk:
    is_for_risk = True
    treatment: ClassVar[str]

    def __init__(self, inner: Algorithm) -> None:
        self.inner, self.name = inner, inner.name
        self.title = f"{inner.name}, with {self.treatment}"

    def cost(self, program: Program) -> float:
        return self.inner.cost(program)


class Incumbent:
    """The best decision met for a risk measure, and the best bound."""

    def __init__(self, sampled: SampledProgram) -> None:
        self.program, self.measure = sampled.program, measure_of(sampled)
        self.x: Floats | None = None
        self.value, self.bound = np.inf, -np.inf

    def offer(self, x: Floats) -> tuple[Floats, float]:
        """Keep the decision if it is the best so far. Gives its losses, and their spread."""
        average = self.measure.average
        losses = self.program.evaluator.losses(x, average.sample, average.weights)
        if (value := self.measure.of(losses.total)) <= self.value:
            self.x, self.value = x, value
        return losses.total, losses.spread

    def learn(self, solution: Solution) -> None:
        """From a solve of averages that lie below the measure."""
        self.bound = float(np.maximum(self.bound, solution.bound))


def measure_of(sampled: SampledProgram) -> Measure:
    assert sampled.measure is not None
    return sampled.measure


def is_small(sampled: SampledProgram) -> bool:
    """Rows across all scenarios make an extensive form dearer, so it must be smaller than for a mean."""
    return sampled.scenarios * max(sampled.program.structure.entries, 1) <= SMALL / 4


def obstacle_to_rows(sampled: SampledProgram) -> str | None:
    """Why the measure cannot be written into the extensive form."""
    return sampled.program.obstacle_to_rows_of(measure_of(sampled).risk)
