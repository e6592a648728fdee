"""Families built at a mode: point masses, the Laplace approximation, and the sandwich."""

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import SolverError
from bpsp_opt.inference import curvature
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.ascent import ascend
from bpsp_opt.inference.variational.families import FullRank, MeanField
from bpsp_opt.model.density import Density
from bpsp_opt.model.observations import Loss

PROBED = 64


def _no_mode(density: Density, coordinate: int) -> SolverError:
    return SolverError(
        f"There is no interior mode in {density.coordinate_name(coordinate)!r}: the density keeps rising, or is "
        "flat, towards the edge of its range (all-zero counts do that, and so does the scale of a hierarchy). "
        "Use a variational family, or a prior that falls to zero there."
    )


def climb(density: Density, start: Array, sd: Array, slope: Array = 0.0) -> tuple[Array, bool]:
    """The maximum of the log density plus slope . z."""

    def objective(z: Array) -> tuple[float, Array]:
        value, gradient = density.value_and_gradient(z[None])
        return value[0] + np.sum(slope * (z - start)), gradient[0] + slope

    top = ascend(objective, start, lambda *_: lambda v: sd**2 * v, 1e-10 * len(start), elbo.ITERATIONS)
    return top.point, top.converged


@quietly
def mode(density: Density, rough: MeanField) -> Array:
    point, converged = climb(density, rough.mean, rough.sd)
    suspects = np.argsort(-np.abs(point - rough.mean) / rough.sd)[:PROBED]
    if not converged:
        raise _no_mode(density, suspects[0])
    # A search that runs off ends with a tiny gradient too, but the density is no lower further on.
    steps = np.zeros((len(suspects), len(point)))
    steps[np.arange(len(suspects)), suspects] = 3 * rough.sd[suspects]
    drop = density(point[None]) - np.fmax(density(point + steps), density(point - steps))
    if (drop < 1e-6).any():
        raise _no_mode(density, suspects[np.argmin(np.nan_to_num(drop, nan=np.inf))])
    return point


def _reshaped(density: Density, q: FullRank, precision: Array, spread: Array = None) -> FullRank:
    """With covariance P^-1 (or P^-1 spread P^-1), where both are given in q's whitened coordinates."""
    values, vectors = np.linalg.eigh(np.nan_to_num(precision))
    if values[0] <= 1e-12 * values[-1]:
        raise _no_mode(density, int(np.argmax(np.abs(vectors[:, 0]))))
    root = vectors / np.sqrt(values)
    if spread is not None:
        sizes, axes = np.linalg.eigh(spread)
        root = root @ root.T @ axes * np.sqrt(np.maximum(sizes, 1e-12 * sizes[-1] + 1e-300))
    return FullRank.from_root(q.mean, q.factor @ root)


def laplace(density: Density, rough: MeanField, rng: np.random.Generator) -> FullRank:
    if any(isinstance(seen, Loss) for seen in density.model.observations):  # its Hessian may be 0
        return elbo.maximise(density, elbo.widened(density, rough, "fullrank"), rng).q  # type: ignore[return-value]
    q = FullRank(mode(density, rough), np.diag(rough.sd))
    for _ in range(2):  # the second pass takes its differences along the right axes
        q = _reshaped(density, q, curvature.whitened_curvature(density, q.mean, q.factor))
    return q


def sandwich(density: Density, rough: MeanField, rng: np.random.Generator) -> FullRank:
    """The rows' scores stand in for the likelihood's curvature in the middle factor; the prior keeps its own."""
    q, model = laplace(density, rough, rng), density.model
    spread = curvature.whitened_curvature(Density(model.observing([])), q.mean, q.factor)
    for seen in (seen for seen in model.observations if seen.terms):
        scores = seen.weight * curvature.row_scores(density, seen, q.mean, q.factor)
        spread += scores.T @ scores
    return _reshaped(density, q, np.eye(q.dim), spread)
