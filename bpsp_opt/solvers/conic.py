"""Continuous programs with cones or convex squares, on Clarabel."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bpsp_opt.arrays import Array
from bpsp_opt.errors import SolverError
from bpsp_opt.program.flat import Answer, Flat, Status
from bpsp_opt.program.form import AT_LEAST, EQUAL, Cones

STATUS: dict[str, Status] = {
    "Solved": "optimal",
    "AlmostSolved": "optimal",
    "PrimalInfeasible": "infeasible",
    "AlmostPrimalInfeasible": "infeasible",
    "DualInfeasible": "unbounded",
    "AlmostDualInfeasible": "unbounded",
    "MaxTime": "time_limit",
}
ATTEMPTS: list[dict[str, Any]] = [
    {"tol_gap_rel": 1e-10, "tol_gap_abs": 1e-10, "reduced_tol_gap_rel": 1e-7, "reduced_tol_feas": 1e-7}
    | {"tol_infeas_rel": 1e-13, "reduced_tol_infeas_rel": 1e-10},  # or large numbers pass for a certificate
    {"max_step_fraction": 0.8, "max_iter": 500},  # exponential cones often stall at full steps
    {"max_step_fraction": 0.8, "max_iter": 500, "equilibrate_enable": False},
]


def _clarabel_cone(cones: Cones) -> Any:
    import clarabel

    return {
        "soc": lambda: clarabel.SecondOrderConeT(cones.rows.shape[1]),
        "psd": lambda: clarabel.PSDTriangleConeT(cones.parameter),
        "exp": clarabel.ExponentialConeT,
        "power": lambda: clarabel.PowerConeT(cones.parameter),
        "genpower": lambda: clarabel.GenPowerConeT(list(cones.parameter), 1),
    }[cones.kind]()


def solve(flat: Flat, seconds: float) -> Answer:
    import clarabel

    n, m = len(flat.cost), len(flat.rhs)
    fixed = flat.lower == flat.upper
    low, high = np.flatnonzero(np.isfinite(flat.lower)), np.flatnonzero(np.isfinite(flat.upper) & ~fixed)
    matrix = sparse.vstack([flat.matrix, sparse.eye_array(n, format="csr")[np.append(low, high)]], format="csr")
    sense = np.concatenate([flat.sense, np.where(fixed[low], EQUAL, AT_LEAST), np.full(len(high), -AT_LEAST)])
    rhs = np.concatenate([flat.rhs, flat.lower[low], flat.upper[high]])
    plain = np.append(flat.plain_rows, np.ones(len(rhs) - m, dtype=bool))
    zero, nonnegative = np.flatnonzero(sense == EQUAL), np.flatnonzero(plain & (sense != EQUAL))
    order = np.concatenate([zero, nonnegative, *(cones.rows.ravel() for cones in flat.cones)])
    flip = np.where(sense[order] == EQUAL, -1.0, -sense[order])  # Clarabel wants b - A z in the cone
    kinds = [clarabel.ZeroConeT(len(zero)), clarabel.NonnegativeConeT(len(nonnegative))]
    for cones in flat.cones:
        kinds += [_clarabel_cone(cones)] * len(cones.rows)
    squares = sparse.csc_array((n, n)) if flat.quadratic is None else sparse.triu(2 * flat.quadratic, format="csc")
    rows = sparse.csc_array(sparse.diags_array(flip) @ matrix[order])

    for attempt in ATTEMPTS:
        settings = clarabel.DefaultSettings()
        for name, value in {"verbose": False, "time_limit": seconds, **attempt}.items():
            setattr(settings, name, value)
        found = clarabel.DefaultSolver(squares, flat.cost, rows, flip * rhs[order], kinds, settings).solve()
        status = STATUS.get(str(found.status))
        if status == "optimal":
            duals = np.zeros(len(rhs))
            duals[order] = -flip * np.array(found.z)
            return Answer(status, np.array(found.x), duals[:m])
        if status is not None:
            return Answer(status)
    raise SolverError(
        f"Clarabel failed ({found.status}). Rescale the program so that its numbers are nearer 1, or pass "
        "another `solver`."
    )


def square_root(quadratic: Any) -> Any:
    """A sparse R with R'R equal to the symmetric matrix; None if that is not positive semidefinite."""
    used = np.flatnonzero(np.diff(quadratic.indptr))
    matrix = quadratic[used][:, used].tocoo()
    _, block = connected_components(matrix, directed=False)
    sizes, order = np.bincount(block), np.argsort(block, kind="stable")
    place = np.empty(len(used), dtype=int)
    place[order] = np.arange(len(used)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    parts = [sparse.csr_array((0, quadratic.shape[1]))]
    for size in np.unique(sizes):  # blocks of one size are factored together
        number, inside = np.cumsum(sizes == size) - 1, sizes[block[matrix.row]] == size
        dense = np.zeros((number[-1] + 1, size, size))
        row, column = matrix.row[inside], matrix.col[inside]
        dense[number[block[row]], place[row], place[column]] = matrix.data[inside]
        values, vectors = np.linalg.eigh(dense)
        if (values[:, 0] < -1e-9 * np.abs(values).max(axis=1)).any():
            return None
        roots = (vectors * np.sqrt(np.maximum(values, 0))[:, None, :]).swapaxes(1, 2)
        columns = np.broadcast_to(used[order[sizes[block[order]] == size]].reshape(-1, 1, size), roots.shape)
        starts = np.arange(0, roots.size + 1, size)
        parts.append(sparse.csr_array((roots.ravel(), columns.ravel(), starts), (len(starts) - 1, quadratic.shape[1])))
    return sparse.vstack(parts, format="csr")


def with_squares_bounded(flat: Flat, root: Any, owner: Array, count: int) -> Flat:
    """With `count` new columns: column k is at least the sum of squares of the rows of `root` z it owns."""
    first, squares = len(flat.cost), root.shape[0]
    flat = flat.with_columns(count + squares, -np.inf, np.inf)
    each = sparse.eye_array(squares, len(flat.cost), k=first + count, format="csr")
    padded = sparse.hstack([root, sparse.csr_array((squares, len(flat.cost) - root.shape[1]))])
    rows = len(flat.rhs) + np.arange(3 * squares).reshape(3, squares).T
    flat = flat.with_rows(sparse.vstack([each, each, 2 * padded]), AT_LEAST, np.repeat([-1.0, 1.0, 0.0], squares))
    totals = (
        sparse.eye_array(count, len(flat.cost), k=first)
        - sparse.csr_array((np.ones(squares), (owner, np.arange(squares))), (count, squares)) @ each
    )
    return replace(flat.with_rows(totals, AT_LEAST, 0.0), cones=[*flat.cones, Cones("soc", rows)])
