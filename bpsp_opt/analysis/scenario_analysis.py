"""Decisions side by side, the value of information, and sweeps; all on common scenarios."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.analysis.evaluate import batches_of, checked_decision
from bpsp_opt.analysis.gaps import knowing_the_latents
from bpsp_opt.arrays import Array, power_of_two, quietly
from bpsp_opt.errors import Error, InfeasibleError, ModelError, check_type
from bpsp_opt.inference.beliefs import Particles
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.assessment import assess
from bpsp_opt.methods.job import Batch, Job, Source, check_arguments
from bpsp_opt.methods.sampler import Sampler
from bpsp_opt.methods.solve import decide
from bpsp_opt.program.problem import Problem, language_of
from bpsp_opt.program.relaxations import Chance
from bpsp_opt.report import Report, Reported, number
from bpsp_opt.sampling import generator, uniforms
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.solvers.samples import Average
from bpsp_opt.tables import entry_names


def _scenarios(job: Job, source: Source, seed: int, most: int = 16384) -> Scenarios:
    if isinstance(source, Scenarios):
        return source
    sampler = Sampler(job, source, seed)
    return sampler.for_solving(sampler.affordable(0.5, 64, most, solving=True)).scenarios


def at_the_mean(scenarios: Scenarios) -> Scenarios:
    means = {name: np.tensordot(scenarios.weights, scenarios[name], 1)[None] for name in scenarios}
    return Scenarios(means, labels={name: labels for name, labels in scenarios.labels.items() if labels}, groups=[0])


def plug_in(posterior: Posterior) -> Posterior:
    """The latents taken as known, at their posterior means."""
    draws = posterior.belief.latents(uniforms(512, posterior.belief.width, generator(0), centred=True))
    return posterior.holding(
        Particles({name: x.mean(axis=0, keepdims=True) for name, x in draws.items()}, np.ones(1)), "plug-in"
    )


def _usual_decisions(problem: Problem, job: Job, source: Source, seed: int) -> dict[str, Any]:
    """Those that the program admits: the mean-value decision, say, may be infeasible."""
    sources: dict[str, tuple[Source, str]] = {"stochastic": (source, "auto")}
    if isinstance(source, Posterior):
        if source.optimum:
            sources = {method: (source, method) for method in ("bayes", "nvb", "lcvb")}
        sources |= {"plug-in": (plug_in(source), "auto")} if source.belief.width else {}
    sources["mean value"] = at_the_mean(_scenarios(job, source, seed)), "auto"
    decisions: dict[str, Any] = {}
    for name, (own, method) in sources.items():
        with suppress(*[Error] * bool(decisions)):
            decisions[name] = decide(problem, own, method, seed=seed)
    return decisions


@quietly
def compare(
    problem: Problem, source: Source, decisions: Mapping[str, Any] | None = None, seed: int = 0
) -> pd.DataFrame:
    """One row per named decision. `gap` is how much worse than the best it is, with a paired error.

    With `relax`, the best is taken among those that have `met` every target.

    By default: each method, the plug-in and the mean-value decision. They are judged under `source` as it
    is, so pass `posterior.refine()` with your own `decisions` to judge under the exact posterior.
    """
    job = Job(problem, source)
    if decisions is None:
        decisions = _usual_decisions(problem, job, source, seed)
    if not isinstance(decisions, Mapping) or not decisions:
        raise ModelError("`decisions` must be a dict from names to results or decisions.")
    batches = list(batches_of(job, source, None, seed))
    assessments = {name: assess(job, checked_decision(job, d), batches) for name, d in decisions.items()}
    best = min(assessments.values(), key=lambda each: (not each.constraints["met"].all(), each.replicates.mean()))
    rows = {}
    for name, each in assessments.items():
        paired = each.replicates - best.replicates
        rows[name] = {
            "value": job.sign * each.value,
            "stderr": each.stderr,
            "gap": paired.mean(),
            "gap_stderr": paired.std(ddof=1) / np.sqrt(len(paired)) if len(paired) > 1 else 0.0,
            "infeasible_share": each.infeasible_share,
            **({"met": each.constraints["met"].all()} if job.relaxed else {}),
            **each.constraints["achieved"],
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("decision")


@dataclass(repr=False)
class Information(Reported):
    """In the objective's units. `evppi` is None for Scenarios."""

    evpi: float
    vss: float
    evppi: float | None

    def report(self) -> Report:
        rows = [
            ("Knowing the outcome (EVPI)", number(self.evpi)),
            ("Planning for uncertainty, not for the mean (VSS)", number(self.vss)),
        ]
        if self.evppi is not None:
            rows.append(("Knowing the latents: the most that data can add (EVPPI)", number(self.evppi)))
        return Report("The value of", [rows])


