"""A square root of the posterior's covariance, from its curvature, for HMC to move by.

A large model is usually many series that meet only through a few shared latents. Its Hessian is then an
arrow: a small block per series, and a dense border. That takes a few gradients to find, whatever the size.
"""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.inference.variational.curvature import times_curvature
from bpsp_opt.model.density import Density

DENSE = 256  # dimensions up to which everything is in the border
MAX_BORDER, MAX_BLOCK = 600, 64
FEW = 16  # a shorter axis is as likely to hold a regression's terms, which are not independent, as series
Layout = tuple[Array, Array]


def _layout(density: Density) -> Layout:
    """The border's coordinates, and the blocks' as entries x series. Any others stay uncorrelated."""
    spans = {op: np.arange(span.start, span.stop) for op, span in density.spans.items()}
    lengths = Counter[int]()
    for op, shape in density.free_shapes.items():
        lengths[shape[-1] if shape else 1] += len(spans[op])
    series = max(lengths, key=lambda n: (n >= FEW and density.dim - lengths[n] <= MAX_BORDER, lengths[n] * (n > 1)))
    blocked = [op for op, shape in density.free_shapes.items() if shape[-1:] == (series,)]
    is_dense = density.dim <= (MAX_BORDER if len(blocked) < 2 or series < FEW else DENSE)
    if is_dense or lengths[series] > MAX_BLOCK * series:
        blocked = []
    others = sorted((spans[op] for op in spans if op not in blocked), key=len)
    border = [own for own, total in zip(others, np.cumsum([len(own) for own in others])) if total <= MAX_BORDER]
    blocks = np.vstack([spans[op].reshape(-1, series) for op in blocked]) if blocked else np.zeros((0, 1), dtype=int)
    return np.concatenate([np.zeros(0, dtype=int), *border]), blocks


def _eigen(matrix: Array) -> tuple[Array, Array]:
    """Differences of gradients are symmetric only nearly."""
    return np.linalg.eigh((matrix + matrix.swapaxes(-1, -2)) / 2)


def _absolute(matrix: Array) -> Array:
    """Among thousands of blocks, some have curvatures that cancel by chance between points. Their sizes do not."""
    values, vectors = _eigen(matrix)
    return (vectors * np.abs(values)[..., None, :]) @ vectors.swapaxes(-1, -2)


def _inverse_root(matrix: Array) -> Array:
    """Where the density curves the wrong way, as in a funnel, curvature says little about the width."""
    values, vectors = _eigen(matrix)
    return vectors / np.sqrt(np.where(values > 1e-12, values, np.maximum(-values, 0.1)))[..., None, :]


@dataclass(frozen=True)
class Preconditioner:
    """In units of `sd`: border = border_root u, and blocks = block_roots u - coupling border."""

    sd: Array
    border: Array
    blocks: Array
    border_root: Array
    block_roots: Array  # series x entries x entries
    coupling: Array  # border x (entries x series)

    @classmethod
    def of_few(
        cls, density: Density, points: Array, sd: Array, moving: Array, rng: np.random.Generator
    ) -> "Preconditioner":
        """For moves of some coordinates, given the others."""
        sd = np.where(np.isin(np.arange(density.dim), moving), sd + 1e-12, 0.0)
        is_few = len(moving) <= MAX_BLOCK  # many are taken as one block each
        layout = (moving, np.zeros((0, 1), dtype=int)) if is_few else (moving[:0], moving[None])
        return cls.at(density, points, sd, rng, layout)

    @classmethod
    @quietly
    def at(
        cls, density: Density, points: Array, sd: Array, rng: np.random.Generator, layout: Layout | None = None
    ) -> "Preconditioner":
        """From the curvature averaged over some points."""
        border, blocks = layout or _layout(density)
        # One direction probes an entry of all series at once. Random signs average out any cross-talk.
        directions, signs = (
            np.zeros((len(border) + len(blocks), density.dim)),
            rng.choice([-1.0, 1.0], blocks.shape[1]),
        )
        directions[np.arange(len(border)), border] = 1
        directions[len(border) + np.arange(len(blocks))[:, None], blocks] = signs
        products = np.nan_to_num([times_curvature(density, at, directions * sd, central=False) * sd for at in points])
        across, within = products[:, : len(border)].mean(axis=0), products[:, len(border) :][:, :, blocks] * signs
        roots = _inverse_root(_absolute(within.transpose(0, 3, 1, 2)).mean(axis=0))
        half = np.einsum("jki,gkj->gij", roots, across[:, blocks])
        coupling = np.einsum("jki,gij->gkj", roots, half).reshape(len(border), blocks.size)
        half = half.reshape(len(border), blocks.size)
        return cls(sd, border, blocks, _inverse_root(across[:, border] - half @ half.T), roots, coupling)

    def _by_block(self, roots: Array, rows: Array) -> Array:
        return (roots @ rows[:, self.blocks].T).T

    def colour(self, white: Array) -> Array:
        result = white.copy()
        result[:, self.border] = shared = white[:, self.border] @ self.border_root.T
        if self.blocks.size:
            own = self._by_block(self.block_roots, white)
            result[:, self.blocks] = own - (shared @ self.coupling).reshape(own.shape)
        return self.sd * result

    def pull_back(self, gradient: Array) -> Array:
        result = self.sd * gradient
        shared = result[:, self.border]
        if self.blocks.size:
            shared = shared - result[:, self.blocks.ravel()] @ self.coupling.T
            result[:, self.blocks] = self._by_block(self.block_roots.swapaxes(1, 2), result)
        result[:, self.border] = shared @ self.border_root
        return result

    def refitted(self, density: Density, draws: Array, effective: float, rng: np.random.Generator) -> "Preconditioner":
        """To what the chains have shown: the blocks by curvature there, and the border by its spread."""
        fresh = self.at(density, draws[rng.integers(len(draws), size=4)], self.sd, rng) if self.blocks.size else self
        if not self.border.size:
            return fresh
        white = np.linalg.solve(self.border_root, ((draws - draws.mean(axis=0)) / self.sd)[:, self.border].T)
        trust = effective / (effective + 10 * len(self.border))  # few draws show variances, not correlations
        spread = white @ white.T / len(draws)
        spread = trust * spread + (1 - trust) * np.diag(np.sqrt(np.diag(spread))) + 1e-9 * np.eye(len(spread))
        return replace(fresh, border_root=self.border_root @ np.linalg.cholesky(spread))
