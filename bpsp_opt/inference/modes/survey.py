"""All that is known of a posterior's modes before it is sampled, and the moves that connect them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.inference.modes.folding import is_mixture, may_fold
from bpsp_opt.inference.modes.search import Modes, block_modes
from bpsp_opt.inference.modes.shared import shared_modes
from bpsp_opt.inference.proposals import Component, Proposal, diagonal
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density
from bpsp_opt.model.links import places_within

MAX_PLACES = 128  # coordinates of one block that get jumps of their own
SELDOM = 0.25  # a share of all draws; chains trapped in a larger one fail the test of their means


@dataclass
class Survey:
    """Modes at three scales, whose combinations need never be listed."""

    fits: list[Family]  # one for each mode of the shared latents, the best first
    by_block: Modes | None  # given the best of those; None if each block has one
    by_coordinate: list[Modes]  # of single coordinates, given all others

    @classmethod
    def of(cls, density: Density, q: Family, rng: np.random.Generator) -> "Survey":
        blocks, thorough = density.blocks, may_fold(density)
        fits = shared_modes(density, q, rng, thorough) if blocks.shared.size else [q]
        centre, sd = fits[0].mean, fits[0].sd
        # A mixture prior can hide a wide part under a narrow one, with no valley between them.
        is_mixed = np.concatenate(
            [np.full(s.stop - s.start, is_mixture(op.distribution)) for op, s in density.spans.items()]
        )
        modes = block_modes(density, blocks, centre, sd, rng, thorough)
        if modes is not None and modes.counts.max() == 1 and not is_mixed[blocks.local].any():
            is_moved = np.abs(modes.components[0].mean - centre) > 4 * sd  # q itself was in a negligible mode
            modes = modes if is_moved.any() else None
        is_suspect = is_mixed & (blocks.spread(blocks.sizes) != 1)
        if modes is not None:
            is_suspect |= blocks.spread(modes.is_crowded & (blocks.sizes > 1))
        singles = (block_modes(density, one, centre, sd, rng, True) for one in _one_at_a_time(blocks, is_suspect))
        return cls(fits, modes, [single for single in singles if single is not None])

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
        return int(max([len(self.fits), *(modes.counts.max() for modes in self._local)]))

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
            known = [np.where(modes.blocks.spread(x.log_weight > -np.inf), x.mean, np.nan) for x in modes.components]
            places.append((modes.blocks, np.vstack([*known, modes.strays])))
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
