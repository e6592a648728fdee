"""Other libraries' models, solvers and tables, and the plug-ins as their hosts see them."""

import cvxpy as cp
import numpy as np
import pandas as pd
import pyomo.environ as pyo
import pytest
from cvxpy.transforms import indicator
from cvxpy.transforms.partial_optimize import partial_optimize
from pyomo.contrib import appsi
from pyomo.contrib.solver.common.factory import SolverFactory

import bpsp_opt as bp
import bpsp_opt.plugin

DEMAND = np.random.default_rng(0).gamma(9, 1, (3, 3))
MATRIX = np.eye(3) + 0.3


def inner(x, d):
    short = cp.Variable(3)
    return partial_optimize(cp.Problem(cp.Minimize(4 * cp.sum(short)), [short >= 0, short >= d - x]), opt_vars=[short])


ATOMS = {
    "quad_form": lambda x, d: cp.quad_form(x - d, MATRIX),
    "concave quad_form": lambda x, d: -cp.quad_form(cp.multiply(d, x) - 9, -MATRIX),
    "matrix_frac": lambda x, d: cp.matrix_frac(x - d, MATRIX),
    "kernel": lambda x, d: cp.norm1(cp.convolve(d[:2], x) - 40),
    "kernel and signal": lambda x, d: cp.norm1(cp.convolve(d, x - d)),
    "kron": lambda x, d: cp.sum(cp.abs(cp.kron(cp.reshape(d, (3, 1), "F"), cp.reshape(x - d, (1, 3), "F")))),
    "outer": lambda x, d: cp.sum(cp.abs(cp.outer(d, x) - 50)),
    "dotsort": lambda x, d: cp.dotsort(cp.abs(x - 5) + 1, d) + cp.dotsort(x - d, [1, 2]),
    "partial_optimize": inner,
    "indicator": lambda x, d: indicator([x >= d]),
}


@pytest.mark.parametrize("atom", ATOMS)
def test_what_cvxpy_solves_one_scenario_at_a_time(atom):
    x, d = cp.Variable(3, name="x", bounds=[0, 20]), cp.Parameter(3, nonneg=True)
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.sum(x) + ATOMS[atom](x, d))), [x], {"d": d})
    looped = cp.Problem(cp.Minimize(cp.sum(x) + sum(ATOMS[atom](x, row) for row in DEMAND) / len(DEMAND)))
    assert bp.solve(problem, bp.Scenarios({"d": DEMAND})).value == pytest.approx(looped.solve("CLARABEL"), rel=1e-5)


def test_a_callback_is_refused_only_if_it_reads_what_is_uncertain():
    x, d, price = cp.Variable(name="x"), cp.Parameter(value=1.0), cp.Parameter(value=2.0)

    def value(read):
        cost = x + 4 * cp.pos(cp.CallbackParam(lambda: 2 * read.value) + d - x)
        return bp.solve(bp.Problem(cp.Problem(cp.Minimize(cost)), [x], {"d": d}), bp.Scenarios({"d": [6, 8]})).value

    assert value(price) == pytest.approx(12)
    with pytest.raises(bp.ModelError, match="CallbackParam"):
        value(d)
    assert d.value == 1


def vendor():
    m = pyo.ConcreteModel()
    m.d, m.x, m.short = pyo.Param(mutable=True, initialize=1), pyo.Var(bounds=(0, None)), pyo.Var(bounds=(0, None))
    m.meet, m.most = pyo.Constraint(expr=m.x + m.short >= m.d), pyo.Constraint(expr=m.x <= 5)
    m.cost = pyo.Objective(expr=m.x + 4 * m.short)
    m.dual = pyo.Suffix(direction=pyo.Suffix.IMPORT)
    return m, {"source": bp.Scenarios({"d": [6, 8]}), "decide": [m.x], "recourse": "rest", "uncertain": {"d": m.d}}


SOLVERS = {
    "scip_direct": lambda: pyo.SolverFactory("scip_direct"),
    "contrib": lambda: SolverFactory("highs"),
    "appsi": appsi.solvers.Highs,
    "appsi by name": lambda: pyo.SolverFactory("appsi_highs"),
    "threads": lambda: pyo.SolverFactory("highs", options={"threads": 3}),
}


