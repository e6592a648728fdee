"""`Job`: one reading of a problem, which says what a decision gives on a batch and which decision is best."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from bpsp_opt.algorithms.contract import FEW_INTEGERS, SampledProgram, WarmStart
from bpsp_opt.algorithms.planner import Planner
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.arrays import Floats, Ints, group_codes
from bpsp_opt.backends.answer import Effort
from bpsp_opt.backends.backend import Backend
from bpsp_opt.errors import DataError, InfeasibleError, ModelError, check_type, listing
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.infeasibility import Infeasibility
from bpsp_opt.methods.sampling.levels import Levels, Limits
from bpsp_opt.program.form import AT_MOST
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.samples import Average, Measure, Sample
from bpsp_opt.recourse.evaluator import Losses
from bpsp_opt.recourse.hindsight import Hindsight
from bpsp_opt.recourse.program import Program, unbounded
from bpsp_opt.recourse.service import Achieved, Service
from bpsp_opt.reformulate.magnitudes import Typical
from bpsp_opt.reformulate.relaxed import Relaxed
from bpsp_opt.scenarios import Scenarios

Source = Posterior | Scenarios
TOL = 1e-3
# Searches aim at this share of `tol`. Given scenarios have an exact answer, but a sample's has an error anyway.
GIVEN_GAP, SAMPLED_GAP = 1e-3, 1e-2
TYPICAL_SCENARIOS = 16  # drawn to choose the units
ROUGH_TUNING = 2  # times the usual gap


@dataclass(frozen=True)
class Batch:
    """Scenarios, with the features that they give the program. `groups` is set for a risk over latents.

    `known` keeps the losses that `verify` has computed, by decision.
    """

    scenarios: Scenarios
    sample: Sample
    groups: Ints | None = None
    known: dict[bytes, Losses] = field(default_factory=dict)

    @property
    def weights(self) -> Floats:
        return self.scenarios.weights

    @property
    def average(self) -> Average:
        return Average(self.sample, self.weights)

    def __len__(self) -> int:
        return len(self.sample)


def check_arguments(problem: Any, source: Any) -> None:
    check_type("The first argument", problem, Problem, "a bp.Problem")
    if not isinstance(source, Source):
        raise ModelError(
            f"The source must be a Posterior or Scenarios, not a {type(source).__name__}. Use bp.fit(model), "
            "or bp.Scenarios({'name': values})."
        )


def refuse_time(problem: Problem) -> None:
    if problem.time is not None:
        raise ModelError(
            "This call does not carry over to a problem with `time`, since it would let later periods see the future. "
            "bp.solve, bp.sweep and bp.backtest do, and result.simulate runs a policy on any source."
        )


class Job:
    """`program` lacks the relaxed rows, and `limits` has what last stood in for them.

    Decisions are in the user's units, and values in the form's sign: less is better. `as_written` keeps
    the columns that only add up costs.
    """

    is_over_time = False

    def __init__(
        self,
        problem: Problem,
        source: Source,
        solver: Any = None,
        tol: float = TOL,
        algorithm: str | None = None,
        as_written: bool = False,
    ) -> None:
        check_arguments(problem, source)
        if not self.is_over_time:
            refuse_time(problem)
        proves = isinstance(source, Scenarios) and not source.is_rough
        effort = Effort(tol * (GIVEN_GAP if proves else SAMPLED_GAP), proves)
        self.planner = Planner(effort, tol, algorithm)
        self.problem, self.names, self.risk = problem, list(problem.uncertain), problem.risk
        self.reading = problem.read_for(source if isinstance(source, Scenarios) else partial(self._drawn, source))
        self.sign, self.inputs = self.reading.sign, self.reading.inputs
        if source.assigned and source.assigned.isdisjoint(self.names):
            warnings.warn(
                f"The what-if on {listing(sorted(source.assigned))} changes nothing: the problem reads "
                f"{listing(self.names)}. Assign one of those, or in a posterior a name that they depend on.",
                stacklevel=4,
            )
        if isinstance(source, Posterior):
            source = self._drawn(source, TYPICAL_SCENARIOS)
        self.labels = [axis for name in self.names if name in source for axis in source.labels[name]]
        self.is_positional = problem.language == "cvxpy"
        self._ready = {source: Sample(self.inputs.features(source))}  # kept for its first use, and no longer
        typical = Typical.of(self._ready[source].features, source.weights)
        self.relaxed = Relaxed(self.reading, problem.relax, typical, as_written)
        self.program = Program(self.relaxed.base, typical, Backend(str(problem.language), solver))
        self.hindsight = Hindsight(self.program)
        self.infeasibility = Infeasibility(self.program, self.hindsight, self.inputs)
        self.service, self.limits = Service(self.relaxed, self.program), Limits(self.program)
        self.levels: Levels | None = None  # without them, each batch is taken as the whole distribution

    def _drawn(self, posterior: Posterior, n: int) -> Scenarios:
        predictive = posterior.predictive(self.names)
        return predictive.at(predictive.points(n, np.random.default_rng(0), centred=True))

    @property
    def is_over_latents(self) -> bool:
        return self.risk is not None and self.risk.over == "latents"

    @property
    def is_hard(self) -> bool:
        """Whether one solve takes seconds however few its scenarios: many integers, and recourse that ties them."""
        form = self.program.form
        is_general = self.planner.for_large_samples(SampledProgram(self.program)).name not in ("averaged", "separable")
        return is_general and bool(form.integer[: form.decisions].sum() > FEW_INTEGERS)

    def needs_tied_solves(self) -> bool:
        """Whether the relaxed rows put all scenarios into one extensive form."""
        if not (self.relaxed.ties_scenarios or (self.levels is not None and self.levels.ties_scenarios)):
            return False
        if self.levels is None or self.risk is not None:
            return True
        return self.planner.for_large_samples(self.levels.rough_limits().sampled([])).name == "extensive"

    def batch(self, scenarios: Scenarios) -> Batch:
        if not self.is_over_latents:
            return Batch(scenarios, self.sample(scenarios))
        if scenarios.groups is None:
            raise DataError(
                "A risk over latents needs a posterior, or Scenarios with `groups`. Or use over='outcomes'."
            )
        groups = group_codes(scenarios.groups)
        if groups.max() == len(groups) - 1 and scenarios.outcomes.intersection(self.names):
            raise DataError(
                "A risk over latents needs several outcomes for each draw, and these scenarios have one. Pass the "
                "posterior itself."
            )
        return Batch(scenarios, self.sample(scenarios), groups)

    def sample(self, scenarios: Scenarios) -> Sample:
        return self._ready.pop(scenarios, None) or Sample(self.inputs.features(scenarios))

    def losses(self, x: Floats, batch: Batch) -> Floats:
        """Scenario by scenario, heedless of the relaxed rows."""
        known = batch.known.get(x.tobytes())
        return self.program.losses(x, batch.sample) if known is None else known.total

    def losses_on(self, x: Floats, sample: Sample) -> Floats:
        return self.program.losses(x, sample)

    def evaluate(self, x: Floats, batch: Batch) -> Losses:
        """The same with their spread, kept with the batch."""
        if x.tobytes() not in batch.known:
            batch.known[x.tobytes()] = self.program.evaluate(x, batch.sample, batch.weights)
        return batch.known[x.tobytes()]

    def outcome(self, x: Floats, batch: Batch) -> tuple[Floats, Achieved | None]:
        """The losses with the relaxed rows honoured, and what those rows achieve."""
        losses = self.losses(x, batch)
        return self.honoured(x, batch, losses) if self.relaxed else (losses, None)

    def honoured(self, x: Floats, batch: Batch, losses: Floats) -> tuple[Floats, Achieved]:
        """The same, given the losses that are heedless of them."""
        measure = None if self.risk is None else Measure(self.risk, batch.average, batch.groups)
        return self.service.outcome(x, batch.average, losses, measure, is_all=self.levels is None)

    def measured(self, losses: Floats, weights: Floats, groups: Ints | None) -> float:
        if not np.isfinite(losses).all():
            return np.inf
        return float(weights @ losses) if self.risk is None else self.risk.of(losses, weights, groups)

    def value(self, x: Floats, batch: Batch) -> float:
        return self.measured(self.outcome(x, batch)[0], batch.weights, batch.groups)

    def sampled(self, batch: Batch, limits: Limits, guarded: Average | None = None) -> SampledProgram:
        """`guarded` is the batch's average with its guards, if it has any."""
        average = guarded or batch.average
        if self.risk is None:
            return limits.sampled([average])
        groups = None if batch.groups is None else np.pad(batch.groups, (0, len(average.sample) - len(batch)))
        return limits.sampled([average], Measure(self.risk, average, groups))

    def decide(self, batch: Batch, start: Floats | None = None, guards: Sequence[Sample] = ()) -> Verified:
        """The best decision on a batch, which is also feasible in the `guards`. Out of time, there may be none."""
        average = batch.average.with_guards(list(guards))

        def solve(limits: Limits) -> Verified:
            nonlocal start
            found = self._in_own_terms(self._solve(self.sampled(batch, limits, average), [batch], start), limits)
            start = start if found.x is None else found.x
            return found

        if not self.relaxed:
            return self._unless_impossible(solve(self.limits), batch)
        levels, effort = self.levels or Levels(self.service, [batch.average]), self.planner.effort
        # A stand-in that is tuned only roughly is not worth solving finely.
        self.planner.effort = replace(effort, gap=effort.gap * ROUGH_TUNING, proves=False) if levels.is_dear else effort
        try:
            found, self.limits = levels.solve(average, solve, lambda x: self.value(x, batch))
        finally:
            self.planner.effort = effort
        return self._unless_impossible(found, batch)

    def minimise(
        self, averages: dict[Average, Batch], start: Floats, guards: Sequence[Sample], warm: WarmStart | None = None
    ) -> Verified:
        """The decision with the least largest of these averages of batches, within the last limits."""
        (first, *others), batches = averages, list(averages.values())
        sampled = self.limits.sampled([first.with_guards(list(guards)), *others])
        found = self._in_own_terms(self._solve(sampled, batches, start, warm), self.limits)
        return self._unless_impossible(found, batches[0])

    def _solve(
        self, sampled: SampledProgram, batches: list[Batch], start: Floats | None, warm: WarmStart | None = None
    ) -> Verified:
        found = self.planner.solve(sampled, start, warm)
        if found.x is not None and sampled.program is self.program:
            for batch, losses in zip(batches, found.losses):
                batch.known[found.x.tobytes()] = replace(losses, total=losses.total[: len(batch)])  # less the guards
        return found

    def _in_own_terms(self, found: Verified, limits: Limits) -> Verified:
        """Without the columns and rows that stood in for relaxed ones."""
        if found.x is None or not self.relaxed:
            return found
        duals, relaxed = None, self.relaxed
        if found.duals is not None:
            duals = np.full(relaxed.form.shape[0], np.nan)
            duals[relaxed.kept] = found.duals[: len(relaxed.kept)]
            if limits.averaged is not None:
                # A row that was turned round into >= has its price turned back.
                is_turned = self.reading.form.sense[relaxed.averaged] == AT_MOST
                duals[relaxed.averaged] = np.where(is_turned, -1, 1) * found.duals[limits.averaged]
        return replace(found, x=found.x[: self.reading.form.decisions], duals=duals)

    def _unless_impossible(self, found: Verified, batch: Batch) -> Verified:
        if found.status == "infeasible":
            raise self.infeasibility.of_program(batch.scenarios, batch.sample)
        if found.status == "unbounded":
            raise unbounded()
        return found

    def infeasible(self, x: Floats, batch: Batch, losses: Floats, share: float, lead: str) -> InfeasibleError:
        return self.infeasibility.of_decision(x, batch.scenarios, batch.sample, losses, share, lead)
