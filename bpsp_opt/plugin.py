"""Importing this registers "bpsp.nvb", "bpsp.lcvb" and "bpsp.bayes" with Pyomo and CVXPY.

Each takes `source=`, the arguments of `Problem` and of `solve`, and those that its host gives any solver. As the
hosts expect, an infeasible or unbounded program is a status and not an error.
"""

import time
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from inspect import signature
from typing import Any, Self

import cvxpy as cp
import numpy as np
import pyomo.environ as pyo
from cvxpy.problems.problem import SolverStats
from cvxpy.reductions.solution import Solution as CvxpySolution
from pyomo.common.collections import Bunch
from pyomo.core.base.suffix import active_import_suffix_generator
from pyomo.core.expr.symbol_map import SymbolMap
from pyomo.opt import Solution, SolutionStatus, SolverResults, SolverStatus, TerminationCondition

from bpsp_opt.clock import OutOfTime
from bpsp_opt.errors import InfeasibleError, ModelError, UnboundedError, listing
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.solve import decide, solve
from bpsp_opt.program.problem import Problem
from bpsp_opt.scenarios import Scenarios

# Each status or error of ours, as Pyomo's termination condition and solver status.
ENDINGS: dict[Any, tuple[Any, Any]] = {
    "optimal": (TerminationCondition.optimal, SolverStatus.ok),
    "local": (TerminationCondition.locallyOptimal, SolverStatus.ok),
    "unproven": (TerminationCondition.feasible, SolverStatus.ok),
    "time_limit": (TerminationCondition.maxTimeLimit, SolverStatus.aborted),
    "target_missed": (TerminationCondition.other, SolverStatus.warning),
    InfeasibleError: (TerminationCondition.infeasible, SolverStatus.warning),
    UnboundedError: (TerminationCondition.unbounded, SolverStatus.warning),
    OutOfTime: (TerminationCondition.maxTimeLimit, SolverStatus.aborted),
}
CVXPY_STATUSES: dict[Any, str] = {
    "optimal": cp.OPTIMAL,
    "local": cp.OPTIMAL,  # as for CVXPY's own nonconvex solvers
    "unproven": cp.OPTIMAL_INACCURATE,
    "time_limit": cp.USER_LIMIT,
    "target_missed": cp.OPTIMAL_INACCURATE,
    InfeasibleError: cp.INFEASIBLE,
    UnboundedError: cp.UNBOUNDED,
}
# Arguments that the hosts give any solver, and that have nothing to act on here: there are no files, and no cache.
IDLE_IN_PYOMO = ("keepfiles", "symbolic_solver_labels", "warmstart", "report_timing", "logfile", "solnfile")
IDLE_IN_CVXPY = ("warm_start", "ignore_dpp", "enforce_dpp", "canon_backend", "bibtex")
PYOMO_NAMES = {"timelimit": "time_limit", "mipgap": "tol"}
FOR_PROBLEM = set(signature(Problem).parameters) - {"program"}
FOR_SOLVE = set(signature(solve).parameters) - {"problem", "method"}


def _decide(method: str, program: Any, arguments: dict[str, Any]) -> Result:
    """Without writing to the program."""
    if unknown := set(arguments) - FOR_PROBLEM - FOR_SOLVE:
        raise ModelError(f"bpsp.{method} does not take {listing(unknown)}. It takes {sorted(FOR_PROBLEM | FOR_SOLVE)}.")
    if missing := {"source", "decide", "uncertain"} - set(arguments):
        raise ModelError(f"bpsp.{method} needs the arguments {listing(sorted(missing))}.")
    problem = Problem(program, **{key: value for key, value in arguments.items() if key in FOR_PROBLEM})
    method = "auto" if isinstance(arguments["source"], Scenarios) else method  # on which every method agrees
    return decide(problem, method=method, **{key: value for key, value in arguments.items() if key in FOR_SOLVE})


def _ending(result: Result) -> str:
    """Our "local" is a local optimum only where nothing could bound it. Otherwise a search has left a gap."""
    return "unproven" if result.status == "local" and not np.isnan(result.gap) else result.status


def _duals(result: Result) -> dict[Any, Any]:
    with suppress(ModelError):
        return result.duals
    return {}


