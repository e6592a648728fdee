"""What a decision achieves on the relaxed rows, and what meeting them adds to each scenario's loss."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask, quietly
from bpsp_opt.errors import SolverError
from bpsp_opt.program.form import EQUAL, Form
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.samples import Average, Coupling, Measure
from bpsp_opt.program.tiling import losses_at
from bpsp_opt.recourse.events import Events
from bpsp_opt.recourse.program import Program
from bpsp_opt.recourse.rationing import Rationing
from bpsp_opt.recourse.tiled import EXACT, with_decision
from bpsp_opt.recourse.usage import PENALTY, REWARD, Usage
from bpsp_opt.reformulate.averages import extensive_forms
from bpsp_opt.reformulate.chance import Builder, Rows, given_up
from bpsp_opt.reformulate.elastic import with_penalties
from bpsp_opt.reformulate.excuses import committed_to, typically_unexcused, with_holds
from bpsp_opt.reformulate.relaxed import TOLERANCE, Relaxed
from bpsp_opt.reformulate.risk_rows import with_risk
from bpsp_opt.reformulate.units import TYPICAL_SIZE, typical_cost
from bpsp_opt.risk.cvar import CVaR

TIE_BREAK = 1e-4  # of the mean loss is added to a risk measure

Tied = tuple[Floats, Floats, Floats]  # the losses, and the tying rows' mean left and right sides
Easing = Callable[[Instance, Ints, int], Instance]  # given the rows that are sums, and over how many scenarios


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
        self.relaxed, self.program, self.events = relaxed, program, Events(relaxed, program)

    def outcome(
        self, x: Floats, average: Average, losses: Floats, measure: Measure | None = None, is_all: bool = False
    ) -> tuple[Floats, Achieved]:
        """The losses with the relaxed rows honoured, and what those rows achieve.

        The recourse serves the `measure`, if there is one. `is_all` says that the sample is the whole distribution.
        """
        relaxed, rows, features = self.relaxed, self.relaxed.averaged, average.sample.features
        left, right, signs = np.full(len(rows), np.nan), np.full(len(rows), np.nan), np.ones(len(rows))
        means, ties = slice(len(relaxed.means)), slice(len(relaxed.means), None)
        if relaxed.means.size:
            left[means] = relaxed.terms(relaxed.means).times(x, len(relaxed.means)).weighted(features, average.weights)
            right[means] = relaxed.form.rhs[relaxed.means].weighted(features, average.weights)
            signs[means] = as_written(relaxed.form, relaxed.means)
        if measure is not None and self.program.obstacle_to_rows_of(measure.risk) is not None:
            measure = None
        is_met, extra = self.events.met(x, average)
        shares, levels = is_met @ average.weights, self.events.levels
        if np.isfinite(losses).all():
            if is_all and (best := self._with_best_choices(x, average, measure)) is not None:
                losses, left[ties], right[ties], shares[self.events.on_recourse] = best
            elif self._contested.any():
                losses, left[ties], right[ties] = self._after_events(x, average, is_met, measure)
            elif relaxed.ties_scenarios:
                losses, left[ties], right[ties] = self._rationed(x, average, losses, measure)
                losses = losses + extra
            else:
                losses = losses + extra
            if relaxed.ties_scenarios:
                signs[ties] = as_written(self._tied[0].original, self._tied[1])
        return losses, Achieved(
            names=[*(str(relaxed.form.row_names[row]) for row in rows), *(event.name for event in relaxed.events)],
            target=np.append(signs * right + 0.0, levels),
            achieved=np.append(signs * left + 0.0, shares),
            surplus=np.append(left - right, shares - levels),
            slack=np.append(self._slack(rows, right), np.full(len(levels), 1e-9)),
            is_equality=np.append(relaxed.form.sense[rows] == EQUAL, np.zeros(len(levels), dtype=bool)),
        )

    def shares(self, x: Floats, average: Average) -> tuple[Floats, Floats]:
        """The share of scenarios in which each event is met, and the cost of meeting them by scenario."""
        is_met, extra = self.events.met(x, average)
        return is_met @ average.weights, extra

    def attainable(self, x: Floats, average: Average) -> Floats:
        """The share of scenarios in which each event can be met, at whatever cost.

        An event that would overdraw a row that holds on average counts as short of its level, in proportion.
        """
        shares, levels = self.events.attainable(x, average), self.events.levels
        if not self._contested.any() or self.needs_joint_solves:
            return shares
        if not np.isfinite(losses := self.program.losses(x, average.sample)).all():
            return shares
        _, left, right = self._after_events(x, average, self.events.met(x, average)[0], None)
        overdraft, slack = self._missed(left, right), self._slack(self._tying, right)
        if (overdraft > slack).any():
            overdraft -= self._missed(*self._rationed(x, average, losses, None)[1:])
        excess = (self._contested * np.where(overdraft > slack, overdraft / (np.abs(right) + overdraft), 0)).max(axis=1)
        return np.where(excess > 0, np.minimum(shares, levels - (1 - levels) * excess), shares)

    def _slack(self, rows: Ints, right: Floats) -> Floats:
        return 10 * TOLERANCE * (self.relaxed.row_sizes[rows] + np.abs(right))

    def _missed(self, left: Floats, right: Floats) -> Floats:
        return np.where(self.relaxed.form.sense[self._tying] == EQUAL, abs(right - left), np.maximum(right - left, 0))

    @property
    def _tying(self) -> Ints:
        return self.relaxed.averaged[len(self.relaxed.means) :]

    @cached_property
    def _contested(self) -> Mask:
        """Events x tying rows: whether they draw on the same recourse."""
        if not (self.events.on_recourse.size and self._tying.size):
            return np.zeros((len(self.relaxed.events), len(self._tying)), dtype=bool)
        return self.events.sharing_recourse_with(self._tying)

    @cached_property
    def _committed(self) -> Service:
        events = [self.relaxed.events[place] for place in self.events.on_recourse]
        relaxed, typical = committed_to(self.relaxed, events), typically_unexcused(self.program.typical, len(events))
        return Service(relaxed, Program(relaxed.base, typical, self.program.backend))

    def _after_events(self, x: Floats, average: Average, is_met: Mask, measure: Measure | None) -> Tied:
        """As `_rationed`, with each event held to the scenarios in which it is met."""
        own = replace(average, sample=with_holds(average.sample, is_met[self.events.on_recourse]))
        losses = self._committed.program.losses(x, own.sample)
        return self._committed._rationed(x, own, losses, measure and replace(measure, average=own))

    def _rationed(self, x: Floats, average: Average, losses: Floats, measure: Measure | None) -> Tied:
        """When the tying rows hold on average, or come as near as they can."""
        found = self._apart(x, average, losses) or (self._by_prices(x, average) if measure is None else None)
        if found := found or self._jointly(*self._tied, x, average, measure, _elastic):
            return found
        raise SolverError("The constraints that hold on average could not be evaluated. Check the decision.")

    def _with_best_choices(
        self, x: Floats, average: Average, measure: Measure | None
    ) -> tuple[Floats, Floats, Floats, Floats] | None:
        """As `_rationed`, and then the events' shares, where binaries pick the scenarios that each gives up.

        None if the cheapest scenarios are the best anyway, if there are too many, or if no choice meets all rows.
        """
        relaxed, places = self.relaxed, self.events.on_recourse
        if not (places.size and (measure is not None or self.events.has_rivals or self._contested.any())):
            return None
        if measure is not None and measure.risk.cone != "linear":  # no solver here takes other cones with binaries
            return None
        builder = Builder(relaxed.base, [])
        for event in (relaxed.events[place] for place in places):
            if (stand_in := given_up(relaxed, event, Rows(relaxed, event, [average]))) is None:
                return None
            stand_in.add(builder, event.level, 0.0)
        form, tying = relaxed.with_ties(builder.form)
        rows, count = np.append(tying, builder.averaged), len(tying)
        found = self._jointly(self.program.variant(form), rows, x, average, measure, partial(_sparing, len(places)))
        return found and (found[0], found[1][:count], found[2][:count], 1 - found[1][count:])

    @cached_property
    def _tied(self) -> tuple[Program, Ints]:
        form, rows = self.relaxed.with_ties(self.relaxed.base)
        return self.program.variant(form), rows

    @cached_property
    def _usage(self) -> Usage | None:
        """A tail's threshold is no part of the decision, so only a joint solve can find it."""
        usage = None if self.relaxed.tails else Usage(*self._tied)
        return usage if usage is not None and usage.obstacle_to_pricing is None else None

    @property
    def needs_joint_solves(self) -> bool:
        return self.relaxed.ties_scenarios and not self._has_only_plain_tails and self._usage is None

    def usage_apart(self) -> tuple[Usage, Floats] | None:
        """The tying rows' usage and their units, where each block's share of it can be found alone."""
        if not self.relaxed.tying.size or self._usage is None or self._usage.obstacle or self._contested.any():
            return None
        return self._usage, self._tied[0].units.rows[self._tied[1]]

    @property
    def needs_prices(self) -> bool:
        return self.relaxed.ties_scenarios and self._usage is not None and self._usage.obstacle is not None

    @property
    def _has_only_plain_tails(self) -> bool:
        return not (self.relaxed.tying.size or self.relaxed.has_recourse[list(self.relaxed.tails)].any())

    def _apart(self, x: Floats, average: Average, losses: Floats) -> Tied | None:
        """As `_rationed`, where the cheapest recourse is also the best for the tying rows. Otherwise None."""
        relaxed, (program, rows) = self.relaxed, self._tied
        if self._has_only_plain_tails:
            own = np.array(list(relaxed.tails))
            shortfalls = (relaxed.form.rhs[own] - relaxed.terms(own).times(x, len(own))).each(average.sample.features)
            tails = [CVaR(level).of(row, average.weights) for level, row in zip(relaxed.tails.values(), shortfalls)]
            return losses, -np.array(tails), np.zeros(len(own))
        if self._usage is None or self._usage.obstacle is not None:
            return None
        sides = self._usage.sides(program.to_scaled(x), average)
        unit = program.units.rows[rows]
        return None if sides is None else (losses, unit * sides[0], unit * sides[1])

    def _by_prices(self, x: Floats, average: Average) -> Tied | None:
        """As `_rationed`, for linear recourse. None where that fails."""
        if (usage := self._usage) is None:
            return None
        (program, rows), rationing = self._tied, Rationing(usage, average.merged())
        x = program.to_scaled(x)
        try:
            rationed = rationing.solve(x, usage.prohibitive_prices, usage.token_prices)
        except clock.OutOfTime:
            raise
        except SolverError:
            return None
        if rationed is None:
            return None
        losses = usage.untied.evaluator.before_recourse(x, average.sample) + rationed.costs[average.sample.distinct[1]]
        unit = program.units.rows[rows] * usage.signs
        return losses, unit * rationing.used(x, rationed), unit * rationing.limit

    @quietly
    def _jointly(
        self, program: Program, rows: Ints, x: Floats, average: Average, measure: Measure | None, eased: Easing
    ) -> Tied | None:
        """By one solve of all scenarios, in which those rows of the program hold on average. None if it fails."""
        # A measure may tell repeated scenarios apart, by their groups.
        own, places = (average, slice(None)) if measure else (average.merged(), average.sample.distinct[1])
        tiling, [mean] = extensive_forms(program.structure, [own], Coupling(rows, own))
        sums = np.arange(len(mean.rhs) - len(rows), len(mean.rhs))
        instance = mean if measure is None else with_risk(mean, tiling, measure)
        if measure is not None:  # outside its tail, it would leave the recourse to chance
            instance.cost[: len(mean.cost)] += TIE_BREAK * mean.cost
        instance = eased(with_decision(instance, program.to_scaled(x)), sums, len(own.sample))
        answer = program.backend.for_recourse_of(program.form).solve(instance, EXACT)
        if answer.ending == "time_limit":
            raise clock.OutOfTime
        if answer.z is None:
            return None
        z, unit = answer.z[: len(mean.cost)], program.units.rows[rows] / len(own.sample)
        losses = losses_at(program.form, tiling.by_scenario(z), own.sample.features)
        return losses[places], unit * (mean.matrix[sums] @ z), unit * mean.rhs[sums]


def _sparing(events: int, instance: Instance, rows: Ints, scenarios: int) -> Instance:
    """The last rows count what each event gives up. That costs a little, so that none is given up for nothing."""
    costs = np.abs(instance.cost[instance.cost != 0])
    counts = instance.matrix[rows[-events:]].sum(axis=0)
    return replace(instance, cost=instance.cost + REWARD * typical_cost(costs) * counts / counts.max())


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
