"""Pyomo models as people write them, and the traps that give a wrong answer with no error."""

import gc
import shutil

import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pyomo.version
import pytest
from pyomo import gdp
from scipy import optimize

import bpsp_opt as bp
from tests import cases

D = np.array([2.0, 3.0, 7.0])
SCENARIOS = bp.Scenarios({"d": D})
needs_ipopt = pytest.mark.skipif(not shutil.which("ipopt"), reason="Ipopt is not installed")


def base(bounds=(0, 10)):
    m = pyo.ConcreteModel()
    m.d, m.x = pyo.Param(mutable=True, initialize=0.0), pyo.Var(bounds=bounds)
    return m


def solve(m, source=SCENARIOS, **options):
    return bp.solve(bp.Problem(m, [m.x], {"d": m.d}, "rest"), source, **options)


def test_blocks_slices_named_expressions_ranges_and_fixed_variables():
    m = pyo.ConcreteModel()
    m.site = pyo.Block(["n", "s"])
    for site in m.site.values():
        site.d, site.stock, site.short = (
            pyo.Param(mutable=True),
            pyo.Var([1, 2], bounds=(0, None)),
            pyo.Var(bounds=(0, None)),
        )
        site.gap = pyo.Expression(expr=site.d - site.stock[1])
        site.cover = pyo.Constraint(expr=site.short + site.stock[2] >= site.gap)
        site.room = pyo.Constraint(expr=(1, site.stock[2], site.d))
    m.rate = pyo.Var(initialize=4)
    m.rate.fix()
    m.off = pyo.Block()
    m.off.impossible = pyo.Constraint(expr=m.site["n"].short <= -1)
    m.off.deactivate()
    m.cost = pyo.Objective(expr=sum(s.stock[1] + 2 * s.stock[2] + m.rate * s.short for s in m.site.values()))
    problem = bp.Problem(m, [m.site[:].stock[1]], {"d": m.site[:].d}, [m.site[:].stock[2], m.site[:].short])
    result = bp.solve(problem, bp.Scenarios({"d": pd.DataFrame({"s": 10 * D, "n": D})}))
    assert {name: dict(x) for name, x in result.decision.items()} == {"site[n].stock": {1: 2}, "site[s].stock": {1: 29}}
    assert result.value == pytest.approx(2 + 2 * (1 + 1 + 5) / 3 + 29 + 2 * (1 + 1 + 41) / 3)
    assert m.rate.value == 4


def test_sparse_and_multi_index_params_meet_labels_axis_by_axis():
    m = pyo.ConcreteModel()
    m.pairs = pyo.Set(initialize=[("b", 2), ("a", 1), ("a", 2)])
    m.d, m.x = pyo.Param(m.pairs, mutable=True, default=0), pyo.Var(m.pairs)
    m.cover = pyo.Constraint(m.pairs, rule=lambda m, *key: m.x[key] >= m.d[key])
    m.cost = pyo.Objective(expr=sum(m.x.values()))
    values, expected = np.array([[[12, 11], [22, 21]]]), {("b", 2): 22, ("a", 1): 11, ("a", 2): 12}
    table = pd.DataFrame(values.reshape(1, 4), columns=pd.MultiIndex.from_product([["a", "b"], [2, 1]]))
    for scenarios in (bp.Scenarios({"d": values}, labels={"d": (["a", "b"], [2, 1])}), bp.Scenarios({"d": table})):
        assert dict(solve(m, scenarios).decision["x"]) == expected
    for labels, words in [
        (None, "no labels"),
        ({"d": (["a", "c"], [2, 1])}, "'b', which 'd' lacks"),
        ({"d": (["a", "b"], ["2", "1"])}, "type only"),
    ]:
        with pytest.raises(bp.DataError, match=words):
            solve(m, bp.Scenarios({"d": values}, labels=labels))


def test_functions_of_params_keep_a_program_linear():
    m = base()
    coefficient = pyo.exp(-m.d) / (1 + m.d) - abs(m.d - 4) ** 1.5 + pyo.Expr_if(m.d >= 3, 3, -4) * m.d * m.d
    m.y = pyo.Var(bounds=(m.d - 4, None), within=pyo.NonNegativeReals)
    m.cost = pyo.Objective(expr=coefficient * (m.x + 1) + pyo.Expr_if(m.d <= 2, m.x, m.y) + (m.x + m.y) / m.d)
    each = (
        np.exp(-D) / (1 + D) - abs(D - 4) ** 1.5 + np.where(D >= 3, 3, -4) * D**2 + np.maximum(D - 4, 0) * (1 + 1 / D)
    )
    result = solve(m)
    assert result.job.reading.form.is_linear and result.value == pytest.approx(each.mean())


def test_a_long_chain_of_named_expressions():
    m = base()
    m.stock = pyo.Expression(range(3000), rule=lambda m, t: m.stock[t - 1] + m.d if t else m.x)
    m.cost = pyo.Objective(expr=m.stock[2999])
    assert solve(m).value == pytest.approx(2999 * D.mean())


