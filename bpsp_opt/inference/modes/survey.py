"""All that is known of a posterior's modes before it is sampled, and the moves that connect them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.inference import hierarchies
from bpsp_opt.inference.modes.folding import is_mixture, may_fold
from bpsp_opt.inference.modes.search import NEGLIGIBLE, Modes, block_modes
from bpsp_opt.inference.modes.shared import shared_modes
from bpsp_opt.inference.modes.starts import are_separated
from bpsp_opt.inference.proposals import Component, Proposal, diagonal
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density
from bpsp_opt.model.links import places_within

MAX_PLACES = 128  # coordinates of one block that get jumps of their own
MAX_FLIPS = 4
SELDOM = 0.25  # a share of all draws; chains trapped in a larger one fail the test of their means


@dataclass
class Survey:
    """Modes at three scales, whose combinations need never be listed."""

    density: Density  # in coordinates without funnels, whose necks would pass for modes
    fits: list[Family]  # one for each mode of the shared latents, the best first
    by_block: Modes | None  # given the best of those; None if each block has one
    by_coordinate: list[Modes]  # of single coordinates, given all others
    is_q_alone: bool  # whether the only mode of the shared latents is q's

    @classmethod
    def of(cls, density: Density, q: Family, rng: np.random.Generator) -> Survey:
        blocks, thorough = density.blocks, may_fold(density)
        density, q = hierarchies.charted(density, q, rng)
        fits, modes = [q], block_modes(density, blocks, q.mean, q.sd, rng, thorough)
        if blocks.shared.size:
            # If all blocks change their mode together, the shared latents may follow them to a mode of their own.
            others = [] if modes is None else [np.where(np.isnan(x), q.mean, x) for x in modes.means()[1:MAX_FLIPS]]
            fits = shared_modes(density, q, rng, thorough, others)
        centre, sd = fits[0].mean, fits[0].sd
        if fits[0] is not q:
            modes = block_modes(density, blocks, centre, sd, rng, thorough)
        if modes is not None and len(fits) == 1:
            modes = modes.pruned(NEGLIGIBLE)
        # A mixture prior can hide a wide part under a narrow one, with no valley between them.
        is_mixed = np.concatenate(
            [np.full(s.stop - s.start, is_mixture(op.distribution)) for op, s in density.spans.items()]
        )
        if modes is not None and modes.counts.max() == 1 and not is_mixed[blocks.local].any():
            peak = np.fmax.reduce(modes.means())
            if not are_separated(density, blocks, centre, np.where(np.isnan(peak), centre, peak[None])).any():
                modes = None  # otherwise q itself is in a negligible mode
        is_suspect = is_mixed & (blocks.spread(blocks.sizes) != 1)
        if modes is not None:
            is_suspect |= blocks.spread(modes.is_crowded & (blocks.sizes > 1))
        singles = (block_modes(density, one, centre, sd, rng, True) for one in _one_at_a_time(blocks, is_suspect))
        return cls(density, fits, modes, [single for single in singles if single is not None], fits == [q])

    @property
    def _local(self) -> list[Modes]:
        return [*([self.by_block] if self.by_block else []), *self.by_coordinate]

    @property
    def jumps(self) -> list[Proposal]:
        proposals = [modes.proposal() for modes in self._local]
        if len(self.fits) > 1:
            whole = Blocks.whole(self.fits[0].dim)
            proposals.insert(
                0, Proposal(whole, [Component(q.mean, diagonal(whole, q.sd), np.zeros(1)) for q in self.fits])
            )
        return proposals

    @property
    def most_modes(self) -> int:
        return max([len(self.fits), *(int(modes.counts.max()) for modes in self._local)])

    @cached_property
    def narrowest(self) -> Floats:
        """By coordinate, the curvature that a sampler must be ready for."""
        return np.max([np.zeros(self.fits[0].dim), *(modes.narrowest() for modes in self._local)], axis=0)

    def has_modes_in(self, coordinate: int) -> bool:
        return len(self.fits) > 1 or any(modes.blocks.spread(modes.counts)[coordinate] > 1 for modes in self._local)

    def trapped(self, draws: Floats) -> int | None:
        """A coordinate in which some chain never leaves a mode that the others seldom visit, if there is one.

        A few such chains hardly raise R-hat, but their number, not the posterior, then sets that mode's weight.
        """
        places = []
        if (modes := self.by_block) is not None:
            places.append((modes.blocks, np.vstack([modes.means(), modes.strays])))
        if len(self.fits) > 1:
            places.append((Blocks.whole(self.fits[0].dim), np.array([q.mean for q in self.fits])))
        z = draws.reshape(-1, draws.shape[2])
        sd = z.std(axis=0)
        for blocks, centres in places:
            nearest, least = np.zeros((len(z), blocks.count), dtype=np.intp), np.full((len(z), blocks.count), np.inf)
            for k, centre in enumerate(centres):
                squares = blocks.total(((z - centre) / sd) ** 2)
                nearest[squares < least], least = k, np.fmin(least, squares)
            nearest = nearest.reshape(*draws.shape[:2], -1)
            for k, centre in enumerate(centres):
                is_there = nearest == k
                is_trap = is_there.all(axis=0).any(axis=0) & (is_there.mean(axis=(0, 1)) < SELDOM)
                if is_trap.any():
                    return int(np.argmax(np.where(blocks.spread(is_trap), np.abs(centre - z.mean(axis=0)) / sd, -1)))
        return None

    def scattered(self, z: Floats, rng: np.random.Generator) -> Floats:
        """Starts for chains, spread evenly over all modes found, whatever their weights."""
        z = z.copy()
        if (modes := self.by_block) is not None:
            log_weights = np.array([part.log_weight for part in modes.components])
            chosen = np.argmax((log_weights > -np.inf) * rng.random((len(z), *log_weights.shape)), axis=1)
            for k, part in enumerate(modes.components):
                near = part.mean + part.root.times(rng.standard_normal(z.shape))
                np.copyto(z, near, where=modes.blocks.spread(chosen == k))
            # No jump leads to a stray. Chains that start there agree with the rest only if they can do without.
            for row, stray in zip(z[::2], modes.strays):
                np.copyto(row, stray, where=~np.isnan(stray))
        for k, q in enumerate(self.fits[1:], 1):
            rows = z[k :: len(self.fits)]
            rows[:] = q.draw(rng.standard_normal((len(rows), q.width)))
        return z


def _one_at_a_time(blocks: Blocks, chosen: Mask) -> list[Blocks]:
    """Partitions that free one chosen coordinate of each block, or one that is shared, until all have had a turn."""
    turns, whole = [], Blocks.whole(len(chosen))
    for parent, own in ((blocks, chosen & (blocks.of >= 0)), (whole, chosen & (blocks.of < 0))):
        places = np.full(len(chosen), -1)
        places[own] = places_within(parent.of[own])
        turns += [parent.restricted(places == k) for k in range(min(places.max() + 1, MAX_PLACES))]
    return turns
