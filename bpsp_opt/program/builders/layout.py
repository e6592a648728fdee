"""`Layout`: every number of a program gets a *slot*, so that two builds can be compared as two vectors.

Rows and columns are matched by name. A term that a build lacks is a zero, and so is every term of a recourse
variable that it has fixed or does not use. Any other difference is one of structure.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints, sum_by
from bpsp_opt.errors import ModelError
from bpsp_opt.program.builders.affine import NOISE
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Form, Name
from bpsp_opt.program.polynomials import NONE, Call, Nonlinear, Terms
from bpsp_opt.program.reading import Reading

# A slot is a row and a column. These stand for the rows that are no constraint; a square's is SQUARES - column.
COST, LOWER, UPPER, CURVED, SQUARES = -1, -2, -3, -4, -5
CONSTANT = -1  # the column of a right-hand side, and of the objective's constant
WIDTH = 1 << 31  # more than there are columns


class StructureChange(ModelError):
    """Two builds differ in more than their numbers. The message names the part that does."""


def _numbered(names: list[Name]) -> Iterator[tuple[Name, int]]:
    """With a count of each name's earlier uses: a ranged constraint has two rows."""
    seen: Counter[Name] = Counter()
    for name in names:
        yield name, seen[name]
        seen[name] += 1


def _rewritten(terms: Terms, number: Callable[[float], tuple[int, float]], column: Callable[[int], int]) -> Terms:
    """Nonlinear terms, with a feature and a factor for each of their numbers, and with new columns."""
    new = []
    for (_, first, second), value in terms:
        feature, value = number(value)
        if isinstance(first, Call):
            first = Call(first.function, tuple(_rewritten(arg, number, column) for arg in first.args))
        elif first != NONE:
            first = column(first)
        new.append(((feature, first, second if second == NONE else column(second)), value))
    return tuple(new)


