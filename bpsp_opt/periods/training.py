"""From sampled paths to a policy: which sweeps run, and how large they are.

Work is estimated from sizes and never timed, so that a seed fixes the result.
"""

from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.trace import Trace
from bpsp_opt.arrays import Floats, power_of_two
from bpsp_opt.periods import diagnosis
from bpsp_opt.periods.blend import Blend, cheapest_blend
from bpsp_opt.periods.blocks import tying_rows
from bpsp_opt.periods.chain import Paths
from bpsp_opt.periods.layout import Layout, Rows, planned
from bpsp_opt.periods.learning import Learner
from bpsp_opt.periods.policy import NEVER, OwnPolicy, Policy
from bpsp_opt.periods.stages import Stages
from bpsp_opt.program.tiling import losses_at
from bpsp_opt.progress import progress
from bpsp_opt.recourse.program import unbounded

SECONDS = 2.0  # nominal, for the largest backward pass
FEWEST_ATOMS, MOST_ATOMS = 18, 400
FEWEST_STATES, MOST_STATES = 24, 1024
SWEEPS = 5  # at least, each with twice the states of the last; the first has no fewer than `FIRST_STATES`
FIRST_STATES = 6
SETTLED = 0.003  # of what uncertainty costs: a bound that rose less than this has settled
RISING, PATIENCE = 0.02, 8  # and one that rose more than this gets up to so many times the seconds
HULL_SWEEPS = 3
JOINT_STATES, JOINT_INTEGERS = 10, 3  # up to which products are also tried as one block
JUDGING_SECONDS, FEWEST_JUDGED, MOST_JUDGED = 0.3, 64, 4096  # paths on which policies are compared or tuned
MENDING_SWEEPS = 8
PRICE_STEPS, PRICE_FACTOR, FINEST_STEP = 24, 3.0, 0.01  # the search for the prices of levels, in logarithms
EXPLORING_STEPS = 5
BLENDED = 6  # of the last policies in the search for prices


@dataclass(frozen=True)
class Trained:
    """`bound` holds on the chain that the policy was learnt on."""

    policy: Policy | Blend | OwnPolicy
    bound: float
    history: list[dict[str, float]]
    is_late: bool = False


def train(
    stages: Stages, levels: Rows, paths: Paths, is_sample: bool, rng: np.random.Generator, trace: Trace
) -> Trained:
    """If the paths are only a sample, levels are met with a margin for that."""
    stages, plan = planned(stages, levels, paths.mean[:, 0])
    tying = tying_rows(stages)
    layouts = [Layout(stages, levels, tying, plan)]
    # Prices cannot see that products will compete by chance. One block can, but only if it is small.
    if tying.any() and _is_small(stages):
        layouts.append(Layout(stages, levels, np.zeros_like(tying), plan))
    found: list[tuple[float, Trained]] = []
    for layout in layouts:
        with suppress(*[clock.OutOfTime] * bool(found)), clock.portion(len(layouts) - len(found)):
            training = _Training(layout, paths, is_sample, rng, trace)
            trained = training.run()
            with clock.overtime():
                found.append((training.cost(trained.policy) if len(layouts) > 1 else 0.0, trained))
    return replace(min(found, key=lambda pair: pair[0])[1], bound=max(trained.bound for _, trained in found))


def _is_small(stages: Stages) -> bool:
    terms = stages.form.matrix
    carried = np.unique(terms.column[stages.rows[terms.row] > stages.columns[terms.column]])
    integers = int(np.bincount(stages.columns, stages.form.integer).max())
    return len(carried) <= JOINT_STATES * stages.count and integers <= JOINT_INTEGERS


