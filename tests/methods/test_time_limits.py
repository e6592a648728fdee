"""A call that is cut short at any point gives a sound answer, or says that it had no time.

The clock here advances by a fixed step whenever it is read, so no test depends on the machine's speed.
"""

import shutil
import time
from contextlib import nullcontext
from functools import partial
from itertools import count
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pytest

import bpsp_opt as bp
from bpsp_opt import clock
from bpsp_opt.backends import backend, cvxpy_solvers, isolated
from tests import bank, cases
from tests.algorithms.test_planner import DEMAND, knapsack, shop
from tests.methods.test_risk import relaxed, with_shortage

TICK = 0.004
LIMITS = [1e-9, 0.1, 0.25, 0.6, 1.5]
POSTERIOR = bp.fit(cases.poisson_products())


@pytest.fixture
def within(monkeypatch):
    """Runs a call under a limit, checks that it kept to it, and gives its answer or None."""
    ticks = count()
    monkeypatch.setattr(clock, "time", SimpleNamespace(monotonic=lambda: TICK * next(ticks)))

    def run(call, limit):
        start = clock.time.monotonic()
        try:
            answer = call(time_limit=limit)
        except bp.SolverError as error:
            assert "time_limit" in str(error)
            answer = None
        assert clock.time.monotonic() - start < limit + 1
        return answer

    return run


@pytest.mark.parametrize(
    ("kind", "algorithm", "options"),
    [
        ("separable", "separable", {}),
        ("benders", "benders", {}),
        ("benders", "extensive", {}),
        ("separable", None, {"risk": bp.CVaR(0.8)}),
        ("benders", "benders", {"risk": bp.Entropic(0.01)}),
    ],
)
@pytest.mark.parametrize("integer", [False, True])
def test_the_bound_holds_wherever_the_search_stops(kind, algorithm, options, integer, within):
    dense = bank.large_program(kind, 0, decisions=6, scenarios=200, integer=integer)
    problem = dense.problem("stacked", **options)
    best, statuses = bp.solve(problem, dense.scenarios, algorithm=algorithm).value, set()
    for limit in LIMITS:
        result = within(lambda **limit: bp.solve(problem, dense.scenarios, algorithm=algorithm, **limit), limit)
        assert result.bound <= best * (1 + 1e-6) and best <= result.value * (1 + 1e-5) and np.isfinite(result.gap)
        assert result.value == pytest.approx(bp.evaluate(problem, result, dense.scenarios).value)
        assert result.status == "time_limit" or result.value == pytest.approx(best, rel=1e-5)
        statuses.add(result.status)
    assert "time_limit" in statuses


@pytest.mark.parametrize("method", ["bayes", "nvb", "lcvb", bp.RSVB(0.01)], ids=str)
def test_every_method(method, within):
    for limit in LIMITS:
        posterior = bp.fit(cases.poisson_products())
        result = within(partial(bp.solve, shop(integer=True), posterior, method), limit)
        assert result.decision["order"] @ [3, 5, 2] <= 200 and np.isfinite([result.value, result.stderr]).all()


@cases.both_languages
@pytest.mark.parametrize("method", ["nvb", "lcvb"])
def test_time_limit_returns_the_best_so_far(language, method, within):
    problem = cases.products(language, [1, 2, 0.5], [6, 7, 4], [3, 5, 2], 120, integer=True)
    result = within(partial(bp.solve, problem, POSTERIOR, method), 1e-9)
    assert result.status == "time_limit"
    assert result.decision["order"] @ np.array([3, 5, 2]) <= 120 and 27 < result.value < 35
    assert bp.solve(problem, POSTERIOR, "nvb", time_limit=1e3).status == "optimal"


