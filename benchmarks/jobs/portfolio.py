"""12 industries over 120 months: the least CVaR at 0.95, within a cone around equal weights."""

import numpy as np

from benchmarks.jobs import correlated, public

NAME, LEVEL, RADIUS = "next", 0.95, 0.3


def table(scale, variant):
    rng, months, path = np.random.default_rng(variant), round(120 * scale), public("french_monthly.csv")
    if path and months * (1 + variant) <= 800:
        import pandas as pd

        return {"returns": pd.read_csv(path).loc[:, "NoDur":"Other"].to_numpy()[::-1][variant * months :][:months]}
    return {
        "returns": 0.01
        + rng.normal(0, 0.04, (months, 1)) * rng.uniform(0.5, 1.4, 12)
        + rng.normal(0, 0.03, (months, 12))
    }


def model(t):
    import bpsp_opt as bp

    model = bp.Model()
    correlated.normal(model, t["returns"], 0, 0.1)
    return model


def _allowed(x):
    import cvxpy as cp

    return [cp.sum(x) == 1, cp.norm(x - 1 / 12) <= RADIUS]


def cvxpy(t):
    import cvxpy as cp

    import bpsp_opt as bp

    x, returns = cp.Variable(12, name="x", nonneg=True), cp.Parameter(12)
    return {
        "program": cp.Problem(cp.Maximize(returns @ x), _allowed(x)),
        "decide": [x],
        "uncertain": {NAME: returns},
        "risk": bp.CVaR(LEVEL),
    }


def pyomo(t):
    import pyomo.environ as pyo

    import bpsp_opt as bp

    m = pyo.ConcreteModel()
    m.x, m.returns = pyo.Var(range(12), bounds=(0, None)), pyo.Param(range(12), mutable=True, initialize=0)
    m.whole = pyo.Constraint(expr=sum(m.x.values()) == 1)
    m.near = pyo.Constraint(expr=sum((x - 1 / 12) ** 2 for x in m.x.values()) <= RADIUS**2)
    m.gain = pyo.Objective(expr=pyo.sum_product(m.returns, m.x), sense=pyo.maximize)
    return {"program": m, "decide": [m.x], "uncertain": {NAME: m.returns}, "risk": bp.CVaR(LEVEL)}


def numpyro_model(t):
    correlated.numpyro_normal(t["returns"], 0, 0.1)


def predict(t, latents, rng):
    return correlated.draw(latents, rng)


def extensive(t, returns, solver):
    import cvxpy as cp

    x, threshold = cp.Variable(12, nonneg=True), cp.Variable()
    cp.Problem(cp.Minimize(threshold + cp.mean(cp.pos(-returns @ x - threshold)) / (1 - LEVEL)), _allowed(x)).solve(
        solver
    )
    return x.value
