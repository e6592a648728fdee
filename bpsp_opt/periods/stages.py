"""When each column is chosen, each outcome is seen and each row is due.

Stage 0 is what must be fixed now. Stage t begins when the outcome of the t-th period is seen. It holds that period's
recourse and the next period's decisions, since the two are chosen on the same knowledge.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bpsp_opt.arrays import Floats, Ints, Mask, first_of_each, group_codes, largest_by, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import EQUAL, Form, Name
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.instance import violation
from bpsp_opt.program.timing import INFERRED, TIMELESS, Timing, reads
from bpsp_opt.reformulate.units import TYPICAL_SIZE

PROBES = 64  # scenarios on which a function of the uncertain values is tried, to see which periods it reads
UNKNOWN = -1


@dataclass(frozen=True)
class Stages:
    """A linear form, with the stage of each column, row and feature. `labels` name the periods.

    `steering` lists the decisions, and the integers that follow from them at once.
    """

    form: Form
    columns: Ints
    rows: Ints
    features: Ints
    labels: list[object]
    steering: Ints

    @property
    def count(self) -> int:
        return len(self.labels) + 1

    @property
    def whole_recourse(self) -> Mask:
        """The integer columns that follow outcomes, such as stock in whole units."""
        return self.form.integer & ~np.isin(np.arange(len(self.columns)), self.steering)

    def without_empty_rows(self) -> Stages:
        """Those that say only that 0 is 0, as the definitions of subtotals leave behind."""
        form = self.form
        is_empty = (np.bincount(form.matrix.row, minlength=form.shape[0]) == 0) & form.certain_linear_rows
        kept = np.flatnonzero(~is_empty | (violation(form.sense, -form.rhs.base) > 0))
        return replace(self, form=form.part(kept, np.arange(form.shape[1])), rows=self.rows[kept])

    def period_of(self, stage: int) -> str:
        """For a message about a row of that stage."""
        return f"period {self.labels[max(stage - 1, 0)]}"


def staged(form: Form, timing: Timing, inputs: Inputs, sample: Floats) -> Stages:
    """`sample` has some scenarios' features, which show what the derived ones depend on."""
    last, periods = len(timing.labels), timing.columns
    is_recourse = np.arange(form.shape[1]) >= form.decisions
    columns = np.where(periods == TIMELESS, last * is_recourse, np.clip(periods + is_recourse, 0, last))
    features = _feature_stages(timing, inputs, sample)
    seen = _latest_feature(form, features)
    columns = _inferred(form, np.where(periods == INFERRED, UNKNOWN, columns), seen)
    _refuse_foresight(form, timing, features, seen)
    columns, implied = _without_waiting(form, columns, features, seen)
    rows = np.maximum(seen, _largest(form.matrix.row, columns[form.matrix.column], form.shape[0]))
    return Stages(form, columns, rows, features, timing.labels, np.flatnonzero(~is_recourse | implied))


def periods_of(stages: Stages, timing: Timing) -> Ints:
    """Each column's period, counted from 1. What has none is 0 if it is fixed now, and else comes after the last."""
    form, periods = stages.form, timing.columns
    own = np.where(periods == TIMELESS, stages.count * (np.arange(len(periods)) >= form.decisions), periods + 1)
    return _inferred(form, np.where(periods == INFERRED, UNKNOWN, own), _latest_feature(form, stages.features))


def _largest(groups: Ints, values: Ints, count: int) -> Ints:
    return np.nan_to_num(largest_by(groups, values.astype(float), count)).astype(int).clip(0)


@quietly
def _feature_stages(timing: Timing, inputs: Inputs, sample: Floats) -> Ints:
    """A value with no time axis is seen at the end. A function of values is known once they all are."""
    last, count = len(timing.labels), len(timing.given)
    stages = np.zeros(inputs.count, dtype=int)
    stages[:count] = np.where(timing.given == TIMELESS, last, np.clip(timing.given + 1, 1, last))
    if count == inputs.count:
        return stages
    rng = np.random.default_rng(0)

    def probes() -> Floats:
        scales = np.exp(rng.standard_normal(PROBES) * np.linspace(0, 6, PROBES))
        return (sample[:, rng.integers(sample.shape[1], size=PROBES)] + rng.random(PROBES)) * scales

    before, others = probes(), probes()
    inputs.derive(before)
    for stage in np.unique(stages[:count]):
        after, own = before.copy(), np.flatnonzero(stages[:count] == stage)
        after[own] = others[own]
        inputs.derive(after)
        has_moved = ~np.isclose(after[count:], before[count:], rtol=1e-12, atol=0, equal_nan=True)
        stages[count:][has_moved.any(axis=1)] = stage
    return stages.clip(1)


