"""Hamiltonian Monte Carlo, with all chains on the density's axis of draws."""

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.density import Density

ACCEPTANCE = 0.78
DIVERGENT = 100.0  # an error in the energy, in nats
MAX_LEAPS = 96


class Kernel:
    """Moves in one chart of the latents. `reach` is a trajectory's length, in standard deviations."""

    def __init__(self, density: Density, preconditioner: Preconditioner, reach: float = 1.7) -> None:
        self.density, self.preconditioner = density, preconditioner
        self.step, self.reach, self.jitter = min(1.0, 1.3 * np.count_nonzero(preconditioner.sd) ** -0.25), reach, 0.3
        self.gradients = self.moves = self.divergences = 0
        self._last: tuple[Array, Array, Array] = (None, None, None)

    @quietly
    def move(self, z: Array, rng: np.random.Generator, adaptation: float) -> Array:
        value, gradient = self._last[1:] if z is self._last[0] else self.density.value_and_gradient(z)
        leaps = int(np.clip(np.ceil(self.reach * rng.uniform(0.6, 1.3) / self.step), 1, MAX_LEAPS))
        # Each chain draws its own step, so that some are small enough for the narrow places.
        step = self.step * np.exp(-self.jitter * rng.exponential(size=(len(z), 1)) + self.jitter / 2)
        momentum = rng.standard_normal(z.shape)
        energy, there, slope = 0.5 * np.sum(momentum**2, axis=1) - value, z, gradient
        for leap in range(leaps):
            momentum = momentum + step * (1 if leap else 0.5) * self.preconditioner.pull_back(slope)
            there = there + step * self.preconditioner.colour(momentum)
            height, slope = self.density.value_and_gradient(there)
        momentum = momentum + 0.5 * step * self.preconditioner.pull_back(slope)
        error = 0.5 * np.sum(momentum**2, axis=1) - height - energy
        error = np.where(np.isfinite(error), error, np.inf)
        accepted = rng.exponential(size=len(z)) > error
        self.step *= np.exp(adaptation * (np.mean(np.exp(-np.maximum(error, 0))) - ACCEPTANCE))
        self.gradients, self.moves = self.gradients + leaps * len(z), self.moves + len(z)
        self.divergences += int(np.sum(error > DIVERGENT))
        z = np.where(accepted[:, None], there, z)
        self._last = z, np.where(accepted, height, value), np.where(accepted[:, None], slope, gradient)
        return z


@quietly
def jump(density: Density, modes: list[Family], z: Array, rng: np.random.Generator) -> Array:
    """Offer each chain the matching point of another mode: a Metropolis move that is its own inverse."""
    means, sds = np.array([q.mean for q in modes]), np.array([q.sd for q in modes])

    def nearest(points: Array) -> Array:
        return np.argmin([np.sum(((points - m) / s) ** 2 / 2 + np.log(s), axis=1) for m, s in zip(means, sds)], axis=0)

    here, there = nearest(z), rng.integers(len(modes), size=len(z))
    offered = means[there] + (z - means[here]) * sds[there] / sds[here]
    gain = density(offered) - density(z) + np.sum(np.log(sds[there] / sds[here]), axis=1)
    return np.where(((nearest(offered) == there) & (rng.exponential(size=len(z)) > -gain))[:, None], offered, z)


@quietly
def effective_sizes(draws: Array) -> Array:
    """Per coordinate, from iterations x chains x coordinates: the lesser of those for its mean and its spread.

    With many short chains, the variance between half-chains measures it directly; that is split R-hat
    restated, since R-hat^2 is about 1 + halves / size.
    """
    half = len(draws) // 2
    centred = draws[-2 * half :] - draws.mean(axis=(0, 1))
    sizes = []
    for values in (centred, np.abs(centred)):
        means = values.reshape(2, half, *draws.shape[1:]).mean(axis=1).reshape(-1, draws.shape[2])
        sizes.append(len(means) * values.var(axis=(0, 1)) / means.var(axis=0, ddof=1))
    return np.nan_to_num(np.minimum(sizes[0], 1.75 * sizes[1]))  # a spread is known that much better than a mean
