"""Products whose own columns come down to a *switch* and a *quantity*, as an order in packs with a minimum does."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import splu

from bpsp_opt.algorithms.branching import WHOLE
from bpsp_opt.arrays import Floats, Ints, Mask, Sparse, largest_by
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL
from bpsp_opt.program.instance import Instance
from bpsp_opt.reformulate.units import FEASIBILITY

LEVEL = 1e-12  # a coefficient that is only what rounding leaves of a cancellation


@dataclass(frozen=True)
class Orders:
    """A column of product p is terms @ (p's quantity, p's switch, 1). `owner` is -1 for a column of no product.

    The quantity lies between `lowest` and `highest`, which have a line for each value of the switch.
    """

    owner: Ints
    terms: Floats  # columns x 3
    is_whole: Mask
    lowest: Floats
    highest: Floats

    def columns(self, quantity: Floats, switch: Floats) -> Floats:
        return self.terms[:, 0] * quantity[self.owner] + self.terms[:, 1] * switch[self.owner] + self.terms[:, 2]

    def by_product(self, matrix: Sparse) -> list[Sparse]:
        """What each product's quantity, its switch and its constant add to these rows."""
        own, shape = np.flatnonzero(self.owner >= 0), (len(self.owner), len(self.is_whole))
        return [matrix @ sparse.csr_array((term[own], (own, self.owner[own])), shape) for term in self.terms.T]


def orders_of(instance: Instance, of_row: Ints, owner: Ints) -> Orders | None:
    """None unless each product has at most one binary, and its equalities leave one other column free."""
    count, is_owned = int(owner.max()) + 1, owner >= 0
    is_switch = is_owned & instance.integer & (instance.lower == 0) & (instance.upper == 1)
    equalities = (of_row >= 0) & (instance.sense == EQUAL)
    matrix = instance.matrix[equalities]
    # In units = 6 x packs, the packs are the quantity.
    merit = instance.integer * (1 + abs(matrix).sum(axis=0))
    candidates = np.flatnonzero(is_owned & ~is_switch)
    candidates = candidates[np.argsort(-merit[candidates], kind="stable")]
    quantities = candidates[np.unique(owner[candidates], return_index=True)[1]]
    dependent = np.setdiff1d(candidates, quantities)
    if np.bincount(owner[is_switch]).max(initial=0) > 1 or len(dependent) != equalities.sum():
        return None

    terms = np.zeros((len(owner), 3))
    terms[quantities, 0], terms[is_switch, 1] = 1, 1
    if dependent.size:
        sides = np.outer(instance.rhs[equalities], [0, 0, 1]) - matrix @ terms
        try:
            terms[dependent] = splu(sparse.csc_array(matrix[:, dependent])).solve(sides)
        except RuntimeError:  # the equalities are singular
            return None
    if np.abs(terms - np.rint(terms))[instance.integer].max(initial=0) > LEVEL * np.abs(terms).max():
        return None
    is_whole = np.bincount(owner[quantities], instance.integer[quantities], count) > 0
    lowest, highest = _ranges(instance, np.where(equalities, -1, of_row), owner, terms, count)
    lowest, highest = np.where(is_whole, [np.ceil(lowest - WHOLE), np.floor(highest + WHOLE)], [lowest, highest])
    lowest[1, np.bincount(owner[is_switch], minlength=count) == 0] = np.inf
    has_none = np.bincount(owner[quantities], minlength=count) == 0
    lowest, highest = np.where(has_none, [np.maximum(lowest, 0), np.minimum(highest, 0)], [lowest, highest])
    return Orders(owner, terms, is_whole, lowest, highest)


def _ranges(instance: Instance, of_row: Ints, owner: Ints, terms: Floats, count: int) -> tuple[Floats, Floats]:
    """From each product's inequalities and bounds, as slope x quantity <= room. An empty range starts at infinity."""
    rows, own = np.flatnonzero(of_row >= 0), np.flatnonzero(owner >= 0)
    signs = -np.concatenate([instance.sense[rows], np.repeat([AT_LEAST, AT_MOST], len(own))])
    slope, on_switch, constant = signs * np.vstack([instance.matrix[rows] @ terms, terms[own], terms[own]]).T
    rhs = signs * np.concatenate([instance.rhs[rows], instance.lower[own], instance.upper[own]])
    product, is_level = np.concatenate([of_row[rows], owner[own], owner[own]]), np.abs(slope) < LEVEL
    lowest, highest = np.empty((2, 2, count))
    for switch in (0, 1):
        room = rhs - constant - switch * on_switch
        limit, never = room / np.where(is_level, 1, slope), np.where(is_level & (room < -FEASIBILITY), np.inf, -np.inf)
        lowest[switch] = largest_by(product, np.where(slope <= -LEVEL, limit, never), count)
        highest[switch] = -largest_by(product, np.where(slope >= LEVEL, -limit, -np.inf), count)
    return lowest, highest
