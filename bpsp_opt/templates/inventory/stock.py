"""The stock of a replenishment, as it moves from one period to the next."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import DataError, check_type, listing
from bpsp_opt.tables import as_pandas, refuse_cells, to_floats
from bpsp_opt.templates.inventory.items import Items


class Period(NamedTuple):
    """What one period leaves, by item and path."""

    stock: Floats
    short: Floats
    waste: Floats
    cost: Floats


@dataclass(frozen=True)
class Stock:
    """Each array has items and then paths on its last axes, or a single column where all paths agree.

    `on_hand` is net of backorders. `received` has the deliveries that may still be there, the newest first; that one is
    as fresh as this period's. `on_order` has what arrives in this period, the next, and so on.
    """

    items: Items
    on_hand: Floats
    received: tuple[Floats, ...]
    on_order: tuple[Floats, ...]
    backorders: bool

    @classmethod
    def of(cls, items: Items, on_hand: Any, on_order: Any, backorders: bool) -> Stock:
        check_type("`backorders`", backorders, bool | np.bool_, "True or False")
        net = items.by_item(on_hand, "`on_hand`")
        refuse_cells(
            (net < 0) & (not backorders), net, "`on_hand`", "only backorders can be negative.", (items.labels,)
        )
        arrivals = tuple(_arrivals(items, on_order)[:, :, None])
        return cls(items, net[:, None], (net.clip(0)[:, None],), arrivals, bool(backorders))

    @property
    def position(self) -> Floats:
        return sum(self.on_order, self.on_hand)

    def due(self, period: int) -> Floats:
        return self.on_order[period] if period < len(self.on_order) else np.zeros((len(self.items), 1))

    def after(self, order: Floats, demand: Floats) -> tuple[Stock, Period]:
        """Order, receive, meet demand from the oldest stock, and pay."""
        items, lead = self.items, self.items.lead_time[:, None]
        on_order = [self.due(t) for t in range(max(len(self.on_order), int(lead.max()) + 1))]
        for t in np.unique(lead).astype(int).tolist():
            on_order[t] = on_order[t] + order * (lead == t)
        net = self.on_hand + on_order[0] - demand
        left = kept = np.maximum(net, 0)
        short = left - net
        cost = items.holding[:, None] * left + items.shortage[:, None] * short
        if items.order_cost.any():
            cost += items.order_cost[:, None] * (order > 0)
        received, waste = self.received, np.zeros((len(items), 1))
        if (perishes := np.isfinite(life := items.shelf_life[:, None])).any():
            # The oldest are sold first, so all that is kept must have come within its life.
            received = (0 * waste, received[0] + on_order[0], *received[1:])[: int(life[perishes].max())]
            young = [units * (age < life) for age, units in enumerate(received)]
            fresh = sum(reversed(young), np.where(perishes, 0, np.inf))
            kept = np.minimum(left, fresh)
            waste = left - kept
            cost += items.price[:, None] * waste
        on_hand = kept - short if self.backorders else kept
        later = replace(self, on_hand=on_hand, received=received, on_order=tuple(on_order[1:]))
        return later, Period(kept, short, waste, cost)


def _arrivals(items: Items, on_order: Any) -> Floats:
    """An item that the table lacks, or a blank cell, has nothing on order."""
    if on_order is None:
        return np.zeros((0, len(items)))
    table = as_pandas(on_order)
    if isinstance(table, pd.DataFrame):
        if (
            len(unknown := table.columns[~table.columns.isin(items.labels)])
            and not table.columns.isin(items.labels).any()
        ):
            raise DataError(
                f"`on_order` has the columns {listing(unknown)}, which are no items. Give periods x series."
            )
        if table.columns.has_duplicates:
            raise DataError(f"`on_order` has {listing(table.columns[table.columns.duplicated()])} twice. Add them up.")
        table = _in_period_order(table).reindex(columns=items.labels)
    units = to_floats(table, "`on_order`")
    if units.ndim != 2 or units.shape[1] != len(items):
        raise DataError(f"`on_order` has shape {units.shape}. Give a table of periods x series, from this period on.")
    units = np.where(np.isnan(units), 0, units)
    refuse_cells(~np.isfinite(units) | (units < 0), units, "`on_order`", "it counts units.", (None, items.labels))
    return units


def _in_period_order(table: pd.DataFrame) -> pd.DataFrame:
    """Rows are consecutive periods. Numbers or dates that skip some would shift the later deliveries."""
    if not (pd.api.types.is_numeric_dtype(table.index) or isinstance(table.index, pd.DatetimeIndex | pd.PeriodIndex)):
        return table
    table = table.sort_index()
    index = table.index.to_timestamp() if isinstance(table.index, pd.PeriodIndex) else table.index
    steps = np.diff(index.to_numpy()).astype(float)
    is_numbered = pd.api.types.is_numeric_dtype(index)
    if len(steps) and (steps.min() == 0 or steps.max() > (1 if is_numbered else 1.5 * steps.min())):
        raise DataError(f"The rows of `on_order`, {listing(table.index)}, skip or repeat periods. Give one for each.")
    return table
