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

from bpsp_opt.arrays import Array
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
    rows: Array  # one line of row numbers per cone
    parameter: Any = None


class Sos(NamedTuple):
    level: int
    columns: Array  # in the order of their weights


@dataclass(frozen=True)
class Form:
    decisions: int
    lower: Array
    upper: Array
    integer: Array
    cost: Entries
    offset: Entries
    quadratic: Triplets
    matrix: Triplets
    sense: Array
    rhs: Entries
    column_names: list[Name]
    row_names: list[Name]
    cones: list[Cones] = field(default_factory=list)
    nonlinear: list[Nonlinear] = field(default_factory=list)
    sos: list[Sos] = field(default_factory=list)
    start: dict[Name, float] = field(default_factory=dict)  # the user's values, for a local solver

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
    def binary(self) -> Array:
        return self.integer & (self.lower == 0) & (self.upper == 1)

    @cached_property
    def curved_rows(self) -> Array:
        """Those in a cone, or with nonlinear terms."""
        rows = np.zeros(len(self.sense), dtype=bool)
        rows[[term.row for term in self.nonlinear]] = True
        for cones in self.cones:
            rows[cones.rows] = True
        return rows

    def with_columns(self, names: list[Name], lower: Any, upper: Any, cost: Any = 0.0, integer: bool = False) -> "Form":
        """With more recourse columns at the end."""
        count = len(names)
        return replace(
            self,
            lower=np.append(self.lower, np.broadcast_to(lower, count)),
            upper=np.append(self.upper, np.broadcast_to(upper, count)),
            integer=np.append(self.integer, np.full(count, integer)),
            cost=Entries.joined(self.cost, Entries.certain(np.broadcast_to(cost, count), self.features)),
            column_names=[*self.column_names, *names],
        )

    def with_terms(self, terms: Triplets) -> "Form":
        return replace(self, matrix=Triplets.joined(self.matrix, terms))

    def with_rows(self, names: list[Name], terms: Triplets, sense: Any, rhs: Entries) -> "Form":
        """With more rows at the end, which `terms` numbers from 0."""
        return replace(
            self.with_terms(Triplets(terms.row + len(self.sense), terms.column, terms.value)),
            sense=np.append(self.sense, np.broadcast_to(sense, len(names))),
            rhs=Entries.joined(self.rhs, rhs),
            row_names=[*self.row_names, *names],
        )

    def part(self, rows: Array, columns: Array, decisions: int | None = None) -> "Form":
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
            nonlinear=[t.moved(new_row[t.row], new_column) for t in self.nonlinear if new_row[t.row] >= 0],
            sos=[Sos(s.level, new_column[s.columns]) for s in self.sos if (new_column[s.columns] >= 0).all()],
        )
