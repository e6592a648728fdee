"""The route for blocks that each see the decision through one linear term, their *link*.

A block's expected cost is then a piecewise-linear function of its link: sort its kinks once, and solve a
small program on a coarse version that is refined around the solution until it is exact there.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array, first_of_each, group_codes
from bpsp_opt.program.flat import Flat, Status, resized
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL
from bpsp_opt.solvers import backend, extensive, sifting
from bpsp_opt.solvers.kinks import Kinks, Partition, envelope
from bpsp_opt.solvers.samples import FEASIBILITY, Average, Settings, Solution
from bpsp_opt.solvers.small_blocks import SmallBlocks
from bpsp_opt.solvers.structure import Structure
from bpsp_opt.solvers.tiling import Tiling

SEGMENTS = 1500  # about how many columns a round adds


@dataclass
class Expected:
    """constant + slope . u + kinks, for lower <= u <= upper."""

    constant: float
    slope: Array
    partition: Partition
    lower: Array
    upper: Array


class Separable:
    """`applies` says whether every block is small and has a single link."""

    def __init__(self, structure: Structure, small: SmallBlocks) -> None:
        self.structure, self.small = structure, small
        form, terms, count = structure.form, small.links, structure.count
        self.applies = bool(count and form.decisions and small.covered.all())
        if not self.applies:
            return
        block = small.owner[terms.row]
        lead = np.full(count, form.decisions)  # each block's first decision column
        np.minimum.at(lead, block, terms.column)
        on_lead = terms.where(terms.column == lead[block])
        self.steepness = on_lead.times(np.ones(form.decisions), len(small.rhs))  # r = rhs - steepness x link

        is_wide = np.bincount(block, terms.column != lead[block], count) > 0
        reference = np.zeros(count, dtype=int)
        reference[small.owner[on_lead.row]] = on_lead.row
        matrix = terms.matrix((len(small.rhs), form.decisions))
        scale = np.where(
            is_wide, 1 / np.where(self.steepness.base[reference] == 0, 1, self.steepness.base[reference]), 0
        )
        narrow = np.flatnonzero(~is_wide & (lead < form.decisions))
        links = sparse.diags_array(scale) @ matrix[reference]
        links += sparse.csr_array((np.ones(len(narrow)), (narrow, lead[narrow])), links.shape)
        misfit = abs(matrix - sparse.diags_array(self.steepness.base) @ links[small.owner])
        misfit = misfit.sum(axis=1) > 1e-12 * abs(matrix).sum(axis=1)
        self.applies = not (misfit.any() or is_wide[block[terms.value.uncertain]].any())

        self.link_of = group_codes(*(links @ np.random.default_rng(0).random((form.decisions, 2))).T)
        self.links = sparse.csr_array(links)[first_of_each(self.link_of)]
        fractional = self.links.copy()
        fractional.data = 1.0 * (~form.integer[self.links.indices] | (self.links.data % 1 != 0))
        self.is_whole = fractional.sum(axis=1) == 0
        self.pieces = int(np.clip(SEGMENTS / (3 * len(self.is_whole)), 4, 64))

    def _expected(self, average: Average) -> Expected | Status:
        features, weights, count = average.sample.features, average.weights, len(self.is_whole)
        constant, slope, parts = 0.0, np.zeros(count), []
        lower, upper = np.full(count, -np.inf), np.full(count, np.inf)
        for group in (part for whole in self.small.groups for part in whole.parts(len(weights))):
            link = self.link_of[group.blocks]
            if group.rays.size:  # feasible where excess - rate x u <= 0
                excess, rate = (group.ray_products(side, features) for side in (self.small.rhs, self.steepness))
                level = np.abs(rate) < 1e-12
                if (level & (excess > FEASIBILITY)).any():
                    return "infeasible"
                limit = excess / np.where(level, 1, rate)
                np.maximum.at(lower, link, np.where(~level & (rate > 0), limit, -np.inf).max(axis=(1, 2)))
                np.minimum.at(upper, link, np.where(~level & (rate < 0), limit, np.inf).min(axis=(1, 2)))
            intercepts, slopes = group.vertex_products(features, self.small.rhs, self.steepness)
            if group.vertices.slopes.nnz and np.isnan(intercepts).any():
                return "unbounded"
            intercept, first_slope, position, mass = envelope(intercepts, -slopes)
            constant += _expectation(intercept, weights).sum()
            slope += np.bincount(link, _expectation(first_slope, weights), count)
            if position.size:
                same = position.shape[-1] == 1
                mass = mass * (weights.sum() if same else weights[:1] if (weights == weights[0]).all() else weights)
                rows = np.repeat(link, position.shape[1])
                parts.append(Kinks.from_rows(rows, position.reshape(len(rows), -1), mass.reshape(len(rows), -1)))
        kinks = Kinks.merged(parts or [Kinks(np.zeros(0, dtype=int), np.zeros(0), np.zeros(0))], count)
        return Expected(constant, slope, Partition(kinks.on_integers(self.is_whole), 3 * self.pieces), lower, upper)

    def _program(self, objectives: list[Flat], functions: list[Expected], settings: Settings) -> Flat:
        """Each function is a sum of segments, taken outwards from its middle kink."""
        flat, count, costs, constants = objectives[0], len(self.is_whole), [], []
        lower, upper = np.max([f.lower for f in functions], axis=0), np.min([f.upper for f in functions], axis=0)
        for limit, sense in ((lower, AT_LEAST), (upper, AT_MOST)):
            if (finite := np.flatnonzero(np.isfinite(limit))).size:
                flat = flat.with_rows(self.links[finite], sense, limit[finite])
        for function in functions:
            link, length, slope, anchor, value = _segments(function)
            start = len(flat.cost)
            flat = flat.with_columns(len(link), np.minimum(length, 0), np.maximum(length, 0))
            filled = sparse.csr_array(
                (np.ones(len(link)), (link, start + np.arange(len(link)))), (count, len(flat.cost))
            )
            flat = flat.with_rows(resized(self.links, count, len(flat.cost)) - filled, EQUAL, anchor)
            costs.append((start, slope))
            constants.append(value)
        programs = []
        for objective, (start, slope), constant in zip(objectives, costs, constants):
            cost = np.zeros(len(flat.cost))
            cost[: len(objective.cost)], cost[start : start + len(slope)] = objective.cost, slope
            squares = None if flat.quadratic is None else resized(objective.quadratic, len(cost), len(cost))
            programs.append(replace(flat, cost=cost, quadratic=squares, offset=objective.offset + constant))
        return extensive.largest_of(programs, settings)

    def minimise(self, averages: Sequence[Average], settings: Settings, native: backend.Native) -> Solution:
        functions = []
        for average in averages:
            if self not in average.notes:
                average.notes[self] = self._expected(average)
            if isinstance(average.notes[self], str):
                return Solution(average.notes[self])
            functions.append(average.notes[self])
        objectives = first_stage_objectives(self.structure, averages)
        relaxing = bool(objectives[0].integer.any())  # refine on the relaxation first: it is far cheaper
        best, duals = Solution("time_limit"), None
        while True:
            flat = self._program(objectives, functions, settings)
            flat = replace(flat, integer=flat.integer & (not relaxing))
            answer = sifting.solve(flat, duals, lambda own: backend.solve(own, settings, native, presolve="off"))
            solution, duals = extensive.solution_of(self.structure, answer), answer.duals
            if solution.x is None:
                return best if solution.status == "time_limit" else solution
            best = best if relaxing else replace(solution, status="time_limit", gap=np.inf)
            refined = [f.partition.refine_at(self.links @ solution.x, self.pieces) for f in functions]
            if not relaxing and (not any(refined) or solution.status == "time_limit"):
                return solution
            relaxing = relaxing and any(refined)


def first_stage_objectives(structure: Structure, averages: Sequence[Average]) -> list[Flat]:
    """The shared part, with each average's own costs and constant."""
    shared = structure.first_stage()
    no_rows, no_columns = (np.zeros(size, dtype=bool) for size in shared.shape)
    flats = [Tiling(shared, no_rows, no_columns, a.sample.features).weighted(a.weights) for a in averages]
    return [replace(flat, offset=flat.offset + average.constant) for flat, average in zip(flats, averages)]


