"""Running many chains from dispersed starts, until they agree and hardly any move diverges."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrik, chdtri

from bpsp_opt.arrays import Floats, Mask, power_of_two, quietly
from bpsp_opt.inference import hierarchies
from bpsp_opt.inference.mcmc import failures, hmc
from bpsp_opt.inference.mcmc.hmc import MAX_DIVERGENT
from bpsp_opt.inference.mcmc.stretches import TRIES, Stretch
from bpsp_opt.inference.modes.survey import Survey
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density
from bpsp_opt.progress import progress

BUDGET = 1.5e10  # numbers computed, after which no new round starts: a few minutes
OVERHEAD = 1e5  # the same for one call of the density, however small
CALL_WORK = 256  # numbers computed x dimensions, under which a model is tiny
KEPT_VALUES = 1 << 25
ROUNDS = 10
MANY = 1000  # members of a latent, from which no single one weighs much in a decision
EFFORT = 2**30  # effective draws x dimensions^2 x numbers per evaluation
MOST_WANTED = 6000  # effective draws
ENOUGH = 2000  # and where the chains mix slowly
FALSE_ALARM = 0.05  # the chance that the worst of many coordinates or blocks fails a test by luck
DENSE = 64  # coordinates up to which the draws can show all their correlations
DISPERSION = 2.0  # the starts' spread, in posterior standard deviations
LOOKS = 24  # at each chain, to see whether it has left its mode
HOPELESS_ROUNDS = 3  # that end with a trapped chain
POINTS = 4  # over which the curvature is averaged
REFITS = 3
TINY_SD = 1e-12
SHORTEST = 20  # sweeps in a round
FARTHEST = 4.0  # standard deviations in a trajectory, for a curved ridge
NEARLY = 1.5  # a shortfall that more of the same draws will soon make up
PATIENCE = 16  # times its planned length, to which a round may grow
JUMPS = 4  # per sweep
FEW_SHARED = 3  # coordinates, which all get stretches once one is slow: they hold each other back


@dataclass
class Run:
    draws: Floats  # iterations x chains x coordinates of `density`
    density: Density
    moves: int
    divergences: int


def _spare_width(density: Density) -> int:
    """A tiny model's time goes on the calls themselves, so it gets several times the chains at little cost."""
    return power_of_two(CALL_WORK / density.work / density.dim, 1, 8)


def _wanted_size(density: Density, has_modes: bool) -> float:
    """Cheap models get a large effective sample; dear ones get enough for a decision."""
    wanted = max(EFFORT / density.work / density.dim**2, np.clip(2**21 / density.work, 100, 400))
    if has_modes:  # their weights are shares, which take many draws to know
        wanted = max(wanted, 2**25 / density.work, 400)
    return float(min(wanted, MOST_WANTED * _spare_width(density)))


