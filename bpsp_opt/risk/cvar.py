"""Conditional value at risk."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import number_between
from bpsp_opt.risk.measure import Epigraph, Risk


@dataclass(frozen=True)
class CVaR(Risk):
    """Conditional value at risk: the mean of the worst cases, for `Problem(risk=...)`.

    Parameters
    ----------
    level
        The worst 1 - level of cases count. For a program that maximises, they are the lowest.
    weight
        The objective is (1 - weight) x the mean + weight x the mean of the worst cases.
    over
        "outcomes" guards against a bad day, and "latents" against a wrong estimate.

    Examples
    --------
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand}, risk=bp.CVaR(0.8))
    >>> scenarios = bp.Scenarios({"demand": [2, 4, 6, 8, 10]})
    >>> round(bp.solve(problem, scenarios).decision["order"], 1)
    10.0
    """

    level: float
    weight: float = 1.0
    over: str = "outcomes"
    cone = "linear"

    def __post_init__(self) -> None:
        number_between("CVaR's level", self.level, 0, 1)
        if not (isinstance(self.weight, int | float) and self.weight in (0, 1)):
            number_between("CVaR's weight, unless it is 0 or 1,", self.weight, 0, 1)
        self._check_over()

    @property
    def tail_share(self) -> float:
        return 1 - self.level

    def _worst_case(self, losses: Floats, weights: Floats) -> tuple[Floats, float]:
        worst_first = np.argsort(-losses, kind="stable")
        filled = np.minimum(np.cumsum(weights[worst_first]) / self.tail_share, 1)
        tail = np.empty(len(losses))
        tail[worst_first] = np.diff(filled, prepend=0)
        return (1 - self.weight) * weights + self.weight * tail, 0.0

    def epigraph(self, weights: Floats, unit: float) -> Epigraph:
        """Rockafellar and Uryasev's: a threshold, and each loss's excess over it."""
        count = len(weights)
        each = sparse.eye_array(count)
        return Epigraph(
            cost=self.weight * np.append(1, weights / self.tail_share),
            lower=np.append(-np.inf, np.zeros(count)),
            rows=(-each, sparse.hstack([np.ones((count, 1)), each]), np.zeros(count)),
            mean_share=1 - self.weight,
        )
