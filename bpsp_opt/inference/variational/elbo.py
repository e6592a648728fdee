"""The evidence lower bound on fixed draws, and its maximisation over a family."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd import value_and_grad

from bpsp_opt.arrays import Array, Floats, power_of_two, quietly
from bpsp_opt.errors import ModelError, SolverError, listing
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.inference.variational.ascent import Iterate, ascend
from bpsp_opt.inference.variational.families import Family, FullRank, LowRank, MeanField, Metric
from bpsp_opt.model.density import Density
from bpsp_opt.progress import progress
from bpsp_opt.sampling import uniforms

ITERATIONS = 3000
WORK = 1 << 18  # numbers computed in one evaluation, where the model is small enough to choose
STRETCH = 16  # iterations before the curvature is first looked at
RANK = 8
POWER_STEPS = 5
POLISHES = 4
NEWTON_STEP = 0.05  # standard deviations of q, by which a mean may still be off
START_SD = 0.1
STREAM = 5  # the fixed draws have their own, so that every start leads to the same maximum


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
    def on_fixed_draws(cls, density: Density, q: Family, rng: np.random.Generator, most: int = 2048) -> Bound:
        # Too few draws span too few directions, and q would shrink or swell in the others for free.
        least = 16 if isinstance(q, MeanField) else 64 if isinstance(q, LowRank) else 8 * q.dim
        draws = max(power_of_two(WORK / density.work, 2, most), min(least, most))
        return cls(density, q.fixed_noise(uniforms(draws, q.width, rng, centred=True)))

    def __call__(self, q: Family) -> Array:
        return anp.mean(self.density(q.draw(self.noise))) + q.entropy()

    def climb(self, q: Family, extra: Callable[[Family], Array] | None = None, **options: Any) -> Iterate:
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

    def steer(self, q: Family, points: int = 2) -> None:
        """From now on, step the mean by the density's curvature within q."""
        at = q.draw(self.noise[[0, len(self.noise) // 2]]) if points == 2 else q.mean[None]
        self.curvature = Preconditioner.at(self.density, at, q.sd)

    @quietly
    def converge(self, q: Family, iterations: int = ITERATIONS, **options: Any) -> Iterate:
        """`climb`, for a family that may lack the posterior's correlations and so crawl along its ridges."""
        stretch = STRETCH if isinstance(q, MeanField) else iterations
        while True:
            top = self.climb(q, iterations=stretch, **options)
            q, iterations, stretch = q.at(top.point), iterations - stretch, int(1.5 * stretch)
            if self.curvature is not None:
                # Curvature taken at a poor point can hide a coordinate from the stopping test. q's own scales cannot.
                steepness = top.gradient * q.metric(top.gradient)(top.gradient)
                top.converged &= bool(steepness.max() < max(1.0, options.get("tolerance", 0)))
            if top.converged or not np.isfinite(top.value) or iterations <= 0 or not isinstance(q, MeanField):
                return top
            self.steer(q)

    def polish(self, q: Family, top: Iterate) -> Iterate:
        """Along a ridge the gradient is tiny in q's own scales, however far the top is. Newton's step is not."""
        for _ in range(POLISHES):
            q = q.at(top.point)
            is_fresh = self.curvature is not None and not self.curvature.is_stale(q.sd)
            if not is_fresh:
                self.steer(q, points=1)
            shape: Any = self.curvature
            white = shape.pull_back(top.gradient[None, : q.dim])
            widening = top.gradient[q.dim :] * isinstance(q, MeanField)  # twice the change in each log sd
            worst = max(np.abs(shape.colour(white) / q.sd).max(), np.abs(widening).max())
            if not worst > NEWTON_STEP:
                break
            left = np.sum(white**2) + np.sum(widening**2) / 2
            needed = min(tolerance(q), left * (NEWTON_STEP / worst / 2) ** 2)
            better = self.climb(
                q, start=top, tolerance=needed, iterations=STRETCH, pairs=top.pairs if is_fresh else None
            )
            if not better.value > top.value:
                break
            top = replace(better, converged=True)
        return top


@dataclass
class Optimum:
    """The best member of a family, with the bound that it maximises and the last iterate of the ascent."""

    q: Family
    bound: Bound
    summit: Iterate

    @classmethod
    def restored(cls, density: Density, q: Family, rng: np.random.Generator) -> Optimum:
        """From a q that is known to be the maximum on the draws that `rng` gives."""
        bound = Bound.on_fixed_draws(density, q, rng)
        return cls(q, bound, bound.climb(q, iterations=0))


@quietly
def maximise(
    density: Density,
    start: Family,
    rng: np.random.Generator,
    is_near: bool = False,
    curvature: Preconditioner | None = None,
) -> Optimum:
    """From a start that `is_near` the maximum, Newton's steps are the fastest from the first.

    `curvature` is that of a like density, if one is at hand.
    """
    bound = replace(Bound.on_fixed_draws(density, start, rng), curvature=curvature)
    if curvature is None and (isinstance(start, LowRank) or (is_near and isinstance(start, MeanField))):
        bound.steer(start, points=1)
    with progress(f"Fitting ({start.name})") as step:
        top = bound.converge(start, each_step=step)
    if not top.converged:
        raise _diagnosis(bound, start, top)
    if not isinstance(start, FullRank):
        top = bound.polish(start, top)
    return Optimum(start.at(top.point), bound, top)


def rough_fit(
    density: Density, rng: np.random.Generator, mean: Floats | None = None, sd: Floats | None = None
) -> MeanField:
    """A cheap mean-field start. Unlike a mode, it exists for a centred hierarchy."""
    if mean is None:  # off the centre, where a mixture has a saddle
        mean = density.typical_point() + START_SD * rng.standard_normal(density.dim)
    q = MeanField(mean, np.full(density.dim, START_SD) if sd is None else sd)
    bound = Bound.on_fixed_draws(density, q, rng, most=4 if density.work > WORK / 64 else 32)
    with progress("Fitting (start)") as step:
        top = bound.converge(q, iterations=300, tolerance=1e-2 * density.dim, each_step=step)
    if not np.isfinite(top.value):
        raise _diagnosis(bound, q, top)
    return q.at(top.point)


def widened(density: Density, q: Family, family: str) -> Family:
    """A mean-field q as a start within a larger family."""
    if family == "fullrank":
        return FullRank(q.mean, np.diag(q.sd))
    return _low_rank(density, q) if family == "lowrank" else q


@quietly
def _low_rank(density: Density, q: Family) -> LowRank:
    """Loaded on the longest axes of Laplace's covariance, as far as that helps. Zero loadings would never move."""
    shape, rng = Preconditioner.at(density, q.mean[None], q.sd), np.random.default_rng(0)
    axes = rng.standard_normal((min(RANK, q.dim), q.dim))
    for _ in range(POWER_STEPS):
        _, variances, axes = np.linalg.svd(shape.colour(shape.pull_back(axes / q.sd)) / q.sd, full_matrices=False)
    lengths = np.sqrt(np.maximum(variances - 1, 0.01))
    starts = [LowRank(q.mean, q.sd, q.sd[:, None] * axes.T * np.minimum(lengths, most)) for most in (0.3, 3, np.inf)]
    bound = Bound.on_fixed_draws(density, starts[0], rng, most=64)
    return max(starts, key=lambda start: np.nan_to_num(bound(start), nan=-np.inf))


def _diagnosis(bound: Bound, start: Family, top: Iterate) -> Exception:
    density, q = bound.density, start.at(top.point)
    with np.errstate(all="ignore"):
        culprits = density.not_finite_at(q.draw(bound.noise))
        if not culprits and np.isfinite(top.value):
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
