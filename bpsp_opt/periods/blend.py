"""`Blend`: a weighted mean of policies, which meets targets that no single price meets exactly.

With counts, a policy jumps from missing a fill rate to beating it as the price rises. In a linear program the mean of
two policies' moves is feasible too, and its cost and fill rate are the means of theirs.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, sum_by
from bpsp_opt.backends.answer import Effort
from bpsp_opt.backends.backend import Backend
from bpsp_opt.periods.chain import Paths
from bpsp_opt.periods.policy import NEVER, Policy, Run
from bpsp_opt.periods.stages import components
from bpsp_opt.program.form import AT_LEAST, EQUAL
from bpsp_opt.program.instance import Instance
from bpsp_opt.reformulate.units import typical_cost


@dataclass(frozen=True)
class Blend:
    """`shares` is policies x columns. Each policy follows its own states, and `mean` is any one path."""

    policies: list[Policy]
    shares: Floats
    mean: Floats

    @property
    def microseconds(self) -> float:
        return sum(policy.microseconds for policy in self.policies)

    @cached_property
    def _firsts(self) -> Floats:
        """Each policy's columns of the first stage."""
        return np.array([policy.run(self.mean, until=1, exact=True).z for policy in self.policies])

    def run(self, features: Floats, given: Floats | None = None, until: int | None = None, exact: bool = False) -> Run:
        """Where something other than the blend's own first move is `given`, all the policies go on from that."""
        is_first = self.policies[0].layout.stages.columns[:, None] == 0
        starts = list(np.where(is_first, self._firsts, np.nan))
        if given is not None:
            own = np.where(is_first, self._mixed(self._firsts), np.nan)[: len(given)]
            starts = starts if np.allclose(given, own, equal_nan=True) else [given] * len(starts)
        runs = [policy.run(features, start, until=until) for policy, start in zip(self.policies, starts)]
        stuck = np.array([run.stuck for run in runs])
        stuck = np.where(stuck == NEVER, stuck.max(axis=0), stuck).min(axis=0)
        return replace(runs[0], z=self._mixed(np.array([run.z for run in runs])), stuck=stuck)

    def _mixed(self, z: Floats) -> Floats:
        return np.einsum("pc,pcs->cs", self.shares, z)


def cheapest_blend(policies: list[Policy], paths: Paths, margins: Floats) -> Blend | None:
    """One that beats each level by its margin on these paths. Products that share no row each get their own shares."""
    layout, (features, weights) = policies[0].layout, paths[:2]
    form, levels = layout.stages.form, layout.levels
    runs = [(policy, run.z) for policy in policies if ((run := policy.run(features)).stuck == NEVER).all()]
    if not runs:
        return None
    group = np.unique(components(form, np.ones(len(form.matrix), bool))[1][form.shape[0] :], return_inverse=True)[1]
    terms, count = levels.terms, group.max() + 1
    costs, entries = form.cost.at(features), terms.value.at(features)
    cost = np.concatenate([sum_by(group, (costs * z) @ weights) for _, z in runs])
    places, shape = (terms.row, group[terms.column]), (len(levels), count)
    achieved = sparse.hstack(
        [sparse.csr_array(((entries * z[terms.column]) @ weights, places), shape) for _, z in runs]
    )
    matrix = sparse.csr_array(sparse.vstack([achieved, sparse.hstack([sparse.eye_array(count)] * len(runs))]))
    sense = np.repeat([AT_LEAST, EQUAL], np.array(shape))
    rhs, zeros = np.append(levels.rhs.weighted(features, weights) + margins, np.ones(count)), np.zeros(len(cost))
    sizes = abs(matrix).max(axis=1).toarray().ravel().clip(1e-300)
    matrix = sparse.csr_array(matrix / sizes[:, None])
    instance = Instance(cost / typical_cost(cost), zeros, zeros + 1, zeros > 0, matrix, sense, rhs / sizes)
    if (found := Backend("").solve(instance, Effort()).z) is None:
        return None
    shares = found.reshape(len(runs), count).clip(0)
    used = np.flatnonzero(shares.any(axis=1))
    return Blend([runs[k][0] for k in used], (shares / shares.sum(axis=0))[used][:, group], paths.mean)
