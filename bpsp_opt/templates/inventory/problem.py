"""`replenishment`: a ready-made problem over time, from a table of items to a table of orders."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints, Shape
from bpsp_opt.errors import DataError, whole_number
from bpsp_opt.program.inputs import Binding
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.pyomo.reader import PyomoReading
from bpsp_opt.program.reading import Reading
from bpsp_opt.program.timing import Timing
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import Labels
from bpsp_opt.templates.inventory.items import MAX_LEAD_TIME, Items, checked_budget
from bpsp_opt.templates.inventory.leftovers import Leftovers
from bpsp_opt.templates.inventory.program import model_of, set_leftovers
from bpsp_opt.templates.inventory.rollout import Rollout
from bpsp_opt.templates.inventory.stock import Stock

DEMAND = "demand_by_period"
COVER = 4  # periods looked at beyond the longest lead time; what is left then is valued
RATE_SCENARIOS = 256


def replenishment(
    items: pd.DataFrame,
    on_hand: Any = 0,
    on_order: Any = None,
    budget: Any = None,
    backorders: bool = False,
    periods: int | None = None,
) -> Replenishment:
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
        m = model_of(stock, budget, periods)
        super().__init__(m, [m.packs, m.placed], {DEMAND: m.demand}, "rest", time=m.periods)

    def read_for(self, source: Scenarios | Callable[[int], Scenarios]) -> Reading:
        return _Reading(self, source if isinstance(source, Scenarios) else source(RATE_SCENARIOS))


class _Reading(PyomoReading):
    """It shows orders in units, and by series. Its own policy needs no cuts, whatever the lead times."""

    own_algorithm = "rollout"

    def __init__(self, problem: Replenishment, scenarios: Scenarios) -> None:
        self._items, m = problem.items, problem.program
        binding = _ByItem(DEMAND, "the replenishment", (-np.inf, np.inf), False, self._items, problem.periods)
        demand = scenarios[DEMAND]
        places = binding.positions(demand.shape[1:], scenarios.labels[DEMAND]).reshape(problem.periods, -1)
        demand = demand.reshape(len(demand), -1, order="F")[:, places]
        self._problem, self._leftovers = problem, Leftovers.of(problem.stock, demand, scenarios.weights)
        set_leftovers(m, self._leftovers)
        super().__init__(m, problem.decide, None, problem.uncertain)
        self.inputs = replace(self.inputs, bindings=[binding])

    def decision(self, x: Floats) -> dict[str, Any]:
        now = x[self.variables[0].columns[: len(self._items)]] * self._items.lot_unit
        return {"order": pd.Series(now + 0.0, self._items.labels, name="order")}

    def timing(self, time: Any) -> Timing:
        found = super().timing(time)
        self._spreads = found.variables
        shown = {"order": replace(found.variables["packs"], scale=self._items.lot_unit)}
        shown |= {name: found.variables[name] for name in ("stock", "short", "waste")}
        return replace(found, variables={name: replace(own, series=self._items.labels) for name, own in shown.items()})

    def own_policy(self, features: Floats, weights: Floats) -> Callable[[Floats], Floats]:
        problem, shape = self._problem, (self._problem.periods, len(self._items), -1)
        rollout = Rollout(problem.stock, problem.budget, self._leftovers, features.reshape(shape), weights)

        def columns(features: Floats) -> Floats:
            z = np.zeros((self.form.shape[1], features.shape[1]))
            for name, values in rollout.run(features.reshape(shape)).items():
                own = self._spreads[name].columns
                z[own[own >= 0]] = values[own >= 0]
            return np.where(self.form.upper[:, None] > 0, z, 0)

        return columns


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
