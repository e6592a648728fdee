"""`Instance`: a deterministic program in arrays, as solvers take it."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask, Sparse
from bpsp_opt.program.entries import numbering
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Cones, Sos
from bpsp_opt.program.polynomials import Nonlinear


@dataclass(frozen=True)
class Instance:
    """As `Form`, with numbers for entries. The objective is offset + cost . z + z' quadratic z."""

    cost: Floats
    lower: Floats
    upper: Floats
    integer: Mask
    matrix: Sparse
    sense: Ints
    rhs: Floats
    offset: float = 0.0
    quadratic: Sparse | None = None  # symmetric
    cones: list[Cones] = field(default_factory=list)
    nonlinear: list[tuple[Nonlinear, Floats]] = field(default_factory=list)  # each with its features
    sos: list[Sos] = field(default_factory=list)
    is_coupled: bool = False  # some rows span all scenarios, which makes the simplex method slow
    is_minimax: bool = False  # the objective is the largest of several
    start: Floats | None = None  # for a local solver; NaN where there is no guess

    @property
    def is_linear(self) -> bool:
        return self.quadratic is None and not (self.cones or self.nonlinear or self.sos)

    @property
    def is_discrete(self) -> bool:
        return bool(self.integer.any() or self.sos)

    @property
    def plain_rows(self) -> Mask:
        """The rows that are in no cone."""
        plain = np.ones(len(self.rhs), dtype=bool)
        for cones in self.cones:
            plain[cones.rows] = False
        return plain

    def objective(self, z: Floats) -> float:
        squares = 0.0 if self.quadratic is None else z @ (self.quadratic @ z)
        return float(self.offset + self.cost @ z + squares)

    def gradient(self, z: Floats) -> Floats:
        return self.cost if self.quadratic is None else self.cost + 2 * (self.quadratic @ z)

    def rounded(self, z: Floats) -> Floats:
        """The nearest point with whole integers that is within the bounds."""
        return np.clip(np.where(self.integer, np.rint(z), z), self.lower, self.upper)

    def relaxed(self) -> Instance:
        return replace(self, integer=np.zeros_like(self.integer))

    def fixing(self, columns: Mask, z: Floats) -> Instance:
        """With those columns fixed at their values in `z`."""
        return replace(
            self,
            lower=np.where(columns, z, self.lower),
            upper=np.where(columns, z, self.upper),
            integer=self.integer & ~columns,
        )

    def part(self, rows: Mask, columns: Mask, z: Floats) -> Instance:
        """Some rows and columns of a linear or conic instance, with the other columns held at `z`."""
        held = np.where(columns, 0.0, z)
        new_row = numbering(np.flatnonzero(rows), len(rows))
        cones = [own._replace(rows=new_row[own.rows[rows[own.rows[:, 0]]]]) for own in self.cones]
        squares = None if self.quadratic is None else self.quadratic[columns][:, columns]
        return Instance(
            cost=self.gradient(held)[columns],
            lower=self.lower[columns],
            upper=self.upper[columns],
            integer=self.integer[columns],
            matrix=self.matrix[:, columns][rows],
            sense=self.sense[rows],
            rhs=(self.rhs - self.matrix @ held)[rows],
            offset=self.objective(held),
            quadratic=squares if squares is not None and squares.nnz else None,
            cones=[own for own in cones if len(own.rows)],
            is_coupled=self.is_coupled,
        )

    def with_columns(self, count: int, lower: ArrayLike, upper: ArrayLike, cost: ArrayLike = 0.0) -> Instance:
        """With more continuous columns at the end."""
        width = len(self.cost) + count
        return replace(
            self,
            cost=np.append(self.cost, np.broadcast_to(cost, count)),
            lower=np.append(self.lower, np.broadcast_to(lower, count)),
            upper=np.append(self.upper, np.broadcast_to(upper, count)),
            integer=np.append(self.integer, np.zeros(count, dtype=bool)),
            start=None if self.start is None else np.append(self.start, np.full(count, np.nan)),
            matrix=resized(self.matrix, len(self.rhs), width),
            quadratic=None if self.quadratic is None else resized(self.quadratic, width, width),
        )

    def with_rows(self, matrix: Sparse, sense: ArrayLike, rhs: ArrayLike) -> Instance:
        """With more rows at the end. `matrix` may leave out the last columns."""
        count = matrix.shape[0]
        return replace(
            self,
            matrix=sparse.vstack([self.matrix, resized(matrix, count, len(self.cost))], format="csr"),
            sense=np.append(self.sense, np.broadcast_to(sense, count)),
            rhs=np.append(self.rhs, np.broadcast_to(rhs, count)),
        )

    def with_cones(self, kind: str, *parts: tuple[Sparse, ArrayLike]) -> Instance:
        """With more cones of one kind. Part k is a matrix and constants, which give entry k of every cone."""
        count = parts[0][0].shape[0]
        rows = len(self.rhs) + np.arange(len(parts) * count).reshape(len(parts), count).T
        instance = self
        for matrix, constants in parts:
            instance = instance.with_rows(matrix, AT_LEAST, np.negative(constants))
        return replace(instance, cones=[*self.cones, Cones(kind, rows)])


def row_bounds(sense: Ints, rhs: Floats) -> tuple[Floats, Floats]:
    return np.where(sense == AT_MOST, -np.inf, rhs), np.where(sense == AT_LEAST, np.inf, rhs)


def violation(sense: Ints, surplus: Floats) -> Floats:
    """How far each row is from holding, given its left side less its right. Negative where it has room."""
    return np.where(sense == EQUAL, np.abs(surplus), -sense * surplus)


def resized(matrix: Sparse, rows: int, columns: int) -> Sparse:
    """Padded with zeros."""
    matrix = matrix if isinstance(matrix, sparse.csr_array) else sparse.csr_array(matrix)
    if matrix.shape == (rows, columns):
        return matrix
    starts = np.append(matrix.indptr, np.full(rows - matrix.shape[0], matrix.nnz))
    return sparse.csr_array((matrix.data, matrix.indices, starts), shape=(rows, columns))
