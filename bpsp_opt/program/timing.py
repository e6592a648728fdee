"""`Timing`: the period of each variable and uncertain value, as the user's `time` gives it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bpsp_opt.arrays import Floats, Ints, largest_by
from bpsp_opt.errors import ModelError
from bpsp_opt.program.form import Form

# Periods count from 0. An entry before the first has -1, and one after the last has their number.
TIMELESS = -2
INFERRED = -3  # for a column that a reader added, which follows from the columns around it
MAX_PERIODS = 1000


@dataclass(frozen=True)
class Spread:
    """A variable in its own shape. An entry that the program does not use has the column -1, and its `constant`."""

    columns: Ints
    constants: Floats
    scale: Floats | float = 1.0
    series: Any = None  # labels for all that is not time, if there are any

    def of(self, z: Floats) -> Floats:
        """With paths on axis 0, from columns x paths."""
        return np.where(self.columns >= 0, np.moveaxis(z[self.columns], -1, 0), self.constants) * self.scale


@dataclass(frozen=True)
class Timing:
    """`given` has the period of each uncertain entry, and `name_of` says which entry that is."""

    labels: list[Any]
    columns: Ints
    given: Ints
    name_of: Callable[[int], str]
    variables: dict[str, Spread]

    def __post_init__(self) -> None:
        if (self.given == TIMELESS).all():
            raise ModelError(
                "`time` covers no uncertain value, so nothing is learnt from one period to the next. Give the "
                "uncertain parameters a time axis, and list them in `time` too."
            )
        if len(self.labels) > MAX_PERIODS:
            raise ModelError(f"`time` has {len(self.labels):,} periods, past the limit of {MAX_PERIODS:,}. Use fewer.")

    def axis_of(self, name: str) -> int:
        """The time axis of a variable."""
        columns = self.variables[name].columns
        periods = np.where(columns >= 0, self.columns[columns], np.nan)
        for axis in range(columns.ndim):
            if (np.diff(periods, axis=axis) > 0).any():
                return axis
        raise ModelError(f"{name!r} has no time axis. Name a variable that has.")


def axis_listed(item: Any) -> tuple[Any, int]:
    """The component and the axis, from one entry of a `time` list."""
    if not isinstance(item, tuple):
        return item, 0
    if len(item) != 2 or not isinstance(item[1], int):
        raise ModelError("An entry of `time` is a variable, an uncertain parameter, or a pair of one and its axis.")
    return item


def reads(form: Form) -> tuple[Ints, Ints]:
    """The pairs of a row and a feature that it reads."""
    right, left = form.rhs.slopes.tocoo(), form.matrix.value.slopes.tocoo()
    return np.append(right.row, form.matrix.row[left.row]), np.append(right.col, left.col)


def first_uses(form: Form, columns: Ints, given: Ints) -> Floats:
    """The first period in which a row or a cost reads each column, as far as the known periods show it, or NaN."""
    (m, n), terms, costs = form.shape, form.matrix, form.cost.slopes.tocoo()
    features = np.pad(given, (0, form.features - len(given)), constant_values=TIMELESS)
    own, seen = (np.where(each > TIMELESS, each, np.nan) for each in (columns, features))
    rows, read = reads(form)
    due = np.fmax(largest_by(terms.row, own[terms.column], m), largest_by(rows, seen[read], m))
    return -largest_by(np.append(terms.column, costs.row), -np.append(due[terms.row], seen[costs.col]), n)


def refuse_unlisted(timing: Timing, form: Form) -> Timing:
    """Recourse that was left out of a `time` list would be chosen at the end, and so would see the future."""
    uses = np.append(first_uses(form, timing.columns, timing.given), np.nan)
    for name, spread in timing.variables.items():
        used = spread.columns[spread.columns >= 0]
        if not used.size or used.min() < form.decisions or (timing.columns[used] != TIMELESS).any():
            continue
        for axis, length in enumerate(spread.columns.shape):
            first = np.fmin.reduce(np.moveaxis(uses[spread.columns], axis, 0).reshape(length, -1), axis=1)
            steps = np.diff(first[~np.isnan(first)])
            if steps.size and (steps[1:] == 1).all() and steps[0] >= 0 and steps[-1] == 1:
                raise ModelError(
                    f"Axis {axis} of {name!r} runs over the periods, but `time` does not list it, so it would be "
                    f"chosen knowing the whole future. Add {f'({name}, {axis})' if axis else name} to `time`."
                )
    return timing
