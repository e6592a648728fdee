"""Multi-period models as people write them, against an extensive form that is built here."""

import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy.stats import poisson

import bpsp_opt as bp

WEEKS = [1, 2, 3]
DEMAND = np.array(list(itertools.product([4, 10], [6, 14], [3, 12])), dtype=float)
WEIGHTS = np.prod(list(itertools.product([0.3, 0.7], [0.5, 0.5], [0.6, 0.4])), axis=1)
POSITIVE = pyo.NonNegativeReals


def stock_model(arriving=lambda m, t: m.order[t], orders=None):
    """A model with lost sales, and the function that finishes it once the caller has added to it."""
    m = pyo.ConcreteModel()
    m.weeks = pyo.Set(initialize=WEEKS)
    m.demand = pyo.Param(m.weeks, mutable=True, initialize=1)
    m.order = pyo.Var(orders or m.weeks, bounds=(0, 18))
    m.left, m.lost = pyo.Var(m.weeks, within=POSITIVE), pyo.Var(m.weeks, within=POSITIVE)
    m.balance = pyo.ConstraintList()

    def finished(decide=(), cost=0):
        for t in WEEKS:
            m.balance.add(m.left[t] == (m.left[t - 1] if t > 1 else 2) + arriving(m, t) - m.demand[t] + m.lost[t])
        m.cost = pyo.Objective(expr=cost + sum(m.order.values()) + sum(m.left[t] + 6 * m.lost[t] for t in WEEKS))
        return bp.Problem(m, [m.order, *decide], {"demand": m.demand}, "rest", time=m.weeks)

    return m, finished


def extensive_form(problem, timeless=()):
    """A copy for each scenario, tied where they know the same. A variable's last index is its week."""
    whole, decided, first = pyo.ConcreteModel(), {var.name for var in problem.decide}, {}
    whole.same, cost = pyo.ConstraintList(), 0
    for s, path in enumerate(DEMAND):
        m = problem.program.clone()
        m.demand.store_values(dict(zip(WEEKS, path)))
        m.cost.deactivate()
        cost += WEIGHTS[s] * m.cost.expr
        for var in m.component_data_objects(pyo.Var):
            name = var.parent_component().name
            week = (1 if name in decided else 3) if name in timeless else np.ravel(var.index())[-1]
            twin = first.setdefault((var.name, *path[: week - (name in decided)]), var)
            if twin is not var and not var.fixed:
                whole.same.add(var == twin)
        whole.add_component(f"scenario {s}", m)
    whole.cost = pyo.Objective(expr=cost)
    pyo.SolverFactory("appsi_highs").solve(whole)
    return pyo.value(whole.cost)


def assert_is_optimal(problem, timeless=(), algorithms=("extensive", "sddp"), rel=1e-6):
    best, m = extensive_form(problem, timeless), problem.program
    for algorithm in algorithms:
        result = bp.solve(problem, bp.Scenarios({"demand": DEMAND}, weights=WEIGHTS), algorithm=algorithm)
        assert result.bound - 1e-6 <= best <= result.value + 1e-6 and result.value == pytest.approx(best, rel=rel)
        result.load(5)
        assert min(row.slack() for row in m.component_data_objects(pyo.Constraint)) > -1e-6


def test_packs_may_be_left_to_the_rest():
    m, finished = stock_model()
    m.packs = pyo.Var(m.weeks, within=pyo.NonNegativeIntegers)
    m.packed = pyo.Constraint(m.weeks, rule=lambda m, t: m.order[t] == 3 * m.packs[t])
    assert_is_optimal(finished(), rel=0.02)


def test_a_whole_workforce_follows_from_hiring_and_firing():
    m, finished = stock_model()
    m.hired, m.fired = pyo.Var(m.weeks, within=POSITIVE), pyo.Var(m.weeks, within=POSITIVE)
    m.staff = pyo.Var(m.weeks, within=pyo.NonNegativeIntegers)
    m.rows = pyo.ConstraintList()
    for t in WEEKS:
        m.rows.add(m.staff[t] == (m.staff[t - 1] if t > 1 else 2) + m.hired[t] - m.fired[t])
        m.rows.add(m.order[t] <= 3 * m.staff[t])
    cost = sum(2 * m.staff[t] + 3 * m.hired[t] + 2 * m.fired[t] for t in WEEKS)
    assert_is_optimal(finished([m.hired, m.fired], cost), rel=0.02)


