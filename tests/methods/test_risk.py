import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import optimize, special, stats

import bpsp_opt as bp
from tests import cases
from tests.cases import both_languages, newsvendor
from tests.methods.test_failures import covering
from tests.program import test_cvxpy

AT_24 = bp.fit(cases.regression_demand(24), "meanfield")


@both_languages
def test_cvar_of_outcomes_under_the_posterior(language):
    result = bp.solve(newsvendor(language, 1, 9, risk=bp.CVaR(0.9)), AT_24)
    assert (result.decision["order"], result.value) == pytest.approx((120.504, 41.039), rel=0.005)


@pytest.mark.slow
def test_cvar_of_latents_under_the_posterior():
    """The far tail of the latents leaves one run an error of about 0.35%, so eight are averaged."""
    problems = [newsvendor(language, 1, 9, risk=bp.CVaR(0.9, over="latents")) for language in ("pyomo", "cvxpy")]
    results = [bp.solve(problems[seed % 2], AT_24, seed=seed) for seed in range(8)]
    orders, values, errors = np.array([(each.decision["order"], each.value, each.stderr) for each in results]).T
    assert (orders.mean(), values.mean()) == pytest.approx((115.780, 28.282), rel=0.005)
    assert np.mean((values - 28.282) ** 2) < 4 * np.mean(errors**2)


@pytest.mark.parametrize(
    ("x", "gamma", "order"),
    [
        pytest.param(34, 0.02, 160.159, marks=pytest.mark.slow),
        (34, 0.05, 189.920),
        pytest.param(24, 0.05, 112.540, marks=pytest.mark.slow),
    ],
)
def test_rsvb_finds_the_far_maximum(x, gamma, order):
    """One run has an error of about 0.1%, so six are averaged."""
    posterior = bp.fit(cases.regression_demand(x), "meanfield")
    problems = [newsvendor(language, 1, 9) for language in ("pyomo", "cvxpy")]
    results = [bp.solve(problems[seed % 2], posterior, bp.RSVB(gamma), seed=seed) for seed in range(6)]
    assert np.mean([result.decision["order"] for result in results]) == pytest.approx(order, rel=0.002)
    assert {result.status for result in results} == {"optimal"}


def test_risk_seeking_rsvb_against_its_closed_form():
    """With G = a theta + a^2 / 2 and theta ~ Normal(1, 0.5), the objective is a + (1 + gamma / 4) a^2 / 2."""
    model, a, theta = bp.Model(), cp.Variable(name="a"), cp.Parameter()
    model.latent("theta", bp.Normal(1, 0.5))
    problem = bp.Problem(cp.Problem(cp.Minimize(a * theta + a**2 / 2)), [a], {"theta": theta})
    for gamma in (-1.0, 2.0):
        result = bp.solve(problem, bp.fit(model), bp.RSVB(gamma))
        assert result.decision["a"] == pytest.approx(-1 / (1 + gamma / 4), rel=0.005)
        assert result.status == ("local" if gamma < 0 else "optimal")


@pytest.mark.parametrize(
    "options", [{"method": bp.RSVB(0.01)}, {"risk": bp.Entropic(0.001)}, {"risk": bp.Entropic(0.01, "latents")}]
)
def test_an_exponential_with_no_mean_is_refused(options):
    problem = newsvendor("pyomo", 1, 19, risk=options.get("risk"))
    with pytest.raises(bp.SolverError, match="unbounded"):
        bp.solve(problem, bp.fit(cases.exponential_demand(bp.Gamma(2, 1))), options.get("method", "auto"))


def measure(risk, losses, weights):
    if isinstance(risk, bp.Entropic):
        return special.logsumexp(risk.gamma * losses, b=weights) / risk.gamma
    tail = (losses + np.maximum(losses[:, None] - losses, 0).T @ weights / (1 - risk.level)).min()
    return (1 - risk.weight) * weights @ losses + risk.weight * tail


