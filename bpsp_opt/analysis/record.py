"""`Backtest`: what each way of deciding cost, origin by origin."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import quietly

OURS = "model"


@dataclass(repr=False)
class Backtest:
    """`values` has the objective by origin and policy, and `failures` the message of each origin that raised."""

    values: pd.DataFrame
    service: pd.DataFrame  # the share of chance constraints met, by origin and policy
    decisions: dict[Any, dict[str, Any]]
    failures: dict[Any, str]
    sign: float
    overlap: int
    stocking: pd.DataFrame | None = None  # by policy: the `fill_rate` and `mean_stock` of a replenishment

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
        table = table if self.stocking is None else table.join(self.stocking)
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
