"""A big M gives the optimum that the tightest valid M gives to an independent solver."""

import shutil

import cvxpy as cp
import numpy as np
import pytest

import bpsp_opt as bp
from bpsp_opt.reformulate import big_m
from tests import bank

BIG = [1e4, 1e7, 1e9]


def sites(seed, big, count=4, customers=5, scenarios=6, switched="capacity"):
    """Open sites and size them now; ship later, and pay a fixed fee for any shortage at a customer.

    Columns: open, capacity; ship, short, fee. `switched` says whose rows have the M of the sites.
    """
    rng, ships = np.random.default_rng(seed), count * customers
    by_site, by_customer = np.kron(np.eye(count), np.ones(customers)), np.tile(np.eye(customers), count)
    sizes = [count, count, ships, customers, customers]

    def rows(**parts):
        height = len(next(iter(parts.values())))
        names = ("opened", "capacity", "ship", "short", "fee")
        return np.hstack([parts.get(name, np.zeros((height, size))) for name, size in zip(names, sizes)])

    switch = {"capacity": np.eye(count)} if switched == "capacity" else {"ship": by_site}
    matrix = np.vstack(
        [
            rows(ship=-by_customer, short=-np.eye(customers)),
            rows(ship=by_site, capacity=-np.eye(count)),
            rows(opened=-big * np.eye(count), **switch),
            rows(short=np.eye(customers), fee=-big * np.eye(customers)),
        ]
    )
    prices = [(10, 60), (0, 1), (0, 3 * (seed % 2)), (2, 5), (3, 20)]  # on even seeds, shipping is free
    is_binary = np.repeat([True, False, False, False, True], sizes)
    return bank.Dense(
        first=2 * count,
        cost=np.concatenate([rng.uniform(*price, size) for price, size in zip(prices, sizes)]),
        matrix=matrix,
        low=np.full(len(matrix), -np.inf),
        high=np.zeros(len(matrix)),
        lower=np.zeros(len(is_binary)),
        upper=np.where(is_binary, 1, np.inf),
        integer=is_binary,
        random={"rhs": (list(range(customers)), -np.minimum(rng.gamma(3, 3, (scenarios, customers)), 40))},
        weights=np.ones(scenarios),
    )


