"""What the stock that is left at the end of a look-ahead is worth.

In steady trade an item has a usual lot, and a cost per period for holding and ordering it. Stock s lasts s / rate
periods. It spares that cost for as long, and needs holding x s^2 / (2 rate) of its own.
"""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.templates.inventory.stock import Stock

TANGENTS = np.array([0.01, 0.4, 0.75, 1.0, 1.3, 2.0, 4.0])  # to that cost, in usual lots
LEAST_RATE = 1e-3  # of a pack a period
LARGEST_ORDER = 1000  # times a lot, or all the demand that is looked at: the big M of an order


@dataclass(frozen=True)
class Leftovers:
    """By item. The cost is the highest of some lines, whose `slopes` and `heights` are items x lines."""

    rate: Floats
    lot: Floats
    slopes: Floats
    heights: Floats
    largest_order: Floats

    @classmethod
    def of(cls, stock: Stock, demand: Floats, weights: Floats) -> Leftovers:
        """`demand` is scenarios x periods x items."""
        items = stock.items
        rate = np.maximum(weights @ demand.mean(axis=1), LEAST_RATE * items.lot_unit)
        economic = np.sqrt(2 * items.order_cost * rate / items.holding)
        lot = np.maximum(np.minimum(economic, rate * items.shelf_life), np.maximum(items.least_lot, rate))
        spared = items.holding * (lot - rate) / 2 + items.order_cost * rate / lot * (lot > rate)
        if not stock.backorders:  # or else the item is not worth stocking
            spared = np.minimum(spared, items.shortage * rate)
        beyond = TANGENTS[:, None] * lot  # half a period's demand, for which nothing more is held
        slopes = (items.holding * beyond - spared) / rate
        costs = (items.holding * beyond**2 / 2 - spared * (beyond + rate / 2)) / rate
        needed = np.maximum(lot, demand.sum(axis=1).max(axis=0) + np.maximum(-stock.on_hand[:, 0], 0))
        return cls(rate, lot, slopes.T, (costs - slopes * (beyond + rate / 2)).T, LARGEST_ORDER * needed)

    def cost(self, on_hand: Floats) -> Floats:
        """By item and path."""
        cost = self.heights[:, :1] + self.slopes[:, :1] * on_hand
        for line in range(1, len(TANGENTS)):
            np.maximum(cost, self.heights[:, line, None] + self.slopes[:, line, None] * on_hand, out=cost)
        return cost
