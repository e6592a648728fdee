"""`backtest`: what each way of deciding would have cost on history, origin by origin."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from inspect import signature
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import clock
from bpsp_opt.analysis import baselines as usual
from bpsp_opt.analysis.tasks import run_all
from bpsp_opt.arrays import quietly
from bpsp_opt.dates import dated
from bpsp_opt.errors import DataError, ModelError, check_type, listing, whole_number
from bpsp_opt.history import History
from bpsp_opt.inference.fit import fit
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.job import Job
from bpsp_opt.methods.solve import Method, decide
from bpsp_opt.model.model import Model
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.samples import Average
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.templates.demand import demand_model

OUR_SHARE = 0.6  # of an origin's time: the baselines have nothing to fit
OURS = "model"
TOTALS = ("demand", "demand_by_period", "demand_by_series")
Forecaster = Callable[[pd.DataFrame], Model | Posterior | Scenarios]


@dataclass(repr=False)
class Backtest:
    """`values` has the objective by origin and policy, and `failures` the message of each origin that raised."""

    values: pd.DataFrame
    service: pd.DataFrame  # the share of chance constraints met, by origin and policy
    decisions: dict[Any, dict[str, Any]]
    failures: dict[Any, str]
    sign: float
    overlap: int

    @property
    @quietly
    def table(self) -> pd.DataFrame:
        """`saving` is how much better the model did than each policy, per origin, with a paired error."""
        savings = self.sign * self.values.sub(self.values[OURS], axis=0)
        table = pd.DataFrame(
            {"value": self.values.mean(), "saving": savings.mean(), "stderr": paired_stderr(savings, self.overlap)}
        )
        table["saving_percent"] = 100 * table["saving"] / table["value"].abs()
        table["stderr_percent"] = 100 * table["stderr"] / table["value"].abs()
        table["infeasible_share"] = np.isinf(self.values).mean()
        return table.assign(service=self.service.mean()) if self.service.notna().any(axis=None) else table

    def __repr__(self) -> str:
        failed = f"; {len(self.failures)} more failed: see .failures" if self.failures else ""
        return f"Backtest over {len(self.values)} origins{failed}\n{self.table.to_string(float_format='{:.4g}'.format)}"


def paired_stderr(savings: pd.DataFrame, overlap: int = 0) -> pd.Series:
    """By Newey and West, since neighbouring origins share history and perhaps outcomes."""
    count, centred = len(savings), savings - savings.mean()
    lags = min(count - 1, max(overlap, int(count ** (1 / 3)) - 1))
    variance = (centred**2).sum(skipna=False)
    for lag in range(1, lags + 1):
        variance += 2 * (1 - lag / (lags + 1)) * (centred * centred.shift(lag)).sum()
    return np.sqrt(variance / (count * (count - 1)))


@dataclass(frozen=True)
class _Plan:
    problem: Problem
    model: Forecaster
    baselines: Mapping[str, usual.Baseline]
    actual: Callable[[pd.DataFrame], Mapping[str, Any]]
    horizon: int
    season: int
    options: dict[str, Any]

    def _scenarios(self, paths: np.ndarray, like: pd.DataFrame) -> Scenarios:
        """From paths x periods x series."""
        if self.actual is _totals:
            periods, series = range(1, self.horizon + 1), like.columns
            values = zip(TOTALS, (paths.sum(axis=1), paths, paths.swapaxes(1, 2)))
            return Scenarios(dict(values), labels=dict(zip(TOTALS, (series, (periods, series), (series, periods)))))
        each = [self.actual(pd.DataFrame(path, like.index, like.columns)) for path in paths]
        labels = {name: tuple(value.axes) for name, value in each[0].items() if hasattr(value, "axes")}
        return Scenarios({name: np.array([one[name] for one in each]) for name in each[0]}, labels=labels)

    def _source(self, past: pd.DataFrame) -> Posterior | Scenarios:
        made = self.model(past)
        check_type("What `model` returns", made, Model | Posterior | Scenarios, "a Model, a Posterior or Scenarios")
        return fit(made) if isinstance(made, Model) else made

    def __call__(self, task: tuple[pd.DataFrame, pd.DataFrame]) -> dict[str, tuple[Any, ...]]:
        past, future = task
        with clock.share(OUR_SHARE if self.baselines else 1):
            results = {OURS: decide(self.problem, self._source(past), **self.options)}
        for name, baseline in self.baselines.items():
            paths = baseline(past.to_numpy(), self.horizon, self.season)
            scenarios = self._scenarios(paths, future)
            scenarios.is_rough = True
            with clock.portion(len(self.baselines) + 1 - len(results)):
                results[name] = decide(self.problem, scenarios, solver=self.options.get("solver"))
        happened = self._scenarios(np.nan_to_num(future.to_numpy())[None], future)
        job = Job(self.problem, happened)
        average, found = Average(job.sample(happened), np.ones(1)), {}
        for name, result in results.items():
            shares = job.service.shares(result.x, average)[0] if job.relaxed.events else [np.nan]
            found[name] = (job.sign * job.program.losses(result.x, average.sample)[0], np.mean(shares), result.decision)
        return found


def _totals(future: pd.DataFrame) -> Mapping[str, Any]:
    return dict(zip(TOTALS, (future.sum(), future, future.T)))


def backtest(
    problem: Problem,
    history: pd.DataFrame,
    origins: int | Sequence[Any] = 20,
    window: int | None = None,
    horizon: int = 1,
    model: Forecaster | None = None,
    features: Mapping[str, Any] | None = None,
    stockouts: pd.DataFrame | None = None,
    baselines: Sequence[str] | Mapping[str, usual.Baseline] = tuple(usual.BASELINES),
    actual: Callable[[pd.DataFrame], Mapping[str, Any]] = _totals,
    method: Method = "auto",
    executor: Executor | None = None,
    prices: pd.DataFrame | None = None,
    attributes: pd.DataFrame | None = None,
    **options: Any,
) -> Backtest:
    """At each origin: fit on the `window` periods before it, decide, and pay for what then happened.

    `origins` are the first dates to be planned for, or how many of the latest to take, `horizon` apart.
    `model` turns a past into a Model, a Posterior or Scenarios, so any forecaster can be judged. By default it is
    `demand_model` with these `features`, `stockouts`, `prices` and `attributes`.
    `actual` turns the horizon's rows into the uncertain values. Other `options` go to `solve`, but a
    `time_limit` is for all the origins together.
    """
    kept, horizon = History(history), whole_number("horizon", horizon)
    table, season = kept.table, kept.season
    if kept.is_daily:  # as the model's horizon does, skip the weekdays that are always closed
        table, season = table[table.index.day_of_week.isin(kept.open_weekdays)], len(kept.open_weekdays)
    check_type("The first argument", problem, Problem, "a bp.Problem")
    check_type("`baselines`", baselines, list | tuple | Mapping, "a list of names, or a dict of functions")
    if unknown := set(options) - set(signature(decide).parameters):
        raise ModelError(f"backtest does not take {listing(unknown)}. Its other options are those of bp.solve.")
    if not isinstance(baselines, Mapping):
        if unknown := set(baselines) - set(usual.BASELINES):
            raise ModelError(f"The baselines {listing(unknown)} are unknown. Use {list(usual.BASELINES)}.")
        baselines = {name: usual.BASELINES[name] for name in baselines}
    if actual is _totals and (unknown := set(problem.uncertain) - set(TOTALS)):
        raise ModelError(f"History gives no {listing(unknown)}. Pass actual=, from the horizon's rows to those values.")
    starts = _starts(kept, table, origins, horizon)
    reach = len(table) if window is None else whole_number("window", window)
    tasks = [(table.iloc[max(0, start - reach) : start], table.iloc[start : start + horizon]) for start in starts]
    known: dict[str, Any] = {"features": features, "stockouts": stockouts, "prices": prices, "attributes": attributes}
    model = model or partial(demand_model, horizon=horizon, **known)
    with clock.limit(options.pop("time_limit", None)):
        plan = _Plan(problem, model, baselines, actual, horizon, season, {"method": method, **options})
        answers = dict(zip(table.index[starts], run_all(plan, tasks, executor, "Origins")))
    done = {origin: found for origin, found in answers.items() if not isinstance(found, Exception)}
    values, service, decisions = (
        {origin: {n: each[k] for n, each in found.items()} for origin, found in done.items()} for k in range(3)
    )
    failures = {origin: str(error) for origin, error in answers.items() if origin not in done}
    overlap = int(np.ceil(horizon / np.diff(starts).min(initial=horizon))) - 1
    frames = (pd.DataFrame.from_dict(rows, orient="index").rename_axis("origin") for rows in (values, service))
    return Backtest(next(frames), next(frames), decisions, failures, problem.read().sign, overlap)


def _starts(kept: History, table: pd.DataFrame, origins: Any, horizon: int) -> np.ndarray:
    """Positions of the origins. One whose horizon is wholly closed has nothing to judge."""
    is_open = table.notna().any(axis=1).to_numpy()
    if isinstance(origins, Number | None):
        count = whole_number("origins", origins)
        latest = [s for s in range(len(table) - horizon, 1, -horizon) if is_open[s : s + horizon].any()]
        if len(latest) < count:
            raise DataError(f"The history has room for {len(latest)} origins, not {count}. Ask for fewer.")
        return np.array(latest[:count][::-1])
    given = pd.Index(origins if pd.api.types.is_list_like(origins) else [origins])
    starts = table.index.get_indexer(kept.snapped(dated(given, "`origins`")))
    wrong = (starts < 2) | (starts > len(table) - horizon)
    open_starts = [start for start in np.unique(starts) if is_open[start : start + horizon].any()]
    if wrong.any() or not open_starts:
        raise DataError(
            f"The origins {listing(given[wrong] if wrong.any() else given)} must be open periods of the history, "
            "with two periods before them and the horizon after."
        )
    return np.array(open_starts)
