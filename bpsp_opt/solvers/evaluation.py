"""What a decision gives in each scenario."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Array, first_of_each, quietly
from bpsp_opt.solvers import backend
from bpsp_opt.solvers.linear_recourse import LinearRecourse
from bpsp_opt.solvers.samples import Sample, Settings
from bpsp_opt.solvers.small_blocks import SmallBlocks
from bpsp_opt.solvers.structure import Structure, only_recourse
from bpsp_opt.solvers.tiled_recourse import TiledRecourse
from bpsp_opt.solvers.tiling import losses_at

BUNDLE_ROWS = 12  # smaller linear blocks are solved together, to spread the overhead
MAX_TILED_PARTS = 64


class Evaluator:
    """Each block goes the fastest way that it can: closed form, warm linear solves, or tiles."""

    def __init__(self, structure: Structure, settings: Settings, native: backend.Native) -> None:
        self.structure, self.settings, self.native = structure, settings, native
        form = structure.form
        self.small = SmallBlocks(structure)
        self.linear = self.bundles(structure.is_plain & ~self.small.covered)
        self.tiled = [TiledRecourse(*structure.recourse(b), settings, native) for b in self._tiled_parts()]
        self.own = form.part(np.zeros(0, dtype=int), np.arange(form.decisions))
        self._last_shared = b"", 0.0
        entries = sum(len(group.vertices) + group.rays.size for group in self.small.groups)
        self._large: list[LinearRecourse | TiledRecourse] = [*self.linear, *self.tiled]
        self.microseconds = 0.002 * entries + sum(part.microseconds for part in self._large)

    def bundles(self, blocks: Array, most: int = BUNDLE_ROWS) -> list[LinearRecourse]:
        rows = np.maximum(self.structure.block_rows, 1) * blocks
        is_large = rows > most
        bundle = np.where(is_large, -1 - np.arange(len(rows)), (np.cumsum(rows * ~is_large) - 1) // most)
        return [LinearRecourse(*self.structure.recourse(blocks & (bundle == b))) for b in np.unique(bundle[blocks])]

    def _tiled_parts(self) -> list[Array]:
        """Apart, integer blocks have short trees and repeat their scenarios often."""
        structure, form = self.structure, self.structure.form
        blocks = ~structure.is_plain
        if form.is_linear and blocks.sum() <= MAX_TILED_PARTS:
            return [np.arange(len(blocks)) == block for block in np.flatnonzero(blocks)]
        return [blocks] if blocks.any() else []

    @property
    def always_feasible(self) -> bool:
        return self.small.always_feasible and not self.linear and not self.tiled

    @cached_property
    def shared(self) -> TiledRecourse:
        """The first-stage rows, with the columns that take the same value in every scenario."""
        structure = self.structure
        recourse = structure.shared_columns[structure.form.decisions :]
        return TiledRecourse(
            *only_recourse(structure.form, structure.shared_rows, recourse), self.settings, self.native
        )

    def _parts(self, x: Array, sample: Sample) -> Iterator[Array]:
        """Rows of values by scenario, which sum to the loss."""
        features, form = sample.features, self.structure.form
        yield (losses_at(self.own, x[:, None], features) - form.offset.each(features))
        yield from self.small.values(x, features)
        for part in self._large:
            distinct, codes = _as_seen_by(part, sample)
            yield part.solve(x, distinct)[0][None, codes]

    @quietly
    def losses(self, x: Array, sample: Sample, weights: Array = None) -> tuple[Array, float]:
        """Infinite where infeasible, and minus infinity where unbounded.

        With `weights`, also the spread: each part's mean absolute deviation, summed over the parts.
        """
        form, features = self.structure.form, sample.features
        total, spread = form.offset.each(features)[0] + self._shared_cost(x, features), 0.0
        for values in self._parts(x, sample):
            total = total + values.sum(axis=0)
            if weights is not None:
                spread += float(np.abs(values - (values @ weights)[:, None]).sum(axis=0) @ weights)
        return np.where(np.isnan(total), np.inf, total), spread

    def _shared_cost(self, x: Array, features: Array) -> float:
        form, recourse = self.structure.form, self.structure.shared_columns[self.structure.form.decisions :]
        squared = np.isin(recourse, np.append(form.quadratic.row, form.quadratic.column))
        if not (form.cost.base[recourse].any() or squared.any()):
            return 0.0
        if (key := x.tobytes()) != self._last_shared[0]:
            self._last_shared = key, float(self.shared.solve(x, features[:, :1])[0][0])
        return self._last_shared[1]


def _as_seen_by(part: LinearRecourse | TiledRecourse, sample: Sample) -> tuple[Array, Array]:
    """The scenarios that differ in the features that this part uses, and each scenario's place among them."""
    form = part.form
    entries = (form.rhs, form.cost, form.matrix.value, form.quadratic.value)
    used = (
        np.arange(form.features) if form.nonlinear else np.unique(np.concatenate([e.slopes.indices for e in entries]))
    )
    _, codes = Sample(sample.features[used]).distinct
    first = first_of_each(codes)
    return (sample.features if len(first) == len(codes) else sample.features[:, first]), codes
