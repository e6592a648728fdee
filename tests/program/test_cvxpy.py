"""DCP problems of every kind, against the same problem written out scenario by scenario."""

import tracemalloc

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest

import bpsp_opt as bp
from tests import cases

RNG = np.random.default_rng(0)
A, B, WEIGHTS = RNG.uniform(0.5, 2, (5, 3)), RNG.uniform(1, 2, 5), RNG.dirichlet(np.ones(5))
ROOTS = RNG.normal(size=(5, 3, 3))
VALUES = {"a": A, "b": B, "c": ROOTS @ ROOTS.swapaxes(1, 2)}


def later(*shape, **attributes):
    return cp.Variable(shape, **attributes)


PROGRAMS = {
    "price times sales": lambda x, a, b, c: (cp.sum(x) / 2 - b * cp.sum(cp.minimum(x, a)), []),
    "prices times sales": lambda x, a, b, c: (cp.sum(x) / 2 - a @ cp.minimum(x, b), []),
    "yield": lambda x, a, b, c: (cp.sum(x / a) + 4 * cp.sum(cp.pos(b - x)), []),
    "functions of parameters": lambda x, a, b, c: (
        cp.exp(a) @ x * b + cp.norm(a) * b**2,
        [x >= cp.log(1 + a) + cp.maximum(b, 1.5)],
    ),
    "product of differences": lambda x, a, b, c: (b * cp.sum(cp.abs(cp.multiply(a, b - x))), []),
    "broadcast products": lambda x, a, b, c: (
        cp.sum(cp.abs(cp.multiply(c, x[None, :]) - 1)) + cp.sum(cp.multiply(cp.square(x - 1), a)) + cp.max(b * x),
        [cp.multiply(x[:, None], a[None, :]) <= 1.5],
    ),
    "squares": lambda x, a, b, c: (cp.sum_squares(x - a) + b * cp.square(x[0]) + b * cp.square(x[1] - b), []),
    "covariance": lambda x, a, b, c: (cp.quad_form(x - a, c) - a @ x, [cp.quad_form(x, c) <= 9]),
    "norms": lambda x, a, b, c: (
        cp.norm(cp.multiply(a, x) - 1) + cp.norm(x - b, 3) + cp.norm_inf(x),
        [cp.norm(x) <= 1],
    ),
    "exponential": lambda x, a, b, c: (cp.sum(cp.exp(a - x)) - b * cp.log(4 - cp.sum(x)) + cp.sum(cp.kl_div(x, a)), []),
    "power": lambda x, a, b, c: (
        cp.sum(cp.power(cp.abs(x - a), 1.7, approx=False)) - cp.geo_mean(x + a, approx=False),
        [],
    ),
    "huber": lambda x, a, b, c: (cp.sum(cp.huber(3 * (x - a), b)), []),
    "semidefinite": lambda x, a, b, c: (cp.lambda_max(c - cp.diag(x)) + cp.sum(x) - cp.log_det(cp.diag(x + a)), []),
    "matrix recourse": lambda x, a, b, c: (cp.trace(y := later(3, 3, PSD=True)) + cp.sum(x) / 2, [y + cp.diag(x) >> c]),
    "bounded recourse": lambda x, a, b, c: (cp.sum(x) - 3 * cp.sum(y := later(3, bounds=[0, a])), [y <= x]),
    "integer recourse": lambda x, a, b, c: (
        cp.sum(x) + 1.5 * cp.sum(y := later(3, integer=True)),
        [y >= 0, x + y >= 2 * a],
    ),
    "boolean recourse": lambda x, a, b, c: (cp.sum(x) + b * (y := later(boolean=True)), [x + 9 * y >= a]),
    "matrix product": lambda x, a, b, c: (cp.norm1(c @ x - a) + cp.quad_over_lin(x, b), []),
    "certain cone": lambda x, a, b, c: (cp.sum(cp.pos(a - x)) + 0.3 * cp.norm(x), [cp.sum_squares(x) <= 2]),
}


def stochastic(build, x, **arguments):
    parameters = {
        "a": cp.Parameter(3, nonneg=True),
        "b": cp.Parameter(nonneg=True),
        "c": cp.Parameter((3, 3), PSD=True),
    }
    loss, rows = build(x, *parameters.values())
    program = cp.Problem(cp.Minimize(loss), rows)
    used = {name: p for name, p in parameters.items() if p.id in {q.id for q in program.parameters()}}
    return bp.Problem(program, [x], used, "rest", **arguments)


