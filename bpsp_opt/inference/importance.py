"""Importance sampling of the posterior, block by block, with Pareto smoothing."""

from dataclasses import dataclass

import numpy as np
from scipy.special import softmax

from bpsp_opt.arrays import Floats, power_of_two, quietly
from bpsp_opt.inference.proposals import Proposal
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.density import Density
from bpsp_opt.sampling import uniforms

SETS = 16  # independent lattices, so that the draws' own error can be measured
RELIABLE_KHAT = 0.5
PRIOR_DRAWS = 10  # the weight with which k-hat is pulled towards 0.5
PILOT = 256  # draws, and as many again for each further component
REFITS = 3
MAX_REFITTED = 32  # coordinates of a block, beyond which a pilot is too small to improve on q
HEAVY_TAILS = 4  # degrees of freedom, for a second try
MOST_DRAWS = 1 << 15
GOOD, USABLE, HOPELESS = 0.6, 0.1, 0.02  # effective draws per draw
LEAST_SIZE = 1000  # effective draws
BOUNDED = 10  # times the mean: weights that stay under this need no smoothing
WORK, VALUES = 1 << 26, 1 << 18  # numbers computed and kept, for one block
MAX_VALUES = 1 << 25  # kept for all blocks together


def affordable(density: Density, most: int = 4096, budget: int = 1 << 25) -> int:
    return power_of_two(budget / density.work, 256, most)


@quietly
def log_ratios(density: Density, q: Family, rng: np.random.Generator) -> Floats:
    """log(joint density / q) at fresh draws from q."""
    z = q.draw(q.noise(uniforms(affordable(density), q.width, rng)))
    ratios = density(z) - q.log_density(z)
    return np.where(np.isnan(ratios), -np.inf, ratios)


def _pareto_fit(excesses: Floats) -> tuple[float, float]:
    """The shape and scale of a generalised Pareto distribution, from ascending values (Zhang and Stephens, 2009)."""
    count = len(excesses)
    steps = np.arange(30 + int(count**0.5)) + 0.5
    rates = 1 / excesses[-1] + (1 - np.sqrt(len(steps) / steps)) / (3 * excesses[int(count / 4 + 0.5) - 1])
    shapes = np.log1p(-rates[:, None] * excesses).mean(axis=1)
    rate = softmax(count * (np.log(-rates / shapes) - shapes - 1)) @ rates
    shape = np.log1p(-rate * excesses).mean()
    return (count * shape + PRIOR_DRAWS * 0.5) / (count + PRIOR_DRAWS), -shape / rate


@quietly
def smoothed(ratios: Floats) -> tuple[Floats, float]:
    """Normalised weights, and Pareto k-hat (Vehtari et al., 2024). A tail that is nearly level has a k-hat of 0.

    ArviZ has this too, but importing it takes longer than most fits.
    """
    weights, khat = np.exp(ratios - ratios.max()), 0.0
    count = int(min(len(weights) / 5, 3 * len(weights) ** 0.5))
    largest = np.argsort(weights)[-count - 1 :]
    cutoff, tail = weights[largest[0]], largest[1:]
    if not weights.max() < 1.05 * cutoff:
        khat, scale = _pareto_fit(weights[tail] - cutoff)
        if np.isfinite(khat):
            levels = (np.arange(count) + 0.5) / count
            weights[tail] = np.minimum(cutoff + scale * np.expm1(-khat * np.log1p(-levels)) / khat, 1)
    return weights / weights.sum(), float(khat) if np.isfinite(khat) else np.inf


def effective_size(weights: Floats) -> Floats:
    """Kish's, of normalised weights on axis 0."""
    return np.nan_to_num(1 / np.sum(weights**2, axis=0))


@dataclass
class Weighted:
    z: Floats  # `SETS` sets of draws, one after the other
    weights: Floats  # draws x blocks
    khat: float  # the largest; NaN if the weights are evidently bounded


def _weighted(density: Density, proposal: Proposal, n: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
    z = proposal.draw(n, rng)
    return z, density.by_block(z, proposal.blocks) - proposal.log_density(z)


def _adapted(density: Density, proposal: Proposal, n: int, rng: np.random.Generator) -> tuple[Proposal, float]:
    """Refitted to `n` of its own weighted draws, as in population Monte Carlo; and its least efficiency in a block."""
    refits = REFITS if proposal.blocks.largest <= MAX_REFITTED else 0
    for refit in range(refits + 1):
        z, ratios = _weighted(density, proposal, n, rng)
        weights = np.nan_to_num(softmax(ratios, axis=0))
        sizes = effective_size(weights)
        if sizes.min() > GOOD * n or sizes.min() < HOPELESS * n / proposal.used.max() or refit == refits:
            break
        proposal = proposal.refitted(z, weights * sizes)
    return proposal, float(sizes.min()) / n


def _checked(density: Density, proposal: Proposal, n: int, rng: np.random.Generator) -> Weighted | None:
    each = n // SETS // 2 * 2
    if density.work * n < WORK / 16:  # one call of the density is cheaper than sixteen
        z = np.concatenate([proposal.draw(each, rng) for _ in range(SETS)])
        ratios = density.by_block(z, proposal.blocks) - proposal.log_density(z)
    else:
        z, ratios = map(np.concatenate, zip(*(_weighted(density, proposal, each, rng) for _ in range(SETS))))
    weights = softmax(ratios, axis=0)
    if not effective_size(weights).min() > max(LEAST_SIZE, USABLE * len(z)):
        return None
    khats = []
    for block in np.flatnonzero(weights.max(axis=0) * len(z) > BOUNDED):
        weights[:, block], khat = smoothed(ratios[:, block])
        if khat > RELIABLE_KHAT:
            return None
        khats.append(khat)
    return Weighted(z, weights, max(khats, default=np.nan))


@quietly
def sample(density: Density, proposal: Proposal, rng: np.random.Generator) -> Weighted | None:
    """Draws with weights for each block, or None unless those are reliable in every block."""
    least = 4096 if proposal.blocks.count == 1 else 0  # a block among many is stratified on its own
    ample = power_of_two(min(WORK / density.work, max(VALUES / density.dim, least)), 1, MOST_DRAWS)
    wanted = LEAST_SIZE * (1.5 if len(proposal.components) == 1 else 5)  # modes' weights take many draws to know
    pilot = PILOT * min(len(proposal.components), 4)
    for _ in range(2):
        proposal, efficiency = _adapted(density, proposal, pilot, rng)
        if efficiency < HOPELESS:
            break
        n = min(max(ample, int(wanted / efficiency)), MOST_DRAWS, MAX_VALUES // density.dim)
        if efficiency > USABLE and n * efficiency > LEAST_SIZE and (found := _checked(density, proposal, n, rng)):
            return found
        if proposal.blocks.largest > MAX_REFITTED:
            break
        # Rare large weights come from a tail that the proposal does not cover.
        proposal, pilot = Proposal(proposal.blocks, proposal.components, HEAVY_TAILS), 8 * PILOT
    return None
