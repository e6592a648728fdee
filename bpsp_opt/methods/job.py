"""`Job`: one reading of a problem, with the engine, the risk measure and the service levels that it needs."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array, group_codes
from bpsp_opt.errors import DataError, ModelError, SolverError, check_type, listing
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods import infeasibility
from bpsp_opt.methods.events import Relaxed, Service
from bpsp_opt.methods.levels import Levels, Limits
from bpsp_opt.program.problem import Problem
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.solvers import diagnosis, risk
from bpsp_opt.solvers.engine import Engine
from bpsp_opt.solvers.risk_routes import Measure
from bpsp_opt.solvers.samples import Average, Sample, Settings, Solution
from bpsp_opt.solvers.scaling import Typical

Source = Posterior | Scenarios
DEFAULTS = Settings()


@dataclass(frozen=True)
class Batch:
    """Scenarios, with the features that they give the program. `groups` is set for a risk over latents."""

    scenarios: Scenarios
    sample: Sample
    groups: Array = None

    @property
    def average(self) -> Average:
        return Average(self.sample, self.scenarios.weights)

    def __len__(self) -> int:
        return len(self.sample)


def check_arguments(problem: Any, source: Any) -> None:
    check_type("The first argument", problem, Problem, "a bp.Problem")
    if not isinstance(source, Source):
        raise ModelError(
            f"The source must be a Posterior or Scenarios, not a {type(source).__name__}. Use bp.fit(model), "
            "or bp.Scenarios({'name': values})."
        )


class Job:
    """`engine` knows the program without its relaxed rows; `limits` has what last stood in for them."""

    def __init__(self, problem: Problem, source: Source, settings: Settings = DEFAULTS) -> None:
        check_arguments(problem, source)
        self.reading, self.names, self.risk = problem.read(), list(problem.uncertain), problem.risk
        self.sign, self.inputs = self.reading.sign, self.reading.inputs
        takes_cones = problem.language == "cvxpy" or settings.solver is None
        proves = isinstance(source, Scenarios) and not source.is_rough
        self.settings = replace(settings, takes_cones=takes_cones, proves=proves)
        if source.assigned and source.assigned.isdisjoint(self.names):
            warnings.warn(
                f"The what-if on {listing(sorted(source.assigned))} changes nothing: the problem reads "
                f"{listing(self.names)}, and assign does not recompute other names. Assign those.",
                stacklevel=4,
            )
        self.relaxed = Relaxed(self.reading, problem.relax)
        if isinstance(source, Posterior):
            predictive = source.predictive(self.names)
            source = predictive.at(predictive.points(16, np.random.default_rng(0), centred=True))
        self.labels = [axis for name in self.names if name in source for axis in source.labels[name]]
        self.is_positional = problem.language == "cvxpy"
        self._ready = {source: Sample(self.inputs.features(source))}  # kept for its first use, and no longer
        typical = Typical.of(self._ready[source].features)
        self.engine = Engine(self.relaxed.base, typical, self.settings, self.reading.solve)
        self.service, self.limits = Service(self.relaxed, self.engine), Limits(self.engine)
        self.levels: Levels | None = None

    @property
    def is_over_latents(self) -> bool:
        return self.risk is not None and self.risk.over == "latents"

    def batch(self, scenarios: Scenarios) -> Batch:
        if self.is_over_latents and scenarios.groups is None:
            raise DataError(
                "A risk over latents needs a posterior, or Scenarios with `groups`. Or use over='outcomes'."
            )
        groups = group_codes(scenarios.groups) if self.is_over_latents else None
        if groups is not None and groups.max() == len(groups) - 1 and scenarios.outcomes.intersection(self.names):
            raise DataError(
                "A risk over latents needs several outcomes for each draw, and these scenarios have one. Pass the "
                "posterior itself."
            )
        return Batch(scenarios, self.sample(scenarios), groups)

    def sample(self, scenarios: Scenarios) -> Sample:
        return self._ready.pop(scenarios, None) or Sample(self.inputs.features(scenarios))

    def confirm_levels_on(self, batches: Sequence[Batch]) -> None:
        self.levels = Levels(self.service, [batch.average for batch in batches])

    def losses(self, x: Array, batch: Batch) -> Array:
        """Scenario by scenario, heedless of the relaxed rows."""
        return self.engine.losses(x, batch.sample)

    def outcome(self, x: Array, batch: Batch) -> tuple[Array, pd.DataFrame | None]:
        """The losses with the relaxed rows honoured, and what those rows achieve."""
        losses = self.losses(x, batch)
        return self.service.outcome(x, batch.average, losses) if self.relaxed else (losses, None)

    def measured(self, losses: Array, weights: Array, groups: Array) -> float:
        if not np.isfinite(losses).all():
            return np.inf
        return float(weights @ losses) if self.risk is None else self.risk.of(losses, weights, groups)

    def value(self, x: Array, batch: Batch) -> float:
        return self.measured(self.outcome(x, batch)[0], batch.scenarios.weights, batch.groups)

    def decide(self, batch: Batch, start: Array = None, guards: Sequence[Sample] = ()) -> Solution:
        """The best decision on a batch. It must be feasible in the `guards` too."""
        average = _guarded(batch.average, guards)

        def solve(limits: Limits) -> Solution:
            if self.risk is None:
                return self._in_own_terms(limits.engine.minimise([average], start, coupling=limits.coupling))
            groups = None if batch.groups is None else np.pad(batch.groups, (0, len(average.sample) - len(batch)))
            return self._in_own_terms(
                risk.minimise(limits.engine, Measure(self.risk, average, groups), start, limits.coupling)
            )

        if not self.relaxed:
            return self._checked(solve(self.limits), batch)
        levels = self.levels or Levels(self.service, [batch.average])
        solution, self.limits = levels.solve(average, solve, lambda x: self.value(x, batch))
        return self._checked(solution, batch)

    def minimise(self, averages: list[Average], batch: Batch, start: Array, guards: Sequence[Sample]) -> Solution:
        """The decision with the least largest average, within the last limits. `batch` illustrates a failure."""
        averages = [_guarded(averages[0], guards), *averages[1:]]
        solution = self.limits.engine.minimise(averages, start, coupling=self.limits.coupling)
        return self._checked(self._in_own_terms(solution), batch)

    def _in_own_terms(self, solution: Solution) -> Solution:
        """Without the columns and rows that stood in for relaxed ones."""
        if solution.x is None or not self.relaxed:
            return solution
        duals = None
        if solution.duals is not None:
            duals = np.full(self.relaxed.form.shape[0], np.nan)
            duals[self.relaxed.kept] = solution.duals[: len(self.relaxed.kept)]
        return replace(solution, x=solution.x[: self.reading.form.decisions], duals=duals)

    def _checked(self, solution: Solution, batch: Batch) -> Solution:
        if solution.status == "infeasible":
            raise infeasibility.of_program(self.engine, self.inputs, batch.scenarios, batch.sample)
        if solution.status == "unbounded":
            raise diagnosis.unbounded()
        return solution

    def infeasible(self, x: Array, batch: Batch, losses: Array, share: float, lead: str) -> Exception:
        return infeasibility.of_decision(
            self.engine, self.inputs, batch.scenarios, batch.sample, x, losses, share, lead
        )

    def first_guess(self, batch: Batch) -> Solution:
        """Something to return if time runs out: the decision for a few scenarios, given at least a second."""
        engine = self.engine.of(self.relaxed.base)
        engine.settings = self.settings.lasting(max(1.0, self.settings.seconds / 4))
        few = batch.average.thinned(min(8, len(batch)))
        try:
            if self.relaxed:
                levels = self.levels or Levels(self.service, [batch.average])
                limits = levels.limits(few, levels.allowances)
                limits.engine.settings = engine.settings
                solution = self._in_own_terms(limits.engine.minimise([few], coupling=limits.coupling))
                is_sound = (
                    solution.x is not None
                    and not (limits.coupling or self.relaxed.tails)
                    and levels.hold_at(solution.x)
                )
                return Solution("time_limit", solution.x if is_sound else None, gap=np.inf)
            return Solution("time_limit", engine.minimise([few]).x, gap=np.inf)
        except SolverError:
            return Solution("time_limit")


def _guarded(average: Average, guards: Sequence[Sample]) -> Average:
    if not guards:
        return average
    features = np.hstack([average.sample.features, *(guard.features for guard in guards)])
    return Average(
        Sample(features), np.pad(average.weights, (0, features.shape[1] - len(average.weights))), average.constant
    )
