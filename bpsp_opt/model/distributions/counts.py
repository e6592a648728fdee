"""Distributions of counts. Their `log_survival` is asked only about counts of one or more."""

from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval
from scipy import special as sc

from bpsp_opt.arrays import Array, ranges
from bpsp_opt.model import special
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.distributions.count_quantiles import count_quantile
from bpsp_opt.model.graph import Batched, Constant, Elementwise, Gather, Op, elementwise, folded, pad
from bpsp_opt.model.pooling import Cells
from bpsp_opt.model.special import TINY, gammaln, log_chances, xlogy
from bpsp_opt.model.supports import BINARY, COUNTS, NON_NEGATIVE, POSITIVE, PROBABILITY


def _log_factorials(cells: Cells) -> Op:
    return Constant(-sc.gammaln(cells.values + 1).sum())


def _log_mean(mean: Op) -> Op:
    if isinstance(mean, Elementwise) and mean.function == "exp":
        return mean.args[0]
    return elementwise("log", elementwise("add", mean, TINY))


def _fused(function: Any, ndim: int, ops: list[Op], *values: Array) -> Array:
    padded = (pad(v[0] if isinstance(op, Constant) else v, op, ndim) for v, op in zip(values, ops))
    return special.per_draw_sum(function, *padded)


def _unsummed(function: Any, count: int, *values: Array) -> Array:
    return function(*values[:count], [False] * (len(values) - count), *values[count:], summed=np.multiply)[0]


class _Fused(Batched):
    """One number per draw, from a function of statistics and parameters that also gives its partial derivatives."""

    def __init__(self, function: Any, statistics: list[Array], *ops: Op) -> None:
        super().__init__(partial(_fused, partial(function, *statistics), statistics[0].ndim, list(ops)), (), *ops)
        self._by_entry = Elementwise(partial(_unsummed, function, len(statistics)), *map(Constant, statistics), *ops)

    @property
    def by_entry(self) -> Op:
        return self._by_entry


def _fused_term(function: Any, statistics: list[Array], *ops: Op) -> Op:
    return folded(_Fused(function, statistics, *ops))


def _weighted_sum(values: Array, weights: Array) -> Array:
    if values.shape[-weights.ndim :] != weights.shape:
        values = np.broadcast_to(values, np.broadcast_shapes(values.shape, weights.shape))
    return np.einsum("ij,j->i", values.reshape(-1, weights.size), weights.ravel())


def poisson_terms(
    count: Array, total: Array, needed: list[bool], log_mean: Array, summed: Any = _weighted_sum
) -> tuple[Array, list[Array]]:
    mean = np.exp(log_mean)
    value = summed(log_mean, total) - summed(mean, count)
    return value, [total - count * mean if needed[0] else None]


def negative_binomial_terms(
    count: Array, total: Array, needed: list[bool], log_mean: Array, dispersion: Array, summed: Any = _weighted_sum
) -> tuple[Array, list[Array]]:
    """The part of the log likelihood that involves the mean."""
    odds = np.exp(log_mean) * (1 / dispersion)
    log_scale = np.log1p(odds)
    weight = total + count * dispersion
    value = summed(log_mean, total) - summed(weight * log_scale, np.ones_like(count))
    if not any(needed):
        return value, [None, None]
    odds /= 1 + odds
    pull = weight * odds
    return value, [total - pull, pull / dispersion - count * log_scale if needed[1] else None]


def rising_terms(
    tally: Array, steps: Array, needed: list[bool], r: Array, summed: Any = _weighted_sum
) -> tuple[Array, list[Array]]:
    """The sum of tally x log(1 + steps / r)."""
    ratio = steps / r
    return summed(np.log1p(ratio), tally), [-tally * ratio / (r + steps) if needed[0] else None]


def _log_rising(r: Array, k: Array) -> Array:
    return special.log_rising(r, k)


def _capped(dispersion: Array, mean: Array) -> Array:
    """Beyond this the counts are a Poisson's, and dispersion / (mean + dispersion) would round to 1."""
    most = 1e8 * (1 + getval(mean))
    return dispersion if np.all(dispersion < most) else anp.minimum(dispersion, most)


