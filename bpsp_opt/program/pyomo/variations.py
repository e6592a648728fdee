"""The entries of a certain Pyomo Param, raised one at a time."""

from functools import partial
from typing import Any

import pandas as pd
import pyomo.environ as pyo

from bpsp_opt.errors import ModelError
from bpsp_opt.program.pyomo import components
from bpsp_opt.program.variations import Variations, is_uncertain, with_value


def variations(problem: Any, parameter: Any, step: float) -> Variations:
    if getattr(parameter, "ctype", None) is not pyo.Param or not parameter.parent_component().mutable:
        raise ModelError(
            f"marginal_value takes a Param declared with mutable=True, or one entry of it, not "
            f"{getattr(parameter, 'name', parameter)!r}. Pyomo puts any other number straight into the expressions."
        )
    if parameter.model() is not problem.program.model():
        raise ModelError(f"{parameter.name!r} belongs to another model. Use the program's own.")
    entries = list(components.entries(parameter))
    uncertain = {id(entry) for entry in components.entries(list(problem.uncertain.values()))}
    for entry in entries:
        if id(entry) in uncertain:
            raise is_uncertain(entry.name)
        if pyo.value(entry, exception=False) is None:
            raise ModelError(f"{entry.name!r} has no value to raise. Give it one, and solve again.")
    raised = [partial(with_value, problem, entry, entry.name, entry.value + step) for entry in entries]
    if not parameter.is_indexed():
        return Variations(raised)
    index = components.index(problem.program, parameter.name, list(parameter.keys()))
    return Variations(raised, partial(pd.Series, index=index, name=parameter.name))
