"""The one check between every algorithm and the user. Nothing else says "optimal".

A decision is rounded and put into the user's units. Its rows, bounds and integers are checked, its value is
computed afresh, and that value is compared with the algorithm's bound.
"""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import SampledProgram, Solution
from bpsp_opt.arrays import Floats
from bpsp_opt.recourse import diagnosis
from bpsp_opt.recourse.evaluator import Losses
from bpsp_opt.report import number

# "local" is a feasible decision without a proof. "target_missed" is one that fresh scenarios show to miss a
# service level. The last two reach users only as errors.
Status = Literal["optimal", "local", "time_limit", "target_missed", "infeasible", "unbounded"]

PRECISION = 1e-5  # of a value, as a share of its terms: what solvers' tolerances leave in doubt
ZERO = 1e-7  # of a typical column's cost: a difference of values that is only rounding
CHECKING_SHARE = 0.7  # of the time that the whole call has left


@dataclass(frozen=True)
class Verified:
    """In the user's units and the form's sign. `x` is None without a feasible decision.

    `duals` has an entry for each row of the form, which is NaN for a row of a single scenario. `losses` are
    those of each average. `objection` says why another algorithm should be tried.
    """

    status: Status
    x: Floats | None = None
    value: float = np.inf
    bound: float = -np.inf
    duals: Floats | None = None
    losses: tuple[Losses, ...] = ()
    algorithm: str = ""
    objection: str | None = None

    @property
    def gap(self) -> float:
        """From the bound to the value, as a share of the value."""
        distance = self.value - self.bound
        return 0.0 if distance == 0 else distance / abs(self.value) if self.value else distance * np.inf

    def unproven(self) -> Verified:
        """For a decision that is the best only for a stand-in of the user's program."""
        return replace(self, status="local") if self.status == "optimal" else self


def verify(sampled: SampledProgram, solution: Solution, tol: float) -> Verified:
    """A decision is optimal if it is feasible, and its value is within a share `tol` of a proven bound."""
    program, ending = sampled.program, solution.ending
    if ending in ("infeasible", "unbounded"):
        return Verified(ending)
    short: Status = "time_limit" if ending == "time_limit" else "local"
    if solution.x is None:
        return Verified(
            short, bound=solution.bound, objection=None if short == "time_limit" else "it found no decision"
        )
    form, own = program.form, slice(program.form.decisions)
    whole = np.where(form.integer[own], np.rint(solution.x), solution.x)
    x = program.to_users(np.clip(whole, form.lower[own], form.upper[own]))
    with clock.overtime(CHECKING_SHARE):
        if (broken := diagnosis.broken_by(program, x)) is not None:
            return Verified(short, bound=solution.bound, objection=f"its decision breaks {broken}")
        losses = _losses(sampled, solution, x)
    if losses is None or not all(np.isfinite(each.total).all() for each in losses):
        return Verified(short, bound=solution.bound, objection="its decision is infeasible in some scenario")

    value = sampled.value([each.total for each in losses])
    size, rounding = max(each.size for each in losses), ZERO * program.typical_cost + 1e-14 * abs(value)
    noise = PRECISION * size + rounding
    found = Verified(short, x, value, solution.bound, _duals(sampled, solution), losses)
    if solution.bound > value + noise:
        return replace(found, bound=-np.inf, objection=f"its bound is {number(solution.bound - value)} above its value")
    if value - solution.bound <= rounding:
        found = replace(found, bound=value)
    # A constant in the objective must not excuse a poor decision, so the value's terms limit the gap too.
    if value - found.bound <= max(tol * min(abs(value), size), noise):
        return found if ending == "time_limit" else replace(found, status="optimal")
    if ending == "converged" and not np.isnan(found.bound):
        return replace(found, objection=f"its value is {number(value - found.bound)} from its bound")
    return found


def _losses(sampled: SampledProgram, solution: Solution, x: Floats) -> tuple[Losses, ...] | None:
    """By the best recourse. The algorithm's own serves where scenarios are tied together, or time runs out."""
    if sampled.coupling is None:
        try:
            # Averages of one sample differ only in their weights, which matter little to the spread.
            weights = {average.sample: average.weights for average in reversed(sampled.averages)}
            by_sample = {sample: sampled.program.evaluate(x, sample, own) for sample, own in weights.items()}
            return tuple(by_sample[average.sample] for average in sampled.averages)
        except clock.OutOfTime:
            if solution.witness is None:
                raise
    totals = solution.witness and solution.witness()
    return tuple(Losses.of(total, own.weights) for total, own in zip(totals, sampled.averages)) if totals else None


def _duals(sampled: SampledProgram, solution: Solution) -> Floats | None:
    program = sampled.program
    if solution.duals is None:
        return None
    duals = np.full(program.form.shape[0], np.nan)
    duals[program.structure.shared_rows] = solution.duals
    if sampled.coupling is not None and solution.prices is not None:
        duals[sampled.coupling.rows] = solution.prices
    return duals / program.units.rows
