"""The parts of a demand model that move with time: the level, the noise and the lulls. Each holds its priors."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.errors import ModelError, number_between


@dataclass(frozen=True)
class Level:
    """A level that drifts for good, swings and returns, and sometimes steps.

    Each series has a posterior over all pairs of a drift and a swing, under a prior learnt from all series.

    Parameters
    ----------
    drifts, swings : sequences of float
        The sds of a period's lasting and passing change, as multiples of the series' noise.
    persistence : float
        The share of a swing that is left after one period.
    memory : float
        The periods over which evidence on a series' pace fades.
    steps : float
        The chance that a surprising value is the first at a new level.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 28), pd.date_range("2024-01-01", periods=28, freq="D"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Level(drifts=(0.01, 0.04), swings=(0.0,))])
    """

    drifts: tuple[float, ...] = (0.01, 0.04, 0.12, 0.35, 1.0)
    swings: tuple[float, ...] = (0.0, 0.25, 0.6, 1.3)
    persistence: float = 0.7
    memory: float = 100.0
    steps: float = 0.2

    def __post_init__(self) -> None:
        for name in ("drifts", "swings"):
            sds = np.asarray(getattr(self, name))
            if (
                sds.ndim != 1
                or not len(sds)
                or sds.dtype.kind not in "iuf"
                or not (np.isfinite(sds) & (sds >= 0)).all()
            ):
                raise ModelError(f"Level's {name} must be a sequence of numbers, zero or more; not {sds}.")
        number_between("Level's persistence", self.persistence, 0, 1)
        number_between("Level's memory", self.memory, 1, np.inf)
        number_between("Level's steps", self.steps, 0, 1)


@dataclass(frozen=True)
class Noise:
    """How far sales scatter about their mean: a ratio of variance to mean for each series.

    Parameters
    ----------
    own_sd : float
        How far a series' log ratio is expected to be from that of siblings as busy. The table revises it.
    memory : float
        The periods over which a calm or a rough spell fades.
    power : float
        The variance beyond a Poisson's grows as this power of the mean.
    outliers : float
        The chance that a value has nothing to do with the level.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 28), pd.date_range("2024-01-01", periods=28, freq="D"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Noise(outliers=0.01)])
    """

    own_sd: float = 0.5
    memory: float = 15.0
    power: float = 1.4
    outliers: float = 0.001

    def __post_init__(self) -> None:
        number_between("Noise's own_sd", self.own_sd, 0, np.inf)
        number_between("Noise's memory", self.memory, 1, np.inf)
        number_between("Noise's power", self.power, 0, 3)
        number_between("Noise's outliers", self.outliers, 0, 1)


@dataclass(frozen=True)
class Lulls:
    """Runs of zeros in which the level waits, as when an item is off the shelf. The table revises both chances.

    Parameters
    ----------
    start : float
        The chance per period that a lull begins.
    end : float
        The chance that it ends after one period. After n periods, the chance is this over n.

    Examples
    --------
    >>> sales = pd.Series(np.resize([9, 12, 10, 14, 11], 28), pd.date_range("2024-01-01", periods=28, freq="D"))
    >>> model = bp.demand_model(sales, parts=[bp.demand.Lulls(start=0.02)])
    """

    start: float = 0.005
    end: float = 0.5

    def __post_init__(self) -> None:
        number_between("Lulls' start", self.start, 0, 1)
        number_between("Lulls' end", self.end, 0, 1)
