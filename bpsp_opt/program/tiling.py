"""The extensive form: one copy of the shared part, and one copy of the blocks per scenario."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask, Sparse
from bpsp_opt.errors import ModelError
from bpsp_opt.program.form import Form, Name, Sos
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.structure import Structure

MAX_NONZEROS = 50_000_000


def check_size(form: Form, own_rows: Mask, own_columns: Mask, scenarios: int) -> None:
    size = scenarios * int(own_rows[form.matrix.row].sum() + own_rows.sum() + own_columns.sum())
    if size > MAX_NONZEROS:
        raise ModelError(
            f"The extensive form of {scenarios:,} scenarios would have {size:,} entries, past the limit of "
            f"{MAX_NONZEROS:,}. Use fewer scenarios, or hand the problem to mpi-sppy (bp.scenario_creator)."
        )


class _Places:
    """Where copies of rows, or of columns, go: the shared ones first, and then scenario by scenario."""

    def __init__(self, is_own: Mask, scenarios: int) -> None:
        self.is_own, self.scenarios = is_own, scenarios
        self.own, self.shared = np.flatnonzero(is_own), np.flatnonzero(~is_own)
        self.first = np.where(is_own, len(self.shared) + np.cumsum(is_own), np.cumsum(~is_own)) - 1
        self.total = len(self.shared) + scenarios * len(self.own)

    def of(self, items: Ints) -> Ints:
        """With a last axis of scenarios."""
        return self.first[items][..., None] + self.is_own[items][..., None] * len(self.own) * np.arange(self.scenarios)

    def of_cones(self, cones: Ints) -> Ints:
        """From one line of rows per cone, to one line per copy of a cone."""
        is_own = self.is_own[cones[:, 0]]
        copies = self.of(cones[is_own]).swapaxes(1, 2).reshape(-1, cones.shape[1])
        return np.concatenate([self.first[cones[~is_own]], copies])

    def tiled[T: np.generic](self, values: NDArray[T]) -> NDArray[T]:
        """`values` has one column, or one per scenario."""
        own = np.broadcast_to(values[self.own], (len(self.own), self.scenarios))
        return np.concatenate([values[self.shared, 0], own.T.ravel()])

    def names(self, names: list[Name]) -> list[Name]:
        own = [
            (component, key if isinstance(key, tuple) else (key,)) for component, key in (names[i] for i in self.own)
        ]
        split = {names[i].component for i in self.shared}  # one component cannot have two kinds of index
        return [names[i] for i in self.shared] + [
            Name(component + "_by_scenario" * (component in split), s if key == (None,) else (s, *key))
            for s in range(self.scenarios)
            for component, key in own
        ]


class Tiling:
    """`instance` has the constraints and no objective. `own_rows` and `own_columns` are copied per scenario."""

    def __init__(self, form: Form, own_rows: Mask, own_columns: Mask, features: Floats) -> None:
        scenarios = features.shape[1]
        check_size(form, own_rows, own_columns, scenarios)
        self.form, self.features = form, features
        self.rows, self.columns = rows, columns = _Places(own_rows, scenarios), _Places(own_columns, scenarios)
        shared, own = form.matrix.where(~own_rows[form.matrix.row]), form.matrix.where(own_rows[form.matrix.row])
        values = np.concatenate([shared.value.base, own.value.each(features).ravel()])
        row = np.concatenate([rows.first[shared.row], rows.of(own.row).ravel()])
        column = np.concatenate([columns.first[shared.column], columns.of(own.column).ravel()])
        cones = [group._replace(rows=rows.of_cones(group.rows)) for group in form.cones]
        places = columns.of(np.arange(form.shape[1] if form.nonlinear or form.sos else 0))
        start = np.array([form.start.get(name, np.nan) for name in form.column_names]) if form.start else None
        self.instance = Instance(
            cost=np.zeros(columns.total),
            lower=columns.tiled(form.lower[:, None]),
            upper=columns.tiled(form.upper[:, None]),
            integer=columns.tiled(form.integer[:, None]),
            matrix=sparse.csr_array((values, (row, column)), (rows.total, columns.total)),
            sense=rows.tiled(form.sense[:, None]),
            rhs=np.concatenate([form.rhs.base[rows.shared], form.rhs[rows.own].each(features).T.ravel()]),
            cones=cones,
            nonlinear=[
                (term.moved(rows.first[term.row] + s * len(rows.own), places[:, s]), features[:, s])
                for term in form.nonlinear
                for s in range(scenarios if own_rows[term.row] else 1)
            ],
            sos=[
                Sos(sos.level, places[sos.columns, s])
                for sos in form.sos
                for s in range(scenarios if own_columns[sos.columns].any() else 1)
            ],
            start=None if start is None else columns.tiled(start[:, None]),
        )

    @classmethod
    def of_blocks(cls, structure: Structure, features: Floats) -> Tiling:
        """With one copy of all that the scenarios share."""
        return cls(structure.form, structure.row_block >= 0, structure.column_block >= 0, features)

    @classmethod
    def of_recourse(cls, form: Form, features: Floats) -> Tiling:
        """With one copy of the decision, and of nothing else."""
        rows, columns = form.shape
        return cls(form, np.ones(rows, dtype=bool), np.arange(columns) >= form.decisions, features)

    def weighted(self, weights: Floats) -> Instance:
        """With the weighted sum of the scenarios' losses as its objective."""
        form, columns, features = self.form, self.columns, self.features
        shared = form.cost[columns.shared].weighted(features, weights)
        cost = np.concatenate([shared, (form.cost[columns.own].at(features) * weights).T.ravel()])
        offset = float(form.offset.weighted(features, weights)[0])
        return replace(self.instance, cost=cost, offset=offset, quadratic=self._quadratic(weights))

    def _quadratic(self, weights: Floats) -> Sparse | None:
        squares, columns = self.form.quadratic, self.columns
        if not len(squares):
            return None
        varies = columns.is_own[squares.row] | columns.is_own[squares.column]
        shared, own = squares.where(~varies), squares.where(varies)
        values = np.append(shared.value.weighted(self.features, weights), own.value.at(self.features) * weights)
        row = np.append(columns.first[shared.row], columns.of(own.row))
        column = np.append(columns.first[shared.column], columns.of(own.column))
        half = sparse.csr_array((values / 2, (row, column)), (columns.total, columns.total))
        return sparse.csr_array(half + half.T)

    def linear_losses(self) -> tuple[Sparse, Floats]:
        """Each scenario's loss without its squares: a sparse row, and a constant."""
        form, scenarios = self.form, self.features.shape[1]
        costly = np.flatnonzero(form.cost.uncertain | (form.cost.base != 0))
        entries = (form.cost[costly].each(self.features).T.ravel(), self.columns.of(costly).T.ravel())
        starts = np.arange(scenarios + 1) * len(costly)
        return sparse.csr_array((*entries, starts), (scenarios, self.columns.total)), form.offset.each(self.features)[0]

    def by_scenario(self, z: Floats) -> Floats:
        """The form's columns, with one value per scenario."""
        return z[self.columns.of(np.arange(self.form.shape[1]))]


def losses_at(form: Form, z: Floats, features: Floats) -> Floats:
    """The objective in each scenario, where `z` has one column of values, or one for each."""
    squares = form.quadratic
    losses = form.offset.each(features)[0]
    for entries, factors in ((form.cost, z), (squares.value, z[squares.row] * z[squares.column])):
        if z.shape[1] == 1:
            losses = losses + entries.dot(factors[:, 0], features)
        else:
            losses = losses + np.sum(entries.at(features) * factors, axis=0)
    return losses
