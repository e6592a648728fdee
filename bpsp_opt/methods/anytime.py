"""Deciding by a deadline: there is a decision to fall back on before the search starts, and a bound after it."""

import time
from collections.abc import Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.bounds import quick_bound
from bpsp_opt.algorithms.contract import SampledProgram
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Effort
from bpsp_opt.errors import Error, SolverError
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.methods.sampling.levels import Levels, Limits
from bpsp_opt.program.samples import Sample
from bpsp_opt.scenarios import Scenarios

GUESS_SCENARIOS = 8
GUESS_EFFORT = Effort(gap=1e-2, proves=False)
# Shares of all the time that the call has left.
GUESSING, JUDGING, BOUNDING = 0.4, 0.6, 0.3
CHECKING = 1.5  # times as long as judging the fallback took is kept back, to check the search's answer


def decide(job: Job, batch: Batch, start: Floats | None = None, guards: Sequence[Sample] = ()) -> Verified:
    """As `job.decide`, but with a decision in any case: `start` or a first guess, if time runs out."""
    if not clock.is_limited():
        return job.decide(batch, start, guards)
    fallback = Verified("time_limit", start, algorithm=job.planner.for_large_samples(SampledProgram(job.program)).name)
    # With nothing to thin, a first guess would be the search itself, so it waits until that has failed.
    if start is None and job.program.structure.count:
        fallback = _first_guess(job, batch)
    began = time.monotonic()
    fallback = _judged(job, batch, fallback)
    found = Verified("time_limit")
    with suppress(clock.OutOfTime), clock.sparing(min(CHECKING * (time.monotonic() - began), clock.seconds_left() / 2)):
        found = job.decide(batch, fallback.x, guards)
    if found.status != "time_limit":
        return found
    if found.x is None and fallback.x is None and not job.program.structure.count:
        fallback = _judged(job, batch, _first_guess(job, batch))
    best = found if found.value <= fallback.value else replace(fallback, bound=found.bound)
    if best.x is None:
        raise clock.OutOfTime("`time_limit` ran out before any feasible decision was found. Allow more time.")
    if best.bound == -np.inf:
        with suppress(SolverError), clock.overtime(BOUNDING):
            best = replace(best, bound=quick_bound(job.sampled(batch, Limits(job.program)), job.hindsight))
    return replace(best, bound=float(np.minimum(best.bound, best.value)))


def _first_guess(job: Job, batch: Batch) -> Verified:
    """A rough decision for the mean loss in a few scenarios."""
    few = batch.average.thinned(min(GUESS_SCENARIOS, len(batch)))
    rough = copy(job)
    rough.risk, rough.planner = None, copy(job.planner)
    rough.planner.effort, rough.planner.tol = GUESS_EFFORT, 10 * GUESS_EFFORT.gap
    with suppress(Error), clock.overtime(GUESSING):  # the search itself will meet any fault, and explain it
        if job.relaxed:
            rough.levels = copy(job.levels) or Levels(job.service, [batch.average])
        found = rough.decide(Batch(Scenarios({"weights": few.weights}, few.weights), few.sample))
        return Verified("time_limit", found.x, algorithm=found.algorithm)
    return Verified("time_limit")


def _judged(job: Job, batch: Batch, guess: Verified) -> Verified:
    """With its value on the batch; or with no decision, if it is infeasible or misses a target there."""
    if guess.x is not None:
        with suppress(clock.OutOfTime), clock.overtime(JUDGING):
            job.evaluate(guess.x, batch)
            losses, achieved = job.outcome(guess.x, batch)
            value = job.measured(losses, batch.weights, batch.groups)
            # Under a posterior, fresh scenarios have the last word on the targets.
            misses = job.levels is None and achieved is not None and (achieved.surplus < -achieved.slack).any()
            if np.isfinite(value) and not misses:
                return replace(guess, value=value)
    return Verified("time_limit")
