"""The algorithms that hand one whole program to a solver."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from bpsp_opt.algorithms.contract import SampledProgram, Solution, WarmStart
from bpsp_opt.arrays import Floats
from bpsp_opt.backends import certificate
from bpsp_opt.backends.answer import Effort
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.samples import Sample
from bpsp_opt.program.tiling import Tiling, losses_at
from bpsp_opt.recourse.program import Program
from bpsp_opt.reformulate.averages import extensive_forms
from bpsp_opt.reformulate.minimax import largest_of

EVALUATIONS = 5  # that take about as long as one solve
MICROSECONDS_PER_ENTRY = 10


class Extensive:
    """One copy of the recourse for each scenario. It always applies."""

    name = title = "extensive"
    is_for_risk = False

    def refuses(self, sampled: SampledProgram) -> str | None:
        return None

    def defers(self, sampled: SampledProgram, effort: Effort) -> str | None:
        return None

    def cost(self, program: Program) -> float:
        return max(EVALUATIONS * program.evaluator.microseconds, MICROSECONDS_PER_ENTRY * program.structure.entries)

    def solve(self, sampled: SampledProgram, effort: Effort, warm: WarmStart) -> Solution:
        program, coupling = sampled.program, sampled.coupling
        merged = sampled
        if program.structure.count:
            coupling = coupling and replace(coupling, average=coupling.average.merged())
            merged = SampledProgram(program, [average.merged() for average in sampled.averages], None, coupling)
        tiling, objectives = extensive_forms(program.structure, merged.averages, coupling)
        solution = solve_whole(merged, tiling, largest_of(objectives, program.backend.takes_cones), effort)
        if merged is sampled or solution.witness is None:
            return solution
        return replace(solution, witness=partial(_unmerged, solution.witness, sampled))


class Averaged(Extensive):
    """Only the costs of shared columns are uncertain, so there is nothing to copy: they are averaged."""

    name = title = "averaged"

    def refuses(self, sampled: SampledProgram) -> str | None:
        return "some constraint or recourse depends on the scenario" if sampled.program.structure.count else None


def solve_whole(sampled: SampledProgram, tiling: Tiling, instance: Instance, effort: Effort) -> Solution:
    """`instance` extends `tiling`, which holds the averages' samples in turn."""
    answer = sampled.program.backend.solve(instance, effort)
    solution = Solution.of(sampled.program, answer)
    if answer.z is None:
        return solution
    if sampled.coupling is not None and answer.duals is not None:
        # The tiling ends with the coupling's rows, as sums over all its scenarios.
        sums = answer.duals[tiling.rows.total :][: len(sampled.coupling.rows)]
        solution = replace(solution, prices=sums * tiling.rows.scenarios)
    return replace(solution, witness=partial(_own_losses, sampled, tiling, instance, answer.z))


def _own_losses(sampled: SampledProgram, tiling: Tiling, instance: Instance, z: Floats) -> list[Floats] | None:
    if certificate.broken_rows(instance, z).any():
        return None
    losses = losses_at(tiling.form, tiling.by_scenario(z), tiling.features)
    samples = list(dict.fromkeys(average.sample for average in sampled.averages))
    by_sample: dict[Sample, Floats] = dict(zip(samples, np.split(losses, np.cumsum([len(own) for own in samples]))))
    return [by_sample[average.sample] for average in sampled.averages]


def _unmerged(witness: Callable[[], list[Floats] | None], sampled: SampledProgram) -> list[Floats] | None:
    losses = witness()
    return losses and [own[average.sample.distinct[1]] for own, average in zip(losses, sampled.averages)]
