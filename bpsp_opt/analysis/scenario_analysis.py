"""Decisions side by side, and sweeps; all on common scenarios."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import copy
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import clock
from bpsp_opt.analysis.judging import Judge, checked_decision, judged
from bpsp_opt.arrays import quietly
from bpsp_opt.errors import Error, InfeasibleError, ModelError, check_type
from bpsp_opt.inference.beliefs import Particles
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.calibration.calibrate import calibrate
from bpsp_opt.methods.calibration.minmax import LCVB
from bpsp_opt.methods.job import TOL, Job, Source, check_arguments
from bpsp_opt.methods.sampling import sizes
from bpsp_opt.methods.sampling.assessment import Assessment
from bpsp_opt.methods.sampling.sampler import Sampler
from bpsp_opt.methods.solve import decide
from bpsp_opt.program.problem import Problem, language_of
from bpsp_opt.program.relaxations import Chance
from bpsp_opt.sampling import generator, uniforms
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import entry_names

SECONDS, FEWEST, MOST = 0.5, 64, 16384  # scenarios that stand for a posterior in one solve
MEAN_DRAWS = 512  # from which the latents' means are taken
ROUGH_TOL = 0.1  # a search on given scenarios aims at a thousandth of this
SOLVING_SHARE = 0.75  # of the time left, for the decisions that `compare` makes itself


def solving_scenarios(judge: Judge, most: int = MOST) -> Scenarios:
    if judge.sampler is None:
        assert isinstance(judge.source, Scenarios)
        return judge.source
    return judge.sampler.for_solving(judge.sampler.to_solve(SECONDS, FEWEST, most)).scenarios


def at_the_mean(scenarios: Scenarios) -> Scenarios:
    means = {name: np.tensordot(scenarios.weights, scenarios[name], 1)[None] for name in scenarios}
    return Scenarios(means, labels={name: labels for name, labels in scenarios.labels.items() if labels}, groups=[0])


def plug_in(posterior: Posterior) -> Posterior:
    """The latents taken as known, at their posterior means."""
    draws = posterior.belief.latents(uniforms(MEAN_DRAWS, posterior.belief.width, generator(0), centred=True))
    means = {name: values.mean(axis=0, keepdims=True) for name, values in draws.items()}
    return posterior.holding(Particles(means, np.ones(1)), "plug-in")


class _Variational:
    """LCVB starts from the NVB decision, so one solve serves both."""

    def __init__(self, problem: Problem, source: Posterior, seed: int) -> None:
        self.problem, self.source, self.seed = problem, source, seed

    @cached_property
    def _start(self) -> tuple[Sampler, sizes.Outcome]:
        sampler = Sampler(Job(self.problem, self.source), self.source, self.seed)
        return sampler, sizes.on_posterior(sampler, None, TOL)

    def nvb(self) -> dict[str, Any]:
        sampler, outcome = self._start
        return sampler.job.reading.decision(outcome.x)

    def lcvb(self) -> dict[str, Any]:
        sampler, outcome = self._start
        return sampler.job.reading.decision(calibrate(sampler, LCVB(), outcome, None, TOL)[0].x)


def _usual_decisions(problem: Problem, source: Source, judge: Judge, seed: int) -> dict[str, Any]:
    """Those that the program admits and time allows: the mean-value decision, say, may be infeasible."""
    solve = partial(decide, problem, seed=seed)
    solves: dict[str, Callable[[], Any]] = {"stochastic": partial(solve, source)}
    if isinstance(source, Posterior) and source.optimum:
        variational = _Variational(problem, source, seed)
        solves = {"bayes": partial(solve, source, "bayes"), "nvb": variational.nvb}
        solves |= {"lcvb": variational.lcvb} if problem.risk is None else {}
    if isinstance(judge.source, Posterior) and judge.source.belief.width:
        solves["plug-in"] = partial(solve, plug_in(judge.source))
    with clock.overtime(1 - SOLVING_SHARE):
        # A hard program's last digits would take longer for one scenario than a whole sample does.
        tol = ROUGH_TOL if judge.job.is_hard else TOL
        solves["mean value"] = partial(solve, at_the_mean(solving_scenarios(judge)), tol=tol)
    decisions: dict[str, Any] = {}
    for done, (name, own) in enumerate(solves.items()):
        try:
            with clock.portion(len(solves) - done):
                decisions[name] = own()
        except Error as error:
            if not (done or isinstance(error, clock.OutOfTime)):
                raise
    if not decisions:
        raise clock.OutOfTime
    return decisions


@quietly
def compare(
    problem: Problem,
    source: Source,
    decisions: Mapping[str, Any] | None = None,
    seed: int = 0,
    method: str = "auto",
    time_limit: float | None = None,
) -> pd.DataFrame:
    """Judge several decisions on common scenarios.

    Parameters
    ----------
    problem, source, seed, method
        As for `evaluate`.
    decisions
        Names to results, or to dicts like `result.decision`. By default: each method that the source allows,
        the plug-in, and the decision for the mean scenario.
    time_limit
        Seconds for the whole call, which the default decisions share.

    Returns
    -------
    DataFrame
        One row for each decision. `gap` is how much worse than the best it is, with a paired error. With
        `relax`, the best is taken among those that have `met` every target.

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> table = bp.compare(problem, scenarios, {"lean": {"order": 6}, "ample": {"order": 8}})
    >>> table["gap"].round(1).to_dict()
    {'lean': 1.2, 'ample': 0.0}
    """
    with clock.limit(time_limit):
        job = Job(problem, source)
        judge = Judge(job, judged(source, method, seed), seed)
        if decisions is None:
            with clock.share(SOLVING_SHARE):
                decisions = _usual_decisions(problem, source, judge, seed)
        if not isinstance(decisions, Mapping) or not decisions:
            raise ModelError("`decisions` must be a dict from names to results or decisions.")
        with clock.share(1 / len(decisions)):  # which sizes the sample
            # Paired differences need fewer scenarios than values do, so a hard program's decisions share one budget.
            batches = judge.batches(shared_by=len(decisions) if job.is_hard else 1)
        with clock.overtime():
            vectors = {name: checked_decision(job, decision) for name, decision in decisions.items()}
            batches = list(batches)
        assessments: dict[str, Assessment] = {}
        for name, x in vectors.items():
            with clock.portion(len(vectors) - len(assessments)):
                assessments[name] = judge.assess(x, batches)
    common = min(len(each.replicates) for each in assessments.values())
    best = min(assessments.values(), key=lambda each: (not each.targets.is_met.all(), each.replicates[:common].mean()))
    rows = {}
    for name, each in assessments.items():
        paired = each.replicates[:common] - best.replicates[:common]
        rows[name] = {
            "value": job.sign * each.value,
            "stderr": each.stderr,
            "gap": paired.mean(),
            "gap_stderr": paired.std(ddof=1) / np.sqrt(common) if common > 1 else 0.0,
            "infeasible_share": each.infeasible_share,
            **({"met": each.targets.is_met.all()} if job.relaxed else {}),
            **dict(zip(each.targets.names, each.targets.achieved)),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("decision")


def sweep(problem: Problem, source: Source, parameter: Any, values: Iterable[float], **options: Any) -> pd.DataFrame:
    """A frontier: solve for each of several values, on the same scenarios. The program is left as it was.

    Parameters
    ----------
    problem, source
        As for `solve`.
    parameter
        A scalar Param or Parameter; the name of a builder's certain argument; or a `Chance` in the problem's `relax`,
        whose level is then varied.
    values
        The values that it takes.
    **options
        Those of `solve`. A `time_limit` is for the whole call.

    Returns
    -------
    DataFrame
        One row for each value. A row is NaN if it is infeasible, or no time was left for it.

    Examples
    --------
    >>> order, demand, shelf = cp.Variable(name="order"), cp.Parameter(), cp.Parameter(name="shelf", value=5)
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)), [order <= shelf])
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> table = bp.sweep(problem, bp.Scenarios({"demand": [6, 8]}), shelf, [4, 6, 8])
    >>> table["value"].round(1).tolist()
    [16.0, 10.0, 8.0]
    """
    check_arguments(problem, source)
    check_type("`values`", values, Iterable, "a list of numbers")
    rows, values = {}, list(values)
    with _varying(problem, parameter) as (name, varied), clock.limit(options.pop("time_limit", None)):
        for done, value in enumerate(values):
            with clock.portion(len(values) - done):
                rows[value] = _frontier_row(varied(value), source, options)
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name=name))


@contextmanager
def _varying(problem: Problem, parameter: Any) -> Iterator[tuple[str, Callable[[float], Problem]]]:
    """The name of what is swept, and a function from its value to the problem."""
    if isinstance(parameter, Chance):
        if not any(parameter is item for item in problem.relax):
            raise ModelError("The Chance to sweep must be the very object that is in the problem's `relax`.")
        yield "level", partial(_at_level, problem, parameter)
    elif hasattr(problem, "with_argument"):
        yield parameter, partial(problem.with_argument, parameter)
    else:
        _check_parameter(problem, parameter)
        before = parameter.value
        try:
            yield parameter.name() if callable(parameter.name) else parameter.name, partial(_set, problem, parameter)
        finally:
            parameter.value = before


def _check_parameter(problem: Problem, parameter: Any) -> None:
    kind = getattr(parameter, "ctype", type(parameter))
    is_param = getattr(kind, "__name__", None) in ("Param", "Parameter")
    if not (language_of(parameter) == problem.language and is_param and hasattr(parameter, "value")):
        raise ModelError("sweep takes one mutable Param (or one entry of it), a cvxpy.Parameter, or a bp.Chance.")
    if problem.language == "pyomo" and not parameter.parent_component().mutable:
        raise ModelError(
            f"The Param {parameter.name!r} is not mutable, so a sweep would change nothing. Declare mutable=True."
        )


def _at_level(problem: Problem, chance: Chance, level: float) -> Problem:
    varied, changed = copy(problem), Chance(chance.constraint, level, chance.joint)
    varied.relax = [changed if item is chance else item for item in problem.relax]
    return varied


def _set(problem: Problem, parameter: Any, value: float) -> Problem:
    try:
        parameter.value = value
    except (ValueError, TypeError) as error:
        raise ModelError(f"The swept parameter cannot take {value!r}: {error}") from None
    return problem


def _frontier_row(problem: Problem, source: Source, options: dict[str, Any]) -> dict[str, Any]:
    try:
        result = decide(problem, source, **options)
    except InfeasibleError:
        return {"value": np.nan, "stderr": np.nan, "status": "infeasible"}
    except clock.OutOfTime:
        return {"value": np.nan, "stderr": np.nan, "status": "time_limit"}
    if isinstance(source, Posterior):  # the same count from here on gives the same scenarios
        options["n_scenarios"] = len(result.scenarios)
    row = {"value": result.value, "stderr": result.stderr, "status": result.status, **result.constraints["achieved"]}
    for name, values in result.decision.items():
        names = entry_names(name, np.shape(values), tuple(getattr(values, "axes", ())))
        row.update(zip(names, np.ravel(values)))
    return row
