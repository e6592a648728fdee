"""`PolicyJob`: a job in which a decision is followed by a policy, and not by recourse that sees the whole future."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, chunks, quietly
from bpsp_opt.errors import Error, ModelError, SolverError, listing
from bpsp_opt.methods.job import Batch, Job, Source
from bpsp_opt.methods.sampling.assessment import Assessment, assess
from bpsp_opt.periods import diagnosis
from bpsp_opt.periods.blend import Blend
from bpsp_opt.periods.chain import Paths
from bpsp_opt.periods.layout import Rows, planned
from bpsp_opt.periods.policy import NEVER, OwnPolicy, Policy
from bpsp_opt.periods.stages import Stages, staged, with_remembered_outcomes
from bpsp_opt.periods.training import Trained, train
from bpsp_opt.periods.tree import Tree
from bpsp_opt.program.entries import Triplets
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.instance import violation
from bpsp_opt.program.problem import Problem
from bpsp_opt.program.relaxations import OnAverage
from bpsp_opt.program.samples import Sample
from bpsp_opt.program.tiling import losses_at
from bpsp_opt.recourse.service import Achieved, as_written
from bpsp_opt.reformulate.relaxed import TOLERANCE
from bpsp_opt.reformulate.units import FEASIBILITY, TYPICAL_SIZE
from bpsp_opt.sampling import generator
from bpsp_opt.scenarios import Scenarios

HELD_VALUES = 1 << 23  # of the columns' values on the paths that are run at once
ROW_SHARE = 1e-7  # of a row's terms, by which rounding may miss it
PARTINGS = 12  # the last periods, in which paths part to show a row that only foresight could meet
EXPLORING = 7  # a stream of the seed


class PolicyJob(Job):
    """`given` has the scaled columns that are fixed now, and NaN for the others. On a solved `tree` all are known."""

    is_over_time = True

    def __init__(
        self, problem: Problem, source: Source, solver: Any, tol: float, seed: int, algorithm: str | None = None
    ) -> None:
        _refuse_risk(problem)
        super().__init__(problem, source, solver, tol)
        form, rows = self.relaxed.form, self.relaxed.averaged
        if not form.is_linear:
            raise ModelError(
                "`time` needs a linear program, with or without integers. Write squares, norms and other curves as "
                "piecewise-linear terms, or leave `time` out to fix every period now."
            )
        if (equalities := rows[form.sense[rows] == EQUAL]).size:
            raise ModelError(
                f"With `time`, `OnAverage` needs an inequality, and {form.row_names[equalities[0]]} is none."
            )
        self.algorithm = _checked(algorithm, isinstance(source, Scenarios), self.reading.own_algorithm)
        self.learner = "sddp" if algorithm == "sddp" else self.reading.own_algorithm or "sddp"
        self.seed, self.timing = seed, self.reading.timing(problem.time)
        levels, units = Rows.of(form, rows), self.program.units.columns
        self.levels_scaled = Rows(
            Triplets(levels.terms.row, levels.terms.column, levels.terms.value.times(units[levels.terms.column])),
            levels.rhs,
        )
        # The averaged rows take part, since they may define columns that a reader added.
        whole = staged(form, self.timing, self.inputs, self.program.typical.sizes[:, None])
        self.stages: Stages = replace(whole, form=self.program.form, rows=whole.rows[self.relaxed.kept])
        self.given: Floats = np.full(form.shape[1], np.nan)
        self.policy: Policy | Blend | OwnPolicy | None = None
        self.tree: tuple[Tree, Floats, Paths] | None = None
        self._ran: dict[int, Floats] = {}

    def learn(self, paths: Paths, is_sample: bool) -> Trained:
        """Find a policy on these paths. The decision to take now is its own, unless a tree has given one."""
        stages, trace = self.stages.without_empty_rows(), self.planner.trace
        if self.learner == "sddp" or self.tree is not None:
            stages = with_remembered_outcomes(stages, self.program.typical.sizes)
            trained = train(stages, self.levels_scaled, paths, is_sample, generator(self.seed, EXPLORING), trace)
        else:
            policy = OwnPolicy(self.reading.own_policy(paths.features, paths.weights), self.program.units.columns)
            trace.record(self.learner, len(paths.weights), "done")
            with clock.overtime():  # by Jensen's inequality, nothing beats the best plan for the mean
                trained = Trained(policy, planned(stages, self.levels_scaled, paths.mean[:, 0])[1].value, [])
        self.policy, self._paths = trained.policy, paths
        return trained

    def decide_now(self) -> Floats:
        """The decision, in the user's units, with NaN for the entries of later periods."""
        assert self.policy is not None
        first = self.policy.run(self._paths.mean, until=1, exact=True)
        if first.stuck[0] != NEVER:
            raise self._dead_end(self._paths.mean[:, 0], None, "in some of the scenarios")
        self.given = np.where(self.stages.columns == 0, first.z[: len(self.given), 0], np.nan)
        return self.decision

    @property
    def decision(self) -> Floats:
        return self.program.to_users(self.given[: self.reading.form.decisions])

    def run(self, features: Floats) -> Floats:
        """The scaled columns x paths. They are NaN from the stage at which a path has no feasible move."""
        width = len(self.given)
        return np.hstack([self._run(features[:, part]) for part in chunks(features.shape[1], width, HELD_VALUES)])

    def _run(self, features: Floats) -> Floats:
        given = self.given[:, None] if self.tree is None else self.tree[0].moves(self.tree[1], features)
        if not np.isnan(given).any():
            return np.broadcast_to(given, (len(given), features.shape[1]))
        if self.policy is None:
            assert self.tree is not None
            self.learn(self.tree[2], is_sample=False)
        assert self.policy is not None
        run = self.policy.run(features, given)
        is_lost = (run.stuck != NEVER) & (self.stages.columns[:, None] >= run.stuck)
        z = np.where(is_lost, np.nan, run.z[: len(given)])
        self._check(z, features, np.where(run.stuck == NEVER, self.stages.count, run.stuck))
        # A row with no columns of its own may be all that failed.
        z[:, (run.stuck != NEVER) & ~is_lost.any(axis=0)] = np.nan
        return z

    @quietly
    def _check(self, z: Floats, features: Floats, ends: Ints) -> None:
        """The policy's moves are held to the program's own rows, so that its value is one that can be had.

        `ends` has the stage before which each path stopped.
        """
        form = self.stages.form
        rows = Rows(form.matrix, form.rhs)
        left, right = rows.sides(z, features)
        missed = violation(form.sense[:, None], left - right) - ROW_SHARE * (np.abs(left) + np.abs(right))
        is_broken = (missed > TYPICAL_SIZE * FEASIBILITY) & (self.stages.rows[:, None] < ends)
        if (wrong := np.flatnonzero(is_broken.any(axis=1))).size:
            raise SolverError(
                f"The policy broke the constraint {form.row_names[wrong[0]]}, whose numbers are too far apart in size "
                "for it. Lower any big M in it."
            )

    def losses_on(self, x: Floats, sample: Sample) -> Floats:
        return self._losses(self.run(sample.features), sample.features)

    def losses(self, x: Floats, batch: Batch) -> Floats:
        return self.losses_on(x, batch.sample)

    def _losses(self, z: Floats, features: Floats) -> Floats:
        return np.nan_to_num(losses_at(self.stages.form, z, features), nan=np.inf)

    def assessed(self, batches: Sequence[Batch]) -> Assessment:
        """Batches are run as one, which is quicker. It raises if some path has no feasible move."""
        features = np.hstack([batch.sample.features for batch in batches])
        z = self.run(features)
        self.refuse_dead_ends(z, features)
        self._ran = dict(zip(map(id, batches), np.split(z, np.cumsum([len(batch) for batch in batches]), axis=1)))
        return assess(self, self.decision, batches)

    def outcome(self, x: Floats, batch: Batch) -> tuple[Floats, Achieved | None]:
        z, features, rows = self._ran.pop(id(batch)), batch.sample.features, self.relaxed.averaged
        if not rows.size:
            return self._losses(z, features), None
        left, right = (side @ batch.weights for side in self.levels_scaled.sides(z, features))
        signs, names = as_written(self.relaxed.form, rows), [str(self.relaxed.form.row_names[row]) for row in rows]
        slack = 10 * TOLERANCE * (self.relaxed.row_sizes[rows] + np.abs(right))
        achieved = Achieved(
            names, signs * right + 0.0, signs * left + 0.0, left - right, slack, np.zeros(len(rows), bool)
        )
        return self._losses(z, features), achieved

    def refuse_dead_ends(self, z: Floats, features: Floats) -> None:
        if (stuck := np.flatnonzero(np.isnan(z).any(axis=0))).size:
            where = f"on {len(stuck):,} of {z.shape[1]:,} paths"
            raise self._dead_end(features[:, stuck[0]], z[:, stuck[0]], where)

    def _dead_end(self, features: Floats, before: Floats | None, where: str) -> Error:
        """The policy may have stopped for fear of a later outcome. Then the extreme paths show which row it was."""
        is_seen = self.stages.features <= (
            0 if before is None else self.stages.columns[~np.isnan(before)].max(initial=0) + 1
        )
        ends = (np.where(is_seen, features, end) for end in self._extremes)
        paths = [features, *ends]
        blamed = (path for path in paths if diagnosis.blamed_row(self.stages, path, before) is not None)
        if (path := next(blamed, None)) is not None:
            return diagnosis.of_path(self.stages, path, where, before)
        # Each path could be met with foresight, so the fault shows only where paths part.
        partings = np.arange(1, self.stages.count)[-PARTINGS:]
        forks = [np.where(self.stages.features < t, features, end) for t in partings for end in self._extremes]
        tree = Tree(self.stages, self.levels_scaled, np.column_stack(forks), np.full(len(forks), 1 / len(forks)))
        return diagnosis.of_tree(tree, levels=False)

    @cached_property
    def _extremes(self) -> Floats:
        paths = self._paths
        sampled = np.column_stack([paths.features.min(axis=1), paths.features.max(axis=1)])
        return np.where(np.isnan(paths.ends), sampled, paths.ends).T[::-1]


def _checked(algorithm: str | None, is_given: bool, own: str | None) -> str | None:
    known = ["sddp", *["extensive"] * is_given, *[own] * bool(own)]
    if algorithm not in (None, *known):
        raise ModelError(f"algorithm={algorithm!r} does not apply with `time`. Use {listing(known)}, or leave it out.")
    return algorithm


def _refuse_risk(problem: Problem) -> None:
    if problem.risk is not None:
        raise ModelError(
            f"risk={problem.risk} does not carry over to `time`: a plan that is best by it today is not tomorrow. "
            "Leave it out, and price the bad cases with a steeper cost."
        )
    for item in problem.relax:
        if not isinstance(item, OnAverage) or item.tail is not None:
            name = "bp.OnAverage with a `tail`" if isinstance(item, OnAverage) else "bp.Chance"
            raise ModelError(f"{name} does not carry over to `time`. Ask for a fill rate with a plain bp.OnAverage.")
