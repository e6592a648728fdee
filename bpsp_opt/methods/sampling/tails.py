"""Whether a sample can support a value. It always has a mean, so it cannot say by itself that there is none.

Tails are measured by their Pareto index. From 1 up there is no mean, and from about 0.7 up no sample of a
practical size estimates it (Vehtari and others, 2024).
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Mask, quietly, sum_by
from bpsp_opt.errors import Error
from bpsp_opt.methods.job import Job
from bpsp_opt.methods.sampling.assessment import Assessment
from bpsp_opt.methods.sampling.sampler import PROBING, Sampler
from bpsp_opt.program.samples import Sample
from bpsp_opt.sampling import generator

UNRELIABLE = 0.7
NO_MEAN = 0.95  # an index of 1, less what measuring it at a finite depth loses
RANKS = 2.0 ** np.array([-5, -7, -9, -11, -13])  # the tail probabilities at which a sample is read
DEPTHS = 2.0 ** np.array([-10, -15, -20, -25])  # and those at which single coordinates are probed
TILTED_DEPTHS = DEPTHS**2  # an exponential tilt reaches further out
ACCELERATING = 1.05  # the ratio of one step to the last from which a loss outgrows every exponential tail
PROBES = 8  # sets of coordinates that are first probed together
NOISE = 1e-6  # of the losses: a smaller step between depths is a solver's
UNSEEN = 0.1  # standard errors that a tail with a finite mean must add, to matter
FEWEST_EFFECTIVE, LEAST_SHARE = 50, 1 / 16  # a tilt must leave that many scenarios, or that share of a few
PROBING_SHARE = 0.5  # of all the time that the call has left


@quietly
def checked(sampler: Sampler, x: Floats, found: Assessment) -> Assessment:
    """The assessment, with no finite value if its sample cannot support one."""
    if found.failure:
        return found
    job = sampler.job
    rate, effective, sides = _weighting(job, found)
    if rate:
        count = len(found.losses) if found.groups is None else len(np.unique(found.groups))
        if effective < min(FEWEST_EFFECTIVE, LEAST_SHARE * count):
            return _without_value(found, np.nan, f"{job.risk} rests on about {effective:.0f} of the fresh scenarios")
        if job.is_over_latents:
            return found

    def heaviness(losses: Floats) -> Floats:
        return _exponential_index(losses, rate) if rate else _power_index(losses, sides, found.stderr)

    index, side = 0.0, 1.0
    with suppress(Error), clock.overtime(PROBING_SHARE):  # values that overflow are no evidence either way
        index, side = _probe(sampler, x, TILTED_DEPTHS if rate else DEPTHS, heaviness)
    if not rate:
        index, side = max([(index, side), *_sample_indexes(found.losses, sides)])
    if index <= UNRELIABLE:
        return found
    subject = f"Under {job.risk}, the weight of a case" if rate else "The objective"
    measured = f" (Pareto index {index:.1f})" if np.isfinite(index) else ""
    reason = f"{subject} has a tail too heavy{measured} for a sample to give its mean"
    return _without_value(found, side * np.inf if index >= 1 else np.nan, reason)


def _without_value(found: Assessment, value: float, reason: str) -> Assessment:
    return replace(found, value=value, stderr=np.inf, unsupported=reason)


def _weighting(job: Job, found: Assessment) -> tuple[float, float, list[float]]:
    """The risk's exponential rate, the effective size of its worst case, and the tails that count in it."""
    if job.risk is None:
        return 0.0, len(found.losses), [1.0, -1.0]
    losses, weights = found.losses, found.weights
    if found.groups is not None:
        totals = sum_by(found.groups, weights)
        losses, weights = (sum_by(found.groups, weights * losses) / totals)[totals > 0], totals[totals > 0]
    tilted, best = job.risk.worst_case(losses, weights)[0], np.argmin(losses)
    return job.risk.tilt_rate(losses, weights), 1 / float(tilted @ tilted), [1.0, -1.0] if tilted[best] > 0 else [1.0]


