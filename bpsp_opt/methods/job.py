"""`Job`: one reading of a problem, with an engine, and errors in the user's terms."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import InfeasibleError, ModelError, SolverError
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.program.problem import Problem
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.solvers import diagnosis
from bpsp_opt.solvers.engine import Engine
from bpsp_opt.solvers.samples import Average, Sample, Settings, Solution

Source = Posterior | Scenarios
REMEDIES = (
    "Every constraint must hold in every scenario. Let a recourse variable absorb the difference at a cost "
    "(a shortage variable), or ask for a service level with relax=[bp.Chance(constraint, 0.95)]."
)


@dataclass(frozen=True)
class Batch:
    """Scenarios, with the features that they give the program."""

    scenarios: Scenarios
    sample: Sample

    @property
    def average(self) -> Average:
        return Average(self.sample, self.scenarios.weights)

    def __len__(self) -> int:
        return len(self.sample)


def check_arguments(problem: Any, source: Any) -> None:
    if not isinstance(problem, Problem):
        raise ModelError(f"The first argument must be a bp.Problem, not a {type(problem).__name__}.")
    if not isinstance(source, Source):
        raise ModelError(
            f"The source must be a Posterior or Scenarios, not a {type(source).__name__}. Use bp.fit(model), "
            "or bp.Scenarios({'name': values})."
        )


class Job:
    def __init__(self, problem: Problem, source: Source, settings: Settings = Settings()) -> None:  # noqa: B008
        check_arguments(problem, source)
        self.reading, self.names = problem.read(), list(problem.uncertain)
        self.sign, self.inputs = self.reading.sign, self.reading.inputs
        self.settings = replace(settings, takes_cones=problem.language == "cvxpy" or settings.solver is None)
        if isinstance(source, Posterior):
            predictive = source.predictive(self.names)
            source = predictive.at(predictive.points(16, np.random.default_rng(0), centred=True))
        self.engine = Engine(self.reading.form, self.inputs.features(source), self.settings, self.reading.solve)

    def batch(self, scenarios: Scenarios) -> Batch:
        return Batch(scenarios, Sample(self.inputs.features(scenarios)))

    def decide(self, batch: Batch, start: Array = None, guards: Sequence[Sample] = ()) -> Solution:
        """The best decision on a batch. It must be feasible in the `guards` too."""
        return self.minimise([batch.average], batch, start, guards)

    def minimise(self, averages: list[Average], batch: Batch, start: Array, guards: Sequence[Sample]) -> Solution:
        """The decision with the least largest average. `batch` illustrates any infeasibility."""
        if guards:
            first = averages[0]
            features = np.hstack([first.sample.features, *(guard.features for guard in guards)])
            weights = np.pad(first.weights, (0, features.shape[1] - len(first.weights)))
            averages = [Average(Sample(features), weights, first.constant), *averages[1:]]
        return self.checked(self.engine.minimise(averages, start), batch)

    def checked(self, solution: Solution, batch: Batch) -> Solution:
        if solution.status == "infeasible":
            raise self._infeasible_program(batch)
        if solution.status == "unbounded":
            raise diagnosis.unbounded()
        return solution

    def losses(self, x: Array, batch: Batch) -> Array:
        return self.engine.losses(x, batch.sample)

    def infeasible_decision(self, x: Array, batch: Batch, losses: Array, share: float, lead: str) -> InfeasibleError:
        at = int(np.argmax(np.isinf(losses)))
        names = self.engine.conflict(batch.sample.features[:, [at]], x)
        return InfeasibleError(
            f"{lead} in {_percent(share)} of scenarios, such as scenario {at} "
            f"({self.inputs.describe(batch.scenarios, at)}). {diagnosis.in_words(names)} {REMEDIES}"
        )

    def follows_the_extreme(self, names: list[str]) -> InfeasibleError:
        return InfeasibleError(
            "The decision only follows the most extreme scenario drawn, and is infeasible just beyond it: no "
            f"decision covers an unbounded outcome. {diagnosis.in_words(names)} {REMEDIES}"
        )

    def _infeasible_program(self, batch: Batch) -> InfeasibleError:
        engine, features = self.engine, batch.sample.features
        if (shared := engine.shared_conflict()) is not None:
            return InfeasibleError(
                f"The program is infeasible whatever the scenario. {diagnosis.in_words(shared)} Loosen one of "
                "them, or a bound on their variables."
            )
        checked = min(len(batch), max(32, int(2e6 / engine.hindsight.evaluator.microseconds)))
        hopeless = engine.hindsight.evaluator.losses(np.zeros(0), Sample(features[:, :checked]))[0] == np.inf
        if hopeless.any():
            at, weights = int(np.argmax(hopeless)), batch.scenarios.weights[:checked]
            return InfeasibleError(
                f"No decision is feasible in {_percent(weights[hopeless].sum() / weights.sum())} of scenarios, "
                f"such as scenario {at} ({self.inputs.describe(batch.scenarios, at)}). "
                f"{diagnosis.in_words(engine.conflict(features[:, [at]]))} {REMEDIES}"
            )
        # Each can be served alone: show what the decision for one of them leaves unserved.
        alone = engine.minimise([Average(Sample(features[:, :1]), np.ones(1))])
        if alone.x is not None and np.isinf(losses := self.losses(alone.x, batch)).any():
            share = batch.scenarios.weights[np.isinf(losses)].sum()
            lead = "No one decision suits every scenario: the best for scenario 0 is infeasible"
            return self.infeasible_decision(alone.x, batch, losses, share, lead)
        return InfeasibleError(f"The program is infeasible. {diagnosis.in_words(engine.conflict(features[:, :1]))} {REMEDIES}")

    def first_guess(self, batch: Batch) -> Solution:
        """Something to return if time runs out: the decision for a few scenarios, given at least a second."""
        settings = self.engine.settings
        self.engine.settings = settings.lasting(max(1.0, settings.seconds / 4))
        try:
            solution = self.checked(self.engine.minimise([batch.average.thinned(min(8, len(batch)))]), batch)
        except SolverError:
            return Solution("time_limit")
        finally:
            self.engine.settings = settings
        return Solution("time_limit", solution.x, gap=np.inf)


def _percent(share: float) -> str:
    return f"{100 * share:.3g}%"
