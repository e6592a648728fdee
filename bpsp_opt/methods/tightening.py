"""Linear rows that stand in for chance constraints.

- A row that separates, left(decision) >= right(scenario), takes the exact quantile.
- A row over a choice of one binary among several allows the choices that meet the level.
- Separating rows that must hold jointly share a budget of risk.
- On a small given sample, binaries pick the scenarios to give up.
- Anything else limits the expected shortfall, which is CVaR with its threshold at zero.

The third and the last have an *allowance*, which `levels.py` tunes until the level is confirmed.
"""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.methods.events import Event, Relaxed
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Form, Name
from bpsp_opt.program.sos import implied_bounds
from bpsp_opt.solvers.samples import Average

CONFIDENCE = 2.5  # standard errors by which a sampled share must clear its level
MAX_BINARIES = 300


def margin(shares: Array) -> Array:
    """From replicates on axis 0. A single one is the whole distribution."""
    return CONFIDENCE * np.std(shares, axis=0, ddof=1) / np.sqrt(len(shares)) if len(shares) > 1 else 0 * shares[0]


@dataclass
class Builder:
    """A form that grows, and those of its rows that hold on average."""

    form: Form
    averaged: list[int]

    def columns(self, name: str, count: int, upper: float = np.inf, integer: bool = False) -> Array:
        first = self.form.shape[1]
        self.form = self.form.with_columns([Name(name, first + j) for j in range(count)], 0, upper, integer=integer)
        return first + np.arange(count)

    def terms(self, row: Array, column: Array, value: Array) -> Triplets:
        row, column, value = (x.ravel() for x in np.broadcast_arrays(row, column, value))
        return Triplets.certain(row, column, value, self.form.features)

    def rows(self, name: str, terms: Triplets, sense: int, rhs: Entries | Array) -> None:
        rhs = rhs if isinstance(rhs, Entries) else Entries.certain(np.ravel(rhs), self.form.features)
        self.form = self.form.with_rows(
            [Name(name, i if len(rhs) > 1 else None) for i in range(len(rhs))], terms, sense, rhs
        )

    def mean_at_most(self, name: str, column: Array, limit: float) -> None:
        self.averaged.append(self.form.shape[0])
        self.rows(name, self.terms(0, column, 1.0), AT_MOST, [limit])


