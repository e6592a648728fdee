"""One product over time, in both languages, and the dynamic programs that give its exact cost.

In each period: order, receive, meet Poisson demand, and pay 1 for each unit left and `penalty` for each unit short.
"""

from dataclasses import dataclass

import numpy as np
from scipy import stats

import bpsp_opt as bp

MOST = 200  # units of demand in a period, or of stock, that the dynamic programs consider
OPENING = 5  # with lost sales: the stock now, and what is due in each later period of the lead time


@dataclass(frozen=True)
class Case:
    """With a `lead` time, sales are lost; without, they wait. With a gamma `prior`, the one rate is unknown."""

    means: tuple
    penalty: float
    capacity: int = MOST
    setup: float = 0
    lead: int = 0
    prior: tuple | None = None

    def posterior(self):
        model = bp.Model()
        if self.prior:
            rate = model.latent("rate", bp.Gamma(*self.prior)) * np.ones(len(self.means))
        else:
            rate = np.array(self.means, float)
        model.predict("demand", bp.Poisson(rate))
        return bp.fit(model)

    def in_cvxpy(self):
        import cvxpy as cp

        count = len(self.means)
        order, demand = cp.Variable(count, name="order", nonneg=True), cp.Parameter(count, name="demand")
        left, short = cp.Variable(count, name="left", nonneg=True), cp.Variable(count, name="short", nonneg=True)
        decide, cost = [order], cp.sum(left + self.penalty * short)
        if self.lead:
            arriving = cp.hstack([np.full(self.lead, OPENING), order[: -self.lead]])
            rows = [left - short == cp.hstack([0, left[:-1]]) + arriving - demand]
        else:
            rows = [left - short == cp.cumsum(order - demand), order <= self.capacity]
        if self.setup:
            decide.append(running := cp.Variable(count, name="running", boolean=True))
            rows, cost = [*rows, order <= MOST * running], cost + self.setup * cp.sum(running)
        program = cp.Problem(cp.Minimize(cost), rows)
        return bp.Problem(program, decide, {"demand": demand}, [left, short], time=[*decide, left, short, demand])

    def in_pyomo(self):
        import pyomo.environ as pyo

        m = pyo.ConcreteModel()
        m.weeks = pyo.RangeSet(len(self.means))
        m.demand = pyo.Param(m.weeks, mutable=True, initialize=0)
        m.order = pyo.Var(m.weeks, bounds=(0, self.capacity))
        m.left, m.short = (pyo.Var(m.weeks, within=pyo.NonNegativeReals) for _ in range(2))

        @m.Constraint(m.weeks)
        def balance(m, t):
            before = 0 if t == 1 else m.left[t - 1] - (0 if self.lead else m.short[t - 1])
            arriving = m.order[t - self.lead] if t > self.lead else OPENING
            return m.left[t] - m.short[t] == before + arriving - m.demand[t]

        decide, cost = [m.order], sum(m.left[t] + self.penalty * m.short[t] for t in m.weeks)
        if self.setup:
            m.running = pyo.Var(m.weeks, within=pyo.Binary)
            m.set_up = pyo.Constraint(m.weeks, rule=lambda m, t: m.order[t] <= MOST * m.running[t])
            decide, cost = [m.order, m.running], cost + self.setup * sum(m.running.values())
        m.cost = pyo.Objective(expr=cost)
        return bp.Problem(m, decide, {"demand": m.demand}, "rest", time=m.weeks)

    def exact(self):
        """The least expected cost after each first order, from 0 up."""
        return _learning(self) if self.prior else _lost_sales(self) if self.lead else _backorders(self)


def _period_cost(net, penalty):
    return np.maximum(net, 0) + penalty * np.maximum(-net, 0)


def _backorders(case):
    net, units = np.arange(-2 * MOST, 2 * MOST + 1), np.arange(MOST + 1)
    places, orders = np.arange(len(net))[:, None], units[: case.capacity + 1]
    later = np.zeros(len(net))
    for mean in reversed(case.means):
        by_level = (_period_cost(net, case.penalty) + later)[(places - units).clip(0)] @ stats.poisson.pmf(units, mean)
        by_order = by_level[(places + orders).clip(max=len(net) - 1)] + case.setup * (orders > 0)
        later = by_order.min(axis=1)
    return by_order[2 * MOST]


def _learning(case):
    """The state is the stock and the demand so far, given which the next demand is negative binomial."""
    (shape, rate), units = case.prior, np.arange(MOST // 2)
    net, seen = np.arange(-MOST // 2, MOST // 2), np.arange(2 * MOST)[:, None]
    later = np.zeros((len(seen), len(net)))
    for t in reversed(range(len(case.means))):
        chances = stats.nbinom.pmf(units, shape + seen, (rate + t) / (rate + t + 1))
        by_level = 0
        for d in units:
            after = later[(seen + d).clip(max=len(seen) - 1), (np.arange(len(net)) - d).clip(0)]
            by_level = by_level + chances[:, d, None] * (_period_cost(net - d, case.penalty) + after)
        later = np.minimum.accumulate(by_level[:, ::-1], axis=1)[:, ::-1]
    return by_level[0, MOST // 2 :]


def _lost_sales(case, most_stock=50, most_order=16):
    """The state is the stock, and what is due in each later period of the lead time."""
    stock, due, units = np.arange(most_stock), np.arange(most_order), np.arange(MOST)
    later = np.zeros((most_stock, *[most_order] * (case.lead - 1)))
    for mean in reversed(case.means):
        net, chances = stock[:, None] - units, stats.poisson.pmf(units, mean)
        to_left = np.array([np.bincount(row.clip(0), chances, most_stock) for row in net])
        by_order = np.tensordot(to_left, later[(stock[:, None] + due).clip(max=most_stock - 1)], 1)
        by_order = (by_order.T + _period_cost(net, case.penalty) @ chances).T
        later = by_order.min(axis=-1)
    return by_order[(OPENING,) * case.lead]


CASES = {
    "capacity": Case((10, 12, 16, 24, 30, 26, 14, 10), 9, capacity=22),
    "set-ups": Case((20, 40, 60, 40), 10, setup=100),
    "learning": Case((10,) * 6, 9, prior=(3, 0.3)),
    **{f"lead {lead}, penalty {p}": Case((5,) * 20, p, lead=lead) for p in (4, 19) for lead in (1, 2, 3, 4)},
}