def value_of_information(problem: Problem, source: Source, seed: int = 0) -> Information:
    job = Job(problem, source)
    if job.relaxed:
        raise ModelError(
            "With `relax`, one scenario has no optimum of its own, so the value of information is undefined."
        )
    most = power_of_two(4e6 / (1 + job.engine.foresight.evaluator.microseconds), 64, 16384)
    batch: Batch = job.batch(_scenarios(job, source, seed, most))
    x = job.decide(batch).x
    value, foreseen = job.value(x, batch), job.engine.foresight.losses(np.zeros(0), batch.sample)
    mean = job.sample(at_the_mean(batch.scenarios))
    naive = job.engine.minimise([Average(mean, np.ones(1))]).x
    evpi = max(0.0, value - job.measured(foreseen, batch.scenarios.weights, batch.groups))
    vss = np.inf if naive is None else max(0.0, job.value(naive, batch) - value)
    if isinstance(source, Scenarios):
        return Information(evpi, vss, None)
    informed = knowing_the_latents(Sampler(job, source, seed), x)
    return Information(evpi, vss, float(np.clip(np.mean(informed.ours - informed.best), 0, evpi)))


def sweep(problem: Problem, source: Source, parameter: Any, values: Iterable[float], **options: Any) -> pd.DataFrame:
    """A frontier: one row per value of a scalar Param or Parameter, or per level of a `Chance` in `relax`.

    `options` go to `solve`. Every value is solved and judged on the same scenarios, and an infeasible one
    gives a row of NaN. The program is left as it was.
    """
    check_arguments(problem, source)
    check_type("`values`", values, Iterable, "a list of numbers")
    is_level = isinstance(parameter, Chance)
    if is_level and not any(parameter is item for item in problem.relax):
        raise ModelError("The Chance to sweep must be the very object that is in the problem's `relax`.")
    is_param = getattr(getattr(parameter, "ctype", None), "__name__", type(parameter).__name__) in (
        "Param",
        "Parameter",
    )
    if not is_level and not (language_of(parameter) == problem.language and is_param and hasattr(parameter, "value")):
        raise ModelError("sweep takes one mutable Param (or one entry of it), a cvxpy.Parameter, or a bp.Chance.")
    if not is_level and problem.language == "pyomo" and not parameter.parent_component().mutable:
        raise ModelError(
            f"The Param {parameter.name!r} is not mutable, so a sweep would change nothing. Declare mutable=True."
        )
    rows, before = {}, None if is_level else parameter.value
    try:
        for value in values:
            varied = copy(problem)
            if is_level:
                varied.relax = [Chance(c.constraint, value, c.joint) if c is parameter else c for c in problem.relax]
            else:
                _set(parameter, value)
            rows[value] = _frontier_row(varied, source, options)
    finally:
        if not is_level:
            parameter.value = before
    name = "level" if is_level else parameter.name() if callable(parameter.name) else parameter.name
    return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name=name))


def _set(parameter: Any, value: float) -> None:
    try:
        parameter.value = value
    except (ValueError, TypeError) as error:
        raise ModelError(f"The swept parameter cannot take {value!r}: {error}") from None


def _frontier_row(problem: Problem, source: Source, options: dict[str, Any]) -> dict[str, Any]:
    try:
        result = decide(problem, source, **options)
    except InfeasibleError:
        return {"value": np.nan, "stderr": np.nan, "status": "infeasible"}
    if isinstance(source, Posterior):  # the same count from here on gives the same scenarios
        options["n_scenarios"] = len(result.scenarios)
    row = {"value": result.value, "stderr": result.stderr, "status": result.status, **result.constraints["achieved"]}
    for name, values in result.decision.items():
        flat: Array = np.ravel(values)
        row.update(zip(entry_names(name, np.shape(values), tuple(getattr(values, "axes", ()))), flat))
    return row
