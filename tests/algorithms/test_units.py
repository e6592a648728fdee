"""A change of units changes no decision, and a small series is solved as well as a large one."""

import cvxpy as cp
import numpy as np
import pytest
from scipy import optimize, stats

import bpsp_opt as bp
from tests import bank, cases
from tests.cases import both_languages

DEMAND = np.random.default_rng(0).gamma(5, 4, (40, 3))


@both_languages
@pytest.mark.parametrize("seed", range(30))
def test_small_linear_and_integer_programs(language, seed):
    dense = bank.random_program(seed)
    scaled, _, objective = dense.rescaled(np.random.default_rng(seed))
    expected = dense.optimum()
    for name, value in bank.by_every_algorithm(scaled.problem(language), scaled.scenarios).items():
        assert (value and value / objective) == (expected and pytest.approx(expected, rel=2e-6, abs=2e-6)), name


@pytest.mark.parametrize("seed", [pytest.param(0, marks=pytest.mark.slow), 1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["averaged", "separable", "benders"])
def test_hundreds_of_decisions(kind, seed):
    dense = bank.large_program(kind, seed, decisions=200, scenarios=40)
    scaled, units, _ = dense.rescaled(np.random.default_rng(seed))
    result = bp.solve(scaled.problem("stacked"), scaled.scenarios)
    assert (result.algorithm, result.status) == (kind, "optimal")
    x = np.minimum(result.decision["x"] * units, dense.upper[: dense.first])
    assert dense.optimum(x * (1 - 1e-12)) == pytest.approx(dense.optimum(), rel=1e-6)


# Each takes the decision, the demand, a recourse variable, and a factor for any row or inner quantity.
CONIC = {
    "norm": lambda x, d, y, k: (cp.sum(x) / 3 + cp.norm(k * (x - d)) / k, []),
    "norm of shortages": lambda x, d, y, k: (cp.sum(x) + 3 * cp.norm(y), [k * y >= k * (d - x), y >= 0]),
    "squares": lambda x, d, y, k: (cp.sum_squares(k * y) / k**2 + cp.sum(x), [k * y >= k * (d - x)]),
    "squares in a row": lambda x, d, y, k: (cp.sum(cp.pos(d - x)), [cp.sum_squares(k * x) <= 900 * k**2]),
    "largest square": lambda x, d, y, k: (cp.max(cp.square(k * (x - d))) / k**2, []),
    "cube": lambda x, d, y, k: (cp.sum(cp.power(cp.abs(k * (x - d)), 3)) / k**3, []),
    "odd power": lambda x, d, y, k: (cp.sum(cp.power(cp.abs(k * (x - d)), 1.7)) / k**1.7, []),
    "power cone": lambda x, d, y, k: (cp.sum(cp.power(cp.abs(k * (x - d)), 1.5, approx=False)) / k**1.5, []),
    "root": lambda x, d, y, k: (cp.sum(x) - 10 * cp.sum(cp.sqrt(k * (x + d))) / k**0.5, []),
    "reciprocal": lambda x, d, y, k: (cp.sum(x) + 3000 * k * cp.sum(cp.inv_pos(k * (x + d))), []),
    "geometric mean": lambda x, d, y, k: (-cp.geo_mean(k * (x + d)) / k, [k * cp.sum(x) <= 30 * k]),
    "logarithm": lambda x, d, y, k: (-cp.log(k * (d @ x)) - cp.sum(cp.log(k * x)), [k * cp.sum(x) == 30 * k]),
    "entropy": lambda x, d, y, k: (cp.sum(cp.kl_div(k * x, k * y)) / k, [y == d]),
    "exponential": lambda x, d, y, k: (cp.sum(x + k * cp.exp((d - x) / 10) * (10 / k)), []),
    "huber": lambda x, d, y, k: (cp.sum(cp.huber(k * (x - d), 5 * k)) / k**2, []),
    "spectral norm": lambda x, d, y, k: (cp.sigma_max(k * cp.vstack([x - d, x[::-1] - 20])) / k, []),
    "uncertain costs": lambda x, d, y, k: (cp.sum_squares(k * x) / k**2 - d @ x + cp.norm(k * x) / k, []),
}


def conic(name, units=(1.0,) * 11, risk=None):
    for_x, for_d, for_y, (inner, objective) = np.split(np.array(units), [3, 6, 9])
    x, d, y = cp.Variable(3, name="x", nonneg=True), cp.Parameter(3), cp.Variable(3)
    loss, rows = CONIC[name](*(cp.multiply(*pair) for pair in ((for_x, x), (for_d, d), (for_y, y))), inner)
    problem = bp.Problem(cp.Problem(cp.Minimize(objective * loss), rows), [x], {"d": d}, "rest", risk=risk)
    result = bp.solve(problem, bp.Scenarios({"d": DEMAND / for_d}))
    assert result.status == "optimal", result.trace.to_string()
    return result.decision["x"] * for_x


@pytest.mark.parametrize("name", CONIC)
def test_conic_programs(name):
    x = cp.Variable(3, nonneg=True)
    losses, rows = zip(*(CONIC[name](x, d, cp.Variable(3), 1.0) for d in DEMAND))
    cp.Problem(cp.Minimize(sum(losses) / len(losses)), [row for own in rows for row in own]).solve(cp.CLARABEL)
    for seed in range(4):
        units = 10 ** np.random.default_rng(seed).uniform(-10, 10, 11)
        np.testing.assert_allclose(conic(name, units), x.value, rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("name", ["norm", "squares", "logarithm"])
@pytest.mark.parametrize(
    "risk", [lambda unit: bp.CVaR(0.7, 0.5), lambda unit: bp.Entropic(0.01 / unit), lambda unit: bp.Robust(0.1)]
)
def test_risk_measures(name, risk):
    plain = conic(name, risk=risk(1))
    for seed in range(2):
        units = 10 ** np.random.default_rng(seed).uniform(-10, 10, 11)
        np.testing.assert_allclose(conic(name, units, risk(units[-1])), plain, rtol=1e-2)


MIXED = [[1e-3, 1, 1], [1e-6, 1, 1], [1, 1e10, 1], [1e-10, 1, 1e10], [1e-2, 1, 1e3]]


@pytest.mark.parametrize("sizes", MIXED)
def test_small_series_inside_one_norm(sizes):
    demand = DEMAND * sizes
    expected = demand.mean(axis=0)
    for _ in range(5000):  # Weiszfeld's iteration, which is as exact for small entries as for large
        weights = 1 / np.hypot(np.linalg.norm(demand - expected, axis=1), max(sizes))
        expected = weights @ demand / weights.sum()
    x, d = cp.Variable(3, name="x"), cp.Parameter(3)
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.norm(cp.hstack([x - d, max(sizes)])))), [x], {"d": d})
    np.testing.assert_allclose(bp.solve(problem, bp.Scenarios({"d": demand})).decision["x"], expected, rtol=2e-4)


