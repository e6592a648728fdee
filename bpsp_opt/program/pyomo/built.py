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
from bpsp_opt.program.form import Form
from bpsp_opt.program.pyomo import components
from bpsp_opt.program.pyomo.reader import PyomoReading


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


def move_to_bounds(form: Form, first: PyomoReading) -> Mask:
    """No row is redundant: Pyomo's bounds are bounds already."""
    return np.zeros(form.shape[0], dtype=bool)


@contextmanager
def hushed() -> Iterator[None]:
    """For trial builds, whose failures are no news to the user."""
    with LoggingIntercept(module="pyomo"), warnings.catch_warnings(action="ignore"):
        yield
