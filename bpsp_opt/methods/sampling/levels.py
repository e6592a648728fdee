"""Solving under relaxed constraints, with each stand-in tuned until its level is met."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.contract import SampledProgram
from bpsp_opt.algorithms.verify import Verified
from bpsp_opt.arrays import Floats, Ints, Mask, quietly
from bpsp_opt.errors import InfeasibleError, SolverError, listing
from bpsp_opt.program.samples import Average, Coupling, Measure
from bpsp_opt.recourse.program import Program
from bpsp_opt.recourse.service import Service
from bpsp_opt.recourse.usage import Usage
from bpsp_opt.reformulate.chance import Builder, margin, stand_in

MAX_TRIES = 30
SECANT_TRIES = 4  # take the failure rate as proportional to the allowance; later ones bisect
LARGEST_STEP = 8.0  # by which one try multiplies or divides an allowance
CLOSE = 0.005  # the share of its risk that an event may leave unused
NARROW = 1.003  # the ratio at which a bracket has closed
REOPENING = 1.5  # of a closed bracket, whose safe end other events have made unsafe
REACH_BISECTIONS = 12  # to find the highest level that can be reached, for an error message
# Where each try is dear: how many are made, the share of its risk that an event aims to leave unused, and may.
FEW_TRIES, ROUGH_AIM, ROUGHLY_CLOSE = 3, 0.15, 0.3
ROUNDING = 1e-9


@dataclass(frozen=True)
class Limits:
    """A program with rows in place of the relaxed ones, and those of them that hold on average.

    `averaged` gives the program's row for each of the relaxed rows that hold on average.
    """

    program: Program
    coupling: Coupling | None = None
    averaged: Ints | None = None

    @cached_property
    def usage(self) -> Usage | None:
        return None if self.coupling is None else Usage(self.program, self.coupling.rows)

    def sampled(self, averages: list[Average], measure: Measure | None = None) -> SampledProgram:
        return SampledProgram(self.program, averages, measure, self.coupling, self.usage)


Solve = Callable[[Limits], Verified]


class Levels:
    """`checks` are replicates of the source, or the one sample that is all of it. `others` draws more."""

    @quietly
    def __init__(
        self, service: Service, checks: list[Average], others: Callable[[], list[Average]] | None = None
    ) -> None:
        self.service, self.relaxed, self.checks = service, service.relaxed, checks
        others = cache(others or list)
        self.stand_ins = [
            stand_in(self.relaxed, event, checks, others, service.program.typical_cost) for event in self.relaxed.events
        ]
        self.targets = np.array([event.level for event in self.relaxed.events])
        self.is_tuned = np.array([not each.is_exact for each in self.stand_ins], dtype=bool)
        self.ties_scenarios = any(each.ties_scenarios for each in self.stand_ins)
        self.is_dear = any(each.is_dear for each in self.stand_ins)
        self.allowances = (1 - self.targets) * [each.first_allowance for each in self.stand_ins]
        self._shares: dict[bytes, Floats] = {}

    def tighten(self, shortfalls: Floats) -> None:
        """Ask for that much more of each row that holds on average, and then of each event."""
        on_average, on_events = np.split(shortfalls, [len(self.relaxed.averaged)])
        self.relaxed = self.relaxed.raised(on_average)
        self.targets = self.targets + np.minimum(on_events, (1 - self.targets) / 2)

    def confirmed(self, x: Floats) -> Floats:
        """For each event, the share of scenarios that can meet it, less its sampling margin."""
        if x.tobytes() not in self._shares:
            shares = np.array([self.service.attainable(x, check) for check in self.checks])
            self._shares[x.tobytes()] = shares.mean(axis=0) - margin(shares) + ROUNDING
        return self._shares[x.tobytes()]

    def hold_at(self, x: Floats) -> bool:
        return not self.is_tuned.any() or bool((self.confirmed(x) >= self.targets)[self.is_tuned].all())

    def solve(self, average: Average, solve: Solve, value: Callable[[Floats], float]) -> tuple[Verified, Limits]:
        if self.is_tuned.any():
            found, limits = self._tune(average, solve, value)
        else:
            found = solve(limits := self._limits(average, self.allowances))
        if found.status == "infeasible":
            self._raise_if_unreachable(average, solve)
        return found, limits

    def rough_limits(self) -> Limits:
        """As they would be for one typical scenario, which shows their structure."""
        return self._limits(Average.certain(self.service.program.typical.scenario), self.allowances)

    def _limits(self, average: Average, allowances: Floats | None, cap: float = 1.0) -> Limits:
        """Without allowances, the tuned stand-ins give way to rows that their events imply: a relaxation."""
        builder = Builder(self.relaxed.base, [])
        for place, (each, level) in enumerate(zip(self.stand_ins, np.minimum(self.targets, cap))):
            if allowances is None and not each.is_exact:
                each.add_implied(builder, level)
            else:
                each.add(builder, level, 0.0 if allowances is None else allowances[place])
        form, tying = self.relaxed.with_ties(builder.form)
        program = self.service.program.variant(self.relaxed.with_means(form, average))
        rows = np.array([*builder.averaged, *tying], dtype=int)
        averaged = np.append(np.arange(form.shape[0], program.form.shape[0]), tying)
        return Limits(program, Coupling(rows, average) if rows.size else None, averaged)

    @quietly
    def _tune(self, average: Average, solve: Solve, value: Callable[[Floats], float]) -> tuple[Verified, Limits]:
        search = (_FewAllowances if self.is_dear else _Allowances)(self.allowances, self.targets, self.is_tuned)
        best: tuple[Verified, Limits] | None = None
        values: dict[bytes, float] = {}
        least, nearest = np.inf, np.full(len(self.targets), -np.inf)
        found, limits = Verified("time_limit"), Limits(self.service.program)
        with suppress(clock.OutOfTime):
            for _ in range(MAX_TRIES):
                found = solve(limits := self._limits(average, search.current))
                if found.x is None and found.status != "infeasible":
                    break
                # With no feasible decision the allowances are too small, as they are when nothing fails.
                shares = np.ones(len(self.targets)) if found.x is None else self.confirmed(found.x)
                if found.x is not None:
                    nearest = max(nearest, shares, key=lambda own: (own - self.targets).min())
                    key = found.x.tobytes()
                    if key not in values and self.hold_at(found.x):
                        values[key] = value(found.x)
                    if (objective := values.get(key, np.inf)) < least:
                        best, least = (replace(found, value=objective), limits), objective
                        self.allowances = search.current
                if not search.advance(shares, found.x, has_answer=best is not None):
                    break
        if clock.is_late():
            return replace(best[0], status="time_limit", bound=-np.inf) if best else Verified("time_limit"), limits
        if best is not None:
            return replace(best[0].unproven(), bound=min(self._bound(average, solve), best[0].value)), best[1]
        if np.isfinite(nearest).all():
            worst = int(np.argmin(nearest - self.targets))
            raise self._unreachable(worst, nearest[worst])
        return found, limits

    def _bound(self, average: Average, solve: Solve) -> float:
        """A stand-in's own bound says nothing of other ways to meet the level."""
        limits = self._limits(average, None)
        with suppress(SolverError):
            return solve(replace(limits, program=limits.program.relaxation) if self.is_dear else limits).bound
        return -np.inf

    def _raise_if_unreachable(self, average: Average, solve: Solve) -> None:
        """It returns if the program is infeasible without the relaxed rows too."""
        if solve(Limits(self.service.program)).status == "infeasible":
            return
        low, high, x = 0.0, self.targets.max(initial=0), None
        for _ in range(REACH_BISECTIONS if self.stand_ins else 0):
            middle = (low + high) / 2
            found = solve(self._limits(average, None, middle))
            low, high, x = (low, middle, x) if found.x is None else (middle, high, found.x)
        if self.stand_ins and x is None and not self.relaxed.averaged.size:
            raise self._unreachable(int(np.argmax(self.targets)), low)
        if x is not None:
            shares = np.minimum(self.confirmed(x), np.where(self.is_tuned, 1, low))
            worst = int(np.argmin(self.confirmed(x) - self.targets))
            raise self._unreachable(worst, shares[worst])
        names = listing(str(self.relaxed.form.row_names[row]) for row in self.relaxed.averaged)
        raise InfeasibleError(
            f"No decision meets {names} on average. Lower that target, or loosen the budget or capacity that "
            "limits the decision."
        )

    def _unreachable(self, place: int, reachable: float) -> InfeasibleError:
        event = self.relaxed.events[place]
        return InfeasibleError(
            f"The level {event.level:g} for {event.name} cannot be reached: the other constraints allow about "
            f"{max(reachable, 0):.3f}. Ask for that much, or loosen the budget or capacity that limits the decision."
        )


