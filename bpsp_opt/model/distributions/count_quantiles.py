"""Inverse CDFs of count distributions, by walking the ratio of neighbouring probabilities.

Poisson, binomial and negative binomial probabilities all satisfy p(k) / p(k - 1) = a + b / k.
"""

from collections.abc import Callable

import numpy as np
from scipy.special import ndtri

from bpsp_opt.arrays import Array, chunks

WALK_BELOW = 150  # where quantiles stay under this, walking up from zero beats a search
STRIDE = 8  # steps between two sweeps that drop finished entries
FAR_TAIL = 1 - 1e-10  # beyond this a running sum loses too many digits

Cdf = Callable[..., Array]


def count_quantile(u: Array, a: Array, b: Array, log_p0: Array, cdf: Cdf, *parameters: Array) -> Array:
    """The smallest k with cdf(k, *parameters) >= u."""
    arrays = np.broadcast_arrays(u, a, b, log_p0, *parameters)
    result = np.empty(arrays[0].shape)
    for part in chunks(len(result), result[:1].size, 1 << 15):
        u, a, b, log_p0, *rest = (array[part].ravel() for array in arrays)
        mean = (a + b) / (1 - a)
        near = (mean < WALK_BELOW) & (u < FAR_TAIL) & (log_p0 > -600)
        found = _walk(np.where(near, u, 0.0), a, b, np.exp(log_p0))
        far = np.flatnonzero(~near | np.isnan(found))
        if far.size:
            found[far] = _search(u[far], mean[far], a[far], cdf, [x[far] for x in rest])
        result[part] = found.reshape(result[part].shape)
    return result


def _walk(u: Array, a: Array, b: Array, probability: Array) -> Array:
    """NaN where the walk gave up."""
    result = np.full(len(u), np.nan)
    active = np.arange(len(u))
    remaining = u - probability
    passed = (remaining > 0).astype(np.int16)
    for start in range(1, 4 * WALK_BELOW, STRIDE):
        going = remaining > 0
        still = np.count_nonzero(going)
        if still < 0.7 * len(active):
            result[active] = passed
            if not still:
                return result
            keep = np.flatnonzero(going)
            active, a, b, probability, remaining, passed = (
                x[keep] for x in (active, a, b, probability, remaining, passed)
            )
        for k in range(start, start + STRIDE):
            ratio = b * (1 / k)
            ratio += a
            probability *= ratio
            remaining -= probability
            passed += remaining > 0
    result[active] = np.where(remaining > 0, np.nan, passed)
    return result


def _search(u: Array, mean: Array, a: Array, cdf: Cdf, parameters: list[Array]) -> Array:
    """Gallop away from the quantile of a gamma with the same three moments, then bisect."""
    sd = np.sqrt(mean / (1 - a))
    skew = (1 + a) / (1 - a) / sd
    skew = np.where(np.abs(skew) < 1e-6, 1e-6, skew)
    score = 2 / skew * ((1 + skew * ndtri(u) / 6 - skew**2 / 36) ** 3 - 1)
    probe = np.maximum(np.rint(mean + sd * score), 0)
    low, high = np.full(len(u), -1.0), np.where(np.isfinite(probe), np.inf, np.nan)
    active, step = np.flatnonzero(np.isfinite(probe)), 1.0
    while active.size:
        reached = ~(cdf(probe[active], *(x[active] for x in parameters)) < u[active])
        high[active[reached]], low[active[~reached]] = probe[active[reached]], probe[active[~reached]]
        active = active[high[active] - low[active] > np.maximum(1, 1e-15 * low[active])]
        below, above = low[active], high[active]
        middle = np.floor((below + above) / 2)
        probe[active] = np.where(above == np.inf, below + step, np.maximum(middle, above - step))
        step *= 2
    return high
