"""Running the chains until their diagnostics pass."""

import numpy as np
from scipy.special import chdtri

from bpsp_opt.arrays import Array, power_of_two, quietly
from bpsp_opt.errors import SolverError
from bpsp_opt.inference.mcmc import hmc
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.density import Density
from bpsp_opt.model.graph import Constant, in_order
from bpsp_opt.progress import progress

BUDGET = 3e10  # numbers computed: a few minutes
OVERHEAD = 1e5  # the same for one call of the density, however small
KEPT_VALUES = 1 << 25
ROUNDS = 12
MANY = 1000  # members of a latent, from which no single one weighs much in a decision
EFFORT = 2**30  # effective draws x dimensions^2 x numbers per evaluation


class Chains:
    """Cheap models get many chains and a large effective sample; dear ones get enough for a decision."""

    def __init__(self, density: Density, modes: list[Family], rng: np.random.Generator) -> None:
        self.density, self.modes, self.rng = density, modes, rng
        self.wanted = float(
            np.clip(EFFORT / density.work / density.dim**2, np.clip(2**21 / density.work, 100, 400), 6000)
        )
        if len(modes) > 1:  # their weights are shares, which take many draws to know
            self.wanted = max(self.wanted, min(6000, 2**23 / density.work))
        self.count = power_of_two(min(2**17 / density.work, self.wanted / 12), 8, 256)
        q = modes[0]
        starts = [mode.draw(rng.standard_normal((self.count, mode.width))) for mode in modes]
        shape = Preconditioner.at(density, np.vstack([starts[0][:2], 2 * q.mean - starts[0][:2]]), q.sd, rng)
        self.kernels = [hmc.Kernel(density, shape)]
        self.z = np.array(starts)[np.arange(self.count) % len(modes), np.arange(self.count)]
        self.z[~np.isfinite(density(self.z))] = q.mean
        if len(modes) == 1:  # a mean-field q is too narrow: start wider where the density agrees
            wider = q.mean + shape.colour(rng.standard_normal(self.z.shape))
            fits = density(wider) > np.median(density(self.z)) - 3 * np.sqrt(density.dim) - 0.1 * density.dim
            self.z[fits] = wider[fits]

    def _sweep(self, adaptation: float) -> Array:
        self.z = self.kernels[0].move(self.z, self.rng, adaptation)
        for kernel in self.kernels[1:]:
            there = kernel.density.unconstrain(self.density.constrain(self.z))
            moved = self.density.unconstrain(kernel.density.constrain(kernel.move(there, self.rng, adaptation)))
            self.z = np.where(np.isfinite(moved).all(axis=1, keepdims=True), moved, self.z)
        if len(self.modes) > 1:
            self.z = hmc.jump(self.density, self.modes, self.z, self.rng)
        self.tick()
        return self.z

    def _interweave(self, draws: Array, slowest: int) -> None:
        """In a funnel, a hierarchy's scale can only move together with its members.

        So a second kernel moves their parents alone, with the members' standardised values held (Yu and Meng's
        interweaving). It takes the hierarchies behind the slowest coordinate, or all where moves diverge.
        """
        density, culprit = self.density, self.density.owner(slowest)
        members = [op for op in density.model.latents if op.distribution.has_location_and_scale]
        members = [op for op in members if not isinstance(op.args[-1], Constant)]
        is_diverging = self.kernels[0].divergences > 0.01 * self.kernels[0].moves
        before = self.kernels[-1].density.standardised
        chosen = [op for op in members if op in (culprit, *before) or culprit in in_order(op.args) or is_diverging]
        parents = [op for op in in_order(arg for op in chosen for arg in op.args[-1:]) if op in density.spans]
        moving = [i for op in parents for i in range(density.dim)[density.spans[op]]]
        if moving:
            chart = Density(density.model, standardised=chosen, timed=True)
            there = chart.unconstrain(density.constrain(draws))
            shape = Preconditioner.of_few(
                chart, there[:: len(there) // 4], there.std(axis=0), np.array(moving), self.rng
            )
            self.kernels[1:] = [hmc.Kernel(chart, shape, reach=1.0)]

    def _retune(self, draws: Array) -> None:
        sizes, draws, kernel = hmc.effective_sizes(draws), draws.reshape(-1, self.density.dim), self.kernels[0]
        kernel.preconditioner = kernel.preconditioner.refitted(self.density, draws, np.median(sizes), self.rng)
        kernel.jitter = 1.0 if kernel.divergences > 0.002 * kernel.moves else kernel.jitter
        kernel.reach = min(1.3 * kernel.reach, 4.0)
        self._interweave(draws, int(np.argmin(sizes)))

    def _shortfall(self, draws: Array) -> tuple[float, int]:
        """How many times more draws the worst coordinate needs, and which it is."""
        sizes, halves = hmc.effective_sizes(draws), 2 * self.count
        # The least of many estimates is low by chance: allow each latent its own share of bad luck.
        for span in self.density.spans.values():
            sizes[span] *= max(1.0, chdtri(halves - 1, 0.05 / max(1, span.stop - span.start)) / (halves - 1))
            sizes[span] *= 2 if span.stop - span.start >= MANY else 1
        return max(self.wanted, 8 * halves) / max(sizes.min(), 1e-9), int(np.argmin(sizes))

    def _spent(self) -> float:
        return sum(kernel.gradients for kernel in self.kernels) * (self.density.work + OVERHEAD / self.count)

    @quietly
    def run(self) -> Array:
        """Iterations x chains x coordinates."""
        length = max(20, int(1.6 * self.wanted / self.count))
        with progress("Sampling") as self.tick:
            if self.count >= 128:  # a pilot costs little, and q's shape may be far off
                self._retune(np.array([self._sweep(1.0) for _ in range(24)])[8:])
            for round_ in range(ROUNDS):
                for i in range(max(8, length // 4)):
                    self._sweep(2 / np.sqrt(1 + i))
                for kernel in self.kernels:
                    kernel.moves = kernel.divergences = 0
                self.thinning = int(np.ceil(length * self.z.size / (KEPT_VALUES / 3)))
                draws = self._sample(length)
                shortfall, worst = self._shortfall(draws)
                while 1 < shortfall < 2.5 and len(draws) * self.thinning < 3 * length:  # it mixes: only more is needed
                    draws = np.concatenate(
                        [
                            draws,
                            self._sample(int(min(len(draws) * self.thinning * 1.3 * (shortfall - 0.8), 2 * length))),
                        ]
                    )
                    shortfall, worst = self._shortfall(draws)
                diverged = self.kernels[0].divergences / self.kernels[0].moves
                is_covered = len(self.kernels) > 1 or round_ >= 2  # interweaving reaches into a funnel's neck
                if shortfall <= 1 and diverged <= (0.2 if is_covered else 0.01):
                    return draws
                if self._spent() > BUDGET / 2:
                    break
                self._retune(draws)
                length = int(length * np.clip(shortfall, 1, 2))
        raise SolverError(
            f"The chains did not mix in {self.density.coordinate_name(worst)!r} (an effective sample of "
            f"{self.wanted / shortfall:.0f}, where {self.wanted:.0f} is needed; {diverged:.1%} of moves diverged). "
            "Give it a tighter prior, remove what the data cannot tell apart, or put a "
            "hierarchy's members as mean + scale x standard normal. To decide under q as it is, use method='nvb'."
        )

    def _sample(self, length: int) -> Array:
        """Thinned where all of it would not fit in memory."""
        return np.array([z for i, z in enumerate(self._sweep(0.0) for _ in range(length)) if i % self.thinning == 0])
