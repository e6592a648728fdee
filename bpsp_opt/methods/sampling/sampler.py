"""Batches from a posterior, and how many scenarios a job can afford.

Costs are estimated from sizes, never timed, so that a seed fixes the result on any machine.
"""

from collections.abc import Iterator
from functools import cached_property
from itertools import cycle

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import SampledProgram
from bpsp_opt.arrays import power_of_two
from bpsp_opt.errors import ModelError
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.job import TOL, Batch, Job
from bpsp_opt.program.samples import Average, Sample
from bpsp_opt.sampling import generator, stretched
from bpsp_opt.scenarios import Scenarios

SOLVING, FRESH, CALIBRATING, BOUNDING, LEVELS, QUANTILES, PROBING = range(7)  # independent streams of one seed
REPLICATES = 8
MOST = 1 << 18  # scenarios to solve on
FEWEST_FRESH = 256
HELD_VALUES = 1 << 25  # in one batch
MOST_REPEATS = 64  # outcomes for each draw of the latents, under a risk over latents

# Nominal seconds of work. Under a time limit, no single step gets more than `TIME_SHARE` of what is left.
LARGEST_SOLVE_SECONDS = 100
FRESH_SECONDS, NESTED_FRESH_SECONDS, LONGEST_FRESH_SECONDS = 0.05, 1, 30
AMPLE_FRESH_SECONDS = 1  # past this, there are only as many fresh scenarios as were solved on
TIED_FRESH_SECONDS = 1  # targets on recourse are dear to judge, and a small sample would pass one that is missed
LEVEL_SECONDS, LONGEST_LEVEL_SECONDS = 0.3, 20
TIME_SHARE = 0.25
# The one sample of a dear program: what it usually gets, and what it gets at least if that is not too much.
ONE_SOLVE, SMALL_SOLVE, FEWEST_TIED = (0.1, 128, 1 << 14), (1.0, 128, 256), 32

# An extensive form with rows across scenarios, in microseconds for each entry, and what multiplies that.
COUPLED_MICROSECONDS, TUNING_SOLVES, BRANCHING = 3, 8, 30
COUPLED_INTEGERS, COUPLED_ENTRIES = 8, 16_000  # with more integers than that, a larger one takes minutes
PRICES_TRIED = 6  # by one evaluation of recourse that must keep a row on average
FEATURE_MICROSECONDS = 0.002

# How often a chance constraint should be seen to fail: to tune it, and at the very least.
WANTED_FAILURES, FEWEST_FAILURES = 500, 20


