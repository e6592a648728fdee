"""What is believed about each series' level, noise and lull, and how one period's sales change that.

Variances of levels are relative: they are divided by the level's square. Arrays end in an axis of series.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import softmax

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.templates.demand.dynamics import Level, Lulls, Noise

TINY = 1e-12
TEMPERING = 0.7  # of the evidence on a pace, as errors are never quite independent
PACE_CONVICTION = 3.0  # the default prior over paces weighs as much as this many series
USUAL_NOISE_PERIODS = 10.0  # a series' usual noise weighs as much as this many recent errors
OWN_ENDS, TABLE_ENDS = 3.0, 3.0  # lulls that must be due to end before a series', or the table's, record counts half
STEADY_FROM = 5.0  # the mean from which a series can be seen to vary less than a Poisson
IN_LULL_AT_FIRST = 0.1
RUN_EDGES = np.array([1.5, 2.5, 4.5, 8.5, 16.5, 32.5, 64.5])  # lulls of lengths between these end alike


class Levels:
    """A Kalman filter for each pace, on two states: the level `now`, and the `lasting` one that it returns to."""

    def __init__(self, part: Level, start: Floats, variance: Floats, prior: Floats) -> None:
        self.part, self.prior = part, prior
        self.drift, self.swing = (x.reshape(-1, 1) ** 2.0 for x in np.meshgrid(part.drifts, part.swings))
        each = np.ones((len(self.drift), 1))
        self.now, self.lasting = each * start, each * start
        self.now_variance, self.covariance, self.lasting_variance = (each * variance for _ in range(3))
        self.evidence = np.zeros(self.now.shape)
        self.weigh()

    def weigh(self) -> None:
        weights = np.exp(self.evidence) * self.prior[:, None]
        self.weights = weights / weights.sum(axis=0)

    def mean(self, values: Floats) -> Floats:
        """Over the paces."""
        return np.einsum("ps,ps->s", self.weights, values)

    def forecast(self) -> tuple[Floats, Floats]:
        """The level, and its variance within and between paces."""
        level = self.mean(self.now)
        return level, self.mean(self.now_variance + (self.now / level - 1) ** 2)

    def score(self, value: Floats, shape: Floats, weight: Floats, seen: Mask) -> None:
        """Judge each pace by the negative binomial likelihood of its level. `shape` is over the period's effects."""
        total = self.now + shape
        fit = value * np.log(self.now / total) - shape * np.log(total)
        self.evidence *= 1 - seen / self.part.memory
        self.evidence += TEMPERING * weight * (fit - fit.max(axis=0))
        self.evidence -= self.evidence.max(axis=0)

    def update(self, value: Floats, noise: Floats, trust: Floats, information: Floats) -> tuple[Floats, Floats]:
        """Move towards `value`. Returns the mean gains of the two states."""
        precision = 1 / (self.now_variance + noise)
        gain, lasting_gain = self.now_variance * precision, self.covariance * precision
        error = trust * (value / self.now - 1)
        self.now *= 1 + gain * error
        self.lasting *= 1 + lasting_gain * error
        self.lasting_variance -= information * lasting_gain * self.covariance
        kept = 1 - information * gain
        self.covariance *= kept
        self.now_variance *= kept
        return information * self.mean(gain), information * self.mean(lasting_gain)

    def step(self, series: Mask, level: Floats, variance: Floats) -> None:
        """Start these series afresh."""
        self.now[:, series] = self.lasting[:, series] = level[series]
        for matrix in (self.now_variance, self.covariance, self.lasting_variance):
            matrix[:, series] = variance[series]

    def advance(self, scale: Floats) -> None:
        """One period on. `scale` is the variance of which drifts and swings are multiples."""
        kept = self.part.persistence
        self.now = np.maximum(kept * self.now + (1 - kept) * self.lasting, TINY)
        covariance = kept * self.covariance + (1 - kept) * self.lasting_variance
        self.now_variance = kept * (kept * self.now_variance + (1 - kept) * self.covariance) + (1 - kept) * covariance
        drift = self.drift * scale
        self.now_variance += drift + self.swing * scale
        self.covariance = covariance + drift
        self.lasting_variance += drift
        self.weigh()

    def learnt_prior(self, default: Floats) -> Floats:
        """The prior over paces that best explains all series, by expectation-maximisation."""
        prior, likelihood = self.prior, np.exp(self.evidence)
        for _ in range(10):
            prior = prior * (likelihood @ (1 / (prior @ likelihood))) + PACE_CONVICTION * default
            prior /= prior.sum()
        return prior


