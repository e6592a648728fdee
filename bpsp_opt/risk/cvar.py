"""Conditional value at risk."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import number_between
from bpsp_opt.risk.measure import Risk


@dataclass(frozen=True)
class CVaR(Risk):
    """(1 - weight) x the mean + weight x the mean of the worst 1 - level of cases."""

    level: float
    weight: float = 1.0
    over: str = "outcomes"

    def __post_init__(self) -> None:
        number_between("CVaR's level", self.level, 0, 1)
        if not (isinstance(self.weight, int | float) and self.weight in (0, 1)):
            number_between("CVaR's weight, unless it is 0 or 1,", self.weight, 0, 1)
        self._check_over()

    def _tilt(self, losses: Array, weights: Array) -> tuple[Array, float]:
        order, tail = np.argsort(-losses, kind="stable"), np.empty(len(losses))
        tail[order] = np.diff(np.minimum(np.cumsum(weights[order]) / (1 - self.level), 1), prepend=0)
        return (1 - self.weight) * weights + self.weight * tail, 0.0
