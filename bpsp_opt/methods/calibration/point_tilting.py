"""The q step over point masses: a theta that maximises log density + utility(G)."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats, power_of_two
from bpsp_opt.errors import ModelError
from bpsp_opt.inference.beliefs import PointMass
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.inference.variational import asymptotic
from bpsp_opt.inference.variational.families import MeanField
from bpsp_opt.methods.calibration.tilting import MAX_REDRAWS, AtDraws, Candidate, Draws
from bpsp_opt.methods.sampling.sampler import CALIBRATING, Sampler
from bpsp_opt.sampling import generator, uniforms

MAX_LATENTS = 200
STEP = 0.2  # in standard deviations: wide enough for a count's G to change
LONGEST_STEP = 30  # in standard deviations
HALVINGS = 6  # of a step that gains nothing
LEAST_GAIN = 1e-7  # nats
FEWEST_INNER, MOST_INNER = 64, 4096  # outcomes for each point of a difference


@dataclass
class PointTilting:
    """G's slope comes from differences on common outcomes. A candidate's q only carries its point and scale."""

    sampler: Sampler
    belief: PointMass
    n: int

    def __post_init__(self) -> None:
        if len(self.belief.z) > MAX_LATENTS:
            raise ModelError(f"LCVB over point masses is limited to {MAX_LATENTS} latent values. Use 'meanfield'.")
        width = self.sampler.predictive.outcome_width
        rng = generator(self.sampler.seed, CALIBRATING)
        self.inner = uniforms(self.n if width else 1, width, rng, centred=True)
        fewer = power_of_two(self.n / len(self.belief.z), FEWEST_INNER, MOST_INNER)
        self.fewer = uniforms(min(len(self.inner), fewer), width, rng, centred=True)
        self.base = self._candidate(self.belief.z)

    def _draws(self, z: Floats, points: Floats) -> Draws:
        scenarios = self.sampler.predictive.given(
            self.belief.density.constrain(z), np.tile(points, (len(z), 1)), len(points)
        )
        return Draws(z, np.zeros(len(z)), self.sampler.job.batch(scenarios), len(points))

    def _candidate(self, z: Floats) -> Candidate:
        density = self.belief.density
        height = float(density(z[None])[0] - density(self.belief.z[None])[0])
        return Candidate(MeanField(z, self.belief.sd), height, self._draws(z[None], self.inner), np.ones(1))

    def ascend(self, start: Candidate, utility: AtDraws) -> Candidate:
        here, sd = start, self.belief.sd
        for _ in range(MAX_REDRAWS):
            z = here.q.mean
            neighbours = z + STEP * np.vstack([np.diag(sd), -np.diag(sd)])
            ahead, behind = np.split(utility(self._draws(neighbours, self.fewer)), 2)
            step = asymptotic.climb(self.belief.density, z, sd, (ahead - behind) / (2 * STEP * sd))[0] - z
            step *= min(1.0, LONGEST_STEP / max(np.abs(step / sd).max(), 1e-300))
            tried = (self._candidate(z + step / 2**k) for k in range(HALVINGS))
            there = next((c for c in tried if c.height(utility) > here.height(utility) + LEAST_GAIN), None)
            if there is None:
                break
            here = there
        return here

    def posterior(self, candidate: Candidate) -> Posterior:
        fitted = self.sampler.posterior
        return fitted.holding(
            PointMass(self.belief.density, candidate.q.mean, self.belief.sd), f"calibrated {fitted.family}"
        )
