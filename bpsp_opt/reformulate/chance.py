"""Linear rows that stand in for a chance constraint. `stand_in` picks the first of these that applies.

| The event | Its stand-in | Exact |
| --- | --- | --- |
| One row that separates, left(decision) >= right(scenario) | The quantile | yes |
| One row over a choice of one binary among several | The choices that meet the level | yes |
| Any, on a small given sample | Binaries pick the scenarios to give up | yes |
| Several rows that separate | They share a budget of risk | no |
| Rows with recourse, in a program of many decisions | A price on the shortfall | no |
| Any | A limit on the expected shortfall | no |

One that is not exact has an *allowance*, which `methods/sampling/levels.py` tunes until the level is met.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.program.bounds import implied_bounds
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Form, Name
from bpsp_opt.program.samples import Average
from bpsp_opt.reformulate.relaxed import TOLERANCE, Event, Relaxed

CONFIDENCE = 2.5  # standard errors by which a sampled share must clear its level
MAX_BINARIES = 300  # for scenarios to give up; five times as many where the rows separate
GRID, COARSEST_GRID = 48, 20  # quantiles of each row, among which a budget of risk chooses
GRID_COLUMNS = 10_000  # over all rows: with more the grid is coarser, since the errors of many rows average out
FINEST_SHARE = 1 / 16  # of an even split of the risk: the least that the grid gives to a row
# A sample's top few values are too noisy to be quantiles. Past that rank, the tail of the top many is extended.
TRUSTED_RANK, TAIL_RANKS = 8, 64
SPENT = 1e-3  # of an event's risk: an allowance for shortfall below this is as good as none
SAFETY = 0.2  # of a row's size is added to it for each factor of e by which the allowance is less than that
MANY_DECISIONS = 16  # with more, each solve is dear, and sits on enough kinks to follow a price closely
ROUNDING = 1e-12  # of a sum of weights


def margin(shares: Floats) -> Floats:
    """From replicates on axis 0. A single one is the whole distribution."""
    return CONFIDENCE * np.std(shares, axis=0, ddof=1) / np.sqrt(len(shares)) if len(shares) > 1 else 0 * shares[0]


@dataclass
class Builder:
    """A form that grows, and those of its rows that hold on average."""

    form: Form
    averaged: list[int]

    def columns(self, name: str, count: int, upper: float = np.inf, integer: bool = False) -> Ints:
        """New columns, whose values are about 1."""
        first = self.form.shape[1]
        names = [Name(name, first + j) for j in range(count)]
        self.form = self.form.with_columns(names, 0, upper, integer, size=1.0)
        return first + np.arange(count)

    def terms(self, row: ArrayLike, column: ArrayLike, value: ArrayLike) -> Triplets:
        rows, columns, values = (array.ravel() for array in np.broadcast_arrays(row, column, value))
        return Triplets.certain(rows, columns, values, self.form.features)

    def rows(self, name: str, terms: Triplets, sense: int, rhs: Entries | ArrayLike) -> None:
        entries = rhs if isinstance(rhs, Entries) else Entries.certain(np.ravel(rhs), self.form.features)
        names = [Name(name, i if len(entries) > 1 else None) for i in range(len(entries))]
        self.form = self.form.with_rows(names, terms, sense, entries)

    def mean_at_most(self, name: str, column: Ints, limit: float) -> None:
        self.averaged.append(self.form.shape[0])
        self.rows(name, self.terms(0, column, 1.0), AT_MOST, limit)


class Rows:
    """An event's rows on `checks`: replicates of its distribution, or the one sample that is all of it.

    If the rows separate, `needs` is what each scenario needs of each row of `left`. Otherwise it is None.
    """

    def __init__(self, relaxed: Relaxed, event: Event, checks: list[Average]) -> None:
        self.name, self.checks, self.sizes = event.name, checks, relaxed.row_sizes[event.rows]
        self.terms, self.rhs = relaxed.terms(event.rows), relaxed.form.rhs[event.rows]
        self.has_recourse = bool(relaxed.has_recourse[event.rows].any())
        self.weights = np.concatenate([check.weights for check in checks]) / len(checks)
        self.left = self.terms
        self.needs = None if self.has_recourse else self._needs(relaxed.form.features)

    def __len__(self) -> int:
        return len(self.rhs)

    def values(self, entries: Entries) -> Floats:
        return np.hstack([entries.each(check.sample.features) for check in self.checks])

    def _needs(self, features: int) -> Floats | None:
        terms = self.terms
        if not terms.value.slopes.nnz:
            return self.values(self.rhs)
        if not np.array_equal(terms.row, np.arange(len(self))):
            return None
        factors = self.values(terms.value)  # one column in each row, as in yield x order >= demand
        if not (factors * factors[:, :1] > 0).all():
            return None
        self.left = Triplets.certain(terms.row, terms.column, np.sign(factors[:, 0]), features)
        return self.values(self.rhs) / np.abs(factors)

    def quantiles(self, level: Floats | float) -> Floats:
        """Of `needs`, with the rows on the last axis."""
        assert self.needs is not None
        levels = np.clip(level - ROUNDING, 0, 1)
        return np.quantile(self.needs, levels, axis=1, weights=self.weights, method="inverted_cdf")


class StandIn:
    is_exact = True
    ties_scenarios = False
    is_dear = False  # to tune, so that a few tries must do
    first_allowance = 1.0  # as a share of the event's risk

    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def add(self, builder: Builder, level: float, allowance: float) -> None:
        raise NotImplementedError

    def add_implied(self, builder: Builder, level: float) -> None:
        """Rows that every decision at this level obeys: each row that separates must reach its own quantile."""
        if self.rows.needs is not None:
            builder.rows(self.rows.name, self.rows.left, AT_LEAST, self.rows.quantiles(level))


class Quantile(StandIn):
    def add(self, builder: Builder, level: float, allowance: float) -> None:
        rows, count = self.rows, len(self.rows.checks)
        assert rows.needs is not None
        is_covered = rows.needs[0] <= rows.quantiles(level)
        shares = count * np.sum(np.split(rows.weights * is_covered, count), axis=1)
        # Whole demands may clear the level by far more than the margin, and then need none.
        if shares.mean() - margin(shares) < level - ROUNDING:
            level += float(margin(shares))
        self.add_implied(builder, level)


class Choices(StandIn):
    """At most one of the row's columns is 1, so each choice has a probability of its own."""

    def __init__(self, rows: Rows) -> None:
        super().__init__(rows)
        shares = []
        for check in rows.checks:
            left, right = (entries.each(check.sample.features) for entries in (rows.terms.value, rows.rhs))
            shares.append((np.vstack([0 * right, left]) >= right - ROUNDING * np.abs(right)) @ check.weights)
        self.confirmed = np.mean(shares, axis=0) - margin(np.array(shares))  # with no choice, and with each

    def add(self, builder: Builder, level: float, allowance: float) -> None:
        none, *each = 1.0 * (self.confirmed >= level - ROUNDING)
        builder.rows(
            self.rows.name, builder.terms(0, self.rows.terms.column, np.array(each) - none), AT_LEAST, 1 - none
        )


