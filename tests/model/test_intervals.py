"""Censoring, truncation and categories against SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import special as sc
from scipy import stats

import bpsp_opt as bp
from bpsp_opt.model.density import Density
from tests.model.test_distributions import assert_gradient, every_scalar, likelihood


def uncertain(model, arguments):
    factors = (
        np.exp(model.latent(f"a{i}", bp.Normal(0, 1))) if isinstance(a, float) else 1 for i, a in enumerate(arguments)
    )
    return [a * factor for a, factor in zip(arguments, factors)]


def assert_likelihood(model, expected):
    density = likelihood(model)
    assert density(np.zeros((1, density.dim)))[0] == pytest.approx(expected, rel=1e-8)
    assert_gradient(density, np.zeros(density.dim))


@every_scalar
def test_left_right_and_interval_censoring(kind, arguments, exact):
    low, high = np.sort(exact.ppf(np.random.default_rng(1).uniform(0.01, 0.99, (2, 40))), axis=0)
    discrete = hasattr(exact.dist, "pmf")
    low[::5], high[1::5], high[2::5] = -np.inf, np.inf, low[2::5]
    with np.errstate(divide="ignore"):
        each = np.log(exact.cdf(high) - exact.cdf(low - discrete))
    each[low == high] = (exact.logpmf if discrete else exact.logpdf)(low[low == high])
    low[3], high[2] = np.nan, np.nan  # missing, and exact
    model = bp.Model()
    model.observe("data", kind(*uncertain(model, arguments)), low, upper=high)
    assert_likelihood(model, np.delete(each, 3).sum())


@pytest.mark.parametrize(
    ("kind", "arguments", "low", "high", "expected"),
    [
        (bp.Normal, (0.0, 1.0), 50, 51, stats.norm.logsf(50)),
        (bp.Normal, (0.0, 1.0), -51, -50, stats.norm.logsf(50)),
        (bp.Poisson, (2000.0,), -np.inf, 9, sc.logsumexp(stats.poisson.logpmf(np.arange(10), 2000))),
        (bp.NegativeBinomial, (3.0, 2.0), 2000, 2004, sc.logsumexp(stats.nbinom.logpmf(np.arange(2000, 2005), 2, 0.4))),
        (bp.Gamma, (90.0, 1.0), 0, 2, stats.gamma.logcdf(2, 90)),
    ],
)
def test_intervals_far_out_in_either_tail(kind, arguments, low, high, expected):
    model = bp.Model()
    model.observe("data", kind(*uncertain(model, arguments)), [low], upper=[high])
    assert_likelihood(model, expected)


def test_intervals_of_mixtures_count_the_mass_at_zero():
    model, gamma = bp.Model(), stats.gamma(2, scale=2)
    shape, rate = uncertain(model, (2.0, 0.5))
    model.observe("zeros", bp.ZeroInflated(bp.Gamma(shape, rate), 0.3), [-np.inf, 0, 1], upper=[0, 2, 2])
    model.observe("two", bp.Mixture([0.4, 0.6], [bp.Gamma(shape, rate), bp.Normal(0, 1)]), [-3, -1], upper=[-1, 2])
    zeros = [0.3, 0.3 + 0.7 * gamma.cdf(2), 0.7 * (gamma.cdf(2) - gamma.cdf(1))]
    two = np.diff(0.4 * gamma.cdf([-3, -1, 2]) + 0.6 * stats.norm.cdf([-3, -1, 2]))
    assert_likelihood(model, np.log([*zeros, *two]).sum())


def test_lead_times_known_to_the_week():
    days = np.random.default_rng(0).gamma(4, 3, 60)
    low = pd.Series(7 * (days // 7))
    model = bp.Model()
    shape, mean = model.latent("shape", bp.LogNormal(1, 1)), model.latent("mean", bp.LogNormal(2, 1))
    model.observe("lead_time", bp.Gamma(shape, shape / mean), low, upper=(low + 7)[::-1])
    a, m = (x[..., None] for x in np.meshgrid(np.linspace(1, 14, 80), np.linspace(8, 18, 60)))
    each = np.log(sc.gammainc(a, (low.values + 7) * a / m) - sc.gammainc(a, low.values * a / m))
    weights = sc.softmax(
        each.sum(-1, keepdims=True) - np.log(a * m) - ((np.log(a) - 1) ** 2 + (np.log(m) - 2) ** 2) / 2
    )
    posterior = bp.fit(model).refine()
    np.testing.assert_allclose(posterior.summary()["mean"], [(weights * a).sum(), (weights * m).sum()], rtol=0.005)
    assert posterior.check().passed


@pytest.mark.parametrize(
    ("dist", "data", "options", "words"),
    [
        (bp.Normal(0, 1), [2.0], {"upper": [1.0]}, "below the data"),
        (bp.Normal(0, 1), [-np.inf], {}, "give `upper`"),
        (bp.Normal(0, 1), [1.0, 2.0], {"upper": [3.0] * 3}, "shape"),
        (bp.Normal(0, 1), [1.0], {"upper": [3.0], "censored": [True]}, "one of the two"),
        (bp.Gamma(2, 1), [-np.inf], {"upper": [0.0]}, "no values below"),
        (bp.Poisson(2), [1], {"upper": [2.5]}, "whole number"),
        (bp.Truncated(bp.Poisson(2), 1), [0], {}, "between its low"),
        (bp.Categorical([0.5, 0.5]), [2], {}, "0 to 1"),
        (bp.Multinomial(3, [0.5, 0.5]), [[1, 1]], {}, "sums to its n"),
    ],
)
def test_impossible_data_are_refused(dist, data, options, words):
    with pytest.raises(bp.DataError, match=words):
        bp.Model().observe("data", dist, data, **options)


@every_scalar
def test_truncated_likelihood_and_quantile(kind, arguments, exact):
    low, high = exact.ppf([0.213, 0.9])
    discrete, u = hasattr(exact.dist, "pmf"), np.random.default_rng(0).random(30)
    below = exact.cdf(low - discrete)
    mass = exact.cdf(high) - below
    data, fixed = exact.ppf(below + u * mass), bp.Truncated(kind(*arguments), low, high)
    np.testing.assert_allclose(fixed.quantile(u, *(op.value for op in fixed.parameters)), data, rtol=1e-6)
    model = bp.Model()
    model.observe("data", bp.Truncated(kind(*uncertain(model, arguments)), low, high), data)
    assert_likelihood(model, np.sum((exact.logpmf if discrete else exact.logpdf)(data) - np.log(mass)))


def test_truncated_priors_and_outcomes_with_every_kind_of_end():
    low, high = np.array([-np.inf, 1, -1, -np.inf, 30]), np.array([0, np.inf, 0.5, np.inf, np.inf])
    model = bp.Model()
    model.latent("x", bp.Truncated(bp.Normal(0, 1), low, high))
    model.predict("y", bp.Truncated(bp.Normal(0, 1), low, high))
    model.predict("two", bp.Truncated(bp.Mixture([0.5, 0.5], [bp.Poisson(9), bp.Poisson(1)]), 1, 8))
    scenarios, exact = bp.fit(model).refine().scenarios(8192), stats.truncnorm(low, high)
    for name in "xy":
        assert (np.abs(scenarios[name].mean(axis=0) - exact.mean()) < 0.05 * exact.std()).all()
        np.testing.assert_allclose(scenarios[name].std(axis=0), exact.std(), rtol=0.06)
    k = np.arange(1, 9)
    shares = stats.poisson.pmf(k, 9) + stats.poisson.pmf(k, 1)
    np.testing.assert_allclose((scenarios["two"][:, None] == k).mean(axis=0), shares / shares.sum(), atol=1e-3)


def test_a_truncation_point_that_is_a_latent():
    model = bp.Model()
    first = model.latent("first", bp.Normal(0, 1))
    model.latent("second", bp.Truncated(bp.LogNormal(0, 1), low=np.exp(first)))
    density = Density(model, jacobian=False)
    z = density.unconstrain({"first": np.array([0.3]), "second": np.array([2.0])})
    expected = stats.norm.logpdf(0.3) + stats.lognorm.logpdf(2, 1) - stats.norm.logsf(0.3)
    assert density(z)[0] == pytest.approx(expected)
    assert_gradient(Density(model), z[0])


def test_categories_give_the_conjugate_posterior_by_label():
    table = pd.DataFrame({"L": [1, 0, np.nan], "S": [5, 2, np.nan], "M": [3, 9, np.nan]})
    model = bp.Model()
    shares = model.latent("shares", bp.Dirichlet(np.ones(3)), labels=["S", "M", "L"])
    model.observe("counts", bp.Multinomial(table.sum(axis=1), shares), table)
    model.observe("choices", bp.Categorical(shares), [0, 2, 2, np.nan])
    total = model.predict("total", bp.Poisson(40))
    model.predict("split", bp.Multinomial(total, shares))
    model.predict("next", bp.Categorical(shares))
    density, at = likelihood(model), np.array([0.2, 0.5, 0.3])
    expected = stats.multinomial.logpmf([[5, 3, 1], [2, 9, 0]], [9, 11], at).sum() + np.log(at[[0, 2, 2]]).sum()
    assert density(density.unconstrain({"shares": at[None]}))[0] == pytest.approx(expected)
    assert_gradient(density, np.array([0.3, -0.2]))
    scenarios, mean = bp.fit(model).refine().scenarios(8192), np.array([9, 13, 4]) / 26
    np.testing.assert_array_equal(scenarios["split"].sum(axis=1), scenarios["total"])
    np.testing.assert_allclose(scenarios["split"].mean(axis=0), 40 * mean, rtol=0.01)
    np.testing.assert_allclose(np.bincount(scenarios["next"].astype(int)) / 8192, mean, atol=0.01)


def test_categories_that_are_labelled_with_their_numbers_go_by_label():
    shares, model = pd.Series([2] * 5 + [0] * 2 + [1]).value_counts(normalize=True), bp.Model()
    model.predict("next", bp.Categorical(shares))
    drawn = model.prior().scenarios(1024)["next"].astype(int)
    np.testing.assert_allclose(np.bincount(drawn) / 1024, [2 / 8, 1 / 8, 5 / 8], atol=0.01)


def test_a_prior_with_a_point_mass_is_refused():
    spiked = bp.ZeroInflated(bp.Normal(10, 5), 0.5)
    for prior in (spiked, bp.Mixture([0.5, 0.5], [spiked, bp.Normal(0, 1)]), bp.Truncated(spiked, -1)):
        with pytest.raises(bp.ModelError, match=r"'lift'.*exactly zero.*Mixture"):
            bp.Model().latent("lift", prior)


def test_a_singular_covariance_predicts_but_has_no_density():
    rows = np.random.default_rng(0).normal(size=(12, 30)) * np.append(0, np.geomspace(1e-3, 1e3, 29))
    model, cov = bp.Model(), np.cov(rows.T)
    model.predict("returns", bp.MultivariateNormal(np.zeros(30), cov))
    sd = np.sqrt(np.diag(cov)) + 1e-6
    error = np.cov(bp.fit(model).scenarios(8192)["returns"].T) - cov
    assert np.abs(error / np.outer(sd, sd)).max() < 0.05
    with pytest.raises(bp.ModelError, match="singular"):
        model.observe("past", bp.MultivariateNormal(np.zeros(30), cov), rows)


@pytest.mark.parametrize("draws", [1, 40])
def test_the_gradient_of_a_cholesky_factor(draws):
    model, x = bp.Model(), np.arange(4.0)
    kernel = np.exp(-((x - x[:, None]) ** 2) / model.latent("length", bp.LogNormal(0, 1))) + 0.01 * np.eye(4)
    model.observe("y", bp.Normal(np.linalg.cholesky(kernel) @ model.latent("z", bp.Normal(0, 1), 4), 1), x)
    density, z = Density(model), np.random.default_rng(0).normal(size=(draws, 5))
    assert_gradient(density, z[0])
    np.testing.assert_allclose(density.value_and_gradient(z)[1][0], density.value_and_gradient(z[:1])[1][0])
