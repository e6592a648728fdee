"""What a decision is worth: exactly on given scenarios, or with a standard error on fresh ones."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask, quietly
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.recourse.service import Achieved
from bpsp_opt.reformulate.chance import CONFIDENCE

FALSE_ALARMS = 0.01  # the chance of calling a target missed that is met exactly
FEWEST_REPLICATES = 2  # these are judged even in overtime, since a standard error needs them
JUDGING_SHARE = 0.8  # of all the time that the call has left


@dataclass(frozen=True)
class Targets:
    """The relaxed rows. `shortfalls` is how much more to ask of each, for it to be met with a margin.

    `look_short` is weaker evidence than a miss: on the whole, they fall a standard error short. It is
    never set for events alone, which were already tuned with a margin on a larger sample.
    """

    names: list[str] = field(default_factory=list)
    target: Floats = field(default_factory=lambda: np.zeros(0))
    achieved: Floats = field(default_factory=lambda: np.zeros(0))
    stderr: Floats = field(default_factory=lambda: np.zeros(0))
    is_met: Mask = field(default_factory=lambda: np.zeros(0, dtype=bool))
    shortfalls: Floats = field(default_factory=lambda: np.zeros(0))
    look_short: bool = False

    def to_frame(self) -> pd.DataFrame:
        columns = {"target": self.target, "achieved": self.achieved, "stderr": self.stderr, "met": self.is_met}
        return pd.DataFrame(columns, self.names)


@dataclass(frozen=True)
class Assessment:
    """In the form's sign: less is better. `failure` is the first batch with an infeasible scenario.

    `unsupported` says why the sample cannot give the value, which is then not finite.
    """

    value: float
    stderr: float
    losses: Floats
    weights: Floats
    groups: Ints | None
    replicates: Floats  # the value on each batch
    targets: Targets
    failure: tuple[Batch, Floats] | None
    unsupported: str | None = None

    @property
    def infeasible_share(self) -> float:
        return float(self.weights[np.isinf(self.losses)].sum())

    def quantile(self, levels: Floats | list[float], sign: float = 1.0) -> Floats:
        return np.quantile(sign * self.losses, levels, weights=self.weights, method="inverted_cdf")


@quietly
def assess(job: Job, x: Floats, batches: Iterable[Batch]) -> Assessment:
    """One batch is taken as the whole distribution. Several are replicates, of which time may allow only some."""
    losses, weights, groups, replicates, achieved = [], [], [], [], []
    failure, seen = None, 0
    for batch, (own, service) in _in_time((batch, job.outcome(x, batch)) for batch in batches):
        replicates.append(job.measured(own, batch.weights, batch.groups))
        losses.append(own)
        weights.append(batch.weights)
        groups += [] if batch.groups is None else [batch.groups + seen]
        achieved += [] if service is None else [service]
        seen += len(batch)
        if failure is None and np.isinf(own).any():
            failure = batch, own
    count, every = len(replicates), np.concatenate(losses)
    shares, pooled = np.concatenate(weights) / count, np.concatenate(groups) if groups else None
    value, stderr = job.measured(every, shares, pooled), 0.0
    if count > 1:
        # A risk measure is biased on a sample, and the replicates' distance from the whole shows how much.
        noise, bias = np.std(replicates, ddof=1) / np.sqrt(count), value - np.mean(replicates)
        stderr = np.inf if failure else float(np.hypot(noise, bias))
    targets = _targets(achieved, len(job.relaxed.events), seen // count) if achieved else Targets()
    return Assessment(value, stderr, every, shares, pooled, np.array(replicates), targets, failure)


def in_sample(job: Job, x: Floats, batch: Batch) -> Assessment:
    """On the sample that chose the decision, which confirms no target."""
    found = assess(job, x, [batch])
    targets = replace(found.targets, is_met=np.zeros_like(found.targets.is_met))
    return replace(found, stderr=float(np.std(found.losses) / np.sqrt(len(batch))), targets=targets)


def _in_time(
    outcomes: Iterator[tuple[Batch, tuple[Floats, Achieved | None]]],
) -> Iterator[tuple[Batch, tuple[Floats, Achieved | None]]]:
    with clock.overtime(JUDGING_SHARE):
        first = list(islice(outcomes, FEWEST_REPLICATES))
    yield from first
    with suppress(clock.OutOfTime):
        yield from outcomes


def _targets(replicates: list[Achieved], events: int, scenarios: int) -> Targets:
    """A target is met unless the replicates show that it is missed."""
    first, count = replicates[0], len(replicates)
    table = np.array([[each.target, each.achieved, each.surplus] for each in replicates])
    target, achieved, surplus = table.mean(axis=0)
    _, stderr, doubt = table.std(axis=0, ddof=1) / np.sqrt(count) if count > 1 else 0 * table[0]
    room = np.where(first.is_equality, -np.abs(surplus), surplus) + first.slack
    allowed, score = 0.0, 0.0
    if count > 1:
        doubt[len(doubt) - events :] += 1 / (4 * scenarios * np.sqrt(count))  # a share moves in steps
        # Among many rows, some look missed by chance. That excuse goes if the rows fall short on the whole.
        overall = np.mean((table[:, 2] + first.slack) / np.where(doubt > 0, doubt, np.inf), axis=1)
        score = overall.mean() / (overall.std(ddof=1) / np.sqrt(count))
        is_short = score < stdtrit(count - 1, FALSE_ALARMS)
        allowed = -stdtrit(count - 1, FALSE_ALARMS / (1 if is_short else len(room))) * doubt
    shortfalls = np.where(first.is_equality, -surplus, np.maximum(CONFIDENCE * doubt - room, 0))
    target = np.where(np.ptp(table[:, 0], axis=0) == 0, first.target, target)  # a level, to the digit
    return Targets(
        first.names, target, achieved, stderr, room >= -allowed, shortfalls, bool(score < -1 and len(room) > events)
    )