@both_languages
@pytest.mark.parametrize("count", [30, 1500])
@pytest.mark.parametrize(
    "risk",
    [bp.CVaR(0.8), bp.CVaR(0.9, 0.4), bp.Entropic(0.05), bp.CVaR(0.7, over="latents"), bp.Entropic(0.1, "latents")],
    ids=str,
)
def test_a_profit_gets_the_right_tail(language, count, risk):
    rng = np.random.default_rng(count)
    demand, weights, groups = rng.gamma(9, 2, count), rng.dirichlet(np.full(count, 5)), np.arange(count) % 10
    members = np.eye(count) if risk.over == "outcomes" else np.eye(10)[groups]

    def objective(order):
        totals = weights @ members
        return measure(risk, (weights * (order - 10 * np.minimum(order, demand))) @ members / totals, totals)

    best = optimize.minimize_scalar(objective, bounds=(0, 40), method="bounded", options={"xatol": 1e-7})
    problem, scenarios = (
        newsvendor(language, 1, 9, "profit", risk=risk),
        bp.Scenarios({"demand": demand}, weights, groups=groups),
    )
    result = bp.solve(problem, scenarios)
    assert result.value == pytest.approx(-best.fun, rel=1e-5) == -objective(result.decision["order"])
    if count == 30 and language == "cvxpy":
        assert bp.extensive_form(problem, scenarios).solve() == pytest.approx(-best.fun, rel=1e-5)


@pytest.mark.parametrize("risk", [bp.CVaR(0.6, 0.7), bp.Entropic(0.5)], ids=str)
@pytest.mark.parametrize("name", ["squares", "norms", "prices times sales", "boolean recourse"])
def test_risk_on_conic_and_integer_programs(name, risk):
    x, weights = cp.Variable(3, name="x", nonneg=True), test_cvxpy.WEIGHTS
    result = bp.solve(
        test_cvxpy.stochastic(test_cvxpy.PROGRAMS[name], x, risk=risk), bp.Scenarios(test_cvxpy.VALUES, weights)
    )
    losses, rows = test_cvxpy.looped(test_cvxpy.PROGRAMS[name], x)
    losses, t = cp.hstack(losses), cp.Variable()
    if isinstance(risk, bp.CVaR):
        expected = cp.Problem(
            cp.Minimize(0.3 * weights @ losses + 0.7 * (t + weights @ cp.pos(losses - t) / 0.4)), rows
        ).solve()
    elif "boolean" in name:  # every pattern of the five booleans
        values = [
            np.max(test_cvxpy.A * (1 - np.array(on))[:, None], axis=0).sum() + test_cvxpy.B * on
            for on in np.ndindex((2,) * 5)
        ]
        expected = min(measure(risk, each, weights) for each in values)
    else:
        expected = cp.Problem(cp.Minimize(2 * cp.log_sum_exp(losses / 2 + np.log(weights))), rows).solve()
    assert result.value == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_cvar_of_a_portfolio_with_many_scenarios():
    returns = np.random.default_rng(0).normal([0.01, 0.02, 0.03], [0.02, 0.05, 0.09], (5000, 3))
    x, r = cp.Variable(3, name="x"), cp.Parameter(3)
    problem = bp.Problem(cp.Problem(cp.Maximize(r @ x), [cp.sum(x) == 1]), [x], {"r": r}, risk=bp.CVaR(0.95))
    result = bp.solve(problem, bp.Scenarios({"r": returns}))
    assert result.value == pytest.approx(
        cp.Problem(cp.Maximize(cp.sum_smallest(returns @ x, 250) / 250), [cp.sum(x) == 1]).solve(), rel=1e-5
    )


def relaxed(problem, *relax):
    return bp.Problem(problem.program, problem.decide, problem.uncertain, "rest", relax)


def cover(problem):
    return problem.program.cover if problem.language == "pyomo" else problem.program.constraints[0]


