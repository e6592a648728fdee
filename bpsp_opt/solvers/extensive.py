"""The route that always applies: tile the scenarios and solve one program.

Where only costs of shared columns are uncertain there is nothing to tile, and this averages them.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array
from bpsp_opt.program.flat import Answer, Flat
from bpsp_opt.program.form import AT_MOST
from bpsp_opt.program.polynomials import NONE, Nonlinear
from bpsp_opt.solvers import backend, conic
from bpsp_opt.solvers.coupling import Coupling, coupled
from bpsp_opt.solvers.samples import Average, Settings, Solution
from bpsp_opt.solvers.scaling import cost_unit
from bpsp_opt.solvers.structure import Structure
from bpsp_opt.solvers.tiling import Tiling


def tile(structure: Structure, features: Array) -> Tiling:
    return Tiling(structure.form, structure.row_block >= 0, structure.column_block >= 0, features)


def program(structure: Structure, averages: Sequence[Average], coupling: Coupling | None) -> tuple[Tiling, list[Flat]]:
    """One program per average, on the same rows. Each average's scenarios follow those of the ones before."""
    samples = list(dict.fromkeys(average.sample for average in (*averages, *([coupling.average] if coupling else []))))
    tiling = tile(structure, samples[0].features if len(samples) == 1 else np.hstack([s.features for s in samples]))

    def spread(average: Average) -> Array:
        return np.concatenate([average.weights if s is average.sample else np.zeros(len(s)) for s in samples])

    if coupling is not None:
        tiling.flat = coupled(tiling.flat, tiling, coupling.rows, spread(coupling.average))
    flats = [tiling.weighted(spread(average)) for average in averages]
    return tiling, [replace(flat, offset=flat.offset + average.constant) for flat, average in zip(flats, averages)]


def minimise(
    structure: Structure,
    averages: Sequence[Average],
    settings: Settings,
    native: backend.Native,
    coupling: Coupling | None = None,
) -> Solution:
    if structure.count:
        averages, coupling = (
            [a.merged() for a in averages],
            coupling and replace(coupling, average=coupling.average.merged()),
        )
    flat = largest_of(program(structure, averages, coupling)[1], settings)
    return solution_of(structure, backend.solve(flat, settings, native))


def solution_of(structure: Structure, answer: Answer) -> Solution:
    """From a flat program that starts with the shared rows and columns."""
    if answer.z is None:
        return Solution(answer.status)
    duals = None if answer.duals is None else answer.duals[: len(structure.shared_rows)]
    return Solution(answer.status, answer.z[: structure.form.decisions], duals, answer.gap)


def largest_of(objectives: Sequence[Flat], settings: Settings) -> Flat:
    """One program that minimises the largest objective, given programs that differ in nothing else."""
    first = objectives[0]
    if len(objectives) == 1:
        return first
    costs = sparse.csr_array(np.array([flat.cost for flat in objectives]))
    squares = [flat.quadratic for flat in objectives] if first.quadratic is not None else []
    unit = cost_unit(costs.data, *(q.data for q in squares))
    flat = replace(first, cost=0 * first.cost, quadratic=None, is_minimax=True).with_columns(1, -np.inf, np.inf, unit)
    left = sparse.hstack([costs / unit, -np.ones((len(objectives), 1))])
    offsets = np.array([first.offset - each.offset for each in objectives]) / unit
    return with_quadratic_rows(flat, left, [q / unit for q in squares], offsets, settings)


def with_quadratic_rows(flat: Flat, left: Any, squares: Sequence[Any], rhs: Array, settings: Settings) -> Flat:
    """With the rows left z + z' squares z <= rhs. `squares` has one matrix per row, or none."""
    if not squares:
        return flat.with_rows(left, AT_MOST, rhs)
    as_cones = settings.takes_cones and not flat.nonlinear
    roots: list[Any] = [conic.square_root(matrix) for matrix in squares] if as_cones else [None]
    if all(root is not None for root in roots):
        owner = np.repeat(np.arange(len(roots)), [root.shape[0] for root in roots])
        gap = sparse.csr_array((len(roots), len(flat.cost) - left.shape[1]))
        flat = conic.with_squares_bounded(flat, sparse.vstack(roots), owner, len(roots))
        return flat.with_rows(sparse.hstack([left, gap, sparse.eye_array(len(roots))]), AT_MOST, rhs)
    terms = []
    for row, matrix in enumerate((matrix.tocoo() for matrix in squares), len(flat.rhs)):
        entries = zip(matrix.row.tolist(), matrix.col.tolist(), matrix.data.tolist())
        terms.append((Nonlinear.of(row, tuple(((NONE, i, j), c) for i, j, c in entries)), np.zeros(0)))
    return replace(flat.with_rows(left, AT_MOST, rhs), nonlinear=[*flat.nonlinear, *terms])
