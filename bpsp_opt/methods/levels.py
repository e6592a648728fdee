"""Solving under relaxed constraints, with each level confirmed on scenarios that the solve has not seen."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import InfeasibleError
from bpsp_opt.methods.events import Service
from bpsp_opt.methods.tightening import Builder, Tightening, margin
from bpsp_opt.solvers.coupling import Coupling
from bpsp_opt.solvers.engine import Engine
from bpsp_opt.solvers.samples import Average, Solution

MAX_TRIES = 30


@dataclass(frozen=True)
class Limits:
    """An engine whose form has the tightened rows, and those of them that hold on average."""

    engine: Engine
    coupling: Coupling | None = None


Solve = Callable[[Limits], Solution]


class Levels:
    """`checks` are replicates of the source, or the one sample that is all of it."""

    @quietly
    def __init__(self, service: Service, checks: list[Average]) -> None:
        self.service, self.checks, self.events = service, checks, service.relaxed.events
        self.parts = [Tightening(service.relaxed, event, checks) for event in self.events]
        self.targets = np.array([event.level for event in self.events])
        self.tuned = np.array([not part.is_exact for part in self.parts], dtype=bool)
        self.is_coupled = any(not part.is_exact and part.needs is None for part in self.parts)
        self.allowances = np.array([part.first_allowance for part in self.parts])
        self._shares: dict[bytes, Array] = {}

    def limits(self, average: Average, allowances: Array, cap: float = 1.0) -> Limits:
        builder = Builder(self.service.relaxed.base, [])
        for part, level, allowance in zip(self.parts, np.minimum(self.targets, cap), allowances):
            part.add(builder, level, allowance)
        form, averaged = self.service.relaxed.with_averages(builder.form)
        if self.service.relaxed.means.size:
            form = self.service.relaxed.with_means(form, average)
        rows = np.array([*builder.averaged, *averaged], dtype=int)
        return Limits(self.service.engine.of(form), Coupling(rows, average) if rows.size else None)

    def confirmed(self, x: Array) -> Array:
        """For each event, the share of scenarios that meet it, less its sampling margin."""
        if x.tobytes() not in self._shares:
            shares = np.array([self.service.shares(x, check)[0] for check in self.checks])
            self._shares[x.tobytes()] = shares.mean(axis=0) - margin(shares) + 1e-9
        return self._shares[x.tobytes()]

    def hold_at(self, x: Array) -> bool:
        return not self.tuned.any() or bool((self.confirmed(x) >= self.targets)[self.tuned].all())

    def solve(self, average: Average, solve: Solve, value: Callable[[Array], float]) -> tuple[Solution, Limits]:
        if self.tuned.any():
            return self._tune(average, solve, value)
        limits = self.limits(average, self.allowances)
        solution = solve(limits)
        if solution.status == "infeasible":
            self._raise_if_unreachable(average, solve)
        return solution, limits

    @quietly
    def _tune(self, average: Average, solve: Solve, value: Callable[[Array], float]) -> tuple[Solution, Limits]:
        """Search all allowances at once, each between one that proved safe and one that did not."""
        allowances, risk = self.allowances, 1 - self.targets
        safe, unsafe = np.zeros(len(risk)), np.full(len(risk), np.inf)
        best, least, nearest, last = None, np.inf, None, None
        for attempt in range(MAX_TRIES):
            limits = self.limits(average, allowances)
            solution = solve(limits)
            if solution.status in ("unbounded", "time_limit") and solution.x is None:
                break
            shares = np.ones(len(risk)) if solution.x is None else self.confirmed(solution.x)
            passing = (shares >= self.targets) | ~self.tuned
            if solution.x is not None:
                nearest = (
                    shares
                    if nearest is None or (shares - self.targets).min() > (nearest - self.targets).min()
                    else nearest
                )
                if passing.all() and (objective := value(solution.x)) < least:
                    best, least, self.allowances = (solution, limits), objective, allowances
            safe, unsafe = np.where(passing, allowances, safe), np.where(passing, unsafe, allowances)
            close = passing & (shares - self.targets < 0.005 * risk)
            narrow = unsafe < 1.003 * safe
            is_slack = (
                solution.x is not None
                and last is not None
                and np.array_equal(solution.x, last)
                and np.isinf(unsafe).all()
                and attempt > 3
            )
            if best is not None and ((close | narrow | ~self.tuned).all() or is_slack):
                break
            if best is None:  # events interact, so a bracket can close on a point that no longer passes
                safe = np.where(narrow & ~passing, safe / 1.5, safe)
            guess = allowances * np.clip(0.9975 * risk / np.maximum(1 - shares, 1e-12), 1 / 8, 8) ** (
                1.0 if attempt < 4 else 1.5
            )
            inside = (guess > safe) & (guess < unsafe) & ((attempt < 4) | (safe == 0) | np.isinf(unsafe))
            bracketed = np.where((safe > 0) & np.isfinite(unsafe), np.sqrt(safe * unsafe), guess)
            allowances, last = (
                np.where(close | ~self.tuned, allowances, np.where(inside, guess, bracketed)),
                solution.x,
            )
        if best is not None:
            return replace(best[0], status="local" if best[0].status == "optimal" else best[0].status), best[1]
        if nearest is not None:
            worst = int(np.argmin(nearest - self.targets))
            raise self._unreachable(worst, nearest[worst])
        if solution.status == "infeasible":
            self._raise_if_unreachable(average, solve)
        return solution, limits

    def _raise_if_unreachable(self, average: Average, solve: Solve) -> None:
        """Returns if the program is infeasible without the relaxed rows too."""
        if solve(Limits(self.service.engine)).status == "infeasible":
            return
        loose = np.full(len(self.parts), 1e9)
        low, high, x = 0.0, self.targets.max(initial=0), None
        for _ in range(12 if self.events else 0):
            solution = solve(self.limits(average, loose, (low + high) / 2))
            low, high, x = (
                (low, (low + high) / 2, x) if solution.status == "infeasible" else ((low + high) / 2, high, solution.x)
            )
        if self.events and (x is not None or not self.service.relaxed.tails):
            worst = int(np.argmax(self.targets) if x is None else np.argmin(self.confirmed(x) - self.targets))
            raise self._unreachable(worst, low)
        names = [str(self.service.relaxed.form.row_names[row]) for row in self.service.relaxed.tails]
        raise InfeasibleError(
            f"No decision meets {', '.join(names[:6])} on average. Lower that target, or loosen the budget or "
            "capacity that limits the decision."
        )

    def _unreachable(self, event: int, reachable: float) -> InfeasibleError:
        return InfeasibleError(
            f"The level {self.targets[event]:g} for {self.events[event].name} cannot be reached: the other "
            f"constraints allow about {max(reachable, 0):.3f}. Ask for that much, or loosen the budget or "
            "capacity that limits the decision."
        )
