"""The algorithms that price rows, or cut a tail, against extensive forms that are written out independently."""

import cvxpy as cp
import numpy as np
import pytest
from scipy import stats

import bpsp_opt as bp
from bpsp_opt.algorithms import benders_products, lagrangian
from tests import bank, cases
from tests.algorithms.test_tree import in_cvxpy, servers, with_binary_decisions


def with_a_mean_row(seed):
    """One of the bank's programs, with a row of any sense that holds on average."""
    dense, rng = bank.random_program(seed), np.random.default_rng(seed)
    dense.integer[dense.first :], dense.upper = False, np.minimum(dense.upper, 50)
    terms = rng.integers(-1, 3, len(dense.cost)) * (rng.random(len(dense.cost)) < 0.6)
    uncertain = dense.matrix[dense.random["rhs"][0]].any(axis=0) if "rhs" in dense.random else False
    terms = terms * (uncertain | (np.arange(len(terms)) < dense.first))
    terms[np.flatnonzero(uncertain)[-1:]], limit = 1, float(rng.uniform(0, 12))
    dense.mean_row = terms, *[(-np.inf, limit), (-np.inf, limit), (limit, np.inf), (limit, limit)][seed % 4]
    return dense


def agrees(problem, scenarios, expected):
    try:
        result = bp.solve(problem, scenarios, algorithm="benders")
    except bp.InfeasibleError:
        return expected is None
    except bp.ModelError as error:
        pytest.skip(str(error)) if "does not apply" in str(error) else pytest.fail(str(error))
    assert result.status == "optimal" and result.constraints["met"].all()
    return [result.value, result.bound] == pytest.approx([expected] * 2, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs_with_a_row_that_holds_on_average(seed):
    dense = with_a_mean_row(seed)
    assert agrees(dense.problem("pyomo" if seed % 3 else "cvxpy"), dense.scenarios, dense.optimum())


def test_recourse_that_a_price_makes_unbounded_goes_to_the_extensive_form(monkeypatch):
    monkeypatch.setattr("bpsp_opt.algorithms.benders.Benders.defers", lambda *_: None)
    x, y, d = cp.Variable(name="x", nonneg=True), cp.Variable(nonneg=True), cp.Parameter()
    program = cp.Problem(cp.Minimize(x + 3 * y), [x + y >= d, least := y >= 100])
    result = bp.solve(bp.Problem(program, [x], {"d": d}, "rest", [bp.OnAverage(least)]), bp.Scenarios({"d": [5.0, 9]}))
    assert result.value == pytest.approx(300) and result.trace["reason"].str.contains("unbounded").any()


@pytest.mark.parametrize("seed", range(8))
def test_random_programs_under_cvar(seed):
    dense = with_binary_decisions(seed) if seed % 4 < 2 else bank.random_program(seed)
    dense.integer[dense.first :] &= seed % 4 < 2
    dense.integer[0], risk = True, bp.CVaR(0.7, weight=0.5 if seed % 3 else 1)
    assert agrees(dense.problem("pyomo", risk=risk), dense.scenarios, dense.optimum(risk=risk))


def spied(monkeypatch, owner, name):
    """The objects whose method of that name is called, and what it returns."""
    calls, method = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, *rest: calls.append((self, method(self, *rest))) or calls[-1][1])
    return calls


