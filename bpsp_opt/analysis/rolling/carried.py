"""The world of a user's own program: each period sets some parameters from the last one's variables."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.analysis.rolling.loop import Met, World
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Effort
from bpsp_opt.errors import DataError, InfeasibleError, ModelError, listing
from bpsp_opt.methods.job import TOL
from bpsp_opt.methods.over_time.job import PolicyJob
from bpsp_opt.methods.result import Result
from bpsp_opt.periods import diagnosis
from bpsp_opt.periods.stages import periods_of
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.reading import Variable
from bpsp_opt.program.tiling import Tiling
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import to_floats

DIGITS = 9  # of a carried value, so that a solver's -1e-12 is no negative stock
OTHER_FUTURE = 0.37  # how much higher a second forecast is, under which the carried values must be the same


class Carried(World):
    """A state is one array of values for each pair in `carry`."""

    baselines, memory = ("point forecast",), 1

    def __init__(self, problem: Problem, carry: Any, sold: Any) -> None:
        if not isinstance(carry, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in carry):
            raise ModelError(
                "With `time`, `carry` must say what each period leaves to the next, as a list of pairs: "
                "[(m.opening, m.stock[1])]. If nothing carries over, pass carry=[]."
            )
        if sold is True:
            raise ModelError("`sold` must be an expression of the first period's sales, by series.")
        self.problem, self.dialect = problem, import_module(f"bpsp_opt.program.{problem.language}.carrying")
        self.pairs = [self.dialect.Pair(problem, *pair) for pair in carry]
        self.sold, self.hides_lost_sales = sold, sold is not False
        self.start = [pair.current() for pair in self.pairs]
        reading = problem.read()
        self.periods, self.sign = len(reading.timing(problem.time).labels), reading.sign

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        with self.dialect.values_kept(self.problem.program):
            yield

    def problem_in(self, state: list[Floats]) -> Problem:
        for pair, values in zip(self.pairs, state):
            pair.set(values)
        return self.problem

    def shown(self, state: list[Floats]) -> dict[str, Any]:
        self.problem_in(state)
        return dict(pair.whole() for pair in self.pairs)

    def meet(self, state: list[Floats], decision: Any, demand: pd.Series, path: Callable[[float], Scenarios]) -> Met:
        happened, problem = path(0.0), self.problem_in(state)
        job = decision.job if isinstance(decision, Result) else PolicyJob(problem, happened, None, TOL, 0)
        assert isinstance(job, PolicyJob)
        given = job.given if isinstance(decision, Result) else _given(job, decision)
        features = job.sample(happened).features
        z = _first_period(job, given, features)
        carried = self._carried(job, z, features)
        sold = self._sold(demand) if self.hides_lost_sales else None
        self._refuse_later_periods(job, z, carried, job.sample(path(OTHER_FUTURE)).features)
        now = np.where(job.stages.columns == 0, z, np.nan)[: job.reading.form.decisions]
        value = job.sign * _first_cost(job, z, features)
        is_out = None if sold is None else sold < demand[sold.index] - 10.0**-DIGITS
        return Met(carried, job.reading.decision(job.program.to_users(now)), value, sold, is_out)

    def _carried(self, job: PolicyJob, z: Floats, features: Floats) -> list[Floats]:
        whole = job.relaxed.subtotals.restored(job.program.to_users(np.nan_to_num(z)), features[:, 0])
        is_later = (job.stages.columns > 0) & (np.arange(len(z)) < job.reading.form.decisions)
        job.reading.store(np.where(is_later | np.isnan(z), np.nan, whole), features[:, 0])
        return [np.round(pair.following(), DIGITS) + 0.0 for pair in self.pairs]

    def _refuse_later_periods(self, job: PolicyJob, z: Floats, carried: list[Floats], other: Floats) -> None:
        """The same decisions under an `other` future must leave the same state."""
        is_decision = (np.arange(len(z)) < job.reading.form.decisions) & ~job.stages.form.integer
        try:
            moves = _first_period(job, np.where(is_decision | (job.stages.columns <= 1), z, np.nan), other)
        except InfeasibleError:
            return
        again = self._carried(job, np.where(np.isnan(moves), z, moves), other)
        for pair, first, second in zip(self.pairs, carried, again):
            if not np.allclose(first, second, rtol=1e-6, atol=1e-6):
                raise ModelError(
                    f"In `carry`, the expression for {pair.name} depends on later periods. Write it with the first "
                    "period's variables only."
                )

    def _sold(self, demand: pd.Series) -> pd.Series:
        sold = self.dialect.values_of(self.sold)
        if np.size(sold) != len(demand):
            raise DataError(f"`sold` has {np.size(sold)} entries, and the history {len(demand)} series. Give one each.")
        is_labelled = isinstance(sold, pd.Series) and demand.index.isin(sold.index).all()
        return pd.Series(np.round(np.ravel(sold[demand.index] if is_labelled else sold), DIGITS), demand.index)


def _given(job: PolicyJob, decision: Any) -> Floats:
    """The scaled columns that a user's rule fixes. It may leave out variables that follow, such as set-ups."""
    variables = {variable.name: variable for variable in job.reading.variables}
    if not (isinstance(decision, Mapping) and set(decision) <= set(variables)):
        if isinstance(decision, Mapping) and set(decision) & set(variables):
            raise DataError(f"A policy gave {listing(decision)}, and the variables are {listing(variables)}.")
        decision = {next(iter(variables)): decision}
    given = np.full(len(job.given), np.nan)
    for name, values in decision.items():
        variable = variables[name]
        is_now = job.stages.columns[variable.columns] == 0
        given[variable.columns[is_now]] = _now(variable, is_now, values)
    return job.program.to_scaled(given)


