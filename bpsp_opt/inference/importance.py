"""Importance sampling of the posterior, with Pareto smoothing."""

from collections.abc import Sequence

import numpy as np

from bpsp_opt.arrays import Array, power_of_two, quietly
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.density import Density
from bpsp_opt.sampling import uniforms


def affordable(density: Density, most: int = 4096, budget: int = 1 << 25) -> int:
    return power_of_two(budget / density.work, 256, most)


@quietly
def log_ratios(
    density: Density, proposals: Sequence[Family], n: int, rng: np.random.Generator, sets: int = 1
) -> tuple[Array, Array]:
    """Independent `sets` of `n` draws from each proposal, and log(joint density / the proposals' sum) at each."""
    z = np.concatenate([q.draw(q.noise(uniforms(n, q.width, rng))) for _ in range(sets) for q in proposals])
    ratios = density(z) - np.logaddexp.reduce([q.log_density(z) for q in proposals])
    return z, np.where(np.isnan(ratios), -np.inf, ratios)


@quietly
def smoothed(ratios: Array) -> tuple[Array, float]:
    """Normalised weights, and Pareto k-hat. Weights that hardly vary have no tail: k-hat is then 0."""
    weights = np.exp(ratios - ratios.max())
    if weights.max() < 1.05 * weights.mean():
        return weights / weights.sum(), 0.0
    from arviz_stats.base import array_stats  # a second to import

    try:
        log_weights, khat = array_stats.psislw(-np.maximum(ratios - ratios.max(), -700))  # it negates them
    except ValueError:  # all of the tail is equal
        return weights / weights.sum(), 0.0
    weights = np.exp(log_weights)
    return weights / weights.sum(), float(np.nan_to_num(khat, nan=np.inf, posinf=np.inf))
