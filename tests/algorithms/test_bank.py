"""Every algorithm, through both languages, against an extensive form written out independently."""

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import bpsp_opt as bp
from bpsp_opt.algorithms.contract import SampledProgram
from bpsp_opt.algorithms.planner import ALGORITHMS, Planner
from bpsp_opt.backends.answer import Effort
from bpsp_opt.methods.job import Job
from bpsp_opt.program.samples import Average
from bpsp_opt.sampling import generator, uniforms
from tests import bank, cases, public_data
from tests.cases import both_languages, every_spelling


@both_languages
@pytest.mark.parametrize("seed", range(80))
def test_random_programs(language, seed):
    dense = bank.random_program(seed)
    expected, problem = dense.optimum(), dense.problem(language)
    for name, value in bank.by_every_algorithm(problem, dense.scenarios).items():
        assert value == (expected and pytest.approx(expected, rel=2e-6, abs=2e-6)), name
    if expected is None:
        with pytest.raises(bp.InfeasibleError):
            bp.solve(problem, dense.scenarios)
        return
    result = bp.solve(problem, dense.scenarios)
    assert result.value == pytest.approx(dense.optimum(np.asarray(result.decision["x"])), rel=2e-6, abs=2e-6)
    native = bp.extensive_form(problem, dense.scenarios)
    if language == "pyomo":
        pyo.SolverFactory("highs").solve(native, options={"mip_rel_gap": 0})
    value = pyo.value(native.objective) if language == "pyomo" else native.solve(cp.HIGHS, mip_rel_gap=0)
    assert value == pytest.approx(expected, rel=2e-6, abs=2e-6)


@pytest.mark.parametrize(
    "seed", [*(pytest.param(seed, marks=pytest.mark.slow) for seed in range(100, 110)), *range(110, 130)]
)
def test_algorithms_agree_on_the_largest_of_several_averages(seed):
    dense, rng = bank.random_program(seed, 40), np.random.default_rng(seed)
    job = Job(dense.problem("pyomo"), dense.scenarios)
    batch = job.batch(dense.scenarios)
    averages = [Average(batch.sample, rng.dirichlet(np.full(40, 0.3)), rng.normal()) for _ in range(3)]
    sampled = SampledProgram(job.program, averages)
    names = [each.name for each in ALGORITHMS if not each.is_for_risk and each.refuses(sampled) is None]
    names = [name for name in names if name != "relaxed_recourse"]  # it proves no optimum
    found = [Planner(Effort(), 1e-3, name).solve(sampled) for name in names]
    assert [each.value for each in found] == pytest.approx([found[-1].value] * len(found), rel=1e-5, abs=1e-5)
    assert {each.status for each in found} in ({"optimal"}, {"infeasible"})


def test_benders_from_a_start_that_only_some_blocks_can_serve():
    x, short, d = cp.Variable(2, name="x", nonneg=True), cp.Variable(13, nonneg=True), cp.Parameter(2)
    rows = [x[0] >= d[0], cp.cumsum(short) >= d[1] - x[1]]
    problem = bp.Problem(cp.Problem(cp.Minimize(x @ [1, 9] + 4 * cp.sum(short)), rows), [x], {"d": d}, "rest")
    demand = np.random.default_rng(0).gamma(2, 5, (300, 2))
    result = bp.solve(problem, bp.Scenarios({"d": demand}), algorithm="benders")
    assert result.value == pytest.approx(demand[:, 0].max() + 4 * demand[:, 1].mean())


@every_spelling
@pytest.mark.parametrize("scale", [1e-7, 1.0, 1e7])
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e9])
def test_a_newsvendor_is_separable_however_it_is_written_or_scaled(language, spelling, scale, unit):
    demand = unit * np.random.default_rng(0).gamma(4, 5, 1001)
    result = bp.solve(cases.newsvendor(language, 1, 9, spelling, scale, constant=1e4), bp.Scenarios({"demand": demand}))
    assert result.algorithm == "separable"
    assert result.decision["order"] == pytest.approx(np.sort(demand)[900], rel=1e-9)


