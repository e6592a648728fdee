"""The algorithm for small blocks that each see the decision through one link, as a product's stock is.

A block's expected cost is then a piecewise-linear function of its link. Its kinks are sorted once. A small
program is solved on a coarse version, which is refined around the solution until it is exact there. A row that
holds on average, such as a fill rate, limits a second such function: the blocks' expected usage of it.
"""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.algorithms import sifting
from bpsp_opt.algorithms.contract import SampledProgram, Solution, WarmStart, obstacle_to_decomposing
from bpsp_opt.algorithms.kinks import ExpectedCost, Kinks, Partition, Segments, envelope
from bpsp_opt.algorithms.lagrangian import Lagrangian, Usages
from bpsp_opt.algorithms.orders import orders_of
from bpsp_opt.algorithms.products import Products
from bpsp_opt.arrays import Floats, Ints, sum_by
from bpsp_opt.backends.answer import Effort, Ending
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL
from bpsp_opt.program.instance import Instance, resized
from bpsp_opt.program.samples import Average
from bpsp_opt.recourse.closed_form import ClosedForm
from bpsp_opt.recourse.links import Links
from bpsp_opt.recourse.program import Program
from bpsp_opt.recourse.usage import Usage
from bpsp_opt.reformulate.averages import first_stages
from bpsp_opt.reformulate.minimax import largest_of
from bpsp_opt.reformulate.units import FEASIBILITY, TYPICAL_SIZE

SEGMENTS = 1500  # about how many columns a round adds to the program
FEWEST_PIECES, MOST_PIECES = 4, 64  # into which a round splits a run of kinks
EVALUATIONS = 10  # that take about as long as one solve
# Prices leave about one product in doubt for each shared row, so they suit many products to a row.
MANY_PRODUCTS, PRODUCTS_PER_ROW = 32, 4
SETTLING = 500  # times the gap, within which the decision that prices give will do
LEVEL = 1e-12  # a ray's slope below which the link cannot affect feasibility


class Separable:
    name = title = "separable"
    is_for_risk = False

    def refuses(self, sampled: SampledProgram) -> str | None:
        if (obstacle := obstacle_to_decomposing(sampled)) is not None:
            return obstacle
        if sampled.coupling is not None:
            if sampled.usage is None or sampled.usage.obstacle is not None:
                return sampled.usage.obstacle if sampled.usage else "constraints tie the scenarios together"
            if sampled.usage.row_of_link() is None:
                return "some recourse sees the decision through several terms, or a term counts in two averaged rows"
            return None
        if not sampled.program.evaluator.closed_form.covered.all():
            return "some recourse has no closed form: it is large, not linear, or has uncertain coefficients"
        if sampled.program.links is None:
            return "some block of recourse sees the decision through more than one linear term"
        return None

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        return None

    def cost(self, program: Program) -> float:
        return EVALUATIONS * program.evaluator.microseconds

    def solve(self, sampled: SampledProgram, effort: Effort, warm: WarmStart) -> Solution:
        usage = sampled.usage
        program = sampled.program if usage is None else usage.untied
        links = program.links
        assert links is not None
        pieces = int(np.clip(SEGMENTS / (3 * len(links)), FEWEST_PIECES, MOST_PIECES))
        wanted = [(program.evaluator.closed_form, average) for average in sampled.averages]
        if usage is not None and sampled.coupling is not None:
            wanted.append((usage.closed_form, sampled.coupling.average))
        functions = {}
        for key in wanted:
            function = warm.expected_costs.get(key) or _expected(*key, links, pieces)
            if not isinstance(function, ExpectedCost):
                return Solution(function)
            functions[key] = function
        warm.expected_costs = functions

        objectives = first_stages(program.structure, sampled.averages)
        priced = _by_prices(sampled, program, objectives, [functions[key] for key in wanted], effort)
        if priced is not None:
            return priced
        solve = partial(program.backend.solve, effort=effort, presolve=False)
        is_relaxed = bool(objectives[0].integer.any())  # most refining is far cheaper on the relaxation
        best, duals, relaxed = Solution("time_limit"), None, None
        while True:
            coarse = _with_segments(sampled, objectives, links, [functions[key] for key in wanted])
            instance = largest_of(coarse, program.backend.takes_cones)
            answer = sifting.solve(instance.relaxed() if is_relaxed else instance, duals, solve)
            solution, duals = Solution.of(program, answer), answer.duals
            if solution.ending in ("infeasible", "unbounded"):
                return solution
            if usage is not None and solution.x is not None:
                solution = replace(solution, witness=partial(_untied_losses, sampled, solution.x))
                if duals is not None:
                    solution = replace(solution, prices=usage.signs * duals[: len(coarse[0].rhs)][-len(usage.signs) :])
            if is_relaxed:
                relaxed = solution
            elif relaxed is not None and len(links) >= MANY_PRODUCTS:  # so many hardly feel their own whole numbers
                solution = replace(solution, duals=relaxed.duals, prices=relaxed.prices)
            # A coarse cost lies below the true one, so every round's bound holds.
            bound = float(np.maximum(best.bound, solution.bound))
            best = replace(best if is_relaxed or solution.x is None else solution, bound=bound)
            if solution.x is None or solution.ending == "time_limit":
                return replace(best, ending="time_limit")
            refined = [own.partition.refine_at(links.matrix @ solution.x, pieces) for own in functions.values()]
            if not is_relaxed and not any(refined):
                return best
            is_relaxed = is_relaxed and any(refined)


