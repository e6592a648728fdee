"""`solve`: from a problem and a source to a decision."""

from dataclasses import replace
from typing import Any

from bpsp_opt import clock
from bpsp_opt.arrays import MAX_SCENARIOS
from bpsp_opt.errors import ModelError, SolverError, number_between, whole_number
from bpsp_opt.inference.beliefs import Parametric, PointMass
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.calibration.calibrate import calibrate, check_exponential_moment
from bpsp_opt.methods.calibration.minmax import LCVB, RSVB
from bpsp_opt.methods.job import TOL, Job, Source, check_arguments
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.sampling import sizes
from bpsp_opt.methods.sampling.sampler import Sampler
from bpsp_opt.program.problem import Problem
from bpsp_opt.scenarios import Scenarios

Method = str | LCVB | RSVB
NAMED = ("auto", "nvb", "lcvb", "bayes")
# Shares of the time left, for refining the posterior and for the NVB decision that calibration starts from.
REFINING_SHARE, STARTING_SHARE = 0.6, 0.5
UNREFINED = "`time_limit` ran out before the exact posterior was known, so the variational fit was used as it is."


def solve(
    problem: Problem,
    source: Source,
    method: Method = "auto",
    solver: Any = None,
    n_scenarios: int | None = None,
    tol: float = TOL,
    time_limit: float | None = None,
    seed: int = 0,
    algorithm: str | None = None,
) -> Result:
    """Choose the decision, and leave it in the program's `decide` variables.

    Parameters
    ----------
    problem
        Your program, as a `Problem`.
    source
        A `Posterior` from `fit`, or `Scenarios`.
    method
        "nvb", "lcvb", "bayes", `LCVB(offset)` or `RSVB(gamma)`. "auto" is "bayes" for a variational
        posterior, and takes any other source as it is. A method that does not fit the source, or the problem's
        `risk`, is an error.
    solver
        A solver of your modelling language. By default HiGHS and Clarabel are used.
    n_scenarios
        The size of the sample. By default it grows until its estimated regret is under `tol` times the
        spread of the loss.
    tol
        Also the largest relative gap, on the sample, at which a decision is called optimal.
    time_limit
        Seconds for the whole call, which it keeps to within about a second.
    seed
        Without a time limit, the same seed gives the same result.
    algorithm
        Forces "averaged", "separable", "benders", "relaxed_recourse" or "extensive", and is an error if that one does
        not apply. With `time` the choices are "sddp", "extensive" for given scenarios, and "rollout" for a
        `replenishment`. By default the planner chooses.

    Returns
    -------
    Result
        The decision, its value and status, and how it was reached. For a problem with `time` it is a `PolicyResult`.

    Raises
    ------
    InfeasibleError
        If no decision meets the constraints.
    SolverError
        If the program is unbounded, or the time runs out before there is any decision.

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> result = bp.solve(problem, scenarios)
    >>> result.decision, round(result.value, 1), result.status
    ({'order': 8.0}, 9.6, 'optimal')
    """
    result = decide(problem, source, method, solver, n_scenarios, tol, time_limit, seed, algorithm)
    result.job.reading.store(result.x)
    return result


def decide(
    problem: Problem,
    source: Source,
    method: Method = "auto",
    solver: Any = None,
    n_scenarios: int | None = None,
    tol: float = TOL,
    time_limit: float | None = None,
    seed: int = 0,
    algorithm: str | None = None,
) -> Result:
    """`solve`, without writing to the program."""
    with clock.limit(time_limit):
        check_arguments(problem, source)
        method, seed = _resolved(method, source, problem), whole_number("seed", seed, 0)
        if n_scenarios is not None:
            n_scenarios = whole_number("n_scenarios", n_scenarios, most=MAX_SCENARIOS)
        if isinstance(source, Scenarios) and n_scenarios not in (None, len(source)):
            raise ModelError(f"n_scenarios={n_scenarios} cannot apply to {source!r}, which are used as they are.")
        tol = number_between("tol", tol, 0, 1)
        if problem.time is not None:
            return _over_time(problem, source, method, solver, n_scenarios, tol, seed, algorithm)
        job = Job(problem, source, solver, tol, algorithm)
        job.planner.trace.record("reading", 0, "done")
        if isinstance(source, Posterior):
            return _under(job, source, method, n_scenarios, seed)
        return Result(job, sizes.on_scenarios(job, job.batch(source)), "scenarios")


def refined_in_time(posterior: Posterior, seed: int) -> Posterior | None:
    try:
        with clock.share(REFINING_SHARE):
            return posterior.refine(seed)
    except clock.OutOfTime:
        return None


