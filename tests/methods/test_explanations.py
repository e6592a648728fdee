"""`explain` and `marginal_value`, against moving each entry and solving again by hand."""

from itertools import product

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bpsp_opt as bp
from tests import cases
from tests.cases import both_languages

RNG = np.random.default_rng(0)
DEMAND = RNG.gamma(5, 2, (12, 3))
SCENARIOS = bp.Scenarios({"demand": DEMAND}, RNG.uniform(1, 2, 12))
OVER, SHORT, PRICE = np.array([1, 2, 0.5]), np.array([6, 7, 4]), np.array([3, 5, 2])


def by_hand(problem, result, scenarios):
    [(name, x)] = result.decision.items()
    sign, before = result.job.sign, bp.evaluate(problem, result, scenarios).value

    def worse(j, step):
        try:
            found = bp.evaluate(problem, {name: np.asarray(x) + step * (np.arange(len(x)) == j)}, scenarios)
        except bp.InfeasibleError:
            return np.nan
        return (
            sign * (found.value - before) if not found.infeasible_share and found.constraints["met"].all() else np.nan
        )

    return [[worse(j, step) for step in (-1, 1)] for j in range(len(x))]


def program(kind):
    x, d, y = cp.Variable(3, name="x", nonneg=True), cp.Parameter(3), cp.Variable(3, nonneg=True)
    plain, whole = PRICE @ x / 3 + SHORT @ y, cp.Variable(3, integer=True)
    cover, held = x + y >= d, x >= d
    fill, each = cp.sum(y) <= 0.05 * cp.sum(d), y <= 0.05 * d
    cost, rows, options = {
        "shared recourse": (plain, [cover, cp.norm1(x - 5) <= 14], {}),
        "tied recourse": (plain + 9 * cp.pos(cp.sum(y) - 6), [cover], {}),
        "limited recourse": (plain, [cover, y <= 2], {}),
        "uncertain recourse": (plain, [x + cp.multiply(d / 9, y) >= d], {}),
        "integer recourse": (plain + cp.sum(whole), [cover, y <= 4 * whole, whole <= 1], {}),
        "squares": (cp.sum_squares(y) + cp.quad_form(x, np.eye(3) / 9 + 0.02), [cover, y <= 9], {}),
        "cone": (plain + cp.norm(x - d), [cover, cp.norm(x) <= 18], {}),
        "uncertain costs": (-d @ x + cp.sum_squares(x) + cp.sum(y), [], {}),
        "cvar": (plain, [cover], {"risk": bp.CVaR(0.7)}),
        "chance": (PRICE @ x + cp.sum(y), [held], {"relax": [bp.Chance(held, 0.7)]}),
        "joint chance": (PRICE @ x + cp.sum(y), [held], {"relax": [bp.Chance(held, 0.6, joint=True)]}),
        "mean": (PRICE @ x + cp.sum(y), [held], {"relax": [bp.OnAverage(held)]}),
        "fill rate": (PRICE @ x + cp.sum(y), [cover, fill], {"relax": [bp.OnAverage(fill)]}),
        "fill rates": (PRICE @ x + cp.sum(y), [cover, each], {"relax": [bp.OnAverage(each)]}),
        "dear fill rate": (
            PRICE @ x + cp.sum(y + 9 * cp.pos(d - x - y)),
            [fill],
            {"relax": [bp.OnAverage(fill)]},
        ),
    }[kind]
    return bp.Problem(cp.Problem(cp.Maximize(-cost), rows), [x], {"demand": d}, "rest", **options)


@pytest.mark.parametrize(
    "kind",
    [
        *("shared recourse", "tied recourse", "limited recourse", "uncertain recourse", "integer recourse"),
        *("squares", "cone", "uncertain costs", "cvar"),
        *("chance", "joint chance", "mean", "fill rate", "fill rates", "dear fill rate"),
    ],
)
def test_explain_is_what_moving_each_entry_gives(kind):
    problem = program(kind)
    result = bp.solve(problem, SCENARIOS)
    table = result.explain()
    np.testing.assert_allclose(table[["one_less", "one_more"]], by_hand(problem, result, SCENARIOS), atol=1e-4)
    assert list(table["limited_by"] != "") == list(table.isna().any(axis=1))


@both_languages
def test_explain_for_many_products(language):
    n = 400
    over, short, price = np.random.default_rng(1).uniform([0.5, 3, 1], [2, 9, 5], (n, 3)).T
    result = bp.solve(
        cases.products(language, over, short, price, 1e6), cases.known(bp.Gamma(5, 0.5), n), n_scenarios=64
    )
    table, demand = result.explain(), result.scenarios["demand"]
    x = table["value"].to_numpy()
    losses = [cases.newsvendor_loss(x + step, demand, over, short).mean(axis=0) for step in (-1, 0, 1)]
    np.testing.assert_allclose(
        table[["one_less", "one_more"]].T, [losses[0] - losses[1], losses[2] - losses[1]], atol=1e-8
    )