def test_units():
    m, kg = pyo.ConcreteModel(), pyo.units.kg
    m.d, m.x = pyo.Param(initialize=1, units=kg), pyo.Var(units=pyo.units.g)
    m.cover = pyo.Constraint(expr=pyo.units.convert(m.x, kg) >= m.d + 1 * kg)
    m.cost = pyo.Objective(expr=m.x)
    assert solve(m).decision["x"] == pytest.approx(8000)


def test_a_convex_quadratic_needs_no_other_solver():
    m = base()
    m.y = pyo.Var(bounds=(0, None))
    m.cover = pyo.Constraint(expr=m.x + m.y >= m.d)
    m.cost = pyo.Objective(expr=-((m.x - 1) ** 2) - m.d * m.y**2, sense=pyo.maximize)
    best = optimize.minimize_scalar(lambda x: (x - 1) ** 2 + np.mean(D * np.maximum(D - x, 0) ** 2))
    for solver in (None, "highs"):
        result = solve(m, solver=solver)
        assert (result.decision["x"], result.value, result.status) == (
            pytest.approx(best.x, rel=1e-5),
            pytest.approx(-best.fun),
            "optimal",
        )


@needs_ipopt
@pytest.mark.parametrize("power", [2, 3, 1.5])
def test_a_param_at_zero_does_not_hide_a_power(power):
    m = base()
    m.y = pyo.Var()
    m.curve = pyo.Constraint(expr=m.y >= (m.d * m.x) ** power)
    m.cost = pyo.Objective(expr=m.y - 30 * m.x + pyo.exp(m.x / m.d))
    best = optimize.minimize_scalar(
        lambda x: np.mean((D * x) ** power - 30 * x + np.exp(x / D)), bounds=(0, 10), options={"xatol": 1e-9}
    )
    result = solve(m)
    assert (result.decision["x"], result.value, result.status) == (
        pytest.approx(best.x, rel=1e-5),
        pytest.approx(best.fun),
        "local",
    )


@needs_ipopt
def test_nonconvex_squares_are_local_and_integers_are_never_relaxed():
    m = base()
    m.cost = pyo.Objective(expr=-m.d * m.x**2)
    assert solve(m).status == "local" and m.x.value == pytest.approx(10)
    m.x.domain = pyo.Integers
    with pytest.raises(bp.SolverError, match="integer"):
        solve(m, solver="ipopt")


@needs_ipopt
def test_lcvb_on_a_nonlinear_program_matches_the_conic_route():
    import cvxpy as cp

    m, x, d = base((0, 50)), cp.Variable(name="x"), cp.Parameter()
    m.cost = pyo.Objective(expr=pyo.exp((m.d - m.x) / 20) + m.x / 20)
    twin = bp.Problem(cp.Problem(cp.Minimize(cp.exp((d - x) / 20) + x / 20)), [x], {"demand": d})
    posterior = bp.fit(cases.exponential_demand())
    results = [bp.solve(p, posterior, "lcvb", n_scenarios=128) for p in (bp.Problem(m, [m.x], {"demand": m.d}), twin)]
    assert results[0].decision["x"] == pytest.approx(results[1].decision["x"], rel=0.01)


@pytest.mark.parametrize("representation", ["SOS2", "INC", "DCC"])
def test_piecewise(representation):
    m, points, heights = base(), [0, 2, 5, 10], [0, 6, 7, 15]
    m.z, m.short = pyo.Var(), pyo.Var(bounds=(0, None))
    m.curve = pyo.Piecewise(m.z, m.x, pw_pts=points, f_rule=heights, pw_constr_type="EQ", pw_repn=representation)
    m.cover = pyo.Constraint(expr=m.x + m.short >= m.d)
    m.cost = pyo.Objective(expr=m.z + 3 * m.short)
    best = min(np.interp(x, points, heights) + 3 * np.maximum(D - x, 0).mean() for x in range(11))
    assert solve(m).value == pytest.approx(best)
    assert bp.solve(bp.Problem(m, [m.x, m.z, m.curve], {"d": m.d}, [m.short]), SCENARIOS).value == pytest.approx(best)


@pytest.mark.parametrize(
    "bounded", [True, pytest.param(False, marks=pytest.mark.skipif(not shutil.which("cbc"), reason="no CBC"))]
)
def test_sos1_recourse(bounded):
    m = base()
    m.y = pyo.Var([0, 1], bounds=(0, 20 if bounded else None))
    m.one = pyo.SOSConstraint(var=m.y, sos=1)
    m.cover, m.few = pyo.Constraint(expr=m.x + m.y[0] + m.y[1] >= m.d), pyo.Constraint(expr=m.y[0] <= 3)
    m.cost = pyo.Objective(expr=5 * m.x + m.y[0] + 2 * m.y[1])
    assert solve(m).value == pytest.approx((2 + 3 + 14) / 3)


