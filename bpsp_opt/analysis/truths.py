"""The best decisions if the latents were known, for draws of them from the posterior."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, power_of_two
from bpsp_opt.methods import anytime
from bpsp_opt.methods.job import Batch
from bpsp_opt.methods.sampling.sampler import BOUNDING, Sampler
from bpsp_opt.progress import progress
from bpsp_opt.sampling import generator, uniforms

FEW = 16  # scenarios on which a hard program can be solved to a proof, and truths to solve it for
JUDGED_ON = 256  # scenarios on which a hard program's decisions are then compared
# Nominal seconds, and the least and most that they buy.
INNER = 0.02, 64, 512  # outcomes for each truth
SECONDS, FEWEST_TRUTHS, MOST_TRUTHS = 8, 32, 256
OVERHEAD = 16  # of one solve, in scenarios
POOL_SECONDS, POOL_INNER, LARGEST_POOL = 0.3, 16, 32768  # the draws among which the truths are stratified
TRUTH_SHARE = 0.25  # of the time left, for any one truth


@dataclass(frozen=True)
class Informed:
    """For each truth: the best decision, its value, and the value of ours."""

    decisions: Floats
    best: Floats
    ours: Floats


def knowing_the_latents(sampler: Sampler, x: Floats) -> Informed:
    """Under a time limit, for as many truths as it allows."""
    job, predictive = copy(sampler.job), sampler.predictive
    job.levels = None  # a level then holds under each truth's own outcomes
    solved_on = judged_on = sampler.to_solve(*INNER) if predictive.outcome_width else 1
    count = power_of_two(sampler.to_solve(SECONDS, 1, 1 << 20) / (solved_on + OVERHEAD), FEWEST_TRUTHS, MOST_TRUTHS)
    if job.is_hard:
        solved_on, judged_on, count = (FEW, JUDGED_ON, FEW) if predictive.outcome_width else (1, 1, FEW)
    count, rng = count if predictive.belief.width else 1, generator(sampler.seed, BOUNDING)
    with clock.overtime(TRUTH_SHARE):
        latents = _truths(sampler, x, count, rng)

    def given(truth: int, n: int) -> Batch:
        points = uniforms(n, predictive.outcome_width, rng, centred=True)
        return job.batch(predictive.given({name: values[[truth]] for name, values in latents.items()}, points, n))

    rows: list[tuple[Floats, float, float]] = []
    with progress("Solving for each truth", count) as step, suppress(clock.OutOfTime):
        for truth in _spread_out(count):
            with clock.share(TRUTH_SHARE) if rows else clock.overtime(TRUTH_SHARE):
                batch = given(truth, judged_on)
                found = anytime.decide(job, batch if solved_on == judged_on else given(truth, solved_on), x)
                assert found.x is not None
                ours, best = job.value(x, batch), job.value(found.x, batch)
            if found.status == "time_limit" and rows and best >= ours:  # it would only pass for no regret
                break
            rows.append((found.x, best if solved_on == judged_on else min(best, ours), ours))
            step()
            clock.check()
    if not rows:
        raise clock.OutOfTime
    return Informed(*map(np.array, zip(*rows)))


def _spread_out(count: int) -> list[int]:
    """0 to count - 1 in bit-reversed order, so that any first few of the strata cover them evenly."""
    return sorted(range(count), key=lambda i: f"{(i + count // 2) % count:032b}"[::-1])


def _truths(sampler: Sampler, x: Floats, count: int, rng: np.random.Generator) -> dict[str, Floats]:
    """Draws of the latents, stratified by the decision's own loss under them, which regret follows closely."""
    predictive = sampler.predictive
    inner = POOL_INNER if predictive.outcome_width else 1
    affordable = min(sampler.to_evaluate(POOL_SECONDS, 1), sampler.largest_batch) // inner
    pool = max(count, min(affordable, LARGEST_POOL)) if count > 1 else 1
    latents = predictive.belief.latents(uniforms(pool, predictive.belief.width, rng, centred=True))
    if pool == count:
        return latents
    points = np.tile(uniforms(inner, predictive.outcome_width, rng, centred=True), (pool, 1))
    losses = sampler.job.program.losses(x, sampler.job.sample(predictive.given(latents, points, inner)))
    by_loss = np.argsort(losses.reshape(pool, inner).mean(axis=1))
    chosen = by_loss[((np.arange(count) + 0.5) * pool / count).astype(int)]
    return {name: values[chosen] for name, values in latents.items()}