@pytest.mark.parametrize("relax", [lambda row: bp.Chance(row, 0.9), bp.OnAverage])
def test_a_target_is_never_claimed_for_want_of_time(relax, within):
    problem, row = with_shortage("cvxpy", lambda short, d: short <= 2)
    problem, source = relaxed(problem, relax(row)), cases.known(bp.Normal(100, 20))
    results = [within(lambda **limit: bp.solve(problem, source, n_scenarios=64, **limit), own) for own in [*LIMITS, 50]]
    assert results[-1].constraints["met"].all()
    assert all(result.constraints["met"].all() or result.status == "time_limit" for result in results if result)


def test_the_judging_calls(within):
    problem, result = shop(), bp.solve(shop(), POSTERIOR)
    parameter = cp.Parameter(value=1.0)
    swept = bp.Problem(
        cp.Problem(problem.program.objective, [cp.sum(problem.decide[0]) <= parameter]),
        problem.decide,
        problem.uncertain,
    )

    def model(sales):
        model = bp.Model()
        rate = model.latent("rate", bp.Gamma(2, 0.1), size=3)
        model.observe("sales", bp.Poisson(rate), sales)
        model.predict("demand", bp.Poisson(rate))
        return model

    calls = {
        "evaluate": lambda **limit: bp.evaluate(problem, result, POSTERIOR, **limit).value,
        "compare": lambda **limit: bp.compare(problem, POSTERIOR, **limit)["value"].min(),
        "information": lambda **limit: bp.value_of_information(problem, POSTERIOR, **limit).evpi,
        "gap": lambda **limit: bp.optimality_gap(result, **limit).bayes,
        "sweep": lambda **limit: bp.sweep(swept, POSTERIOR, parameter, [30, 40], **limit)["value"].min(),
        "study": lambda **limit: (
            bp.study(problem, POSTERIOR, lambda n, rng: rng.poisson(9, (n, 3)), model, [5], ["nvb"], 2, **limit)
            .runs["regret"]
            .max()
        ),
    }
    for name, call in calls.items():
        answers = [within(call, limit) for limit in (1e-9, 0.5, 8)]
        assert 0 <= answers[-1] < 100, name


@pytest.mark.parametrize(
    ("language", "solver"),
    [("cvxpy", None), ("cvxpy", "SCIPY"), ("cvxpy", ("HIGHS", {})), ("pyomo", "cbc"), ("pyomo", "glpk")],
    ids=str,
)
def test_solvers_stop_on_a_program_that_would_take_hours(language, solver):
    if language == "pyomo" and not shutil.which({"glpk": "glpsol"}.get(solver, solver)):
        pytest.skip(f"no {solver}")
    result = bp.solve(*knapsack(language, 250, 30), solver=solver, time_limit=1.2)
    assert result.status == "time_limit" and result.value < result.bound < 1.5 * result.value


def test_a_users_own_shorter_limit_stands():
    with clock.limit(100):
        options = {"scip_params": {"limits/time": 2}}
        assert cvxpy_solvers._limited(options, "SCIP") == options
        assert 99 < cvxpy_solvers._limited({"time_limit": 1e6}, "HIGHS")["time_limit"] <= 100


@pytest.mark.parametrize("solver", [None, "SCS", "no such solver"])
def test_a_large_solve_goes_to_a_process_that_can_be_ended(solver, monkeypatch):
    x, d = cp.Variable(3, name="x"), cp.Parameter(3)
    problem, source = bp.Problem(cp.Problem(cp.Minimize(cp.norm(x - d))), [x], {"demand": d}), DEMAND
    expected, calls, run = bp.solve(problem, source).value, [], isolated.run
    monkeypatch.setattr(backend, "ISOLATED_NONZEROS", 3 * len(source))
    monkeypatch.setattr(isolated, "run", lambda solve: calls.append(solve) or run(solve))
    with pytest.raises(bp.SolverError, match="no such") if solver == "no such solver" else nullcontext():
        assert bp.solve(problem, source, solver=solver, time_limit=100).value == pytest.approx(expected, rel=1e-5)
    assert calls


def test_a_process_that_ignores_the_deadline_is_ended():
    with clock.limit(0.1):
        assert isolated.run(partial(time.sleep, 3600)).ending == "time_limit"