@both_languages
def test_a_service_level_is_the_predictive_quantile(language):
    problem = covering(language)
    problem = relaxed(problem, bp.Chance(cover(problem), 0.99))
    result = bp.solve(problem, AT_24)
    assert result.decision["x"] == pytest.approx(124.245, rel=0.003)
    row = result.constraints.loc["cover"]
    assert (
        row["target"] == 0.99 and row["met"] and row["achieved"] < 0.992 and "against a target of 0.99" in str(result)
    )
    nvb, lcvb = (bp.solve(problem, AT_24, method).decision["x"] for method in ("nvb", "lcvb"))
    assert lcvb == pytest.approx(nvb) and nvb < result.decision["x"]


@both_languages
@pytest.mark.parametrize(("level", "agents", "probability"), [(0.7, 15, 0.7195), (0.9, 16, 0.9409), (0.95, 17, 0.9938)])
def test_a_chance_on_a_latent(language, level, agents, probability):
    count = len(cases.D_AGENTS)
    if language == "cvxpy":
        pick, wait = cp.Variable(count, boolean=True, name="pick"), cp.Parameter(count)
        quick = wait @ pick <= 0.2
        program = cp.Problem(cp.Minimize(cases.D_AGENTS @ pick), [cp.sum(pick) == 1, quick])
    else:
        program = m = pyo.ConcreteModel()
        m.pick, m.wait = pick, wait = pyo.Var(range(count), within=pyo.Binary), pyo.Param(range(count), mutable=True)
        m.one, m.cost = (
            pyo.Constraint(expr=sum(pick.values()) == 1),
            pyo.Objective(expr=pyo.sum_product(cases.D_AGENTS, pick)),
        )
        m.quick = quick = pyo.Constraint(expr=pyo.sum_product(wait, pick) <= 0.2)
    problem = bp.Problem(program, [pick], {"wait": wait}, relax=[bp.Chance(quick, level)])
    result = bp.solve(problem, bp.fit(cases.staffing()))
    assert result.value == pytest.approx(agents) and result.constraints["achieved"].item() == pytest.approx(
        probability, abs=0.002
    )


def all_covered(language, costs, level):
    n = len(costs)
    if language == "cvxpy":
        x, d = cp.Variable(n, name="x"), cp.Parameter(n)
        return bp.Problem(
            cp.Problem(cp.Minimize(costs @ x), [rows := x >= d]),
            [x],
            {"demand": d},
            relax=[bp.Chance(rows, level, joint=True)],
        )
    m = pyo.ConcreteModel()
    m.x, m.d = pyo.Var(range(n)), pyo.Param(range(n), mutable=True)
    m.cover, m.cost = (
        pyo.Constraint(range(n), rule=lambda m, i: m.x[i] >= m.d[i]),
        pyo.Objective(expr=pyo.sum_product(costs, m.x)),
    )
    return bp.Problem(m, [m.x], {"demand": m.d}, relax=[bp.Chance(m.cover, level, joint=True)])


@both_languages
def test_a_joint_level_on_twenty_normals(language):
    x = np.asarray(bp.solve(all_covered(language, np.ones(20), 0.95), cases.known(bp.Normal(0, 1), 20)).decision["x"])
    assert 0.95 <= stats.norm.cdf(x).prod() < 0.955
    np.testing.assert_allclose(x, 2.799, rtol=0.02)


def test_a_joint_level_spends_its_risk_where_safety_is_dear():
    costs = np.array([1.0, 10, 100])
    level = {"type": "ineq", "fun": lambda x: stats.norm.logcdf(x).sum() - np.log(0.9)}
    best = optimize.minimize(lambda x: costs @ x / 100, np.full(3, 2.0), constraints=level, tol=1e-10)
    result = bp.solve(all_covered("cvxpy", costs, 0.9), cases.known(bp.Normal(0, 1), 3))
    assert stats.norm.cdf(result.decision["x"]).prod() >= 0.9 and result.value < 101 * best.fun


