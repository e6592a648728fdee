"""Bad input, infeasibility and interruptions: a clear error, and the user's model as it was."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
import pytest

import bpsp_opt as bp
from tests import bank, cases
from tests.cases import both_languages, newsvendor

DEMANDS = bp.Scenarios({"demand": [80.0, 100, 120, 160]})


def covering(language, cap=None, **options):
    """Minimise x subject to x >= demand."""
    if language == "cvxpy":
        x, d = cp.Variable(name="x"), cp.Parameter()
        program = cp.Problem(cp.Minimize(x), [(x >= d).set_label("cover"), x <= (cap or np.inf)])
        return bp.Problem(program, [x], {"demand": d}, **options)
    m = pyo.ConcreteModel()
    m.x, m.d = pyo.Var(initialize=7), pyo.Param(mutable=True, initialize=1)
    m.cover, m.cap, m.cost = (
        pyo.Constraint(expr=m.x >= m.d),
        pyo.Constraint(expr=m.x <= (cap or np.inf)),
        pyo.Objective(expr=m.x),
    )
    return bp.Problem(m, [m.x], {"demand": m.d}, **options)


@both_languages
@pytest.mark.parametrize("n", [None, 64, 16384])
def test_a_hard_constraint_on_an_unbounded_outcome_is_refused(language, n):
    for seed in range(3):
        with pytest.raises(bp.InfeasibleError, match=r"'cover'.*shortage variable.*Chance"):
            bp.solve(covering(language), cases.known(bp.Normal(100, 20)), n_scenarios=n, seed=seed)


@both_languages
@pytest.mark.parametrize(("demand", "most"), [(bp.Uniform(50, 100), 100), (bp.Binomial(12, 0.4), 12)])
def test_a_hard_constraint_on_a_bounded_outcome_is_met(language, demand, most):
    assert bp.solve(covering(language), cases.known(demand)).decision["x"] == pytest.approx(most)


@both_languages
def test_infeasible_scenarios_are_named(language):
    with pytest.raises(bp.InfeasibleError, match=r"50% of scenarios.*scenario 2 \(demand = 120\).*'cover'"):
        bp.solve(covering(language, cap=110), DEMANDS)
    evaluation = bp.evaluate(covering(language), {"x": 130}, DEMANDS)
    assert (evaluation.infeasible_share, evaluation.value) == (0.25, np.inf)
    with pytest.raises(bp.InfeasibleError, match="whatever the scenario"):
        bp.evaluate(covering(language, cap=110), {"x": 130}, DEMANDS)


@both_languages
def test_infeasible_and_unbounded_programs(language):
    with pytest.raises(bp.InfeasibleError, match=r"whatever the scenario.*(budget|constraints\[0\])"):
        bp.solve(cases.products(language, [1], [1], [1], -5), bp.Scenarios({"demand": [[1.0]]}))
    for over, short in ((-1, 9), (-5, 1)):
        with pytest.raises(bp.SolverError, match="unbounded"):
            bp.solve(newsvendor(language, over, short), DEMANDS)


def test_no_one_decision_for_all_scenarios():
    problem = covering("pyomo")
    problem.program.cover.set_value(problem.program.x == problem.program.d)
    with pytest.raises(bp.InfeasibleError, match=r"No one decision.*75%"):
        bp.solve(problem, DEMANDS)
    assert (problem.program.x.value, problem.program.d.value) == (7, 1)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"method": "best"}, "unknown"),
        ({"method": "lcvb"}, "needs a posterior"),
        ({"n_scenarios": 2}, "used as they are"),
        ({"n_scenarios": 10**12}, "limit"),
        ({"tol": 0}, "tol"),
        ({"time_limit": -1}, "time_limit"),
        ({"seed": 0.5}, "seed"),
        ({"solver": "no_such_solver"}, "no_such_solver"),
    ],
)
@both_languages
def test_bad_arguments(language, options, words):
    with pytest.raises(bp.Error, match=f"(?i){words}"):
        bp.solve(newsvendor(language, 1, 9), DEMANDS, **options)


@both_languages
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (bp.Scenarios({"other": [1.0]}), "no 'demand'"),
        (bp.Scenarios({"demand": np.ones((3, 2))}), r"shape \(2,\)"),
        (cases.known(bp.Normal(0, 1), name="other"), "no 'demand'"),
        (bp.Model(), "bp.fit"),
    ],
)
def test_bad_sources(language, source, words):
    with pytest.raises(bp.Error, match=words):
        bp.solve(newsvendor(language, 1, 9), source)


def test_an_extensive_form_past_the_limit_is_refused():
    problem = bank.random_program(3, 4).problem("pyomo")
    scenarios = bank.random_program(3, 4).scenarios
    many = bp.Scenarios(
        {name: np.broadcast_to(scenarios[name][0], (9_000_000, *scenarios[name].shape[1:])) for name in scenarios}
    )
    with pytest.raises(bp.ModelError, match="past the limit"):
        bp.extensive_form(problem, many)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
def test_an_interrupted_or_failed_solve_changes_nothing(failure):
    class Breaks:
        def solve(self, *_, **__):
            raise failure

    problem = newsvendor("pyomo", 1, 9)
    m = problem.program
    m.order.value, m.left.value = 3, 2
    with pytest.raises(KeyboardInterrupt if failure is KeyboardInterrupt else bp.SolverError):
        bp.solve(problem, DEMANDS, solver=Breaks())
    assert (m.order.value, m.left.value, m.demand.value, len(list(m.component_objects()))) == (3, 2, 1, 6)


@both_languages
def test_problems_and_posteriors_travel_and_share_threads(language):
    problem, posterior = newsvendor(language, 1, 19), bp.fit(cases.exponential_demand())
    alone = bp.solve(problem, posterior, "lcvb", n_scenarios=1024).decision
    copies = [pickle.loads(pickle.dumps((problem, posterior))) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda pair: bp.solve(*pair, "lcvb", n_scenarios=1024).decision, copies)) == [alone] * 4
