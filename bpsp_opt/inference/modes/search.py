"""The modes of each block, given the shared latents. A thousand blocks are searched in one batch, each as if alone."""

from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt.arrays import Floats, Mask, power_of_two, quietly
from bpsp_opt.inference.curvature import block_curvatures, inverse_root
from bpsp_opt.inference.modes.climbing import climb, favoured_by_data, is_quick
from bpsp_opt.inference.modes.starts import PATH, are_separated, line_tops, near_reach, prior_draws
from bpsp_opt.inference.proposals import Component, Proposal, diagonal
from bpsp_opt.model.blocks import BlockMatrix, Blocks
from bpsp_opt.model.density import Density

NEGLIGIBLE = 12.0  # nats of mass below the best mode
REMOTE = 36.0  # the same for a mode that other values of the shared latents may favour
MAX_MODES = 32  # in one block
MAX_ROUNDS = 40
STARTS = 16  # in one round
MAX_DENSE = 256  # coordinates of a block whose modes get a full covariance
LINE_WORK = 1 << 21  # numbers computed along lines, where the graph gives no reason to expect modes
SEARCH_WORK = 1 << 18  # and in one step from all starts, where blocks are too large for STARTS each
MAX_AXES = 32
FINE_POINTS = (96, 768)  # on a line through a block of one or two coordinates, as its cost allows


@dataclass
class Modes:
    """Laplace approximations. `strays` are ends of climbs for which there was no room."""

    blocks: Blocks
    components: list[Component]
    wide: Component
    strays: Floats
    is_crowded: Mask  # by block: whether its modes outnumber MAX_MODES

    @property
    def counts(self) -> Floats:
        return np.sum([part.log_weight > -np.inf for part in self.components], axis=0)

    def pruned(self, depth: float) -> Modes:
        """Without the modes that have `depth` nats less mass than the best of their block."""
        least = np.stack([part.log_weight for part in self.components]).max(axis=0) - depth
        kept = [replace(x, log_weight=np.where(x.log_weight > least, x.log_weight, -np.inf)) for x in self.components]
        return replace(self, components=[part for part in kept if part.log_weight.max() > -np.inf])

    def means(self) -> Floats:
        """Components x coordinates, with NaN where a block does not use the component."""
        return np.array([np.where(self.blocks.spread(x.log_weight > -np.inf), x.mean, np.nan) for x in self.components])

    def proposal(self) -> Proposal:
        """With two wide components, for mass that no peak shows. One of them is never refitted."""
        best = np.stack([part.log_weight for part in self.components]).max(axis=0)
        wide = replace(self.wide, log_weight=best - np.log(10))
        return Proposal(self.blocks, [*self.components, wide, replace(wide, adapts=False)])

    def narrowest(self) -> Floats:
        """By coordinate, the greatest curvature at any mode."""
        return np.max(
            [part.precisions() * self.blocks.spread(part.log_weight > -np.inf) for part in self.components], 0
        )


class _Search:
    def __init__(self, density: Density, blocks: Blocks, centre: Floats, sd: Floats, prior_sd: Floats) -> None:
        self.density, self.blocks, self.centre, self.sd = density, blocks, centre, sd
        # A step of q's size would leap out of a mode that is as narrow as the prior's peak.
        self.stride = np.where(prior_sd > 0, np.minimum(sd, prior_sd), sd)
        self.counts, self.is_crowded = np.zeros(blocks.count, dtype=np.intp), np.zeros(blocks.count, dtype=bool)
        self.means, self.strays = np.empty((0, density.dim)), np.empty((0, density.dim))
        self.heights = np.empty((0, blocks.count))
        self.components: list[Component] = []
        self.depth = REMOTE if density.blocks.shared.size else NEGLIGIBLE

    def _laplace(self, point: Floats, height: Floats) -> Component:
        blocks, sd = self.blocks, self.sd
        root = diagonal(blocks, sd)
        if blocks.largest <= MAX_DENSE:
            stacks = block_curvatures(self.density, blocks, point, sd, central=True)
            root = BlockMatrix(
                blocks.groups, [sd[g][..., None] * inverse_root(x) for g, x in zip(blocks.groups, stacks)]
            )
        part = Component(point, root, height)
        return replace(part, log_weight=height + part.log_volumes(blocks))

    def _store(self, found: Component, height: Floats, is_new: Mask) -> None:
        """In each block's first free component."""
        for k in np.unique(self.counts[is_new]):
            if k == len(self.components):
                self.components.append(replace(found, log_weight=np.full(self.blocks.count, -np.inf)))
                self.heights = np.vstack([self.heights, np.full(self.blocks.count, -np.inf)])
            here, old = is_new & (self.counts == k), self.components[k]
            stacks = [stack.copy() for stack in old.root.stacks]
            for group, stack, new in zip(self.blocks.groups, stacks, found.root.stacks):
                chosen = here[self.blocks.of[group[:, 0]]]
                stack[chosen] = new[chosen]
            mean = np.where(self.blocks.spread(here), found.mean, old.mean)
            log_weight = np.where(here, found.log_weight, old.log_weight)
            self.components[k] = Component(mean, BlockMatrix(self.blocks.groups, stacks), log_weight)
            self.heights[k, here] = height[here]
        self.counts += is_new

    def _is_unknown(self, point: Floats, candidates: Mask) -> Mask:
        """Whether a point is far from every known mode of its block, and cut off from the nearest by a valley."""
        blocks = self.blocks
        white = np.vstack([part.inverse.times((point - part.mean)[None]) for part in self.components])
        squares = np.where(self.heights > -np.inf, blocks.total(white**2), np.inf)
        candidates = candidates & (squares.min(axis=0) > 1)
        if candidates.any():
            means = np.array([part.mean for part in self.components])
            nearest = np.take_along_axis(means, blocks.spread(squares.argmin(axis=0))[None], axis=0)
            candidates &= are_separated(self.density, blocks, point, nearest)[0]
        return candidates

    def explore(self, starts: Floats) -> bool:
        """Climb from each start. Returns whether some block has a new mode that matters."""
        is_first = not self.components
        points, heights, are_tops = climb(self.density, self.blocks, starts, self.stride)
        if is_first:  # the fit's own mode counts even if its climb is unfinished, as in a funnel
            point = np.where(self.blocks.spread(are_tops[0]), points[0], self.centre)
            height = np.nan_to_num(self.density.by_block(point[None], self.blocks)[0])
            self._store(self._laplace(point, height), height, np.ones(self.blocks.count, dtype=bool))
        has_news = False
        for point, height, is_top in zip(points, heights, are_tops):
            # A peak can make up for some depth by its width. An unfinished climb counts only if it is high already.
            depth = np.where(is_top, 2 * NEGLIGIBLE + self.depth + self.blocks.sizes, NEGLIGIBLE)
            is_new = self._is_unknown(point, height > self.heights.max(axis=0) - depth)
            if not is_new.any():
                continue
            found = self._laplace(point, height)
            is_new &= found.log_weight > self._best() - self.depth
            is_stray = is_new & (self.counts >= MAX_MODES)
            if is_stray.any():
                self.is_crowded |= is_stray
                self.strays = np.vstack([self.strays, np.where(self.blocks.spread(is_stray), point, np.nan)])
            is_new &= self.counts < MAX_MODES
            self._store(found, height, is_new)
            has_news |= bool(is_new.any())
        return has_news

    def _best(self) -> Floats:
        return np.stack([part.log_weight for part in self.components]).max(axis=0)

    def result(self, wide: Component) -> Modes:
        return Modes(self.blocks, self.components, wide, self.strays, self.is_crowded).pruned(self.depth)


