"""Loss-calibrated and risk-sensitive variational Bayes: min over decisions of max over q.

Plain alternation can cycle, because the inner problem can have two maxima. So every q found is kept, and
the decision step minimises the largest of their bounds, with the utility linearised at the last decision.
A q's *height* at a decision is ELBO(q) + E_q[utility(G)], in nats.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import WarmStart
from bpsp_opt.algorithms.verify import Status, Verified
from bpsp_opt.arrays import Floats
from bpsp_opt.errors import ModelError, number_between
from bpsp_opt.methods.calibration.point_tilting import PointTilting
from bpsp_opt.methods.calibration.tilting import Candidate, Tilting
from bpsp_opt.methods.calibration.utility import NotPositive, Utility
from bpsp_opt.methods.job import Batch
from bpsp_opt.methods.sampling.sizes import Outcome
from bpsp_opt.program.samples import Average
from bpsp_opt.progress import progress

MAX_STEPS = 30
STARTS = 3  # of the highest q's, from which each q step ascends
FAR = 4  # posterior standard deviations along the tilt, where RSVB also looks for a maximum
ENTERING = 2  # q's that join the decision step at a time
# The search ends when a step promises less than this share of `tol`, or of one over the sample's size, in spreads.
TOL_SHARE, RESOLUTION = 0.1, 0.02
ROUNDING = 1e-9  # in nats
ON_REGRET = "The expected loss is not always positive, so the regret was calibrated in its place."


@dataclass(frozen=True)
class LCVB:
    """Loss-calibrated variational Bayes, for `solve(method=...)`.

    It finds min over decisions a of max over q of ELBO(q) + E_q[log G(a, theta)], where G is the expected
    loss given the latents. Over a point mass ("map" or "mle") it takes up to 200 latent values.

    Parameters
    ----------
    offset
        Added to the loss. Without one, a loss whose G is not positive is replaced by its regret.

    Examples
    --------
    >>> model = bp.Model()
    >>> mean = model.latent("mean", bp.Normal(100, 10))
    >>> _ = model.predict("demand", bp.Normal(mean, 10))
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(cp.pos(order - demand) + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> round(bp.solve(problem, bp.fit(model), bp.LCVB(offset=10)).decision["order"], 1)
    112.0
    """

    offset: float | None = None

    def __post_init__(self) -> None:
        if self.offset is not None:
            number_between("LCVB's offset", self.offset, -np.inf, np.inf)


@dataclass(frozen=True)
class RSVB:
    """Risk-sensitive variational Bayes, for `solve(method=...)`.

    For a positive gamma, it finds min over decisions a of max over q of ELBO(q) / gamma + E_q[G(a, theta)], where G
    is the expected loss given the latents.

    Parameters
    ----------
    gamma
        The aversion to uncertain latents, per unit of the objective. A negative one seeks risk. This is the
        opposite sign to that of gamma in the paper that introduced the method.

    Examples
    --------
    >>> model = bp.Model()
    >>> mean = model.latent("mean", bp.Normal(100, 10))
    >>> _ = model.predict("demand", bp.Normal(mean, 10))
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(cp.pos(order - demand) + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> round(bp.solve(problem, bp.fit(model), bp.RSVB(0.02)).decision["order"], 1)
    112.4
    """

    gamma: float

    def __post_init__(self) -> None:
        if number_between("RSVB's gamma", self.gamma, -np.inf, np.inf) == 0:
            raise ModelError("RSVB's gamma must not be 0. For no attitude to risk, use method='nvb'.")


def not_positive(method: LCVB | RSVB) -> ModelError:
    return ModelError(
        f"With {method}, the expected loss is not positive for every value of the latents, so it has no logarithm. "
        "Raise the offset, or leave it out to calibrate on regret."
    )


@dataclass(frozen=True)
class _Visit:
    """A decision, with the objective and the highest q that were known when it was scored."""

    found: Verified
    x: Floats
    objective: float
    candidate: Candidate


class MinMax:
    def __init__(self, tilting: Tilting | PointTilting, method: LCVB | RSVB, nvb: Outcome, tol: float) -> None:
        self.tilting, self.method, self.nvb, self.tol = tilting, method, nvb, tol
        self.job = tilting.sampler.job
        self.gamma = method.gamma if isinstance(method, RSVB) else 0.0
        self.utility = Utility(self.job, self.gamma, method.offset if isinstance(method, LCVB) else None)
        self.candidates: list[Candidate] = []
        self.history: list[dict[str, float]] = []
        self.notes: list[str] = []
        self._visits: list[_Visit] = []
        self._least_height = -np.inf  # no decision has a lower one, where the min-max is convex
        self._warm = WarmStart()

    def solve(self, rival: Verified | None) -> tuple[Verified, Candidate]:
        """The best decision met, and its q. The `rival` is scored as well."""
        with progress("Calibrating") as self._step:
            try:
                return self._solve(rival)
            except NotPositive:
                if self.utility.offset is not None:
                    raise not_positive(self.method) from None
                self.utility = replace(self.utility, on_regret=True)
                self.candidates, self.history, self._visits = [], [], []
                self.notes.append(ON_REGRET)
                return self._solve(rival)

    def _solve(self, rival: Verified | None) -> tuple[Verified, Candidate]:
        status: Status = "local"
        try:
            has_converged = self._descend(self.nvb.found)
            if rival is not None and rival.x is not None and not self._has_visited(rival.x):
                self._ascend(rival.x)
                if self._scored(rival).objective < min(self._scored(seen.found).objective for seen in self._visits):
                    has_converged = self._descend(rival)
            levels = self.job.levels
            scored = [self._scored(seen.found) for seen in self._visits if levels is None or levels.hold_at(seen.x)]
            self._visits = scored or self._visits[:1]
        except clock.OutOfTime:
            if not self._visits:
                raise
            status, has_converged = "time_limit", False
        best = min(self._visits[::-1], key=lambda seen: seen.objective)
        if self.nvb.found.status == "time_limit":
            status = "time_limit"
        elif status == "local" and not has_converged:
            self.notes.append("The min-max had not settled after its last step. This is the best decision met.")
        if self.gamma <= 0:  # the objective is not convex, so nothing bounds it
            return replace(best.found, status=status, bound=np.nan), best.candidate
        value, bound = best.objective / self.gamma, min(self._least_height, best.objective) / self.gamma
        is_proven = status == "local" and has_converged and value - bound <= self.tol * max(abs(value), self.nvb.spread)
        # The last word is still that of `verify`, on the step that gave this decision.
        status = best.found.status if is_proven else status
        return replace(best.found, status=status, value=value, bound=bound), best.candidate

    def _has_visited(self, x: Floats) -> bool:
        return any(np.array_equal(x, seen.x) for seen in self._visits)

    def _height(self, x: Floats, candidate: Candidate) -> float:
        return candidate.height(partial(self.utility.of, x))

    def _scored(self, found: Verified) -> _Visit:
        """By the q's found so far. Less is better."""
        assert found.x is not None
        highest = max(self.candidates, key=partial(self._height, found.x))
        height = self._height(found.x, highest)
        return _Visit(found, found.x, -height if self.gamma < 0 else height, highest)

    def _descend(self, found: Verified) -> bool:
        """Alternate the two steps from one decision. True if that converged."""
        for _ in range(MAX_STEPS):
            assert found.x is not None
            self._ascend(found.x)
            self._visits.append(here := self._scored(found))
            self.history.append(
                {"step": len(self.history), "objective": here.objective, "q kept": len(self.candidates)}
            )
            self._step()
            following, promised = self._decide(here)
            assert following.x is not None
            self.history[-1]["promised"] = max(promised, 0.0)
            if promised < self._enough(here) or self._has_visited(following.x):
                self._visits[-1] = replace(here, found=replace(found, duals=following.duals))
                self._visits.append(self._scored(following))
                return True
            found = following
        return False

    def _enough(self, here: _Visit) -> float:
        """A promised fall, in nats, that is small against what the sample resolves."""
        draws = here.candidate.draws
        spread = self.nvb.spread * np.abs(self.utility.slopes(here.x, draws)).mean()
        return min(TOL_SHARE * self.tol, RESOLUTION / len(draws.batch)) * spread + ROUNDING**2

    def _ascend(self, x: Floats) -> None:
        """The q step, from several starts."""
        tilting, utility = self.tilting, partial(self.utility.of, x)
        starts = sorted(self.candidates, key=lambda candidate: -candidate.height(utility))[:STARTS]
        if not any(start.is_near(tilting.base) for start in starts):
            starts.append(tilting.base)
        is_early = len(self.history) < 2
        if self.gamma > 0 and isinstance(tilting, Tilting) and (is_early or len(self.candidates) > 1):
            strides = tilting.strides(utility)
            if is_early:
                tilting.check_bounded(utility, strides)
            starts += [tilting.candidate(tilting.moved(FAR * stride)) for stride in strides]
        for start in starts:
            found = tilting.ascend(start, utility)
            self.candidates = [*(other for other in self.candidates if not other.is_near(found)), found]

    def _decide(self, here: _Visit) -> tuple[Verified, float]:
        """The decision step: the next decision, and the fall in the objective that the linearised heights promise."""
        x, highest = here.x, here.candidate
        top = self._height(x, highest)
        unit = 1 / abs(highest.weights @ self.utility.slopes(x, highest.draws))  # keeps duals in the loss's units
        averages: dict[Average, Batch] = {}
        # Only the q's that come to matter enter the program, since each adds a whole sample to it.
        waiting = [] if self.gamma < 0 else [other for other in self.candidates if other is not highest]
        entered, entering = [], [highest]
        while entering:
            for candidate in entering:
                weights, constant = self._linearised(x, candidate)
                draws = candidate.draws
                by_scenario = np.repeat(unit * weights / draws.repeats, draws.repeats)
                averages[Average(draws.batch.sample, by_scenario, unit * (constant - top))] = draws.batch
            entered += entering
            found = self.job.minimise(averages, x, self.nvb.guards, self._warm)
            if found.x is None or found.status == "time_limit":
                raise clock.OutOfTime
            self._least_height = max(self._least_height, top + found.bound / unit)
            heights = {candidate: self._linear_height(x, found.x, candidate) for candidate in (*entered, *waiting)}
            reached = max(heights[candidate] for candidate in entered)
            above = [other for other in waiting if heights[other] > reached + ROUNDING]
            entering = sorted(above, key=heights.__getitem__)[-ENTERING:]
            waiting = [other for other in waiting if other not in entering]
        # What the search itself leaves in doubt is no reason for another step.
        doubt = (found.value - found.bound) / unit if self.job.is_hard else 0.0
        return found, top - reached - (doubt if np.isfinite(doubt) else 0.0)

    def _linearised(self, x: Floats, candidate: Candidate) -> tuple[Floats, float]:
        """Weights on the draws' mean losses, and a constant, whose sum at `x` is the candidate's height."""
        weights = candidate.weights * np.abs(self.utility.slopes(x, candidate.draws))
        return weights, self._height(x, candidate) - float(weights @ self.utility.mean_losses(x, candidate.draws))

    def _linear_height(self, x: Floats, new: Floats, candidate: Candidate) -> float:
        weights, constant = self._linearised(x, candidate)
        return constant + float(weights @ self.utility.mean_losses(new, candidate.draws))
