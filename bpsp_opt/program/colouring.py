"""Items that share nothing can be changed at once, and their effects still told apart."""

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Ints


def independent_sets(item: Ints, resource: Ints) -> list[Ints]:
    """The items in few sets, within each of which no two use one resource. Item[i] uses resource[i].

    This is the greedy colouring by which Curtis, Powell and Reid estimate a sparse Jacobian.
    """
    if not len(item):
        return []
    uses = sparse.csr_array((np.ones(len(item)), (item, resource)))
    starts, resources = uses.indptr.tolist(), uses.indices.tolist()
    taken = [0] * uses.shape[1]  # each resource's colours, as the bits of an integer
    sets: dict[int, list[int]] = {}
    for i in np.unique(item).tolist():
        own, barred = resources[starts[i] : starts[i + 1]], 0
        for r in own:
            barred |= taken[r]
        colour = ~barred & (barred + 1)  # the lowest bit that is clear
        for r in own:
            taken[r] |= colour
        sets.setdefault(colour.bit_length(), []).append(i)
    return [np.array(members) for members in sets.values()]