def _sample_indexes(losses: Floats, sides: list[float]) -> Iterator[tuple[float, float]]:
    """Each side's median of Pickands' estimates at three depths, so that one rare jump is not a heavy tail."""
    ranks = (len(losses) * RANKS).astype(int)
    if ranks[-1] >= 2:
        ordered = np.sort(losses)
        for side in sides:
            steps = np.diff(ordered[-1 - ranks] if side > 0 else -ordered[ranks])
            if (steps > 0).all():
                yield float(np.median(np.log(steps[1:] / steps[:-1])) / np.log(RANKS[0] / RANKS[1])), side


def _power_index(losses: Floats, sides: list[float], stderr: float) -> Floats:
    """For each probe, from its losses at `DEPTHS`: the lesser of two Pickands estimates, or 0 if it is harmless."""
    steps = np.diff(losses, axis=1)
    index = np.log(steps[:, 1:] / steps[:, :-1]).min(axis=1) / np.log(DEPTHS[0] / DEPTHS[1])
    matters = (index >= NO_MEAN) | ((np.abs(steps) * DEPTHS[:-1]).max(axis=1) > UNSEEN * stderr)
    is_real = (np.abs(steps[:, -1]) > NOISE * np.abs(losses[:, 0])) & np.isin(np.sign(steps[:, -1]), sides)
    return np.where(matters & is_real & np.isfinite(index), index, 0.0)


def _exponential_index(losses: Floats, rate: float) -> Floats:
    """The same for exp(rate x loss), from losses at `TILTED_DEPTHS`. It has no limit if their growth speeds up."""
    steps = np.diff(losses, axis=1)
    index = rate * steps[:, :2].min(axis=1) / np.log(TILTED_DEPTHS[0] / TILTED_DEPTHS[1])
    accelerates = (steps[:, 1:] > ACCELERATING * steps[:, :-1]).all(axis=1)
    accelerates &= steps[:, 0] > NOISE * np.abs(losses[:, 0])
    return np.where(accelerates, np.inf, np.nan_to_num(index))


def _probe(sampler: Sampler, x: Floats, depths: Floats, heaviness: Callable[[Floats], Floats]) -> tuple[float, float]:
    """The heaviest tail that one coordinate gives the loss, and its sign. The cost does not grow with the width.

    Many coordinates are pushed out at once. Together they may look heavier than any is, so a suspect set is
    halved until one coordinate is left.
    """
    width = sampler.predictive.width
    if not width:
        return 0.0, 1.0
    sets = np.tile(np.arange(width) % PROBES == np.arange(min(PROBES, width))[:, None], (2, 1))
    base = generator(sampler.seed, PROBING).uniform(DEPTHS[0], 1 - DEPTHS[0], sets.shape)
    is_up = np.arange(len(sets)) < len(sets) // 2
    found = 0.0, 1.0
    while len(sets):
        losses = _losses_far_out(sampler, x, base, sets, np.where(is_up[:, None], 1 - depths, depths))
        index = heaviness(losses)
        is_single = sets.sum(axis=1) == 1
        found = max([found, *zip(index[is_single], np.sign(losses[:, -1] - losses[:, -2])[is_single])])
        suspects = np.flatnonzero((index > UNRELIABLE) & ~is_single)
        suspects = suspects[np.argsort(-index[suspects])][: 0 if found[0] > UNRELIABLE else PROBES // 2]
        first_half = sets[suspects] & (2 * np.cumsum(sets[suspects], axis=1) <= sets[suspects].sum(axis=1)[:, None])
        sets = np.vstack([first_half, sets[suspects] & ~first_half])
        base, is_up = np.tile(base[suspects], (2, 1)), np.tile(is_up[suspects], 2)
    return found


def _losses_far_out(sampler: Sampler, x: Floats, base: Floats, sets: Mask, far: Floats) -> Floats:
    """With the coordinates in `sets` at `far`: probes x depths. NaN where the scenario is invalid or infeasible."""
    points = np.where(sets[:, None, :], far[:, :, None], base[:, None, :]).reshape(far.size, -1)
    features, is_valid = sampler.job.inputs.checked_features(sampler.predictive.at(points))
    losses = np.full(len(points), np.nan)
    if is_valid.any():
        losses[is_valid] = sampler.job.losses_on(x, Sample(features[:, is_valid]))
    return np.where(np.isfinite(losses), losses, np.nan).reshape(far.shape)
