"""`fit`: from a model to a posterior."""

import numpy as np

from bpsp_opt.errors import ModelError
from bpsp_opt.inference import elbo
from bpsp_opt.inference.beliefs import Parametric, Particles
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.model.density import Density
from bpsp_opt.model.model import Model
from bpsp_opt.sampling import generator

FAMILIES = ("auto", "meanfield", "fullrank", "lowrank")
MAX_DENSE = 2000  # latent values under a full covariance matrix


def _by_size(density: Density) -> str:
    """Full rank while its many draws cost little. Low rank converges too slowly to be a default."""
    return "fullrank" if density.dim <= 128 and density.dim * density.work <= 2**20 else "meanfield"


def fit(model: Model, family: str = "auto", seed: int = 0) -> Posterior:
    """Approximate the model's posterior. There is nothing to tune, and a fit that fails is an error."""
    if not isinstance(model, Model):
        raise ModelError(f"fit takes a bp.Model, not {type(model).__name__}.")
    if family not in FAMILIES:
        raise ModelError(f"family={family!r} is unknown. Use one of {FAMILIES}.")
    model, rng = model.copy(), generator(seed)
    density = Density(model)
    if not density.dim:
        return Posterior(model, Particles({}, np.ones(1)), "known")
    family = _by_size(density) if family == "auto" else family
    if family == "fullrank" and density.dim > MAX_DENSE:
        raise ModelError(
            f"family={family!r} is limited to {MAX_DENSE:,} latent values, and the model has "
            f"{density.dim:,}. Use 'lowrank' or 'meanfield'."
        )
    optimum = elbo.maximise(density, elbo.widened(elbo.rough_fit(density, rng), family, rng), rng)
    return Posterior(model, Parametric(density, optimum.q), family, optimum)
