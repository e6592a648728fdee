"""The distributions of a demand model's outcomes."""

from typing import Any

import numpy as np
from scipy.special import gammaincinv, ndtr, ndtri

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.distributions.counts import Binomial, NegativeBinomial
from bpsp_opt.sampling import EDGE

SMOOTH = 0.05  # under this relative variance a gamma's quantile by Wilson and Hilferty is good to 0.01 sd
BUSY = 30  # from this mean, such a gamma rounded is as good for counts


def _cube(score: Floats, variance: Floats, skew: Floats) -> Floats:
    """The quantile of a shifted gamma of mean 1, by Wilson and Hilferty."""
    bend = skew / 6
    centred = score - bend
    return 1 + np.sqrt(variance) * centred * (1 + bend * centred * (1 + bend * centred / 3))


class Sold(Distribution):
    """A mean and a relative variance: of a negative binomial or a binomial for counts, and else of a gamma.

    Series move together through a Gaussian copula. Each value's normal score is `shared` plus `own` times its own.
    """

    support = "non-negative"

    def __init__(self, mean: Any, variance: Any, shared: Any, own: Any, are_counts: Mask) -> None:
        super().__init__(mean, variance, shared, own)
        self.are_counts = are_counts

    def quantile(self, u: Floats, *parameters: Floats) -> Floats:
        u, mean, variance, shared, own = np.broadcast_arrays(u, *parameters)
        score = shared + own * ndtri(u)
        skew = (2 * variance - self.are_counts / mean) / np.sqrt(variance)
        found = np.maximum(mean * _cube(score, variance, skew), 0)
        rough = (variance > SMOOTH) | (self.are_counts & (mean < BUSY))
        for cells, exact in ((rough & self.are_counts, _counts), (rough & np.logical_not(self.are_counts), _weights)):
            at = np.flatnonzero(cells)  # several times faster to pick by than a scattered mask
            found.put(at, exact(ndtr(score.take(at)).clip(EDGE, 1 - EDGE), mean.take(at), variance.take(at)))
        return np.rint(found, out=found, where=self.are_counts)


def _weights(u: Floats, mean: Floats, variance: Floats) -> Floats:
    return mean * variance * gammaincinv(1 / variance, u)


def _counts(u: Floats, mean: Floats, variance: Floats) -> Floats:
    excess, found = variance - 1 / mean, np.empty(len(u))
    is_wide = excess > -0.01 / mean
    wide, narrow = np.flatnonzero(is_wide), np.flatnonzero(~is_wide)
    shape = 1 / np.maximum(excess[wide], 1e-6 / mean[wide])
    found[wide] = NegativeBinomial(1, 1).quantile(u[wide], mean[wide], shape)
    trials = np.ceil(-1 / excess[narrow])
    found[narrow] = Binomial(1, 0.5).quantile(u[narrow], trials, mean[narrow] / trials)
    return found


class Selling(Distribution):
    """Periods x series: 1 where a series sells, and 0 in a lull or while it is shut.

    `lull` is the chance of being in one now. `old_end` is the chance that this one ends in each period, and
    `new_end` that a later one ends after 1, 2, ... periods.
    """

    support = "non-negative"

    def __init__(self, lull: Floats, start: Floats, old_end: Floats, new_end: Floats, chance_open: Floats) -> None:
        self.arrays = np.broadcast_arrays(lull, start, old_end, new_end, chance_open)
        super().__init__(*self.arrays)

    def chances(self) -> Floats:
        """The mean of each period."""
        lull, start, old_end, new_end, chance_open = self.arrays
        old, lasting = lull * np.cumprod(1 - old_end, axis=0), np.cumprod(1 - new_end, axis=0)
        begins, idle = np.zeros((2, *old.shape))
        for t in range(len(old)):
            begins[t] = start[t] * (1 - (idle[t - 1] if t else lull[0]))
            idle[t] = old[t] + begins[t] + np.einsum("ts,ts->s", begins[:t][::-1], lasting[:t])
        return (1 - idle) * chance_open

    def quantile(self, u: Floats, *parameters: Floats) -> Floats:
        lull, start, old_end, new_end, chance_open = parameters
        found, series = np.empty(u.shape), np.arange(u.shape[-1])
        is_old, length = np.ones(u[:, 0].shape, dtype=bool), np.zeros(u[:, 0].shape, dtype=int)
        for t in range(u.shape[1]):
            idle = np.where(is_old, 1 - old_end[t], np.where(length > 0, 1 - new_end[length - 1, series], start[t]))
            idle = idle if t else lull[0] * idle + (1 - lull[0]) * start[0]
            is_idle = u[:, t] < idle
            found[:, t] = u[:, t] >= 1 - (1 - idle) * chance_open[t]
            is_old &= is_idle if t else u[:, 0] < lull[0] * (1 - old_end[0])
            length = (length + 1) * is_idle
        return found
