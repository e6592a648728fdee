"""Stochastic dual dynamic programming, in sweeps: forward to find states, and backward to price them.

Each sweep cuts afresh at all the states found so far. Old cuts would lie too low to count after a few sweeps, and
they would not hold once a price has moved.
"""

from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.periods import cuts
from bpsp_opt.periods.chain import Link, Paths, fit_chain
from bpsp_opt.periods.layout import Layout
from bpsp_opt.periods.policy import Policy
from bpsp_opt.periods.steps import Rule

STEADY = 0.15  # the share of forward paths that follow the policy as it is
WILD = 0.15  # and of those that are always shaken widely, to find larger lots
WIDE, NARROW = (0.4, 2.5), (0.1, 0.3)  # ranges of a shake, in usual sizes of its column
FAR = 500  # usual sizes out goes one first trial, so that some cut says that more is not always better
MEMORY = 0.3  # of the last sweep, in the average decision


class Learner:
    """Each sweep replaces `policy` by a better one. `states` has all the trials so far, as columns x trials."""

    def __init__(self, layout: Layout, paths: Paths, atoms: int, rng: np.random.Generator) -> None:
        self.layout, self.paths, self.rng = layout, paths, rng
        self.chains = [self._chain(k, atoms) for k in range(len(layout.kinds))]
        self.states = np.zeros((len(layout.plan.z), 0))
        self.prices = layout.planned_prices
        self.bound = -np.inf  # on the chain, no policy costs less
        self._centre = layout.plan.z
        self.learn(whole=False)

    def _chain(self, k: int, atoms: int) -> list[Link]:
        own, paths = self.layout.kinds[k].features, self.paths
        paths = Paths(paths.features[own], paths.weights, paths.ends[own])
        reads = [step.reads for step in self.layout.steps[k]]
        stages = self.layout.stages
        chain = fit_chain(paths, stages.features[own[0]], reads, atoms)
        # Stock in whole units could not follow the mean of a cell of counts.
        if stages.whole_recourse[self.layout.kinds[k].columns].any():
            return [link.on_sample(paths.features[:, read]) for link, read in zip(chain, reads)]
        return chain

    @cached_property
    def _units(self) -> list[Floats]:
        """Each block's median cost."""
        costs, units = np.abs(self.layout.costs(self.prices).at(self.paths.mean)[:, 0]), []
        for kind in self.layout.kinds:
            own = np.pad(np.sort(costs[kind.columns], axis=1), ((0, 0), (1, 0)))
            middle = own[np.arange(len(kind)), -1 - (own > 0).sum(axis=1) // 2]
            units.append(np.where(middle > 0, middle, costs.max() or 1.0))
        return units

    def explore(self, count: int, trust: float) -> None:
        """Find that many more trial states, near those of the policy.

        A policy with few cuts swings between extremes, where cuts teach little. So with a `trust` of 0 its decisions
        are pulled towards their average, which starts at the plan, and shaken widely. At 1 they are only nudged.
        """
        layout, form, steering, rng = self.layout, self.layout.stages.form, self.layout.stages.steering, self.rng
        steady = int(np.ceil(STEADY * count)) if self.states.size else 0
        pull = (1 - trust) * rng.random(count) * (np.arange(count) >= steady) if steady else np.ones(count)
        widths = np.where(rng.random(count) < WILD, 1, 1 - trust)
        low, high = np.log(NARROW)[:, None] + widths * np.log(np.divide(WIDE, NARROW))[:, None]

        def perturb(stage: int, z: Floats) -> None:
            columns = steering[layout.stages.columns[steering] == stage]
            own = z[columns] + pull * (self._centre[columns, None] - z[columns])
            shakes = np.exp(rng.uniform(low, high, own.shape)) * rng.standard_normal(own.shape)
            shakes[:, : steady if stage else 1] = 0  # at the start all paths agree, and a copy would teach nothing
            shakes[:, -1] = shakes[:, -1] if steady else FAR
            own += shakes * layout.plan.sizes[columns, None]
            own = np.where(form.integer[columns, None], np.floor(own + rng.random(own.shape)), own)
            z[columns] = own.clip(form.lower[columns, None], form.upper[columns, None])

        chosen = rng.choice(len(self.paths.weights), count, p=self.paths.weights)
        run = self.policy.run(self.paths.features[:, chosen], after=perturb)
        self.states = np.hstack([self.states, run.z])
        if steady:
            self._centre = self._centre + MEMORY * (run.z.mean(axis=1) - self._centre)
            # A tying row's price moves half way to what it took to clear that row.
            first = len(layout.levels)
            self.prices = np.append(
                self.prices[:first], (self.prices[first:] + run.prices[:, :steady].mean(axis=1)) / 2
            )

    def learn(self, whole: bool) -> None:
        """A backward pass. Without `whole` integers its cuts lie under the true future cost, and give a bound."""
        costs, rules = self.layout.costs(self.prices), []
        is_bounding = self.states.size > 0 and not whole
        for steps, chain, unit in zip(self.layout.steps, self.chains, self._units):
            later: list[Rule] = []
            for stage in reversed(range(len(steps))):
                step = steps[stage]
                found = none = cuts.no_cost(len(unit), chain[stage].classes.count, step.outgoing.shape[1])
                if self.states.size and not all(rule.step.is_idle for rule in later):
                    states = self.states[step.outgoing].swapaxes(1, 2)
                    found = cuts.cuts_at(states if states.size else states[:, :1], later[-1], chain[stage + 1], whole)
                    has_cost = np.asarray((found[..., -2] > 0).any(axis=2))
                    if not has_cost.all():  # every trial was a dead end
                        found, is_bounding = np.concatenate([found, none * ~has_cost[..., None, None]], axis=2), False
                    found = cuts.useful(found, states)
                later.append(Rule(step, step.affine(costs[step.columns.ravel()]), unit, found))
            rules.append(later[::-1])
        self.policy = Policy(self.layout, self.chains, rules, self.prices)
        if is_bounding:
            self.bound = max(self.bound, self._promised())

    def _promised(self) -> float:
        """What the policy's cuts say that it will cost."""
        layout, policy, mean = self.layout, self.policy, self.paths.mean
        total = layout.stages.form.offset.at(mean)[0, 0] + policy.prices @ layout.priced.rhs.at(mean)[:, 0]
        total += layout.stages.form.cost.base @ (layout.plan.z * layout.is_settled)
        for k, (kind, rules) in enumerate(zip(layout.kinds, policy.rules)):
            moves = rules[0].moves(policy.cases(k, 0, layout.plan.z[:, None], mean[kind.features]))
            total += np.where(moves.is_feasible, moves.values, -np.inf) @ rules[0].unit
        return float(total)
