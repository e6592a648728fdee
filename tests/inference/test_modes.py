"""Posteriors with many modes, against quadrature and enumeration."""

import itertools

import numpy as np
import pytest
from scipy import special, stats

import bpsp_opt as bp
from bpsp_opt.inference.mcmc import chains

GRID = np.linspace(0.5, 90, 2000)


def regimes(series):
    """Each series has three low and three high days, at its own levels."""
    rng = np.random.default_rng(0)
    return np.vstack([rng.integers(8, 13, (3, series)), rng.integers(36, 43, (3, series))])


def regime_log_posterior(sales, weight):
    usual = stats.poisson.pmf(np.arange(50), GRID[:, None])
    each = np.log(weight * usual + (1 - weight) * stats.nbinom.pmf(np.arange(50), 2, 2 / 27))
    return stats.gamma.logpdf(GRID, 2, scale=12.5)[:, None] + each[:, sales].sum(axis=1)


def regime_model(sales, learnt=False):
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(2, 0.08), size=sales.shape[1])
    weight = model.latent("weight", bp.Beta(80, 20)) if learnt else 0.8
    model.observe("sales", bp.Mixture([weight, 1 - weight], [bp.Poisson(rate), bp.NegativeBinomial(25, 2)]), sales)
    return model


@pytest.mark.parametrize("series", [1, 10, 300])
def test_each_independent_series_weighs_its_own_modes(series):
    sales = regimes(series)
    is_high = bp.fit(regime_model(sales), "meanfield").refine().draws(8192)["rate"] > 22
    exact = special.softmax(regime_log_posterior(sales, 0.8), axis=0)[GRID > 22].sum(axis=0)
    np.testing.assert_allclose(is_high.mean(axis=0), exact, atol=0.01)
    assert is_high.sum(axis=1).var() == pytest.approx(np.sum(exact * (1 - exact)), rel=0.1)


def test_series_with_modes_that_share_a_latent():
    sales, weights = regimes(12), np.linspace(0.45, 0.92, 48)
    joint = np.array([regime_log_posterior(sales, weight) for weight in weights])
    shares = special.softmax(stats.beta.logpdf(weights, 80, 20) + special.logsumexp(joint, axis=1).sum(axis=1))
    draws = bp.fit(regime_model(sales, learnt=True)).refine().draws(8192)
    exact = shares @ special.softmax(joint, axis=1)[:, GRID > 22].sum(axis=1)
    np.testing.assert_allclose((draws["rate"] > 22).mean(axis=0), exact, atol=0.03)
    assert draws["weight"].mean() == pytest.approx(shares @ weights, abs=0.003)


@pytest.mark.parametrize(("spike", "slab"), [(0.5, 10), (0.02, 8), (0.9, 0)])
def test_a_mixture_prior_on_each_lift(spike, slab):
    seen, model = np.linspace(0, 7, 8), bp.Model()
    lift = model.latent("lift", bp.Mixture([spike, 1 - spike], [bp.Normal(0, 0.02), bp.Normal(slab, 2)]), size=8)
    model.observe("seen", bp.Normal(lift, 3), seen)
    off, on = spike * stats.norm.pdf(seen, 0, 3), (1 - spike) * stats.norm.pdf(seen, slab, np.hypot(2, 3))
    exact = on / (on + off) * (slab * 9 + seen * 4) / 13
    np.testing.assert_allclose(bp.fit(model).refine().draws(8192)["lift"].mean(axis=0), exact, atol=0.06)


