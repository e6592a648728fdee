"""The choice of algorithm, its record, and the check that every answer passes."""

import logging
import shutil
import threading
from dataclasses import dataclass, replace

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
import pytest

import bpsp_opt as bp
from bpsp_opt.algorithms import planner
from bpsp_opt.algorithms.contract import GaveUp
from bpsp_opt.algorithms.separable import Separable
from bpsp_opt.risk.measure import Risk
from tests import bank, cases
from tests.cases import both_languages

DEMAND = bp.Scenarios({"demand": np.random.default_rng(0).gamma(5, 4, (60, 3))})


def shop(language="cvxpy", **options):
    return cases.products(language, [1, 2, 0.5], [6, 7, 4], [3, 5, 2], 200, **options)


def test_the_trace_and_the_log_give_each_refusal(caplog):
    dense = bank.large_program("benders", 0, decisions=5, scenarios=4)
    with caplog.at_level(logging.INFO, "bpsp_opt"):
        trace = bp.solve(dense.problem("pyomo"), dense.scenarios).trace.set_index("step")
    assert trace["outcome"].to_dict() == {
        "reading": "done",
        "averaged": "refused",
        "separable": "refused",
        "benders": "deferred",
        "relaxed_recourse": "refused",
        "extensive": "optimal",
    }
    assert "small" in trace["reason"]["benders"] and (trace["seconds"] > 0).all()
    assert len(caplog.records) == len(trace) and all(reason in caplog.text for reason in trace["reason"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"algorithm": "simplex"}, "unknown.*'benders'"),
        ({"algorithm": "averaged"}, "does not apply: some constraint or recourse depends"),
        ({"algorithm": "benders", "solver": "SCS"}, "another `solver`"),
    ],
)
def test_an_algorithm_that_does_not_apply(options, words):
    with pytest.raises(bp.ModelError, match=words):
        bp.solve(shop(), DEMAND, **options)


@pytest.mark.parametrize("method", ["nvb", "lcvb"])
@pytest.mark.parametrize("algorithm", ["benders", "extensive"])
def test_forcing_under_a_posterior(method, algorithm):
    posterior = bp.fit(cases.poisson_products())
    forced, free = (bp.solve(shop(), posterior, method, n_scenarios=256, algorithm=name) for name in (algorithm, None))
    assert (forced.algorithm, free.algorithm) == (algorithm, "separable")
    assert forced.value == pytest.approx(free.value, rel=1e-3)


def test_a_bound_has_the_users_sign():
    result = bp.solve(cases.newsvendor("pyomo", 1, 9, "profit"), cases.known(bp.Gamma(5, 0.25)), n_scenarios=64)
    on_sample = bp.evaluate(cases.newsvendor("pyomo", 1, 9, "profit"), result, result.scenarios).value
    assert (result.bound, result.gap) == (pytest.approx(on_sample), 0) and "Bound" not in str(result)


def gives_up(solution):
    raise GaveUp("it was told to")


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda found: replace(found, x=found.x * 1.5), "breaks the constraint"),
        (lambda found: replace(found, x=found.x * 0.9), "from its bound"),
        (lambda found: replace(found, x=found.x * 0.9, bound=2 * found.bound), "above its value"),
        (lambda found: replace(found, x=None), "no decision"),
        (gives_up, "told to"),
    ],
)
def test_a_wrong_answer_is_caught_and_the_next_algorithm_tried(fault, words, monkeypatch):
    class Faulty(Separable):
        def solve(self, *arguments):
            found = super().solve(*arguments)
            return found if found.x is None else fault(found)

    expected = bp.solve(shop(), DEMAND).value
    monkeypatch.setattr(planner, "ALGORITHMS", (Faulty(), *planner.ALGORITHMS[2:]))
    result = bp.solve(shop(), DEMAND)
    assert (result.value, result.status, result.algorithm) == (pytest.approx(expected), "optimal", "extensive")
    assert result.trace.query("step == 'separable'")["reason"].str.contains(words).any()


