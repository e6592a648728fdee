"""Integer recourse that matters little: decide as if it were continuous, and see what that loses.

The relaxation gives the bound, and the true recourse the value. If they are far apart, the next algorithm runs.
"""

from dataclasses import replace

from bpsp_opt.algorithms.benders import Benders
from bpsp_opt.algorithms.contract import FEW_INTEGERS, GaveUp, SampledProgram, Solution, WarmStart
from bpsp_opt.algorithms.extensive import Extensive
from bpsp_opt.backends.answer import Effort
from bpsp_opt.recourse.program import Program

ACCEPTABLE = 500  # times the effort's gap: 0.5% by default, which a sample this small cannot resolve
TOLERABLE = 2000  # the same with many whole decisions, where the extensive form takes minutes to do better
SEARCH_SHARE = 0.8  # of the usual gap, which leaves room for what the relaxation loses
FEWEST_INTEGERS = 200  # in the recourse of all scenarios: with fewer, the extensive form is quick


class RelaxedRecourse:
    name = title = "relaxed_recourse"

    def __init__(self, inner: Benders) -> None:
        self.inner, self.is_for_risk = inner, inner.is_for_risk

    def refuses(self, sampled: SampledProgram) -> str | None:
        if sampled.program.with_continuous_recourse is sampled.program:
            return "no recourse is integer"
        if sampled.program.big_m_rows.any():
            return "a big M makes the relaxation too weak"
        return self.inner.refuses(_relaxed(sampled))

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        if effort.proves:
            return "it proves no optimum"
        program = sampled.program
        integers = (program.form.integer & (program.structure.column_block >= 0)).sum()
        if integers * sum(len(average.sample.distinct[0]) for average in sampled.averages) < FEWEST_INTEGERS:
            return "the extensive form is small"
        return self.inner.defers(_relaxed(sampled), effort)

    def cost(self, program: Program) -> float:
        return Extensive().cost(program)  # which may yet have to run

    def solve(self, sampled: SampledProgram, effort: Effort, warm: WarmStart) -> Solution:
        found = self.inner.solve(_relaxed(sampled), replace(effort, gap=effort.gap * SEARCH_SHARE), warm)
        if found.x is None or found.ending == "time_limit":
            return found
        evaluator = sampled.program.evaluator
        losses = [evaluator.losses(found.x, average.sample, average.weights) for average in sampled.averages]
        value, size = sampled.value([each.total for each in losses]), max(each.size for each in losses)
        solution = Solution("stopped", found.x, found.bound)
        form = sampled.program.form
        is_last_resort = not effort.proves and form.integer[: form.decisions].sum() > FEW_INTEGERS
        if not value - found.bound < (TOLERABLE if is_last_resort else ACCEPTABLE) * effort.gap * min(abs(value), size):
            raise GaveUp("the relaxation is too far from the true recourse", solution)
        return solution


def _relaxed(sampled: SampledProgram) -> SampledProgram:
    return replace(sampled, program=sampled.program.with_continuous_recourse)
