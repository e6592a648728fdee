"""Small models and programs with known answers, each in both languages."""

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
import pytest
from scipy import special, stats

import bpsp_opt as bp

both_languages = pytest.mark.parametrize("language", ["pyomo", "cvxpy"])
SPELLINGS = {
    "pyomo": ["balance", "epigraph", "one cost", "profit", "profit bound"],
    "cvxpy": ["balance", "epigraph", "pos", "maximum", "profit", "abs"],
}
every_spelling = pytest.mark.parametrize(("language", "spelling"), [(k, s) for k, v in SPELLINGS.items() for s in v])


def newsvendor(language, over, short, spelling="balance", scale=1.0, constant=0.0, integer=False, **options):
    """The loss is scale x (over x leftover + short x shortage) + constant; for "profit", up to terms in demand."""
    build = _pyomo_newsvendor if language == "pyomo" else _cvxpy_newsvendor
    program, order, demand = build(scale * over, scale * short, spelling, constant, integer)
    return bp.Problem(program, decide=[order], recourse="rest", uncertain={"demand": demand}, **options)


def _pyomo_newsvendor(over, short, spelling, constant, integer):
    m = pyo.ConcreteModel()
    m.demand = pyo.Param(mutable=True, initialize=1.0)
    m.order = pyo.Var(within=pyo.NonNegativeIntegers if integer else pyo.NonNegativeReals)
    m.rows = pyo.ConstraintList()
    if spelling.startswith("profit"):
        m.sold = pyo.Var(bounds=(None, m.demand if spelling == "profit bound" else None))
        m.rows.add(m.sold <= m.order)
        if spelling == "profit":
            m.rows.add(m.sold <= m.demand)
        m.profit = pyo.Objective(expr=(over + short) * m.sold - over * m.order - constant, sense=pyo.maximize)
    elif spelling == "one cost":
        m.cost = pyo.Var()
        m.rows.add(m.cost >= over * (m.order - m.demand))
        m.rows.add(m.cost >= short * (m.demand - m.order))
        m.loss = pyo.Objective(expr=m.cost + constant)
    else:
        m.left, m.short = pyo.Var(within=pyo.NonNegativeReals), pyo.Var(within=pyo.NonNegativeReals)
        if spelling == "balance":
            m.rows.add(m.left - m.short == m.order - m.demand)
        else:
            m.rows.add(m.left >= m.order - m.demand)
            m.rows.add(m.short >= m.demand - m.order)
        m.loss = pyo.Objective(expr=over * m.left + short * m.short + constant)
    return m, m.order, m.demand


def _cvxpy_newsvendor(over, short, spelling, constant, integer):
    x, d = cp.Variable(name="order", nonneg=True, integer=integer), cp.Parameter(name="demand")
    if spelling == "profit":
        return cp.Problem(cp.Maximize((over + short) * cp.minimum(x, d) - over * x - constant)), x, d
    left, lack = cp.Variable(nonneg=True, name="left"), cp.Variable(nonneg=True, name="short")
    loss, rows = {
        "balance": (over * left + short * lack, [left - lack == x - d]),
        "epigraph": (over * left + short * lack, [left >= x - d, lack >= d - x]),
        "pos": (over * cp.pos(x - d) + short * cp.pos(d - x), []),
        "maximum": (cp.maximum(over * (x - d), short * (d - x)), []),
        "abs": ((over + short) / 2 * cp.abs(x - d) + (over - short) / 2 * (x - d), []),
    }[spelling]
    return cp.Problem(cp.Minimize(loss + constant), rows), x, d


def newsvendor_loss(order, demand, over, short):
    return over * np.maximum(order - demand, 0) + short * np.maximum(demand - order, 0)


