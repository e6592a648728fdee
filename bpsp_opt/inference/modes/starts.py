"""Where to look for modes: at draws from the prior, and along lines on which the density rises again."""

import numpy as np

from bpsp_opt.arrays import Floats, Mask, chunks, quietly
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density
from bpsp_opt.model.distributions.mixtures import Mixture
from bpsp_opt.model.graph import Op, Random, in_order, run
from bpsp_opt.sampling import uniforms

VALLEY = 0.5  # nats by which the density must fall and rise again between two modes
LOWEST = -1e300
PATH = np.linspace(0, 1, 25)
NEAR_SDS = 30


@quietly
def prior_draws(density: Density, count: int, rng: np.random.Generator, held: Floats | None = None) -> Floats:
    """On the unconstrained scale, given the coordinates of `held` that are not NaN.

    A mixture's parts are drawn equally often. A latent whose prior cannot be drawn gets a wide normal.
    """
    held = np.full(density.dim, np.nan) if held is None else held
    z = np.empty((count, density.dim))

    def realise(op: Random, values: dict[Op, Floats]) -> Floats:
        prior, span = op.distribution, density.spans[op]
        parameters, support = op.aligned(values[arg] for arg in op.args), density.supports[op]
        free = 2 * rng.standard_normal((count, span.stop - span.start))
        if prior.has_quantile and np.isnan(held[span]).any():
            even = [1 / len(prior.parts)] * len(prior.parts) if isinstance(prior, Mixture) else []
            u = rng.permutation(uniforms(count, op.size, rng)).reshape(count, *op.shape)
            drawn = support.unconstrain(prior.quantile(u, *even, *parameters[len(even) :]), parameters)
            free = np.where(np.isfinite(drawn), drawn, free.reshape(drawn.shape)).reshape(count, -1)
        z[:, span] = np.where(np.isnan(held[span]), free, held[span])
        return support.constrain(z[:, span].reshape(count, *density.free_shapes[op]), parameters)[0]

    try:
        run(in_order(density.model.latents), realise)
    except np.linalg.LinAlgError:
        return np.where(np.isnan(held), density.typical_point() + rng.standard_normal(z.shape), held)
    return z


def near_reach(centre: Floats, sd: Floats) -> Floats:
    """How far from a fit another mode usually is. A vague prior's draws are absurdly farther."""
    return np.maximum(NEAR_SDS * sd, 3 + 3 * np.abs(centre))


def _heights(density: Density, blocks: Blocks, start: Floats, end: Floats, path: Floats) -> Floats:
    """Places x lines x blocks, on the straight lines from `start` to each row of `end`."""
    parts = []
    for part in chunks(len(path), end.size, 1 << 22):
        points = start + path[part, None, None] * (end - start)
        parts.append(density.by_block(points.reshape(-1, end.shape[1]), blocks).reshape(*points.shape[:2], -1))
    return np.maximum(np.concatenate(parts), LOWEST)


def _rises(heights: Floats) -> Floats:
    """How far the density has risen again at each place, after falling."""
    fallen = heights < np.maximum.accumulate(heights) - VALLEY
    return heights - np.minimum.accumulate(np.where(fallen, heights, np.inf))


@quietly
def are_separated(density: Density, blocks: Blocks, start: Floats, ends: Floats) -> Mask:
    """Ends x blocks: whether a valley lies on the way."""
    return _rises(_heights(density, blocks, start, ends, PATH)).max(axis=0) > VALLEY


@quietly
def line_tops(
    density: Density, blocks: Blocks, centre: Floats, ends: Floats, path: Floats, most: int, any_peak: bool = False
) -> Floats:
    """Each block's highest peaks beyond a valley, on the lines to `ends`. One that has fewer stays at the centre.

    With `any_peak`, no valley is needed: the centre may lie on a plateau, from which several peaks rise.
    """
    heights = _heights(density, blocks, centre, ends, path)
    padded = np.pad(heights, ((1, 1), (0, 0), (0, 0)), constant_values=LOWEST)
    rises = heights - np.minimum.accumulate(heights) if any_peak else _rises(heights)
    is_top = (rises > VALLEY) & (heights >= padded[:-2]) & (heights > padded[2:])
    scores = np.where(is_top, heights, -np.inf).reshape(-1, blocks.count)
    best = np.argsort(-scores, axis=0)[: min(most, is_top.sum(axis=(0, 1)).max())]
    place, line = np.divmod(best, len(ends))
    along = np.where(np.take_along_axis(scores, best, axis=0) > -np.inf, path[place], 0.0)
    return centre + blocks.spread(along) * (np.take_along_axis(ends, blocks.spread(line), axis=0) - centre)
