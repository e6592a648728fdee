"""Running many chains from dispersed starts, until they agree and hardly any move diverges."""

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrik, chdtri

from bpsp_opt.arrays import Floats, Mask, power_of_two, quietly
from bpsp_opt.errors import SolverError
from bpsp_opt.inference import hierarchies
from bpsp_opt.inference.mcmc import hmc, remedies
from bpsp_opt.inference.modes.survey import Survey
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density
from bpsp_opt.progress import progress

BUDGET = 1.5e10  # numbers computed, after which no new round starts: a few minutes
OVERHEAD = 1e5  # the same for one call of the density, however small
KEPT_VALUES = 1 << 25
ROUNDS = 10
MANY = 1000  # members of a latent, from which no single one weighs much in a decision
EFFORT = 2**30  # effective draws x dimensions^2 x numbers per evaluation
MOST_WANTED = 6000  # effective draws
ENOUGH = 2000  # and where the chains mix slowly
MAX_DIVERGENT = 0.005  # the share of moves
FALSE_ALARM = 0.05  # the chance that the worst of many coordinates or blocks fails a test by luck
DENSE = 64  # coordinates up to which the draws can show all their correlations
DISPERSION = 2.0  # the starts' spread, in posterior standard deviations
LOOKS = 24  # at each chain, to see whether it has left its mode
HOPELESS_ROUNDS = 3  # that end with a trapped chain
JUMPS = 4  # per sweep


@dataclass
class Run:
    draws: Floats  # iterations x chains x coordinates of `density`
    density: Density
    moves: int
    divergences: int


def _wanted_size(density: Density, has_modes: bool) -> float:
    """Cheap models get a large effective sample; dear ones get enough for a decision."""
    wanted = max(EFFORT / density.work / density.dim**2, np.clip(2**21 / density.work, 100, 400))
    if has_modes:  # their weights are shares, which take many draws to know
        wanted = max(wanted, 2**25 / density.work, 400)
    return float(min(wanted, MOST_WANTED))


