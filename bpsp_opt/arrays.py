"""Array types, the size limits, and small array helpers that several layers share."""

from collections.abc import Callable, Iterator
from functools import wraps
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse

type Array = Any  # an ndarray, or autograd's tracer of one
type Floats = NDArray[np.floating[Any]]
type Ints = NDArray[np.integer[Any]]
type Mask = NDArray[np.bool_]
type Sparse = sparse.csr_array
type Shape = tuple[int, ...]

MAX_SCENARIOS = 10_000_000
MAX_VALUES = 250_000_000  # numbers in one array of scenarios or draws: 2 GB

# glibc hands large temporaries back to the system, and each is then paged in anew, until it has once seen a
# larger block freed. This block is never touched, and halves the time of a large gradient.
np.empty(31 << 20, dtype=np.uint8)


def quietly[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run without NumPy's floating-point warnings, for code that checks its own results."""

    @wraps(function)
    def quiet(*args: P.args, **kwargs: P.kwargs) -> R:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return quiet


def chunks(count: int, width: int, budget: int = 1 << 20) -> Iterator[slice]:
    """Slices of `count` items, `width` numbers each, that hold about `budget` numbers apiece."""
    step = max(1, budget // max(1, width))
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def power_of_two(wanted: float, least: int, most: int) -> int:
    """The largest power of two not above `wanted`, kept between two others."""
    return 1 << int(np.log2(np.clip(wanted, least, most)))


def group_codes(*columns: Array) -> Array:
    """Number the distinct rows of equally shaped columns 0, 1, ... in order of first appearance."""
    codes = np.zeros(np.size(columns[0]), dtype=np.int64)
    for position, column in enumerate(columns):
        more, distinct = pd.factorize(np.ravel(column), use_na_sentinel=False)
        codes = pd.factorize(codes * len(distinct) + more)[0] if position else more
    return codes.reshape(np.shape(columns[0]))


def first_of_each(codes: Array) -> Array:
    """Where each of `group_codes`' numbers first appears."""
    return np.flatnonzero(np.diff(np.maximum.accumulate(codes), prepend=-1))


def sum_by(groups: Ints, values: Floats, count: int = 0) -> Floats:
    """The sum of the values in each of at least `count` groups."""
    return np.bincount(groups, values, count).astype(float, copy=False)


def largest_by(groups: Ints, values: Floats, count: int) -> Floats:
    """The largest value in each of `count` groups. NaN is skipped, and stands for an empty group."""
    largest = np.full(count, np.nan)
    np.fmax.at(largest, groups, values)
    return largest


def ranges(starts: Array, lengths: Array) -> Array:
    """The concatenation of arange(start, start + length)."""
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(np.sum(lengths))