def looped(build, x):
    each = [build(x, cp.Constant(A[s]), cp.Constant(B[s]), cp.Constant(VALUES["c"][s])) for s in range(5)]
    return [loss for loss, _ in each], [row for _, rows in each for row in rows]


@pytest.mark.parametrize("name", PROGRAMS)
def test_against_a_loop(name):
    x = cp.Variable(3, name="x", nonneg=True)
    losses, rows = looped(PROGRAMS[name], x)
    expected = cp.Problem(cp.Minimize(WEIGHTS @ cp.hstack(losses)), rows).solve()
    problem, scenarios = stochastic(PROGRAMS[name], x), bp.Scenarios(VALUES, WEIGHTS)
    result = bp.solve(problem, scenarios)
    assert result.value == pytest.approx(expected, rel=1e-5, abs=1e-5)
    assert bp.evaluate(problem, result, scenarios).value == pytest.approx(result.value)
    assert bp.extensive_form(problem, scenarios).solve() == pytest.approx(expected, rel=1e-4, abs=1e-4)
    assert all(p.value is None for p in problem.uncertain.values())


@pytest.mark.parametrize(
    "name", ["price times sales", "squares", "norms", "exponential", "integer recourse", "certain cone"]
)
def test_lcvb_stays_near_nvb_when_the_posterior_is_tight(name):
    model = bp.Model()
    level = model.latent("level", bp.Normal(0, 0.02))
    model.derive("a", np.exp(level) * model.predict("u", bp.Uniform(0.5, 2), size=3))
    model.predict("b", bp.Uniform(1, 2))
    problem, posterior = stochastic(PROGRAMS[name], cp.Variable(3, name="x", nonneg=True)), bp.fit(model)
    n = 16 if "integer" in name else 128
    nvb, lcvb = (bp.solve(problem, posterior, method, n_scenarios=n) for method in ("nvb", "lcvb"))
    assert lcvb.value == pytest.approx(nvb.value, rel=0.05)


@pytest.mark.parametrize(
    "attributes",
    [
        {},
        {"nonpos": True},
        {"symmetric": True},
        {"PSD": True},
        {"NSD": True},
        {"diag": True},
        {"integer": True},
        {"boolean": True},
        {"bounds": [-1, 2]},
    ],
    ids=str,
)
def test_matrix_decisions_with_attributes(attributes):
    targets = np.random.default_rng(1).normal(size=(5, 3, 3)) * 2
    x, target = cp.Variable((3, 3), name="x", **attributes), cp.Parameter((3, 3))
    expected = cp.Problem(cp.Minimize(sum(cp.sum(cp.abs(x - t)) for t in targets) / 5)).solve()
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.sum(cp.abs(x - target)))), [x], {"t": target})
    result = bp.solve(problem, bp.Scenarios({"t": targets}))
    assert result.value == pytest.approx(expected, rel=1e-4)
    assert np.abs(result.decision["x"] - targets).sum() / 5 == pytest.approx(result.value, rel=1e-6)
    assert cp.sum(cp.abs(x - result.decision["x"])).value == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("product", [cp.multiply, lambda p, x: p[0] * x, lambda p, x: x / (1 / p)])
def test_entrywise_products_take_memory_in_proportion(product):
    x, price = cp.Variable(20_000, name="x", bounds=[1, 2]), cp.Parameter(20_000)
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.sum(product(price, x) + price))), [x], {"price": price})
    tracemalloc.start()
    try:
        result = bp.solve(problem, bp.Scenarios({"price": np.full((2, x.size), 3.0)}))
        assert tracemalloc.get_traced_memory()[1] < 100e6  # one number for each pair of entries is 3 GB
    finally:
        tracemalloc.stop()
    assert result.value == pytest.approx(6 * x.size)


