"""The entries of a certain CVXPY Parameter, raised one at a time."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.index import index, special_index

from bpsp_opt.errors import ModelError
from bpsp_opt.program.variations import Variations, is_uncertain, with_value


def variations(problem: Any, chosen: Any, step: float) -> Variations:
    is_part = isinstance(chosen, index | special_index)
    parameter = chosen.args[0] if is_part else chosen
    if not isinstance(parameter, cp.Parameter) or isinstance(parameter, cp.CallbackParam):
        raise ModelError(f"marginal_value takes a cvxpy.Parameter, or some entries of one, not {chosen}.")
    if any(parameter is own for own in problem.uncertain.values()):
        raise is_uncertain(parameter.name())
    if parameter.value is None:
        raise ModelError(f"{parameter.name()!r} has no value to raise. Use a Parameter of the program.")
    every = np.arange(parameter.size).reshape(parameter.shape)
    places = np.asarray(chosen.numeric([every])).reshape(chosen.shape) if is_part else every

    def raised(place: int) -> AbstractContextManager[Any]:
        return with_value(problem, parameter, parameter.name(), parameter.value + step * (every == place))

    entries = [partial(raised, place) for place in places.flat]
    return Variations(entries, lambda values: values.reshape(places.shape)) if places.ndim else Variations(entries)
