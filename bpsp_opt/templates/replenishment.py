"""`replenishment`: a ready-made problem over time, from a table of items to a table of orders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bpsp_opt.arrays import Floats, Ints, Shape
from bpsp_opt.errors import DataError, whole_number
from bpsp_opt.program.inputs import Binding
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.pyomo.reader import PyomoReading
from bpsp_opt.program.reading import Reading
from bpsp_opt.program.timing import Timing
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import Labels
from bpsp_opt.templates.stock import MAX_LEAD_TIME, Items, Stock, checked_budget

DEMAND = "demand_by_period"
COVER = 4  # periods looked at beyond the longest lead time; what is left then is valued
RATE_SCENARIOS = 256
TANGENTS = np.array([0.0, 0.4, 0.75, 1.0, 1.3, 2.0, 4.0])  # of the worth of what is left, in usual lots
LARGEST_LOT = 100  # times a lot or the demand that is looked at: the big M of an order


def replenishment(
    items: pd.DataFrame,
    on_hand: Any = 0,
    on_order: Any = None,
    budget: Any = None,
    backorders: bool = False,
    periods: int | None = None,
) -> "Replenishment":
    """What to order now, for many items, allowing for the orders that will follow.

    In each period you order, receive, meet demand, and pay for what is left and what was short. Solve the problem
    under `bp.demand_model(history, horizon=problem.periods)`, and `result.decision["order"]` has the units to order.

    Parameters
    ----------
    items
        A table by series. `holding` and `shortage` are costs per unit and period. These columns are optional, and a
        blank cell takes the default: `lead_time` in periods (0 arrives at once); `pack`, the units that come together
        (1, or 0 for any amount); `minimum`, the fewest units in an order; `order_cost`, for each order of that item;
        `shelf_life`, the periods in which a delivery can be sold; and `price`, which `budget` counts and which is
        lost on a unit that expires.
    on_hand
        The stock now: a number, or a Series by series. It is taken to be fresh. With `backorders` it may be negative.
    on_order
        Periods x series: what arrives at the start of this period, of the next, and so on.
    budget
        The most to spend on orders in each period.
    backorders
        Whether unmet demand waits for later stock. By default it is lost.
    periods
        How far to look ahead. By default it is the longest lead time and four more. The stock that is left at the
        end is valued by the holding that it still needs and the orders that it saves.

    Returns
    -------
    Problem
        Its `periods` is the horizon to forecast. `result.simulate()` gives "order", "stock", "short" and "waste", as
        scenarios x periods x series.

    Examples
    --------
    >>> items = pd.DataFrame({"holding": 1, "shortage": 9, "lead_time": [0, 1], "pack": [6, 1]}, ["tea", "milk"])
    >>> problem = bp.replenishment(items, on_hand=pd.Series({"tea": 2, "milk": 5}))
    >>> demand = np.full((1, problem.periods, 2), 4)
    >>> steady = bp.Scenarios({"demand_by_period": demand}, labels={"demand_by_period": (None, items.index)})
    >>> bp.solve(problem, steady).decision["order"].to_dict()
    {'tea': 6.0, 'milk': 3.0}
    """
    table = Items.of(items, needs_prices=budget is not None)
    stock = Stock.of(table, on_hand, on_order, backorders)
    fewest = int(table.lead_time.max()) + 1
    periods = fewest - 1 + COVER if periods is None else whole_number("periods", periods, fewest, 2 * MAX_LEAD_TIME)
    return Replenishment(stock, checked_budget(budget), periods)


class Replenishment(Problem):
    """A Pyomo model with `time`. What it needs to know of the demand's size, it takes from each source."""

    def __init__(self, stock: Stock, budget: float | None, periods: int) -> None:
        self.stock, self.items, self.budget, self.periods = stock, stock.items, budget, periods
        m = _model(stock, budget, periods)
        super().__init__(m, [m.packs, m.placed], {DEMAND: m.demand}, "rest", time=m.periods)

    def read_for(self, source: Scenarios | Callable[[int], Scenarios]) -> Reading:
        return _Reading(self, source if isinstance(source, Scenarios) else source(RATE_SCENARIOS))


