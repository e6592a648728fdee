"""Decisions whose exact values come from quadrature, enumeration or a closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import bpsp_opt as bp
from tests import cases
from tests.cases import both_languages, every_spelling, newsvendor


def order(problem, source, method="auto", **options):
    return bp.solve(problem, source, method, **{"n_scenarios": 16384, **options}).decision["order"]


@every_spelling
def test_exponential_newsvendor(language, spelling):
    problem, posterior = newsvendor(language, 1, 19, spelling), bp.fit(cases.exponential_demand())
    assert order(problem, posterior, "nvb") == pytest.approx(6.0933, rel=0.005)
    assert order(problem, posterior, "lcvb") == pytest.approx(6.1046, rel=0.005)


@both_languages
@pytest.mark.parametrize("spelling", ["balance", "profit"])
@pytest.mark.parametrize(("x", "nvb", "lcvb"), [(18, 88.059, 87.985), (34, 153.077, 157.042)])
def test_correlated_latents(language, spelling, x, nvb, lcvb):
    problem, posterior = newsvendor(language, 1, 9, spelling), bp.fit(cases.regression_demand(x), "meanfield")
    assert order(problem, posterior, "nvb") == pytest.approx(nvb, rel=0.001)
    result = bp.solve(problem, posterior, "lcvb", n_scenarios=16384)
    assert result.decision["order"] == pytest.approx(lcvb, rel=0.001)
    assert result.status == "local" and result.posterior is posterior and result.calibrated is not posterior
    assert abs(result.value - bp.evaluate(problem, result, posterior, seed=5, method="nvb").value) < 0.03


@both_languages
@pytest.mark.parametrize("method", ["nvb", "lcvb"])
def test_whole_orders_within_a_budget(language, method):
    problem = cases.products(language, [1, 2, 0.5], [6, 7, 4], [3, 5, 2], 120, integer=True)
    result = bp.solve(problem, bp.fit(cases.poisson_products()), method)
    assert list(result.decision["order"]) == [6, 10, 26]
    assert result.value == pytest.approx(27.178, rel=0.005)


@both_languages
def test_staffing_table(language):
    result = bp.solve(cases.choice(language, len(cases.D_AGENTS)), bp.fit(cases.staffing()), "nvb")
    assert cases.D_AGENTS @ result.decision["pick"] == 17
    assert result.value == pytest.approx(18.620, rel=0.001)
    assert result.algorithm == "averaged"


@pytest.mark.parametrize("method", ["nvb", "lcvb"])
def test_scale_and_constants_do_not_move_the_decision(method):
    posterior = bp.fit(cases.exponential_demand())
    usual = bp.solve(newsvendor("pyomo", 1, 19), posterior, method)
    for options in [{"scale": 1e-7}, {"scale": 1e7}, *[{"constant": 1e6}] * (method == "nvb")]:
        result = bp.solve(newsvendor("pyomo", 1, 19, **options), posterior, method)
        assert result.decision["order"] == pytest.approx(usual.decision["order"], rel=1e-9)
        assert len(result.scenarios) == len(usual.scenarios)


def test_reordering_labels_does_not_move_the_decision():
    table = pd.DataFrame(np.random.default_rng(0).gamma([2, 9, 30], size=(99, 3)), columns=["é", "b c", "=a"])
    decisions = [
        bp.solve(
            cases.products("pyomo", [1] * 3, [4] * 3, [1] * 3, 99, labels=index),
            bp.Scenarios({"demand": table[columns]}),
        )
        .decision["order"]
        .sort_index()
        for index in (table.columns, table.columns[::-1])
        for columns in (table.columns, sorted(table.columns))
    ]
    for decision in decisions:
        np.testing.assert_allclose(decision, table.quantile(0.8, interpolation="higher").sort_index())


def test_an_offset_is_the_users_and_must_make_the_loss_positive():
    posterior = bp.fit(cases.regression_demand(34), "meanfield")
    shifted = newsvendor("pyomo", 1, 9, constant=-500)
    assert order(shifted, posterior, bp.LCVB(offset=500)) == pytest.approx(157.042, rel=0.001)
    assert order(shifted, posterior, bp.LCVB(offset=1e6)) == pytest.approx(153.077, rel=0.001)
    with pytest.raises(bp.ModelError, match="offset"):
        order(shifted, posterior, bp.LCVB(offset=1))


def test_lcvb_survives_a_sampled_risk_of_zero():
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(1, 1))
    model.observe("sales", bp.Poisson(rate), np.zeros(300))
    model.predict("demand", bp.Poisson(rate))
    assert order(newsvendor("pyomo", 1, 9, integer=True), bp.fit(model), "lcvb", n_scenarios=2048) == 0


def test_the_default_sample_meets_its_tolerance_and_its_error_is_honest():
    rng = np.random.default_rng(0)
    mean, sd = rng.uniform(50, 100, 60), rng.uniform(5, 10, 60)
    problem, posterior = (
        cases.products("cvxpy", np.ones(60), np.full(60, 9), np.ones(60), 1e9),
        cases.known(bp.Normal(mean, sd)),
    )
    loose, tight = (bp.solve(problem, posterior, tol=tol) for tol in (1e-2, 1e-6))
    assert len(loose.scenarios) < len(tight.scenarios)
    best = cases.normal_newsvendor_risk(mean + sd * stats.norm.ppf(0.9), mean, sd, 1, 9).sum()
    true = cases.normal_newsvendor_risk(loose.decision["order"], mean, sd, 1, 9).sum()
    assert true < best * 1.001 and abs(loose.value - true) < 5 * loose.stderr


def test_evaluate_against_the_closed_form():
    evaluation = bp.evaluate(newsvendor("cvxpy", 1, 9), {"order": 110}, cases.known(bp.Normal(100, 20)))
    assert evaluation.value == pytest.approx(
        cases.normal_newsvendor_risk(110, 100, 20, 1, 9), abs=5 * evaluation.stderr
    )
    exact = bp.evaluate(newsvendor("pyomo", 1, 9, "profit"), {"order": 4}, bp.Scenarios({"demand": [2, 6]}, [1, 3]))
    assert (list(exact.values), exact.value, exact.stderr, exact.infeasible_share) == ([16, 36], 31, 0, 0)


def test_lcvb_without_outcomes_against_quadrature():
    """G = (a - theta)^2 + 1 is not linear in a, and theta is a latent, so there is no inner sample."""
    import cvxpy as cp

    model = bp.Model()
    model.latent("theta", bp.LogNormal(0, 0.4))
    a, theta = cp.Variable(name="order"), cp.Parameter()
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.square(a - theta) + 1)), [a], {"theta": theta})
    nodes, weights = np.polynomial.hermite_e.hermegauss(60)

    def worst(x):
        def negative(q):
            z = q[0] + np.exp(q[1]) * nodes
            return -(weights @ (np.log((x - np.exp(z)) ** 2 + 1) - z**2 / 0.32) / weights.sum() + q[1])

        return -optimize.minimize(negative, [0, -0.9]).fun

    expected = optimize.minimize_scalar(worst, bounds=(0.5, 2), method="bounded").x
    assert order(problem, bp.fit(model), "lcvb", n_scenarios=2048) == pytest.approx(expected, rel=0.005)
