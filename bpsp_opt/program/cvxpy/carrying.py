"""A CVXPY Parameter that takes the value of an expression, from one period of a backtest to the next."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import cvxpy as cp
import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import ModelError


@contextmanager
def values_kept(program: Any) -> Iterator[None]:
    before = [(leaf, leaf.value) for leaf in (*program.variables(), *program.parameters())]
    try:
        yield
    finally:
        for leaf, value in before:
            leaf.save_value(value)


def values_of(expression: Any) -> Floats:
    if isinstance(expression, list | tuple):
        return np.array([values_of(each) for each in expression])
    return np.asarray(expression.value if isinstance(expression, cp.Expression) else expression, dtype=float)


class Pair:
    """`target` is a Parameter, or some entries of one."""

    def __init__(self, problem: Any, target: Any, expression: Any) -> None:
        leaves = target.parameters() if isinstance(target, cp.Expression) and not target.variables() else []
        certain = {p.id for p in problem.program.parameters()} - {p.id for p in problem.uncertain.values()}
        if len(leaves) != 1 or leaves[0].id not in certain or leaves[0].value is None:
            raise ModelError(f"`carry` sets {target}, which must be a certain Parameter of the program, with a value.")
        self.parameter, self.expression, self.name = leaves[0], expression, str(target)
        # Numbering the entries shows which of them any kind of index picks.
        with values_kept(target):
            self.parameter.save_value(np.arange(self.parameter.size, dtype=float).reshape(self.parameter.shape))
            self.places = np.asarray(target.value).astype(int)

    def current(self) -> Floats:
        return np.ravel(self.parameter.value)[self.places]

    def following(self) -> Floats:
        values = values_of(self.expression)
        if values.size != self.places.size and values.ndim:
            raise ModelError(
                f"In `carry`, {self.name} has shape {self.places.shape}, but its expression {values.shape}."
            )
        return values.reshape(self.places.shape) if values.ndim else np.full(self.places.shape, values)

    def set(self, values: Floats) -> None:
        whole = np.array(self.parameter.value, dtype=float)
        whole.flat[self.places.ravel()] = np.ravel(values)
        try:
            self.parameter.value = whole
        except ValueError as error:
            raise ModelError(f"`carry` gives {self.name} the value {values}: {error} Drop that declaration.") from None

    def whole(self) -> tuple[str, Any]:
        return self.parameter.name(), np.array(self.parameter.value)[()]