@pytest.mark.parametrize("options", [{"max_iters": 20}, {"max_iters": 60}, {"eps_abs": 0.1, "eps_rel": 0.1}, {}])
def test_a_solver_that_stops_early_is_not_believed(options):
    x, d = cp.Variable(12, name="x", nonneg=True), cp.Parameter(12)
    program = cp.Problem(cp.Minimize(cp.sum(x) + 5 * cp.norm(cp.pos(d - x))), [cp.sum(x) <= 900])
    problem, source = (
        bp.Problem(program, [x], {"d": d}),
        bp.Scenarios({"d": np.random.default_rng(0).gamma(9, 10, (50, 12))}),
    )
    best = bp.solve(problem, source).value
    try:
        result = bp.solve(problem, source, solver=("SCS", options))
    except bp.SolverError as error:
        assert options and "SCS" in str(error)
        return
    true = np.sum(x.value) + 5 * np.linalg.norm(np.maximum(source["d"] - x.value, 0), axis=1).mean()
    assert result.value == pytest.approx(true, rel=1e-6) and x.value.sum() <= 900 * (1 + 1e-6)
    assert result.bound <= best * (1 + 1e-5)
    assert result.status == "local" or result.value <= best * 1.001
    assert options or result.status == "optimal"


def knapsack(language, items=40, rows=6):
    rng = np.random.default_rng(0)
    weight = rng.integers(1, 1000, (rows, items))
    worth, room = weight.mean(axis=0) + 500 * rng.random(items), weight.sum(axis=1) // 2
    if language == "cvxpy":
        take, price = cp.Variable(items, boolean=True, name="take"), cp.Parameter()
        program = cp.Problem(cp.Maximize(price * (worth @ take)), [weight @ take <= room])
        return bp.Problem(program, [take], {"price": price}), bp.Scenarios({"price": [0.9, 1.1]})
    m = pyo.ConcreteModel()
    m.price, m.take = pyo.Param(mutable=True, initialize=1), pyo.Var(range(items), within=pyo.Binary)
    m.room = pyo.Constraint(range(rows), rule=lambda m, i: pyo.sum_product(weight[i].tolist(), m.take) <= room[i])
    m.gain = pyo.Objective(expr=m.price * pyo.sum_product(worth.tolist(), m.take), sense=pyo.maximize)
    return bp.Problem(m, [m.take], {"price": m.price}), bp.Scenarios({"price": [0.9, 1.1]})


@both_languages
def test_a_solver_with_a_wide_gap_reports_it(language):
    solver = ("HIGHS", {"mip_rel_gap": 0.2})
    if language == "pyomo":
        solver = pyo.SolverFactory("highs")
        solver.options["mip_rel_gap"] = 0.2
    best, result = (bp.solve(*knapsack(language, 20, 4), solver=own) for own in (None, solver))
    assert result.status == "local" and result.value <= best.value <= result.bound
    assert result.gap == pytest.approx(result.bound / result.value - 1) and "a gap of" in str(result)


@pytest.mark.skipif(not shutil.which("cbc"), reason="no CBC")
def test_the_applications_own_logging_goes_on_during_a_solve(caplog):
    solving, sent = threading.Thread(target=lambda: bp.solve(*knapsack("pyomo"), solver="cbc", time_limit=0.5)), 0
    solving.start()
    while solving.is_alive():
        logging.getLogger("app").error("alive")
        sent += 1
        solving.join(0.01)
    assert caplog.text.count("alive") == sent


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("risk", [bp.CVaR(0.7, 0.8), bp.Entropic(0.1), bp.Robust(0.2)], ids=str)
def test_every_algorithm_minimises_a_risk_measure(risk, seed):
    dense = bank.random_program(seed, 20)
    dense.integer[dense.first :] = False
    values = bank.by_every_algorithm(dense.problem("pyomo", risk=risk), dense.scenarios)
    assert values == pytest.approx(dict.fromkeys(values, values["extensive"]), rel=1e-4, abs=1e-4)


def test_a_new_risk_measure_needs_only_its_worst_case():
    @dataclass(frozen=True)
    class Worst(Risk):
        over: str = "outcomes"

        def _worst_case(self, losses, weights):
            return np.eye(len(losses))[np.argmax(losses)], 0.0

    result = bp.solve(cases.newsvendor("pyomo", 1, 3, risk=Worst()), bp.Scenarios({"demand": [10.0, 12, 30]}))
    assert (result.decision["order"], result.value, result.status) == (pytest.approx(25), pytest.approx(15), "optimal")