class _PyomoSolver:
    """Arguments may go to `SolverFactory`, into `.options`, or to `solve`. `.result` is the last result."""

    def __init__(self, method: str, options: dict[str, Any] | None = None, **more: Any) -> None:
        self.name, self.method, self.options = f"bpsp.{method}", method, Bunch()
        self.set_options({**(options or {}), **more})
        self.result: Result | None = None

    def available(self, exception_flag: bool = False) -> bool:
        return True

    def license_is_valid(self) -> bool:
        return True

    def warm_start_capable(self) -> bool:
        return False

    def version(self) -> tuple[int, ...]:
        return tuple(int(part) for part in version("bpsp_opt").split(".") if part.isdigit())

    def set_options(self, options: dict[str, Any]) -> None:
        for key, value in options.items():
            self.options[key] = value

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        pass

    def solve(
        self,
        model: Any,
        tee: bool = False,
        load_solutions: bool = True,
        options: dict[str, Any] | None = None,
        solver_options: dict[str, Any] | None = None,
        suffixes: list[str] | None = None,
        **arguments: Any,
    ) -> Any:
        merged = {
            PYOMO_NAMES.get(key, key): value
            for given in (self.options, options or {}, solver_options or {}, arguments)
            for key, value in given.items()
            if key not in IDLE_IN_PYOMO and not (key in PYOMO_NAMES and value is None)
        }
        results, began, self.result = SolverResults(), time.monotonic(), None
        results.solver.name = self.name
        ending: Any
        try:
            self.result = result = _decide(self.method, model, merged)
        except (InfeasibleError, UnboundedError, OutOfTime) as error:
            ending, results.solver.message = type(error), str(error)
        else:
            ending = _ending(result)
            _report(results, model, result, load_solutions)
        if tee:
            print(self.result or results.solver.message)
        results.solver.termination_condition, results.solver.status = ENDINGS[ending]
        results.solver.wallclock_time = time.monotonic() - began
        results.__dict__["result"] = self.result  # SolverResults turns other attributes into report sections
        return results


def _report(results: Any, model: Any, result: Result, loads: bool) -> None:
    """Fill in the bounds, and put the decision and its duals into the model or else into the results."""
    reading, problem = result.job.reading, results.problem
    problem.name, problem.sense = model.name, pyo.minimize if reading.sign > 0 else pyo.maximize
    bound = result.bound
    if result.posterior is not None and np.isfinite(result.gap):
        # The value is from fresh scenarios, so the bound is put the sample's gap away from it.
        bound = result.value - reading.sign * result.gap * abs(result.value)
    bound = -reading.sign * np.inf if np.isnan(bound) else bound
    problem.lower_bound, problem.upper_bound = sorted([result.value, bound])
    duals = []
    for name, values in _duals(result).items():
        constraint = model.model().find_component(name)
        duals += [
            (constraint[key], dual) for key, dual in (values.items() if constraint.is_indexed() else [(None, values)])
        ]
    if loads:
        reading.store(result.x)
        for name, suffix in active_import_suffix_generator(model):
            suffix.clear_all_values()  # they are an earlier solve's
            suffix.update(duals if name == "dual" else ())
        return
    solution, symbols = Solution(), SymbolMap(lambda component: component.name)
    solution.status = SolutionStatus.optimal if result.status == "optimal" else SolutionStatus.feasible
    for variable, value in zip(reading.columns, (result.x + 0.0).tolist()):  # type: ignore[attr-defined]
        solution.variable[symbols.getSymbol(variable)] = {"Value": value}
    for constraint, dual in duals:
        solution.constraint[symbols.getSymbol(constraint)] = {"Dual": dual}
    results.solution.insert(solution)
    results.__dict__["_smap"] = symbols  # where model.solutions.load_from looks for it


def _solve_cvxpy(method: str, problem: Any, verbose: bool = False, **arguments: Any) -> float:
    if modes := [mode for mode in ("gp", "qcp", "nlp", "requires_grad") if arguments.pop(mode, False)]:
        raise ModelError(f"bpsp.{method} solves DCP problems, without gradients. Leave out {listing(modes)}.")
    arguments = {key: value for key, value in arguments.items() if key not in IDLE_IN_CVXPY}
    if arguments.get("solver") is not None and not isinstance(arguments["solver"], tuple):
        # As in CVXPY, any other keyword is an option of the named solver.
        options = {key: arguments.pop(key) for key in set(arguments) - FOR_PROBLEM - FOR_SOLVE}
        arguments["solver"] = (arguments["solver"], options) if options else arguments["solver"]
    began, sign = time.monotonic(), 1 if isinstance(problem.objective, cp.Minimize) else -1
    report: Result | str
    try:
        report = problem.result = result = _decide(method, problem, arguments)
    except (InfeasibleError, UnboundedError) as error:
        problem.result, report, status, duals = None, str(error), CVXPY_STATUSES[type(error)], {}
        value = sign * np.inf if status == cp.INFEASIBLE else -sign * np.inf
        for variable in problem.variables():
            variable.save_value(None)
    else:
        status, value, duals = CVXPY_STATUSES[_ending(result)], result.value, _duals(result)
        result.job.reading.store(result.x)
    for constraint in problem.constraints:
        for variable in constraint.dual_variables:
            variable.save_value(None)
        if constraint in duals:
            constraint.save_dual_value(duals[constraint])
    if verbose:
        print(report)
    # CVXPY has no public way to set these, short of unpacking values for the recourse as well.
    problem._status, problem._value = status, value
    values = {variable.id: variable.value for variable in problem.variables() if variable.value is not None}
    problem._solution = CvxpySolution(status, value, values, {own.id: dual for own, dual in duals.items()}, {})
    problem._solver_stats = SolverStats(f"bpsp.{method}", time.monotonic() - began, extra_stats=report)
    return value


for _method in ("nvb", "lcvb", "bayes"):
    pyo.SolverFactory.register(f"bpsp.{_method}", doc=f"bpsp_opt's {_method} decision")(partial(_PyomoSolver, _method))
    cp.Problem.register_solve(f"bpsp.{_method}", partial(_solve_cvxpy, _method))