class Chains:
    """The state `z` is in the coordinates of `chart`, and the jumps between modes are in those of `centred`."""

    def __init__(self, density: Density, survey: Survey, rng: np.random.Generator) -> None:
        self.centred, self.survey, self.rng = density, survey, rng
        self.jumps = survey.jumps
        self.wanted = _wanted_size(density, bool(self.jumps))
        self.count = power_of_two(min(2**17 / density.work, self.wanted / 12), 32 if self.jumps else 8, 256)
        self.kernels: list[hmc.Kernel] = []
        self.spent = 0.0
        self.is_blockwise = density.blocks.count > 1 and (bool(self.jumps) or not density.blocks.shared.size)
        q = survey.fits[0]
        self.chart = density
        near = q.draw(rng.standard_normal((self.count, q.width)))
        near[~np.isfinite(density(near))] = q.mean
        near[1::2] = 2 * q.mean - near[::2]
        self.z = near
        self._rechart(near)
        self._build_kernels(self.z[:4], self.z.std(axis=0) if self.chart is not density else q.sd)
        self._disperse(self.z.mean(axis=0))

    def _rechart(self, draws: Floats) -> Floats:
        """Fit the hierarchies' coordinates to some draws, which are returned in the new ones."""
        old = self.chart
        self.chart = hierarchies.without_funnels(self.centred, self.centred.converted(draws, old))
        self.z = self.chart.converted(self.z, old)
        return self.chart.converted(draws, old)

    def _build_kernels(self, points: Floats, sd: Floats) -> None:
        blocks, whole = self.centred.blocks, Blocks.whole(self.centred.dim)
        is_dense = self.centred.dim <= DENSE and not self.is_blockwise
        shape = Preconditioner.at(self.chart, points, sd, whole if is_dense else blocks, self.survey.narrowest)
        parts = [whole]
        if self.is_blockwise and np.isin(shape.border, blocks.shared).all():
            parts = [blocks, whole.restricted(blocks.of < 0)] if blocks.shared.size else [blocks]
        old, self.kernels = self.kernels, [hmc.Kernel(self.chart, shape, part) for part in parts]
        for before, kernel in zip(old, self.kernels):
            if before.blocks.count == kernel.blocks.count:
                kernel.step, kernel.reach = before.step, before.reach
                kernel.acceptance, kernel.jitter = before.acceptance, before.jitter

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
            spread = self.chart.converted(
                self.survey.scattered(self.centred.converted(self.z, density), self.rng), self.centred
            )
            self.z = np.where(np.isfinite(density(spread))[:, None], spread, self.z)

    def _sweep(self, adaptation: float) -> Floats:
        for kernel in self.kernels:
            before = kernel.gradients
            self.z = kernel.move(self.z, self.rng, adaptation)
            self.spent += (kernel.gradients - before) * (self.centred.work + OVERHEAD / self.count)
        if self.jumps:
            z = self.centred.converted(self.z, self.chart)
            for proposal in self.jumps:
                rounds = JUMPS if proposal is self.jumps[0] else 1
                z = proposal.jump(self.centred, z, self.rng, rounds)
                self.spent += rounds * (self.count * self.centred.work + OVERHEAD) / 2
            z = self.chart.converted(z, self.centred)
            self.z = np.where(np.isfinite(z).all(axis=1, keepdims=True), z, self.z)
        self.tick()
        return self.z

    def _retune(self, draws: Floats) -> None:
        """Fit the coordinates, the preconditioner and the jumps to what the chains have shown."""
        effective = float(np.median(hmc.effective_sizes(draws)))
        draws = self.rng.permutation(draws.reshape(-1, self.chart.dim))[: int(8 * effective) + 64]
        if self.jumps:
            centred = self.centred.converted(draws, self.chart)
            for _ in range(3):
                self.jumps = [x.refitted(centred, np.full((len(draws), 1), effective / len(draws))) for x in self.jumps]
        draws = self._rechart(draws)
        self._build_kernels(
            draws[:4], draws.std(axis=0) + 1e-12 if not self.jumps else self.kernels[0].preconditioner.sd
        )
        if not self.jumps:  # the spread of several modes is the shape of none
            shape = self.kernels[0].preconditioner.refitted(draws, effective)
            for kernel in self.kernels:
                kernel.preconditioner = shape

    def _shortfall(self, draws: Floats) -> tuple[float, int]:
        """How many times more draws the worst coordinate needs, and which it is."""
        sizes, halves = hmc.effective_sizes(draws), 2 * self.count
        # The least of many estimates is low by chance: allow each latent its own share of bad luck.
        for span in self.centred.spans.values():
            entries = span.stop - span.start
            sizes[span] *= max(1.0, chdtri(halves - 1, FALSE_ALARM / max(1, entries)) / (halves - 1))
            sizes[span] *= 2 if entries >= MANY and not self.jumps else 1
        return max(self.wanted, 8 * halves) / max(sizes.min(), 1e-9), int(np.argmin(sizes))

    def _trapped(self, draws: Floats) -> int | None:
        few = draws[:: max(1, len(draws) // LOOKS)]
        return self.survey.trapped(self.centred.converted(few.reshape(-1, few.shape[2]), self.chart).reshape(few.shape))

    @staticmethod
    def _is_diverging(kernel: hmc.Kernel) -> Mask:
        allowed = MAX_DIVERGENT * kernel.moves
        if kernel.blocks.count > 1:
            allowed = max(allowed, bdtrik(1 - 1 / kernel.blocks.count, kernel.moves, MAX_DIVERGENT))
        return kernel.divergences > allowed

    def _sample(self, length: int, thinning: int) -> Floats:
        sweeps = (self._sweep(0.0) for _ in range(length))
        return np.array([z for i, z in enumerate(sweeps) if i % thinning == 0])

    def _round(self, length: int) -> tuple[Floats, float, int]:
        """Tune the steps, then sample; and go on sampling while it mixes, and only more is needed."""
        for i in range(max(8, length // 4)):
            self._sweep(2 / np.sqrt(1 + i))
        for kernel in self.kernels:
            kernel.reset_counts()
        thinning = int(np.ceil(3 * length * self.z.size / KEPT_VALUES))
        draws = self._sample(length, thinning)
        shortfall, worst = self._shortfall(draws)
        while 1 < shortfall < 3 and len(draws) * thinning < 3 * length:
            if any(self._is_diverging(kernel).any() for kernel in self.kernels):
                break
            more = min(len(draws) * thinning * 1.3 * (shortfall - 0.8), 2 * length)
            draws = np.concatenate([draws, self._sample(int(more), thinning)])
            shortfall, worst = self._shortfall(draws)
        return draws, shortfall, worst

    @quietly
    def run(self) -> Run:
        length, traps = max(20, int(1.6 * self.wanted / self.count)), 0
        with progress("Sampling") as self.tick:
            if self.count >= 128 or self.jumps:  # a pilot costs little, and q's shape may be far off
                self._retune(np.array([self._sweep(1.0) for _ in range(24)])[8:])
            for round_ in range(ROUNDS):
                draws, shortfall, worst = self._round(length)
                diverging = [kernel for kernel in self.kernels if self._is_diverging(kernel).any()]
                trapped = self._trapped(draws) if self.jumps else None
                if shortfall <= 1 and not diverging and trapped is None:
                    moves = sum(kernel.moves * kernel.blocks.count for kernel in self.kernels)
                    return Run(draws, self.chart, moves, int(sum(kernel.divergences.sum() for kernel in self.kernels)))
                traps += trapped is not None
                if self.spent > BUDGET or round_ == ROUNDS - 1 or traps == HOPELESS_ROUNDS:
                    break
                for kernel in self.kernels:
                    is_diverging = self._is_diverging(kernel)
                    kernel.acceptance = np.where(is_diverging, 0.6 + 0.39 * kernel.acceptance, kernel.acceptance)
                    kernel.jitter = 0.6 if is_diverging.any() else kernel.jitter
                    kernel.reach = min(kernel.reach * (1.3 if shortfall > 1 else 1), 4.0)
                self._retune(draws)
                if not self.jumps and self.wanted > ENOUGH:  # draws have turned out dear
                    shortfall, self.wanted = shortfall * ENOUGH / self.wanted, ENOUGH
                length = int(length * np.clip(shortfall, 1, 2))
        if trapped is not None:
            raise SolverError(
                f"The chains did not mix in {self.centred.coordinate_name(trapped)!r}: some never left the mode that "
                f"they started in. Its modes' weights are therefore unknown. {remedies.SEPARATE_MODES} "
                f"{remedies.FALLBACK}"
            )
        raise self._diverged(diverging[0], draws) if diverging and shortfall <= 1 else self._unmixed(shortfall, worst)

    def _diverged(self, kernel: hmc.Kernel, draws: Floats) -> SolverError:
        """Blames the coordinate in which the divergent moves' starts stand out most."""
        block = int(np.argmax(kernel.divergences))
        usual, spread = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
        shift = np.abs(kernel.divergent_total / kernel.divergences[block] - usual) / spread
        worst = int(np.argmax(shift * ((kernel.blocks.of == block) | (kernel.blocks.count == 1))))
        return SolverError(
            f"{kernel.divergences[block] / kernel.moves:.1%} of the moves diverged, most of all near one end of "
            f"{self.centred.coordinate_name(worst)!r}, so the chains may miss part of the posterior. "
            f"{remedies.remedy(self.centred, self.centred.owner(worst))} {remedies.FALLBACK}"
        )

    def _unmixed(self, shortfall: float, worst: int) -> SolverError:
        density = self.centred
        diverged = max(kernel.divergences.max() / kernel.moves for kernel in self.kernels)
        advice = remedies.remedy(density, density.owner(worst))
        if self.survey.has_modes_in(worst):
            advice = f"It has several modes, whose weights are therefore unknown. {remedies.SEPARATE_MODES} {advice}"
        return SolverError(
            f"The chains did not mix in {density.coordinate_name(worst)!r} (an effective sample of "
            f"{self.wanted / shortfall:.0f}, where {self.wanted:.0f} is needed; {diverged:.1%} of moves diverged). "
            f"{advice} {remedies.FALLBACK}"
        )
