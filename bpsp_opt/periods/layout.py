"""`Layout`: a program over time, taken apart into one small step for each kind of block and stage."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask, largest_by
from bpsp_opt.backends.answer import Effort
from bpsp_opt.backends.backend import Backend
from bpsp_opt.periods import diagnosis
from bpsp_opt.periods.blocks import Kind, kinds_of
from bpsp_opt.periods.stages import Stages
from bpsp_opt.periods.steps import Step
from bpsp_opt.program.entries import Entries, Triplets, numbering
from bpsp_opt.program.form import AT_LEAST, Form
from bpsp_opt.program.tiling import Tiling
from bpsp_opt.recourse.program import unbounded
from bpsp_opt.reformulate.big_m import BigM
from bpsp_opt.reformulate.units import TYPICAL_SIZE, typical_cost

DEAREST_STEP = 2000  # microseconds
FOLLOWING = 4
NEARLY = 0.99
REACH = 2.0**12  # times its usual size, where a column with no bound gets one: the simplex method starts from a box


@dataclass(frozen=True)
class Rows:
    """Rows that read terms >= rhs."""

    terms: Triplets
    rhs: Entries

    @classmethod
    def of(cls, form: Form, rows: Ints) -> Rows:
        terms = form.matrix.renumbered(numbering(rows, form.shape[0]), np.arange(form.shape[1]))
        signs = form.sense[rows]
        return cls(replace(terms, value=terms.value.times(signs[terms.row])), form.rhs[rows].times(signs))

    def __len__(self) -> int:
        return len(self.rhs)

    def __add__(self, other: Rows) -> Rows:
        moved = replace(other.terms, row=other.terms.row + len(self))
        return Rows(Triplets.joined(self.terms, moved), Entries.joined(self.rhs, other.rhs))

    def sides(self, z: Floats, features: Floats) -> tuple[Floats, Floats]:
        """Left and right, by row and path."""
        return self.terms.on_paths(z, features, len(self)), self.rhs.each(features)


@dataclass(frozen=True)
class Plan:
    """The best plan for the mean outcomes, with no integers. It shows how large things are, and starts the search."""

    z: Floats
    value: float
    sizes: Floats
    duals: Floats  # of the form's rows, and then of the levels


class Layout:
    """`levels` must hold on average, and the form's `tying` rows on every path. Both are priced, in that order."""

    def __init__(self, stages: Stages, levels: Rows, tying: Mask, plan: Plan) -> None:
        form, self.stages, self.levels, self.plan = stages.form, stages, levels, plan
        self.tying = np.flatnonzero(tying)
        self.ties = Rows.of(form, self.tying)
        self.priced = levels + self.ties
        own, added = form.cost.slopes.tocoo(), levels.terms.value.slopes.tocoo()
        priced_features = np.append(own.row, levels.terms.column[added.row]), np.append(own.col, added.col)
        # A column that no row reads, and whose cost is certain, stays as it was planned.
        self.is_settled = ~form.cost.uncertain
        self.is_settled[form.matrix.column] = self.is_settled[levels.terms.column] = False
        self.kinds: list[Kind] = kinds_of(stages, tying, self.is_settled, priced_features)
        self.cost_reads = sparse.csr_array((np.ones(len(priced_features[0])), priced_features), form.cost.slopes.shape)
        self.uses = -self.ties.terms.matrix((len(self.ties), form.shape[1]))  # each is at most its limit
        self.limits = -self.ties.rhs.base

    @cached_property
    def _boxed(self) -> Stages:
        form, reach = self.stages.form, self._reach()
        # A bound that is out of reach is as good as none, but one that forces a column far out must stay.
        lower = np.maximum(form.lower, np.minimum(form.upper, 0) - reach)
        upper = np.minimum(form.upper, lower.clip(0) + reach)
        return replace(self.stages, form=replace(form, lower=lower, upper=upper))

    def runs_away(self, z: Floats) -> bool:
        """Whether some path takes a column that has a cost as far as the box lets it, and its own bounds do not."""
        form, box = self.stages.form, self._boxed.form
        is_far = (box.upper < form.upper) & (z.max(axis=1) >= NEARLY * box.upper)
        is_far |= (box.lower > form.lower) & (z.min(axis=1) <= NEARLY * box.lower)
        return bool((is_far & (form.cost.uncertain | (form.cost.base != 0))).any())

    @cached_property
    def steps(self) -> list[list[Step]]:
        """By kind, and then by stage."""
        boxed = self._boxed
        uses = [self.uses[self.ties_at(stage)] for stage in range(boxed.count)]
        return [[Step(boxed, kind, t, self.cost_reads, uses[t]) for t in range(boxed.count)] for kind in self.kinds]

    def _reach(self) -> Floats:
        """How far each column may go. Recourse must be able to follow wherever the decisions can lead."""
        form, sizes = self.stages.form, self.plan.sizes
        terms, entries = form.matrix, np.abs(form.matrix.value.base)
        filled = np.bincount(terms.row, entries * sizes[terms.column], form.shape[0])[terms.row]
        following = largest_by(terms.column, filled / np.where(entries > 0, entries, np.nan), form.shape[1])
        following = np.fmax(np.fmin(following, REACH * sizes), sizes) * self.stages.count * FOLLOWING
        return REACH * np.where(np.arange(len(sizes)) < form.decisions, sizes, following)

    def microseconds(self, whole: bool) -> float:
        """A rough cost of taking every step once."""
        return sum(len(kind) * step.microseconds(whole) for kind, own in zip(self.kinds, self.steps) for step in own)

    @property
    def affords_integers(self) -> bool:
        """Whether every step has so few that they can be kept whole while the future cost is learnt."""
        return all(step.microseconds(True) < DEAREST_STEP for own in self.steps for step in own[1:])

    def usual_prices(self, mean: Floats) -> Floats:
        """At which each level would add a usual cost to the columns in it."""
        terms = self.levels.terms
        largest = largest_by(terms.row, np.abs(terms.value.at(mean)[:, 0]), len(self.levels))
        return typical_cost(self.stages.form.cost.at(mean)) / np.nan_to_num(largest, nan=1).clip(1e-300)

    def ties_at(self, stage: int) -> Ints:
        return np.flatnonzero(self.stages.rows[self.tying] == stage)

    @property
    def planned_prices(self) -> Floats:
        form, duals = self.stages.form, self.plan.duals
        return np.append(duals[form.shape[0] :], duals[self.tying] * form.sense[self.tying]).clip(0)

    def costs(self, prices: Floats) -> Entries:
        """With the priced rows moved into the objective."""
        terms, form = self.priced.terms, self.stages.form
        places = terms.column, np.arange(len(terms))
        return form.cost - terms.value.mapped(
            sparse.csr_array((prices[terms.row], places), (form.shape[1], len(terms)))
        )


