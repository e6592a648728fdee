"""The curvature of a latent with a long time axis, in time and memory that grow as its length does.

A Markov path has a banded Hessian. If the latents are its steps, the Hessian is dense, but it is banded again in
their running sums. Both are tried, and a product with the true Hessian decides.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import cholesky_banded
from scipy.linalg.lapack import dtbtrs

from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.inference.curvature import times_curvature
from bpsp_opt.model.density import Density

LONG = 128  # times, from which a band is cheaper than a dense block
LAGS = (2, 14)  # how far back a time may reach: for a trend, and for two weeks of a daily season
MAX_TRACKS = 8
TOLERANCE = 0.1  # on the relative error of the whitened Hessian


def long_axes(density: Density, group: Ints) -> Ints | None:
    """Blocks x times x tracks: those coordinates of equal blocks that lie along their longest axis, if it is long."""
    if group.shape[1] < LONG:
        return None
    tracks = []
    owners = {op: (group >= span.start) & (group < span.stop) for op, span in density.spans.items()}
    lengths = {op: [n for n in density.free_shapes[op] if n <= own[0].sum()] for op, own in owners.items()}
    times = max((n for own in lengths.values() for n in own), default=0)
    for op, own in owners.items():
        if times in lengths[op] and (own == own[0]).all() and own[0].sum() % times == 0:
            coordinates, shape = group[:, own[0]], density.free_shapes[op]
            time = np.unravel_index(coordinates - density.spans[op].start, shape)[shape.index(times)]
            ordered = np.take_along_axis(coordinates, np.argsort(time, axis=1, kind="stable"), axis=1)
            tracks.append(ordered.reshape(len(group), times, -1))
    if times < LONG or not 0 < sum(track.shape[2] for track in tracks) <= MAX_TRACKS:
        return None
    return np.concatenate(tracks, axis=2)


@dataclass(frozen=True)
class BandedRoot:
    """The inverse of a banded Cholesky factor, for all blocks end to end. Rows are blocks x times x tracks."""

    tracks: Ints
    factor: Floats  # upper, in LAPACK's storage
    is_summed: bool  # whether the band is in the coordinates' running sums

    @classmethod
    def at(cls, density: Density, points: Floats, sd: Floats, tracks: Ints) -> BandedRoot | None:
        """None if the curvature has no band."""
        unit = np.median(sd[tracks], axis=1, keepdims=True)

        def product(rows: Floats) -> Floats:
            directions = np.zeros((len(rows), len(sd)))
            directions[:, tracks] = rows
            return np.mean([times_curvature(density, at, directions)[:, tracks] for at in points], axis=0)

        trial = np.random.default_rng(0).standard_normal((1, *tracks.shape))
        for lag in LAGS:
            for is_summed in (False, True):
                width = (lag + 1) * tracks.shape[2] - 1
                place = np.arange(tracks[0].size)
                # Coordinates more than two bands apart are probed together.
                probes = (place % (2 * width + 1) == np.arange(2 * width + 1)[:, None]).reshape(
                    -1, 1, *tracks.shape[1:]
                )
                columns = _transposed(product(_steps(probes * unit, is_summed)), is_summed)
                columns = columns.reshape(len(probes), len(tracks), -1)
                units = np.broadcast_to(unit, tracks.shape).reshape(len(tracks), -1)
                band = np.zeros((width + 1, *units.shape))
                for offset in range(width + 1):
                    later = place[offset:]
                    band[width - offset, :, offset:] = (
                        columns[later % len(probes), :, later - offset].T / units[:, later]
                    )
                try:
                    root = cls(tracks, cholesky_banded(band.reshape(width + 1, -1)), is_summed)
                except ValueError:  # not finite, or not positive definite
                    continue
                if np.linalg.norm(root.pull_back(product(root.colour(trial))) - trial) < TOLERANCE * trial.size**0.5:
                    return root
        return None

    def _solved(self, rows: Floats, transposed: str) -> Floats:
        return dtbtrs(self.factor, rows.reshape(len(rows), -1).T, trans=transposed)[0].T.reshape(rows.shape)

    def colour(self, white: Floats) -> Floats:
        return _steps(self._solved(white, "N"), self.is_summed)

    def pull_back(self, gradient: Floats) -> Floats:
        return self._solved(_transposed(gradient, self.is_summed), "T")


def _steps(path: Floats, is_summed: bool) -> Floats:
    return np.diff(path, axis=2, prepend=0) if is_summed else path


def _transposed(gradient: Floats, is_summed: bool) -> Floats:
    return -np.diff(gradient, axis=2, append=0) if is_summed else gradient