class Poisson(Distribution):
    """Counts whose variance equals their mean.

    Parameters
    ----------
    mean : array or Node
        Zero or more.

    Examples
    --------
    >>> model = bp.Model()
    >>> demand = model.predict("demand", bp.Poisson(12))
    >>> round(model.prior().scenarios(1000)["demand"].mean())
    12
    """

    support = COUNTS
    domains = {"mean": NON_NEGATIVE}

    def __init__(self, mean: Any) -> None:
        super().__init__(mean)

    def log_density(self, x: Array, mean: Array) -> Array:
        return xlogy(x, mean) - mean - gammaln(x + 1)

    def quantile(self, u: Array, mean: Array) -> Array:
        return count_quantile(u, 0.0, mean, -mean, sc.pdtr, mean)

    def log_survival(self, x: Array, mean: Array) -> Array:
        return special.log_gammainc(x, mean)

    def log_cdf(self, x: Array, mean: Array) -> Array:
        return special.log_gammaincc(x + 1, mean)

    def likelihood(self, cells: Cells) -> list[Op]:
        groups = cells.pool(_log_mean(self.parameters[0]))
        statistics = [groups.sum(), groups.sum(cells.values)]
        return [_fused_term(poisson_terms, statistics, *groups.ops), _log_factorials(cells)]


class NegativeBinomial(Distribution):
    """Counts that vary more than a Poisson. Their variance is mean + mean^2 / dispersion.

    Parameters
    ----------
    mean : array or Node
        Zero or more.
    dispersion : array or Node
        Above zero. The larger it is, the nearer the counts are to a Poisson.

    Examples
    --------
    >>> model = bp.Model()
    >>> demand = model.predict("demand", bp.NegativeBinomial(12, 6))
    >>> round(model.prior().scenarios(1000)["demand"].std())
    6
    """

    support = COUNTS
    domains = {"mean": NON_NEGATIVE, "dispersion": POSITIVE}

    def __init__(self, mean: Any, dispersion: Any) -> None:
        super().__init__(mean, dispersion)

    def log_density(self, x: Array, mean: Array, dispersion: Array) -> Array:
        coefficient = special.log_rising(dispersion, x) - gammaln(x + 1)
        return coefficient + xlogy(x, mean) - (x + dispersion) * anp.log1p(mean / dispersion)

    def log_zero(self, mean: Array, dispersion: Array) -> Array:
        return -dispersion * anp.log1p(mean / dispersion)

    def quantile(self, u: Array, mean: Array, dispersion: Array) -> Array:
        share, log_p0 = mean / (mean + dispersion), self.log_zero(mean, dispersion)
        return count_quantile(u, share, (dispersion - 1) * share, log_p0, self._cdf, mean, dispersion)

    @staticmethod
    def _cdf(k: Array, mean: Array, dispersion: Array) -> Array:
        dispersion = _capped(dispersion, mean)
        return sc.betainc(dispersion, k + 1, dispersion / (mean + dispersion))

    def log_survival(self, x: Array, mean: Array, dispersion: Array) -> Array:
        dispersion = _capped(dispersion, mean)
        return special.log_betainc(x, dispersion, mean / (mean + dispersion))

    def log_cdf(self, x: Array, mean: Array, dispersion: Array) -> Array:
        dispersion = _capped(dispersion, mean)
        return special.log_betainc(dispersion, x + 1, dispersion / (mean + dispersion))

    def likelihood(self, cells: Cells) -> list[Op]:
        mean, dispersion = self.parameters
        groups = cells.pool(_log_mean(mean), dispersion)
        kernel = _fused_term(negative_binomial_terms, [groups.sum(), groups.sum(cells.values)], *groups.ops)
        return [kernel, self._coefficients(cells), _log_factorials(cells)]

    def _coefficients(self, cells: Cells) -> Op:
        """The sum of log(Gamma(r + y) / Gamma(r) / r^y): of plain logs where counts are small."""
        pairs = cells.pool(self.parameters[1], cells.data)
        groups = cells.pool(self.parameters[1])
        largest = np.zeros(int(np.prod(groups.shape)))
        np.maximum.at(largest, groups.member, cells.values)
        if len(groups.shape) > 1 or not 0 < largest.sum() <= 4 * np.prod(pairs.shape):
            return elementwise("multiply", pairs.sum(), elementwise(_log_rising, *pairs.ops))
        lengths = largest.astype(int)
        starts = np.cumsum(lengths) - lengths
        slots = int(lengths.sum())
        first, past = starts[groups.member], starts[groups.member] + cells.values.astype(int)
        # Slot k of a group counts its cells with y > k.
        tally = np.cumsum(np.bincount(first, minlength=slots + 1) - np.bincount(past, minlength=slots + 1))
        owner = np.repeat(np.arange(len(lengths)), lengths)
        r = folded(Gather(groups.ops[0], owner)) if groups.ops[0].size > 1 else groups.ops[0]
        return _fused_term(rising_terms, [tally[:-1] * 1.0, ranges(0 * lengths, lengths) * 1.0], r)


