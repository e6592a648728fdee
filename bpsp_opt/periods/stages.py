"""When each column is chosen, each outcome is seen and each row is due.

Stage 0 is what must be fixed now. Stage t begins when the outcome of the t-th period is seen. It holds that period's
recourse and the next period's decisions, since the two are chosen on the same knowledge.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from bpsp_opt.arrays import Floats, Ints, Mask, largest_by, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.program.entries import Entries, Triplets, numbering
from bpsp_opt.program.form import EQUAL, Form, Name
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.instance import violation
from bpsp_opt.program.timing import INFERRED, TIMELESS, Timing
from bpsp_opt.reformulate.units import TYPICAL_SIZE

PROBES = 64  # scenarios on which a function of the uncertain values is tried, to see which periods it reads
UNKNOWN = -1


@dataclass(frozen=True)
class Stages:
    """A linear form, with the stage of each column, row and feature. `labels` name the periods."""

    form: Form
    columns: Ints
    rows: Ints
    features: Ints
    labels: list[object]

    @property
    def count(self) -> int:
        return len(self.labels) + 1

    def without_empty_rows(self) -> "Stages":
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
    rows = np.maximum(seen, _largest(form.matrix.row, columns[form.matrix.column], form.shape[0]))
    return Stages(form, columns, rows, features, timing.labels)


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


def reads(form: Form) -> tuple[Ints, Ints]:
    """The pairs of a row and a feature that it reads."""
    right, left = form.rhs.slopes.tocoo(), form.matrix.value.slopes.tocoo()
    return np.append(right.row, form.matrix.row[left.row]), np.append(right.col, left.col)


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
    is_open = columns[terms.column] == UNKNOWN
    graph = sparse.coo_array((np.ones(is_open.sum()), (terms.row[is_open], m + terms.column[is_open])), (m + n, m + n))
    count, component = connected_components(graph, directed=False)
    due = np.maximum(seen, _largest(terms.row, columns[terms.column], m))
    return np.where(columns == UNKNOWN, _largest(component[:m], due, count)[component[m:]], columns)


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

    `sizes` are the features' usual magnitudes.
    """
    form, slopes = stages.form, stages.form.rhs.slopes.tocoo()
    is_old: Mask = stages.features[slopes.col] < stages.rows[slopes.row]
    if not is_old.any():
        return stages
    kept = np.unique(slopes.col[is_old])
    units = np.where(sizes > 0, sizes / TYPICAL_SIZE, 1.0)
    column, new = form.shape[1] + numbering(kept, form.features), np.arange(len(kept))
    names = [Name("outcome", int(feature)) for feature in kept]
    moved = -(slopes.data * units[slopes.col])[is_old]
    left = sparse.csr_array((slopes.data[~is_old], (slopes.row[~is_old], slopes.col[~is_old])), slopes.shape)
    form = replace(form, rhs=Entries(form.rhs.base, left)).with_columns(names, -np.inf, np.inf)
    form = form.with_terms(Triplets.certain(slopes.row[is_old], column[slopes.col[is_old]], moved, form.features))
    values = Entries.summed(new, kept, 1 / units[kept], len(kept), form.features)
    form = form.with_rows(names, Triplets.certain(new, column[kept], 1.0, form.features), EQUAL, values)
    own = stages.features[kept]
    return replace(stages, form=form, columns=np.append(stages.columns, own), rows=np.append(stages.rows, own))
