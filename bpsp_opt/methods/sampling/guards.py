"""Hard constraints on outcomes: a decision must not merely follow its sample's most extreme scenario."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.arrays import Floats
from bpsp_opt.errors import InfeasibleError
from bpsp_opt.methods.job import Batch
from bpsp_opt.methods.sampling.sampler import Sampler
from bpsp_opt.program.samples import Sample

# Times as many standard deviations as the sample has. The last reaches the end of any bounded outcome.
JUST_BEYOND, FAR_BEYOND, FARTHEST = 1.25, 2.6, 27.0
SECONDS, FEWEST, FAR_SCENARIOS = 5, 64, 256


def guarded(
    sampler: Sampler, batch: Batch, found: Verified, guards: list[Sample], confirm: Callable[[Floats], object]
) -> Verified:
    """If the decision fails just beyond its sample and the outcomes are bounded, their extremes join `guards`.

    If they are not bounded, this raises. `confirm` raises first if fresh scenarios can say how often it fails.
    """
    job, x = sampler.job, found.x
    if job.program.evaluator.always_feasible or x is None:
        return found
    affordable = sampler.to_evaluate(SECONDS, FEWEST)
    beyond = sampler.stressed(affordable if 4 * affordable < len(batch) else len(batch), JUST_BEYOND)
    failing = beyond.features[:, np.isinf(job.program.losses(x, beyond))] if len(beyond) else beyond.features
    if not failing.shape[1]:
        return found
    far, farthest = (sampler.stressed(FAR_SCENARIOS, factor) for factor in (FAR_BEYOND, FARTHEST))
    with suppress(InfeasibleError):
        robust = job.decide(batch, x, [Sample(failing), far])
        if robust.x is None:
            return found
        if np.isfinite(job.program.losses(robust.x, farthest)).all():
            guards += [far, farthest]
            return robust
    is_hopeless = job.hindsight.losses(Sample(failing)) == np.inf
    if is_hopeless.all():  # not the decision's doing, and perhaps too rare to matter: fresh scenarios will say
        return found
    confirm(x)
    raise job.infeasibility.follows_the_extreme(x, failing[:, [np.argmin(is_hopeless)]])
