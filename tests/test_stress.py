"""Awkward scales, calendars, labels and arguments: the right answer, or a clear error."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy import stats

import bpsp_opt as bp
from tests import cases

DEMAND = np.random.default_rng(0).gamma(5, 4, (120, 3))
DAYS = pd.date_range("2024-03-04", periods=42)
WEEKS = pd.date_range("2023-01-02", periods=42, freq="7D")


def table(index):
    return pd.DataFrame(DEMAND[: len(index)].round(), index)


def budgeted(language="cvxpy"):
    return cases.products(language, [1, 2, 0.5], [6, 7, 4], [3, 5, 2], 1e6)


@pytest.mark.parametrize("units", [[5e-8, 1, 1], [1, 1, 1e7]])
def test_a_joint_level_holds_on_mixed_scales(units):
    def orders(unit):
        x, demand = cp.Variable(3, name="x"), cp.Parameter(3)
        program = cp.Problem(cp.Minimize(cp.sum(x / unit)), [covered := x >= demand])
        problem = bp.Problem(program, [x], {"d": demand}, relax=[bp.Chance(covered, 0.95, joint=True)])
        return bp.solve(problem, bp.Scenarios({"d": DEMAND * unit})).decision["x"] / unit

    np.testing.assert_allclose(orders(np.array(units)), orders(np.ones(3)), rtol=1e-5)


@pytest.mark.parametrize("unit", [5e-8, 5e7])
@pytest.mark.parametrize("loss", [cp.norm, cp.sum_squares])
def test_curved_programs_do_not_depend_on_their_unit(loss, unit):
    x, demand = cp.Variable(3, name="x", nonneg=True), cp.Parameter(3)
    problem = bp.Problem(cp.Problem(cp.Minimize(loss(x - demand))), [x], {"d": demand})
    scaled, plain = (bp.solve(problem, bp.Scenarios({"d": DEMAND * u})).decision["x"] / u for u in (unit, 1))
    np.testing.assert_allclose(scaled, plain, rtol=1e-3)


MIXED = [[1e-6, 1, 1], [1e-2, 1, 1e3], [1, 1, 1e8], [1e-7, 1, 5e7], [5e-8] * 3]


@pytest.mark.parametrize("units", MIXED)
@pytest.mark.parametrize("budget", [None, 100])
def test_each_series_in_a_sum_of_squares_gets_its_own_expectile(units, budget):
    x, demand = cp.Variable(3, name="x", nonneg=True), cp.Parameter(3)
    loss = cp.sum_squares(cp.pos(x - demand)) + 4 * cp.sum_squares(cp.pos(demand - x))
    program = cp.Problem(cp.Minimize(loss), [cp.sum(x) <= budget * sum(units)] if budget else [])
    result = bp.solve(bp.Problem(program, [x], {"d": demand}), bp.Scenarios({"d": DEMAND * units}))
    np.testing.assert_allclose(result.decision["x"] / units, [stats.expectile(d, 0.8) for d in DEMAND.T], rtol=1e-4)


@pytest.mark.parametrize("units", MIXED)
def test_expanded_squares_on_mixed_scales(units):
    m = pyo.ConcreteModel()
    m.demand, m.x = pyo.Param(range(3), mutable=True, initialize=0), pyo.Var(range(3), bounds=(0, None))
    m.cost = pyo.Objective(expr=sum((m.x[k] - m.demand[k]) ** 2 for k in m.x))
    result = bp.solve(bp.Problem(m, [m.x], {"d": m.demand}), bp.Scenarios({"d": DEMAND * units}))
    np.testing.assert_allclose(result.decision["x"] / units, DEMAND.mean(axis=0), rtol=1e-4)


@pytest.mark.parametrize("risk", [None, bp.CVaR(0.8)])
def test_small_series_that_weigh_as_much_keep_their_share_of_a_budget(risk):
    def plan(units):
        x, demand = cp.Variable(3, name="x", nonneg=True), cp.Parameter(3)
        program = cp.Problem(cp.Minimize(cp.sum_squares((x - demand) / units)), [cp.sum(x / units) <= 50])
        problem = bp.Problem(program, [x], {"d": demand}, risk=risk)
        return bp.solve(problem, bp.Scenarios({"d": DEMAND * units})).decision["x"] / units

    np.testing.assert_allclose(plan(np.array([1e-4, 1, 1])), plan(np.ones(3)), rtol=2e-3)


@pytest.mark.parametrize(
    ("dates", "labels"),
    [
        (DAYS, DAYS.strftime("%a %d/%m/%Y")),
        (DAYS, DAYS.tz_localize("Europe/Berlin").astype(str)),
        (WEEKS, WEEKS.strftime("%G-W%V")),
        (WEEKS, WEEKS.to_period("W").astype(str)),
        (pd.date_range("2015", periods=9, freq="QS"), pd.period_range("2015", periods=9, freq="Q").astype(str)),
    ],
)
def test_spellings_of_dates(dates, labels):
    pd.testing.assert_frame_equal(bp.tidy_history(table(labels)), bp.tidy_history(table(dates)))


def test_a_backtest_skips_closed_weekdays_as_the_model_does():
    sales = pd.DataFrame(100, pd.bdate_range("2024-01-01", periods=40), range(3))
    found = bp.backtest(budgeted(), sales, origins=3, horizon=5, method="nvb")
    assert (found.values.drop(columns="model").abs() < 1e-6).all(axis=None)
    orders = np.array([each["model"]["order"] for each in found.decisions.values()])
    assert ((orders > 500) & (orders < 600)).all()  # five days of demand, and less than a sixth in reserve


def test_origins_come_from_the_tables_own_index():
    sales = table(pd.date_range("2022-01-31", periods=20, freq="ME"))
    assert len(bp.backtest(budgeted(), sales, origins=sales.index[-1], method="nvb").values) == 1


def test_cvxpy_refuses_a_decision_whose_labels_are_in_another_order():
    sales, problem = pd.DataFrame(DEMAND, columns=list("abc")), budgeted()
    result = bp.solve(problem, bp.Scenarios({"demand": sales}))
    for decision in (result, {"order": sales.mean()}):
        with pytest.raises(bp.DataError, match="different orders"):
            bp.evaluate(problem, decision, bp.Scenarios({"demand": sales[list("cab")]}))
    result.load({"demand": pd.Series({"c": 3, "a": 1, "b": 2})})
    np.testing.assert_array_equal(problem.uncertain["demand"].value, [1, 2, 3])


@pytest.mark.parametrize("solver", ["appsi_highs", "cbc"])
def test_pyomo_solvers_in_two_threads(solver):
    if solver == "cbc" and not shutil.which("cbc"):
        pytest.skip("no CBC")

    def value(name):
        return bp.solve(budgeted("pyomo"), bp.Scenarios({"demand": DEMAND}), solver=name).value

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(value, [solver] * 6)) == pytest.approx([value(None)] * 6)


def test_very_patient_callers_wait_as_in_erlang_c():
    assert bp.queues.waiting_time(10, 8, patience=1e6) == pytest.approx(bp.queues.waiting_time(10, 8), rel=2e-5)


@pytest.mark.parametrize(
    "call",
    [
        lambda: bp.tidy_history(table(DAYS.strftime("%y-%m-%d"))),
        lambda: bp.tidy_history(table(WEEKS.strftime("%G%V").astype(int))),
        lambda: bp.queues.agents_needed(1e17, 0.8, 1),
        lambda: bp.queues.waiting_time(10, 8, None, 2),
        lambda: bp.queues.erlang_c(np.ones((10**5, 1)), np.ones(10**5)),
        lambda: bp.backtest(budgeted().program, table(DAYS)),
        lambda: bp.backtest(budgeted(), table(DAYS), windw=3),
        lambda: bp.Model()[["demand"]],
        lambda: bp.Normal(bp.Model(), 1),
        lambda: bp.CVaR(0.9, weight=table(DAYS)),
        lambda: bp.plots.comparison(None),
        lambda: bp.Model().latent("a", bp.Normal(0, 1), labels=range(10**9)),
        lambda: bp.Model().latent("a", bp.HalfNormal(1), start=-1),
    ],
)
def test_what_cannot_be_used_is_refused(call):
    with pytest.raises(bp.Error):
        call()


def test_a_risk_over_latents_refuses_one_outcome_per_draw():
    scenarios = bp.fit(cases.regression_demand(24)).scenarios(64)
    with pytest.raises(bp.DataError, match="several outcomes"):
        bp.solve(cases.newsvendor("cvxpy", 1, 9, risk=bp.CVaR(0.9, over="latents")), scenarios)


def test_a_what_if_that_the_problem_does_not_read_is_reported():
    source = bp.Scenarios({"demand": DEMAND}).assign(dmand=lambda s: 2 * s["demand"])
    with pytest.warns(UserWarning, match="'dmand' changes nothing"):
        bp.solve(budgeted(), source)


def test_compare_measures_from_the_best_decision_that_meets_its_level():
    x, demand = cp.Variable(name="x"), cp.Parameter()
    program = cp.Problem(cp.Minimize(x), [covered := x >= demand])
    problem = bp.Problem(program, [x], {"d": demand}, relax=[bp.Chance(covered, 0.9)])
    found = bp.compare(problem, bp.Scenarios({"d": DEMAND[:, 0]}))
    assert found["met"].to_dict() == {"stochastic": True, "mean value": False} and found["gap"]["stochastic"] == 0


def test_a_model_with_no_data_has_no_fit_to_check():
    model = bp.Model()
    model.latent("rate", bp.Gamma(2, 1))
    with pytest.raises(bp.ModelError, match="no observed data"):
        bp.fit(model).check()


def test_a_param_by_series_and_period():
    m, keys = pyo.ConcreteModel(), (list("abc"), [1, 2])
    m.demand, m.x = pyo.Param(*keys, mutable=True, initialize=0), pyo.Var(*keys)
    m.cost = pyo.Objective(expr=sum((m.x[k] - m.demand[k]) ** 2 for k in m.x))
    sales = table(DAYS).set_axis(keys[0], axis=1) * [1, 10, 100]
    posterior = bp.fit(bp.demand_model(sales, horizon=2))
    with pytest.raises(bp.DataError, match="other way round"):
        bp.solve(bp.Problem(m, [m.x], {"demand_by_period": m.demand}), posterior)
    problem = bp.Problem(m, [m.x], {"demand_by_series": m.demand})
    result = bp.solve(problem, posterior, "nvb", n_scenarios=256)
    plan = result.decision["x"].unstack()
    np.testing.assert_allclose(plan.mean(axis=1), sales.mean(), rtol=0.3)
    assert bp.evaluate(problem, {"x": plan}, posterior).value == bp.evaluate(problem, result, posterior).value
