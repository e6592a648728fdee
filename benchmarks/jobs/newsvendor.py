"""One order, for exponential demand seen five times."""

import numpy as np

NAME = "demand"


def table(scale, variant):
    history = np.array([0.4, 2.9, 1.1, 0.7, 5.2])
    if variant or scale != 1:
        history = np.random.default_rng(variant).exponential(2 + 30 * variant, max(1, round(5 * scale)))
    return {"history": history}


def model(t):
    import bpsp_opt as bp

    model = bp.Model()
    rate = model.latent("rate", bp.InverseGamma(3, 2))
    model.observe("history", bp.Exponential(rate), t["history"])
    model.predict("demand", bp.Exponential(rate))
    return model


def cvxpy(t):
    import cvxpy as cp

    x, demand = cp.Variable(name="x", nonneg=True), cp.Parameter()
    program = cp.Problem(cp.Minimize(cp.pos(x - demand) + 19 * cp.pos(demand - x)))
    return {"program": program, "decide": [x], "uncertain": {NAME: demand}}


def pyomo(t):
    import pyomo.environ as pyo

    m = pyo.ConcreteModel()
    m.demand = pyo.Param(mutable=True, initialize=0)
    m.x, m.short = pyo.Var(bounds=(0, None)), pyo.Var(bounds=(0, None))
    m.cover = pyo.Constraint(expr=m.short >= m.demand - m.x)
    m.cost = pyo.Objective(expr=m.x - m.demand + 20 * m.short)
    return {"program": m, "decide": [m.x], "recourse": [m.short], "uncertain": {NAME: m.demand}}


def numpyro_model(t):
    import numpyro
    from numpyro import distributions as dist

    numpyro.sample("history", dist.Exponential(numpyro.sample("rate", dist.InverseGamma(3, 2))), obs=t["history"])


def predict(t, latents, rng):
    return rng.exponential(1 / latents["rate"])


def extensive(t, demand, solver):
    import cvxpy as cp

    x = cp.Variable(nonneg=True)
    cp.Problem(cp.Minimize(x + 20 * cp.mean(cp.pos(demand - x)))).solve(solver)
    return np.ravel(x.value)