def _pooled_binomial(p: Array, successes: Array, failures: Array) -> Array:
    return log_chances(successes, p) + log_chances(failures, 1 - p)


def _pooled_logistic(score: Array, successes: Array, failures: Array) -> Array:
    return (successes + failures) * special.log_expit(score) - failures * score


class Binomial(Distribution):
    """The number of successes in `n` independent trials.

    Parameters
    ----------
    n : array or Node
        The number of trials, which may be a predicted count.
    p : array or Node
        The probability of a success, from 0 to 1.

    Examples
    --------
    >>> model = bp.Model()
    >>> shows = model.predict("shows", bp.Binomial(50, 0.9))
    >>> round(model.prior().scenarios(1000)["shows"].mean())
    45
    """

    support = COUNTS
    domains = {"n": COUNTS, "p": PROBABILITY}

    def __init__(self, n: Any, p: Any) -> None:
        super().__init__(n, p)

    def log_density(self, x: Array, n: Array, p: Array) -> Array:
        return gammaln(n + 1) - gammaln(x + 1) - gammaln(n - x + 1) + _pooled_binomial(p, x, n - x)

    def quantile(self, u: Array, n: Array, p: Array) -> Array:
        rarer = np.minimum(p, 1 - p)  # counting the rarer kind keeps the odds at most 1
        odds = rarer / (1 - rarer)
        level = np.where(p > 0.5, 1 - u, u)
        found = count_quantile(level, -odds, (n + 1) * odds, n * np.log1p(-rarer), self._cdf, n, rarer)
        return np.where(p > 0.5, n - np.minimum(found, n), np.minimum(found, n))

    @staticmethod
    def _cdf(k: Array, n: Array, p: Array) -> Array:
        return np.where(k >= n, 1.0, sc.betainc(np.maximum(n - k, 1), k + 1, 1 - p))

    def log_survival(self, x: Array, n: Array, p: Array) -> Array:
        return special.where(x > n, special.IMPOSSIBLE, special.log_betainc(x, anp.maximum(n - x + 1, 1), p))

    def log_cdf(self, x: Array, n: Array, p: Array) -> Array:
        return special.where(x >= n, 0.0, special.log_betainc(anp.maximum(n - x, 1), x + 1, 1 - p))

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
        n = self.parameters[0]
        return ~COUNTS.contains(x) | (x > getattr(n, "value", np.inf)), "a whole number from 0 to its n"

    def likelihood(self, cells: Cells) -> list[Op]:
        n, p = self.parameters
        if not isinstance(n, Constant):
            return super().likelihood(cells)
        trials, hits = np.broadcast_to(n.value, cells.shape).ravel()[cells.index], cells.values
        logistic = isinstance(p, Elementwise) and p.function == "expit"
        groups = cells.pool(p.args[0] if logistic else p)
        statistics = groups.sum(hits), groups.sum(trials - hits)
        kernel = elementwise(_pooled_logistic if logistic else _pooled_binomial, *groups.ops, *statistics)
        return [kernel, Constant(-np.sum(np.log(trials + 1) + sc.betaln(hits + 1, trials - hits + 1)))]


class Bernoulli(Binomial):
    """A value of 1 with the probability `p`, and otherwise 0.

    Parameters
    ----------
    p : array or Node
        From 0 to 1.

    Examples
    --------
    >>> model = bp.Model()
    >>> late = model.predict("late", bp.Bernoulli(0.3))
    >>> print(model.prior().scenarios(1000)["late"].mean().round(1))
    0.3
    """

    support = BINARY

    def __init__(self, p: Any) -> None:
        super().__init__(1, p)

    def impossible(self, x: Array, censored: Array) -> tuple[Array, str]:
        return ~BINARY.contains(x), BINARY.description
