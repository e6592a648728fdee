"""Which scenarios take the same branches of a builder, however narrow those are.

The builder runs on numbers that note each comparison made of them, and the arithmetic that led to it. Repeating those
steps on a whole sample shows which scenarios would go another way. This is concolic testing, and it only chooses
what to check: no number of the program comes from such a run.
"""

import math
import operator
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from itertools import product
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from bpsp_opt.arrays import Floats, Mask, chunks, quietly
from bpsp_opt.errors import ModelError

MOST_STEPS = 50_000  # of arithmetic, after which a run is cut short
MOST_VALUES = 1 << 23  # that are held at once when the steps are repeated
HOSTS = ("pyomo", "cvxpy")  # they compare numbers only to drop zeros and to validate
GO_BETWEENS = ("numpy", "pandas", "bpsp_opt")

Turn = tuple[Hashable, bool]  # where in the code a comparison is, and its outcome


class Site(NamedTuple):
    """An instruction of the builder, with the numbers that are written in its function."""

    file: str
    line: int
    instruction: int
    constants: tuple[float, ...]


class Path:
    """One run at `point`. A step is a function and its arguments: an int is an earlier value, and a float itself."""

    def __init__(self, run: Callable[[Any], Any], point: Floats) -> None:
        self._inputs = len(point)
        self._steps: dict[int, tuple[Callable[..., Any], list[int | float]]] = {}
        self.turns: dict[int, Turn] = {}
        self.is_open = True
        with suppress(ModelError):  # the branches up to a failure still count
            run(np.array([Watched(value, self, i) for i, value in enumerate(point.tolist())], dtype=object))
        self.is_open = False
        needed = set(self.turns)
        for place in reversed(self._steps):
            if place in needed:
                needed.update(arg for arg in self._steps[place][1] if isinstance(arg, int))
        self._steps = {place: step for place, step in self._steps.items() if place in needed}

    def __len__(self) -> int:
        return len(self._steps)

    def step(self, function: Callable[..., Any], *args: Any) -> int:
        """The place of its value."""
        if len(self._steps) >= MOST_STEPS:
            raise OverflowError("too many steps to follow")
        place = self._inputs + len(self._steps)
        own = [arg.place if isinstance(arg, Watched) and arg.path is self else _plain(arg) for arg in args]
        self._steps[place] = function, own
        return place

    def branch(self, site: Hashable, test: Callable[..., Any], *args: Any) -> None:
        self.turns[self.step(test, *args)] = site, test(*map(_plain, args))

    @quietly
    def _departures(self, table: Floats) -> Mask:
        """Comparisons x points: whether the outcome would be another."""
        departs = np.zeros((len(self.turns), table.shape[1]), dtype=bool)
        for part in chunks(table.shape[1], len(self._steps), MOST_VALUES) if self.turns else ():
            values = dict(enumerate(table[:, part]))
            for place, (function, args) in self._steps.items():
                values[place] = function(*(values[arg] if isinstance(arg, int) else arg for arg in args))
            departs[:, part] = [values[place] != outcome for place, (_, outcome) in self.turns.items()]
        return departs

    def is_taken(self, table: Floats) -> Mask:
        """By each of these points."""
        return np.asarray(~self._departures(table).any(axis=0))

    def count_turns(self, table: Floats, wanted: set[Turn]) -> Floats:
        """How often each point would leave this path by one of those turns, having passed the comparison before."""
        is_new = np.array([(site, not outcome) in wanted for site, outcome in self.turns.values()], dtype=bool)
        departs = self._departures(table)
        departs[1:] &= ~departs[:-1]
        return np.asarray(departs[is_new].sum(axis=0), dtype=float)


def _plain(number: Any) -> float:
    return number.value if isinstance(number, Watched) else float(number)


def _package(frame: Any) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _arithmetic(function: Callable[..., Any], is_reflected: bool = False) -> Any:
    def method(self: Watched, *others: Any) -> Any:
        if not all(isinstance(other, Real | np.bool_) for other in others):
            return NotImplemented
        args = (*others, self) if is_reflected else (self, *others)
        value = function(*map(_plain, args))
        return Watched(value, self.path, self.path.step(function, *args)) if self.path.is_open else value

    return method


def _comparison(test: Callable[..., Any]) -> Any:
    def method(self: Watched, other: Any) -> Any:
        if not isinstance(other, Real | np.bool_):
            return NotImplemented
        if site := self.asker():
            self.path.branch(site, test, self, other)
        return test(self.value, _plain(other))

    return method


def _conversion(convert: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Its result is plain and cannot be followed, so it counts as compared with each number in the caller's code."""

    def method(self: Watched, *digits: Any) -> Any:
        if site := self.asker():
            result = _arithmetic(partial(function, decimals=digits[0]) if digits else function)(self)
            for constant, test in product(site.constants, (operator.lt, operator.gt)):
                self.path.branch((site, constant, test), test, result, constant)
        return convert(self.value, *digits)

    return method


def _lookup(convert: Callable[..., Any]) -> Any:
    """In a table, where every value is a branch of its own."""

    def method(self: Watched) -> Any:
        if site := self.asker():
            self.path.branch(site, operator.eq, self, self.value)
        return convert(self.value)

    return method


@Real.register
class Watched:
    """The value at `place` of a path. It is no subclass of float, whose number compiled code would take unasked."""

    def __init__(self, value: float, path: Path, place: int) -> None:
        self.value, self.path, self.place = float(value), path, place

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """For a builder that checks its data with isinstance."""
        return float

    def asker(self) -> Site | None:
        """Where an operator is used, if that is in the builder while its path is being followed."""
        frame: Any = sys._getframe(2)
        while frame.f_back and _package(frame) in GO_BETWEENS:
            frame = frame.f_back
        if not self.path.is_open or _package(frame) in HOSTS:
            return None
        constants = tuple(own for own in frame.f_code.co_consts if type(own) in (int, float))
        return Site(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti, constants)

    def __bool__(self) -> bool:
        if site := self.asker():
            self.path.branch(site, operator.ne, self, 0)
        return self.value != 0

    def __format__(self, specification: str) -> str:
        return format(self.value, specification)

    def item(self) -> Watched:
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        """On objects NumPy calls their own operators, and fails for a function such as sqrt."""
        try:
            return getattr(ufunc, method)(*(np.asarray(arg).astype(object) for arg in args), **options)
        except TypeError:
            return getattr(ufunc, method)(*(np.asarray(arg, dtype=float) for arg in args), **options)

    def __deepcopy__(self, _: Any) -> Watched:
        return self

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv), _arithmetic(operator.floordiv, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __neg__, __pos__, __abs__ = _arithmetic(operator.neg), _arithmetic(operator.pos), _arithmetic(operator.abs)
    __lt__, __le__, __eq__ = _comparison(operator.lt), _comparison(operator.le), _comparison(operator.eq)
    __gt__, __ge__, __ne__ = _comparison(operator.gt), _comparison(operator.ge), _comparison(operator.ne)
    __float__, __round__ = _conversion(float, np.positive), _conversion(round, np.round)
    __int__ = __trunc__ = _conversion(int, np.trunc)
    __floor__, __ceil__ = _conversion(math.floor, np.floor), _conversion(math.ceil, np.ceil)
    __hash__, __index__ = _lookup(hash), _lookup(int)
