"""Whole shifts for a call centre's 28 half hours, from 40 days, with a table of Erlang C waiting costs."""

import numpy as np

from benchmarks.jobs import public

NAME = "cost"
SLOTS, LEVELS, HANDLING = 28, 48, 1 / 15  # a call takes two minutes of a half hour


def table(scale, variant):
    rng, days, path = np.random.default_rng(variant), round(40 * scale), public("bank_calls_5min.csv")
    if path and not variant and days <= 160:
        import pandas as pd

        wide = (
            pd.read_csv(path, parse_dates=["date"]).pivot(index="date", columns="time", values="calls").iloc[: days + 1]
        )
        calls, weekday = (
            wide.to_numpy()[:days, :168].reshape(days, SLOTS, 6).sum(axis=2),
            wide.index.day_of_week.to_numpy(),
        )
    else:
        weekday, profile = np.arange(days + 1) % 5, 400 + 1200 * np.sin(np.linspace(0.1, 3, SLOTS)) ** 2
        calls = rng.poisson(
            profile * np.exp(rng.normal(0, 0.06, 5)[weekday[:-1], None] + rng.normal(0, 0.07, (days, 1)))
        )
    agents = np.floor(0.9 * HANDLING * calls.mean(axis=0))[:, None] + np.arange(LEVELS)
    shifts = [(start, length) for length in (8, 12, 16) for start in range(SLOTS - length + 1)]
    cover = np.array([[start <= slot < start + length for start, length in shifts] for slot in range(SLOTS)]) * 1.0
    return {"calls": calls, "weekday": weekday, "agents": agents, "cover": cover, "wage": cover.sum(axis=0) + 1}


def model(t):
    import bpsp_opt as bp

    model = bp.Model()
    profile, week = (
        model.latent("profile", bp.Normal(7, 2), size=SLOTS),
        model.latent("week", bp.Normal(0, 0.2), size=5),
    )
    spread = model.latent("spread", bp.HalfNormal(0.2))
    day = model.latent("day", bp.Normal(week[t["weekday"][:-1]], spread))
    model.observe("calls", bp.Poisson(np.exp(profile + day[:, None])), t["calls"])
    rate = np.exp(profile + model.predict("shock", bp.Normal(week[t["weekday"][-1]], spread)))[:, None]
    model.derive("cost", 0.03 * rate * bp.queues.erlang_c(t["agents"], HANDLING * rate))
    return model


def _roster(t, cost):
    import cvxpy as cp

    shifts = cp.Variable(len(t["wage"]), name="shifts", integer=True, nonneg=True)
    pick = cp.Variable((SLOTS, LEVELS), name="pick", boolean=True)
    rows = [cp.sum(pick, axis=1) == 1, t["cover"] @ shifts >= cp.sum(cp.multiply(t["agents"], pick), axis=1)]
    return cp.Problem(cp.Minimize(t["wage"] @ shifts + cp.sum(cp.multiply(cost, pick))), rows), [shifts, pick]


def cvxpy(t):
    import cvxpy as cp

    cost = cp.Parameter((SLOTS, LEVELS))
    program, decide = _roster(t, cost)
    return {"program": program, "decide": decide, "uncertain": {NAME: cost}}


def pyomo(t):
    import pyomo.environ as pyo

    m, slots, levels, kinds = pyo.ConcreteModel(), range(SLOTS), range(LEVELS), range(len(t["wage"]))
    m.cost = pyo.Param(slots, levels, mutable=True, initialize=0)
    m.shifts, m.pick = pyo.Var(kinds, within=pyo.NonNegativeIntegers), pyo.Var(slots, levels, within=pyo.Binary)
    m.one = pyo.Constraint(slots, rule=lambda m, s: sum(m.pick[s, k] for k in levels) == 1)
    m.enough = pyo.Constraint(
        slots,
        rule=lambda m, s: (
            sum(m.shifts[j] for j in kinds if t["cover"][s, j]) >= sum(t["agents"][s, k] * m.pick[s, k] for k in levels)
        ),
    )
    m.total = pyo.Objective(expr=pyo.sum_product(t["wage"].tolist(), m.shifts) + pyo.sum_product(m.cost, m.pick))
    return {"program": m, "decide": [m.shifts, m.pick], "uncertain": {NAME: m.cost}}


def numpyro_model(t):
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist

    profile, week = (
        numpyro.sample("profile", dist.Normal(7, 2).expand([SLOTS])),
        numpyro.sample("week", dist.Normal(0, 0.2).expand([5])),
    )
    day = numpyro.sample("day", dist.Normal(week[t["weekday"][:-1]], numpyro.sample("spread", dist.HalfNormal(0.2))))
    numpyro.sample("calls", dist.Poisson(jnp.exp(profile + day[:, None])), obs=t["calls"])


def predict(t, latents, rng):
    from scipy import stats

    rate = np.exp(latents["profile"] + rng.normal(latents["week"][:, t["weekday"][-1]], latents["spread"])[:, None])
    load, agents, waits = HANDLING * rate, t["agents"].T, []
    blocking = stats.poisson.pmf(agents[0] - 1, load) / stats.poisson.cdf(agents[0] - 1, load)
    for count in agents:
        blocking = load * blocking / (count + load * blocking)
        waits.append(np.where(load < count, count * blocking / (count - load * (1 - blocking)), 1))
    return 0.03 * rate[..., None] * np.stack(waits, axis=-1)


def extensive(t, cost, solver):
    program, decide = _roster(t, cost.mean(axis=0))
    program.solve(solver)
    return np.concatenate([np.ravel(variable.value) for variable in decide])
