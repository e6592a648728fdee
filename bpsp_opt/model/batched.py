"""Whole-array operations on batches of draws, as importable functions so that models can be pickled."""

from collections.abc import Callable
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox

from bpsp_opt.arrays import Array, Shape
from bpsp_opt.errors import ModelError
from bpsp_opt.model import linalg

ALONG_AXIS = ("sum", "mean", "max", "min", "prod", "cumsum", "cumprod")


def along_axis(name: str, axes: tuple[int, ...], batch: Array) -> Array:
    if name == "cumprod" and isbox(batch):  # autograd has no rule for it
        slices = list(anp.moveaxis(batch, axes[0], 0))
        for i in range(1, len(slices)):
            slices[i] = slices[i] * slices[i - 1]
        return anp.stack(slices, axis=axes[0])
    return getattr(anp, name)(batch, axis=axes if len(axes) > 1 else axes[0])


def side_by_side(*batches: Array) -> Array:
    draws = max(len(batch) for batch in batches)
    flat = [anp.reshape(batch, (len(batch), -1)) for batch in batches]
    return anp.concatenate([x if len(x) == draws else np.repeat(x, draws, axis=0) for x in flat], axis=1)


def matmul(shape: Shape, left: Array, right: Array) -> Array:
    left = left[:, None, :] if left.ndim == 2 else left
    right = right[:, :, None] if right.ndim == 2 else right
    ndim = max(left.ndim, right.ndim)
    left, right = (anp.reshape(x, (len(x), *[1] * (ndim - x.ndim), *x.shape[1:])) for x in (left, right))
    product = anp.matmul(left, right)
    return anp.reshape(product, (len(product), *shape))


def sort(axis: int, batch: Array) -> Array:
    index = list(np.indices(batch.shape, sparse=True))
    index[axis] = np.argsort(getval(batch), axis=axis)
    return batch[tuple(index)]


def cholesky(batch: Array) -> Array:
    return linalg.cholesky(batch)


class UserFunction:
    """The function given to `bp.apply`, with the arguments that are not nodes put back in place."""

    def __init__(self, function: Callable[..., Any], others: dict[int, Any], vectorized: bool) -> None:
        self.function, self.vectorized = function, vectorized
        self.others = {i: x.copy() if hasattr(x, "copy") else x for i, x in others.items()}
        self.name = getattr(function, "__name__", repr(function))

    def _call(self, values: Any) -> Array:
        arguments = list(values)
        for position, value in self.others.items():
            arguments.insert(position, value)
        result = self.function(*arguments)
        return anp.array(result) if isinstance(result, list | tuple) else result

    def __call__(self, *batches: Array) -> Array:
        traced = any(isbox(batch) for batch in batches)
        draws = max(len(batch) for batch in batches)
        batches = tuple(x if len(x) == draws else np.repeat(x, draws, axis=0) for x in batches)  # constants
        try:
            if self.vectorized:
                result = self._call(batches)
            else:
                results = [self._call(batch[i] for batch in batches) for i in range(draws)]
                result = anp.array(results) if traced else results
        except Exception as error:
            if traced:
                raise self._not_differentiable() from error
            raise
        if traced and not isbox(result):
            raise self._not_differentiable()
        if anp.shape(result)[:1] != (draws,):
            raise ModelError(
                f"bp.apply: with vectorized=True, {self.name} must keep the draws on axis 0. It turned "
                f"{draws} draws into shape {anp.shape(result)}."
            )
        return result if traced else np.asarray(result, dtype=float)

    def _not_differentiable(self) -> ModelError:
        return ModelError(
            f"bp.apply: {self.name} feeds a prior or an observation, but autograd cannot differentiate it. "
            "Write it with autograd.numpy, without assigning into arrays or converting to float."
        )
