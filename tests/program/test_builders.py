"""Models that hold plain numbers, against the same models solved one fresh build at a time."""

import math
import pickle
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from scipy import optimize, sparse

import bpsp_opt as bp
from bpsp_opt.program.builders import response
from bpsp_opt.program.builders.affine import fitted
from tests import cases
from tests.cases import both_languages

CROPS = ["wheat", "corn", "beets"]
YIELDS = pd.DataFrame(np.outer([1.2, 1, 0.8], [2.5, 3, 20]), columns=CROPS)


def farmer(yields, land=500):
    """From Birge and Louveaux, whose optimum is -108,390 at 170, 80 and 250 acres."""
    m = pyo.ConcreteModel()
    m.crops = pyo.Set(initialize=CROPS)
    m.harvest = pyo.Param(m.crops, initialize=yields)
    m.acres, m.bought, m.sold = (pyo.Var(m.crops, within=pyo.NonNegativeReals) for _ in range(3))
    m.sold["beets"].setub(6000)
    m.excess = pyo.Var(bounds=(0, None))  # beets beyond the quota
    m.land = pyo.Constraint(expr=sum(m.acres.values()) <= land)
    need = dict(zip(CROPS, [200, 240, 0]))
    need["beets"] += m.excess
    m.feed = pyo.Constraint(m.crops, rule=lambda m, c: m.harvest[c] * m.acres[c] + m.bought[c] - m.sold[c] >= need[c])
    prices = zip(CROPS, [150, 230, 260], [238, 210, 1000], [170, 150, 36])
    m.cost = pyo.Objective(
        expr=sum(a * m.acres[c] + b * m.bought[c] - s * m.sold[c] for c, a, b, s in prices) - 10 * m.excess
    )
    return m


def counted(build):
    def counting(**data):
        counting.calls += 1
        return build(**data)

    counting.calls = 0
    return counting


def vendor(language, need=lambda d: d, penalty=lambda d: 4.0, share=lambda d: 1.0):
    """order + penalty x (need - share x order)+"""

    def build(demand):
        if language == "cvxpy":
            x = cp.Variable(name="order", nonneg=True)
            return cp.Problem(cp.Minimize(x + penalty(demand) * cp.pos(need(demand) - share(demand) * x)))
        m = pyo.ConcreteModel()
        m.order, m.short = pyo.Var(bounds=(0, None)), pyo.Var(bounds=(0, None))
        m.cover = pyo.Constraint(expr=share(demand) * m.order + m.short >= float(need(demand)))
        m.cost = pyo.Objective(expr=m.order + penalty(demand) * m.short)
        return m

    return build


def problem_of(build, example=10.0, **options):
    return bp.Problem.from_builder(build, ["order"], {"demand": example}, "rest", **options)


def test_the_farmer():
    problem = bp.Problem.from_builder(farmer, ["acres"], {"yields": dict(YIELDS.iloc[1])}, ["bought", "sold", "excess"])
    scenarios = bp.Scenarios({"yields": YIELDS[CROPS[::-1]]})
    result = bp.solve(pickle.loads(pickle.dumps(problem)), scenarios)
    assert result.value == pytest.approx(-108_390)
    assert result.decision["acres"].to_dict() == pytest.approx(dict(zip(CROPS, [170, 80, 250])))
    assert result.decision["acres"].index.name == "crops"
    assert result.duals["land"] == pytest.approx(-275) == result.marginal_value("land")
    assert np.mean([pyo.value(result.load(s).cost) for s in range(3)]) == pytest.approx(-108_390)
    assert bp.compare(problem, scenarios).loc["mean value", "value"] == pytest.approx(-107_240)
    form = bp.extensive_form(problem, scenarios)
    pyo.SolverFactory("highs").solve(form)
    assert pyo.value(form.objective) == pytest.approx(-108_390)
    bp.solve(problem, scenarios)
    assert problem.program.acres["corn"].value == pytest.approx(80)


