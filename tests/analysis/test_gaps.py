from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpsp_opt as bp
from tests import cases
from tests.cases import newsvendor


def true_gap(order, x):
    mean, sd = cases.regression_mean(x)
    orders = np.array([order, mean + np.hypot(sd, 8) * stats.norm.ppf(0.9)])
    return -np.diff(cases.normal_newsvendor_risk(orders, mean, np.hypot(sd, 8), 1, 9)).item()


@pytest.mark.parametrize(("x", "seeds"), [pytest.param(34, range(100), marks=pytest.mark.slow), (24, range(100, 200))])
def test_the_bayes_bound_covers_and_is_tight(x, seeds):
    """The true gaps are about 20% and 1% of the value."""
    problem, posterior, ratios = newsvendor("pyomo", 1, 9), bp.fit(cases.regression_demand(x), "meanfield"), []
    for seed in seeds:
        result = bp.solve(problem, posterior, "nvb", n_scenarios=512, seed=seed)
        gap = true_gap(result.decision["order"], x)
        ratios.append((bp.optimality_gap(result, seed=seed).bayes / gap, gap / result.value))
    ratios, sizes = np.array(ratios).T
    assert np.mean(ratios >= 1) >= 0.92 and ratios[sizes > 0.01].max(initial=1) < 1.3


def test_regret_distances_and_evidence():
    problem, model = newsvendor("cvxpy", 1, 9), cases.regression_demand(34)
    bayes = bp.optimality_gap(bp.solve(problem, bp.fit(model)))
    assert bayes.regret == pytest.approx(44.66, rel=0.02) and bayes.bayes < 0.03
    design = np.column_stack([np.ones(8), cases.B_X])
    evidence = stats.multivariate_normal.logpdf(
        cases.B_DEMAND, cov=64 * np.eye(8) + design @ np.diag([1e4, 1e2]) @ design.T
    )
    assert bayes.evidence == pytest.approx((evidence, evidence), abs=1e-3) and bayes.kl < 1e-3
    naive = bp.optimality_gap(bp.solve(problem, bp.fit(model, "meanfield"), "nvb"))
    assert (
        naive.decision_distance == pytest.approx(162.956 - 153.077, rel=0.03)
        and naive.radius >= naive.decision_distance
    )
    assert naive.evidence[0] < evidence and naive.evidence[1] is None and "k-hat is too high" in str(naive)
    with pytest.raises(bp.ModelError, match="posterior"):
        bp.optimality_gap(bp.solve(problem, bp.Scenarios({"demand": [1.0]})))


def test_the_bracket_holds_the_evidence_where_q_is_not_exact():
    model = bp.Model()
    theta = model.latent("theta", bp.Normal(0, 1))
    model.observe("y", bp.Normal(theta**2, 1), [0.0])
    model.predict("demand", bp.Normal(50 + theta, 5))
    low, high = bp.optimality_gap(bp.solve(newsvendor("pyomo", 1, 9), bp.fit(model))).evidence
    assert low < np.log(stats.norm.expect(lambda t: stats.norm.pdf(t**2))) < high


def simulate(size, rng):
    return rng.exponential(2, size)


def exponential_model(data):
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(1, 1))
    model.observe("history", bp.Exponential(rate), data)
    model.predict("demand", bp.Exponential(rate))
    return model


def small_study(**options):
    return bp.study(
        newsvendor("pyomo", 1, 9),
        cases.known(bp.Exponential(0.5)),
        simulate,
        exponential_model,
        n_scenarios=2048,
        **options,
    )


def test_a_study_finds_the_rates_of_the_theory():
    """The rates are limits, so the smallest history must already outweigh the prior."""
    rates = small_study(sizes=[40, 400, 4000], methods=["nvb", "plug-in"], replications=40).rates
    for gap, rate in {"value_error": -0.5, "decision_error": -0.5, "regret": -1}.items():
        assert (abs(rates[gap] - rate) < 3 * rates[f"{gap}_stderr"]).all() and (rates[f"{gap}_stderr"] < 0.1).all()


def test_every_executor_gives_the_same_numbers():
    alone = small_study(sizes=[5, 20], replications=2).runs
    for executor in (ThreadPoolExecutor(2), ProcessPoolExecutor(2, get_context("spawn"))):
        with executor:
            pd.testing.assert_frame_equal(small_study(sizes=[5, 20], replications=2, executor=executor).runs, alone)
