"""Samples of scenarios as a program sees them, and the objectives that can be formed on one."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Floats, Ints, first_of_each, group_codes, sum_by
from bpsp_opt.risk.measure import Risk


class Sample:
    """The features of some scenarios, with one column for each scenario."""

    def __init__(self, features: Floats) -> None:
        self.features = features

    def __len__(self) -> int:
        return self.features.shape[1]

    @cached_property
    def distinct(self) -> tuple[Sample, Ints]:
        """Each scenario once, and every scenario's place among those."""
        mixing = np.random.default_rng(0).random(len(self.features))
        codes = group_codes(np.einsum("f,fs->s", mixing, self.features))
        first = first_of_each(codes)
        # Equal hashes only suggest equal scenarios, so the suggestion is checked.
        if len(first) == len(self) or not np.array_equal(self.features[:, first[codes]], self.features):
            return Sample(self.features), np.arange(len(self))
        return Sample(self.features[:, first]), codes


@dataclass(frozen=True, eq=False)
class Average:
    """constant + the sum of weights x loss. Every scenario must be feasible, whatever its weight."""

    sample: Sample
    weights: Floats
    constant: float = 0.0

    @classmethod
    def certain(cls, features: Floats) -> Average:
        """The loss in a single scenario, given as a column of features."""
        return cls(Sample(features), np.ones(1))

    def merged(self) -> Average:
        """With repeated scenarios joined."""
        sample, codes = self.sample.distinct
        return Average(sample, sum_by(codes, self.weights, len(sample)), self.constant)

    def only(self, scenarios: Ints) -> Average:
        return Average(Sample(self.sample.features[:, scenarios]), self.weights[scenarios], self.constant)

    def thinned(self, count: int, seed: int = 0) -> Average:
        """About `count` equally weighted scenarios, chosen by stratified sampling."""
        total = self.weights.sum()
        levels = (np.arange(count) + np.random.default_rng(seed).random(count)) / count
        chosen = np.searchsorted(np.cumsum(self.weights), levels * total).clip(max=len(self.sample) - 1)
        sample = Sample(self.sample.features[:, chosen])
        return Average(sample, np.full(count, total / count), self.constant).merged()

    def with_guards(self, guards: list[Sample]) -> Average:
        """With more scenarios, of no weight, in which the decision must be feasible too."""
        if not guards:
            return self
        features = np.hstack([self.sample.features, *(guard.features for guard in guards)])
        weights = np.pad(self.weights, (0, features.shape[1] - len(self.weights)))
        return Average(Sample(features), weights, self.constant)

    def of(self, losses: Floats) -> float:
        return float(self.constant + self.weights @ losses) if np.isfinite(losses).all() else np.inf


@dataclass(frozen=True, eq=False)
class Measure:
    """A risk measure of a weighted sample. For a risk over latents, `groups` numbers each scenario's draw."""

    risk: Risk
    average: Average
    groups: Ints | None = None

    def of(self, losses: Floats) -> float:
        if not np.isfinite(losses).all():
            return np.inf
        return self.risk.of(losses, self.average.weights, self.groups)

    def cut(self, losses: Floats) -> Average:
        """An average that equals the measure at these losses, and is below it at any others."""
        weights, constant = self.risk.worst_case(losses, self.average.weights, self.groups)
        return Average(self.average.sample, weights, constant)


@dataclass(frozen=True)
class Coupling:
    """The form's `rows` need hold only on average, under the weights of `average`."""

    rows: Ints
    average: Average
