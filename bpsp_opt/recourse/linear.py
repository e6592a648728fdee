"""A general block of linear recourse: its value and duals in every scenario, for one decision."""

from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property

import highspy
import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Sparse, chunks
from bpsp_opt.backends.highs import Highs
from bpsp_opt.cores import on_all_cores
from bpsp_opt.program.entries import Entries
from bpsp_opt.program.form import Form
from bpsp_opt.program.instance import Instance, row_bounds
from bpsp_opt.recourse.simplex import Bases, BatchSimplex
from bpsp_opt.reformulate.elastic import least_violation
from bpsp_opt.reformulate.units import FEASIBILITY, cost_unit

BATCH_ROWS, BATCH_ENTRIES = 40, 40_000  # past these, HiGHS's sparse pivots beat dense ones in a batch
BATCH_VALUES = 1 << 22  # held at once by a batch that keeps no bases
# A warm solve takes a few pivots. Scaling the program again, or exact edge weights, would take longer than they do.
FEW_PIVOTS = {"presolve": "off", "simplex_scale_strategy": 0, "simplex_dual_edge_weight_strategy": 1}
LANES = 4  # scenarios are dealt to this many solvers on any machine, so results do not depend on its cores
LEAST_PER_LANE = 16
CLEARLY_INFEASIBLE = 100 * FEASIBILITY  # a mean violation of the rows; HiGHS judges a smaller one
PRICED_SCENARIOS = 64  # whose costs choose the unit


@dataclass(frozen=True)
class _Batch:
    """The batched simplex for one block, the unit of its costs, and a basis to start any scenario from."""

    simplex: BatchSimplex
    unit: float
    start: Bases


@dataclass
class KeptBases:
    """Each scenario's last basis, from one solve of a block on a sample to the next."""

    batch: tuple[_Batch, Bases] | None = None
    single: dict[int, highspy.HighsBasis] | None = field(default_factory=dict)
    offered: Bases | None = None  # from the same block with other costs

    def for_other_costs(self) -> KeptBases:
        return KeptBases(single=dict(self.single or {}), offered=self.batch[1] if self.batch else None)


@dataclass(frozen=True)
class _Solves:
    """The scenarios of one call, on axis 0 except in `features`. `values` is NaN until one is solved."""

    features: Floats
    rhs: Floats
    values: Floats
    duals: Floats
    columns: Floats | None  # the recourse itself, where it is wanted


