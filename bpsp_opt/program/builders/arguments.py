"""A builder's uncertain arguments: from a row of numbers to objects like the user's examples."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import DataError, ModelError
from bpsp_opt.program.inputs import Binding, ByLabel, ByPosition
from bpsp_opt.tables import as_pandas, refuse_cells, to_floats

ANY_NUMBER = (-np.inf, np.inf)


class Argument:
    """`values` are the example's numbers, in the order in which `binding` takes them from a scenario."""

    def __init__(self, name: str, example: Any) -> None:
        self.name, self._example = name, as_pandas(example)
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
        self.values, self._shape = numbers.ravel(order="F"), numbers.shape
        self._is_whole = all(isinstance(cell, Integral) for cell in np.asarray(example, dtype=object).flat)
        self.binding: Binding = ByLabel(name, title, ANY_NUMBER, False, keys or [None])
        if keys is None and numbers.ndim:
            self.binding = ByPosition(name, title, ANY_NUMBER, False, numbers.shape)

    def like_example(self, values: Floats) -> Any:
        """A new object. Whole numbers are integers if the example's are, so that they can index a table."""
        example, array = self._example, np.array(values).reshape(self._shape, order="F")
        if self._is_whole and (array == np.rint(array)).all():
            array = array.astype(int)
        if isinstance(example, pd.DataFrame):
            return pd.DataFrame(array, example.index, example.columns)
        if isinstance(example, pd.Series):
            return pd.Series(array, example.index, name=example.name)
        if isinstance(example, Mapping):
            return _refilled(example, iter(array.tolist()))
        if isinstance(example, np.ndarray):
            return array
        return tuple(array.tolist()) if isinstance(example, tuple) else array.tolist()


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
