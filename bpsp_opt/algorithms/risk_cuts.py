"""A risk measure minimised as the largest of reweighted averages: Kelley's cutting planes, in the weights.

Each decision's worst-case weights give an average that lies below the measure, and touches it there.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import GaveUp, SampledProgram, Solution, WarmStart
from bpsp_opt.algorithms.risk import MANY_DECISIONS, ForRisk, Incumbent, is_small, measure_of, obstacle_to_rows
from bpsp_opt.backends.answer import Effort
from bpsp_opt.program.samples import Average
from bpsp_opt.progress import progress

MAX_ROUNDS = 400
RELAXED_GAP = 1e-2  # to which the relaxation is solved for its cuts, in standard deviations of the loss
SAMPLED_GAP = 10  # times the effort's gap will do where the scenarios are only a sample
BINDING = 1e-6  # standard deviations of the loss within which a cut counts as binding
# The rounds for which a slack cut is kept. Integer solutions jump about, and come back to old cuts.
PATIENCE, INTEGER_PATIENCE = 4, 54
ROUNDING = 1e-12


class RiskCuts(ForRisk):
    treatment = "risk cuts"

    def refuses(self, sampled: SampledProgram) -> str | None:
        if sampled.coupling is not None:
            return "risk cuts cannot be combined with constraints that hold on average"
        return self.inner.refuses(sampled)

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        form = sampled.program.form
        if obstacle_to_rows(sampled) is None:
            if is_small(sampled):
                return "the extensive form is small"
            if self.name == "benders" and measure_of(sampled).risk.cone == "linear":
                return "the measure's own rows are linear"
            if effort.proves and form.decisions > MANY_DECISIONS and not form.integer.any():
                return "with many decisions, only the measure's own rows find the last digits"
        return self.inner.defers(sampled, effort)

    def solve(self, sampled: SampledProgram, effort: Effort, warm: WarmStart) -> Solution:
        program, measure = sampled.program, measure_of(sampled)
        best, cuts = Incumbent(sampled), [warm.cut or measure.average]
        with suppress(clock.OutOfTime):
            if warm.cut is None and warm.x is not None:
                losses = program.evaluator.losses(warm.x, measure.average.sample).total
                cuts = [measure.cut(losses)] if np.isfinite(losses).all() else cuts
            form = program.form
            if warm.cut is None and form.integer.any() and not form.integer[form.decisions :].any():
                # Most cuts are found far sooner without the integers.
                relaxed = replace(sampled, program=program.relaxation)
                self._cut(relaxed, effort, WarmStart(warm.x), Incumbent(relaxed), cuts, RELAXED_GAP)
            return self._cut(sampled, effort, warm, best, cuts, effort.gap * (1 if effort.proves else SAMPLED_GAP))
        return Solution("time_limit", best.x, best.bound)

    def _cut(
        self, sampled: SampledProgram, effort: Effort, warm: WarmStart, best: Incumbent, cuts: list[Average], gap: float
    ) -> Solution:
        """To within `gap` standard deviations of the loss. It leaves in `cuts` those that bind at the end."""
        measure, has_integers = measure_of(sampled), sampled.program.form.integer.any()
        slack_rounds = dict.fromkeys(cuts, 0)
        with progress("Risk cuts") as step:
            for _ in range(MAX_ROUNDS):
                solution = self.inner.solve(sampled.of(*slack_rounds), effort, warm)
                best.learn(solution)
                if solution.ending == "unbounded" and obstacle_to_rows(sampled) is None:
                    raise GaveUp("a reweighted mean is unbounded, though the measure may not be")
                if solution.x is None:
                    return replace(solution, x=best.x, bound=best.bound)
                previous, warm.x = best.x, solution.x
                losses, _ = best.offer(solution.x)
                if not np.isfinite(losses).all():
                    raise GaveUp("a decision that it met is infeasible", solution)
                new = [measure.cut(losses)]
                if previous is not None and not has_integers:  # a cut halfway keeps the search from zigzagging
                    halfway, _ = best.offer((previous + solution.x) / 2)
                    new += [measure.cut(halfway)] if np.isfinite(halfway).all() else []

                heights = {cut: cut.of(losses) for cut in slack_rounds}
                highest, deviation = max(heights.values()), np.std(losses)
                cuts[:] = [cut for cut in heights if heights[cut] >= highest - BINDING * deviation]
                is_close = best.value - highest <= gap * deviation + ROUNDING * abs(best.value)
                if is_close or solution.ending == "time_limit":
                    return Solution(solution.ending, best.x, best.bound, solution.duals, repairs=solution.repairs)
                patience = INTEGER_PATIENCE if has_integers else PATIENCE
                aged = {cut: 0 if cut in cuts else rounds + 1 for cut, rounds in slack_rounds.items()}
                slack_rounds = {cut: rounds for cut, rounds in aged.items() if rounds < patience} | dict.fromkeys(
                    new, 0
                )
                step()
        raise GaveUp(f"its cuts had not converged after {MAX_ROUNDS} rounds", Solution("stopped", best.x, best.bound))
