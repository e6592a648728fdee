"""Pyomo's three kinds of solver object, behind one call: the usual one, `contrib.solver`'s and APPSI's."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from pyomo.contrib.appsi import base as appsi
from pyomo.contrib.solver.common.base import LegacySolverWrapper, SolverBase
from pyomo.contrib.solver.common.results import legacy_termination_condition_map
from pyomo.opt import TerminationCondition as Ended

WITH_A_POINT = (
    *(Ended.optimal, Ended.globallyOptimal, Ended.locallyOptimal, Ended.feasible),
    *(Ended.maxIterations, Ended.maxEvaluations, Ended.maxTimeLimit),
)


class Reply(NamedTuple):
    """`has_point` says whether values, and any duals, were loaded into the model."""

    ended: Any
    has_point: bool
    bound: Any
    message: str = ""


def call(solver: Any, name: str, model: Any, seconds: float | None) -> Reply:
    """Solve within that time, and leave the solver's own settings as they were."""
    with _settings_kept(solver):
        if isinstance(solver, SolverBase) and not isinstance(solver, LegacySolverWrapper):
            return _current(solver, model, seconds)
        if isinstance(solver, appsi.Solver) and not isinstance(solver, appsi.LegacySolverInterface):
            return _appsi(solver, model, seconds)
        try:
            return _usual(solver, name, model, seconds)
        except NotImplementedError:  # how a solver that has no duals answers a request for them
            if model.component("dual") is None:
                raise
            model.del_component("dual")
            return _usual(solver, name, model, seconds)


@contextmanager
def _settings_kept(solver: Any) -> Iterator[None]:
    options, config = getattr(solver, "options", {}), getattr(solver, "config", None)
    before = set(options)
    keys = ("time_limit", "load_solution", "load_solutions", "raise_exception_on_nonoptimal_result")
    settings = {key: getattr(config, key) for key in keys if hasattr(config, key)}
    try:
        yield
    finally:
        for key in set(options) - before:
            del options[key]
        for key, value in settings.items():
            setattr(config, key, value)


def _within_own_limit(solver: Any, seconds: float | None) -> float | None:
    own = getattr(getattr(solver, "config", None), "time_limit", None)
    return min((limit for limit in (seconds, own) if limit is not None), default=None)


def _usual(solver: Any, name: str, model: Any, seconds: float | None) -> Reply:
    limit: dict[str, Any] = {} if seconds is None else {"timelimit": _within_own_limit(solver, seconds)}
    if limit and "ipopt" in name:
        limit = {"options": {"max_cpu_time": seconds, "max_wall_time": seconds}}
    if hasattr(solver, "set_instance") and hasattr(solver, "has_instance"):  # a persistent interface
        solver.set_instance(model)
    results = solver.solve(model, load_solutions=False, **limit)
    ended = results.solver.termination_condition
    if has_point := ended in WITH_A_POINT and len(results.solution) > 0:
        model.solutions.load_from(results)
    return Reply(ended, has_point, results.problem.lower_bound, str(results.solver.message))


def _current(solver: Any, model: Any, seconds: float | None) -> Reply:
    limit = _within_own_limit(solver, seconds)
    results = solver.solve(model, load_solutions=False, raise_exception_on_nonoptimal_result=False, time_limit=limit)
    ended = legacy_termination_condition_map[results.termination_condition]
    return Reply(ended, _loaded(results, ended, results.incumbent_objective, model), results.objective_bound)


def _appsi(solver: Any, model: Any, seconds: float | None) -> Reply:
    solver.config.load_solution, solver.config.time_limit = False, _within_own_limit(solver, seconds)
    results = solver.solve(model)
    ended = appsi.legacy_termination_condition_map[results.termination_condition]
    return Reply(ended, _loaded(results, ended, results.best_feasible_objective, model), results.best_objective_bound)


def _loaded(results: Any, ended: Any, value: float | None, model: Any) -> bool:
    if ended not in WITH_A_POINT or value is None:
        return False
    results.solution_loader.load_vars()
    if ended == Ended.optimal and model.component("dual") is not None:
        with suppress(NotImplementedError):
            model.dual.update(results.solution_loader.get_duals())
    return True