class _Training:
    def __init__(self, layout: Layout, paths: Paths, is_sample: bool, rng: np.random.Generator, trace: Trace) -> None:
        self.layout, self.paths, self.is_sample, self.trace = layout, paths, is_sample, trace
        stages = layout.stages
        self.whole = bool(stages.form.integer[stages.columns > 0].any()) and layout.affords_integers
        # Prices for levels take many sweeps, so each must be smaller.
        work = SECONDS * 1e6 / layout.microseconds(self.whole) / (4 if len(layout.levels) else 1)
        self.learner = Learner(layout, paths, int(np.clip(2 * np.sqrt(work), FEWEST_ATOMS, MOST_ATOMS)), rng)
        atoms = max(np.mean([link.leads_to.shape[1] for link in chain]) for chain in self.learner.chains)
        self.most = int(np.clip(work / atoms, FEWEST_STATES, MOST_STATES))
        self.utmost = min(PATIENCE * work / atoms, MOST_STATES) * (not len(layout.levels))
        count = power_of_two(JUDGING_SECONDS * 1e6 / layout.microseconds(True), FEWEST_JUDGED, MOST_JUDGED)
        self.judged = paths.thinned(count, rng)
        self.history: list[dict[str, float]] = []
        self.best: Policy | Blend | None = None

    def run(self) -> Trained:
        try:
            with progress("Learning") as self._step:
                self._refuse_fractions()
                self._converge()
                self._refuse_unbounded()
                if len(self.layout.levels):
                    self._meet_levels()
                self._mend_dead_ends()
        except clock.OutOfTime:
            if self.best is None:
                with clock.overtime(0.5):
                    self._sweep(FIRST_STATES, 0, False)
            self.trace.record("sddp", len(self.paths.weights), "time_limit")
        assert self.best is not None
        return Trained(self.best, self.learner.bound, self.history, clock.is_late())

    @property
    def _states(self) -> int:
        return self.learner.states.shape[1]

    def _sweep(self, more: int, trust: float, whole: bool) -> None:
        if more > 0:
            self.learner.explore(more, trust)
        self.learner.learn(whole)
        self.best = self.learner.policy
        self.history.append({"states": self._states, "bound": self.learner.bound})
        detail = f"{self._states} states, {'with' if whole else 'without'} later integers"
        self.trace.record("sddp", len(self.paths.weights), "swept", detail)
        self._step()

    def _converge(self) -> None:
        """First for a bound, with integers relaxed. Then with them whole, since set-ups and packs change the policy."""
        relaxed = self.most // (1 if not self.whole else 2 if self.most > FEWEST_STATES else 4)
        sizes = [size for k in range(SWEEPS, -1, -1) if (size := relaxed >> k) >= FIRST_STATES]
        for sweep, size in enumerate(sizes):
            before = self.learner.bound
            self._sweep(size - self._states, min(max(sweep - 1, 0) / 3, 1), False)
            at_stake = self.learner.bound - self.layout.plan.value
            if size >= 2 * FEWEST_STATES and self.learner.bound - before <= SETTLED * at_stake < np.inf:
                self.most = min(self.most, 2 * size)
                break
        while not self.whole and 2 * self._states <= self.utmost and self._is_rising():
            self._sweep(self._states, 1, False)
        if self.whole:
            self._follow_integers()

    def _follow_integers(self) -> None:
        """Slopes at fixed integers can mislead where those are counts and not set-ups, so the better policy stays."""
        relaxed = self.learner.policy
        count = HULL_SWEEPS if FEWEST_STATES < self.most <= MOST_STATES // 4 else HULL_SWEEPS - 1
        for sweep in range(count):
            self._sweep((self.most - self._states) // (count - sweep), 1 - 0.5 * (sweep == 0), True)
        if not len(self.layout.levels) and self.cost(relaxed) < self.cost(self.learner.policy):
            self.best = self.learner.policy = relaxed
            self.whole = False

    def _is_rising(self) -> bool:
        """Whether the last sweep raised the bound so much that the policy is still poor, as with long lead times."""
        before, bound = (step["bound"] for step in self.history[-2:])
        return bound - before > RISING * abs(bound - self.layout.plan.value)

    def _refuse_fractions(self) -> None:
        """Whole stock cannot follow a fractional demand, and branching would take long to find that on every path."""
        stages, features = self.layout.stages, self.judged.features[:, :FIRST_STATES]
        if not stages.whole_recourse.any() or (self.learner.policy.run(features).stuck == NEVER).any():
            return
        if diagnosis.blamed_row(stages, features[:, 0]) is not None:
            raise diagnosis.of_path(stages, features[:, 0], "with its integer variables whole")

    def _refuse_unbounded(self) -> None:
        """The plan for the mean has a limit. But with uncertain prices or yields, some paths may gain without one."""
        form, (features, weights) = self.layout.stages.form, self.judged[:2]
        if form.cost.uncertain.any() or form.matrix.value.uncertain.any():
            run = self.learner.policy.run(features)
            gains = (run.stuck == NEVER).all() and losses_at(form, run.z, features) @ weights < self.layout.plan.value
            if gains and self.layout.runs_away(run.z):
                raise unbounded()

    def cost(self, policy: Policy | Blend | OwnPolicy) -> float:
        run = policy.run(self.judged.features)
        losses = losses_at(self.layout.stages.form, run.z, self.judged.features)
        return float(losses @ self.judged.weights) if (run.stuck == NEVER).all() else np.inf

    def _meet_levels(self) -> None:
        """Each level's price is raised while it is missed and lowered while it is beaten, in steps that shrink."""
        learner, levels, (features, weights) = self.learner, self.layout.levels, self.judged[:2]
        own = slice(len(levels))
        logs = np.log(np.maximum(learner.prices[own], self.layout.usual_prices(self.paths.mean)))
        steps, last = np.full(len(levels), np.log(PRICE_FACTOR)), np.zeros(len(levels))
        least, best, recent = np.inf, None, deque[Policy](maxlen=BLENDED)
        for step in range(PRICE_STEPS):
            learner.prices = np.append(np.exp(logs), learner.prices[own.stop :])
            self._sweep(self._states // 4 * (step < EXPLORING_STEPS), 0.7, self.whole)
            recent.append(learner.policy)
            z = learner.policy.run(features).z
            surplus = np.subtract(*levels.sides(z, features))
            mean = surplus @ weights
            doubt = np.sqrt((surplus - mean[:, None]) ** 2 @ weights * (weights @ weights))
            margins = self.is_sample * doubt
            room = mean - margins
            if (room >= 0).all() and (cost := float(losses_at(self.layout.stages.form, z, features) @ weights)) < least:
                least, best = cost, learner.policy
            self.best = best or learner.policy
            sides = np.where(room < 0, 1.0, -1.0) * ((room < 0) | (room > doubt / 4))
            steps, last = np.where(sides * last < 0, steps / 2, steps), np.where(sides != 0, sides, last)
            if step >= PRICE_STEPS // 2 or ((steps < FINEST_STEP) | (sides == 0)).all():
                if best is not None:
                    break
                sides, steps = sides.clip(0), np.maximum(1.5 * steps, FINEST_STEP)  # from here, only upwards
            logs += sides * steps
        if self.whole:
            learner.learn(whole=False)  # for a bound at these prices
        elif not self.layout.stages.form.integer.any():
            policies = [policy for policy in (*recent, best) if policy is not None]
            self.best = cheapest_blend(policies, self.judged, margins) or self.best

    def _mend_dead_ends(self) -> None:
        """States from which no move was feasible become trials, until the policy avoids them."""
        if not isinstance(self.best, Policy):  # a blend has none on these paths
            return
        for _ in range(MENDING_SWEEPS if self.best.fears_dead_ends else 0):
            run = self.best.run(self.judged.features)
            stuck: Floats = run.z[:, run.stuck != NEVER]
            if not stuck.size or (run.stuck == 0).all():
                return
            self.learner.states = np.hstack([self.learner.states, stuck[:, :FEWEST_STATES]])
            self.learner.prices = self.best.prices
            self._sweep(FIRST_STATES, 1, self.whole)
