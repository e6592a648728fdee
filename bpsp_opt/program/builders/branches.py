"""`Branches`: the paths through a builder that have been tried, and whether its affine law held on each."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.program.builders.paths import Path, Turn

STEPS = 5000  # in all the paths. Each is repeated on every sample, so long paths allow fewer


class Branches:
    """Up to `most` paths are tried, and as many again that take a turn in the code which no other has taken."""

    def __init__(self, run: Callable[[Any], None], most: int) -> None:
        self._run, self._most = run, most
        self._paths: list[Path] = []
        self._holds: list[bool] = []
        self._turns: set[Turn] = set()

    @property
    def _has_enough(self) -> bool:
        """Of paths that take no new turn."""
        return len(self._paths) >= self._most or sum(map(len, self._paths)) > STEPS

    def lawful(self, table: Floats, chosen: Mask, holds_at: Callable[[Floats], bool]) -> Mask:
        """Which of the chosen points lie on paths where the law holds. The first on a new path is checked."""
        # Many products that each branch make too many paths to try. Those that were tried then speak for the rest.
        if self._has_enough and all(self._holds) and self._next(table, chosen) is None:
            return chosen
        is_lawful, is_left, known = np.zeros_like(chosen), chosen.copy(), 0
        while is_left.any():
            if known == len(self._paths):
                if (place := self._next(table, is_left)) is None:
                    break
                self._try(table[:, place], holds_at)
            is_taken = is_left & self._paths[known].is_taken(table)
            is_lawful[is_taken], is_left[is_taken], known = self._holds[known], False, known + 1
        is_lawful[is_left] = all(self._holds)
        return is_lawful

    def _next(self, table: Floats, is_left: Mask) -> int | None:
        """The point to try next, if any."""
        if len(self._paths) >= 2 * self._most:
            return None
        novelty, sought = np.zeros(table.shape[1]), set(self._turns)
        for path in self._paths:
            if untried := {(site, not outcome) for site, outcome in path.turns.values()} - sought:
                novelty += path.count_turns(table, untried)
                sought |= untried
        place = int(np.argmax(np.where(is_left, novelty, -1)))
        return place if novelty[place] or not self._has_enough else None

    def _try(self, point: Floats, holds_at: Callable[[Floats], bool]) -> None:
        holds = holds_at(point)  # first, so that a builder's cache keeps plain numbers
        path = Path(self._run, point)
        self._paths.append(path)
        self._holds.append(holds)
        self._turns.update(path.turns.values())
