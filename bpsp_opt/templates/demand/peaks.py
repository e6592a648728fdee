"""The part of a demand model that brings back the peaks of other years."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.calendars import YEAR
from bpsp_opt.templates.demand.effects import Effect, Term
from bpsp_opt.templates.demand.sales import Sales, without_extremes


@dataclass(frozen=True)
class Peaks(Effect):
    """The share that comes back of other years' peaks and plateaus. It applies to days and weeks, from a year.

    A peak is how far the same days or week stood out, in the series and in the whole table.

    Parameters
    ----------
    mean, sd : float
        The normal prior of the share that all series share.
    own_sd : float
        How far one series is expected to depart from that. The table revises both sds.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 60), pd.date_range("2024-01-01", periods=60, freq="W"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Peaks(mean=0.5)])
    """

    mean: float = 0.2
    sd: float = 0.3
    own_sd: float = 0.15

    def terms(self, sales: Sales) -> list[Term]:
        if sales.years < 1 or sales.days > 7:
            return []
        stride = 7 if sales.days == 1 else 1  # days are compared with the same weekday
        # One series' peak may be a mistake, so none of it is expected back until the table shows otherwise.
        values = sales.values * (sales.days / sales.lengths[: sales.periods, None])
        found = [(_standing_out(values, stride), 0.0)]
        if len(sales.series) > 1:
            total = pd.DataFrame(without_extremes(values)).mean(axis=1).to_numpy()
            found.append((_standing_out(total[:, None] * len(sales.series), stride), self.mean))
        years = [YEAR, 364] if sales.days == 1 else [YEAR]  # some feasts keep their date, and some their weekday
        echoes = [(peaks, year, mean / len(years)) for year in years for peaks, mean in found]
        echoes.append((_plateaus(values, stride), YEAR, 0.0))
        return [
            Term("peaks", "season", _in_other_years(peaks, sales, year)[:, None], mean, self.sd, self.own_sd)
            for peaks, year, mean in echoes
        ]


@quietly
def _standing_out(values: Floats, stride: int, reach: int = 3, largest: float = 3.0) -> Floats:
    """The log ratio of each value to its neighbours' median, kept only as far as it is more than noise.

    A ratio beyond `largest` is taken for a mistake.
    """
    padded = np.pad(np.where(values > 0, values, np.nan), [(reach * stride,) * 2, (0, 0)], constant_values=np.nan)
    around = np.sort([padded[k * stride :][: len(values)] for k in range(2 * reach + 1) if k != reach], axis=0)
    count = np.sum(~np.isnan(around), axis=0, keepdims=True)
    usual = sum(np.take_along_axis(around, k, axis=0)[0] for k in ((count - 1) // 2, count // 2)) / 2
    ratios = np.where((values > 0) & (count[0] >= reach), np.log(values / usual), np.nan)
    noise = np.pi / 2 * (np.nansum(np.abs(ratios), axis=0) / np.sum(~np.isnan(ratios), axis=0)) ** 2 + 1 / usual
    return np.where(np.abs(ratios) > largest, 0, ratios**3 / (ratios**2 + 4 * noise))


def _plateaus(values: Floats, stride: int) -> Floats:
    """Stretches far from a series' median, as log ratios to it. Their edges are too sharp for waves."""
    logs = pd.DataFrame(np.log(np.where(values > 0, values, np.nan)))
    ratios = (logs.rolling(2 * stride + 1, center=True, min_periods=stride).median() - logs.median()).to_numpy()
    return ratios**3 / (ratios**2 + 1)


def _in_other_years(peaks: Floats, sales: Sales, year: float) -> Floats:
    """For each date, the mean of the peaks a whole number of years away."""
    past, total, count = sales.middles[: sales.periods], *np.zeros((2, len(sales.dates), peaks.shape[1]))
    for shift in range(-int(sales.years), int(sales.years + sales.horizon * sales.days / YEAR) + 1):
        if shift:
            then = sales.middles - (pd.DateOffset(years=shift) if year == YEAR else pd.Timedelta(days=year * shift))
            rows = past.get_indexer(then, "nearest", tolerance=pd.Timedelta(days=sales.days / 2))
            found = np.where((rows >= 0)[:, None], peaks[rows], np.nan)
            total, count = total + np.nan_to_num(found), count + ~np.isnan(found)
    return total / np.maximum(count, 1)