def _latest_feature(form: Form, features: Ints) -> Ints:
    rows, read = reads(form)
    return _largest(rows, features[read], form.shape[0])


def _inferred(form: Form, columns: Ints, seen: Ints) -> Ints:
    """A column that a reader added, as for `pos` or `cumsum`, is due as soon as all that defines it is."""
    (m, n), terms, columns = form.shape, form.matrix, columns.copy()
    is_implied = np.array([name.component == "implied" for name in form.row_names], dtype=bool)
    own = terms.where(is_implied[terms.row])
    pushes = np.sign(own.value.base) * form.sense[own.row]  # up, down, or 0 in an equality
    while (is_open := columns[own.column] == UNKNOWN).any():
        is_ready = (np.bincount(own.row, is_open, m) == 1)[own.row]
        due = np.maximum(seen, _largest(own.row, columns[own.column], m))[own.row]
        found = np.full(n, UNKNOWN)
        for side in (1, -1, 0):
            # One equality defines a column. Inequalities do so only when all on one side of it are ready.
            chosen = is_open & (pushes == side)
            is_defined = np.bincount(own.column, chosen & is_ready, n) > 0
            is_defined &= (side == 0) | (np.bincount(own.column, chosen & ~is_ready, n) == 0)
            found = np.where(is_defined, _largest(own.column, due * (chosen & is_ready), n), found)
        if (found == UNKNOWN).all():
            break
        columns = np.where(columns == UNKNOWN, found, columns)
    # What is left waits for everything that it is tied to.
    count, component = components(form, columns[terms.column] == UNKNOWN)
    due = np.maximum(seen, _largest(terms.row, columns[terms.column], m))
    return np.where(columns == UNKNOWN, _largest(component[:m], due, count)[component[m:]], columns)


def _without_waiting(form: Form, columns: Ints, features: Ints, seen: Ints) -> tuple[Ints, Mask]:
    """Recourse that gains nothing by waiting is chosen earlier. The mask has the integers that decisions imply.

    That changes no optimum. But cuts cannot teach a decision what a later set-up will cost, or that it must fill packs.
    """
    is_implied = np.zeros(form.shape[1], dtype=bool)
    while True:
        defined, is_steered = _defined_at(form, columns, seen)
        # Where a decision defines a continuous column, the decision is the state that is explored.
        defined = np.where(is_steered & ~form.integer, columns, defined)
        is_implied |= is_steered & form.integer
        earlier = np.minimum(defined, _informed_at(form, columns, features, seen))
        if (earlier == columns).all():
            return columns, is_implied
        columns = earlier


def _defined_at(form: Form, columns: Ints, seen: Ints) -> tuple[Ints, Mask]:
    """The stage at which an equality leaves each column no choice, and whether a decision of that stage is in it."""
    (m, n), terms = form.shape, form.matrix
    own = columns[terms.column]
    is_last = own == _largest(terms.row, own, m)[terms.row]
    rest = np.maximum(seen, _largest(terms.row, own * ~is_last, m))[terms.row]
    is_pivot = is_last & (np.bincount(terms.row, is_last, m) == 1)[terms.row] & (form.sense[terms.row] == EQUAL)
    is_pivot &= (rest < own) & (terms.column >= form.decisions) & (terms.value.base != 0) & ~terms.value.uncertain
    defined = columns.copy()
    np.minimum.at(defined, terms.column[is_pivot], rest[is_pivot])
    has_decision = np.bincount(terms.row, (terms.column < form.decisions) & (own == rest), m) > 0
    return defined, np.bincount(terms.column, is_pivot & has_decision[terms.row], n) > 0


def _informed_at(form: Form, columns: Ints, features: Ints, seen: Ints) -> Ints:
    """The stage by which all is known that a column's rows and cost read, and those of the recourse tied to it."""
    (m, n), terms, costs = form.shape, form.matrix, form.cost.slopes.tocoo()
    own = columns[terms.column]
    due = np.maximum(seen, _largest(terms.row, own, m))
    is_tied = (own == due[terms.row]) & (terms.column >= form.decisions)
    count, component = components(form, is_tied)
    rest = np.maximum(seen, _largest(terms.row, own * ~is_tied, m))
    known = _largest(terms.column, np.where(is_tied, rest[terms.row], own), n)
    known = np.maximum(known, _largest(costs.row, features[costs.col], n))
    earliest = np.minimum(_largest(component[m:], known, count)[component[m:]], columns)
    return np.where(np.bincount(terms.column, is_tied, n) > 0, earliest, columns)


