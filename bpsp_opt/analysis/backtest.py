"""`backtest`: what each way of deciding would have cost on history, origin by origin."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from inspect import signature
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import clock
from bpsp_opt.analysis import baselines as usual
from bpsp_opt.analysis.forecasts import TOTALS, Forecaster, Forecasts
from bpsp_opt.analysis.record import OURS, Backtest
from bpsp_opt.analysis.rolling import Rolling, world_of
from bpsp_opt.analysis.tasks import run_all
from bpsp_opt.dates import dated
from bpsp_opt.errors import DataError, ModelError, check_type, listing, whole_number
from bpsp_opt.history import History
from bpsp_opt.methods.job import Job
from bpsp_opt.methods.solve import Method, decide
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.samples import Average

OUR_SHARE = 0.6  # of an origin's time: the baselines have nothing to fit


@dataclass(frozen=True)
class _Plan:
    problem: Problem
    forecasts: Forecasts
    options: dict[str, Any]

    def __call__(self, task: tuple[pd.DataFrame, pd.DataFrame]) -> dict[str, tuple[Any, ...]]:
        (past, future), forecasts = task, self.forecasts
        with clock.share(OUR_SHARE if forecasts.baselines else 1):
            results = {OURS: decide(self.problem, forecasts.ours(past), **self.options)}
        for name in forecasts.baselines:
            scenarios = forecasts.baseline(name, past, future)
            with clock.portion(len(forecasts.baselines) + 1 - len(results)):
                results[name] = decide(self.problem, scenarios, solver=self.options.get("solver"))
        happened = forecasts.scenarios(np.nan_to_num(future.to_numpy())[None], future)
        job = Job(self.problem, happened)
        average, found = Average(job.sample(happened), np.ones(1)), {}
        for name, result in results.items():
            shares = job.service.shares(result.x, average)[0] if job.relaxed.events else [np.nan]
            found[name] = (job.sign * job.program.losses(result.x, average.sample)[0], np.mean(shares), result.decision)
        return found


def backtest(
    problem: Problem,
    history: pd.DataFrame,
    origins: int | Sequence[Any] = 20,
    window: int | None = None,
    horizon: int = 1,
    model: Forecaster | None = None,
    features: Mapping[str, Any] | None = None,
    stockouts: pd.DataFrame | None = None,
    baselines: Sequence[str] | Mapping[str, usual.Baseline] | None = None,
    actual: Callable[[pd.DataFrame], Mapping[str, Any]] | None = None,
    method: Method = "auto",
    executor: Executor | None = None,
    prices: pd.DataFrame | None = None,
    attributes: pd.DataFrame | None = None,
    carry: Sequence[tuple[Any, Any]] | None = None,
    policies: Mapping[str, Callable[..., Any]] | None = None,
    sold: Any = False,
    **options: Any,
) -> Backtest:
    """What each way of deciding would have cost: at each origin, fit on the past, decide, and pay for what happened.

    A problem with `time` is run as it would be in life. It meets one real period, pays that period's cost, and starts
    the next from where it ended. Each fit then starts from the last.

    Parameters
    ----------
    problem
        Your program, as a `Problem`. It is left as it was.
    history
        A table of dates x series.
    origins
        The first dates to be planned for, or how many of the latest to take. They are `horizon` apart, or with `time`
        consecutive.
    window
        How many periods before each origin are fitted. By default all are.
    horizon
        The periods that one decision covers. With `time` the problem says so itself.
    model
        Turns a past into a `Model`, a `Posterior` or `Scenarios`, so any forecaster can be judged. By default it is
        `demand_model`.
    features, stockouts, prices, attributes
        For that default model, over the whole history.
    baselines
        Plain forecasts to solve the same program on: "point forecast", "raw history" and "smoothing"; or a dict of
        functions from (past, horizon, season) to paths x periods x series. By default all three are used. With `time`
        the default is the first alone, and a `replenishment` has the rule "order-up-to" in its place.
    actual
        Turns the horizon's rows into a dict of the uncertain values, if those are not `demand_model`'s.
    method, **options
        As for `solve`, but a `time_limit` is for all the origins together.
    executor
        Runs the origins in parallel. It does not apply with `time`.
    carry
        With `time`: pairs of a parameter, or an entry of one, and the expression of the first period's variables
        that it takes next, as in `[(m.opening, m.stock[1])]`. A `replenishment` needs none.
    policies
        With `time`: your own rules, by name. `rule(past, state)` gives this period's decision, as a dict by variable or
        as the first variable's value. `state` has each carried parameter by name, or "on_hand" and "on_order".
    sold
        With `time`: show each policy only what it would have sold, with stock-outs marked. Pass True for a
        `replenishment`, and otherwise an expression of the first period's sales by series.

    Returns
    -------
    Backtest
        `table` compares the policies, and `values`, `service`, `decisions` and `failures` go by origin.

    Examples
    --------
    >>> sales = pd.DataFrame({"tea": [4, 6, 5, 7, 5, 6, 4, 5]}, pd.date_range("2026-01-05", periods=8, freq="W-MON"))
    >>> order, demand = cp.Variable(1, name="order"), cp.Parameter(1)
    >>> program = cp.Problem(cp.Minimize(cp.sum(cp.pos(order - demand) + 4 * cp.pos(demand - order))))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> bp.backtest(problem, sales, origins=2).values["raw history"].tolist()
    [2.0, 1.0]
    """
    kept, horizon = History(history), whole_number("horizon", horizon)
    table, season = kept.table, kept.season
    if kept.is_daily:  # as the model's horizon does, skip the weekdays that are always closed
        table, season = table[table.index.day_of_week.isin(kept.open_weekdays)], len(kept.open_weekdays)
    check_type("The first argument", problem, Problem, "a bp.Problem")
    if unknown := set(options) - set(signature(decide).parameters):
        raise ModelError(f"backtest does not take {listing(unknown)}. Its other options are those of bp.solve.")
    if actual is None and (unknown := set(problem.uncertain) - set(TOTALS)):
        raise ModelError(f"History gives no {listing(unknown)}. Pass actual=, from the horizon's rows to those values.")
    reach = len(table) if window is None else whole_number("window", window)
    known = {"features": features, "stockouts": stockouts, "prices": prices, "attributes": attributes}
    time_limit, options["method"] = options.pop("time_limit", None), method
    if problem.time is not None:
        if executor is not None:
            raise ModelError("With `time` each origin starts where the last ended, so `executor` cannot help.")
        world = world_of(problem, carry, sold)
        chosen = usual.chosen(world.baselines if baselines is None else baselines)
        forecasts = Forecasts(model, known, chosen, actual, max(horizon, world.periods), season)
        # What is known in advance must reach through the last origin's horizon.
        ahead = forecasts.horizon if features is not None or prices is not None else 1
        starts = _starts(kept, table, origins, ahead, apart=1)
        with clock.limit(time_limit):
            return Rolling(world, forecasts, kept, table, reach, options).run(starts, policies)
    if carry is not None or policies is not None or sold is not False:
        raise ModelError("`carry`, `policies` and `sold` need a problem with `time`. Pass that to bp.Problem.")
    chosen = usual.chosen(tuple(usual.BASELINES) if baselines is None else baselines)
    starts = _starts(kept, table, origins, horizon, apart=horizon)
    tasks = [(table.iloc[max(0, start - reach) : start], table.iloc[start : start + horizon]) for start in starts]
    with clock.limit(time_limit):
        plan = _Plan(problem, Forecasts(model, known, chosen, actual, horizon, season), options)
        answers = dict(zip(table.index[starts], run_all(plan, tasks, executor, "Origins")))
    done = {origin: found for origin, found in answers.items() if not isinstance(found, Exception)}
    values, service, decisions = (
        {origin: {n: each[k] for n, each in found.items()} for origin, found in done.items()} for k in range(3)
    )
    failures = {origin: str(error) for origin, error in answers.items() if origin not in done}
    overlap = int(np.ceil(horizon / np.diff(starts).min(initial=horizon))) - 1
    frames = (pd.DataFrame.from_dict(rows, orient="index").rename_axis("origin") for rows in (values, service))
    return Backtest(next(frames), next(frames), decisions, failures, problem.read().sign, overlap)


def _starts(kept: History, table: pd.DataFrame, origins: Any, horizon: int, apart: int) -> np.ndarray:
    """Positions of the origins. One whose horizon is wholly closed has nothing to judge."""
    is_open = table.notna().any(axis=1).to_numpy()
    if isinstance(origins, Number | None):
        count = whole_number("origins", origins)
        latest = [s for s in range(len(table) - horizon, 1, -apart) if is_open[s : s + horizon].any()]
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
