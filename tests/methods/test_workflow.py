"""What comes back to the user's own model and tools."""

import shutil

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bpsp_opt as bp
import bpsp_opt.plugin
from tests import cases
from tests.cases import both_languages, newsvendor

DEMAND = np.random.default_rng(0).gamma(5, 2, (41, 3))
SCENARIOS = bp.Scenarios({"demand": DEMAND})


def shop(language, budget=60.0, **options):
    return cases.products(language, [1, 2, 0.5], [6, 7, 4], [3, 5, 2], budget, **options)


def test_solve_writes_the_decision_and_load_one_scenario():
    problem = shop("pyomo")
    m = problem.program
    m.left[0].value = 99
    result = bp.solve(problem, SCENARIOS)
    assert [v.value for v in m.order.values()] == list(result.decision["order"])
    assert m.left[0].value is None and m.demand[0].value == 0
    m.cap = 1000  # the result keeps what it was made from; the next call reads afresh
    result.load(7)
    assert [p.value for p in m.demand.values()] == list(DEMAND[7])
    assert pyo.value(m.loss) == pytest.approx(bp.evaluate(problem, result, SCENARIOS).values[7])
    assert bp.solve(problem, SCENARIOS).value < result.value


def test_load_in_cvxpy():
    problem = newsvendor("cvxpy", 1, 9)
    result = bp.solve(problem, bp.Scenarios({"demand": [2.0, 5.0]}))
    assert problem.program.var_dict["left"].value is None and problem.uncertain["demand"].value is None
    result.load({"demand": 8})
    assert problem.program.objective.value == pytest.approx(27)


@both_languages
@pytest.mark.parametrize("solver", [None, "other"])
def test_duals_are_the_slope_of_the_value(language, solver):
    solver = solver and {"pyomo": pyo.SolverFactory("highs"), "cvxpy": "CLARABEL"}[language]
    problem = shop(language)
    duals = bp.solve(problem, SCENARIOS, solver=solver).duals
    slope = (bp.solve(shop(language, 60.001), SCENARIOS).value - bp.solve(problem, SCENARIOS).value) / 0.001
    expected = {"budget": slope} if language == "pyomo" else {problem.program.constraints[0]: -slope}
    assert duals == pytest.approx(expected, rel=1e-4)
    with pytest.raises(bp.ModelError, match="integer"):
        _ = bp.solve(shop(language, integer=True), SCENARIOS).duals


def test_cvxpy_duals_have_cvxpys_signs():
    x, d = cp.Variable(3), cp.Parameter(3, value=DEMAND[0])
    program = cp.Problem(cp.Maximize(-cp.sum_squares(x - d)), [cp.sum(x) == 10, x[:2] >= 6])
    duals = bp.solve(bp.Problem(program, [x], {"demand": d}), bp.Scenarios({"demand": DEMAND[:1]})).duals
    program.solve(cp.CLARABEL)
    for constraint in program.constraints:
        np.testing.assert_allclose(duals[constraint], constraint.dual_value, atol=1e-5)


@pytest.mark.parametrize("name", ["highs", "appsi_highs", "glpk", "cbc"])
@pytest.mark.parametrize("method", ["nvb", "lcvb"])
def test_the_users_pyomo_solver_is_really_used(name, method):
    if "highs" not in name and not shutil.which({"glpk": "glpsol"}.get(name, name)):
        pytest.skip(f"{name} is not installed")
    solver, calls = pyo.SolverFactory(name), []
    original = solver.solve
    solver.solve = lambda *args, **options: calls.append(1) or original(*args, **options)
    posterior = bp.fit(cases.poisson_products())
    ours, theirs = (
        bp.solve(shop("pyomo", 120, integer=True), posterior, method, s, 64, time_limit=100) for s in (None, solver)
    )
    assert calls and list(theirs.decision["order"]) == list(ours.decision["order"])
    assert not dict(solver.options)


def test_a_cvxpy_solver_gets_its_options():
    assert bp.solve(shop("cvxpy"), SCENARIOS, solver="SCS").value == pytest.approx(
        bp.solve(shop("cvxpy"), SCENARIOS).value, rel=1e-3
    )
    with pytest.raises(bp.SolverError, match="CLARABEL"):
        bp.solve(shop("cvxpy"), SCENARIOS, solver=("CLARABEL", {"max_iter": 1}))