@pytest.mark.parametrize("big", BIG)
@pytest.mark.parametrize("switched", ["capacity", "shipments"])
@pytest.mark.parametrize("seed", range(4))
def test_in_both_stages(seed, switched, big):
    dense, tight = sites(seed, big, switched=switched), sites(seed, 200, switched=switched)
    result = bp.solve(dense.problem(["stacked", "pyomo"][seed // 2]), dense.scenarios)
    assert (result.status, result.algorithm) == ("optimal", "extensive")
    assert [result.value, result.bound] == pytest.approx([tight.optimum()] * 2, rel=2e-6)
    assert tight.optimum(np.asarray(result.decision["x"])) == pytest.approx(result.value, rel=2e-6)


@pytest.mark.parametrize("seed", range(3))
def test_with_units_changed_too(seed):
    scaled, _, objective = sites(seed, 1e9).rescaled(np.random.default_rng(seed))
    value = bp.solve(scaled.problem("pyomo"), scaled.scenarios).value
    assert value / objective == pytest.approx(sites(seed, 200).optimum(), rel=2e-6)


@pytest.mark.parametrize("seed", range(2))
def test_with_linear_recourse_and_many_sites(seed):
    def without_fees(big):
        dense = sites(seed, big, count=50, customers=3, scenarios=4, switched="shipments")
        dense.integer[-3:], dense.cost[-3:] = False, 0
        return dense

    dense = without_fees(1e9)
    assert bp.solve(dense.problem("stacked"), dense.scenarios).value == pytest.approx(without_fees(200).optimum())


@pytest.mark.parametrize("seed", range(3))
def test_a_leak_is_branched_on_where_no_cap_applies(seed, monkeypatch):
    monkeypatch.setattr(big_m, "HEADROOM", 1e30)
    dense = sites(seed, 3e7, customers=2, scenarios=2)
    result = bp.solve(dense.problem("stacked"), dense.scenarios)
    assert result.value == pytest.approx(sites(seed, 200, customers=2, scenarios=2).optimum(), rel=2e-6)


@pytest.mark.parametrize("solver", ["cbc", "glpk", "appsi_highs"])
def test_on_the_users_solver(solver):
    if solver != "appsi_highs" and not shutil.which({"glpk": "glpsol"}.get(solver, solver)):
        pytest.skip(f"no {solver}")
    dense = sites(1, 1e9, scenarios=3)
    result = bp.solve(dense.problem("pyomo"), dense.scenarios, solver=solver)
    assert result.value == pytest.approx(sites(1, 200, scenarios=3).optimum(), rel=1e-4)


@pytest.mark.parametrize("big", BIG)
def test_an_either_or_row(big):
    """Stock either covers the demand, or the order is late."""
    demand = np.random.default_rng(0).gamma(4, 2, 15)
    x, late, d = cp.Variable(name="x", nonneg=True), cp.Variable(boolean=True), cp.Parameter()
    problem = bp.Problem(
        cp.Problem(cp.Minimize(x + 25 * (1 - late)), [x >= d - big * (1 - late)]), [x], {"d": d}, "rest"
    )
    expected = min(stock + 25 * np.mean(demand > stock) for stock in [0, *demand])
    assert bp.solve(problem, bp.Scenarios({"d": demand})).value == pytest.approx(expected, rel=1e-6)


def test_a_large_m_that_really_binds_is_not_cut():
    """Beside a demand of about 10, a licence allows a billion units to be sold at a small margin."""
    licence, make, d = cp.Variable(boolean=True, name="licence"), cp.Variable(name="make", nonneg=True), cp.Parameter()
    program = cp.Problem(cp.Maximize(0.01 * make + cp.minimum(make, d) - 5e6 * licence), [make <= 1e9 * licence])
    result = bp.solve(bp.Problem(program, [licence, make], {"d": d}), bp.Scenarios({"d": [8.0, 12]}))
    assert (result.decision["make"], result.value) == pytest.approx((1e9, 5e6 + 10))


@pytest.mark.parametrize("big", BIG)
def test_a_given_decision_gets_no_slack_from_a_big_m(big):
    dense = sites(1, big)
    problem, closed = dense.problem("stacked"), np.append(np.zeros(4), np.full(4, 1e-3))
    with pytest.raises(bp.InfeasibleError, match="breaks the constraint"):
        bp.evaluate(problem, {"x": closed}, dense.scenarios)
    dense = sites(1, big, switched="shipments")
    for opened in np.eye(4)[:2]:
        x = np.append(opened, np.full(4, 30.0))
        value = bp.evaluate(dense.problem("stacked"), {"x": x}, dense.scenarios).value
        assert value == pytest.approx(sites(1, 200, switched="shipments").optimum(x), rel=1e-7)


def set_ups(switch, penalty, risk=None):
    opened, make, d = (
        cp.Variable(4, boolean=True, name="open"),
        cp.Variable(4, nonneg=True, name="make"),
        cp.Parameter(4),
    )
    cost = opened @ [0, 15, 30, 45] + cp.sum(make + penalty * cp.pos(d - make))
    rest = cp.Variable(4, nonneg=True)
    problem = bp.Problem(
        cp.Problem(cp.Minimize(cost), switch(opened, make, rest)), [opened, make], {"d": d}, "rest", risk=risk
    )
    return bp.solve(problem, bp.Scenarios({"d": np.random.default_rng(3).gamma(3, 2, (8, 4))}))


def tight(opened, make, rest):
    return [make <= 50 * opened]


@pytest.mark.parametrize("big", BIG)
def test_in_an_equality(big):
    with_slack = set_ups(lambda opened, make, rest: [make + rest == big * opened], 8)
    with_capacity = set_ups(lambda opened, make, rest: [rest == big * opened, make <= rest], 8)
    assert [with_slack.value, with_capacity.value] == pytest.approx([set_ups(tight, 8).value] * 2)
    assert with_slack.status == with_capacity.status == "optimal"


@pytest.mark.parametrize("penalty", [1e7, 1e9, 1e12])
@pytest.mark.parametrize("risk", [None, bp.CVaR(0.7)], ids=str)
def test_a_penalty_that_means_never(penalty, risk):
    result = set_ups(tight, penalty, risk)
    covering = 90 + result.scenarios["d"].max(axis=0).sum()
    assert (result.value, result.status) == (pytest.approx(covering), "optimal")
    paying = set_ups(lambda opened, make, rest: [make <= 5 * opened], penalty)
    expected = 110 + penalty * np.maximum(result.scenarios["d"] - 5, 0).sum(axis=1).mean()
    assert (paying.value, paying.status) == (pytest.approx(expected), "optimal")


@pytest.mark.parametrize("least", [1e3, 1e5, 1e7])
@pytest.mark.parametrize("spelling", ["minimum order", "either-or"])
def test_a_switch_that_forces_a_quantity_far_beyond_the_data(spelling, least):
    order, on, demand = cp.Variable(nonneg=True), cp.Variable(boolean=True), cp.Parameter()
    floor = least * on if spelling == "minimum order" else least - 1e9 * (1 - on)
    cost = 10 * order / least + 8 * cp.pos(demand - order)
    program = cp.Problem(cp.Minimize(cost), [order <= 1e9 * on, order >= floor])
    result = bp.solve(bp.Problem(program, [order, on], {"d": demand}), bp.Scenarios({"d": [20.0, 30.0, 45.0]}))
    assert (result.status, result.value) == ("optimal", pytest.approx(10))
