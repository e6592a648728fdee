"""Batches from a posterior, and how many scenarios a job can afford.

Costs are estimated from sizes, never timed, so that a seed fixes the result on any machine.
"""

from collections.abc import Iterator
from itertools import cycle

import numpy as np

from bpsp_opt.arrays import power_of_two
from bpsp_opt.errors import ModelError
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.sampling import generator, stretched
from bpsp_opt.scenarios import Scenarios
from bpsp_opt.solvers.samples import Sample

SOLVING, FRESH, CALIBRATING, BOUNDING, LEVELS = range(5)  # independent streams of one seed
REPLICATES = 8
MOST = 1 << 18
COUPLED_ENTRIES = 16_000
HELD_VALUES = 1 << 25  # in one batch
SOLVE_PER_EVALUATION = {"averaged": 1, "separable": 10, "cutting planes": 10, "extensive": 5}


class Sampler:
    def __init__(self, job: Job, posterior: Posterior, seed: int) -> None:
        self.job, self.posterior, self.seed = job, posterior, seed
        self.predictive = posterior.predictive(job.names)
        self.size = max(self.predictive.size, job.inputs.count)

    def affordable(
        self, seconds: float, least: int, most: int = MOST, solving: bool = False, coupled: bool = True
    ) -> int:
        engine = self.job.engine
        each = engine.evaluator.microseconds
        if solving:
            route = engine.routes[0]
            each = max(each * SOLVE_PER_EVALUATION[route], 10 * engine.entries * (route == "extensive"))
        is_tuned = solving and self._is_tuned
        if coupled and (self.job.relaxed.ties or is_tuned):
            has_integers = solving and engine.form.integer.any()
            each += 3 * (engine.entries + 3) * (8 if is_tuned else 1) * (30 if has_integers else 1)
        each += self.predictive.microseconds + 0.002 * self.job.inputs.count
        return power_of_two(seconds * 1e6 / each, least, max(least, most))

    @property
    def _is_tuned(self) -> bool:
        return self.job.levels is not None and self.job.levels.is_coupled

    def cap(self, least: int) -> int:
        """The most scenarios to solve on. Branching on many integers, with coupled rows, soon takes minutes."""
        engine = self.job.engine
        if (self.job.relaxed.ties or self._is_tuned) and engine.form.integer.sum() > 8:
            return max(least, COUPLED_ENTRIES // max(engine.entries, 1))
        return min(self.affordable(100, least, solving=True), max(least, self.largest_batch))

    @property
    def largest_batch(self) -> int:
        return power_of_two(HELD_VALUES / self.size, 32, MOST)

    def _scenarios(self, n: int, rng: np.random.Generator, centred: bool) -> Scenarios:
        if not (self.job.is_over_latents and self.predictive.outcome_width):
            return self.predictive.at(self.predictive.points(n, rng, centred))
        repeats = power_of_two(np.sqrt(n), 2, 64) if self.predictive.belief.width else max(1, n // 2)
        return self.nested(max(2, n // repeats // 2 * 2), repeats, rng, centred)

    def nested(self, draws: int, repeats: int, rng: np.random.Generator, centred: bool) -> Scenarios:
        outer, inner = self.predictive.nested_points(draws, repeats, rng, centred)
        return self.predictive.given(self.predictive.belief.latents(outer), inner, repeats)

    def for_solving(self, n: int) -> Batch:
        return self.job.batch(self._scenarios(n, generator(self.seed, SOLVING, n), centred=True))

    def stressed(self, n: int, factor: float) -> Sample:
        """The solving batch, with every scenario `factor` times as far out."""
        points = stretched(self.predictive.points(n, generator(self.seed, SOLVING, n), centred=True), factor)
        return Sample(self.job.inputs.features(self.predictive.at(points), drop_invalid=True))

    def independent(self, n: int, *stream: int) -> Batch:
        return self.job.batch(self._scenarios(n, generator(self.seed, *stream), centred=False))

    def for_levels(self) -> list[Batch]:
        """Replicates large enough to see each chance constraint fail a few hundred times."""
        rarest = min(1 - event.level for event in self.job.relaxed.events)
        wanted = max(
            self.affordable(0.3, 256, coupled=False),
            min(500 / rarest, self.affordable(20, 256, 4 * MOST, coupled=False)),
        )
        total = min(wanted, 2 * HELD_VALUES / self.size)
        if total * rarest < 20:
            raise ModelError(
                f"A level of {1 - rarest:g} cannot be confirmed on the {total:,.0f} scenarios that this job "
                "affords. Lower it."
            )
        return [self.independent(int(total // REPLICATES), LEVELS, i) for i in range(REPLICATES)]

    def replicas(self, count: int) -> list["Sampler"]:
        """On independent parts of a refined posterior, so that their spread holds its error too. May be fewer."""
        parts = self.posterior.belief.independent(count)
        whole = self.posterior.belief
        return [self if p is whole else Sampler(self.job, self.posterior.holding(p, "part"), self.seed) for p in parts]

    def fresh(self, total: int) -> Iterator[Batch]:
        """Independently shifted batches that no decision has seen. Their spread gives the standard error."""
        count = REPLICATES * int(np.ceil(4 * total / self.largest_batch / REPLICATES))
        return (
            replica.independent(max(2, total // count), FRESH, total, i)
            for i, replica in zip(range(count), cycle(self.replicas(REPLICATES)))
        )

    def fresh_count(self, solved_on: int = 0) -> int:
        """A risk over latents has only one value for each group of scenarios, so it needs more."""
        is_nested = self.job.is_over_latents and self.predictive.outcome_width
        cheap = self.affordable(1, 256, 1 << 21) if is_nested else self.affordable(0.05, 256, 1 << 16)
        return max(cheap, min(4 * solved_on, self.affordable(30, 256, 4 * MOST)))
