import numpy as np
import pytest
from scipy import optimize, stats

import bpsp_opt as bp
from tests import cases
from tests.cases import both_languages, newsvendor


@both_languages
@pytest.mark.parametrize(
    ("model", "short", "order", "value"),
    [
        (cases.exponential_demand(), 19, 6.0968, 6.6819),
        (cases.regression_demand(18), 9, 87.504, 14.896),
        (cases.regression_demand(34), 9, 162.956, 30.999),
        (cases.exponential_demand(bp.HalfFlat()), 19, cases.A_DATA.sum() * (20 ** (1 / 6) - 1), None),
    ],
)
def test_the_default_is_the_bayes_decision(language, model, short, order, value):
    result = bp.solve(newsvendor(language, 1, short), bp.fit(model, "meanfield"))
    assert result.method == "bayes" and result.decision["order"] == pytest.approx(order, rel=0.005)
    assert value is None or result.value == pytest.approx(value, rel=0.005)


def test_plug_in_decisions():
    posterior = bp.fit(cases.exponential_demand(), "mle")
    assert bp.solve(newsvendor("pyomo", 1, 19), posterior).decision["order"] == pytest.approx(6.1712, rel=0.001)


def test_lcvb_over_point_masses_against_brute_force():
    def worst(a):
        def negative(rate):
            risk = a - 1 / rate + 20 * np.exp(-rate * a) / rate
            return -(
                stats.invgamma.logpdf(rate, 3, scale=2) + 5 * np.log(rate) - rate * cases.A_DATA.sum() + np.log(risk)
            )

        return -negative(np.linspace(0.05, 2, 20000)).min()

    expected = optimize.minimize_scalar(worst, bounds=(3, 12), method="bounded").x
    result = bp.solve(newsvendor("pyomo", 1, 19), bp.fit(cases.exponential_demand(), "map"), "lcvb")
    assert result.decision["order"] == pytest.approx(expected, rel=0.005)


@both_languages
def test_integer_lcvb_does_not_stop_early(language):
    model = bp.Model()
    t = model.latent("t", bp.MultivariateNormal([0, 0], [[1, 0.9], [0.9, 1]]))
    model.derive("cost", np.stack([1.0, np.exp(2 * t[0] - 2 * t[1] - 0.6)]))
    problem, posterior = cases.choice(language, 2), bp.fit(model, "meanfield")
    picks = {method: bp.solve(problem, posterior, method) for method in ("nvb", "lcvb", "bayes")}
    assert {method: list(result.decision["pick"]) for method, result in picks.items()} == {
        "nvb": [1, 0],
        "lcvb": [0, 1],
        "bayes": [0, 1],
    }
    assert picks["bayes"].value == pytest.approx(0.819, rel=0.005)


@both_languages
@pytest.mark.parametrize("seed", range(3))
def test_a_rare_loss_is_insured(language, seed):
    model = bp.Model()
    usual = model.predict("usual", bp.Normal(50, 10))
    model.derive("cost", usual + np.stack([1e5 * model.predict("fire", bp.Bernoulli(2e-4)), 2.0]))
    result = bp.solve(cases.choice(language, 2), bp.fit(model), seed=seed)
    assert list(result.decision["pick"]) == [0, 1] and result.resolution < 2e-4 and "may be missed" in str(result)


def test_an_infinite_expectation_still_has_a_decision_but_no_value():
    model = bp.Model()
    demand = bp.LogNormal(model.latent("mu", bp.Flat()), np.exp(model.latent("log_sigma", bp.Flat())))
    model.observe("history", demand, [12, 30, 55, 8, 21])
    model.predict("demand", demand)
    results = [bp.solve(newsvendor("pyomo", 1, 9), bp.fit(model), seed=seed) for seed in range(4)]
    # One run's chains leave this quantile an error of about 0.5%.
    assert np.mean([result.decision["order"] for result in results]) == pytest.approx(71.84, rel=0.01)
    assert all(not np.isfinite(result.value) and "too heavy" in str(result) for result in results)
    assert np.isfinite(bp.solve(newsvendor("pyomo", 1, 9), cases.known(bp.LogNormal(3, 1.5))).value)


def test_a_method_that_does_not_fit_its_source_is_an_error():
    model, problem = cases.exponential_demand(), newsvendor("pyomo", 1, 9)
    for source, method in [
        (bp.fit(model).refine(), "nvb"),
        (bp.fit(model).refine(), "lcvb"),
        (bp.fit(model, "laplace"), "lcvb"),
    ]:
        with pytest.raises(bp.ModelError, match="needs a variational"):
            bp.solve(problem, source, method)
    with pytest.raises(bp.ModelError, match="own attitude"):
        bp.solve(newsvendor("pyomo", 1, 9, risk=bp.CVaR(0.9)), bp.fit(model), "lcvb")
