"""`marginal_value`: what a certain parameter is worth, by solving again on the same scenarios."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.highs_integers import MANY_INTEGERS
from bpsp_opt.errors import InfeasibleError, ModelError
from bpsp_opt.methods import anytime
from bpsp_opt.methods.job import Job
from bpsp_opt.program.problem import Problem
from bpsp_opt.progress import progress
from bpsp_opt.report import number
from bpsp_opt.scenarios import Scenarios

DOUBT = 0.01  # the share of the difference by which two solves' gaps may blur it
FINEST_GAP = 1e-9  # relative to the objective: less is lost in solvers' tolerances
NO_EFFECT = (
    "The step changes no number of the program. If it should, use the parameter itself there: value(), fix() and "
    "initialize= copy its present number."
)


def marginal_value(
    job: Job, scenarios: Scenarios, x: Floats, best: Verified | None, parameter: Any, step: float
) -> Any:
    """`x` is the decision for those scenarios, and `best` its solve if that was of them alone."""
    if isinstance(step, bool) or not isinstance(step, Real) or not np.isfinite(step) or step == 0:
        raise ModelError(f"`step` must be a finite number other than zero, not {step!r}.")
    variations, shaped = job.problem.variations(parameter, float(step))
    values = []
    with clock.portion(len(variations) + 1):
        base = _Solve(job.problem, job, scenarios, x, best)
    with progress("Solving again", len(variations)) as done:
        for variation in variations:
            with clock.portion(len(variations) - len(values)):
                try:
                    with variation() as problem:
                        varied = _Solve(problem, job, scenarios, x)
                    if len(variations) == 1 and varied.reads_as(base):
                        warnings.warn(NO_EFFECT, stacklevel=3)
                    values.append(job.sign * _difference(base, varied, job.sign / step) / step + 0.0)
                except InfeasibleError:
                    values.append(np.nan)
            done()
    return shaped(np.array(values))


class _Solve:
    """A problem as it stands now, solved as `like` was."""

    def __init__(
        self, problem: Problem, like: Job, scenarios: Scenarios, start: Floats, known: Verified | None = None
    ) -> None:
        self._job = Job(problem, scenarios, like.program.backend.solver, like.planner.tol, like.planner.forced)
        self._job.planner.effort = like.planner.effort
        self._batch = self._job.batch(scenarios)
        if known is not None and _is_same(self._job, like, scenarios):
            self.found = known
        else:
            self.found = anytime.decide(self._job, self._batch, start)

    def reads_as(self, other: _Solve) -> bool:
        return _is_same(self._job, other._job, self._batch.scenarios)

    @property
    def doubt(self) -> float:
        """How far the value may be above the best. A local solver's answer is taken at its word."""
        return float(np.nan_to_num(self.found.value - self.found.bound, posinf=np.inf))

    def tighten(self, doubt: float) -> None:
        """Solve again, if the search stopped only because its gap was small enough."""
        if self._job.program.form.integer.sum() > MANY_INTEGERS:  # the last digits would take many times as long
            return
        planner, gap = self._job.planner, max(doubt / (abs(self.found.value) or 1), FINEST_GAP)
        if self.doubt > doubt and self.found.status == "optimal" and gap < planner.effort.gap:
            planner.effort = replace(planner.effort, gap=gap)
            found = anytime.decide(self._job, self._batch, self.found.x)
            best = found if found.value < self.found.value else self.found
            self.found = replace(best, bound=max(found.bound, self.found.bound))


def _is_same(job: Job, other: Job, scenarios: Scenarios) -> bool:
    """Whether the two read the same linear numbers, as they do unless the user has since changed the program."""
    if job.reading.form.nonlinear or job.risk != other.risk:
        return False

    def numbers(own: Job) -> Iterator[Any]:
        form = own.reading.form
        yield from (form.lower, form.upper, form.integer, form.sense, form.matrix.row, form.matrix.column)
        yield own.inputs.features(scenarios)
        for entries in (form.cost, form.offset, form.rhs, form.matrix.value, form.quadratic.value):
            yield from (entries.base, entries.slopes.data, entries.slopes.indices)

    return all(np.array_equal(a, b) for a, b in zip(numbers(job), numbers(other)))


def _difference(base: _Solve, varied: _Solve, unit: float) -> float:
    """Of the two best values. Each may be optimal to a share of itself that is large beside their difference."""
    for solve in (base, varied):
        solve.tighten(DOUBT / 2 * abs(varied.found.value - base.found.value))
    difference = varied.found.value - base.found.value
    if base.doubt + varied.doubt > max(DOUBT * abs(difference), 10 * FINEST_GAP * abs(base.found.value)):
        low, high = sorted([unit * (difference - varied.doubt), unit * (difference + base.doubt)])
        warnings.warn(
            f"The marginal value is proven only to lie between {number(low)} and {number(high)}, since the solves "
            "left a gap. A larger `step` narrows that.",
            stacklevel=4,
        )
    return difference
