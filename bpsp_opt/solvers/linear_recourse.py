"""A general block of linear recourse: its value and duals in every scenario, for one decision."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property
from os import cpu_count
from typing import Any

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array, chunks
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.flat import Flat, row_bounds
from bpsp_opt.program.form import Form, Name
from bpsp_opt.solvers.highs import Highs
from bpsp_opt.solvers.scaling import cost_unit
from bpsp_opt.solvers.simplex import Bases, BatchSimplex

BATCH_ROWS, BATCH_ENTRIES = 40, 40_000  # past these, HiGHS's sparse pivots win
LANES = 4  # scenarios are dealt to this many solvers on any machine, so results do not depend on its cores


class LinearRecourse:
    """`form` holds only this recourse; `columns` numbers its columns in the whole program."""

    def __init__(self, form: Form, columns: Array) -> None:
        self.form, self.columns, self.linked = form, columns, columns[: form.decisions]
        (m, n), first = form.shape, form.decisions
        self.links = form.matrix.where(form.matrix.column < first)
        self.inner = form.matrix.renumbered(np.arange(m), np.maximum(np.arange(n) - first, -1))
        self.cost = form.cost[np.arange(first, n)]
        self.is_fixed = not (self.cost.slopes.nnz or self.inner.value.slopes.nnz)
        self.is_batched = self.is_fixed and 0 < m <= BATCH_ROWS and m * (n - first) <= BATCH_ENTRIES
        self.microseconds = 0.2 * m * (1 + (n + m * m) / 300) if self.is_batched else 40 + 0.5 * len(self.inner)

    def _program(self, rhs: Array, features: Array) -> tuple[Flat, float]:
        """The first scenario's program, and the unit of its costs."""
        form, first = self.form, self.form.decisions
        costs = self.cost.at(features[:, :64])
        unit = cost_unit(costs)
        matrix = self.inner.matrix((len(rhs), len(self.cost)), self.inner.value.at(features[:, :1])[:, 0])
        flat = Flat(
            costs[:, 0] / unit, form.lower[first:], form.upper[first:], form.integer[first:], matrix, form.sense, rhs
        )
        return flat.with_columns(int(not len(self.cost)), 0, 0), unit  # HiGHS skips a model with no columns

    def solve(self, x: Array, features: Array, warm: dict[Any, Any] | None = None) -> tuple[Array, Array]:
        """Values (infinite where infeasible or unbounded) and duals, with scenarios on axis 0.

        `warm` keeps each scenario's basis from one call on these features to the next.
        """
        linked = self.links.times(x[self.linked], len(self.form.rhs))
        rhs = (self.form.rhs - linked).each(features).T
        values, duals = np.full(len(rhs), np.nan), np.zeros(rhs.shape)
        if self.is_batched:
            self._batched(np.ascontiguousarray(rhs), features, warm, values, duals)
        if (left := np.flatnonzero(np.isnan(values))).size:
            remember = None if warm is None or self.is_batched else warm.setdefault(self, {})
            lanes = np.array_split(left, LANES if len(left) >= 16 * LANES else 1)
            with ThreadPoolExecutor(min(len(lanes), cpu_count() or 1)) as pool:  # HiGHS releases the GIL
                list(pool.map(lambda lane: self._one_by_one(lane, rhs, features, remember, values, duals), lanes))
        return values, duals

    def _batched(self, rhs: Array, features: Array, warm: dict[Any, Any] | None, values: Array, duals: Array) -> None:
        if warm is not None and self in warm:
            simplex, unit, start, bases = warm[self]
        else:
            flat, unit = self._program(rhs.mean(axis=0), features)
            simplex = BatchSimplex(flat.matrix.toarray(), flat.sense, flat.cost, flat.lower, flat.upper)
            if (start := _reference_basis(flat, simplex)) is None:
                return
            if warm is None:  # in pieces, so that memory stays flat
                for part in chunks(len(rhs), start.inverse.size + start.side.size, 1 << 22):
                    values[part], duals[part] = simplex.solve(rhs[part], start[np.zeros(len(rhs[part]), dtype=int)])
                values *= unit
                duals *= unit
                return
            bases = start[np.zeros(len(rhs), dtype=int)]
            warm[self] = simplex, unit, start, bases
        found, prices = simplex.solve(rhs, bases)
        bases[np.isnan(found)] = start
        values[:], duals[:] = found * unit, prices * unit

    def _one_by_one(self, lane: Array, rhs: Array, features: Array, bases: Any, values: Array, duals: Array) -> None:
        flat, unit = self._program(rhs[lane[0]], features)
        highs = Highs(flat, presolve="off")
        model, varying = highs.model, self.inner.where(self.inner.value.uncertain)
        rows, priced = np.arange(rhs.shape[1], dtype=np.int32), np.flatnonzero(self.cost.uncertain).astype(np.int32)
        positions = list(zip(varying.row.tolist(), varying.column.tolist()))
        for part in chunks(len(lane), rhs.shape[1] + len(priced) + len(varying)):
            own = features[:, lane[part]]
            low, high = row_bounds(flat.sense, rhs[lane[part]])
            costs, coefficients = (self.cost[priced].each(own) / unit).T.copy(), varying.value.each(own).T
            for i, s in enumerate(lane[part].tolist()):
                model.changeRowsBounds(len(rows), rows, low[i], high[i])
                if priced.size:
                    model.changeColsCost(len(priced), priced, costs[i])
                for (row, column), value in zip(positions, coefficients[i].tolist()):
                    model.changeCoeff(row, column, value)
                if bases is not None and s in bases:
                    model.setBasis(bases[s])
                if (status := highs.run()) != "optimal":
                    values[s] = np.inf if status == "infeasible" else -np.inf
                    duals[s] = 0
                    continue
                values[s], duals[s] = model.getObjectiveValue() * unit, model.getSolution().row_dual
                duals[s] *= unit
                if bases is not None:
                    bases[s] = model.getBasis()

    def slopes(self, duals: Array, features: Array, weights: Any) -> Array:
        """Subgradients in the linked decisions, of the sums of values that each row of `weights` gives."""
        links = self.links
        if links.value.slopes.nnz:
            by_term = weights @ (duals[:, links.row] * links.value.at(features).T)
        else:
            by_term = (weights @ duals)[:, links.row] * links.value.base
        by_column = sparse.csr_array(
            (np.ones(len(links)), (links.column, np.arange(len(links)))), (len(self.linked), len(links))
        )
        return -(by_column @ by_term.T).T

    @cached_property
    def elastic(self) -> "LinearRecourse":
        """The same rows with slack either way, at a cost of 1: its value is the least total violation."""
        form, (m, n) = self.form, self.form.shape
        free = replace(form, cost=Entries.certain(np.zeros(n), form.features))
        slack = Triplets.certain(
            np.tile(np.arange(m), 2), n + np.arange(2 * m), np.repeat([1.0, -1.0], m), form.features
        )
        return LinearRecourse(
            free.with_columns([Name("slack")] * 2 * m, 0, np.inf, 1.0).with_terms(slack), self.columns
        )


def _reference_basis(flat: Flat, simplex: BatchSimplex) -> Bases | None:
    """Optimal for the average scenario or, if that is infeasible, for one that is sure not to be."""
    for rhs in (flat.rhs, simplex.shift):
        highs = Highs(replace(flat, rhs=rhs), presolve="off")
        if highs.run() == "optimal" and flat.matrix.nnz:
            return simplex.basis(highs.model.getBasicVariables()[1])
    return None