def test_set_ups_cost_the_same_whether_they_are_decided_or_left_to_the_rest():
    m, finished = stock_model()
    m.running = pyo.Var(m.weeks, within=pyo.Binary)
    m.set_up = pyo.Constraint(m.weeks, rule=lambda m, t: m.order[t] <= 1e4 * m.running[t])
    left = finished(cost=15 * sum(m.running.values()))
    decided = bp.Problem(m, [m.order, m.running], left.uncertain, "rest", time=m.weeks)
    tree = bp.Scenarios({"demand": DEMAND}, weights=WEIGHTS)
    assert_is_optimal(left, algorithms=["extensive"])
    assert bp.solve(left, tree, algorithm="sddp").value == pytest.approx(
        bp.solve(decided, tree, algorithm="sddp").value
    )


def test_a_yield_is_remembered_until_its_order_arrives():
    _, finished = stock_model(lambda m, t: m.demand[t - 1] / 8 * m.order[t - 1] if t > 1 else 5)
    assert_is_optimal(finished(), rel=1e-3)


def test_stock_may_be_counted_at_the_start_of_each_week():
    m, finished = stock_model()
    m.opening = pyo.Var([2, 3, 4], bounds=(0, 9))
    m.counted = pyo.Constraint(m.weeks, rule=lambda m, t: m.opening[t + 1] == m.left[t])
    assert_is_optimal(finished())


def test_orders_may_cover_only_the_weeks_from_which_they_arrive():
    _, finished = stock_model(lambda m, t: m.order[t - 1] if t > 1 else 5, orders=[1, 2])
    assert_is_optimal(finished())


def test_a_variable_of_one_later_week_is_decided_then():
    m, finished = stock_model(lambda m, t: m.order[t] + (m.express[3] if t == 3 else 0))
    m.express = pyo.Var([3], within=POSITIVE)
    assert_is_optimal(finished([m.express], 0.5 * m.express[3]))


@pytest.mark.parametrize("lines", [[1, 2], [1, 2, 3], [1, 2, 3, 4]])
def test_numbered_lines_are_not_taken_for_weeks(lines):
    m, finished = stock_model(lambda m, t: sum(m.made[line, t] for line in lines))
    m.made = pyo.Var(lines, m.weeks, within=POSITIVE)
    m.size, m.sold = pyo.Var(lines, bounds=(0, 5)), pyo.Var(lines, within=POSITIVE)
    m.limit = pyo.Constraint(lines, m.weeks, rule=lambda m, line, t: m.made[line, t] <= m.size[line])
    m.rest = pyo.Constraint(expr=sum(m.sold.values()) <= m.left[3])
    cost = sum(2 * line * m.size[line] - 0.1 * m.sold[line] for line in lines)
    problem = finished([m.made, m.size], cost)
    if lines == WEEKS:  # nothing tells what `sold` runs over
        with pytest.raises(bp.ModelError, match="which index of 'sold'"):
            bp.solve(problem, bp.Scenarios({"demand": DEMAND}))
    else:
        assert_is_optimal(problem, timeless=["size", "sold"], algorithms=["extensive"])


def test_numbered_lines_in_a_block_have_its_week():
    m, finished = stock_model(lambda m, t: m.order[t] + sum(m.week[t].bought.values()))
    m.week = pyo.Block(m.weeks, rule=lambda block, t: block.add_component("bought", pyo.Var([1, 2], bounds=(0, 1))))
    flat, finished_flat = stock_model(lambda m, t: m.order[t] + m.bought[t])
    flat.bought = pyo.Var(flat.weeks, bounds=(0, 2))
    result = bp.solve(finished(), bp.Scenarios({"demand": DEMAND}, weights=WEIGHTS))
    assert result.value == pytest.approx(extensive_form(finished_flat()))


@pytest.mark.parametrize("time", [WEEKS, range(1, 4), pd.Index(WEEKS), np.array(WEEKS)])
def test_the_periods_may_be_any_sequence_of_labels(time):
    declared, tree = stock_model()[1](), bp.Scenarios({"demand": DEMAND})
    problem = bp.Problem(declared.program, declared.decide, declared.uncertain, "rest", time=time)
    assert bp.solve(problem, tree).value == pytest.approx(bp.solve(declared, tree).value)


def backorders(count, most_left=None):
    order, demand = cp.Variable(count, name="order", nonneg=True), cp.Parameter(count, name="demand")
    net = cp.cumsum(order - demand)
    rows = [] if most_left is None else [net <= most_left]
    program = cp.Problem(cp.Minimize(cp.sum(cp.maximum(net, -9 * net))), rows)
    return bp.Problem(program, [order], {"demand": demand}, time=[order, demand])


