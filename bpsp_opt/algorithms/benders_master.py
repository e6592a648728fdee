"""The master problem of Benders decomposition, and the cuts that the recourse gives it.

Each block's scenarios are dealt into clusters. Each cluster has one column in the master, which its cuts hold
below the cluster's share of the expected cost.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt.algorithms.contract import GaveUp, SampledProgram, WarmStart
from bpsp_opt.arrays import Floats, Ints, Sparse
from bpsp_opt.backends.answer import Answer
from bpsp_opt.backends.highs import Highs
from bpsp_opt.program.samples import Sample
from bpsp_opt.recourse.linear import KeptBases, LinearRecourse
from bpsp_opt.reformulate.averages import first_stages
from bpsp_opt.reformulate.minimax import largest_of
from bpsp_opt.reformulate.units import cost_unit, typical_cost

# More clusters mean fewer rounds but a slower master, so a cluster is given about this much evaluation.
MICROSECONDS_PER_CLUSTER = 400
FEWEST_CLUSTERS, MOST_CLUSTERS = 24, 256  # over all blocks, and for each block
INTEGER_CLUSTERS = 8  # for each block, where every decision is whole: branching pays for every row
IDLE_SOLVES = 200  # of a tree's master, after which an unused cut is dropped
FEASIBILITY_CUTS = 16  # from the worst scenarios, in each round
KEPT_BYTES = 1 << 30  # of bases, from one round to the next
NEGLIGIBLE = 1e-9  # a coefficient, a violation or a reduced cost, in the master's units


@dataclass(frozen=True)
class _Clusters:
    """One block on one average's sample. `weights` is clusters x scenarios, and `columns` are the master's."""

    block: LinearRecourse
    sample: Sample
    weights: Sparse
    columns: Ints


class Master:
    """A point `z` has the shared columns, the clusters' estimates and, for several averages, their largest."""

    def __init__(self, sampled: SampledProgram, gap: float, warm: WarmStart) -> None:
        program = sampled.program
        blocks, averages = program.evaluator.with_duals, [average.merged() for average in sampled.averages]
        objectives = first_stages(program.structure, averages)
        self.decisions, self.shared = program.form.decisions, len(objectives[0].cost)
        self._parts: list[_Clusters] = []
        width, owners = self.shared, []
        for number, average in enumerate(averages):
            scenarios = np.arange(len(average.sample))
            for block in blocks:
                count = min(_cluster_count(sampled, block, len(scenarios)), len(scenarios))
                weights = sparse.csr_array((average.weights, (scenarios % count, scenarios)))
                self._parts.append(_Clusters(block, average.sample, weights, width + np.arange(count)))
                width += count
                owners += [number] * count

        # An estimate is counted in units of a cluster's weight times a typical cost.
        costs = [program.typical.size_of(block.cost) for block in blocks]
        self.unit = typical_cost(*costs) * averages[0].weights.sum() * len(self._parts) / len(owners)
        self._objectives = [
            objective.with_columns(len(owners), 0, 0, self.unit * np.equal(owners, number))
            for number, objective in enumerate(objectives)
        ]
        self.instance = largest_of(self._objectives, as_cones=False)
        self.lower, self.upper = self.instance.lower.copy(), self.instance.upper.copy()
        self._cost_unit = cost_unit(self.instance.cost)
        relaxed = replace(self.instance.relaxed(), cost=self.instance.cost / self._cost_unit)
        self.highs = Highs(relaxed, mip_rel_gap=gap / 2)

        self._solves = 0
        self._last_used: Ints = np.zeros(0, dtype=int)

        keys = dict.fromkeys((part.block, part.sample) for part in self._parts)
        fits = sum(block.basis_bytes * len(sample) for block, sample in keys) < KEPT_BYTES
        self._bases = warm.bases = {key: warm.bases.get(key, KeptBases()) for key in keys} if fits else {}

    def objective(self, z: Floats) -> float:
        return max(own.objective(z[: len(own.cost)]) for own in self._objectives)

    def tolerance(self, z: Floats, gap: float) -> float:
        """That share of the objective's terms, which a constant in the objective does not change."""
        cost = self._objectives[0].cost
        return gap * float(np.abs(cost * z[: len(cost)]).sum()) + NEGLIGIBLE * self.unit

    def restrict(self, columns: Ints, lower: Floats, upper: Floats) -> None:
        self.lower[columns], self.upper[columns] = lower, upper
        self.highs.set_bounds(columns, lower, upper)

    def solve(self) -> Answer:
        answer = self.highs.solve()
        return replace(answer, bound=answer.bound * self._cost_unit + self.instance.offset)

    def age_cuts(self, answer: Answer) -> None:
        """Drop the cuts that no solve has used for a while. In a tree, they would slow every node."""
        assert answer.duals is not None
        self._solves += 1
        self._last_used = np.append(self._last_used, np.full(len(answer.duals) - len(self._last_used), self._solves))
        self._last_used[answer.duals != 0] = self._solves
        if self._solves % IDLE_SOLVES == 0:
            is_idle = self._last_used <= self._solves - IDLE_SOLVES
            is_idle[: len(self.instance.rhs)] = False
            self.highs.model.deleteRows(int(is_idle.sum()), np.flatnonzero(is_idle).astype(np.int32))
            self._last_used = self._last_used[~is_idle]

    def propose(self, centre: Floats, radius: float) -> tuple[Answer, bool]:
        """The master's solution within a box around the decision, and whether the box held it back."""
        own = np.arange(self.decisions)
        lower, upper = self.lower[own], self.upper[own]
        low, high = np.clip(centre[own] - radius, lower, upper), np.clip(centre[own] + radius, lower, upper)
        self.highs.set_bounds(own, low, high)
        answer = self.solve()
        if answer.duals is None:
            return answer, False
        pull = np.array(self.highs.model.getSolution().col_dual[: self.decisions])
        is_held = ((pull > NEGLIGIBLE) & (low > lower)) | ((pull < -NEGLIGIBLE) & (high < upper))
        return replace(answer, duals=answer.duals * self._cost_unit), bool(is_held.any())

    def visit(self, z: Floats) -> Floats | None:
        """Add the cuts that `z` violates. Gives `z` with true values for its estimates, or None if infeasible."""
        x, truth, is_feasible = z[: self.decisions], z.copy(), True
        solved: dict[tuple[LinearRecourse, Sample], tuple[Floats, Floats]] = {}
        for part in self._parts:
            key, features = (part.block, part.sample), part.sample.features
            if key not in solved:
                solved[key] = part.block.solve(x, features, self._bases.get(key))
            values, duals = solved[key]
            if (values == -np.inf).any():
                raise GaveUp("the recourse is unbounded in some scenario")
            if (values == np.inf).any():
                self._cut_off(part.block, x, features[:, values == np.inf])
                is_feasible = False
                continue
            truth[part.columns] = part.weights @ values / self.unit
            slopes = part.block.slopes(duals, features, part.weights) / self.unit
            is_short = truth[part.columns] > z[part.columns] + NEGLIGIBLE
            if self.upper[part.columns[0]] == 0:  # estimates are held at zero until they have a cut
                is_short[:], unlimited = True, np.full(len(is_short), np.inf)
                self.restrict(part.columns, -unlimited, unlimited)
            self._add_cuts(part.block, x, truth[part.columns][is_short], slopes[is_short], part.columns[is_short])
        return truth if is_feasible else None

    def _cut_off(self, block: LinearRecourse, x: Floats, features: Floats) -> None:
        violations, duals = block.elastic.solve(x, features)
        worst = np.argsort(-violations)[:FEASIBILITY_CUTS]
        slopes = block.elastic.slopes(duals[worst], features[:, worst], sparse.eye_array(len(worst)))
        self._add_cuts(block, x, violations[worst], slopes, None)

    def _add_cuts(
        self, block: LinearRecourse, x: Floats, values: Floats, slopes: Floats, estimates: Ints | None
    ) -> None:
        """estimate >= value + slope . (z - x). A feasibility cut has no estimate, and 0 on the left."""
        count = len(values)
        entries = np.where(np.abs(slopes) > NEGLIGIBLE, -slopes, 0)
        low = values + entries @ x[block.linked]
        columns = np.tile(block.linked, (count, 1))
        if estimates is not None:
            columns, entries = np.column_stack([columns, estimates]), np.column_stack([entries, np.ones(count)])
        used = entries != 0
        starts = np.append(0, np.cumsum(used.sum(axis=1))[:-1]).astype(np.int32)
        self.highs.model.addRows(
            count, low, np.full(count, np.inf), int(used.sum()), starts, columns[used].astype(np.int32), entries[used]
        )


def _cluster_count(sampled: SampledProgram, block: LinearRecourse, scenarios: int) -> int:
    form, blocks = sampled.program.form, len(sampled.program.evaluator.with_duals)
    if form.integer.any():
        return INTEGER_CLUSTERS if form.integer[: form.decisions].all() else 1
    wanted = scenarios * block.microseconds / MICROSECONDS_PER_CLUSTER
    return max(1, int(np.clip(wanted, FEWEST_CLUSTERS / blocks, MOST_CLUSTERS)))
