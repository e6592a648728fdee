"""L-BFGS in a trust region, for every block from every start in one batch."""

from collections import deque

import numpy as np

from bpsp_opt.arrays import Floats, Mask, quietly
from bpsp_opt.inference.modes.folding import has_heavy_tails
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density

ITERATIONS = 250
ROUGH_ITERATIONS = 40  # towards a start, which need not be a maximum
MEMORY = 30  # steps
MEMORY_VALUES = 1 << 23
TOLERANCE = 1e-3  # nats still to be gained
SUFFICIENT = 1e-4  # the share of the predicted gain that a step must deliver
FEW_TIED = 64  # coordinates that depend on each other, up to which a climb takes few steps
SMALL_MODEL = 1 << 19  # numbers computed x dimensions, up to which many steps cost little


def is_quick(density: Density, tied: int) -> bool:
    """Whether climbs cost little beside sampling, where `tied` coordinates depend on each other."""
    return tied <= FEW_TIED or density.work * density.dim <= SMALL_MODEL


@quietly
def climb(
    density: Density, blocks: Blocks, starts: Floats, sd: Floats, iterations: int = ITERATIONS
) -> tuple[Floats, Floats, Mask]:
    """The points reached; and by start and block, their heights and whether they are maxima."""
    total, spread = blocks.total, blocks.spread

    def evaluate(z: Floats) -> tuple[Floats, Floats]:
        whole, gradient = density.value_and_gradient(z)
        gradient = gradient * sd
        heights = np.where(np.isfinite(total(gradient**2)), density.by_block(z, blocks, whole), -np.inf)
        return heights, np.where(spread(heights > -np.inf), gradient, 0.0)

    points, (heights, slope) = starts.copy(), evaluate(starts)
    scale, radius = np.ones(heights.shape), np.tile(np.sqrt(blocks.sizes), (len(starts), 1))
    done = heights == -np.inf
    remembered = int(np.clip(MEMORY_VALUES // starts.size, 4, min(MEMORY, 3 + 2 * blocks.largest)))
    memory: deque[tuple[Floats, Floats, Floats]] = deque(maxlen=remembered)
    for _ in range(iterations):
        step, shares = slope.copy(), []
        for moved, fall, inverse in reversed(memory):
            shares.append(inverse * total(moved * step))
            step -= spread(shares[-1]) * fall
        step *= spread(scale)
        for (moved, fall, inverse), share in zip(memory, reversed(shares)):
            step += spread(share - inverse * total(fall * step)) * moved
        length = np.sqrt(total(step**2))
        shrink = np.fmin(1, radius / length)
        predicted, length = shrink * total(slope * step), shrink * length
        # At a kink the slope never vanishes, but the region shrinks to nothing.
        done |= ~(predicted > TOLERANCE) & ((total(slope**2) < TOLERANCE) | ~(length > TOLERANCE))
        active = ~done.all(axis=1)
        if not active.any():
            break
        step = np.nan_to_num(step * spread(shrink * ~done))
        new_heights, new_slope = heights.copy(), slope.copy()
        new_heights[active], new_slope[active] = evaluate((points + step * sd)[active])
        gained = ~done & (new_heights > heights + SUFFICIENT * predicted)
        fall = np.where(spread(gained), slope - new_slope, 0.0)
        curvature = total(step * fall)
        memory.append((step, fall, np.where(curvature > 0, 1 / curvature, 0.0)))
        scale = np.where(curvature > 0, curvature / total(fall**2), np.where(gained, 4 * scale, scale))
        radius = np.where(gained, np.maximum(radius, 3 * length), length / 4)
        points += step * sd * spread(gained)
        heights, slope = np.where(gained, new_heights, heights), np.where(spread(gained), new_slope, slope)
    return points, heights, done & (heights > -np.inf)


def favoured_by_data(density: Density, blocks: Blocks, centre: Floats, sd: Floats) -> Floats:
    """Starts for modes at which priors give way to the data, so that no prior draw leads to them.

    One is near the likelihood's peak. In the other, only the priors with heavy tails give way.
    """
    latents = density.model.latents
    heavy = [op for op in latents if has_heavy_tails(op.distribution)]
    relaxed = [density.without_prior_of(*ops) for ops in dict.fromkeys([tuple(latents), tuple(heavy)]) if ops]
    return np.vstack([climb(each, blocks, centre[None], sd, ROUGH_ITERATIONS)[0] for each in relaxed])