def components(form: Form, links: Mask) -> tuple[int, Ints]:
    """Of the graph of rows and then columns, in which only those terms join the two."""
    (m, n), terms = form.shape, form.matrix.where(links)
    graph = sparse.coo_array((np.ones(len(terms)), (terms.row, m + terms.column)), (m + n, m + n))
    return connected_components(graph, directed=False)


def _refuse_foresight(form: Form, timing: Timing, features: Ints, seen: Ints) -> None:
    """A row whose variables all belong to earlier periods than an outcome in it could hold only with foresight."""
    terms, last = form.matrix, len(timing.labels)
    periods = timing.columns[terms.column]
    is_open_ended = (periods == INFERRED) | ((periods == TIMELESS) & (terms.column >= form.decisions))
    ends = _largest(terms.row, np.where(is_open_ended, last, periods + 1), form.shape[0])
    if not (wrong := np.flatnonzero((ends > 0) & (seen > ends))).size:
        return
    row = wrong[ends[wrong].argmin()]
    rows, read = reads(form)
    feature = max(read[rows == row], key=features.__getitem__)
    is_given = feature < len(timing.given)
    what = timing.name_of(feature) if is_given else "a function of the uncertain values"
    lead = f"The constraint {form.row_names[row]} of period {timing.labels[ends[row] - 1]} needs the future: it reads"
    if is_given and timing.given[feature] == TIMELESS:
        raise ModelError(f"{lead} {what}, which has no time axis and so is known only at the end. Give it one.")
    raise ModelError(
        f"{lead} {what}, which is not known until period {timing.labels[features[feature] - 1]}. Use a forecast in "
        "its place, or move the constraint to that period's variables."
    )


def with_remembered_outcomes(stages: Stages, sizes: Floats) -> Stages:
    """Where a row reads an earlier outcome, as a cumulative demand does, a new column carries it there as state.

    So does an earlier outcome times an earlier column, as with a yield. `sizes` are the features' usual magnitudes.
    """
    form, terms, n = stages.form, stages.form.matrix, stages.form.shape[1]
    right, left = form.rhs.slopes.tocoo(), terms.value.slopes.tocoo()
    # Each product of a feature and a column, in which the column n stands for the 1 of a right-hand side.
    row, column = np.append(right.row, terms.row[left.row]), np.append(np.full(right.nnz, n), terms.column[left.row])
    feature, value = np.append(right.col, left.col), np.append(-right.data, left.data)
    known = np.maximum(stages.features[feature], np.append(stages.columns, 0)[column])
    is_old: Mask = known < stages.rows[row]
    if not is_old.any():
        return stages
    row, column, feature, value, known = (each[is_old] for each in (row, column, feature, value, known))
    codes = group_codes(feature, column)
    first, new = first_of_each(codes), np.arange(codes.max() + 1)
    kept, factor, count = feature[first], column[first], form.features
    is_alone, names = factor == n, [Name("outcome", k) for k in new.tolist()]
    units = np.where(sizes[kept] > 0, sizes[kept] / np.where(is_alone, TYPICAL_SIZE, 1), 1.0)
    matrix = replace(terms, value=_without(terms.value, is_old[right.nnz :]))
    matrix = matrix.where((matrix.value.base != 0) | matrix.value.uncertain)
    form = replace(form, matrix=matrix, rhs=_without(form.rhs, is_old[: right.nnz]))
    form = form.with_columns(names, -np.inf, np.inf)
    form = form.with_terms(Triplets.certain(row, n + codes, value * units[codes], count))
    own = Triplets.certain(new, n + new, 1.0, count)
    products = Triplets.summed(new[~is_alone], factor[~is_alone], kept[~is_alone], -1 / units[~is_alone], count)
    values = Entries.summed(new[is_alone], kept[is_alone], 1 / units[is_alone], len(new), count)
    form = form.with_rows(names, Triplets.joined(own, products), EQUAL, values)
    due = known[first]
    return replace(stages, form=form, columns=np.append(stages.columns, due), rows=np.append(stages.rows, due))


def _without(entries: Entries, is_gone: Mask) -> Entries:
    slopes, stays = entries.slopes.tocoo(), ~is_gone
    return Entries(
        entries.base, sparse.csr_array((slopes.data[stays], (slopes.row[stays], slopes.col[stays])), slopes.shape)
    )
