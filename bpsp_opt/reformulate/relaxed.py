"""The rows that `relax` takes out of a form, and the rows that stand for those that hold on average."""

from copy import copy
from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt.arrays import Floats, Ints, sum_by
from bpsp_opt.errors import ModelError
from bpsp_opt.program.entries import Entries, Triplets, numbering
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Form, Name
from bpsp_opt.program.problem import as_list
from bpsp_opt.program.reading import Reading
from bpsp_opt.program.relaxations import Chance, OnAverage
from bpsp_opt.program.samples import Average
from bpsp_opt.reformulate import cones
from bpsp_opt.reformulate.magnitudes import Magnitudes, Typical
from bpsp_opt.reformulate.subtotals import Subtotals

TOLERANCE = 1e-7  # a row holds if it is missed by no more than this share of its typical size


@dataclass(frozen=True, eq=False)
class Event:
    """Rows that must hold together with probability `level`."""

    name: str
    rows: Ints
    level: float


class Relaxed:
    """`form` has every relaxed row as >= or ==. `base` lacks them, and `kept` numbers the rows that it has.

    Rows that hold on average are of three kinds. `means` have no recourse, so their mean is a plain row.
    `tying` have recourse, and tie the scenarios together. So do `tails`, which limit a row's CVaR.
    """

    def __init__(
        self, reading: Reading, relax: list[Chance | OnAverage], typical: Typical, as_written: bool = False
    ) -> None:
        listed = [(item, _rows(reading, item)) for item in relax]
        every = np.concatenate([np.zeros(0, dtype=int), *(rows for _, rows in listed)])
        if len(np.unique(every)) < len(every):
            raise ModelError("A constraint appears twice in `relax`. To give it two levels, write it twice.")
        self.events = [
            event for item, rows in listed if isinstance(item, Chance) for event in _events(reading.form, item, rows)
        ]
        averaged = [(int(row), item.tail) for item, rows in listed if isinstance(item, OnAverage) for row in rows]
        self.tails = {row: tail for row, tail in averaged if tail is not None}
        self.subtotals = Subtotals(reading.form, np.arange(reading.form.shape[0]) if as_written else every)
        self.form = self.base = form = _with_linear_rows(self.subtotals.form, every)
        self.has_recourse = form.rows_with_recourse
        plain = np.array([row for row, tail in averaged if tail is None], dtype=int)
        self.means, self.tying = plain[~self.has_recourse[plain]], plain[self.has_recourse[plain]]
        self.kept = np.setdiff1d(np.arange(form.shape[0]), every)
        if not every.size:
            return
        if equalities := [row for row in np.setdiff1d(every, plain) if form.sense[row] == EQUAL]:
            raise ModelError(f"{form.row_names[equalities[0]]} is an equality. A level or a tail needs an inequality.")
        signs = np.where((form.sense == AT_MOST) & np.isin(np.arange(form.shape[0]), every), -1, 1)
        terms = replace(form.matrix, value=form.matrix.value.times(signs[form.matrix.row]))
        # A relaxed row may be all that shows how large a column is, so sizes are found before it goes.
        magnitudes = Magnitudes(cones.in_product_form(form), typical)
        self.row_sizes: Floats = 2**magnitudes.rows
        self.form = replace(
            form, matrix=terms, rhs=form.rhs.times(signs), sense=form.sense * signs, sizes=2**magnitudes.columns
        )
        self.base = self.form.part(self.kept, np.arange(form.shape[1]))

    def __bool__(self) -> bool:
        return len(self.kept) < self.form.shape[0]

    @property
    def ties_scenarios(self) -> bool:
        return bool(self.tying.size or self.tails)

    @property
    def averaged(self) -> Ints:
        """All the rows that hold on average, in the order in which they are reported."""
        return np.concatenate([self.means, self.tying, np.array(list(self.tails), dtype=int)])

    def terms(self, rows: Ints) -> Triplets:
        return self.form.matrix.renumbered(numbering(rows, self.form.shape[0]), np.arange(self.form.shape[1]))

    def forced_by(self, event: Event) -> tuple[Ints, Floats] | None:
        """The columns and their values, if the event holds only with each at a bound, as "no shortage" does.

        Its rows then need not join those columns' blocks into one.
        """
        terms, rhs = self.terms(event.rows), self.form.rhs[event.rows]
        if terms.value.slopes.nnz or rhs.slopes.nnz or (terms.column < self.form.decisions).any():
            return None
        values = np.where(terms.value.base > 0, self.form.upper[terms.column], self.form.lower[terms.column])
        if not np.isfinite(values).all() or len(np.unique(terms.column)) < len(terms):
            return None
        is_forcing = np.array_equal(sum_by(terms.row, terms.value.base * values, len(rhs)), rhs.base)
        return (terms.column, values) if is_forcing and terms.value.base.all() else None

    def raised(self, margins: Floats) -> Relaxed:
        """With each of the `averaged` rows asking for that much more."""
        raised, base = copy(self), self.form.rhs.base.copy()
        base[self.averaged] += margins
        raised.form = replace(self.form, rhs=replace(self.form.rhs, base=base))
        return raised

    def with_means(self, form: Form, average: Average) -> Form:
        """`form`, which extends `base`, with the mean of each row that has no recourse."""
        if not self.means.size:
            return form
        terms, features = self.terms(self.means), average.sample.features
        left = Entries.certain(terms.value.weighted(features, average.weights), form.features)
        right = Entries.certain(self.form.rhs[self.means].weighted(features, average.weights), form.features)
        terms = replace(terms, value=left).where(left.base != 0)
        return form.with_rows(self._names(self.means), terms, self.form.sense[self.means], right)

    def with_ties(self, form: Form) -> tuple[Form, Ints]:
        """`form`, which extends `base`, with the rows that tie scenarios together; and their numbers in it."""
        rows = list(range(form.shape[0], form.shape[0] + len(self.tying)))
        if rows:
            own = self.tying
            form = form.with_rows(self._names(own), self.terms(own), self.form.sense[own], self.form.rhs[own])
        thresholds = []
        for row, tail in self.tails.items():
            # The CVaR of the shortfall is at most 0: on average, threshold + excess / (1 - tail) <= 0.
            m, n = form.shape
            columns = [Name("threshold", row), Name("excess", row)]
            form = form.with_columns(columns, [-np.inf, 0], np.inf, size=self.row_sizes[row])
            added = Triplets.certain([0, 0, 1, 1], [n, n + 1] * 2, [1, 1, -1, -1 / (1 - tail)], form.features)
            terms = Triplets.joined(self.terms(np.array([row])), added)
            rhs = Entries.joined(self.form.rhs[np.array([row])], Entries.certain([0.0], form.features))
            form = form.with_rows([Name("tail_of", row), self.form.row_names[row]], terms, AT_LEAST, rhs)
            rows.append(m + 1)
            thresholds.append(n)
        if thresholds:  # each is one number for all scenarios, as a decision is
            first = [*range(form.decisions), *thresholds]
            order = np.append(first, np.setdiff1d(np.arange(form.shape[1]), first))
            form = form.part(np.arange(form.shape[0]), order, len(first))
        return form, np.array(rows, dtype=int)

    def _names(self, rows: Ints) -> list[Name]:
        return [self.form.row_names[row] for row in rows]


