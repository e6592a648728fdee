"""A drift too faint to see in any one series, found by filtering the mean of all series' errors."""

import numpy as np
from scipy.special import softmax

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.templates.demand.regression import Misses
from bpsp_opt.templates.demand.together import RECENT

# Equally likely sds, on the log scale, of the table's lasting change in a period and of its passing shock.
DRIFTS, SHOCKS = (x.ravel() for x in np.meshgrid(np.geomspace(2e-4, 0.2, 11), np.geomspace(1e-3, 0.5, 10)))


@quietly
def least_share(misses: Misses, persistence: float, fading: Floats, sds: Floats) -> float:
    """The share of their variance that levels must have in common, for their mean to be as doubtful as it proves.

    `sds` are those of each series' mean level over the horizon, and `fading` is what is left there of a swing.
    """
    weight = misses.weight[-RECENT:]
    shares = weight.sum(axis=0) / weight.sum()
    apart, as_one = np.sum((shares * sds) ** 2), (shares @ sds) ** 2
    if not as_one > apart:  # one series, or none, has had an error
        return 0.0
    precisions = weight.sum(axis=1)
    errors, gains, lasting_gains = (
        np.nan_to_num(np.sum(weight * x[-RECENT:], axis=1) / precisions)
        for x in (misses.relative, misses.gain, misses.lasting_gain)
    )
    now = lasting = 0.0  # how far the series' own filters have followed
    level, variance, evidence = np.zeros(len(DRIFTS)), np.ones(len(DRIFTS)), np.zeros(len(DRIFTS))
    for error, gain, lasting_gain, precision in zip(errors, gains, lasting_gains, precisions):
        if precision > 0:
            miss, total = now + error - level, variance + SHOCKS**2 + 1 / precision
            evidence -= (np.log(total) + miss**2 / total) / 2
            level, variance = level + variance / total * miss, variance * (1 - variance / total)
        variance = variance + DRIFTS**2
        lasting += lasting_gain * error
        now = lasting + persistence * (now + gain * error - lasting)
    lag = level - lasting - fading.mean() * (now - lasting)
    to_come = DRIFTS**2 * np.sum((np.arange(len(fading)) / len(fading)) ** 2)
    return float((softmax(evidence) @ (lag**2 + variance + to_come) - apart) / (as_one - apart))
