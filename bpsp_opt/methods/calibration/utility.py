"""The utility of the model risk G that tilts q: its logarithm for LCVB, and gamma x G for RSVB."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import ModelError
from bpsp_opt.methods.calibration.tilting import Draws
from bpsp_opt.methods.job import Job

ZERO = 1e-9  # a G below this share of the typical one is zero
CANCELLING = 1e-3  # of the least loss counts towards that typical size, since regret is a difference from it
UNSEEN = 1000  # without an inner sample, a G of zero stands for the mean G over this


class NotPositive(Exception):
    """G has no logarithm at some draw."""


@dataclass(frozen=True)
class Utility:
    """`gamma` is 0 for LCVB. With `on_regret`, G is measured from each scenario's least possible loss."""

    job: Job
    gamma: float
    offset: float | None
    on_regret: bool = False

    def of(self, x: Floats, draws: Draws) -> Floats:
        return self.gamma * self.mean_losses(x, draws) if self.gamma else np.log(self._positive_risks(x, draws))

    def slopes(self, x: Floats, draws: Draws) -> Floats:
        return np.full(len(draws.z), self.gamma) if self.gamma else 1 / self._positive_risks(x, draws)

    def mean_losses(self, x: Floats, draws: Draws) -> Floats:
        if x.tobytes() not in draws.mean_losses:
            losses = self.job.losses(x, draws.batch)
            if np.isinf(losses).any():
                lead = "Under the calibrated posterior, the decision is infeasible"
                raise self.job.infeasible(x, draws.batch, losses, np.isinf(losses).mean(), lead)
            draws.mean_losses[x.tobytes()] = draws.means(losses)
        return draws.mean_losses[x.tobytes()]

    def _least_losses(self, draws: Draws) -> Floats:
        if draws.least_losses is None:
            draws.least_losses = draws.means(self.job.hindsight.quick_bounds(draws.batch.sample))
        if not np.isfinite(draws.least_losses).all():
            raise ModelError(
                "LCVB needs a positive loss. This one is not, and has no minimum in some scenarios to measure "
                "regret from. Bound the decision, or pass method=bp.LCVB(offset=...)."
            )
        return draws.least_losses

    def _positive_risks(self, x: Floats, draws: Draws) -> Floats:
        shift = -self._least_losses(draws) if self.on_regret else self.offset or 0.0
        risks = self.mean_losses(x, draws) + shift
        zero = ZERO * (np.abs(risks).mean() + self.on_regret * CANCELLING * np.abs(shift).mean())
        vanishes = risks <= zero
        if vanishes.any() and not self.on_regret and (self.offset is None or (risks < -zero).any()):
            raise NotPositive
        # A sampled G of 0 stands for one too small for the inner sample to see.
        floor = max(risks.mean(), zero, 1e-300) / (draws.repeats if draws.repeats > 1 else UNSEEN)
        return np.where(vanishes, floor, risks)
