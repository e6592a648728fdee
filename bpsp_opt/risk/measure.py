"""What every risk measure provides."""

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError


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
