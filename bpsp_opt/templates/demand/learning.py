"""Learning a table: passes of the filter, between which the effects and the priors are revised from all series."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.templates.demand import starts, trackers
from bpsp_opt.templates.demand.dynamics import Level, Lulls, Noise
from bpsp_opt.templates.demand.effects import Term
from bpsp_opt.templates.demand.filtering import Errors, Filter
from bpsp_opt.templates.demand.regression import Regression
from bpsp_opt.templates.demand.sales import Sales, without_extremes
from bpsp_opt.templates.demand.siblings import Grouping, pooled
from bpsp_opt.templates.demand.trackers import K, Hazards, Levels, Pauses, Scatter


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
    tame = without_extremes(sales.values)
    if terms:
        starts.fit_on_logs(regression, tame)
    tame /= np.exp(regression.effect()[: sales.periods])
    start, variance, typical = starts.levels(tame, sales)
    ratio = starts.ratios(tame, typical)
    hazards = Hazards(lulls.start, np.ones(len(trackers.RUN_EDGES) + 1))
    prior = default = trackers.default_prior(level)
    busyness = [*sales.groupings, Grouping.of_numbers(np.log(typical) - np.log(typical).max())]

    for remaining in reversed(range(int(K["rounds"]))):
        optimism = regression.optimism() if terms else np.ones(count)
        levels = Levels(level, start, variance, prior)
        state = Filter(levels, Scatter(noise, ratio, typical, optimism), Pauses(lulls, hazards, count))
        errors = state.run(sales.values, sales.censored, np.exp(regression.effect()[: sales.periods]), sales.off_season)

        scatter, hazards = state.scatter, state.pauses.learnt()
        measured = (scatter.total + 0.1 * ratio) / (scatter.count + 0.1)
        ratios = pooled(np.log(measured) + 1 / (scatter.count + 1), scatter.count / 2, busyness, noise.own_sd)
        ratio = np.exp(ratios.values[:, 0])
        prior = levels.learnt_prior(default)
        if terms and remaining:
            regression.improve(errors.misses, level.persistence)

    levels.prior, scatter.usual, state.pauses.hazards = prior, ratio, hazards
    levels.weigh()
    return Learnt(state, regression, errors, ratios.covariance()[:, 0, 0])