def _now(variable: Variable, is_now: Any, values: Any) -> Floats:
    """From this period's values, or from the whole variable's."""
    index, count = variable.index, int(np.sum(is_now))
    values = pd.Series(values) if isinstance(values, Mapping) else values
    if isinstance(values, pd.Series) and index is not None:
        own = index[is_now]
        if values.index.nlevels < own.nlevels:  # by series alone
            levels = (k for k in range(own.nlevels) if own.unique(k).size == 1 < index.unique(k).size)
            own = own.droplevel(next(levels, 0))
        if count > 1 or len(values) > 1:
            return Variable(variable.name, np.arange(count), own).in_order(values)
    numbers = to_floats(values, f"A policy's {variable.name!r}")
    numbers = numbers[is_now] if numbers.shape == variable.shape else numbers.ravel()
    return Variable(variable.name, np.arange(count)).in_order(numbers)


def _first_period(job: PolicyJob, given: Floats, features: Floats) -> Floats:
    """The scaled columns, once the first outcome is known. Without a policy, recourse plans on the point forecast."""
    stages = job.stages
    if job.policy is not None and not np.isnan((z := job.run(features)[:, 0])[stages.columns <= 1]).any():
        return z
    form, is_given = stages.form, ~np.isnan(given)
    instance = Tiling.of_recourse(replace(form, decisions=0), features).weighted(np.ones(1))
    whole = np.where(is_given, given, instance.rounded(np.zeros(len(given))))
    if np.allclose(instance.rounded(whole), whole, rtol=1e-9, atol=1e-6):
        instance = replace(instance, integer=form.integer & (stages.columns <= 1)).fixing(is_given, given)
        backend, effort = job.program.backend, Effort(proves=False)
        # What may go wrong in later periods is no reason to stop now.
        for last in (stages.count, 1):
            columns = stages.columns <= last
            if (answer := backend.solve(instance.part(stages.rows <= last, columns, 0 * whole), effort)).z is not None:
                z = np.full(len(given), np.nan)
                z[columns] = answer.z
                return z
        raise diagnosis.of_path(stages, features[:, 0], "after what was decided and what then happened", given)
    wrong = form.column_names[int(np.argmax(np.abs(instance.rounded(whole) - whole)))]
    raise InfeasibleError(f"The decision puts {wrong} outside its bounds, or it is not whole.")


def _first_cost(job: PolicyJob, z: Floats, features: Floats) -> float:
    """What belongs to no period, such as a constant, is spread evenly over them all."""
    stages, form = job.stages, job.stages.form
    periods, share = periods_of(stages, job.timing), 1 / len(stages.labels)
    costs = form.cost.at(features)[:, 0] * np.nan_to_num(z)
    offset = share * form.offset.base[0] + (form.offset.slopes @ (features[:, 0] * (stages.features == 1)))[0]
    return float(costs[periods == 1].sum() + share * costs[periods == 0].sum() + offset)