class _Allowances:
    """A search of all allowances at once, each between one that proved safe and one that did not."""

    def __init__(self, first: Floats, targets: Floats, is_tuned: Mask) -> None:
        self.current, self.targets, self.is_tuned = first, targets, is_tuned
        self.safe, self.unsafe = np.zeros(len(first)), np.full(len(first), np.inf)
        self.tries, self.stalls = 0, 0
        self.last_shares = np.full(len(first), np.nan)
        self.last_x: Floats | None = None

    def advance(self, shares: Floats, x: Floats | None, has_answer: bool) -> bool:
        """Move on from the shares that the current allowances gave. False once there is no more to gain."""
        risk, is_early = 1 - self.targets, self.tries < SECANT_TRIES
        passes = (shares >= self.targets) | ~self.is_tuned
        self.safe = np.where(passes, self.current, self.safe)
        self.unsafe = np.where(passes, self.unsafe, self.current)
        is_settled = (passes & (shares - self.targets < CLOSE * risk)) | ~self.is_tuned
        is_narrow = self.unsafe < NARROW * self.safe
        is_unmoved = x is not None and self.last_x is not None and np.array_equal(x, self.last_x)
        is_slack = is_unmoved and not is_early and np.isinf(self.unsafe).all()
        if has_answer and ((is_settled | is_narrow).all() or is_slack):
            return False
        if not has_answer:
            self.safe = np.where(is_narrow & ~passes, self.safe / REOPENING, self.safe)

        # A near miss asks for a tiny step, which may change nothing. So the steps double until something moves.
        self.stalls = self.stalls + 1 if not has_answer and np.array_equal(shares, self.last_shares) else 0
        step = np.clip((1 - CLOSE / 2) * risk / np.maximum(1 - shares, ROUNDING), 1 / LARGEST_STEP, LARGEST_STEP)
        step = np.where(passes, step, np.maximum(step ** (2**self.stalls), 1 / LARGEST_STEP))
        guess = self.current * step ** (1.0 if is_early else 1.5)
        is_bracketed = (self.safe > 0) & np.isfinite(self.unsafe)
        is_inside = is_early & (self.safe < guess) & (guess < self.unsafe)
        guess = np.where(is_bracketed & ~is_inside, np.sqrt(self.safe * self.unsafe), guess)
        self.current = np.where(is_settled, self.current, guess)
        self.tries, self.last_x, self.last_shares = self.tries + 1, x, shares
        return True


class _FewAllowances(_Allowances):
    """For dear solves. Their shares jump about with the other events', so a bracket would not stay true."""

    def advance(self, shares: Floats, x: Floats | None, has_answer: bool) -> bool:
        self.tries += 1
        used = np.where(self.is_tuned, (1 - shares) / (1 - self.targets), 1 - ROUGH_AIM)
        is_settled = (used <= 1) & (used > 1 - ROUGHLY_CLOSE)
        is_unmoved = x is not None and self.last_x is not None and np.array_equal(x, self.last_x)
        self.last_x = x
        if has_answer and (is_settled.all() or is_unmoved or self.tries >= FEW_TRIES):
            return False
        step = np.clip((1 - ROUGH_AIM) / np.maximum(used, ROUNDING), 1 / LARGEST_STEP, LARGEST_STEP)
        if self.tries > 1 and not has_answer:  # from here the aim is to pass, ever more surely
            step = np.where(used > 1, np.maximum(step / self.tries, 1 / LARGEST_STEP), 1)
        self.current = np.where(is_settled, self.current, self.current * step)
        return True