def _by_prices(
    sampled: SampledProgram, program: Program, objectives: list[Instance], costs: list[ExpectedCost], effort: Effort
) -> Solution | None:
    """For many products with whole numbers that their links do not show. None if it does not apply, or falls short."""
    links, structure, usage = program.links, program.structure, sampled.usage
    assert links is not None
    integer = objectives[0].integer
    is_plain = links.is_whole.sum() >= integer.sum()
    if is_plain or len(links) < MANY_PRODUCTS or not objectives[0].is_linear or not np.diff(links.matrix.indptr).all():
        return None
    products, matrix = Products.of(program), resized(links.matrix, len(links), len(integer))
    of_row, owner = products.of_row[structure.shared_rows], products.of_column[structure.shared_columns]
    shared = np.flatnonzero(of_row < 0)
    if len(products) != len(links) or len(shared) > len(links) / PRODUCTS_PER_ROW:
        return None
    limited, limited_links = _with_limits(objectives[0], links, costs)
    of_link = owner[matrix.indices[matrix.indptr[:-1]]]
    if (orders := orders_of(limited, np.append(of_row, of_link[limited_links]), owner)) is None:
        return None
    objectives = [own.part(of_row < 0, np.ones(len(owner), dtype=bool), 0 * own.cost) for own in objectives]
    usages = None
    if usage is not None and sampled.coupling is not None and (row := usage.row_of_link()) is not None:
        on_decisions, limit = usage.means(sampled.coupling.average)
        objectives = [own.with_rows(on_decisions, AT_MOST, limit) for own in objectives]
        usages = Usages(costs[-1], np.where(row < 0, -1, len(shared) + row))
    answer = Lagrangian(objectives, orders, matrix, costs[: len(objectives)], usages).solve(effort)
    if answer is None or answer.z is None or answer.duals is None:
        return None if answer is None else Solution(answer.ending)
    x, duals = answer.z[: program.form.decisions], np.full(len(of_row), np.nan)
    at, duals[shared] = matrix @ answer.z, answer.duals[: len(shared)]
    parts = [np.append(own.cost * answer.z, cost.at(np.arange(len(at)), at)) for own, cost in zip(objectives, costs)]
    value = max(own.offset + part.sum() for own, part in zip(objectives, parts))
    if not value - answer.bound <= SETTLING * effort.gap * np.abs(parts[0]).sum():
        return None
    solution = Solution("stopped", x, answer.bound, duals)
    if usage is None:
        return solution
    return replace(
        solution, prices=usage.signs * answer.duals[len(shared) :], witness=partial(_untied_losses, sampled, x)
    )


def _with_limits(instance: Instance, links: Links, costs: list[ExpectedCost]) -> tuple[Instance, Ints]:
    """With rows that keep the links where the recourse is feasible; and the link of each."""
    lower, upper = np.max([cost.lower for cost in costs], axis=0), np.min([cost.upper for cost in costs], axis=0)
    limited = [np.flatnonzero(np.isfinite(limit)) for limit in (lower, upper)]
    for limit, sense, finite in zip((lower, upper), (AT_LEAST, AT_MOST), limited):
        if finite.size:
            instance = instance.with_rows(links.matrix[finite], sense, limit[finite])
    return instance, np.concatenate(limited)


