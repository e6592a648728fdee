"""Algebraic expressions as sums of terms, independent of the model that they were read from.

A polynomial maps (feature, first, second) to a coefficient: the term is coefficient x feature x first x
second, and NONE leaves a factor out. `first` and `second` are columns; or `first` alone is a `Call` on
columns. A function of uncertain values alone becomes a new feature, so it never makes a program nonlinear.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from bpsp_opt.arrays import Ints

NONE = -1
ONE = (NONE, NONE, NONE)
type Polynomial = dict[tuple[int, Any, int], float]
type Terms = tuple[tuple[tuple[int, Any, int], float], ...]

OPERATORS: dict[str, Callable[..., Any]] = {
    "mul": operator.mul,
    "div": operator.truediv,
    "pow": operator.pow,
    "abs": abs,
    "le": operator.le,
    "lt": operator.lt,
    "eq": operator.eq,
}
UNARY = ("exp", "log", "log10", "sqrt", "sin", "cos", "tan", "sinh", "cosh", "tanh", "ceil", "floor")
INVERSE = ("asin", "acos", "atan", "asinh", "acosh", "atanh")
NUMERIC: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    **{name: getattr(np, name) for name in UNARY + INVERSE},
    "max": lambda *args: reduce(np.maximum, args),
    "min": lambda *args: reduce(np.minimum, args),
    "if": np.where,
}


class Call(NamedTuple):
    function: str
    args: tuple[Terms, ...]


def evaluate(terms: Terms, features: Any, columns: Any, functions: Mapping[str, Callable[..., Any]]) -> Any:
    """In NumPy, or in a modelling language if `columns` and `functions` are its own."""
    total: Any = 0
    for (feature, first, second), value in terms:
        term = value if feature == NONE else value * features[feature]
        if isinstance(first, Call):
            factors = [evaluate_call(first, features, columns, functions)]
        else:
            factors = [columns[j] for j in (first, second) if j != NONE]
        if factors and feature == NONE and value == 1:
            term = factors.pop()
        total = total + reduce(operator.mul, factors, term)
    return total


def evaluate_call(call: Call, features: Any, columns: Any, functions: Mapping[str, Callable[..., Any]]) -> Any:
    return functions[call.function](*(evaluate(arg, features, columns, functions) for arg in call.args))


def _keys(terms: Terms) -> Iterator[tuple[int, int, int]]:
    for (feature, first, second), _ in terms:
        if isinstance(first, Call):
            yield feature, NONE, NONE
            for arg in first.args:
                yield from _keys(arg)
        else:
            yield feature, first, second


@dataclass(frozen=True)
class Nonlinear:
    """Terms added to a row. `columns` gives the present number of each column that they were read with."""

    row: int
    terms: Terms
    columns: dict[int, int]
    uncertain: bool

    @classmethod
    def of(cls, row: int, terms: Terms) -> Nonlinear:
        keys = list(_keys(terms))
        columns = {j: j for key in keys for j in key[1:] if j != NONE}
        return cls(row, terms, columns, any(key[0] != NONE for key in keys))

    def moved(self, row: int, new_column: Ints) -> Nonlinear:
        columns = {read: int(new_column[now]) for read, now in self.columns.items()}
        return Nonlinear(int(row), self.terms, columns, self.uncertain)

    def value(self, features: Any, z: Any, functions: Mapping[str, Callable[..., Any]] = NUMERIC) -> Any:
        return evaluate(self.terms, features, {read: z[now] for read, now in self.columns.items()}, functions)


def number(polynomial: Polynomial) -> float | None:
    """Its value, if it has neither columns nor features."""
    return polynomial.get(ONE, 0.0) if len(polynomial) == (ONE in polynomial) else None


def has_columns(polynomial: Polynomial) -> bool:
    return any(first != NONE for _, first, _ in polynomial)


class Algebra:
    """Products and functions of polynomials. `derived` lists the features made after the `given` ones."""

    def __init__(self, given: int) -> None:
        self.given = given
        self.derived: dict[Call, int] = {}

    def call(self, function: str, *args: Polynomial) -> Polynomial:
        numbers = [number(arg) for arg in args]
        if None not in numbers:
            return {ONE: float(NUMERIC[function](*np.array(numbers)))}
        call = Call(function, tuple(tuple(arg.items()) for arg in args))
        if any(has_columns(arg) for arg in args):
            return {(NONE, call, NONE): 1.0}
        return {(self.derived.setdefault(call, self.given + len(self.derived)), NONE, NONE): 1.0}

    def product(self, left: Polynomial, right: Polynomial) -> Polynomial:
        if _degree(left) + _degree(right) > 2 and has_columns(left) and has_columns(right):
            return self.call("mul", left, right)
        if len(left) > 1 and len(right) > 1 and not has_columns(left) and not has_columns(right):
            return self.call("mul", left, right)
        result: Polynomial = {}
        for (f, a, b), x in left.items():
            for (g, c, d), y in right.items():
                if x and y:
                    first, second = (c, d) if a == NONE else (a, b) if c == NONE else (max(a, c), min(a, c))
                    key = (self._feature_product(f, g), first, second)
                    result[key] = result.get(key, 0.0) + x * y
        return result

    def _feature_product(self, f: int, g: int) -> int:
        if NONE in (f, g):
            return max(f, g)
        factors = ({(feature, NONE, NONE): 1.0} for feature in sorted((f, g)))
        return next(iter(self.call("mul", *factors)))[0]

    def quotient(self, top: Polynomial, bottom: Polynomial) -> Polynomial:
        if has_columns(bottom):
            return self.call("div", top, bottom)
        return self.product(top, self.call("div", {ONE: 1.0}, bottom))

    def power(self, base: Polynomial, exponent: Polynomial) -> Polynomial:
        if has_columns(base) and (degree := number(exponent)) in (0, 1, 2):
            return {ONE: 1.0} if degree == 0 else base if degree == 1 else self.product(base, base)
        return self.call("pow", base, exponent)

    def choice(self, condition: Polynomial, then: Polynomial, otherwise: Polynomial) -> Polynomial:
        if (known := number(condition)) is not None:
            return then if known else otherwise
        if has_columns(condition) or not (has_columns(then) or has_columns(otherwise)):
            return self.call("if", condition, then, otherwise)
        result = self.product(self.call("if", condition, {ONE: 1.0}, {}), then)
        for key, value in self.product(self.call("if", condition, {}, {ONE: 1.0}), otherwise).items():
            result[key] = result.get(key, 0.0) + value
        return result


def _degree(polynomial: Polynomial) -> int:
    degrees = (3 if isinstance(a, Call) else (a != NONE) + (b != NONE) for _, a, b in polynomial)
    return max(degrees, default=0)
