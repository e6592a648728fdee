"""Relaxed rows that draw on the same recourse, or that meet a risk measure, against extensive forms by hand."""

from dataclasses import dataclass

import cvxpy as cp
import numpy as np
import pytest

import bpsp_opt as bp

POOL = 4


@dataclass
class Wards:
    """Each ward has its own staff. Later a pool helps out, and any shortage is paid for."""

    count: int = 3
    level: float | None = 0.8  # the chance that a ward has no shortage
    help_on_average: float | None = None
    short_on_average: float | None = None
    most_short: float = np.inf
    risk: bp.CVaR | None = None

    def recourse(self, staff, need):
        helpers, short = cp.Variable(self.count, nonneg=True), cp.Variable(self.count, bounds=[0, self.most_short])
        loss = 2 * cp.sum(staff) + 3 * cp.sum(helpers) + cp.sum(short)
        return loss, [staff + helpers + short >= need, cp.sum(helpers) <= POOL], short, helpers

    def on_average(self, short, helpers):
        limits = (short, self.short_on_average), (helpers, self.help_on_average)
        return [cp.sum(used) <= limit for used, limit in limits if limit is not None]

    def problem(self):
        staff, need = cp.Variable(self.count, nonneg=True, name="staff"), cp.Parameter(self.count)
        loss, rows, short, helpers = self.recourse(staff, need)
        relax = [bp.OnAverage(row) for row in self.on_average(short, helpers)]
        relax += [bp.Chance(short <= 0, self.level)] if self.level else []
        program = cp.Problem(cp.Minimize(loss), rows + [each.constraint for each in relax])
        return bp.Problem(program, [staff], {"need": need}, "rest", relax, self.risk)

    def best(self, needs, staff=None):
        """With `staff`, the value of that decision, which is infinite if no recourse meets every target."""
        staff = cp.Variable(self.count, nonneg=True) if staff is None else staff + 1e-6
        losses, each, shorts, helpers = zip(*(self.recourse(staff, need) for need in needs))
        rows = [row for own in each for row in own] + self.on_average(*(sum(u) / len(u) for u in (shorts, helpers)))
        if self.level:
            fails = cp.Variable(needs.shape, boolean=True)
            rows += [cp.vstack(shorts) <= 100 * fails, cp.mean(fails, axis=0) <= 1 - self.level + 1e-9]
        value = cp.mean(cp.hstack(losses))
        if self.risk:
            threshold = cp.Variable()
            value = threshold + cp.mean(cp.pos(cp.hstack(losses) - threshold)) / (1 - self.risk.level)
        with np.errstate(invalid="ignore"):  # CVXPY multiplies infinite bounds by zero
            return cp.Problem(cp.Minimize(value), rows).solve(cp.HIGHS, mip_rel_gap=1e-7)

    def needs(self, scenarios, seed=0):
        rng = np.random.default_rng(seed)
        return rng.gamma(20, 1, (scenarios, 1)) + rng.normal(0, 1, (scenarios, self.count))


@pytest.mark.parametrize(
    "wards",
    [
        Wards(most_short=50),
        Wards(1, help_on_average=0.5, most_short=50),
        Wards(1, most_short=50, risk=bp.CVaR(0.5)),
        Wards(level=None, short_on_average=3, risk=bp.CVaR(0.7)),
    ],
    ids=["one pool", "a budget on the pool", "a chance under CVaR", "an average under CVaR"],
)
def test_the_optimal_value_is_reported(wards):
    needs = wards.needs(10)
    result = bp.solve(wards.problem(), bp.Scenarios({"need": needs}))
    assert result.status == "optimal" and result.constraints["met"].all()
    assert result.value == pytest.approx(wards.best(needs), rel=1e-5)


@pytest.mark.parametrize("wards", [Wards(2), Wards(1, help_on_average=0.5)], ids=["one pool", "a budget on the pool"])
def test_tuned_levels_can_be_met_together(wards):
    needs = wards.needs(10)
    result = bp.solve(wards.problem(), bp.Scenarios({"need": needs}))
    assert result.constraints["met"].all()
    assert result.bound <= wards.best(needs, result.decision["staff"]) <= result.value * (1 + 1e-6)


def test_a_pool_that_would_do_for_any_one_ward_is_not_counted_for_all():
    wards, staff = Wards(), 21.0
    needs = wards.needs(900)
    lacking = np.sort(np.maximum(needs - staff, 0), axis=1)
    most = np.mean(lacking.cumsum(axis=1) <= POOL)  # by serving first the wards that lack least
    found = bp.evaluate(wards.problem(), {"staff": np.full(3, staff)}, bp.Scenarios({"need": needs})).constraints
    assert np.mean(lacking <= POOL) > wards.level > most
    assert most - 0.02 <= found["achieved"].mean() <= most and not found["met"].any()


def test_a_near_miss_that_another_limit_holds_in_place_is_not_called_unreachable():
    staff, short, need = cp.Variable(name="staff"), cp.Variable(nonneg=True), cp.Parameter()
    rows = [staff + short >= need, level := short <= 0, average := short <= 1.7]
    relax = [bp.Chance(level, 0.8), bp.OnAverage(average)]
    problem = bp.Problem(cp.Problem(cp.Minimize(2 * staff + short), rows), [staff], {"need": need}, "rest", relax)
    result = bp.solve(problem, bp.Scenarios({"need": [10, 20, 120]}, [0.7999, 0.1901, 0.01]))
    assert result.constraints["met"].all() and result.decision["staff"] >= 20 - 1e-6