def test_spike_and_slab_coefficients_that_the_data_tie_together():
    rng, model = np.random.default_rng(0), bp.Model()
    x = rng.normal(size=(30, 8)) + rng.normal(size=(30, 1))
    y = x @ [0, 0, 0, 0.3, 0.5, 0.5, 1, 0] + rng.normal(size=30)
    b = model.latent("b", bp.Mixture([0.5, 0.5], [bp.Normal(0, 0.02), bp.Normal(0, 2)]), size=8)
    model.observe("y", bp.Normal(x @ b, 1), y)
    variances = np.array(list(itertools.product([0.02**2, 4], repeat=8)))
    evidence = [stats.multivariate_normal.logpdf(y, cov=np.eye(30) + x * v @ x.T) for v in variances]
    means = [np.linalg.solve(x.T @ x + np.diag(1 / v), x.T @ y) for v in variances]
    draws = bp.fit(model).refine().draws(8192)["b"]
    assert (np.abs(draws.mean(axis=0) - special.softmax(evidence) @ means) < 0.1 * draws.std(axis=0)).all()


@pytest.mark.parametrize("seed", range(10))  # q settles in either mode, or on the plateau around them
def test_a_far_mode_under_a_vague_prior(seed):
    data, model, grid = np.array([9.5, 10, 10.5, 299.5, 300, 300.5]), bp.Model(), np.arange(-3000, 3000, 0.05)
    centre = model.latent("centre", bp.Normal(0, 500))
    model.observe("y", bp.Mixture([0.7, 0.3], [bp.Normal(centre, 2), bp.Normal(150, 200)]), data)
    each = 0.7 * stats.norm.pdf(data, grid[:, None], 2) + 0.3 * stats.norm.pdf(data, 150, 200)
    exact = special.softmax(np.log(each).sum(axis=1) + stats.norm.logpdf(grid, 0, 500))[grid > 150].sum()
    assert (bp.fit(model, seed=seed).refine(seed).draws(4096)["centre"] > 150).mean() == pytest.approx(exact, abs=0.01)


def test_a_shared_latent_with_two_modes():
    model = bp.Model()
    level = model.latent("level", bp.Normal(abs(model.latent("theta", bp.Normal(0.5, 3))), 0.6), size=10)
    model.observe("y", bp.Normal(level, 0.8), np.full(10, 2.0))
    assert (bp.fit(model).refine().draws(4096)["theta"] < 0).mean() == pytest.approx(0.445, abs=0.03)


def test_modes_that_cannot_be_weighed_are_an_error(monkeypatch):
    """Each of twelve mixed-up directions has two signs, and no single coordinate flips one."""
    monkeypatch.setattr(chains, "BUDGET", 1e8)
    model, mixing = bp.Model(), np.random.default_rng(0).normal(size=(12, 12))
    model.observe("y", bp.Normal((mixing @ model.latent("x", bp.Normal(0, 3), 12)) ** 2, 0.05), np.ones(12))
    with pytest.raises(bp.SolverError, match=r"'x\[\d+\]'.*weights are therefore unknown.*Truncated"):
        bp.fit(model).refine()


def test_thousands_of_modes_that_single_coordinates_connect():
    model = bp.Model()
    sizes = abs(model.latent("x", bp.Normal(0.5, 3), 12))
    model.observe("y", bp.Normal(sizes - sizes.mean() / 2, 0.05), np.ones(12))
    np.testing.assert_allclose((bp.fit(model).refine().draws(8192)["x"] < 0).mean(axis=0), 0.445, atol=0.03)


def test_all_series_change_regime_together_with_their_hierarchy():
    """All thirty series low is a mode, but all high is a million times as likely."""
    model, sales = bp.Model(), np.array([9, 11, 10, 41, 38, 40])
    prior = bp.LogNormal(model.latent("mu", bp.Normal(3, 0.5)), model.latent("sd", bp.Gamma(20, 25)))
    parts = [bp.Poisson(model.latent("rate", prior, 30)), bp.NegativeBinomial(25, 2)]
    model.observe("sales", bp.Mixture([0.8, 0.2], parts), np.tile(sales[:, None], 30))
    logs = np.linspace(0, 5.5, 400)
    each = 0.8 * stats.poisson.pmf(sales, np.exp(logs)[:, None]) + 0.2 * stats.nbinom.pmf(sales, 2, 2 / 27)
    mu, sd = np.meshgrid(np.linspace(1.5, 4.5, 150), np.linspace(0.03, 1.6, 80))
    likelihood = 30 * np.log(stats.norm.pdf(logs, mu[..., None], sd[..., None]) @ each.prod(axis=1))
    weights = special.softmax(likelihood + stats.norm.logpdf(mu, 3, 0.5) + stats.gamma.logpdf(sd, 20, scale=0.04))
    assert bp.fit(model).refine().draws(4096)["mu"].mean() == pytest.approx((weights * mu).sum(), abs=0.01)


