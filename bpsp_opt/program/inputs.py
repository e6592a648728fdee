"""From scenarios to a form's features: uncertain values meet the program's parameters here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints, Mask, Shape, quietly
from bpsp_opt.errors import DataError, listing
from bpsp_opt.scenarios import Scenarios, check_size
from bpsp_opt.tables import Labels, reordering

STRAY_SHARE = 1e-3  # of the weight may lie outside a parameter's domain, as a normal's far tail does


@dataclass(frozen=True)
class Binding:
    """One uncertain name, and the parameter that it fills."""

    name: str
    parameter: str
    domain: tuple[float, float]
    strict: bool  # the program is convex only within the domain

    def positions(self, shape: Shape, labels: Labels) -> Ints:
        """For each entry of the parameter, its column-major position within one scenario's values."""
        raise NotImplementedError

    def _mismatch(self, shape: Shape, wanted: str) -> DataError:
        return DataError(
            f"One scenario of {self.name!r} has shape {shape}, but {self.parameter} {wanted}. Give "
            f"{self.name!r} that shape (`size=` in a model; scenarios on axis 0 in Scenarios)."
        )


@dataclass(frozen=True)
class ByPosition(Binding):
    """Entries in column-major order, as CVXPY has them."""

    shape: Shape

    def positions(self, shape: Shape, labels: Labels) -> Ints:
        if shape != self.shape:
            raise self._mismatch(shape, f"has shape {self.shape}")
        return np.arange(int(np.prod(shape)))


@dataclass(frozen=True)
class ByLabel(Binding):
    """Entries of a Pyomo index. `keys` is [None] for a scalar."""

    keys: list[Any]

    @cached_property
    def _axes(self) -> list[list[Any]]:
        keys = [key if isinstance(key, tuple) else (key,) for key in self.keys if key is not None]
        return [list(axis) for axis in zip(*keys)]

    def positions(self, shape: Shape, labels: Labels) -> Ints:
        if not self._axes:
            if np.prod(shape) != 1:
                raise self._mismatch(shape, "is a scalar")
            return np.zeros(1, dtype=int)
        levels = [1 if index is None else index.nlevels for index in labels]
        if sum(levels) != len(self._axes):
            raise self._mismatch(shape, f"has {len(self._axes)} index dimension(s) and {len(self.keys)} entries")
        if levels == [1, 1] and labels[1] is not None and labels[0] is not None:
            first = pd.Index(self._axes[0])
            if first.isin(labels[1]).all() and not first.isin(labels[0]).all():
                raise DataError(
                    f"The axes of {self.name!r} are the other way round from the index of {self.parameter}. Transpose "
                    "it, as model.derive('name', node.T) does; demand_model has 'demand_by_series' for this."
                )
        found, start = [], 0
        for length, index, count in zip(shape, labels, levels):
            wanted = self._axes[start] if count == 1 else list(zip(*self._axes[start : start + count]))
            found.append(self._by_order(wanted, length, shape) if index is None else self._by_label(wanted, index))
            start += count
        return np.ravel_multi_index(found, shape, order="F")

    def _by_label(self, wanted: list[Any], index: Any) -> Ints:
        found = index.get_indexer(pd.Index(wanted))
        if (found < 0).any():
            missing = dict.fromkeys(wanted[i] for i in np.flatnonzero(found < 0))
            remedy = "Add them, or rename its axes with model.derive(name, node, labels=...)."
            if set(map(str, missing)) <= set(map(str, index)):
                remedy = "They differ in type only: convert one side."
            raise DataError(
                f"{self.parameter} needs the labels {listing(missing)}, which {self.name!r} lacks; it has "
                f"{listing(index)}. {remedy}"
            )
        return found

    def _by_order(self, wanted: list[Any], length: int, shape: Shape) -> Ints:
        distinct = set(wanted)
        if not all(isinstance(key, Integral) for key in distinct) or max(distinct) - min(distinct) >= len(distinct):
            raise DataError(
                f"{self.name!r} has no labels, and {self.parameter} is indexed by {listing(dict.fromkeys(wanted))}, "
                "so their order is a guess. Pass `labels=`, or a DataFrame with those columns."
            )
        if len(distinct) != length:
            raise self._mismatch(shape, f"has {len(distinct)} entries on that axis")
        return np.array(wanted) - min(distinct)


