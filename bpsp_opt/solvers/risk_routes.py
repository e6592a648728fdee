"""Minimising a risk measure: by rows in the extensive form, or as the largest of reweighted averages."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Array
from bpsp_opt.errors import ModelError, SolverError
from bpsp_opt.program.flat import Flat
from bpsp_opt.program.form import AT_LEAST, AT_MOST, Cones
from bpsp_opt.progress import progress
from bpsp_opt.risk.cvar import CVaR
from bpsp_opt.risk.entropic import Entropic
from bpsp_opt.risk.measure import Risk
from bpsp_opt.solvers.coupling import Coupling
from bpsp_opt.solvers.samples import Average, Sample, Solution
from bpsp_opt.solvers.scaling import cost_unit
from bpsp_opt.solvers.tiling import Tiling

MAX_ROUNDS, MAX_ASCENTS = 400, 100
MANY_DECISIONS = 40  # from which cuts come in their hundreds, each adding a whole sample to the program


@dataclass(frozen=True)
class Measure:
    """A risk measure of a weighted sample. `groups` numbers the scenarios' latent draws, if it is over those."""

    risk: Risk
    average: Average
    groups: Array = None

    def of(self, losses: Array) -> float:
        return self.risk.of(losses, self.average.weights, self.groups) if np.isfinite(losses).all() else np.inf

    def cut(self, losses: Array) -> Average:
        return Average(self.average.sample, *self.risk.worst_case(losses, self.average.weights, self.groups))


def with_risk(flat: Flat, tiling: Tiling, measure: Measure, rows: Array = None) -> Flat:
    """`flat` has the mean loss as its objective, and the measure's scenarios first. `rows` keeps some groups only."""
    risk, weights = measure.risk, measure.average.weights
    groups = np.arange(len(weights)) if measure.groups is None else measure.groups
    totals = np.bincount(groups, weights)
    shares = weights / np.where(totals > 0, totals, 1)[groups]
    kept = np.flatnonzero(totals > 0) if rows is None else rows
    means = sparse.csr_array((shares, (groups, np.arange(len(groups)))), (len(totals), tiling.features.shape[1]))[kept]
    losses, constants = (means @ part for part in tiling.linear_losses())
    flat = replace(flat, is_coupled=True)
    count, first, unit = len(kept), len(flat.cost), cost_unit(losses.data)
    centre, each, ones = np.median(constants), sparse.eye_array(count), np.ones((count, 1))
    if isinstance(risk, CVaR):  # a threshold, and each group's excess over it
        flat = replace(
            flat, cost=(1 - risk.weight) * flat.cost, offset=(1 - risk.weight) * flat.offset + risk.weight * centre
        )
        costs = risk.weight * unit * np.append(1, totals[kept] / (1 - risk.level))
        flat = flat.with_columns(1 + count, np.append(-np.inf, np.zeros(count)), np.inf, costs)
        return flat.with_rows(sparse.hstack([losses / unit, -ones, -each]), AT_MOST, (centre - constants) / unit)
    assert isinstance(risk, Entropic)
    flat = replace(flat, cost=0 * flat.cost, offset=centre)
    flat = flat.with_columns(1 + count, -np.inf, np.inf, np.append(1 / risk.gamma, np.zeros(count)))
    blocks = [[risk.gamma * losses, -ones, None], [sparse.csr_array((count, first)), None, None], [None, None, each]]
    cones = Cones("exp", len(flat.rhs) + np.arange(3 * count).reshape(3, count).T)
    rhs = np.concatenate([risk.gamma * (centre - constants), -ones[:, 0], np.zeros(count)])
    flat = replace(flat.with_rows(sparse.block_array(blocks), AT_LEAST, rhs), cones=[*flat.cones, cones])
    return flat.with_rows(sparse.csr_array(np.append(np.zeros(first + 1), totals[kept])[None]), AT_MOST, 1.0)


def by_tail(
    measure: Measure, start: Array, solve: Callable[[Array], Solution], losses: Callable[[Array, Sample], Array]
) -> Solution:
    """CVaR with rows only for the scenarios that reach the tail, added until none is missing."""
    weights, tail = measure.average.weights, 1 - measure.risk.level  # type: ignore[attr-defined]
    rows, solution = np.zeros(0, dtype=int), Solution("optimal", start)
    while solution.x is not None and solution.status != "time_limit":
        order = np.argsort(-losses(solution.x, measure.average.sample), kind="stable")
        needed, ample = (order[: 1 + np.searchsorted(np.cumsum(weights[order]), k * tail)] for k in (1, 1.4))
        if np.isin(needed, rows).all():
            break
        solution = solve(rows := np.union1d(rows, ample))
    return solution


