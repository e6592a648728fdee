"""Convex piecewise-linear functions of the links: the blocks' expected cost, and coarse minorants of it."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats, Ints, Mask, sum_by

PARALLEL = 1e-12  # the relative difference below which two slopes are the same


@dataclass(frozen=True)
class Kinks:
    """The sum of mass x max(u[link] - position, 0), sorted by link and then by position."""

    link: Ints
    position: Floats
    mass: Floats

    @classmethod
    def from_rows(cls, link: Ints, position: Floats, mass: Floats) -> Kinks:
        """From one row of kinks per entry of `link`; rows are sorted within, but not yet among themselves."""
        if (mass == mass[:, :1]).all():
            position, mass = np.sort(position, axis=1), np.broadcast_to(mass, position.shape)
        else:
            order = np.argsort(position, axis=1)
            order += np.arange(len(position))[:, None] * position.shape[1]
            position, mass = position.ravel()[order], np.broadcast_to(mass, position.shape).ravel()[order]
        is_new = np.ones(position.shape, dtype=bool)
        np.not_equal(position[:, 1:], position[:, :-1], out=is_new[:, 1:])
        starts = np.flatnonzero(is_new)
        total = mass.ravel() if len(starts) == position.size else np.add.reduceat(mass.ravel(), starts)
        return cls(link[starts // position.shape[1]], position.ravel()[starts], total)

    @classmethod
    def merged(cls, parts: list[Kinks], links: int) -> Kinks:
        """In order, with equal positions joined. A link with no kink gets one of no mass."""
        link = np.concatenate([np.zeros(0, dtype=int), *(part.link for part in parts)])
        position = np.concatenate([np.zeros(0), *(part.position for part in parts)])
        mass = np.concatenate([np.zeros(0), *(part.mass for part in parts)])
        if not (mass > 0).all():
            link, position, mass = link[mass > 0], position[mass > 0], mass[mass > 0]
        if (bare := np.flatnonzero(np.bincount(link, minlength=links) == 0)).size:
            link, position, mass = np.append(link, bare), np.append(position, 0.0 * bare), np.append(mass, 0.0 * bare)
        step = np.diff(link)
        if ((step > 0) | ((step == 0) & (np.diff(position) > 0))).all():
            return cls(link, position, mass)
        order = np.argsort(link + 1j * position, kind="stable")  # complex numbers sort by real part first
        link, position = link[order], position[order]
        starts = np.flatnonzero(np.append(True, (np.diff(link) != 0) | (np.diff(position) != 0)))
        return cls(link[starts], position[starts], np.add.reduceat(mass[order], starts))

    def on_integers(self, whole: Mask) -> Kinks:
        """The same values where the marked links are whole, with kinks only there: a tighter relaxation."""
        floor: Floats = np.where(whole[self.link], np.floor(self.position), self.position)
        share = self.position - floor
        if not share.any():
            return self
        parts = [Kinks(self.link, floor, self.mass * (1 - share)), Kinks(self.link, floor + 1, self.mass * share)]
        return Kinks.merged(parts, len(whole))


class Partition:
    """Runs of neighbouring kinks, each replaced by its centre of mass.

    By Jensen's inequality the result lies below the true function, and it is exact outside each run.
    """

    def __init__(self, kinks: Kinks, runs_per_link: int) -> None:
        self.kinks = kinks
        self.starts = np.flatnonzero(np.append(True, np.diff(kinks.link) != 0))
        self._split(np.arange(len(self.starts)), runs_per_link)

    def _split(self, runs: Ints, pieces: int) -> None:
        lengths = np.diff(self.starts, append=len(self.kinks.link))[runs, None]
        self.starts = np.union1d(self.starts, self.starts[runs, None] + lengths * np.arange(pieces) // pieces)

    def coarse(self) -> Kinks:
        kinks, first = self.kinks, self.kinks.position[self.starts]
        if len(self.starts) == len(kinks.link):
            return kinks
        mass = np.add.reduceat(kinks.mass, self.starts)
        centre = np.add.reduceat(kinks.mass * kinks.position, self.starts) / np.where(mass > 0, mass, 1)
        return Kinks(kinks.link[self.starts], np.clip(centre, first, self._last()), mass)

    def _last(self) -> Floats:
        return self.kinks.position[np.append(self.starts[1:], len(self.kinks.link)) - 1]

    def refine_at(self, u: Floats, pieces: int) -> bool:
        """Split the runs that `u` lies within, and their neighbours. False if it was exact at `u`."""
        at = u[self.kinks.link[self.starts]]
        inside = np.flatnonzero((self.kinks.position[self.starts] < at) & (at < self._last()))
        self._split(np.clip(np.add.outer(inside, [-1, 0, 1]).ravel(), 0, len(self.starts) - 1), pieces)
        return bool(inside.size)


@dataclass(frozen=True)
class Segments:
    """Linear pieces, taken outwards from each link's `anchor`. A piece to the left has a negative `length`."""

    link: Ints
    length: Floats
    slope: Floats
    anchor: Floats
    value: Floats  # of each link's function, at its anchor


