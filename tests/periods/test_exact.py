"""Policies against dynamic programs. `python -m benchmarks.periods` runs every case in both languages."""

from dataclasses import replace

import numpy as np
import pyomo.environ as pyo
import pytest
from scipy.optimize import brentq
from scipy.stats import poisson

import bpsp_opt as bp
from benchmarks.jobs.stock import CASES, Case

# Zipkin's lost-sales test bed is the last eight.
KNOWN = [114.031, 332.177, 51.121, 80.686, 86.845, 90.097, 92.005, 143.097, 166.304, 180.930, 190.808]
FIRST_ORDERS = [16, 67, 17, 6, 5, 5, 4, 8, 8, 7, 7]
SHORTER = {
    "lead 1": replace(CASES["lead 1, penalty 4"], means=(5,) * 8),
    "lead 3": replace(CASES["lead 3, penalty 19"], means=(5,) * 8),
}


@pytest.mark.parametrize(("name", "cost", "first"), list(zip(CASES, KNOWN, FIRST_ORDERS)))
def test_the_dynamic_programs_give_the_known_optima(name, cost, first):
    by_order = CASES[name].exact()
    assert by_order.min() == pytest.approx(cost, abs=0.01) and by_order.argmin() == first


@pytest.mark.parametrize(
    ("name", "language"),
    [
        ("capacity", "pyomo"),
        ("set-ups", "pyomo"),
        ("learning", "cvxpy"),
        ("lead 1", "cvxpy"),
        pytest.param("lead 3", "pyomo", marks=pytest.mark.slow),
    ],
)
def test_a_policy_is_near_the_optimum_and_never_better(name, language):
    case = (CASES | SHORTER)[name]
    result = bp.solve(getattr(case, f"in_{language}")(), case.posterior())
    by_order, orders = case.exact(), np.asarray(result.decision["order"])
    assert result.algorithm == "sddp" and result.status == "local"
    assert np.isnan(orders[1:]).all()
    assert np.interp(orders[0], np.arange(len(by_order)), by_order) <= 1.005 * by_order.min()
    assert by_order.min() - 5 * result.stderr <= result.value <= (1.03 if case.setup else 1.02) * by_order.min()
    assert result.bound <= result.value


@pytest.mark.parametrize("method", ["nvb", "lcvb"])
def test_a_variational_policy_learns_as_it_goes(method):
    """Its own value is under q, so it is run on the true process."""
    case, rng = replace(CASES["learning"], means=(10,) * 4), np.random.default_rng(0)
    result = bp.solve(case.in_pyomo(), case.posterior(), method=method)
    demand = rng.poisson(rng.gamma(3, 1 / 0.3, (20_000, 1)), (20_000, 4))
    net = np.cumsum(result.simulate(bp.Scenarios({"demand": demand}))["order"] - demand, axis=1)
    costs = np.maximum(net, -9 * net).sum(axis=1)
    error = 4 * costs.std() / np.sqrt(len(costs))
    assert case.exact().min() - error <= costs.mean() <= 1.02 * case.exact().min() + error


def test_a_fill_rate_is_met_at_about_the_least_cost():
    """With no penalty, the cheapest policy for a fill rate orders up to one level in every period."""
    problem = Case((20,) * 4, penalty=0).in_pyomo()
    m = problem.program
    m.fill = pyo.Constraint(expr=sum(m.short.values()) <= 0.03 * sum(m.demand.values()))
    problem = bp.Problem(m, [m.order], {"demand": m.demand}, "rest", relax=[bp.OnAverage(m.fill)], time=m.weeks)
    result = bp.solve(problem, Case((20,) * 4, penalty=0).posterior())
    units = np.arange(100)
    level = brentq(lambda s: (units - s).clip(0) @ poisson.pmf(units, 20) - 0.03 * 20, 0, 100)
    assert result.value == pytest.approx(4 * (level - units).clip(0) @ poisson.pmf(units, 20), rel=0.03)
    demand = np.random.default_rng(1).poisson(20, (20_000, 4))
    assert result.simulate(bp.Scenarios({"demand": demand}))["short"].sum() / demand.sum() < 0.0315
