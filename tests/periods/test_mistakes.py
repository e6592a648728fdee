"""Models over time that cannot be solved as they stand, and what their errors name."""

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
import pytest

import bpsp_opt as bp
from tests.periods.test_models import DEMAND, stock_model, under_poisson

TREE = bp.Scenarios({"demand": DEMAND})


@pytest.mark.parametrize("length", [3, 4])
def test_recourse_that_is_left_out_of_time_is_refused(length):
    order, demand = cp.Variable((2, 3), name="order", nonneg=True), cp.Parameter((2, 3), name="demand")
    left, sold = cp.Variable((2, length), name="left", nonneg=True), cp.Variable((2, 3), name="sold", nonneg=True)
    before = cp.hstack([np.zeros((2, 1)), left[:, :2]]) if length == 3 else left[:, :3]
    program = cp.Problem(cp.Maximize(cp.sum(2 * sold - order)), [left[:, -3:] == before + order - sold, sold <= demand])
    problem = bp.Problem(program, [order], {"demand": demand}, "rest", time=[(order, 1), (demand, 1), (sold, 1)])
    with pytest.raises(bp.ModelError, match=r"Add \(left, 1\) to `time`"):
        bp.solve(problem, bp.Scenarios({"demand": np.ones((1, 2, 3))}))


def test_a_pyomo_list_must_have_all_the_recourse_too():
    m, finished = stock_model()
    finished()
    with pytest.raises(bp.ModelError, match="Add lost to `time`"):
        bp.solve(bp.Problem(m, [m.order], {"demand": m.demand}, "rest", time=[m.order, m.left, m.demand]), TREE)


def test_a_row_that_reads_next_weeks_demand_is_named():
    m, finished = stock_model()
    m.cover = pyo.ConstraintList()
    m.cover.add(m.left[1] >= 0.2 * m.demand[2])
    with pytest.raises(bp.ModelError, match=r"cover\[1\] of period 1 needs the future: it reads demand\[2\]"):
        bp.solve(finished(), TREE)


def test_an_order_that_must_cover_an_unbounded_demand_is_named():
    m, finished = stock_model()
    m.cover = pyo.ConstraintList()
    m.cover.add(m.order[2] >= m.demand[2])
    m.order.setub(None)
    with pytest.raises(bp.InfeasibleError, match=r"In period 2 no move meets the constraint cover\[1\], on \d+ of"):
        bp.solve(finished(), under_poisson([4, 4, 4]), n_scenarios=256)


@pytest.mark.parametrize("algorithm", ["extensive", "sddp"])
def test_a_closing_stock_that_only_foresight_could_hit_is_named(algorithm):
    m, finished = stock_model()
    m.left[3].fix(5)
    m.lost[3].fix(0)
    with pytest.raises(bp.InfeasibleError, match=r"In period 3 no move meets the constraint balance\[3\]"):
        bp.solve(finished(), TREE, algorithm=algorithm)


def test_whole_stock_under_a_fractional_demand_is_named():
    m, finished = stock_model()
    for variable in (m.order, m.left, m.lost):
        variable.domain = pyo.NonNegativeIntegers
    paths = bp.Scenarios({"demand": np.random.default_rng(0).uniform(5, 15, (500, 3))})
    with pytest.raises(bp.InfeasibleError, match=r"period 1 .* balance\[1\], with its integer variables whole"):
        bp.solve(finished(), paths)


@pytest.mark.parametrize("algorithm", ["extensive", "sddp"])
def test_a_gain_without_limit_at_high_prices_only_is_unbounded(algorithm):
    """At the mean prices, nothing is worth buying."""
    bought, sold, price = cp.Variable(3, name="bought"), cp.Variable(3, name="sold"), cp.Parameter(3, name="price")
    rows = [bought >= 0, sold >= 0, cp.cumsum(bought - sold) >= 0]
    program = cp.Problem(cp.Maximize(price @ sold - 10.5 * cp.sum(bought)), rows)
    problem = bp.Problem(program, [bought], {"price": price}, [sold], time=[bought, sold, price])
    with pytest.raises(bp.Error, match="unbounded"):
        bp.solve(problem, bp.Scenarios({"price": DEMAND}), algorithm=algorithm)