class Tightening:
    """For one event, from `checks`: replicates of its distribution, or the one sample that is all of it."""

    def __init__(self, relaxed: Relaxed, event: Event, checks: list[Average]) -> None:
        self.relaxed, self.event, self.checks = relaxed, event, checks
        self.terms, self.rhs = relaxed.terms(event.rows), relaxed.form.rhs[event.rows]
        self.weights = np.concatenate([check.weights for check in checks]) / len(checks)
        self.needs = self._needs()
        self.choices = self._choices() if self.needs is None else None
        self.big = self._big_m() if len(checks) == 1 and (len(event.rows) > 1 or self.needs is None) else None
        self.is_exact = (
            self.choices is not None or self.big is not None or (self.needs is not None and len(event.rows) == 1)
        )

    def _values(self, entries: Entries) -> Array:
        return np.hstack([entries.each(check.sample.features) for check in self.checks])

    def _needs(self) -> Array:
        """If the rows separate: what each scenario needs of each row's left side, which becomes `self.left`."""
        terms, self.left = self.terms, self.terms
        if self.relaxed.has_recourse[self.event.rows].any():
            return None
        if not terms.value.slopes.nnz:
            return self._values(self.rhs)
        if not np.array_equal(terms.row, np.arange(len(self.rhs))):
            return None
        factors = self._values(terms.value)  # one column a row, as in yield x order >= demand
        if not (factors * factors[:, :1] > 0).all():
            return None
        self.left = Triplets.certain(terms.row, terms.column, np.sign(factors[:, 0]), self.relaxed.form.features)
        return self._values(self.rhs) / np.abs(factors)

    def _choices(self) -> Array:
        """If at most one of the row's columns is 1: the confirmed probability with none, and with each."""
        form, columns = self.relaxed.base, self.terms.column
        if len(self.rhs) > 1 or not columns.size or self.relaxed.has_recourse[self.event.rows].any():
            return None
        terms, m = form.matrix, form.shape[0]
        is_unit = form.integer[terms.column] & (form.lower[terms.column] == 0) & ~terms.value.uncertain
        is_unit &= (terms.value.base == form.rhs.base[terms.row]) & (form.sense[terms.row] * terms.value.base <= 0)
        is_choice = (np.bincount(terms.row, ~is_unit, m) == 0) & ~form.rhs.uncertain & ~form.curved_rows
        if not (is_choice & (np.bincount(terms.row, np.isin(terms.column, columns), m) == len(columns))).any():
            return None
        shares = []
        for check in self.checks:
            left, right = (entries.each(check.sample.features) for entries in (self.terms.value, self.rhs))
            shares.append((np.vstack([0 * right, left]) >= right - 1e-12) @ check.weights)
        return np.mean(shares, axis=0) - margin(np.array(shares))

    def _big_m(self) -> Array:
        """The most by which each row can fall short in a feasible solution, if binaries are few enough."""
        count = len(self.weights)
        if count * len(self.relaxed.events) > MAX_BINARIES * (1 if self.needs is None else 5):
            return None
        if self.needs is not None and not self.terms.value.slopes.nnz:
            return self.needs.max(axis=1) - self.quantiles(self.event.level)
        lower, upper = (bound[self.terms.column, None] for bound in implied_bounds(self.relaxed.base))
        values = self._values(self.terms.value)
        least = np.where(values == 0, 0, values * np.where(values > 0, lower, upper))
        left = np.zeros((len(self.rhs), count))
        np.add.at(left, self.terms.row, least)
        big = np.maximum(self._values(self.rhs) - left, 0).max(axis=1)
        return big if (big < 1e4 * (1 + np.abs(self._values(self.rhs)).max())).all() else None

    def quantiles(self, level: Array) -> Array:
        return np.quantile(
            self.needs, np.clip(level - 1e-12, 0, 1), axis=1, weights=self.weights, method="inverted_cdf"
        )

    @property
    def first_allowance(self) -> float:
        return (1 - self.event.level) * (1.0 if self.needs is not None else 0.4)

    def add(self, builder: Builder, level: float, allowance: float) -> None:
        name, rows = self.event.name, np.arange(len(self.rhs))
        if self.choices is not None:
            allowed = self.choices >= level - 1e-12
            builder.rows(
                name, builder.terms(0, self.terms.column, allowed[1:] - 1.0 * allowed[0]), AT_LEAST, [1.0 - allowed[0]]
            )
        elif self.big is not None:
            given_up = builder.columns("given_up", 1, 1, integer=True)
            builder.rows(name, Triplets.joined(self.terms, builder.terms(rows, given_up, self.big)), AT_LEAST, self.rhs)
            builder.mean_at_most(name, given_up, 1 - level + 1e-9)
            if self.needs is not None:  # implied, and it tightens the relaxation
                builder.rows(name, self.left, AT_LEAST, self.quantiles(level))
        elif self.is_exact:
            holds = np.split(self.weights * (self.needs[0] <= self.quantiles(level)), len(self.checks))
            builder.rows(name, self.left, AT_LEAST, self.quantiles(level + margin(len(holds) * np.sum(holds, axis=1))))
        elif self.needs is not None:
            self._add_budget(builder, level, allowance)
        else:
            spread = self._values(self.rhs).std(axis=1)
            shortfall = builder.columns("shortfall", 1)
            scaled = builder.terms(rows, shortfall, np.where(spread > 0, spread, 1.0))
            builder.rows(name, Triplets.joined(self.terms, scaled), AT_LEAST, self.rhs)
            builder.mean_at_most(name, shortfall, allowance)

    def _add_budget(self, builder: Builder, level: float, allowance: float) -> None:
        """Each row mixes quantiles on a grid, and their -log probabilities share the allowance."""
        if not hasattr(self, "_grid"):
            risks = np.geomspace(1 - self.event.level, min(1 / len(self.weights), (1 - self.event.level) / 2), 48)
            self._grid = self.quantiles(1 - risks).T, -np.log1p(-risks)
        (heights, costs), rows = self._grid, np.arange(len(self.rhs))[:, None]
        mix = builder.columns("mix", heights.size).reshape(heights.shape)
        builder.rows(
            self.event.name, Triplets.joined(self.left, builder.terms(rows, mix, -heights)), AT_LEAST, 0.0 * rows
        )
        builder.rows("mix", builder.terms(rows, mix, 1.0), EQUAL, 1.0 + 0 * rows)
        builder.rows(self.event.name, builder.terms(0, mix, costs / costs[0]), AT_MOST, [allowance / costs[0]])
