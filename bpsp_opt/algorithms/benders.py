"""Benders decomposition (the L-shaped method), for general linear recourse."""

from dataclasses import replace
from functools import partial

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.benders_descent import Descent
from bpsp_opt.algorithms.benders_integers import WEAK, IntegerSearch
from bpsp_opt.algorithms.benders_master import TREE_BINARIES, Master, MeanMaster
from bpsp_opt.algorithms.benders_prices import PricedMaster, obstacle_to_prices
from bpsp_opt.algorithms.benders_products import plannable_apart
from bpsp_opt.algorithms.benders_tail import TailMaster
from bpsp_opt.algorithms.benders_tree import Tree
from bpsp_opt.algorithms.contract import (
    FEW_INTEGERS,
    SMALL,
    GaveUp,
    SampledProgram,
    Solution,
    WarmStart,
    obstacle_to_decomposing,
)
from bpsp_opt.algorithms.extensive import Extensive
from bpsp_opt.algorithms.risk import measure_of
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Answer, Effort
from bpsp_opt.progress import progress
from bpsp_opt.recourse.program import Program
from bpsp_opt.recourse.usage import Usage
from bpsp_opt.reformulate.elastic import without_costs
from bpsp_opt.reformulate.units import TYPICAL_SIZE

FEWEST_SCENARIOS = 32  # with fewer, the extensive form is quicker at any size
FEWEST_TO_BRANCH = 8  # or with many integers, whose every node solves it again
BRANCHABLE = 2 * SMALL  # entries of an extensive form: with more, a hard search of it takes minutes
EVALUATIONS = 10  # that take about as long as one solve
THINNING = 8  # a large sample starts from the solution for this fraction of it
THINNED_GAP = 1e-4  # to which a thinned sample is solved for a start
# The first radius of the trust region, as a share of a typical decision: after a good start, and a rough one.
NEAR, FAR = 0.02, 0.1
MISSING_GAP = 0.1  # to which the least miss of the rows is found, since only its sign matters
BOUNDING_SHARE = 0.2  # of the overtime may go to a bound, once time is up


class Benders:
    name = title = "benders"
    is_for_risk = False

    def refuses(self, sampled: SampledProgram) -> str | None:
        if (obstacle := obstacle_to_decomposing(sampled)) is not None:
            return obstacle
        if sampled.coupling is not None and (obstacle := obstacle_to_prices(sampled)) is not None:
            return obstacle
        if not sampled.program.form.is_linear:
            return "the program has squares, cones or nonlinear terms"
        if _has_integer_recourse(sampled) and not _is_for_a_tree(sampled):
            return f"integer recourse needs at most {TREE_BINARIES} decisions, all binary, and no other shared integer"
        if sampled.program.big_m_rows.any():
            return "its master problem cannot cut down a big M"
        return None

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        scenarios = sum(len(average.sample.distinct[0]) for average in sampled.averages)
        form = sampled.program.form
        if not effort.proves and scenarios >= FEWEST_TO_BRANCH and form.integer[: form.decisions].sum() > FEW_INTEGERS:
            return None
        if scenarios < FEWEST_SCENARIOS or scenarios * sampled.program.structure.entries < SMALL:
            return "the extensive form is small"
        return None

    def cost(self, program: Program) -> float:
        return EVALUATIONS * program.evaluator.microseconds

    def solve(self, sampled: SampledProgram, effort: Effort, warm: WarmStart) -> Solution:
        whole, start, reach = sampled, warm.x, NEAR
        if _is_for_a_tree(whole):  # it starts from the continuous relaxation, which needs no good guess
            sampled = replace(whole, program=whole.program.with_continuous_recourse)
            start, reach = whole.program.form.upper[: whole.program.form.decisions], FAR
        if start is None:
            rough, reach = self._rough(sampled, effort)
            if rough.ending in ("infeasible", "time_limit"):  # some of the scenarios are enough to show either
                return Solution(rough.ending)
            if (start := rough.x) is None:
                raise GaveUp("a few of the scenarios give no decision to start from")
        typical = np.abs(start).sum() / max(1, np.count_nonzero(start)) or TYPICAL_SIZE
        master, radius = _master(sampled, effort.gap, warm), reach * max(typical, 1.0)
        with progress("Benders cuts") as step:
            answer = self._search(whole, effort, Descent(master, radius, step), start, warm.x)
        solution = Solution.of(sampled.program, answer)
        if isinstance(master, PricedMaster):
            is_missed = answer.ending != "time_limit" and (answer.z is None or master.breaks(answer.z))
            if answer.ending == "infeasible" or (is_missed and _is_out_of_reach(sampled, start, radius)):
                return Solution("infeasible")
            solution = master.completed(solution, answer, sampled)
        elif master.instance.integer.any():  # a weak relaxation's duals would mislead
            solution = replace(solution, duals=None)
        if solution.ending == "stopped" and (
            solution.x is None or (effort.proves and not _will_do(whole, master, answer))
        ):
            raise GaveUp("it had no proof within its budget of work", solution)
        return solution

    def _rough(self, sampled: SampledProgram, effort: Effort) -> tuple[Solution, float]:
        """The solution for fewer scenarios, and how far from it to look."""
        program, average = sampled.program, sampled.averages[0]
        count, loose = len(average.sample) // THINNING, replace(effort, gap=max(effort.gap, THINNED_GAP))
        if count > 4 * _few(sampled) and not (program.form.integer.any() or sampled.coupling or sampled.measure):
            return self.solve(sampled.of(average.thinned(count)), loose, WarmStart()), NEAR
        few = average.thinned(_few(sampled))
        if sampled.coupling is not None and sampled.usage is not None:
            tied = SampledProgram(program.relaxation, [few], None, replace(sampled.coupling, average=few))
            if (found := Extensive().solve(tied, loose, WarmStart())).x is not None:
                return found, FAR
            program = sampled.usage.untied  # a few scenarios may miss on average what all of them meet
        return Extensive().solve(SampledProgram(program.relaxation, [few]), loose, WarmStart()), FAR

    def _search(
        self, sampled: SampledProgram, effort: Effort, descent: Descent, x: Floats, guess: Floats | None
    ) -> Answer:
        master = descent.master
        if (start := descent.feasible_start(x)) is None:
            return Answer("infeasible")
        if _is_for_a_tree(sampled):
            true_value = partial(_true_value, sampled) if _has_integer_recourse(sampled) else None
            return Tree(descent, effort, true_value).run(start, guess)
        if master.instance.integer.any():
            products = None if sampled.coupling else plannable_apart(sampled.program)
            return IntegerSearch(descent, effort, products).run(start)
        try:
            return descent.descend(start, effort.gap)
        except clock.OutOfTime:
            with clock.overtime(BOUNDING_SHARE):
                return Answer("time_limit", descent.best, bound=master.propose(start, np.inf)[0].bound)


