"""Rows that hold on average, without tying the scenarios together."""

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import optimize, stats

import bpsp_opt as bp
from tests import cases


def categories(seed, products, groups, integer=False, rush=None, scenarios=30):
    """The problem, its scenarios, and the same written out by hand."""
    rng = np.random.default_rng(seed)
    demand = rng.gamma(3, rng.lognormal(1, 1, products), (scenarios, products))
    demand, weights = demand.round() if seed % 2 else demand, rng.dirichlet(np.full(scenarios, 9))
    price, holding, penalty = rng.uniform(1, 5, products), rng.uniform(0, 1, products), seed % 3 * 0.5
    member = np.arange(products) % groups == np.arange(groups)[:, None]

    def parts(x, d, size):
        short, rushed = cp.Variable(size, nonneg=True), cp.Variable(size, nonneg=True)
        loss = cp.pos(x - d) @ holding + (penalty * short + (rush or 0) * rushed) @ np.ones(products)
        return loss, (short - 0.08 * d) @ member.T, [x + short + (rushed if rush else 0) >= d]

    x, d = cp.Variable(products, name="x", nonneg=True, integer=integer), cp.Parameter(products)
    loss, excess, rows = parts(x, d, products)
    program = cp.Problem(cp.Minimize(price @ x + loss), [*rows, fill := excess <= 0])
    losses, excesses, rows = parts(x[None], demand, demand.shape)
    by_hand = cp.Problem(cp.Minimize(price @ x + weights @ losses), [weights @ excesses <= 0, *rows])
    with np.errstate(invalid="ignore"):  # CVXPY multiplies infinite bounds by zero
        by_hand.solve(cp.HIGHS, canon_backend="SCIPY", mip_rel_gap=0)
    return (
        bp.Problem(program, [x], {"d": d}, "rest", [bp.OnAverage(fill)]),
        bp.Scenarios({"d": demand}, weights),
        by_hand,
    )


@pytest.mark.parametrize(("products", "groups"), [(1, 1), (12, 3), (12, 12), (150, 4)])
@pytest.mark.parametrize("seed", range(3))
def test_against_the_extensive_form(products, groups, seed):
    problem, scenarios, by_hand = categories(seed, products, groups)
    for algorithm in (None, "extensive"):
        result = bp.solve(problem, scenarios, algorithm=algorithm)
        assert (result.algorithm, result.status) == (algorithm or "separable", "optimal")
        assert [result.value, result.bound] == pytest.approx([by_hand.value] * 2, rel=1e-6)
        assert result.constraints["met"].all()
        prices = result.duals[problem.relax[0].constraint]
        assert prices == pytest.approx(by_hand.constraints[0].dual_value, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize("seed", range(2))
def test_whole_orders(seed):
    problem, scenarios, by_hand = categories(seed, 6, 2, integer=True, scenarios=10)
    result = bp.solve(problem, scenarios)
    assert (result.algorithm, result.value) == ("separable", pytest.approx(by_hand.value, rel=1e-6))


def test_recourse_that_can_buy_service_is_priced():
    problem, scenarios, by_hand = categories(1, 6, 2, rush=6)
    assert bp.solve(problem, scenarios).trace["reason"].str.contains("dearer recourse").any()
    for algorithm in ("benders", "extensive"):
        result = bp.solve(problem, scenarios, algorithm=algorithm)
        assert (result.status, result.value) == ("optimal", pytest.approx(by_hand.value, rel=1e-6))
        prices = result.duals[problem.relax[0].constraint]
        assert prices == pytest.approx(by_hand.constraints[0].dual_value, rel=1e-3)


def test_a_price_has_pyomos_sign():
    def solved(allowed):
        m = pyo.ConcreteModel()
        m.x, m.short, m.d = pyo.Var(bounds=(0, None)), pyo.Var(bounds=(0, None)), pyo.Param(mutable=True)
        m.cover, m.fill = pyo.Constraint(expr=m.x + m.short >= m.d), pyo.Constraint(expr=m.short <= allowed)
        m.cost = pyo.Objective(expr=3 * m.x)
        return bp.solve(
            bp.Problem(m, [m.x], {"d": m.d}, "rest", [bp.OnAverage(m.fill)]), bp.Scenarios({"d": [5.0, 9, 20]})
        )

    assert solved(1).duals["fill"] == pytest.approx((solved(1.1).value - solved(1).value) / 0.1)


def test_hundreds_of_products_against_their_true_distribution():
    mean, price = np.geomspace(3, 300, 300), np.random.default_rng(0).uniform(1, 5, 300)
    x, d = cp.Variable(300, name="x", nonneg=True), cp.Parameter(300)
    fill = cp.sum(cp.pos(d - x)) <= 0.05 * cp.sum(d)
    problem = bp.Problem(cp.Problem(cp.Minimize(price @ x), [fill]), [x], {"demand": d}, relax=[bp.OnAverage(fill)])
    result = bp.solve(problem, cases.known(bp.Exponential(1 / mean)), n_scenarios=1024)

    def unmet(stock):
        return mean @ np.exp(-stock / mean) / mean.sum()

    def stock(multiplier):
        return stats.expon.isf(price / multiplier, scale=mean)

    best = price @ stock(optimize.brentq(lambda multiplier: unmet(stock(multiplier)) - 0.05, 6, 1e3))
    assert result.status == "optimal" and unmet(x.value) < 0.0503 and result.value < 1.005 * best
