"""`evaluate`: what a given decision is worth under a source."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bpsp_opt.arrays import MAX_SCENARIOS, Array, quietly
from bpsp_opt.errors import DataError, InfeasibleError, number_between, whole_number
from bpsp_opt.methods.assessment import Assessment, assess
from bpsp_opt.methods.job import Batch, Job, Source
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.sampler import Sampler
from bpsp_opt.methods.summary import service_rows
from bpsp_opt.program.problem import Problem
from bpsp_opt.report import Report, Reported, estimate, number
from bpsp_opt.risk.cvar import CVaR
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import labels_of, reordering


class Evaluation(Reported):
    """In the program's own sign. An infeasible scenario is infinitely bad, and so then is `value`.

    `values` and `weights` are by scenario. `constraints` has target against achieved, for `relax`.
    """

    def __init__(self, job: Job, assessment: Assessment) -> None:
        self._sign, self._assessment = job.sign, assessment
        self.value, self.stderr = job.sign * assessment.value + 0.0, assessment.stderr
        self.values, self.weights = job.sign * assessment.losses, assessment.weights
        self.infeasible_share, self.constraints = assessment.infeasible_share, assessment.constraints

    @property
    @quietly
    def mean(self) -> float:
        return float(self.weights @ self.values) if not self.infeasible_share else self._sign * np.inf

    @property
    @quietly
    def variance(self) -> float:
        return float(self.weights @ (self.values - self.mean) ** 2) if not self.infeasible_share else np.inf

    @property
    def size_biased_mean(self) -> float:
        """E[value^2] / E[value]: the mean when each case is weighted by its size."""
        return self.mean + self.variance / self.mean if self.mean and not self.infeasible_share else np.nan

    def quantile(self, level: Any) -> Any:
        for each in np.ravel(level):
            number_between("A quantile's level", each, -1e-12, 1 + 1e-12)
        return self._assessment.quantile(level, self._sign)

    def cvar(self, level: float) -> float:
        """The mean of the worst 1 - level of cases: the lowest, for a program that maximises."""
        risk = CVaR(level)
        return self._sign * (np.inf if self.infeasible_share else risk.of(self._assessment.losses, self.weights))

    def report(self) -> Report:
        rows = [("Objective", estimate(self.value, self.stderr)), ("Scenarios", f"{len(self.values):,}")]
        rows += [("5%, 50%, 95%", ", ".join(map(number, self.quantile([0.05, 0.5, 0.95]))))]
        if self.infeasible_share:
            rows += [("Infeasible in", f"{100 * self.infeasible_share:.3g}% of them")]
        else:
            rows += [
                ("Mean of the worst 5%", number(self.cvar(0.95))),
                ("Standard deviation", number(np.sqrt(self.variance))),
            ]
        return Report("Evaluation of a decision", [rows, service_rows(self.constraints)])


def checked_decision(job: Job, decision: Any) -> Array:
    x = job.reading.vector(decision.decision if isinstance(decision, Result) else decision)
    if job.is_positional:
        is_result = isinstance(decision, Result)
        own = decision.job.labels if is_result else [axis for part in decision.values() for axis in labels_of(part)]
        if any(reordering(axis, other) is not None for axis in own for other in job.labels):
            raise DataError(
                "The decision and the source have the same labels in different orders, and CVXPY matches by "
                "position. Put both in the order of the program's variables."
            )
    if (broken := job.engine.broken_by(x)) is not None:
        raise InfeasibleError(f"The decision breaks {broken}, whatever the scenario. Give one that the program allows.")
    return np.where(job.reading.form.integer[: len(x)], np.rint(x), x)


def batches_of(job: Job, source: Source, n_scenarios: int | None, seed: int) -> Iterable[Batch]:
    """The same batches for the same seed, so that decisions are compared on common scenarios."""
    if isinstance(source, Scenarios):
        return [job.batch(source)]
    sampler = Sampler(job, source, seed)
    if n_scenarios is None:
        return sampler.fresh(sampler.affordable(1.0, 256, 1 << 16))
    return sampler.fresh(whole_number("n_scenarios", n_scenarios, 16, MAX_SCENARIOS))


def evaluate(
    problem: Problem, decision: Any, source: Source, n_scenarios: int | None = None, seed: int = 0
) -> Evaluation:
    """`decision` is a result, or a dict like `result.decision`. The program is left as it is."""
    job = Job(problem, source)
    return Evaluation(job, assess(job, checked_decision(job, decision), batches_of(job, source, n_scenarios, seed)))
