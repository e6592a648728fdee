"""From what was learnt to a `Model`: latents for today's state, and outcomes for the horizon."""

from typing import Any

import numpy as np

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.distributions.continuous import LogNormal, Normal
from bpsp_opt.model.distributions.counts import NegativeBinomial
from bpsp_opt.model.distributions.gammas import Gamma
from bpsp_opt.model.distributions.mixtures import ZeroInflated
from bpsp_opt.model.model import Model
from bpsp_opt.templates.demand import shared_drift, together
from bpsp_opt.templates.demand.breakdown import Split
from bpsp_opt.templates.demand.filtering import dispersion
from bpsp_opt.templates.demand.learning import Learnt
from bpsp_opt.templates.demand.outcomes import Selling, Sold
from bpsp_opt.templates.demand.sales import Sales
from bpsp_opt.templates.demand.starts import LARGEST_LOG_VARIANCE
from bpsp_opt.templates.demand.trackers import noise_variance

LEAST_NOISE_DOUBT, MOST_NOISE_DOUBT = 0.05, 0.5  # variances of the log of the noise, which moves with time
CHECKED_CELLS = 5000  # enough for a check to have power


def _log_variance(relative: Floats) -> Floats:
    return np.minimum(np.log1p(relative), LARGEST_LOG_VARIANCE)


