"""One pass through the history, period by period and all series at once.

Each value has four accounts: an ordinary sale, a lull, an outlier, or a second value at a new level. The
trackers learn from it as far as it was ordinary.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincc, gammaln

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.templates.demand.regression import Misses
from bpsp_opt.templates.demand.trackers import TINY, K, Levels, Pauses, Scatter, noise_variance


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


def _beyond(least: Floats, variance: Floats) -> tuple[Floats, Floats, Floats]:
    """The chance that a gamma of mean 1 is at least `least`, and then its mean and its variance."""
    shape = 1 / variance
    chance = gammaincc(shape, shape * least)
    excess = np.exp(shape * np.log(shape * least) - shape * least - gammaln(shape + 1)) / chance
    mean = np.where(chance > TINY, 1 + excess, least)
    spread = np.where(chance > TINY, variance + excess * (least + variance - mean), 0)
    return chance, mean, np.clip(spread, 0, variance)


class Filter:
    def __init__(self, levels: Levels, scatter: Scatter, pauses: Pauses) -> None:
        self.levels, self.scatter, self.pauses = levels, scatter, pauses
        # The level that a surprising value suggests, and the chance that the next value confirms it.
        self.rival, self.doubt = levels.now[0].copy(), np.zeros(len(scatter.usual))

    def noise(self, mean: Floats) -> Floats:
        return noise_variance(mean, self.scatter.ratio, self.scatter.typical, self.scatter.part.power)

    def scale(self, level: Floats) -> Floats:
        """The variance of which drifts and swings are multiples. A slow series' noise would be too large for that."""
        return 1 / (1 / self.noise(level) + K["cap"])

    def run(self, values: Floats, censored: Mask, factors: Floats, off_season: Mask) -> Errors:
        found = np.empty((7, *values.shape))
        for t, row in enumerate(values):
            found[:, t] = self.observe(row, censored[t], factors[t])
            self.pauses.chance[off_season[t]] = 0  # a new season starts afresh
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
            least = (value[censored] - 0.5).clip(TINY) / mean[censored]
            likelihood[censored], ratio, spread = _beyond(least, variance[censored])
            value[censored], wild[censored] = ratio * mean[censored], 1 / (1 + least)
            unknown[censored] = spread / variance[censored]

        lull = self.pauses.forecast()
        selling = self.pauses.update(seen, sold, likelihood + TINY)
        ordinary, stepped = self._accounts(value, factor, noise, likelihood, wild, sold)
        trust = selling * ordinary
        error = value / mean - 1
        square = error**2 / variance

        self.levels.score(value / factor, shape / factor, trust * factor, seen)
        gains = self.levels.update(value / factor, noise, trust, trust * (1 - unknown))
        # A skewed error says less about the variance, and an outlier counts only as a large error.
        counted = ordinary * (square + unknown) + (1 - ordinary) * np.minimum(square, K["nclip"])
        self.scatter.update(counted, selling * ~stepped / (1 + K["kurt"] * variance), seen)
        self._consider_steps(value / factor, level, factor, sold * (1 - ordinary), stepped, seen)
        self.levels.advance(self.scale(level) * self.pauses.has_sold)

        # For the effects, a doubtful error is taken on the log scale, and counts less the larger it is.
        reach = 1 + 3 * np.sqrt(variance)
        tamed = reach * np.log1p(error / reach)
        weight = ordinary + (1 - ordinary) * ~stepped * np.minimum(1, 4 * variance / (tamed**2 + TINY)) / 4
        known = np.maximum(1 - unknown, 0.05)
        relative = (ordinary * error + (1 - ordinary) * tamed) / known
        return mean, variance, lull, relative, selling * weight * known / variance, *(np.maximum(g, stepped) for g in gains)

    def _accounts(
        self, value: Floats, factor: Floats, noise: Floats, likelihood: Floats, wild: Floats, sold: Mask
    ) -> tuple[Floats, Mask]:
        """The chance that each value was ordinary, and where it more likely confirms a step."""
        ordinary, step = (1 - self.doubt) * likelihood + 1e-300, np.zeros(len(value))
        if (doubtful := sold & (self.doubt > 1e-3)).any():
            mean = self.rival * factor
            shape = dispersion(mean, 2.5 * self.noise(mean))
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
