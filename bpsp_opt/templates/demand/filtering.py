"""One pass through the history, period by period and all series at once.

Each value has four accounts, as in Harrison and Stevens' multi-process model: an ordinary sale, a lull, an outlier,
or a second value at a new level. The trackers learn from it as far as it was ordinary.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc, gammaln

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.templates.demand.regression import Misses
from bpsp_opt.templates.demand.sales import Sales
from bpsp_opt.templates.demand.trackers import TINY, Levels, Pauses, Scatter, noise_variance

LARGEST_SCALE = 0.5  # of drifts and swings, as a relative variance
OUTLIER_SQUARE = 9.0  # an outlier raises the noise as an error of three sds would
KURTOSIS = 1.5  # half the excess kurtosis per unit of relative variance: between a Poisson's and a gamma's


@dataclass
class Errors:
    """The one-step forecasts of a pass, and what they missed by: periods x series."""

    mean: Floats
    variance: Floats  # relative to the mean's square
    lull: Floats  # the chance of one
    misses: Misses


def dispersion(mean: Floats, variance: Floats) -> Floats:
    """Of the negative binomial with this relative variance; of nearly a Poisson, if that is too small for one."""
    return 1 / np.maximum(variance - 1 / mean, 0.01 / mean)


def _probability(value: Floats, mean: Floats, shape: Floats) -> Floats:
    coefficient = gammaln(value + shape) - gammaln(shape) - gammaln(value + 1)
    return np.exp(coefficient - value * np.log1p(shape / mean) - shape * np.log1p(mean / shape))


def _beyond(least: Floats, mean: Floats, shape: Floats) -> tuple[Floats, Floats, Floats]:
    """The chance that a negative binomial is at least `least`; then its mean, and the share of its variance left."""
    chance, variance = betainc(least, shape, mean / (mean + shape)), mean * (1 + mean / shape)
    excess = _probability(least, mean, shape) * least * (1 + mean / shape) / chance
    left = 1 + excess * (least - mean - excess + mean / shape) / variance
    return chance, np.where(chance > TINY, mean + excess, least), np.where(chance > TINY, left, 0).clip(0, 1)


def _for_effects(error: Floats, variance: Floats, ordinary: Floats, unknown: Floats) -> tuple[Floats, Floats]:
    """An error and its precision. A doubtful one is taken on the log scale, and counts less the larger it is."""
    reach = 1 + 3 * np.sqrt(variance)
    tamed = reach * np.log1p(error / reach)
    precision = ordinary / variance + (1 - ordinary) / np.maximum(4 * variance, tamed**2)
    known = np.maximum(1 - unknown, 0.05)
    return (ordinary * error + (1 - ordinary) * tamed) / known, precision * known


class Filter:
    """The three trackers, and the search for steps."""

    def __init__(self, levels: Levels, scatter: Scatter, pauses: Pauses) -> None:
        self.levels, self.scatter, self.pauses = levels, scatter, pauses
        # The level that a surprising value suggests, and the chance that the next value confirms it.
        self.rival, self.doubt = levels.now[0].copy(), np.zeros(len(scatter.usual))
        # Before its first sale a level is vague, so a zero is judged by what the series went on to sell.
        typical = scatter.typical
        self.early_zero = _probability(0 * typical, typical, dispersion(typical, self.noise(typical)))

    def noise(self, mean: Floats) -> Floats:
        return noise_variance(mean, self.scatter.ratio, self.scatter.typical, self.scatter.part.power)

    def scale(self, level: Floats) -> Floats:
        """The variance of which drifts and swings are multiples. A slow series' noise would be too large for that."""
        return 1 / (1 / self.noise(level) + 1 / LARGEST_SCALE)

    def run(self, sales: Sales, factors: Floats) -> Errors:
        found = np.empty((7, *sales.values.shape))
        for t, row in enumerate(sales.values):
            found[:, t] = self.observe(row, sales.censored[t], factors[t])
        return Errors(found[0], found[1], found[2], Misses(*found[3:]))

    def observe(self, row: Floats, censored: Mask, factor: Floats) -> tuple[Floats, ...]:
        seen, sold = ~np.isnan(row), row > 0
        level, uncertainty = self.levels.forecast()
        mean = level * factor
        value, noise = np.where(seen, row, mean), self.noise(mean)
        variance = noise + uncertainty
        shape = dispersion(mean, variance)
        likelihood = _probability(value, mean, shape)
        wild = (mean + 1) / (mean + value + 1) ** 2  # a density with no scale but the mean
        unknown = np.zeros(len(row))  # the share of the variance that a stock-out leaves open
        if censored.any():
            wild[censored] = (mean / (mean + value))[censored]
            beyond = _beyond(value[censored], mean[censored], shape[censored])
            likelihood[censored], value[censored], unknown[censored] = beyond

        lull = self.pauses.forecast()
        selling = self.pauses.update(seen, sold, np.where(self.pauses.has_sold, likelihood, self.early_zero) + TINY)
        ordinary, stepped = self._accounts(value, factor, noise, likelihood, wild, sold)
        trust = selling * ordinary
        error = value / mean - 1
        square = error**2 / variance

        self.levels.score(value / factor, shape / factor, trust * factor, seen)
        gains = self.levels.update(value / factor, noise, trust, trust * (1 - unknown))
        # A skewed error says less about the variance, and an outlier counts only as a large error.
        counted = ordinary * (square + unknown) + (1 - ordinary) * np.minimum(square, OUTLIER_SQUARE)
        self.scatter.update(counted, selling * ~stepped / (1 + KURTOSIS * variance), seen)
        self._consider_steps(value / factor, level, factor, sold * (1 - ordinary), stepped, seen)
        self.levels.advance(self.scale(level) * self.pauses.has_sold)

        relative, weight = _for_effects(error, variance, ordinary, unknown)
        return mean, variance, lull, relative, selling * ~stepped * weight, *(np.maximum(g, stepped) for g in gains)

    def _accounts(
        self, value: Floats, factor: Floats, noise: Floats, likelihood: Floats, wild: Floats, sold: Mask
    ) -> tuple[Floats, Mask]:
        """The chance that each value was ordinary, and where it more likely confirms a step."""
        ordinary, step = (1 - self.doubt) * likelihood + 1e-300, np.zeros(len(value))
        if (doubtful := sold & (self.doubt > 1e-3)).any():
            mean = self.rival * factor
            shape = dispersion(mean, 2.5 * self.noise(mean))  # two values' noise, and a little drift
            step[doubtful] = self.doubt[doubtful] * _probability(value[doubtful], mean[doubtful], shape[doubtful])
        total = ordinary + step + self.scatter.part.outliers * wild * sold
        return np.where(sold, ordinary / total, 1.0), step > total / 2

    def _consider_steps(
        self, value: Floats, level: Floats, factor: Floats, surprise: Floats, stepped: Mask, seen: Mask
    ) -> None:
        """After a step the old level is the rival, so that a short burst can be undone at once."""
        if stepped.any():
            new = (value + self.rival) / 2
            self.levels.step(stepped, new, self.noise(new * factor) / 2)
        doubt, lingering = self.levels.part.steps * surprise, self.doubt * (1 - 0.5 * seen)
        self.rival = np.where(stepped, level, np.where(doubt > lingering, value, self.rival))
        self.doubt = np.maximum(doubt, lingering)
