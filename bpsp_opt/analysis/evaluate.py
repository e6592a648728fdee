"""`evaluate`: what a given decision is worth under a source."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from bpsp_opt.arrays import MAX_SCENARIOS, Array
from bpsp_opt.errors import InfeasibleError, whole_number
from bpsp_opt.methods.assessment import Assessment, assess
from bpsp_opt.methods.job import Batch, Job, Source
from bpsp_opt.methods.report import Report, estimate, number
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.sampler import Sampler
from bpsp_opt.program.problem import Problem
from bpsp_opt.scenarios import Scenarios


class Evaluation:
    """In the program's own sign. An infeasible scenario is infinitely bad, and so then is `value`."""

    def __init__(self, job: Job, assessment: Assessment) -> None:
        self._sign, self._assessment = job.sign, assessment
        self.value, self.stderr = job.sign * assessment.value + 0.0, assessment.stderr
        self.values, self.weights = job.sign * assessment.losses, assessment.weights
        self.infeasible_share = assessment.infeasible_share

    def quantile(self, level: Any) -> Any:
        return self._assessment.quantile(level, self._sign)

    def _report(self) -> Report:
        rows = [("Objective", estimate(self.value, self.stderr)), ("Scenarios", f"{len(self.values):,}")]
        rows += [("5%, 50%, 95%", ", ".join(map(number, self.quantile([0.05, 0.5, 0.95]))))]
        rows += [("Infeasible in", f"{100 * self.infeasible_share:.3g}% of them")] * (self.infeasible_share > 0)
        return Report("Evaluation of a decision", [rows])

    def __repr__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()


def checked_decision(job: Job, decision: Any) -> Array:
    x = job.reading.vector(decision.decision if isinstance(decision, Result) else decision)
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


def evaluate(problem: Problem, decision: Any, source: Source, n_scenarios: int | None = None, seed: int = 0) -> Evaluation:
    """`decision` is a result, or a dict like `result.decision`. The program is left as it is."""
    job = Job(problem, source)
    return Evaluation(job, assess(job, checked_decision(job, decision), batches_of(job, source, n_scenarios, seed)))
