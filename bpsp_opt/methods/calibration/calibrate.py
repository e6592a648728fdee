"""From the NVB decision to the calibrated one."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.errors import Error, ModelError
from bpsp_opt.inference.beliefs import Parametric, PointMass
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.inference.variational.elbo import Optimum, affords_full_rank
from bpsp_opt.methods.calibration.minmax import LCVB, RSVB, MinMax
from bpsp_opt.methods.calibration.point_tilting import PointTilting
from bpsp_opt.methods.calibration.tilting import Draws, Tilting
from bpsp_opt.methods.sampling import sizes
from bpsp_opt.methods.sampling.sampler import Sampler

SECONDS, FEWEST, MOST = 0.1, 256, 1 << 15  # the sample for each q
PROBE_SCENARIOS = 512
BAYES_SHARE = 0.3  # of the time left


def calibrate(
    sampler: Sampler, method: LCVB | RSVB, nvb: sizes.Outcome, n: int | None, tol: float
) -> tuple[sizes.Outcome, Posterior]:
    """The min-max decision, and its tilted q. Out of time, they are those of NVB."""
    posterior = sampler.posterior
    try:
        with clock.share(sizes.SEARCH_SHARE):
            _check_losses_are_independent(sampler, method, nvb, tol)
            n = n or max(len(nvb.batch), sampler.to_solve(SECONDS, FEWEST, MOST))
            tilting = tilting_of(sampler, n)
            search = MinMax(tilting, method, nvb, tol)
            found, candidate = search.solve(_bayes_decision(sampler, nvb))
    except clock.OutOfTime:
        return replace(nvb, found=replace(nvb.found, status="time_limit", bound=np.nan)), posterior
    assert found.x is not None
    is_unmoved = np.array_equal(found.x, nvb.x)
    assessment = nvb.assessment if is_unmoved else sizes.confirmed(sampler, found.x, nvb.batch)
    outcome = replace(nvb, found=found, assessment=assessment, history=search.history, notes=nvb.notes + search.notes)
    return outcome, tilting.posterior(candidate)


def tilting_of(sampler: Sampler, n: int) -> Tilting | PointTilting:
    posterior = sampler.posterior
    if isinstance(posterior.belief, PointMass):
        return PointTilting(sampler, posterior.belief, n)
    assert posterior.optimum is not None
    return Tilting(sampler, posterior.optimum, n)


def _check_losses_are_independent(sampler: Sampler, method: LCVB | RSVB, nvb: sizes.Outcome, tol: float) -> None:
    job = sampler.job
    extra = job.outcome(nvb.x, nvb.batch)[0] - job.losses(nvb.x, nvb.batch)
    if extra.mean() > tol * nvb.spread + 1e-9 * abs(nvb.assessment.value):
        raise ModelError(
            "A relaxed constraint makes the recourse costlier, so one scenario's loss depends on the others, "
            f"and {method} has no G to calibrate. Use 'nvb' or 'bayes'."
        )


def _bayes_decision(sampler: Sampler, nvb: sizes.Outcome) -> Verified | None:
    """With integers the linearised step can stop early, so this is scored too, where refining is cheap."""
    job, posterior = sampler.job, sampler.posterior
    if job.reading.form.integer.any() and posterior.optimum and affords_full_rank(posterior.optimum.bound.density):
        with suppress(Error), clock.share(BAYES_SHARE):
            batch = Sampler(job, posterior.refine(sampler.seed), sampler.seed).for_solving(len(nvb.batch))
            found = job.minimise({batch.average: batch}, nvb.x, nvb.guards)
            return None if found.x is None else found
    return None


@quietly
def check_exponential_moment(sampler: Sampler, x: Floats, rate: float, optimum: Optimum) -> None:
    """Raise if exp(rate x G) has no mean under the posterior, whose far tail no draw reaches."""
    job = sampler.job
    under_q = sampler.posterior.holding(Parametric(optimum.bound.density, optimum.q), "probe")

    def utility(draws: Draws) -> Floats:
        return rate * draws.means(job.losses(x, draws.batch))

    with suppress(clock.OutOfTime), clock.overtime(sizes.SEARCH_SHARE):
        tilting = Tilting(Sampler(job, under_q, sampler.seed), optimum, PROBE_SCENARIOS)
        tilting.check_bounded(utility, tilting.strides(utility))
