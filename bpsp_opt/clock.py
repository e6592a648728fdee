"""The deadline of the call in progress, which every long loop consults.

A public call opens `limit(time_limit)`. The deadline then follows that call through every layer, and no other
thread sees it. Without a limit nothing depends on the clock, so a seed fixes the result.
"""

import math
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from bpsp_opt.errors import SolverError, number_between

# The seconds past a user's limit that may go to work without which there would be no answer at all.
OVERTIME = 0.8


class _Deadlines(NamedTuple):
    step: float  # for the work in progress
    call: float  # for the user's whole call, with its overtime


_NEVER = _Deadlines(math.inf, math.inf)
_deadlines: ContextVar[_Deadlines] = ContextVar("deadlines", default=_NEVER)


class OutOfTime(SolverError):
    """The deadline passed before there was anything to return."""

    def __init__(self, message: str = "`time_limit` ran out before there was any answer. Allow more time.") -> None:
        super().__init__(message)


def seconds_left() -> float:
    """The time to the deadline: infinite without one, and never negative."""
    return max(_deadlines.get().step - time.monotonic(), 0.0)


def is_limited() -> bool:
    return math.isfinite(_deadlines.get().step)


def is_late() -> bool:
    return time.monotonic() >= _deadlines.get().step


def check() -> None:
    """Abandon work that is of no use unless it finishes."""
    if is_late():
        raise OutOfTime


@contextmanager
def _until(deadlines: _Deadlines) -> Iterator[None]:
    token = _deadlines.set(deadlines)
    try:
        yield
    finally:
        _deadlines.reset(token)


def _step_until(deadline: float) -> AbstractContextManager[None]:
    return _until(_deadlines.get()._replace(step=deadline))


def limit(time_limit: float | None) -> AbstractContextManager[None]:
    """Allow a user's `time_limit` in seconds, or what is left of an outer limit if that is less."""
    seconds = math.inf if time_limit is None else number_between("time_limit", time_limit, 0, math.inf)
    outer, deadline = _deadlines.get(), time.monotonic() + seconds
    return _until(_Deadlines(min(outer.step, deadline), min(outer.call, deadline + OVERTIME)))


def share(fraction: float) -> AbstractContextManager[None]:
    """Allow a fraction of the time that is left, so that the steps that follow have the rest."""
    return _step_until(time.monotonic() + fraction * seconds_left())


def portion(parts: int) -> AbstractContextManager[None]:
    """For the first of that many equal parts of the work: its share of the time left, and of the overtime."""
    now = time.monotonic()
    return _until(_Deadlines(*(now + (deadline - now) / parts for deadline in _deadlines.get())))


def sparing(seconds: float) -> AbstractContextManager[None]:
    """Stop that many seconds early."""
    return _step_until(_deadlines.get().step - seconds)


def unlimited() -> AbstractContextManager[None]:
    return _until(_NEVER)


def overtime(fraction: float = 1.0) -> AbstractContextManager[None]:
    """For work that the answer cannot do without: allow that fraction of all that the call has left."""
    now, deadlines = time.monotonic(), _deadlines.get()
    return _step_until(now + fraction * (deadlines.call - now))
