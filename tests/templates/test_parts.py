"""The demand model's parts: against closed forms, swapped by a user, and under every method."""

import pickle

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpsp_opt as bp
from bpsp_opt.templates.demand.filtering import _beyond
from bpsp_opt.templates.demand.outcomes import Selling, Sold
from bpsp_opt.templates.demand.siblings import Grouping, Hierarchy
from bpsp_opt.templates.demand.trackers import Levels

DATES = pd.date_range("2024-01-01", periods=77)
PRICES = pd.DataFrame(np.random.default_rng(0).choice([1.0, 0.8], (77, 3)), DATES, list("abc"))
WEEK = np.where(DATES.day_of_week > 4, 1.5, 1.0)[:, None]
SALES = pd.DataFrame(np.random.default_rng(0).poisson([50, 100, 200] * WEEK / PRICES**2), DATES, list("abc"))[:70]


def newsvendor():
    order, demand = cp.Variable(3, name="order", nonneg=True), cp.Parameter(3)
    cost = cp.sum(cp.pos(order - demand) + 4 * cp.pos(demand - order))
    return bp.Problem(cp.Problem(cp.Minimize(cost)), [order], {"demand": demand})


def test_the_hierarchy_is_the_joint_normal_posterior():
    rng, codes = np.random.default_rng(0), np.arange(6) % 2
    roots, score = rng.normal(size=(6, 2, 2)), rng.normal(size=(6, 2))
    information, sd, own = roots @ roots.swapaxes(1, 2), np.array([1.0, 0.5]), np.array([0.7, 0.3])
    hierarchy = Hierarchy(6, [Grouping.of_categories(codes)], np.arange(2), np.array([0.3, -1]), sd, own)
    for _ in range(30):
        hierarchy.learn(information, score, sweeps=1)
    same_group = codes[:, None] == codes
    prior = np.kron(np.ones((6, 6)), np.diag(sd**2)) + np.kron(same_group / 2 + np.eye(6), np.diag(own**2))
    precision = np.einsum("st,sab->satb", np.eye(6), information).reshape(12, 12) + np.linalg.inv(prior)
    mean = np.linalg.solve(precision, score.ravel() + np.linalg.solve(prior, np.tile([0.3, -1], 6)))
    np.testing.assert_allclose(hierarchy.values.ravel(), mean, atol=1e-6)


def test_the_level_is_a_kalman_filter():
    """Small changes about 1 are linear, so the filter must match the conditional of a joint normal."""
    values, steps, noise = 1 + 1e-5 * np.random.default_rng(0).normal(size=12), np.arange(13), np.array([0.3])
    levels = Levels(bp.demand.Level((0.2,), (0.5,), 0.6), np.ones(1), np.ones(1), np.ones(1))
    for value in values:
        levels.update(value, noise, np.ones(1), np.ones(1))
        levels.advance(np.ones(1))
    swings = np.tril(0.6 ** (steps[:, None] - steps))[:, 1:] * 0.5
    joint = 1 + 0.04 * np.minimum.outer(steps, steps) + swings @ swings.T
    gains = np.linalg.solve(joint[:-1, :-1] + 0.3 * np.eye(12), joint[-1, :-1])
    level, variance = levels.forecast()
    assert level - 1 == pytest.approx(gains @ (values - 1), abs=1e-9)
    assert variance == pytest.approx(joint[-1, -1] - gains @ joint[-1, :-1])


@pytest.mark.parametrize(("least", "mean", "shape"), [(1, 0.7, 70.0), (7, 5, 3.0), (110, 100, 20.0), (3, 10, 0.5)])
def test_a_stock_out_is_a_truncated_negative_binomial(least, mean, shape):
    exact, values = stats.nbinom(shape, shape / (shape + mean)), np.arange(least, 2000)
    chances = exact.pmf(values)
    beyond = np.average(values, weights=chances)
    left = np.average((values - beyond) ** 2, weights=chances) / exact.var()
    found = _beyond(*np.array([[least], [mean], [shape]]))
    np.testing.assert_allclose(np.ravel(found), [chances.sum(), beyond, min(left, 1)], rtol=1e-6)


@pytest.mark.parametrize(
    ("exact", "are_counts"),
    [
        (stats.nbinom(0.3, 0.4), True),
        (stats.nbinom(25, 0.2), True),
        (stats.poisson(1000), True),
        (stats.binom(16, 0.5), True),
        (stats.gamma(0.5), False),
        (stats.gamma(21), False),
    ],
)
def test_sales_are_drawn_from_the_named_distributions(exact, are_counts):
    u, mean = np.linspace(0.001, 0.999, 200), exact.mean()
    found = Sold(1, 1, 0, 1, are_counts).quantile(u, mean, exact.var() / mean**2, 0.0, 1.0)
    assert np.abs(found - exact.ppf(u)).max() <= max(are_counts, 0.02 * exact.std())
    assert np.abs(found - exact.ppf(u)).mean() < 0.01 * exact.std()


