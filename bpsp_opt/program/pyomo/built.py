"""A Pyomo model that a user's function has built: its parts by name, and its numbers."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.common.log import LoggingIntercept

from bpsp_opt.arrays import Mask
from bpsp_opt.errors import ModelError, listing
from bpsp_opt.program.builders.arguments import Argument
from bpsp_opt.program.form import Form
from bpsp_opt.program.inputs import ByPosition
from bpsp_opt.program.pyomo import components
from bpsp_opt.program.pyomo.reader import PyomoReading
from bpsp_opt.program.pyomo.timing import members
from bpsp_opt.program.pyomo.timing import read as read_timing
from bpsp_opt.program.timing import Timing, axis_listed


def microseconds(numbers: int) -> float:
    """Roughly what it takes to build and read a model of that size."""
    return 1500 + 6.0 * numbers


def _named(model: Any, name: str, kind: Any, word: str) -> Any:
    components.check_model(model)
    try:
        found = model.find_component(name)
    except OSError, ValueError:  # how Pyomo refuses a name that it cannot parse
        found = None
    if found is None:
        known = listing((own.name for own in model.component_objects(kind)), 20)
        raise ModelError(f"The built model has no {word} named {name!r}. It has {known}.")
    return found


def variables(model: Any, names: list[str]) -> list[Any]:
    return [_named(model, name, pyo.Var, "variable") for name in names]


def constraint(model: Any, name: str) -> Any:
    return _named(model, name, pyo.Constraint, "constraint")


def read(model: Any, decide: list[Any], recourse: list[Any] | None) -> PyomoReading:
    return PyomoReading(model, decide, recourse, {})


def time(model: Any, given: Any, arguments: list[Argument]) -> tuple[Any, Any]:
    """The periods, and a model whose Params stand in for the builder's arguments."""
    names = {argument.name for argument in arguments}
    listed = [axis_listed(item) for item in given] if isinstance(given, list | tuple) else []
    if names.isdisjoint(name for name, _ in listed if isinstance(name, str)):  # it lists the periods themselves
        listed = []
    timed = [(_named(model, name, pyo.Var, "variable"), axis) for name, axis in listed if name not in names]
    periods = _named(model, given, pyo.Set, "set") if isinstance(given, str) else given
    stand_ins, axes = pyo.ConcreteModel(), dict(listed)
    for argument in arguments:
        keys = argument.keys
        if isinstance(argument.binding, ByPosition):  # an array's positions are no labels
            if not listed:
                keys = _with_periods(argument, _time_axis(argument, len(periods)), list(periods))
            elif argument.name in axes:
                keys = _with_periods(argument, axes[argument.name], _periods_for(argument, axes[argument.name], timed))
        stand_in = pyo.Param(*([] if keys == [None] else [keys]), mutable=True, initialize=0)
        stand_ins.add_component(f"argument {argument.name}", stand_in)
        if argument.name in axes:
            timed.append((stand_in, axes[argument.name]))
    return timed or periods, stand_ins


def _time_axis(argument: Argument, count: int) -> int:
    axes = [axis for axis, length in enumerate(argument.shape) if length == count]
    if len(axes) != 1:
        raise ModelError(
            f"It is not clear which axis of {argument.name!r}, if any, holds the {count} periods: its shape is "
            f"{argument.shape}. Name every variable and argument that has a time axis, as in "
            "time=['order', ('demand', 1)]."
        )
    return axes[0]


def _periods_for(argument: Argument, axis: int, timed: list[tuple[Any, int]]) -> list[Any]:
    """The labels of the first variable that has as many periods as an array."""
    for variable, own in timed:
        has_axes = -variable.dim() <= own < variable.dim() and -len(argument.shape) <= axis < len(argument.shape)
        if has_axes and len(labels := members(variable, own)) == argument.shape[axis]:
            return labels
    raise ModelError(
        f"No variable in `time` has as many periods as axis {axis} of {argument.name!r}, whose shape is "
        f"{argument.shape}. Name the right axis, or give the example as a dict by period."
    )


def _with_periods(argument: Argument, axis: int, periods: list[Any]) -> list[Any]:
    """An array's keys, with periods on that axis, and on the others labels that cannot pass for periods."""
    labels = [[f"#{i}" for i in range(length)] for length in argument.shape]
    labels[axis] = periods
    return [key[::-1] for key in product(*labels[::-1])] if len(labels) > 1 else periods


def timing(first: PyomoReading, form: Form, periods: Any, stand_ins: Any) -> Timing:
    if form.shape[1] > first.form.shape[1]:
        raise ModelError(
            f"The model for the examples does not use {form.column_names[-1]}, so its period is not known. Give "
            "typical examples, without zeros."
        )
    entries = list(stand_ins.component_data_objects(pyo.Param))
    return read_timing(periods, first.columns[0].model(), first.columns, entries, form)


def move_to_bounds(form: Form, first: PyomoReading) -> Mask:
    """No row is redundant: Pyomo's bounds are bounds already."""
    return np.zeros(form.shape[0], dtype=bool)


@contextmanager
def hushed() -> Iterator[None]:
    """For trial builds, whose failures are no news to the user."""
    with LoggingIntercept(module="pyomo"), warnings.catch_warnings(action="ignore"):
        yield
