"""What the judging calls share: the source to judge under, the decision to judge, and common scenarios."""

import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from bpsp_opt.arrays import MAX_SCENARIOS, Floats
from bpsp_opt.errors import DataError, InfeasibleError, ModelError, whole_number
from bpsp_opt.methods.job import Batch, Job, Source
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.sampling import tails
from bpsp_opt.methods.sampling.assessment import Assessment, assess
from bpsp_opt.methods.sampling.sampler import FEWEST_FRESH, REPLICATES, Sampler
from bpsp_opt.methods.solve import UNREFINED, refined_in_time
from bpsp_opt.recourse.diagnosis import broken_by
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import labels_of, reordering

METHODS = ("auto", "bayes", "nvb")
SECONDS, MOST = 1.0, 1 << 16  # of fresh scenarios, by default


def judged(source: Source, method: str, seed: int) -> Source:
    """The source that `solve` would use with that method."""
    if not (isinstance(method, str) and method in METHODS):
        raise ModelError(f"method={method!r} cannot judge a decision. Use one of {METHODS}.")
    if isinstance(source, Scenarios) or method == "nvb" or (method == "auto" and not source.optimum):
        return source
    exact = refined_in_time(source, whole_number("seed", seed, 0))
    if exact is None:
        warnings.warn(UNREFINED, stacklevel=3)
    return exact or source


def checked_decision(job: Job, decision: Any) -> Floats:
    """A result's or a dict's values as a vector, if the program allows them."""
    is_result = isinstance(decision, Result)
    x = job.reading.vector(decision.decision if is_result else decision)
    if job.is_positional:
        own = decision.job.labels if is_result else [axis for part in decision.values() for axis in labels_of(part)]
        if any(reordering(axis, other) is not None for axis in own for other in job.labels):
            raise DataError(
                "The decision and the source have the same labels in different orders, and CVXPY matches by "
                "position. Put both in the order of the program's variables."
            )
    if (broken := broken_by(job.program, x)) is not None:
        raise InfeasibleError(f"The decision breaks {broken}, whatever the scenario. Give one that the program allows.")
    return np.where(job.reading.form.integer[: len(x)], np.rint(x), x)


class Judge:
    """It draws the same batches for the same seed, so that decisions are compared on common scenarios."""

    def __init__(self, job: Job, source: Source, seed: int) -> None:
        self.job, self.source = job, source
        self.sampler = None if isinstance(source, Scenarios) else Sampler(job, source, seed)

    def batches(self, n_scenarios: int | None = None, shared_by: int = 1) -> Iterable[Batch]:
        if self.sampler is None:
            assert isinstance(self.source, Scenarios)
            return [self.job.batch(self.source)]
        if n_scenarios is None:
            return self.sampler.fresh(self.sampler.to_evaluate(SECONDS / shared_by, FEWEST_FRESH, MOST))
        return self.sampler.fresh(whole_number("n_scenarios", n_scenarios, 2 * REPLICATES, MAX_SCENARIOS))

    def assess(self, x: Floats, batches: Iterable[Batch]) -> Assessment:
        found = assess(self.job, x, batches)
        return found if self.sampler is None else tails.checked(self.sampler, x, found)
