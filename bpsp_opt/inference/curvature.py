"""Second derivatives and per-row scores, by differences of the batched density."""

from contextlib import suppress

import numpy as np

from bpsp_opt.arrays import Array, Floats, chunks, quietly
from bpsp_opt.inference.variational.families import FullRank
from bpsp_opt.model.blocks import Blocks
from bpsp_opt.model.density import Density
from bpsp_opt.model.graph import in_order
from bpsp_opt.model.observations import Data, Observation
from bpsp_opt.sampling import uniforms

STEP = 1e-3  # in standard deviations
FLAT = 1e-12  # a curvature, in those units, that is only rounding


def times_curvature(density: Density, at: Array, directions: Array, central: bool = True) -> Array:
    """Each row of `directions`, about one standard deviation long, times the negative Hessian."""
    if not len(directions):
        return directions
    ahead = density.value_and_gradient(at + STEP * directions)[1]
    behind = density.value_and_gradient(at - STEP * directions if central else at[None])[1]
    return (behind - ahead) / (STEP * (1 + central))


def block_curvatures(density: Density, blocks: Blocks, at: Floats, sd: Floats, central: bool = False) -> list[Floats]:
    """Each group's negative Hessians, in units of `sd`. One direction probes the same place in all blocks."""
    directions = (blocks.places == np.arange(blocks.largest)[:, None]) * sd
    products = np.nan_to_num(times_curvature(density, at, directions, central) * sd, posinf=0, neginf=0)
    return [_symmetric(products[: group.shape[1], group].swapaxes(0, 1)) for group in blocks.groups]


def _symmetric(matrices: Floats) -> Floats:
    """Differences of gradients are symmetric only nearly."""
    return (matrices + matrices.swapaxes(-1, -2)) / 2


def absolute(matrices: Floats) -> Floats:
    """With the signs of the eigenvalues dropped."""
    try:
        np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        values, vectors = np.linalg.eigh(matrices)
        return (vectors * np.abs(values)[..., None, :]) @ vectors.swapaxes(-1, -2)
    return matrices


def inverse_root(curvatures: Floats) -> Floats:
    """R with R R' the inverse. Where the density is flat or curves the wrong way, that says little about the width."""
    curvatures = _symmetric(curvatures)
    with suppress(np.linalg.LinAlgError):  # several times faster, where it applies
        factor = np.linalg.cholesky(curvatures)
        if np.diagonal(factor, axis1=-2, axis2=-1).min() ** 2 > FLAT:
            return np.linalg.inv(factor).swapaxes(-1, -2)
    values, vectors = np.linalg.eigh(curvatures)
    return vectors / np.sqrt(np.where(values > FLAT, values, np.maximum(-values, 0.1)))[..., None, :]


def whitened_curvature(density: Density, at: Array, factor: Array) -> Array:
    """The negative Hessian in the coordinates u of z = at + factor u."""
    return _symmetric(times_curvature(density, at, factor.T) @ factor)


def averaged_curvature(density: Density, q: FullRank, rng: np.random.Generator) -> Array:
    """The same, averaged over q by Stein's identity. It sees a kink, where the Hessian is 0."""
    noise = q.fixed_noise(uniforms(max(4096, 8 * q.dim), q.dim, rng, centred=True))
    matrix = -noise.T @ density.value_and_gradient(q.draw(noise))[1] @ q.factor / len(noise)
    return (matrix + matrix.T) / 2


@quietly
def cell_log_likelihoods(density: Density, seen: Observation, z: Array, data: Array = None) -> Array:
    """Per draw, row and entry of the row. `data` replaces the observed values, none of them censored."""
    if not isinstance(seen, Data):
        [term] = seen.terms
        return density.evaluate(z, in_order([term]))[0][term].reshape(len(z), term.shape[0] if term.shape else 1, -1)
    values, _ = density.evaluate(z, in_order(seen.distribution.parameters))
    return seen.by_cell([values[op] for op in seen.distribution.parameters], len(z), data)


def row_scores(density: Density, seen: Observation, at: Array, factor: Array) -> Array:
    """Each row's gradient of its log likelihood, in the coordinates u of z = at + factor u."""
    size = seen.values.size if isinstance(seen, Data) else seen.terms[0].size
    parts = []
    for part in chunks(len(at), size):
        ahead, behind = (
            cell_log_likelihoods(density, seen, at + s * factor.T[part]).sum(axis=2) for s in (STEP, -STEP)
        )
        parts.append((ahead - behind) / (2 * STEP))
    return np.concatenate(parts).T
