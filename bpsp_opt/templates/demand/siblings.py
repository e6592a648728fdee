"""Series that learn from each other: a normal hierarchy over the table, its groups and its series."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.errors import DataError, listing
from bpsp_opt.tables import as_pandas, is_foreign, refuse_cells

CONVICTION = 3.0  # a prior sd weighs as much as this many measured effects
TAILS = 4.0  # degrees of freedom of a series' own effects, so that a few series can be unlike the rest
SWEEPS = 3


@dataclass(frozen=True)
class Grouping:
    """Series i has `weights[i]` times the effect of group `codes[i]`. A number is one group, with weights."""

    codes: Ints
    weights: Floats

    @classmethod
    def of_categories(cls, labels: Any) -> Grouping:
        codes = pd.factorize(labels)[0]
        return cls(np.maximum(codes, 0), (codes >= 0) * 1.0)

    @classmethod
    def of_numbers(cls, numbers: Floats) -> Grouping:
        known = numbers[~np.isnan(numbers)]
        if known.min() > 0 and known.mean() > 1.2 * np.median(known):  # skewed, as sizes and prices are
            numbers, known = np.log(numbers), np.log(known)
        return cls(np.zeros(len(numbers), dtype=int), np.nan_to_num(numbers - known.mean()) / (known.std() or 1))

    def sums(self, values: Floats, power: int = 1) -> Floats:
        """Each group's sum over its series, which are on axis 0, of the weight to this power times the values."""
        count = len(self.codes)
        members = sparse.csc_array((self.weights**power, self.codes, np.arange(count + 1)))
        return (members @ values.reshape(count, -1)).reshape(-1, *values.shape[1:])


def groupings(series: pd.Index, attributes: Any) -> list[Grouping]:
    """One for each level of a MultiIndex and each attribute that some, but not all, series share."""
    columns = [series.get_level_values(k) for k in range(series.nlevels)] if series.nlevels > 1 else []
    found = []
    for name, column in _by_series(series, attributes).items():
        columns.append(column)
        if column.dtype.kind in "iuf" and column.nunique() > 2:  # numbers may also be codes, so they count as both
            numbers = column.to_numpy(float, na_value=np.nan)
            refuse_cells(np.isinf(numbers), numbers, f"The attribute {name!r}", "it must be finite.", (series,))
            found.append(Grouping.of_numbers(numbers))
    shared = [column for column in columns if 1 < column.nunique() < column.notna().sum()]
    return found + [Grouping.of_categories(column) for column in shared]


def _by_series(series: pd.Index, attributes: Any) -> pd.DataFrame:
    if attributes is None:
        return pd.DataFrame()
    table = as_pandas(attributes)
    table = table.to_frame() if isinstance(table, pd.Series) else table
    if not isinstance(table, pd.DataFrame):
        raise DataError(f"`attributes` must be a DataFrame with a row per series, not a {type(table).__name__}.")
    if series.nlevels > 1 and (keys := [name for name in series.names if name in (*table.index.names, *table)]):
        table, series = table.reset_index(), series.droplevel([k for k, n in enumerate(series.names) if n not in keys])
        table = table.drop(columns="index", errors="ignore").set_index(keys)
    elif series.name in table or is_foreign(attributes):
        table = table.set_index(series.name if series.name in table else table.columns[0])
    if table.index.has_duplicates:
        raise DataError(f"`attributes` repeats {listing(table.index[table.index.duplicated()])}. Give each one row.")
    if table.index.nlevels != series.nlevels or not series.isin(table.index).all():
        missing = series if table.index.nlevels != series.nlevels else series[~series.isin(table.index)]
        raise DataError(f"`attributes` lacks the series {listing(missing)}. Index it by the history's columns.")
    return table.reindex(series).infer_objects()


def _times(matrices: Floats, vectors: Floats) -> Floats:
    return np.einsum("...ab,...b->...a", matrices, vectors)


def _diagonal(matrices: Floats) -> Floats:
    return np.einsum("...aa->...a", matrices)


def _inverse(information: Floats, variances: Floats) -> Floats:
    """The posterior covariance, given the data's information and independent priors."""
    precision = information.copy()
    _diagonal(precision)[...] += 1 / variances
    return np.linalg.inv(precision).astype(float, copy=False)


