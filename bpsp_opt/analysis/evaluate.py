"""`evaluate`: what a given decision is worth under a source."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from bpsp_opt import clock
from bpsp_opt.analysis.judging import Judge, checked_decision, judged
from bpsp_opt.arrays import Floats, group_codes, quietly
from bpsp_opt.errors import number_between
from bpsp_opt.methods.job import Job, Source
from bpsp_opt.methods.sampling.assessment import Assessment
from bpsp_opt.methods.sampling.sampler import BOUNDING
from bpsp_opt.methods.summary import service_rows
from bpsp_opt.portable import Portable
from bpsp_opt.program.problem import Problem
from bpsp_opt.report import Report, Reported, estimate, number
from bpsp_opt.risk.cvar import CVaR
from bpsp_opt.risk.measure import group_shares
from bpsp_opt.sampling import generator
from bpsp_opt.scenarios import Scenarios

INNER = 16  # outcomes for each of the two estimates of the model risk at a draw of the latents


class Evaluation(Reported, Portable):
    """What `evaluate` returns, in the program's own sign.

    Attributes
    ----------
    value, stderr
        The objective or its risk measure. It is infinitely bad if any scenario is infeasible, and not finite
        if the tail is too heavy for a sample to give it.
    values, weights
        The objective in each scenario, and that scenario's probability.
    mean, variance
        Those of the objective, whatever the problem's `risk`.
    size_biased_mean
        E[G^2] / E[G], where G is the expected objective given the latents.
    infeasible_share
        The probability that no recourse is feasible.
    constraints
        Target against achieved, for `relax`.

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> evaluation = bp.evaluate(problem, {"order": 6}, bp.Scenarios({"demand": [2, 4, 6, 8, 10]}))
    >>> evaluation.values
    array([ 6.,  6.,  6., 14., 22.])
    """

    def __init__(
        self, job: Job, assessment: Assessment, variance_of_risk: Callable[[Evaluation], float] | None = None
    ) -> None:
        self._sign, self._assessment, self._variance_of_risk = job.sign, assessment, variance_of_risk
        self._has_no_mean = bool(assessment.infeasible_share or (assessment.unsupported and job.risk is None))
        self.value, self.stderr = self._sign * assessment.value + 0.0, assessment.stderr
        self.values, self.weights = self._sign * assessment.losses, assessment.weights
        self.infeasible_share, self.constraints = assessment.infeasible_share, assessment.targets.to_frame()

    @property
    def mean(self) -> float:
        return self.value if self._has_no_mean else float(self.weights @ self.values)

    @property
    def variance(self) -> float:
        return np.inf if self._has_no_mean else float(self.weights @ (self.values - self.mean) ** 2)

    @cached_property
    def size_biased_mean(self) -> float:
        """E[G^2] / E[G], where G is the expected objective given the latents: the mean that LCVB's tilt aims at.

        For `Scenarios`, G is the mean of each of their `groups`; without groups, it is each scenario's value.
        """
        if self._has_no_mean or not self.mean or self._variance_of_risk is None:
            return np.nan
        return self.mean + self._variance_of_risk(self) / self.mean

    def quantile(self, level: Any) -> Any:
        """A quantile of the objective.

        Parameters
        ----------
        level
            A probability, or several.

        Returns
        -------
        float or ndarray

        Examples
        --------
        >>> order, demand = cp.Variable(name="order"), cp.Parameter()
        >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
        >>> problem = bp.Problem(program, [order], {"demand": demand})
        >>> evaluation = bp.evaluate(problem, {"order": 6}, bp.Scenarios({"demand": [2, 4, 6, 8, 10]}))
        >>> float(evaluation.quantile(0.7))
        14.0
        """
        for each in np.ravel(level):
            number_between("A quantile's level", each, -1e-12, 1 + 1e-12)
        return self._assessment.quantile(level, self._sign)

    def cvar(self, level: float) -> float:
        """The mean of the objective over the worst cases. For a program that maximises, those are the lowest.

        Parameters
        ----------
        level
            The worst 1 - level of cases count.

        Returns
        -------
        float

        Examples
        --------
        >>> order, demand = cp.Variable(name="order"), cp.Parameter()
        >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
        >>> problem = bp.Problem(program, [order], {"demand": demand})
        >>> evaluation = bp.evaluate(problem, {"order": 6}, bp.Scenarios({"demand": [2, 4, 6, 8, 10]}))
        >>> round(evaluation.cvar(0.6), 1)
        18.0
        """
        risk = CVaR(level)
        if self._has_no_mean and self._assessment.value != -np.inf:
            return self.value
        return self._sign * risk.of(self._assessment.losses, self.weights)

    def report(self) -> Report:
        rows = [
            ("Objective", estimate(self.value, self.stderr)),
            ("Scenarios", f"{len(self.values):,}"),
            ("5%, 50%, 95%", ", ".join(map(number, self.quantile([0.05, 0.5, 0.95])))),
        ]
        if self.infeasible_share:
            rows.append(("Infeasible in", f"{100 * self.infeasible_share:.3g}% of them"))
        elif not self._has_no_mean:
            rows.append(("Mean of the worst 5%", number(self.cvar(0.95))))
            rows.append(("Standard deviation", number(np.sqrt(self.variance))))
        notes = [f"{self._assessment.unsupported}."] if self._assessment.unsupported else []
        return Report("Evaluation of a decision", [rows, service_rows(self.constraints)], notes)


@quietly
def _variance_of_risk(judge: Judge, x: Floats, evaluation: Evaluation) -> float:
    source, sampler = judge.source, judge.sampler
    if isinstance(source, Scenarios) and source.groups is not None:
        groups = group_codes(source.groups)
        totals, shares = group_shares(evaluation.weights, groups)
        return float(totals @ (np.bincount(groups, shares * evaluation.values) - evaluation.mean) ** 2)
    if sampler is None or not sampler.predictive.outcome_width:
        return evaluation.variance
    # Two independent inner samples at each draw: their covariance has none of their noise in it.
    predictive, job, rng = sampler.predictive, sampler.job, generator(sampler.seed, BOUNDING)
    draws = 2 * max(INNER, len(evaluation.values) // (2 * INNER))
    outer, inner = predictive.nested_points(draws, INNER, rng, centred=False)
    latents, risks = predictive.belief.latents(outer), []
    for points in (inner, predictive.nested_points(draws, INNER, rng, centred=False)[1]):
        losses = job.program.losses(x, job.sample(predictive.given(latents, points, INNER)))
        risks.append(losses.reshape(draws, INNER).mean(axis=1))
    return max(0.0, float(np.cov(np.array(risks, float))[0, 1])) if predictive.belief.width else 0.0


def evaluate(
    problem: Problem,
    decision: Any,
    source: Source,
    n_scenarios: int | None = None,
    seed: int = 0,
    method: str = "auto",
    time_limit: float | None = None,
) -> Evaluation:
    """What a decision is worth. The program is left as it is.

    Parameters
    ----------
    problem
        Your program, as a `Problem`.
    decision
        A result, or a dict like `result.decision`. One that breaks a certain constraint is an error.
    source
        A `Posterior`, or `Scenarios`.
    n_scenarios
        How many fresh scenarios to draw from a posterior. By default, about a second's worth.
    seed
        The same seed gives the same scenarios.
    method
        "auto" judges under the posterior that a default `solve` would use, and "nvb" under q as it is.
    time_limit
        Seconds for the whole call. Fewer scenarios are then drawn.

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> round(bp.evaluate(problem, {"order": 6}, scenarios).value, 1)
    10.8
    """
    with clock.limit(time_limit):
        job = Job(problem, source)
        with clock.overtime():
            x = checked_decision(job, decision)
        judge = Judge(job, judged(source, method, seed), seed)
        return Evaluation(job, judge.assess(x, judge.batches(n_scenarios)), partial(_variance_of_risk, judge, x))