def _tops(density: Density, blocks: Blocks, centre: Floats, reach: Floats, ends: Floats, thorough: bool) -> Floats:
    """Peaks along each block's axes, as far as `reach`, and on the way to `ends`."""
    path = PATH
    if thorough and blocks.largest <= 2:  # even in the log, for a mode at any distance
        points = int(np.clip(SEARCH_WORK * blocks.count / density.work / blocks.largest**2, *FINE_POINTS))
        path = np.append(0, np.geomspace(1e-4, 1, points))
    affordable = LINE_WORK // (2 * len(path) * density.work)
    count = min(blocks.largest, MAX_AXES, max(affordable, 2 * thorough, blocks.largest == 1))
    axes = (blocks.places == np.arange(count)[:, None]) * reach
    lines = np.vstack([centre + axes, centre - axes, ends[: 0 if blocks.largest == 1 else max(affordable, 1)]])
    return line_tops(density, blocks, centre, lines, path, STARTS, any_peak=thorough)


@quietly
def block_modes(
    density: Density, blocks: Blocks, centre: Floats, sd: Floats, rng: np.random.Generator, thorough: bool
) -> Modes | None:
    """None if lines show no second mode, and nothing else calls for climbs from prior draws.

    A `thorough` search does. So do blocks of several coordinates: two may explain the same data.
    """
    held = np.where(blocks.of < 0, centre, np.nan)
    near = near_reach(centre, sd)
    draws = prior_draws(density, 2 * STARTS if thorough else 2, rng, held)
    reach = np.maximum(near, np.abs(draws - centre).max(axis=0)) if thorough else near
    mirrored = np.where(blocks.of < 0, centre, -centre)
    tops = _tops(
        density,
        blocks,
        centre,
        reach,
        np.vstack([mirrored, np.clip(draws[:2], centre - near, centre + near)]),
        thorough,
    )
    if not (thorough or len(tops) or (blocks.largest > 1 and is_quick(density, blocks.largest))):
        return None
    count = power_of_two(SEARCH_WORK * blocks.count / density.work, 2, STARTS)
    low, high = np.quantile(prior_draws(density, 2 * STARTS, rng, held), [0.1, 0.9], axis=0)
    search = _Search(density, blocks, centre, sd, (high - low) / 2)
    starts = np.vstack([centre, mirrored, tops, favoured_by_data(density, blocks, centre, sd)])
    fruitless = 0
    for _ in range(MAX_ROUNDS):
        fresh = prior_draws(density, count, rng, held)
        fresh[::2] = np.clip(fresh[::2], centre - near, centre + near)
        fruitless = 0 if search.explore(np.vstack([starts, fresh])) else fruitless + 1
        # The more modes there are, the longer the last of them takes to turn up.
        if 2 * fruitless >= search.counts[~search.is_crowded].max(initial=0):
            break
        # Modes often differ in single coordinates, so some starts are crosses of those found.
        means = np.array([part.mean for part in search.components])
        parents = blocks.spread(search.counts) * rng.random((count // 2 * (blocks.largest > 1), density.dim))
        starts = np.take_along_axis(means, parents.astype(np.intp), axis=0)
    else:
        search.is_crowded |= search.counts == search.counts.max()
    width = np.where(blocks.of < 0, 1.0, np.clip((high - low) / 2, sd, reach))
    return search.result(Component((low + high) / 2, diagonal(blocks, width), np.zeros(blocks.count)))
