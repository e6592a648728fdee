"""Distributions that are built from others, or from shares, keep the rules of their parts."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpsp_opt as bp
from bpsp_opt.model.density import Density


def log_likelihood(build, data, at, **options):
    """At one value of the only latent, with a check of its gradient."""
    model = bp.Model()
    model.observe("y", build(model.latent("x", bp.Flat())), data, **options)
    density, step = Density(model), 1e-5
    (below, value, above), slopes = density.value_and_gradient(at + step * np.array([[-1], [0], [1]]))
    if np.isfinite(value):
        assert slopes[1, 0] == pytest.approx((above - below) / (2 * step), rel=1e-3)
    return value


def test_a_zero_is_explained_by_every_point_mass_and_by_no_density():
    inner, at_one = bp.ZeroInflated(bp.Exponential(1), 0.5), 0.5 * np.exp(-1)
    mixed = log_likelihood(lambda w: bp.Mixture([w, 1 - w], [inner, bp.Exponential(2)]), [0, 1], 0.3)
    assert mixed == pytest.approx(np.log(0.3 * 0.5 * (0.3 * at_one + 0.7 * 2 * np.exp(-2))))
    twice = log_likelihood(lambda p: bp.ZeroInflated(inner, p), [0, 1], 0.3)
    assert twice == pytest.approx(np.log((0.3 + 0.7 * 0.5) * 0.7 * at_one))


def test_a_point_mass_at_a_bound_is_drawn_exactly():
    model = bp.Model()
    model.predict("y", bp.Truncated(bp.ZeroInflated(bp.Normal(0, 1), 0.5), low=0))
    assert np.mean(model.prior().scenarios(300)["y"] == 0) == pytest.approx(2 / 3, abs=0.01)


@pytest.mark.parametrize(
    ("build", "data", "power"),
    [
        (lambda p: bp.Bernoulli(p), [1, 1], 2),
        (lambda p: bp.Categorical([p, 1 - p]), [0, 0], 2),
        (lambda p: bp.Multinomial(3, [p, 1 - p]), [3, 0], 3),
    ],
)
def test_a_chance_above_one_earns_nothing_from_a_category_that_never_came_up(build, data, power):
    assert log_likelihood(build, data, 0.8) == pytest.approx(power * np.log(0.8))
    assert np.isnan(log_likelihood(build, data, 1.2))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda x: bp.Categorical([x, 1 - x]), "p of the Categorical"),
        (lambda x: bp.Mixture([x, 1 - x], [bp.Poisson(1), bp.Poisson(9)]), "weights of the Mixture"),
        (lambda x: bp.Mixture([0.5, 0.5], [bp.Poisson(x), bp.Poisson(9)]), "mean of the Poisson"),
        (lambda x: bp.ZeroInflated(bp.Poisson(x), 0.1), "mean of the Poisson"),
        (lambda x: bp.Truncated(bp.Normal(0, x), low=0), "sd of the Normal"),
        (lambda x: bp.Truncated(bp.Normal(0, 1), 0, x), "high of the Truncated"),
        (lambda x: bp.Uniform(0, x), "high of the Uniform"),
        (lambda x: bp.Truncated(bp.Binomial(10, 0.5), low=12), "low of the Truncated"),
        (lambda x: bp.Truncated(bp.Poisson(np.maximum(x, 0)), low=1), "low of the Truncated"),
    ],
)
def test_an_outcome_is_not_drawn_from_impossible_parameters(build, words):
    model = bp.Model()
    model.predict("y", build(model.latent("x", bp.Normal(0.5, 1))))
    with pytest.raises(bp.ModelError, match=f"{words} of 'y'"):
        model.prior().scenarios(100)


def test_a_part_that_is_never_drawn_may_be_impossible():
    model, is_open = bp.Model(), np.array([1, 0])
    model.predict("y", bp.ZeroInflated(bp.Truncated(bp.Poisson(3 * is_open), low=1), 1 - is_open))
    assert model.prior().scenarios(100)["y"].min(axis=0).tolist() == [1, 0]


def test_lower_tails_keep_their_digits():
    nearly_poisson = log_likelihood(lambda mean: bp.NegativeBinomial(np.exp(mean), 1e17), [0], np.log(50), upper=[2])
    assert nearly_poisson == pytest.approx(stats.poisson.logcdf(2, 50))
    for shape in (2, 150):
        found = log_likelihood(lambda k: bp.Weibull(k, 3000), [-np.inf], shape, upper=[2])
        assert found == pytest.approx(shape * np.log(2 / 3000))


def test_stock_outs_of_other_dates_are_refused():
    sales = pd.Series([30, 31, 20], pd.date_range("2024-01-01", periods=3))
    with pytest.raises(bp.DataError, match="other dates"):
        bp.Model().observe("sales", bp.Poisson(25), sales, censored=(sales > 30).shift(freq="D"))