class _Reading(PyomoReading):
    """It shows orders in units, and by series."""

    def __init__(self, problem: Replenishment, scenarios: Scenarios) -> None:
        self._items, m = problem.items, problem.program
        binding = _ByItem(DEMAND, "the replenishment", (-np.inf, np.inf), False, self._items, problem.periods)
        demand = scenarios[DEMAND]
        places = binding.positions(demand.shape[1:], scenarios.labels[DEMAND]).reshape(problem.periods, -1)
        _fit_to_demand(m, problem.stock, demand.reshape(len(demand), -1, order="F")[:, places], scenarios.weights)
        super().__init__(m, problem.decide, None, problem.uncertain)
        self.inputs = replace(self.inputs, bindings=[binding])

    def decision(self, x: Floats) -> dict[str, Any]:
        now = x[self.variables[0].columns[: len(self._items)]] * self._items.lot_unit
        return {"order": pd.Series(now + 0.0, self._items.labels, name="order")}

    def timing(self, time: Any) -> Timing:
        found = super().timing(time)
        spreads = {"order": replace(found.variables["packs"], scale=self._items.lot_unit)}
        spreads |= {name: found.variables[name] for name in ("stock", "short", "waste")}
        return replace(
            found, variables={name: replace(own, series=self._items.labels) for name, own in spreads.items()}
        )


@dataclass(frozen=True)
class _ByItem(Binding):
    """The first periods of a forecast, for the items."""

    items: Items
    periods: int

    def positions(self, shape: Shape, labels: Labels) -> Ints:
        if len(shape) != 2 or shape[0] < self.periods:
            raise DataError(
                f"{DEMAND!r} has shape {shape}, but these items need {self.periods} periods x series. Forecast with "
                "bp.demand_model(history, horizon=problem.periods)."
            )
        places = self.items.places_in(labels[1], shape[1], "the forecast")
        return (np.arange(self.periods)[:, None] + shape[0] * places).ravel()


def _model(stock: Stock, budget: float | None, periods: int) -> Any:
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
    before: Any = float(stock.on_hand[i])
    received: list[Any] = stock.by_age[::-1, i].tolist()  # oldest first; the stock is the newest of what came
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
        arriving = stock.due(t - 1, i) + (unit * m.packs[t - lead, i] if t > lead else 0)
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


def _fit_to_demand(m: Any, stock: Stock, demand: Floats, weights: Floats) -> None:
    """The largest order, and what the stock that is left at the end is worth.

    In steady trade an item has a usual lot, and a cost per period for holding and ordering it. Stock s lasts s / rate
    periods. It spares that cost for as long, and needs holding x s^2 / (2 rate) of its own.
    """
    items = stock.items
    rate = np.maximum(weights @ demand.mean(axis=1), 1e-3 * items.lot_unit)
    economic = np.sqrt(2 * items.order_cost * rate / items.holding)
    lot = np.maximum(np.minimum(economic, rate * items.shelf_life), np.maximum(items.least_lot, rate))
    spared = items.holding * (lot - rate) / 2 + items.order_cost * rate / lot * (lot > rate)
    spared = spared if stock.backorders else np.minimum(spared, items.shortage * rate)  # or it is not worth stocking
    left = rate[:, None] / 2 + TANGENTS * lot[:, None]
    slopes = (items.holding[:, None] * (left - rate[:, None] / 2) - spared[:, None]) / rate[:, None]
    costs = (items.holding[:, None] * (left - rate[:, None] / 2) ** 2 / 2 - spared[:, None] * left) / rate[:, None]
    m.slope.store_values(dict(np.ndenumerate(slopes)))
    m.height.store_values(dict(np.ndenumerate(costs - slopes * left)))
    needed = np.maximum(lot, demand.sum(axis=1).max(axis=0) + np.maximum(-stock.on_hand, 0))
    m.largest.store_values(dict(enumerate(LARGEST_LOT * needed)))