@both_languages
def test_affine_numbers_take_few_builds(language):
    build = counted(vendor(language, need=lambda d: 2 * d + 1))
    result = bp.solve(problem_of(build), cases.known(bp.Gamma(9, 1)))
    assert result.decision["order"] == pytest.approx(2 * 10.8024 + 1, rel=0.003)  # the upper quartile
    assert build.calls < 80 and len(result.scenarios) > 1000


FUNCTIONS = {
    "smooth": {"need": math.sqrt, "penalty": lambda d: math.exp(d / 8)},
    "a kink in the tail": {"penalty": lambda d: 4 + max(0, d - 17)},
    "a step": {"penalty": lambda d: 9 if 9 < d < 11 else 3},
    "a zero coefficient": {"share": lambda d: float(d < 15)},
    "rounded": {"need": round},
}


@pytest.mark.parametrize("kind", FUNCTIONS)
@both_languages
def test_any_function_of_the_data(language, kind):
    parts = {"need": lambda d: d, "penalty": lambda d: 4.0, "share": lambda d: 1.0} | FUNCTIONS[kind]
    demand = np.append(np.random.default_rng(0).gamma(9, 1, 11), [10, 21])
    need, penalty, share = (np.array([parts[name](d) for d in demand]) for name in ("need", "penalty", "share"))
    best = min(x + np.mean(penalty * np.maximum(need - share * x, 0)) for x in [0, *need])
    assert bp.solve(problem_of(vendor(language, **parts)), bp.Scenarios({"demand": demand})).value == pytest.approx(
        best
    )


@pytest.mark.parametrize("penalty", [lambda d: 4 + max(0, d - 24), lambda d: 4 + 5 * (d == 7), lambda d: 4 + int(d)])
def test_what_a_posterior_reaches_is_read_right(penalty):
    """The first is affine on all but one scenario in five thousand."""
    posterior = cases.known(bp.Poisson(11))
    found = bp.evaluate(problem_of(vendor("pyomo", penalty=penalty), 10), {"order": 0}, posterior, n_scenarios=1 << 15)
    assert set(np.round(found.values, 6)) <= {d * penalty(d) for d in range(60)}
    assert found.values.max() >= 25 * penalty(25)


NARROW = {
    "a window": lambda d: 12.2 < d[0] < 12.23,
    "from above": lambda d: d[0] < 12.23 and d[0] > 12.2,
    "of a sum": lambda d: abs(np.float64(2) * np.sum(d) - 160.5) < 0.05,
    "two at once": lambda d: 11 < d[0] < 11.5 and d[1] == 55,
    "after float": lambda d: 12.2 < float(d[0]) < 12.23,
}


@pytest.mark.parametrize(("kind", "form"), list(zip(NARROW, [list, np.array, tuple, pd.Series, list])))
def test_a_narrow_branch_is_found(kind, form):
    rng, is_dear = np.random.default_rng(0), NARROW[kind]
    data = np.column_stack([rng.gamma(9, 1, 5000), rng.poisson(60, 5000)])
    build = counted(vendor("pyomo", need=lambda d: d[0] + d[1], penalty=lambda d: 400 if is_dear(d) else 4))
    found = bp.evaluate(problem_of(build, form([9.0, 60])), {"order": 0}, bp.Scenarios({"demand": data}))
    penalties = np.array([400 if is_dear(d) else 4 for d in data])
    assert 0 < (penalties > 4).sum() < 25 and build.calls < 120
    np.testing.assert_allclose(found.values, penalties * data.sum(axis=1))


def test_a_narrow_branch_is_found_among_many_harmless_ones(monkeypatch):
    monkeypatch.setattr(response, "MOST_CHECKS", 4)  # as for a large model
    monkeypatch.setattr(response, "ALL_SECONDS", 0)
    data = np.random.default_rng(0).poisson(2, (100, 12)) * 1.0
    data[:, 7] = np.linspace(0, 99, 100)

    def need(demand):
        return sum(d for d in demand if d > 0) + 1000 * (60.5 < demand[7] < 61.5)

    found = bp.evaluate(problem_of(vendor("pyomo", need), data[0]), {"order": 0}, bp.Scenarios({"demand": data}))
    np.testing.assert_allclose(found.values, [4 * need(row) for row in data])


