"""A deterministic program in arrays, as solvers take it, and what they give back."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array
from bpsp_opt.program.form import AT_LEAST, AT_MOST, Cones, Sos
from bpsp_opt.program.polynomials import Nonlinear

Status = Literal["optimal", "local", "time_limit", "infeasible", "unbounded"]


@dataclass(frozen=True)
class Flat:
    """As `Form`, with numbers for entries. The objective is offset + cost . z + z' quadratic z."""

    cost: Array
    lower: Array
    upper: Array
    integer: Array
    matrix: Any
    sense: Array
    rhs: Array
    offset: float = 0.0
    quadratic: Any = None  # sparse and symmetric
    cones: list[Cones] = field(default_factory=list)
    nonlinear: list[tuple[Nonlinear, Array]] = field(default_factory=list)  # each with its features
    sos: list[Sos] = field(default_factory=list)
    is_coupled: bool = False  # rows span all scenarios, so the simplex method takes time quadratic in them
    is_minimax: bool = False  # its objective is the largest of several
    start: Array = None  # for a local solver; NaN where there is no guess

    @property
    def is_linear(self) -> bool:
        return self.quadratic is None and not (self.cones or self.nonlinear or self.sos)

    @property
    def row_bounds(self) -> tuple[Array, Array]:
        return row_bounds(self.sense, self.rhs)

    @property
    def plain_rows(self) -> Array:
        plain = np.ones(len(self.rhs), dtype=bool)
        for cones in self.cones:
            plain[cones.rows] = False
        return plain

    def objective(self, z: Array) -> float:
        return float(self.offset + self.cost @ z + (0 if self.quadratic is None else z @ self.quadratic @ z))

    def with_columns(self, count: int, lower: Any, upper: Any, cost: Any = 0.0, integer: bool = False) -> "Flat":
        width = len(self.cost) + count
        return replace(
            self,
            cost=np.append(self.cost, np.broadcast_to(cost, count)),
            lower=np.append(self.lower, np.broadcast_to(lower, count)),
            upper=np.append(self.upper, np.broadcast_to(upper, count)),
            integer=np.append(self.integer, np.full(count, integer)),
            start=None if self.start is None else np.append(self.start, np.full(count, np.nan)),
            matrix=resized(self.matrix, len(self.rhs), width),
            quadratic=None if self.quadratic is None else resized(self.quadratic, width, width),
        )

    def with_rows(self, matrix: Any, sense: Any, rhs: Any) -> "Flat":
        count = matrix.shape[0]
        return replace(
            self,
            matrix=sparse.vstack([self.matrix, resized(matrix, count, len(self.cost))], format="csr"),
            sense=np.append(self.sense, np.broadcast_to(sense, count)),
            rhs=np.append(self.rhs, np.broadcast_to(rhs, count)),
        )


@dataclass(frozen=True)
class Answer:
    """`z` is None where no feasible point was found. `duals` are d(objective) / d(rhs)."""

    status: Status
    z: Array = None
    duals: Array = None
    gap: float = 0.0  # how far below the objective at z the proven bound lies


def row_bounds(sense: Array, rhs: Array) -> tuple[Array, Array]:
    return np.where(sense == AT_MOST, -np.inf, rhs), np.where(sense == AT_LEAST, np.inf, rhs)


def resized(matrix: Any, rows: int, columns: int) -> Any:
    """Padded with zeros."""
    matrix = sparse.csr_array(matrix)
    starts = np.append(matrix.indptr, np.full(rows - matrix.shape[0], matrix.nnz))
    return sparse.csr_array((matrix.data, matrix.indices, starts), shape=(rows, columns))
