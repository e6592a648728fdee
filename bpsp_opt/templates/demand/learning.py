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
from bpsp_opt.templates.demand.trackers import Hazards, Levels, Pauses, Scatter

MOST_PASSES = 6
SETTLED = 0.1  # a step in the effects on the log scale, as a root mean square, that leaves little for the next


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
    if terms:
        starts.fit_on_logs(regression, sales.values)
    tame = without_extremes(sales.values / np.exp(regression.effect()[: sales.periods]))
    tame[~sales.launched] = np.nan
    tame, widening = starts.uncensored(tame, sales.censored)
    start, variance, typical = starts.levels(tame, sales)
    ratio: Floats = starts.ratios(tame, typical) * widening
    hazards = Hazards(lulls.start, np.ones(len(trackers.RUN_EDGES) + 1))
    prior = default = trackers.default_prior(level)

    step = np.inf
    for remaining in reversed(range(MOST_PASSES)):
        optimism = regression.optimism() if terms else np.ones(count)
        levels = Levels(level, start, variance, prior)
        state = Filter(levels, Scatter(noise, ratio, typical, optimism), Pauses(lulls, hazards, count))
        effect = regression.effect()[: sales.periods]
        errors = state.run(sales, np.exp(effect))

        scatter, hazards = state.scatter, state.pauses.learnt()
        ratio, ratio_variance = _pooled_ratios(scatter, sales)
        prior = levels.learnt_prior(default)
        if step < SETTLED or not remaining:
            break
        if terms:
            regression.improve(errors.misses, level.persistence)
        step = np.sqrt(np.mean((regression.effect()[: sales.periods] - effect) ** 2))

    levels.prior, scatter.usual, state.pauses.hazards = prior, ratio, hazards
    levels.weigh()
    return Learnt(state, regression, errors, ratio_variance)


def _pooled_ratios(scatter: Scatter, sales: Sales) -> tuple[Floats, Floats]:
    """Each series' ratio of variance to mean, drawn towards that of siblings as busy; and the variance of its log."""
    busyness = np.log1p(scatter.typical)
    expected = (scatter.part.power - 1) * busyness
    # The log of a mean of n squares is low by about 1 / n, and has a variance of about 2 / n.
    logs = np.log((scatter.total + 0.1 * scatter.usual) / (scatter.count + 0.1)) + 1 / (scatter.count + 1)
    ratio, variance = np.empty((2, len(logs)))
    for kind in (sales.are_counts, ~sales.are_counts):  # counts and weights have no unit in common
        if kind.any():
            busy = Grouping.of_numbers(np.where(kind, busyness - busyness.max(), np.nan))
            hierarchy = pooled(logs - expected, kind * scatter.count / 2, [*sales.groupings, busy], scatter.part.own_sd)
            ratio[kind] = np.exp(expected + hierarchy.values[:, 0])[kind]
            variance[kind] = hierarchy.covariance()[kind, 0, 0]
    return ratio, variance