def test_a_posterior_meets_a_narrow_branch():
    build = counted(vendor("pyomo", penalty=lambda d: 4000 if 12.2 < d < 12.22 else 4))
    result = bp.solve(problem_of(build), cases.known(bp.Gamma(9, 1)), n_scenarios=4096)
    assert 12.2 < result.decision["order"] < 12.22 and build.calls < 300  # without the branch it is 10.8


def test_a_builder_with_a_memory_is_refused():
    seen = []

    def highest(demand):
        seen.append(demand)
        return max(seen)

    with pytest.raises(bp.ModelError, match="same data differ"):
        bp.solve(problem_of(vendor("pyomo", need=highest), 1.0), bp.Scenarios({"demand": [30, 11, 1, 2]}))
    with pytest.warns(UserWarning, match="change no number"):
        bp.solve(problem_of(vendor("pyomo", need=lambda d: seen[0])), bp.Scenarios({"demand": [5, 8]}))
    result = bp.solve(problem_of(vendor("pyomo", need=lambda d: seen[0] * d)), cases.known(bp.Gamma(9, 1)))
    seen[0] = 2  # as a loop's variable changes under a lambda
    with pytest.raises(bp.ModelError, match="has since changed"):
        result.explain()


def test_data_keep_the_types_of_the_example():
    def value(need, example, scenario):
        return bp.solve(problem_of(vendor("pyomo", need), example), bp.Scenarios({"demand": scenario})).value

    sizes = np.array([1.0, 10, 100])
    assert value(lambda is_open: sizes[is_open].sum(), np.ones(3, dtype=bool), [[1, 0, 1]]) == pytest.approx(101)
    mixed, table = {"size": 1, "share": 0.5}, pd.DataFrame({"size": [2], "share": [0.25]})
    assert value(lambda d: sizes[d["size"]] * d["share"], mixed, table) == pytest.approx(25)
    xarray = pytest.importorskip("xarray")
    example = xarray.DataArray([1.0, 1.0], coords={"shop": [1, 0]})
    assert value(lambda d: d[0] + 10 * d.sel(shop=0), example, [[2, 3]]) == pytest.approx(23)


def test_a_raised_argument_keeps_its_type():
    def build(demand, base=2.0):
        need = np.full(1, base)
        need[0] += demand  # which an array of integers would cut short
        return vendor("pyomo")(need[0])

    assert bp.solve(problem_of(build), bp.Scenarios({"demand": [0.5]})).marginal_value("base") == pytest.approx(1)


def test_a_sweep_varies_an_argument():
    def build(demand: OnlyForTypeCheckers, base=2):  # noqa: F821
        return vendor("pyomo")(demand + base)

    problem = problem_of(build)
    table = bp.sweep(problem, bp.Scenarios({"demand": [1.0]}), "base", [0, 2.5])
    assert table["value"].to_dict() == pytest.approx({0: 1, 2.5: 3.5}) and table.index.name == "base"


def test_many_products_take_a_few_dozen_builds():
    rates = np.random.default_rng(0).uniform(2, 30, 300)

    @counted
    def build(demand):
        x = cp.Variable(300, name="order", nonneg=True)
        return cp.Problem(cp.Minimize(cp.sum(cp.pos(x - demand) + 4 * cp.pos(demand - x))), [cp.sum(x) <= 5000])

    posterior = cases.known(bp.Poisson(rates))
    result = bp.solve(problem_of(build, rates), posterior, n_scenarios=256)
    twin = cases.products("cvxpy", np.ones(300), np.full(300, 4), np.ones(300), 5000)
    assert result.bound == pytest.approx(bp.solve(twin, result.scenarios).value)
    assert build.calls < 100


@pytest.mark.parametrize("density", [0.01, 0.1, 1])
def test_slopes_are_recovered(density):
    rng = np.random.default_rng(1)
    slopes = sparse.random_array((90, 70), density=density, rng=rng).toarray() * 10.0 ** rng.integers(-6, 6, (90, 1))
    law = fitted(lambda point: slopes @ (point + 1), rng.random(70), rng.uniform(0.5, 1, 70), np.inf)
    np.testing.assert_allclose(law.slopes.toarray(), slopes, rtol=1e-6)


