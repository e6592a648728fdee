"""200 products x 91 days: pooled levels, weekday effects and a promotion lift; a budget and a capacity."""

import numpy as np

NAME = "demand"


def costs(mean, rng, integer=False):
    price, volume = rng.integers(1, 10, len(mean)).astype(float), rng.uniform(0.5, 2, len(mean))
    over, short = price * rng.uniform(0.1, 0.4, len(mean)), price * rng.uniform(0.8, 3, len(mean))
    limits = {"budget": round(1.25 * price @ mean), "capacity": round(1.3 * volume @ mean)}
    return {"over": over, "short": short, "price": price, "volume": volume, "integer": integer, **limits}


def table(scale, variant, days=91, continuous=False):
    rng, products = np.random.default_rng(variant), round(200 * scale)
    level, lift = rng.normal(2.5 + variant, 0.8, products), rng.normal(0.4, 0.15, products)
    week, weekday = rng.normal(0, 0.2, 7), np.arange(days + 1) % 7
    shape = (days + 1, products)
    promotion = rng.normal(0, 0.5, shape) if continuous else 1.0 * (rng.random(shape) < 0.15)
    mean, dispersion = np.exp(level + week[weekday, None] + lift * promotion), 6 - 3.5 * variant
    sales = rng.negative_binomial(dispersion, dispersion / (dispersion + mean))[:-1]
    return {"sales": sales, "weekday": weekday, "promotion": promotion, **costs(mean[-1], rng)}


def model(t):
    import bpsp_opt as bp

    model, products = bp.Model(), t["sales"].shape[1]

    def pooled(name, mean, spread):
        centre, scale = (
            model.latent(f"{name}_mean", bp.Normal(mean, 2)),
            model.latent(f"{name}_sd", bp.HalfNormal(spread)),
        )
        return model.latent(name, bp.Normal(centre, scale), size=products)

    level, lift = pooled("level", 2, 1), pooled("lift", 0, 0.5)
    week, dispersion = model.latent("week", bp.Normal(0, 0.5), size=7), model.latent("dispersion", bp.LogNormal(2, 1))
    past = np.exp(level + week[t["weekday"][:-1], None] + lift * t["promotion"][:-1])
    model.observe("sales", bp.NegativeBinomial(past, dispersion), t["sales"])
    model.predict(
        "demand", bp.NegativeBinomial(np.exp(level + week[t["weekday"][-1]] + lift * t["promotion"][-1]), dispersion)
    )
    return model


def _limits(t, x):
    return [t["price"] @ x <= t["budget"], t["volume"] @ x <= t["capacity"]]


def cvxpy(t):
    import cvxpy as cp

    x, demand = cp.Variable(len(t["over"]), name="x", nonneg=True, integer=t["integer"]), cp.Parameter(len(t["over"]))
    program = cp.Problem(cp.Minimize(t["over"] @ cp.pos(x - demand) + t["short"] @ cp.pos(demand - x)), _limits(t, x))
    return {"program": program, "decide": [x], "uncertain": {NAME: demand}}


def pyomo(t):
    import pyomo.environ as pyo

    m, products = pyo.ConcreteModel(), range(len(t["over"]))
    m.demand = pyo.Param(products, mutable=True, initialize=0)
    m.x = pyo.Var(products, within=pyo.NonNegativeIntegers if t["integer"] else pyo.NonNegativeReals)
    m.left, m.short = pyo.Var(products, bounds=(0, None)), pyo.Var(products, bounds=(0, None))
    m.balance = pyo.Constraint(products, rule=lambda m, p: m.left[p] - m.short[p] == m.x[p] - m.demand[p])
    m.budget = pyo.Constraint(expr=pyo.sum_product(t["price"].tolist(), m.x) <= t["budget"])
    m.capacity = pyo.Constraint(expr=pyo.sum_product(t["volume"].tolist(), m.x) <= t["capacity"])
    m.cost = pyo.Objective(
        expr=pyo.sum_product(t["over"].tolist(), m.left) + pyo.sum_product(t["short"].tolist(), m.short)
    )
    return {"program": m, "decide": [m.x], "recourse": [m.left, m.short], "uncertain": {NAME: m.demand}}


