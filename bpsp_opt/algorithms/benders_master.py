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
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.samples import Average, Sample
from bpsp_opt.recourse.linear import KeptBases, LinearRecourse
from bpsp_opt.recourse.program import Program
from bpsp_opt.reformulate.averages import first_stages
from bpsp_opt.reformulate.minimax import largest_of
from bpsp_opt.reformulate.units import cost_unit, typical_cost

# More clusters mean fewer rounds but a slower master, so a cluster is given about this much evaluation.
MICROSECONDS_PER_CLUSTER = 400
FEWEST_CLUSTERS, MOST_CLUSTERS = 24, 256  # over all blocks, and for each block
TREE_BINARIES = 30  # with more decisions, the search needs a solver's own cuts and heuristics
INTEGER_CLUSTERS = 8  # for each block, where decisions are that few: branching pays for every row
IDLE_SOLVES = 200  # of a tree's master, after which an unused cut is dropped
FEASIBILITY_CUTS = 16  # from the worst scenarios, in each round
KEPT_BYTES = 1 << 30  # of bases, from one round to the next
NEGLIGIBLE = 1e-9  # a coefficient, a violation or a reduced cost, in the master's units


class Master:
    """The linear program that holds the cuts. A subclass says what its estimates are, and cuts them in `visit`.

    A point `z` has the shared columns, the estimates and, for several objectives, their largest. `unit` is the
    cost that an estimate of 1 stands for. Estimates are held at zero until they have a cut. `gap` is the
    relative precision that the search now needs of `visit`.
    """

    is_for_risk = False

    def __init__(self, objectives: list[Instance], decisions: int, unit: float, gap: float) -> None:
        self._objectives, self.decisions, self.unit, self.gap = objectives, decisions, unit, gap
        self.instance = largest_of(objectives, as_cones=False)
        self.lower, self.upper = self.instance.lower.copy(), self.instance.upper.copy()
        self._cost_unit = cost_unit(self.instance.cost)
        relaxed = replace(self.instance.relaxed(), cost=self.instance.cost / self._cost_unit)
        self.highs = Highs(relaxed)
        self._bases: dict[tuple[LinearRecourse, Sample], KeptBases] = {}
        self._solves = 0
        self._last_used: Ints = np.zeros(0, dtype=int)

    def visit(self, z: Floats) -> Floats | None:
        """Add the cuts that `z` violates. Gives `z` with true values for its estimates, or None if infeasible."""
        raise NotImplementedError

    def minorant(self, duals: Floats) -> Average | None:
        """An average that is nowhere above the objective, given the duals of a solve."""
        return None

    def breaks(self, z: Floats) -> bool:
        """Whether `z` pays a penalty to miss a row that the program insists on."""
        return False

    def raises_penalties(self, z: Floats) -> bool:
        """Raise those that `z` shows to be too low. False if there are none."""
        return False

    def is_hopeless(self, z: Floats) -> bool:
        """Whether `z`, the best point within some bounds, shows that no point there keeps those rows."""
        return False

    def insist(self) -> None:
        """Make every penalty prohibitive."""

    def expect_jumps(self) -> None:
        """Far from the last decision, another scenario's basis is a better start than a scenario's own."""
        for kept in self._bases.values():
            kept.single = None

    def set_costs(self, columns: Ints, costs: Floats) -> None:
        """Of the only objective. The cuts stay true."""
        self.instance.cost[columns] = costs
        self.highs.model.changeColsCost(len(columns), columns.astype(np.int32), costs / self._cost_unit)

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

    def _recourse(
        self, block: LinearRecourse, x: Floats, features: Floats, kept: KeptBases | None
    ) -> tuple[Floats, Floats] | None:
        """Values and duals; or None, with cuts added, if some scenario is infeasible."""
        values, duals = block.solve(x, features, kept)
        if (values == -np.inf).any():
            raise GaveUp("the recourse is unbounded in some scenario")
        if (values == np.inf).any():
            self._cut_off(block, x, features[:, values == np.inf])
            return None
        return values, duals

    def _cut_off(self, block: LinearRecourse, x: Floats, features: Floats) -> None:
        violations, duals = block.elastic.solve(x, features)
        worst = np.argsort(-violations)[:FEASIBILITY_CUTS]
        slopes = block.elastic.slopes(duals[worst], features[:, worst], sparse.eye_array(len(worst)))
        self._add_cuts(block.linked, x, violations[worst], slopes, np.zeros((len(worst), 0), dtype=int))

    def _released(self, estimates: Ints) -> bool:
        """Set these estimates free, for their first cuts. False if they were free already."""
        if self.upper[estimates[0]] != 0:
            return False
        self.restrict(estimates, np.full(len(estimates), -np.inf), np.full(len(estimates), np.inf))
        return True

    def _add_cuts(
        self, linked: Ints, x: Floats, values: Floats, slopes: Floats, estimates: Ints, factors: Floats | float = 1.0
    ) -> None:
        """For each line of `estimates`: the sum of factors x estimates >= value + slope . (z - x)[linked]."""
        count = len(values)
        entries = np.where(np.abs(slopes) > NEGLIGIBLE, -slopes, 0)
        low = values + entries @ x[linked]
        columns = np.hstack([np.tile(linked, (count, 1)), estimates])
        entries = np.hstack([entries, np.broadcast_to(factors, estimates.shape)])
        used = entries != 0
        starts = np.append(0, np.cumsum(used.sum(axis=1))[:-1]).astype(np.int32)
        self.highs.model.addRows(
            count, low, np.full(count, np.inf), int(used.sum()), starts, columns[used].astype(np.int32), entries[used]
        )