@pytest.mark.parametrize("kind", ["packs", "units", "continuous", "fill rate"])
def test_orders_with_minimums(kind, monkeypatch):
    calls = spied(monkeypatch, lagrangian.Lagrangian, "solve")
    rng, n = np.random.default_rng(len(kind)), 36
    mean, price, pack, least = rng.uniform(5, 40, n), rng.uniform(1, 5, n), rng.choice([2, 6], n), rng.choice([2, 4], n)
    demand, margin = rng.gamma(4, mean / 4, (4, n)), rng.uniform(1, 3, n)

    def parts(d):
        packs, on = cp.Variable(n, integer=kind != "continuous"), cp.Variable(n, boolean=True)
        units = cp.Variable(n) if kind == "units" else cp.multiply(pack, packs)
        rows = [
            price @ units <= 0.9 * price @ mean,
            cp.sum(on) <= 30,
            packs >= cp.multiply(least, on),
            packs <= 40 * on,
        ]
        rows += [units == cp.multiply(pack, packs)] if kind == "units" else []
        short = sum(cp.pos(own - units) for own in d) / len(d)
        rows += [cp.sum(short) <= 0.35 * sum(cp.sum(own) for own in d) / len(d)] * (kind == "fill rate")
        cost = price @ units + 4 * cp.sum(on) + (kind != "fill rate") * (price * (1 + margin)) @ short
        return cp.Problem(cp.Minimize(cost), rows), [packs, on, *[units] * (kind == "units")]

    program, decide = parts([d := cp.Parameter(n)])
    relax = [bp.OnAverage(program.constraints[-1])] * (kind == "fill rate")
    result = bp.solve(bp.Problem(program, decide, {"d": d}, relax=relax), bp.Scenarios({"d": demand}), tol=0.01)
    with np.errstate(invalid="ignore"):  # CVXPY multiplies infinite bounds by zero
        best = parts(demand)[0].solve(cp.HIGHS, mip_rel_gap=1e-7)
    [(_, answer)] = calls
    assert answer.bound == result.bound <= best * (1 + 1e-6) and best * (1 - 1e-6) <= result.value <= 1.005 * best
    assert result.constraints["met"].all() and result.duals[program.constraints[1]] >= 0


@pytest.mark.parametrize("risk", [None, bp.CVaR(0.5)])
def test_products_with_set_ups_are_bounded_apart(risk, monkeypatch):
    calls = spied(monkeypatch, benders_products.ProductSearch, "run")
    for module in ("benders", "benders_integers"):
        monkeypatch.setattr(f"bpsp_opt.algorithms.{module}.FEW_INTEGERS", 0)
    run, make = cp.Variable((4, 2), boolean=True, name="run"), cp.Variable((4, 2), nonneg=True, name="make")
    stock, lost, d = cp.Variable((4, 2), nonneg=True), cp.Variable((4, 2), nonneg=True), cp.Parameter((4, 2))
    rows = [make <= 200 * run, (make + 5 * run).sum(1) <= 120, stock - np.eye(4, k=-1) @ stock == make + lost - d]
    program = cp.Problem(cp.Minimize(cp.sum(60 * run + stock + 8 * lost) + 500), rows)
    problem = bp.Problem(program, [run, make], {"d": d}, "rest", risk=risk)
    result = bp.solve(problem, cases.known(bp.Poisson(np.tile([20, 45], (4, 1))), name="d"), n_scenarios=16)
    best = bp.solve(problem, bp.Scenarios({"d": result.scenarios["d"]}), algorithm="extensive").value
    assert calls and 0.97 * best <= max(search.bound for search, _ in calls) <= result.bound <= best * (1 + 1e-6)
    assert bp.evaluate(problem, result, result.scenarios).value <= 1.01 * best


@pytest.mark.parametrize("allowed", [0, 1.5])
def test_a_roster_meets_its_chance_on_the_true_distribution(allowed):
    """Without an allowance the event forces each shortage to zero. With one, it ties the hours together."""
    rates, covers = np.array([8, 12, 16, 14, 9]), np.hstack([np.eye(5) + k * np.eye(5, k=-1) for k in (0, 1)] * 2)
    shifts, d = cp.Variable(20, integer=True, name="shifts"), cp.Parameter(5)
    agency, short = cp.Variable(5, bounds=[0, 2]), cp.Variable(5, nonneg=True)
    wages = (covers.sum(axis=0) + 0.3) * np.repeat([1, 1.1], 10)
    rows = [shifts >= 0, covers @ shifts + agency + short >= d, level := cp.sum(short) <= allowed]
    program = cp.Problem(cp.Minimize(wages @ shifts + cp.sum(2 * agency + short)), rows)
    problem = bp.Problem(program, [shifts], {"d": d}, "rest", [bp.Chance(level, 0.9)])
    result = bp.solve(problem, cases.known(bp.Poisson(rates), name="d"))
    most = covers @ shifts.value + 2
    covered = stats.poisson.cdf(most, rates)
    one_short = np.sum(stats.poisson.pmf(most + 1, rates) / covered)
    assert 0.895 <= covered.prod() * (1 + (allowed > 0) * one_short) <= 0.97
    assert result.constraints["met"].all() and result.bound <= result.value


