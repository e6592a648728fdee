"""Whether exp(gamma x loss) has a mean. A sample always has one, so it cannot say by itself."""

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import SolverError
from bpsp_opt.inference.beliefs import Parametric
from bpsp_opt.inference.variational.elbo import Optimum
from bpsp_opt.methods.assessment import tail_index
from bpsp_opt.methods.calibration.tilting import Draws, Tilting
from bpsp_opt.methods.sample_size import Outcome
from bpsp_opt.methods.sampler import Sampler
from bpsp_opt.risk.entropic import Entropic


@quietly
def check(sampler: Sampler, outcome: Outcome, risk: Entropic, optimum: Optimum | None) -> None:
    """Probe far into the latents' tail, and measure the tail of the fresh losses."""
    job, x, losses = sampler.job, outcome.solution.x, outcome.assessment.losses
    if optimum is not None:
        under_q = sampler.posterior.holding(Parametric(optimum.bound.density, optimum.q), "probe")
        tilting = Tilting(Sampler(job, under_q, sampler.seed), optimum, 512)

        def utility(draws: Draws) -> Array:
            return risk.gamma * draws.means(job.losses(x, draws.batch))

        tilting.check_bounded(utility, tilting.strides(utility))
    if risk.over == "outcomes" and tail_index(np.exp(risk.gamma * (losses - losses.max()))) > 1:
        raise SolverError(
            f"Under {risk}, exp(gamma x loss) is ruled by cases too rare to sample, and may have no mean: the "
            "objective is then unbounded. Use a smaller gamma, or bp.CVaR."
        )