def test_explain_names_what_is_in_the_way():
    m = cases.products("pyomo", OVER, [6, 7, 0], PRICE, 1000, labels=["tea", "milk", "jam"]).program
    m.spend = pyo.Var()
    m.bill, m.purse = pyo.Constraint(expr=m.spend == m.order["tea"]), pyo.Constraint(expr=m.spend <= 4)
    m.idle = pyo.Constraint(expr=m.spend >= -50)
    m.promise = pyo.Constraint(expr=m.short["milk"] <= 0.5)
    scenarios = bp.Scenarios({"demand": pd.DataFrame(DEMAND, columns=["tea", "milk", "jam"])})
    m.shelf = pyo.Constraint(expr=m.order["jam"] <= 0.5)
    table = bp.solve(bp.Problem(m, [m.order], {"demand": m.demand}, "rest"), scenarios).explain()
    assert table["limited_by"].to_dict() == {
        "order[tea]": "bill, purse",
        "order[milk]": "balance[milk], promise",
        "order[jam]": "lower bound, shelf",
    }


def best_by_enumeration(budget):
    plans = np.array([plan for plan in product(range(20), repeat=3) if PRICE @ plan <= budget])
    return (cases.newsvendor_loss(plans[:, None], DEMAND, OVER, SHORT).sum(axis=2) @ SCENARIOS.weights).min()


@pytest.mark.parametrize("step", [1, -7])
def test_marginal_value_with_integers(step):
    problem = cases.products("pyomo", OVER, SHORT, PRICE, 60, integer=True)
    result, m = bp.solve(problem, SCENARIOS), problem.program
    assert result.marginal_value(m.cap, step) == pytest.approx((best_by_enumeration(60 + step) - result.value) / step)
    assert m.cap.value == 60 and [v.value for v in m.order.values()] == list(result.decision["order"])
    m.cap = 80  # both solves are of the program as it stands
    assert result.marginal_value(m.cap, 5) == pytest.approx((best_by_enumeration(85) - best_by_enumeration(80)) / 5)
    assert np.isnan(result.marginal_value(m.cap, -81))


def test_marginal_value_of_each_entry_in_the_users_sign():
    x, d, room = cp.Variable(3, name="x"), cp.Parameter(3), cp.Parameter(3, value=[1, 1, 99], nonneg=True)
    profit = cp.Problem(cp.Maximize(SHORT @ cp.minimum(x, d) - cp.sum(x)), [x <= room])
    result = bp.solve(bp.Problem(profit, [x], {"demand": d}), cases.known(bp.Uniform(5, 9), 3))
    assert result.marginal_value(room) == pytest.approx([5, 6, 0])
    assert result.marginal_value(room[1], 0.5) == pytest.approx(6)
    for arguments, words in [((d,), "uncertain"), ((x,), "Parameter"), ((room, 0), "step"), ((room, -2), "that step")]:
        with pytest.raises(bp.ModelError, match=words):
            result.marginal_value(*arguments)
    assert list(room.value) == [1, 1, 99]
    with pytest.warns(UserWarning, match="changes no number"):
        assert result.marginal_value(cp.Parameter(value=1)) == 0


def test_a_decision_keeps_the_names_of_its_sets():
    m = pyo.ConcreteModel()
    m.week, m.site = pyo.RangeSet(2), pyo.Set(initialize=["a", "b"])
    m.arcs, m.pairs = pyo.Set(within=m.site * m.site, initialize=[("a", "b")]), pyo.Set(initialize=[(1, 2)])
    m.grid = m.week * m.site
    indexes = {
        "x": [m.site],
        "y": [m.week, m.site],
        "z": [m.arcs, m.week],
        "u": [m.pairs],
        "v": [[1], m.site],
        "w": [m.grid],
    }
    for name, sets in indexes.items():
        m.add_component(name, pyo.Var(*sets, bounds=(0, 1)))
    m.d, m.floor = pyo.Param(mutable=True), pyo.Param(m.site, mutable=True, initialize=0.5)
    m.least = pyo.Constraint(m.site, rule=lambda m, s: m.x[s] >= m.floor[s])
    m.cost = pyo.Objective(expr=m.d * sum(m.component_data_objects(pyo.Var)))
    result = bp.solve(bp.Problem(m, [m.component(name) for name in indexes], {"d": m.d}), bp.Scenarios({"d": [3]}))
    assert {name: list(values.reset_index())[:-1] for name, values in result.decision.items()} == {
        "x": ["site"],
        "y": ["week", "site"],
        "z": ["site", "site_2", "week"],
        "u": ["pairs_1", "pairs_2"],
        "v": ["level_0", "site"],
        "w": ["week", "site"],
    }
    pd.testing.assert_series_equal(result.marginal_value(m.floor, 0.1), result.duals["least"].rename("floor"))