class Sampler:
    def __init__(self, job: Job, posterior: Posterior, seed: int) -> None:
        self.job, self.posterior, self.seed = job, posterior, seed
        self.predictive = posterior.predictive(job.names)
        self.size = max(self.predictive.size, job.inputs.count)

    def to_solve(self, seconds: float, least: int, most: int = MOST) -> int:
        """How many scenarios can be drawn and solved on in about that time."""
        job, program = self.job, self.job.program
        each = job.planner.for_large_samples(SampledProgram(program)).cost(program)
        if self._is_tied:
            solves = TUNING_SOLVES if self._is_tuned else 1
            each += self._coupled_cost * solves * (BRANCHING if program.form.integer.any() else 1)
        return self._affordable(seconds, each, least, most)

    def to_evaluate(self, seconds: float, least: int, most: int = MOST) -> int:
        """How many can be drawn and have a decision evaluated on them."""
        service = self.job.service
        each = self.job.program.evaluator.microseconds * (PRICES_TRIED if service.needs_prices else 1)
        each += self._coupled_cost * (service.needs_joint_solves or (service.needs_prices and bool(self.job.risk)))
        return self._affordable(seconds, each, least, most)

    def _affordable(self, seconds: float, microseconds: float, least: int, most: int) -> int:
        each = microseconds + self.predictive.microseconds + FEATURE_MICROSECONDS * self.job.inputs.count
        each += self.job.inputs.microseconds
        seconds = min(seconds, TIME_SHARE * clock.seconds_left())
        return power_of_two(seconds * 1e6 / each, least, max(least, most))

    @property
    def _coupled_cost(self) -> float:
        return COUPLED_MICROSECONDS * (self.job.program.structure.entries + 3)  # the rows add a few entries

    @cached_property
    def _is_tied(self) -> bool:
        return self.job.needs_tied_solves()

    @property
    def _is_tuned(self) -> bool:
        return self.job.levels is not None and self.job.levels.ties_scenarios

    def for_one_solve(self, tol: float) -> int:
        """For a program that is too dear to solve on growing samples. Regret falls as one over the size."""
        seconds, least, most = ONE_SOLVE
        seconds /= TUNING_SOLVES if self.job.levels is not None and self.job.levels.is_dear else 1
        least = max(self.to_solve(*SMALL_SOLVE), power_of_two(2 * FEWEST_FAILURES / self._rarest_failure, least, most))
        return min(
            power_of_two(self.to_solve(seconds, least, most) * max(TOL / tol, 1), 1, MOST), self.cap(FEWEST_TIED)
        )

    def cap(self, least: int) -> int:
        """The most scenarios to solve on."""
        program = self.job.program
        if self._is_tied and program.form.integer.sum() > COUPLED_INTEGERS:
            return max(least, COUPLED_ENTRIES // max(program.structure.entries, 1))
        with clock.unlimited():  # a deadline stops the growth by itself, and then says so
            return min(self.to_solve(LARGEST_SOLVE_SECONDS, least), max(least, self.largest_batch))

    @property
    def largest_batch(self) -> int:
        return power_of_two(HELD_VALUES / self.size, 32, MOST)

    @property
    def is_nested(self) -> bool:
        return self.job.is_over_latents and self.predictive.outcome_width > 0

    def _scenarios(self, n: int, rng: np.random.Generator, centred: bool) -> Scenarios:
        clock.check()
        if not self.is_nested:
            return self.predictive.at(self.predictive.points(n, rng, centred))
        repeats = power_of_two(np.sqrt(n), 2, MOST_REPEATS) if self.predictive.belief.width else max(1, n // 2)
        outer, inner = self.predictive.nested_points(max(2, n // repeats // 2 * 2), repeats, rng, centred)
        return self.predictive.given(self.predictive.belief.latents(outer), inner, repeats)

    def for_solving(self, n: int) -> Batch:
        return self.job.batch(self._scenarios(n, generator(self.seed, SOLVING, n), centred=True))

    def stressed(self, n: int, factor: float) -> Sample:
        """The solving batch, with every scenario `factor` times as far out, less those that cannot occur."""
        points = stretched(self.predictive.points(n, generator(self.seed, SOLVING, n), centred=True), factor)
        features, is_valid = self.job.inputs.checked_features(self.predictive.at(points))
        return Sample(features[:, is_valid])

    def independent(self, n: int, *stream: int) -> Batch:
        return self.job.batch(self._scenarios(n, generator(self.seed, *stream), centred=False))

    @property
    def _rarest_failure(self) -> float:
        return min((1 - event.level for event in self.job.relaxed.events), default=1.0)

    def for_levels(self, stream: int) -> list[Average]:
        """Replicates large enough to see each chance constraint fail a few hundred times."""
        each, rarest = self.job.program.evaluator.microseconds, self._rarest_failure
        most = self._affordable(LONGEST_LEVEL_SECONDS, each, FEWEST_FRESH, 4 * MOST)
        wanted = max(self._affordable(LEVEL_SECONDS, each, FEWEST_FRESH, MOST), min(WANTED_FAILURES / rarest, most))
        if clock.is_limited():
            wanted = max(wanted, FEWEST_FAILURES / rarest + 1)
        total = min(wanted, 2 * HELD_VALUES / self.size)
        if total * rarest < FEWEST_FAILURES:
            raise ModelError(
                f"A level of {1 - rarest:g} cannot be confirmed on the {total:,.0f} scenarios that this job "
                "affords. Lower it."
            )
        return [self.independent(int(total // REPLICATES), stream, i).average for i in range(REPLICATES)]

    def replicas(self, count: int) -> list[Sampler]:
        """On independent parts of a refined posterior, so that their spread holds its error too. May be fewer."""
        whole = self.posterior.belief
        parts = whole.independent(count)
        return [self if p is whole else Sampler(self.job, self.posterior.holding(p, "part"), self.seed) for p in parts]

    def fresh(self, total: int, *stream: int) -> Iterator[Batch]:
        """Independently shifted batches that no decision has seen. Their spread gives the standard error."""
        count = REPLICATES * int(np.ceil(4 * total / self.largest_batch / REPLICATES))
        for i, replica in zip(range(count), cycle(self.replicas(REPLICATES))):
            yield replica.independent(max(2, total // count), FRESH, total, i, *stream)

    def fresh_count(self, solved_on: int) -> int:
        """Four times the solving sample if that is affordable, and enough to see each level fail."""
        if self.is_nested:  # there is only one value for each group of scenarios
            cheap = self.to_evaluate(NESTED_FRESH_SECONDS, FEWEST_FRESH, 8 * MOST)
        else:
            seconds = TIED_FRESH_SECONDS if self.job.relaxed.ties_scenarios else FRESH_SECONDS
            cheap = self.to_evaluate(seconds, FEWEST_FRESH, MOST // 4)
        ample = 4 * solved_on
        if not (self.job.relaxed or self.is_nested):  # with no target to confirm, more would only narrow the error
            ample = max(solved_on, min(ample, self.to_evaluate(AMPLE_FRESH_SECONDS, FEWEST_FRESH, 4 * MOST)))
        wanted = max(ample, power_of_two(4 * FEWEST_FAILURES / self._rarest_failure, 1, 4 * MOST))
        return max(cheap, min(wanted, self.to_evaluate(LONGEST_FRESH_SECONDS, FEWEST_FRESH, 4 * MOST)))
