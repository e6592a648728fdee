"""Starting values for the filter. It doubts what surprises it, so it must begin near a large effect to find it."""

import numpy as np
from scipy.special import log_ndtr

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.templates.demand.regression import Misses, Regression
from bpsp_opt.templates.demand.sales import Sales, without_extremes
from bpsp_opt.templates.demand.siblings import pooled

LARGEST_LOG_VARIANCE = 2.25  # beyond this, a lognormal's mean rests on draws that no sample holds
GAIN = 0.15  # slow, so that the level leaves the seasons to the effects
TYPICAL_CV, STEADY_CV = 0.3, 0.1  # of a usual series, and of a steady one
NEWTON_STEPS = 10
HIDDEN_SDS = 2.0  # the prior sd of how far demand lies above sales that always sell out, in its own sds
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


def uncensored(values: Floats, censored: Mask) -> tuple[Floats, Floats]:
    """Each stock-out at the demand expected behind it, and the factor by which that understates a series' variance.

    The filter alone would need dozens of passes to climb from capped sales. This is a Tobit fit to the square roots.
    """
    censored, widening = censored & ~np.isnan(values), np.ones(values.shape[1])
    if not (some := censored.any(axis=0)).any():
        return values, widening
    censored = censored[:, some]
    roots = np.sqrt(values[:, some] + 0.5 * ~censored)  # a count of at least n is anything that rounds to that
    is_exact, centre = ~np.isnan(roots) & ~censored, np.nanmean(roots, axis=0)
    scale = np.sqrt(np.nanvar(roots, axis=0) + (1 + (STEADY_CV * centre) ** 2) / 4)
    y, count = np.nan_to_num((roots - centre) / scale), is_exact.sum(axis=0) + 1  # one more error, of size `scale`
    # In Olsen's parameters, mean / sd and 1 / sd, the log likelihood is concave.
    shift, sharpness = np.zeros(len(centre)), np.ones(len(centre))
    for _ in range(NEWTON_STEPS):
        z = sharpness * y - shift
        score = np.where(censored, np.exp(-(z**2) / 2 - log_ndtr(-z)) / np.sqrt(2 * np.pi), z * is_exact)
        weight = np.where(censored, score * (score - z), is_exact)
        slope = score.sum(axis=0) - shift / HIDDEN_SDS**2, count / sharpness - sharpness - np.sum(score * y, axis=0)
        a, b = weight.sum(axis=0) + 1 / HIDDEN_SDS**2, np.sum(weight * y, axis=0)
        c = np.sum(weight * y**2, axis=0) + count / sharpness**2 + 1
        shift = shift + (c * slope[0] + b * slope[1]) / (a * c - b**2)
        sharpness = np.maximum(sharpness + (b * slope[0] + a * slope[1]) / (a * c - b**2), sharpness / 2)
    filled = np.where(censored, centre + scale * (shift + score) / sharpness, roots)
    hidden = np.sum(censored * (1 - weight), axis=0) * (scale / sharpness) ** 2
    widening[some] += hidden / (np.nanvar(filled, axis=0) * np.sum(~np.isnan(roots), axis=0) + (scale / sharpness) ** 2)
    values = values.copy()
    values[:, some] = np.maximum(filled**2 - 0.5, values[:, some])
    return values, widening


def levels(values: Floats, sales: Sales) -> tuple[Floats, Floats, Floats]:
    """Each series' first level, that level's relative variance, and the series' typical mean."""
    total, count, selling = np.nansum(values, axis=0), np.sum(~np.isnan(values), axis=0), np.sum(values > 0, axis=0)
    weighed = ~sales.are_counts
    sale = np.where(selling > 0, total / selling, np.where(weighed, (total @ weighed) / (selling @ weighed), 1.0))
    # A sale of several units says more than a sale of one. Drift leaves any mean uncertain by a fifth.
    precision = np.where(count > 0, np.minimum((selling + 0.5) * np.minimum(sale, 4), 25), 0)
    offset = weighed * np.log(sales.unit)  # siblings are compared in the table's own units
    hierarchy = pooled(np.log((total + sale / 2) / count) + offset, precision, sales.groupings, 1.0)
    # A first level is not the mean of all that follows, or no series would seem to drift.
    unseen = np.where(count > 0, hierarchy.own_variance + TYPICAL_CV**2, hierarchy.covariance()[:, 0, 0])
    log_variance, typical = np.minimum(unseen, LARGEST_LOG_VARIANCE), hierarchy.values[:, 0]
    # The filter is about to see these sales, so it starts from the siblings, unless they are plainly no guide.
    siblings = hierarchy.centres[:, 0] + log_variance / 2
    reach = np.where(count > 0, 2 / np.sqrt(precision), np.inf)
    start = np.clip(siblings, typical - reach, typical + reach)
    return np.exp(start - offset), np.expm1(log_variance), np.exp(typical - offset)


def ratios(values: Floats, typical: Floats) -> Floats:
    """Of variance to mean, from the changes between neighbouring values. A step is one change, and is capped."""
    guess = typical + (STEADY_CV * typical) ** 2
    changes = np.diff(values, axis=0, prepend=np.nan) ** 2 / 2
    total = np.nansum(without_extremes(changes, share=0.2), axis=0)
    return (total + guess) / (np.sum(~np.isnan(changes), axis=0) + 1) / typical
