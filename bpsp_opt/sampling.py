"""Quasi-Monte Carlo points: randomly shifted rank-1 lattices.

Unlike Sobol points they exist for any count and dimension, and they need no `scipy.stats`, whose import
takes longer than most jobs. Every coordinate is stratified. Beyond `BLOCK` coordinates, lattices are put
side by side with their rows shuffled independently (Owen's Latin supercube).
"""

from functools import lru_cache

import numpy as np
from scipy.special import ndtr, ndtri

from bpsp_opt.arrays import Array
from bpsp_opt.errors import whole_number

BLOCK = 32
EDGE = 2.0**-53  # inverse CDFs are infinite at 0 and 1


def generator(seed: int, *stream: int) -> np.random.Generator:
    """Independent streams from one seed."""
    return np.random.default_rng(np.random.SeedSequence(whole_number("seed", seed, 0), spawn_key=stream))


@lru_cache(maxsize=128)
def _multipliers(n: int, dim: int) -> Array:
    """A lattice's generating vector, built one component at a time to minimise the worst-case error."""
    coprime = np.flatnonzero(np.gcd(np.arange(n // 2 + 1), n) == 1)
    tries = min(len(coprime), int(np.clip(2**20 // (n * dim), 4, 64)))
    steps = np.arange(n // 2 + 1)
    fraction = np.arange(n) / n
    kernel = 1 + 3 * (fraction**2 - fraction + 1 / 6)
    rng = np.random.default_rng(n)
    chosen, product = [1], kernel[steps]
    for _ in range(dim - 1):
        candidates = rng.choice(coprime, tries, replace=False)
        factors = kernel[np.outer(candidates, steps) % n]
        best = np.argmin(factors @ product)
        chosen.append(candidates[best])
        product = product * factors[best]
    return np.array(chosen)


def _strata(n: int, rows: int, dim: int, rng: np.random.Generator) -> Array:
    """The first `rows` points of the unshifted lattice, as stratum numbers."""
    width = min(dim, BLOCK)
    block = (np.outer(np.arange(rows), _multipliers(n, width)) % n).astype(np.int32)
    order = rng.permuted(np.tile(np.arange(rows), (-(-dim // width), 1)), axis=1)
    return block[order.T].reshape(rows, -1)[:, :dim]


def uniforms(n: int, dim: int, rng: np.random.Generator, centred: bool = False) -> Array:
    """`n` points in the open unit cube. For even `n`, the second half mirrors the first.

    Centred points lie at the middle of their strata: better to optimise on, but not unbiased.
    """
    if dim == 0:
        return np.empty((n, 0))
    rows = n if n % 2 else n // 2
    shift = rng.integers(n, size=dim) + (0.25 if centred else rng.random(dim))
    points = np.empty((n, dim))
    folded = points[:rows]
    np.add(_strata(n, rows, dim, rng), shift, out=folded)
    folded *= 1 / n
    folded -= np.rint(folded)  # wraps the shift; with abs, the tent map that makes integrands periodic
    np.abs(folded, out=folded)
    folded *= 2
    np.clip(folded, EDGE, 1 - EDGE, out=folded)
    np.subtract(1, folded[: n - rows], out=points[rows:])
    return points


def nested_uniforms(offsets: Array, n: int, rng: np.random.Generator) -> Array:
    """`n` stratified points for each row of `offsets`, which says where they lie within their strata."""
    groups, dim = offsets.shape
    if dim == 0:
        return np.empty((groups * n, 0))
    strata = _strata(n, n, dim, rng) + rng.integers(n, size=(groups, 1, dim), dtype=np.int32)
    strata %= n
    # Neighbouring strata lean opposite ways, so that their errors cancel.
    points = (strata + 0.5 + (offsets[:, None, :] - 0.5) * (1 - 2 * (strata & 1))) / n
    return np.clip(points, EDGE, 1 - EDGE, out=points).reshape(groups * n, dim)


def stretched(points: Array, factor: float) -> Array:
    """The same points, `factor` times as many standard deviations from the centre."""
    return np.clip(ndtr(factor * ndtri(points)), EDGE, 1 - EDGE)


def matched_normals(points: Array) -> Array:
    """Normal scores of mirrored points, with exactly unit variance; and no correlation, if enough."""
    scores = ndtri(points)
    n, dim = scores.shape
    if n >= 4 * dim > 0:
        values, vectors = np.linalg.eigh(scores.T @ scores / n)
        if values[0] > 1e-6:
            return scores @ (vectors / np.sqrt(values)) @ vectors.T
    return scores / np.sqrt(np.mean(scores**2, axis=0))