@dataclass(frozen=True)
class Inputs:
    """`derive` fills in the features that follow the uncertain values themselves."""

    bindings: Sequence[Binding]
    count: int
    derive: Callable[[Floats], None]

    @property
    def microseconds(self) -> float:
        """What a scenario's features cost beyond their arithmetic."""
        return 0.0

    def features(self, scenarios: Scenarios) -> Floats:
        """One column for each scenario. Scenarios that the program cannot take are refused."""
        features, is_valid = self.checked_features(scenarios, refuse_strays=True)
        if not is_valid.all():
            at = int(np.argmin(is_valid))
            raise DataError(
                "The program divides by zero, or takes the log or root of a negative value, in scenario "
                f"{at} ({self.describe(scenarios, at)}). Keep those values positive."
            )
        return features

    @quietly
    def checked_features(self, scenarios: Scenarios, refuse_strays: bool = False) -> tuple[Floats, Mask]:
        """The features, and the scenarios that the program can take.

        With `refuse_strays`, values outside a parameter's domain are an error, unless they are very rare.
        """
        check_size(len(scenarios), self.count)
        features, start = np.empty((self.count, len(scenarios))), 0
        is_valid = np.ones(len(scenarios), dtype=bool)
        for binding in self.bindings:
            values = scenarios[binding.name]
            positions = binding.positions(values.shape[1:], scenarios.labels[binding.name])
            table, block = values.reshape(len(values), -1, order="F").T, features[start : start + len(positions)]
            if len(table) == self.count and np.array_equal(positions, np.arange(self.count)):
                features = block = np.ascontiguousarray(table)
            else:
                np.take(table, positions, axis=0, out=block, mode="clip")  # the default mode would buffer a copy
            start += len(positions)
            strays = _outside_domain(binding, block, scenarios.weights if refuse_strays else None)
            is_valid &= refuse_strays | ~strays
        self._check_one_order(scenarios)
        self.derive(features)
        return features, is_valid & np.isfinite(features[start:]).all(axis=0)

    def describe(self, scenarios: Scenarios, at: int) -> str:
        parts = []
        for name in dict.fromkeys(binding.name for binding in self.bindings):
            values = scenarios[name][at]
            shown = ", ".join(f"{x:.6g}" for x in values.ravel()[:8]) + (", ..." if values.size > 8 else "")
            parts.append(f"{name} = {shown}" if values.ndim == 0 else f"{name} = [{shown}]")
        return "; ".join(parts)

    def _check_one_order(self, scenarios: Scenarios) -> None:
        positional = [binding.name for binding in self.bindings if isinstance(binding, ByPosition)]
        axes = [(name, index) for name in positional for index in scenarios.labels[name]]
        for i, (name, index) in enumerate(axes):
            for other, other_index in axes[:i]:
                if reordering(index, other_index) is not None:
                    raise DataError(
                        f"{name!r} and {other!r} have the same labels in different orders, and CVXPY matches "
                        "by position. Put both in the order of the program's variables."
                    )


def _outside_domain(binding: Binding, block: Floats, weights: Floats | None) -> Mask:
    low, high = binding.domain
    if (low, high) == (-np.inf, np.inf) or (block.min() >= low and block.max() <= high):
        return np.zeros(block.shape[1], dtype=bool)
    wrong = (block < low) | (block > high)
    outside = np.asarray(wrong.any(axis=0))
    if weights is not None and (binding.strict or weights[outside].sum() > STRAY_SHARE):
        raise DataError(
            f"{binding.parameter} is declared to lie in [{low:g}, {high:g}], but {binding.name!r} is "
            f"{block[wrong][0]:g} in some scenarios. Use a distribution with that support, clip the values "
            "(np.maximum(node, 0) with model.derive), or drop the declaration."
        )
    return outside
