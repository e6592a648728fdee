"""Metropolis moves of a shared scale that stretch the blocks with it.

Thousands of coordinates pin their scale down far more tightly than the data do, so HMC moves it in tiny steps. This
move keeps their standardised residuals instead, which is interweaving. It reads them from the curvature, so it
serves the scales that `hierarchies.py` cannot see, such as that of observed differences.
"""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.inference.curvature import absolute, block_curvatures, inverse_root, times_curvature
from bpsp_opt.inference.preconditioner import MAX_BLOCK, MAX_ENTRIES
from bpsp_opt.model.blocks import BlockMatrix
from bpsp_opt.model.density import Density

STRIDE = 2.0  # the spread of a move, in standard deviations of the scale
TRIES = 4  # in one sweep
FASTEST = 1.0  # a change in a log width per standard deviation of the scale, beyond which it is taken for noise


@dataclass(frozen=True)
class Stretch:
    """With the scale t sds from `centre`, a point is near centre + t drift + axes (exp(t rates) x normal noise).

    Moves along t form a group, so they are exact however rough that likeness is.
    """

    coordinate: int
    centre: Floats
    drift: Floats
    axes: BlockMatrix
    inverse: BlockMatrix
    rates: Floats

    @staticmethod
    def applies(density: Density, coordinate: int) -> bool:
        blocks = density.blocks
        is_affordable = blocks.largest <= MAX_BLOCK and np.sum(blocks.sizes**2) <= MAX_ENTRIES
        return bool(blocks.of[coordinate] < 0 and blocks.local.size > blocks.shared.size and is_affordable)

    @classmethod
    @quietly
    def of(cls, density: Density, coordinate: int, centre: Floats, sd: Floats) -> Stretch:
        blocks, rates = density.blocks, np.zeros(density.dim)
        stacks: list[Floats] = []
        step = np.where(np.arange(density.dim) == coordinate, sd, 0.0)
        below, above = (block_curvatures(density, blocks, centre + side * step, sd) for side in (-1, 1))
        for group, low, high in zip(blocks.groups, below, above):
            root = inverse_root(absolute(low))
            ratios, vectors = np.linalg.eigh(root.swapaxes(1, 2) @ high @ root)
            rates[group] = np.clip(np.nan_to_num(-np.log(ratios) / 4), -FASTEST, FASTEST)
            stacks.append(sd[group][..., None] * (root @ vectors) * np.exp(rates[group])[:, None])
        axes = BlockMatrix(blocks.groups, stacks)
        pull = -np.nan_to_num(times_curvature(density, centre, step[None]))
        drift = np.where(blocks.of < 0, step, axes.times(axes.T.times(pull))[0])
        return cls(coordinate, centre, drift, axes, axes.mapped(np.linalg.inv, np.reciprocal), rates)

    @quietly
    def move(self, density: Density, z: Floats, rng: np.random.Generator) -> Floats:
        place, height = ((z - self.centre) / self.drift)[:, [self.coordinate]], density(z)
        residual = self.inverse.times(z - self.centre - place * self.drift)
        for _ in range(TRIES):
            shift = STRIDE * rng.standard_normal(place.shape)
            stretched = residual * np.exp(shift * self.rates)
            offered = self.centre + (place + shift) * self.drift + self.axes.times(stretched)
            new_height = density(offered)
            gain = new_height - height + shift[:, 0] * self.rates.sum()
            moves = np.isfinite(gain) & (rng.exponential(size=len(z)) > -gain)
            z, height = np.where(moves[:, None], offered, z), np.where(moves, new_height, height)
            place, residual = place + shift * moves[:, None], np.where(moves[:, None], stretched, residual)
        return z
