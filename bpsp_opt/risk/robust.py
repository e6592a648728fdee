"""The worst expectation within a Kullback-Leibler ball (Hu and Hong, 2013)."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import number_between
from bpsp_opt.risk.measure import Epigraph, Risk, exponential_tilt

# The rate is sought this many natural logarithms either side of 1 / (the range of the losses).
SEARCH = 30.0


@dataclass(frozen=True)
class Robust(Risk):
    """The worst expectation over all distributions near the source, for `Problem(risk=...)`.

    Parameters
    ----------
    radius
        The largest Kullback-Leibler divergence from the source, in nats. For a normal loss, the result
        lies sqrt(2 x radius) standard deviations above the mean.
    over
        "outcomes" doubts the whole predictive distribution, and "latents" only the posterior.

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand}, risk=bp.Robust(0.01))
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> round(bp.solve(problem, scenarios).decision["order"], 1)
    10.0
    """

    radius: float
    over: str = "outcomes"
    cone = "exponential"

    def __post_init__(self) -> None:
        number_between("Robust's radius", self.radius, 0, np.inf)
        self._check_over()

    def tilt_rate(self, losses: Floats, weights: Floats) -> float:
        """The worst case is an exponential tilt, as steep as the radius allows."""
        from scipy.optimize import brentq

        span = np.ptp(losses[weights > 0])
        if span == 0:
            return 0.0

        def room(log_rate: float) -> float:
            return self.radius - exponential_tilt(losses, weights, np.exp(log_rate) / span)[1]

        if room(SEARCH) >= 0:  # the ball holds the distribution that is certain of the worst loss
            return float(np.exp(SEARCH) / span)
        return 0.0 if room(-SEARCH) <= 0 else float(np.exp(brentq(room, -SEARCH, SEARCH)) / span)

    def _worst_case(self, losses: Floats, weights: Floats) -> tuple[Floats, float]:
        return exponential_tilt(losses, weights, self.tilt_rate(losses, weights))[0], 0.0

    def epigraph(self, weights: Floats, unit: float) -> Epigraph:
        """The least t + radius x s for which the mean of u is at most s, where u >= s exp((loss - t) / s)."""
        count = len(weights)
        none, zeros = sparse.csr_array((count, count)), np.zeros(count)
        columns = sparse.eye_array(2 + count, format="csr")
        on_t, on_s, on_u = columns[[0] * count], columns[[1] * count], columns[2:]
        return Epigraph(
            cost=np.append([1, self.radius], zeros),
            lower=np.full(2 + count, -np.inf),
            rows=(none[[0]], sparse.csr_array([np.append([0, 1], -weights)]), np.zeros(1)),
            cones=((sparse.eye_array(count), -on_t, zeros), (none, on_s, zeros), (none, on_u, zeros)),
        )
