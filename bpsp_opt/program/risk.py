"""Attitudes to risk, and constraints that need not hold in every scenario."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logsumexp

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError, number_between


class Risk:
    """A convex measure of the loss: the largest, over reweightings, of a weighted mean less a penalty."""

    over: str

    def _check_over(self) -> None:
        if self.over not in ("outcomes", "latents"):
            raise ModelError(f"`over` must be 'outcomes' or 'latents', not {self.over!r}.")

    def _tilt(self, losses: Array, weights: Array) -> tuple[Array, float]:
        raise NotImplementedError

    def worst_case(self, losses: Array, weights: Array, groups: Array = None) -> tuple[Array, float]:
        """The weights and the constant whose weighted sum is the measure, and bounds it for any other losses.

        With `groups`, numbered from 0, the measure is of each group's mean loss.
        """
        if groups is None:
            return self._tilt(losses, weights)
        totals = np.bincount(groups, weights)
        shares = weights / np.where(totals > 0, totals, 1)[groups]
        tilted, constant = self._tilt(np.bincount(groups, shares * losses), totals)
        return tilted[groups] * shares, constant

    def of(self, losses: Array, weights: Array, groups: Array = None) -> float:
        tilted, constant = self.worst_case(losses, weights, groups)
        return float(tilted @ losses + constant)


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


@dataclass(frozen=True)
class Entropic(Risk):
    """log E[exp(gamma x loss)] / gamma: the certainty equivalent under constant risk aversion."""

    gamma: float
    over: str = "outcomes"

    def __post_init__(self) -> None:
        number_between("Entropic's gamma", self.gamma, 0, np.inf)
        self._check_over()

    def _tilt(self, losses: Array, weights: Array) -> tuple[Array, float]:
        excess = self.gamma * (losses - weights @ losses)
        log_mean = logsumexp(excess, b=weights)
        tilted = weights * np.exp(np.minimum(excess - log_mean, 700))
        return tilted, float(log_mean - tilted @ excess) / self.gamma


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
