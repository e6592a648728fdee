"""LCVB over time. G is the cost of the whole policy given the latents."""

from dataclasses import replace
from functools import partial

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import power_of_two
from bpsp_opt.errors import ModelError
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.calibration.calibrate import tilting_of
from bpsp_opt.methods.calibration.minmax import LCVB, ON_REGRET, not_positive
from bpsp_opt.methods.calibration.utility import NotPositive, Utility
from bpsp_opt.methods.over_time.job import PolicyJob
from bpsp_opt.methods.sampling.sampler import Sampler
from bpsp_opt.periods.chain import Paths
from bpsp_opt.periods.training import Trained

SECONDS, FEWEST = 1.0, 256  # the paths for each q


def calibrate(sampler: Sampler, method: LCVB, nvb: Trained, paths: Paths) -> tuple[Trained, Posterior, list[str]]:
    """One step of the min-max from the NVB policy: tilt q towards where it does badly, and learn again under that q.

    The gradient of log G weighs each draw of the latents by 1 / G, so the paths are weighed likewise.
    """
    job, notes = sampler.job, []
    assert isinstance(job, PolicyJob)
    if len(job.levels_scaled):
        raise ModelError("With `time`, LCVB cannot keep an `OnAverage` target, since it tilts q. Use 'nvb' or 'bayes'.")
    x, utility, given = job.decision, Utility(job, 0.0, method.offset), job.given
    try:
        count = power_of_two(
            SECONDS * 1e6 / nvb.policy.layout.running_microseconds, FEWEST, max(FEWEST, len(paths.weights))
        )
        tilting = tilting_of(sampler, count)
        try:
            top = tilting.ascend(tilting.base, partial(utility.of, x))
        except NotPositive:
            if method.offset is not None:
                raise not_positive(method) from None
            utility, notes = replace(utility, on_regret=True), [ON_REGRET]
            top = tilting.ascend(tilting.base, partial(utility.of, x))
        weights = np.repeat(top.weights * utility.slopes(x, top.draws), top.draws.repeats)
        trained = job.learn(Paths(top.draws.batch.sample.features, weights / weights.sum(), paths.ends), True)
        job.decide_now()
    except clock.OutOfTime:
        job.policy, job.given = nvb.policy, given
        return replace(nvb, is_late=True), sampler.posterior, []
    # The first bound is for q itself, under which the value is judged.
    return replace(trained, bound=nvb.bound, history=nvb.history), tilting.posterior(top), notes
