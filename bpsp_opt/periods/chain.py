"""What can be learnt from the outcomes so far, as a Markov chain that is fitted to sampled paths.

Under a posterior the periods are not independent: high demand now means a high rate. So at each stage a block's paths
are put into *classes* by a linear forecast of its remaining outcomes, and each class gets its own future cost. The
outcomes that lead into a class are summed up by a few *atoms* (Löhndorf and Shapiro, 2019).
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from bpsp_opt.arrays import Floats, Ints, Mask, quietly, sum_by

DISCOUNT = 0.8  # for each period ahead, since the next outcomes matter most to the next decision
MOST_DIRECTIONS = 3  # of the forecast, along which classes are formed
COARSENESS = 0.007  # the forecast's variance within a class, as a share of the next outcome's, that is worth ignoring
RIDGE = 1e-6
PATHS_PER_CLASS = 48
FEWEST_CELLS, MOST_CELLS = 6, 64  # in a class, and the latter for each feature


@dataclass(frozen=True)
class Classes:
    """`directions` (blocks x directions x features seen) give forecasts, and `edges` cut each into bins."""

    directions: Floats
    edges: list[Floats]

    @property
    def count(self) -> int:
        return int(np.prod([own.shape[1] + 1 for own in self.edges]))

    def of(self, features: Floats) -> Ints:
        """Blocks x paths, from blocks x features x paths. It reads only the features already seen."""
        forecasts = self.directions @ features[:, : self.directions.shape[2]]
        found = np.zeros(features[:, 0].shape if features.shape[1] else features.shape[::2], dtype=int)
        for forecast, edges in zip(forecasts.swapaxes(0, 1), self.edges):
            found = found * (edges.shape[1] + 1) + (forecast[:, None] > edges[:, :, None]).sum(axis=1)
        return found


@dataclass(frozen=True)
class Link:
    """One stage of the chain. The features are those that the stage reads, of which `is_seen` marks the known."""

    classes: Classes
    atoms: Floats  # blocks x features x atoms
    leads_to: Ints  # blocks x atoms: a class
    chances: Floats  # blocks x earlier classes x atoms
    is_possible: Mask  # the same, but true for the ends of a bounded outcome too, which have no weight
    is_seen: Mask
    expected: Floats  # blocks x features x classes

    def known(self, features: Floats, classes: Ints) -> Floats:
        """With what is not seen yet replaced by its mean in the class."""
        if self.is_seen.all():
            return features
        return np.where(self.is_seen[:, None], features, np.take_along_axis(self.expected, classes[:, None], axis=2))

    def on_sample(self, features: Floats) -> Link:
        """With each atom that has weight moved to the nearest sampled value of each feature."""
        atoms, has_weight = self.atoms.copy(), self.chances.sum(axis=1) > 0
        for block, feature in itertools.product(range(len(atoms)), np.flatnonzero(self.is_seen)):
            values, own = np.unique(features[block, feature]), atoms[block, feature]
            nearest = values[np.searchsorted((values[1:] + values[:-1]) / 2, own)]
            atoms[block, feature] = np.where(has_weight[block], nearest, own)
        return replace(self, atoms=atoms)


class Paths(NamedTuple):
    """Features x paths. `ends` has each feature's least and greatest possible value, or NaN where there is none.

    `draw` gives the features and weights of a smaller sample, which is spread more evenly than a part of this one.
    """

    features: Floats
    weights: Floats
    ends: Floats
    draw: Callable[[int], tuple[Floats, Floats]] | None = None

    @property
    def mean(self) -> Floats:
        """As a single path."""
        return self.features @ self.weights[:, None]

    def thinned(self, count: int, rng: np.random.Generator) -> Paths:
        if count >= len(self.weights):
            return self
        if self.draw is not None:
            return Paths(*self.draw(count), self.ends)
        chosen = rng.choice(len(self.weights), count, replace=False)
        return Paths(self.features[:, chosen], self.weights[chosen] / self.weights[chosen].sum(), self.ends)


@quietly
def fit_chain(paths: Paths, stages: Ints, reads: list[Ints], atoms: int) -> list[Link]:
    """For features with blocks on a first axis, in the order of their `stages`. `reads` has each stage's own.

    A stage gets about that many `atoms`, or fewer if there is little to learn.
    """
    features, weights = paths.features, paths.weights
    most_classes = int(np.clip(min(atoms / FEWEST_CELLS, np.sqrt(2 * atoms), len(weights) / PATHS_PER_CLASS), 1, None))
    factor, whitening = _innovations(features, weights)
    links: list[Link] = []
    earlier = np.zeros((len(features), len(weights)), dtype=int)
    for stage, read in enumerate(reads):
        directions, bins = _forecasts(factor, whitening, stages, stage, most_classes, 1 / float(weights @ weights))
        forecasts = directions @ features[:, : directions.shape[2]]
        classes = Classes(directions, [_edges(own, count) for own, count in zip(forecasts.swapaxes(0, 1), bins)])
        later = classes.of(features)
        cells = min(atoms // classes.count, MOST_CELLS * len(read), len(weights))
        own = Paths(features[:, read], weights, paths.ends[:, read])
        links.append(_link(own, stages[read] <= stage, classes, earlier, later, cells, links[-1] if links else None))
        earlier = later
    return links


def _innovations(features: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The Cholesky factor of the features' correlations, and the map from features to its independent shocks."""
    centred = features - (features @ weights)[:, :, None]
    covariance = (centred * weights) @ centred.swapaxes(1, 2)
    sd = np.sqrt(np.einsum("bff->bf", covariance))
    sd = np.where(sd > 1e-12 * np.abs(features[:, :, 0]), sd, np.inf)  # a constant says nothing
    factor = np.linalg.cholesky(covariance / sd[:, None] / sd[:, :, None] + RIDGE * np.eye(sd.shape[1]))
    return factor, np.linalg.inv(factor) / sd[:, None]


