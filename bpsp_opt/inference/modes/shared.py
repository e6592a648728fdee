"""Modes that differ in the shared latents. A hierarchy's peak says little of its mass, so each gets a rough fit."""

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, power_of_two, quietly
from bpsp_opt.errors import Error
from bpsp_opt.inference.modes.climbing import climb, favoured_by_data, is_quick
from bpsp_opt.inference.modes.search import LINE_WORK, MAX_AXES, NEGLIGIBLE, STARTS
from bpsp_opt.inference.modes.starts import PATH, are_separated, line_tops, near_reach, prior_draws
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density

APART = 4.0  # standard deviations in some shared coordinate
CHEAP = 1 << 14  # numbers in one evaluation of a model that affords more starts
CLIMB_WORK = 1 << 16  # numbers computed in one step of all climbs
MOST_PEAKS = 4


def _other_peaks(density: Density, q: Family, starts: Floats) -> list[Floats]:
    """Climbs in one batch cost less than one fit. Those that end high, and away from q's peak, are worth a fit."""
    shared, whole = density.blocks.shared, Blocks.whole(density.dim)
    favoured = favoured_by_data(density, whole, q.mean, q.sd)
    points, heights, _ = climb(density, whole, np.vstack([q.mean, starts, favoured]), q.sd)
    peaks = [points[0]]
    for k in np.argsort(-heights[:, 0]):
        # A peak can make up for some depth by its width.
        if len(peaks) > MOST_PEAKS or not heights[k, 0] > heights[0, 0] - 3 * NEGLIGIBLE - density.dim:
            break
        is_apart = (np.abs(points[k] - peaks) / q.sd)[:, shared].max(axis=1).min() > APART
        if is_apart and are_separated(density, whole, points[k], np.array(peaks)).all():
            peaks.append(points[k])
    return peaks[1:]


def _starts(density: Density, q: Family, rng: np.random.Generator, thorough: bool) -> list[Floats]:
    reach = near_reach(q.mean, q.sd)

    def nearby(count: int) -> Floats:
        return np.vstack([np.clip(prior_draws(density, count, rng), q.mean - reach, q.mean + reach), -q.mean])

    shared = density.blocks.shared[: min(LINE_WORK // (2 * len(PATH) * density.work), MAX_AXES)]
    found = []
    if len(shared):
        axes = (np.arange(density.dim) == shared[:, None]) * reach
        ends = np.vstack([nearby(2), q.mean + axes, q.mean - axes])
        found = list(line_tops(density, Blocks.whole(density.dim), q.mean, ends, PATH, 4))
    if is_quick(density, len(density.blocks.shared) + density.blocks.largest):
        draws = nearby(power_of_two(CLIMB_WORK / density.work, 2, STARTS))
        found += _other_peaks(density, q, np.where(density.blocks.of < 0, draws, q.mean))
    if thorough:
        starts = nearby(6 if density.work < CHEAP else 2)
        # Blocks at the middle of their prior go the same way, where scattered ones would hold each other back.
        for start in starts[:-1]:
            given = prior_draws(density, 9, rng, np.where(density.blocks.of < 0, start, np.nan))
            found.append(np.median(given, axis=0))
        found += [*starts[:-1:2], starts[-1]]
    return found


@quietly
def shared_modes(
    density: Density, q: Family, rng: np.random.Generator, thorough: bool, more: list[Floats]
) -> list[Family]:
    """The fits that matter, the best first. A valley cuts each off from the others. `more` are further starts."""
    found, shared, whole = [q], density.blocks.shared, Blocks.whole(density.dim)
    for start in [*_starts(density, q, rng, thorough), *more]:
        try:
            rough = elbo.rough_fit(density, rng, start)
        except Error:
            clock.check()
            continue
        is_apart = all((np.abs(rough.mean - x.mean) / np.maximum(rough.sd, x.sd))[shared].max() > APART for x in found)
        if is_apart and are_separated(density, whole, rough.mean, np.array([x.mean for x in found])).all():
            found.append(rough)
    if len(found) == 1:
        return found
    bounds = np.array([elbo.Bound.on_fixed_draws(density, x, np.random.default_rng(0), most=64)(x) for x in found])
    bounds = np.nan_to_num(bounds, nan=-np.inf, neginf=-np.inf)
    return [found[k] for k in np.argsort(-bounds) if bounds[k] >= bounds.max() - NEGLIGIBLE]
