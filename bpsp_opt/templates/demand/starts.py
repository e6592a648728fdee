"""Starting values for the filter. It doubts what surprises it, so it must begin near a large effect to find it."""

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.templates.demand.regression import Misses, Regression
from bpsp_opt.templates.demand.sales import Sales, without_extremes
from bpsp_opt.templates.demand.siblings import pooled

LARGEST_LOG_VARIANCE = 2.25  # beyond this, a lognormal's mean rests on draws that no sample holds
GAIN = 0.15  # slow, so that the level leaves the seasons to the effects
TYPICAL_CV, STEADY_CV = 0.3, 0.1  # of a usual series, and of a steady one
FREE, LOOSE = 10.0, 3.0  # times the prior variances of a series' own effects, in the first and the second fit


def fit_on_logs(regression: Regression, values: Floats) -> None:
    """Fit the effects to the logs of the positive sales: first freely, and then under their priors."""
    sold = values > 0
    logs, counts = np.log(np.where(sold, values, 1)), sold.sum(axis=0)
    gain = np.where(sold, np.maximum(GAIN, 1 / np.cumsum(sold, axis=0)), 0.0)
    counting = np.exp(-logs.sum(axis=0) / np.maximum(counts, 1))  # a Poisson's relative variance
    for is_free in (True, False):
        errors = logs - regression.effect()[: len(values)]
        level = np.zeros(len(counts))
        for error, step in zip(errors, gain):
            error -= level
            level += step * error
        counted = sold & (gain < 1)
        spare = np.maximum(counts - 1 - (0 if is_free else regression.fitted()), 0)
        squares = np.sum(without_extremes(counted * errors**2), axis=0)
        if is_free:  # one more error, of the table's usual size, steadies a short series
            usual = (squares.sum() + TYPICAL_CV**2) / (spare.sum() + 1)
        variance = (squares + min(usual, TYPICAL_CV**2)) / (spare + 1) + counting
        weight = counted * (1 - gain) / np.maximum(variance, errors**2 / 4)
        # Before the first fit, a large variance may be all effects.
        unexplained = np.maximum(variance / (counting + STEADY_CV**2), 1)
        regression.hierarchy.oddness[:] = FREE * unexplained[:, None] if is_free else LOOSE
        regression.improve(Misses(errors, weight, gain, gain), persistence=1.0, sweeps=1 if is_free else 4)


def levels(values: Floats, sales: Sales) -> tuple[Floats, Floats, Floats]:
    """Each series' first level, that level's relative variance, and the series' typical mean."""
    total, count, selling = np.nansum(values, axis=0), np.sum(~np.isnan(values), axis=0), np.sum(values > 0, axis=0)
    sale = np.where(selling > 0, total / selling, 1.0 if sales.are_counts else total.sum() / selling.sum())
    # A sale of several units says more than a sale of one. Drift leaves any mean uncertain by a fifth.
    precision = np.where(count > 0, np.minimum((selling + 0.5) * np.minimum(sale, 4), 25), 0)
    hierarchy = pooled(np.log((total + sale / 2) / count), precision, sales.groupings, 1.0)
    # A first level is not the mean of all that follows, or no series would seem to drift.
    unseen = np.where(count > 0, hierarchy.own_variance + TYPICAL_CV**2, hierarchy.covariance()[:, 0, 0])
    log_variance, typical = np.minimum(unseen, LARGEST_LOG_VARIANCE), hierarchy.values[:, 0]
    # The filter is about to see these sales, so it starts from the siblings, unless they are plainly no guide.
    siblings = hierarchy.centres[:, 0] + log_variance / 2
    reach = np.where(count > 0, 2 / np.sqrt(precision), np.inf)
    start = np.clip(siblings, typical - reach, typical + reach)
    return np.exp(start), np.expm1(log_variance), np.exp(typical)


def ratios(values: Floats, typical: Floats) -> Floats:
    """Of variance to mean, from the changes between neighbouring values. A step is one change, and is capped."""
    guess = typical + (STEADY_CV * typical) ** 2
    changes = np.diff(values, axis=0, prepend=np.nan) ** 2 / 2
    total = np.nansum(without_extremes(changes, share=0.2), axis=0)
    return (total + guess) / (np.sum(~np.isnan(changes), axis=0) + 1) / typical