class Chains:
    """The state `z` is in the coordinates of `chart`."""

    def __init__(self, density: Density, survey: Survey, rng: np.random.Generator) -> None:
        self.centred, self.survey, self.rng = density, survey, rng
        self.jumps = survey.jumps
        self.wanted = _wanted_size(density, bool(self.jumps))
        self.count = power_of_two(
            min(2**17 / density.work, self.wanted / 12), 32 if self.jumps else 8, 256 * _spare_width(density)
        )
        self.kernels: list[hmc.Kernel] = []
        self.slow_scales: list[int] = []  # shared coordinates that have held a round back
        self.stretches: list[Stretch] = []
        self.spent, self.is_charted = 0.0, True
        self.is_small = density.blocks.largest + len(density.blocks.shared) <= DENSE
        self.is_blockwise = density.blocks.count > 1 and (bool(self.jumps) or not density.blocks.shared.size)
        self.chart, q = survey.density, survey.fits[0]
        self.z = q.draw(rng.standard_normal((self.count, q.width)))
        self.z[1::2] = 2 * q.mean - self.z[::2]
        self.z[~np.isfinite(self.chart(self.z))] = q.mean
        self._build_kernels(self.z[:POINTS], q.sd)
        self._disperse(q.mean)

    def _build_kernels(self, points: Floats, sd: Floats) -> None:
        blocks, whole = self.centred.blocks, Blocks.whole(self.centred.dim)
        is_dense = self.centred.dim <= DENSE and not self.is_blockwise
        shape = Preconditioner.at(self.chart, points, sd, whole if is_dense else blocks, self.survey.narrowest)
        parts = [whole]
        # Where a stretch moves all that is shared, each block can take the longer steps that it affords alone.
        is_stretched = len(self.slow_scales) == blocks.shared.size == 1 and not is_dense
        if (self.is_blockwise or is_stretched) and np.isin(shape.border, blocks.shared).all():
            parts = [blocks, whole.restricted(blocks.of < 0)] if blocks.shared.size and not is_stretched else [blocks]
        old, self.kernels = self.kernels, [hmc.Kernel(self.chart, shape, part) for part in parts]
        for before, kernel in zip(old, self.kernels):
            if before.blocks.count == kernel.blocks.count:
                kernel.step, kernel.reach = before.step, before.reach
                kernel.longest = before.longest

    def _disperse(self, centre: Floats) -> None:
        """Start wider than the posterior, as far as the density allows, and in every mode."""
        density, shape, dim = self.chart, self.kernels[0].preconditioner, self.chart.dim
        # In many dimensions a wider start in all of them is only farther from everything.
        is_wide = (self.centred.blocks.of < 0) | (self.centred.blocks.largest <= DENSE and dim <= MANY)
        offsets = shape.colour(self.rng.standard_normal(self.z.shape) * np.where(is_wide, DISPERSION, 1.0))
        lowest = np.median(density(self.z)) - DISPERSION**2 * is_wide.sum() - 3 * np.sqrt(dim) - 0.1 * dim
        waiting = np.arange(self.count)
        for share in (1.0, 0.5, 0.25):
            fits = density(centre + share * offsets[waiting]) > lowest
            self.z[waiting[fits]] = centre + share * offsets[waiting[fits]]
            if not (waiting := waiting[~fits]).size:
                break
        if self.jumps:
            spread = self.survey.scattered(self.z, self.rng)
            self.z = np.where(np.isfinite(density(spread))[:, None], spread, self.z)

    def _sweep(self, adaptation: float) -> Floats:
        cost = self.count * self.chart.work + OVERHEAD
        for kernel in self.kernels:
            before = kernel.gradients
            self.z = kernel.move(self.z, self.rng, adaptation)
            self.spent += (kernel.gradients - before) / self.count * cost
        for proposal in self.jumps:
            rounds = JUMPS if proposal is self.jumps[0] else 2
            self.z = proposal.jump(self.chart, self.z, self.rng, rounds)
            self.spent += rounds * cost / 2
        for stretch in self.stretches:
            self.z = stretch.move(self.chart, self.z, self.rng)
            self.spent += TRIES * cost / 2
        self.tick()
        return self.z

    def _retune(self, draws: Floats) -> None:
        """Fit the jumps, or else the coordinates and the preconditioner, to what the chains have shown."""
        effective = float(np.median(hmc.effective_sizes(draws)))
        draws = draws.reshape(-1, self.chart.dim)
        draws = draws[self.rng.permutation(len(draws))[: int(8 * effective) + 64]]
        if self.jumps:  # the spread of several modes is the shape of none
            worth = np.full((len(draws), 1), min(1.0, effective / len(draws)))
            for _ in range(REFITS):
                self.jumps = [proposal.refitted(draws, worth) for proposal in self.jumps]
            self._build_kernels(draws[:POINTS], self.kernels[0].preconditioner.sd)
            return
        old, centred = self.chart, self.centred.converted(draws, self.chart)
        self.chart = self.centred
        if self.is_charted:
            self.chart = hierarchies.without_funnels(self.centred, centred, centred.std(axis=0) + TINY_SD)
        self.z, draws = self.chart.converted(self.z, old), self.chart.converted(draws, old)
        # Mirrored points cancel the part of the curvature that is linear in their noise.
        some = draws[: POINTS // 2]
        self._build_kernels(np.vstack([some, 2 * draws.mean(axis=0) - some]), draws.std(axis=0) + TINY_SD)
        shape = self.kernels[0].preconditioner.refitted(draws, effective)
        for kernel in self.kernels:
            kernel.preconditioner = shape
        self.stretches = [Stretch.of(self.chart, k, draws.mean(axis=0), shape.sd) for k in self.slow_scales]

    def _shortfall(self, draws: Floats) -> tuple[float, int]:
        """How many times more draws the worst coordinate needs, and which it is."""
        sizes, halves = hmc.effective_sizes(draws), 2 * self.count
        # The least of many estimates is low by chance: allow each latent its own share of bad luck.
        for span in self.centred.spans.values():
            entries = span.stop - span.start
            sizes[span] *= max(1.0, chdtri(halves - 1, FALSE_ALARM / max(1, entries)) / (halves - 1))
            sizes[span] *= 2 if entries >= MANY and not self.jumps else 1
        return max(self.wanted, 8 * halves) / max(float(sizes.min()), 1e-9), int(np.argmin(sizes))

    @staticmethod
    def _is_diverging(kernel: hmc.Kernel) -> Mask:
        allowed = MAX_DIVERGENT * kernel.moves
        if kernel.blocks.count > 1:
            allowed = max(allowed, bdtrik(1 - 1 / kernel.blocks.count, kernel.moves, MAX_DIVERGENT))
        return kernel.divergences > allowed

    def _sample(self, length: int) -> Floats:
        """It stops short once too many moves have diverged."""
        draws = []
        for i in range(length):
            self._sweep(0.0)
            if i % self.thinning == 0:
                draws.append(self.z)
            if len(draws) >= max(SHORTEST, length // 3) and any(
                k.divergences.mean() > 1.25 * MAX_DIVERGENT * k.moves for k in self.kernels
            ):
                break
        return np.array(draws)

    def _round(self, length: int, is_settled: bool) -> tuple[Floats, float, int]:
        """Tune the steps, then sample; and go on sampling while it mixes, and only more is needed.

        Once the tuning `is_settled`, a new round would only throw draws away, so slow chains get longer.
        """
        for i in range(max(8, length // 4)):
            self._sweep(2 / np.sqrt(1 + i))
        for kernel in self.kernels:
            kernel.reset_counts()
        longest = length * (PATIENCE if is_settled else 3)
        self.thinning = thinning = int(min(np.ceil(longest * self.z.size / KEPT_VALUES), length // 4))
        draws = self._sample(length)
        shortfall, worst = self._shortfall(draws)
        while shortfall > 1 and len(draws) * thinning < longest * (NEARLY if shortfall < NEARLY else 1):
            is_diverging = any(self._is_diverging(kernel).any() for kernel in self.kernels)
            if is_diverging or self.spent > BUDGET or (shortfall > 3 and not is_settled):
                break
            more = len(draws) * thinning * min(1.3 * (shortfall - 0.8), 1 if is_settled else 2)
            draws = np.concatenate([draws, self._sample(int(more))])
            shortfall, worst = self._shortfall(draws)
        return draws, shortfall, worst

    def _revise(self, draws: Floats, shortfall: float, worst: int, round_: int) -> None:
        """Change what a failed round shows to be wrong."""
        is_diverging = any(self._is_diverging(kernel).any() for kernel in self.kernels)
        for kernel in self.kernels:
            kernel.shorten(self._is_diverging(kernel))
            if self.is_small and shortfall > (3 if is_diverging else 1):  # divergences cut a round short
                kernel.reach = min(1.3 * kernel.reach, FARTHEST)
        if self.jumps:
            self._retune(draws)
            return
        self.wanted = min(self.wanted, ENOUGH)  # draws have turned out dear
        # Members that the data tie to other latents can mix better as they were written. That gets one trial, once
        # coordinates that were fitted to the chains have failed too.
        was_charted = self.is_charted
        if round_ == 1 and not self.is_small and self.chart is not self.centred:
            self.is_charted = False
        elif round_ == 2 and (is_diverging or shortfall > NEARLY):
            self.is_charted = True
        is_slow_scale = shortfall > 1 and worst not in self.slow_scales and Stretch.applies(self.centred, worst)
        if is_slow_scale:
            shared = self.centred.blocks.shared
            self.slow_scales += list(shared) if len(shared) <= FEW_SHARED else [worst]
        if self.is_charted != was_charted:
            self.kernels = []
        # Each retuning leaves some blocks worse off.
        if not self.kernels or is_slow_scale or (shortfall > 1 and round_ % 2 == 0):
            self._retune(draws)
        if is_slow_scale:  # it has probably not left its start yet, and now it can
            self._pilot()

    def _pilot(self) -> None:
        self._retune(np.array([self._sweep(1.0) for _ in range(24)])[8:])

    @quietly
    def run(self) -> Run:
        length, traps = max(SHORTEST, int(1.6 * self.wanted / self.count)), 0
        with progress("Sampling") as self.tick:
            if self.count >= 128 or self.jumps:  # a pilot costs little, and q's shape may be far off
                self._pilot()
            for round_ in range(ROUNDS):
                draws, shortfall, worst = self._round(
                    length, is_settled=round_ > 0 and self.is_charted and not self.jumps
                )
                diverging = [kernel for kernel in self.kernels if self._is_diverging(kernel).any()]
                trapped = self.survey.trapped(draws[:: max(1, len(draws) // LOOKS)]) if self.jumps else None
                if shortfall <= 1 and not diverging and trapped is None:
                    moves = sum(kernel.moves * kernel.blocks.count for kernel in self.kernels)
                    return Run(draws, self.chart, moves, int(sum(kernel.divergences.sum() for kernel in self.kernels)))
                traps += trapped is not None
                if self.spent > BUDGET or round_ == ROUNDS - 1 or traps == HOPELESS_ROUNDS:
                    break
                size, scales = self.wanted / shortfall, len(self.slow_scales)
                self._revise(draws, shortfall, worst, round_)
                if len(self.slow_scales) > scales:  # the last round says nothing of how fast the next will mix
                    continue
                needed = 1.2 * self.wanted / size * len(draws) * self.thinning
                length = int(np.clip(needed, max(SHORTEST, length / 2), 2 * length))
        if trapped is not None:
            raise failures.trapped(self.centred, trapped)
        if shortfall <= 1:
            raise failures.diverged(self.centred, diverging[0], draws)
        has_modes = self.survey.has_modes_in(worst)
        raise failures.unmixed(self.centred, self.kernels, worst, self.wanted / shortfall, self.wanted, has_modes)