class Hierarchy:
    """Each series' coefficients are the table's, plus those of its groups, plus its own.

    Coefficients of one `block` share their variances, which start from the priors given and are then learnt by
    MacKay's fixed-point rule. After `learn`, `values` holds the posterior means, as series x coefficients.
    """

    def __init__(
        self, count: int, groups: list[Grouping], blocks: Ints, mean: Floats, sd: Floats, own_sd: Floats
    ) -> None:
        self.layers = [Grouping(np.zeros(count, dtype=int), np.ones(count)), *groups]
        self.same_block = (blocks[:, None] == blocks) * 1.0
        self.mean, self.own_prior = mean, own_sd**2
        self.priors = [sd**2, *[self.own_prior / 2] * len(groups)]
        self.variances, self.own_variance = list(self.priors), self.own_prior
        self.effects = [np.zeros((layer.codes.max() + 1, len(mean))) for layer in self.layers]
        self.covariances: list[Floats] = [np.zeros((*effect.shape, len(mean))) for effect in self.effects]
        self.oddness = np.ones((count, len(mean)))  # each series' own variance, over the usual one
        self.centres = self.values = np.tile(mean, (count, 1))

    def learn(self, information: Floats, score: Floats, correlation: float = 0.0, sweeps: int = SWEEPS) -> None:
        """From each series' log likelihood, score x b - b x information x b / 2.

        Where the series' errors have a `correlation`, together they say less about the table's coefficients.
        """
        for sweep in range(sweeps):
            own = self.own_variance * self.oddness
            self.own_covariance = _inverse(information, own)
            self._kept = self.own_covariance / own[:, None, :]  # the share of its centre that a series keeps
            # With its own part summed out, a series is evidence about its centre.
            weight = np.swapaxes(self._kept, 1, 2) @ information
            pull: Floats = _times(self.own_covariance, score) / own - _times(weight, self.centres)
            for k in [*range(len(self.layers))] * min(len(self.layers), 2):
                pull = self._update_layer(k, weight, pull)
            self.values = self.centres + own * pull
            if sweep < sweeps - 1:
                self._update_variances(own * pull, own * _diagonal(weight))
        if correlation > 0:
            self._discount_shared(information.mean(axis=0) / correlation / (1 - 1 / len(information)))

    def _update_layer(self, k: int, weight: Floats, pull: Floats) -> Floats:
        layer, effect, variance = self.layers[k], self.effects[k], self.variances[k]
        self.covariances[k] = _inverse(layer.sums(weight, 2), variance)
        change = _times(self.covariances[k], layer.sums(pull) - effect / variance)
        effect += change
        moved = layer.weights[:, None] * change[layer.codes]
        self.centres = self.centres + moved
        return pull - _times(weight, moved)

    def _learnt(self, squares: Floats, measured: Floats, prior: Floats) -> Floats:
        squares, measured = (x.sum(axis=0) @ self.same_block for x in (squares, measured))
        ratio, trust = (squares + 1e-12 * prior) / (measured + 1e-12) / prior, measured / (measured + CONVICTION)
        # Shrinking on the log scale lets a steady table have far smaller effects than the prior expects.
        return prior * np.where(ratio < 1, ratio**trust, 1 + trust * (ratio - 1))

    def _update_variances(self, own: Floats, measured: Floats) -> None:
        """`measured` is how far the data, and not the prior, fix each own effect."""
        for k, effect in enumerate(self.effects):
            fixed = 1 - _diagonal(self.covariances[k]) / self.variances[k]
            self.variances[k] = self._learnt(effect**2, fixed, self.priors[k])
        self.own_variance = self._learnt(own**2 / self.oddness, measured, self.own_prior)
        self.oddness = (own**2 @ self.same_block / self.own_variance + TAILS) / (measured @ self.same_block + TAILS)

    def _discount_shared(self, information: Floats) -> None:
        """Shrink the table's coefficients, as an error that all series share leaves them only this information."""
        covariance = _inverse(information, self.variances[0])
        self.values = self.values - covariance @ (self.effects[0][0] / self.variances[0])
        self.covariances[0] = self.covariances[0] + covariance

    def shared_sd(self, j: int) -> Floats:
        """The part of each series' sd for coefficient j that comes from doubt about the table's coefficients."""
        kept = self._kept[:, j]
        return np.sqrt(np.sum(kept @ self.covariances[0][0] * kept, axis=1).clip(0))

    def covariance(self) -> Floats:
        """Of each series' coefficients: series x coefficients x coefficients."""
        layers = zip(self.layers, self.covariances)
        centre = sum(layer.weights[:, None, None] ** 2 * covariance[layer.codes] for layer, covariance in layers)
        return self.own_covariance + self._kept @ centre @ np.swapaxes(self._kept, 1, 2)


def pooled(estimates: Floats, precisions: Floats, groups: list[Grouping], own_sd: float) -> Hierarchy:
    """The hierarchy of one number per series. A series with no precision takes its siblings'."""
    estimates, one = np.where(precisions > 0, estimates, 0.0), np.ones(1)
    centre = np.average(estimates, weights=precisions / (1 + precisions) + 1e-300)
    hierarchy = Hierarchy(len(estimates), groups, np.zeros(1, dtype=int), centre * one, own_sd * one, own_sd * one)
    hierarchy.learn(precisions[:, None, None], (precisions * estimates)[:, None], sweeps=2 * SWEEPS)
    return hierarchy
