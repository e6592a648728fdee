"""`Policy`: a rule for every step, run forward on paths of outcomes."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats, Ints, Mask
from bpsp_opt.periods.chain import Link
from bpsp_opt.periods.layout import Layout
from bpsp_opt.periods.sharing import Sharing
from bpsp_opt.periods.steps import Cases, Rule

NEVER = -1


@dataclass(frozen=True)
class Run:
    """By path on the last axis. `stuck` is the first stage with no feasible move, and `prices` those of the ties."""

    z: Floats
    stuck: Ints
    prices: Floats


@dataclass(frozen=True)
class Policy:
    """`rules` and `chains` go by kind and then by stage. The cuts were learnt at these `prices` of the priced rows."""

    layout: Layout
    chains: list[list[Link]]
    rules: list[list[Rule]]
    prices: Floats

    @property
    def fears_dead_ends(self) -> bool:
        return any((rule.cuts[..., -2] == 0).any() for rules in self.rules for rule in rules)

    def run(
        self,
        features: Floats,
        given: Floats | None = None,
        after: Callable[[int, Floats], None] | None = None,
        until: int | None = None,
        exact: bool = False,
    ) -> Run:
        """Each stage sees only the features revealed by then.

        Columns take their `given` values, where those are not NaN. `after` may change them at the end of each stage.
        It stops before the stage `until`. With `exact`, blocks that compete now are solved as one program.
        """
        layout, count = self.layout, features.shape[1]
        stages = layout.stages
        z, stuck = np.zeros((len(stages.columns), count)), np.full(count, NEVER)
        prices = np.zeros((len(layout.ties), count))
        own_features = [features[kind.features] for kind in layout.kinds]
        for stage in range(until or stages.count):
            columns, ties = np.flatnonzero(stages.columns == stage), layout.ties_at(stage)
            fixed = None if given is None else np.broadcast_to(given[columns], (len(columns), count))
            if stage or fixed is None or np.isnan(fixed).any():
                paths = slice(count if stage else 1)  # nothing has been seen yet, so one path speaks for all
                chosen, is_feasible, prices[ties] = self._stage(stage, z[:, paths], own_features, exact and not stage)
                z[columns] = np.where(
                    is_feasible & ~layout.is_settled[columns, None], chosen[columns], layout.plan.z[columns, None]
                )
                stuck[(stuck == NEVER) & ~is_feasible] = stage
            if fixed is not None:
                z[columns] = np.where(np.isnan(fixed), z[columns], fixed)
            if after is not None:
                after(stage, z)
        return Run(z, stuck, prices)

    def _stage(self, stage: int, z: Floats, features: list[Floats], exact: bool) -> tuple[Floats, Mask, Floats]:
        layout, ties = self.layout, self.layout.ties_at(stage)
        acting = [k for k, rules in enumerate(self.rules) if not rules[stage].step.is_idle]
        cases = [self.cases(k, stage, z, features[k][:, :, : z.shape[1]]) for k in acting]
        room = layout.limits[ties, None] - layout.uses[ties] @ z  # this stage's columns are still zero
        learnt = self.prices[len(layout.levels) + ties]
        sharing = Sharing([self.rules[k][stage] for k in acting], cases, room.T, learnt)
        moves, is_feasible, prices = sharing.solve(exact)
        chosen = np.zeros(z.shape)
        for k, own in zip(acting, moves):
            chosen[self.rules[k][stage].step.columns] = own.swapaxes(1, 2)
        return chosen, is_feasible, prices.T

    def cases(self, kind: int, stage: int, z: Floats, features: Floats) -> Cases:
        """Every block's on every path, block by block."""
        step, link = self.rules[kind][stage].step, self.chains[kind][stage]
        classes = link.classes.of(features)
        state, known = z[step.incoming], link.known(features[:, step.reads], classes)
        block = np.repeat(np.arange(len(classes)), z.shape[1])
        state, known = (each.swapaxes(1, 2).reshape(len(block), each.shape[1]) for each in (state, known))
        return Cases(block, state, known, classes.ravel())
