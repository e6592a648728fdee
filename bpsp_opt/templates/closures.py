"""Zeros that the calendar explains: a weekday or a season in which nothing sells, and days of closure.

Each is a comparison of two accounts of the zeros. In one they come and go in runs, whatever the date. In the
other they belong to certain phases of a cycle.
"""

import numpy as np
from scipy.special import betaln

from bpsp_opt.arrays import Floats, Ints, Mask, quietly

SELDOM = 0.2  # the largest share of its occasions on which a shut phase has sold
EXCEPTIONS = 0.05, 2.0  # a beta prior on how often a shut phase sells after all
WEEKLY_DOUBT, YEARLY_DOUBT = 0.5, 3.0  # prior log odds against shut weekdays, and against an off season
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
def chance_open(values: Floats, phases: Ints, doubt: float = WEEKLY_DOUBT, merged: bool = False) -> Floats:
    """Phases x series: the chance of selling in a phase in which the series is shut, and 1 in any other.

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
    chance = np.ones(is_shut.shape)

    some = np.flatnonzero(is_shut.any(axis=0) & (~is_shut & (occasions > 0)).any(axis=0))
    sold, seen, sales, occasions, is_shut = (x[:, some] for x in (sold, seen, sales, occasions, is_shut))
    a, b = EXCEPTIONS
    sales, shut_occasions = (np.sum(x * is_shut, axis=0, dtype=float) for x in (sales, occasions))
    pattern = _run_evidence(is_shut, occasions > 0)  # the price of choosing just these phases
    exceptions = betaln(sales + a, shut_occasions - sales + b) - betaln(a, b)
    cyclic = pattern + exceptions + _run_evidence(sold, seen & ~is_shut[phases])
    is_cyclic = cyclic - _run_evidence(sold, seen) > doubt
    chance[:, some] = np.where(is_shut & is_cyclic, sales / np.maximum(shut_occasions, 1), 1.0)
    return chance


@quietly
def closed_periods(values: Floats) -> Mask:
    """The rows in which nothing sold, where the series' own shares of zeros make that no accident."""
    is_zero, seen = values == 0, ~np.isnan(values)
    surprise = -np.log((is_zero.sum(axis=0) + 0.5) / (seen.sum(axis=0) + 1))
    return ~(values > 0).any(axis=1) & (is_zero @ surprise > CLOSURE_NATS)


def totals(values: Floats) -> Floats:
    """The sum over series as one column; NaN where all are."""
    return np.where(np.isnan(values).all(axis=1), np.nan, np.nansum(values, axis=1))[:, None]