def test_bounds_fixed_variables_squares_and_a_flipped_row():
    def build(data):
        m = pyo.ConcreteModel()
        m.order, m.sold, m.extra = pyo.Var(bounds=(0, 30)), pyo.Var(bounds=(0, data[0])), pyo.Var(bounds=(0, 3))
        if data[0] < 10:
            m.extra.fix(1)
        m.stock = pyo.Constraint(expr=m.sold - m.extra <= m.order if data[0] < 12 else m.order - m.sold + m.extra >= 0)
        m.profit = pyo.Objective(
            expr=data[1] * m.sold - m.extra - 0.2 * (m.order - data[0] / 2) ** 2, sense=pyo.maximize
        )
        return m

    data = np.random.default_rng(0).uniform([5, 2], [20, 4], (9, 2))
    d, price = data.T

    def loss(x):
        extra = np.where(d < 10, 1, np.clip(d - x, 0, 3))
        return -np.mean(price * np.minimum(d, x + extra) - extra - 0.2 * (x - d / 2) ** 2)

    result = bp.solve(bp.Problem.from_builder(build, "order", {"data": [6, 3.0]}, "rest"), bp.Scenarios({"data": data}))
    assert result.value == pytest.approx(-optimize.minimize_scalar(loss, bounds=(0, 30)).fun, rel=1e-5)


def test_numbers_inside_nonlinear_terms():
    if not pyo.SolverFactory("ipopt").available(exception_flag=False):
        pytest.skip("needs Ipopt")

    def build(demand):
        m = pyo.ConcreteModel()
        m.order = pyo.Var(bounds=(0, 99))
        m.cost = pyo.Objective(expr=m.order - demand**2 * pyo.log(m.order + demand))
        return m

    d = np.array([2.0, 3, 7])
    best = optimize.minimize_scalar(lambda x: np.mean(x - d**2 * np.log(x + d)), bounds=(0, 99))
    assert bp.solve(problem_of(build), bp.Scenarios({"demand": d})).value == pytest.approx(best.fun)


@pytest.mark.parametrize(
    "example",
    [
        np.ones((2, 2)),
        [[1.0, 1], [1, 1]],
        pd.DataFrame(1.0, [1, 2], [1, 2]),
        {(i, j): 1.0 for i in (2, 1) for j in (1, 2)},
        {i: {j: 1.0 for j in (1, 2)} for i in (1, 2)},
    ],
)
def test_data_come_in_the_form_of_the_example(example):
    def build(demand):
        assert type(demand) is type(example)
        if isinstance(demand, dict):
            corner = demand[1, 2] if (1, 2) in demand else demand[1][2]
        return vendor("pyomo")(corner if isinstance(demand, dict) else np.asarray(demand)[0, 1])

    assert bp.solve(problem_of(build, example), bp.Scenarios({"demand": [[[1, 2], [3, 4]]]})).value == pytest.approx(2)


@both_languages
def test_relax_and_risk_pass_through(language):
    def build(demand):
        if language == "cvxpy":
            x = cp.Variable(name="order")
            return cp.Problem(cp.Minimize(x), [(x >= demand).set_label("cover")])
        m = vendor("pyomo")(demand)
        m.short.fix(0)
        return m

    scenarios = bp.Scenarios({"demand": np.arange(1.0, 11)})
    assert bp.solve(problem_of(build, relax=[bp.Chance("cover", 0.8)]), scenarios).value == pytest.approx(8)
    cautious = problem_of(vendor(language, penalty=lambda d: 0.5), risk=bp.CVaR(0.8))
    assert bp.solve(cautious, scenarios).value == pytest.approx(0.5 * 9.5)


