"""`Result`: a decision, what it is worth, and how it was reached."""

from collections.abc import Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.algorithms.trace import Step
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.errors import DataError, ModelError, listing
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods import summary
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.methods.sampling.sizes import Outcome
from bpsp_opt.portable import Portable
from bpsp_opt.report import Report, Reported, estimate, number
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import reordering


class Result(Reported, Portable):
    """What `solve` returns. Printing it gives a report.

    Attributes
    ----------
    decision
        Each variable's name to its value.
    value, stderr
        The objective or its risk measure, in your sign and units. For a posterior they come from fresh
        scenarios under `posterior`.
    status
        "optimal" if the decision was checked to be feasible and within `tol` of `bound`. Otherwise "local"
        (feasible, but not proven the best), "time_limit" or "target_missed".
    bound, gap
        A proven bound on the best value on `scenarios`, and its relative distance from the decision's value
        on them. They are NaN where nothing can be proven.
    algorithm, trace
        The name of what solved it, and a DataFrame of the steps taken.
    constraints
        Target against achieved, for `relax`.
    calibrated
        The tilted q of LCVB or RSVB.
    resolution
        The smallest probability that the fresh scenarios could see.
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
        found, assessment = outcome.found, outcome.assessment
        self.job, self.x, self.assessment = job, outcome.x, assessment
        self.method, self.posterior, self.calibrated = method, posterior, calibrated
        self.fitted = fitted  # the source as it was given
        self.decision: dict[str, Any] = job.reading.decision(self.x)
        self.value, self.stderr = job.sign * assessment.value + 0.0, assessment.stderr
        self.bound, self.gap = job.sign * found.bound + 0.0, found.gap
        self.algorithm = found.algorithm
        self.scenarios: Scenarios = outcome.batch.scenarios
        is_fresh = len(assessment.replicates) > 1
        self.resolution = 1 / len(assessment.losses) if posterior is not None else 0.0
        self.status: str = found.status
        self.notes = list(outcome.notes)
        if posterior is not None and not is_fresh:
            self.status = "time_limit"
            self.notes.append(
                "No time was left for fresh scenarios, so the value is optimistic and no target is confirmed."
            )
        elif not assessment.targets.is_met.all():
            self.status = "time_limit" if found.status == "time_limit" else "target_missed"
            missed = listing(name for name, met in zip(assessment.targets.names, assessment.targets.is_met) if not met)
            self.notes.append(f"The decision misses its target for {missed}. Use more scenarios, or ask for less.")
        if found.status == "local" and found.gap > 0:
            self.notes.append(f"The decision is the best found, and is not proven the best{_why(found)}.")
        if assessment.unsupported is not None:
            self.notes.append(
                f"{assessment.unsupported}. It may be infinite: judge the decision by quantiles, or tighten the prior."
            )
        self._history, self._steps, self._duals = outcome.history, list(job.planner.trace.steps), found.duals

    @cached_property
    def history(self) -> pd.DataFrame:
        """One row for each sample size, or for each step of a min-max."""
        return pd.DataFrame(self._history)

    @cached_property
    def trace(self) -> pd.DataFrame:
        """One row for each step: its `scenarios`, its `outcome` with any `reason`, and its `seconds`."""
        return pd.DataFrame(self._steps, columns=Step._fields)

    @cached_property
    def constraints(self) -> pd.DataFrame:
        """One row for each relaxed constraint: `target`, `achieved`, `stderr` and `met`."""
        return self.assessment.targets.to_frame()

    @property
    def duals(self) -> dict[Any, Any]:
        """Shadow prices of the first-stage constraints: by name for Pyomo, by constraint for CVXPY."""
        if self._duals is None:
            raise ModelError(
                "There are no duals: the program has integer variables, the solve was cut short, or the "
                "solver gave none. Fix the integers at this decision and solve again."
            )
        return self.job.reading.named_duals(self.job.relaxed.subtotals.with_prices(self._duals))

    def load(self, scenario: int | Mapping[str, Any] | Scenarios) -> None:
        """Put one scenario, the decision and its best recourse into the program's parameters and variables.

        `scenario` is a position in `result.scenarios`, or a dict with one value for each uncertain name.
        """
        single = self._single(scenario)
        batch = Batch(single, self.job.sample(single))
        features = batch.sample.features[:, 0]
        z = self.job.program.with_recourse(self.x, features)
        if np.isnan(z).any() or np.isinf(self.job.losses(self.x, batch)).any():
            raise self.job.infeasible(self.x, batch, np.array([np.inf]), 1.0, "The decision is infeasible")
        self.job.reading.store(self.job.relaxed.subtotals.restored(z, features), features)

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
        low, high = self.assessment.quantile([0.05, 0.95], self.job.sign)
        scenarios = f"{len(self.scenarios):,}"
        if len(self.assessment.replicates) > 1:
            scenarios += f", checked on {len(self.assessment.losses):,} fresh ones"
            scenarios += f" (probabilities under {self.resolution:.1g} may be missed)"
        objective = f"{self.job.risk or 'Expected objective'} ({'min' if self.job.sign > 0 else 'max'})"
        rows = [
            (objective, estimate(self.value, self.stderr)),
            ("In 9 cases of 10", f"{number(low)} to {number(high)}"),
            ("Scenarios", scenarios),
            ("Status", self.status),
        ]
        if self.status != "optimal":
            bound = (
                f"{number(self.bound)}, a gap of {100 * self.gap:.2g}%" if np.isfinite(self.bound) else "none proven"
            )
            rows.append(("Bound on those scenarios", bound))
        title = summary.TITLES.get(self.method, f"the posterior ({self.method})")
        sections = [summary.decision_rows(self.decision), rows, summary.service_rows(self.constraints)]
        return Report(f"Decision by {title}", sections, self.notes)


def _why(found: Verified) -> str:
    return f": the solver stopped where {found.objection}" if found.objection else ""