class Layout:
    """The rows are those of `first`. Slots and columns are added as later builds show them."""

    def __init__(self, first: Reading) -> None:
        self.first, form = first, first.form
        self._rows = {key: i for i, key in enumerate(_numbered(form.row_names))}
        self._columns = {key: j for j, key in enumerate(_numbered(form.column_names))}
        self._kinds = self._kinds_of(form)
        self._curved = self._curved_parts(form, np.arange(form.shape[0]), np.arange(form.shape[1]))[0]
        self._slots = pd.Index([], dtype=np.int64)
        self._absent = np.zeros(0)  # each slot's number in a build that lacks it
        self.numbers(first)

    def __len__(self) -> int:
        return len(self._slots)

    def padded(self, numbers: Floats) -> Floats:
        """An earlier build's numbers, with the slots that have been added since."""
        return np.append(numbers, self._absent[len(numbers) :]) if len(numbers) < len(self) else numbers

    def numbers(self, reading: Reading) -> Floats:
        """One for each slot."""
        form = reading.form
        if reading.sign != self.first.sign:
            raise StructureChange("the sense of the objective")
        rows, signs = self._matched_rows(form)
        columns = self.matched_columns(form)
        self._check_sets(form, rows, columns)
        shapes, curved = self._curved_parts(form, rows, columns)
        for row in shapes.keys() | self._curved.keys():
            if shapes.get(row) != self._curved.get(row):
                raise StructureChange(f"the nonlinear terms of {self._constraint(row)}")
        terms, squares = form.matrix, form.quadratic
        pairs = np.sort([columns[squares.row], columns[squares.column]], axis=0)
        parts: list[tuple[Any, Any, Floats]] = [
            (COST, [CONSTANT], form.offset.base),
            (COST, columns, form.cost.base),
            (LOWER, columns, form.lower),
            (UPPER, columns, form.upper),
            (rows, CONSTANT, signs * form.rhs.base),
            (rows[terms.row], columns[terms.column], signs[terms.row] * terms.value.base),
            (SQUARES - pairs[0], pairs[1], squares.value.base),
            (CURVED, np.arange(len(curved)), curved),
        ]
        keys = np.concatenate([np.asarray(row, np.int64) * WIDTH + column + 1 for row, column, _ in parts])
        values = np.concatenate([values for _, _, values in parts])
        return self._in_slots(keys[np.isfinite(values)], values[np.isfinite(values)])

    def _in_slots(self, keys: Ints, values: Floats) -> Floats:
        slots = self._slots.get_indexer(keys)
        if (slots < 0).any():
            new, first = np.unique(keys[slots < 0], return_index=True)
            is_bound = np.isin(new // WIDTH, (LOWER, UPPER))
            self._absent = np.append(self._absent, np.where(is_bound, values[slots < 0][first], 0))
            self._slots = self._slots.append(pd.Index(new))
            slots = self._slots.get_indexer(keys)
        numbers = self._absent.copy()
        numbers[slots] = sum_by(slots, values)[slots]
        return numbers

    def _constraint(self, row: int) -> str:
        return f"the constraint {self.first.form.row_names[row]}"

    def _matched_rows(self, form: Form) -> tuple[Ints, Floats]:
        """Each row's number here, and -1 where it was written the other way round."""
        own, rows = self.first.form, np.arange(form.shape[0])
        if form.row_names != own.row_names:
            keys = list(_numbered(form.row_names))
            if odd := self._rows.keys() ^ set(keys):
                names = [name for name, count in (*self._rows, *keys) if (name, count) in odd]
                name = min(names, key=lambda name: name.component == "implied")  # the user's own come first
                raise StructureChange(f"the constraint {name}")
            rows = np.array([self._rows[key] for key in keys])
        is_turned = form.sense != own.sense[rows]
        if (wrong := is_turned & (form.curved_rows | (form.sense == EQUAL) | (own.sense[rows] == EQUAL))).any():
            raise StructureChange(f"the sense of {self._constraint(rows[wrong][0])}")
        return rows, np.where(is_turned, -1.0, 1.0)

    @staticmethod
    def _kinds_of(form: Form) -> Ints:
        return np.column_stack([form.integer, np.isfinite(form.lower), np.isfinite(form.upper)]).astype(int)

    def matched_columns(self, form: Form) -> Ints:
        """Each column's number here."""
        own, columns, kinds = self.first.form, np.arange(form.shape[1]), self._kinds_of(form)
        if odd := set(form.column_names[: form.decisions]) ^ set(own.column_names[: own.decisions]):
            raise StructureChange(f"the decision {min(map(str, odd))}")
        if form.column_names != own.column_names:
            known = self._columns
            columns = np.array([known.setdefault(key, len(known)) for key in _numbered(form.column_names)])
            self._kinds = np.vstack([self._kinds, kinds[columns >= len(self._kinds)]])
        if (wrong := np.flatnonzero((kinds != self._kinds[columns]).any(axis=1))).size:
            raise StructureChange(f"the domain of the variable {form.column_names[wrong[0]]}")
        return columns

    def _check_sets(self, form: Form, rows: Ints, columns: Ints) -> None:
        own = self.first.form
        cones = [(each.kind, rows[each.rows].tolist(), each.parameter) for each in form.cones]
        first_cones = [(each.kind, each.rows.tolist(), each.parameter) for each in own.cones]
        for cone, other in zip_longest(cones, first_cones):
            if cone != other:
                raise StructureChange(f"the cone of {self._constraint((other or cone)[1][0][0])}")
        if [(s.level, columns[s.columns].tolist()) for s in form.sos] != [
            (s.level, s.columns.tolist()) for s in own.sos
        ]:
            raise StructureChange("the members of an SOS constraint")

    @staticmethod
    def _curved_parts(form: Form, rows: Ints, columns: Ints) -> tuple[dict[int, Terms], Floats]:
        """Each row's nonlinear terms without their numbers, and those numbers."""
        numbers: list[float] = []

        def taken(value: float) -> tuple[int, float]:
            numbers.append(value)
            return NONE, 1.0

        in_order = sorted(form.nonlinear, key=lambda term: rows[term.row])
        shapes = {int(rows[term.row]): _rewritten(term.terms, taken, columns.item) for term in in_order}
        return shapes, np.array(numbers, dtype=float)

    def _places(self) -> tuple[Ints, Ints]:
        row, column = np.divmod(self._slots.to_numpy(), WIDTH)
        return row, column - 1

    def labels(self, slots: Ints) -> list[str]:
        """Where these numbers stand, in the user's names."""
        names, rows = [name for name, _ in self._columns], self.first.form.row_names

        def label(row: int, column: int) -> str:
            if row == CURVED:
                return f"nonlinear number {column}"
            where = {COST: "objective", LOWER: "lower bound", UPPER: "upper bound"}.get(row)
            where = where or (str(rows[row]) if row >= 0 else f"objective: {names[SQUARES - row]} times")
            return f"{where}: {'constant' if column == CONSTANT else names[column]}"

        return [label(row, column) for row, column in zip(*(part[slots].tolist() for part in self._places()))]

    def difference(self, first: Floats, second: Floats) -> str | None:
        """Where two builds differ, if they do."""
        slots = np.flatnonzero(~np.isclose(self.padded(first), self.padded(second), rtol=NOISE, atol=0))
        return self.labels(slots[:1])[0] if slots.size else None

    def form(self, numbers: Floats, varying: Ints, factors: Floats, given: int) -> Form:
        """With these numbers, except that the `varying` slots are factors x the features after the first `given`."""
        own, (row, column), count = self.first.form, self._places(), given + len(varying)
        feature, value = np.full(len(self), NONE), self.padded(numbers).copy()
        feature[varying], value[varying] = given + np.arange(len(varying)), factors
        names = [name for name, _ in self._columns]

        def entries(chosen: Any, entry: Ints, size: int) -> Entries:
            return Entries.summed(entry[chosen], feature[chosen], value[chosen], size, count)

        def triplets(chosen: Any, rows: Ints) -> Triplets:
            return Triplets.summed(rows[chosen], column[chosen], feature[chosen], value[chosen], count)

        curved = zip(feature[row == CURVED].tolist(), value[row == CURVED].tolist())
        form = replace(
            own,
            lower=np.full(len(names), -np.inf),
            upper=np.full(len(names), np.inf),
            integer=self._kinds[:, 0] > 0,
            cost=entries((row == COST) & (column != CONSTANT), column, len(names)),
            offset=entries((row == COST) & (column == CONSTANT), 0 * row, 1),
            quadratic=triplets(row <= SQUARES, SQUARES - row),
            matrix=triplets((row >= 0) & (column != CONSTANT), row),
            rhs=entries((row >= 0) & (column == CONSTANT), row, own.shape[0]),
            column_names=names,
            nonlinear=[Nonlinear.of(i, _rewritten(t, lambda _: next(curved), int)) for i, t in self._curved.items()],
        )
        for side, sense, word in ((LOWER, AT_LEAST, "lower"), (UPPER, AT_MOST, "upper")):
            fixed, moving = np.flatnonzero((row == side) & (feature == NONE)), (row == side) & (feature != NONE)
            getattr(form, word)[column[fixed]] = value[fixed]
            bounded, new_row = column[moving], np.cumsum(moving) - 1  # an uncertain bound becomes a row
            form = form.with_rows(
                [Name(f"{names[j].component}_{word}_bound", names[j].key) for j in bounded],
                Triplets.certain(new_row[moving], bounded, np.ones(len(bounded)), count),
                sense,
                entries(moving, new_row, len(bounded)),
            )
        return form
