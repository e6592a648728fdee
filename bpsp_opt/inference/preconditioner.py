"""A square root of the posterior's covariance, from its curvature, for HMC and the fit to move by.

A large model is usually many series that meet only through a few shared latents. Its Hessian is then an
arrow: a block per series, and a dense border. That takes a few gradients to find, whatever the number of series.
"""

from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt.arrays import Array, Floats, Ints, quietly
from bpsp_opt.inference.banded import BandedRoot, long_axes
from bpsp_opt.inference.curvature import absolute, block_curvatures, inverse_root, times_curvature
from bpsp_opt.model.blocks import BlockMatrix, Blocks
from bpsp_opt.model.density import Density

MAX_BORDER = 600  # further shared coordinates are taken as uncorrelated
MAX_BLOCK = 2048  # and so are those of a larger block, unless it is banded
MAX_ENTRIES = 1 << 25  # in all dense blocks together
STALE = 1.0  # a change in a log sd, after which the curvature must be taken again
DRAWS_PER_DIMENSION = 10  # effective draws at which their covariance is trusted as much as the curvature


@dataclass(frozen=True)
class Preconditioner:
    """In units of `sd`: border = border_root u, and the rest = roots u - coupling border."""

    sd: Floats
    border: Ints
    border_root: Floats
    roots: BlockMatrix
    bands: list[BandedRoot]
    coupling: Floats  # border x coordinates

    @classmethod
    @quietly
    def at(
        cls, density: Density, points: Floats, sd: Floats, blocks: Blocks | None = None, floor: Array = 0.0
    ) -> Preconditioner:
        """From the curvature averaged over some points. No coordinate's own curvature is taken as below `floor`."""
        blocks = density.blocks if blocks is None else blocks
        least = floor * sd**2
        bands, is_border, is_dense = [], blocks.of < 0, blocks.of >= 0
        for group in blocks.groups:
            tracks = long_axes(density, group)
            band = None if tracks is None else BandedRoot.at(density, points, sd, tracks)
            if band is not None:
                bands.append(band)
                is_border[group], is_dense[group] = True, False
                is_border[band.tracks] = False
            elif group.shape[1] > MAX_BLOCK or group.size * group.shape[1] > MAX_ENTRIES:
                is_dense[group] = False
        dense = Blocks(blocks.of).restricted(is_dense)
        stacks: list[Array] = [0.0] * len(dense.groups)
        for point in points:  # curvatures can cancel by chance between points, but their sizes cannot
            stacks = [
                total + absolute(more) for total, more in zip(stacks, block_curvatures(density, dense, point, sd))
            ]
        stacks = [inverse_root(_floored(x / len(points), least[group])) for x, group in zip(stacks, dense.groups)]

        border = _fewest_first(density, np.flatnonzero(is_border))
        roots, none = BlockMatrix(dense.groups, stacks), np.zeros(0, dtype=np.intp)
        inner = cls(sd, none, np.eye(0), roots, bands, np.zeros((0, len(sd))))
        if not border.size:
            return inner
        directions = np.zeros((len(border), len(sd)))
        directions[np.arange(len(border)), border] = sd[border]
        across = np.zeros(directions.shape)
        for point in points:
            across += np.nan_to_num(times_curvature(density, point, directions, central=False)) / len(points)
        is_solved = is_dense.copy()
        for band in bands:
            is_solved[band.tracks] = True
        half = inner.pull_back(across) * is_solved
        schur = _floored(across[:, border] * sd[border], least[border]) - half @ half.T
        return replace(inner, border=border, border_root=inverse_root(schur), coupling=inner.colour(half) / sd)

    def colour(self, white: Floats) -> Floats:
        """From standard normal rows to rows with the posterior's covariance."""
        result = self.roots.times(white)
        for band in self.bands:
            result[:, band.tracks] = band.colour(white[:, band.tracks]) / self.sd[band.tracks]
        if self.border.size:
            result[:, self.border] = shared = white[:, self.border] @ self.border_root.T
            result -= shared @ self.coupling
        result *= self.sd
        return result

    def pull_back(self, gradient: Floats) -> Floats:
        """The transpose of `colour`."""
        scaled = self.sd * gradient
        result = self.roots.T.times(scaled)
        for band in self.bands:
            result[:, band.tracks] = band.pull_back(gradient[:, band.tracks])
        if self.border.size:
            result[:, self.border] = (scaled[:, self.border] - scaled @ self.coupling.T) @ self.border_root
        return result

    def is_stale(self, sd: Floats) -> bool:
        """Whether the scales have changed much, in the coordinates whose correlations it holds."""
        held = [self.border, *self.roots.groups, *(band.tracks for band in self.bands)]
        return any(np.abs(np.log(self.sd[own] / sd[own])).max(initial=0) > STALE for own in held)

    def moved(self, places: Ints) -> Preconditioner:
        """With each coordinate at a new place."""
        sources = np.argsort(places)
        sd, coupling = self.sd[sources], self.coupling[:, sources]
        roots = BlockMatrix([places[group] for group in self.roots.groups], self.roots.stacks)
        bands = [replace(band, tracks=places[band.tracks]) for band in self.bands]
        return Preconditioner(sd, places[self.border], self.border_root, roots, bands, coupling)

    def refitted(self, draws: Floats, effective: float) -> Preconditioner:
        """Corrected by the spread of draws, which are worth `effective` independent ones."""
        scaled = (draws - draws.mean(axis=0)) / self.sd
        border_root = self.border_root
        if self.border.size:
            border_root = _corrected(border_root, scaled[:, self.border].T, effective)
            scaled = scaled + scaled[:, self.border] @ self.coupling
        stacks = []
        for group, stack in zip(self.roots.groups, self.roots.stacks):
            stacks.append(_corrected(stack.reshape(*group.shape, -1), scaled.T[group], effective))
        return replace(self, border_root=border_root, roots=BlockMatrix(self.roots.groups, stacks))


def _corrected(root: Floats, centred: Floats, effective: float) -> Floats:
    """Few draws show variances, but not correlations."""
    size = root.shape[-1]
    white = np.linalg.inv(root) @ centred
    spread = white @ white.swapaxes(-1, -2) / white.shape[-1]
    trust = effective / (effective + DRAWS_PER_DIMENSION * size)
    halfway = np.sqrt(np.diagonal(spread, axis1=-2, axis2=-1)) + 1e-9
    return root @ np.linalg.cholesky(trust * spread + (1 - trust) * halfway[..., None] * np.eye(size))


def _floored(matrices: Floats, least: Floats) -> Floats:
    lacking = np.where(least > 0, np.maximum(least - np.diagonal(matrices, axis1=-2, axis2=-1), 0), 0)
    return matrices + lacking[..., None] * np.eye(least.shape[-1])


def _fewest_first(density: Density, coordinates: Ints) -> Ints:
    """As many as the border can hold, from the smallest latents."""
    sizes = np.concatenate([np.full(span.stop - span.start, op.size) for op, span in density.spans.items()])
    return np.sort(coordinates[np.argsort(sizes[coordinates], kind="stable")[:MAX_BORDER]])
