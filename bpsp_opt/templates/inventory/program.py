"""A replenishment as a Pyomo model."""

from typing import Any

import numpy as np
import pyomo.environ as pyo

from bpsp_opt.templates.inventory.leftovers import TANGENTS, Leftovers
from bpsp_opt.templates.inventory.stock import Stock


def model_of(stock: Stock, budget: float | None, periods: int) -> Any:
    """Items go by their places, since their labels may be anything."""
    items, m = stock.items, pyo.ConcreteModel("replenishment")
    m.periods, m.series = pyo.RangeSet(periods), pyo.RangeSet(0, len(items) - 1)
    m.demand = pyo.Param(m.periods, m.series, mutable=True, initialize=0)
    m.largest = pyo.Param(m.series, mutable=True, initialize=0)
    m.tangents = pyo.RangeSet(0, len(TANGENTS) - 1)
    m.slope, m.height = (pyo.Param(m.series, m.tangents, mutable=True, initialize=0) for _ in range(2))
    m.packs = pyo.Var(
        m.periods, m.series, within=lambda m, t, i: pyo.NonNegativeIntegers if items.pack[i] else pyo.NonNegativeReals
    )
    m.placed = pyo.Var(m.periods, m.series, within=pyo.Binary)
    m.stock, m.short, m.waste = (pyo.Var(m.periods, m.series, bounds=(0, None)) for _ in range(3))
    m.afterwards = pyo.Var(m.series)
    m.balance, m.life, m.least, m.most, m.worth, m.budget = (pyo.ConstraintList() for _ in range(6))
    m.cost = pyo.Objective(expr=pyo.quicksum(_add_item(m, stock, i) for i in m.series))
    for t in m.periods if budget is not None else ():
        costs = (items.price * items.lot_unit).tolist()
        spent = [costs[i] * m.packs[t, i] for i in m.series if costs[i] and not m.packs[t, i].fixed]
        if spent:
            m.budget.add(pyo.quicksum(spent) <= budget)
    return m


def _add_item(m: Any, stock: Stock, i: int) -> Any:
    """Its constraints. It returns the item's cost."""
    items, last, costs = stock.items, len(m.periods), [m.afterwards[i]]
    unit, lead, life = float(items.lot_unit[i]), int(items.lead_time[i]), items.shelf_life[i]
    holding, shortage, price = (float(column[i]) for column in (items.holding, items.shortage, items.price))
    is_lumpy = items.order_cost[i] > 0 or items.minimum[i] > items.pack[i]
    before: Any = float(stock.on_hand[i, 0])
    received: list[Any] = [float(units[i, 0]) for units in reversed(stock.received)]
    for t in m.periods:
        packs, placed, waste = m.packs[t, i], m.placed[t, i], m.waste[t, i]
        if t + lead > last:  # it would come too late to be looked at
            packs.fix(0)
        if is_lumpy and not packs.fixed:
            m.least.add(unit * packs >= float(items.least_lot[i]) * placed)
            m.most.add(unit * packs <= m.largest[i] * placed)
            costs.append(float(items.order_cost[i]) * placed)
        else:
            placed.fix(0)
        arriving = float(stock.due(t - 1)[i, 0]) + (unit * m.packs[t - lead, i] if t > lead else 0)
        received = [*received[:-1], received[-1] + arriving, 0]
        if any(not isinstance(old, float | int) or old for old in received[: -int(min(life, len(received)))]):
            # The oldest are sold first, so all that is kept must have come within its life.
            m.life.add(m.stock[t, i] <= pyo.quicksum(received[-int(life) :]))
            costs.append((holding + price) * waste)
        else:
            waste.fix(0)
        m.balance.add(m.stock[t, i] + waste - m.short[t, i] == before + arriving - m.demand[t, i])
        before = m.stock[t, i] - m.short[t, i] if stock.backorders else m.stock[t, i]
        costs += [holding * m.stock[t, i], shortage * m.short[t, i]]
    for k in m.tangents:
        m.worth.add(m.afterwards[i] >= m.height[i, k] + m.slope[i, k] * before)
    return pyo.quicksum(costs)


def set_leftovers(m: Any, leftovers: Leftovers) -> None:
    m.slope.store_values(dict(np.ndenumerate(leftovers.slopes)))
    m.height.store_values(dict(np.ndenumerate(leftovers.heights)))
    m.largest.store_values(dict(enumerate(leftovers.largest_order)))
