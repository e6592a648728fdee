"""The policy of a replenishment: a tuned reorder rule for later periods, and the best order now given that rule.

Cuts need many trials for each period of a lead time. But an item has one decision a period and no choice in its
recourse, so any order can simply be tried on all the sampled paths. This is a rollout (Bertsekas, Tsitsiklis and Wu,
1997): repeated each period, it does at least as well as the rule. A budget is priced while the items are tuned apart.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, quietly
from bpsp_opt.templates.inventory.leftovers import Leftovers
from bpsp_opt.templates.inventory.stock import Period, Stock

# Tried around the newsvendor's safety stock, in sd; the last stocks nothing. Ties go to the first.
SAFETIES = np.array([0, -0.3, 0.3, -0.6, 0.7, -1.0, 1.3, -1.5, -2.2, -1e9])
LOTS = np.array([1, 0.6, 1.5, 0])  # tried for the units added to an order, as shares of the economic lot's
SHARES = np.linspace(0, 1, 8) ** 1.3  # of the largest likely order, which are tried first
REACH = 3  # sd above the rule's level, to which that order would bring the stock
REFINEMENTS = 4  # of the order, each by two tries at half the distance
HALVINGS = 50  # in the search for a price
ROUNDING = 1e-9


class Outlook(NamedTuple):
    """For one period, by item: the demand until its order's period is over, given the demand since the start."""

    mean: Floats
    slope: Floats
    so_far: Floats  # the mean of the latter
    sd: Floats

    def level(self, safety: Floats, so_far: Floats) -> Floats:
        mean = np.maximum(self.mean + self.slope * (so_far - self.so_far), 0)
        return mean + safety * self.sd * np.sqrt(mean / np.maximum(self.mean, ROUNDING))


