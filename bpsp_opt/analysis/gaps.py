"""How far a decision is from the Bayes decision, and from the best one for the true latents.

The theory bounds these gaps by constants that cannot be computed. They are measured here instead.
"""

from copy import copy
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, stdtrit

from bpsp_opt.arrays import Array, power_of_two
from bpsp_opt.errors import ModelError, number_between
from bpsp_opt.methods.job import Batch, Job
from bpsp_opt.methods.result import Result
from bpsp_opt.methods.sampler import BOUNDING, Sampler
from bpsp_opt.progress import progress
from bpsp_opt.report import Report, Reported, number
from bpsp_opt.sampling import generator, uniforms

TRUSTED_KHAT = 0.5
FEW = 16  # scenarios on which a hard program can be solved to a proof, and truths to solve it for


@dataclass(frozen=True)
class Informed:
    """For each draw of the latents: the best decision if it were the truth, its value, and that of ours."""

    decisions: Array
    best: Array
    ours: Array


def _truths(sampler: Sampler, x: Array, count: int, rng: np.random.Generator) -> dict[str, Array]:
    """Draws of the latents, stratified by the decision's own loss under them, which regret follows closely."""
    predictive = sampler.predictive
    inner = 16 if predictive.outcome_width else 1
    pool = (
        max(count, min(sampler.affordable(0.3, 1), sampler.largest_batch, 32768 * inner) // inner) if count > 1 else 1
    )
    latents = predictive.belief.latents(uniforms(pool, predictive.belief.width, rng, centred=True))
    if pool == count:
        return latents
    points = np.tile(uniforms(inner, predictive.outcome_width, rng, centred=True), (pool, 1))
    losses = sampler.job.engine.losses(x, sampler.job.sample(predictive.given(latents, points, inner)))
    chosen = np.argsort(losses.reshape(pool, inner).mean(axis=1))[((np.arange(count) + 0.5) * pool / count).astype(int)]
    return {name: values[chosen] for name, values in latents.items()}


def knowing_the_latents(sampler: Sampler, x: Array) -> Informed:
    job, predictive = copy(sampler.job), sampler.predictive
    job.levels = None  # a level then holds under each truth's own outcomes
    inner = sampler.affordable(0.02, 64, 512, solving=True) if predictive.outcome_width else 1
    count = power_of_two(sampler.affordable(8, 64, 1 << 20, solving=True) / (inner + 16), 32, 256)
    solved = inner
    if job.engine.is_hard:
        solved, inner, count = min(inner, FEW), 1 if inner == 1 else 256, FEW
    count, rng = count if predictive.belief.width else 1, generator(sampler.seed, BOUNDING)
    latents, rows = _truths(sampler, x, count, rng), []

    def given(i: int, n: int) -> Batch:
        points = uniforms(n, predictive.outcome_width, rng, centred=True)
        return job.batch(predictive.given({name: values[[i]] for name, values in latents.items()}, points, n))

    with progress("Solving for each truth", count) as step:
        for i in range(count):
            batch = given(i, inner)
            best = job.decide(batch if solved == inner else given(i, solved), x).x
            ours = job.value(x, batch)
            rows.append((best, min(job.value(best, batch), np.inf if solved == inner else ours), ours))
            step()
    return Informed(*map(np.array, zip(*rows)))


class Gap(Reported):
    """In the objective's units, under the refined posterior. Each part is computed when first asked for.

    `bayes` is an upper confidence bound at `level` on the expected loss against the Bayes decision, and
    `regret` the posterior quantile at `level` of the loss against the best decision for the true latents.
    """

    def __init__(self, result: Result, level: float, seed: int) -> None:
        assert result.posterior is not None
        self.level, self._result = level, result
        self._job: Job = copy(result.job)
        self._job.settings = self._job.engine.settings = self._job.settings.lasting(np.inf)
        self._sampler = Sampler(self._job, result.posterior.refine(seed), seed)

    @cached_property
    def _replicates(self) -> tuple[Array, Array]:
        """Each replicate's gap is our value less a lower bound on the optimum, on the same scenarios."""
        job, x = self._job, self._result.x
        n = max(self._sampler.affordable(0.02, 64, 4096, solving=True), min(len(self._result.scenarios), 2048))
        count = 16 if n <= self._sampler.affordable(0.3, 1, solving=True) else 8
        n, count = (FEW, 8) if job.engine.is_hard else (n, count)
        gaps, optima = [], []
        for i, own in enumerate(self._sampler.replicas(count)):
            batch = own.independent(n, BOUNDING, i)
            solution = job.decide(batch, x)
            optima.append(job.value(solution.x, batch) - solution.gap)
            gaps.append(job.value(x, batch) - optima[-1])
        return np.array(gaps), np.array(optima)

    @property
    def bayes_estimate(self) -> float:
        return max(0.0, float(self._replicates[0].mean()))

    @property
    def bayes(self) -> float:
        gaps = self._replicates[0]
        if not np.isfinite(gaps).all():
            return np.inf
        return max(0.0, float(gaps.mean() + stdtrit(len(gaps) - 1, self.level) * gaps.std(ddof=1) / np.sqrt(len(gaps))))

    @cached_property
    def _informed(self) -> Informed:
        return knowing_the_latents(self._sampler, self._result.x)

    @property
    def regrets(self) -> Array:
        """Posterior draws of the true regret."""
        return np.maximum(self._informed.ours - self._informed.best, 0)

    def _quantile(self, values: Array) -> float:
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
        is_tie = informed.ours - informed.best <= 1e-9 * np.abs(informed.best)
        return self._quantile(np.linalg.norm(informed.decisions - self._result.x, axis=1) * ~is_tie)

    @cached_property
    def _around_the_optimum(self) -> tuple[float, float]:
        job, x = self._job, self._result.x
        batch = self._sampler.for_solving(
            max(len(self._result.scenarios), self._sampler.affordable(0.1, 64, 16384, solving=True))
        )
        best = job.decide(batch, x).x
        least = job.value(best, batch)
        # Between feasible decisions lie only feasible ones, unless some are integers.
        others = self._informed.decisions[:: max(1, len(self._informed.decisions) // 16)]
        shares = (1.0,) if job.reading.form.integer.any() else (1.0, 0.5)
        probes = np.array([best + share * (other - best) for other in (x, *others) for share in shares])
        distances = np.linalg.norm(probes - best, axis=1)
        far = distances > 0.25 * np.median(distances)  # nearer than that, the sample's kinks are all there is
        growth = [
            (job.value(probe, batch) - least) / distance**2 for probe, distance in zip(probes[far], distances[far])
        ]
        is_tie = job.value(x, batch) - least <= 1e-9 * abs(least)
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
        return float(np.sqrt(self.bayes / self.growth)) if self.growth > 0 else np.inf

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
            ("  regret", f"under {number(self.regret)} (mean {number(self.regrets.mean())})"),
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


def optimality_gap(result: Result, level: float = 0.95, seed: int = 0) -> Gap:
    if not isinstance(result, Result) or result.posterior is None:
        raise ModelError(
            "optimality_gap takes a result solved on a posterior. On Scenarios, a result is already exact."
        )
    return Gap(result, number_between("level", level, 0, 1), seed)
