"""The entropic risk measure."""

from dataclasses import dataclass

import numpy as np
from scipy.special import logsumexp

from bpsp_opt.arrays import Array
from bpsp_opt.errors import number_between
from bpsp_opt.risk.measure import Risk


@dataclass(frozen=True)
class Entropic(Risk):
    """log E[exp(gamma x loss)] / gamma: the certainty equivalent under constant risk aversion."""

    gamma: float
    over: str = "outcomes"

    def __post_init__(self) -> None:
        number_between("Entropic's gamma", self.gamma, 0, np.inf)
        self._check_over()

    def _tilt(self, losses: Array, weights: Array) -> tuple[Array, float]:
        excess = self.gamma * (losses - weights @ losses)
        log_mean = logsumexp(excess, b=weights)
        tilted = weights * np.exp(np.minimum(excess - log_mean, 700))
        return tilted, float(log_mean - tilted @ excess) / self.gamma
