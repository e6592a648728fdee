"""How series move together: a shock for the whole table and one for each group, measured from recent errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bpsp_opt.arrays import Floats, Mask, quietly
from bpsp_opt.model.distributions.continuous import Normal
from bpsp_opt.model.model import Model
from bpsp_opt.templates.demand.siblings import Grouping

RECENT = 200  # periods of errors
SWEEPS = 5
MOST_SHARED = 0.95  # of a series' variance


@dataclass
class Together:
    """A series' normal score is `own` times its own, plus its loading times the shock of each of its groups."""

    groups: list[Grouping]
    loadings: Floats  # groupings x series

    @classmethod
    @quietly
    def measured(cls, scores: Floats, groups: list[Grouping]) -> "Together":
        """From standardised errors, periods x series. Each grouping explains what the others have left."""
        count, z = scores.shape[1], scores[-RECENT:].T
        z = z / np.sqrt((np.sum(z**2, axis=1, keepdims=True) + 1) / (z.shape[1] + 1))
        groups = [Grouping(np.zeros(count, dtype=int), np.ones(count)), *(g for g in groups if g.codes.any())]
        others = [(group.sums(np.ones(count))[group.codes] - 1) * group.weights for group in groups]
        products = [z * (g.sums(z)[g.codes] - z) / np.maximum(n, 1)[:, None] for g, n in zip(groups, others)]
        means, errors = np.mean(products, axis=2), np.var(products, axis=2) / z.shape[1]
        loadings = np.zeros((len(groups), count))
        for k in [*range(len(groups))] * min(2 * len(groups) - 1, SWEEPS):
            loadings[k] = 0
            left = means[k] - _explained(groups[k], groups, loadings) / np.maximum(others[k], 1)
            loadings[k] = _loadings(left, errors[k], others[k] > 0)
        return cls(groups, loadings / np.sqrt(np.maximum(np.sum(loadings**2, axis=0) / MOST_SHARED, 1)))

    @property
    def own(self) -> Floats:
        return np.sqrt(1 - np.sum(self.loadings**2, axis=0))

    def shared(self, model: Model, name: str, periods: int) -> Any:
        """The shared part of each score, periods x series, from a new outcome of this name."""
        sizes = [group.codes.max() + 1 for group in self.groups]
        shocks = model.predict(name, Normal(0, 1), (periods, int(sum(sizes))))
        firsts = np.cumsum(sizes) - sizes
        return sum(
            shocks[:, first + g.codes] * loading for g, first, loading in zip(self.groups, firsts, self.loadings)
        )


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
    signal = max(covariances[has_others].var() - noise, 0)
    return has_others * np.clip((mean + signal / (signal + noise) * (covariances - mean)) / np.sqrt(mean), -1, 1)
