"""The value of information, and of planning for uncertainty."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt import clock
from bpsp_opt.analysis.judging import Judge, judged
from bpsp_opt.analysis.scenario_analysis import at_the_mean, solving_scenarios
from bpsp_opt.analysis.truths import knowing_the_latents
from bpsp_opt.arrays import Floats, power_of_two
from bpsp_opt.errors import InfeasibleError, ModelError
from bpsp_opt.methods import anytime
from bpsp_opt.methods.job import Batch, Job, Source
from bpsp_opt.program.problem import Problem
from bpsp_opt.recourse.hindsight import NO_DECISION
from bpsp_opt.report import Report, Reported, number

FORESIGHT_SECONDS, FEWEST, MOST = 4, 64, 16384  # scenarios to solve one by one
SOLVING_SHARE = 0.3  # of the time left, for each of the two solves


@dataclass(repr=False)
class Information(Reported):
    """What `value_of_information` returns, in the objective's units. NaN is what could not be estimated."""

    evpi: float
    vss: float
    evppi: float | None  # None for Scenarios

    def report(self) -> Report:
        rows = [
            ("Knowing the outcome (EVPI)", number(self.evpi)),
            ("Planning for uncertainty, not for the mean (VSS)", number(self.vss)),
        ]
        if self.evppi is not None:
            rows.append(("Knowing the latents: the most that data can add (EVPPI)", number(self.evppi)))
        return Report("The value of", [rows])


def value_of_information(
    problem: Problem, source: Source, seed: int = 0, method: str = "auto", time_limit: float | None = None
) -> Information:
    """What it would be worth to know the outcome, or the latents; and what planning for uncertainty is worth.

    Parameters
    ----------
    problem, source, seed, method
        As for `evaluate`.
    time_limit
        Seconds for the whole call. The figures are then for the best decisions found in that time, and any
        that there was no time for is NaN.

    Returns
    -------
    Information
        `evpi` is the value of knowing the outcome before you decide. `vss` is what the best decision saves against
        the one for the mean scenario. For a posterior, `evppi` is the value of knowing the latents, which is the most
        that more history could be worth.

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> worth = bp.value_of_information(problem, scenarios)
    >>> round(worth.evpi, 1), round(worth.vss, 1)
    (3.6, 1.2)
    """
    with clock.limit(time_limit):
        job = Job(problem, source)
        if job.relaxed:
            raise ModelError(
                "With `relax`, one scenario has no optimum of its own, so the value of information is undefined."
            )
        judge = Judge(job, judged(source, method, seed), seed)
        seconds = min(FORESIGHT_SECONDS, SOLVING_SHARE * clock.seconds_left())
        most = power_of_two(1e6 * seconds / (1 + job.program.foresight.evaluator.microseconds), FEWEST, MOST)
        with clock.overtime(SOLVING_SHARE):
            batch = job.batch(solving_scenarios(judge, most))
        with clock.share(SOLVING_SHARE):
            found = anytime.decide(job, batch)
        assert found.x is not None
        information = Information(np.nan, np.nan, None if judge.sampler is None else np.nan)
        try:
            _fill(information, judge, batch, found.x)
        except clock.OutOfTime:
            if np.isnan(information.vss):
                raise
        return information


def _fill(information: Information, judge: Judge, batch: Batch, x: Floats) -> None:
    """The quickest figure first."""
    job = judge.job
    value = job.value(x, batch)
    try:
        with clock.share(SOLVING_SHARE):
            naive = anytime.decide(job, job.batch(at_the_mean(batch.scenarios))).x
    except InfeasibleError:
        naive = None
    with clock.overtime(SOLVING_SHARE):
        information.vss = np.inf if naive is None else max(0.0, job.value(naive, batch) - value)
    if judge.sampler is None or judge.assess(x, [batch]).unsupported is None:
        foreseen = job.program.foresight.losses(NO_DECISION, batch.sample)
        information.evpi = max(0.0, value - job.measured(foreseen, batch.weights, batch.groups))
    if judge.sampler is not None:
        informed = knowing_the_latents(judge.sampler, x)
        information.evppi = float(np.fmin(max(float(np.mean(informed.ours - informed.best)), 0), information.evpi))
