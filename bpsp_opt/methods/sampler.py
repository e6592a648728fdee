"""Batches from a posterior, and how many scenarios a job can afford.

Costs are estimated from sizes, never timed, so that a seed fixes the result on any machine.
"""

from collections.abc import Iterator

import numpy as np

from bpsp_opt.arrays import Array, power_of_two
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.sampling import generator, stretched
from bpsp_opt.solvers.samples import Sample

SOLVING, FRESH, CALIBRATING, BOUNDING = range(4)  # independent streams of one seed
REPLICATES = 8
MOST = 1 << 18
HELD_VALUES = 1 << 25  # in one batch
SOLVE_PER_EVALUATION = {"averaged": 1, "separable": 10, "cutting planes": 10, "extensive": 5}


class Sampler:
    def __init__(self, job: Job, posterior: Posterior, seed: int) -> None:
        self.job, self.posterior, self.seed = job, posterior, seed
        self.predictive = posterior.predictive(job.names)
        self.size = max(self.predictive.size, job.inputs.count)

    def affordable(self, seconds: float, least: int, most: int = MOST, solving: bool = False) -> int:
        engine = self.job.engine
        each = engine.evaluator.microseconds
        if solving:
            route = engine.routes[0]
            each = max(each * SOLVE_PER_EVALUATION[route], 10 * engine.entries * (route == "extensive"))
        each += self.predictive.microseconds + 0.002 * self.job.inputs.count
        return power_of_two(seconds * 1e6 / each, least, max(least, most))

    @property
    def largest_batch(self) -> int:
        return power_of_two(HELD_VALUES / self.size, 32, MOST)

    def _points(self, n: int) -> Array:
        return self.predictive.points(n, generator(self.seed, SOLVING, n), centred=True)

    def for_solving(self, n: int) -> Batch:
        return self.job.batch(self.predictive.at(self._points(n)))

    def stressed(self, n: int, factor: float) -> Sample:
        """The solving batch, with every scenario `factor` times as far out."""
        return Sample(self.job.inputs.features(self.predictive.at(stretched(self._points(n), factor)), drop_invalid=True))

    def independent(self, n: int, *stream: int) -> Batch:
        return self.job.batch(self.predictive.at(self.predictive.points(n, generator(self.seed, *stream))))

    def fresh(self, total: int) -> Iterator[Batch]:
        """Independently shifted batches that no decision has seen. Their spread gives the standard error."""
        count = max(REPLICATES, int(np.ceil(4 * total / self.largest_batch)))
        return (self.independent(max(2, total // count), FRESH, total, i) for i in range(count))

    def fresh_count(self, solved_on: int = 0) -> int:
        return max(self.affordable(0.05, 256, 1 << 16), min(4 * solved_on, self.affordable(30, 256, 4 * MOST)))
