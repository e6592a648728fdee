"""A Pyomo Param that takes the value of an expression, from one period of a backtest to the next."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo
from pyomo.core.base.indexed_component_slice import IndexedComponent_slice

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import ModelError
from bpsp_opt.program.pyomo import components


@contextmanager
def values_kept(model: Any) -> Iterator[None]:
    parameters = [entry for own in model.component_objects(pyo.Param) if own.mutable for entry in own.values()]
    before = [(entry, pyo.value(entry, exception=False)) for entry in parameters]
    variables = [(var, var.value) for var in model.component_data_objects(pyo.Var)]
    try:
        yield
    finally:
        for var, value in variables:
            var.set_value(value, skip_validation=True)
        for entry, value in before:
            entry.set_value(pyo.Param.NoValue if value is None else value)


def _keyed(item: Any) -> dict[Any, Any] | None:
    if isinstance(item, IndexedComponent_slice):
        return dict(item.wildcard_items())
    is_indexed = hasattr(item, "is_indexed") and item.is_indexed()
    return dict(item.items()) if is_indexed or isinstance(item, Mapping) else None


def values_of(expression: Any) -> Any:
    """A Series if it has keys, and otherwise an array. A variable with no value gives NaN."""
    keyed = _keyed(expression)
    entries = components.entries(expression) if keyed is None else keyed.values()
    values = np.array([pyo.value(entry, exception=False) for entry in entries], dtype=float)
    return values if keyed is None else pd.Series(values, pd.Index(list(keyed)))


class Pair:
    """`target` is a mutable Param, or some entries of one."""

    def __init__(self, problem: Any, target: Any, expression: Any) -> None:
        self.entries, self.expression, self.keyed = list(components.entries(target)), expression, _keyed(target)
        uncertain = {id(entry) for entry in components.entries(list(problem.uncertain.values()))}
        for entry in self.entries or [target]:
            is_param = getattr(entry, "ctype", None) is pyo.Param and entry.parent_component().mutable
            if not is_param or id(entry) in uncertain or entry.model() is not problem.program.model():
                raise ModelError(
                    f"`carry` sets {getattr(target, 'name', target)!r}, which must be a certain Param of the program, "
                    "declared with mutable=True. Each pair is (parameter, expression)."
                )
        self.parameter = self.entries[0].parent_component()
        self.name = (self.entries[0] if len(self.entries) == 1 else self.parameter).name

    def current(self) -> Floats:
        return np.array([entry.value for entry in self.entries], dtype=float)

    def following(self) -> Floats:
        values = values_of(self.expression)
        if isinstance(values, pd.Series) and self.keyed is not None:
            keys = pd.Index(list(self.keyed))
            if not keys.isin(values.index).all():
                raise ModelError(
                    f"In `carry`, the expression for {self.name} lacks some of its keys. Index both alike."
                )
            values = values[keys]
        if len(values) not in (1, len(self.entries)):
            raise ModelError(
                f"In `carry`, {self.name} has {len(self.entries)} entries, and its expression {len(values)}."
            )
        return np.broadcast_to(values, len(self.entries))

    def set(self, values: Floats) -> None:
        for entry, value in zip(self.entries, values.tolist()):
            if value not in self.parameter.domain:
                raise ModelError(f"`carry` gives {entry.name} the value {value:g}. Widen its `within`.")
            entry.set_value(value)

    def whole(self) -> tuple[str, Any]:
        return self.parameter.name, values_of(self.parameter) if self.parameter.is_indexed() else self.parameter.value
