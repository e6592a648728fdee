"""`Forecasts`: from a past to the sources that a backtest decides under."""

from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from inspect import signature
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.analysis.baselines import Baseline
from bpsp_opt.arrays import Floats
from bpsp_opt.errors import check_type
from bpsp_opt.inference.fit import fit
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.model.model import Model
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.templates.demand import demand_model

TOTALS = ("demand", "demand_by_period", "demand_by_series")
Forecaster = Callable[..., Model | Posterior | Scenarios]


@dataclass(frozen=True)
class Forecasts:
    """Without a `model` it is `demand_model`, with the `known` tables. Without `actual`, its outcomes are meant."""

    model: Forecaster | None
    known: dict[str, Any]
    baselines: Mapping[str, Baseline]
    actual: Callable[[pd.DataFrame], Mapping[str, Any]] | None
    horizon: int
    season: int

    def ours(
        self, past: pd.DataFrame, last: Any = None, stockouts: pd.DataFrame | None = None
    ) -> Posterior | Scenarios:
        """A fit starts from the `last` one. A model that takes `stockouts` is told of these."""
        made: Any
        if self.model is None:
            made = demand_model(
                past, self.horizon, **self.known | ({} if stockouts is None else {"stockouts": stockouts})
            )
        elif stockouts is not None and "stockouts" in signature(self.model, annotation_format=Format.STRING).parameters:
            made = self.model(past, stockouts=stockouts)
        else:
            made = self.model(past)
        check_type("What `model` returns", made, Model | Posterior | Scenarios, "a Model, a Posterior or Scenarios")
        return fit(made, start=last if isinstance(last, Posterior) else None) if isinstance(made, Model) else made

    def baseline(self, name: str, past: pd.DataFrame, future: pd.DataFrame) -> Scenarios:
        scenarios = self.scenarios(self.baselines[name](past.to_numpy(), self.horizon, self.season), future)
        scenarios.is_rough = True
        return scenarios

    def scenarios(self, paths: Floats, like: pd.DataFrame) -> Scenarios:
        """From paths x periods x series."""
        if self.actual is None:
            periods, series = range(1, self.horizon + 1), like.columns
            values = zip(TOTALS, (paths.sum(axis=1), paths, paths.swapaxes(1, 2)))
            return Scenarios(dict(values), labels=dict(zip(TOTALS, (series, (periods, series), (series, periods)))))
        each = [self.actual(pd.DataFrame(path, like.index, like.columns)) for path in paths]
        labels = {name: tuple(value.axes) for name, value in each[0].items() if hasattr(value, "axes")}
        return Scenarios({name: np.array([one[name] for one in each]) for name in each[0]}, labels=labels)