@pytest.mark.parametrize("kind", SOLVERS)
def test_each_kind_of_pyomo_solver(kind):
    if kind == "scip_direct":
        pytest.importorskip("pyscipopt")
    (m, arguments), solver = vendor(), SOLVERS[kind]()
    source = arguments.pop("source")
    for m.x.domain in (pyo.Integers, pyo.Reals):
        bp.solve(bp.Problem(m, **arguments), source)  # which starts HiGHS's threads
        result = bp.solve(bp.Problem(m, **arguments), source, solver=solver, time_limit=60)
        assert (result.value, result.status) == (pytest.approx(13), "optimal")
    assert kind == "scip_direct" or result.duals["most"] == pytest.approx(-3)
    assert solver.config.time_limit is None
    m.short.setub(1)
    with pytest.raises(bp.InfeasibleError):
        bp.solve(bp.Problem(m, **arguments), source, solver=solver)


def test_the_pyomo_plug_in_is_a_usual_solver():
    m, arguments = vendor()
    solver = pyo.SolverFactory("bpsp.nvb")
    solver.options.seed = 1
    m.dual[m.meet] = 99
    results = solver.solve(m, timelimit=60, keepfiles=False, load_solutions=False, **arguments)
    assert m.x.value is None and pyo.check_optimal_termination(results)
    assert (results.problem.lower_bound, results.problem.upper_bound) == pytest.approx((13, 13))
    m.solutions.load_from(results)
    assert (m.x.value, m.dual[m.most]) == pytest.approx((5, -3))
    m.dual[m.meet] = 99
    m.cost.set_value(-m.cost.expr)
    m.cost.sense = pyo.maximize
    solver.solve(m, **arguments)
    assert m.dual[m.most] == pytest.approx(3) and m.meet not in m.dual
    m.short.setub(1)
    assert solver.solve(m, **arguments).solver.termination_condition == pyo.TerminationCondition.infeasible
    m.short.setub(None)
    m.cost.sense = pyo.minimize
    assert solver.solve(m, **arguments).solver.termination_condition == pyo.TerminationCondition.unbounded


@pytest.mark.parametrize("sign", [1, -1])
def test_the_cvxpy_plug_in_gives_what_cvxpy_gives(sign):
    x, d, top = cp.Variable(3, name="x"), cp.Parameter(3, value=DEMAND[0]), cp.Parameter(value=4)
    rows = [x[0] <= top, x[1] == 2, x[2] + x[0] == 30, x[0] >= 1, x <= d + 50]
    cost = cp.sum(x) + 4 * cp.sum(cp.pos(d - x))
    program = cp.Problem(cp.Minimize(cost) if sign > 0 else cp.Maximize(-cost), rows)
    value, duals = program.solve("HIGHS"), [row.dual_value for row in rows[:4]]
    arguments = {"method": "bpsp.nvb", "source": bp.Scenarios({"d": DEMAND[:1]}), "decide": [x], "uncertain": {"d": d}}
    assert program.solve(solver="HIGHS", threads=3, warm_start=True, **arguments) == pytest.approx(value)
    assert [row.dual_value for row in rows[:4]] == pytest.approx(duals) and rows[4].dual_value is None
    assert (program.status, program.solver_stats.solver_name) == (cp.OPTIMAL, "bpsp.nvb")
    top.value = 0
    assert (program.solve(**arguments), program.status, x.value) == (sign * np.inf, cp.INFEASIBLE, None)


def test_other_data_frames():
    pl, pa = pytest.importorskip("polars"), pytest.importorskip("pyarrow")
    table = pl.DataFrame({"a": [1.0, 2], "b": [3.0, 4]})

    class Streamed:
        def __arrow_c_stream__(self, requested_schema=None):
            return table.__arrow_c_stream__(requested_schema)

    for own in (table, table.to_arrow(), Streamed(), pa.table(table).to_reader()):
        scenarios = bp.Scenarios({"d": own})
        assert scenarios["d"].tolist() == [[1, 3], [2, 4]] and scenarios.labels["d"][0].equals(pd.Index(["a", "b"]))
    with pytest.raises(bp.DataError, match="collect"):
        bp.Scenarios({"d": table.lazy()})
