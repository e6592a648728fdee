"""Hamiltonian Monte Carlo, with all chains on the density's axis of draws."""

import numpy as np

from bpsp_opt.arrays import Floats, Mask, quietly
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density

DIVERGENT = 100.0  # an error in the energy, in nats
ACCEPTANCE = 0.78
JITTER = 0.3  # the spread of the log step between chains
MAX_LEAPS = 128
MAX_DIVERGENT = 0.01  # the share of moves
SHORTER, MUCH_SHORTER = 0.72, 0.5  # factors on a step with which too many, or far too many, diverge
MAX_STEP = 1.2  # standard deviations: the leapfrog integrator is unstable from 2
QUARTER_TURN = 1.7  # the length of a trajectory, in standard deviations, after which a normal draw is new


class Kernel:
    """Each block has its own trajectory, step and acceptance. `blocks` partitions the whitened coordinates."""

    def __init__(self, density: Density, preconditioner: Preconditioner, blocks: Blocks) -> None:
        self.density, self.preconditioner, self.blocks = density, preconditioner, blocks
        self.step = np.minimum(1.0, 1.3 * blocks.sizes**-0.25)  # the optimal scaling with dimension
        self.reach = QUARTER_TURN
        self.longest = np.full(blocks.count, MAX_STEP)
        self.gradients = 0
        self._last: tuple[Floats, Floats, Floats] | None = None
        self._rejections = np.zeros((1, blocks.count))
        self.reset_counts()

    def shorten(self, chosen: Mask) -> None:
        """For good: a few divergences hardly lower the acceptance, so tuning would lengthen the steps again."""
        factor = np.where(self.divergences > 3 * MAX_DIVERGENT * self.moves, MUCH_SHORTER, SHORTER)
        self.longest = np.where(chosen, factor * self.step, self.longest)
        self.step = np.minimum(self.step, self.longest)

    def reset_counts(self) -> None:
        self.moves, self.divergences = 0, np.zeros(self.blocks.count)
        self.divergent_total = np.zeros(self.density.dim)  # of the points from which moves diverged

    def _slope(self, gradient: Floats) -> Floats:
        slope = self.preconditioner.pull_back(gradient)
        slope[:, self.blocks.shared] = 0
        return slope

    @quietly
    def move(self, z: Floats, rng: np.random.Generator, adaptation: float) -> Floats:
        """One transition of every chain. It leaves the posterior invariant if `adaptation` is zero."""
        density, blocks = self.density, self.blocks
        if self._last is not None and z is self._last[0]:
            _, height, slope = self._last
        else:
            whole, gradient = density.value_and_gradient(z)
            height, slope = density.by_block(z, blocks, whole), self._slope(gradient)
        length = self.reach * rng.uniform(0.6, 1.3)
        leaps = int(np.clip(np.ceil(length / np.quantile(self.step, 0.02)), 1, MAX_LEAPS))
        # Each chain draws its own step, so that some are small enough for the narrow places.
        steps = self.step * np.exp(JITTER * (0.5 - rng.exponential(size=height.shape)))
        if blocks.count > 1:
            steps *= np.minimum(1, 1.3 * length / leaps / self.step)
        is_stuck = (self._rejections > 2) & (adaptation > 0)  # as at a dispersed start, far out in a steep tail
        steps *= np.where(is_stuck, 0.5**self._rejections, 1.0)
        step = steps if blocks.count == 1 else blocks.spread(steps)

        momentum = rng.standard_normal(z.shape)
        momentum[:, blocks.shared] = 0
        energy, there, new_slope = blocks.total(momentum**2) / 2 - height, z, slope
        for leap in range(leaps):
            momentum += (step if leap else step / 2) * new_slope
            there = there + self.preconditioner.colour(step * momentum)
            whole, gradient = density.value_and_gradient(there)
            if blocks.count > 1:  # one block's overflow must not reach the others
                gradient[~np.isfinite(gradient)] = 0
            new_slope = self._slope(gradient)
        momentum += step / 2 * new_slope
        new_height = density.by_block(there, blocks, whole)
        error = np.nan_to_num(blocks.total(momentum**2) / 2 - new_height - energy, nan=np.inf)

        accepted = rng.exponential(size=error.shape) > error
        self._record(z, error, leaps)
        self._rejections = np.where(accepted, 0, self._rejections + 1)
        if adaptation:
            chances = np.where(is_stuck, 0, np.exp(-np.maximum(error, 0))).mean(axis=0)
            self.step = np.minimum(self.step * np.exp(adaptation * (chances - ACCEPTANCE)), self.longest)
        moved = accepted if blocks.count == 1 else blocks.spread(accepted)
        z = np.where(moved, there, z)
        self._last = z, np.where(accepted, new_height, height), np.where(moved, new_slope, slope)
        return z

    def _record(self, z: Floats, error: Floats, leaps: int) -> None:
        diverged = error > DIVERGENT
        self.gradients, self.moves = self.gradients + leaps * len(z), self.moves + len(z)
        if diverged.any():
            self.divergences += diverged.sum(axis=0)
            self.divergent_total += np.sum(
                z * (diverged if self.blocks.count == 1 else self.blocks.spread(diverged)), 0
            )


@quietly
def effective_sizes(draws: Floats) -> Floats:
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
