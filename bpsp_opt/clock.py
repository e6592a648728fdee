"""The deadline of the call in progress, which every long loop consults.

A public call opens `limit(time_limit)`. The deadline then follows that call through every layer, and no other
thread sees it. Without a limit nothing depends on the clock, so a seed fixes the result.
"""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from bpsp_opt.errors import SolverError, number_between

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


class OutOfTime(SolverError):
    """The deadline passed before there was anything to return."""

    def __init__(self, message: str = "The time limit passed before any answer was found. Allow more time.") -> None:
        super().__init__(message)


def seconds_left() -> float:
    """The time to the deadline: infinite without one, and never negative."""
    return max(_deadline.get() - time.monotonic(), 0.0)


def is_late() -> bool:
    return time.monotonic() >= _deadline.get()


def check() -> None:
    """Abandon work that is of no use unless it finishes."""
    if is_late():
        raise OutOfTime


@contextmanager
def _until(deadline: float) -> Iterator[None]:
    token = _deadline.set(deadline)
    try:
        yield
    finally:
        _deadline.reset(token)


@contextmanager
def limit(time_limit: float | None) -> Iterator[None]:
    """Allow a user's `time_limit` in seconds, or what is left of an outer limit if that is less."""
    seconds = math.inf if time_limit is None else number_between("time_limit", time_limit, 0, math.inf)
    with _until(min(_deadline.get(), time.monotonic() + seconds)):
        yield


@contextmanager
def share(fraction: float) -> Iterator[None]:
    """Allow a fraction of the time that is left, so that the steps that follow have the rest."""
    with _until(time.monotonic() + fraction * seconds_left()):
        yield
