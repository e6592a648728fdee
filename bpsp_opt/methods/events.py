"""The rows that `relax` takes out of a form, grouped into events, and how a decision fares on them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError
from bpsp_opt.program.entries import Entries, Triplets, numbering
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Form, Name
from bpsp_opt.program.problem import as_list
from bpsp_opt.program.reading import Reading
from bpsp_opt.program.relaxations import Chance, OnAverage
from bpsp_opt.solvers.engine import Engine
from bpsp_opt.solvers.samples import FEASIBILITY, Average
from bpsp_opt.solvers.structure import Structure


@dataclass(frozen=True, eq=False)
class Event:
    """Rows that must hold together with probability `level`."""

    name: str
    rows: Array
    level: float


def _rows(reading: Reading, item: Chance | OnAverage) -> Array:
    parts = [(constraint, reading.rows_of(constraint)) for constraint in as_list(item.constraint)]
    for constraint, rows in parts or [("an empty list", np.zeros(0))]:
        name = getattr(constraint, "name", constraint)
        if not rows.size:
            raise ModelError(
                f"{type(item).__name__} names {str(name() if callable(name) else name)[:80]!r}, which is not an "
                "active equality or inequality of the program. Pass the program's own constraint object."
            )
    return np.concatenate([rows for _, rows in parts])


def _events(reading: Reading, item: Chance, rows: Array) -> list[Event]:
    names = [reading.form.row_names[row] for row in rows]
    if item.joint:
        return [Event(" and ".join(dict.fromkeys(name.component for name in names)), rows, item.level)]
    by_name: dict[Name, list[int]] = {}  # the two sides of a ranged row are one event
    for name, row in zip(names, rows):
        by_name.setdefault(name, []).append(row)
    return [Event(str(name), np.array(own), item.level) for name, own in by_name.items()]


def _linear_rows(form: Form, rows: Array) -> Form:
    """With the nonlinear part of each of these rows moved to a column and a row of its own."""
    for i, term in enumerate(form.nonlinear):
        if term.row in rows:
            name, column = Name("nonlinear_part", int(term.row)), form.shape[1]
            moved = [*form.nonlinear[:i], replace(term, row=form.shape[0]), *form.nonlinear[i + 1 :]]
            form = form.with_columns([name], -np.inf, np.inf).with_terms(
                Triplets.certain([term.row], column, 1.0, form.features)
            )
            form = form.with_rows(
                [name], Triplets.certain([0], column, -1.0, form.features), EQUAL, Entries.certain([0.0], form.features)
            )
            form = replace(form, nonlinear=moved)
    return form


class Relaxed:
    """`form` has every relaxed row as >= or ==. `base` lacks them, and `kept` numbers the rows it has."""

    def __init__(self, reading: Reading, relax: list[Chance | OnAverage]) -> None:
        listed = [(item, _rows(reading, item)) for item in relax]
        every = np.concatenate([np.zeros(0, dtype=int), *(rows for _, rows in listed)])
        if len(np.unique(every)) < len(every):
            raise ModelError(
                "A constraint appears twice in `relax`. To give it two levels, write it twice in the program."
            )
        self.events = [
            event for item, rows in listed if isinstance(item, Chance) for event in _events(reading, item, rows)
        ]
        self.tails = {int(row): item.tail for item, rows in listed if isinstance(item, OnAverage) for row in rows}
        self.form = form = _linear_rows(reading.form, every)
        self.kept = np.setdiff1d(np.arange(form.shape[0]), every)
        self.base = form.part(self.kept, np.arange(form.shape[1])) if every.size else form
        if every.size:
            at_risk = [
                *(row for event in self.events for row in event.rows),
                *(r for r, tail in self.tails.items() if tail),
            ]
            if equal := [row for row in at_risk if form.sense[row] == EQUAL]:
                raise ModelError(f"{form.row_names[equal[0]]} is an equality. A level or a tail needs an inequality.")
            signs = np.where((form.sense == AT_MOST) & np.isin(np.arange(form.shape[0]), every), -1, 1)
            terms = Triplets(form.matrix.row, form.matrix.column, form.matrix.value.times(signs[form.matrix.row]))
            self.form = replace(form, matrix=terms, rhs=form.rhs.times(signs), sense=form.sense * signs)
        self.has_recourse = np.bincount(form.matrix.row, form.matrix.column >= form.decisions, form.shape[0]) > 0
        # The mean of a row without recourse is a plain row. Any other that holds on average ties scenarios together.
        self.means = np.array([r for r, tail in self.tails.items() if not (tail or self.has_recourse[r])], dtype=int)
        self.ties = len(self.means) < len(self.tails)

    def __bool__(self) -> bool:
        return bool(self.events or self.tails)

    def terms(self, rows: Array) -> Triplets:
        return self.form.matrix.renumbered(numbering(rows, self.form.shape[0]), np.arange(self.form.shape[1]))

    def with_means(self, form: Form, average: Average) -> Form:
        terms, rhs = self.terms(self.means), self.form.rhs[self.means]
        left, right = (
            Entries.certain(side.weighted(average.sample.features, average.weights), form.features)
            for side in (terms.value, rhs)
        )
        terms = replace(terms, value=left).where(left.base != 0)
        return form.with_rows([self.form.row_names[i] for i in self.means], terms, self.form.sense[self.means], right)

    def with_averages(self, form: Form) -> tuple[Form, Array]:
        """`form`, which extends `base`, with the rows that tie scenarios together; and those rows' numbers in it."""
        plain = np.array([row for row, tail in self.tails.items() if not tail and self.has_recourse[row]], dtype=int)
        averaged = list(range(form.shape[0], form.shape[0] + len(plain)))
        if plain.size:
            form = form.with_rows(
                [self.form.row_names[i] for i in plain], self.terms(plain), self.form.sense[plain], self.form.rhs[plain]
            )
        thresholds = []
        for row, tail in ((row, tail) for row, tail in self.tails.items() if tail):
            # CVaR of the shortfall is at most 0: threshold + excess / (1 - tail), on average.
            name, (m, n) = self.form.row_names[row], form.shape
            form = form.with_columns([Name("threshold", row), Name("excess", row)], [-np.inf, 0], np.inf)
            own = Triplets.certain([0, 0, 1, 1], [n, n + 1] * 2, [1, 1, -1, -1 / (1 - tail)], form.features)
            rhs = Entries.joined(self.form.rhs[[row]], Entries.certain([0.0], form.features))
            form = form.with_rows(
                [Name("tail_of", row), name], Triplets.joined(self.terms(np.array([row])), own), AT_LEAST, rhs
            )
            averaged.append(m + 1)
            thresholds.append(n)
        if thresholds:  # each is one number for all scenarios, as a decision is
            first = [*range(form.decisions), *thresholds]
            order = np.append(first, np.setdiff1d(np.arange(form.shape[1]), first))
            form = form.part(np.arange(form.shape[0]), order, len(first))
        return form, np.array(averaged, dtype=int)