@both_languages
def test_a_change_of_structure_is_refused_by_name(language):
    def build(demand):
        model = vendor(language)(demand)
        if demand > 17 and language == "pyomo":
            model.rush = pyo.Constraint(expr=model.order >= 3)
        elif demand > 17:
            model = cp.Problem(model.objective, [(model.variables()[0] >= 3).set_label("rush")])
        return model

    sources = [bp.Scenarios({"demand": [5, 18]})] + [cases.known(bp.Gamma(9, 1))] * (language == "pyomo")
    for source in sources:
        with pytest.raises(bp.ModelError, match=r"structure changes.*the constraint rush"):
            bp.solve(problem_of(build), source)
    if language == "pyomo":  # trial builds beyond the data change the structure, which is no fault
        result = bp.solve(problem_of(build), cases.known(bp.Uniform(6, 10)))
        assert result.decision["order"] == pytest.approx(9, abs=0.02)


def test_misuse_is_named():
    build, rng = vendor("pyomo"), np.random.default_rng(0)
    for call, words in [
        (lambda: bp.Problem.from_builder(build, ["orders"], {"demand": 1}), "no variable named 'orders'"),
        (lambda: bp.Problem.from_builder(vendor("cvxpy"), ["x"], {"demand": 1}), "no variable named 'x'"),
        (lambda: bp.Problem.from_builder(build, ["order"], {"demand": 1}), "'short' are in neither"),
        (lambda: bp.Problem.from_builder(build, ["order"], {"sales": 1}), "unexpected keyword argument 'sales'"),
        (lambda: problem_of(lambda demand: None), "must return"),
        (lambda: problem_of(vendor("pyomo", need=lambda d: d * rng.random())), "same data differ at 'cover"),
        (lambda: bp.solve(problem_of(vendor("pyomo", math.log)), bp.Scenarios({"demand": [1, -2]})), "demand = -2"),
    ]:
        with pytest.raises(bp.ModelError, match=words):
            call()
    edited = problem_of(build)
    edited.program.order.setub(3)
    with pytest.raises(bp.ModelError, match=r"upper bound|domain of the variable order"):
        bp.solve(edited, bp.Scenarios({"demand": [5]}))


def creator(name, weights=None):
    from mpisppy.utils.sputils import attach_root_node

    m = farmer(dict(YIELDS.iloc[int(name[-1])]))
    attach_root_node(m, 0, [m.acres])
    if weights:
        m._mpisppy_probability = weights[int(name[-1])]
    return m


def test_a_scenario_creator():
    pytest.importorskip("mpisppy")
    names = ["scen0", "scen1", "scen2"]
    problem, scenarios = bp.from_scenario_creator(creator, names)
    result = bp.solve(problem, scenarios)
    assert result.value == pytest.approx(-108_390) and result.load(2).harvest["beets"] == 16
    assert "feed[corn]: acres[corn]" in scenarios.labels["numbers"][0]
    built = bp.Problem.from_builder(farmer, ["acres"], {"yields": dict(YIELDS.iloc[1])}, "rest")
    weighted = bp.Scenarios({"yields": YIELDS}, [0.7, 0.2, 0.1])
    expected = pytest.approx(bp.solve(built, weighted).value)
    assert bp.solve(*bp.from_scenario_creator(creator, names, weights=[0.7, 0.2, 0.1])).value == expected
    there = bp.scenario_creator(built, weighted)
    assert bp.solve(*bp.from_scenario_creator(there, there.names)).value == expected

    def changing(name):
        m = creator(name)
        if name == "scen2":
            m.feed["corn"].deactivate()
        return m

    def deeper(name):
        m = creator(name)
        m._mpisppy_node_list *= 2
        return m

    for wrong, words in ((changing, r"feed\[corn\] is not the same in 'scen2'"), (deeper, "3 stages")):
        with pytest.raises(bp.ModelError, match=words):
            bp.from_scenario_creator(wrong, names)


def test_a_creator_that_draws_afresh_cannot_be_loaded():
    sputils, rng = pytest.importorskip("mpisppy.utils.sputils"), np.random.default_rng(0)

    def drawn(name):
        m = vendor("pyomo")(rng.random())
        sputils.attach_root_node(m, 0, [m.order])
        return m

    result = bp.solve(*bp.from_scenario_creator(drawn, ["a", "b"]))
    with pytest.raises(bp.ModelError, match="another number at 'cover"):
        result.load(1)


