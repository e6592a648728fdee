"""Benders cuts for CVaR, whose threshold is a column of the master.

CVaR is the least, over the threshold t, of t + the sum of weight x (loss - t), where each scenario takes the
worst weight that it may. So any decision's worst-case weights give a cut for each cluster of scenarios.
"""

import numpy as np
from scipy import sparse

from bpsp_opt.algorithms.benders_master import NEGLIGIBLE, Master, kept_bases, recourse_cost
from bpsp_opt.algorithms.contract import SampledProgram, WarmStart
from bpsp_opt.algorithms.risk import measure_of
from bpsp_opt.arrays import Floats, Sparse
from bpsp_opt.program.samples import Average
from bpsp_opt.reformulate.averages import first_stages

CLUSTERS = 16  # each cut spans all blocks, so it takes more of them than a mean does


class TailMaster(Master):
    is_for_risk = True

    def __init__(self, sampled: SampledProgram, gap: float, warm: WarmStart) -> None:
        self.program, self.measure = program, measure = sampled.program, measure_of(sampled)
        [instance], sample = first_stages(program.structure, [measure.average]), measure.average.sample
        groups = np.arange(len(sample)) if measure.groups is None else measure.groups
        self._cluster = groups % CLUSTERS
        count, first = int(self._cluster.max()) + 1, len(instance.cost)
        self._threshold, self._estimates = first, first + 1 + np.arange(count)
        unit = recourse_cost(program) / count
        instance = instance.with_columns(1 + count, 0, 0, unit * np.append(count, np.ones(count)))
        super().__init__([instance], program.form.decisions, unit, gap)
        self._costs = program.form.cost[np.arange(self.decisions)]
        self._bases = kept_bases([(block, sample) for block in program.evaluator.with_duals], warm)
        self._tilts: dict[int, Sparse] = {}  # the weights of the cuts, by the row at which they start

    def visit(self, z: Floats) -> Floats | None:
        x, sample, blocks = z[: self.decisions], self.measure.average.sample, self.program.evaluator.with_duals
        features, mean_costs = sample.features, self.instance.cost[: self.decisions]
        found = [self._recourse(block, x, features, self._bases.get((block, sample))) for block in blocks]
        solved = [own for own in found if own is not None]
        if len(solved) < len(blocks):
            return None
        # The mean cost of the first stage is in the objective already.
        losses = self._costs.dot(x, features) - mean_costs @ x + sum(values for values, _ in solved)
        losses += self.program.form.offset.each(features)[0] - self.instance.offset
        tilt = sparse.csr_array((self.measure.cut(losses).weights, (self._cluster, np.arange(len(sample)))))
        tilt.eliminate_zeros()
        shares = tilt.sum(axis=1)
        slopes = np.outer(shares, self._costs.base - mean_costs) + tilt @ features.T @ self._costs.slopes.T
        for block, (_, duals) in zip(blocks, solved):
            slopes[:, block.linked] += block.slopes(duals, features, tilt)

        values, factors = tilt @ losses / self.unit, np.column_stack([np.ones(len(shares)), len(shares) * shares])
        truth = z.copy()
        truth[self._estimates] = values - factors[:, 1] * z[self._threshold]
        is_first = self._released(np.append(self._threshold, self._estimates))
        short = np.flatnonzero(is_first | (truth > z + NEGLIGIBLE)[self._estimates])
        self._tilts[self.highs.model.getNumRow()] = tilt[short]
        columns = np.column_stack([self._estimates[short], np.full(len(short), self._threshold)])
        self._add_cuts(np.arange(len(x)), x, values[short], slopes[short] / self.unit, columns, factors[short])
        return truth

    def minorant(self, duals: Floats) -> Average:
        """The mix of the cuts' weights. No cut may have been dropped."""
        weights = sum(duals[row : row + tilt.shape[0]] @ tilt for row, tilt in self._tilts.items() if row < len(duals))
        return Average(self.measure.average.sample, np.maximum(weights, 0) / np.sum(weights))
