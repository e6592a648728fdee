"""`Planner`: the one place that chooses an algorithm, and goes on to the next when an answer fails."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.benders import Benders, TailBenders
from bpsp_opt.algorithms.contract import Algorithm, GaveUp, SampledProgram, Solution, WarmStart
from bpsp_opt.algorithms.extensive import Averaged, Extensive
from bpsp_opt.algorithms.relaxed_recourse import RelaxedRecourse
from bpsp_opt.algorithms.risk_ascent import RiskAscent
from bpsp_opt.algorithms.risk_cuts import RiskCuts
from bpsp_opt.algorithms.risk_rows import RiskRows
from bpsp_opt.algorithms.separable import Separable
from bpsp_opt.algorithms.trace import Trace
from bpsp_opt.algorithms.verify import Verified, verify
from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.backends.answer import Effort, Ending
from bpsp_opt.errors import ModelError, SolverError, listing

# The first that neither refuses nor defers runs. Those that defer wait at the end of the queue.
ALGORITHMS: tuple[Algorithm, ...] = (
    Averaged(),
    Separable(),
    Benders(),
    RelaxedRecourse(Benders()),
    Extensive(),
    RiskRows(Averaged()),
    RiskCuts(Averaged()),
    RiskAscent(Separable()),
    RiskCuts(Separable()),
    TailBenders(),
    RelaxedRecourse(TailBenders()),
    RiskCuts(Benders()),
    RiskRows(Extensive()),
    RiskCuts(Extensive()),
)
NAMES = tuple(dict.fromkeys(algorithm.name for algorithm in ALGORITHMS))
NUDGE = 1e-3  # how far, as a share of its size, a nearly feasible decision may be moved


class Planner:
    """`tol` is the largest gap that counts as optimal. With `forced`, only algorithms of that name are tried."""

    def __init__(self, effort: Effort, tol: float, forced: str | None = None) -> None:
        if forced is not None and not (isinstance(forced, str) and forced in NAMES):
            raise ModelError(f"algorithm={forced!r} is unknown. Use one of {listing(NAMES)}, or leave it out.")
        self.effort, self.tol, self.forced = effort, tol, forced
        self.trace = Trace()

    def for_large_samples(self, sampled: SampledProgram) -> Algorithm:
        """The algorithm whose cost sets the sample sizes."""
        means = (each for each in ALGORITHMS if not each.is_for_risk and self.forced in (None, each.name))
        return next((each for each in means if each.refuses(sampled) is None), Extensive())

    @quietly
    def solve(self, sampled: SampledProgram, start: Floats | None = None, warm: WarmStart | None = None) -> Verified:
        """The best verified answer. `start` is a guess in the user's units."""
        warm = warm or WarmStart()
        is_guess = start is not None and len(start) == sampled.program.form.decisions
        warm.x = sampled.program.to_scaled(start) if start is not None and is_guess else None
        best = self._with_milder_penalties(sampled, start)
        if best.status in ("optimal", "infeasible") or (best.x is not None and best.objection is None):
            return best
        unfinished: list[Verified] = []
        failure: Exception | None = None
        for algorithm in self._queue(sampled):
            try:
                solution = self._run(algorithm, sampled, warm)
            except (SolverError, ModelError) as error:
                self.trace.record(algorithm.title, sampled.scenarios, "gave up", str(error))
                if isinstance(error, GaveUp) and error.best is not None:
                    unfinished.append(self._verified(algorithm, sampled, error.best))
                    warm.x = error.best.x
                    # With integers, the next algorithm may take many times as long over the last digits.
                    if unfinished[-1].status == "optimal" and sampled.program.form.integer.any():
                        return unfinished[-1]
                failure = error if failure is None or isinstance(failure, GaveUp) else failure
                continue
            found = self._verified(algorithm, sampled, solution)
            if found.objection is None and found.status != "time_limit" and best.x is None:
                return found
            best = _better(best, found)
            if found.objection is None or clock.is_late():
                break
            failure = failure or GaveUp(found.objection)
        for found in unfinished if best.status != "optimal" else ():
            best = _better(best, found)
        if best.x is not None or best.status == "time_limit":
            return best
        if failure is None or isinstance(failure, GaveUp):
            raise self._unsolved(sampled, str(failure))
        raise failure

    def _with_milder_penalties(self, sampled: SampledProgram, start: Floats | None) -> Verified:
        """The answer to that relaxation, judged under the true penalties. It has an objection if it pays any."""
        milder = sampled.program.with_milder_penalties
        if milder is None or sampled.coupling is not None:
            return Verified("local")
        found = self.solve(replace(sampled, program=milder), start)
        if found.x is None:
            return found if found.status == "infeasible" else Verified("local")
        ending: Ending = "time_limit" if found.status == "time_limit" else "converged"
        try:
            true = verify(sampled, Solution(ending, milder.to_scaled(found.x), found.bound), self.tol)
        except clock.OutOfTime:
            return Verified("time_limit")
        if found.status == "local" and true.value <= found.value + self.tol * abs(found.value):
            true = replace(true, objection=None)  # the gap is the search's own, and no penalty's
        outcome = "rejected" if true.objection else true.status
        self.trace.record("the true penalties", sampled.scenarios, outcome, true.objection or "none is paid")
        return replace(true, duals=found.duals, algorithm=found.algorithm)

    def _unsolved(self, sampled: SampledProgram, reason: str) -> SolverError:
        if (solver := sampled.program.backend.solver) is not None:
            return SolverError(f"The solver {solver!r} failed: {reason}. Check its limits and tolerances.")
        if self.forced:
            return SolverError(f"algorithm={self.forced!r} failed: {reason}. Leave `algorithm` out.")
        return SolverError(f"Every algorithm failed: {reason}. Look for wildly different numbers in one constraint.")

    def _queue(self, sampled: SampledProgram) -> Iterator[Algorithm]:
        """The algorithms to try, in turn. Later ones are not even asked unless the earlier fail."""
        # With nothing to copy, the extensive form is the averaged program, and would only repeat it.
        name = self.forced or (None if sampled.program.structure.count else "averaged")
        deferred, refusals, is_empty = [], [], True
        for algorithm in ALGORITHMS:
            if algorithm.is_for_risk != (sampled.measure is not None) or name not in (None, algorithm.name):
                continue
            if (reason := algorithm.refuses(sampled)) is not None:
                self.trace.pass_over(algorithm.title, sampled.scenarios, "refused", reason)
                refusals.append(reason)
                continue
            is_empty = False
            if (reason := algorithm.defers(sampled, self.effort)) is not None:
                self.trace.pass_over(algorithm.title, sampled.scenarios, "deferred", reason)
                deferred.append(algorithm)
            else:
                yield algorithm
        if is_empty and self.forced:
            reasons = "; ".join(dict.fromkeys(refusals))
            raise ModelError(f"algorithm={self.forced!r} does not apply: {reasons}. Leave `algorithm` out.")
        if is_empty:
            raise ModelError(
                f"No algorithm applies: {'; '.join(refusals[-2:])}. Use CVaR with a linear objective, or chance "
                "constraints that have no recourse in them."
            )
        yield from deferred

    def _run(self, algorithm: Algorithm, sampled: SampledProgram, warm: WarmStart) -> Solution:
        try:
            clock.check()
            return algorithm.solve(sampled, self.effort, warm)
        except clock.OutOfTime:
            return Solution("time_limit")

    def _verified(self, algorithm: Algorithm, sampled: SampledProgram, solution: Solution) -> Verified:
        try:
            found = verify(sampled, solution, self.tol)
            if found.x is None and solution.x is not None:
                self.trace.record(algorithm.title, sampled.scenarios, "rejected", found.objection or "")
                solution = self._nudged(sampled, solution)
                found = found if solution.x is None else verify(sampled, solution, self.tol)
        except clock.OutOfTime:
            found = Verified("time_limit", bound=solution.bound)
        outcome = found.status if found.objection is None else "rejected"
        self.trace.record(algorithm.title, sampled.scenarios, outcome, found.objection or "; ".join(solution.repairs))
        return replace(found, algorithm=algorithm.name)

    def _nudged(self, sampled: SampledProgram, solution: Solution) -> Solution:
        """The best feasible decision very near the solution's, by the library's own solvers."""
        assert solution.x is not None
        nearby = replace(sampled, program=sampled.program.near(solution.x, NUDGE), usage=None)
        try:
            moved = self._run(next(Planner(self.effort, self.tol)._queue(nearby)), nearby, WarmStart())
        except SolverError:
            moved = Solution("infeasible")
        repair = "its decision was moved slightly, to be feasible"
        return replace(solution, x=moved.x, witness=moved.witness, repairs=(*solution.repairs, repair))


def _better(first: Verified, second: Verified) -> Verified:
    """The better decision of two, with the better bound. If either was proven, it is."""
    best = second if second.value <= first.value else first
    bound = float(np.minimum(np.maximum(first.bound, second.bound), best.value))
    for status in ("optimal", "time_limit"):
        if status in (first.status, second.status):
            return replace(best, bound=bound, status=status, objection=None)
    return replace(best, bound=bound)