@both_languages
def test_on_given_scenarios_a_joint_level_is_exact(language):
    from itertools import combinations

    demand, costs = np.random.default_rng(0).normal(size=(12, 3)), np.array([1.0, 2, 3])
    best = min(costs @ demand[list(kept)].max(axis=0) for kept in combinations(range(12), 9))
    result = bp.solve(all_covered(language, costs, 0.75), bp.Scenarios({"demand": demand}))
    assert (result.value, result.status, result.constraints["achieved"].item()) == (
        pytest.approx(best),
        "optimal",
        pytest.approx(0.75),
    )


def test_a_level_with_uncertain_coefficients():
    mean, sd = np.array([1.0, 1.2]), np.array([0.1, 0.3])
    x, gain = cp.Variable(2, name="x", nonneg=True), cp.Parameter(2)
    best = cp.Problem(
        cp.Minimize(cp.sum(x)), [mean @ x - stats.norm.ppf(0.9) * cp.norm(cp.multiply(sd, x)) >= 10]
    ).solve()
    problem = bp.Problem(
        cp.Problem(cp.Minimize(cp.sum(x)), [enough := gain @ x >= 10]),
        [x],
        {"demand": gain},
        relax=[bp.Chance(enough, 0.9)],
    )
    found = bp.solve(problem, cases.known(bp.Normal(mean, sd))).decision["x"]
    assert stats.norm.sf(10, mean @ found, np.linalg.norm(sd * found)) >= 0.9 and found.sum() < 1.003 * best


def with_shortage(language, rule, expedite=None):
    """A newsvendor who would rather not stock, and a constraint on the shortage."""
    if language == "cvxpy":
        x, short, rush, d = cp.Variable(name="x"), cp.Variable(nonneg=True), cp.Variable(nonneg=True), cp.Parameter()
        rows = [x + short + (rush if expedite else 0) >= d, row := rule(short, d)]
        program = cp.Problem(cp.Minimize(x + 0.01 * short + (expedite or 0) * rush), [*rows, x >= 0])
        return bp.Problem(program, [x], {"demand": d}, "rest"), row
    m = pyo.ConcreteModel()
    m.x, m.short, m.rush = (pyo.Var(bounds=(0, None)) for _ in range(3))
    m.d = pyo.Param(mutable=True)
    m.cover, m.row = (
        pyo.Constraint(expr=m.x + m.short + (m.rush if expedite else 0) >= m.d),
        pyo.Constraint(expr=rule(m.short, m.d)),
    )
    m.cost = pyo.Objective(expr=m.x + 0.01 * m.short + (expedite or 0) * m.rush)
    return bp.Problem(m, [m.x], {"demand": m.d}, "rest"), m.row


@both_languages
def test_a_level_on_recourse(language):
    problem, row = with_shortage(language, lambda short, d: short <= 5)
    x = bp.solve(relaxed(problem, bp.Chance(row, 0.9)), cases.known(bp.Normal(100, 20))).decision["x"]
    assert 0.9 <= stats.norm.cdf(x + 5, 100, 20) < 0.905


@both_languages
@pytest.mark.parametrize("method", ["nvb", "lcvb", "bayes"])
def test_a_fill_rate(language, method):
    problem, row = with_shortage(language, lambda short, d: short <= 0.02 * d)
    mean, sd = cases.regression_mean(24)
    expected = optimize.brentq(
        lambda x: cases.normal_newsvendor_risk(x, mean, np.hypot(sd, 8), 0, 1) - 0.02 * mean, 80, 140
    )
    result = bp.solve(relaxed(problem, bp.OnAverage(row)), bp.fit(cases.regression_demand(24)), method)
    assert result.decision["x"] == pytest.approx(expected, rel=0.003)
    assert result.constraints["achieved"].item() == pytest.approx(result.constraints["target"].item(), rel=0.05)