def products(language, over, short, price, budget, integer=False, labels=None, **options):
    """Several newsvendors under one budget."""
    n = len(over)
    if language == "cvxpy":
        x, d = cp.Variable(n, name="order", nonneg=True, integer=integer), cp.Parameter(n, name="demand")
        loss = np.array(over) @ cp.pos(x - d) + np.array(short) @ cp.pos(d - x)
        program = cp.Problem(cp.Minimize(loss), [np.array(price) @ x <= budget])
        return bp.Problem(program, decide=[x], uncertain={"demand": d}, **options)
    m, keys = pyo.ConcreteModel(), list(range(n) if labels is None else labels)
    m.demand = pyo.Param(keys, mutable=True, initialize=0.0)
    m.cap = pyo.Param(mutable=True, initialize=budget)
    m.order = pyo.Var(keys, within=pyo.NonNegativeIntegers if integer else pyo.NonNegativeReals)
    m.left, m.short = pyo.Var(keys, within=pyo.NonNegativeReals), pyo.Var(keys, within=pyo.NonNegativeReals)
    m.balance = pyo.Constraint(keys, rule=lambda m, k: m.left[k] - m.short[k] == m.order[k] - m.demand[k])
    m.budget = pyo.Constraint(expr=sum(float(p) * m.order[k] for p, k in zip(price, keys)) <= m.cap)
    m.loss = pyo.Objective(expr=sum(float(o) * m.left[k] + float(s) * m.short[k] for o, s, k in zip(over, short, keys)))
    return bp.Problem(m, decide=[m.order], recourse=[m.left, m.short], uncertain={"demand": m.demand}, **options)


def choice(language, options, **arguments):
    """Pick one of `options`, whose costs are the uncertain "cost"."""
    if language == "cvxpy":
        pick, cost = cp.Variable(options, boolean=True, name="pick"), cp.Parameter(options)
        program = cp.Problem(cp.Minimize(cost @ pick), [cp.sum(pick) == 1])
        return bp.Problem(program, [pick], {"cost": cost}, **arguments)
    m = pyo.ConcreteModel()
    m.cost, m.pick = pyo.Param(range(options), mutable=True, initialize=0), pyo.Var(range(options), within=pyo.Binary)
    m.one = pyo.Constraint(expr=sum(m.pick.values()) == 1)
    m.loss = pyo.Objective(expr=sum(m.cost[k] * m.pick[k] for k in range(options)))
    return bp.Problem(m, [m.pick], {"cost": m.cost}, **arguments)


A_DATA = np.array([0.4, 2.9, 1.1, 0.7, 5.2])
B_X, B_DEMAND = np.array([14, 15, 17, 18, 18, 20, 21, 23]), np.array([63, 64, 76, 75, 70, 83, 93, 97])
C_SALES = np.array([(4, 11, 21), (7, 9, 25), (3, 14, 18), (6, 12, 30), (5, 8, 22)])
D_AGENTS = np.arange(10, 24)


def exponential_demand(prior=None):
    model = bp.Model()
    rate = model.latent("rate", prior or bp.InverseGamma(3, 2))
    model.observe("history", bp.Exponential(rate), A_DATA)
    model.predict("demand", bp.Exponential(rate))
    return model


def regression_demand(x):
    model = bp.Model()
    b0, b1 = model.latent("b0", bp.Normal(0, 100)), model.latent("b1", bp.Normal(0, 10))
    model.observe("history", bp.Normal(b0 + b1 * B_X, 8), B_DEMAND)
    model.predict("demand", bp.Normal(b0 + b1 * x, 8))
    return model


def regression_mean(x):
    """The exact posterior mean and sd of the mean demand at x."""
    design = np.column_stack([np.ones(8), B_X])
    covariance = np.linalg.inv(design.T @ design / 64 + np.diag([1e-4, 1e-2]))
    at = np.array([1, x])
    return at @ covariance @ design.T @ B_DEMAND / 64, np.sqrt(at @ covariance @ at)


def normal_newsvendor_risk(order, mean, sd, over, short):
    z = (order - mean) / sd
    return over * (order - mean) + (over + short) * sd * (stats.norm.pdf(z) - z * stats.norm.sf(z))


def poisson_products():
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(2, 0.1), size=3)
    model.observe("sales", bp.Poisson(rate), C_SALES)
    model.predict("demand", bp.Poisson(rate))
    return model


def erlang_c(agents, load):
    blocking = np.exp(special.xlogy(agents, load) - load - special.gammaln(agents + 1)) / special.pdtr(agents, load)
    return np.where(load >= agents, 1.0, agents * blocking / (agents - load * (1 - blocking)))


def staffing():
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(2, 0.05))
    model.observe("calls", bp.Poisson(rate), [52, 61, 47])
    wait = model.derive("wait", bp.apply(lambda r: erlang_c(D_AGENTS, 0.2 * r[:, None]), rate, vectorized=True))
    model.derive("cost", D_AGENTS + 0.5 * rate * wait)
    return model


def known(distribution, size=None, name="demand"):
    """A posterior with nothing to learn."""
    model = bp.Model()
    model.predict(name, distribution, size=size)
    return bp.fit(model)
