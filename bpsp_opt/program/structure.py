"""A form's independent blocks of recourse, and the part that all scenarios share."""

from dataclasses import replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bpsp_opt.arrays import Ints, Mask
from bpsp_opt.program.entries import Entries
from bpsp_opt.program.form import Form


class Structure:
    """`row_block` and `column_block` number the blocks, with -1 for what is shared.

    A block is a set of rows and recourse columns that meets the rest only through the decision. One
    with nothing uncertain is the same in every scenario, so it is shared, unless `shares` is false.
    """

    def __init__(self, form: Form, shares: bool = True) -> None:
        self.form = form
        (m, n), terms, squares = form.shape, form.matrix, form.quadratic
        first, second = _edges(form)
        linking = _recourse(form, first) & _recourse(form, second)
        graph = sparse.coo_array((np.ones(linking.sum()), (first[linking], second[linking])), (m + n, m + n))
        count, component = connected_components(graph, directed=False)

        uncertain = np.concatenate([form.rhs.uncertain, form.cost.uncertain])
        uncertain[terms.row[terms.value.uncertain]] = True
        uncertain[m + squares.row[squares.value.uncertain]] = True
        uncertain[m + squares.column[squares.value.uncertain]] = True
        uncertain[[term.row for term in form.nonlinear if term.uncertain]] = True
        uncertain |= not shares
        uncertain[m : m + form.decisions] = False
        is_block = np.bincount(component, uncertain, count) > 0
        block = np.where(is_block, np.cumsum(is_block) - 1, -1)[component]
        self.count = int(is_block.sum())
        self.row_block, self.column_block = block[:m], block[m:]
        self.shared_rows = np.flatnonzero(self.row_block < 0)
        self.shared_columns = np.flatnonzero(self.column_block < 0)
        # What each scenario adds to the extensive form.
        self.entries = int((self.row_block[terms.row] >= 0).sum() + (self.column_block >= 0).sum())

        curved = np.concatenate([form.curved_rows, np.zeros(n, dtype=bool)])
        curved[m + squares.row] = curved[m + squares.column] = True
        for sos in form.sos:
            curved[m + sos.columns] = True
        curved[m:] |= form.integer
        self.is_linear = np.bincount(block + 1, curved, self.count + 1)[1:] == 0  # by block, and with no integers
        self.block_rows = np.bincount(self.row_block + 1, minlength=self.count + 1)[1:]

    def recourse(self, blocks: Mask) -> tuple[Form, Ints]:
        """The chosen blocks (a mask) as a form that costs nothing else, and its columns' numbers here."""
        chosen = np.append(blocks, False)
        rows = np.flatnonzero(chosen[self.row_block])
        return only_recourse(self.form, rows, np.flatnonzero(chosen[self.column_block]))

    def first_stage(self) -> Form:
        return self.form.part(self.shared_rows, self.shared_columns)


def only_recourse(form: Form, rows: Ints, recourse: Ints) -> tuple[Form, Ints]:
    """These rows and recourse columns, with the decisions that they touch at no cost."""
    touched = np.zeros(form.shape[1], dtype=bool)
    touched[form.matrix.column[np.isin(form.matrix.row, rows)]] = True
    touched |= not form.is_linear
    decisions = np.flatnonzero(touched[: form.decisions])
    columns = np.concatenate([decisions, recourse])
    part = form.part(rows, columns, len(decisions))
    later = np.arange(len(columns)) >= len(decisions)
    squares = part.quadratic.where(later[part.quadratic.row] | later[part.quadratic.column])
    cost = Entries.joined(Entries.certain(np.zeros(len(decisions)), form.features), form.cost[recourse])
    return replace(part, cost=cost, offset=Entries.certain([0.0], form.features), quadratic=squares), columns


def _recourse(form: Form, nodes: Ints) -> Mask:
    """True for rows and recourse columns."""
    return (nodes < form.shape[0]) | (nodes >= form.shape[0] + form.decisions)


def _edges(form: Form) -> tuple[Ints, Ints]:
    """Pairs that must stay together, with rows numbered first and columns after them."""
    m = form.shape[0]
    pairs = [(form.matrix.row, m + form.matrix.column), (m + form.quadratic.row, m + form.quadratic.column)]
    pairs += [(cones.rows[:, :-1].ravel(), cones.rows[:, 1:].ravel()) for cones in form.cones]
    for term in form.nonlinear:
        pairs.append((np.full(len(term.columns), term.row), m + np.array(list(term.columns.values()))))
    for sos in form.sos:
        later = m + sos.columns[sos.columns >= form.decisions]
        pairs.append((later[:-1], later[1:]))
    return np.concatenate([a for a, _ in pairs]), np.concatenate([b for _, b in pairs])
