"""`fit`: from a model to a posterior."""

from contextlib import suppress
from typing import Any

import numpy as np

from bpsp_opt.errors import Error, ModelError, check_type
from bpsp_opt.inference.beliefs import Parametric, Particles, PointMass
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.inference.variational import asymptotic, elbo, gibbs, warm_start
from bpsp_opt.inference.variational.discontinuities import refuse_jumps
from bpsp_opt.inference.variational.families import Family, MeanField, StudentT
from bpsp_opt.model.density import Density
from bpsp_opt.model.model import Model
from bpsp_opt.sampling import generator

FAMILIES = ("auto", "meanfield", "fullrank", "lowrank", "student", "laplace", "sandwich", "map", "mle")
DENSE_FAMILIES = ("fullrank", "student", "laplace", "sandwich")
MAX_DENSE = 2000  # latent values under a full covariance matrix
STUDENT_DFS = (30.0, 10.0, 5.0, 3.0)


def fit(model: Model, family: str = "auto", seed: int = 0, start: Posterior | None = None) -> Posterior:
    """Approximate the model's posterior. There is nothing to tune, and a fit that fails is an error.

    Parameters
    ----------
    model : Model
        It is copied, so later additions to it leave the posterior alone.
    family : str
        The variational families are "meanfield", "fullrank", "lowrank" and "student"; "auto" is full rank for a
        small model and mean field for a large one. "laplace" and "sandwich" are Gaussians at the mode, and "map"
        and "mle" are point masses. A family with a full covariance takes up to 2,000 latent values.
    seed : int
        The same seed gives the same fit.
    start : Posterior, optional
        An earlier posterior, whose model may have had fewer rows or other series. Latents are matched by name, and
        their entries by label or else by position. It saves time, and the answer is that of a fresh fit.

    Returns
    -------
    Posterior
        An approximation, q. Its `refine` gives the posterior itself.

    Raises
    ------
    SolverError
        If the fit does not converge. The message names the latent that was moving most.

    Examples
    --------
    >>> def build(sales):
    ...     model = bp.Model()
    ...     model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 1))), sales)
    ...     return model
    >>> yesterday = bp.fit(build([3, 5, 4]))
    >>> today = bp.fit(build([3, 5, 4, 6]), start=yesterday)
    >>> print(today.summary().loc["rate", "mean"].round(1))
    4.0
    """
    if not isinstance(model, Model):
        raise ModelError(f"fit takes a bp.Model, not {type(model).__name__}.")
    if not isinstance(family, str) or family not in FAMILIES:
        raise ModelError(f"family={family!r} is unknown. Use one of {FAMILIES}.")
    check_type("start", start, Posterior | None, "a posterior from bp.fit or bp.load")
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
        density = Density(calibrated)
    if family == "auto":  # low rank converges too slowly to be a default
        family = "fullrank" if elbo.affords_full_rank(density) else "meanfield"
    if density.is_known_normal:
        return _fitted(density, family, _known_normal(density), seed)
    if start is not None and start.model.latents:
        with suppress(Error):  # a start that leads nowhere must not change the answer
            return _updated(density, family, start, seed)
    return _fitted(density, family, elbo.rough_fit(density, rng), seed)


def _known_normal(density: Density) -> MeanField:
    by_latent = [[np.broadcast_to(arg.compute(), op.shape).ravel() for arg in op.args] for op in density.model.latents]
    return MeanField(*map(np.concatenate, zip(*by_latent)))


def _updated(density: Density, family: str, start: Posterior, seed: int) -> Posterior:
    earlier = start.optimum.bound.density if start.optimum else Density(start.model)
    source = warm_start.sources(density, earlier)
    is_new, rng = source == warm_start.NEW, generator(seed)
    if is_new.all():
        return _fitted(density, family, elbo.rough_fit(density, rng), seed)
    q = warm_start.carried_over(density, start.q or warm_start.moments(earlier, start.belief), source, family)
    curvature = start.optimum.bound.curvature if start.optimum and start.family == family else None
    has_same_latents = np.array_equal(np.sort(source), np.arange(earlier.dim))
    curvature = curvature.moved(np.argsort(source)) if curvature is not None and has_same_latents else None
    if is_new.any():
        q = elbo.rough_fit(density, rng, q.mean, q.sd)
    return _fitted(density, family, q, seed, is_near=True, curvature=curvature)


def _fitted(density: Density, family: str, start: Family, seed: int, **head_start: Any) -> Posterior:
    model, rng, rough = density.model, generator(seed, elbo.STREAM), MeanField(start.mean, start.sd)
    refuse_jumps(density, start)
    if family in ("map", "mle"):
        natural = Density(model, prior=family == "map", jacobian=False)
        return Posterior(model, PointMass(natural, asymptotic.mode(natural, rough), rough.sd), family)
    if family in ("laplace", "sandwich"):
        return Posterior(model, Parametric(density, getattr(asymptotic, family)(density, rough, rng)), family)
    if start.name != family:
        start = elbo.widened(density, rough, family.replace("student", "fullrank"))
    optimum = elbo.maximise(density, start, rng, **head_start)
    if family == "student":
        optimum = _best_tails(density, optimum, seed)
    return Posterior(model, Parametric(density, optimum.q), family, optimum, seed=int(seed))


def _best_tails(density: Density, gaussian: elbo.Optimum, seed: int) -> elbo.Optimum:
    fits: list[elbo.Optimum] = []
    start: Any = gaussian.q
    for df in STUDENT_DFS:
        with suppress(*[Error] * bool(fits)):  # heavier tails may overflow where lighter ones did not
            fits.append(elbo.maximise(density, StudentT(start.mean, start.factor, df), generator(seed, elbo.STREAM)))
    return max(fits, key=lambda optimum: optimum.summit.value)