def _rows(reading: Reading, item: Chance | OnAverage) -> Ints:
    parts = [(constraint, reading.rows_of(constraint)) for constraint in as_list(item.constraint)]
    for constraint, rows in parts or [("an empty list", np.zeros(0, dtype=int))]:
        name = getattr(constraint, "name", constraint)
        if not rows.size:
            raise ModelError(
                f"{type(item).__name__} names {str(name() if callable(name) else name)[:80]!r}, which is not an "
                "active equality or inequality of the program. Pass the program's own constraint object."
            )
    return np.concatenate([rows for _, rows in parts])


def _events(form: Form, item: Chance, rows: Ints) -> list[Event]:
    names = [form.row_names[row] for row in rows]
    if item.joint:
        return [Event(" and ".join(dict.fromkeys(name.component for name in names)), rows, item.level)]
    by_name: dict[Name, list[int]] = {}  # the two sides of a ranged row are one event
    for name, row in zip(names, rows):
        by_name.setdefault(name, []).append(row)
    return [Event(str(name), np.array(own), item.level) for name, own in by_name.items()]


def _with_linear_rows(form: Form, rows: Ints) -> Form:
    """With the nonlinear part of each of these rows moved to a column and a row of its own."""
    for i, term in enumerate(form.nonlinear):
        if term.row in rows:
            name, (m, n), features = Name("nonlinear_part", int(term.row)), form.shape, form.features
            moved = [*form.nonlinear[:i], replace(term, row=m), *form.nonlinear[i + 1 :]]
            form = form.with_columns([name], -np.inf, np.inf)
            form = form.with_terms(Triplets.certain([term.row], n, 1.0, features))
            form = form.with_rows(
                [name], Triplets.certain([0], n, -1.0, features), EQUAL, Entries.certain([0], features)
            )
            form = replace(form, nonlinear=moved)
    return form
