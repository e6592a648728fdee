"""A risk measure minimised by dual ascent: each step's worst case is mixed into one average.

The program never grows, so this suits thousands of decisions. But it needs many quick solves, and its last
digits come slowly.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import GaveUp, SampledProgram, Solution, WarmStart
from bpsp_opt.algorithms.risk import MANY_DECISIONS, ForRisk, Incumbent, is_small, measure_of, obstacle_to_rows
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Effort
from bpsp_opt.program.samples import Average, Measure
from bpsp_opt.progress import progress

MAX_STEPS = 100
SAMPLED_GAP = 50  # times the effort's gap will do where the scenarios are only a sample
RESOLUTION = 2  # spreads, over the number of scenarios: about the regret that sampling leaves anyway
GROWTH = 1.3  # of a mirror step after one that raised the bound
ROUNDING = 1e-12


class RiskAscent(ForRisk):
    treatment = "dual ascent"

    def refuses(self, sampled: SampledProgram) -> str | None:
        form = sampled.program.form
        if form.sos or form.nonlinear or form.integer[form.decisions :].any():
            return "mixtures of its decisions would not be feasible"
        if sampled.coupling is not None:
            return "dual ascent cannot be combined with constraints that hold on average"
        return self.inner.refuses(sampled)

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        if sampled.program.form.decisions <= MANY_DECISIONS:
            return "there are few decisions"
        return "the extensive form is small" if is_small(sampled) and not obstacle_to_rows(sampled) else None

    def solve(self, sampled: SampledProgram, effort: Effort, warm: WarmStart) -> Solution:
        program, measure = sampled.program, measure_of(sampled)
        has_integers = program.form.integer.any()
        wanted = effort.gap if effort.proves else max(SAMPLED_GAP * effort.gap, RESOLUTION / sampled.scenarios)
        # A piecewise-linear measure has too many ties to converge, so it gives only a start for a proof.
        pursued = max(wanted, RESOLUTION / sampled.scenarios) if measure.risk.cone == "linear" else wanted
        relaxed = replace(sampled, program=program.relaxation) if has_integers else sampled
        best = bounding = Incumbent(relaxed)
        with suppress(clock.OutOfTime):
            solution, spread = self._ascend(relaxed, effort, warm, best, pursued)
            if has_integers and solution.x is not None and warm.cut is not None:
                best = Incumbent(sampled)
                solution = self.inner.solve(sampled.of(warm.cut), effort, WarmStart())
                bounding.learn(solution)
                if solution.x is not None:
                    best.offer(solution.x)
            if solution.x is None and solution.ending != "time_limit":
                return solution
            found = Solution("time_limit" if clock.is_late() else "stopped", best.x, bounding.bound, solution.duals)
            # Rounding to whole numbers may take as much again.
            if found.ending == "stopped" and best.value - found.bound > 2 * wanted * spread + ROUNDING * abs(
                best.value
            ):
                raise GaveUp("it came near the optimum, but not near enough", found)
            return found
        return Solution("time_limit", None if has_integers and best is bounding else best.x, bounding.bound)

    def _ascend(
        self, sampled: SampledProgram, effort: Effort, warm: WarmStart, best: Incumbent, gap: float
    ) -> tuple[Solution, float]:
        """The last solution and its spread, once `best` is within `gap` spreads. The best mix is `warm.cut`."""
        measure = measure_of(sampled)
        mixing = _FrankWolfe(measure) if measure.risk.cone == "linear" else _Mirror(measure)
        mixed, blend = measure.average, np.zeros(sampled.program.form.decisions)
        if warm.x is not None and measure.risk.cone == "linear":
            losses = sampled.program.evaluator.losses(warm.x, mixed.sample).total
            mixed = measure.cut(losses) if np.isfinite(losses).all() else mixed
        with progress("Risk weights") as step:
            for count in range(1, MAX_STEPS):
                # A tail leaves most scenarios no weight, and then they matter only if they can be infeasible.
                is_sparse = sampled.program.evaluator.always_feasible and not mixed.weights.all()
                weighted = mixed.only(np.flatnonzero(mixed.weights)) if is_sparse else mixed
                solution = self.inner.solve(sampled.of(weighted), effort, WarmStart())
                if solution.ending == "time_limit":
                    raise clock.OutOfTime
                if solution.ending == "unbounded":
                    raise GaveUp("a reweighted mean is unbounded, though the measure may not be")
                if solution.x is None:
                    return solution, 0.0
                share = 2 / (count + 1)
                blend = blend + share * (solution.x - blend)
                losses, spread = best.offer(solution.x)
                best.offer(blend)
                if has_risen := solution.bound > best.bound:
                    warm.cut = mixed
                best.learn(solution)
                if best.value - best.bound <= gap * spread + ROUNDING * abs(best.value):
                    break
                mixed = mixing.next(mixed, losses, share, has_risen)
                step()
        return solution, spread


class _FrankWolfe:
    """For a piecewise-linear measure: the worst-case weights themselves are mixed."""

    def __init__(self, measure: Measure) -> None:
        self.measure = measure

    def next(self, mixed: Average, losses: Floats, share: float, has_risen: bool) -> Average:
        cut = self.measure.cut(losses)
        weights = mixed.weights + share * (cut.weights - mixed.weights)
        return Average(mixed.sample, weights, mixed.constant + share * (cut.constant - mixed.constant))


class _Mirror:
    """For a smooth measure: the weights come from mixed losses, with steps that halve when the bound falls."""

    def __init__(self, measure: Measure) -> None:
        self.measure, self.length = measure, 1.0
        self.point: Floats = np.zeros(len(measure.average.sample))
        self.origin: Floats = self.point
        self.target: Floats = self.point

    def next(self, mixed: Average, losses: Floats, share: float, has_risen: bool) -> Average:
        if has_risen:
            self.origin, self.target = self.point, losses
        self.length = min(1.0, GROWTH * self.length) if has_risen else self.length / 2
        self.point = self.origin + self.length * (self.target - self.origin)
        return self.measure.cut(self.point)
