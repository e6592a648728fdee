"""A series' expected demand, split into a level and the factors that multiply it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import DataError, ModelError, listing
from bpsp_opt.model.model import Model
from bpsp_opt.templates.demand.regression import Regression


@dataclass(frozen=True)
class Split:
    """`expected` is dates x series: the forecast of a series that is selling, made before each past period."""

    dates: pd.Index
    series: pd.Index
    expected: Floats
    regression: Regression
    selling: Floats

    def copy(self) -> Self:
        """Copies of a model share it, as it never changes."""
        return self


class DemandModel(Model):
    """A `Model` that remembers how its forecast is made up."""

    split: Split


def components(source: Any, series: Any = None) -> pd.DataFrame:
    """Split one series' forecast into its level, and the factors of season, price and features.

    Parameters
    ----------
    source : Model or Posterior
        What `demand_model` returned, or its fit.
    series : label
        A column of the history. It may be left out if there is only one.

    Returns
    -------
    DataFrame
        By date, through the horizon: `level` in units, then the factors `season`, `price` and `features`, which are
        about 1 in an average period. `selling` is the chance of being open and in no lull, and `forecast` is the
        product of them all.

    Examples
    --------
    >>> dates = pd.date_range("2024-01-01", periods=30)
    >>> sales = pd.DataFrame({"rye": [9, 12, 10] * 10, "wheat": [31, 26, 33] * 10}, dates)
    >>> list(bp.demand.components(bp.demand_model(sales, horizon=7), "rye"))
    ['level', 'season', 'price', 'features', 'selling', 'forecast']
    """
    model = getattr(source, "model", source)
    if not isinstance(model, DemandModel):
        raise ModelError("Components need what bp.demand_model returns, or its fit.")
    split = model.split
    column = 0 if series is None and len(split.series) == 1 else split.series.to_flat_index().get_indexer([series])[0]
    if column < 0:
        raise DataError(f"There is no series {series!r}. Name one of {listing(split.series)}.")
    factors = {kind: np.exp(split.regression.effect(kind)[:, column]) for kind in ("season", "price", "features")}
    expected, selling = split.expected[:, column], split.selling[:, column]
    level = expected / np.prod(list(factors.values()), axis=0)
    return pd.DataFrame({"level": level, **factors, "selling": selling, "forecast": expected * selling}, split.dates)
