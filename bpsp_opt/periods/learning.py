"""Stochastic dual dynamic programming, in sweeps: forward to find states, and backward to price them."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.periods import cuts
from bpsp_opt.periods.chain import Link, Paths, fit_chain
from bpsp_opt.periods.layout import Layout
from bpsp_opt.periods.policy import NEVER, Policy, Run
from bpsp_opt.periods.steps import Affine, Rule

STEADY=0.25
PULL=1
SHAKEN=0.5
MEMORY=0.3
SMALLEST_SHAKE, LARGEST_SHAKE = 0.05, 4.0  # of a column's usual size


class Learner:
    """Each sweep replaces `policy` by a better one. It remembers all the trial `states`, as columns x trials."""

    def __init__(self, layout: Layout, paths: Paths, atoms: int, rng: np.random.Generator) -> None:
        self.layout, self.paths, self.rng = layout, paths, rng
        self.chains = [self._chain(k, atoms) for k in range(len(layout.kinds))]
        self.states = np.zeros((len(layout.plan.z), 0))
        self.prices = layout.planned_prices
        self._centre = layout.plan.z
        self.was_stuck = False  # whether the last forward pass met a dead end
        self._bounding: Policy | None = None  # the last policy, if its cuts all lie under the true future cost
        self.policy = self.learn(0, 0, whole=False)

    def _chain(self, k: int, atoms: int) -> list[Link]:
        own, paths = self.layout.kinds[k].features, self.paths
        paths = Paths(paths.features[own], paths.weights, paths.ends[own])
        reads = [step.reads for step in self.layout.steps[k]]
        return fit_chain(paths, self.layout.stages.features[own[0]], reads, atoms)

    @cached_property
    def mean(self) -> Floats:
        return self.paths.features @ self.paths.weights

    @cached_property
    def _units(self) -> list[Floats]:
        """Each block's median cost."""
        costs, units = np.abs(self.layout.costs(self.prices).at(self.mean[:, None])[:, 0]), []
        for kind in self.layout.kinds:
            ordered, paying = np.sort(costs[kind.columns], axis=1), (costs[kind.columns] > 0).sum(axis=1)
            ordered = np.pad(ordered, ((0, 0), (1, 0)))
            middle = ordered[np.arange(len(kind)), ordered.shape[1] - 1 - paying // 2]
            units.append(np.where(middle > 0, middle, costs.max() or 1.0))
        return units

    def explore(self, count: int) -> None:
        """Find that many more trial states: the policy's own on some paths, and others near them.

        A policy with few cuts swings between extremes, where cuts teach little. So on most paths its decisions are
        pulled towards their average so far, which starts at the plan; and they are shaken, to try both sides.
        """
        layout, form, rng = self.layout, self.layout.stages.form, self.rng
        is_first = not self.states.size
        steady = 0 if is_first else int(STEADY * count)
        pull = np.ones(count) if is_first else rng.random(count) * PULL
        pull[:steady] = 0

        def perturb(stage: int, z: Floats) -> None:
            columns = np.flatnonzero(layout.stages.columns[: form.decisions] == stage)
            own = z[columns] + pull * (self._centre[columns, None] - z[columns])
            scales = SMALLEST_SHAKE * (LARGEST_SHAKE / SMALLEST_SHAKE) ** rng.random(own.shape)
            scales *= rng.standard_normal(own.shape) * (rng.random(own.shape) < (SHAKEN if stage else 1))
            scales[:, : steady if stage else 1] = 0  # at the start all paths agree, and a copy would teach nothing
            own += scales * layout.plan.sizes[columns, None]
            own = np.where(form.integer[columns, None], np.floor(own + rng.random(own.shape)), own)
            z[columns] = own.clip(form.lower[columns, None], form.upper[columns, None])

        chosen = rng.choice(len(self.paths.weights), count, p=self.paths.weights)
        run = self.policy.run(self.paths.features[:, chosen], after=perturb)
        self.was_stuck = bool((run.stuck[:1] != NEVER).any())
        if steady:
            self._follow_prices(run, steady)
            self._centre = self._centre + MEMORY * (run.z.mean(axis=1) - self._centre)
        self.states = np.hstack([self.states, run.z])

    def _follow_prices(self, run: Run, steady: int) -> None:
        """A tying row's price moves half way to what it took to clear that row."""
        ties = slice(len(self.layout.levels), None)
        self.prices = np.append(self.prices[: ties.start], (self.prices[ties] + run.prices[:, :steady].mean(axis=1)) / 2)

    def learn(self, new: int, most: int, whole: bool) -> Policy:
        """Cuts at the `new` states are added to the old. If those no longer hold, up to `most` states are cut afresh."""
        old = self._bounding
        old = old if old is not None and not whole and np.array_equal(old.prices, self.prices) else None
        states = self.states[:, -(most if old is None else new) :]
        costs, rules, is_bounding = self.layout.costs(self.prices), [], most > 0 and not whole
        for k, (steps, chain, unit) in enumerate(zip(self.layout.steps, self.chains, self._units)):
            later: list[Rule] = []
            for stage in reversed(range(len(steps))):
                step, classes = steps[stage], chain[stage].classes.count
                found = none = cuts.no_cost(len(unit), classes, step.outgoing.shape[1])
                if later and most and not later[-1].step.is_idle:
                    found = cuts.cuts_at(states[step.outgoing].swapaxes(1, 2), later[-1], chain[stage + 1], whole)
                    found = found if old is None else np.concatenate([found, old.rules[k][stage].cuts], axis=2)
                    if not (has_cost := (found[..., -2] > 0).any(axis=2)).all():  # every trial was a dead end
                        found, is_bounding = np.concatenate([found, none * ~has_cost[..., None, None]], axis=2), False
                    found = cuts.useful(found, self.states[step.outgoing].swapaxes(1, 2))
                own: Affine = step.affine(costs[step.columns.ravel()])
                later.append(Rule(step, own, unit, found))
            rules.append(later[::-1])
        self.policy = Policy(self.layout, self.chains, rules, self.prices)
        self._bounding = self.policy if is_bounding else None
        return self.policy

    def bound(self) -> float:
        """No policy costs less on the chain. It is known only just after a sweep with relaxed integers."""
        if (policy := self._bounding) is None:
            return -np.inf
        layout, mean = self.layout, self.mean[:, None]
        total = layout.stages.form.offset.at(mean)[0, 0] + policy.prices @ layout.priced.rhs.at(mean)[:, 0]
        for k, (kind, rules) in enumerate(zip(layout.kinds, policy.rules)):
            moves = rules[0].moves(policy.cases(k, 0, layout.plan.z[:, None], mean[kind.features]))
            total += np.where(moves.is_feasible, moves.values, -np.inf) @ rules[0].unit
        return float(total)
