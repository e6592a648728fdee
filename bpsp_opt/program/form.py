"""The two-stage form that every program is read into, whatever its language.

    minimise   offset + cost . z + sum of quadratic terms
    such that  (matrix z + nonlinear terms) (sense) rhs,  lower <= z <= upper

The first `decisions` columns are fixed before the outcome is known; the others are recourse. The rows of
a cone have sense >=, and mean that left minus right lies in the cone.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from bpsp_opt.arrays import Floats, Ints, Mask
from bpsp_opt.program.entries import Entries, Triplets, numbering
from bpsp_opt.program.polynomials import Nonlinear

AT_MOST, EQUAL, AT_LEAST = -1, 0, 1


class Name(NamedTuple):
    """A component of the user's program, and the index within it (None for a scalar)."""

    component: str
    key: Any = None

    def __str__(self) -> str:
        if self.key is None:
            return self.component
        return f"{self.component}[{','.join(map(str, self.key if isinstance(self.key, tuple) else [self.key]))}]"


class Cones(NamedTuple):
    """Cones of one kind and size: "soc", "psd", "exp", "power" or "genpower", as Clarabel orders them."""

    kind: str
    rows: Ints  # one line of row numbers per cone
    parameter: Any = None


class Sos(NamedTuple):
    level: int
    columns: Ints  # in the order of their weights


@dataclass(frozen=True)
class Form:
    decisions: int
    lower: Floats
    upper: Floats
    integer: Mask
    cost: Entries
    offset: Entries
    quadratic: Triplets
    matrix: Triplets
    sense: Ints
    rhs: Entries
    column_names: list[Name]
    row_names: list[Name]
    cones: list[Cones] = field(default_factory=list)
    nonlinear: list[Nonlinear] = field(default_factory=list)
    sos: list[Sos] = field(default_factory=list)
    start: dict[Name, float] = field(default_factory=dict)  # the user's values, for a local solver
    sizes: Floats | None = None  # the columns' typical magnitudes, once estimated; NaN where unknown

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.sense), len(self.lower)

    @property
    def features(self) -> int:
        return self.rhs.slopes.shape[1]

    @property
    def is_linear(self) -> bool:
        return not (len(self.quadratic) or self.cones or self.nonlinear or self.sos)

    @property
    def binary(self) -> Mask:
        """The integer columns that have just two values."""
        return self.integer & (self.upper - self.lower == 1)

    @cached_property
    def curved_rows(self) -> Mask:
        """Those in a cone, or with nonlinear terms."""
        rows = np.zeros(len(self.sense), dtype=bool)
        rows[[term.row for term in self.nonlinear]] = True
        for cones in self.cones:
            rows[cones.rows] = True
        return rows

    @property
    def certain_linear_rows(self) -> Mask:
        has_uncertain_term = np.bincount(self.matrix.row, self.matrix.value.uncertain, self.shape[0]) > 0
        return ~(self.rhs.uncertain | has_uncertain_term | self.curved_rows)

    @property
    def rows_with_recourse(self) -> Mask:
        return np.bincount(self.matrix.row, self.matrix.column >= self.decisions, self.shape[0]) > 0

    def relaxed(self) -> Form:
        """The continuous relaxation."""
        return replace(self, integer=np.zeros_like(self.integer), sos=[])

    def with_columns(
        self, names: list[Name], lower: ArrayLike, upper: ArrayLike, integer: bool = False, size: ArrayLike = np.nan
    ) -> Form:
        """With more recourse columns at the end."""
        count = len(names)
        return replace(
            self,
            lower=np.append(self.lower, np.broadcast_to(lower, count)),
            upper=np.append(self.upper, np.broadcast_to(upper, count)),
            integer=np.append(self.integer, np.full(count, integer)),
            cost=Entries.joined(self.cost, Entries.certain(np.zeros(count), self.features)),
            column_names=[*self.column_names, *names],
            sizes=None if self.sizes is None else np.append(self.sizes, np.broadcast_to(size, count)),
        )

    def with_terms(self, terms: Triplets) -> Form:
        return replace(self, matrix=Triplets.joined(self.matrix, terms))

    def with_rows(self, names: list[Name], terms: Triplets, sense: ArrayLike, rhs: Entries) -> Form:
        """With more rows at the end, which `terms` numbers from 0."""
        return replace(
            self.with_terms(Triplets(terms.row + len(self.sense), terms.column, terms.value)),
            sense=np.append(self.sense, np.broadcast_to(sense, len(names))),
            rhs=Entries.joined(self.rhs, rhs),
            row_names=[*self.row_names, *names],
        )

    def part(self, rows: Ints, columns: Ints, decisions: int | None = None) -> Form:
        """Some rows and columns. Cones, nonlinear terms and SOS sets must be wholly in or out."""
        new_row, new_column = numbering(rows, self.shape[0]), numbering(columns, self.shape[1])
        cones = [c._replace(rows=new_row[c.rows[new_row[c.rows[:, 0]] >= 0]]) for c in self.cones]
        return Form(
            decisions=self.decisions if decisions is None else decisions,
            lower=self.lower[columns],
            upper=self.upper[columns],
            integer=self.integer[columns],
            cost=self.cost[columns],
            offset=self.offset,
            quadratic=self.quadratic.renumbered(new_column, new_column),
            matrix=self.matrix.renumbered(new_row, new_column),
            sense=self.sense[rows],
            rhs=self.rhs[rows],
            column_names=[self.column_names[j] for j in columns.tolist()],
            row_names=[self.row_names[i] for i in rows.tolist()],
            cones=[c for c in cones if len(c.rows)],
            start=self.start,
            sizes=None if self.sizes is None else self.sizes[columns],
            nonlinear=[t.moved(new_row[t.row], new_column) for t in self.nonlinear if new_row[t.row] >= 0],
            sos=[Sos(s.level, new_column[s.columns]) for s in self.sos if (new_column[s.columns] >= 0).all()],
        )
