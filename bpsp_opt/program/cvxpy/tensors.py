"""The one place that reads what CVXPY does not promise: the tensors from parameters to conic data.

The public route, one compilation per parameter entry, takes minutes for thousands of products.
`tests/program/test_cvxpy.py` checks these tensors against it.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from cvxpy.lin_ops.lin_utils import get_id
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask
from bpsp_opt.program.form import Cones


class _Layout(CLARABEL):
    """Clarabel's cones and row order, with integers allowed and no numbers filled in."""

    MIP_CAPABLE = True
    MI_SUPPORTED_CONSTRAINTS = CLARABEL.SUPPORTED_CONSTRAINTS

    def name(self) -> str:
        return "BPSP_LAYOUT"

    def apply(self, problem: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return {"param_prob": problem}, {}


@dataclass(frozen=True)
class Terms:
    """Sparse terms value x feature at (row, column). Feature -1 is the number 1; column -1 is no column."""

    row: Ints
    column: Ints
    feature: Ints
    value: Floats

    def where(self, keep: Mask) -> Terms:
        return Terms(self.row[keep], self.column[keep], self.feature[keep], self.value[keep])


@dataclass(frozen=True)
class Conic:
    """Minimise `cost` + `quadratic`. `rows` are zero (the first `equalities`), in cones, or not negative."""

    cost: Terms
    quadratic: Terms
    rows: Terms
    shape: tuple[int, int]
    equalities: int
    cones: list[Cones]
    boolean: Ints
    integer: Ints
    first_column: dict[int, int]  # by variable id
    first_row: dict[int, int]  # by constraint id


def skip_used_ids(problem: Any) -> None:
    """CVXPY numbers its objects per process, so new ones would collide with those of an unpickled problem."""
    highest = max(item.id for item in (*problem.variables(), *problem.parameters(), *problem.constraints))
    while get_id() <= highest:
        pass


def compiled(problem: Any, first_feature: dict[int, int]) -> Conic:
    """`first_feature` numbers the uncertain parameters by id. Any other keeps its present value."""
    data, chain, _ = problem.get_problem_data(_Layout(), enforce_dpp=True, canon_backend="COO")
    program = data["param_prob"]
    n, m = program.x.size, sum(constraint.size for constraint in program.constraints)
    feature, factor = np.full(program.total_param_size + 1, -1), np.ones(program.total_param_size + 1)
    for parameter in program.parameters:
        span = program.param_id_to_col[parameter.id] + np.arange(parameter.size)
        if parameter.id in first_feature:
            feature[span] = first_feature[parameter.id] + np.arange(parameter.size)
        else:
            factor[span] = np.ravel(parameter.value, order="F")

    def terms(tensor: Any, height: int, scale: float = 1.0) -> Terms:
        entries = sparse.coo_array((1, 1) if tensor is None or not height else tensor)
        column, row = np.divmod(entries.row.astype(np.int64), max(height, 1))
        value = scale * entries.data * factor[entries.col]
        return Terms(row, np.where(column == n, -1, column), feature[entries.col], value).where(value != 0)

    renamed = {new[0]: old for old, new in chain.compose_var_id_map().items() if len(new) == 1}
    starts = np.cumsum([0, *(constraint.size for constraint in program.constraints)])
    return Conic(
        cost=terms(program.q, 1),
        quadratic=terms(program.P, n, 0.5),
        rows=terms(program.A, m),
        shape=(m, n),
        equalities=program.cone_dims.zero,
        cones=_cones(program.cone_dims),
        boolean=np.array(program.x.boolean_idx, dtype=int).ravel(),
        integer=np.array(program.x.integer_idx, dtype=int).ravel(),
        first_column={renamed.get(key, key): column for key, column in program.var_id_to_col.items()},
        first_row={constraint.id: int(start) for constraint, start in zip(program.constraints, starts)},
    )


def _cones(dims: Any) -> list[Cones]:
    listed = [
        *(("soc", size, None) for size in dims.soc),
        *(("psd", side * (side + 1) // 2, side) for side in dims.psd),
        *[("exp", 3, None)] * dims.exp,
        *(("power", 3, alpha) for alpha in dims.p3d),
        *(("genpower", len(alphas) + 1, tuple(alphas)) for alphas in dims.pnd),
    ]
    starts, row = defaultdict(list), dims.zero + dims.nonneg
    for cone in listed:
        starts[cone].append(row)
        row += cone[1]
    return [Cones(kind, np.add.outer(at, np.arange(size)), parameter) for (kind, size, parameter), at in starts.items()]