def test_paths_of_lulls_have_the_chances_of_their_chain():
    ends = 0.5 / np.arange(1, 7)[:, None]
    selling = Selling(np.array([0.0, 0.7]), np.array([0.2, 0.1]), ends / 2, ends, np.array([[1, 1, 0, 0.5, 1, 1]]).T)
    paths = selling.quantile(np.random.default_rng(0).random((40_000, 6, 2)), *selling.arrays)
    assert selling.chances()[:2, 0] == pytest.approx([0.8, 0.8 * 0.8 + 0.2 * 0.5])
    np.testing.assert_allclose(paths.mean(axis=0), selling.chances(), atol=0.012)


def test_components_multiply_to_the_mean_of_the_scenarios():
    posterior = bp.fit(bp.demand_model(SALES, 7, prices=PRICES))
    table = bp.demand.components(posterior, "c").tail(7)
    np.testing.assert_allclose(table.drop(columns="forecast").prod(axis=1), table["forecast"])
    np.testing.assert_allclose(
        table["forecast"], posterior.scenarios(4096)["demand_by_period"][..., 2].mean(0), rtol=0.01
    )
    for name, truth in {"season": WEEK[70:, 0], "price": PRICES["c"][70:] ** -2, "features": np.ones(7)}.items():
        np.testing.assert_allclose(table[name] / table[name].mean(), truth / truth.mean(), rtol=0.08)
    pytest.importorskip("matplotlib").use("agg")
    axes = bp.plots.components(posterior, "c")
    np.testing.assert_allclose(axes[3].lines[0].get_ydata()[-7:], table["price"])


def test_a_part_takes_other_priors_or_is_left_out():
    fixed = bp.demand_model(SALES, prices=PRICES, parts=[bp.demand.Price(mean=-0.5, sd=1e-4, own_sd=1e-4)])
    assert bp.fit(fixed).draws(64)["elasticity"] == pytest.approx(-0.5, abs=0.01)
    flat = bp.demand_model(SALES, without=[bp.demand.Weekdays, bp.demand.Paydays])
    assert (bp.demand.components(flat, "a")["season"] == 1).all()


def test_a_users_own_effect():
    class EveryThirdDay(bp.demand.Effect):
        def terms(self, sales):
            return [bp.demand.Term("delivery", "features", np.arange(len(sales.dates)) % 3 == 0, 0, 0.5, 0.1)]

    sales = pd.DataFrame(np.random.default_rng(0).poisson(np.resize([200, 100, 100], 60)))
    posterior = bp.fit(bp.demand_model(sales, parts=[EveryThirdDay()]))
    assert posterior.draws(256)["delivery"].mean() == pytest.approx(np.log(2), abs=0.1)


def test_every_method_applies_and_a_posterior_can_be_pickled():
    posterior = pickle.loads(pickle.dumps(bp.fit(bp.demand_model(SALES, prices=PRICES))))
    best = stats.poisson.ppf(0.8, [50, 100, 200] / PRICES.iloc[70] ** 2)
    for method in ("nvb", "lcvb", "bayes"):
        assert bp.solve(newsvendor(), posterior, method).decision["order"] == pytest.approx(best, rel=0.1)
    assert posterior.check().passed


def test_a_backtest_takes_any_forecaster():
    def perfect(past):
        return bp.Scenarios.from_quantiles("demand", SALES.iloc[[len(past)] * 2].set_axis([0.1, 0.9]), n=8)

    def fitted(past):
        return bp.fit(bp.demand_model(past, prices=PRICES))

    options = {"origins": 2, "baselines": []}
    assert bp.backtest(newsvendor(), SALES, model=perfect, **options).values["model"].abs().max() < 1e-6
    ours, default = (
        bp.backtest(newsvendor(), SALES, **options, **given) for given in ({"model": fitted}, {"prices": PRICES})
    )
    pd.testing.assert_frame_equal(ours.values, default.values)
    with pytest.raises(bp.ModelError, match="a Model, a Posterior or Scenarios"):
        bp.backtest(newsvendor(), SALES, model=lambda past: past.mean(), **options)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: bp.demand_model(SALES, prices=PRICES[:70]), "does not cover the horizon.*2024-03-11"),
        (lambda: bp.demand_model(SALES, prices=-PRICES), "negative"),
        (lambda: bp.demand_model(SALES, prices=PRICES[["a"]]), "lacks the series 'b'"),
        (lambda: bp.demand_model(SALES, attributes=pd.DataFrame({"x": [1, 2]}, ["a", "b"])), "lacks the series 'c'"),
        (lambda: bp.demand_model(SALES, attributes=[1, 2, 3]), "DataFrame"),
        (lambda: bp.demand_model(SALES, parts=[bp.demand.Price]), "must be a list such as"),
        (lambda: bp.demand_model(SALES, parts=[bp.demand.Price()] * 2), "more than one Price"),
        (lambda: bp.demand_model(SALES, without=[bp.demand.Level]), "classes of effects"),
        (lambda: bp.demand.Price(sd=0), "Price's sd"),
        (lambda: bp.demand.Level(drifts=()), "drifts"),
        (lambda: bp.demand.components(bp.Model()), "demand_model"),
        (lambda: bp.demand.components(bp.demand_model(SALES), "z"), "no series 'z'"),
    ],
)
def test_what_cannot_be_used_is_refused(call, words):
    with pytest.raises(bp.Error, match=words):
        call()
