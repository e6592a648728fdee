"""Users' tables, arrays and labels, turned into floats and indexes or refused by name."""

from collections.abc import Sized
from decimal import Decimal
from importlib import import_module
from itertools import product
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array, Shape
from bpsp_opt.errors import DataError, listing

type Labels = tuple[Any, ...]  # per axis, a pandas Index or None
MAX_LABELS = 20_000_000


def is_foreign(data: Any) -> bool:
    """Whether it is a table or a column of Polars, Arrow, xarray, or any library with Arrow's interface."""
    if hasattr(type(data), "to_pandas"):
        return len(getattr(data, "shape", (0,))) in (1, 2)
    return hasattr(type(data), "__arrow_c_stream__") and not isinstance(data, pd.DataFrame | pd.Series)


def as_pandas(data: Any) -> Any:
    """Another library's table or column as pandas'. Anything else stays as it is."""
    if hasattr(type(data), "collect") and hasattr(type(data), "collect_schema"):
        raise DataError(f"A {type(data).__name__} holds no values yet. Pass its .collect().")
    if not is_foreign(data):
        return data
    try:
        return (data if hasattr(data, "to_pandas") else import_module("pyarrow").table(data)).to_pandas()
    except ImportError as error:
        raise DataError(
            f"Reading a {type(data).__name__} of this kind needs Arrow. Run: pip install pyarrow"
        ) from error


def to_floats(data: Any, owner: str, order: Literal["C", "F"] = "C") -> Array:
    """A float copy of `data`, with NaN for whatever stands for a missing value."""
    data = as_pandas(data)
    if isinstance(data, pd.DataFrame | pd.Series):
        dtypes = set(data.dtypes) if data.ndim == 2 else {data.dtype}
        if all(dtype.kind in "biuf" for dtype in dtypes):
            return np.array(data.to_numpy(dtype=float, na_value=np.nan), order=order)
        cells = data.astype(object).to_numpy()
    elif np.ma.isMaskedArray(data):
        return np.where(np.ma.getmaskarray(data), np.nan, to_floats(data.data, owner))
    else:
        try:
            cells = np.asarray(data)
        except ValueError:
            raise DataError(f"{owner} has rows of different lengths. Pad them with NaN.") from None
        if cells.dtype.kind in "biuf":
            return np.array(cells, dtype=float, order=order)
        cells = cells.astype(str) if cells.dtype.kind in "mM" else np.asarray(data, dtype=object)
    missing = np.asarray(pd.isna(cells))
    numeric = np.vectorize(lambda cell: isinstance(cell, Real | Decimal | np.bool_), otypes=[bool])(cells)
    wrong = ~(numeric | missing)
    if wrong.any():
        # One bad cell turns a whole column into text: point at that cell, not at its neighbours.
        unreadable = wrong & pd.isna(pd.to_numeric([str(cell) for cell in cells.flat], "coerce")).reshape(cells.shape)
        where = first_true(unreadable if unreadable.any() else wrong)
        raise DataError(
            f"{owner} holds {listing([cells[where]])}{place(where, labels_of(data))}, which is not a number. "
            "Keep only numeric columns (dates belong in the index), convert text with pandas.to_numeric, "
            "and write missing values as NaN."
        )
    return np.where(missing, np.nan, cells).astype(float, order=order)


def labels_of(data: Any) -> Labels:
    """The axes of a pandas object, the coordinates of an xarray, or the columns of another table."""
    if hasattr(type(data), "indexes") and hasattr(type(data), "dims"):
        return tuple(data.indexes.get(dim) for dim in data.dims)
    if is_foreign(data):
        return (None, *as_pandas(data).axes[1:])
    return tuple(data.axes) if isinstance(data, pd.DataFrame | pd.Series) else ()


def first_true(mask: Array) -> tuple[int, ...]:
    return tuple(int(i) for i in np.unravel_index(np.argmax(mask), np.shape(mask)))


def label_at(position: tuple[int, ...], labels: Labels) -> list[Any]:
    return [i if axis is None else axis[i] for i, axis in zip(position, labels or (None,) * len(position))]


def place(position: tuple[int, ...], labels: Labels = ()) -> str:
    """' at [row, column]', by label where there is one."""
    return f" at [{listing(label_at(position, labels))}]" if position else ""


def refuse_cells(wrong: Array, values: Array, owner: str, why: str, labels: Labels = ()) -> None:
    if np.any(wrong):
        where = first_true(wrong)
        raise DataError(f"{owner} holds {values[where]:g}{place(where, labels)}: {why}")


def to_labels(labels: Any, ndim: int, owner: str) -> Labels:
    """One index per axis, from a sequence (for a vector) or a tuple of sequences."""
    if labels is None:
        return (None,) * ndim
    wrapped = isinstance(labels, tuple) and len(labels) == 1 and not np.isscalar(labels[0])
    axes = (labels,) if ndim == 1 and not wrapped else labels
    if not isinstance(axes, tuple | list) or len(axes) != ndim:
        raise DataError(f"{owner} has {ndim} axes. Give `labels` as one sequence per axis, in a tuple.")
    indexes = []
    for axis in axes:
        if axis is not None and (isinstance(axis, str | set) or not hasattr(axis, "__iter__")):
            raise DataError(f"The labels of {owner} must be ordered sequences, such as lists, not {axis!r}.")
        if isinstance(axis, Sized) and len(axis) > MAX_LABELS:
            raise DataError(f"{owner} has {len(axis):,} labels on one axis, past the limit of {MAX_LABELS:,}.")
        index = axis if axis is None or isinstance(axis, pd.Index) else pd.Index(list(axis))
        if index is not None and index.has_duplicates:
            twice = listing(index[index.duplicated()])
            raise DataError(f"{owner} has the labels {twice} more than once. Make each label unique.")
        indexes.append(index)
    return tuple(indexes)


def check_label_counts(labels: Labels, shape: Shape, owner: str) -> None:
    for axis, (index, length) in enumerate(zip(labels, shape)):
        if index is not None and len(index) != length:
            raise DataError(
                f"{owner} has {length} entries on axis {axis} but {len(index)} labels. Give one label each."
            )


def reordering(given: Any, wanted: Any) -> Array | None:
    """Positions that put `given` in the order of `wanted`, if the two differ in order alone."""
    if given is None or wanted is None or len(given) != len(wanted) or given.equals(wanted):
        return None
    if given.has_duplicates or wanted.has_duplicates:
        return None
    positions = given.get_indexer(wanted)
    return positions if (positions >= 0).all() and (np.diff(positions) < 0).any() else None


def entry_names(name: str, shape: Shape, labels: Labels) -> list[str]:
    """'name[label]' for each entry, in C order."""
    if not shape:
        return [name]
    axes = [range(n) if axis is None else axis for n, axis in zip(shape, labels or (None,) * len(shape))]
    texts = [[",".join(map(str, key)) if isinstance(key, tuple) else str(key) for key in axis] for axis in axes]
    return [f"{name}[{','.join(keys)}]" for keys in product(*texts)]