def _under(job: Job, source: Posterior, method: Method, n: int | None, seed: int) -> Result:
    tol, exact = job.planner.tol, _as_method_takes_it(job, source, method, seed)
    sampler = Sampler(job, exact or source, seed)
    with clock.share(1.0 if isinstance(method, str) else STARTING_SHARE):
        outcome = sizes.on_posterior(sampler, n, tol)
    if not isinstance(method, str):
        outcome, calibrated = calibrate(sampler, method, outcome, n, tol)
        return Result(job, outcome, type(method).__name__.lower(), source, source, calibrated)
    _check_tilt(sampler, outcome, source)
    outcome, method = (_unrefined(outcome), "nvb") if exact is None else (outcome, method)
    return Result(job, outcome, method, sampler.posterior, fitted=source)


def _over_time(
    problem: Problem,
    source: Source,
    method: Method,
    solver: Any,
    n: int | None,
    tol: float,
    seed: int,
    algorithm: str | None,
) -> Result:
    # Imported here, since importing takes half the time of a small job.
    from bpsp_opt.methods.over_time import solve as policies
    from bpsp_opt.methods.over_time.job import PolicyJob
    from bpsp_opt.methods.over_time.result import PolicyResult

    if isinstance(method, RSVB):
        raise ModelError("bp.RSVB does not carry over to `time`. Use 'nvb', 'lcvb' or 'bayes'.")
    job = PolicyJob(problem, source, solver, tol, seed, algorithm)
    job.planner.trace.record("reading", 0, "done")
    if isinstance(source, Scenarios):
        return PolicyResult(job, policies.on_scenarios(job, source), "scenarios")
    exact = _as_method_takes_it(job, source, method, seed)
    sampler = Sampler(job, exact or source, seed)
    outcome, calibrated = policies.on_posterior(sampler, None if isinstance(method, str) else method, n)
    outcome, method = (_unrefined(outcome), "nvb") if exact is None else (outcome, method)
    return PolicyResult(
        job, outcome, method if isinstance(method, str) else "lcvb", sampler.posterior, source, calibrated
    )


def _as_method_takes_it(job: Job, source: Posterior, method: Method, seed: int) -> Posterior | None:
    """The exact posterior for "bayes", or None if there was no time for it."""
    if method != "bayes":
        return source
    exact = refined_in_time(source, seed)
    job.planner.trace.record("refining", 0, *(("time_limit", "") if exact is None else ("done", exact.family)))
    return exact


def _unrefined(outcome: sizes.Outcome) -> sizes.Outcome:
    return replace(outcome, found=replace(outcome.found, status="time_limit"), notes=[*outcome.notes, UNREFINED])


def _check_tilt(sampler: Sampler, outcome: sizes.Outcome, source: Posterior) -> None:
    """Under a fixed exponential tilt, cases that a sample misses rule the decision, not only its value."""
    risk, found = sampler.job.risk, outcome.assessment
    if risk is None or not risk.has_fixed_tilt:
        return
    if found.unsupported is not None:
        raise SolverError(
            f"{found.unsupported}. It is ruled by cases too rare to sample, and may be unbounded. Make it less "
            "averse, use bp.CVaR, or solve on posterior.scenarios(n) to take those as the whole distribution."
        )
    if source.optimum is not None:
        check_exponential_moment(sampler, outcome.x, risk.tilt_rate(found.losses, found.weights), source.optimum)


def _resolved(method: Any, source: Source, problem: Problem) -> Method:
    if not isinstance(method, LCVB | RSVB) and not (isinstance(method, str) and method in NAMED):
        raise ModelError(f"method={method!r} is unknown. Use one of {NAMED}, bp.LCVB(...) or bp.RSVB(...).")
    if isinstance(source, Scenarios):
        if method != "auto":
            raise ModelError(f"method={method!r} needs a posterior from bp.fit. For Scenarios, leave `method` out.")
        return method
    if method == "auto":
        return "bayes" if source.optimum else source.family
    method = LCVB() if method == "lcvb" else method
    has_q = isinstance(source.belief, Parametric | PointMass) or source.family == "known"
    can_tilt = source.optimum or isinstance(source.belief, PointMass) or source.family == "known"
    if (method == "nvb" and not has_q) or (not isinstance(method, str) and not can_tilt):
        raise ModelError(
            f"method={method!r} needs a variational posterior or a point mass, and this one is "
            f"{source.family!r}. Leave `method` out, or fit with family='auto'."
        )
    if not isinstance(method, str) and problem.risk is not None:
        raise ModelError(
            f"{method} has its own attitude to risk, so it cannot take {problem.risk}. Use 'nvb' or 'bayes'."
        )
    return "known" if source.family == "known" else method  # with no latents, every method agrees
