"""A problem with one certain number raised, for as long as it takes to read it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import ModelError


class Variations(NamedTuple):
    """Each of `entries` gives the problem with that entry raised. `shaped` lays out one number for each."""

    entries: Sequence[Callable[[], AbstractContextManager[Any]]]
    shaped: Callable[[Floats], Any] = lambda values: float(values[0])


@contextmanager
def with_value(problem: Any, parameter: Any, name: str, value: Any) -> Iterator[Any]:
    """For an entry of a Pyomo Param, or a CVXPY Parameter."""
    before = parameter.value
    try:
        try:
            parameter.value = value
        except ValueError as error:
            raise ModelError(f"{name!r} cannot take that step: {error}. Use another `step`.") from None
        yield problem
    finally:
        parameter.value = before


def is_uncertain(name: str) -> ModelError:
    return ModelError(f"{name!r} is uncertain, so it has no one value to raise. Shift the source with .assign instead.")
