"""`Reading`: a program as it stood at one moment, with the way back to the user's own objects."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints, Shape
from bpsp_opt.errors import DataError, ModelError, listing
from bpsp_opt.program.form import Form, Name
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.timing import Timing
from bpsp_opt.tables import refuse_cells, to_floats


@dataclass(frozen=True)
class Variable:
    """A decision variable: its columns, in its own shape, and its index if it has one."""

    name: str
    columns: Ints
    index: Any = None

    @property
    def shape(self) -> Shape:
        return self.columns.shape

    def labelled(self, x: Floats) -> Any:
        values = x[self.columns] + 0.0  # no minus zero
        if self.index is not None:
            return pd.Series(values, self.index, name=self.name)
        return values if self.shape else float(values)

    def in_order(self, given: Any) -> Floats:
        owner = f"The decision's {self.name!r}"
        if isinstance(given, pd.DataFrame) and isinstance(self.index, pd.MultiIndex):  # as unstack() shows it
            given = given.stack(future_stack=True)
        if self.index is not None and isinstance(given, Mapping | pd.Series):
            given = pd.Series(given)
            if given.index.has_duplicates or not self.index.isin(given.index).all():
                missing = listing(self.index[~self.index.isin(given.index)]) or "a single value for each label"
                raise DataError(f"{owner} lacks {missing}. Give one value for every entry.")
            given = given.iloc[given.index.get_indexer(self.index)]
        values = to_floats(given, owner)
        if values.shape != self.shape and (values.ndim or self.columns.size > 1):
            raise DataError(f"{owner} has shape {values.shape}, but the variable has shape {self.shape}.")
        refuse_cells(~np.isfinite(values), values, owner, "a decision must be finite.")
        return values


class Reading(ABC):
    """`sign` is -1 for a program that maximises: the form always minimises."""

    form: Form
    inputs: Inputs
    sign: float
    variables: list[Variable]

    def decision(self, x: Floats) -> dict[str, Any]:
        return {variable.name: variable.labelled(x) for variable in self.variables}

    def vector(self, decision: Any) -> Floats:
        names = [variable.name for variable in self.variables]
        if not isinstance(decision, Mapping) or set(decision) != set(names):
            given = listing(decision) if isinstance(decision, Mapping) else f"a {type(decision).__name__}"
            raise DataError(f"A decision is a result, or a dict with the keys {listing(names, 20)}; not {given}.")
        x = np.empty(self.form.decisions)
        for variable in self.variables:
            x[variable.columns] = variable.in_order(decision[variable.name])
        return x

    @abstractmethod
    def store(self, z: Floats, features: Floats | None = None) -> Any:
        """Put the decision into the user's variables. Recourse is cleared, unless `z` goes on to give it.

        `features` puts one scenario into the user's parameters as well. A program without any is built for that
        scenario, and returned.
        """

    @abstractmethod
    def named_duals(self, duals: Floats) -> dict[Any, Any]:
        """The duals of first-stage rows (NaN elsewhere), in the language's own keys and signs."""

    @abstractmethod
    def rows_of(self, constraint: Any) -> Ints:
        """The form's rows for one of the user's constraints; none if it is not part of the program."""

    def timing(self, time: Any) -> Timing:
        """The periods of the columns and the uncertain values, from a problem's `time`."""
        raise ModelError("`time` needs a model with mutable parameters, and not a builder.")

    @abstractmethod
    def native(self, instance: Instance, columns: list[Name], rows: list[Name]) -> Any:
        """An instance whose first columns are the decision, in the user's language and sense."""


def unlisted_variables(names: list[str]) -> ModelError:
    return ModelError(
        f"The variables {listing(names)} are in neither `decide` nor `recourse`. List under `decide` what is "
        "fixed before the outcome is known, and under `recourse` what is chosen after; or pass "
        "recourse='rest' if all the others are."
    )


def listed_twice(name: str) -> ModelError:
    return ModelError(f"The variable {name!r} is in both `decide` and `recourse`. Keep it in one.")


def not_decided(names: list[str]) -> ModelError:
    return ModelError(
        f"The expression has the variables {listing(names)}, which are not in `decide`. An expectation has "
        "no recourse: add them to `decide`, or use bp.Problem."
    )
