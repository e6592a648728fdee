"""The route for general linear recourse: cutting planes within a trust region.

Each block's scenarios are dealt into clusters, and each cluster has its own model of cuts. The trust region
follows Linderoth and Wright (2003).
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array
from bpsp_opt.program.flat import Answer, Flat, Status
from bpsp_opt.progress import progress
from bpsp_opt.solvers import extensive
from bpsp_opt.solvers.highs import Highs
from bpsp_opt.solvers.linear_recourse import LinearRecourse
from bpsp_opt.solvers.samples import Average, Settings, Solution
from bpsp_opt.solvers.scaling import cost_unit
from bpsp_opt.solvers.separable import first_stage_objectives
from bpsp_opt.solvers.structure import Structure

MAX_ROUNDS = 500
WARM_BYTES = 1 << 30


class GaveUp(Exception):
    """The program looks unbounded, or the cuts stall: the extensive form will say."""


@dataclass
class _Piece:
    """One block of one average: its clusters' weights, and the master's column for the first cluster."""

    average: int
    block: LinearRecourse
    clusters: Any
    column: int


class CuttingPlanes:
    def __init__(
        self, structure: Structure, blocks: list[LinearRecourse], averages: Sequence[Average], settings: Settings
    ) -> None:
        self.structure, self.blocks, self.settings = structure, blocks, settings
        self.averages = [average.merged() for average in averages]
        objectives = first_stage_objectives(structure, self.averages)
        self.shared, self.decisions = len(objectives[0].cost), structure.form.decisions
        self.pieces, column = [], self.shared
        for j, average in enumerate(self.averages):
            for block in blocks:
                count = int(np.clip(self._clusters(len(average.sample), block.microseconds), 1, len(average.sample)))
                deal = np.arange(len(average.sample))
                clusters = sparse.csr_array((average.weights, (deal % count, deal)))
                self.pieces.append(_Piece(j, block, clusters, column))
                column += count
        typical = [b.cost.at(self.averages[0].sample.features[:, :16]) for b in blocks]
        total = self.averages[0].weights.sum()
        self.unit = cost_unit(*typical) * total * len(blocks) * len(averages) / (column - self.shared)
        self.estimates = np.arange(self.shared, column, dtype=np.int32)
        self.objectives = [flat.with_columns(column - self.shared, 0, 0) for flat in objectives]
        for piece in self.pieces:
            self.objectives[piece.average].cost[piece.column : piece.column + piece.clusters.shape[0]] = self.unit
        self.flat: Flat = extensive.largest_of(self.objectives, settings)
        self.lower, self.upper = self.flat.lower.copy(), self.flat.upper.copy()
        self.master_unit = cost_unit(self.flat.cost)
        relaxed = replace(self.flat, cost=self.flat.cost / self.master_unit, integer=np.zeros_like(self.flat.integer))
        self.master = Highs(relaxed, mip_rel_gap=settings.gap / 2)
        needed = sum(len(a.sample) for a in self.averages) * sum(
            8 * min(b.form.shape[0], 40) ** 2 + sum(b.form.shape) for b in blocks
        )
        self.keeps_bases = needed < WARM_BYTES

    def _clusters(self, scenarios: int, microseconds: float) -> float:
        """More clusters mean fewer rounds but a slower master: worth it where a round is dear."""
        return float(np.clip(scenarios * microseconds / 400, 24 / len(self.blocks), 256))

    def _add_cuts(self, block: LinearRecourse, x: Array, values: Array, slopes: Array, estimates: Array = None) -> None:
        """estimate >= value + slope . (z - x); without estimates, 0 >= that."""
        count = len(values)
        columns, entries = np.tile(block.linked, (count, 1)), -slopes
        if estimates is not None:
            columns, entries = np.column_stack([columns, estimates]), np.column_stack([entries, np.ones(count)])
        used = np.abs(entries) > 1e-9
        starts = np.append(0, np.cumsum(used.sum(axis=1))[:-1]).astype(np.int32)
        low = values + (entries * used)[:, : len(block.linked)] @ x[block.linked]
        self.master.model.addRows(
            count, low, np.full(count, np.inf), int(used.sum()), starts, columns[used].astype(np.int32), entries[used]
        )

    def _visit(self, z: Array, is_modelled: bool) -> Array:
        """Add the cuts at z's decision. Returns z with the true values for its estimates; None if infeasible."""
        x, truth, feasible = z[: self.decisions], z.copy(), True
        solved: dict[tuple[Any, Any], tuple[Array, Array]] = {}
        for piece in self.pieces:
            block, sample = piece.block, self.averages[piece.average].sample
            if (block, sample) not in solved:
                solved[block, sample] = block.solve(x, sample.features, sample.notes if self.keeps_bases else None)
            values, duals = solved[block, sample]
            if (values == -np.inf).any():
                raise GaveUp
            if (failing := np.flatnonzero(values == np.inf)).size:
                self._cut_off(block, x, sample.features[:, failing])
                feasible = False
                continue
            own = piece.column + np.arange(piece.clusters.shape[0])
            truth[own] = piece.clusters @ values / self.unit
            short = truth[own] > z[own] + 1e-9 if is_modelled else np.ones(len(own), dtype=bool)
            slopes = block.slopes(duals, sample.features, piece.clusters) / self.unit
            self._add_cuts(block, x, truth[own][short], slopes[short], own[short])
        return truth if feasible else None

    def _cut_off(self, block: LinearRecourse, x: Array, features: Array) -> None:
        violations, duals = block.elastic.solve(x, features)
        worst = np.argsort(-violations)[:16]
        slopes = block.elastic.slopes(duals[worst], features[:, worst], sparse.eye_array(len(worst)))
        self._add_cuts(block, x, violations[worst], slopes)

    def _objective(self, z: Array) -> float:
        return max(flat.objective(z[: len(flat.cost)]) for flat in self.objectives)

    def _propose(self, centre: Array, radius: float) -> tuple[Answer, bool]:
        """The master's solution within the box, and whether the box held it back."""
        own, x = np.arange(self.decisions, dtype=np.int32), centre[: self.decisions]
        lower, upper = self.lower[own], self.upper[own]
        low, high = np.clip(x - radius, lower, upper), np.clip(x + radius, lower, upper)
        self.master.model.changeColsBounds(len(own), own, low, high)
        answer = self.master.answer(self.master.run(self.settings.seconds))
        if answer.duals is None or not np.isfinite(radius):
            return answer, False
        pull = np.array(self.master.model.getSolution().col_dual[: self.decisions])
        return answer, bool((((pull > 1e-9) & (low > lower)) | ((pull < -1e-9) & (high < upper))).any())

    def _feasible_start(self, x: Array, radius: float) -> Array | Status:
        """A point with true estimates, at or near `x`."""
        centre, box = np.append(x, np.zeros(len(self.flat.cost) - len(x))), 0.0
        for _ in range(MAX_ROUNDS):
            answer, _ = self._propose(centre, box)
            if answer.status == "infeasible" and box < np.inf:
                box = np.inf if box > 1e6 * radius else max(4 * box, radius)
            elif answer.status == "unbounded":
                raise GaveUp
            elif answer.z is None:
                return answer.status
            elif (best := self._visit(answer.z, is_modelled=False)) is not None:
                free = np.full(len(self.estimates), np.inf)
                self.master.model.changeColsBounds(len(free), self.estimates, -free, free)
                return best
        raise GaveUp

    def minimise(self, start: Array, reach: float) -> Solution:
        """`reach` guesses how far the optimum is from `start`, as a share of a typical decision's size."""
        self.radius = reach * max(np.abs(start).sum() / max(1, np.count_nonzero(start)), 1.0)
        best = self._feasible_start(start, self.radius)
        if isinstance(best, str):
            return Solution(best)  # type: ignore[arg-type]
        with progress("Cutting planes") as self.tick:
            answer, best, gap = self._search(best)
        if best is None:
            return Solution(answer.status)
        duals = None if answer.duals is None else answer.duals * self.master_unit
        best = np.clip(
            np.where(self.flat.integer, np.rint(best), best)[: self.shared],
            self.flat.lower[: self.shared],
            self.flat.upper[: self.shared],
        )
        return extensive.solution_of(self.structure, Answer(answer.status, best, duals, gap))

    def _search(self, start: Array) -> tuple[Answer, Array, float]:
        """The master's last answer, the best point and its gap."""
        return self._descend(start)

    def _tolerance(self, z: Array, gap: float = 0.0) -> float:
        cost = self.objectives[0].cost
        return max(gap, self.settings.gap) * float(np.abs(cost * z[: len(cost)]).sum()) + 1e-9 * self.unit

    def _descend(self, best: Array, gap: float = 0.0) -> tuple[Answer, Array, float]:
        radius, setbacks = self.radius, 0
        for _ in range(MAX_ROUNDS):
            answer, held_back = self._propose(best, radius)
            if answer.status == "time_limit":
                return Answer("time_limit"), best, np.inf
            if answer.z is None or radius > 1e11 * self.radius:
                raise GaveUp
            promised = self._objective(best) - self._objective(answer.z)
            if promised <= self._tolerance(best, gap) / 10:
                if not held_back:
                    return answer, best, max(promised, 0.0)
                radius *= 4
                continue
            self.tick()
            if (there := self._visit(answer.z, is_modelled=True)) is None:
                continue
            share = (self._objective(best) - self._objective(there)) / promised
            if share > 1e-4:
                best, setbacks = there, 0
                radius *= 2 if share > 0.5 and held_back else 1
            elif (setbacks := setbacks + (share < 0)) >= 3 or share < -3:
                radius, setbacks = radius / np.clip(-share, 1, 4), 0
        raise GaveUp