class GivenUp(StandIn):
    """`most` is the most by which each row can fall short."""

    def __init__(self, rows: Rows, most: Floats) -> None:
        super().__init__(rows)
        self.most = most

    def add(self, builder: Builder, level: float, allowance: float) -> None:
        rows = self.rows
        given_up = builder.columns("given_up", 1, 1, integer=True)
        excused = builder.terms(np.arange(len(rows)), given_up, self.most)
        builder.rows(rows.name, Triplets.joined(rows.terms, excused), AT_LEAST, rows.rhs)
        builder.mean_at_most(rows.name, given_up, 1 - level + ROUNDING)
        self.add_implied(builder, level)  # it tightens the relaxation


class RiskBudget(StandIn):
    """Each row mixes quantiles on a grid, and their -log probabilities share the allowance.

    The quantiles come from a sample of their own. On the sample that chose them, many rows would look safer
    together than they are.
    """

    is_exact = False

    def __init__(self, rows: Rows, level: float, own: Rows) -> None:
        super().__init__(rows)
        points = int(np.clip(GRID_COLUMNS / len(rows), COARSEST_GRID, GRID))
        risks = np.geomspace(1 - level, FINEST_SHARE * (1 - level) / len(rows), points)
        self.heights = own.quantiles(1 - risks).T
        self.costs = -np.log1p(-risks)
        if len(own.checks) == 1:  # the sample is the whole distribution, so its largest value carries no risk
            self.heights[:, -1], self.costs[-1] = own.quantiles(1.0), 0.0
        else:
            self._extend_tails(own, risks)

    def _extend_tails(self, own: Rows, risks: Floats) -> None:
        """As exponential tails, with the mean excess of each row's largest values."""
        assert own.needs is not None
        top = np.sort(np.partition(own.needs, -TAIL_RANKS, axis=1)[:, -TAIL_RANKS:], axis=1)
        scale = (top[:, 1:] - top[:, :1]).mean(axis=1, keepdims=True)
        trusted = TRUSTED_RANK / len(own.weights)
        self.heights = np.where(
            risks < trusted, top[:, [-TRUSTED_RANK]] + scale * np.log(trusted / risks), self.heights
        )

    def add(self, builder: Builder, level: float, allowance: float) -> None:
        name, each = self.rows.name, np.arange(len(self.rows))[:, None]
        mix = builder.columns("mix", self.heights.size).reshape(self.heights.shape)
        builder.rows(name, Triplets.joined(self.rows.left, builder.terms(each, mix, -self.heights)), AT_LEAST, 0 * each)
        builder.rows("mix", builder.terms(each, mix, 1.0), EQUAL, np.ones(len(each)))
        builder.rows(name, builder.terms(0, mix, self.costs), AT_MOST, allowance)


