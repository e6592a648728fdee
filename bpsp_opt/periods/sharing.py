"""One stage of all the blocks, within the budgets and capacities that they share.

Where the blocks want more than there is, a price rises until they do not, and what that leaves over is handed out.
This keeps each block's own small program. The decision to take now is instead solved as one program.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints, Mask
from bpsp_opt.backends.backend import Backend
from bpsp_opt.periods.programs import EFFORT, UNLIMITED
from bpsp_opt.periods.steps import Cases, Rule
from bpsp_opt.program.form import AT_MOST
from bpsp_opt.program.instance import Instance

SLACK = 1e-9  # of a limit, by which it may be passed
GROWTH, MOST_RISES = 4, 12  # of a price that does not yet clear
HALVINGS = 4  # of the range in which it then lies
HANDOUTS = 2  # blocks on each path that get the rest of the room


class Sharing:
    """`cases` go by block and then by path. `room` is paths x rows, and the rules' costs hold the `learnt` prices."""

    def __init__(self, rules: list[Rule], cases: list[Cases], room: Floats, learnt: Floats) -> None:
        self.rules, self.cases, self.learnt = rules, cases, learnt
        self.paths, self.room = len(room), room + SLACK * (1 + np.abs(room))
        self.starts = np.cumsum([0, *(len(rule.unit) for rule in rules)])
        self.width = max((rule.step.columns.shape[1] for rule in rules), default=0)
        self.uses = np.zeros((self.starts[-1], room.shape[1], self.width))  # blocks x rows x columns
        for rule, start in zip(rules, self.starts):
            self.uses[start : start + len(rule.unit), :, : rule.step.columns.shape[1]] = rule.step.uses
        self.is_feasible: Mask = np.ones(self.paths, dtype=bool)

    def solve(self, exact: bool) -> tuple[list[Floats], Mask, Floats]:
        """Each kind's columns, as blocks x paths x columns; the paths that have a move; and the prices on each."""
        z, prices = np.zeros((self.starts[-1], self.paths, self.width)), np.zeros(self.room.shape)
        self.is_feasible &= self._move(z, np.ones(z.shape[:2], dtype=bool), prices).all(axis=0)
        if (is_tight := self.is_feasible & ~self._fits(z)).any():
            wished, (z, prices) = z, self._cleared(z, is_tight)
            self._hand_out(z, wished, is_tight)
            for path in np.flatnonzero(is_tight & (exact | ~self._fits(z))).tolist():
                self._jointly(z, path)
        spans = zip(self.rules, self.starts, self.starts[1:])
        return [z[start:end, :, : rule.step.columns.shape[1]] for rule, start, end in spans], self.is_feasible, prices

    def _used(self, z: Floats) -> Floats:
        """Blocks x paths x rows."""
        return z @ self.uses.swapaxes(1, 2)

    def _fits(self, z: Floats) -> Mask:
        return (self._used(z).sum(axis=0) <= self.room).all(axis=1)

    def _move(self, z: Floats, chosen: Mask, prices: Floats, limits: Floats | None = None) -> Mask:
        """Choose those blocks' columns again on those paths. It says where that was feasible, or not asked for."""
        is_feasible = np.ones(chosen.shape, dtype=bool)
        for rule, cases, start, end in zip(self.rules, self.cases, self.starts, self.starts[1:]):
            block, path = np.nonzero(chosen[start:end])
            if block.size:
                own = cases[block * self.paths + path]
                most = None if limits is None else limits[start + block, path]
                found = rule.moves(replace(own, prices=prices[path] - self.learnt, limits=most))
                is_feasible[start + block, path] = good = found.is_feasible
                z[start + block[good], path[good], : found.z.shape[1]] = found.z[good]
        return is_feasible

    def _cleared(self, wished: Floats, is_tight: Mask) -> tuple[Floats, Floats]:
        """A move that fits, if raising prices finds one; and those prices."""
        low, high = wished.copy(), wished.copy()
        below, above = np.zeros((2, *self.room.shape))
        is_open, usual = is_tight.copy(), np.where(self.learnt > 0, self.learnt, self._usual_prices())
        for _ in range(MOST_RISES):
            used = self._used(high)
            is_over = used.sum(axis=0) > self.room
            low[:, is_open], below[is_open] = high[:, is_open], above[is_open]
            above = np.where(is_over & is_open[:, None], np.maximum(GROWTH * above, usual), above)
            self._move(high, is_open & self._could_use_less(used), above)
            if not (is_open := is_open & ~self._fits(high)).any():
                break
        for _ in range(HALVINGS):
            middle, prices = high.copy(), (below + above) / 2
            self._move(middle, self._differs(low, high) & ~is_open, prices)
            fits = self._fits(middle)
            high[:, fits], above[fits] = middle[:, fits], prices[fits]
            low[:, ~fits], below[~fits] = middle[:, ~fits], prices[~fits]
        # The blocks that still differ value the room alike, so they take it in turn while it lasts.
        extra = self._used(low) - self._used(high)
        takes = (np.cumsum(extra.clip(0), axis=0) <= self.room - self._used(high).sum(axis=0)).all(axis=2)
        high[takes] = low[takes]
        self._is_marginal = self._differs(low, high)
        return high, (below + above) / 2

    def _differs(self, first: Floats, second: Floats) -> Mask:
        return np.abs(self._used(first - second)).max(axis=2) > SLACK

    def _could_use_less(self, used: Floats) -> Mask:
        least = np.zeros(self.uses.shape[:2])
        for rule, start, end in zip(self.rules, self.starts, self.starts[1:]):
            step = rule.step
            least[start:end] = np.minimum(step.uses * step.lower[:, None], step.uses * step.upper[:, None]).sum(axis=2)
        return (used - least[:, None]).max(axis=2) > SLACK

    def _usual_prices(self) -> Floats:
        """At which a row would add a usual cost to the columns in it."""
        units, largest = np.concatenate([rule.unit for rule in self.rules]), np.abs(self.uses).max(axis=2, initial=0)
        return (units @ (largest > 0)) / largest.sum(axis=0).clip(1e-300)

    def _hand_out(self, z: Floats, wished: Floats, is_tight: Mask) -> None:
        """A block that was cut back chooses again, free of charge, with all the room that the others leave."""
        wanting = (self._used(wished - z) / (1 + np.abs(self.room))).clip(0).sum(axis=2)
        wanting += self._is_marginal * wanting.max()
        for block in np.argsort(-wanting, axis=0, kind="stable")[:HANDOUTS]:
            used, chosen = self._used(z), (np.arange(len(z))[:, None] == block) & (wanting > SLACK) & is_tight
            limits = self.room - used.sum(axis=0) + used - 2 * SLACK * (1 + np.abs(self.room))
            self._move(z, chosen, np.zeros(self.room.shape), limits)

    def _jointly(self, z: Floats, path: int) -> None:
        parts: list[Instance] = []
        for rule, cases in zip(self.rules, self.cases):
            own = cases[np.arange(len(rule.unit)) * self.paths + path]
            programs, _ = rule.programs(replace(own, prices=np.tile(-self.learnt, (len(rule.unit), 1))))
            parts += [replace(each := programs.instance(b), cost=each.cost * unit) for b, unit in enumerate(rule.unit)]
        block, column = _places(parts)
        is_column = column < np.array([len(part.cost) - 1 for part in parts])[block]  # the last is the future cost
        uses = np.where(is_column, self.uses[block, :, np.where(is_column, column, 0)].T, 0)
        instance = _side_by_side(parts).with_rows(sparse.csr_array(uses), AT_MOST, self.room[path])
        answer = Backend("").solve(instance, EFFORT)
        if answer.z is not None:
            z[block[is_column], path, column[is_column]] = instance.rounded(answer.z)[is_column]
        elif not self._fits(z)[path]:
            clock.check()
            self.is_feasible[path] = False


def _places(parts: list[Instance]) -> tuple[Ints, Ints]:
    lengths = [len(part.cost) for part in parts]
    return np.repeat(np.arange(len(parts)), lengths), np.concatenate([np.arange(length) for length in lengths])


def _side_by_side(parts: list[Instance]) -> Instance:
    cost, lower, upper, integer, sense, rhs = (
        np.concatenate([getattr(part, name) for part in parts])
        for name in ("cost", "lower", "upper", "integer", "sense", "rhs")
    )
    matrix, binds = sparse.block_diag([part.matrix for part in parts], format="csr"), rhs > -UNLIMITED / 2
    lower, upper = np.where(lower > -UNLIMITED / 2, lower, -np.inf), np.where(upper < UNLIMITED / 2, upper, np.inf)
    return Instance(cost, lower, upper, integer, sparse.csr_array(matrix)[binds], sense[binds], rhs[binds])
