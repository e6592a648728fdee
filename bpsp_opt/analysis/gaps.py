"""How far a decision is from the Bayes decision, and from the best one for the true latents.

The theory bounds these gaps by constants that cannot be computed. They are measured here instead.
"""

from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, stdtrit

from bpsp_opt import clock
from bpsp_opt.analysis.judging import judged
from bpsp_opt.analysis.truths import FEW, Informed, knowing_the_latents
from bpsp_opt.arrays import Floats
from bpsp_opt.errors import ModelError, number_between
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods import anytime
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.sampling.sampler import BOUNDING, REPLICATES, Sampler
from bpsp_opt.report import Report, Reported, number

TRUSTED_KHAT = 0.5
# Nominal seconds, and the least and most scenarios that they buy.
REPLICATE = 0.02, 64, 4096
BAYES_SAMPLE = 0.1, 64, 16384
MATCHED = 2048  # a replicate is as large as the result's own sample, up to this
CHEAP_SECONDS = 0.3  # replicates quicker than this are doubled in number
PROBES = 16  # other decisions, along which the growth is measured
NEAREST = 0.25  # of the median distance: any nearer, and the sample's kinks are all there is
TIE = 1e-9


class Gap(Reported):
    """In the objective's units, under the refined posterior. Each part is computed when first asked for.

    `bayes` is an upper confidence bound at `level` on the expected loss against the Bayes decision, and
    `regret` the posterior quantile at `level` of the loss against the best decision for the true latents.
    """

    def __init__(self, result: Result, posterior: Posterior, level: float, seed: int) -> None:
        self.level, self._result = level, result
        self._job = copy(result.job)
        if self._job.is_hard:
            self._job.planner = copy(self._job.planner)
            self._job.planner.effort = replace(self._job.planner.effort, is_brief=True)
        self._sampler = Sampler(self._job, posterior, seed)

    def complete(self) -> None:
        """Compute every part now, within the deadline. The distances in decision are NaN if time runs out."""
        with clock.portion(2):
            _ = self._replicates
        with clock.share(0.6):
            _ = self._informed
        try:
            _ = self._around_the_optimum
        except clock.OutOfTime:
            self._around_the_optimum = np.nan, np.nan

    @cached_property
    def _replicates(self) -> tuple[Floats, Floats]:
        """Each replicate's gap, and its lower bound on the optimum. The gap is our value there less that bound."""
        job, sampler, x = self._job, self._sampler, self._result.x
        n = max(sampler.to_solve(*REPLICATE), min(len(self._result.scenarios), MATCHED))
        count = REPLICATES * (2 if n <= sampler.to_solve(CHEAP_SECONDS, 1) else 1)
        n, count = (FEW, REPLICATES) if job.is_hard else (n, count)
        if clock.is_limited():
            with clock.share(1 / count):
                n = min(n, sampler.to_solve(np.inf, FEW))
        # Against tuned levels, or where nothing can be proven, the best decision found stands for the optimum.
        is_tuned = job.levels is not None and job.levels.is_tuned.any()
        gaps: list[float] = []
        optima = []
        for i, own in enumerate(sampler.replicas(count)):
            with suppress(clock.OutOfTime), clock.portion(count - i):
                with clock.overtime():
                    batch = own.independent(n, BOUNDING, i)
                    ours = job.value(x, batch)
                found = anytime.decide(job, batch, x)
                optima.append(found.value if is_tuned or np.isnan(found.bound) else found.bound)
                gaps.append(ours - optima[-1])
        if len(gaps) < 2:
            raise clock.OutOfTime
        return np.array(gaps), np.array(optima)

    @property
    def bayes_estimate(self) -> float:
        return max(0.0, float(self._replicates[0].mean()))

    @property
    def bayes(self) -> float:
        gaps = self._replicates[0]
        if not np.isfinite(gaps).all():
            return np.inf
        stderr = gaps.std(ddof=1) / np.sqrt(len(gaps))
        return max(0.0, float(gaps.mean() + stdtrit(len(gaps) - 1, self.level) * stderr))

    @cached_property
    def _informed(self) -> Informed:
        return knowing_the_latents(self._sampler, self._result.x)

    @property
    def regrets(self) -> Floats:
        """Posterior draws of the true regret."""
        return np.maximum(self._informed.ours - self._informed.best, 0)

    def _quantile(self, values: Floats) -> float:
        return float(np.quantile(values, self.level, method="hazen" if np.isfinite(values).all() else "higher"))

    @property
    def regret(self) -> float:
        return self._quantile(self.regrets)

    @property
    def value_distance(self) -> float:
        """Between the value that the result reports and the Bayes decision's."""
        return abs(self._result.assessment.value - float(self._replicates[1].mean()))

    @property
    def true_value_distance(self) -> float:
        """The quantile at `level` of the same distance to the best value for the true latents."""
        return self._quantile(np.abs(self._result.assessment.value - self._informed.best))

    @property
    def true_decision_distance(self) -> float:
        informed = self._informed
        is_tie = informed.ours - informed.best <= TIE * np.abs(informed.best)
        return self._quantile(np.linalg.norm(informed.decisions - self._result.x, axis=1) * ~is_tie)

    @cached_property
    def _around_the_optimum(self) -> tuple[float, float]:
        job, x = self._job, self._result.x
        batch = self._sampler.for_solving(max(len(self._result.scenarios), self._sampler.to_solve(*BAYES_SAMPLE)))
        with clock.share(0.5):
            best = anytime.decide(job, batch, x).x
        assert best is not None
        least = job.value(best, batch)
        # Between feasible decisions lie only feasible ones, unless some are integers.
        others = self._informed.decisions[:: max(1, len(self._informed.decisions) // PROBES)]
        shares = (1.0,) if job.reading.form.integer.any() else (1.0, 0.5)
        probes = np.array([best + share * (other - best) for other in (x, *others) for share in shares])
        distances = np.linalg.norm(probes - best, axis=1)
        far = distances > NEAREST * np.median(distances)
        growth = [
            (job.value(probe, batch) - least) / distance**2 for probe, distance in zip(probes[far], distances[far])
        ]
        is_tie = job.value(x, batch) - least <= TIE * abs(least)
        return 0.0 if is_tie else float(np.linalg.norm(x - best)), max(0.0, min(growth, default=np.inf))

    @property
    def decision_distance(self) -> float:
        """The Euclidean distance to the Bayes decision; 0 if the two tie."""
        return self._around_the_optimum[0]

    @property
    def growth(self) -> float:
        """The least of excess loss / distance^2 from the Bayes decision, over plausible other decisions."""
        return self._around_the_optimum[1]

    @property
    def radius(self) -> float:
        """How far from the Bayes decision a gap of `bayes` can lie, at that growth."""
        return float(np.sqrt(self.bayes / self.growth)) if self.growth != 0 else np.inf

    @property
    def evidence(self) -> tuple[float, float | None]:
        """The ELBO and the chi-square bound on the log evidence. The second is None if k-hat is 0.5 or more."""
        fitted = self._result.fitted
        if fitted is None or fitted.log_ratios is None:
            return np.nan, None
        ratios = fitted.log_ratios
        upper = float(logsumexp(2 * ratios) - np.log(len(ratios))) / 2
        return fitted.elbo, upper if fitted.khat < TRUSTED_KHAT else None

    @property
    def kl(self) -> float | None:
        """The upper bound on KL(q, posterior) that follows from `evidence`."""
        low, high = self.evidence
        return None if high is None else max(0.0, high - low)

    def report(self) -> Report:
        percent, (low, high) = f"{100 * self.level:g}%", self.evidence
        extra = f"about {number(self.bayes_estimate)}; at most {number(self.bayes)} with {percent} confidence"
        radius = f"growth {number(self.growth)}, so a radius of {number(self.radius)}"
        against_bayes = [
            ("Against the Bayes decision", ""),
            ("  extra expected loss", extra),
            ("  distance in value", number(self.value_distance)),
            ("  distance in decision", f"{number(self.decision_distance)} ({radius})"),
        ]
        against_truth = [
            (f"Against the truth, with probability {percent}", ""),
            ("  regret", f"under {number(self.regret)} (mean {number(float(self.regrets.mean()))})"),
            ("  distance in value", f"under {number(self.true_value_distance)}"),
            ("  distance in decision", f"under {number(self.true_decision_distance)}"),
        ]
        fit = []
        if np.isfinite(low):
            upper = "; k-hat is too high for an upper bound" if high is None else f", at most {number(high)}"
            fit.append(("Log evidence", f"at least {number(low)}{upper}"))
        if self.kl is not None:
            fit.append(("KL(q, posterior)", f"at most {number(self.kl)}"))
        return Report("Optimality gap", [against_bayes, against_truth, fit])


def optimality_gap(result: Result, level: float = 0.95, seed: int = 0, time_limit: float | None = None) -> Gap:
    """How far a decision is from the Bayes decision, and from the best one for the true latents.

    Parameters
    ----------
    result
        From `solve` on a posterior.
    level
        The confidence of the bounds.
    seed
        The same seed gives the same figures.
    time_limit
        Seconds for all the parts, which are then computed at once and not when first asked for. Solves that
        are cut short give looser bounds.

    Returns
    -------
    Gap
        Its `bayes` is an upper confidence bound on the expected loss against the Bayes decision. Its `regret` is the
        posterior quantile of the loss against the best decision for the true latents. The manual's page on the
        maths defines its other attributes.

    Examples
    --------
    >>> model = bp.Model()
    >>> mean = model.latent("mean", bp.Normal(100, 10))
    >>> _ = model.predict("demand", bp.Normal(mean, 10))
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(cp.pos(order - demand) + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> gap = bp.optimality_gap(bp.solve(problem, bp.fit(model)))
    >>> bool(gap.bayes < 0.1)  # of an expected cost near 20
    True
    """
    if not isinstance(result, Result) or result.posterior is None:
        raise ModelError("optimality_gap takes a result solved on a posterior. On Scenarios, see `result.gap`.")
    with clock.limit(time_limit):
        posterior = judged(result.posterior, "bayes", seed)
        assert isinstance(posterior, Posterior)
        gap = Gap(result, posterior, number_between("level", level, 0, 1), seed)
        if time_limit is not None:
            gap.complete()
        return gap