def planned(stages: Stages, levels: Rows, mean: Floats) -> tuple[Stages, Plan]:
    """The plan for the `mean` features, and the stages with each big M cut down to what that plan could need."""
    form = stages.form
    whole = form.with_rows([diagnosis.LEVEL] * len(levels), levels.terms, AT_LEAST, levels.rhs)
    instance = Tiling.of_recourse(replace(whole, decisions=0), mean[:, None]).weighted(np.ones(1))
    lower, upper = np.where(form.integer, [np.ceil(form.lower), np.floor(form.upper)], [form.lower, form.upper])
    instance = replace(instance, lower=lower, upper=upper)
    big_m = BigM(instance)
    answer = Backend("").solve(big_m.switched_off(), Effort(needs_every_column=False))
    if answer.ending == "unbounded":
        raise unbounded()
    if answer.ending == "infeasible":
        raise diagnosis.of_path(stages, mean, "even at the mean outcomes", levels=len(levels) > 0)
    if answer.z is None or answer.duals is None:
        raise clock.OutOfTime
    plan = Plan(
        answer.z, instance.objective(answer.z), np.maximum(_usual_sizes(form, mean), np.abs(answer.z)), answer.duals
    )
    if not big_m:
        return stages, plan
    capped, terms, m = big_m.capped(big_m.caps(plan.sizes)), form.matrix, form.shape[0]
    is_cut = big_m.rows[terms.row] & form.integer[terms.column] & ~terms.value.uncertain
    values = replace(terms.value, base=np.where(is_cut, capped.matrix[terms.row, terms.column], terms.value.base))
    rhs = replace(form.rhs, base=np.where(big_m.rows[:m], capped.rhs[:m] - form.rhs.slopes @ mean, form.rhs.base))
    return replace(stages, form=replace(form, matrix=replace(terms, value=values), rhs=rhs)), plan


def _usual_sizes(form: Form, mean: Floats) -> Floats:
    """Scaling has made continuous columns alike. An integer one is as large as it must be to fill a row."""
    terms = form.matrix
    is_measured = form.rhs.uncertain | (np.bincount(terms.row, ~form.integer[terms.column], form.shape[0]) > 0)
    entries = np.where(is_measured[terms.row], np.abs(terms.value.at(mean[:, None])[:, 0]), np.nan)
    filling = TYPICAL_SIZE / np.nan_to_num(largest_by(terms.column, entries, form.shape[1]), nan=np.inf).clip(1e-12)
    return np.where(form.integer, np.clip(filling, 1, np.maximum(form.upper - form.lower, 1)), TYPICAL_SIZE)