def _expected(closed_form: ClosedForm, average: Average, links: Links, pieces: int) -> ExpectedCost | Ending:
    """The blocks' expected cost as a function of the links, or why there is none."""
    features, weights, count = average.sample.features, average.weights, len(links)
    sides = closed_form.rhs, links.steepness
    constant, slope, parts = np.zeros(count), np.zeros(count), []
    lower, upper = np.full(count, -np.inf), np.full(count, np.inf)
    for group in (part for whole in closed_form.groups for part in whole.parts(len(weights))):
        clock.check()
        link = links.of_block[group.blocks]
        if group.rays.size:  # feasible where excess - rate x link <= 0
            excess, rate = (group.ray_products(side, features) for side in sides)
            is_level = np.abs(rate) < LEVEL
            if (is_level & (excess > FEASIBILITY)).any():
                return "infeasible"
            limit = excess / np.where(is_level, 1, rate)
            np.maximum.at(lower, link, np.where(rate >= LEVEL, limit, -np.inf).max(axis=(1, 2)))
            np.minimum.at(upper, link, np.where(rate <= -LEVEL, limit, np.inf).min(axis=(1, 2)))
        intercepts, slopes = group.vertex_products(features, *sides)
        if group.vertices.slopes.nnz and np.isnan(intercepts).any():
            return "unbounded"
        intercept, first_slope, position, mass = envelope(intercepts, -slopes)
        constant += np.bincount(link, _expectation(intercept, weights), count)
        slope += np.bincount(link, _expectation(first_slope, weights), count)
        if position.size:
            mass = mass * (weights.sum() if position.shape[-1] == 1 else _compact(weights))
            rows = np.repeat(link, position.shape[1])
            parts.append(Kinks.from_rows(rows, position.reshape(len(rows), -1), mass.reshape(len(rows), -1)))
    kinks = Kinks.merged(parts, count).on_integers(links.is_whole)
    return ExpectedCost(constant, slope, Partition(kinks, 3 * pieces), lower, upper)


def _compact(weights: Floats) -> Floats:
    """Equal weights as one, which spares a table of masses and lets a plain sort do."""
    return weights[:1] if (weights == weights[0]).all() else weights


def _expectation(values: Floats, weights: Floats) -> Floats:
    return values[:, 0] * weights.sum() if values.shape[1] == 1 else values @ weights


def _with_segments(
    sampled: SampledProgram, objectives: list[Instance], links: Links, costs: list[ExpectedCost]
) -> list[Instance]:
    """Each objective with its expected cost added. They share their rows, and a column for each segment.

    With a coupling, the last of `costs` is the expected usage, and the last rows limit it.
    """
    instance, _ = _with_limits(objectives[0], links, costs)
    segments, columns = [cost.segments() for cost in costs], []
    for own in segments:
        columns.append(len(instance.cost) + np.arange(len(own.link)))
        instance = instance.with_columns(len(own.link), np.minimum(own.length, 0), np.maximum(own.length, 0))
        shape = len(links), len(instance.cost)
        filled = sparse.csr_array((np.ones(len(own.link)), (own.link, columns[-1])), shape)
        instance = instance.with_rows(resized(links.matrix, *shape) - filled, EQUAL, own.anchor)
    if sampled.usage is not None and sampled.coupling is not None:
        instance = _with_usage(instance, sampled.usage, sampled.coupling.average, segments[-1], columns[-1])
    width, instances = len(instance.cost), []
    for objective, own, places in zip(objectives, segments, columns):
        cost = np.pad(objective.cost, (0, width - len(objective.cost)))
        cost[places] = own.slope
        squares = None if objective.quadratic is None else resized(objective.quadratic, width, width)
        offset = objective.offset + float(own.value.sum())
        instances.append(replace(instance, cost=cost, quadratic=squares, offset=offset))
    return instances


def _with_usage(instance: Instance, usage: Usage, average: Average, segments: Segments, columns: Ints) -> Instance:
    row, shape = usage.row_of_link(), (len(usage.signs), len(instance.cost))
    assert row is not None
    on_decisions, limit = usage.means(average)
    counted = row[segments.link] >= 0
    by_segments = sparse.csr_array((segments.slope[counted], (row[segments.link][counted], columns[counted])), shape)
    at_anchors = sum_by(row + 1, segments.value, shape[0] + 1)[1:]
    return instance.with_rows(by_segments + resized(on_decisions, *shape), AT_MOST, limit - at_anchors)


def _untied_losses(sampled: SampledProgram, x: Floats) -> list[Floats] | None:
    """By the cheapest recourse, if that meets the coupling's rows."""
    usage, coupling = sampled.usage, sampled.coupling
    assert usage is not None and coupling is not None
    if (sides := usage.sides(x, coupling.average)) is None:
        return None
    left, right = sides
    if (usage.signs * (left - right) > FEASIBILITY * (1 + np.abs(right) / TYPICAL_SIZE)).any():
        return None
    return [usage.untied.evaluator.losses(x, average.sample).total for average in sampled.averages]
