"""Integer and service-level jobs. Each gives a problem and a source. `variant` 1 is data that nothing was tuned on.

A variant is written in the other language, and has another size.
"""

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo

import bpsp_opt as bp
from benchmarks.jobs import public


def _calls(rng, hours):
    profile = np.outer([1.25, 1.1, 1, 1, 0.95, 0.6, 0.45], 150 + 200 * np.sin(np.linspace(0, 3, hours)))
    model = bp.Model()
    base = model.latent("base", bp.Gamma(2, 0.01), size=profile.shape)
    calls = rng.poisson(profile * rng.lognormal(0, 0.1, (8, 7, 1)))
    model.observe("calls", bp.NegativeBinomial(base, model.latent("k", bp.Gamma(2, 0.02))), calls)
    load = base * model.predict("busy", bp.LogNormal(0, 0.1), size=7)[:, None] * 0.05
    model.derive("need", bp.queues.agents_needed(load, service=0.8, within=20, handling=180))
    return bp.fit(model)


def _covers(hours, days_in_a_row, length, starts):
    """The hours of the week x the shifts."""
    days = (np.arange(7)[:, None] - np.arange(7)) % 7 < days_in_a_row
    since = np.arange(hours)[:, None] - np.array(starts)
    return np.kron(days, (since >= 0) & (since < length)).astype(float)


