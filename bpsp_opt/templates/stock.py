"""The items of a replenishment, checked; and their stock, as it moves from one period to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.errors import DataError, check_type, listing, number_between
from bpsp_opt.tables import as_pandas, refuse_cells, to_floats

MAX_ITEMS, MAX_LEAD_TIME = 20_000, 100
DEFAULTS = {"lead_time": 0, "pack": 1, "minimum": 0, "price": 0, "order_cost": 0, "shelf_life": np.inf}
ROUNDING = 1e-9


@dataclass(frozen=True)
class Items:
    labels: pd.Index
    holding: Floats
    shortage: Floats
    lead_time: Floats
    pack: Floats
    minimum: Floats
    price: Floats
    order_cost: Floats
    shelf_life: Floats

    @classmethod
    def of(cls, table: Any, needs_prices: bool) -> "Items":
        table = as_pandas(table)
        check_type("`items`", table, pd.DataFrame, "a DataFrame with one row for each series")
        table = table.dropna(how="all").rename(
            columns=lambda name: "_".join(str(name).lower().replace("-", " ").split())
        )
        needed = ["holding", "shortage", *["price"] * needs_prices]
        if missing := [name for name in needed if name not in table]:
            raise DataError(f"`items` lacks the columns {listing(missing)}. It has {listing(table.columns, 20)}.")
        if not 0 < len(table) <= MAX_ITEMS:
            raise DataError(f"`items` has {len(table):,} rows. Give from 1 to {MAX_ITEMS:,}.")
        for repeated in (table.index[table.index.duplicated()], table.columns[table.columns.duplicated()]):
            if len(repeated):
                raise DataError(f"`items` has {listing(repeated.unique())} more than once. Keep one of each.")
        _refuse_near_misses(table.columns)
        columns = {name: _column(table, name, name in needed) for name in ("holding", "shortage", *DEFAULTS)}
        return cls(table.index, **columns)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def lot_unit(self) -> Floats:
        return np.where(self.pack > 0, self.pack, 1.0)

    @property
    def least_lot(self) -> Floats:
        return np.maximum(self.rounded_up(self.minimum), self.pack)

    def rounded_up(self, units: Floats) -> Floats:
        """To whole packs."""
        return np.where(self.pack > 0, np.ceil(units / self.lot_unit - ROUNDING) * self.pack, units)

    def places_in(self, labels: pd.Index | None, count: int, owner: str) -> Ints:
        """Where each item is among some other labels. Without labels they go by position."""
        if labels is None and count == len(self):
            return np.arange(count)
        if labels is None:
            raise DataError(f"There are {len(self)} items, and {owner} has {count} series with no labels. Label them.")
        if labels.has_duplicates:
            raise DataError(f"{listing(labels[labels.duplicated()])} appear twice in {owner}. Keep one of each.")
        places = labels.get_indexer(self.labels)
        if (places < 0).any():
            missing = self.labels[places < 0]
            is_retyped = set(map(str, missing)) <= set(map(str, labels))
            remedy = "They differ in type only: convert one side" if is_retyped else "Index both by the same series"
            raise DataError(f"The items {listing(missing)} are not in {owner}, which has {listing(labels)}. {remedy}.")
        return places

    def by_item(self, values: Any, owner: str) -> Floats:
        """A number, or one for each item."""
        values = pd.Series(values) if isinstance(values, Mapping) else as_pandas(values)
        numbers = to_floats(values, owner)
        if numbers.ndim > 1:
            raise DataError(f"{owner} must be a number, or a Series by series; not a table of shape {numbers.shape}.")
        if numbers.ndim:
            labels = values.index if isinstance(values, pd.Series) else None
            numbers = numbers[self.places_in(labels, len(numbers), owner)]
        numbers = np.broadcast_to(numbers, len(self))
        refuse_cells(~np.isfinite(numbers), numbers, owner, "every item needs a number.", (self.labels,))
        return numbers


def _refuse_near_misses(names: pd.Index) -> None:
    """Other columns are the user's own business. But one that was meant for us must not be ignored."""
    for wanted in (name for name in DEFAULTS if name not in names):
        stem = wanted.replace("_", "")
        if near := [
            name for name in names if name.replace("_", "").startswith(stem) or name in _SYNONYMS.get(wanted, ())
        ]:
            raise DataError(f"`items` has the column {near[0]!r}, but no {wanted!r}. Rename it, or drop it.")


