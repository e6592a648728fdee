"""Products that meet only through a budget or a capacity, and are alike enough to be solved in one batch."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Ints, Mask, largest_by
from bpsp_opt.periods.stages import Stages, components
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.timing import reads


@dataclass(frozen=True)
class Kind:
    """Blocks with one pattern. Each array has a line for each block, of its own items' numbers in the form."""

    columns: Ints
    rows: Ints
    terms: Ints
    features: Ints  # in the order in which they are seen

    def __len__(self) -> int:
        return len(self.columns)


def tying_rows(stages: Stages) -> Mask:
    """The certain inequalities that alone join parts with outcomes of their own."""
    form, terms = stages.form, stages.form.matrix
    m, uncertain = form.shape[0], np.unique(reads(form)[0])
    is_open = form.certain_linear_rows & (form.sense != EQUAL)
    has_outcome = form.cost.uncertain.copy()
    has_outcome[terms.column[np.isin(terms.row, uncertain)]] = True
    while True:
        part = components(form, ~is_open[terms.row])[1][m:]
        is_product = np.bincount(part, has_outcome) > 0
        touched = np.where(is_product[part[terms.column]], part[terms.column], np.nan)
        is_within = ~(largest_by(terms.row, touched, m) > -largest_by(terms.row, -touched, m))
        # Short rows go first, so that a set-up joins its product before a capacity could take it.
        lengths = np.bincount(terms.row, minlength=m)
        if not (joining := is_open & is_within).any():
            return is_open
        is_attached = ~np.isnan(largest_by(terms.row, touched, m))
        joining &= is_attached if (joining & is_attached).any() else True
        is_open &= ~(joining & (lengths < 2 * lengths[joining].min() + 1))


def kinds_of(stages: Stages, tying: Mask, is_settled: Mask, priced_features: tuple[Ints, Ints]) -> list[Kind]:
    """Settled columns belong to no block. `priced_features` pairs each column with the features of its cost."""
    form, terms, m = stages.form, stages.form.matrix, stages.form.shape[0]
    count, component = components(form, ~tying[terms.row])
    row_block, column_block = np.where(tying, -1, component[:m]), np.where(is_settled, -1, component[m:])
    rows, read = reads(form)
    owner, read = np.append(row_block[rows], column_block[priced_features[0]]), np.append(read, priced_features[1])
    pairs = np.unique(np.column_stack([owner, stages.features[read], read]), axis=0)
    places = np.empty(form.shape[1], dtype=int), np.empty(m, dtype=int)
    alike: dict[bytes, list[tuple[Ints, ...]]] = defaultdict(list)
    members = [_members(own, count) for own in (column_block, row_block, row_block[terms.row], pairs[:, 0])]
    for columns, own_rows, own_terms, own_pairs in zip(*members):
        if not (columns.size or own_rows.size):
            continue
        places[0][columns], places[1][own_rows] = np.arange(len(columns)), np.arange(len(own_rows))
        local = places[1][terms.row[own_terms]] * len(columns) + places[0][terms.column[own_terms]]
        features = pairs[own_pairs, 2]
        pattern = (
            [len(columns), len(own_rows), len(features)],
            stages.columns[columns],
            form.integer[columns],
            stages.rows[own_rows],
            form.sense[own_rows],
            stages.features[features],
            np.sort(local),
        )
        alike[np.concatenate(pattern).tobytes()].append((columns, own_rows, own_terms[np.argsort(local)], features))
    return [Kind(*map(np.array, zip(*blocks))) for blocks in alike.values()]


def _members(blocks: Ints, count: int) -> list[Ints]:
    """The items of each block. Those of block -1 belong to none."""
    order = np.argsort(blocks, kind="stable")
    return [*np.split(order, np.searchsorted(blocks[order], np.arange(count)))[1:]]
