"""Simulation-based calibration (Talts et al., 2018): the truth's rank among posterior draws must be uniform.

Many replicates, each with its own shared latents and data, are fitted as one model. They are independent blocks.
"""

import numpy as np
import pytest
from scipy import stats

import bpsp_opt as bp

LEVEL = 1e-4  # for each of about a dozen statistics


def hierarchical_counts(model, rng, n):
    centre, spread = rng.normal(1.5, 0.5, n), np.abs(rng.normal(0, 0.5, n))
    level = rng.normal(centre, spread, (6, n))
    prior = bp.Normal(model.latent("centre", bp.Normal(1.5, 0.5), n), model.latent("spread", bp.HalfNormal(0.5), n))
    sales = rng.negative_binomial(8, 8 / (8 + np.exp(level)), (5, 6, n))
    model.observe("sales", bp.NegativeBinomial(np.exp(model.latent("level", prior, (6, n))), 8), sales)
    return {"centre": centre, "spread": spread, "level": level}


def mixture_per_series(model, rng, n):
    low, high = rng.normal(0, 2, n), rng.normal(1, 2, n)
    parts = [bp.Normal(model.latent(name, bp.Normal(mean, 2), n), 0.5) for name, mean in (("low", 0), ("high", 1))]
    data = rng.normal(np.where(rng.random((8, n)) < 0.6, low, high), 0.5)
    model.observe("y", bp.Mixture([0.6, 0.4], parts), data)
    return {"low": low, "high": high}


def local_level(model, rng, n):
    first, pace = rng.normal(2, 0.5, n), np.abs(rng.normal(0, 0.15, n))
    level = first + rng.normal(0, pace, (15, n)).cumsum(axis=0)
    steps = model.latent("steps", bp.Normal(0, model.latent("pace", bp.HalfNormal(0.15), n)), (15, n))
    path = model.derive("level", bp.scan(lambda s, e: s + e, model.latent("first", bp.Normal(2, 0.5), n), steps))
    model.observe("sales", bp.Poisson(np.exp(path)), rng.poisson(np.exp(level)))
    return {"first": first, "pace": pace, "level": level}


def assert_uniform(ranks):
    assert stats.kstest(ranks, "uniform").pvalue > LEVEL
    assert stats.kstest(np.abs(2 * ranks - 1), "uniform").pvalue > LEVEL  # sees a wrong width sooner


@pytest.mark.parametrize("simulate", [hierarchical_counts, mixture_per_series, local_level])
def test_ranks_of_the_truth_are_uniform(simulate, seed=0):
    model = bp.Model()
    truth = simulate(model, np.random.default_rng(seed), 200)
    draws = bp.fit(model, seed=seed).refine(seed).draws(512)
    for name, values in truth.items():
        assert_uniform((draws[name] < values).mean(axis=0).reshape(-1, 200)[-1])