class Rollout:
    """`demand` is periods x items x paths. The rule orders up to `safety` sd above the outlook, and `extra` more."""

    def __init__(
        self, stock: Stock, budget: float | None, leftovers: Leftovers, demand: Floats, weights: Floats
    ) -> None:
        self.stock, self.items, self.budget, self.leftovers = stock, stock.items, budget, leftovers
        self.outlooks = [self._outlook(demand, weights, t) for t in range(len(demand))]
        self._demand, self._weights = demand, weights
        items = self.items
        self.safety = ndtri(np.clip(items.shortage / (items.shortage + items.holding), 0.01, 1 - 1e-9))
        self.extra = (leftovers.lot - leftovers.rate) * (items.order_cost > 0)
        self._price = 0.0  # of the budget in later periods
        self._tune()
        self.now = self._best_order()
        del self._demand, self._weights

    @quietly
    def _outlook(self, demand: Floats, weights: Floats, t: int) -> Outlook:
        is_covered = np.arange(len(demand) - t)[:, None] <= self.items.lead_time
        ahead, so_far = np.einsum("ti,tis->is", 1.0 * is_covered, demand[t:]), demand[:t].sum(axis=0)
        means = [(each @ weights)[:, None] for each in (ahead, so_far)]
        ahead, so_far = ahead - means[0], so_far - means[1]
        spread = so_far**2 @ weights
        slope = np.where(spread > ROUNDING * means[1][:, 0] ** 2, (ahead * so_far) @ weights / spread, 0)[:, None]
        return Outlook(means[0], slope, means[1], np.sqrt((ahead - slope * so_far) ** 2 @ weights)[:, None])

    def _periods(
        self, demand: Floats, now: Floats | None, safety: Floats, extra: Floats, budget: float | None = None
    ) -> Iterator[tuple[Floats, Period, Stock]]:
        items, stock, so_far = self.items, self.stock, np.zeros((len(self.items), 1))
        for t, (outlook, wanted) in enumerate(zip(self.outlooks, demand)):
            if t or now is None:
                need = outlook.level(safety[:, None], so_far) - stock.position
                is_wanted = (need > ROUNDING) & (t + items.lead_time < len(demand))[:, None]
                order = items.rounded_up(np.maximum(need + extra[:, None], items.minimum[:, None]).T).T * is_wanted
                order = order if budget is None else self._rationed(order, need / (outlook.sd + ROUNDING), budget)
            else:
                order = now[:, None]
            stock, period = stock.after(order, wanted)
            so_far = so_far + wanted
            yield order, period, stock

    def _rationed(self, order: Floats, urgency: Floats, budget: float) -> Floats:
        """The most urgent items come first, and one gets what is left of the budget."""
        items, spent = self.items, order * self.items.price[:, None]
        if not (over := np.flatnonzero(spent.sum(axis=0) > budget)).size:
            return order
        ranking = np.argsort(-urgency[:, over], axis=0, kind="stable")
        left = np.empty(ranking.shape)
        ranked = np.take_along_axis(spent[:, over], ranking, axis=0)
        np.put_along_axis(left, ranking, budget - np.cumsum(ranked, axis=0) + ranked, axis=0)
        order[:, over] = np.minimum(order[:, over], items.affordable(left.T).T)
        return order

    def _tried(self, now: Floats | None, safety: Floats, extra: Floats) -> tuple[Floats, Floats]:
        """Each item's expected cost, and what it spends in each period."""
        clock.check()
        weights, cost, spent = self._weights, np.zeros(len(self.items)), []
        for order, period, stock in self._periods(self._demand, now, safety, extra):  # noqa: B007
            cost += period.cost @ weights
            spent.append(self.items.price * (order @ weights if order.shape[1] > 1 else order[:, 0]))
        return cost + self.leftovers.cost(stock.on_hand) @ weights, np.array(spent)

    def _tune(self) -> None:
        """The lot, and then the safety stock, at the least price at which the orders keep pace with the budget."""
        every = np.arange(len(self.items))
        if self.extra.any():
            by_lot = [self._tried(None, self.safety, share * self.extra)[0] for share in LOTS]
            self.extra = self.extra * LOTS[np.argmin(by_lot, axis=0)]
        costs, spent = map(np.array, zip(*(self._tried(None, self.safety + step, self.extra) for step in SAFETIES)))

        def chosen(price: float) -> Ints:
            return (costs + price * spent.sum(axis=1)).argmin(axis=0)

        if (budget := self.budget) is not None:
            allowed = budget * np.arange(1, spent.shape[1] + 1)
            self._price = self._least_price(
                lambda p: (spent[chosen(p), :, every].sum(axis=0).cumsum() <= allowed).all()
            )
        self.safety = self.safety + SAFETIES[chosen(self._price)]

    def _least_price(self, fits: Callable[[float], object]) -> float:
        """Per unit of money. At the highest that is tried, no order is worth its price."""
        items, low = self.items, 0.0
        if fits(low):
            return low
        worth = (
            items.shortage * len(self.outlooks)
            + (items.holding + items.order_cost) * self.leftovers.lot / self.leftovers.rate
        )
        high = 2 * float(np.max(worth[items.price > 0] / items.price[items.price > 0]))
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            low, high = (low, middle) if fits(middle) else (middle, high)
        return high

    def _best_order(self) -> Floats:
        """Orders are tried on a coarse grid, and then ever nearer to each item's best."""
        items, first = self.items, self.outlooks[0]
        level = first.level(self.safety.clip(0)[:, None] + REACH, first.so_far) - self.stock.position
        top = np.maximum(level[:, 0], 0) + 2 * self.leftovers.lot
        orders, costs = np.zeros((2, 0, len(items)))

        def try_also(*more: Floats) -> None:
            nonlocal orders, costs
            for order in more:
                if not (order == orders).any(axis=0).all():
                    cost, spent = self._tried(order, self.safety, self.extra)
                    orders, costs = (
                        np.vstack([orders, order]),
                        np.vstack([costs, cost + self._price * spent[1:].sum(axis=0)]),
                    )

        try_also(*(items.allowed(share * top) for share in SHARES), items.least_lot)
        for refinement in range(REFINEMENTS + 1):
            best = self._within_budget(orders, costs)
            below = np.where(orders < best, orders, 0).max(axis=0)
            above = np.where(orders > best, orders, 2 * best + items.lot_unit).min(axis=0)
            if refinement < REFINEMENTS:
                try_also(items.allowed((best + below) / 2), items.allowed((best + above) / 2))
        if self.budget is None:
            return best
        try_also(
            np.minimum(items.affordable(self.budget - items.price @ best + items.price * best), orders.max(axis=0))
        )
        return self._within_budget(orders, costs)

    def _within_budget(self, orders: Floats, costs: Floats) -> Floats:
        """The best of each item's tried orders, at a price that clears the budget. The rest goes to the best uses."""
        every, budget = np.arange(len(self.items)), self.budget
        costs = costs + ROUNDING * self.items.holding * orders  # a tie goes to the smaller order
        if budget is None:
            return orders[costs.argmin(axis=0), every]
        spent = orders * self.items.price
        price = self._least_price(lambda p: spent[(costs + p * spent).argmin(axis=0), every].sum() <= budget)
        chosen = (costs + price * spent).argmin(axis=0)
        chosen = chosen if spent[chosen, every].sum() <= budget else spent.argmin(axis=0)
        for _ in every:
            left, gains = budget - spent[chosen, every].sum(), costs[chosen, every] - costs
            gains[spent - spent[chosen, every] > left + ROUNDING * budget] = 0
            if gains.max() <= 0:
                break
            tried, item = np.unravel_index(gains.argmax(), gains.shape)
            chosen[item] = tried
        return orders[chosen, every]

    def run(self, demand: Floats) -> dict[str, Floats]:
        """The program's variables on these paths, with the budget kept on each."""
        orders, periods, stocks = zip(*self._periods(demand, self.now, self.safety, self.extra, self.budget))

        def stacked(parts: tuple[Floats, ...]) -> Floats:
            return np.array([np.broadcast_to(part, demand.shape[1:]) for part in parts])

        units, (stock, short, waste, _) = stacked(orders), map(stacked, zip(*periods))
        packs = units / self.items.lot_unit[:, None]
        return {
            "packs": np.where(self.items.pack[:, None] > 0, np.rint(packs), packs),
            "placed": 1.0 * (units > 0),
            "stock": stock,
            "short": short,
            "waste": waste,
            "afterwards": self.leftovers.cost(stocks[-1].on_hand),
        }