_SYNONYMS = {"lead_time": ("lead",), "minimum": ("min", "moq", "min_order"), "order_cost": ("ordering_cost",)}


def _column(table: pd.DataFrame, name: str, is_needed: bool) -> Floats:
    owner = f"The column {name!r} of `items`"
    values = to_floats(table[name], owner) if name in table else np.full(len(table), np.nan)
    values = values if is_needed else np.where(np.isnan(values), DEFAULTS[name], values)

    def refuse(wrong: Any, rule: str) -> None:
        refuse_cells(wrong, values, owner, rule, (table.index,))

    refuse(~(values >= 0) | (np.isinf(values) & (name != "shelf_life")), "it needs a number that is not negative.")
    if name == "holding":
        refuse(values == 0, "holding must cost something, or no stock would be too much.")
    if name in ("lead_time", "shelf_life"):
        refuse(values != np.floor(values), "it counts whole periods of the history. Round it.")
    if name == "lead_time":
        refuse(values > MAX_LEAD_TIME, f"the limit is {MAX_LEAD_TIME} periods. Use longer periods.")
    if name == "shelf_life":
        refuse(values < 1, "it is at least 1, for the period of delivery. Leave it blank for goods that keep.")
    return values


def checked_budget(budget: Any) -> float | None:
    return None if budget is None else number_between("budget", budget, -ROUNDING, np.inf)


class Period(NamedTuple):
    """What one period brought, by item."""

    cost: Floats
    sold: Floats  # of its own demand, at once
    left: Floats
    is_sold_out: Any


@dataclass(frozen=True)
class Stock:
    """`by_age` is ages x items, the newest first. `owed` waits as backorders. `on_order` is periods x items."""

    items: Items
    by_age: Floats
    owed: Floats
    on_order: Floats
    backorders: bool

    @classmethod
    def of(cls, items: Items, on_hand: Any, on_order: Any, backorders: bool) -> "Stock":
        check_type("`backorders`", backorders, bool | np.bool_, "True or False")
        net = items.by_item(on_hand, "`on_hand`")
        refuse_cells(
            (net < 0) & (not backorders), net, "`on_hand`", "only backorders can be negative.", (items.labels,)
        )
        return cls(items, net.clip(0)[None], (-net).clip(0), _arrivals(items, on_order), bool(backorders))

    @property
    def on_hand(self) -> Floats:
        return self.by_age.sum(axis=0) - self.owed

    @property
    def position(self) -> Floats:
        return self.on_hand + self.on_order.sum(axis=0)

    def due(self, period: int, item: int) -> float:
        return float(self.on_order[period, item]) if period < len(self.on_order) else 0.0

    def after(self, order: Floats, demand: Floats) -> tuple["Stock", Period]:
        """Order, receive, meet demand from the oldest stock, and pay."""
        items, lead = self.items, self.items.lead_time.astype(int)
        on_order = np.pad(self.on_order, ((0, max(0, lead.max() + 1 - len(self.on_order))), (0, 0)))
        on_order[lead, np.arange(len(items))] += order
        by_age = np.vstack([self.by_age[0] + on_order[0], self.by_age[1:]])
        there, wanted = by_age.sum(axis=0), self.owed + demand
        left, short = np.maximum(there - wanted, 0), np.maximum(wanted - there, 0)
        by_age = np.diff(np.minimum(np.cumsum(by_age, axis=0), left), axis=0, prepend=0)
        expires = np.arange(1, len(by_age) + 1)[:, None] >= items.shelf_life
        waste = (by_age * expires).sum(axis=0)
        cost = items.holding * left + items.shortage * short + items.price * waste + items.order_cost * (order > 0)
        # Goods that keep have no age.
        kept = np.vstack(
            [np.where(np.isinf(items.shelf_life), left, 0), by_age * ~expires * np.isfinite(items.shelf_life)]
        )
        kept = kept[: 1 + np.flatnonzero(kept.any(axis=1)).max(initial=0)]
        period = Period(cost, np.maximum(demand - short, 0), left, left <= ROUNDING)
        return replace(self, by_age=kept, owed=short * self.backorders, on_order=on_order[1:]), period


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
