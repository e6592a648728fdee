"""Sample averages handed back as native objects, for workflows that the user already has."""

from collections.abc import Mapping
from dataclasses import replace
from importlib import import_module
from typing import Any

from bpsp_opt.errors import ModelError
from bpsp_opt.methods.job import Job, check_arguments, refuse_time
from bpsp_opt.program.form import Name
from bpsp_opt.program.problem import Problem, as_list, checked_uncertain, language_of
from bpsp_opt.program.samples import Measure
from bpsp_opt.program.structure import Structure
from bpsp_opt.reformulate.averages import extensive_forms
from bpsp_opt.reformulate.risk_rows import with_risk
from bpsp_opt.scenarios import Scenarios


def _check_scenarios(call: str, scenarios: Any) -> None:
    if not isinstance(scenarios, Scenarios):
        raise ModelError(f"bp.{call} takes Scenarios, not a {type(scenarios).__name__}. Use posterior.scenarios(n).")


def expectation(expr: Any, scenarios: Scenarios, decide: Any, uncertain: Mapping[str, Any]) -> Any:
    """The sample average of a Pyomo or CVXPY expression, as an expression in the `decide` variables."""
    _check_scenarios("expectation", scenarios)
    if (language := language_of(expr)) is None:
        raise ModelError(f"bp.expectation takes a Pyomo or CVXPY expression, not a {type(expr).__name__}.")
    module = import_module(f"bpsp_opt.program.{language}.expectation")
    return module.expectation(expr, scenarios, as_list(decide), checked_uncertain(uncertain))


def extensive_form(problem: Problem, scenarios: Scenarios) -> Any:
    """The whole sample-average program, as a new `ConcreteModel` or `cvxpy.Problem`.

    In Pyomo, components keep their names, and recourse gains the scenario's number as its first index.
    In CVXPY, the decision is the user's own variables.
    """
    _check_scenarios("extensive_form", scenarios)
    check_arguments(problem, scenarios)
    job = Job(problem, scenarios, as_written=True)
    batch = job.batch(scenarios)
    if job.relaxed:
        job.decide(batch)  # finds the rows that stand in for the relaxed ones
    form, average = job.limits.program.original, batch.average
    coupling = job.limits.coupling and replace(job.limits.coupling, average=average)
    tiling, [instance] = extensive_forms(Structure(form), [average], coupling)
    if job.risk is not None:
        cones = ("linear",) if problem.language == "pyomo" else ("linear", "exponential")
        if len(form.quadratic) or job.risk.cone not in cones:
            raise ModelError(f"{job.risk} of this objective has no extensive form in {problem.language}. Use bp.solve.")
        instance = with_risk(instance, tiling, Measure(job.risk, average, batch.groups))
    columns, rows = tiling.columns.names(form.column_names), tiling.rows.names(form.row_names)
    columns += [Name("risk", j) for j in range(len(instance.cost) - len(columns))]
    rows += [Name("across_scenarios", i) for i in range(len(instance.rhs) - len(rows))]
    return job.reading.native(instance, columns, rows)


def scenario_creator(problem: Problem, scenarios: Scenarios) -> Any:
    """A scenario creator for mpi-sppy. Its `.names` are the scenario names to pass beside it."""
    _check_scenarios("scenario_creator", scenarios)
    check_arguments(problem, scenarios)
    refuse_time(problem)
    if problem.relax or problem.risk:
        raise ModelError(
            "`relax` and `risk` tie scenarios together, which mpi-sppy's scenarios cannot be. Use bp.solve."
        )
    if problem.language != "pyomo":
        raise ModelError("mpi-sppy takes Pyomo models only. For CVXPY, use bp.solve or bp.extensive_form.")
    creator = import_module("bpsp_opt.program.pyomo.creator").ScenarioCreator
    return creator(problem.program, problem.read_for(scenarios), scenarios)
