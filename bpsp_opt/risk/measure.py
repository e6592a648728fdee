"""What every risk measure provides: its worst-case weights and, if it can, its rows."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from bpsp_opt.arrays import Floats, Ints, Sparse, sum_by
from bpsp_opt.errors import ModelError


@dataclass(frozen=True)
class Epigraph:
    """The measure as a program in new columns v: mean_share x the mean loss + the least of cost . v.

    Each of `rows` is (on_losses, on_columns, constants), and stands for the vector
    on_losses @ losses + on_columns @ v + constants, which must not be negative. `cones` holds three such
    vectors, whose entries k form an exponential cone.
    """

    cost: Floats
    lower: Floats
    rows: tuple[Sparse, Sparse, Floats]
    cones: tuple[tuple[Sparse, Sparse, Floats], ...] = ()
    mean_share: float = 0.0


class Risk:
    """A convex measure of the loss: the largest, over reweightings, of a weighted mean less a penalty.

    A new measure needs only `over` and `_worst_case`. With an `epigraph`, one program can minimise it.
    """

    over: str
    cone: ClassVar[Literal["linear", "exponential", None]] = None  # what its epigraph needs of a solver
    has_fixed_tilt: ClassVar[bool] = False  # whether `tilt_rate` stays the same however large the losses get

    def _check_over(self) -> None:
        if self.over not in ("outcomes", "latents"):
            raise ModelError(f"`over` must be 'outcomes' or 'latents', not {self.over!r}.")

    def _worst_case(self, losses: Floats, weights: Floats) -> tuple[Floats, float]:
        raise NotImplementedError

    def epigraph(self, weights: Floats, unit: float) -> Epigraph:
        """For losses with these weights, counted in multiples of `unit`. The cost is in those multiples too."""
        raise NotImplementedError

    @property
    def tail_share(self) -> float | None:
        """The share of worst cases outside which the epigraph's rows are slack, if there is one."""
        return None

    def tilt_rate(self, losses: Floats, weights: Floats) -> float:
        """The rate r, if the worst case weights a loss by exp(r x loss). Zero if its weights are bounded."""
        return 0.0

    def worst_case(self, losses: Floats, weights: Floats, groups: Ints | None = None) -> tuple[Floats, float]:
        """The weights and the constant whose weighted sum is the measure, and bounds it for any other losses.

        With `groups`, numbered from 0, the measure is of each group's mean loss.
        """
        if groups is None:
            return self._worst_case(losses, weights)
        totals, shares = group_shares(weights, groups)
        tilted, constant = self._worst_case(sum_by(groups, shares * losses), totals)
        return tilted[groups] * shares, constant

    def of(self, losses: Floats, weights: Floats, groups: Ints | None = None) -> float:
        tilted, constant = self.worst_case(losses, weights, groups)
        return float(tilted @ losses + constant)


def group_shares(weights: Floats, groups: Ints) -> tuple[Floats, Floats]:
    """Each group's weight, and each scenario's share of its group."""
    totals = sum_by(groups, weights)
    return totals, weights / np.where(totals > 0, totals, 1)[groups]


def exponential_tilt(losses: Floats, weights: Floats, rate: float) -> tuple[Floats, float]:
    """Weights in proportion to weight x exp(rate x loss), and their Kullback-Leibler divergence from the old."""
    exponents = np.minimum(rate * (losses - losses[weights > 0].max()), 0)
    tilted = weights * np.exp(exponents)
    total = tilted.sum()
    # For a weak tilt the total is nearly 1, and its own logarithm would have few digits.
    log_total = np.log1p(weights @ np.expm1(exponents)) if total > 0.5 else np.log(total)
    return tilted / total, float(tilted @ exponents / total - log_total)
