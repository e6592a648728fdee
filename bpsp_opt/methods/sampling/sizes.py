"""Minimising an expectation: how many scenarios to use, and whether the decision holds beyond them."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import FEW_INTEGERS
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.arrays import Floats
from bpsp_opt.errors import InfeasibleError
from bpsp_opt.methods import anytime
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.methods.sampling import tails
from bpsp_opt.methods.sampling.assessment import Assessment, assess, in_sample
from bpsp_opt.methods.sampling.guards import guarded
from bpsp_opt.methods.sampling.levels import Levels
from bpsp_opt.methods.sampling.sampler import LEVELS, QUANTILES, Sampler
from bpsp_opt.program.samples import Sample
from bpsp_opt.progress import progress

GROWTH = 4
FIRST_SECONDS, FEWEST, MOST_AT_FIRST = 0.015, 32, 4096  # the first sample
SEARCH_SHARE = 0.8  # of the time left; the rest is for fresh scenarios
DRAWING_SHARE = 0.3  # of all the time that the call has left, for samples that there must be
OWN_COST_SHARE = 0.1  # of the decision's cost counts as spread, where the doubt is in relaxed constraints
SURPRISE = 4  # standard errors between the sample's mean loss and the fresh one
MAX_CORRECTIONS = 3


@dataclass(frozen=True)
class Outcome:
    """A decision, the batch that it was chosen on, and what it is worth."""

    found: Verified
    batch: Batch
    assessment: Assessment
    history: list[dict[str, float]] = field(default_factory=list)
    guards: list[Sample] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    spread: float = 0.0

    @property
    def x(self) -> Floats:
        assert self.found.x is not None
        return self.found.x


def on_scenarios(job: Job, batch: Batch) -> Outcome:
    with clock.share(SEARCH_SHARE if job.relaxed else 1.0):  # relaxed rows are judged by another solve
        found = anytime.decide(job, batch)
    assert found.x is not None
    assessment = assess(job, found.x, [batch])
    return Outcome(found, batch, assessment, [{"scenarios": len(batch), "value": job.sign * assessment.value}])


def confirmed(sampler: Sampler, x: Floats, batch: Batch, *stream: int) -> Assessment:
    """What the decision for a batch is worth on fresh scenarios. It raises if it is infeasible in any."""
    job = sampler.job
    try:
        found = assess(job, x, sampler.fresh(sampler.fresh_count(len(batch)), *stream))
    except clock.OutOfTime:
        job.planner.trace.record("fresh scenarios", 0, "time_limit", "the value is from the solving sample")
        return tails.checked(sampler, x, in_sample(job, x, batch))
    if found.failure:
        lead = "The decision fits its own sample, but on fresh draws it is infeasible"
        raise job.infeasible(x, *found.failure, found.infeasible_share, lead)
    found = tails.checked(sampler, x, found)
    verdict = "confirmed" if found.targets.is_met.all() else "target_missed"
    job.planner.trace.record("fresh scenarios", len(found.losses), verdict, found.unsupported or "")
    return found


def on_posterior(sampler: Sampler, n: int | None, tol: float) -> Outcome:
    """Grow the sample until its estimated optimality gap is under `tol` spreads, unless `n` fixes it."""
    job = sampler.job
    with clock.overtime(DRAWING_SHARE):
        if job.relaxed:
            checks = sampler.for_levels(LEVELS) if job.relaxed.events else []
            job.levels = Levels(job.service, checks, partial(sampler.for_levels, QUANTILES))
    growth = _Growth(sampler, n, tol)
    with progress("Sample sizes") as step:
        while (assessment := growth.advance()) is None:
            step()
    notes = []
    if n is None and growth.gap > tol and not growth.is_enough and growth.found.status != "time_limit":
        notes.append(
            f"The sample reached its cap with an estimated gap of {growth.gap:.2g} spreads, above tol={tol:g}."
        )
    outcome = Outcome(growth.found, growth.batch, assessment, growth.history, growth.guards, notes, growth.spread)
    return _with_targets_met(sampler, outcome)


class _Growth:
    """`found` is the decision for `batch`, the largest sample so far, and `gap` its estimated regret in spreads."""

    def __init__(self, sampler: Sampler, n: int | None, tol: float) -> None:
        self.sampler, self.job, self.tol = sampler, sampler.job, tol
        with clock.overtime(DRAWING_SHARE):
            first = sampler.to_solve(FIRST_SECONDS, FEWEST, MOST_AT_FIRST)
            self.is_dear = self.job.is_hard or (self.job.levels is not None and self.job.levels.is_dear)
            with clock.unlimited():
                self.ample = sampler.for_one_solve(tol) if self.is_dear and n is None else np.inf
            first = int(self.ample) if np.isfinite(self.ample) and not clock.is_limited() else first
            # There may be no time for a large sample that the user has fixed, so a small one comes first.
            self.n = first if n is None or (clock.is_limited() and n > GROWTH * first) else n
            self.batch = sampler.for_solving(self.n)
        self.fixed = n
        self.cap = n or sampler.cap(GROWTH * self.n)
        self.found = Verified("time_limit")
        self.gap, self.spread, self.is_enough = np.nan, 0.0, False
        self.honoured: Floats = np.zeros(0)  # the losses on the batch, with the relaxed rows honoured
        self.history: list[dict[str, float]] = []
        self.guards: list[Sample] = []

    def advance(self) -> Assessment | None:
        """Solve on the next sample. Gives the decision's assessment once it is good enough, or the last."""
        try:
            with clock.share(SEARCH_SHARE):
                self._solve()
                is_last = GROWTH * self.n > self.cap or self.found.status == "time_limit"
                if is_last or self.is_enough:
                    confirm = partial(confirmed, self.sampler, batch=self.batch)
                    self.found = guarded(self.sampler, self.batch, self.found, self.guards, confirm)
        except clock.OutOfTime:
            if self.found.x is None:
                raise
            self.found, is_last = replace(self.found, status="time_limit"), True
        if is_last or self.is_enough:
            assert self.found.x is not None
            assessment = confirmed(self.sampler, self.found.x, self.batch)
            if is_last or assessment.unsupported or not self._is_surprise(assessment):
                return assessment
        self.n = self.fixed or GROWTH * self.n
        return None

    def _solve(self) -> None:
        job, earlier = self.job, self.found.x
        batch = self.batch if earlier is None else self.sampler.for_solving(self.n)
        found = anytime.decide(job, batch, earlier, self.guards)
        assert found.x is not None
        if earlier is not None and found.status == "time_limit" and np.array_equal(found.x, earlier):
            raise clock.OutOfTime  # the earlier sample has the same decision, and a better bound
        if earlier is None:
            self.found = found
        losses = job.evaluate(found.x, batch)
        spread = losses.spread
        if job.relaxed:
            spread += OWN_COST_SHARE * np.abs(job.relaxed.base.cost.base[: len(found.x)] * found.x).sum()
        honoured = job.outcome(found.x, batch)[0]
        gap = np.nan if earlier is None else _regret(job, batch, earlier, found.x) / (spread or np.inf)
        self.found, self.batch, self.honoured, self.gap, self.spread = found, batch, honoured, gap, spread
        # Many whole numbers fit any sample's targets too well, so their regret is set against the whole cost.
        is_rough = self.is_dear or (job.relaxed and job.program.form.integer.sum() > FEW_INTEGERS)
        self.is_enough = gap * spread <= self.tol * max(spread, losses.size) if is_rough else gap <= self.tol
        self.is_enough |= self.n >= self.ample
        value = job.sign * job.measured(honoured, batch.weights, batch.groups)
        self.history.append({"scenarios": self.n, "value": value, "gap": gap})

    def _is_surprise(self, assessment: Assessment) -> bool:
        """Whether fresh scenarios hold losses that the sample gave no sign of."""
        losses, groups = self.honoured, self.batch.groups
        if groups is not None:
            losses = np.bincount(groups, losses) / np.bincount(groups)
        # A centred sample leaves out about one scenario's worth of each tail.
        clipped = (self.tol + 2 / self.n) * self.spread
        noise = SURPRISE * np.std(losses) / np.sqrt(len(losses))
        return bool(
            abs(np.mean(assessment.losses) - np.mean(losses)) > max(clipped, noise, 1e-6 * np.abs(losses).mean())
        )


