"""Zeros that the calendar explains: a weekday or a season in which nothing sells, and days of closure.

Each is a comparison of two accounts of the zeros. In one they come and go in runs, whatever the date. In the
other they belong to certain phases of a cycle.
"""

import numpy as np
from scipy.special import betaln

from bpsp_opt.arrays import Floats, Ints, Mask, quietly

SELDOM = 0.2  # the largest share of its occasions on which a shut phase has sold
EXCEPTIONS = 0.05, 2.0  # a beta prior on how often a shut phase sells after all
DOUBT = 0.5  # prior log odds against a series being shut in any phase
REOPENED = 2  # sales in a row after which a shut phase is open again
LATELY, LATE_DOUBT = 42, 2.0  # days in which a new closure may show, and further log odds against one
SERIES_NATS = 3.0  # the most that one series can say for a closure, as it may just have stopped selling
CLOSURE_NATS = 7.0  # how unlikely a period with no sale in any series must be, to count as closed


def _run_evidence(sold: Mask, seen: Mask) -> Floats:
    """The log evidence of each column's seen entries as a two-state Markov chain, with Jeffreys priors."""
    rows = np.arange(len(sold), dtype=np.int32)[:, None]
    latest = np.maximum.accumulate(np.where(seen, rows, -1), axis=0)[:-1]
    before, counted = np.take_along_axis(sold, latest, axis=0), seen[1:] & (latest >= 0)
    evidence = np.zeros(sold.shape[1])
    for state in (before & counted, ~before & counted):
        sales = np.sum(state & sold[1:], axis=0)
        evidence += betaln(sales + 0.5, state.sum(axis=0) - sales + 0.5) - betaln(0.5, 0.5)
    return evidence


@quietly
def shut_phases(
    values: Floats, phases: Ints, doubt: float | Floats = DOUBT, merged: bool = False
) -> tuple[Mask, Floats]:
    """Phases x series: whether the series has been shut in that phase, and its chance of being open next time.

    `phases` numbers each row's place in a cycle, and may run on past the rows. `doubt` is the prior log odds against
    any phase being shut. If `merged`, neighbouring rows of one phase are one occasion.
    """
    count, phases = phases.max() + 1, phases[: len(values)]
    sold, seen = values > 0, ~np.isnan(values)
    if merged:
        starts = np.flatnonzero(np.diff(phases, prepend=-1))
        sold, seen, phases = np.logical_or.reduceat(sold, starts), np.logical_or.reduceat(seen, starts), phases[starts]
    by_phase = (np.arange(count)[:, None] == phases).astype(np.float32)
    sales, occasions = by_phase @ sold, by_phase @ seen
    is_shut = (sales <= SELDOM * occasions) & (occasions > 0)
    exceptions, tries = (np.sum(x * is_shut, axis=0, dtype=float) for x in (sales, occasions))

    some = is_shut.any(axis=0) & (~is_shut & (occasions > 0)).any(axis=0)
    (a, b), gain = EXCEPTIONS, np.full(len(some), -np.inf)
    gain[some] = (
        _run_evidence(is_shut[:, some], occasions[:, some] > 0)  # the price of choosing just these phases
        + (betaln(exceptions + a, tries - exceptions + b) - betaln(a, b))[some]
        + _run_evidence(sold[:, some], (seen & ~is_shut[phases])[:, some])
        - _run_evidence(sold[:, some], seen[:, some])
    )
    is_shut &= gain > doubt
    latest = by_phase * (np.cumsum(by_phase[:, ::-1], axis=1)[:, ::-1] <= REOPENED)
    return is_shut, np.where(is_shut & (latest @ sold < REOPENED), exceptions / tries, 1.0)


def shut_weekdays(values: Floats, weekdays: Ints) -> tuple[Mask, Floats]:
    """The cells on a shut weekday, and weekdays x series: the chance of being open. It may have shut only lately."""
    past, first = weekdays[: len(values)], max(len(values) - LATELY, 0)
    is_shut, chance = shut_phases(values, weekdays)
    cells = is_shut[past]
    if first:
        is_shut, lately = shut_phases(values[first:], weekdays[first:], DOUBT + LATE_DOUBT)
        cells[first:] |= is_shut[past[first:]]
        chance = np.minimum(chance, lately)
    return cells, chance


@quietly
def closed_periods(values: Floats) -> Mask:
    """The rows in which nothing sold, where the series' shares of zeros in other rows make that no accident."""
    is_zero, is_open = values == 0, (values > 0).any(axis=1)
    shares = (is_zero[is_open].sum(axis=0) + 1) / (np.sum(~np.isnan(values[is_open]), axis=0) + 1)
    return ~is_open & (is_zero @ np.minimum(-np.log(shares), SERIES_NATS) > CLOSURE_NATS)


def totals(values: Floats) -> Floats:
    """The sum over series as one column; NaN where all are."""
    return np.where(np.isnan(values).all(axis=1), np.nan, np.nansum(values, axis=1))[:, None]
