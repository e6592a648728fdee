"""Infeasibility in the user's terms: which scenario, which constraints, how often, and the ways out."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.algorithms.contract import SampledProgram
from bpsp_opt.algorithms.planner import Planner
from bpsp_opt.arrays import Floats
from bpsp_opt.errors import Error, InfeasibleError, SolverError
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.samples import Average, Sample
from bpsp_opt.recourse.diagnosis import ROUGH, conflict, in_words, shared_conflict
from bpsp_opt.recourse.hindsight import Hindsight
from bpsp_opt.recourse.program import Program
from bpsp_opt.scenarios import Scenarios

REMEDIES = (
    "Every constraint must hold in every scenario. Let a recourse variable absorb the difference at a cost "
    "(a shortage variable), or ask for a service level with relax=[bp.Chance(constraint, 0.95)]."
)
MICROSECONDS = 2e6  # to spend on finding the scenarios that no decision can serve
FEWEST_SCENARIOS = 32


@dataclass(frozen=True)
class Infeasibility:
    """Each method gives the error to raise."""

    program: Program
    hindsight: Hindsight
    inputs: Inputs

    def of_decision(
        self, x: Floats | None, scenarios: Scenarios, sample: Sample, losses: Floats, share: float, lead: str
    ) -> InfeasibleError:
        """With no `x`, of the scenarios themselves."""
        at = int(np.argmax(losses == np.inf))
        names = conflict(self.program, sample.features[:, [at]], x)
        return InfeasibleError(
            f"{lead} in {100 * share:.3g}% of scenarios, such as scenario {at} "
            f"({self.inputs.describe(scenarios, at)}). {in_words(names)} {REMEDIES}"
        )

    def of_program(self, scenarios: Scenarios, sample: Sample) -> Error:
        if (names := shared_conflict(self.program)) is not None:
            return InfeasibleError(
                f"The program is infeasible whatever the scenario. {in_words(names)} Loosen one of them, or a "
                "bound on their variables."
            )
        count = max(FEWEST_SCENARIOS, int(MICROSECONDS / (1e-3 + self.hindsight.program.evaluator.microseconds)))
        x, losses = None, self.hindsight.losses(Sample(sample.features[:, :count]))
        lead = "No decision is feasible"
        if not (losses == np.inf).any():  # each can be served alone: show what serving one leaves unserved
            first = SampledProgram(self.program, [Average.certain(sample.features[:, :1])])
            x = Planner(ROUGH, tol=1.0).solve(first).x
            losses = np.array([np.inf]) if x is None else self.program.losses(x, sample)
            lead = lead if x is None else "No one decision suits every scenario: the best for scenario 0 is infeasible"
        if not (losses == np.inf).any():
            return SolverError(
                "The solver calls the program infeasible, yet every scenario can be served. Look for numbers of "
                "wildly different sizes within one constraint."
            )
        weights = scenarios.weights[: len(losses)]
        return self.of_decision(x, scenarios, sample, losses, weights[losses == np.inf].sum() / weights.sum(), lead)

    def follows_the_extreme(self, x: Floats, features: Floats) -> InfeasibleError:
        return InfeasibleError(
            "The decision only follows the most extreme scenario drawn, and is infeasible just beyond it: no "
            f"decision covers an unbounded outcome. {in_words(conflict(self.program, features, x))} {REMEDIES}"
        )
