"""Factorisations of many small matrices at once. Autograd's own gradients loop over them in Python."""

from collections.abc import Callable

import numpy as np
from autograd.extend import defvjp, primitive

from bpsp_opt.arrays import Array, Floats

ROUNDING = 1e-6  # a relative error that a matrix may owe to single precision


def _transposed(matrices: Floats) -> Floats:
    return matrices.swapaxes(-1, -2)


def _lower_inverse(factor: Floats) -> Array:
    """By forward substitution in all matrices at once, unless they are few for their size."""
    size = factor.shape[-1]
    if factor.size < size**3:
        return np.linalg.inv(factor)
    inverse, reciprocal = np.zeros(factor.shape), 1 / np.diagonal(factor, axis1=-2, axis2=-1)
    for i in range(size):
        row = np.einsum("...j,...jk->...k", factor[..., i, :i], inverse[..., :i, :i])
        inverse[..., i, :i] = -row * reciprocal[..., i, None]
        inverse[..., i, i] = reciprocal[..., i]
    return inverse


@primitive
def cholesky(matrices: Array) -> Array:
    return np.linalg.cholesky(matrices)


def _cholesky_vjp(factor: Floats, _: Floats) -> Callable[[Floats], Floats]:
    """From Murray (2016), Differentiation of the Cholesky decomposition."""

    def pull_back(gradient: Floats) -> Floats:
        size, inverse = factor.shape[-1], _lower_inverse(factor)
        middle = (_transposed(factor) @ gradient) * (np.tri(size) - np.eye(size) / 2)
        result = _transposed(inverse) @ middle @ inverse
        return (result + _transposed(result)) / 2

    return pull_back


defvjp(cholesky, _cholesky_vjp)


def covariance_root(covariance: Floats) -> Array:
    """A matrix R with R R' = covariance, which may be singular."""
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        sd = np.sqrt(np.abs(np.diagonal(covariance, axis1=-2, axis2=-1)))
        sd = np.where(sd > 0, sd, 1.0)[..., None]
        values, vectors = np.linalg.eigh(covariance / sd / _transposed(sd))
        if (values[..., 0] < -ROUNDING * values[..., -1]).any():
            raise
        return sd * vectors[..., ::-1] * np.sqrt(np.maximum(values, 0))[..., None, ::-1]
