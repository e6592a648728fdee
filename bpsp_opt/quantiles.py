"""From a table of quantiles to joint draws, through a Gaussian copula."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.dates import indexed_by_date
from bpsp_opt.errors import DataError, listing
from bpsp_opt.sampling import uniforms
from bpsp_opt.tables import as_pandas, is_foreign, refuse_cells, to_floats

LEAST_PERIODS = 3  # two points always lie on a line
BEYOND = 2.0  # normal scores past the other levels, at which a level of 0 or 1 is put


def read(data: Any) -> tuple[Floats, Floats, pd.Index | None]:
    """Rising levels, their quantiles as levels x series, and the series; None for a single one."""
    table = as_pandas(data)
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise DataError(f"The quantiles must be a DataFrame of levels x series, not a {type(data).__name__}.")
    if is_foreign(data) and table.ndim == 2 and isinstance(table.index, pd.RangeIndex):
        table = table.set_index(table.columns[0])
    table = table.dropna(how="all")
    levels = pd.to_numeric(table.index.to_flat_index().astype(str), errors="coerce").to_numpy(float)
    is_inside = (levels > 0) & (levels < 1)
    if not (is_inside.any() and ((levels >= 0) & (levels <= 1)).all() and 1 < len(set(levels)) == len(levels)):
        raise DataError(
            f"The quantiles are indexed by {listing(table.index)}. Index them by two or more different levels "
            "between 0 and 1, such as 0.1, 0.5 and 0.9, with a column per series. Transpose the table if need be."
        )
    values = to_floats(table, "The table of quantiles")
    why = "a quantile must be finite. Fill it, or drop that level."
    refuse_cells(~np.isfinite(values), values, "The table of quantiles", why, tuple(table.axes))
    return np.sort(levels), np.sort(values.reshape(len(levels), -1), axis=0), table.columns if table.ndim == 2 else None


def points(n: int, width: int, series: pd.Index | None, history: Any, rng: np.random.Generator) -> Floats:
    """Normal scores, scenarios x series. Each series has one in each of `n` equally likely strata."""
    if history is None or series is None:
        together = uniforms(n, width, rng)
    else:
        past = _past_scores(history, series)
        mixed = ndtri(uniforms(n, len(past), rng)) @ past
        together = np.where(past.any(axis=0), mixed, rng.random((n, width)))  # a constant series moves alone
    ranks = together[rng.permutation(n)].argsort(axis=0).argsort(axis=0)
    return ndtri((ranks + 0.5) / n)


@quietly
def _past_scores(history: Any, series: pd.Index) -> Floats:
    """A root of the correlation matrix of the history's normal scores, with no more rows than series."""
    table = indexed_by_date(history)
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"`history` must be a DataFrame of periods x series, not a {type(history).__name__}.")
    if table.columns.has_duplicates or not series.isin(table.columns).all():
        raise DataError(f"`history` needs one column for each of {listing(series)}. It has {listing(table.columns)}.")
    values = pd.DataFrame(to_floats(table[series], "`history`")).dropna(how="all")
    if len(values) < LEAST_PERIODS:
        raise DataError(f"`history` has {len(values)} periods, too few to show how series move together. Leave it out.")
    scores = ndtri(values.rank() / (values.count() + 1))
    scores = (scores - scores.mean()).fillna(0).to_numpy()
    return np.asarray(np.linalg.qr(np.nan_to_num(scores / np.linalg.norm(scores, axis=0)), mode="r"))


def interpolated(levels: Floats, values: Floats, scores: Floats) -> Floats:
    knots, series = ndtri(levels), np.arange(values.shape[1])
    end = np.abs(knots[np.isfinite(knots)]).max() + BEYOND
    knots = knots.clip(-end, end)
    k = np.clip(np.searchsorted(knots, scores) - 1, 0, len(knots) - 2)
    slopes = np.diff(values, axis=0) / np.diff(knots)[:, None]
    drawn = values[k, series] + slopes[k, series] * (scores - knots[k])
    lowest = values[0] if levels[0] == 0 else np.where(values[0] >= 0, 0, -np.inf)
    return drawn.clip(lowest, values[-1] if levels[-1] == 1 else np.inf)