@pytest.mark.parametrize(
    "seed", [0, 1, pytest.param(2, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("kind", ["averaged", "separable", "benders"])
def test_hundreds_of_decisions(kind, seed):
    dense = bank.large_program(kind, seed, decisions=100 * (1 + seed % 3), scenarios=40)
    problem, expected = dense.problem(["stacked", "pyomo"][seed % 2]), dense.optimum()
    result = bp.solve(problem, dense.scenarios)
    assert (result.algorithm, result.status) == (kind, "optimal")
    assert result.bound <= expected * (1 + 1e-9) and 0 <= result.gap < 1e-6
    values = bank.by_every_algorithm(problem, dense.scenarios)
    assert {kind, "extensive"} <= set(values) and values == pytest.approx(dict.fromkeys(values, expected), rel=1e-6)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["averaged", "separable", "benders"])
def test_tens_of_whole_decisions(kind, seed):
    dense = bank.large_program(kind, seed, decisions=15, scenarios=10, integer=True)
    values = bank.by_every_algorithm(dense.problem("stacked"), dense.scenarios)
    assert kind in values and values == pytest.approx(dict.fromkeys(values, dense.optimum()), rel=2e-6)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.booleans(), st.booleans())
def test_products_under_a_budget(seed, integer, counts):
    rng = np.random.default_rng(seed)
    demand = rng.gamma(3, 4, (80, 5))
    scenarios = bp.Scenarios({"demand": demand.round() if counts else demand}, rng.random(80))
    data = (*rng.uniform(1, 9, (3, 5)), 200.0, integer)
    values = [
        v
        for language in ("pyomo", "cvxpy")
        for v in bank.by_every_algorithm(cases.products(language, *data), scenarios).values()
    ]
    assert values == pytest.approx([values[-1]] * 6, rel=2e-6)


def test_many_whole_orders_are_within_the_gap_of_the_relaxation():
    rng = np.random.default_rng(0)
    data, scenarios = (*rng.uniform(1, 9, (3, 400)), 3000.0), bp.Scenarios({"demand": rng.poisson(3, (64, 400))})
    whole, relaxed = (bp.solve(cases.products("cvxpy", *data, integer), scenarios) for integer in (True, False))
    assert relaxed.value <= whole.value <= relaxed.value * 1.0001
    assert whole.decision["order"] @ data[2] <= 3000 and not (whole.decision["order"] % 1).any()


def farmer(language):
    plant, sell, buy, feed = np.array([150, 230, 260]), np.array([170, 150, 36, 10]), np.array([238, 210]), [200, 240]
    if language == "pyomo":
        m = pyo.ConcreteModel()
        m.crop = crop = pyo.Param(range(3), mutable=True)
        m.acres, m.sold, m.bought = x, sold, bought = [pyo.Var(range(n), bounds=(0, None)) for n in (3, 4, 2)]
    else:
        crop, (x, sold, bought) = (
            cp.Parameter(3),
            (cp.Variable(n, nonneg=True, name=s) for n, s in ((3, "acres"), (4, "s"), (2, "b"))),
        )
    loss = sum(float(c) * v[i] for costs, v in ((plant, x), (-sell, sold), (buy, bought)) for i, c in enumerate(costs))
    rows = [x[0] + x[1] + x[2] <= 500, sold[2] <= 6000, sold[2] + sold[3] <= crop[2] * x[2]]
    rows += [crop[i] * x[i] + bought[i] - sold[i] >= feed[i] for i in (0, 1)]
    if language == "pyomo":
        m.loss, m.rows = pyo.Objective(expr=loss), pyo.Constraint(range(5), rule=lambda _, i: rows[i])
    problem = bp.Problem(
        m if language == "pyomo" else cp.Problem(cp.Minimize(loss), rows), [x], {"yield": crop}, [sold, bought]
    )
    return problem, bp.Scenarios({"yield": [[3, 3.6, 24], [2.5, 3, 20], [2, 2.4, 16]]})


@both_languages
def test_farmer(language):
    """Birge and Louveaux, Introduction to Stochastic Programming, section 1.1."""
    result = bp.solve(*farmer(language))
    np.testing.assert_allclose(result.decision["acres"], [170, 80, 250])
    assert list(bank.by_every_algorithm(*farmer(language)).values()) == pytest.approx([-108390] * 3)


@both_languages
@pytest.mark.parametrize(("name", "optimum"), [("lands_3scen", 381.853333), ("baa99", -238.778298)])
def test_published_optima(language, name, optimum):
    dense = bank.published(public_data.load(f"programs/{name}.json"))
    for value in bank.by_every_algorithm(dense.problem(language), dense.scenarios).values():
        assert value == pytest.approx(optimum, abs=2e-4)
    assert bp.solve(dense.problem(language), dense.scenarios).value == pytest.approx(optimum, abs=2e-4)


def test_gbd_with_all_of_its_scenarios():
    dense = bank.published(public_data.load("programs/gbd.json"))
    assert bp.solve(dense.problem("pyomo"), dense.scenarios).value == pytest.approx(1655.628, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "n", "optimum", "error"),
    [("gbd", 10_000, 1655.628, 0.01), ("lands_lsw", 20_000, 225.62, 0.02), ("20term", 256, 254_305, 250)],
)
def test_benders_on_sampled_programs(name, n, optimum, error):
    """20term's error is that of 256 stratified scenarios; the benchmarks check its published bounds."""
    record = public_data.load(f"programs/{name}.json")
    dense = bank.published(
        record, bank.drawn(record, uniforms(n, len(record["random_blocks"]), generator(0), centred=True))
    )
    result = bp.solve(dense.problem("pyomo"), dense.scenarios, algorithm="benders")
    assert (result.value, result.status) == (pytest.approx(optimum, abs=error), "optimal")


