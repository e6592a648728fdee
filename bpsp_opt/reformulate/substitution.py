"""Equalities solved for one of their columns, which then leaves the program."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask, Sparse
from bpsp_opt.program.form import AT_LEAST, AT_MOST
from bpsp_opt.program.instance import Instance


@dataclass(frozen=True)
class Substitution:
    """The `columns` equal constants + expressions @ z. In `instance` they are held at zero, and count nowhere."""

    instance: Instance
    columns: Ints
    expressions: Sparse
    constants: Floats

    def restored(self, z: Floats) -> Floats:
        z = z.copy()
        z[self.columns] = self.constants + self.expressions @ z
        return z


def substituted(instance: Instance, equalities: Mask) -> Substitution | None:
    """Each of these rows of a linear instance gives up its least used continuous column. None if no row can."""
    terms, width = instance.matrix.tocoo(), len(instance.cost)
    uses = np.bincount(terms.col, terms.data != 0, width) + (instance.cost != 0) / 2
    # A column in two of the rows would have to be substituted into its own expression.
    is_free = ~instance.integer & (np.bincount(terms.col, equalities[terms.row], width) == 1)
    places = np.flatnonzero(equalities[terms.row] & is_free[terms.col] & (terms.data != 0))
    places = places[np.argsort(uses[terms.col[places]], kind="stable")]
    places = places[np.unique(terms.row[places], return_index=True)[1]]
    if not places.size:
        return None
    rows, columns, pivots = terms.row[places], terms.col[places], terms.data[places]
    is_gone = np.isin(np.arange(width), columns)
    others = sparse.diags_array(1.0 * ~is_gone)
    expressions, constants = (
        sparse.diags_array(-1 / pivots) @ instance.matrix[rows] @ others,
        instance.rhs[rows] / pivots,
    )

    kept = np.setdiff1d(np.arange(len(instance.rhs)), rows)
    matrix = instance.matrix[kept]
    reduced = replace(
        instance.fixing(is_gone, np.zeros(width)),
        cost=instance.cost * ~is_gone + instance.cost[columns] @ expressions,
        offset=instance.offset + instance.cost[columns] @ constants,
        matrix=sparse.csr_array(matrix @ others + matrix[:, columns] @ expressions),
        sense=instance.sense[kept],
        rhs=instance.rhs[kept] - matrix[:, columns] @ constants,
    )
    for bounds, sense in ((instance.lower[columns], AT_LEAST), (instance.upper[columns], AT_MOST)):
        finite = np.flatnonzero(np.isfinite(bounds))
        reduced = reduced.with_rows(sparse.csr_array(expressions)[finite], sense, (bounds - constants)[finite])
    return Substitution(reduced, columns, expressions, constants)
