"""Problems, posteriors and results in other processes and threads."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest

import bpsp_opt as bp
from tests import cases


@pytest.fixture(scope="module")
def pool():
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield pool


def with_lambda_rules():
    m = pyo.ConcreteModel()
    m.demand = pyo.Param(range(3), mutable=True, initialize=lambda m, i: 0)
    m.order, m.short = pyo.Var(range(3), bounds=lambda m, i: (0, None)), pyo.Var(range(3), bounds=(0, None))
    m.cover = pyo.Constraint(range(3), rule=lambda m, i: m.order[i] + m.short[i] >= m.demand[i])
    m.cost = pyo.Objective(rule=lambda m: sum(m.order[i] + 4 * m.short[i] for i in range(3)))
    return bp.Problem(m, [m.order], {"demand": m.demand}, [m.short])


def budgeted():
    return cases.products("cvxpy", [1, 2, 0.5], [6, 7, 4], [3, 5, 2], 120)


def with_lambda_nodes():
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(2, 0.1), size=3)
    model.observe("sales", bp.Poisson(rate), [[4, 11, 21], [7, 9, 25]])
    model.predict("demand", bp.Poisson(bp.apply(lambda r: r + 1, rate, vectorized=True)))
    return bp.fit(model).assign(demand=lambda s: 1.1 * s["demand"])


@pytest.mark.parametrize("build", [budgeted, with_lambda_rules])
@pytest.mark.parametrize("method", ["auto", "lcvb"])
def test_a_worker_process_gives_the_same_result(build, method, pool):
    problem, posterior = build(), with_lambda_nodes()
    there, here = pool.submit(bp.solve, problem, posterior, method).result(), bp.solve(problem, posterior, method)
    assert str(there) == str(here)
    assert bp.evaluate(problem, there, posterior).value == bp.evaluate(problem, here, posterior).value


def test_a_backtest_takes_lambdas_to_a_worker_process(pool):
    sales = pd.DataFrame(np.random.default_rng(0).poisson(9, (20, 3)), pd.date_range("2025-01-01", periods=20))
    options = {"origins": 2, "model": lambda past: bp.demand_model(past.iloc[-10:]), "method": "nvb"}
    there = bp.backtest(with_lambda_rules(), sales, executor=pool, **options)
    pd.testing.assert_frame_equal(there.values, bp.backtest(with_lambda_rules(), sales, **options).values)


@pytest.mark.parametrize("build", [budgeted, with_lambda_rules])
def test_two_threads_give_the_same_results_as_one(build):
    def run(method):
        return str(bp.solve(build(), with_lambda_nodes(), method))

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(run, ["bayes", "lcvb"])) == [run("bayes"), run("lcvb")]


def in_a_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def test_cvxpy_ids_from_another_process_do_not_collide_with_new_ones():
    scenarios = bp.Scenarios({"demand": np.random.default_rng(0).gamma(5, 2, (9, 3))})
    there = in_a_fresh_process(bp.solve, in_a_fresh_process(budgeted), scenarios)
    assert there.value == pytest.approx(bp.solve(budgeted(), scenarios).value)


@pytest.mark.skipif(not hasattr(signal, "SIGALRM"), reason="needs an alarm signal")
def test_ctrl_c_stops_the_solver_before_it_returns():
    code = """
import signal, threading, cvxpy as cp, numpy as np, bpsp_opt as bp
x, cost = cp.Variable(60, boolean=True), cp.Parameter(60)
split = np.random.default_rng(0).integers(0, 100, (6, 60))  # a market split problem, which takes hours
problem = bp.Problem(cp.Problem(cp.Minimize(cost @ x + cp.norm1(split @ x - split.sum(1) // 2))), [x], {"c": cost})
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.alarm(1)
try:
    bp.solve(problem, bp.Scenarios({"c": np.full((2, 60), 1e-9)}))
except KeyboardInterrupt:
    print(x.value, threading.active_count())
"""
    finished = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert (finished.returncode, finished.stdout.strip()) == (0, "None 1")


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_worker_can_solve_after_its_parent_has():
    code = """
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
import bpsp_opt as bp
from tests.algorithms.test_planner import knapsack
here = bp.solve(*knapsack("pyomo", 20, 4)).value
with ProcessPoolExecutor(1, get_context("fork")) as pool:
    assert pool.submit(bp.solve, *knapsack("pyomo", 20, 4)).result().value == here
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[1], timeout=120, check=True)