def default_prior(part: Level) -> Floats:
    """Over paces. Slower ones are a little more likely."""
    drift, swing = (x.ravel() for x in np.meshgrid(part.drifts, part.swings))
    return softmax(-drift - swing / 2)


class Scatter:
    """Each series' ratio of variance to mean, at its `typical` mean: the `usual` one, revised by recent errors.

    Squared errors are multiplied by `optimism`, as the effects were fitted to them.
    """

    def __init__(self, part: Noise, usual: Floats, typical: Floats, optimism: Floats) -> None:
        self.part, self.usual, self.typical, self.optimism = part, usual, typical, optimism
        self.recent, self.recent_count, self.total, self.count = np.zeros((4, len(usual)))

    @property
    def ratio(self) -> Floats:
        return (self.recent + USUAL_NOISE_PERIODS * self.usual) / (self.recent_count + USUAL_NOISE_PERIODS)

    def update(self, square: Floats, weight: Floats, seen: Mask) -> None:
        """`square` is a squared error over its expected value."""
        measured, fading = weight * square * self.optimism * self.ratio, 1 - seen / self.part.memory
        self.recent, self.recent_count = fading * self.recent + measured, fading * self.recent_count + weight
        self.total, self.count = self.total + measured, self.count + weight


def noise_variance(mean: Any, ratio: Any, typical: Floats, power: float) -> Any:
    """Relative to the mean's square, for arrays or nodes."""
    excess = np.maximum(ratio - 1, 0) * (mean / typical) ** (power - 1)
    return np.maximum(np.minimum(ratio, 1) + excess, 1 / (1 + (mean / STEADY_FROM) ** 2)) / mean


@dataclass
class Hazards:
    """The chance that a lull starts, and the multiples of the prior chance with which lulls of each length end."""

    start: float
    endings: Floats


class Pauses:
    """The chance that each series is in a lull, and how long that has lasted."""

    def __init__(self, part: Lulls, hazards: Hazards, count: int) -> None:
        self.part, self.hazards = part, hazards
        self.chance, self.length = np.full(count, IN_LULL_AT_FIRST), np.ones(count)
        self.has_sold = np.zeros(count, dtype=bool)
        self.starts, self.active, self.ends, self.expected_ends = np.zeros((4, count))
        self.table_ends, self.table_expected = np.zeros((2, len(RUN_EDGES) + 1))

    @property
    def start(self) -> Floats:
        return (np.maximum(self.starts, 0) + 1) / (self.active + 1 / self.hazards.start)

    def usual_end(self, length: Floats) -> Floats:
        return self.part.end / length * self.hazards.endings[np.searchsorted(RUN_EDGES, length)]

    def end(self, length: Floats) -> Floats:
        return np.minimum(self.usual_end(length) * (self.ends + OWN_ENDS) / (self.expected_ends + OWN_ENDS), 0.95)

    def forecast(self) -> Floats:
        """The chance of a lull in the next period."""
        return self.chance * (1 - self.end(self.length)) + (1 - self.chance) * self.start

    def update(self, seen: Mask, sold: Mask, zero_chance: Floats) -> Floats:
        """Returns the chance that the series was selling in this period."""
        before, end, start = self.chance, self.end(self.length), self.start
        stays, begins = before * (1 - end), (1 - before) * start
        selling = np.where(sold, 1.0, zero_chance)
        total = (stays + begins) * ~sold + (1 - stays - begins) * selling
        stays, begins, woke = stays * ~sold / total, begins * ~sold / total, before * end * selling / total

        counted = seen & self.has_sold  # the zeros before a launch are no lull
        self.starts += counted * (stays + begins + woke - before)
        self.active += counted * (1 - before)
        self.ends += counted * woke
        self.expected_ends += counted * before * self.usual_end(self.length)
        classes = np.searchsorted(RUN_EDGES, self.length)
        self.table_ends += np.bincount(classes, counted * woke, len(self.table_ends))
        self.table_expected += np.bincount(
            classes, counted * before * self.part.end / self.length, len(self.table_ends)
        )

        self.length = np.where(seen, 1 + self.length * stays / (stays + begins + TINY), self.length)
        self.chance = np.where(seen, np.minimum(stays + begins, 1 - TINY), before)
        self.has_sold |= sold
        return seen * (1 - self.chance)

    def learnt(self) -> Hazards:
        start = (max(self.starts.sum(), 0) + 1) / (self.active.sum() + 1 / self.part.start)
        return Hazards(min(start, 0.95), (self.table_ends + TABLE_ENDS) / (self.table_expected + TABLE_ENDS))
