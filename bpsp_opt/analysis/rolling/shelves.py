"""The world of a replenishment, and the order-up-to rule that it is compared with."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bpsp_opt.analysis.baselines import smoothed
from bpsp_opt.analysis.rolling.loop import Met, Rule, World
from bpsp_opt.arrays import Floats
from bpsp_opt.errors import InfeasibleError, ModelError, listing
from bpsp_opt.methods.result import Result
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.templates.replenishment import Replenishment
from bpsp_opt.templates.stock import Items, Stock

ROUNDING = 1e-6


class Shelves(World):
    sign, baselines = 1.0, ()

    def __init__(self, problem: Replenishment, carry: Any, sold: Any) -> None:
        if carry is not None or not isinstance(sold, bool):
            raise ModelError(
                "A replenishment carries its own stock. Leave `carry` out, and give `sold` as True or False."
            )
        if sold and problem.stock.backorders:
            raise ModelError("With backorders all demand is seen, so `sold` does not apply. Leave it out.")
        self.items, self.budget, self.start = problem.items, problem.budget, problem.stock
        self.periods, self.memory, self.hides_lost_sales = problem.periods, int(problem.items.lead_time.max()) + 1, sold

    def rules(self, season: int) -> dict[str, Rule]:
        return {"order-up-to": partial(order_up_to, self.items, self.budget, season)}

    def problem_in(self, state: Stock) -> Replenishment:
        return Replenishment(state, self.budget, self.periods)

    def shown(self, state: Stock) -> dict[str, Any]:
        labels = self.items.labels
        return {"on_hand": pd.Series(state.on_hand, labels), "on_order": pd.DataFrame(state.on_order, columns=labels)}

    def meet(self, state: Stock, decision: Result | Any, demand: pd.Series, path: Callable[[float], Scenarios]) -> Met:
        items, decision = self.items, decision.decision if isinstance(decision, Result) else decision
        is_named = isinstance(decision, Mapping) and list(decision) == ["order"]
        order = self._allowed(items.by_item(decision["order"] if is_named else decision, "the order of a policy"))
        state, period = state.after(order, items.by_item(demand, "the history"))
        order, *others = (
            pd.Series(each, items.labels) for each in (order, period.sold, period.is_sold_out, period.left)
        )
        return Met(state, {"order": order}, float(period.cost.sum()), *others)

    def _allowed(self, order: Floats) -> Floats:
        items = self.items
        is_odd = np.abs(items.rounded_up(order - ROUNDING * items.pack) - order) > ROUNDING
        if (wrong := is_odd | (order < -ROUNDING) | ((order > ROUNDING) & (order < items.minimum - ROUNDING))).any():
            raise InfeasibleError(f"The orders for {listing(items.labels[wrong])} break their packs or minimums.")
        if self.budget is not None and order @ items.price > self.budget * (1 + ROUNDING):
            raise InfeasibleError(f"The order costs {order @ items.price:g}, and the budget is {self.budget:g}.")
        return np.where(order > ROUNDING, order, 0.0)


def order_up_to(items: Items, budget: float | None, season: int, past: pd.DataFrame, state: dict[str, Any]) -> Floats:
    """The textbook rule: a smoothed forecast over the lead time and one period more, plus a normal safety stock.

    With an order cost it waits until it falls short of that, and then adds an economic lot.
    """
    lead, own = items.lead_time.astype(int), items.places_in(past.columns, past.shape[1], "the history")
    forecast, sd = smoothed(past.to_numpy()[:, own], lead.max() + 1, season)
    safety = ndtri(np.clip(items.shortage / (items.shortage + items.holding), 1e-6, 1 - 1e-6)) * sd * np.sqrt(lead + 1)
    target = forecast.cumsum(axis=0)[lead, np.arange(len(items))] + safety
    position = (state["on_hand"] + state["on_order"].sum()).to_numpy()
    rate = forecast.mean(axis=0)
    lot = np.minimum(np.sqrt(2 * items.order_cost * rate / items.holding), rate * items.shelf_life.clip(max=1e9))
    return within_limits(
        items, budget, target - position, (lot - rate).clip(0), position / np.maximum(target, ROUNDING)
    )


def within_limits(items: Items, budget: float | None, need: Floats, extra: Floats | float, cover: Floats) -> Floats:
    """Orders for what is needed, in packs. Where the budget is short, the items with the least `cover` come first."""
    order = np.where(need > 0, items.rounded_up(np.maximum(need + extra, items.minimum)), 0)
    left = np.inf if budget is None else budget
    for i in np.argsort(cover, kind="stable") if order @ items.price > left else ():
        most = left / items.price[i] if items.price[i] else np.inf
        most = np.floor(most / items.pack[i]) * items.pack[i] if items.pack[i] else most
        order[i] = min(order[i], most) if most >= items.minimum[i] else 0
        left -= order[i] * items.price[i]
    return order