class Forecast:
    """Each random factor on the mean has an expectation of 1."""

    def __init__(self, model: Model, sales: Sales, learnt: Learnt) -> None:
        self.model, self.sales, self.learnt = model, sales, learnt
        levels = learnt.filter.levels
        self.fading = np.array([levels.part.persistence**ahead for ahead in range(sales.horizon)])
        self.now, self.lasting = levels.mean(levels.now), levels.mean(levels.lasting)
        self.level = self.lasting + np.outer(self.fading, self.now - self.lasting)
        self.together, self.noise_together = together.measured(learnt.errors.misses, sales.groupings)
        self.expected = self.level * np.exp(learnt.regression.effect()[sales.periods :])

    def add_history(self) -> None:
        """Observe the latest sales under the forecasts made before each, so that `check` can test those.

        The joint density is p(sales) p(state | sales), and this is the first factor. No latent enters it.
        """
        sales, errors = self.sales, self.learnt.errors
        rows = slice(-max(1, min(sales.periods // 2, CHECKED_CELLS // len(sales.series))), None)
        mean, variance, values = errors.mean[rows], errors.variance[rows], sales.values[rows]
        is_outlier = (errors.misses.weight[rows] * variance < 0.01) & (values > 0)
        kinds: list[tuple[Mask, Distribution, Floats]] = [
            (sales.are_counts, NegativeBinomial(mean, dispersion(mean, variance)), values),
            (~sales.are_counts, Gamma(1 / variance, 1 / (variance * mean * sales.unit)), values * sales.unit),
        ]
        for name, (series, selling, amounts) in zip(("sales", "weighed_sales"), (k for k in kinds if k[0].any())):
            seen = np.where(series & ~is_outlier, amounts, np.nan)
            self.model.observe(name, ZeroInflated(selling, errors.lull[rows]), seen, censored=sales.censored[rows])

    def split(self) -> Split:
        sales, errors = self.sales, self.learnt.errors
        expected = np.vstack([errors.mean, self.expected]) * sales.unit
        selling = np.vstack([(1 - errors.lull) * ~np.isnan(sales.values), self._selling().chances()])
        return Split(sales.dates, sales.series, expected, self.learnt.regression, selling)

    def add_outcomes(self) -> None:
        model, sales, scatter = self.model, self.sales, self.learnt.filter.scatter
        effects, trend_variance, season_variance = self._effects()
        mean = self.expected * np.exp(self._level(trend_variance) + effects)

        log_variance = np.minimum(self.learnt.noise_variance + LEAST_NOISE_DOUBT, MOST_NOISE_DOUBT)
        prior = LogNormal(np.log(scatter.ratio) - log_variance / 2, np.sqrt(log_variance))
        ratio = model.predict("noise", prior, labels=sales.series)
        variance = noise_variance(mean, ratio, scatter.typical, scatter.part.power) + season_variance

        shared = self.noise_together.shared(model.predict, "shocks", sales.horizon)
        sold = model.predict("if_selling", Sold(mean, variance, shared, self.noise_together.own, sales.are_counts))
        demand = sold * sales.unit * model.predict("selling", self._selling())
        by_period = model.derive("demand_by_period", demand, labels=(range(1, sales.horizon + 1), sales.series))
        model.derive("demand_by_series", by_period.T)
        model.derive("demand", by_period.sum(axis=0))

    def _score(self, name: str, mean: Floats, sd: Floats, shared: Any, own: Floats) -> Any:
        """Name a normal unknown by series, and return its normal score.

        Its latents are independent standard normals, so that even a mean-field q holds how series err together.
        """
        score = shared + own * self.model.latent(f"own_{name}", Normal(0, 1), labels=self.sales.series)
        return (self.model.derive(name, mean + sd * score) - mean) / sd

    def _level(self, trend_variance: Floats) -> Any:
        """The log of the level over its expectation: from today's doubt, and the drifts and swings to come."""
        model, levels, kept = self.model, self.learnt.filter.levels, self.fading[:, None]
        now, lasting = levels.now / self.now - 1, levels.lasting / self.lasting - 1
        doubt = (
            kept**2 * levels.mean(levels.now_variance + now**2)
            + 2 * kept * (1 - kept) * levels.mean(levels.covariance + now * lasting)
            + (1 - kept) ** 2 * levels.mean(levels.lasting_variance + lasting**2)
        ) + np.maximum(trend_variance, 1e-16)
        sd = np.sqrt(_log_variance(doubt[0]))
        centre = np.log(self.now * self.sales.unit) - sd**2 / 2
        moves = self._moves()
        overall = np.sqrt(doubt).mean(axis=0) ** 2 + sum(np.sum(r.mean(axis=0) ** 2) * each for _, r, each in moves)
        joint = self.together.sharing(
            shared_drift.least_share(self.learnt.errors.misses, levels.part.persistence, self.fading, np.sqrt(overall))
        )
        shared = joint.shared(model.latent, "shared_level", 1)[0]
        change, variance = self._score("level", centre, sd, shared, joint.own) * np.sqrt(doubt), doubt
        for name, response, each in moves:
            shared = joint.shared(model.predict, f"shared_{name}", self.sales.horizon - 1)
            change = change + (response @ model.predict(name, Normal(shared, joint.own))) * np.sqrt(each)
            variance = variance + np.outer(np.sum(response**2, axis=1), each)
        return change * np.sqrt(_log_variance(variance) / variance) - _log_variance(variance) / 2

    def _moves(self) -> list[tuple[str, Floats, Floats]]:
        """The drifts and swings to come: each period's response to each later one, and their variances by series."""
        levels, horizon = self.learnt.filter.levels, self.sales.horizon
        lags, scale = np.arange(horizon)[:, None] - np.arange(1, horizon), self.learnt.filter.scale(self.now)
        kinds = ("drifts", levels.drift, 1.0), ("swings", levels.swing, levels.part.persistence)
        return [
            (name, (lags >= 0) * persistence ** np.maximum(lags, 0), paces[:, 0] @ levels.weights * scale)
            for name, paces, persistence in (kinds if horizon > 1 else ())
        ]

    def _effects(self) -> tuple[Any, Floats, Floats]:
        """The doubt about effects: latents for prices and features, and variances for the trend and seasons."""
        regression, change = self.learnt.regression, 0.0
        if not regression.terms:
            return change, np.zeros(1), np.zeros(1)
        ahead, covariance = regression.ahead(self.fading).astype(float), regression.hierarchy.covariance()
        for k, term in enumerate(regression.terms):
            if term.kind in ("price", "features") and term.values.shape[1] == 1:
                j = int(np.searchsorted(regression.blocks, k))
                mean, sd = regression.hierarchy.values[:, j], np.sqrt(covariance[:, j, j])
                loading = np.minimum(regression.hierarchy.shared_sd(j) / sd, 0.99)
                shared = loading * self.model.latent(f"shared_{term.name}", Normal(0, 1))
                score = self._score(term.name, mean, sd, shared, np.sqrt(1 - loading**2))
                spread = np.clip(ahead[..., j] * sd, -1, 1)
                change, ahead[..., j] = change + score * spread - spread**2 / 2, 0
        by_series = ahead.swapaxes(0, 1)
        is_trend = np.array([term.kind == "level" for term in regression.terms])[regression.blocks]
        trend, seasons = (np.sum(x @ covariance * x, axis=2).T for x in (by_series * is_trend, by_series * ~is_trend))
        return change, trend.clip(0, 1), seasons.clip(0, 1)

    def _selling(self) -> Selling:
        pauses, ahead = self.learnt.filter.pauses, np.arange(self.sales.horizon, dtype=float)[:, None]
        old_end, new_end = pauses.end(pauses.length + ahead), pauses.end(1.0 + ahead)
        return Selling(pauses.chance, pauses.start, old_end, new_end, self.sales.chance_open)
