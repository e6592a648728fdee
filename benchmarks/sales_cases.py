"""The public sales tables, and the histories and origins on which forecasters are judged."""

from dataclasses import dataclass, field
from functools import cache

import numpy as np
import pandas as pd

from benchmarks.jobs import public

HORIZON = 4
SHORTAGES = np.array([4.0, 19.0])  # the cost of a unit short, where a unit left over costs 1
LEVELS = SHORTAGES / (1 + SHORTAGES)


@dataclass
class Table:
    """Sales by date and series, and what is known in advance. Every forecaster gets all of it."""

    sales: pd.DataFrame
    season: int
    features: dict = field(default_factory=dict)
    prices: pd.DataFrame | None = None

    def covariates(self):
        """Each feature and the prices, as an array like the sales."""
        known = self.features | ({} if self.prices is None else {"price": self.prices.bfill().ffill()})
        columns = {name: x.to_numpy(float).reshape(len(x), -1) for name, x in known.items()}
        return {name: np.broadcast_to(x, self.sales.shape) for name, x in columns.items()}


@cache
def yaz():
    rows = pd.read_csv(public("yaz_daily.csv"), index_col="date", parse_dates=True)
    sales, holiday = rows.loc[:, "calamari":].mask(rows["is_closed"] == 1), rows["is_holiday"]
    return Table(sales, 7, {"holiday": holiday, "eve": holiday.shift(-1, fill_value=0)})


@cache
def car_parts():
    sales = pd.read_csv(public("carparts_monthly_wide.csv"), index_col=0, parse_dates=True, date_format="%Y-%m")
    return Table(sales.dropna(axis=1).iloc[:, ::10], 12)


@cache
def hospital():
    return Table(pd.read_csv(public("hospital_monthly_wide.csv"), index_col=0, parse_dates=True).iloc[:, ::7], 12)


@cache
def fresh_retail():
    """Recorded sales are the target, as the demand behind a stock-out is unknown."""
    rows = pd.read_csv(public("freshretail_daily_stockouts.csv"), parse_dates=["date"])
    wide = rows.pivot(index="date", columns=["store_id", "product_id"])
    sales = wide["sales"].sort_index(axis=1).iloc[:, ::5]
    return Table(sales, 7, {"holiday": wide["holiday"].iloc[:, 0]}, wide["discount"][sales.columns].clip(lower=0.1))


@cache
def m5_daily(every=4):
    rows = pd.read_csv(public("m5_daily_long.csv.gz"), parse_dates=["date"])
    wide = rows.pivot(index="date", columns=["item", "store"], values=["units", "price", "snap"]).astype(float)
    sales = wide["units"].sort_index(axis=1).iloc[:, ::every]
    return Table(sales, 7, {"snap": wide["snap"][sales.columns].fillna(0)}, wide["price"][sales.columns])


@cache
def m5_weekly(every=4):
    daily = m5_daily(every)
    sales, snap, prices = (x.resample("7D") for x in (daily.sales, daily.features["snap"], daily.prices))
    return Table(sales.sum(min_count=7), 52, {"snap": snap.mean()}, prices.mean())


@dataclass
class Case:
    """`early` origins are for tuning, and their horizons end before the `last` ones begin."""

    name: str
    load: object
    window: int
    early: range
    last: range

    def origins(self, tuning):
        sold = self.load().sales.notna().any(axis=1).to_numpy()
        return [t for t in (self.early if tuning else self.last) if sold[t : t + HORIZON].all()]

    def past(self, origin):
        return slice(max(0, origin - self.window), origin)


def _short_and_long(name, load, unit, windows, early, last):
    return [Case(f"{name}, {window} {unit}", load, window, early, last) for window in windows]


CASES = [
    *_short_and_long("YAZ", yaz, "days", (28, 365), range(370, 560, 4), range(565, 762, 4)),
    *_short_and_long("Car parts", car_parts, "months", (12, 36), range(25, 37), range(40, 48)),
    *_short_and_long("FreshRetailNet", fresh_retail, "days", (28, 63), range(40, 64, 2), range(66, 87, 3)),
    *_short_and_long("Hospital", hospital, "months", (24, 60), range(46, 58), range(61, 69)),
    *_short_and_long("M5 by day", m5_daily, "days", (28, 365), range(700, 1160, 19), range(1180, 1537, 32)),
    *_short_and_long("M5 by week", m5_weekly, "weeks", (26, 156), range(110, 166, 2), range(172, 217, 4)),
]
