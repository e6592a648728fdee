"""What a decision is worth: exactly on scenarios, or with a standard error on fresh ones."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.methods.job import Batch, Job

TAIL_RANKS = 2.0 ** np.array([-5, -7, -9, -11, -13])
UNRELIABLE_TAIL = 0.7
NO_SERVICE = pd.DataFrame(columns=["target", "achieved", "stderr", "met"])


@dataclass(frozen=True)
class Assessment:
    """In the form's sign: less is better. `failure` is the first batch with an infeasible scenario."""

    value: float
    stderr: float
    losses: Array
    weights: Array
    groups: Array
    replicates: Array  # the value on each batch
    constraints: pd.DataFrame
    failure: tuple[Batch, Array] | None
    tail: float = 0.0

    @property
    def infeasible_share(self) -> float:
        return float(self.weights[np.isinf(self.losses)].sum())

    def quantile(self, levels: Array, sign: float = 1.0) -> Array:
        return np.quantile(sign * self.losses, levels, weights=self.weights, method="inverted_cdf")


@quietly
def assess(job: Job, x: Array, batches: Iterable[Batch]) -> Assessment:
    """One batch is taken as the whole distribution; several are replicates of a sample from it."""
    losses: list[Array] = []
    groups: list[Array] = []
    weights, replicates, tables, failure = [], [], [], None
    for batch in batches:
        own, table = job.outcome(x, batch)
        replicates.append(job.measured(own, batch.scenarios.weights, batch.groups))
        groups.append(None if batch.groups is None else batch.groups + sum(map(len, losses)))
        losses.append(own)
        weights.append(batch.scenarios.weights)
        tables += [] if table is None else [table]
        if failure is None and np.isinf(own).any():
            failure = batch, own
    count, every = len(replicates), np.concatenate(losses)
    shares, pooled = np.concatenate(weights) / count, None if groups[0] is None else np.concatenate(groups)
    value, stderr, tail = job.measured(every, shares, pooled), 0.0, 0.0
    if count > 1:
        stderr = np.inf if failure else float(np.std(replicates, ddof=1) / np.sqrt(count))
        upper, lower = (0.0, 0.0) if failure else (tail_index(every), tail_index(-every))
        if (tail := max(upper, lower)) > UNRELIABLE_TAIL:
            value, stderr = np.nan if tail < 1 else np.inf if upper > lower else -np.inf, np.inf
    return Assessment(value, stderr, every, shares, pooled, np.array(replicates), _service(tables), failure, tail)


def _service(tables: list[pd.DataFrame]) -> pd.DataFrame:
    """A target counts as met unless it is missed by more than three standard errors."""
    if not tables:
        return NO_SERVICE.copy()
    rows = pd.concat(tables).groupby(level=0, sort=False)
    means, errors = rows.mean(), rows.sem().fillna(0.0)
    means["target"] = means["target"].where(errors["target"] > 1e-12, rows["target"].first())  # a level, to the digit
    return means[["target", "achieved"]].assign(stderr=errors["achieved"], met=means["room"] >= -3 * errors["room"])


def tail_index(values: Array) -> float:
    """The Pareto index of the upper tail: from 1 up, there is no mean.

    It is the median of Pickands' estimates at three depths, so a single rare jump is not a heavy tail.
    """
    if len(values) < 1 << 14:
        return 0.0
    steps = np.diff(np.quantile(values, 1 - TAIL_RANKS))
    return float(np.median(np.log(steps[1:] / steps[:-1])) / np.log(4)) if (steps > 0).all() else 0.0
