"""What a decision achieves on the relaxed rows, and what meeting them adds to each scenario's loss."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask, quietly
from bpsp_opt.errors import SolverError
from bpsp_opt.program.form import EQUAL, Form
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.samples import Average, Coupling
from bpsp_opt.program.structure import Structure
from bpsp_opt.program.tiling import losses_at
from bpsp_opt.recourse.program import Program
from bpsp_opt.recourse.tiled import EXACT, with_decision
from bpsp_opt.recourse.usage import Usage
from bpsp_opt.reformulate.averages import extensive_forms
from bpsp_opt.reformulate.elastic import with_penalties
from bpsp_opt.reformulate.relaxed import TOLERANCE, Event, Relaxed
from bpsp_opt.reformulate.units import TYPICAL_SIZE
from bpsp_opt.risk.cvar import CVaR

PENALTY = 1e4  # for missing a row, in multiples of the dearest recourse
REWARD = 1e-4  # for room in a row, in multiples of the cheapest: it only breaks ties
FREE = 1e-7  # a price below this share of the losses is rounding
ROUNDING = 1e-12


@dataclass(frozen=True)
class Achieved:
    """One entry for each row that holds on average, and then for each event.

    `surplus` is by how much the target is beaten, and `slack` by how much it may be missed.
    """

    names: list[str]
    target: Floats
    achieved: Floats
    surplus: Floats
    slack: Floats
    is_equality: Mask


class Service:
    def __init__(self, relaxed: Relaxed, program: Program) -> None:
        self.relaxed, self.program = relaxed, program
        self._is_direct = np.array([not relaxed.has_recourse[event.rows].any() for event in relaxed.events], bool)

    def outcome(self, x: Floats, average: Average, losses: Floats) -> tuple[Floats, Achieved]:
        """The losses with the relaxed rows honoured, and what those rows achieve."""
        relaxed, rows, features = self.relaxed, self.relaxed.averaged, average.sample.features
        left, right, signs = np.full(len(rows), np.nan), np.full(len(rows), np.nan), np.ones(len(rows))
        means, ties = slice(len(relaxed.means)), slice(len(relaxed.means), None)
        if relaxed.means.size:
            left[means] = relaxed.terms(relaxed.means).times(x, len(relaxed.means)).weighted(features, average.weights)
            right[means] = relaxed.form.rhs[relaxed.means].weighted(features, average.weights)
            signs[means] = as_written(relaxed.form, relaxed.means)
        if relaxed.ties_scenarios and np.isfinite(losses).all():
            losses, left[ties], right[ties] = self._apart(x, average, losses) or self._jointly(x, average)
            signs[ties] = as_written(self._tied[0].original, self._tied[1])
        shares, extra = self.shares(x, average)
        levels = np.array([event.level for event in relaxed.events])
        return losses + extra, Achieved(
            names=[*(str(relaxed.form.row_names[row]) for row in rows), *(event.name for event in relaxed.events)],
            target=np.append(signs * right + 0.0, levels),
            achieved=np.append(signs * left + 0.0, shares),
            surplus=np.append(left - right, shares - levels),
            slack=np.append(10 * TOLERANCE * (relaxed.row_sizes[rows] + np.abs(right)), np.full(len(levels), 1e-9)),
            is_equality=np.append(relaxed.form.sense[rows] == EQUAL, np.zeros(len(levels), dtype=bool)),
        )

    @quietly
    def shares(self, x: Floats, average: Average) -> tuple[Floats, Floats]:
        """The share of scenarios in which each event is met, and the cost of meeting them by scenario.

        Where recourse can meet an event at a price, it does so in the cheapest scenarios, up to the level.
        """
        sample, weights = average.sample, average.weights
        shares, extra = np.zeros(len(self._is_direct)), np.zeros(len(sample))
        if self._is_direct.any():
            shares[self._is_direct] = self._holding(x, sample.features) @ weights
        for place, (event, without, within) in zip(np.flatnonzero(~self._is_direct), self._on_recourse):
            free = without.losses(x, sample)
            price = np.nan_to_num(within.losses(x, sample) - free, nan=np.inf, posinf=np.inf)
            price[price <= FREE * np.abs(free[np.isfinite(free)]).max(initial=0)] = 0
            order = np.argsort(price, kind="stable")
            is_needed = np.cumsum(weights[order]) - weights[order] < event.level - ROUNDING
            chosen = order[(is_needed | (price[order] == 0)) & np.isfinite(price[order])]
            shares[place] = weights[chosen].sum()
            extra[chosen] += price[chosen]
        return shares, extra

    def usage_apart(self) -> tuple[Usage, Floats] | None:
        """The tying rows' usage and their units, where each block's share of it can be found alone."""
        if not self.relaxed.tying.size or self._usage is None or self._usage.obstacle is not None:
            return None
        return self._usage, self._tied[0].units.rows[self._tied[1]]

    def _holding(self, x: Floats, features: Floats) -> Mask:
        """Events without recourse x scenarios."""
        relaxed = self.relaxed
        events = [event for event, is_direct in zip(relaxed.events, self._is_direct) if is_direct]
        rows = np.concatenate([event.rows for event in events])
        left, right = relaxed.terms(rows).times(x, len(rows)), relaxed.form.rhs[rows]
        slack = TOLERANCE * relaxed.row_sizes[rows] + ROUNDING * np.abs(left.base)
        holds = (left - right).each(features) >= -slack[:, None]
        return np.logical_and.reduceat(holds, np.cumsum([0, *(len(event.rows) for event in events[:-1])]))

    @cached_property
    def _on_recourse(self) -> list[tuple[Event, Program, Program]]:
        """For each event on recourse: the blocks that it touches, without its rows and with them."""
        form, kept, found = self.relaxed.form, self.relaxed.kept, []
        events = [event for event, is_direct in zip(self.relaxed.events, self._is_direct) if not is_direct]
        structure = Structure(form) if events else self.program.structure
        for event in events:
            blocks = structure.row_block[event.rows]
            rows = kept[np.isin(structure.row_block[kept], blocks)]
            columns = np.flatnonzero(
                np.isin(structure.column_block, blocks) | (np.arange(form.shape[1]) < form.decisions)
            )
            without, within = (
                self.program.variant(form.part(own, columns)) for own in (rows, np.append(rows, event.rows))
            )
            found.append((event, without, within))
        return found

    @cached_property
    def _tied(self) -> tuple[Program, Ints]:
        form, rows = self.relaxed.with_ties(self.relaxed.base)
        return self.program.variant(form), rows

    @cached_property
    def _usage(self) -> Usage | None:
        """A tail's threshold is no part of the decision, so only a joint solve can find it."""
        usage = None if self.relaxed.tails else Usage(*self._tied)
        return usage if usage is not None and usage.obstacle is None else None

    @property
    def needs_joint_solves(self) -> bool:
        return self.relaxed.ties_scenarios and not self._has_only_plain_tails and self._usage is None

    @property
    def _has_only_plain_tails(self) -> bool:
        return not (self.relaxed.tying.size or self.relaxed.has_recourse[list(self.relaxed.tails)].any())

    def _apart(self, x: Floats, average: Average, losses: Floats) -> tuple[Floats, Floats, Floats] | None:
        """As `_jointly`, where the cheapest recourse is also the best for the tying rows. Otherwise None."""
        relaxed, (program, rows) = self.relaxed, self._tied
        if self._has_only_plain_tails:
            own = np.array(list(relaxed.tails))
            shortfalls = (relaxed.form.rhs[own] - relaxed.terms(own).times(x, len(own))).each(average.sample.features)
            tails = [CVaR(level).of(row, average.weights) for level, row in zip(relaxed.tails.values(), shortfalls)]
            return losses, -np.array(tails), np.zeros(len(own))
        sides = None if self._usage is None else self._usage.sides(program.to_scaled(x), average)
        unit = program.units.rows[rows]
        return None if sides is None else (losses, unit * sides[0], unit * sides[1])

    @quietly
    def _jointly(self, x: Floats, average: Average) -> tuple[Floats, Floats, Floats]:
        """The losses when the tying rows hold on average, or come as near as they can; and those rows' sides."""
        (program, rows), merged = self._tied, average.merged()
        tiling, [instance] = extensive_forms(program.structure, [merged], Coupling(rows, merged))
        instance = with_decision(instance, program.to_scaled(x))
        sums = np.arange(len(instance.rhs) - len(rows), len(instance.rhs))
        answer = program.backend.for_recourse_of(program.form).solve(
            _elastic(instance, sums, len(merged.sample)), EXACT
        )
        if answer.ending == "time_limit":
            raise clock.OutOfTime
        if answer.z is None:
            raise SolverError("The constraints that hold on average could not be evaluated. Check the decision.")
        z, unit = answer.z[: len(instance.cost)], program.units.rows[rows] / len(merged.sample)
        losses = losses_at(program.form, tiling.by_scenario(z), merged.sample.features)
        return losses[average.sample.distinct[1]], unit * (instance.matrix[sums] @ z), unit * instance.rhs[sums]