@dataclass(frozen=True)
class ExpectedCost:
    """constant + slope . u + the partition's kinks, for links u between `lower` and `upper`."""

    constant: Floats  # by link
    slope: Floats
    partition: Partition
    lower: Floats
    upper: Floats

    def at(self, link: Ints, u: Floats) -> Floats:
        """Exactly, for any number of points."""
        kinks = self.partition.kinks
        first, after = (
            np.searchsorted(kinks.link, link),
            np.searchsorted(kinks.link + 1j * kinks.position, link + 1j * u),
        )
        mass, moment = (
            np.append(0, np.cumsum(own, dtype=np.longdouble)) for own in (kinks.mass, kinks.mass * kinks.position)
        )
        passed = (mass[after] - mass[first]) * u - (moment[after] - moment[first])
        return self.constant[link] + self.slope[link] * u + passed.astype(float)

    def segments(self) -> Segments:
        """Of the coarse function. Each link's anchor is its middle kink, so that no large values cancel."""
        kinks = self.partition.coarse()
        link, position = kinks.link, kinks.position
        counts = np.bincount(link)
        first = np.cumsum(counts) - counts
        place = np.arange(len(link)) - first[link]
        # The masses are summed link by link, so that a large link cannot blur a small one.
        table = np.zeros((len(counts), counts.max()))
        table[link, place] = kinks.mass
        slope_after = self.slope[link] + np.cumsum(table, axis=1)[link, place]
        slope_before = np.where(place == 0, self.slope[link], np.roll(slope_after, 1))
        to_next = np.where(place == counts[link] - 1, np.inf, np.roll(position, -1) - position)
        to_last = np.where(place == 0, -np.inf, np.roll(position, 1) - position)
        anchor = position[first + counts // 2]
        right, left = place >= counts[link] // 2, place <= counts[link] // 2
        return Segments(
            link=np.append(link[right], link[left]),
            length=np.append(to_next[right], to_last[left]),
            slope=np.append(slope_after[right], slope_before[left]),
            anchor=anchor,
            value=self.constant + self.slope * anchor + sum_by(link, left * kinks.mass * (anchor[link] - position)),
        )


def envelope(intercepts: Floats, slopes: Floats) -> tuple[Floats, Floats, Floats, Floats]:
    """The largest of some lines on axis 1: its leftmost intercept and slope, and its kinks and their masses."""
    # The lines are a + b u, in order of their slopes.
    if slopes.shape[-1] == 1:
        order, blocks = np.argsort(slopes[..., 0], axis=1), np.arange(len(slopes))[:, None]
        a, b = intercepts[blocks, order], slopes[blocks, order]
    else:
        order = np.argsort(slopes, axis=1)
        a, b = (np.take_along_axis(np.broadcast_to(x, slopes.shape), order, axis=1) for x in (intercepts, slopes))
    lines, mass = a.shape[1], np.diff(b, axis=1)
    mass[mass <= PARALLEL * np.maximum(np.abs(b[:, 1:]), np.abs(b[:, :-1]))] = 0
    leftmost = a[:, 0]
    for j in range(1, lines):
        if (tied := ~mass[:, :j].any(axis=1)).any():
            leftmost = np.where(tied, np.maximum(leftmost, a[:, j]), leftmost)
    # The slope passes b[k] where the first steeper line has overtaken every line up to k.
    position = np.empty((len(a), lines - 1, max(a.shape[-1], b.shape[-1])))
    for j in range(1, lines):
        overtaken: Floats = np.full(1, -np.inf)
        for k in range(j):
            rise = b[:, j] - b[:, k]
            crossing = (a[:, k] - a[:, j]) / np.where(rise > 0, rise, 1)
            overtaken = np.maximum(overtaken, crossing)
            position[:, k] = overtaken if j == k + 1 else np.minimum(position[:, k], overtaken)
    return leftmost, b[:, 0], position, mass
