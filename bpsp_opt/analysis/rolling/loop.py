"""Each policy in turn decides, meets one real period, and carries on from its own state."""

from abc import ABC, abstractmethod
from annotationlib import Format
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from bpsp_opt import clock
from bpsp_opt.analysis.baselines import point_forecast
from bpsp_opt.analysis.forecasts import Forecasts
from bpsp_opt.analysis.record import OURS, Backtest
from bpsp_opt.arrays import Ints
from bpsp_opt.errors import DataError, InfeasibleError, ModelError, check_type, listing
from bpsp_opt.history import History
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.solve import decide
from bpsp_opt.program.problem import Problem
from bpsp_opt.progress import progress
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.tables import as_pandas

Rule = Callable[..., Any]
OUR_SHARE = 0.6  # of the time: the other policies have nothing to fit


class Met(NamedTuple):
    """What a period brought. `value` is in the user's sign. The rest is by series, where it is known."""

    state: Any
    decision: dict[str, Any]
    value: float
    sold: pd.Series | None = None
    is_sold_out: pd.Series | None = None
    stock: pd.Series | None = None


class World(ABC):
    """What carries over from one period to the next. With `hides_lost_sales`, policies see only what they sold."""

    start: Any
    periods: int
    sign: float
    memory: int  # the periods for which one decision's effects last
    hides_lost_sales: bool
    baselines: tuple[str, ...]

    def rules(self, season: int) -> dict[str, Rule]:
        """Those that every backtest of this world is compared with."""
        return {}

    def borrowed(self) -> AbstractContextManager[None]:
        """Within this, the user's program may be changed."""
        return nullcontext()

    @abstractmethod
    def problem_in(self, state: Any) -> Problem: ...

    @abstractmethod
    def shown(self, state: Any) -> dict[str, Any]:
        """The state as a user's rule gets it."""

    @abstractmethod
    def meet(self, state: Any, decision: Result | Any, demand: pd.Series, path: Callable[[float], Scenarios]) -> Met:
        """`path(shift)` is what happened, followed by a point forecast that is that much higher."""


@dataclass(frozen=True)
class Rolling:
    world: World
    forecasts: Forecasts
    kept: History
    table: pd.DataFrame
    window: int
    options: dict[str, Any]

    def run(self, starts: Ints, policies: Mapping[str, Rule] | None) -> Backtest:
        rules = self.world.rules(self.forecasts.season) | self._checked(policies)
        span = np.arange(starts[0], starts[-1] + 1)  # a closed period between them still costs, and still receives
        if self.table.iloc[np.setdiff1d(span, starts)].notna().any(axis=None):
            raise DataError(
                "With `time`, `origins` must be consecutive periods, since each starts where the last ended."
            )
        names, origins = [OURS, *self.forecasts.baselines, *rules], self.table.index[span].rename("origin")
        failures: dict[Any, str] = {}
        runs: dict[str, list[Met]] = {}
        with self.world.borrowed(), progress("Origins", len(names) * len(span)) as step:
            # The quick policies go first, so that a fault in a rule shows at once.
            for left, name in reversed(list(enumerate(names))):
                with clock.share((1 - OUR_SHARE) / left if left else 1.0):
                    runs[name] = self._follow(name, rules.get(name), span, failures, step)
        worst = self.world.sign * np.inf
        values = {name: [met.value for met in runs[name]] + [worst] * (len(span) - len(runs[name])) for name in names}
        decisions = {
            origin: {name: runs[name][t].decision for name in names if t < len(runs[name])}
            for t, origin in enumerate(origins)
        }
        table, stocking = pd.DataFrame(values, origins), self._stocking(runs, span)
        return Backtest(table, table * np.nan, decisions, failures, self.world.sign, self.world.memory, stocking)

    def _checked(self, policies: Any) -> dict[str, Rule]:
        check_type("`policies`", policies, Mapping | None, "a dict from names to functions")
        policies = dict(policies or {})
        if wrong := [name for name, rule in policies.items() if not callable(rule)]:
            raise ModelError(f"The policies {listing(wrong)} must be functions, as in lambda past, state: order.")
        if taken := {OURS, *self.forecasts.baselines}.intersection(policies):
            raise ModelError(f"The names {listing(taken)} in `policies` are taken. Choose others.")
        return policies

    def _follow(
        self, name: str, rule: Rule | None, span: Ints, failures: dict[Any, str], step: Callable[[], None]
    ) -> list[Met]:
        """Its periods, up to one in which it has no feasible move."""
        world, forecasts, table = self.world, self.forecasts, self.table
        seen, stockouts = table.copy(), self._given_stockouts() if world.hides_lost_sales else None
        dates = table.index.append(self.kept.following(forecasts.horizon))
        state, source = world.start, None
        run: list[Met] = []
        for start in span.tolist():
            before, demand = slice(max(0, start - self.window), start), table.iloc[start].fillna(0)
            past, future = (
                seen.iloc[before].copy(),
                pd.DataFrame(0.0, dates[start:][: forecasts.horizon], table.columns),
            )

            def path(
                shift: float, past: pd.DataFrame = past, demand: pd.Series = demand, like: Any = future
            ) -> Scenarios:
                rows = point_forecast(past.to_numpy(), forecasts.horizon, forecasts.season) * (1 + shift) + shift
                rows[0, 0] = demand
                return forecasts.scenarios(rows, like)

            try:
                with clock.portion(len(span) - len(run)):
                    if rule is not None:
                        decision = _applied(rule, past, world.shown(state))
                    elif name == OURS:
                        source = forecasts.ours(past, source, None if stockouts is None else stockouts.iloc[before])
                        decision = decide(world.problem_in(state), source, **self.options)
                    else:
                        decision = decide(world.problem_in(state), forecasts.baseline(name, past, future))
                    with clock.unlimited():
                        run.append(met := world.meet(state, decision, demand, path))
            except InfeasibleError as error:
                if name == OURS:
                    raise InfeasibleError(f"At the origin {table.index[start]}: {error}") from None
                failures[table.index[start]] = f"{name}: {error}"
                break
            state = met.state
            if stockouts is not None and met.sold is not None and met.is_sold_out is not None:
                own = table.columns.get_indexer(met.sold.index)
                is_open = table.iloc[start, own].notna().to_numpy()
                seen.iloc[start, own] = np.where(is_open, met.sold, np.nan)
                stockouts.iloc[start, own] |= is_open & met.is_sold_out.to_numpy()
            step()
        return run

    def _given_stockouts(self) -> pd.DataFrame:
        given = self.forecasts.known["stockouts"]
        flags = self.table * 0 if given is None else History(as_pandas(given).astype(float)).table
        return flags.reindex(self.table.index, columns=self.table.columns).fillna(0) > 0

    def _stocking(self, runs: dict[str, list[Met]], span: Ints) -> pd.DataFrame | None:
        rows = {}
        for name, run in runs.items():
            if len(run) == len(span) and run[0].stock is not None:
                sold, stock = (pd.DataFrame([getattr(met, part) for met in run]) for part in ("sold", "stock"))
                wanted = np.nansum(self.table.iloc[span][sold.columns])
                rows[name] = sold.sum(axis=None).sum() / wanted if wanted else np.nan, stock.sum(axis=1).mean()
        return pd.DataFrame(rows, ["fill_rate", "mean_stock"]).T if rows else None


def _applied(rule: Rule, past: pd.DataFrame, state: dict[str, Any]) -> Any:
    """A rule that needs no state may leave it out."""
    try:
        signature(rule, annotation_format=Format.STRING).bind(past, state)
    except TypeError:
        return rule(past)
    return rule(past, state)
