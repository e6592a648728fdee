"""Whole orders of 2,674 slow-moving parts, from 51 months with gaps."""

import numpy as np

from benchmarks.jobs import inventory, public
from benchmarks.jobs.inventory import NAME, cvxpy, extensive, pyomo  # noqa: F401


def table(scale, variant):
    rng, path = np.random.default_rng(variant), public("carparts_monthly_wide.csv")
    if path and not variant:
        import pandas as pd

        sales = pd.read_csv(path, index_col=0).to_numpy(dtype=float)
        sales = sales[:, np.arange(round(scale * sales.shape[1])) % sales.shape[1]]
    else:
        sales = (
            rng.negative_binomial(
                0.7, 0.7 / (0.7 + np.exp(rng.normal(-0.7, 1, round(2674 * scale))) * np.ones((51, 1)))
            )
            * 1.0
        )
    return {"sales": sales, **inventory.costs(np.nanmean(sales, axis=0), rng, integer=True)}


def model(t):
    import bpsp_opt as bp

    model = bp.Model()
    centre, spread = model.latent("level_mean", bp.Normal(0, 2)), model.latent("level_sd", bp.HalfNormal(1))
    level = model.latent("level", bp.Normal(centre, spread), size=t["sales"].shape[1])
    demand = bp.NegativeBinomial(np.exp(level), model.latent("dispersion", bp.LogNormal(0, 1)))
    model.observe("sales", demand, t["sales"])
    model.predict("demand", demand)
    return model


def numpyro_model(t, judging=False):
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist

    centre, spread = numpyro.sample("level_mean", dist.Normal(0, 2)), numpyro.sample("level_sd", dist.HalfNormal(1))
    level = numpyro.sample("level", dist.Normal(centre, spread).expand(t["sales"].shape[1:]))
    dispersion, seen, sales = (
        numpyro.sample("dispersion", dist.LogNormal(0, 1)),
        ~np.isnan(t["sales"]),
        np.nan_to_num(t["sales"]),
    )
    if judging:
        numpyro.factor("sales", inventory.pooled_likelihood(level, dispersion, seen.sum(0), sales.sum(0), sales[seen]))
    else:
        numpyro.sample("sales", dist.NegativeBinomial2(jnp.exp(level), dispersion).mask(seen), obs=sales.astype(int))


def predict(t, latents, rng):
    return inventory.counts(latents["level"], latents["dispersion"], rng)
