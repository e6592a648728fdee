"""`Result`: a decision, what it is worth, and how it was reached."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.errors import DataError, ModelError
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods import summary
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.methods.sample_size import Outcome
from bpsp_opt.portable import Portable
from bpsp_opt.report import Report, Reported
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import reordering


class Result(Reported, Portable):
    """`value` and `stderr` are in the program's own sign and units.

    For a posterior they come from fresh scenarios under `posterior`. `calibrated` is the tilted q of LCVB
    or RSVB, and `resolution` the smallest probability that those fresh scenarios could see.
    """

    def __init__(
        self,
        job: Job,
        outcome: Outcome,
        method: str,
        posterior: Posterior | None = None,
        fitted: Posterior | None = None,
        calibrated: Posterior | None = None,
    ) -> None:
        self.job, self.x, self.assessment = job, outcome.solution.x, outcome.assessment
        self.method, self.posterior, self.calibrated = method, posterior, calibrated
        self.fitted = fitted  # the source as it was given
        self.decision: dict[str, Any] = job.reading.decision(self.x)
        self.value, self.stderr = job.sign * outcome.assessment.value + 0.0, outcome.assessment.stderr
        self.status: str = outcome.solution.status
        self.scenarios: Scenarios = outcome.batch.scenarios
        self.history = pd.DataFrame(outcome.history)
        self.resolution = 0.0 if posterior is None else 1 / len(outcome.assessment.losses)
        self.constraints = outcome.assessment.constraints
        self.notes = list(outcome.notes)
        if not np.isfinite(self.value):
            self.notes.append(
                f"The objective's tail is too heavy (Pareto index {outcome.assessment.tail:.1f}) for a sample to "
                "give its mean, which may be infinite. Judge the decision by quantiles, or tighten the prior."
            )
        self._duals = outcome.solution.duals

    @property
    def duals(self) -> dict[Any, Any]:
        """Shadow prices of the first-stage constraints: by name for Pyomo, by constraint for CVXPY."""
        if self._duals is None:
            raise ModelError(
                "There are no duals: the program has integer variables, the solve was cut short, or the "
                "solver gave none. Fix the integers at this decision and solve again."
            )
        return self.job.reading.named_duals(self._duals)

    def load(self, scenario: int | Mapping[str, Any] | Scenarios) -> None:
        """Put one scenario, the decision and its best recourse into the program's parameters and variables.

        `scenario` is a position in `result.scenarios`, or a dict with one value for each uncertain name.
        """
        single = self._single(scenario)
        batch = Batch(single, self.job.sample(single))
        z = self.job.engine.recourse(self.x, batch.sample.features[:, 0])
        if np.isnan(z).any() or np.isinf(losses := self.job.losses(self.x, batch)).any():
            losses = np.array([np.inf])
            raise self.job.infeasible(self.x, batch, losses, 1.0, "The decision is infeasible")
        self.job.reading.store(z, batch.sample.features[:, 0])

    def _single(self, scenario: Any) -> Scenarios:
        if isinstance(scenario, Scenarios) and len(scenario) == 1:
            return scenario
        count = len(self.scenarios)
        if isinstance(scenario, Integral) and -count <= int(scenario) < count:
            scenario = {name: self.scenarios[name][scenario] for name in self.job.names}
        if not isinstance(scenario, Mapping):
            raise DataError(f"load takes a position from 0 to {count - 1}, or a dict of values; not {scenario!r}.")
        values = {n: pd.DataFrame([v]) if isinstance(v, pd.Series | Mapping) else [v] for n, v in scenario.items()}
        known = self.scenarios.labels
        labels = {
            n: known[n]
            for n, v in values.items()
            if known.get(n) and (isinstance(v, list) or reordering(v.columns, known[n][0]) is not None)
        }
        return Scenarios(values, labels=labels)

    def report(self) -> Report:
        return summary.of_result(self)
