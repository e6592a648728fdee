"""`fit`: from a model to a posterior."""

from contextlib import suppress
from typing import Any

import numpy as np

from bpsp_opt.errors import Error, ModelError
from bpsp_opt.inference.beliefs import Parametric, Particles, PointMass
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.inference.variational import asymptotic, elbo, gibbs
from bpsp_opt.inference.variational.families import StudentT
from bpsp_opt.model.density import Density
from bpsp_opt.model.model import Model
from bpsp_opt.sampling import generator

FAMILIES = ("auto", "meanfield", "fullrank", "lowrank", "student", "laplace", "sandwich", "map", "mle")
DENSE_FAMILIES = ("fullrank", "student", "laplace", "sandwich")
MAX_DENSE = 2000  # latent values under a full covariance matrix


def fit(model: Model, family: str = "auto", seed: int = 0) -> Posterior:
    """Approximate the model's posterior. There is nothing to tune, and a fit that fails is an error.

    The variational families are "meanfield", "fullrank", "lowrank" and "student"; "auto" is full rank
    for a small model and mean field for a large one. "laplace" and "sandwich" are Gaussians at the mode,
    and "map" and "mle" are point masses.
    """
    if not isinstance(model, Model):
        raise ModelError(f"fit takes a bp.Model, not {type(model).__name__}.")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelError(f"family={family!r} is unknown. Use one of {FAMILIES}.")
    model, rng = model.copy(), generator(seed)
    density = Density(model)
    if not density.dim:
        return Posterior(model, Particles({}, np.ones(1)), "known")
    if family in DENSE_FAMILIES and density.dim > MAX_DENSE:
        raise ModelError(
            f"family={family!r} is limited to {MAX_DENSE:,} latent values, and the model has "
            f"{density.dim:,}. Use 'lowrank' or 'meanfield'."
        )
    gibbs.check_gradients(model, rng)
    if (calibrated := gibbs.calibrated(model, rng)) is not model:
        model, density = calibrated, Density(calibrated)
    rough = elbo.rough_fit(density, rng)
    if family in ("map", "mle"):
        natural = Density(model, prior=family == "map", jacobian=False)
        return Posterior(model, PointMass(natural, asymptotic.mode(natural, rough), rough.sd), family)
    if family in ("laplace", "sandwich"):
        return Posterior(model, Parametric(density, getattr(asymptotic, family)(density, rough, rng)), family)
    if family == "auto":  # low rank converges too slowly to be a default
        family = "fullrank" if elbo.affords_full_rank(density) else "meanfield"
    optimum = elbo.maximise(density, elbo.widened(rough, family.replace("student", "fullrank"), rng), rng)
    if family == "student":
        optimum = _best_tails(density, optimum, rng)
    return Posterior(model, Parametric(density, optimum.q), family, optimum)


def _best_tails(density: Density, gaussian: elbo.Optimum, rng: np.random.Generator) -> elbo.Optimum:
    fits: list[elbo.Optimum] = []
    start: Any = gaussian.q
    for df in (30.0, 10.0, 5.0, 3.0):
        with suppress(*[Error] * bool(fits)):  # heavier tails may overflow where lighter ones did not
            fits.append(elbo.maximise(density, StudentT(start.mean, start.factor, df), rng))
    return max(fits, key=lambda optimum: optimum.summit.value)
