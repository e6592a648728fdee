"""A Pyomo model that a user's function has built: its parts by name, and its numbers."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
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
from bpsp_opt.program.pyomo.timing import read as read_timing
from bpsp_opt.program.timing import Timing


def microseconds(numbers: int) -> float:
    """Roughly what it takes to build and read a model of that size."""
    return 1500 + 6.0 * numbers


def _named(model: Any, name: str, kind: Any, word: str) -> Any:
    components.check_model(model)
    try:
        found = model.find_component(name)
    except (OSError, ValueError):  # how Pyomo refuses a name that it cannot parse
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
    stand_ins = pyo.ConcreteModel()
    periods = _named(model, given, pyo.Set, "set") if isinstance(given, str) else given
    for argument in arguments:
        index = [] if argument.keys == [None] else [_keys(argument, periods)]
        stand_ins.add_component(f"argument {argument.name}", pyo.Param(*index, mutable=True, initialize=0))
    return periods, stand_ins


def _keys(argument: Argument, periods: Any) -> list[Any]:
    """An array has no labels, so its one axis that is as long as the periods runs over them."""
    labels = list(periods)
    if not isinstance(argument.binding, ByPosition) or argument.shape.count(len(labels)) != 1:
        return argument.keys
    axes = [labels if length == len(labels) else [f"entry {k}" for k in range(length)] for length in argument.shape]
    return [tuple(axis[k] for axis, k in zip(axes, np.atleast_1d(key))) for key in argument.keys]


def timing(first: PyomoReading, form: Form, periods: Any, stand_ins: Any) -> Timing:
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