@pytest.mark.parametrize("suffix", ["lp", "mps"])
def test_the_extensive_form_has_readable_names_and_can_be_written(tmp_path, suffix):
    import highspy

    labels = ["tea", "café au lait", "=1+1\nend"]
    problem, scenarios = shop("pyomo", labels=labels), bp.Scenarios({"demand": pd.DataFrame(DEMAND, columns=labels)})
    native = bp.extensive_form(problem, scenarios)
    assert native.order["tea"].lb == 0 and native.balance[40, "tea"].equality and (3, "tea") in native.left
    native.write(str(path := tmp_path / f"form.{suffix}"), io_options={"symbolic_solver_labels": True})
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False)
    highs.readModel(str(path))
    highs.run()
    assert highs.getObjectiveValue() == pytest.approx(bp.solve(problem, scenarios).value)


def test_the_cvxpy_extensive_form_is_in_the_users_variables():
    problem = shop("cvxpy")
    native, x = bp.extensive_form(problem, SCENARIOS), problem.decide[0]
    value = cp.Problem(native.objective, [*native.constraints, x[0] == 2]).solve(cp.HIGHS)
    assert x.value[0] == 2 and value == pytest.approx(bp.evaluate(problem, {"order": x.value}, SCENARIOS).value)


def test_expectation_in_pyomo():
    m = pyo.ConcreteModel()
    m.x, m.d = pyo.Var(initialize=2.0), pyo.Param(range(3), mutable=True, initialize=0)
    m.miss = pyo.Expression(expr=(m.x - m.d[1]) ** 2)
    average = bp.expectation(m.miss + pyo.exp(m.d[0] / 10) * m.x, SCENARIOS, [m.x], {"demand": m.d})
    assert pyo.value(average) == pytest.approx(np.mean((2 - DEMAND[:, 1]) ** 2 + 2 * np.exp(DEMAND[:, 0] / 10)))
    assert pyo.value(m.miss) == 4
    with pytest.raises(bp.ModelError, match="not in `decide`"):
        bp.expectation(m.miss, SCENARIOS, [], {"demand": m.d})


@pytest.mark.parametrize(
    "expression",
    [
        lambda x, d: np.array([1, 2, 3]) @ cp.pos(x - d) + cp.sum(cp.maximum(d - x, 0.5 * (d - x), -1)),
        lambda x, d: cp.norm(cp.multiply(d, x)) + cp.sum_squares(x - d) + cp.max(x / d) + cp.norm1(x - d) - d @ x,
        lambda x, d: cp.abs(np.arange(6).reshape(2, 3) @ (x - d)) + cp.log_sum_exp(d[::-1] - x),
        lambda x, d: cp.huber(cp.outer(d, x) @ d[:, None] - 1) + cp.sum_largest(x - d, 2),
        lambda x, d: cp.hstack([cp.exp(d[0] / 9) * x[1], cp.norm(x - d, 3)]),
    ],
)
def test_expectation_in_cvxpy(expression):
    x, d = cp.Variable(3, value=np.array([4.0, 9, 14])), cp.Parameter(3, nonneg=True)
    average = bp.expectation(expression(x, d), SCENARIOS, [x], {"demand": d})
    assert average.is_convex() and d.value is None
    np.testing.assert_allclose(
        average.value, np.mean([expression(x, cp.Constant(row)).value for row in DEMAND], axis=0)
    )


@pytest.mark.parametrize("method", ["nvb", "lcvb"])
def test_the_plugin_gives_what_solve_gives(method):
    posterior = bp.fit(cases.exponential_demand())
    for language in ("pyomo", "cvxpy"):
        problem = newsvendor(language, 1, 19)
        expected = bp.solve(newsvendor(language, 1, 19), posterior, method, n_scenarios=512)
        arguments = {
            "source": posterior,
            "decide": problem.decide,
            "recourse": "rest",
            "uncertain": problem.uncertain,
            "n_scenarios": 512,
        }
        if language == "pyomo":
            results = pyo.SolverFactory(f"bpsp.{method}").solve(problem.program, **arguments)
            assert pyo.check_optimal_termination(results) and results.result.value == expected.value
        else:
            assert (
                problem.program.solve(method=f"bpsp.{method}", **arguments) == expected.value == problem.program.value
            )
        assert problem.decide[0].value == expected.decision["order"]
    with pytest.raises(bp.ModelError, match="'source'"):
        pyo.SolverFactory("bpsp.nvb").solve(newsvendor("pyomo", 1, 1).program)


def test_the_report_is_short_and_keeps_labels_as_text():
    labels = [f"<b>{i}</b>" for i in range(40)]
    problem = cases.products("pyomo", *np.ones((3, 40)), 1e3, labels=labels)
    result = bp.solve(problem, bp.Scenarios({"demand": pd.DataFrame(np.ones((2, 40)), columns=labels)}))
    assert "order[<b>0</b>]" in str(result) and len(str(result).splitlines()) < 25
    assert "&lt;b&gt;0" in result._repr_html_() and "<b>0" not in result._repr_html_()
