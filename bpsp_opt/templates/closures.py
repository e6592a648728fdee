"""Zeros that the calendar explains: a weekday or a season in which nothing sells, and days of closure.

Each is a comparison of accounts of the zeros. In one they come and go in runs, whatever the date. In another
certain phases of a cycle are shut, and in a third those phases are only slower.
"""

import numpy as np
from scipy.special import betaln, logsumexp, ndtri

from bpsp_opt.arrays import Floats, Ints, Mask, quietly

SELDOM = 0.2  # the largest share of its occasions on which a shut phase has sold
EXCEPTIONS = 0.05, 2.0  # a beta prior on how often a shut phase sells after all
QUIET_RATES = np.exp(ndtri((np.arange(50) + 0.5) / 100))  # a slower phase's share of the usual rate: lognormal, below 1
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


def _quiet_evidence(exceptions: Floats, tries: Floats, usual: Floats) -> Floats:
    """The log chance of so few sales in phases that are only slower than those which sell with the `usual` chance."""
    rates = -np.log1p(-usual) * QUIET_RATES[:, None]
    return logsumexp(exceptions * np.log(-np.expm1(-rates)) - (tries - exceptions) * rates, axis=0, b=1 / len(rates))


def edge_zeros(values: Floats, is_shut: Mask, reach: int) -> tuple[Mask, Mask]:
    """Short runs of zeros between a shut phase and a sale; and those after a shut phase that no sale has ended yet."""
    rows, is_bound = np.arange(len(values))[:, None], is_shut | (values > 0)
    before = np.maximum.accumulate(np.where(is_bound, rows, -1))
    after = np.minimum.accumulate(np.where(is_bound, rows, len(values))[::-1])[::-1]
    is_off = np.pad(is_shut & ~(values > 0), [(0, 1), (0, 0)])  # the last row stands for both ends of the history
    touches = np.take_along_axis(is_off, before, axis=0) | np.take_along_axis(is_off, after, axis=0)
    found = touches & (values == 0) & ~is_shut & (after - before - 1 <= reach)
    return found & (after < len(values)), found & (after == len(values))


def _season_evidence(values: Floats, is_shut: Mask, cells: Mask, reach: int) -> Floats:
    """The log chance of these shut phases, of how far each year's edges stray from them, and of the sales between."""
    count, edges = len(is_shut), np.sum(is_shut != np.roll(is_shut, 1, axis=0), axis=0)
    prior = (
        np.log(count + 1) + betaln(edges + 1, count - edges + 1) - (edges / 2 + 1) * np.log(2)
    )  # few seasons are likelier
    strays = np.logical_or(*edge_zeros(values, cells, reach))
    straying = betaln(strays.sum(axis=0) + 1, np.sum(cells[1:] != cells[:-1], axis=0) + 1)  # geometric lengths
    return prior + straying + _run_evidence(values > 0, ~np.isnan(values) & ~cells & ~strays)


def _sums(members: Mask, values: Mask) -> Floats:
    """Phases x series, from members as phases x rows x series (or x 1)."""
    if members.shape[2] == 1:
        return members[..., 0].astype(np.float32) @ values
    return np.sum(members & values, axis=1, dtype=float)


@quietly
def shut_phases(
    values: Floats, phases: Ints, doubt: float | Floats = DOUBT, reach: int | None = None
) -> tuple[Mask, Floats]:
    """Phases x series: whether the series has been shut in that phase, and its chance of being open next time.

    `phases` numbers each row's place in a cycle, or each cell's, and may run on past the rows. `doubt` is the prior
    log odds against any phase being shut. With a `reach`, they are seasons: neighbouring rows of one phase are one
    occasion, and a season may begin or end so many occasions off.
    """
    count, phases = phases.max() + 1, phases.reshape(len(phases), -1)[: len(values)]
    sold, seen = values > 0, ~np.isnan(values)
    if reach is not None:
        starts = np.flatnonzero(np.diff(phases[:, 0], prepend=-1))
        sold, seen, phases = np.logical_or.reduceat(sold, starts), np.logical_or.reduceat(seen, starts), phases[starts]
    members = np.arange(count)[:, None, None] == phases
    sales, occasions = _sums(members, sold), _sums(members, seen)
    is_shut = (sales <= SELDOM * occasions) & (occasions > 0)
    exceptions, tries = (np.sum(x * is_shut, axis=0, dtype=float) for x in (sales, occasions))
    usual = (sales.sum(axis=0) - exceptions + 0.5) / (occasions.sum(axis=0) - tries + 1)

    some = is_shut.any(axis=0) & (~is_shut & (occasions > 0)).any(axis=0)
    some &= np.any(is_shut & (occasions > 1), axis=0)  # what happened once has not recurred
    (a, b), gain = EXCEPTIONS, np.full(len(some), -np.inf)
    as_shut = betaln(exceptions + a, tries - exceptions + b) - betaln(a, b)
    cells = np.take_along_axis(is_shut, phases, axis=0)[:, some]
    if reach is None:
        choice = _run_evidence(is_shut[:, some], occasions[:, some] > 0)  # the price of choosing just these phases
        rest: Floats = choice + _run_evidence(sold[:, some], seen[:, some] & ~cells)
    else:
        rest = _season_evidence(np.where(seen, sold, np.nan)[:, some], is_shut[:, some], cells, reach)
    gain[some] = as_shut[some] + rest - _run_evidence(sold[:, some], seen[:, some])
    is_shut &= np.minimum(gain, as_shut - _quiet_evidence(exceptions, tries, usual)) > doubt
    latest = members & (np.cumsum(members[:, ::-1], axis=1, dtype=np.int32)[:, ::-1] <= REOPENED)
    return is_shut, np.where(is_shut & (_sums(latest, sold) < REOPENED), exceptions / tries, 1.0)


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
