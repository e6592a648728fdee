"""The part of each year in which a series sells nothing, and the days on which it begins and ends."""

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints, Mask
from bpsp_opt.calendars import YEAR
from bpsp_opt.templates import closures

EDGE_DAYS = 35  # how much earlier or later than usual a season may begin or end
DOUBT = -1.0  # log odds against an off season: long runs of zeros at one time of year are more often that than chance
SLOW_DOUBT = 8.0  # further log odds against an off season in sales of one unit, which may recur by chance


def off_season(values: Floats, middles: pd.DatetimeIndex, days: float, are_counts: Mask) -> tuple[Mask, Floats]:
    """The cells that were out of season, and horizon x series: the chance of being in season."""
    periods, coarse, fine = len(values), _phases(middles, max(days, 7)), _phases(middles, days)
    sale = np.nansum(values, axis=0) / np.sum(values > 0, axis=0) * max(7 / days, 1)
    doubt = DOUBT + are_counts * SLOW_DOUBT / sale
    is_shut, chance = closures.shut_phases(values, coarse, doubt, reach=int(EDGE_DAYS / max(days, 7)))
    cells, chance, some = is_shut[coarse[:periods]], chance[coarse[periods:]], is_shut.any(axis=0)
    if some.any():
        values, reach = values[:, some], int(EDGE_DAYS / days)
        edges, is_late = closures.edge_zeros(values, cells[:, some], reach)
        by_phase = (np.arange(fine.max() + 1)[:, None] == fine[:periods]).astype(np.float32)
        # Each earlier year has a vote on the days near an edge.
        closed = by_phase @ edges / np.maximum(by_phase @ (~np.isnan(values) & ~is_late), 1)
        cells[:, some] |= edges | (is_late & (closed[fine[:periods]] > 0))
        chance[:, some] *= 1 - closed[fine[periods:]]
        # A season that has begun early goes on.
        has_begun = (cells[-reach - 1 :, some] & (values[-reach - 1 :] == 0)).any(axis=0) & (values[-1] > 0)
        is_due = ~is_shut[_phases(middles[periods - 1 : periods] + pd.Timedelta(days=EDGE_DAYS), max(days, 7))[0], some]
        chance[:reach, np.flatnonzero(some)[has_begun & is_due]] = 1
    return cells, chance


def _phases(middles: pd.DatetimeIndex, days: float) -> Ints:
    """Each period's place in the year, in steps of about so many days."""
    day = middles.day_of_year.to_numpy() - 1 - (middles.is_leap_year & (middles.month > 2))
    return day * round(YEAR / days) // 365
