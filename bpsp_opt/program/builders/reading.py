"""`BuiltReading`: one form for all the builds of a program, whose features are the numbers that differ."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from bpsp_opt.arrays import Floats, Ints, Mask, quietly
from bpsp_opt.program.builders.layout import Layout
from bpsp_opt.program.builders.response import Response
from bpsp_opt.program.entries import numbering
from bpsp_opt.program.form import Form, Name
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.reading import Reading
from bpsp_opt.scenarios import Scenarios, check_size


def dialect(language: str | None) -> Any:
    """The module that finds a built model's parts by name, and reads it."""
    return import_module(f"bpsp_opt.program.{language}.built")


def signs(numbers: Floats) -> Floats:
    """A feature is its number times this, so that a term's slope has the sign that the user wrote."""
    return np.where(numbers < 0, -1.0, 1.0)


@dataclass(frozen=True)
class BuiltInputs(Inputs):
    """The features are the data, as `given` takes them from scenarios, and then the numbers that follow them."""

    given: Inputs
    response: Response

    @property
    def microseconds(self) -> float:
        return self.response.microseconds

    @quietly
    def checked_features(self, scenarios: Scenarios, refuse_strays: bool = False) -> tuple[Floats, Mask]:
        check_size(len(scenarios), self.count)
        table, response = self.given.checked_features(scenarios)[0], self.response
        numbers = response.numbers(table, must_occur=refuse_strays)
        numbers *= signs(response.reference[response.varying])[:, None]
        return np.vstack([table, numbers]), np.asarray(np.isfinite(numbers).all(axis=0))


class BuiltReading(Reading):
    """Names, duals and the stored decision are those of the layout's first build.

    `rebuilt` gives the model of one scenario, and its reading, from that scenario's features.
    """

    def __init__(
        self,
        language: str,
        layout: Layout,
        form: Form,
        inputs: Inputs,
        rebuilt: Callable[[Floats], tuple[Any, Reading]],
    ) -> None:
        self._layout, self.first, self.inputs, self.rebuilt = layout, layout.first, inputs, rebuilt
        self.sign, self.variables = self.first.sign, self.first.variables
        is_redundant = dialect(language).move_to_bounds(form, self.first)
        self._kept = np.flatnonzero(~is_redundant)
        self._new_row = numbering(self._kept, form.shape[0])
        self.form = form.part(self._kept, np.arange(form.shape[1]))

    def store(self, z: Floats, features: Floats | None = None) -> Any:
        self.first.store(z[: self.form.decisions])
        if features is None:
            return None
        model, reading = self.rebuilt(features)
        reading.store(z[self._layout.matched_columns(reading.form)])
        return model

    def named_duals(self, duals: Floats) -> dict[Any, Any]:
        every = np.full(len(self._new_row), np.nan)
        every[self._kept] = duals[: len(self._kept)]
        return self.first.named_duals(every)

    def rows_of(self, constraint: Any) -> Ints:
        return self._new_row[self.first.rows_of(constraint)]

    def native(self, instance: Instance, columns: list[Name], rows: list[Name]) -> Any:
        return self.first.native(instance, columns, rows)