def disjunctive(coefficient=False):
    m = base()
    m.y, m.fee = pyo.Var(bounds=(0, 10)), pyo.Var(bounds=(0, 9))
    m.either = gdp.Disjunction(expr=[[m.d * m.y <= 1 if coefficient else m.y <= 1 / m.d, m.fee == 0], [m.fee == 9]])
    m.cover = pyo.Constraint(expr=m.x + m.y >= m.d)
    m.cost = pyo.Objective(expr=1.5 * m.x + m.fee)
    return m


@pytest.mark.parametrize(("name", "options"), [("gdp.hull", {}), ("gdp.bigm", {"bigM": 100})])
def test_transformed_disjunctions(name, options):
    m = disjunctive(coefficient=name == "gdp.bigm")
    m.d = 1
    pyo.TransformationFactory(name).apply_to(m, **options)
    assert solve(m).value == pytest.approx(1.5 * (3 - 1 / 3) + 3)


def test_what_gdp_freezes_is_refused():
    with pytest.raises(bp.ModelError, match=r"Disjunct.*gdp"):
        solve(disjunctive())
    m = disjunctive()
    m.d = 1
    pyo.TransformationFactory("gdp.bigm").apply_to(m)
    with pytest.raises(bp.ModelError, match="big M"):
        solve(m)
    m = disjunctive(coefficient=True)
    pyo.TransformationFactory("gdp.hull").apply_to(m)
    if pyomo.version.version_info < (6, 11):  # it kept the Param then
        assert solve(m).value == pytest.approx(1.5 * (3 - 1 / 3) + 3)
    else:
        with pytest.raises(bp.ModelError, match="frozen"):
            solve(m)


@pytest.mark.parametrize(
    "frozen",
    [
        lambda m: pyo.value(m.d),
        lambda m: (m.add_component("copy", pyo.Param(initialize=2 * m.d, mutable=True)), m.copy)[1],
        lambda m: (m.add_component("copy", pyo.Var()), m.copy.fix(m.d), m.copy)[2],
    ],
)
def test_a_frozen_param_is_reported(frozen):
    m = base()
    m.cost = pyo.Objective(expr=m.x + frozen(m))
    with pytest.raises(bp.ModelError, match="'d' reach no"):
        solve(m)


def test_one_unused_entry_is_reported_and_can_be_left_out():
    m = pyo.ConcreteModel()
    m.d, m.x = pyo.Param(["a", "b"], mutable=True, initialize=1), pyo.Var(bounds=(1, 2))
    m.cost = pyo.Objective(expr=m.d["b"] * m.x)
    scenarios = bp.Scenarios({"d": pd.DataFrame({"a": [5.0], "b": [3.0]})})
    with pytest.raises(bp.ModelError, match=r"d\[a\]"):
        solve(m, scenarios)
    assert bp.solve(bp.Problem(m, [m.x], {"d": [m.d["b"]]}), scenarios).value == 3


def test_mistakes():
    m = base()
    m.y, m.frozen, m.unset = pyo.Var(bounds=(0, 1)), pyo.Param(initialize=3), pyo.Param(mutable=True)
    m.cost = pyo.Objective(expr=m.d * m.x + m.y + m.unset)
    for arguments, words in [
        ((m, [m.x], {"d": m.d}), "'y' are in neither"),
        ((m, [m.x], {"d": m.frozen}, "rest"), "'frozen' is not mutable.*from_builder"),
        ((m, [m.x], {"d": m.y}, "rest"), "must be a Pyomo Param"),
        ((m, [m.x, m.y], {"d": m.d}, [m.y]), "in both"),
        ((m, [m.d], {"d": m.d}, "rest"), "not a Pyomo Var"),
        ((m, [base().x], {"d": m.d}, "rest"), "another model"),
        ((m, ["x"], {"d": m.d}, "rest"), "not a Pyomo Var"),
        ((pyo.AbstractModel(), [m.x], {}), "create_instance"),
        ((base(), [m.x], {}), "Objective"),
        (("model", [m.x], {}), "ConcreteModel"),
    ]:
        with pytest.raises(bp.ModelError, match=words):
            bp.Problem(*arguments)
    with pytest.raises(bp.ModelError, match="'unset' has no numeric value"):
        solve(m)
    m.unset = np.nan
    with pytest.raises(bp.DataError, match="NaN"):
        solve(m)
    m.unset, m.y.domain = 0, pyo.RangeSet(0, 10, 5)
    with pytest.raises(bp.ModelError, match="domain of 'y'"):
        solve(m)


def test_a_result_outlives_its_problem():
    result = bp.solve(cases.products("pyomo", [1], [4], [1], 100), bp.Scenarios({"demand": [[3.0], [5.0]]}))
    gc.collect()
    result.load(0)
    assert [var.value for var in result.job.reading.columns] == [5, 2, 0]