def by_cuts(measure: Measure, engine: Any, start: Array, coupling: Coupling | None) -> Solution:
    """Each decision's worst-case weights give an average that lies below the measure, and touches it there.

    Cutting halfway between the best decision and the new one as well keeps the search from zigzagging.
    """
    if coupling is not None:
        raise ModelError(
            f"{measure.risk} on this program cannot be combined with constraints that hold on average. Use "
            "CVaR with a linear objective, or chance constraints that have no recourse in them."
        )
    cuts, form = [measure.average], engine.original
    if start is not None and np.isfinite(losses := engine.losses(start, measure.average.sample)).all():
        cuts = [measure.cut(losses)]
    relaxation, settings = engine, engine.settings
    if form.integer.any() and not form.integer[form.decisions :].any():  # most cuts are found far sooner without
        relaxation = engine.of(replace(form, integer=np.zeros_like(form.integer)))
    if suits_ascent(relaxation):
        # A sample is solved no more finely than it stands for its distribution.
        gap = settings.gap if settings.proves else max(50 * settings.gap, 2 / len(measure.average.sample))
        solution, mixed, allowed = ascend(
            measure, relaxation, cuts[0] if isinstance(measure.risk, CVaR) else measure.average, gap
        )
        if relaxation is not engine and solution.x is not None:
            solution = _judged(measure, engine, engine.minimise([mixed]), mixed)
        if solution.x is None or solution.status == "time_limit" or solution.gap <= 2 * allowed:
            return solution
        cuts, start = [mixed], solution.x
    elif relaxation is not engine:
        cuts = _cut(measure, relaxation, cuts, start, 1e-2)[1]
    return _cut(measure, engine, cuts, start, settings.gap * (1 if settings.proves else 10))[0]


def suits_ascent(engine: Any) -> bool:
    """It takes many quick solves, and mixes of their decisions must be feasible."""
    form = engine.form
    is_convex = not (form.integer.any() or form.sos or form.nonlinear)
    return is_convex and engine.routes[0] == "separable" and form.decisions > MANY_DECISIONS


def _judged(measure: Measure, engine: Any, solution: Solution, cut: Average) -> Solution:
    """The minimiser of a cut, with its gap as a minimiser of the measure."""
    if solution.x is None:
        return solution
    losses = engine.losses(solution.x, cut.sample)
    return replace(solution, gap=solution.gap + measure.of(losses) - cut.of(losses))


def ascend(measure: Measure, engine: Any, mixed: Average, gap: float) -> tuple[Solution, Average, float]:
    """Raise the lower bound by mixing each step's worst case into one average, so that the program never grows.

    CVaR's weights are mixed, as by Frank and Wolfe. A smooth measure's come from mixed losses, as in mirror ascent.
    Gives the best decision, the best mix, and the gap that `gap` spreads of the loss allow.
    """
    best, least, bound, highest, allowed = Solution("time_limit"), np.inf, -np.inf, mixed, 0.0
    share, blend, past = 1.0, 0.0, 0.0
    with progress("Risk weights") as step:
        for count in range(1, MAX_ASCENTS):
            solution = engine.minimise([mixed])
            if solution.status != "optimal":  # one mix can be unbounded where the measure is not
                status = "time_limit" if solution.status == "time_limit" else best.status
                return solution if best.x is None else replace(best, status=status, gap=np.inf), highest, allowed
            losses, spread = engine.losses_and_spread(solution.x, mixed.sample, measure.average.weights)
            blend = blend + 2 / (count + 1) * (solution.x - blend)
            for x, value in (solution.x, measure.of(losses)), (blend, measure.of(engine.losses(blend, mixed.sample))):
                best, least = (replace(solution, x=x), value) if value < least else (best, least)
            if has_risen := mixed.of(losses) > bound:
                bound, highest, origin, target = mixed.of(losses), mixed, past, losses
            if least - bound <= (allowed := gap * spread + 1e-12 * abs(least)):
                break
            if isinstance(measure.risk, CVaR):
                cut = measure.cut(losses)
                mixed = Average(mixed.sample, mixed.weights + 2 / (count + 1) * (cut.weights - mixed.weights))
            else:
                share = min(1.0, 1.3 * share) if has_risen else share / 2
                mixed = measure.cut(past := origin + share * (target - origin))
            step()
    return replace(best, gap=max(0.0, least - bound)), highest, allowed


def _cut(
    measure: Measure, engine: Any, cuts: list[Average], start: Array, gap: float
) -> tuple[Solution, list[Average]]:
    """The best decision to within `gap` standard deviations of the loss, and the cuts that bind there."""
    sample, best, least, idle = measure.average.sample, Solution("time_limit"), np.inf, dict.fromkeys(cuts, 0)
    with progress("Risk cuts") as step:
        for _ in range(MAX_ROUNDS):
            solution = engine.minimise(list(idle), start)
            if solution.x is None:
                return replace(best, status="time_limit") if solution.status == "time_limit" else solution, cuts
            losses, start = engine.losses(solution.x, sample), solution.x
            below = {cut: cut.of(losses) for cut in idle}
            bound, new = max(below.values()), [measure.cut(losses)]
            if best.x is not None and not engine.form.integer.any():
                middle = engine.losses(x := (best.x + solution.x) / 2, sample)
                new.append(measure.cut(middle))
                best, least = (
                    (replace(solution, x=x), measure.of(middle)) if measure.of(middle) < least else (best, least)
                )
            best, least = (solution, measure.of(losses)) if measure.of(losses) <= least else (best, least)
            slack = 1e-6 * np.std(losses)
            if least - bound <= gap * np.std(losses) + 1e-12 * abs(least) or solution.status == "time_limit":
                proven = max(0.0, least - bound) + solution.gap
                binding = [cut for cut in idle if below[cut] >= bound - slack]
                return replace(best, status=solution.status, duals=solution.duals, gap=proven), binding
            idle = {cut: 0 if below[cut] >= bound - slack else rounds + 1 for cut, rounds in idle.items()}
            idle = {cut: rounds for cut, rounds in idle.items() if rounds < 4 + 50 * engine.form.integer.any()}
            idle.update(dict.fromkeys(new, 0))
            step()
    raise SolverError(f"{measure.risk} did not converge in {MAX_ROUNDS} rounds. Use a larger `tol`, or CVaR.")