def roster(service=None, whole_agency=False, variant=0):
    """A week of whole shifts, with overtime and agency staff. `service` is None, "average" or "chance"."""
    hours = 16 if variant else 12
    source = _calls(np.random.default_rng(variant), hours)
    full, part = _covers(hours, 5, 8, range(0, hours - 7, 1 + variant)), _covers(hours, 1, 4, range(0, hours - 2, 2))
    covers, wages = np.hstack([full, part]), np.repeat([800.0, 96], [full.shape[1], part.shape[1]])
    allowed, missing = 0.005 * (service == "average"), 25 if service else 120
    if variant:
        shifts, need = cp.Variable(len(wages), integer=True, name="shifts"), cp.Parameter((7, hours))
        overtime, short = cp.Variable((2, 7, hours), nonneg=True)
        agency, on = cp.Variable((7, hours // 4), integer=whole_agency), (covers @ shifts).reshape((7, hours), "C")
        covered = on + overtime + agency @ np.kron(np.eye(hours // 4), np.ones(4)) + short >= need
        rows = [shifts >= 0, agency >= 0, agency <= 2, overtime <= 0.15 * on, covered]
        level = short.sum(1) <= allowed * need.sum(1)
        cost = wages @ shifts + cp.sum(36 * overtime + missing * short) + 130 * cp.sum(agency)
        program = cp.Problem(cp.Minimize(cost), rows + [level] * bool(service))
    else:
        program = m = pyo.ConcreteModel()
        m.need = need = pyo.Param(range(7), range(hours), mutable=True, initialize=0)
        m.shifts = shifts = pyo.Var(range(len(wages)), within=pyo.NonNegativeIntegers)
        m.overtime, m.short = (pyo.Var(need.index_set(), bounds=(0, None)) for _ in range(2))
        m.agency = pyo.Var(range(7), range(3), bounds=(0, 3), within=pyo.Integers if whole_agency else pyo.Reals)
        m.rows = pyo.ConstraintList()
        for (d, h), row in zip(need, covers):
            on = sum(shifts[j] for j in np.flatnonzero(row))
            m.rows.add(m.overtime[d, h] <= 0.1 * on)
            m.rows.add(on + m.overtime[d, h] + m.agency[d, h // 4] + m.short[d, h] >= need[d, h])
        later = sum(price * pyo.sum_product(v) for price, v in [(32, m.overtime), (150, m.agency), (missing, m.short)])
        m.cost = pyo.Objective(expr=pyo.sum_product(wages.tolist(), shifts) + later)
        if service:
            m.level = level = pyo.Constraint(
                range(7), rule=lambda m, d: sum(m.short[d, :]) <= allowed * sum(need[d, :])
            )
    relax = [bp.OnAverage(level) if service == "average" else bp.Chance(level, 0.95)] if service else []
    return bp.Problem(program, [shifts], {"need": need}, "rest", relax), source


def _demand(rng, mean, weeks, dispersion, prior_mean, **size):
    model = bp.Model()
    demand = bp.NegativeBinomial(model.latent("rate", bp.Gamma(2, 2 / prior_mean), size=len(mean)), dispersion)
    model.observe(
        "sales", demand, rng.negative_binomial(dispersion, dispersion / (dispersion + mean), (weeks, len(mean)))
    )
    model.predict("d", demand, **size)
    return bp.fit(model)


def facility(variant=0):
    """Open sites now, and ship from them later."""
    rng, (sites, customers) = np.random.default_rng(1 + variant), (20, 50) if variant else (25, 40)
    distance = 10 * np.linalg.norm(rng.random((sites, 1, 2)) - rng.random((customers, 2)), axis=2)
    mean, size = rng.uniform(5, 35, customers), rng.uniform(10, 160, sites)
    size *= 3 * mean.sum() / size.sum()
    rent = rng.uniform(0, 90, sites) + rng.uniform(100, 110, sites) * size**0.5 / 2
    if variant:
        program = m = pyo.ConcreteModel()
        m.open = opened = pyo.Var(range(sites), within=pyo.Binary)
        m.d = d = pyo.Param(range(customers), mutable=True, initialize=0)
        m.ship, m.unmet = (
            pyo.Var(range(sites), range(customers), bounds=(0, None)),
            pyo.Var(d.index_set(), bounds=(0, None)),
        )
        m.served = pyo.Constraint(range(customers), rule=lambda m, j: sum(m.ship[:, j]) + m.unmet[j] >= d[j])
        m.room = pyo.Constraint(range(sites), rule=lambda m, i: sum(m.ship[i, :]) <= size[i] * opened[i])
        later = sum(distance[k] * m.ship[k] for k in m.ship) + 30 * pyo.sum_product(m.unmet)
        m.cost = pyo.Objective(expr=pyo.sum_product(rent.tolist(), opened) + later)
    else:
        opened, d = cp.Variable(sites, boolean=True, name="open"), cp.Parameter(customers)
        ship, unmet = cp.Variable((sites, customers), nonneg=True), cp.Variable(customers, nonneg=True)
        cost = rent @ opened + cp.sum(cp.multiply(distance, ship)) + 30 * cp.sum(unmet)
        program = cp.Problem(cp.Minimize(cost), [ship.sum(0) + unmet >= d, ship.sum(1) <= cp.multiply(size, opened)])
    return bp.Problem(program, [opened], {"d": d}, "rest"), _demand(rng, mean, 12, 5, 20)


def lot_sizes(variant=0):
    """Products with set-ups share each week's capacity."""
    rng, shape = np.random.default_rng(2 + variant), (6, 9) if variant else (8, 5)
    mean = rng.uniform(20, 60, shape[1])
    if variant:
        program = m = pyo.ConcreteModel()
        m.d = d = pyo.Param(*map(range, shape), mutable=True, initialize=0)
        m.run = run = pyo.Var(d.index_set(), within=pyo.Binary)
        m.make, m.stock, m.lost = make, stock, lost = [pyo.Var(d.index_set(), bounds=(0, None)) for _ in range(3)]
        m.rows = pyo.ConstraintList()
        for t, p in d:
            m.rows.add(make[t, p] <= 400 * run[t, p])
            m.rows.add(stock[t, p] == (stock[t - 1, p] if t else 0) + make[t, p] + lost[t, p] - d[t, p])
        m.room = pyo.Constraint(
            range(shape[0]), rule=lambda m, t: sum(make[t, :]) + 15 * sum(run[t, :]) <= 1.7 * mean.sum()
        )
        m.cost = pyo.Objective(expr=sum(140 * run[k] + stock[k] + 10 * lost[k] for k in d))
    else:
        run, d = cp.Variable(shape, boolean=True, name="run"), cp.Parameter(shape)
        make, stock, lost = (cp.Variable(shape, nonneg=True, name=name) for name in ("make", "stock", "lost"))
        balance = stock - np.eye(shape[0], k=-1) @ stock == make + lost - d
        rows = [make <= 250 * run, (make + 10 * run).sum(1) <= 1.6 * mean.sum(), balance]
        program = cp.Problem(cp.Minimize(cp.sum(100 * run + stock + 8 * lost)), rows)
    return bp.Problem(program, [run, make], {"d": d}, "rest"), _demand(rng, mean, 20, 10, 40, size=shape)


def _catalogue(products, seed):
    rng, model = np.random.default_rng(seed), bp.Model()
    mean, price = np.exp(rng.normal(2, 1.2, products)), rng.uniform(0.5, 8, products)
    model.predict("d", bp.NegativeBinomial(model.latent("rate", bp.Gamma(100, 100 / mean), size=products), 5))
    return rng, mean, price, bp.fit(model)


def fill_rates(products):
    """95% of each of three categories' demand."""
    _, _, price, source = _catalogue(products, 0)
    stock, d = cp.Variable(products, nonneg=True, name="stock"), cp.Parameter(products)
    category = np.eye(3)[np.arange(products) % 3].T
    program = cp.Problem(cp.Minimize(price @ stock), [fill := category @ cp.pos(d - stock) <= 0.05 * category @ d])
    return bp.Problem(program, [stock], {"d": d}, relax=[bp.OnAverage(fill)]), source


def packs(products):
    """Orders in whole packs, each with a minimum and a fixed cost, under a budget."""
    rng, mean, price, source = _catalogue(products, 1)
    pack, least, margin = (
        rng.choice([1, 4, 6, 12], products),
        rng.choice([1, 2, 5], products),
        rng.uniform(1, 3, products),
    )
    m, each = pyo.ConcreteModel(), range(products)
    m.d = pyo.Param(each, mutable=True, initialize=0)
    m.packs, m.on = pyo.Var(each, within=pyo.NonNegativeIntegers), pyo.Var(each, within=pyo.Binary)
    m.units, m.short = (pyo.Var(each, bounds=(0, None)) for _ in range(2))
    m.rows = pyo.ConstraintList()
    for p in each:
        m.rows.add(m.units[p] == int(pack[p]) * m.packs[p])
        m.rows.add(m.packs[p] >= int(least[p]) * m.on[p])
        m.rows.add(m.packs[p] <= 1000 * m.on[p])
        m.rows.add(m.units[p] + m.short[p] >= m.d[p])
    spent = pyo.sum_product(price.tolist(), m.units)
    m.budget = pyo.Constraint(expr=spent <= 0.8 * price @ mean)
    m.cost = pyo.Objective(
        expr=spent + 3 * pyo.sum_product(m.on) + pyo.sum_product((price * (1 + margin)).tolist(), m.short)
    )
    return bp.Problem(m, [m.packs, m.on, m.units], {"d": m.d}, "rest"), source


def published(name):
    """A program of SIPLIB or splib, from BPSP_DATA; or None. Row -1 of a random entry is a cost, column -1 a rhs."""
    if (path := public(f"programs/{name}.npz")) is None:
        return None
    t, m = dict(np.load(path)), pyo.ConcreteModel()
    m.xi = pyo.Param(range(t["xi"].shape[1]), mutable=True, initialize=0.0)
    m.x, m.y = pyo.Var(range(t["n1"])), pyo.Var(range(len(t["c"]) - t["n1"]))
    z, random = [*m.x.values(), *m.y.values()], dict(zip(map(tuple, t["where"].tolist()), m.xi.values()))
    for column, is_integer, *bounds in zip(z, t["integer"], t["lo"].tolist(), t["up"].tolist()):
        column.domain, column.bounds = pyo.Integers if is_integer else pyo.Reals, bounds
    lefts, m.rows = {}, pyo.ConstraintList()
    for i, j, value in zip(t["row"].tolist(), t["col"].tolist(), t["val"].tolist()):
        lefts.setdefault(i, []).append(random.get((i, j), value) * z[j])
    for i, terms in sorted(lefts.items()):
        left, right = sum(terms), random.get((i, -1), float(t["rhs"][i]))
        m.rows.add(left <= right if t["sense"][i] == "L" else left >= right if t["sense"][i] == "G" else left == right)
    m.cost = pyo.Objective(expr=sum(random.get((-1, j), cost) * z[j] for j, cost in enumerate(t["c"].tolist())))
    return bp.Problem(m, [m.x], {"xi": m.xi}, "rest"), bp.Scenarios({"xi": t["xi"]}, t["w"])
