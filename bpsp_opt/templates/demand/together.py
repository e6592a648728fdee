"""How series move together: a shock for the whole table and one for each group, measured from recent errors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from bpsp_opt.arrays import Floats, Mask
from bpsp_opt.model.distributions.continuous import Normal
from bpsp_opt.model.nodes import Node
from bpsp_opt.templates.demand.regression import Misses
from bpsp_opt.templates.demand.siblings import Grouping

RECENT = 200  # periods of errors
LAGS = (1, 2)  # periods after which a shared error is looked for again
SWEEPS = 5
MOST_SHARED = 0.95  # of a series' variance


@dataclass
class Together:
    """A series' normal score is `own` times its own, plus its loading times the shock of each of its groups."""

    groups: list[Grouping]
    loadings: Floats  # groupings x series

    @classmethod
    def matching(cls, scores: Floats, partners: Floats, groups: list[Grouping]) -> Together:
        """Loadings that give the covariances of each series' `scores` with the other series' `partners`.

        Both are series x periods. Each grouping explains what the others have left.
        """
        count = len(scores)
        groups = [Grouping(np.zeros(count, dtype=int), np.ones(count)), *(g for g in groups if g.codes.any())]
        others = [(group.sums(np.ones(count))[group.codes] - 1) * group.weights for group in groups]
        products = [
            scores * (group.sums(partners)[group.codes] - partners) / np.maximum(n, 1)[:, None]
            for group, n in zip(groups, others)
        ]
        means, errors = np.mean(products, axis=2), np.var(products, axis=2) / scores.shape[1]
        loadings = np.zeros((len(groups), count))
        for k in [*range(len(groups))] * min(2 * len(groups) - 1, SWEEPS):
            loadings[k] = 0
            left = means[k] - _explained(groups[k], groups, loadings) / np.maximum(others[k], 1)
            loadings[k] = _loadings(left, errors[k], others[k] > 0)
        return cls(groups, loadings / np.sqrt(np.maximum(np.sum(loadings**2, axis=0) / MOST_SHARED, 1)))

    def sharing(self, least: float) -> Together:
        """With the table's shock enlarged, if need be, so that two series have about this correlation."""
        usual = np.mean(self.loadings[0]) ** 2
        moved = np.clip((min(least, MOST_SHARED) - usual) / (1 - usual), 0, 1)
        loadings = self.loadings * np.sqrt(1 - moved)
        if moved > 0:
            loadings[0] = np.sqrt(loadings[0] ** 2 + moved)
        return Together(self.groups, loadings)

    @property
    def own(self) -> Floats:
        return np.sqrt(1 - np.sum(self.loadings**2, axis=0))

    def shared(self, add: Callable[..., Node], name: str, periods: int) -> Any:
        """The shared part of each score, periods x series. `add` is a model's `latent` or `predict`."""
        sizes = [group.codes.max() + 1 for group in self.groups]
        shocks = add(name, Normal(0, 1), (periods, int(sum(sizes))))
        firsts = np.cumsum(sizes) - sizes
        return sum(
            shocks[:, first + g.codes] * loading for g, first, loading in zip(self.groups, firsts, self.loadings)
        )


def measured(misses: Misses, groups: list[Grouping]) -> tuple[Together, Together]:
    """How the series' levels move together, and how their noise does.

    What the levels share lingers in the errors of later periods, and what the noise shares does not.
    """
    scores = misses.scores[-RECENT:].T
    scores = scores / np.sqrt((np.sum(scores**2, axis=1, keepdims=True) + 1) / (scores.shape[1] + 1))
    before = np.mean([np.pad(scores, [(0, 0), (lag, 0)])[:, :-lag] for lag in LAGS], axis=0)
    # A filter's gain is the share of an error's variance that is the level's.
    gains = misses.gain[-RECENT:][misses.weight[-RECENT:] > 0]
    share = np.clip(np.median(gains), 0.05, 0.95) if gains.size else 0.5
    lingering = before / (1 - share)  # each period, the filter has corrected that share of it
    # Following a shared shock makes the next errors lean against it, though the levels then err together all the more.
    lingering *= np.sum(scores.sum(axis=0) * before.sum(axis=0)) > np.sum(scores * before)
    partners = scores + lingering / share, scores - lingering / (1 - share)
    return Together.matching(scores, partners[0], groups), Together.matching(scores, partners[1], groups)


def _explained(group: Grouping, groups: list[Grouping], loadings: Floats) -> Floats:
    """Each series' summed covariance with the others of its group, through all groupings' shocks."""
    total = np.zeros(len(group.codes))
    for other, loading in zip(groups, loadings):
        both = np.unique(group.codes * (other.codes.max() + 1) + other.codes, return_inverse=True)[1]
        total += loading * (np.bincount(both, loading * group.weights)[both] - loading)
    return total


def _loadings(covariances: Floats, errors: Floats, has_others: Mask) -> Floats:
    """From each series' mean covariance with the others, shrunk towards the mean as far as it is noise."""
    if not has_others.any() or (mean := covariances[has_others].mean()) <= 0:
        return np.zeros(len(covariances))
    noise = errors[has_others].mean() + 1e-12
    signal = max(float(covariances[has_others].var() - noise), 0)
    return has_others * np.clip((mean + signal / (signal + noise) * (covariances - mean)) / np.sqrt(mean), -1, 1)
