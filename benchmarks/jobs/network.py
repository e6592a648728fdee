"""Stock 15 sites, then transship: correlated lognormal demand, seen for 60 days. Scale multiplies the days."""

import numpy as np

from benchmarks.jobs import correlated

NAME = "demand"


def table(scale, variant):
    rng, sites = np.random.default_rng(variant), 15 + 3 * variant
    places = rng.random((sites, 2))
    distance = np.linalg.norm(places[:, None] - places, axis=2)
    logs = rng.multivariate_normal(rng.normal(3.5, 0.4, sites), 0.16 * np.exp(-4 * distance), round(60 * scale))
    return {
        "logs": logs,
        "ship": 3 * distance + 0.2 * (distance > 0),
        "hold": rng.uniform(0.8, 1.2, sites),
        "short": rng.uniform(5, 9, sites),
    }


def model(t):
    import bpsp_opt as bp

    model = bp.Model()
    model.derive("demand", np.exp(correlated.normal(model, t["logs"], 3, 1)))
    return model


def cvxpy(t):
    import cvxpy as cp

    sites = len(t["hold"])
    x, demand = cp.Variable(sites, name="x", nonneg=True), cp.Parameter(sites)
    flow, short = cp.Variable((sites, sites), nonneg=True), cp.Variable(sites, nonneg=True)
    cost = t["hold"] @ x + cp.sum(cp.multiply(t["ship"], flow)) + t["short"] @ short
    program = cp.Problem(cp.Minimize(cost), [x + cp.sum(flow, axis=0) - cp.sum(flow, axis=1) + short >= demand])
    return {"program": program, "decide": [x], "recourse": [flow, short], "uncertain": {NAME: demand}}


def pyomo(t):
    import pyomo.environ as pyo

    m, sites = pyo.ConcreteModel(), range(len(t["hold"]))
    arcs = [(i, j) for i in sites for j in sites if i != j]
    m.demand = pyo.Param(sites, mutable=True, initialize=0)
    m.x, m.short, m.flow = (pyo.Var(index, bounds=(0, None)) for index in (sites, sites, arcs))
    m.meet = pyo.Constraint(
        sites,
        rule=lambda m, i: (
            m.x[i] + sum(m.flow[j, i] - m.flow[i, j] for j in sites if j != i) + m.short[i] >= m.demand[i]
        ),
    )
    m.cost = pyo.Objective(
        expr=sum(t["hold"][i] * m.x[i] + t["short"][i] * m.short[i] for i in sites)
        + sum(t["ship"][a] * m.flow[a] for a in arcs)
    )
    return {"program": m, "decide": [m.x], "recourse": [m.short, m.flow], "uncertain": {NAME: m.demand}}


def numpyro_model(t):
    correlated.numpyro_normal(t["logs"], 3, 1)


def predict(t, latents, rng):
    return np.exp(correlated.draw(latents, rng))


def extensive(t, demand, solver):
    import cvxpy as cp
    from scipy import sparse

    count, sites = demand.shape
    source, target = np.nonzero(t["ship"])
    arrivals = sparse.csr_array(np.eye(sites)[target] - np.eye(sites)[source])
    x, flow, short = (
        cp.Variable(sites, nonneg=True),
        cp.Variable((count, len(source)), nonneg=True),
        cp.Variable(demand.shape, nonneg=True),
    )
    cost = t["hold"] @ x + cp.sum(flow @ t["ship"][source, target] + short @ t["short"]) / count
    cp.Problem(cp.Minimize(cost), [x[None, :] + flow @ arrivals + short >= demand]).solve(solver, canon_backend="SCIPY")
    return x.value
