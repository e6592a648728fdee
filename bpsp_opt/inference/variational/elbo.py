"""The evidence lower bound on fixed draws, and its maximisation over a family."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad

from bpsp_opt.arrays import Array, power_of_two, quietly
from bpsp_opt.errors import ModelError, SolverError, listing
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.inference.variational.ascent import Summit, ascend
from bpsp_opt.inference.variational.families import Family, FullRank, LowRank, MeanField, Metric
from bpsp_opt.model.density import Density
from bpsp_opt.progress import progress
from bpsp_opt.sampling import uniforms

ITERATIONS = 3000
WORK = 1 << 18  # numbers computed in one evaluation, where the model is small enough to choose
STRETCH = 16  # iterations before the curvature is first looked at
RANK = 8


def tolerance(q: Family) -> float:
    """In nats. Small models are cheap to finish; large ones stop at 0.003 sd per coordinate."""
    if isinstance(q, LowRank):  # spare loadings drift for long, for no gain that matters
        return min(1e-5, 1e-7 * q.dim) * len(q.parameters)
    return min(1e-5 * q.dim, 1e-8 * q.dim**2)


def affords_full_rank(density: Density) -> bool:
    return density.dim <= 128 and density.dim * density.work <= 2**20


@dataclass
class Bound:
    """The ELBO as a deterministic function of a family's parameters."""

    density: Density
    noise: Array
    curvature: Preconditioner | None = None  # for the mean, where q's own scales are a poor guide to it

    @classmethod
    def on_fixed_draws(cls, density: Density, q: Family, rng: np.random.Generator, most: int = 2048) -> "Bound":
        # Too few draws span too few directions, and q would shrink or swell in the others for free.
        least = 16 if isinstance(q, MeanField) else 64 if isinstance(q, LowRank) else 8 * q.dim
        draws = max(power_of_two(WORK / density.work, 2, most), min(least, most))
        return cls(density, q.fixed_noise(uniforms(draws, q.width, rng, centred=True)))

    def __call__(self, q: Family) -> Array:
        return anp.mean(self.density(q.draw(self.noise))) + q.entropy()

    def climb(self, q: Family, extra: Callable[[Family], Array] | None = None, **options: Any) -> Summit:
        """Maximise the bound, plus `extra`, starting from `q`."""

        def objective(parameters: Array) -> Array:
            member = q.at(parameters)
            return self(member) if extra is None else self(member) + extra(member)

        def guarded(parameters: Array) -> tuple[float, Array]:
            try:
                return value_and_grad(objective)(parameters)
            except np.linalg.LinAlgError:
                return -np.inf, np.zeros_like(parameters)

        options = {"tolerance": tolerance(q), "iterations": ITERATIONS, **options}
        if isinstance(q, MeanField):  # among thousands, a few log sds would else be flung far while the sum gains
            options["longest"] = np.repeat([np.inf, 2.0], q.dim)
        return ascend(guarded, q.parameters, lambda at, gradient: self._metric(q.at(at), gradient), **options)

    def _metric(self, q: Family, gradient: Array) -> Metric:
        own, curvature = q.metric(gradient), self.curvature
        if curvature is None:
            return own

        def metric(vector: Array) -> Array:
            result = own(vector)
            result[: q.dim] = curvature.colour(curvature.pull_back(vector[None, : q.dim]))[0]
            return result

        return metric

    @quietly
    def conquer(self, q: Family, rng: np.random.Generator, iterations: int = ITERATIONS, **options: Any) -> Summit:
        """`climb`. A mean-field q that crawls along ridges is steered by the density's curvature."""
        stretch = STRETCH if isinstance(q, MeanField) else iterations
        summit = self.climb(q, iterations=stretch, **options)
        while not summit.converged and np.isfinite(summit.value) and (iterations := iterations - stretch) > 0:
            q, stretch = q.at(summit.point), int(1.5 * stretch)
            self.curvature = Preconditioner.at(self.density, q.draw(self.noise[[0, len(self.noise) // 2]]), q.sd, rng)
            summit = self.climb(q, iterations=stretch, **options)
            # Curvature taken at a poor point can hide a coordinate from the stopping test. q's own scales cannot.
            steepness = summit.gradient * q.at(summit.point).metric(summit.gradient)(summit.gradient)
            summit.converged &= bool(steepness.max() < max(1.0, options.get("tolerance", 0)))
        return summit


@dataclass
class Optimum:
    """The best member of a family, with the bound that it maximises."""

    q: Family
    bound: Bound
    summit: Summit


def maximise(density: Density, start: Family, rng: np.random.Generator) -> Optimum:
    bound = Bound.on_fixed_draws(density, start, rng)
    with progress(f"Fitting ({start.name})") as step:
        summit = bound.conquer(start, rng, each_step=step)
    if not summit.converged:
        raise _diagnosis(bound, start, summit)
    return Optimum(start.at(summit.point), bound, summit)


def rough_fit(density: Density, rng: np.random.Generator, mean: Array = None) -> MeanField:
    """A cheap mean-field start. Unlike a mode, it exists for a centred hierarchy."""
    if mean is None:  # off the centre, where a mixture has a saddle
        mean = density.typical_point() + 0.1 * rng.standard_normal(density.dim)
    q = MeanField(mean, np.full(density.dim, 0.1))
    bound = Bound.on_fixed_draws(density, q, rng, most=4 if density.work > WORK / 64 else 32)
    with progress("Fitting (start)") as step:
        summit = bound.conquer(q, rng, tolerance=1e-2 * density.dim, iterations=300, each_step=step)
    if not np.isfinite(summit.value):
        raise _diagnosis(bound, q, summit)
    return q.at(summit.point)


def widened(q: Family, family: str, rng: np.random.Generator) -> Family:
    """A mean-field q as a start within a larger family."""
    if family == "fullrank":
        return FullRank(q.mean, np.diag(q.sd))
    if family == "lowrank":  # loadings of zero are a stationary point
        loadings = rng.standard_normal((q.dim, min(RANK, q.dim))) * q.sd[:, None] * 0.3 / np.sqrt(max(q.dim, RANK))
        return LowRank(q.mean, q.sd, loadings)
    return q


def _diagnosis(bound: Bound, start: Family, summit: Summit) -> Exception:
    density, q = bound.density, start.at(summit.point)
    with np.errstate(all="ignore"):
        culprits = density.not_finite_at(q.draw(bound.noise))
        if not culprits and np.isfinite(summit.value):
            culprits = density.not_finite_at(q.draw(1.2 * bound.noise)) if np.all(q.sd < 20 * start.sd) else []
        drift = np.abs(np.log(q.sd / start.sd)) + np.log1p(np.abs(q.mean - start.mean) / start.sd)
    worst = density.coordinate_name(int(np.argmax(np.nan_to_num(drift, nan=np.inf))))
    if culprits:
        return ModelError(
            f"The fit did not converge: the density of {listing(culprits)} is zero or undefined for values "
            "that the priors allow. Keep every scale, rate and mean of counts positive (a positive prior, or "
            "np.exp), keep bounds outside the data, and fill gaps in predictors. If all that holds, the "
            f"posterior of {worst!r} may be improper: give it a proper prior."
        )
    return SolverError(
        f"The fit did not converge; {worst!r} was moving most. Its posterior may be improper (a flat prior "
        "that the data do not pin down, or data with no spread), or the model may not identify it. Give it a "
        "proper prior on the scale of the data."
    )
