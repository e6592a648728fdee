"""Backtests that carry their state, against loops written out by hand."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bpsp_opt as bp

SALES = pd.DataFrame({"tea": [9, 12, 8, 11, 10, 14, 3, 19, 7]}, pd.date_range("2026-01-05", periods=9, freq="7D"))


def shop(language):
    """Lost sales, and orders that take a week. It gives the problem, its `carry`, and the first week's sales."""
    if language == "cvxpy":
        order, left, short = (cp.Variable((3, 1), name=name, nonneg=True) for name in ("order", "left", "short"))
        demand = cp.Parameter((3, 1), name="demand")
        opening, due = (cp.Parameter(1, name=name, value=[units]) for name, units in (("opening", 4), ("due", 7)))
        rows = [left[0] - short[0] == opening + due - demand[0], (left - short + demand)[1:] == (left + order)[:-1]]
        program = cp.Problem(cp.Minimize(cp.sum(left + 5 * short + 0.5 * order)), rows)
        uncertain, time = {"demand_by_period": demand}, [order, left, short, demand]
        problem = bp.Problem(program, [order], uncertain, [left, short], time=time)
        return problem, [(opening, left[0]), (due, order[0])], demand[0] - short[0]
    m = pyo.ConcreteModel()
    m.weeks = pyo.RangeSet(3)
    m.demand = pyo.Param(m.weeks, ["tea"], mutable=True, initialize=0)
    m.opening, m.due = pyo.Param(mutable=True, initialize=4), pyo.Param(mutable=True, initialize=7)
    m.order, m.left, m.short = (pyo.Var(m.weeks, within=pyo.NonNegativeReals) for _ in range(3))

    @m.Constraint(m.weeks)
    def balance(m, t):
        there = m.opening + m.due if t == 1 else m.left[t - 1] + m.order[t - 1]
        return m.left[t] - m.short[t] == there - m.demand[t, "tea"]

    m.cost = pyo.Objective(expr=sum(m.left[t] + 5 * m.short[t] + 0.5 * m.order[t] for t in m.weeks))
    problem = bp.Problem(m, [m.order], {"demand_by_period": m.demand}, "rest", time=m.weeks)
    return problem, [(m.opening, m.left[1]), (m.due, m.order[1])], m.demand[1, "tea"] - m.short[1]


def by_hand(demands, order_of):
    """Each week's cost and sales."""
    stock, due, weeks = 4, 7, []
    for week, demand in enumerate(demands):
        order, sold = order_of(week, stock + due), min(stock + due, demand)
        stock, due = stock + due - sold, order
        weeks.append((stock + 5 * (demand - sold) + 0.5 * order, sold))
    return np.transpose(weeks)


def last_weeks(past):
    paths = np.array(np.meshgrid(*[past.to_numpy()[-2:, 0]] * 3)).reshape(3, -1).T
    return bp.Scenarios({"demand_by_period": paths[:, :, None]}, labels={"demand_by_period": ([1, 2, 3], ["tea"])})


def up_to_twenty(past, state):
    return max(0, 20 - np.sum(state["opening"] + state["due"]))


@pytest.mark.parametrize("language", ["pyomo", "cvxpy"])
def test_every_policy_pays_for_its_own_stock(language):
    problem, carry, _ = shop(language)
    found = bp.backtest(problem, SALES, 4, model=last_weeks, carry=carry, policies={"ours today": up_to_twenty})
    demands = SALES["tea"].iloc[-4:]
    np.testing.assert_allclose(found.values["ours today"], by_hand(demands, lambda _, there: max(0, 20 - there))[0])
    for name in ("model", "point forecast"):
        orders = [np.ravel(each[name]["order"])[0] for each in found.decisions.values()]
        np.testing.assert_allclose(found.values[name], by_hand(demands, lambda week, _, own=orders: own[week])[0])
    assert np.ravel(carry[0][0].value)[0] == 4


@pytest.mark.parametrize("language", ["pyomo", "cvxpy"])
def test_the_model_can_be_shown_only_what_it_sold(language):
    problem, carry, sold = shop(language)
    shown = []

    def model(past, stockouts):
        shown.append((past["tea"], stockouts["tea"]))
        return last_weeks(past)

    found = bp.backtest(problem, SALES, 4, model=model, carry=carry, sold=sold, baselines=[])
    orders = [np.ravel(each["model"]["order"])[0] for each in found.decisions.values()]
    demands = SALES["tea"].iloc[-4:-1]
    sales = by_hand(demands, lambda week, _: orders[week])[1]
    assert (sales < demands).any()
    np.testing.assert_allclose(shown[-1][0].iloc[-3:], sales)
    np.testing.assert_array_equal(shown[-1][1].iloc[-3:], sales < demands)


def test_each_fit_starts_from_the_last(monkeypatch):
    from bpsp_opt.analysis import forecasts

    starts, fit = [], forecasts.fit
    monkeypatch.setattr(forecasts, "fit", lambda model, start: starts.append(start) or fit(model, start=start))
    items = pd.DataFrame({"holding": 1, "shortage": 5}, ["tea"])
    bp.backtest(bp.replenishment(items, periods=2), SALES, 2, n_scenarios=64)
    assert starts[0] is None and isinstance(starts[1], bp.Posterior)


def test_mistakes_are_named():
    problem, carry, _ = shop("pyomo")
    m = problem.program
    with pytest.raises(bp.ModelError, match="`carry` must say"):
        bp.backtest(problem, SALES, 2, model=last_weeks)
    with pytest.raises(bp.ModelError, match="opening depends on later periods"):
        bp.backtest(problem, SALES, 2, model=last_weeks, carry=[(m.opening, m.left[3] + m.short[3])])
    with pytest.raises(bp.DataError, match="consecutive"):
        bp.backtest(problem, SALES, SALES.index[[4, 6]], model=last_weeks, carry=carry)
    found = bp.backtest(problem, SALES, 2, model=last_weeks, carry=carry, policies={"returns": lambda past: -1})
    assert np.isinf(found.values["returns"]).all() and "order[1]" in str(found.failures)
    assert (m.opening.value, m.due.value) == (4, 7)