def lot_sizing(weeks, parts):
    run, make = (
        cp.Variable((weeks, parts), name="run", boolean=True),
        cp.Variable((weeks, parts), name="make", nonneg=True),
    )
    lost, demand = cp.Variable((weeks, parts), nonneg=True), cp.Parameter((weeks, parts))
    stock = np.tri(weeks) @ (make + lost - demand)
    rows = [make <= 200 * run, stock >= 0, cp.sum(make, axis=1) <= 60 * parts]
    program = cp.Problem(cp.Minimize(cp.sum(60 * run + stock + 8 * lost)), rows)
    model = bp.Model()
    model.predict("demand", bp.Poisson(np.linspace(20, 45, parts)), (weeks, parts))
    return bp.Problem(program, [run, make], {"demand": demand}, [lost]), bp.fit(model)


def test_set_up_binaries_are_proven_on_given_scenarios():
    problem, truth = lot_sizing(4, 2)
    scenarios = truth.scenarios(200)
    result = bp.solve(problem, scenarios)
    assert result.status == "optimal"
    assert result.value == pytest.approx(bp.extensive_form(problem, scenarios).solve("HIGHS", mip_rel_gap=0), rel=1e-6)


def test_a_hard_proof_is_cut_short_under_a_posterior_and_says_so():
    problem, truth = lot_sizing(6, 3)
    result = bp.solve(problem, truth, n_scenarios=128)
    assert (result.status, result.algorithm) == ("local", "benders") and "not proven" in str(result)
    assert result.gap > 1e-3 and f"a gap of {100 * result.gap:.2g}%" in str(result)
    assert result.bound == pytest.approx(bp.evaluate(problem, result, result.scenarios).value * (1 - result.gap))
    rival = bp.solve(problem, truth.scenarios(24))
    assert result.bound <= bp.evaluate(problem, rival, result.scenarios).value
    assert bp.evaluate(problem, result, truth).value <= bp.evaluate(problem, rival, truth).value
