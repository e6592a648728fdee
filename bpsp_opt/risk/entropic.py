"""The entropic risk measure."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import number_between
from bpsp_opt.risk.measure import Epigraph, Risk, exponential_tilt


@dataclass(frozen=True)
class Entropic(Risk):
    """The certainty equivalent under constant risk aversion, log E[exp(gamma x loss)] / gamma.

    Parameters
    ----------
    gamma
        The aversion to risk, per unit of the objective.
    over
        "outcomes" guards against a bad day, and "latents" against a wrong estimate.

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand}, risk=bp.Entropic(0.1))
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> round(bp.solve(problem, scenarios).decision["order"], 1)
    9.3
    """

    gamma: float
    over: str = "outcomes"
    cone = "exponential"
    has_fixed_tilt = True

    def __post_init__(self) -> None:
        number_between("Entropic's gamma", self.gamma, 0, np.inf)
        self._check_over()

    def tilt_rate(self, losses: Floats, weights: Floats) -> float:
        return self.gamma

    def _worst_case(self, losses: Floats, weights: Floats) -> tuple[Floats, float]:
        tilted, divergence = exponential_tilt(losses, weights, self.gamma)
        return tilted, -divergence / self.gamma

    def epigraph(self, weights: Floats, unit: float) -> Epigraph:
        """The least t for which the mean of u is at most 1, where u >= exp(gamma x (loss - t))."""
        count, rate = len(weights), self.gamma * unit
        each, none = sparse.eye_array(count), sparse.csr_array((count, count))
        on_t = sparse.hstack([np.ones((count, 1)), none])
        return Epigraph(
            cost=np.append(1, np.zeros(count)),
            lower=np.full(1 + count, -np.inf),
            rows=(none[[0]], sparse.csr_array([np.append(0, -weights)]), np.ones(1)),
            cones=(
                (rate * each, -rate * on_t, np.zeros(count)),
                (none, 0 * on_t, np.ones(count)),
                (none, sparse.eye_array(count, 1 + count, k=1), np.zeros(count)),
            ),
        )
