"""Learning a table: passes of the filter, between which the effects and the priors are revised from all series."""

from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.templates.demand import trackers
from bpsp_opt.templates.demand.dynamics import Level, Lulls, Noise
from bpsp_opt.templates.demand.effects import Term
from bpsp_opt.templates.demand.filtering import Errors, Filter
from bpsp_opt.templates.demand.regression import Regression
from bpsp_opt.templates.demand.sales import Sales
from bpsp_opt.templates.demand.siblings import Grouping, pooled
from bpsp_opt.templates.demand.trackers import K, Hazards, Levels, Pauses, Scatter

LARGEST_LOG_VARIANCE = 2.25  # beyond this, a lognormal's mean rests on draws that no sample holds
FIRST_PACE = {"drifts": (0.1,), "swings": (0.0,)}  # slow, so that the first pass leaves the seasons to the effects


@dataclass
class Learnt:
    """The state after the last period, and the last pass's errors."""

    filter: Filter
    regression: Regression
    errors: Errors
    noise_variance: Floats  # of the log of each series' ratio of variance to mean


@quietly
def learn(sales: Sales, terms: list[Term], level: Level, noise: Noise, lulls: Lulls) -> Learnt:
    regression, count = Regression(terms, sales), len(sales.series)
    tame = _without_extremes(sales.values)
    start, variance, typical = _starting_levels(tame, sales)
    ratio = _rough_ratios(tame, typical)
    hazards = Hazards(lulls.start, np.ones(len(trackers.RUN_EDGES) + 1))
    prior = default = trackers.default_prior(level)
    busyness = [*sales.groupings, Grouping.of_numbers(np.log(typical) - np.log(typical).max())]

    for round_ in range(int(K["rounds"]) + 1):
        is_first, is_last = round_ == 0, round_ == K["rounds"]
        paces = (replace(level, **FIRST_PACE), np.ones(1)) if is_first else (level, prior)
        levels = Levels(paces[0], start, variance, paces[1])
        state = Filter(levels, Scatter(noise, ratio, typical), Pauses(lulls, hazards, count), wary=not is_first)
        factors = np.exp(regression.effect()[: sales.periods])
        errors = state.run(tame if is_first else sales.values, sales.censored, factors, sales.off_season)

        scatter, hazards = state.scatter, state.pauses.learnt()
        measured = (scatter.total + 0.1 * ratio) / (scatter.count + 0.1)
        ratios = pooled(np.log(measured) + 1 / (scatter.count + 1), scatter.count / 2, busyness, noise.own_sd)
        ratio = np.exp(ratios.values[:, 0])
        if not is_first:
            prior = levels.learnt_prior(default)
        if terms and not is_last:
            regression.improve(errors, level.persistence, K["corr"] * _correlation(errors))

    levels.prior, scatter.usual, state.pauses.hazards = prior, ratio, hazards
    levels.weigh()
    return Learnt(state, regression, errors, ratios.covariance()[:, 0, 0])


def _without_extremes(values: Floats) -> Floats:
    """Capped far above each series' large sales, so that a mistyped cell cannot set the starting values."""
    ordered, selling = np.sort(np.nan_to_num(values), axis=0), np.sum(values > 0, axis=0)
    large = np.take_along_axis(ordered, -1 - np.ceil(0.1 * (selling - 1)).astype(int)[None], axis=0)
    return np.minimum(values, 5 * large)


def _starting_levels(values: Floats, sales: Sales) -> tuple[Floats, Floats, Floats]:
    """What siblings suggest for each level, with its relative variance; and each series' typical mean."""
    sold = values > 0
    listed = ~np.isnan(values) & (np.logical_or.accumulate(sold) | ~sold.any(axis=0))
    total, count, selling = np.nansum(values, axis=0), listed.sum(axis=0), sold.sum(axis=0)
    sale = np.where(selling > 0, total / selling, 1.0 if sales.are_counts else total.sum() / selling.sum())
    precision = np.where(count > 0, np.minimum(selling + 0.5, 25), 0)
    hierarchy = pooled(np.log((total + sale / 2) / count), precision, sales.groupings, 1.0)
    unseen = np.where(count > 0, hierarchy.own_variance, hierarchy.covariance()[:, 0, 0])
    log_variance, typical = np.minimum(unseen, LARGEST_LOG_VARIANCE), np.exp(hierarchy.values[:, 0])
    start = np.exp(hierarchy.centres[:, 0] + log_variance / 2)
    return np.where(count > 0, np.clip(start, typical / 3, typical * 3), start), np.expm1(log_variance), typical


def _rough_ratios(values: Floats, typical: Floats) -> Floats:
    """Of variance to mean, from the changes between neighbouring values."""
    changes = np.diff(values, axis=0) ** 2 / 2
    guess = typical + (0.3 * typical) ** 2
    return (np.nansum(changes, axis=0) + guess) / (np.sum(~np.isnan(changes), axis=0) + 1) / typical


def scores(errors: Errors) -> Floats:
    """The errors in standard deviations, with the largest cut back; 0 where there was none."""
    return np.clip(errors.relative * np.sqrt(errors.weight), -4, 4)


def _correlation(errors: Errors) -> float:
    """The mean correlation between two series' errors."""
    z = scores(errors)
    squares = np.sum(z**2)
    return float(np.clip(np.nan_to_num((np.sum(z.sum(axis=1) ** 2) - squares) / squares / (z.shape[1] - 1)), 0, 1))
