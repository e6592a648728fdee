"""A builder's uncertain arguments: from a row of numbers to objects like the user's examples."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array, Floats
from bpsp_opt.errors import DataError, ModelError
from bpsp_opt.program.inputs import Binding, ByLabel, ByPosition
from bpsp_opt.tables import as_pandas, refuse_cells, to_floats

ANY_NUMBER = (-np.inf, np.inf)


class Argument:
    """`values` are the example's numbers, in the order in which `binding` takes them from a scenario."""

    def __init__(self, name: str, example: Any) -> None:
        self.name, self._given, self._example = name, example, as_pandas(example)
        example, owner, title = self._example, f"The example of {name!r}", f"the builder's argument {name!r}"
        keys: list[Any] | None = None
        if isinstance(example, pd.DataFrame):
            keys = [_joined(row, column) for column in example.columns for row in example.index]
        elif isinstance(example, pd.Series | Mapping):
            keys, cells = ([pair[side] for pair in _leaves(example)] for side in (0, 1))
            example = cells
        numbers = to_floats(example, owner)
        if not numbers.size:
            raise DataError(f"{owner} is empty. Give it one value for each uncertain entry.")
        refuse_cells(~np.isfinite(numbers), numbers, owner, "an example must be finite.")
        if keys is not None and len(set(keys)) != numbers.size:
            raise ModelError(f"{owner} must have one number for each key. For more axes, use tuples as keys.")
        self.values, self.shape = numbers.ravel(order="F"), numbers.shape
        self.keys: list[Any] = keys or (list(np.ndindex(numbers.shape[::-1])) if numbers.ndim else [None])
        if keys is None and numbers.ndim:  # positions, in the order of the values
            self.keys = [key[::-1] if numbers.ndim > 1 else key[0] for key in self.keys]
        typed = example.astype(object) if isinstance(example, pd.DataFrame) else example
        cells = np.asarray(typed, dtype=object).ravel(order="F").tolist()
        self._is_flag = np.array([isinstance(cell, bool | np.bool_) for cell in cells])
        self._is_whole = np.array([isinstance(cell, Integral) for cell in cells]) & ~self._is_flag
        self.binding: Binding = ByLabel(name, title, ANY_NUMBER, False, self.keys)
        if keys is None and numbers.ndim:
            self.binding = ByPosition(name, title, ANY_NUMBER, False, numbers.shape)

    def like_example(self, values: Floats) -> Any:
        """A new object. An array of objects keeps them as they are."""
        is_plain = values.dtype != object
        example, array = self._example, (self._typed(values) if is_plain else values).reshape(self.shape, order="F")
        if isinstance(example, pd.DataFrame):
            table = pd.DataFrame(array, example.index.copy(), example.columns.copy())
            return _of_library(self._given, table.infer_objects() if is_plain else table)
        if isinstance(example, pd.Series):
            return _of_library(self._given, pd.Series(array, example.index.copy(), name=example.name))
        if isinstance(example, Mapping):
            return _refilled(example, iter(array.tolist()))
        if isinstance(example, np.ndarray):
            return array
        return tuple(array.tolist()) if isinstance(example, tuple) else array.tolist()

    def _typed(self, values: Floats) -> Array:
        """Integers and booleans where the example has them and the values allow, since they index differently."""
        cells = values.astype(object)
        for kind, is_own in ((int, self._is_whole), (bool, self._is_flag)):
            if (values[is_own].astype(kind) == values[is_own]).all():
                cells[is_own] = values[is_own].astype(kind)
        return np.array(cells.tolist()) if len(set(map(type, cells))) == 1 else cells


def _of_library(given: Any, table: Any) -> Any:
    """A pandas table as one of xarray, Arrow or Polars, if that is what was given."""
    if hasattr(type(given), "dims"):
        return given.copy(data=table.to_numpy())
    if hasattr(type(given), "from_pandas"):
        return type(given).from_pandas(table)
    return type(given)(table) if type(given).__module__.startswith("polars") else table


def _joined(*keys: Any) -> tuple[Any, ...]:
    return tuple(part for key in keys for part in (key if isinstance(key, tuple) else (key,)))


def _leaves(table: Any) -> Iterator[tuple[Any, Any]]:
    """Keys and numbers. A dict of dicts has a key of several parts."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from ((_joined(key, inner), leaf) for inner, leaf in _leaves(value))
        else:
            yield key, value


def _refilled(table: Mapping[Any, Any], values: Iterator[float]) -> dict[Any, Any]:
    return {key: _refilled(old, values) if isinstance(old, Mapping) else next(values) for key, old in table.items()}