def newsvendor(level, mean):
    units = np.arange(10 * mean)
    return np.maximum(level - units, 9 * (units - level)) @ poisson.pmf(units, mean)


def test_a_limit_on_the_stock_is_kept_where_no_draw_shows_that_demand_stops_at_zero():
    result = bp.solve(backorders(2, most_left=30), under_poisson([100, 100]), n_scenarios=1024)
    assert result.decision["order"][0] == pytest.approx(30) and "even if they are zero" in str(result)
    assert result.value == pytest.approx(2 * newsvendor(30, 100), rel=1e-3)


def test_weighted_paths_are_a_sample_too():
    rng = np.random.default_rng(0)
    paths = bp.Scenarios({"demand": rng.poisson(10, (400, 5))}, weights=0.999 ** np.arange(400))
    result = bp.solve(backorders(5), paths)
    assert result.algorithm == "sddp" and result.value == pytest.approx(5 * newsvendor(14, 10), rel=0.1)


def test_a_tree_that_knows_its_future_says_so():
    fan = bp.solve(backorders(3), bp.Scenarios({"demand": [[4, 5, 6], [7, 9, 8], [12, 10, 11]]}))
    assert fan.algorithm == "extensive" and "know their future" in str(fan)
    assert "future" not in str(bp.solve(backorders(3), bp.Scenarios({"demand": DEMAND})))


def under_poisson(means):
    model = bp.Model()
    model.predict("demand", bp.Poisson(np.array(means, dtype=float)))
    return bp.fit(model)


def test_stock_may_be_whole_too():
    m, finished = stock_model()
    problem, posterior = finished(), under_poisson([12, 12, 12])
    continuous = bp.solve(problem, posterior, n_scenarios=2048)  # with whole data, its optimum is whole
    for variable in (m.order, m.left, m.lost):
        variable.domain = pyo.NonNegativeIntegers
    assert bp.solve(problem, posterior, n_scenarios=2048).value == pytest.approx(continuous.value, rel=0.01)


def test_a_fill_rate_that_lies_between_two_whole_levels_is_not_overshot():
    order, sold, demand = cp.Variable(2, name="order"), cp.Variable(2, name="sold"), cp.Parameter(2, name="demand")
    left, fill = cp.cumsum(order - sold), sold >= 0.7 * demand
    program = cp.Problem(cp.Minimize(cp.sum(left)), [order >= 0, sold >= 0, sold <= demand, left >= 0, fill])
    problem = bp.Problem(
        program, [order], {"demand": demand}, [sold], relax=[bp.OnAverage(fill)], time=[order, sold, demand]
    )
    result = bp.solve(problem, bp.Scenarios({"demand": [[2, 2], [2, 8], [8, 2], [8, 8]]}), algorithm="sddp")
    # Stocking 5 sells 3.5 of a mean demand of 5, and leaves 3 half the time.
    assert result.value == pytest.approx(2 * 1.5, rel=0.01) and result.decision["order"][0] == pytest.approx(
        5, rel=0.01
    )


def test_a_steep_penalty_reaches_far_into_the_tail():
    order, demand = cp.Variable(2, name="order", nonneg=True), cp.Parameter(2, name="demand")
    net = cp.cumsum(order - demand)
    program = cp.Problem(cp.Minimize(cp.sum(cp.maximum(net, -999 * net))))
    result = bp.solve(bp.Problem(program, [order], {"demand": demand}, time=[order, demand]), under_poisson([20, 20]))
    assert result.decision["order"][0] == pytest.approx(poisson.ppf(0.999, 20), abs=0.5)


def test_a_whole_count_does_not_hide_what_an_earlier_decision_is_worth():
    """With the trucks held fixed, one more unit ordered would seem to cost a whole unit's hire."""
    m, finished = stock_model()
    m.trucks, m.hired = pyo.Var(m.weeks, bounds=(0, 30), within=pyo.Integers), pyo.Var(m.weeks, within=POSITIVE)
    m.carried = pyo.Constraint(m.weeks, rule=lambda m, t: m.trucks[t] + m.hired[t] >= m.order[t] + m.demand[t] / 2)
    assert_is_optimal(finished(cost=sum(0.5 * m.trucks[t] + 20 * m.hired[t] for t in WEEKS)), rel=0.01)
