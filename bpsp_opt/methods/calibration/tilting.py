"""The q step of the min-max: for one decision, a q that maximises ELBO(q) + E_q[utility(G)].

G is known only as numbers at draws of the latents. They are held fixed and reweighted as q moves, and
drawn again from the same base points once it has moved far. So the user's program is never differentiated.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import autograd.numpy as anp
import numpy as np
from autograd import grad
from scipy.special import softmax

from bpsp_opt import clock
from bpsp_opt.arrays import Array, Floats, power_of_two, quietly
from bpsp_opt.errors import Error, SolverError
from bpsp_opt.inference.beliefs import Parametric
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.inference.variational.elbo import Optimum
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.methods.job import Batch
from bpsp_opt.methods.sampling.sampler import CALIBRATING, Sampler
from bpsp_opt.sampling import generator

REUSABLE = 0.98  # the effective share of draws that must survive reweighting
MAX_REDRAWS = 40
DAMPINGS = (0.0, 0.01, 0.1, 1.0, 10.0)  # tried in turn, until a step gains
KEPT_VALUES, KEPT_DRAWS = 1 << 23, 12  # earlier draws that are kept for reuse: their numbers in all, and their count
LARGEST_DRIFT = 0.5  # nats by which q's mean log density may differ on draws that are reused
NEAR = 0.25  # the squared distance, in standard deviations, within which two q's are one
MOST_REPEATS = 256
LEAST_GAIN = 1e-5  # nats, at which an ascent ends
ITERATIONS = 60  # of one climb on fixed draws
WEAK_TILT = 0.1  # nats for each standard deviation: weak enough for q to respond linearly
PROBE_DISTANCES = 4.0 ** np.arange(1, 8)  # in posterior standard deviations


@dataclass(eq=False)
class Draws:
    """Draws of the latents, with `repeats` consecutive scenarios of the batch for each."""

    z: Floats
    log_q: Floats
    batch: Batch
    repeats: int
    mean_losses: dict[bytes, Floats] = field(default_factory=dict)  # G at each draw, by decision
    least_losses: Floats | None = None  # a bound on G at each draw, under any decision

    def means(self, per_scenario: Array) -> Array:
        return per_scenario.reshape(-1, self.repeats).mean(axis=1)


@dataclass(eq=False)
class Candidate:
    """A member of the family, its ELBO, and weights that make `draws` a sample from it."""

    q: Family
    elbo: float
    draws: Draws
    weights: Array

    def height(self, utility: AtDraws) -> float:
        return self.elbo + float(self.weights @ utility(self.draws))

    def is_near(self, other: Candidate) -> bool:
        return other.draws is self.draws or bool(self.q.distance(other.q.mean[None])[0] < NEAR)


AtDraws = Callable[[Draws], Array]


class Tilting:
    def __init__(self, sampler: Sampler, optimum: Optimum, n: int) -> None:
        self.sampler, self.optimum = sampler, optimum
        # The inner sample's noise biases log G, so it gets the larger share.
        self.repeats = power_of_two(np.sqrt(2 * n), 1, MOST_REPEATS) if sampler.predictive.outcome_width else 1
        self.count = max(4, n // self.repeats // 2 * 2)
        outer, self.inner = sampler.predictive.nested_points(
            self.count, self.repeats, generator(sampler.seed, CALIBRATING)
        )
        self.noise = optimum.q.fixed_noise(outer) if self.repeats > 1 else optimum.q.noise(outer)
        self.recent: list[Draws] = []
        self.base = self.candidate(optimum.q)

    def _draw(self, q: Family, count: int | None = None) -> Draws:
        clock.check()
        z = q.draw(self.noise[:count])
        latents = self.optimum.bound.density.constrain(z)
        scenarios = self.sampler.predictive.given(latents, self.inner[: len(z) * self.repeats], self.repeats)
        return Draws(z, q.log_density(z), self.sampler.job.batch(scenarios), self.repeats)

    def _elbo(self, q: Family) -> Array:
        return self.optimum.bound(q) - self._residual(q) - self.optimum.summit.value

    def _residual(self, q: Family) -> Array:
        """What the fit's last gradient would add. Left in, it would move q more than a weak tilt does."""
        return anp.dot(self.optimum.summit.gradient, q.parameters - self.optimum.q.parameters)

    @quietly
    def candidate(self, q: Family) -> Candidate:
        for draws in self.recent[::-1]:
            logs = q.log_density(draws.z) - draws.log_q
            weights = softmax(logs)
            if 1 / (weights @ weights) > REUSABLE * len(weights) and abs(logs.mean()) < LARGEST_DRIFT:
                break
        else:
            draws, weights = self._draw(q), np.full(self.count, 1 / self.count)
            kept = int(np.clip(KEPT_VALUES // draws.batch.sample.features.size, 1, KEPT_DRAWS))
            self.recent = [*self.recent[:1], *self.recent[1:][-kept:], draws]
        return Candidate(q, float(self._elbo(q)), draws, weights)

    def ascend(self, start: Candidate, utility: AtDraws) -> Candidate:
        here = start
        for _ in range(MAX_REDRAWS):
            for damping in DAMPINGS:
                there = self.candidate(self._climb(here, utility, damping))
                gain = there.height(utility) - here.height(utility)
                if gain > 0 or there.is_near(here):
                    break
            if there.draws is here.draws or gain < LEAST_GAIN:
                return there if gain > 0 or there.draws is here.draws else here
            here = there
        return here

    def _climb(self, start: Candidate, utility: AtDraws, damping: float) -> Family:
        """Reweighting sees only as far as the draws reach. A fitted trend, where they suffice, sees further."""
        draws, values = start.draws, utility(start.draws)
        centre, values = draws.z.mean(axis=0), values - values.mean()
        # The trend is linear, with a concave bend along its own direction. Reweighting takes what it leaves.
        slope, bend = np.zeros(len(centre)), 0.0
        if len(values) >= 4 * len(centre) and values.any():
            slope = np.linalg.lstsq((draws.z - centre) / start.q.sd, values)[0] / start.q.sd
            along = (draws.z - centre) @ slope
            squares = along**2 - np.mean(along**2)
            bend = min(0.0, squares @ values / max(squares @ squares, 1e-300))
            values = values - along - bend * squares
        noise = self.optimum.bound.noise

        def reward(q: Family) -> Array:
            clock.check()
            logs = q.log_density(draws.z) - draws.log_q
            weights = anp.exp(logs - anp.max(logs))
            trend = anp.dot((q.draw(noise) if bend else q.mean) - centre, slope)
            total = anp.mean(trend + bend * trend**2) + anp.dot(weights, values) / anp.sum(weights)
            return total - self._residual(q) - (damping * start.q.distance(q.mean[None])[0] if damping else 0.0)

        options = {"pairs": self.optimum.summit.pairs, "tolerance": 1e-6 * len(centre), "iterations": ITERATIONS}
        return start.q.at(self.optimum.bound.climb(start.q, reward, **options).point)

    def strides(self, utility: AtDraws) -> list[Array]:
        """One posterior standard deviation along the tilt, and against it. A narrow q's own would leave the ridge."""
        q, draws, values = self.base.q, self.base.draws, utility(self.base.draws)
        slope = grad(lambda mean: anp.dot(q.moved_to(mean).log_density(draws.z), values - values.mean()))(q.mean)
        if not slope.any():
            return []
        slope *= WEAK_TILT / np.linalg.norm(slope * q.sd)
        top = self.optimum.bound.climb(
            q,
            lambda tilted: anp.dot(tilted.mean, slope) - self._residual(tilted),
            tolerance=1e-10,
            iterations=ITERATIONS,
        )
        step = q.at(top.point).mean - q.mean
        return [side * step / np.sqrt(step @ slope) for side in (1, -1) if step @ slope > 0]

    def moved(self, step: Array) -> Family:
        return self.base.q.moved_to(self.base.q.mean + step)

    @quietly
    def check_bounded(self, utility: AtDraws, strides: list[Array]) -> None:
        """Raise if the objective still rises as far along the tilt as numbers reach."""
        for stride in strides:
            heights = [0.0]
            for distance in PROBE_DISTANCES:
                q = self.moved(distance * stride)
                try:
                    height = self._elbo(q) + utility(self._draw(q, 4)).mean() - utility(self.base.draws).mean()
                except clock.OutOfTime:
                    raise
                except Error:  # the draws overflow
                    break
                if not np.isfinite(height):
                    break
                heights.append(height)
            if len(heights) > 1 and heights[-1] > max(heights[:-1]):
                raise SolverError(
                    "The risk-sensitive objective is unbounded: far out in the posterior's tail, gamma x the "
                    "loss grows faster than the log density falls, so exp(gamma x loss) has no mean. Use a "
                    "smaller gamma if the loss grows no faster than the density's exponent, or bp.CVaR."
                )

    def posterior(self, candidate: Candidate) -> Posterior:
        fitted = self.sampler.posterior
        return fitted.holding(Parametric(self.optimum.bound.density, candidate.q), f"calibrated {fitted.family}")
