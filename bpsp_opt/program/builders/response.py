"""`Response`: how a built program's numbers follow its data.

A *point* is one scenario's data. Where fresh builds bear out an affine law, the law gives the numbers. Every other
scenario is built. A *probe* is a point that need not occur, so a builder that fails there is not at fault.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask
from bpsp_opt.errors import DataError, ModelError
from bpsp_opt.program.builders.affine import NOISE, Affine, fitted
from bpsp_opt.program.builders.branches import Branches
from bpsp_opt.program.builders.layout import Layout
from bpsp_opt.program.entries import Entries
from bpsp_opt.program.instance import resized
from bpsp_opt.program.samples import Sample
from bpsp_opt.progress import progress

# Nominal seconds of building: given scenarios are all built within the first, and checks take the second.
ALL_SECONDS, CHECKING_SECONDS = 3.0, 0.5
FEWEST_CHECKS, MOST_CHECKS = 4, 40
REACH = 3  # the law is tried this many ranges beyond the data, so that later samples need no new trial
KEPT_VALUES = 1 << 24  # numbers of built scenarios that are kept for when they recur
SCATTERED, SCATTERED_VALUES = 1 << 14, 1 << 20  # the most points, and numbers, among which branches are looked for

Box = tuple[Floats, Floats]


def unrepeatable(where: str) -> ModelError:
    return ModelError(
        f"Two builds from the same data differ at {where!r}. The builder must not draw random numbers, keep anything "
        "from earlier calls, or read a value that has since changed. Pass such values as its arguments."
    )


class Response:
    """`build(point, is_probe)` gives a build's numbers. `table` has one column for each of some scenarios.

    Those are all that there are if `is_whole`. `varying` lists the slots that differ between builds, and
    `reference` has the numbers of the others. `run(point)` calls the builder without reading its model.
    """

    def __init__(
        self,
        layout: Layout,
        build: Callable[[Floats, bool], Floats],
        run: Callable[[Any], None],
        table: Floats,
        is_whole: bool,
        microseconds: float,
        needs_law: bool,
    ) -> None:
        self._layout, self._build, self._each = layout, build, microseconds
        table = Sample(table).distinct[0].features
        self._centre = centre = table[:, np.argmin(_remoteness(table))]
        self.reference = build(centre, False)
        self._seen_to_vary: set[int] = set()
        self._kept: dict[bytes, tuple[Ints, Floats]] = {}
        self._room = KEPT_VALUES
        self._law: Affine | None = None
        self._box: Box = table.min(axis=1), table.max(axis=1)
        self._built_share = 0.0  # of the last sample
        self._is_whole_valued = (table == np.rint(table)).all(axis=1)

        self._checks = checks = int(np.clip(CHECKING_SECONDS * 1e6 / microseconds, FEWEST_CHECKS, MOST_CHECKS))
        self._branches = Branches(run, checks)
        builds_all = is_whole and table.shape[1] <= max(ALL_SECONDS * 1e6 / microseconds, 4 * checks)
        if needs_law or not builds_all:
            self._find_law(centre, table, builds_all, table.shape[1] if is_whole and not needs_law else np.inf)
        if self._law is not None:  # a branch must show its numbers before `varying` is settled
            points = table if is_whole else np.hstack([table, self._scattered()])
            self._branches.lawful(points, np.ones(points.shape[1], dtype=bool), partial(self._holds_at, self._law))
        elif not needs_law:
            farthest = np.argsort(-_remoteness(table))[:checks]  # where a change of structure is likeliest
            for point in _watched(table if is_whole else table[:, farthest]):
                self._changes(point)
        self._refuse_drift()
        self.reference = layout.padded(self.reference)
        self.varying = np.array(sorted(self._seen_to_vary), dtype=int)

    @property
    def microseconds(self) -> float:
        """A rough cost per scenario."""
        return self._each * (1.0 if self._law is None else self._built_share)

    def law(self) -> Entries | None:
        """The varying numbers as an affine function of the data, which holds in the `trusted` scenarios."""
        if (law := self._law) is None:
            return None
        slopes = resized(law.slopes, len(self.reference), len(law.centre))[self.varying]
        at_centre = self.reference[self.varying]
        constants = at_centre - slopes @ law.centre
        return Entries(np.where(np.abs(constants) > NOISE * np.abs(at_centre), constants, 0), slopes)

    def _refuse_drift(self) -> None:
        if changed := self._layout.difference(self.reference, self._build(self._centre, False)):
            raise unrepeatable(changed)

    def _differences(self, numbers: Floats) -> tuple[Ints, Floats]:
        reference = self._layout.padded(self.reference)
        slots = np.flatnonzero(np.abs(numbers - reference) > NOISE * np.abs(reference))
        self._seen_to_vary.update(slots.tolist())
        return slots, numbers[slots]

    def _changes(self, point: Floats) -> tuple[Ints, Floats]:
        """The slots in which a scenario differs from the reference, and its numbers there."""
        if (found := self._kept.get(point.tobytes())) is None:
            found = self._differences(self._build(point, False))
            self._room -= len(point) + 2 * len(found[0])
            if self._room > 0:
                self._kept[point.tobytes()] = found
        return found

    def _probe(self, point: Floats) -> Floats | None:
        with suppress(ModelError, DataError):
            numbers = self._build(point, True)
            self._differences(numbers)
            return numbers
        return None

    def _holds_at(self, law: Affine, point: Floats) -> bool:
        numbers = self._probe(point)
        return numbers is not None and law.agrees(point, numbers)

    def _find_law(self, centre: Floats, table: Floats, checks_all: bool, most: float) -> None:
        rng = np.random.default_rng(0)
        low, high = self._box
        room = np.where(high - centre >= centre - low, high - centre, low - centre)
        # Unequal steps keep two inputs' effects from cancelling.
        steps = np.where(room == 0, np.maximum(np.abs(centre), 1) / 4, room) * rng.uniform(0.5, 1, len(centre))
        # A builder that rounds its counts, or branches on a 0 or 1, may be affine on whole numbers alone.
        whole_steps = np.where(self._is_whole_valued, np.sign(steps) * np.ceil(np.abs(steps)), steps)
        ladder = table if checks_all else _ladder(table, self._checks, rng)
        for own in [steps, whole_steps][: 1 + self._is_whole_valued.any()]:
            law = fitted(self._probe, centre, own, most)
            if law is not None and all(self._holds_at(law, point) for point in ladder.T) and self._extends(law, table):
                self._law = law
                return
        for point in (*ladder.T, *_corners(self._widened(self._box))):  # to see every number that can vary
            self._probe(point)

    def _widened(self, box: Box) -> Box:
        low, high = box
        reach = REACH * np.where(high > low, high - low, np.maximum(np.abs(high), 1))
        return np.where(low >= 0, np.maximum(low - reach, 0), low - reach), high + reach

    def _extends(self, law: Affine, table: Floats) -> bool:
        """Whether the law holds at the corners of a box round these points, which is then trusted."""
        box = np.minimum(self._box[0], table.min(axis=1)), np.maximum(self._box[1], table.max(axis=1))
        for trial in (self._widened(box), box):
            # Every corner is built, since one that breaks the law shows which numbers vary in the tails.
            if all([self._holds_at(law, corner) for corner in _corners(trial)]):
                self._box = trial
                return True
        return False

    def _scattered(self) -> Floats:
        """Points all over the trusted box."""
        low, high = (end[:, None] for end in self._box)
        points = np.random.default_rng(0).uniform(low, high, (len(low), min(SCATTERED, SCATTERED_VALUES // len(low))))
        return np.where(self._is_whole_valued[:, None], np.rint(points), points)

    def trusted(self, table: Floats) -> Mask:
        """The scenarios whose numbers the law gives."""
        if self._law is not None:
            is_inside: Any = ((table >= self._box[0][:, None]) & (table <= self._box[1][:, None])).all(axis=0)
            is_inside |= is_inside.all() or self._extends(self._law, table)
            is_inside = self._branches.lawful(table, is_inside, partial(self._holds_at, self._law))
            farthest = np.argmax(np.where(is_inside, _remoteness(table), -1))
            if not is_inside[farthest] or self._holds_at(self._law, table[:, farthest]):
                return is_inside
            self._refuse_drift()
            self._law = None
        return np.zeros(table.shape[1], dtype=bool)

    def numbers(self, table: Floats, must_occur: bool) -> Floats:
        """Varying slots x scenarios. Unless they `must_occur`, those that cannot be built are NaN."""
        is_trusted = self.trusted(table)
        if (law := self.law()) is not None:
            numbers = np.require(law.each(table), requirements="W")
        else:
            numbers = np.empty((len(self.varying), table.shape[1]))
        self._built_share = float(1 - is_trusted.mean())
        if not is_trusted.all():
            distinct, codes = Sample(table[:, ~is_trusted]).distinct
            if any(point.tobytes() not in self._kept for point in distinct.features.T):
                self._refuse_drift()
            built = [self._built(point, must_occur) for point in _watched(distinct.features)]
            numbers[:, ~is_trusted] = np.column_stack(built)[:, codes]
        return numbers

    def _built(self, point: Floats, must_occur: bool) -> Floats:
        if not must_occur and point.tobytes() not in self._kept:
            if (probed := self._probe(point)) is None:
                return np.full(len(self.varying), np.nan)
            slots, values = self._differences(probed)
        else:
            slots, values = self._changes(point)
        if (unforeseen := np.setdiff1d(slots, self.varying, assume_unique=True)).size:
            if not must_occur:
                return np.full(len(self.varying), np.nan)
            raise ModelError(
                f"The number at {self._layout.labels(unforeseen[:1])[0]!r} changes only in rare scenarios, which the "
                "trial builds missed. Solve on posterior.scenarios(n), or compute it in the model with bp.apply and "
                "pass it to the builder as an uncertain argument of its own."
            )
        numbers = self.reference[self.varying]
        numbers[np.searchsorted(self.varying, slots)] = values
        return numbers


def _watched(table: Floats) -> Iterator[Floats]:
    with progress("Building scenarios", table.shape[1]) as step:
        for point in table.T:
            clock.check()
            yield point
            step()


def _remoteness(table: Floats) -> Floats:
    """Each scenario's largest distance from the mean, in standard deviations."""
    deviations = np.abs(table - table.mean(axis=1, keepdims=True))
    return np.asarray((deviations / (table.std(axis=1, keepdims=True) + np.finfo(float).tiny)).max(axis=0))


def _ladder(table: Floats, rungs: int, rng: np.random.Generator) -> Floats:
    """Points that take each input through its distinct values, or an even choice of them, in an order of its own."""
    distinct = [np.unique(values) for values in table]
    levels = np.linspace(0, 1, rungs)
    ladder = np.array([values[np.rint(levels * (len(values) - 1)).astype(int)] for values in distinct])
    return Sample(rng.permuted(ladder, axis=1)).distinct[0].features


def _corners(box: Box) -> Iterator[Floats]:
    """Corners among which every two inputs meet at all four pairs of their ends, where a max or a min would show."""
    low, high = box
    inputs = np.arange(len(low))
    yield from box
    for bit in range((len(low) - 1).bit_length()):
        is_high = (inputs >> bit) % 2 == 1
        yield np.where(is_high, high, low)
        yield np.where(is_high, low, high)