def test_an_smps_file():
    pytest.importorskip("mip")
    smps = pytest.importorskip("mpisppy.problem_io.smps_module")
    options = smps.kw_creator(SimpleNamespace(smps_dir=str(Path(__file__).with_name("smps"))))
    result = bp.solve(*bp.from_scenario_creator(smps.scenario_creator, smps.scenario_names_creator(None), **options))
    assert np.isinf(result.job.reading.form.upper).all()  # the reader gives the largest float
    rye, bun = np.indices((101, 101))
    days = [(0.2, 20, 30, 1), (0.5, 40, 50, 1), (0.3, 70, 90, 0.8)]
    cost = 2 * rye + bun + sum(p * (7 * (r - rye).clip(0) + 3 * (b - good * bun).clip(0)) for p, r, b, good in days)
    assert result.value == pytest.approx(cost[rye + bun <= 100].min())


@both_languages
def test_periods_are_those_of_the_same_model_with_parameters(language):
    def build(demand):
        if language == "cvxpy":
            x = cp.Variable(3, name="order", nonneg=True)
            return cp.Problem(cp.Minimize(cp.sum(x) + cp.norm1(cp.cumsum(x) - cp.cumsum(demand))))
        m = pyo.ConcreteModel()
        m.weeks = pyo.RangeSet(3)
        if demand is None:
            m.demand = demand = pyo.Param(m.weeks, mutable=True)
        m.order, m.short = pyo.Var(m.weeks, bounds=(0, 9)), pyo.Var(m.weeks, bounds=(0, None))
        m.cover = pyo.Constraint(
            m.weeks, rule=lambda m, w: m.short[w] >= sum(demand[t] - m.order[t] for t in range(1, w + 1))
        )
        m.cost = pyo.Objective(expr=sum(m.order.values()) + 4 * sum(m.short.values()))
        return m

    if language == "cvxpy":
        program = build(d := cp.Parameter(3))
        plain = bp.Problem(program, program.variables(), {"demand": d}, time=[*program.variables(), d])
        built = problem_of(build, np.ones(3), time=["order", "demand"])
    else:
        m = build(None)
        plain = bp.Problem(m, [m.order], {"demand": m.demand}, "rest", time=m.weeks)
        built = problem_of(build, dict.fromkeys([1, 2, 3], 1.0), time="weeks")
    paths = bp.Scenarios({"demand": list(product([2, 7], [1, 5], [3, 6]))})
    expected, found = bp.solve(plain, paths), bp.solve(built, paths)
    assert found.value == pytest.approx(expected.value) and found.status == "optimal"
    assert found.simulate()["order"].shape == (8, 3)


@pytest.mark.parametrize("time", ["weeks", ["order", "short", "demand"]])
def test_the_positions_of_an_array_are_not_taken_for_periods(time):
    """Three shops are numbered 0 to 2, which holds both weeks' labels."""

    def build(demand):
        m = pyo.ConcreteModel()
        m.weeks = pyo.RangeSet(2)
        m.order, m.short = pyo.Var(m.weeks, bounds=(0, 9)), pyo.Var(m.weeks, bounds=(0, None))
        m.cover = pyo.Constraint(
            m.weeks, rule=lambda m, w: m.short[w] >= demand[:w].sum() - sum(m.order[t + 1] for t in range(w))
        )
        m.cost = pyo.Objective(expr=sum(m.order.values()) + 4 * sum(m.short.values()))
        return m

    paths = bp.Scenarios({"demand": np.array(list(product([2, 7], [1, 5])))[:, :, None] * [0.5, 0.25, 0.25]})
    # Seven cover the first week, and the second order tops up what is left to five.
    assert bp.solve(problem_of(build, np.ones((2, 3)), time=time), paths).value == pytest.approx(7 + 5 / 2)
    with pytest.raises(bp.ModelError, match="which axis of 'demand'"):
        problem_of(build, np.ones((2, 2)), time="weeks")
