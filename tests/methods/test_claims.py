"""Service levels and values are claimed only where fresh scenarios support them."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import bpsp_opt as bp
from bpsp_opt.methods.sampling import sizes
from tests import cases
from tests.cases import newsvendor
from tests.methods.test_risk import all_covered


@pytest.mark.parametrize(
    ("rows", "dist", "exact"),
    [
        (200, bp.Normal(100, 20), stats.norm(100, 20)),
        pytest.param(1000, bp.Gamma(2, 0.1), stats.gamma(2, scale=10), marks=pytest.mark.slow),
    ],
)
def test_a_joint_level_on_many_rows(rows, dist, exact):
    result = bp.solve(all_covered("cvxpy", np.ones(rows), 0.95), cases.known(dist, rows))
    best = rows * exact.ppf(0.95 ** (1 / rows))
    assert 0.948 <= exact.cdf(result.decision["x"]).prod() <= 0.965
    assert result.status == "local" and result.bound <= best and result.value <= 1.05 * best


def fill_rates(products):
    mean, x, d = np.geomspace(3, 300, products), cp.Variable(products, name="x", nonneg=True), cp.Parameter(products)
    fill = (cp.sum(cp.pos(d - x)) <= 0.05 * cp.sum(d)).set_label("fill")
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.sum(x)), [fill]), [x], {"demand": d}, relax=[bp.OnAverage(fill)])

    def unmet(stock):
        shortage = mean * stats.gamma.sf(stock, 3, scale=mean / 2) - stock * stats.gamma.sf(stock, 2, scale=mean / 2)
        return shortage.sum() / mean.sum()

    return problem, cases.known(bp.Gamma(2, 2 / mean)), unmet


def test_a_fill_rate_that_a_small_sample_overfits_is_tightened():
    problem, source, unmet = fill_rates(30)
    result = bp.solve(problem, source, n_scenarios=32)
    row = result.constraints.iloc[0]
    assert row["met"] and 0.045 < unmet(result.decision["x"]) < 0.0515
    assert row["achieved"] - row["target"] == pytest.approx((unmet(result.decision["x"]) - 0.05) * 2000, abs=4)


def test_a_missed_target_is_never_optimal(monkeypatch):
    monkeypatch.setattr(sizes, "MAX_CORRECTIONS", 0)
    result = bp.solve(*fill_rates(30)[:2], n_scenarios=8)
    assert (
        result.status == "target_missed" and "not met" in str(result) and "misses its target for 'fill'" in str(result)
    )


def test_hundreds_of_means_are_all_met():
    x, d = cp.Variable(300, name="x"), cp.Parameter(300)
    problem = bp.Problem(
        cp.Problem(cp.Minimize(cp.sum(x)), [row := x >= d]), [x], {"demand": d}, relax=[bp.OnAverage(row)]
    )
    result = bp.solve(problem, cases.known(bp.LogNormal(0, 1), 300), n_scenarios=32)
    assert result.status == "optimal" and result.constraints["met"].all()
    assert result.decision["x"].mean() >= np.exp(0.5) and result.decision["x"].min() > 0.98 * np.exp(0.5)


def stocks(count, **options):
    return cases.products("cvxpy", np.ones(count), np.full(count, 4), np.zeros(count) + 1e-9, 1e9, **options)


@pytest.mark.parametrize(
    "heavy", [bp.HalfCauchy(0.1), bp.InverseGamma(0.8, 1), bp.StudentT(1, 10, 1), bp.LogNormal(0, 5)]
)
def test_one_product_without_a_usable_mean_among_many(heavy):
    model = bp.Model()
    parts = [model.predict("light", bp.Gamma(9, 0.1), size=300), model.predict("heavy", heavy, size=1)]
    model.derive("demand", np.concatenate(parts))
    source = bp.fit(model)
    result = bp.solve(stocks(301), source, n_scenarios=64)
    evaluation = bp.evaluate(stocks(301), result, source, n_scenarios=256)
    assert not np.isfinite([result.value, result.stderr, evaluation.value, evaluation.mean]).any()
    assert "too heavy" in str(result)


@pytest.mark.parametrize(
    "dist", [bp.LogNormal(3, 1.5), bp.StudentT(3, 50, 5), bp.ZeroInflated(bp.Gamma(2, 0.1), 0.9999)]
)
def test_a_long_tail_with_a_mean_keeps_its_value(dist):
    assert np.isfinite(bp.solve(stocks(100), cases.known(dist, 100), n_scenarios=64).value)


def test_a_tail_that_the_risk_ignores_or_a_cap_cuts_is_no_obstacle():
    x, gain = cp.Variable(name="x"), cp.Parameter()
    problem = bp.Problem(cp.Problem(cp.Maximize(gain * x), [x >= 0, x <= 1]), [x], {"demand": gain}, risk=bp.CVaR(0.5))
    source = cases.known(bp.HalfCauchy(1))
    assert bp.solve(problem, source).value == pytest.approx(2 * np.log(2) / np.pi, rel=1e-3)
    assert np.isfinite(bp.solve(newsvendor("cvxpy", 1, 4, "profit"), source).value)


@pytest.mark.parametrize(("products", "gamma"), [(1, 0.01), (1, 0.03), (1, 0.1), (200, 0.002), (200, 0.02)])
def test_an_entropic_value_is_right_or_refused(products, gamma):
    problem, source = stocks(products, risk=bp.Entropic(gamma)), cases.known(bp.Normal(100, 20), products)
    try:
        result = bp.solve(problem, source, n_scenarios=512)
    except bp.SolverError as error:
        assert gamma * np.sqrt(products) >= 0.03 and "too rare" in str(error)
        assert not np.isfinite(bp.evaluate(problem, {"order": np.full(products, 120)}, source).value)
        return
    demand = np.linspace(-500, 700, 12001)
    losses = cases.newsvendor_loss(result.decision["order"][:, None], demand, 1, 4)
    true = special.logsumexp(stats.norm(100, 20).logpdf(demand) + gamma * losses, axis=1, b=0.1).sum() / gamma
    assert result.value == pytest.approx(true, abs=5 * result.stderr)


def test_no_exponential_tilt_of_a_lognormal_has_a_mean():
    source = cases.known(bp.LogNormal(4, 0.3))
    with pytest.raises(bp.SolverError, match="too heavy"):
        bp.solve(newsvendor("cvxpy", 1, 4, risk=bp.Entropic(0.002)), source)
    assert bp.solve(newsvendor("cvxpy", 1, 4, risk=bp.Robust(0.05)), source).value == np.inf
    for light in (bp.Gamma(0.3, 0.1), bp.NegativeBinomial(5, 0.5), bp.Poisson(0.2), bp.Weibull(1, 5)):
        assert np.isfinite(bp.solve(newsvendor("cvxpy", 1, 4, risk=bp.Entropic(0.002)), cases.known(light)).value)


@cases.both_languages
@pytest.mark.parametrize("radius", [1e-3, 0.3, 50])
def test_robust_against_its_dual(language, radius):
    rng = np.random.default_rng(0)
    demand, weights = rng.gamma(9, 2, 25), rng.dirichlet(np.full(25, 5))

    def worst(order):
        losses = cases.newsvendor_loss(order, demand, 1, 4)

        def dual(log_scale):
            return np.exp(log_scale) * (radius + special.logsumexp(losses / np.exp(log_scale), b=weights))

        return optimize.minimize_scalar(dual, bounds=(-20, 10), method="bounded", options={"xatol": 1e-9}).fun

    best = optimize.minimize_scalar(worst, bounds=(5, 40), method="bounded", options={"xatol": 1e-8})
    result = bp.solve(newsvendor(language, 1, 4, risk=bp.Robust(radius)), bp.Scenarios({"demand": demand}, weights))
    assert (result.value, result.status) == (pytest.approx(best.fun, rel=1e-5), "optimal")


@pytest.mark.parametrize(("over", "sd"), [("outcomes", 5), ("latents", 3)])
def test_robust_under_a_posterior(over, sd):
    model, x, cost = bp.Model(), cp.Variable(name="x"), cp.Parameter()
    model.predict("cost", bp.Normal(model.latent("mean", bp.Normal(10, 3)), 4))
    program = cp.Problem(cp.Minimize(cost * x + 20 * (1 - x)), [x >= 0, x <= 1])
    result = bp.solve(bp.Problem(program, [x], {"cost": cost}, risk=bp.Robust(0.5, over)), bp.fit(model))
    assert result.value == pytest.approx(10 + sd, rel=0.005)


def test_judging_uses_the_posterior_that_solve_uses():
    problem, posterior = newsvendor("pyomo", 1, 9), bp.fit(cases.regression_demand(34), "meanfield")
    mean, sd = cases.regression_mean(34)
    exact = cases.normal_newsvendor_risk(160, mean, np.hypot(sd, 8), 1, 9)
    assert bp.evaluate(problem, {"order": 160}, posterior).value == pytest.approx(exact, rel=0.01)
    table = bp.compare(problem, posterior, {"mine": {"order": 160}})
    assert table["value"].item() == pytest.approx(exact, rel=0.01)
    assert bp.evaluate(problem, {"order": 160}, posterior, method="nvb").value < 0.7 * exact
    assert bp.value_of_information(problem, posterior).evpi == pytest.approx(30.999, rel=0.01)


def test_the_size_biased_mean_is_of_the_model_risk():
    model, a, d = bp.Model(), cp.Variable(name="a"), cp.Parameter()
    model.predict("d", bp.Normal(model.latent("mu", bp.Normal(0, 1.5)), 2))
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.abs(a - d))), [a], {"d": d})
    mu = stats.norm.ppf(np.arange(0.5, 1e5) / 1e5, 0, 1.5)
    risk = cases.normal_newsvendor_risk(0, mu, 2, 1, 1)
    found = bp.evaluate(problem, {"a": 0}, bp.fit(model)).size_biased_mean
    assert found == pytest.approx(np.mean(risk**2) / np.mean(risk), rel=0.01)
    grouped = bp.Scenarios({"d": [1.0, 3, 5, 7]}, groups=[0, 0, 1, 1])
    assert bp.evaluate(problem, {"a": 0}, grouped).size_biased_mean == pytest.approx((4 + 36) / 8)


@pytest.mark.parametrize("change", [pd.Series({"c": 7, "a": 5, "B": 6}), pd.DataFrame({"c": [7], "a": [5], "B": [6]})])
def test_a_what_if_with_a_mistyped_label(change):
    with pytest.raises(bp.DataError, match=r"no value for 'b'.*'B'"):
        bp.Scenarios({"d": pd.DataFrame({"a": [1.0], "b": [10.0], "c": [100.0]})}).assign(d=change)


def test_a_knapsack_whose_small_sample_has_no_shortfall():
    rng, x, weight = np.random.default_rng(0), cp.Variable(50, name="x"), cp.Parameter(50)
    mean, worth = rng.uniform(5, 15, (2, 50))
    program = cp.Problem(cp.Maximize(worth @ x), [fits := weight @ x <= 200, x >= 0, x <= 1])
    problem = bp.Problem(program, [x], {"demand": weight}, relax=[bp.Chance(fits, 0.99)])
    result = bp.solve(problem, cases.known(bp.Normal(mean, 0.3 * mean)), n_scenarios=32)
    assert 0.989 <= stats.norm.cdf(200, mean @ x.value, np.linalg.norm(0.3 * mean * x.value)) <= 0.995
    exact = [mean @ x + stats.norm.ppf(0.99) * cp.norm(cp.multiply(0.3 * mean, x)) <= 200, x >= 0, x <= 1]
    assert result.value >= 0.97 * cp.Problem(program.objective, exact).solve()
