"""How much series drift, differ by weekday and move together: measured from the table, for use as priors.

Products of residuals at different lags, or of different series, are free of counting noise. Each measured
variance is blended with a typical value according to its own precision, so a short history gets the
typical one. As latents, these scales would make funnels that are ten times slower to sample.
"""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Array, quietly


@dataclass(frozen=True)
class Scales:
    """Standard deviations on the log scale. Drifts are per period."""

    season: float  # of the pattern that all series share
    own_season: float
    drift: float  # of the level that all series share
    own_drift: float
    shock: float


def typical(days_per_period: float) -> Scales:
    root = np.sqrt(days_per_period)
    return Scales(0.25 if days_per_period < 7 else 0.12, 0.08, 0.008 * root, 0.018 * root, 0.12 / days_per_period**0.2)


def _blended(variance: float, error: float, usual: float) -> float:
    """The posterior median of an sd with a lognormal prior, given an estimate of its square."""
    if not (np.isfinite(variance) and error > 0):
        return usual
    scores = np.linspace(-3.5, 3.5, 141)
    grid = usual * np.exp(0.7 * scores)
    # An estimate's error grows with the variance that it measures.
    spread = error**2 + (0.15 * grid**2) ** 2
    logs = -(scores**2 + (grid**2 - variance) ** 2 / spread + np.log(spread)) / 2
    weights = np.exp(logs - logs.max())
    return float(np.exp(weights @ np.log(grid) / weights.sum()))


def _slopes(residuals: Array, weights: Array, season: int) -> tuple[Array, Array]:
    """Per column, the variances of drift and of a seasonal pattern, from how products fall with the lag."""
    lags = np.arange(1, min(2 * len(residuals) // 3, max(24, 8 * season)) + 1)
    pairs = np.array([np.sum(weights[lag:] * weights[:-lag], axis=0) for lag in lags])
    products = np.array([np.sum((weights * residuals)[lag:] * (weights * residuals)[:-lag], axis=0) for lag in lags])
    design = np.column_stack([np.ones(len(lags)), -lags / 2, (lags % season == 0) * (1 < season <= len(lags))])
    normal = np.einsum("lj,la,lb->jab", pairs, design, design)
    estimates = np.einsum("jab,jb->ja", np.linalg.pinv(normal), products.T @ design)
    noise = np.sum(weights * residuals**2, axis=0) / np.sum(weights, axis=0)
    return estimates[:, 1:], np.diagonal(np.linalg.pinv(normal), axis1=1, axis2=2)[:, 1:] * noise[:, None] ** 2


def _pooled(estimates: Array, variances: Array, usual: float) -> float:
    usable = np.isfinite(estimates) & (variances > 0)
    if not usable.any():
        return usual
    # No single series, however clean, speaks for all: each has its own true value.
    weights = 1 / (variances[usable] + (2 * usual**2) ** 2)
    return _blended(weights @ estimates[usable] / weights.sum(), weights.sum() ** -0.5, usual)


@quietly
def measured(sales: Array, phase: Array, season: int, usual: Scales) -> Scales:
    """`sales` is periods x series with NaN for gaps, and `phase` each period's place in the season."""
    seen, mean = ~np.isnan(sales), np.nansum(sales, axis=0) / np.sum(~np.isnan(sales), axis=0)
    active = (mean > 0) & (np.sum(sales > 0, axis=0) > 1)
    if len(sales) < 6 or not active.any():
        return usual
    seen, ratios = seen[:, active], np.nan_to_num(sales[:, active] / mean[active])
    precision = seen / (0.05 + np.sum(seen * (ratios - 1) ** 2, axis=0) / seen.sum(axis=0))
    total = precision.sum(axis=1)
    common, is_open = np.sum(precision * ratios, axis=1) / total, total > 0
    common = np.where(is_open, np.maximum(common, 0.2), 1.0)
    residuals = np.minimum(ratios / common[:, None], 30) - 1
    own, own_errors = _slopes(residuals, 1.0 * seen, season) if active.sum() > 1 else (np.full((1, 2), np.nan),) * 2

    logs = np.log(common)
    counts = np.maximum(np.bincount(phase, is_open), 1)
    pattern = np.bincount(phase, logs) / counts
    rest = (logs - pattern[phase]) * is_open
    steps = np.abs(np.diff(rest[is_open]))
    jitter = (
        (np.median(steps) / 0.6745) ** 2 / 2 * is_open.sum() / max(is_open.sum() - len(pattern), 1)
        if steps.size
        else np.nan
    )
    noise = np.sum(precision**2 * residuals**2) / np.sum(total**2) * active.sum() / max(active.sum() - 1, 1e-9)
    shared, shared_errors = _slopes(rest[:, None], 1.0 * is_open[:, None], 1)
    repeats, length = np.median(counts), is_open.sum()
    return Scales(
        season=_blended(np.var(pattern) - jitter / repeats, (np.var(pattern) + jitter) / len(pattern), usual.season)
        if repeats >= 2
        else usual.season,
        own_season=_pooled(own[:, 1], own_errors[:, 1], usual.own_season),
        drift=_pooled(shared[:, 0], shared_errors[:, 0], usual.drift),
        own_drift=_pooled(own[:, 0], own_errors[:, 0], usual.own_drift),
        shock=_blended(jitter - noise, 2.5 * jitter / np.sqrt(length), usual.shock)
        if active.sum() > 1
        else usual.shock / 2,
    )