@both_languages
def test_an_average_on_recourse_is_evaluated_jointly(language):
    problem, row = with_shortage(language, lambda short, d: short <= 5, expedite=3)
    scenarios = bp.Scenarios({"demand": [80.0, 100, 140]})
    evaluation = bp.evaluate(relaxed(problem, bp.OnAverage(row)), {"x": 90}, scenarios)
    assert evaluation.value == pytest.approx(90 + 0.01 * 5 + 3 * 15)  # one by one, nothing would be expedited
    assert evaluation.constraints.iloc[0].tolist() == [pytest.approx(5), pytest.approx(5), 0, True]


@pytest.mark.parametrize("row", [lambda made, d: made >= d, lambda made, d: d - made <= 0, lambda made, d: made == d])
def test_an_average_without_recourse_is_a_row_of_means(row):
    x, share, demand = cp.Variable(name="x"), cp.Parameter(), cp.Parameter()
    program = cp.Problem(cp.Minimize(x + cp.pos(demand - x)), [covered := row(share * x, demand)])
    problem = bp.Problem(program, [x], {"share": share, "demand": demand}, relax=[bp.OnAverage(covered)])
    scenarios = bp.Scenarios({"share": [0.5, 1.0], "demand": [200.0, 80.0]}, weights=[1, 3])
    result = bp.solve(problem, scenarios)
    assert result.decision["x"] == pytest.approx(110 / 0.875) and result.constraints["met"].all()
    assert bp.extensive_form(problem, scenarios).solve() == pytest.approx(result.value)
    short = bp.evaluate(problem, {"x": 100}, scenarios).constraints.iloc[0]
    assert (short["target"], short["achieved"], short["met"]) == (110, 87.5, False)


@both_languages
def test_cvar_as_a_constraint(language):
    problem, demand = covering(language), np.arange(1.0, 101)
    problem = relaxed(problem, bp.OnAverage(cover(problem), tail=0.9))
    assert bp.solve(problem, bp.Scenarios({"demand": demand})).decision["x"] == pytest.approx(demand[-10:].mean())


def test_evaluate_describes_the_loss():
    evaluation = bp.evaluate(newsvendor("pyomo", 1, 1), {"order": 0}, bp.Scenarios({"demand": [1.0, 2, 3, 10]}))
    found = (
        evaluation.mean,
        evaluation.variance,
        evaluation.size_biased_mean,
        evaluation.quantile(0.5),
        evaluation.cvar(0.5),
    )
    assert found == pytest.approx((4, 12.5, 28.5 / 4, 2, 6.5))


@both_languages
def test_mistakes(language):
    problem, source = covering(language, cap=120), cases.known(bp.Normal(100, 20))
    for make in (
        lambda: bp.Chance(cover(problem), 95),
        lambda: bp.CVaR(1),
        lambda: bp.CVaR(0.9, 2),
        lambda: bp.Entropic(-1),
        lambda: bp.RSVB(0),
    ):
        with pytest.raises(bp.ModelError, match="must"):
            make()
    with pytest.raises(bp.ModelError, match="not an active"):
        bp.solve(relaxed(problem, bp.Chance(cover(covering(language)), 0.9)), source)
    with pytest.raises(bp.InfeasibleError, match=r"0\.95 for cover cannot be reached.*0\.84"):
        bp.solve(relaxed(problem, bp.Chance(cover(problem), 0.95)), source)
    with pytest.raises(bp.DataError, match="groups"):
        bp.solve(newsvendor(language, 1, 9, risk=bp.CVaR(0.9, over="latents")), bp.Scenarios({"demand": [1.0]}))


def test_a_threshold_left_unlisted_is_refused():
    x, threshold, d = cp.Variable(), cp.Variable(name="threshold"), cp.Parameter()
    with pytest.raises(bp.ModelError, match="'threshold' are in neither"):
        bp.Problem(cp.Problem(cp.Minimize(threshold + 10 * cp.pos(cp.abs(x - d) - threshold))), [x], {"d": d})