class Shortfall(StandIn):
    """The expected shortfall is CVaR with its threshold at zero.

    A decision with many entries can have no shortfall in a small sample, and still fail often beyond it. So
    once the allowance is all but gone, the rows ask for a safety margin too.
    """

    is_exact = False
    ties_scenarios = True
    first_allowance = 0.4  # a normal tail's mean excess is about this many standard deviations

    def add(self, builder: Builder, level: float, allowance: float) -> None:
        builder.mean_at_most(self.rows.name, self._add_shortfall(builder, level, allowance)[0], allowance)

    def _add_shortfall(self, builder: Builder, level: float, allowance: float) -> tuple[Ints, Floats]:
        """The new column, and how much of each row one unit of it excuses."""
        rows = self.rows
        deviations = rows.values(rows.rhs).std(axis=1)
        units = np.where(deviations > TOLERANCE * rows.sizes, deviations, rows.sizes)
        shortfall = builder.columns("shortfall", 1)
        excused = builder.terms(np.arange(len(rows)), shortfall, units)
        safety = SAFETY * units * max(0.0, np.log(SPENT * (1 - level) / allowance))
        builder.rows(
            rows.name, Triplets.joined(rows.terms, excused), AT_LEAST, replace(rows.rhs, base=rows.rhs.base + safety)
        )
        return shortfall, units


class PricedShortfall(Shortfall):
    """The Lagrangian of that limit, which leaves the scenarios apart.

    As for a newsvendor, the chance of failing is about a `typical_cost` over the price of a whole row's shortfall.
    """

    ties_scenarios = False
    is_dear = True
    first_allowance = 1.0

    def __init__(self, rows: Rows, typical_cost: float, is_forcing: bool) -> None:
        super().__init__(rows)
        self.typical_cost, self.is_forcing = typical_cost, is_forcing

    def add(self, builder: Builder, level: float, allowance: float) -> None:
        rows, price = self.rows, self.typical_cost / allowance
        if self.is_forcing:  # the rows never have room, so their shortfall is linear
            columns, costs = rows.terms.column, -price * rows.terms.value.base / rows.sizes[rows.terms.row]
        else:
            columns, units = self._add_shortfall(builder, level, allowance)
            costs = price * np.mean(units / rows.sizes, keepdims=True)
        cost = builder.form.cost.base.copy()
        cost[columns] += costs
        builder.form = replace(builder.form, cost=replace(builder.form.cost, base=cost))


def stand_in(
    relaxed: Relaxed, event: Event, checks: list[Average], others: Callable[[], list[Average]], typical_cost: float
) -> StandIn:
    """`others` gives replicates that are independent of `checks`. `typical_cost` is what a column adds to the loss."""
    rows = Rows(relaxed, event, checks)
    if len(rows) == 1 and rows.needs is not None:
        return Quantile(rows)
    if len(rows) == 1 and not rows.has_recourse and _is_a_choice(relaxed.base, rows.terms.column):
        return Choices(rows)
    if (exact := given_up(relaxed, event, rows)) is not None:
        return exact
    if rows.has_recourse and relaxed.form.decisions > MANY_DECISIONS:
        return PricedShortfall(rows, typical_cost, relaxed.forced_by(event) is not None)
    if rows.needs is None:
        return Shortfall(rows)
    return RiskBudget(rows, event.level, rows if len(checks) == 1 else Rows(relaxed, event, others()))


def given_up(relaxed: Relaxed, event: Event, rows: Rows) -> GivenUp | None:
    """None unless there is one small sample, and the rows' shortfalls are bounded."""
    binaries = len(rows.weights) * len(relaxed.events)
    if len(rows.checks) > 1 or binaries > MAX_BINARIES * (1 if rows.needs is None else 5):
        return None
    most = _largest_shortfalls(relaxed.base, rows, event.level)
    return GivenUp(rows, most) if np.isfinite(most).all() else None


def _is_a_choice(form: Form, columns: Ints) -> bool:
    """Whether some row says that at most one of these columns is 1."""
    terms, count = form.matrix, form.shape[0]
    is_unit = form.integer[terms.column] & (form.lower[terms.column] == 0)
    is_unit &= (terms.value.base == form.rhs.base[terms.row]) & (form.sense[terms.row] * terms.value.base <= 0)
    is_choice = form.certain_linear_rows & (np.bincount(terms.row, ~is_unit, count) == 0)
    has_all = np.bincount(terms.row, np.isin(terms.column, columns), count) == len(columns)
    return bool(columns.size and (is_choice & has_all).any())


def _largest_shortfalls(form: Form, rows: Rows, level: float) -> Floats:
    if rows.needs is not None and not rows.terms.value.slopes.nnz:
        return rows.needs.max(axis=1) - rows.quantiles(level)
    lower, upper = (bound[rows.terms.column, None] for bound in implied_bounds(form))
    values = rows.values(rows.terms.value)
    least = np.zeros((len(rows), len(rows.weights)))
    np.add.at(least, rows.terms.row, np.where(values == 0, 0, values * np.where(values > 0, lower, upper)))
    return np.maximum(rows.values(rows.rhs) - least, 0).max(axis=1)