@dataclass(frozen=True)
class _Clusters:
    """One block on one average's sample. `weights` is clusters x scenarios, and `columns` are the master's."""

    block: LinearRecourse
    sample: Sample
    weights: Sparse
    columns: Ints


class MeanMaster(Master):
    """For the largest of some averages."""

    def __init__(self, sampled: SampledProgram, gap: float, warm: WarmStart, clusters: int | None = None) -> None:
        program = sampled.program
        blocks, averages = program.evaluator.with_duals, [average.merged() for average in sampled.averages]
        objectives = first_stages(program.structure, averages)
        self._parts: list[_Clusters] = []
        width, owners = len(objectives[0].cost), []
        for number, average in enumerate(averages):
            for block in blocks:
                weights = dealt(average.weights, clusters or cluster_count(program, block, len(average.sample)))
                count = weights.shape[0]
                self._parts.append(_Clusters(block, average.sample, weights, width + np.arange(count)))
                width += count
                owners += [number] * count

        # An estimate is counted in units of a cluster's weight times a typical cost.
        unit = recourse_cost(program) * float(averages[0].weights.sum()) * len(self._parts) / len(owners)
        objectives = [
            objective.with_columns(len(owners), 0, 0, unit * np.equal(owners, number))
            for number, objective in enumerate(objectives)
        ]
        super().__init__(objectives, program.form.decisions, unit, gap)
        self._bases = kept_bases([(part.block, part.sample) for part in self._parts], warm)
        self._first = averages[0]

    def minorant(self, duals: Floats) -> Average:
        return self._first

    def visit(self, z: Floats) -> Floats | None:
        x, truth = z[: self.decisions], z.copy()
        solved: dict[tuple[LinearRecourse, Sample], tuple[Floats, Floats] | None] = {}
        for part in self._parts:
            key, features = (part.block, part.sample), part.sample.features
            if key not in solved:
                solved[key] = self._recourse(part.block, x, features, self._bases.get(key))
            if (found := solved[key]) is None:
                continue
            truth[part.columns] = values = part.weights @ found[0] / self.unit
            slopes = part.block.slopes(found[1], features, part.weights) / self.unit
            is_short = self._released(part.columns) | (values > z[part.columns] + NEGLIGIBLE)
            self._add_cuts(part.block.linked, x, values[is_short], slopes[is_short], part.columns[is_short, None])
        return None if any(found is None for found in solved.values()) else truth


def recourse_cost(program: Program) -> float:
    return typical_cost(*(program.typical.size_of(block.cost) for block in program.evaluator.with_duals))


def kept_bases(
    keys: list[tuple[LinearRecourse, Sample]], warm: WarmStart
) -> dict[tuple[LinearRecourse, Sample], KeptBases]:
    fits = sum(block.basis_bytes * len(sample) for block, sample in dict.fromkeys(keys)) < KEPT_BYTES
    warm.bases = {key: warm.bases.get(key, KeptBases()) for key in keys} if fits else {}
    return warm.bases


def dealt(weights: Floats, clusters: int) -> Sparse:
    """The weights as clusters x scenarios, with no cluster empty."""
    scenarios = np.arange(len(weights))
    return sparse.csr_array((weights, (scenarios % clusters, scenarios)))


def cluster_count(program: Program, block: LinearRecourse, scenarios: int) -> int:
    form, blocks = program.form, len(program.evaluator.with_duals)
    if form.integer.any():
        return INTEGER_CLUSTERS if form.decisions <= TREE_BINARIES else 1
    wanted = scenarios * block.microseconds / MICROSECONDS_PER_CLUSTER
    return max(1, int(np.clip(wanted, FEWEST_CLUSTERS / blocks, MOST_CLUSTERS)))
