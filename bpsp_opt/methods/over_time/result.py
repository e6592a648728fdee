"""`PolicyResult`: what `solve` returns for a problem with `time`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import MAX_SCENARIOS, Floats
from bpsp_opt.errors import ModelError, whole_number
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.job import Source, check_arguments
from bpsp_opt.methods.over_time.job import PolicyJob
from bpsp_opt.methods.result import Result
from bpsp_opt.scenarios import Scenarios, check_size

PATHS = 1000  # drawn from a posterior by default, unless that would take more than a few seconds
SECONDS, FEWEST_PATHS = 3.0, 100


class PolicyResult(Result):
    """The decision to take now, and a policy for the later periods that never sees the future.

    It has the attributes of `Result`, with these meanings.

    Attributes
    ----------
    decision
        What must be fixed now. The entries of later periods are NaN.
    value, stderr
        What the policy is worth over all the periods. For a posterior they come from fresh paths.
    bound, gap
        A bound on the value of any policy. On a tree of scenarios it is proven. Otherwise it holds for the Markov
        chain that stood in for the source, and with later integers relaxed; so the status is then "local".
    """

    job: PolicyJob

    @property
    def _bound_title(self) -> str:  # type: ignore[override]
        titles = {"sddp": "Bound on a Markov chain of them", "rollout": "Bound, were demand certain"}
        return titles.get(self.algorithm, Result._bound_title)

    def simulate(
        self, source: Source | None = None, n_scenarios: int | None = None, seed: int = 0
    ) -> dict[str, Floats]:
        """Run the policy, period by period, on paths of outcomes.

        Parameters
        ----------
        source
            `Scenarios`, or a `Posterior` to draw them from. By default it is the source that was solved under.
        n_scenarios
            How many paths to draw from a posterior. By default 1,000, or fewer for a large program.
        seed
            The same seed draws the same paths.

        Returns
        -------
        dict
            Each variable's name to its values, with scenarios on axis 0 and then the variable's own axes.

        Examples
        --------
        >>> order, stock, demand = cp.Variable(2, name="order"), cp.Variable(2, name="stock"), cp.Parameter(2)
        >>> rows = [order >= 0, stock == cp.cumsum(order - demand)]
        >>> program = cp.Problem(cp.Minimize(cp.sum(cp.pos(stock) + 4 * cp.neg(stock))), rows)
        >>> problem = bp.Problem(program, [order], {"demand": demand}, [stock], time=[order, stock, demand])
        >>> result = bp.solve(problem, bp.Scenarios({"demand": [[1, 1], [1, 3], [3, 1], [3, 3]]}))
        >>> result.simulate(bp.Scenarios({"demand": [[1, 3], [3, 3]]}))["order"]
        array([[3., 1.],
               [3., 3.]])
        """
        source = source if source is not None else self.scenarios if self.posterior is None else self.posterior
        check_arguments(self.job.problem, source)
        scenarios = source if isinstance(source, Scenarios) else self._drawn(source, n_scenarios, seed)
        check_size(len(scenarios), len(self.job.given))
        z = self._columns(self.job.sample(scenarios).features)
        return {name: spread.of(z) for name, spread in self.job.timing.variables.items()}

    def _drawn(self, posterior: Posterior, n: int | None, seed: int) -> Scenarios:
        if n is None:
            each = 1.0 if self.job.policy is None else self.job.policy.microseconds
            n = int(np.clip(SECONDS * 1e6 / each, FEWEST_PATHS, PATHS))
        return posterior.scenarios(whole_number("n_scenarios", n, most=MAX_SCENARIOS), seed)

    def _columns(self, features: Floats) -> Floats:
        """In the user's units, by path on the last axis."""
        job = self.job
        z = job.run(features)
        job.refuse_dead_ends(z, features)
        z = z * job.program.units.columns[:, None]
        return job.relaxed.subtotals.restored(z, features) + 0.0

    def load(self, scenario: int | Mapping[str, Any] | Scenarios) -> Any:
        """Put one path of outcomes, and all that the policy does on it, into the program."""
        features = self.job.sample(self._single(scenario)).features
        return self.job.reading.store(self._columns(features)[:, 0], features[:, 0])

    @property
    def duals(self) -> dict[Any, Any]:
        raise _not_over_time("`duals`")

    def explain(self) -> pd.DataFrame:
        raise _not_over_time("`explain`")

    def marginal_value(self, parameter: Any, step: float = 1, time_limit: float | None = None) -> Any:
        raise _not_over_time("`marginal_value`")


def _not_over_time(name: str) -> ModelError:
    return ModelError(f"{name} does not carry over to a problem with `time`. Compare two solves, as bp.sweep does.")
