"""Loss-calibrated and risk-sensitive variational Bayes: min over decisions of max over q.

Plain alternation can cycle, because the inner problem can have two maxima. So every q found is kept, and
the decision step minimises the largest of their bounds, with the utility linearised at the last decision.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError, number_between
from bpsp_opt.methods.calibration.point_tilting import PointTilting
from bpsp_opt.methods.calibration.tilting import Candidate, Draws, Tilting
from bpsp_opt.methods.sample_size import Outcome
from bpsp_opt.progress import progress
from bpsp_opt.solvers.samples import Average, Solution

MAX_STEPS = 30


@dataclass(frozen=True)
class LCVB:
    """Loss-calibrated variational Bayes: min over a of max over q of ELBO(q) + E_q[log G(a, theta)].

    `offset` is added to the loss. Without one, a loss whose G is not positive is replaced by its regret.
    """

    offset: float | None = None

    def __post_init__(self) -> None:
        if self.offset is not None:
            number_between("LCVB's offset", self.offset, -np.inf, np.inf)


@dataclass(frozen=True)
class RSVB:
    """Risk-sensitive variational Bayes: averse to uncertain latents for gamma > 0, seeking for gamma < 0."""

    gamma: float

    def __post_init__(self) -> None:
        if number_between("RSVB's gamma", self.gamma, -np.inf, np.inf) == 0:
            raise ModelError("RSVB's gamma must not be 0. For no attitude to risk, use method='nvb'.")


class _NotPositive(Exception):
    pass


class MinMax:
    def __init__(self, tilting: Tilting | PointTilting, method: LCVB | RSVB, nvb: Outcome, tol: float) -> None:
        self.tilting, self.method, self.nvb, self.tol = tilting, method, nvb, tol
        self.job = tilting.sampler.job
        self.on_regret = False
        self.is_seeking = isinstance(method, RSVB) and method.gamma < 0
        self.candidates: list[Candidate] = []
        self.history: list[dict[str, Any]] = []

    def _shift(self, draws: Draws) -> Array:
        """What is added to each draw's mean loss to give G."""
        if not self.on_regret:
            return getattr(self.method, "offset", None) or 0.0
        if b"least" not in draws.risks:
            draws.risks[b"least"] = draws.means(self.job.engine.least_losses(draws.batch.sample))
            if not np.isfinite(draws.risks[b"least"]).all():
                raise ModelError(
                    "LCVB needs a positive loss. This one is not, and has no minimum in some scenarios to "
                    "measure regret from. Bound the decision, or pass method=bp.LCVB(offset=...)."
                )
        return -draws.risks[b"least"]

    def _risks(self, x: Array, draws: Draws) -> Array:
        if x.tobytes() not in draws.risks:
            losses = self.job.losses(x, draws.batch)
            if np.isinf(losses).any():
                lead = "Under the calibrated posterior, the decision is infeasible"
                raise self.job.infeasible(x, draws.batch, losses, np.isinf(losses).mean(), lead)
            draws.risks[x.tobytes()] = draws.means(losses)
        return draws.risks[x.tobytes()] + self._shift(draws)

    def _utility(self, x: Array, draws: Draws) -> tuple[Array, Array]:
        """The utility of G at each draw, and its slope."""
        risks = self._risks(x, draws)
        if isinstance(self.method, RSVB):
            return self.method.gamma * risks, np.full(len(risks), self.method.gamma)
        size = np.abs(risks).mean() + self.on_regret * 1e-3 * np.abs(self._shift(draws)).mean()
        vanishing = risks <= 1e-9 * size
        if vanishing.any() and not self.on_regret and (self.method.offset is None or (risks < -1e-9 * size).any()):
            raise _NotPositive
        # A sampled G of 0 stands for one too small for the inner sample to see.
        floor = max(risks.mean(), 1e-9 * size, 1e-300) / (draws.repeats if draws.repeats > 1 else 1000)
        risks = np.where(vanishing, floor, risks)
        return np.log(risks), 1 / risks

    def _height(self, x: Array, candidate: Candidate) -> float:
        return candidate.height(lambda draws: self._utility(x, draws)[0])

    def _highest(self, x: Array) -> Candidate:
        return max(self.candidates, key=lambda candidate: self._height(x, candidate))

    def objective(self, x: Array) -> float:
        """By the candidates found so far, in nats; less is better."""
        height = self._height(x, self._highest(x))
        return -height if self.is_seeking else height

    def _explore(self, x: Array) -> None:
        def utility(draws: Draws) -> Array:
            return self._utility(x, draws)[0]

        tilting = self.tilting
        starts = sorted(self.candidates, key=lambda candidate: -candidate.height(utility))[:3]
        starts += [tilting.base] * (not any(start.is_near(tilting.base) for start in starts))
        is_averse = isinstance(self.method, RSVB) and not self.is_seeking
        if is_averse and isinstance(tilting, Tilting) and (len(self.history) < 2 or len(self.candidates) > 1):
            strides = tilting.strides(utility)
            if len(self.history) < 2:
                tilting.check_bounded(utility, strides)
            starts += [tilting.candidate(tilting.moved(4 * stride)) for stride in strides]
        for start in starts:
            found = tilting.ascend(start, utility)
            self.candidates = [*(c for c in self.candidates if not c.is_near(found)), found]

    def _step(self, x: Array) -> tuple[Solution, float]:
        """The next decision, and the fall in the objective that the linearised bounds promise."""
        highest = self._highest(x)
        top = self._height(x, highest)
        unit = 1 / abs(highest.weights @ self._utility(x, highest.draws)[1])  # keeps duals in the loss's units
        averages: dict[Candidate, Average] = {}
        # Only candidates that come to matter enter the program: each adds a whole sample to it.
        waiting = [] if self.is_seeking else [c for c in self.candidates if c is not highest]
        entering = [highest]
        while True:
            for candidate in entering:
                weights, constant = self._linearised(x, candidate, top)
                draws = candidate.draws
                per_scenario = np.repeat(unit * weights / draws.repeats, draws.repeats)
                averages[candidate] = Average(draws.batch.sample, per_scenario, unit * constant)
            solution = self.job.minimise(list(averages.values()), highest.draws.batch, x, self.nvb.guards)
            if solution.x is None:
                return solution, 0.0
            bounds = {c: self._bound(x, solution.x, c, top) for c in (*averages, *waiting)}
            promised = max(bounds[c] for c in averages)
            entering = sorted((c for c in waiting if bounds[c] > promised + 1e-9), key=bounds.get)[-2:]  # type: ignore[arg-type]
            if not entering:
                return solution, -promised
            waiting = [c for c in waiting if c not in entering]

    def _linearised(self, x: Array, candidate: Candidate, top: float) -> tuple[Array, float]:
        """Weights on the draws' mean losses, and a constant, whose sum at `x` is the height less `top`."""
        weights = candidate.weights * np.abs(self._utility(x, candidate.draws)[1])
        mean_losses = self._risks(x, candidate.draws) - self._shift(candidate.draws)
        return weights, self._height(x, candidate) - top - float(weights @ mean_losses)

    def _bound(self, x: Array, new: Array, candidate: Candidate, top: float) -> float:
        weights, constant = self._linearised(x, candidate, top)
        return constant + float(weights @ (self._risks(new, candidate.draws) - self._shift(candidate.draws)))

    def _descend(self, start: Solution, met: list[Solution]) -> bool:
        """Alternate from one start, adding to `met`. True if it converged."""
        solution = start
        for _ in range(MAX_STEPS):
            self._explore(solution.x)
            met.append(solution)
            row = {"step": len(self.history), "objective": self.objective(solution.x), "q kept": len(self.candidates)}
            self.history.append(row)
            self.tick()
            if self.job.settings.seconds <= 0:
                return False
            following, promised = self._step(solution.x)
            if following.x is None or following.status == "time_limit":
                return False
            row["promised"] = max(promised, 0.0)
            if promised < self._enough(solution.x) or any(np.array_equal(following.x, other.x) for other in met):
                met[-1] = replace(solution, duals=following.duals)
                met.append(following)
                return True
            solution = following
        return False

    def _enough(self, x: Array) -> float:
        """A promised fall, in nats, that is small against what the sample resolves."""
        draws = self._highest(x).draws
        spread = self.nvb.spread * np.abs(self._utility(x, draws)[1]).mean()
        return min(self.tol / 10, 0.02 / len(draws.batch)) * spread + 1e-12

    def solve(self, others: list[Solution]) -> tuple[Solution, Candidate, bool]:
        """The best decision met, its q, and whether the search converged. `others` are scored as well."""
        with progress("Calibrating") as self.tick:
            try:
                return self._solve(others)
            except _NotPositive:
                if getattr(self.method, "offset", None) is not None:
                    raise ModelError(
                        f"With {self.method}, the expected loss is not positive for every value of the latents, "
                        "so it has no logarithm. Raise the offset, or leave it out to calibrate on regret."
                    ) from None
                self.on_regret, self.candidates, self.history = True, [], []
                return self._solve(others)

    def _solve(self, others: list[Solution]) -> tuple[Solution, Candidate, bool]:
        met: list[Solution] = []
        converged = self._descend(self.nvb.solution, met)
        for other in others:
            if not any(np.array_equal(other.x, seen.x) for seen in met):
                self._explore(other.x)
                if self.objective(other.x) < min(self.objective(seen.x) for seen in met):
                    converged = self._descend(other, met)
        met = [solution for solution in met if self.job.levels is None or self.job.levels.hold_at(solution.x)]
        best = min(met[::-1], key=lambda solution: self.objective(solution.x))
        return best, self._highest(best.x), converged
