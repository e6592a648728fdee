"""A risk measure minimised in one program, which holds the measure's own rows."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import SampledProgram, Solution, WarmStart
from bpsp_opt.algorithms.extensive import solve_whole
from bpsp_opt.algorithms.risk import ForRisk, is_small, measure_of, obstacle_to_rows
from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.backends.answer import Effort
from bpsp_opt.program.samples import Average
from bpsp_opt.reformulate.averages import extensive_forms
from bpsp_opt.reformulate.risk_rows import with_risk

START_SCENARIOS = 512
AMPLE = 1.4  # times the tail's weight gets rows in each round, since the tail shifts with the decision


class RiskRows(ForRisk):
    treatment = "risk rows"

    def refuses(self, sampled: SampledProgram) -> str | None:
        return self.inner.refuses(sampled) or obstacle_to_rows(sampled)

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        return None

    def solve(self, sampled: SampledProgram, effort: Effort, warm: WarmStart) -> Solution:
        measure, has_recourse = measure_of(sampled), sampled.program.structure.count
        has_tail = measure.risk.tail_share is not None and measure.groups is None
        if has_tail and not is_small(sampled) and (not has_recourse or _is_all_tail(sampled)):
            start = warm.x
            if start is None and not has_recourse:
                start = _with_rows(_on(sampled, measure.average.thinned(START_SCENARIOS)), effort).x
            if start is not None and (solution := _by_tail(sampled, effort, start)).ending != "unbounded":
                return solution
        return _with_rows(sampled, effort)


def _on(sampled: SampledProgram, average: Average) -> SampledProgram:
    return replace(sampled, averages=[average], measure=replace(measure_of(sampled), average=average))


def _is_all_tail(sampled: SampledProgram) -> bool:
    """Whether the scenarios outside the tail have no say at all."""
    has_mean = measure_of(sampled).risk.epigraph(np.ones(1), 1.0).mean_share > 0
    return not has_mean and sampled.coupling is None and sampled.program.evaluator.always_feasible


def _with_rows(sampled: SampledProgram, effort: Effort, only: Ints | None = None) -> Solution:
    tiling, [instance] = extensive_forms(sampled.program.structure, sampled.averages, sampled.coupling)
    return solve_whole(sampled, tiling, with_risk(instance, tiling, measure_of(sampled), only), effort)


def _by_tail(sampled: SampledProgram, effort: Effort, x: Floats) -> Solution:
    """With rows only for the scenarios that reach the tail, added until none is missing."""
    measure = measure_of(sampled)
    average, share = measure.average, measure.risk.tail_share or 1.0
    chosen, best = np.zeros(0, dtype=int), Solution("time_limit", x)
    with suppress(clock.OutOfTime):
        while True:
            worst_first = np.argsort(-sampled.program.evaluator.losses(x, average.sample).total, kind="stable")
            needed, ample = 1 + np.searchsorted(np.cumsum(average.weights[worst_first]), [share, AMPLE * share])
            if np.isin(worst_first[:needed], chosen).all():
                return best
            chosen = np.union1d(chosen, worst_first[:ample])
            if _is_all_tail(sampled):  # then the others need not even be copied
                solution = replace(_with_rows(_on(sampled, average.only(chosen)), effort), witness=None)
            else:
                solution = _with_rows(sampled, effort, chosen)
            if solution.ending == "time_limit":
                break
            if solution.x is None:
                return solution
            best, x = solution, solution.x
    return replace(best, ending="time_limit")