def _regret(job: Job, batch: Batch, earlier: Floats, x: Floats) -> float:
    """An estimate of what `x` loses to sampling, from how much better than the earlier decision it does.

    Regret falls as one over the sample's size. The difference on this batch is about the sum of the two
    decisions' regrets, which is GROWTH + 1 times that of `x`.
    """
    if np.array_equal(earlier, x):
        return 0.0
    before, after = job.losses(earlier, batch), job.losses(x, batch)
    before = np.where(np.isfinite(before), before, after)
    excess = job.measured(before, batch.weights, batch.groups) - job.measured(after, batch.weights, batch.groups)
    return abs(excess) / (GROWTH + 1)  # it is negative where the earlier decision leant on a relaxed row


def _with_targets_met(sampler: Sampler, outcome: Outcome) -> Outcome:
    """A decision fits its sample's targets better than the truth's. So ask for more, and confirm anew."""
    job = sampler.job
    for correction in range(1, MAX_CORRECTIONS + 1):
        targets = outcome.assessment.targets
        if job.levels is None or (targets.is_met.all() and not targets.look_short):
            break
        job.levels.tighten(targets.shortfalls)
        found = Verified("time_limit")
        try:
            with suppress(clock.OutOfTime), clock.share(SEARCH_SHARE):
                clock.check()
                found = job.decide(outcome.batch, outcome.x, outcome.guards)
        except InfeasibleError:
            break
        if found.x is None:
            is_cut_short = found.status == "time_limit" and not targets.is_met.all()
            return replace(outcome, found=replace(outcome.found, status="time_limit")) if is_cut_short else outcome
        assessment = confirmed(sampler, found.x, outcome.batch, correction)
        found = replace(found, status="time_limit") if outcome.found.status == "time_limit" else found
        outcome = replace(outcome, found=found, assessment=assessment)
    return outcome
