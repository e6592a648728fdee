"""Infeasibility in the user's terms: which scenario, which constraints, how often, and the ways out."""

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import Error, InfeasibleError, SolverError
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.solvers.diagnosis import in_words
from bpsp_opt.solvers.engine import Engine
from bpsp_opt.solvers.samples import Average, Sample

REMEDIES = (
    "Every constraint must hold in every scenario. Let a recourse variable absorb the difference at a cost "
    "(a shortage variable), or ask for a service level with relax=[bp.Chance(constraint, 0.95)]."
)


def of_decision(
    engine: Engine,
    inputs: Inputs,
    scenarios: Scenarios,
    sample: Sample,
    x: Array,
    losses: Array,
    share: float,
    lead: str,
) -> InfeasibleError:
    """With no `x`, of the scenarios themselves."""
    at = int(np.argmax(losses == np.inf))
    return InfeasibleError(
        f"{lead} in {100 * share:.3g}% of scenarios, such as scenario {at} ({inputs.describe(scenarios, at)}). "
        f"{in_words(engine.conflict(sample.features[:, [at]], x))} {REMEDIES}"
    )


def of_program(engine: Engine, inputs: Inputs, scenarios: Scenarios, sample: Sample) -> Error:
    if (shared := engine.shared_conflict()) is not None:
        return InfeasibleError(
            f"The program is infeasible whatever the scenario. {in_words(shared)} Loosen one of them, or a "
            "bound on their variables."
        )
    checked = min(len(sample), max(32, int(2e6 / (1e-3 + engine.hindsight.evaluator.microseconds))))
    x, losses = None, engine.hindsight_losses(Sample(sample.features[:, :checked]))
    lead = "No decision is feasible"
    if not (losses == np.inf).any():  # each can be served alone: show what serving one leaves unserved
        x = engine.minimise([Average(Sample(sample.features[:, :1]), np.ones(1))]).x
        losses = np.array([np.inf]) if x is None else engine.losses(x, sample)
        lead = lead if x is None else "No one decision suits every scenario: the best for scenario 0 is infeasible"
    if not (losses == np.inf).any():
        return SolverError(
            "The solver calls the program infeasible, yet every scenario can be served. Its numbers are too far "
            "apart: choose units that bring them nearer 1."
        )
    weights = scenarios.weights[: len(losses)]
    return of_decision(
        engine, inputs, scenarios, sample, x, losses, weights[losses == np.inf].sum() / weights.sum(), lead
    )


def follows_the_extreme(names: list[str]) -> InfeasibleError:
    return InfeasibleError(
        "The decision only follows the most extreme scenario drawn, and is infeasible just beyond it: no "
        f"decision covers an unbounded outcome. {in_words(names)} {REMEDIES}"
    )