def _elastic(instance: Instance, rows: Ints, scenarios: int) -> Instance:
    """These rows may be missed at a high price. Room in them earns a little, or free recourse would use it up."""
    costs = np.abs(instance.cost[(instance.lower < instance.upper) & (instance.cost != 0)])
    sizes = abs(instance.matrix[rows]).max(axis=1).toarray()
    sizes[sizes == 0] = 1
    penalty = (PENALTY * costs.max() if costs.size else 1.0) / sizes
    reward = REWARD * costs.min() / sizes if costs.size else penalty / 2
    is_equality = instance.sense[rows] == EQUAL
    elastic = with_penalties(instance, rows, penalty, np.where(is_equality, penalty, -reward))
    # Free recourse might make room without end.
    elastic.upper[-len(rows) :] = np.where(
        is_equality, np.inf, np.abs(instance.rhs[rows]) + TYPICAL_SIZE**2 * scenarios
    )
    return elastic


def as_written(form: Form, rows: Ints) -> Floats:
    """-1 for each row that has no positive term: a planner would not write it negated into >=."""
    terms = form.matrix
    is_positive = terms.value.at(np.ones((form.features, 1)))[:, 0] > 0
    return np.where(np.bincount(terms.row, is_positive, form.shape[0])[rows] > 0, 1.0, -1.0)