def pooled_likelihood(log_mean, dispersion, cells, totals, sales):
    """The negative binomial from sufficient statistics. Only the judge's long NUTS run needs it."""
    import jax.numpy as jnp
    from jax.scipy.special import gammaln

    values, counts = np.unique(sales, return_counts=True)
    kernel = totals * (log_mean - jnp.log(dispersion)) - (totals + cells * dispersion) * jnp.log1p(
        jnp.exp(log_mean) / dispersion
    )
    return kernel.sum() + counts @ (gammaln(values + dispersion) - gammaln(dispersion))


def numpyro_model(t, judging=False):
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as dist

    def pooled(name, mean, spread):
        centre, scale = (
            numpyro.sample(f"{name}_mean", dist.Normal(mean, 2)),
            numpyro.sample(f"{name}_sd", dist.HalfNormal(spread)),
        )
        return numpyro.sample(name, dist.Normal(centre, scale).expand(t["sales"].shape[1:]))

    level, lift = pooled("level", 2, 1), pooled("lift", 0, 0.5)
    week, dispersion = (
        numpyro.sample("week", dist.Normal(0, 0.5).expand([7])),
        numpyro.sample("dispersion", dist.LogNormal(2, 1)),
    )
    weekday, promotion, sales = t["weekday"][:-1], t["promotion"][:-1], t["sales"]
    if judging and np.isin(promotion, (0, 1)).all():
        member = np.array([[(weekday == day)[:, None] & (promotion == on) for day in range(7)] for on in (0, 1)])
        log_mean = level + week[:, None] + lift * np.array([0, 1])[:, None, None]
        numpyro.factor("sales", pooled_likelihood(log_mean, dispersion, member.sum(2), (member * sales).sum(2), sales))
    elif judging:
        numpyro.factor(
            "sales", pooled_likelihood(level + week[weekday, None] + lift * promotion, dispersion, 1, sales, sales)
        )
    else:
        mean = jnp.exp(level + week[weekday, None] + lift * promotion)
        numpyro.sample("sales", dist.NegativeBinomial2(mean, dispersion), obs=sales)


def pymc_model(t):
    import pymc as pm

    def pooled(name, mean, spread):
        return pm.Normal(
            name, pm.Normal(f"{name}_mean", mean, 2), pm.HalfNormal(f"{name}_sd", spread), shape=t["sales"].shape[1]
        )

    with pm.Model() as model:
        level, lift, week = pooled("level", 2, 1), pooled("lift", 0, 0.5), pm.Normal("week", 0, 0.5, shape=7)
        mean = pm.math.exp(level + week[t["weekday"][:-1]][:, None] + lift * t["promotion"][:-1])
        pm.NegativeBinomial("sales", mu=mean, alpha=pm.LogNormal("dispersion", 2, 1), observed=t["sales"])
    return model


def counts(log_mean, dispersion, rng):
    return rng.negative_binomial(dispersion[:, None], dispersion[:, None] / (dispersion[:, None] + np.exp(log_mean)))


def predict(t, latents, rng):
    log_mean = latents["level"] + latents["week"][:, t["weekday"][-1], None] + latents["lift"] * t["promotion"][-1]
    return counts(log_mean, latents["dispersion"], rng)


def extensive(t, demand, solver):
    import cvxpy as cp

    x = cp.Variable(demand.shape[1], nonneg=True, integer=t["integer"])
    short = cp.Variable(demand.shape, nonneg=True)  # leftover follows from it, which halves the program
    cost = t["over"] @ x + cp.sum(short @ (t["over"] + t["short"])) / len(demand)
    cp.Problem(cp.Minimize(cost), [short + x[None, :] >= demand, *_limits(t, x)]).solve(solver, canon_backend="SCIPY")
    return x.value
