"""Constraints that need not hold in every scenario."""

from dataclasses import dataclass
from typing import Any

from bpsp_opt.errors import number_between


@dataclass(frozen=True, eq=False)
class Chance:
    """A constraint that must hold with a given probability, for `Problem(relax=...)`.

    Parameters
    ----------
    constraint
        One of the program's constraints. For a problem from a builder, give its name.
    level
        The probability, between 0 and 1.
    joint
        If true, all the constraint's rows must hold at once with that probability. Otherwise each must by itself.

    Examples
    --------
    >>> stock, demand = cp.Variable(name="stock"), cp.Parameter()
    >>> covered = stock >= demand
    >>> program = cp.Problem(cp.Minimize(stock), [covered])
    >>> problem = bp.Problem(program, [stock], {"demand": demand}, relax=[bp.Chance(covered, 0.8)])
    >>> bp.solve(problem, bp.Scenarios({"demand": [2, 4, 6, 8, 10]})).decision
    {'stock': 8.0}
    """

    constraint: Any
    level: float
    joint: bool = False

    def __post_init__(self) -> None:
        number_between("Chance's level", self.level, 0, 1)


@dataclass(frozen=True, eq=False)
class OnAverage:
    """A constraint whose rows must each hold in expectation, as a fill rate does, for `Problem(relax=...)`.

    Parameters
    ----------
    constraint
        One of the program's constraints. For a problem from a builder, give its name.
    tail
        If given, each row must hold on average over its worst 1 - tail of cases. That limits the row's CVaR.

    Examples
    --------
    >>> stock, demand = cp.Variable(name="stock"), cp.Parameter()
    >>> covered = stock >= demand
    >>> program = cp.Problem(cp.Minimize(stock), [covered])
    >>> problem = bp.Problem(program, [stock], {"demand": demand}, relax=[bp.OnAverage(covered, tail=0.6)])
    >>> bp.solve(problem, bp.Scenarios({"demand": [2, 4, 6, 8, 10]})).decision
    {'stock': 9.0}
    """

    constraint: Any
    tail: float | None = None

    def __post_init__(self) -> None:
        if self.tail is not None:
            number_between("OnAverage's tail", self.tail, 0, 1)
