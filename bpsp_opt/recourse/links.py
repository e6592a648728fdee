"""Blocks that each see the decision through one linear term, their *link*."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Ints, Mask, Sparse, first_of_each, group_codes
from bpsp_opt.program.entries import Entries
from bpsp_opt.program.structure import Structure
from bpsp_opt.recourse.closed_form import ClosedForm

PROPORTIONAL = 1e-12  # the relative misfit up to which two rows see the decision through the same term


@dataclass(frozen=True)
class Links:
    """The closed form's right-hand sides are rhs - steepness x the block's link, and the links are matrix @ x."""

    matrix: Sparse  # distinct links x decisions
    of_block: Ints
    steepness: Entries
    is_whole: Mask  # the links that take only whole values

    def __len__(self) -> int:
        return len(self.is_whole)


def links_of(structure: Structure, closed_form: ClosedForm) -> Links | None:
    """None unless every block has a closed form and a single link."""
    form, terms, count = structure.form, closed_form.technology, structure.count
    if not (count and form.decisions and closed_form.covered.all()):
        return None
    block, rows = closed_form.owner[terms.row], len(closed_form.rhs)
    # A link is scaled so that the block's first decision has a coefficient of 1.
    lead = np.full(count, form.decisions)
    np.minimum.at(lead, block, terms.column)
    on_lead = terms.where(terms.column == lead[block])
    steepness = on_lead.times(np.ones(form.decisions), rows)

    # A wide link, of several decisions, is read from any row that has the first of them.
    is_wide = np.bincount(block, terms.column != lead[block], count) > 0
    reference = np.zeros(count, dtype=int)
    reference[closed_form.owner[on_lead.row]] = on_lead.row
    matrix, leading = terms.matrix((rows, form.decisions)), steepness.base[reference]
    links = sparse.diags_array(is_wide / np.where(leading == 0, 1, leading)) @ matrix[reference]
    narrow = np.flatnonzero(~is_wide & (lead < form.decisions))
    links += sparse.csr_array((np.ones(len(narrow)), (narrow, lead[narrow])), links.shape)

    misfit = abs(matrix - sparse.diags_array(steepness.base) @ links[closed_form.owner]) - PROPORTIONAL * abs(matrix)
    if (misfit.data > 0).any() or is_wide[block[terms.value.uncertain]].any():
        return None
    of_block = group_codes(*(links @ np.random.default_rng(0).random((form.decisions, 2))).T)
    links = sparse.csr_array(links)[first_of_each(of_block)]
    fractional = links.copy()
    fractional.data = 1.0 * (~form.integer[links.indices] | (links.data % 1 != 0))
    return Links(links, of_block, steepness, fractional.sum(axis=1) == 0)
