"""Minimising an expectation: how many scenarios to use, and whether the decision holds beyond them."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import InfeasibleError, SolverError
from bpsp_opt.methods.assessment import Assessment, assess
from bpsp_opt.methods.infeasibility import follows_the_extreme
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.methods.sampler import Sampler
from bpsp_opt.progress import progress
from bpsp_opt.solvers.samples import Sample, Solution

GROWTH = 4
JUST_BEYOND, FAR_BEYOND, FARTHEST = 1.25, 2.6, 27.0  # times as many standard deviations as the sample has


@dataclass
class Outcome:
    """A decision, the batch that it was chosen on, and what it is worth."""

    solution: Solution
    batch: Batch
    assessment: Assessment
    history: list[dict[str, Any]] = field(default_factory=list)
    guards: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    spread: float = 0.0


def _in_time(job: Job, batch: Batch, previous: Solution | None, guards: list[Sample]) -> Solution:
    """The batch's decision or, if time runs out, the best one known."""
    if previous is None and np.isfinite(job.settings.deadline):
        previous = job.first_guess(batch)
    known = [] if previous is None or previous.x is None else [replace(previous, status="time_limit", duals=None)]
    if job.settings.seconds > 0 or not known:
        solution = job.decide(batch, known[0].x if known else None, guards)
        if solution.status != "time_limit":
            return solution
        known += [solution] * (solution.x is not None)
    values = [job.value(solution.x, batch) for solution in known]
    if not np.isfinite(values).any():
        raise SolverError("`time_limit` ran out before any feasible decision was found. Allow more time.")
    return known[int(np.argmin(values))]


def on_scenarios(job: Job, batch: Batch) -> Outcome:
    solution = _in_time(job, batch, None, [])
    assessment = assess(job, solution.x, [batch])
    if assessment.failure:
        lead = "The solver's decision misses its own tolerances, and is infeasible"
        raise job.infeasible(solution.x, *assessment.failure, assessment.infeasible_share, lead)
    return Outcome(solution, batch, assessment, [{"scenarios": len(batch), "value": job.sign * assessment.value}])


def on_posterior(sampler: Sampler, n: int | None, tol: float) -> Outcome:
    """Grow the sample until its estimated optimality gap is under `tol` spreads, unless `n` fixes it."""
    job, fixed = sampler.job, n is not None
    if job.relaxed.events:
        job.confirm_levels_on(sampler.for_levels())
    n = n or sampler.affordable(0.015, 32, 4096, solving=True)
    cap = n if fixed else sampler.cap(GROWTH * n)
    history: list[dict[str, Any]] = []
    previous, guards = None, []  # type: ignore[var-annotated]
    with progress("Sample sizes") as step:
        while True:
            batch = sampler.for_solving(n)
            solution = _in_time(job, batch, previous, guards)
            losses, spread = job.engine.losses_and_spread(solution.x, batch.sample, batch.scenarios.weights)
            if job.relaxed:  # the doubt is then in the constraints, and may hardly show in the loss
                spread += 0.1 * np.abs(job.relaxed.base.cost.base[: len(solution.x)] * solution.x).sum()
            honoured = job.outcome(solution.x, batch)[0] if job.relaxed else losses
            value = job.measured(honoured, batch.scenarios.weights, batch.groups)
            gap = np.nan if previous is None else _gap(job, batch, previous.x, solution.x, losses, spread)
            history.append({"scenarios": n, "value": job.sign * value, "gap": gap})
            is_last = GROWTH * n > cap or solution.status == "time_limit"
            if is_last or gap <= tol:
                solution = _guarded(sampler, batch, solution, guards)
                assessment = confirmed(sampler, solution.x, n if solution.status != "time_limit" else 0)
                if is_last or not _is_surprise(assessment, honoured, batch.groups, (tol + 2 / n) * spread):
                    break
            previous, n = solution, GROWTH * n
            step()
    outcome = Outcome(solution, batch, assessment, history, guards, spread=spread)
    if solution.status == "local" and solution.gap > tol * spread and job.reading.form.is_linear:
        outcome.notes.append(
            "The whole-number choices are the best found, not proven the best. For a proof, which may take long, "
            "solve on posterior.scenarios(n)."
        )
    if gap > tol and solution.status != "time_limit":
        outcome.notes.append(
            f"The sample reached its cap with an estimated gap of {gap:.2g} spreads, above tol={tol:g}."
        )
    return outcome


def _gap(job: Job, batch: Batch, earlier: Array, x: Array, losses: Array, spread: float) -> float:
    """The earlier decision's excess holds both samples' regrets, of which this one's is a fifth."""
    if np.array_equal(earlier, x) or not spread > 0:
        return 0.0
    before, weights = job.losses(earlier, batch), batch.scenarios.weights
    before = np.where(np.isfinite(before), before, losses)
    excess = job.measured(before, weights, batch.groups) - job.measured(losses, weights, batch.groups)
    return abs(excess) / (GROWTH + 1) / spread  # negative where the earlier one leant on a relaxed row


def _is_surprise(assessment: Assessment, losses: Array, groups: Array, allowed: float) -> bool:
    """Whether fresh scenarios hold losses that the sample gave no sign of. Its clipped tails are `allowed`."""
    if groups is not None:
        losses = np.bincount(groups, losses) / np.bincount(groups)
    miss = abs(np.mean(assessment.losses) - np.mean(losses))
    return bool(miss > max(allowed, 4 * np.std(losses) / np.sqrt(len(losses)), 1e-6 * np.abs(losses).mean()))


def confirmed(sampler: Sampler, x: Array, solved_on: int) -> Assessment:
    assessment = assess(sampler.job, x, sampler.fresh(sampler.fresh_count(solved_on)))
    if assessment.failure:
        lead = "The decision fits its own sample, but on fresh draws it is infeasible"
        raise sampler.job.infeasible(x, *assessment.failure, assessment.infeasible_share, lead)
    return assessment


def _guarded(sampler: Sampler, batch: Batch, solution: Solution, guards: list[Sample]) -> Solution:
    """Make sure that a hard constraint does not merely follow the sample's most extreme scenario.

    If it does, and the outcomes are bounded, their extremes join `guards`. If they are not, this raises.
    """
    job, n = sampler.job, min(len(batch), sampler.affordable(5, 64))
    if job.engine.evaluator.always_feasible:
        return solution
    beyond = sampler.stressed(n if 4 * n < len(batch) else len(batch), JUST_BEYOND)
    failing = np.isinf(job.engine.losses(solution.x, beyond)) if len(beyond) else np.zeros(0, dtype=bool)
    if not failing.any():
        return solution
    far = [sampler.stressed(256, factor) for factor in (FAR_BEYOND, FARTHEST)]
    try:
        robust = job.decide(batch, solution.x, [Sample(beyond.features[:, failing]), far[0]])
        if robust.x is not None and np.isfinite(job.engine.losses(robust.x, far[1])).all():
            guards += far
            return robust
    except InfeasibleError:
        pass
    hopeless = job.engine.hindsight_losses(Sample(beyond.features[:, failing])) == np.inf
    if hopeless.all():  # not the decision's doing, and perhaps too rare to matter: fresh scenarios will say
        return solution
    confirmed(sampler, solution.x, len(batch))
    names = job.engine.conflict(beyond.features[:, failing][:, [np.argmin(hopeless)]], solution.x)
    raise follows_the_extreme(names)
