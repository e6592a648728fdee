"""Given scenarios that form a tree: the multistage extensive form, with one copy of a column for each node."""

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, first_of_each, group_codes, ranges
from bpsp_opt.errors import ModelError
from bpsp_opt.periods.layout import Rows
from bpsp_opt.periods.stages import Stages
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import AT_LEAST, Form, Name
from bpsp_opt.program.tiling import MAX_NONZEROS

FEW = 16  # so few scenarios are a tree whatever their shape: they are cases, and no sample


def nodes_of(stages: Stages, features: Floats) -> Ints:
    """Stages x scenarios. Scenarios share a node for as long as they have seen the same outcomes."""
    nodes = [np.zeros(features.shape[1], dtype=int)]
    for stage in range(1, stages.count):
        nodes.append(group_codes(nodes[-1], *(features[stages.features == stage] + 0.0)))
    return np.array(nodes)


def why_no_tree(nodes: Ints, weights: Floats) -> str | None:
    """Sampled paths soon part from all the others, and a tree of them would then know their whole future."""
    counts = nodes.max(axis=1) + 1
    branching = np.flatnonzero(np.diff(counts))
    if counts[-1] <= FEW or len(nodes) == 2:
        return None
    if branching.tolist() == [0]:  # either a fan of samples, or one draw that settles everything
        return f"all {counts[-1]} scenarios differ from the first period on"
    leaves = nodes[:, first_of_each(nodes[-1])]
    is_uneven = (np.bincount(leaves[branching[-1]]) == 1).any()
    if is_uneven and (np.ptp(weights) == 0 or foresees(nodes, weights)):
        return "some of the scenarios stand alone before the others have parted"
    return None


def foresees(nodes: Ints, weights: Floats) -> bool:
    """Whether most of the weight knows its future before the last period, if the scenarios are read as a tree."""
    futures = np.bincount(nodes[-2, first_of_each(nodes[-1])])
    return bool(nodes[-1].max() > 0 and weights[futures[nodes[-2]] == 1].sum() > 0.5)


class Tree:
    """`form` is certain, and all its columns are decided now.

    `places` has each column's copy in each scenario, and `origins` the row of which each is a copy.
    """

    def __init__(self, stages: Stages, levels: Rows, features: Floats, weights: Floats) -> None:
        form, nodes = stages.form, nodes_of(stages, features)
        counts, terms = nodes.max(axis=1) + 1, form.matrix
        if (size := counts[stages.rows[terms.row]].sum() + nodes.shape[1] * form.shape[1]) > MAX_NONZEROS:
            raise ModelError(
                f"The scenario tree would have {size:,} entries, past the limit of {MAX_NONZEROS:,}. Use fewer "
                "scenarios, or algorithm='sddp'."
            )
        self.stages, self.features = stages, features
        widths, heights = counts[stages.columns], counts[stages.rows]
        self.places = (np.cumsum(widths) - widths)[:, None] + nodes[stages.columns]
        # Any scenario of a node can speak for it.
        speakers, starts = np.concatenate([first_of_each(own) for own in nodes]), np.cumsum(counts) - counts
        column, row = np.repeat(np.arange(len(widths)), widths), np.repeat(np.arange(len(heights)), heights)
        self.origins = row
        term = np.repeat(np.arange(len(terms)), heights[terms.row])
        copy = ranges(np.cumsum(heights)[terms.row] - heights[terms.row], heights[terms.row])
        scenario = speakers[ranges(starts[stages.rows], heights)]
        values = _picked(terms.value, term, features, scenario[copy])
        means = self._means(levels.terms.row, levels.terms.column, levels.terms.value, weights, len(levels)).tocoo()
        every = np.arange(len(widths))
        cost = self._means(0 * every, every, form.cost, weights, 1).toarray()[0]
        copied = Form(
            decisions=len(column),
            lower=form.lower[column],
            upper=form.upper[column],
            integer=form.integer[column],
            cost=Entries.certain(cost, 1),
            offset=Entries.certain(form.offset.weighted(features, weights), 1),
            quadratic=Triplets.certain([], [], [], 1),
            matrix=Triplets.certain(copy, self.places[terms.column[term], scenario[copy]], values, 1).where(
                values != 0
            ),
            sense=form.sense[row],
            rhs=Entries.certain(_picked(form.rhs, row, features, scenario), 1),
            column_names=[Name("z", j) for j in range(len(column))],
            row_names=[Name("row", i) for i in range(len(row))],
        )
        right = Entries.certain(levels.rhs.weighted(features, weights), 1)
        names = [Name("level", i) for i in range(len(levels))]
        self.form = copied.with_rows(names, Triplets.certain(means.row, means.col, means.data, 1), AT_LEAST, right)

    def _means(self, row: Ints, column: Ints, values: Entries, weights: Floats, count: int) -> sparse.csr_array:
        """Rows over the copies that give the expectations of these terms."""
        places = np.repeat(row, len(weights)), self.places[column].ravel()
        found = sparse.csr_array(((values.at(self.features) * weights).ravel(), places), (count, self.places.max() + 1))
        found.eliminate_zeros()
        return found

    def moves(self, z: Floats, features: Floats) -> Floats:
        """The solution `z` on other paths, as columns x paths. It is NaN from where a path leaves the tree."""
        count = self.features.shape[1]
        nodes = nodes_of(self.stages, np.hstack([self.features, features]))
        twins = np.array([first_of_each(own)[own[count:]] for own in nodes])[self.stages.columns]
        return np.where(twins < count, z[np.take_along_axis(self.places, twins.clip(max=count - 1), axis=1)], np.nan)


def _picked(entries: Entries, entry: Ints, features: Floats, scenario: Ints) -> Floats:
    """Each entry in its own scenario."""
    own = entries[entry]
    slopes = own.slopes.tocoo()
    return own.base + np.bincount(slopes.row, slopes.data * features[slopes.col, scenario[slopes.row]], len(entry))
