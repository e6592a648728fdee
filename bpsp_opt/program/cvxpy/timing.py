"""Periods in a CVXPY problem: the user lists the variables and parameters that have a time axis."""

from functools import partial
from typing import Any

import numpy as np

from bpsp_opt.arrays import Ints
from bpsp_opt.errors import ModelError
from bpsp_opt.program.form import Form, Name
from bpsp_opt.program.timing import INFERRED, TIMELESS, Spread, Timing, axis_listed, refuse_unlisted


def read(time: Any, variables: list[Any], parameters: list[Any], columns: dict[int, Ints], form: Form) -> Timing:
    """`columns` are the variables' own in the form, by id."""
    axes = _axes(time, {leaf.id for leaf in (*variables, *parameters)})
    lengths = {p.name(): p.shape[axes[p.id]] for p in parameters if p.id in axes}
    if len(set(lengths.values())) > 1:
        raise ModelError(f"The uncertain values in `time` differ in their number of periods: {lengths}.")
    count = max(lengths.values(), default=0)
    periods, spreads = np.full(form.shape[1], INFERRED), {}
    for variable in (each for each in variables if each.id in columns):
        own = columns[variable.id]
        periods[own] = _positions(variable, axes)
        spreads[variable.name()] = Spread(own, np.zeros(own.shape))
        if not count or variable.id not in axes:
            continue
        extra = variable.shape[axes[variable.id]] - count
        if extra > 1:
            raise ModelError(
                f"{variable.name()!r} has {count + extra} entries on its time axis, for {count} periods, so their "
                "periods are a guess. Keep only the entries of those periods, or name another axis in `time`."
            )
        if extra == 1 and own.min() >= form.decisions:  # the first entry is the opening stock
            periods[own] -= 1
    given = np.concatenate([_positions(p, axes).ravel(order="F") for p in parameters])
    names = [(p.name(), p.shape) for p in parameters]
    return refuse_unlisted(Timing(list(range(count)), periods, given, partial(_name, names), spreads), form)


def _axes(time: Any, known: set[int]) -> dict[int, int]:
    if not isinstance(time, list | tuple):
        raise ModelError("For CVXPY, `time` lists the variables and uncertain parameters whose first axis is time.")
    axes = {}
    for leaf, axis in map(axis_listed, time):
        if getattr(leaf, "id", None) not in known:
            if type(leaf).__name__ == "Parameter":  # a certain one needs no period
                continue
            raise ModelError(f"`time` lists {leaf}, which is not a whole variable or parameter of the program.")
        if not -leaf.ndim <= axis < leaf.ndim:
            raise ModelError(f"`time` names axis {axis} of {leaf.name()!r}, whose shape is {leaf.shape}.")
        axes[leaf.id] = axis
    return axes


def _positions(leaf: Any, axes: dict[int, int]) -> Ints:
    return np.indices(leaf.shape)[axes[leaf.id]] if leaf.id in axes else np.full(leaf.shape, TIMELESS)


def _name(parameters: list[tuple[str, tuple[int, ...]]], entry: int) -> str:
    for name, shape in parameters:
        if entry < np.prod(shape):
            return str(Name(name, np.unravel_index(entry, shape, order="F") if shape else None))
        entry -= int(np.prod(shape))
    raise IndexError(entry)
