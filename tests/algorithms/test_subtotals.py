"""An objective that is a variable, defined by rows, gives what the plain objective gives."""

import itertools

import numpy as np
import pyomo.environ as pyo
import pytest

import bpsp_opt as bp

DEMAND = np.random.default_rng(1).gamma(4, 2, (8, 4))
SET_UP = 12


def lots(penalty, constant=0, within=pyo.Reals, equality=True):
    m = pyo.ConcreteModel()
    m.demand = pyo.Param(range(4), mutable=True, initialize=1)
    m.on = pyo.Var(range(4), within=pyo.Binary)
    m.make, m.stock, m.short = (pyo.Var(range(4), within=pyo.NonNegativeReals) for _ in range(3))
    m.switch = pyo.Constraint(range(4), rule=lambda m, t: m.make[t] <= 500 * m.on[t])
    m.balance = pyo.Constraint(
        range(4), rule=lambda m, t: (m.stock[t - 1] if t else 0) + m.make[t] + m.short[t] == m.demand[t] + m.stock[t]
    )
    m.total, m.running, m.fixed = (pyo.Var(within=within) for _ in range(3))
    m.of_fixed = pyo.Constraint(expr=2 * SET_UP * sum(m.on.values()) == 2 * m.fixed)
    m.of_running = pyo.Constraint(expr=m.running == sum(m.stock.values()) + penalty * sum(m.short.values()))
    excess = m.total - m.running - m.fixed - constant
    m.of_total = pyo.Constraint(expr=excess == 0 if equality else excess >= 0)
    m.cost = pyo.Objective(expr=m.total - constant)
    return m, bp.Problem(m, [m.on, m.make], {"demand": m.demand}, "rest")


def least_cost_without_shortage():
    """Each set-up makes enough for the worst cumulative demand until the next."""
    needed, costs = DEMAND.cumsum(axis=1), []
    for later in itertools.product([0, 1], repeat=3):
        starts = [*np.flatnonzero([1, *later]), 4]
        made = np.repeat(needed.max(axis=0)[np.array(starts[1:]) - 1], np.diff(starts))
        costs.append(SET_UP * (1 + sum(later)) + (made - needed).sum(axis=1).mean())
    return min(costs)


@pytest.mark.parametrize("equality", [True, False])
@pytest.mark.parametrize("within", [pyo.Reals, pyo.NonNegativeReals])
@pytest.mark.parametrize(("penalty", "constant"), [(1e3, 0), (1e9, 0), (1e3, 1e9)])
def test_the_optimum(penalty, constant, within, equality):
    result = bp.solve(lots(penalty, constant, within, equality)[1], bp.Scenarios({"demand": DEMAND}))
    assert (result.status, result.value) == ("optimal", pytest.approx(least_cost_without_shortage()))


def test_loading_a_scenario_fills_in_the_totals():
    m, problem = lots(5, constant=7)
    result = bp.solve(problem, bp.Scenarios({"demand": DEMAND}))
    result.load(3)
    assert m.fixed.value == pytest.approx(SET_UP * result.decision["on"].sum())
    assert m.running.value == pytest.approx(sum(m.stock[t].value + 5 * m.short[t].value for t in range(4)))
    assert m.total.value == pytest.approx(m.fixed.value + m.running.value + 7)


def test_the_extensive_form_keeps_them():
    whole = bp.extensive_form(lots(1e3)[1], bp.Scenarios({"demand": DEMAND}))
    pyo.SolverFactory("highs").solve(whole)
    assert np.mean([each.value for each in whole.total.values()]) == pytest.approx(least_cost_without_shortage())


def test_a_bound_on_a_total_binds_and_its_row_has_a_price():
    m = pyo.ConcreteModel()
    m.demand = pyo.Param(mutable=True, initialize=1)
    m.order, m.short = pyo.Var(within=pyo.NonNegativeReals), pyo.Var(within=pyo.NonNegativeReals)
    m.spent, m.freight = pyo.Var(bounds=(0, 12)), pyo.Var()
    m.of_spent, m.of_freight = pyo.Constraint(expr=m.spent == 2 * m.order), pyo.Constraint(expr=m.freight == m.order)
    m.cover = pyo.Constraint(expr=m.order + m.short >= m.demand)
    m.cost = pyo.Objective(expr=m.spent + 0.5 * m.freight + 9 * m.short)
    result = bp.solve(bp.Problem(m, [m.order], {"d": m.demand}, "rest"), bp.Scenarios({"d": [10.0, 20.0]}))
    assert (result.decision["order"], result.value) == pytest.approx((6, 12 + 3 + 9 * 9))
    assert result.duals["of_freight"] == pytest.approx(0.5)
