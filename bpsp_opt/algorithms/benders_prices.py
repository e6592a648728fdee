"""Benders cuts where some rows hold only on average, and so tie the scenarios together.

The master shares out each row among the clusters, and has an estimate of each one's cost and of its usage. At
any prices, cost + prices . usage is at least the value of the priced recourse, which is solved scenario by scenario.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from bpsp_opt.algorithms.benders_master import NEGLIGIBLE, Master, cluster_count, dealt, recourse_cost
from bpsp_opt.algorithms.contract import GaveUp, SampledProgram, Solution
from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.backends.answer import Answer
from bpsp_opt.program.form import AT_MOST, EQUAL
from bpsp_opt.program.instance import resized
from bpsp_opt.recourse.rationing import Rationing, Response
from bpsp_opt.reformulate.averages import first_stages
from bpsp_opt.reformulate.elastic import with_penalties
from bpsp_opt.reformulate.units import FEASIBILITY, TYPICAL_SIZE

# A row may be missed at a penalty, so that every decision has a value. One far above the row's price would
# leave the trust region only short steps, so it starts at this many typical prices, and grows by that factor.
FIRST_PENALTY, PENALTY_GROWTH = 16, 8
RATIONING_SHARE = 0.05  # of the gap is left to the prices at one decision


def obstacle_to_prices(sampled: SampledProgram) -> str | None:
    if sampled.usage is None or sampled.coupling is None:
        return "constraints tie the scenarios together"
    tied = sampled.coupling.average
    is_apart = any(own.sample is not tied.sample or own.weights is not tied.weights for own in sampled.averages)
    if is_apart or len(sampled.averages) > 1 or sampled.measure is not None:
        return "the objective and the rows that hold on average weigh the scenarios differently"
    return sampled.usage.obstacle_to_pricing


class PricedMaster(Master):
    """Its last rows are those that hold on average, and its last columns say by how much they are missed."""

    def __init__(self, sampled: SampledProgram, gap: float) -> None:
        assert sampled.usage is not None
        self.usage, self.average, self._last_gap = sampled.usage, sampled.averages[0].merged(), gap
        program, weights = self.usage.untied, self.average.weights
        self.rationing = rationing = Rationing(self.usage, self.average, keeps_bases=True)
        [instance], rows = first_stages(program.structure, [self.average]), len(rationing.limit)
        self._weights = [dealt(weights, cluster_count(program, own.block, len(weights))) for own in rationing.blocks]
        self._share = weights.sum() / np.mean([own.shape[0] for own in self._weights])  # the weight of a cluster
        unit = recourse_cost(program) * self._share

        # Each block's columns are clusters x (its cost, and its usage of each of its rows).
        self._columns: list[Ints] = []
        owners: list[int] = []
        for block, own in zip(rationing.blocks, self._weights):
            owner = np.tile(np.append(-1, block.rows), (own.shape[0], 1))
            self._columns.append(len(instance.cost) + len(owners) + np.arange(owner.size).reshape(owner.shape))
            owners += owner.ravel().tolist()
        row, column = np.array(owners), len(instance.cost) + np.arange(len(owners))
        instance = instance.with_columns(len(row), 0, 0, unit * (row < 0))
        shape = rows, len(instance.cost)
        totals = sparse.csr_array((np.full((row >= 0).sum(), self._share), (row[row >= 0], column[row >= 0])), shape)
        sense = np.where(self.usage.is_equality, EQUAL, AT_MOST)
        self.rows = len(instance.rhs) + np.arange(rows)
        instance = instance.with_rows(totals + resized(rationing.on_decisions, *shape), sense, rationing.limit)
        self.penalty = FIRST_PENALTY * self.usage.typical_prices
        self._allowed = FEASIBILITY * (1 + np.abs(rationing.limit) / TYPICAL_SIZE)
        self._slacks = shape[1] + np.arange(2 * rows)
        instance = with_penalties(instance, self.rows, self.penalty, self.penalty)
        super().__init__([instance], program.form.decisions, unit, gap)

    def _missed(self, z: Floats) -> Floats:
        missed = z[self._slacks].reshape(2, -1).sum(axis=0)
        return np.where(missed > self._allowed, missed, 0)

    @property
    def excusable(self) -> float:
        """The most that is paid for misses that are only rounding."""
        return float(2 * self.penalty @ self._allowed)

    def breaks(self, z: Floats) -> bool:
        return bool(self._missed(z).any())

    def raises_penalties(self, z: Floats) -> bool:
        is_rough = self.gap > self._last_gap
        is_low = self.penalty * self._missed(z) > is_rough * self.tolerance(z, self.gap) / len(self.rows)
        return self._charge(np.where(is_low, PENALTY_GROWTH * self.penalty, self.penalty))

    def is_hopeless(self, z: Floats) -> bool:
        paid = self.penalty * self._missed(z) * (self.penalty >= self.usage.prohibitive_prices)
        return bool(paid.sum() > self.tolerance(z, self.gap))

    def insist(self) -> None:
        self._charge(self.usage.prohibitive_prices)

    def _charge(self, penalty: Floats) -> bool:
        before, self.penalty = self.penalty, np.minimum(penalty, self.usage.prohibitive_prices)
        self.set_costs(self._slacks, np.tile(self.penalty, 2))
        return bool((self.penalty > before).any())

    def visit(self, z: Floats) -> Floats | None:
        x, truth, rationing = z[: self.decisions], z.copy(), self.rationing
        rationed = rationing.solve(x, self.penalty, 0 * self.penalty, RATIONING_SHARE * self.tolerance(z, self.gap))
        if rationed is None:
            for block in rationing.blocks:
                self._recourse(block.block, x, self.average.sample.features, None)
            return None
        for place, (block, weights, columns) in enumerate(zip(rationing.blocks, self._weights, self._columns)):
            mixed, is_first = rationed.mixed[place], self._released(columns.ravel())
            truth[columns] = np.column_stack([weights @ mixed.costs / self.unit, weights @ mixed.usage / self._share])
            for response in rationed.responses[place]:
                if np.array_equal(response.prices, rationing.prices[block.rows]):
                    self._cut(place, response, z, is_first)
        beyond = rationing.used(x, rationed) - rationing.limit
        truth[self._slacks] = np.append(np.maximum(-beyond, 0) * self.usage.is_equality, np.maximum(beyond, 0))
        return truth

    def _cut(self, place: int, response: Response, z: Floats, is_first: bool) -> None:
        block, weights, columns = self.rationing.blocks[place].block, self._weights[place], self._columns[place]
        factors = np.append(self.unit, self._share * response.prices)
        size = np.abs(factors).max()
        values = weights @ (response.costs + response.usage @ response.prices) / size
        slopes = block.slopes(response.duals, self.average.sample.features, weights) / size
        is_short = is_first | (values > z[columns] @ factors / size + NEGLIGIBLE)
        self._add_cuts(block.linked, z, values[is_short], slopes[is_short], columns[is_short], factors / size)

    def completed(self, solution: Solution, answer: Answer, sampled: SampledProgram) -> Solution:
        """With the rows' prices, and the losses that `verify` cannot compute scenario by scenario."""
        if solution.x is None or answer.z is None:
            return solution
        if self.breaks(answer.z) and answer.ending == "time_limit":
            return Solution("time_limit", bound=solution.bound)
        if self.breaks(answer.z):
            raise GaveUp("no decision that it met keeps the rows that hold on average")
        prices = None if answer.duals is None else self.usage.signs * answer.duals[self.rows]
        return replace(solution, prices=prices, witness=partial(self._losses, solution.x, sampled))

    def _losses(self, x: Floats, sampled: SampledProgram) -> list[Floats] | None:
        """By the best recourse that meets the rows, found afresh. None if there is none."""
        rationing, sample = Rationing(self.usage, self.average), sampled.averages[0].sample
        rationed = rationing.solve(x, self.usage.prohibitive_prices, 0 * self.penalty)
        if rationed is None or (rationed.missed > 2 * self._allowed).any():
            return None
        return [self.usage.untied.evaluator.before_recourse(x, sample) + rationed.costs[sample.distinct[1]]]