def _forecasts(
    factor: Floats, whitening: Floats, stages: Ints, stage: int, most: int, paths: float
) -> tuple[Floats, list[int]]:
    """The combinations of what was seen that say most about the rest, and into how many bins each is cut."""
    seen = int(np.searchsorted(stages, stage, side="right"))
    if most == 1 or not 0 < seen < len(stages):
        return np.zeros((len(factor), 0, seen)), []
    fading = DISCOUNT ** (stages[seen:] - stages[seen])
    _, sizes, mixes = np.linalg.svd(fading[:, None] * factor[:, seen:, :seen], full_matrices=False)
    by_chance = (np.sqrt(seen) + np.sqrt(np.sum(fading**2))) ** 2 / paths
    surprise = np.mean(np.einsum("bff->bf", factor)[:, stages == stages[seen]] ** 2)
    strengths = np.mean(np.maximum(sizes[:, :MOST_DIRECTIONS] ** 2 - 2 * by_chance, 0), axis=0) / surprise
    bins = np.ones(len(strengths), dtype=int)
    while (left := strengths / bins**2 * (bins.prod() // bins * (bins + 1) <= most)).max() > COARSENESS:
        bins[left.argmax()] += 1
    used = np.flatnonzero(bins > 1)
    return mixes[:, used] @ whitening[:, :seen, :seen], bins[used].tolist()


def _levels(count: int) -> Floats:
    """The probabilities that cut a normal distribution into cells with the least squared error."""
    return ndtr(np.sqrt(3) * ndtri(np.arange(1, count) / count))


def _edges(forecasts: Floats, count: int) -> Floats:
    """Just above a sampled value, so that rounding cannot part equal forecasts."""
    ordered = np.sort(forecasts, axis=1)
    places = (_levels(count) * ordered.shape[1]).astype(int)
    return ordered[:, places] + 1e-9 * (ordered[:, -1:] - ordered[:, :1])


def _link(
    paths: Paths, is_seen: Mask, classes: Classes, earlier: Ints, later: Ints, cells: int, last: Link | None
) -> Link:
    features, weights, blocks = paths.features, paths.weights, np.arange(len(later))[:, None]
    cells = cells if is_seen.any() else 1
    width, sources = classes.count * cells, last.classes.count if last else 1
    cell, values = _atoms(features[:, is_seen], weights, later, classes.count, cells)
    expected = _means(features, weights, later, classes.count)
    atoms = np.repeat(expected, cells, axis=2)
    atoms[:, is_seen] = values
    moves = (blocks * sources + earlier) * width + later * cells + cell
    counts = sum_by(moves.ravel(), np.tile(weights, len(later)), len(later) * sources * width).reshape(
        -1, sources, width
    )
    totals, overall = counts.sum(axis=2, keepdims=True), counts.sum(axis=1)
    chances = np.where(totals > 0, counts / totals, overall[:, None])
    # Counts leave many cells empty, and those need no solve. The first atom stands in for any that remain.
    kept = np.argsort(overall == 0, axis=1, kind="stable")[:, : (overall > 0).sum(axis=1).max()]
    chances = np.take_along_axis(chances, kept[:, None], axis=2)
    kept = np.where(overall[blocks, kept] > 0, kept, kept[:, :1])
    atoms, leads_to, is_possible = np.take_along_axis(atoms, kept[:, None], axis=2), kept // cells, chances > 0
    for end in np.moveaxis(paths.ends, 2, 0):
        if (is_bounded := np.isfinite(end) & is_seen).any():
            end = np.where(is_bounded, end, features @ weights)
            atoms, leads_to = np.dstack([atoms, end]), np.hstack([leads_to, leads_to[:, :1]])
            chances = np.pad(chances, ((0, 0), (0, 0), (0, 1)))
            is_possible = np.pad(is_possible, ((0, 0), (0, 0), (0, 1)), constant_values=True)
    return Link(classes, atoms, leads_to, chances, is_possible, is_seen, expected)


def _means(features: Floats, weights: Floats, groups: Ints, count: int) -> Floats:
    """Blocks x features x groups. An empty group has the mean of all."""
    places, size = (np.arange(len(groups))[:, None] * count + groups).ravel(), len(groups) * count
    totals = sum_by(places, np.tile(weights, len(groups)), size).reshape(-1, 1, count)
    sums = np.zeros((len(groups), features.shape[1], count))
    for f in range(features.shape[1]):
        sums[:, f] = sum_by(places, (features[:, f] * weights).ravel(), size).reshape(-1, count)
    return np.where(totals > 0, sums / totals, (features @ weights)[:, :, None])


def _atoms(features: Floats, weights: Floats, classes: Ints, count: int, cells: int) -> tuple[Ints, Floats]:
    """Each path's cell within its class, and the features that stand for each cell of each class."""
    blocks, width = features.shape[:2]
    if width < 2:
        ranks = _ranks(features[:, 0], weights, classes) if width else np.zeros(classes.shape)
        cell = np.searchsorted(_levels(cells), ranks)
        return cell, _means(features, weights, classes * cells + cell, count * cells)
    # Cell means would lose most of the spread in several dimensions. So each feature keeps its own equally likely
    # levels, and they are paired as one path of each cell pairs them.
    ranks = np.stack([_ranks(features[:, f], weights, classes) for f in range(width)], axis=1)
    centred = ranks - 0.5
    leading = np.linalg.eigh(centred @ centred.swapaxes(1, 2))[1][:, :, -1]
    shuffle = 1e-6 * np.random.default_rng(0).random(len(weights))
    cell = (_ranks(np.einsum("bf,bfs->bs", leading, ranks) + shuffle, weights, classes) * cells).astype(int)
    member = np.zeros((blocks, count * cells), dtype=int)
    member[np.arange(blocks)[:, None], classes * cells + cell.clip(max=cells - 1)] = np.arange(len(weights))
    atoms = np.empty((blocks, width, count, cells))
    for f in range(width):
        level = (_ranks(ranks[:, f] + shuffle, weights, classes) * cells).astype(int).clip(max=cells - 1)
        levels = _means(features[:, f : f + 1], weights, classes * cells + level, count * cells)
        order = np.take_along_axis(ranks[:, f] + shuffle, member, axis=1).reshape(blocks, count, cells)
        atoms[:, f] = np.take_along_axis(levels.reshape(order.shape), order.argsort().argsort(), axis=2)
    return cell.clip(max=cells - 1), atoms.reshape(blocks, width, -1)


def _ranks(values: Floats, weights: Floats, classes: Ints) -> Floats:
    """The share of its class's weight that lies below each value, with half of that at the value itself."""
    low, span = values.min(axis=1, keepdims=True), np.ptp(values, axis=1, keepdims=True)
    keys = classes + 0.5 * (values - low) / np.where(span > 0, span, 1)
    order = np.argsort(keys, axis=1)
    keys, total = np.take_along_axis(keys, order, axis=1), np.cumsum(weights[order], axis=1)

    def around(runs: Floats) -> tuple[Floats, Floats]:
        """The cumulative weight before each run of equal numbers, and at its end."""
        is_first = np.diff(runs, axis=1, prepend=-1) > 0
        before = np.maximum.accumulate(np.where(is_first, total - weights[order], 0), axis=1)
        after = np.where(np.roll(is_first, -1, axis=1), total, np.inf)
        return before, np.minimum.accumulate(after[:, ::-1], axis=1)[:, ::-1]

    (below, above), (start, end) = around(keys), around(np.floor(keys))
    ranks = np.empty(values.shape)
    np.put_along_axis(ranks, order, np.nan_to_num(((below + above) / 2 - start) / (end - start)).clip(0, 1), axis=1)
    return ranks