def test_certain_parameters_are_read_at_every_call():
    x, d, cap, power = (
        cp.Variable(name="x"),
        cp.Parameter(),
        cp.Parameter(nonneg=True, name="cap"),
        cp.Parameter(value=2.0),
    )
    program = cp.Problem(cp.Maximize(cap * cp.minimum(x, d) - cp.huber(x, cap) / 100), [x <= cp.exp(cap) * power])
    problem, scenarios = bp.Problem(program, [x], {"d": d}), bp.Scenarios({"d": [50.0, 60]})
    with pytest.raises(bp.ModelError, match="'cap' has no value"):
        bp.solve(problem, scenarios)
    for cap.value in (1.0, 2.0):
        assert bp.solve(problem, scenarios).decision["x"] == pytest.approx(2 * np.exp(cap.value), rel=1e-6)


def test_the_tensors_match_cvxpys_public_data():
    from bpsp_opt.program.cvxpy import tensors

    x, a = cp.Variable(3, nonneg=True), cp.Parameter(3, value=A[0])
    program = cp.Problem(
        cp.Minimize(a @ x + cp.norm(x - a) + cp.sum_squares(x)), [cp.multiply(a, x) >= 1, cp.sum(x) == 9]
    )
    conic, data = (
        tensors.compiled(program, {a.id: 0}),
        cp.Problem(program.objective, program.constraints).get_problem_data(cp.CLARABEL)[0],
    )

    def dense(terms, rows):
        table = np.zeros((rows, conic.shape[1] + 1))
        np.add.at(table, (terms.row, terms.column), terms.value * np.append(A[0], 1)[terms.feature])
        return table

    np.testing.assert_allclose(dense(conic.rows, conic.shape[0]), np.column_stack([-data["A"].toarray(), data["b"]]))
    np.testing.assert_allclose(dense(conic.cost, 1)[0, :-1], data["c"])
    np.testing.assert_allclose(2 * dense(conic.quadratic, conic.shape[1])[:, :-1], data["P"].toarray())


def test_what_cannot_be_honoured_is_refused():
    x, y, d, price = (
        cp.Variable(2, name="x"),
        cp.Variable(name="y"),
        cp.Parameter(2, name="d"),
        cp.Parameter(nonneg=True, name="price"),
    )
    program = cp.Problem(cp.Maximize(price * cp.sum(cp.minimum(x, d)) - cp.sum(x) - cp.abs(y)))
    for arguments, words in [
        (([x], {"d": d}), "'y' are in neither"),
        (([x, y], {"d": d}, [y]), "in both"),
        (([x[0], y], {"d": d}), "not a whole"),
        (([x, y], {"d": cp.Parameter(name="spare")}), "'spare'.*reaches no"),
    ]:
        with pytest.raises(bp.ModelError, match=words):
            bp.Problem(program, *arguments)
    problem = bp.Problem(program, [x, y], {"d": d, "price": price})
    with pytest.raises(bp.DataError, match=r"'price' is declared"):
        bp.solve(problem, bp.Scenarios({"d": np.ones((2, 2)), "price": [3, -1]}))
    with pytest.raises(bp.ModelError, match="DCP"):
        bp.solve(
            bp.Problem(cp.Problem(cp.Minimize(d @ cp.abs(x))), [x], {"d": d}), bp.Scenarios({"d": np.ones((1, 2))})
        )
    with pytest.raises(bp.DataError, match="divides by zero"):
        bp.solve(
            bp.Problem(cp.Problem(cp.Minimize(cp.norm(x / d))), [x], {"d": d}), bp.Scenarios({"d": np.zeros((1, 2))})
        )
    with pytest.warns(UserWarning, match=r"d\[1\]"):
        bp.solve(
            bp.Problem(cp.Problem(cp.Minimize(cp.norm(x - d[0]))), [x], {"d": d}), bp.Scenarios({"d": np.ones((1, 2))})
        )


def test_tables_in_different_orders_are_never_matched_by_position():
    x, d, e = cp.Variable(2), cp.Parameter(2), cp.Parameter(2)
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.norm1(x - d - e))), [x], {"d": d, "e": e})
    table = pd.DataFrame({"a": [1.0], "b": [2.0]})
    with pytest.raises(bp.DataError, match="different orders"):
        bp.solve(problem, bp.Scenarios({"d": table, "e": table[["b", "a"]]}))


def test_a_declared_sign_tolerates_a_normals_far_tail():
    x, d = cp.Variable(name="x"), cp.Parameter(nonneg=True)
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.abs(x - d))), [x], {"demand": d})
    assert bp.solve(problem, cases.known(bp.Normal(100, 25))).decision["x"] == pytest.approx(100, abs=0.01)
