"""`explain`: what one less and one more of each entry of a decision would do."""

import numpy as np
import pandas as pd
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Mask, Sparse, quietly
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.program.colouring import independent_sets
from bpsp_opt.program.samples import Sample
from bpsp_opt.program.structure import Structure
from bpsp_opt.progress import progress
from bpsp_opt.recourse.diagnosis import broken_by
from bpsp_opt.recourse.moves import Moves, incidence
from bpsp_opt.recourse.service import Achieved

MOST_NAMES = 8  # of constraints in the way of one entry

Obstacles = dict[int, list[str]]


@quietly
def explain(job: Job, x: Floats, batch: Batch, guards: list[Sample]) -> pd.DataFrame:
    """`guards` are more scenarios in which a decision must be feasible."""
    (less, below), (more, above) = (_moved(job, x, step, batch, guards) for step in (-1.0, 1.0))
    order = np.concatenate([variable.columns.ravel() for variable in job.reading.variables]).tolist()
    limits = [_in_words([*below.get(j, ()), *above.get(j, ())]) for j in order]
    columns = {"value": x[order] + 0.0, "one_less": less[order], "one_more": more[order], "limited_by": limits}
    return pd.DataFrame(columns, [str(job.reading.form.column_names[j]) for j in order])


def _in_words(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    return ", ".join(names[:MOST_NAMES] + ["..."] * (len(names) > MOST_NAMES))


def _moved(job: Job, x: Floats, step: float, batch: Batch, guards: list[Sample]) -> tuple[Floats, Obstacles]:
    """How much worse each entry's move makes the objective, and what forbids the moves for which that is NaN."""
    average = batch.average.with_guards(guards)
    moves = Moves(job.program, x, step, average.sample.features, average.weights if job.risk is None else None)
    obstacles, worse = moves.obstacles, moves.changes[:, 0].copy()
    if job.program.form.sos:  # an SOS set is no row, so it is checked one move at a time
        for j in set(range(len(x))) - obstacles.keys():
            if broken_by(job.program, _with_step(x, j, step)) is not None:
                obstacles[j].append("an SOS constraint")
    if job.risk is not None:
        losses = job.losses(x, batch)
        before = job.measured(losses, batch.weights, batch.groups)
        for j in set(range(len(x))) - obstacles.keys():
            worse[j] = job.measured(losses + moves.changes[j, : len(batch)], batch.weights, batch.groups) - before
    if job.relaxed:
        _Targets(job, x, step, batch).apply(worse, obstacles)
    worse[list(obstacles)] = np.nan
    return worse + 0.0, obstacles


def _with_step(x: Floats, entries: int | Ints, step: float) -> Floats:
    moved = x.copy()
    moved[entries] += step
    return moved


class _Targets:
    """What the moves do to the targets of `relax`. Entries that bear on different targets move at once."""

    def __init__(self, job: Job, x: Floats, step: float, batch: Batch) -> None:
        self._job, self._x, self._step, self._batch = job, x, step, batch
        self._losses, self._before = self._outcome(x)
        relaxed = job.relaxed
        rows = [*relaxed.averaged[:, None], *(event.rows for event in relaxed.events)]
        structure = Structure(relaxed.form, shares=False)
        decision, block = incidence(structure)
        target = np.repeat(np.arange(len(rows)), [len(own) for own in rows])
        blocks = pd.DataFrame({"target": target, "block": structure.row_block[np.concatenate(rows)]}).drop_duplicates()
        pairs = pd.DataFrame({"decision": decision, "block": block}).merge(blocks)
        self._decision, self._target = pairs[["decision", "target"]].drop_duplicates().to_numpy().T

    def _outcome(self, x: Floats) -> tuple[Floats, Achieved]:
        losses, achieved = self._job.outcome(x, self._batch)
        assert achieved is not None
        return losses, achieved

    def _misses(self, target: Ints, surplus: Floats) -> Mask:
        """Whether that surplus is short, and more so than the decision's own, which fresh scenarios have judged."""
        before = self._before
        shortfall, own = (
            np.where(before.is_equality[target], np.abs(s), -s) for s in (surplus, before.surplus[target])
        )
        return shortfall > np.maximum(own, 0) + before.slack[target]

    def _note(self, obstacles: Obstacles, decision: Ints, target: Ints, surplus: Floats) -> None:
        is_missed = self._misses(target, surplus)
        for j, own in zip(decision[is_missed].tolist(), target[is_missed].tolist()):
            obstacles.setdefault(j, []).append(self._before.names[own])

    def _gains(self) -> Sparse:
        """What each move adds to the surplus of the first targets: those that are sums over the decisions."""
        relaxed, features, weights = self._job.relaxed, self._batch.sample.features, self._batch.weights
        terms = relaxed.terms(relaxed.means)
        gains = terms.matrix((len(relaxed.means), len(self._x)), self._step * terms.value.weighted(features, weights))
        if (apart := self._job.service.usage_apart()) is None:
            return gains
        usage, units = apart
        structure, terms = usage.untied.structure, usage.on_decisions
        x, steps = (usage.untied.to_scaled(own) for own in (self._x, np.full(len(self._x), self._step)))
        shape = len(units), len(x)
        used = terms.matrix(shape, steps[terms.column] * terms.value.weighted(features, weights))
        decision, block = (side[usage.row_of_block[incidence(structure)[1]] >= 0] for side in incidence(structure))
        before = usage.least(x, features, weights)
        for members in independent_sets(decision, block):
            after = usage.least(x + steps * np.isin(np.arange(len(x)), members), features, weights)
            if before is None or after is None:
                return gains
            own = np.isin(decision, members)
            used += sparse.csr_array(
                ((after - before)[block[own]], (usage.row_of_block[block[own]], decision[own])), shape
            )
        return sparse.vstack([gains, sparse.diags_array(usage.signs * units) @ used], format="csr")

    def apply(self, worse: Floats, obstacles: Obstacles) -> None:
        """Add the missed targets to `obstacles`, and the cost of meeting the others to `worse`."""
        job, batch = self._job, self._batch
        is_free = ~np.isin(self._decision, list(obstacles))
        decision, target = self._decision[is_free], self._target[is_free]
        gains = self._gains()
        is_additive = target < gains.shape[0]
        if is_additive.any():
            movers, sums = decision[is_additive], target[is_additive]
            self._note(obstacles, movers, sums, self._before.surplus[sums] + gains[sums, movers])
        decision, target = decision[~is_additive], target[~is_additive]
        sets, before = independent_sets(decision, target), job.measured(self._losses, batch.weights, batch.groups)
        is_dear = not np.array_equal(self._losses, job.losses(self._x, batch))
        if is_dear and job.risk is not None:  # the price of the targets then shifts every move's worst cases
            sets = [np.array([j]) for j in range(len(worse)) if j not in obstacles]
        with progress("Checking the targets", len(sets)) as done:
            while sets:
                members = sets.pop()
                moved = _with_step(self._x, members, self._step)
                plain = job.losses(moved, batch)
                if np.isfinite(plain).all() or len(members) == 1:
                    losses, achieved = job.honoured(moved, batch, plain)
                if len(members) > 1 and (is_dear or np.isinf(plain).any() or not np.array_equal(losses, plain)):
                    sets += np.split(members, len(members))  # a shared total cannot be told apart
                    continue
                own = np.isin(decision, members)
                self._note(obstacles, decision[own], target[own], achieved.surplus[target[own]])
                if len(members) == 1:
                    worse[members] = job.measured(losses, batch.weights, batch.groups) - before
                done()