@both_languages
@pytest.mark.parametrize("sizes", MIXED)
@pytest.mark.parametrize("algorithm", ["separable", "extensive"])
def test_small_series_pay_the_budgets_shadow_price(language, sizes, algorithm):
    demand, short = np.random.default_rng(1).gamma(5, 4, (101, 3)) * sizes, np.array([6.3, 7.7, 4.1])

    def orders(price):
        return np.array([np.quantile(d, (s - price) / (s + 1), method="inverted_cdf") for d, s in zip(demand.T, short)])

    budget = (orders(1.9).sum() + orders(2.1).sum()) / 2
    price = optimize.bisect(lambda price: orders(price).sum() - budget, 1.9, 2.1)
    problem = cases.products(language, [1] * 3, short, [1] * 3, budget)
    x = np.asarray(bp.solve(problem, bp.Scenarios({"demand": demand}), algorithm=algorithm).decision["order"])
    assert (orders(price + 1e-6) <= x * (1 + 1e-7)).all() and (x <= orders(price - 1e-6) * (1 + 1e-7)).all()


@pytest.mark.parametrize("infinity", [1e9, 1e15])
@pytest.mark.parametrize("loss", [cp.abs, cp.square])
@pytest.mark.parametrize("is_uncertain", [False, True])
def test_a_number_that_stands_for_infinity(infinity, loss, is_uncertain):
    x, sold, d, cap = cp.Variable(name="x"), cp.Variable(), cp.Parameter(), cp.Parameter(value=infinity)
    program = cp.Problem(cp.Minimize(loss(sold - d)), [sold == x, x <= cap, x >= -infinity, sold <= infinity])
    demand = DEMAND[1:, 0]
    uncertain = {"d": d, "cap": cap} if is_uncertain else {"d": d}
    source = bp.Scenarios({"d": demand, "cap": infinity * (1 + DEMAND[1:, 1])})
    x = bp.solve(bp.Problem(program, [x], uncertain, "rest"), source).decision["x"]
    assert x == pytest.approx(np.median(demand) if loss is cp.abs else demand.mean(), rel=1e-6)


