"""The methods that only many products reach, against programs written out by hand."""

import cvxpy as cp
import numpy as np
import pytest

import bpsp_opt as bp
from bpsp_opt.algorithms import sifting
from tests import bank, cases
from tests.cases import both_languages


def shop(products, scenarios, seed=0):
    rng = np.random.default_rng(seed)
    demand = rng.gamma(4, rng.uniform(1, 9, products) * rng.lognormal(0, 0.2, (scenarios, 1)))
    price = rng.uniform(1, 5, products)
    return (rng.uniform(0.5, 2, products), rng.uniform(3, 9, products), price, 1.1 * price @ demand.mean(0)), demand


def by_hand(costs, demand, risk):
    over, short, price, budget = costs
    x = cp.Variable((1, len(over)), nonneg=True)
    losses = cp.sum(x @ over) - demand @ over + cp.pos(demand - x) @ (over + short)
    rows = []
    if isinstance(risk, bp.Entropic):
        value = (cp.log_sum_exp(risk.gamma * losses) - np.log(len(demand))) / risk.gamma
    elif isinstance(risk, bp.Robust):
        threshold, scale, (excess, terms) = cp.Variable(), cp.Variable(), cp.Variable((2, len(demand)))
        rows = [100 * excess >= losses - threshold, cp.ExpCone(excess, scale * np.ones(len(demand)), terms)]
        rows += [cp.mean(terms) <= scale]
        value = threshold + 100 * risk.radius * scale
    else:
        value = cp.mean(losses) if risk is None else risk.weight * cp.cvar(losses, risk.level)
        value += 0 if risk is None else (1 - risk.weight) * cp.mean(losses)
    return cp.Problem(cp.Minimize(value), [x @ price <= budget, *rows]).solve(
        cp.CLARABEL, canon_backend="SCIPY", max_step_fraction=0.8
    )


@both_languages
@pytest.mark.parametrize(
    "risk", [bp.CVaR(0.9), bp.CVaR(0.8, weight=0.5), bp.Entropic(1e-3), bp.Entropic(1e-2), bp.Robust(0.1)], ids=str
)
def test_risk_measures_are_exact_on_given_scenarios(language, risk):
    costs, demand = shop(50, 120)
    result = bp.solve(cases.products(language, *costs, risk=risk), bp.Scenarios({"demand": demand}))
    assert result.value == pytest.approx(by_hand(costs, demand, risk), rel=2e-6)


@pytest.mark.parametrize("integer", [False, True])
def test_cvar_under_a_posterior_is_solved_as_finely_as_its_sample(integer):
    costs, demand = shop(50, 8)
    model = bp.Model()
    busy = model.predict("busy", bp.LogNormal(0, 0.2))
    model.predict("demand", bp.Poisson(busy * demand.mean(axis=0)))
    problem = cases.products("cvxpy", *costs, integer=integer, risk=bp.CVaR(0.9))
    result = bp.solve(problem, bp.fit(model), n_scenarios=512)
    least = by_hand(costs, result.scenarios["demand"], bp.CVaR(0.9))
    assert least * (1 - 1e-6) <= bp.evaluate(problem, result, result.scenarios).value <= least * 1.005


def test_sifting_gives_the_optimum_and_its_shadow_price():
    costs, demand = shop(sifting.LEAST_ROWS + 200, 24)
    result = bp.solve(cases.products("pyomo", *costs), bp.Scenarios({"demand": demand}))
    assert result.value == pytest.approx(by_hand(costs, demand, None), rel=1e-7)
    richer = bp.solve(cases.products("pyomo", *costs[:3], costs[3] + 0.01), bp.Scenarios({"demand": demand}))
    assert result.duals["budget"] == pytest.approx((richer.value - result.value) / 0.01, rel=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_sifting_on_random_programs(seed, monkeypatch):
    answers, sifted = [], sifting._sifted
    monkeypatch.setattr(sifting, "LEAST_ROWS", 0)
    monkeypatch.setattr(sifting, "_sifted", lambda *arguments: answers.append(sifted(*arguments)) or answers[-1])
    monkeypatch.setattr("bpsp_opt.algorithms.separable.SEGMENTS", 1)
    dense = bank.large_program("separable", seed, decisions=40, scenarios=60)
    result = bp.solve(dense.problem("stacked"), dense.scenarios)
    assert (result.algorithm, result.value) == ("separable", pytest.approx(dense.optimum(), rel=1e-7))
    assert any(answers)