class Service:
    """What a decision achieves on the relaxed rows, and what meeting them adds to each scenario's loss."""

    def __init__(self, relaxed: Relaxed, engine: Engine) -> None:
        self.relaxed, self.engine = relaxed, engine
        self._direct = [event for event in relaxed.events if not relaxed.has_recourse[event.rows].any()]
        self._rows = np.concatenate([np.zeros(0, dtype=int), *(event.rows for event in self._direct)])

    @cached_property
    def _with_recourse(self) -> dict[Event, tuple[Engine, ...]]:
        """For each event on recourse: its blocks without its rows, and with them."""
        relaxed, engines = self.relaxed, {}
        structure = Structure(relaxed.form)
        for event in (event for event in relaxed.events if event not in self._direct):
            blocks = structure.row_block[event.rows]
            rows = relaxed.kept[np.isin(structure.row_block[relaxed.kept], blocks)]
            later = np.arange(relaxed.form.decisions, relaxed.form.shape[1])
            columns = np.append(
                np.arange(relaxed.form.decisions), later[np.isin(structure.column_block[later], blocks)]
            )
            pair = (self.engine.of(relaxed.form.part(own, columns)) for own in (rows, np.append(rows, event.rows)))
            engines[event] = tuple(pair)
        return engines

    def shares(self, x: Array, average: Average) -> tuple[Array, Array]:
        """The share of scenarios in which each event is met, and the cost of meeting them by scenario.

        Where recourse can meet an event at a price, it does so in the cheapest scenarios, up to the level.
        """
        sample, weights = average.sample, average.weights
        met: dict[Any, Array] = {}
        extra = np.zeros(len(sample))
        if self._direct:
            left = self.relaxed.terms(self._rows).times(x, len(self._rows)).each(sample.features)
            right = self.relaxed.form.rhs[self._rows].each(sample.features)
            holds = left >= right - FEASIBILITY / 10 * np.abs(right).max(axis=1, keepdims=True) - 1e-12
            starts = np.cumsum([0, *(len(event.rows) for event in self._direct[:-1])])
            met.update(zip(self._direct, np.logical_and.reduceat(holds, starts) @ weights))
        for event, (without, within) in self._with_recourse.items() if len(met) < len(self.relaxed.events) else ():
            free = without.losses(x, sample)
            price = np.nan_to_num(within.losses(x, sample) - free, nan=np.inf, posinf=np.inf)
            price[price <= 1e-7 * np.abs(free[np.isfinite(free)]).max(initial=0)] = 0
            order = np.argsort(price, kind="stable")
            chosen = order[(np.cumsum(weights[order]) - weights[order] < event.level - 1e-12) | (price[order] == 0)]
            chosen = chosen[np.isfinite(price[chosen])]
            met[event] = weights[chosen].sum()
            extra[chosen] += price[chosen]
        return np.array([met[event] for event in self.relaxed.events]), extra

    @cached_property
    def _joint(self) -> tuple[Engine, Array]:
        form, rows = self.relaxed.with_averages(self.relaxed.base)
        return self.engine.of(form), rows

    def outcome(self, x: Array, average: Average, losses: Array) -> tuple[Array, pd.DataFrame]:
        """The losses with the relaxed rows honoured, and a row of target and achieved for each."""
        rows: dict[str, Any] = {}
        relaxed, is_feasible = self.relaxed, np.isfinite(losses).all()
        if relaxed.means.size and is_feasible:
            sides = relaxed.terms(relaxed.means).times(x, len(relaxed.means)), relaxed.form.rhs[relaxed.means]
            left, right = (side.weighted(average.sample.features, average.weights) for side in sides)
            rows.update(_achieved(relaxed.form, relaxed.means, left, right))
        if relaxed.ties and is_feasible:
            engine, averaged = self._joint
            losses, left, right = engine.jointly(x, average, averaged)
            rows.update(_achieved(engine.original, averaged, left, right))
        if self.relaxed.events:
            shares, extra = self.shares(x, average)
            losses = losses + extra
            rows.update(
                {e.name: (e.level, share, share - e.level + 1e-9) for e, share in zip(self.relaxed.events, shares)}
            )
        return losses, pd.DataFrame(list(rows.values()), list(rows), ["target", "achieved", "room"], dtype=float)


def _achieved(form: Form, rows: Array, left: Array, right: Array) -> dict[str, tuple[float, ...]]:
    """Each row's target, what it achieved and its room, as a planner writes the row: not negated into >=."""
    terms = form.matrix
    is_positive = terms.value.at(np.ones((form.features, 1)))[:, 0] > 0
    sign = np.where(np.bincount(terms.row, is_positive, form.shape[0])[rows] > 0, 1, -1)
    room = np.where(form.sense[rows] == EQUAL, -np.abs(left - right), left - right) + 1e-6 * (1 + np.abs(right))
    return dict(zip((str(form.row_names[row]) for row in rows), zip(sign * right + 0.0, sign * left + 0.0, room)))
