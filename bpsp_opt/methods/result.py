"""`Result`: a decision, what it is worth, and how it was reached."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import clock
from bpsp_opt.algorithms.trace import Step
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.errors import DataError, ModelError, listing
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods import summary
from bpsp_opt.methods.explanation import explain
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.methods.marginals import marginal_value
from bpsp_opt.methods.sampling.sizes import Outcome
from bpsp_opt.portable import Portable
from bpsp_opt.report import Report, Reported, estimate, number
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import reordering


class Result(Reported, Portable):
    """What `solve` returns. Printing it gives a report.

    Attributes
    ----------
    decision : dict
        Each variable's name to its value: a labelled Series for an indexed Pyomo variable, and an array for CVXPY.
    value, stderr : float
        The objective or its risk measure, in your sign and units, and its standard error. The value is exact for
        `Scenarios`. For a posterior it comes from fresh scenarios under `posterior`.
    status : str
        "optimal" if the decision was checked to be feasible and within `tol` of `bound`. Otherwise "local"
        (feasible, but not proven the best), "time_limit" or "target_missed".
    bound, gap : float
        A proven bound on the best value on `scenarios`, and its relative distance from the decision's value
        on them. They are NaN where nothing can be proven, as for LCVB.
    algorithm : str
        The name of what solved it.
    trace : DataFrame
        The steps taken, with each refusal, its reason and its time. The logger "bpsp_opt" gets the same, at the
        level INFO.
    posterior, calibrated : Posterior
        The posterior that was used, and the tilted q of LCVB or RSVB.
    scenarios : Scenarios
        The sample that was solved on.
    history : DataFrame
        One row for each sample size, or for each step of a min-max.
    constraints : DataFrame
        The target against what was achieved, for each constraint in `relax`.
    duals : dict
        The shadow prices of first-stage and `OnAverage` constraints in a continuous program. They go by name for
        Pyomo and by constraint for CVXPY, each in its own sign convention.
    resolution : float
        The smallest probability that the fresh scenarios could see.
    notes : list of str
        Anything else that you should know about this result.

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> result = bp.solve(problem, bp.Scenarios({"demand": [6, 8]}))
    >>> result.decision, result.status
    ({'order': 8.0}, 'optimal')
    """

    _bound_title = "Bound on those scenarios"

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
        self._guards = outcome.guards
        # The best decision on the scenarios, unless it answers to more than they show.
        is_plain = calibrated is None and not outcome.guards and not (job.relaxed and posterior is not None)
        self._best = replace(found, losses=()) if is_plain else None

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

    def explain(self) -> pd.DataFrame:
        """Why each entry of the decision is what it is: what one less or one more would cost, or what forbids it.

        Each entry is moved alone, and the recourse adapts. The objective, or its risk measure, is taken on
        `result.scenarios`. A move is infeasible if it breaks a constraint there, or misses a target of `relax`.

        Returns
        -------
        DataFrame
            One row for each entry. `one_less` and `one_more` say how much worse the objective gets, and are NaN
            where the move is infeasible. `limited_by` names the constraints and bounds in the way.

        Examples
        --------
        >>> import cvxpy as cp
        >>> order, demand = cp.Variable(name="order"), cp.Parameter()
        >>> shelf = (order <= 5).set_label("shelf")
        >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)), [shelf])
        >>> result = bp.solve(bp.Problem(program, [order], {"demand": demand}), bp.Scenarios({"demand": [6, 8]}))
        >>> result.explain()
               value  one_less  one_more limited_by
        order    5.0       3.0       NaN      shelf
        """
        return explain(self.job, self.x, self.job.batch(self.scenarios), self._guards)

    def marginal_value(self, parameter: Any, step: float = 1, time_limit: float | None = None) -> Any:
        """What a unit more of a certain parameter is worth, found by solving again on `result.scenarios`.

        Unlike a dual, it serves integer programs and any number in the program. The program is left as it was.

        Parameters
        ----------
        parameter
            A mutable Pyomo `Param` or a CVXPY `Parameter`, or one entry of either. For a problem from a builder,
            the name of an argument that has a default.
        step
            By how much the parameter is raised. It may be negative.
        time_limit
            Seconds for the whole call. A warning gives the range of an answer that is not proven to 1%.

        Returns
        -------
        float, Series or ndarray
            The change in the best objective, in your sign, divided by `step`; NaN if the step leaves no feasible
            decision. A parameter with several entries has each raised alone, which takes one solve each.

        Examples
        --------
        >>> import cvxpy as cp
        >>> order, demand, shelf = cp.Variable(name="order"), cp.Parameter(), cp.Parameter(value=5)
        >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)), [order <= shelf])
        >>> result = bp.solve(bp.Problem(program, [order], {"demand": demand}), bp.Scenarios({"demand": [6, 8]}))
        >>> result.marginal_value(shelf)
        -3.0
        """
        with clock.limit(time_limit):
            return marginal_value(self.job, self.scenarios, self.x, self._best, parameter, step)

    def load(self, scenario: int | Mapping[str, Any] | Scenarios) -> Any:
        """Put one scenario, the decision and its best recourse into the program's parameters and variables.

        Parameters
        ----------
        scenario
            A position in `result.scenarios`, or a dict with one value for each uncertain name.

        Returns
        -------
        model or None
            For a problem from a builder or a scenario creator, which has no parameters to fill, a new model of
            that scenario holds the values.

        Examples
        --------
        >>> import cvxpy as cp
        >>> order, short, demand = cp.Variable(name="order"), cp.Variable(nonneg=True), cp.Parameter()
        >>> program = cp.Problem(cp.Minimize(order + 4 * short), [order + short >= demand, order <= 5])
        >>> problem = bp.Problem(program, [order], {"demand": demand}, recourse=[short])
        >>> bp.solve(problem, bp.Scenarios({"demand": [6, 8]})).load(1)
        >>> float(short.value)
        3.0
        """
        single = self._single(scenario)
        batch = Batch(single, self.job.sample(single))
        features = batch.sample.features[:, 0]
        z = self.job.program.with_recourse(self.x, features)
        if np.isnan(z).any() or np.isinf(self.job.losses(self.x, batch)).any():
            raise self.job.infeasible(self.x, batch, np.array([np.inf]), 1.0, "The decision is infeasible")
        return self.job.reading.store(self.job.relaxed.subtotals.restored(z, features), features)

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
            rows.append((self._bound_title, bound))
        title = summary.TITLES.get(self.method, f"the posterior ({self.method})")
        sections = [summary.decision_rows(self.decision), rows, summary.service_rows(self.constraints)]
        return Report(f"Decision by {title}", sections, self.notes)


def _why(found: Verified) -> str:
    return f": the solver stopped where {found.objection}" if found.objection else ""