def _expectation(values: Array, weights: Array) -> Array:
    return values[:, 0] * weights.sum() if values.shape[1] == 1 else values @ weights


def _segments(function: Expected) -> tuple[Array, Array, Array, Array, float]:
    """Each segment's link, signed length and slope; each link's middle kink; the total value there."""
    kinks = function.partition.coarse()
    link, position = kinks.link, kinks.position
    counts = np.bincount(link)
    first = np.cumsum(counts) - counts
    place = np.arange(len(link)) - first[link]
    table = np.zeros((len(counts), counts.max()))  # sums link by link, so that a large one cannot blur a small
    table[link, place] = kinks.mass
    slope_after = function.slope[link] + np.cumsum(table, axis=1)[link, place]
    middle = first + counts // 2
    after = np.where(place == counts[link] - 1, np.inf, np.roll(position, -1) - position)
    before = np.where(place == 0, -np.inf, np.roll(position, 1) - position)
    right, left = np.arange(len(link)) >= middle[link], np.arange(len(link)) <= middle[link]
    anchor = position[middle]
    value = function.constant + function.slope @ anchor + kinks.mass[left] @ (anchor[link] - position)[left]
    slopes = np.append(slope_after[right], (slope_after - kinks.mass)[left])
    return np.append(link[right], link[left]), np.append(after[right], before[left]), slopes, anchor, float(value)
