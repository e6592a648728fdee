"""The effects' coefficients, by Gauss-Newton steps on the filter's one-step errors.

The level follows whatever moves slowly, so an effect is measured only on the part of its regressor that the
level has not already followed. That part is found by passing the regressor through the same filter.
"""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats, chunks
from bpsp_opt.templates.demand.effects import Term
from bpsp_opt.templates.demand.sales import Sales
from bpsp_opt.templates.demand.siblings import SWEEPS, Hierarchy

LARGEST = 7.0  # of all effects together, on the log scale: a factor of a thousand


@dataclass
class Misses:
    """A filter's one-step errors, and how far its two states followed each: periods x series."""

    relative: Floats  # the error over the mean
    weight: Floats  # its precision, less where it was doubtful
    gain: Floats
    lasting_gain: Floats

    @property
    def scores(self) -> Floats:
        """In standard deviations, with the largest cut back; 0 where there was no value."""
        return np.clip(self.relative * np.sqrt(self.weight), -4, 4)

    @property
    def correlation(self) -> float:
        """The mean over pairs of series."""
        scores = self.scores
        squares = np.sum(scores**2)
        products = np.sum(scores.sum(axis=1) ** 2) - squares
        return float(np.clip(np.nan_to_num(products / squares / (scores.shape[1] - 1), posinf=0), 0, 1))


class Regression:
    """Regressors are centred on their past means, so a level is that of an average period."""

    def __init__(self, terms: list[Term], sales: Sales) -> None:
        self.terms, self.periods, self.count = terms, sales.periods, len(sales.series)
        widths = [term.values.shape[1] for term in terms]
        self.blocks = np.repeat(np.arange(len(terms)), widths)
        self.regressors = [term.values - term.values[: self.periods].mean(axis=0) for term in terms]
        priors = (np.repeat([getattr(term, name) for term in terms], widths) * 1.0 for name in ("mean", "sd", "own_sd"))
        self.hierarchy = Hierarchy(self.count, sales.groupings, self.blocks, *priors)
        self.rows = len(sales.dates)
        self.followed = np.zeros((2, self.count, len(self.blocks)), np.float32)  # by the level now, and in the long run

    def effect(self, kind: str | None = None) -> Floats:
        """Dates x series: the sum of the effects of one kind, or of all, on the log scale."""
        total = np.zeros((self.rows, self.count))
        for k, (term, x) in enumerate(zip(self.terms, self.regressors)):
            if kind in (None, term.kind):
                values = self.hierarchy.values[:, self.blocks == k].T
                total += x[:, :, 0] @ values if x.shape[2] == 1 else np.einsum("tks,ks->ts", x, values)
        return total.clip(-LARGEST, LARGEST)

    def _rows(self, rows: slice) -> Floats:
        """Dates x series x regressors."""
        block = np.empty((rows.stop - rows.start, self.count, len(self.blocks)), np.float32)
        for k, x in enumerate(self.regressors):
            first = np.searchsorted(self.blocks, k)
            block[..., first : first + x.shape[1]] = x[rows].swapaxes(1, 2)
        return block

    def improve(self, errors: Misses, persistence: float, sweeps: int = SWEEPS) -> None:
        width = len(self.blocks)
        information, score = np.zeros((self.count, width, width)), np.zeros((self.count, width))
        self.followed[:] = 0
        now, lasting = self.followed
        for rows in chunks(self.periods, self.count * width, 1 << 24):
            block = self._rows(rows)
            gains = errors.gain[rows, :, None].astype(np.float32), errors.lasting_gain[rows, :, None].astype(np.float32)
            for x, gain, lasting_gain in zip(block, *gains):
                x -= now
                lasting += lasting_gain * x
                now += gain * x - lasting
                now *= persistence
                now += lasting
            root = np.sqrt(errors.weight[rows])
            block *= root[..., None].astype(np.float32)
            by_series = block.swapaxes(0, 1).astype(float)
            information += by_series.swapaxes(1, 2) @ by_series
            score += ((root * errors.relative[rows]).T[:, None] @ by_series)[:, 0]
        score += np.einsum("sab,sb->sa", information, self.hierarchy.values)
        self.hierarchy.learn(information, score, errors.correlation, sweeps)
        self.information, self.counts = information, np.sum(errors.weight > 0, axis=0)

    def ahead(self, fading: Floats) -> Floats:
        """Horizon x series x regressors: what the level will not have followed, as its passing part fades."""
        now, lasting = self.followed
        return self._rows(slice(self.periods, self.rows)) - lasting - fading[:, None, None] * (now - lasting)

    def optimism(self) -> Floats:
        """The factor by which fitting the effects has made each series' squared errors too small."""
        fitted = self.fitted()
        return 1 + fitted / np.maximum(self.counts - fitted, 2)

    def fitted(self) -> Floats:
        """The effective number of coefficients that each series' own errors have paid for."""
        return np.einsum("sab,sab->s", self.hierarchy.covariance(), self.information)
