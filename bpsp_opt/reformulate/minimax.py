"""The largest of several objectives, as one program."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bpsp_opt.arrays import Floats, Sparse
from bpsp_opt.program.form import AT_MOST
from bpsp_opt.program.instance import Instance, resized
from bpsp_opt.program.polynomials import NONE, Nonlinear
from bpsp_opt.reformulate.units import TYPICAL_SIZE, typical_cost

SEMIDEFINITE = 1e-9  # an eigenvalue may lie this share of the largest below zero


def largest_of(objectives: Sequence[Instance], as_cones: bool) -> Instance:
    """From instances that differ only in their objectives. Squares become cones if allowed and convex."""
    first = objectives[0]
    if len(objectives) == 1:
        return first
    costs = sparse.csr_array(np.array([each.cost for each in objectives]))
    squares = [each.quadratic for each in objectives if each.quadratic is not None]
    unit = typical_cost(costs.data, *(TYPICAL_SIZE * matrix.data for matrix in squares))
    instance = replace(first, cost=0 * first.cost, quadratic=None, is_minimax=True)
    instance = instance.with_columns(1, -np.inf, np.inf, unit)
    left = sparse.hstack([costs / unit, -np.ones((len(objectives), 1))])
    right = np.array([first.offset - each.offset for each in objectives]) / unit
    if not squares:
        return instance.with_rows(left, AT_MOST, right)
    squares = [matrix / unit for matrix in squares]
    roots = [square_root(matrix) for matrix in squares] if as_cones and not first.nonlinear else [None]
    if any(root is None for root in roots):
        return _with_nonlinear_rows(instance, left, squares, right)
    return _with_conic_rows(instance, left, roots, right)


def _with_nonlinear_rows(instance: Instance, left: Sparse, squares: list[Sparse], right: Floats) -> Instance:
    """With the rows left z + z' squares[k] z <= right."""
    terms = []
    for row, matrix in enumerate((matrix.tocoo() for matrix in squares), len(instance.rhs)):
        entries = zip(matrix.row.tolist(), matrix.col.tolist(), matrix.data.tolist())
        terms.append((Nonlinear.of(row, tuple(((NONE, i, j), value) for i, j, value in entries)), np.zeros(0)))
    return replace(instance.with_rows(left, AT_MOST, right), nonlinear=[*instance.nonlinear, *terms])


def _with_conic_rows(instance: Instance, left: Sparse, roots: list[Sparse], right: Floats) -> Instance:
    """With the rows left z + |roots[k] z|^2 <= right. A new column bounds each single square."""
    root = sparse.vstack(roots, format="csr")
    count, first = root.shape[0], len(instance.cost)
    # A square w^2 is written size^2 x s, with s >= (w / size)^2, so that s is near 1.
    size = TYPICAL_SIZE * np.maximum(abs(root).max(axis=1).toarray(), np.finfo(float).tiny)
    scaled_root = sparse.diags_array(1 / size) @ root
    each = sparse.eye_array(count, first + count, k=first, format="csr")
    instance = instance.with_columns(count, -np.inf, np.inf)
    instance = instance.with_cones("soc", (each, 1.0), (each, -1.0), (2 * scaled_root, 0.0))
    owner = np.repeat(np.arange(len(roots)), [own.shape[0] for own in roots])
    totals = sparse.csr_array((size**2, (owner, first + np.arange(count))), (len(roots), first + count))
    return instance.with_rows(resized(left, len(roots), first + count) + totals, AT_MOST, right)


def square_root(quadratic: Sparse) -> Sparse | None:
    """A sparse R with R'R equal to the symmetric matrix; None if that is not positive semidefinite."""
    width = quadratic.shape[1]
    used = np.flatnonzero(np.diff(quadratic.indptr))
    matrix = quadratic[used][:, used].tocoo()
    block = connected_components(matrix, directed=False)[1]
    sizes, order = np.bincount(block), np.argsort(block, kind="stable")
    place = np.empty(len(used), dtype=int)  # within its block
    place[order] = np.arange(len(used)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    parts = [sparse.csr_array((0, width))]
    for size in np.unique(sizes):  # blocks of one size are factored together
        number = np.cumsum(sizes == size) - 1
        inside = sizes[block[matrix.row]] == size
        row, column = matrix.row[inside], matrix.col[inside]
        dense = np.zeros((number[-1] + 1, size, size))
        dense[number[block[row]], place[row], place[column]] = matrix.data[inside]
        values, vectors = np.linalg.eigh(dense)
        if (values[:, 0] < -SEMIDEFINITE * np.abs(values).max(axis=1)).any():
            return None
        roots = (vectors * np.sqrt(np.maximum(values, 0))[:, None, :]).swapaxes(1, 2)
        members = used[order[sizes[block[order]] == size]]
        columns = np.broadcast_to(members.reshape(-1, 1, size), roots.shape)
        starts = np.arange(0, roots.size + 1, size)
        parts.append(sparse.csr_array((roots.ravel(), columns.ravel(), starts), (len(starts) - 1, width)))
    return sparse.vstack(parts, format="csr")
