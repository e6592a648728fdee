"""Constraints that need not hold in every scenario."""

from dataclasses import dataclass
from typing import Any

from bpsp_opt.errors import number_between


@dataclass(frozen=True, eq=False)
class Chance:
    """The constraint holds with probability `level`: each of its rows, or with `joint` all at once."""

    constraint: Any
    level: float
    joint: bool = False

    def __post_init__(self) -> None:
        number_between("Chance's level", self.level, 0, 1)


@dataclass(frozen=True, eq=False)
class OnAverage:
    """Each row of the constraint holds in expectation, as a fill rate does.

    With `tail`, it holds on average over the worst 1 - tail of cases: a limit on that row's CVaR.
    """

    constraint: Any
    tail: float | None = None

    def __post_init__(self) -> None:
        if self.tail is not None:
            number_between("OnAverage's tail", self.tail, 0, 1)
