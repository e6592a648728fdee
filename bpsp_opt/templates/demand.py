"""A demand model for a table of sales. It uses only the public `Model` API: copy it to change it.

log mean = the series' level, drifting + a trend, a drift and a shock that all series share
           + weekday (or month) effects, shared and per series + features, shared and per series

A slow series that sells in multiples is counted in those packs.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from bpsp_opt.arrays import Array
from bpsp_opt.errors import whole_number
from bpsp_opt.model.distributions.continuous import Gamma, Normal, StudentT, Uniform
from bpsp_opt.model.distributions.counts import NegativeBinomial
from bpsp_opt.model.distributions.mixtures import ZeroInflated
from bpsp_opt.model.model import Model
from bpsp_opt.templates.sales import Sales
from bpsp_opt.templates.zeros import RUN_CLASSES

MAX_HORIZON = 1000


def demand_model(
    history: pd.DataFrame,
    horizon: int = 1,
    features: Mapping[str, Any] | None = None,
    stockouts: pd.DataFrame | None = None,
) -> Model:
    """A model with the outcomes "demand" (by series, over the whole horizon) and "demand_by_period".

    That is periods x series; "demand_by_series" is the same as series x periods.

    `history` is dates x series, NaN where closed or unlisted. `stockouts` is true where demand was at least
    the sales. `features` maps names to a Series by date, or a DataFrame like the history, through the horizon.
    """
    sales = Sales(history, whole_number("horizon", horizon, most=MAX_HORIZON), features, stockouts)
    model = Model()
    past, future = _level(model, sales)
    for effect in (*_seasons(model, sales), *_features(model, sales)):
        past, future = past + effect[: sales.periods], future + effect[sales.periods :]
    trend = model.latent("trend", Normal(0, 0.25)) * sales.years[:, None]
    past += trend[: sales.periods] + _past_shocks(model, sales)
    future += trend[sales.periods :] + model.predict("next_shock", Normal(0, sales.scales.shock), (horizon, 1))

    # Busier series vary less in proportion: by the square root of their level, up to a point.
    usual = model.latent("usual_dispersion", Normal(1.5, 1.5)) + 1.5 * np.tanh((model["level"] - sales.centre) / 3)
    own = model.latent("own_dispersion", Normal(0, 1.4), labels=sales.series)
    dispersion = model.derive("dispersion", np.exp(usual + own))

    def given(log_mean: Any) -> Any:
        return (
            NegativeBinomial(np.exp(log_mean), dispersion)
            if sales.are_counts
            else Gamma(dispersion, dispersion * np.exp(-log_mean))
        )

    coming = _observe(model, sales, given(past), given(future))
    by_period = model.derive("demand_by_period", coming * sales.pack, labels=(range(1, horizon + 1), sales.series))
    model.derive("demand_by_series", by_period.T)
    model.derive("demand", by_period.sum(axis=0))
    return model


def _level(model: Model, sales: Sales) -> tuple[Any, Any]:
    """A random walk back from today, constant within spans that lengthen with age; and one forward."""
    scales, count = sales.scales, len(sales.series)
    usual = model.latent("usual_level", Normal(sales.centre, 0.5))
    past = now = model.latent("level", StudentT(7, usual, sales.spread), labels=sales.series, start=sales.log_means)
    if len(sales.gaps):
        sd = np.sqrt(sales.gaps)[:, None]
        steps = model.latent("drift", Normal(0, scales.drift * sd))
        steps = steps + model.latent("own_drift", Normal(0, scales.own_drift * sd), (len(sd), count))
        past = now + np.vstack([np.zeros(count), steps.cumsum(axis=0)])[sales.span]
    sd = np.sqrt(sales.gaps_ahead)[:, None]
    steps = model.predict("next_drift", Normal(0, scales.drift * sd))
    steps = steps + model.predict("next_own_drift", Normal(0, scales.own_drift * sd), (len(sd), count))
    return past, now + steps.cumsum(axis=0)[sales.span_ahead]


def _seasons(model: Model, sales: Sales) -> list[Any]:
    effects = []
    if sales.season > 1:
        effect = model.latent("season", Normal(0, sales.scales.season), (sales.season, 1))
        if len(sales.series) > 1 and sales.has_own_seasons:
            effect = effect + model.latent(
                "own_season", Normal(0, sales.scales.own_season), (sales.season, len(sales.series))
            )
        effects.append(effect[sales.phase])
    if sales.month is not None:
        effects.append(model.latent("month", Normal(0, 0.08), (12, 1))[sales.month])
    return effects


def _features(model: Model, sales: Sales) -> list[Any]:
    effects = []
    for name, (values, is_switch) in sales.features.items():
        shared = model.latent(f"{name}_effect", Normal(0, 0.3 if is_switch else 0.15))
        own = model.latent(f"own_{name}_effect", Normal(0, 0.15 if is_switch else 0.06), labels=sales.series)
        effects.append((shared + own) * values)
    return effects


def _past_shocks(model: Model, sales: Sales) -> Any:
    """Heavy-tailed, so that one odd day does not move the level."""
    recent = sales.recent
    shocks = model.latent("shock", StudentT(5, 0, sales.scales.shock), (recent, 1))
    return np.vstack([np.zeros((1, 1)), shocks])[np.maximum(np.arange(sales.periods) - (sales.periods - recent) + 1, 0)]


def _observe(model: Model, sales: Sales, past: Any, future: Any) -> Any:
    """After a surprising run of zeros, a series may be dormant. Returns the horizon's demand."""
    run: Array = sales.run_class
    shape = (len(sales.ahead), len(sales.series))
    if not run.any() and (sales.are_counts or not (sales.values == 0).any()):
        model.observe("sales", past, sales.values, censored=sales.censored)
        return model.predict("if_active", future, shape)
    odds = model.latent("dormant", Normal(0, 1.5), RUN_CLASSES)[run]
    if sales.are_counts:  # which have zeros of their own
        model.observe("sales", past, np.where(run[:-1] == 0, sales.values, np.nan), censored=sales.censored)
        dormant, doubtful = expit(odds) * (run > 0), np.where(run[:-1] > 0, sales.values, np.nan)
    else:
        own = model.latent("own_zeros", Normal(model.latent("usual_zeros", Normal(-3, 2)), 1.5), labels=sales.series)
        dormant, doubtful = expit(np.where(run > 0, odds, own)), sales.values
    model.observe(
        "sales_after_zeros" if sales.are_counts else "sales",
        ZeroInflated(past, dormant[:-1]),
        doubtful,
        censored=sales.censored,
    )
    # A run goes on with the same chance each period; other zeros come and go.
    asleep = (
        model.predict("wakes", Uniform(0, 1), shape[1])
        < (dormant[-1] * (run[-1] > 0)) ** np.arange(1, shape[0] + 1)[:, None]
    )
    if not sales.are_counts:
        future = ZeroInflated(future, expit(own))
    return model.predict("if_active", future, shape) * (1 - asleep)
