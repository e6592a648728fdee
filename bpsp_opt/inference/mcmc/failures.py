"""What to tell a user whose posterior could not be sampled: it depends on the latent's distribution and role."""

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import SolverError
from bpsp_opt.inference.hierarchies import members
from bpsp_opt.inference.mcmc.hmc import Kernel
from bpsp_opt.inference.modes.folding import is_mixture
from bpsp_opt.model.density import Density
from bpsp_opt.model.distributions import continuous, gammas, multivariate
from bpsp_opt.model.graph import Random, in_order

FALLBACK = "To decide under q as it is, use method='nvb'."
SEPARATE_MODES = (
    "If the modes are mirror images or relabellings, keep one with bp.Truncated or with priors that tell the parts "
    "apart. Otherwise give it a prior that rules out the modes that you do not believe."
)
BY_MEMBERS: dict[type, str] = {
    gammas.Gamma: "sum {0!r} out (Poisson counts with gamma rates are NegativeBinomial), or make it LogNormal",
    gammas.InverseGamma: "make {0!r} LogNormal",
    gammas.Weibull: "make {0!r} LogNormal",
    gammas.Beta: "write {0!r} as expit(mean + scale x standard normal)",
    continuous.LogNormal: "write {0!r} as exp(mean + scale x standard normal)",
    multivariate.Dirichlet: "write {0!r} as the softmax of mean + scale x standard normals",
    multivariate.MultivariateNormal: "write {0!r} as mean + np.linalg.cholesky(cov) @ standard normals",
}


def remedy(density: Density, latent: Random) -> str:
    prior = latent.distribution
    vectors = [op for op in density.model.latents if type(op.distribution) in BY_MEMBERS and op.distribution.event_ndim]
    for member in [*members(density), *vectors]:
        parents = [op for op in in_order(member.args) if isinstance(op, Random)]
        if parents and latent in (member, *parents):
            rewrite = BY_MEMBERS.get(type(member.distribution), "write {0!r} as mean + scale x standard normal")
            return (
                f"The hierarchy of {member.name!r} may narrow into a funnel: give its spread a prior that stays away "
                f"from zero and from huge values, such as a LogNormal; or {rewrite.format(member.name)}."
            )
    if is_mixture(prior):
        return f"Its {prior.name} prior may have parts of very different widths: widen the narrowest."
    if isinstance(prior, continuous.Flat):
        return f"Its {prior.name} prior is improper, and the posterior may be too: give it a proper prior."
    if isinstance(prior, continuous.HalfCauchy | continuous.StudentT | gammas.InverseGamma):
        lighter = "Normal" if isinstance(prior, continuous.StudentT) else "HalfNormal or a LogNormal"
        return f"The data may not tame the heavy tail of its {prior.name} prior: use a {lighter}."
    return (
        f"The data may pin down only a combination of it and other latents: make that combination a latent, or "
        f"narrow its {prior.name} prior."
    )


def trapped(density: Density, coordinate: int) -> SolverError:
    return SolverError(
        f"The chains did not mix in {density.coordinate_name(coordinate)!r}: some never left the mode that they "
        f"started in. Its modes' weights are therefore unknown. {SEPARATE_MODES} {FALLBACK}"
    )


def diverged(density: Density, kernel: Kernel, draws: Floats) -> SolverError:
    """Blames the coordinate in which the divergent moves' starts stand out most."""
    block = int(np.argmax(kernel.divergences))
    usual, spread = draws.mean(axis=(0, 1)), draws.std(axis=(0, 1))
    shift = np.abs(kernel.divergent_total / kernel.divergences[block] - usual) / spread
    worst = int(np.argmax(shift * ((kernel.blocks.of == block) | (kernel.blocks.count == 1))))
    return SolverError(
        f"{kernel.divergences[block] / kernel.moves:.1%} of the moves diverged, most of all near one end of "
        f"{density.coordinate_name(worst)!r}, so the chains may miss part of the posterior. "
        f"{remedy(density, density.owner(worst))} {FALLBACK}"
    )


def unmixed(
    density: Density, kernels: list[Kernel], worst: int, size: float, wanted: float, has_modes: bool
) -> SolverError:
    share = max(kernel.divergences.max() / kernel.moves for kernel in kernels)
    advice = remedy(density, density.owner(worst))
    if has_modes:
        advice = f"It has several modes, whose weights are therefore unknown. {SEPARATE_MODES} {advice}"
    return SolverError(
        f"The chains did not mix in {density.coordinate_name(worst)!r} (an effective sample of {size:.0f}, where "
        f"{wanted:.0f} is needed; {share:.1%} of moves diverged). {advice} {FALLBACK}"
    )
