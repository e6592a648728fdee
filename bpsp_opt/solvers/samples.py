"""What routes take and give: samples, their weighted averages, and solutions."""

import time
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array, first_of_each, group_codes
from bpsp_opt.program.flat import Status

FEASIBILITY = 1e-6  # in the scaled form's units


class Sample:
    """Features of some scenarios, one column each. `notes` keeps what routes have learnt about them."""

    def __init__(self, features: Array) -> None:
        self.features = features
        self.notes: dict[Any, Any] = {}

    def __len__(self) -> int:
        return self.features.shape[1]

    @cached_property
    def distinct(self) -> tuple["Sample", Array]:
        """Each scenario once, and every scenario's place among those."""
        mixing = np.random.default_rng(0).random(len(self.features))
        codes = group_codes(np.einsum("f,fs->s", mixing, self.features))
        first = first_of_each(codes)
        if len(first) == len(self) or not np.array_equal(self.features[:, first[codes]], self.features):
            return Sample(self.features), np.arange(len(self))
        return Sample(self.features[:, first]), codes


@dataclass(frozen=True, eq=False)
class Average:
    """constant + the sum of weights x loss. Every scenario must be feasible, whatever its weight."""

    sample: Sample
    weights: Array
    constant: float = 0.0
    notes: dict[Any, Any] = field(default_factory=dict)

    def merged(self) -> "Average":
        sample, codes = self.sample.distinct
        return Average(sample, np.bincount(codes, self.weights, len(sample)), self.constant)

    def only(self, scenarios: Array) -> "Average":
        return Average(Sample(self.sample.features[:, scenarios]), self.weights[scenarios], self.constant)

    def thinned(self, count: int, seed: int = 0) -> "Average":
        """About `count` equally weighted scenarios, spread by weight."""
        levels = (np.arange(count) + np.random.default_rng(seed).random(count)) / count
        chosen = np.searchsorted(np.cumsum(self.weights), levels * self.weights.sum()).clip(max=len(self.sample) - 1)
        weights = np.full(count, self.weights.sum() / count)
        return Average(Sample(self.sample.features[:, chosen]), weights, self.constant).merged()

    def of(self, losses: Array) -> float:
        return float(self.constant + self.weights @ losses) if np.isfinite(losses).all() else np.inf


@dataclass(frozen=True)
class Solution:
    """`x` is None without a feasible decision. The proven bound lies `gap` below the objective at `x`."""

    status: Status
    x: Array = None
    duals: Array = None  # of the rows that all scenarios share
    gap: float = 0.0


@dataclass(frozen=True)
class Settings:
    solver: Any = None
    gap: float = 1e-6  # relative, for integer programs and cutting planes
    proves: bool = True  # false where the scenarios are only a sample, and a long proof would mean little
    deadline: float = np.inf
    takes_cones: bool = True  # false where the program goes to a Pyomo solver

    @property
    def seconds(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def lasting(self, seconds: float) -> "Settings":
        return replace(self, deadline=time.monotonic() + seconds)