def test_integer_recourse_is_the_same_on_any_number_of_cores(monkeypatch):
    dense, values = servers(1, scenarios=8), []
    for cores in (1, 3):
        monkeypatch.setattr("bpsp_opt.cores.usable_cores", lambda cores=cores: cores)
        problem = in_cvxpy(dense)
        decision = {problem.decide[0].name(): (x := np.array([1, 0, 1, 0, 0, 0]))}
        values.append(bp.evaluate(problem, decision, dense.scenarios))
    assert np.array_equal(values[0].values, values[1].values) and values[0].value == pytest.approx(dense.optimum(x))


def test_a_proof_ends_with_its_budget_of_work(monkeypatch):
    monkeypatch.setattr("bpsp_opt.backends.highs_integers.LONGEST_NODES", 50)
    monkeypatch.setattr("bpsp_opt.backends.highs_integers.PROVING_WORK", 0)
    rng, take, price = np.random.default_rng(0), cp.Variable(40, boolean=True, name="take"), cp.Parameter()
    weight = rng.integers(1, 1000, (10, 40))
    gain = price * ((weight.mean(0) + 500 * rng.random(40)) @ take)
    problem = bp.Problem(cp.Problem(cp.Maximize(gain), [weight @ take <= weight.sum(1) // 2]), [take], {"p": price})
    first, second = (bp.solve(problem, bp.Scenarios({"p": [0.9, 1.1]})) for _ in range(2))
    assert first.status == "local" and first.value < first.bound < 1.05 * first.value
    assert (first.value, first.bound) == (second.value, second.bound)


@pytest.mark.parametrize("integer", [False, True])
def test_prices_prove_that_a_mean_row_is_out_of_reach(integer):
    """Even with all the stock and all the help, the mean shortage is 1."""
    stock, d = cp.Variable(name="stock", integer=integer), cp.Parameter()
    helped, short = cp.Variable(bounds=[0, 2]), cp.Variable(nonneg=True)

    def solve(most):
        rows = [stock >= 0, stock <= 5, stock + helped + short >= d, level := short <= most]
        program = cp.Problem(cp.Minimize(stock + 3 * helped + short), rows)
        problem = bp.Problem(program, [stock], {"d": d}, "rest", [bp.OnAverage(level)])
        return bp.solve(problem, bp.Scenarios({"d": [2.0, 6, 10]}), algorithm="benders")

    assert solve(1.0).value == pytest.approx(5 + 3 + 1)
    with pytest.raises(bp.InfeasibleError, match="on average"):
        solve(0.99)


@pytest.mark.parametrize("branchable", [0, np.inf])
def test_an_unproven_plan_goes_on_to_the_extensive_form_only_if_that_is_small(branchable, monkeypatch):
    monkeypatch.setattr("bpsp_opt.algorithms.benders.BRANCHABLE", branchable)
    monkeypatch.setattr("bpsp_opt.algorithms.benders.Benders.defers", lambda *_: None)
    monkeypatch.setattr("bpsp_opt.algorithms.benders_integers.ALL_NODES", -1)
    monkeypatch.setattr("bpsp_opt.algorithms.benders_integers.DIVES", 0)
    dense = bank.large_program("benders", 0, decisions=10, scenarios=6, integer=True)
    result = bp.solve(dense.problem("stacked"), dense.scenarios, tol=1e-6)
    assert result.algorithm == ("extensive" if branchable else "benders")
    assert result.bound - 1e-6 <= dense.optimum() <= result.value + 1e-6 <= 1.01 * result.bound
