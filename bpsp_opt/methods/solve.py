"""`solve`: from a problem and a source to a decision."""

from dataclasses import replace
from typing import Any

import numpy as np

from bpsp_opt.arrays import MAX_SCENARIOS
from bpsp_opt.errors import Error, ModelError, number_between, whole_number
from bpsp_opt.inference.beliefs import Parametric, PointMass
from bpsp_opt.inference.variational.elbo import affords_full_rank
from bpsp_opt.methods import exponential_tails, sample_size
from bpsp_opt.methods.calibration.minmax import LCVB, RSVB, MinMax
from bpsp_opt.methods.calibration.point_tilting import PointTilting
from bpsp_opt.methods.calibration.tilting import Tilting
from bpsp_opt.methods.job import Job, Source, check_arguments
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.sampler import Sampler
from bpsp_opt.program.problem import Problem
from bpsp_opt.risk.entropic import Entropic
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.solvers.samples import Settings, Solution

Method = str | LCVB | RSVB
NAMED = ("auto", "nvb", "lcvb", "bayes")


def solve(
    problem: Problem,
    source: Source,
    method: Method = "auto",
    solver: Any = None,
    n_scenarios: int | None = None,
    tol: float = 1e-3,
    time_limit: float | None = None,
    seed: int = 0,
) -> Result:
    """Choose the decision, and leave it in the program's `decide` variables.

    `method` is "nvb", "lcvb", "bayes", `LCVB(offset)` or `RSVB(gamma)`. "auto" is "bayes" for a variational
    posterior, and takes any other source as it is. With `n_scenarios=None` the sample grows until its
    estimated optimality gap is under `tol` times the spread of the loss.
    """
    result = decide(problem, source, method, solver, n_scenarios, tol, time_limit, seed)
    result.job.reading.store(result.x)
    return result


def decide(
    problem: Problem,
    source: Source,
    method: Method = "auto",
    solver: Any = None,
    n_scenarios: int | None = None,
    tol: float = 1e-3,
    time_limit: float | None = None,
    seed: int = 0,
) -> Result:
    """`solve`, without writing to the program."""
    check_arguments(problem, source)
    method, seed = _resolved(method, source, problem), whole_number("seed", seed, 0)
    tol = number_between("tol", tol, 0, 1)
    settings = Settings(solver, gap=tol / (1000 if isinstance(source, Scenarios) else 100))
    if time_limit is not None:
        settings = settings.lasting(number_between("time_limit", time_limit, 0, np.inf))
    if n_scenarios is not None:
        n_scenarios = whole_number("n_scenarios", n_scenarios, most=MAX_SCENARIOS)
    job = Job(problem, source, settings)
    if isinstance(source, Scenarios):
        if n_scenarios not in (None, len(source)):
            raise ModelError(f"n_scenarios={n_scenarios} cannot apply to {source!r}, which are used as they are.")
        return Result(job, sample_size.on_scenarios(job, job.batch(source)), "scenarios")
    posterior = source.refine(seed) if method == "bayes" else source
    sampler = Sampler(job, posterior, seed)
    outcome = sample_size.on_posterior(sampler, n_scenarios, tol)
    if isinstance(problem.risk, Entropic):
        exponential_tails.check(sampler, outcome, problem.risk, source.optimum)
    if isinstance(method, str):
        return Result(job, outcome, method, posterior, fitted=source)
    return _calibrate(sampler, method, outcome, n_scenarios, tol)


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


def _rivals(sampler: Sampler, nvb: sample_size.Outcome) -> list[Solution]:
    """With integers the linearised step can stop early, so the Bayes decision is scored too."""
    job, posterior = sampler.job, sampler.posterior
    if not job.reading.form.integer.any() or not posterior.optimum or job.settings.seconds <= 0:
        return []
    if not affords_full_rank(posterior.optimum.bound.density):  # then it costs more than all the rest
        return []
    try:
        batch = Sampler(job, posterior.refine(sampler.seed), sampler.seed).for_solving(len(nvb.batch))
        solution = job.minimise([batch.average], batch, nvb.solution.x, nvb.guards)
    except Error:
        return []
    return [solution] * (solution.x is not None)


def _calibrate(sampler: Sampler, method: LCVB | RSVB, nvb: sample_size.Outcome, n: int | None, tol: float) -> Result:
    job, posterior = sampler.job, sampler.posterior
    if job.relaxed:
        extra = job.outcome(nvb.solution.x, nvb.batch)[0] - job.losses(nvb.solution.x, nvb.batch)
        if extra.mean() > tol * nvb.spread + 1e-9 * abs(nvb.assessment.value):
            raise ModelError(
                f"A relaxed constraint makes the recourse costlier, so one scenario's loss depends on the others, "
                f"and {method} has no G to calibrate. Use 'nvb' or 'bayes'."
            )
    n = n or max(len(nvb.batch), sampler.affordable(0.1, 256, 1 << 15, solving=True))
    belief: Any = posterior.belief
    tilting = Tilting(sampler, posterior.optimum, n) if posterior.optimum else PointTilting(sampler, belief, n)
    search = MinMax(tilting, method, nvb, tol)
    solution, candidate, converged = search.solve(_rivals(sampler, nvb))
    out_of_time = not converged and job.settings.seconds <= 0
    is_global = isinstance(method, RSVB) and method.gamma > 0 and converged and solution.status == "optimal"
    solution = replace(solution, status="time_limit" if out_of_time else "optimal" if is_global else "local")
    unmoved = np.array_equal(solution.x, nvb.solution.x)
    assessment = nvb.assessment if unmoved else sample_size.confirmed(sampler, solution.x, len(nvb.batch))
    notes = [*nvb.notes]
    if search.on_regret:
        notes.append("The expected loss is not always positive, so the regret was calibrated in its place.")
    if not converged and not out_of_time:
        notes.append("The min-max had not settled after its last step. This is the best decision met.")
    outcome = replace(nvb, solution=solution, assessment=assessment, history=search.history, notes=notes)
    return Result(job, outcome, type(method).__name__.lower(), posterior, posterior, tilting.posterior(candidate))