class TailBenders(Benders):
    """For CVaR with integers, which make the measure's own rows slow."""

    title = "benders, with cuts on the tail"
    is_for_risk = True

    def refuses(self, sampled: SampledProgram) -> str | None:
        if measure_of(sampled).risk.tail_share is None:
            return f"{measure_of(sampled).risk} is not the mean of a tail"
        return super().refuses(sampled)

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        return super().defers(sampled, effort) if sampled.program.form.integer.any() else "there are no integers"


def _master(sampled: SampledProgram, gap: float, warm: WarmStart) -> Master:
    if sampled.coupling is not None:
        return PricedMaster(sampled, gap)
    return (MeanMaster if sampled.measure is None else TailMaster)(sampled, gap, warm)


def _will_do(sampled: SampledProgram, master: Master, answer: Answer) -> bool:
    """Whether an unproven answer is so near its bound that branching on a large extensive form is not worth it.

    A user who sets a time limit has chosen their own budget.
    """
    assert answer.z is not None
    is_large = sampled.scenarios * sampled.program.structure.entries > BRANCHABLE
    if not is_large or _has_integer_recourse(sampled) or clock.is_limited():
        return False
    return master.objective(answer.z) - answer.bound <= master.tolerance(answer.z, WEAK)


def _is_out_of_reach(sampled: SampledProgram, x: Floats, radius: float) -> bool:
    """Whether a bound shows that the rows that hold on average must be missed, even with no costs or integers."""
    assert sampled.coupling is not None
    relaxation = sampled.program.relaxation
    program = Program(
        relaxation.original, relaxation.typical, relaxation.backend, (without_costs(relaxation.form), relaxation.units)
    )
    averages = [replace(average, constant=0.0) for average in sampled.averages]
    costless = SampledProgram(program, averages, None, sampled.coupling, Usage(program, sampled.coupling.rows))
    master = PricedMaster(costless, MISSING_GAP)
    with progress("Benders cuts") as step:
        descent = Descent(master, radius, step)
        start = descent.feasible_start(x)
        return start is None or descent.descend(start, MISSING_GAP).bound > master.excusable


def _has_integer_recourse(sampled: SampledProgram) -> bool:
    return not sampled.program.structure.is_linear.all()


def _is_for_a_tree(sampled: SampledProgram) -> bool:
    """Whether the shared integers are just the decisions, and those are a few binaries."""
    form, shared = sampled.program.form, sampled.program.structure.shared_columns
    is_binary = 0 < form.decisions <= TREE_BINARIES and form.binary[: form.decisions].all()
    return bool(is_binary and sampled.coupling is None and not form.integer[shared[form.decisions :]].any())


def _true_value(sampled: SampledProgram, x: Floats) -> float:
    return sampled.value([sampled.program.evaluator.losses(x, average.sample).total for average in sampled.averages])


def _few(sampled: SampledProgram) -> int:
    """How many scenarios make an extensive form that is solved at once."""
    count = max(4, SMALL // 2 // max(sampled.program.structure.entries, 1))
    return min(count, FEWEST_SCENARIOS) if sampled.program.form.integer.any() else count