class LinearRecourse:
    """`form` holds only this recourse; `columns` numbers its columns in the whole program."""

    def __init__(self, form: Form, columns: Ints) -> None:
        (m, n), first = form.shape, form.decisions
        self.form, self.columns = form, columns
        self.linked = columns[:first]
        self.technology = form.matrix.where(form.matrix.column < first)
        self.inner = form.matrix.renumbered(np.arange(m), np.maximum(np.arange(n) - first, -1))
        self.cost = form.cost[np.arange(first, n)]
        has_fixed_recourse = not (self.cost.slopes.nnz or self.inner.value.slopes.nnz)
        self.is_batched = has_fixed_recourse and 0 < m <= BATCH_ROWS and m * (n - first) <= BATCH_ENTRIES

    @property
    def microseconds(self) -> float:
        """A rough cost per scenario: about one dense pivot per row, or one call of HiGHS."""
        m, n = self.form.shape
        return 0.2 * m * (1 + (n + m * m) / 300) if self.is_batched else 40 + 0.5 * len(self.inner)

    @property
    def basis_bytes(self) -> int:
        return 8 * min(self.form.shape[0], BATCH_ROWS) ** 2 + sum(self.form.shape)

    @cached_property
    def elastic(self) -> LinearRecourse:
        """The same rows with slack either way: its value is the least total violation."""
        return LinearRecourse(least_violation(self.form), self.columns)

    def with_costs(self, cost: Entries) -> LinearRecourse:
        """The same block with other costs for its recourse. Its `form` keeps the old ones."""
        other = copy(self)
        other.cost, other.is_batched = cost, self.is_batched and not cost.slopes.nnz
        return other

    def solve(
        self, x: Floats, features: Floats, kept: KeptBases | None = None, columns: Floats | None = None
    ) -> tuple[Floats, Floats]:
        """Values (infinite where infeasible or unbounded) and duals, with scenarios on axis 0.

        `columns`, if given, is filled with the best recourse wherever the value is finite.
        """
        linked = self.technology.times(x[self.linked], len(self.form.rhs))
        rhs = np.ascontiguousarray((self.form.rhs - linked).each(features).T)
        solves = _Solves(features, rhs, np.full(len(rhs), np.nan), np.zeros(rhs.shape), columns)
        if self.is_batched:
            self._in_a_batch(solves, kept)
            self._mark_infeasible(solves)
        if (left := np.flatnonzero(np.isnan(solves.values))).size:
            bases = None if kept is None or self.is_batched else kept.single
            lanes = np.array_split(left, LANES if len(left) >= LEAST_PER_LANE * LANES else 1)
            list(on_all_cores(lambda lane: self._one_by_one(solves, lane, bases), lanes))
        return solves.values, solves.duals

    def slopes(self, duals: Floats, features: Floats, weights: Sparse) -> Floats:
        """Subgradients in the linked decisions, of the sums of values that each row of `weights` gives."""
        terms = self.technology
        if terms.value.slopes.nnz:
            by_term = weights @ (duals[:, terms.row] * terms.value.at(features).T)
        else:
            by_term = (weights @ duals)[:, terms.row] * terms.value.base
        return -(self._by_column @ by_term.T).T

    @cached_property
    def _by_column(self) -> Sparse:
        """Sums the technology's terms."""
        count = len(self.technology)
        return sparse.csr_array((np.ones(count), (self.technology.column, np.arange(count))), (len(self.linked), count))

    def _instance(self, rhs: Floats, features: Floats) -> tuple[Instance, float]:
        """The first scenario's program with this right-hand side, and the unit of its costs."""
        form, later = self.form, slice(self.form.decisions, None)
        costs = self.cost.at(features[:, :PRICED_SCENARIOS])
        unit = cost_unit(costs)
        matrix = self.inner.matrix((len(rhs), len(self.cost)), self.inner.value.at(features[:, :1])[:, 0])
        instance = Instance(
            costs[:, 0] / unit, form.lower[later], form.upper[later], form.integer[later], matrix, form.sense, rhs
        )
        if not len(self.cost):  # HiGHS skips a model with no columns
            instance = instance.with_columns(1, 0, 0)
        return instance, unit

    def _batch(self, solves: _Solves) -> _Batch | None:
        """Started from the basis of the average scenario or, if that is infeasible, of one that cannot be."""
        instance, unit = self._instance(solves.rhs.mean(axis=0), solves.features)
        simplex = BatchSimplex(instance)
        for rhs in (instance.rhs, simplex.shift):
            highs = Highs(replace(instance, rhs=rhs), presolve="off")
            if highs.run() == "converged" and instance.matrix.nnz:
                return _Batch(simplex, unit, simplex.basis(highs.model.getBasicVariables()[1]))
        return None

    def _in_a_batch(self, solves: _Solves, kept: KeptBases | None) -> None:
        batch, bases = kept.batch if kept and kept.batch else (self._batch(solves), None)
        if batch is None:
            return
        count, size = len(solves.rhs), batch.start.inverse.size + batch.start.side.size
        for part in [slice(0, count)] if kept else chunks(count, size, BATCH_VALUES):
            own = bases or batch.start[np.zeros(part.stop - part.start, dtype=int)]
            if kept and kept.offered:
                is_usable = batch.simplex.is_dual_feasible(kept.offered)
                own[is_usable], kept.offered = kept.offered[is_usable], None
            values, duals = batch.simplex.solve(solves.rhs[part], own)
            solves.values[part], solves.duals[part] = values * batch.unit, duals * batch.unit
            if solves.columns is not None:
                solves.columns[part] = batch.simplex.columns(solves.rhs[part], own)[:, : len(self.cost)]
        if kept:
            own[np.isnan(values)] = batch.start
            kept.batch = batch, own

    def _mark_infeasible(self, solves: _Solves) -> None:
        """A batch cannot finish an infeasible scenario, but can show that its rows are far from being met."""
        if len(left := np.flatnonzero(np.isnan(solves.values))) < LEAST_PER_LANE * LANES:
            return
        rhs = solves.rhs[left]
        violations = _Solves(solves.features[:, left], rhs, np.full(len(rhs), np.nan), np.zeros(rhs.shape), None)
        self.elastic._in_a_batch(violations, None)
        infeasible = left[violations.values > CLEARLY_INFEASIBLE * rhs.shape[1]]
        solves.values[infeasible], solves.duals[infeasible] = np.inf, 0

    def _one_by_one(self, solves: _Solves, lane: Ints, bases: dict[int, highspy.HighsBasis] | None) -> None:
        instance, unit = self._instance(solves.rhs[lane[0]], solves.features)
        highs = Highs(instance, **FEW_PIVOTS)
        model, varying = highs.model, self.inner.where(self.inner.value.uncertain)
        rows = np.arange(len(instance.rhs), dtype=np.int32)
        priced = np.flatnonzero(self.cost.uncertain).astype(np.int32)
        positions = list(zip(varying.row.tolist(), varying.column.tolist()))
        for part in chunks(len(lane), len(rows) + len(priced) + len(varying)):
            features = solves.features[:, lane[part]]
            low, high = row_bounds(instance.sense, solves.rhs[lane[part]])
            costs = (self.cost[priced].each(features) / unit).T.copy()
            coefficients = varying.value.each(features).T
            for i, scenario in enumerate(lane[part].tolist()):
                model.changeRowsBounds(len(rows), rows, low[i], high[i])
                if priced.size:
                    model.changeColsCost(len(priced), priced, costs[i])
                for (row, column), value in zip(positions, coefficients[i].tolist()):
                    model.changeCoeff(row, column, value)
                if bases is not None and scenario in bases:
                    model.setBasis(bases[scenario])
                ending = highs.run()
                if ending == "time_limit" or clock.is_late():
                    raise clock.OutOfTime
                if ending != "converged":
                    solves.values[scenario] = np.inf if ending == "infeasible" else -np.inf
                    solves.duals[scenario] = 0
                    continue
                solves.values[scenario] = model.getObjectiveValue() * unit
                solves.duals[scenario] = model.getSolution().row_dual
                solves.duals[scenario] *= unit
                if solves.columns is not None:
                    solves.columns[scenario] = model.getSolution().col_value[: len(self.cost)]
                if bases is not None:
                    bases[scenario] = model.getBasis()
