"""What a decision is worth: exactly on scenarios, or with a standard error on fresh ones."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.methods.job import Batch, Job

TAIL_RANKS = 2.0 ** np.array([-5, -7, -9, -11, -13])
UNRELIABLE_TAIL = 0.7


@dataclass(frozen=True)
class Assessment:
    """In the form's sign: less is better. `failure` is the first batch with an infeasible scenario."""

    value: float
    stderr: float
    losses: Array
    weights: Array
    replicates: Array  # the value on each batch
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
    losses, weights, replicates, failure = [], [], [], None
    for batch in batches:
        losses.append(job.losses(x, batch))
        weights.append(batch.scenarios.weights)
        replicates.append(batch.average.of(losses[-1]))
        if failure is None and np.isinf(losses[-1]).any():
            failure = batch, losses[-1]
    count, every = len(replicates), np.concatenate(losses)
    value, stderr, tail = float(np.mean(replicates)), 0.0, 0.0
    if count > 1:
        stderr = float(np.std(replicates, ddof=1) / np.sqrt(count))
        upper, lower = (0.0, 0.0) if failure else (tail_index(every), tail_index(-every))
        if (tail := max(upper, lower)) > UNRELIABLE_TAIL:
            value, stderr = np.nan if tail < 1 else np.inf if upper > lower else -np.inf, np.inf
    return Assessment(value, stderr, every, np.concatenate(weights) / count, np.array(replicates), failure, tail)


def tail_index(values: Array) -> float:
    """The Pareto index of the upper tail: from 1 up, there is no mean.

    It is the median of Pickands' estimates at three depths, so a single rare jump is not a heavy tail.
    """
    if len(values) < 1 << 14:
        return 0.0
    steps = np.diff(np.quantile(values, 1 - TAIL_RANKS))
    return float(np.median(np.log(steps[1:] / steps[:-1])) / np.log(4)) if (steps > 0).all() else 0.0