@pytest.mark.parametrize("size", [None, 8], ids=["shared", "by series"])
def test_two_scales_that_can_trade_places(size):
    """Nothing in the graph folds, yet either scale can explain the spread. By symmetry each does half the time."""
    model = bp.Model()
    first, second = (model.latent(name, bp.LogNormal(0, 0.7), size=size) for name in ("first", "second"))
    mean = model.latent("mean", bp.Normal(0, 10), size=None if size else 8)
    data = np.random.default_rng(0).normal(0, 30, (30, 8))
    model.observe("y", bp.Normal(mean, np.sqrt(first**2 + second**2)), data)
    draws = bp.fit(model).refine().draws(4096)
    np.testing.assert_allclose((draws["first"] > draws["second"]).mean(axis=0), 0.5, atol=0.05)


def test_a_far_mean_or_a_wide_spread_in_a_normal_hierarchy():
    y, model = 10 + np.random.default_rng(0).normal(0, 0.2, 12), bp.Model()
    prior = bp.Normal(model.latent("mean", bp.Normal(0, 1)), model.latent("spread", bp.HalfNormal(2)))
    model.observe("y", bp.Normal(model.latent("x", prior, size=12), 0.1), y)
    grid = np.geomspace(0.01, 50, 300)
    evidence = [stats.multivariate_normal.logpdf(y, cov=1 + (0.01 + s**2) * np.eye(12)) for s in grid]
    exact = special.softmax(evidence + np.log(grid) - grid**2 / 8)[grid > 1.5].sum()
    assert (bp.fit(model).refine().draws(4096)["spread"] > 1.5).mean() == pytest.approx(exact, abs=0.04)


@pytest.mark.parametrize("size", [None, 4], ids=["shared", "by series"])
def test_a_mode_at_the_data_that_the_prior_conflicts_with(size):
    """q explains counts of 400 by a huge variance. Quadrature gives 99.98% or more to a mean of 400 instead."""
    counts, model = np.random.default_rng(0).poisson(400, (12, 1)), bp.Model()
    mean = model.latent("mean", bp.LogNormal(0, 0.5), size=4)
    dispersion = model.latent("dispersion", bp.LogNormal(1, 2), size=size)
    model.observe("y", bp.NegativeBinomial(mean, dispersion), np.tile(counts, 4))
    assert (bp.fit(model).refine().draws(4096)["mean"] > 300).mean() > 0.99


def test_modes_at_the_peak_and_in_the_tail_of_a_student_prior():
    y, model = np.array([5.5, 5.9, 6.1, 6.4, 7.0]), bp.Model()
    jump = model.latent("jump", bp.StudentT(4, 0, 0.03), size=5)
    model.observe("y", bp.Normal(jump + model.latent("usual", bp.Normal(0, 1), size=5), 0.1), y)
    grid = np.linspace(-6, 15, 9001)[:, None]
    exact = special.softmax(stats.t.logpdf(grid, 4, 0, 0.03) + stats.norm.logpdf(y, grid, 1.01**0.5), axis=0)
    is_far = bp.fit(model).refine().draws(8192)["jump"] > 1
    np.testing.assert_allclose(is_far.mean(axis=0), exact[grid[:, 0] > 1].sum(axis=0), atol=0.03)
