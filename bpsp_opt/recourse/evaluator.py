"""`Evaluator`: a decision's loss in each scenario."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask, first_of_each, quietly
from bpsp_opt.backends.backend import Backend
from bpsp_opt.program.form import Form
from bpsp_opt.program.samples import Sample
from bpsp_opt.program.structure import Structure, only_recourse
from bpsp_opt.program.tiling import losses_at
from bpsp_opt.recourse.closed_form import ClosedForm
from bpsp_opt.recourse.enumerated import EnumeratedRecourse
from bpsp_opt.recourse.linear import LinearRecourse
from bpsp_opt.recourse.tiled import TiledRecourse

BUNDLE_ROWS = 12  # smaller linear blocks are solved together, to spread the overhead
MAX_APART = 64  # blocks that are worth a solver each

Part = LinearRecourse | EnumeratedRecourse | TiledRecourse


@dataclass(frozen=True)
class Losses:
    """`total` is by scenario: infinite where infeasible, and minus infinity where unbounded.

    `spread` is each part's mean absolute deviation, summed over the parts, and `size` the same for absolute
    values. Neither changes when a constant is added to the objective.
    """

    total: Floats
    spread: float = 0.0
    size: float = 0.0

    @classmethod
    def of(cls, total: Floats, weights: Floats) -> Losses:
        """Where the parts are not known."""
        spread = float(weights @ np.abs(total - weights @ total))
        return cls(total, spread, abs(float(weights @ total)) + spread)


class Evaluator:
    """Each block goes the fastest way that it can: closed form, warm linear solves, a few whole choices, or tiles."""

    def __init__(self, structure: Structure, backend: Backend) -> None:
        self.structure, self.backend = structure, backend
        self.closed_form = ClosedForm(structure)
        self.linear = self._bundles(structure.is_linear & ~self.closed_form.covered, BUNDLE_ROWS)
        tiled = [self._tiled(blocks) for blocks in self._tiled_parts()]
        self._solved: list[Part] = [*self.linear, *tiled]
        self._decisions = structure.form.part(np.zeros(0, dtype=int), np.arange(structure.form.decisions))
        self._last_shared_cost = b"", 0.0
        self._known: dict[tuple[Part, bytes], dict[bytes, float]] = {}
        self.microseconds = self.closed_form.microseconds + sum(part.microseconds for part in self._solved)

    def _bundles(self, blocks: Mask, most_rows: int) -> list[LinearRecourse]:
        rows = np.maximum(self.structure.block_rows, 1) * blocks
        is_large = rows > most_rows
        bundle = np.where(is_large, -1 - np.arange(len(rows)), (np.cumsum(rows * ~is_large) - 1) // most_rows)
        return [LinearRecourse(*self.structure.recourse(blocks & (bundle == b))) for b in np.unique(bundle[blocks])]

    def _tiled(self, blocks: Mask) -> Part:
        form, columns = self.structure.recourse(blocks)
        few = EnumeratedRecourse(form, columns)
        return few if few.applies else TiledRecourse(form, columns, self.backend)

    def _tiled_parts(self) -> list[Mask]:
        """Apart, integer blocks have short trees and repeat their scenarios often."""
        blocks = ~self.structure.is_linear
        if self.structure.form.is_linear and blocks.sum() <= MAX_APART:
            return [np.arange(len(blocks)) == block for block in np.flatnonzero(blocks)]
        return [blocks] if blocks.any() else []

    @cached_property
    def with_duals(self) -> list[LinearRecourse]:
        """All the linear recourse, in parts that give duals for cuts."""
        structure = self.structure
        if structure.form.integer.any() and structure.count <= MAX_APART:  # apart, their cuts combine in every way
            return self._bundles(structure.is_linear, 1)
        return self._bundles(structure.is_linear, BUNDLE_ROWS) if self.closed_form.covered.any() else self.linear

    @property
    def always_feasible(self) -> bool:
        return self.closed_form.always_feasible and not self._solved

    @cached_property
    def shared(self) -> TiledRecourse:
        """The first-stage rows, with the recourse that is the same in every scenario."""
        structure = self.structure
        recourse = structure.shared_columns[structure.form.decisions :]
        return TiledRecourse(*only_recourse(structure.form, structure.shared_rows, recourse), self.backend)

    @quietly
    def losses(self, x: Floats, sample: Sample, weights: Floats | None = None) -> Losses:
        """The spread and the size need `weights`."""
        features = sample.features
        shared_cost = self._shared_cost(x, features)
        total = self.structure.form.offset.each(features)[0] + shared_cost
        spread, size = 0.0, abs(shared_cost)
        for values in self._parts(x, sample):
            clock.check()
            total = total + values.sum(axis=0)
            if weights is not None:
                means = values @ weights
                spread += float(np.abs(values - means[:, None]).sum(axis=0) @ weights)
                size += float(np.abs(means).sum())
        return Losses(np.where(np.isnan(total), np.inf, total), spread, size + spread)

    def before_recourse(self, x: Floats, sample: Sample) -> Floats:
        """The loss without the blocks' costs."""
        return losses_at(self._decisions, x[:, None], sample.features) + self._shared_cost(x, sample.features)

    def _parts(self, x: Floats, sample: Sample) -> Iterator[Floats]:
        """Rows of values by scenario, which sum to the loss less its offset."""
        features = sample.features
        yield losses_at(self._decisions, x[:, None], features) - self._decisions.offset.each(features)
        yield from (values for _, values in self.closed_form.values(x, features))
        for part in self._solved:
            distinct, codes = as_seen_by(part, sample)
            is_dear = isinstance(part, TiledRecourse) and part.is_discrete and not part.form.nonlinear
            yield (self._remembered(part, x, distinct) if is_dear else part.solve(x, distinct)[0])[None, codes]

    def _remembered(self, part: Part, x: Floats, features: Floats) -> Floats:
        """Integer recourse is solved once for each scenario and decision that it can tell apart."""
        known = self._known.setdefault((part, x[part.columns[: part.form.decisions]].tobytes()), {})
        keys = [scenario.tobytes() for scenario in features[_used_features(part.form)].T]
        if new := [place for place, key in enumerate(keys) if key not in known]:
            known.update(zip((keys[place] for place in new), part.solve(x, features[:, new])[0]))
        return np.array([known[key] for key in keys])

    def _shared_cost(self, x: Floats, features: Floats) -> float:
        form = self.structure.form
        recourse = self.structure.shared_columns[form.decisions :]
        is_squared = np.isin(recourse, np.append(form.quadratic.row, form.quadratic.column))
        if not (form.cost.base[recourse].any() or is_squared.any()):
            return 0.0
        if x.tobytes() != self._last_shared_cost[0]:
            self._last_shared_cost = x.tobytes(), float(self.shared.solve(x, features[:, :1])[0][0])
        return self._last_shared_cost[1]


def _used_features(form: Form) -> Ints:
    """Outside its nonlinear terms."""
    entries = (form.rhs, form.cost, form.matrix.value, form.quadratic.value)
    return np.unique(np.concatenate([own.slopes.indices for own in entries]))


def as_seen_by(part: Part, sample: Sample) -> tuple[Floats, Ints]:
    """The scenarios that differ in the features that this part uses, and each scenario's place among them."""
    form = part.form
    codes = Sample(sample.features if form.nonlinear else sample.features[_used_features(form)]).distinct[1]
    first = first_of_each(codes)
    return (sample.features if len(first) == len(codes) else sample.features[:, first]), codes
