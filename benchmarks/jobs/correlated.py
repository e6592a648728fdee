"""A multivariate normal with unknown means, scales and correlations, which two jobs share."""

import numpy as np


def normal(model, rows, centre, spread):
    import bpsp_opt as bp

    size = rows.shape[1]
    mean, sd = (
        model.latent("mean", bp.Normal(centre, 2 * spread), size=size),
        model.latent("sd", bp.HalfNormal(spread), size=size),
    )
    dist = bp.MultivariateNormal(mean, model.latent("correlation", bp.LKJ(size, 2)) * np.outer(sd, sd))
    model.observe("rows", dist, rows)
    return model.predict("next", dist)


def numpyro_normal(rows, centre, spread):
    import numpyro
    from numpyro import distributions as dist

    size = rows.shape[1]
    mean, sd = (
        numpyro.sample("mean", dist.Normal(centre, 2 * spread).expand([size])),
        numpyro.sample("sd", dist.HalfNormal(spread).expand([size])),
    )
    factor = sd[:, None] * numpyro.sample("factor", dist.LKJCholesky(size, 2))
    numpyro.sample("rows", dist.MultivariateNormal(mean, scale_tril=factor), obs=rows)


def draw(latents, rng):
    return latents["mean"] + latents["sd"] * np.einsum(
        "sij,sj->si", latents["factor"], rng.normal(size=latents["mean"].shape)
    )
