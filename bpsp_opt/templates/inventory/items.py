"""The table of items of a replenishment, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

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
    def of(cls, table: Any, needs_prices: bool) -> Items:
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

    def allowed(self, units: Floats) -> Floats:
        """The nearest order that packs and minimums allow."""
        packed = np.where(self.pack > 0, np.rint(units / self.lot_unit) * self.pack, units)
        return np.where(2 * units < self.least_lot, 0, np.maximum(packed, self.least_lot))

    def affordable(self, money: Floats) -> Floats:
        """The largest order that each item could have for that much."""
        units = np.where(self.price > 0, money / np.where(self.price > 0, self.price, 1), np.inf)
        units = np.where(self.pack > 0, np.floor(units / self.lot_unit + ROUNDING) * self.lot_unit, units)
        return np.where(units >= self.least_lot, units, 0)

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
