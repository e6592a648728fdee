"""From a problem with `time` and a source to a policy, and to what that policy is worth."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import SampledProgram
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.arrays import Floats, power_of_two
from bpsp_opt.errors import Error, InfeasibleError, ModelError
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.methods.calibration.minmax import LCVB
from bpsp_opt.methods.job import Batch
from bpsp_opt.methods.over_time.calibration import calibrate
from bpsp_opt.methods.over_time.job import PolicyJob
from bpsp_opt.methods.sampling import tails
from bpsp_opt.methods.sampling.assessment import Assessment
from bpsp_opt.methods.sampling.sampler import REPLICATES, Sampler
from bpsp_opt.methods.sampling.sizes import Outcome
from bpsp_opt.periods import diagnosis
from bpsp_opt.periods.chain import Paths
from bpsp_opt.periods.training import Trained
from bpsp_opt.periods.tree import Tree, foresees, nodes_of, why_no_tree
from bpsp_opt.program.samples import Average
from bpsp_opt.recourse.program import Program, unbounded
from bpsp_opt.reformulate.magnitudes import Typical
from bpsp_opt.scenarios import Scenarios

LEARNING_SHARE = 0.6  # of the time left
TRAINING_VALUES, FEWEST_PATHS, MOST_PATHS = 1 << 21, 512, 1 << 15
FRESH_SECONDS, FEWEST_FRESH, MOST_FRESH = 1.0, 4 * REPLICATES, 1 << 15  # nominal
PROBED_FROM = 1024  # fresh paths: with fewer, a search for heavy tails would take longer than they do
STRESSES, STRESSED_PATHS = (3, 6), 64  # an outcome is bounded if it goes no further under the second than the first
SAME_END = 1e-4  # of its range
STANDARD_ERRORS = 2  # of the sampled paths, which come off the chain's bound
DOWN_TO_ZERO = (
    "A constraint binds when outcomes are low, and the policy keeps it even if they are zero. If that is too cautious, "
    "let it be missed at a price, with a recourse variable for the excess."
)
FORESEEN = (
    "The scenarios were read as a tree, in which most stand alone before the last period and then know their future. "
    "If they are sampled paths or past years, the value is too good: pass algorithm='sddp'."
)


def on_scenarios(job: PolicyJob, scenarios: Scenarios) -> Outcome:
    """A tree is solved exactly. Other scenarios are a sample of paths, from which a policy is learnt."""
    batch, algorithm = job.batch(scenarios), job.algorithm
    features, trace = batch.sample.features, job.planner.trace
    paths = Paths(features, batch.weights, np.column_stack([features.min(axis=1), features.max(axis=1)]))
    nodes = nodes_of(job.stages, features)
    reason = why_no_tree(nodes, batch.weights)
    if algorithm == "extensive" or (algorithm is None and reason is None):
        return _on_tree(job, batch, paths, [FORESEEN] * (algorithm is None and foresees(nodes, batch.weights)))
    notes = []
    if algorithm is None:
        trace.record("extensive", len(batch), "refused", reason or "")
        notes.append(
            f"The scenarios were read as sampled paths, since {reason}. To read them as a tree, in which a scenario is "
            "known once it has parted from the others, pass algorithm='extensive'."
        )
    trained = _learnt(job, paths, is_sample=False)
    with clock.overtime():
        return _outcome(job, trained, batch, job.assessed([batch]), 0.0, notes)


def _on_tree(job: PolicyJob, batch: Batch, paths: Paths, notes: list[str]) -> Outcome:
    tree = Tree(job.stages, job.levels_scaled, paths.features, paths.weights)
    nothing = np.zeros((1, 1))
    program = Program(tree.form, Typical.of(nothing, np.ones(1)), job.program.backend)
    found = job.planner.solve(SampledProgram(program, [Average.certain(nothing)]))
    if found.status == "unbounded":
        raise unbounded()
    if found.status == "infeasible":
        raise diagnosis.of_tree(tree, levels=len(job.levels_scaled) > 0)
    if found.x is None:
        raise clock.OutOfTime
    job.tree = tree, found.x, paths
    job.given = np.where(job.stages.columns == 0, found.x[tree.places[:, 0]], np.nan)
    assessment = job.assessed([batch])
    found = replace(found, x=job.decision, algorithm="extensive", duals=None, losses=())
    history = [{"scenarios": len(batch), "value": job.sign * assessment.value}]
    return Outcome(found, batch, assessment, history, notes=notes)


def on_posterior(sampler: Sampler, method: LCVB | None, n: int | None) -> tuple[Outcome, Posterior | None]:
    """The outcome, and the tilted q if there is a `method` that calibrates."""
    with clock.overtime(LEARNING_SHARE):
        ends, with_zeros = _ends(sampler)
    try:
        return _within(ends, sampler, method, n)
    except InfeasibleError:
        # No draw shows that a large demand stops at zero, yet only for that reason can a limit on stock be kept.
        if not np.array_equal(ends, with_zeros, equal_nan=True):
            with suppress(InfeasibleError):
                outcome, calibrated = _within(with_zeros, sampler, method, n)
                return replace(outcome, notes=[*outcome.notes, DOWN_TO_ZERO]), calibrated
        raise


def _within(ends: Floats, sampler: Sampler, method: LCVB | None, n: int | None) -> tuple[Outcome, Posterior | None]:
    """For a policy that has a move whenever the outcomes lie within these `ends`."""
    job = sampler.job
    assert isinstance(job, PolicyJob)
    with clock.overtime(LEARNING_SHARE):
        batch = sampler.for_solving(n or power_of_two(TRAINING_VALUES / sampler.size, FEWEST_PATHS, MOST_PATHS))
        paths = Paths(batch.sample.features, batch.weights, ends, partial(_drawn, sampler))
    job.planner.trace.record("drawing paths", len(batch), "done")
    with clock.share(1.0 if method is None else 0.5):
        trained = _learnt(job, paths, is_sample=True)
    calibrated = None
    notes: list[str] = []
    if method is not None:
        with clock.share(LEARNING_SHARE):
            trained, calibrated, notes = calibrate(sampler, method, trained, paths)
    assessment = _fresh(job, sampler)
    error = STANDARD_ERRORS * float(np.std(assessment.losses)) / np.sqrt(len(batch))
    return _outcome(job, trained, batch, assessment, error, notes), calibrated


def _drawn(sampler: Sampler, count: int) -> tuple[Floats, Floats]:
    with clock.overtime():
        batch = sampler.for_solving(count)
    return batch.sample.features, batch.weights


def _learnt(job: PolicyJob, paths: Paths, is_sample: bool) -> Trained:
    if not job.program.backend.runs_on_highs:
        raise ModelError("`solver` does not carry over to a policy, whose many small programs we solve. Leave it out.")
    with clock.share(LEARNING_SHARE):
        trained = job.learn(paths, is_sample)
    with clock.overtime(0.5):
        job.decide_now()
    job.planner.trace.record("this period", 1, "done")
    return trained


def _ends(sampler: Sampler) -> tuple[Floats, Floats]:
    """Each feature's least and greatest value, or NaN where draws find none; and again, with 0 if none is negative."""
    ends, is_positive = np.full((sampler.job.inputs.count, 2), np.nan), np.zeros(1, dtype=bool)
    with suppress(Error, ValueError):  # far out, draws may overflow or all be invalid
        samples = (sampler.stressed(STRESSED_PATHS, stress).features for stress in STRESSES)
        near, far = (np.column_stack([own.min(axis=1), own.max(axis=1)]) for own in samples)
        ends = np.where(np.abs(far - near) <= SAME_END * np.ptp(near, axis=1, keepdims=True), far, np.nan)
        is_positive = far[:, 0] >= 0
    return ends, np.where(np.isnan(ends) & is_positive[:, None], [0, np.nan], ends)


def _fresh(job: PolicyJob, sampler: Sampler) -> Assessment:
    assert job.policy is not None
    each = job.policy.microseconds + sampler.predictive.microseconds
    count = power_of_two(min(FRESH_SECONDS, clock.seconds_left() / 4) * 1e6 / each, FEWEST_FRESH, MOST_FRESH)
    with clock.overtime():
        found = job.assessed(list(sampler.fresh(count)))
    found = tails.checked(sampler, job.decision, found) if count >= PROBED_FROM else found
    verdict = "confirmed" if found.targets.is_met.all() else "target_missed"
    job.planner.trace.record("fresh scenarios", count, verdict, found.unsupported or "")
    return found


def _outcome(
    job: PolicyJob, trained: Trained, batch: Batch, worth: Assessment, error: float, notes: list[str]
) -> Outcome:
    """A chain is not the true process, so its bound proves no optimum."""
    bound = float(np.fmin(trained.bound - error, worth.value))
    found = Verified(
        "time_limit" if trained.is_late else "local", job.decision, worth.value, bound, algorithm=job.learner
    )
    history = [step | {"bound": job.sign * step["bound"]} for step in trained.history]
    return Outcome(found, batch, worth, history, notes=notes)
