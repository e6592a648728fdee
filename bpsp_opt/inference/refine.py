"""The posterior itself: by importance weights where they are reliable, and otherwise by HMC."""

import numpy as np
from scipy.special import ndtr, softmax

from bpsp_opt import clock
from bpsp_opt.arrays import Array, power_of_two, quietly
from bpsp_opt.errors import Error
from bpsp_opt.inference import importance
from bpsp_opt.inference.beliefs import Particles
from bpsp_opt.inference.mcmc.chains import Chains
from bpsp_opt.inference.modes import other_modes
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.families import Family, FullRank, MeanField, StudentT
from bpsp_opt.model.density import Density

SETS = 16  # independent lattices, so that the draws' own error can be measured
RELIABLE_KHAT = 0.5
LEAST_SIZE = 1000
CURVE_DIMENSIONS = 6


def exact(density: Density, q: Family, rng: np.random.Generator) -> tuple[Particles, str]:
    """Draws, and how they were made."""
    modes = [q, *other_modes(density, q, rng)]
    if elbo.affords_full_rank(density):
        modes = [_full_rank(density, mode, rng) for mode in modes]
        if all(isinstance(mode, FullRank) for mode in modes) and (weighted := _weighted(density, modes, rng)):  # type: ignore[arg-type]
            return weighted, "importance sampling"
    draws = Chains(density, modes, rng).run()
    chain = np.tile(np.arange(draws.shape[1]), len(draws))
    return _particles(density, draws.reshape(-1, density.dim), np.ones(len(chain)), chain % SETS), "HMC"


def _full_rank(density: Density, q: Family, rng: np.random.Generator) -> Family:
    if isinstance(q, FullRank):
        return q
    try:
        return elbo.maximise(density, elbo.widened(MeanField(q.mean, q.sd), "fullrank", rng), rng).q
    except Error:
        clock.check()
        return q


@quietly
def _weighted(density: Density, modes: list[FullRank], rng: np.random.Generator) -> Particles | None:
    """The proposal has Student tails: q's own are too light for the weights to have a variance."""
    proposals = [StudentT(q.mean, q.factor, df=4 + 2 * q.dim) for q in modes]
    pilot = softmax(importance.log_ratios(density, proposals, 256, rng)[1])
    if not pilot.sum() ** 2 > len(pilot) * (pilot @ pilot) / 8 / len(modes):
        return None
    each = max(
        2,
        importance.affordable(density, power_of_two(2**18 / density.dim, 4096, 1 << 15), 1 << 26) // SETS // len(modes),
    )
    z, ratios = importance.log_ratios(density, proposals, each, rng, SETS)
    weights = softmax(ratios)
    if not 1 / (weights @ weights) > max(LEAST_SIZE, len(z) / 8 / len(modes)):
        return None
    if weights.max() * len(z) > 10 * len(modes):  # evidently bounded weights need no smoothing
        weights, khat = importance.smoothed(ratios)
        if khat > RELIABLE_KHAT:
            return None
    return _particles(density, z, weights, np.arange(len(z)) * SETS // len(z))


def _particles(density: Density, z: Array, weights: Array, sets: Array) -> Particles:
    order = _neighbourly_order(z)
    order = order[weights[order] > 0]
    return Particles(density.constrain(z[order]), weights[order], sets[order])


def _neighbourly_order(z: Array) -> Array:
    """An order in which a stratified choice of draws is stratified in space.

    That is a Z-order curve through the principal axes or, with many of them, the line along the main one.
    """
    standard, dim = (z - z.mean(axis=0)) / (z.std(axis=0) + 1e-300), z.shape[1]
    if 1 < dim <= CURVE_DIMENSIONS:
        scores = standard @ np.linalg.eigh(standard.T @ standard)[1]
        cells = (ndtr(scores / (scores.std(axis=0) + 1e-300)) * 255.99).astype(np.uint8)
        bits = np.unpackbits(cells[:, None, ::-1], axis=1).reshape(len(z), -1)
        return np.argsort(bits @ (1 << np.arange(8 * dim)[::-1]))
    axis = np.ones(dim) + np.arange(dim) / dim
    for _ in range(8):
        axis = standard.T @ (standard @ axis)
        axis /= np.linalg.norm(axis) + 1e-300
    return np.argsort(standard @ axis)
