"""A CVXPY problem that a user's function has built: its parts by name, and its numbers."""

import warnings
from contextlib import AbstractContextManager
from typing import Any

import cvxpy as cp
import numpy as np

from bpsp_opt.arrays import Ints, Mask
from bpsp_opt.errors import ModelError, check_type, listing
from bpsp_opt.program.cvxpy import reader
from bpsp_opt.program.form import Form


def microseconds(numbers: int) -> float:
    """Roughly what it takes to build and read a problem of that size."""
    return 6000 + 1.5 * numbers


def _has_name(variable: Any) -> bool:
    return bool(variable.name() != f"{cp.settings.VAR_PREFIX}{variable.id}")


def variables(problem: Any, names: list[str]) -> list[Any]:
    check_type("What the builder returns", problem, cp.Problem, "a cvxpy.Problem")
    known = [variable for variable in problem.variables() if _has_name(variable)]
    if missing := set(names) - {variable.name() for variable in known}:
        raise ModelError(
            f"The built problem has no variable named {listing(sorted(missing))}. It names "
            f"{listing((own.name() for own in known), 20) or 'none'}. Name each, as in cp.Variable(3, name='order')."
        )
    return [variable for name in names for variable in known if variable.name() == name]


def constraint(problem: Any, name: str) -> Any:
    for number, own in enumerate(problem.constraints):
        if name in (getattr(own, "label", None), f"constraints[{number}]"):
            return own
    raise ModelError(
        f"The built problem has no constraint named {name!r}. Name it with .set_label({name!r}), or give its "
        "place, as in 'constraints[0]'."
    )


class _OneBuild(reader.CvxpyReading):
    """A reading whose rows and names are the same in every build."""

    def _name(self, variable: Any, place: int) -> str:
        return variable.name() if _has_name(variable) else f"variable_{place}"

    def _redundant(self, form: Form, users_rows: list[Ints]) -> Mask:
        """None yet: a zero coefficient can make a row look like a bound in this build alone."""
        return np.zeros(form.shape[0], dtype=bool)


def read(problem: Any, decide: list[Any], recourse: list[Any] | None) -> reader.CvxpyReading:
    reader.check(problem, decide, recourse, {})
    return _OneBuild(problem, decide, recourse, {})


def move_to_bounds(form: Form, first: reader.CvxpyReading) -> Mask:
    """For the form of all builds, whose first rows are those of `first`."""
    return reader.move_to_bounds(form, [first.rows_of(own) for own in first.constraints])


def hushed() -> AbstractContextManager[Any]:
    """For trial builds, whose failures are no news to the user."""
    return warnings.catch_warnings(action="ignore")