@pytest.mark.parametrize("unit", [1e-10, 1e10])
@pytest.mark.parametrize("relax", [lambda row: bp.Chance(row, 0.9), bp.OnAverage, lambda row: bp.OnAverage(row, 0.5)])
@pytest.mark.parametrize("on_recourse", [False, True])
def test_service_levels(unit, relax, on_recourse):
    def stock(row_unit, stock_unit):
        x, d = cp.Variable(name="x", nonneg=True), cp.Parameter()
        short = d - stock_unit * x
        row = row_unit * (cp.pos(short) if on_recourse else short) <= row_unit
        problem = bp.Problem(cp.Problem(cp.Minimize(x / row_unit), [row]), [x], {"d": d}, relax=[relax(row)])
        result = bp.solve(problem, bp.Scenarios({"d": stats.gamma.ppf(np.arange(0.5, 50) / 50, 5, scale=4)}))
        assert result.constraints["met"].all()
        assert not bp.evaluate(problem, {"x": 0.9 * result.decision["x"]}, result.scenarios).constraints["met"].any()
        return result.decision["x"] * stock_unit

    assert [stock(unit, 1), stock(1, unit)] == pytest.approx([stock(1, 1)] * 2, rel=1e-6)


@pytest.mark.parametrize("dust", [0, 1e-6, 1e-15])
@pytest.mark.parametrize("loss", [cp.pos, cp.square])
def test_demand_that_is_mostly_next_to_nothing(dust, loss):
    demand = np.where(np.arange(40)[:, None] % 8 == np.arange(3), DEMAND, dust)
    x, d = cp.Variable(3, name="x", nonneg=True), cp.Parameter(3)
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.sum(x + 20 * loss(d - x))), [cp.sum(x) <= 5]), [x], {"d": d})
    value = bp.solve(problem, bp.Scenarios({"d": demand})).value
    by_hand = cp.Problem(cp.Minimize(cp.sum(x) + cp.sum(loss(demand - x[None])) / 2), [cp.sum(x) <= 5])
    assert value == pytest.approx(by_hand.solve(cp.CLARABEL, canon_backend="SCIPY"), rel=1e-6)


@pytest.mark.parametrize("units", [[1e3, 1, 1], [1e6, 1, 1e-4]])
@pytest.mark.parametrize("power", [1.5, 3, 4])
def test_powers_of_series_of_very_different_sizes(power, units):
    demand = np.random.default_rng(0).gamma(4, 2, (20, 3))
    x, d = cp.Variable(3, name="x"), cp.Parameter(3)
    problem = bp.Problem(cp.Problem(cp.Minimize(cp.sum(cp.abs(x - d) ** power))), [x], {"d": d})
    found = bp.solve(problem, bp.Scenarios({"d": demand * units})).decision["x"] / units
    grid = np.linspace(5, 12, 7001)
    assert found == pytest.approx(grid[(np.abs(grid[:, None, None] - demand) ** power).sum(1).argmin(0)], rel=1e-3)
