"""Branch-and-Benders for binary decisions, in one best-first tree with one pool of cuts.

The cuts come from the relaxed recourse. Integer recourse is solved only at a decision whose relaxed value is
the best that is left (after Laporte and Louveaux, 1993).
"""

import heapq
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.benders_descent import Descent
from bpsp_opt.algorithms.benders_integers import ROUGH
from bpsp_opt.algorithms.branching import WHOLE, Node, Pseudocosts
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Answer, Effort, Ending

SAMPLED_GAP, BRIEF_GAP = 50, 500  # times the effort's gap will do on a sample, and on one of many
# The work after which the search stops. More than this shows a relaxation that is too weak for it.
MAX_NODES, MAX_TRUE_VALUES = 30_000, 60


class Tree:
    """`true_value` gives a decision's objective under integer recourse. It is None for continuous recourse."""

    def __init__(self, descent: Descent, effort: Effort, true_value: Callable[[Floats], float] | None) -> None:
        self.descent, self.master = descent, descent.master
        self.gap, self.true_value = (
            effort.gap * (1 if effort.proves else BRIEF_GAP if effort.is_brief else SAMPLED_GAP),
            true_value,
        )
        self.ending_within_gap: Ending = "converged" if effort.proves else "stopped"
        self.decisions = np.arange(self.master.decisions)
        self.pseudocosts = Pseudocosts(len(self.decisions))
        self.best: Floats | None = None
        self.least, self.tolerance = np.inf, 0.0
        self.visited: dict[bytes, Floats | None] = {}  # with true estimates, or None if infeasible
        self.settled: set[bytes] = set()  # those whose integer recourse has been solved
        self.nodes = [Node(-np.inf, self.master.lower[self.decisions], self.master.upper[self.decisions])]

    def run(self, start: Floats, guess: Floats | None) -> Answer:
        ending: Ending = "time_limit"
        with suppress(clock.OutOfTime):
            self.nodes[0].bound = self.descent.descend(start, ROUGH).bound
            self.master.expect_jumps()
            if guess is not None and self.true_value is None:
                self._try(np.clip(np.rint(guess), self.nodes[0].lower, self.nodes[0].upper))
            ending = self._search()
        best = self.best
        if best is None and (unsettled := self._unsettled()):
            best = min(unsettled, key=self.master.objective)
        return Answer(ending, best, bound=min([self.least, *(node.bound for node in self.nodes[:1])]))

    def _try(self, x: Floats) -> None:
        """A decision from an earlier solve, which wins unless another is clearly better."""
        self.master.restrict(self.decisions, x, x)
        if (z := self.master.solve().z) is not None:
            self._at_whole_point(self.nodes[0], self.master.instance.rounded(z))

    def _unsettled(self) -> list[Floats]:
        return [z for key, z in self.visited.items() if z is not None and key not in self.settled]

    def _search(self) -> Ending:
        for _ in range(MAX_NODES):
            if not self.nodes:
                return "infeasible" if self.best is None else "converged"
            if self.nodes[0].bound >= self.least - self.tolerance:
                return self.ending_within_gap
            if len(self.settled) >= MAX_TRUE_VALUES:
                break
            successors = self._expand(self.nodes[0])  # it stays in the heap until then, for the bound's sake
            heapq.heappop(self.nodes)
            for node in successors:
                heapq.heappush(self.nodes, node)
        return "stopped"

    def _expand(self, node: Node) -> list[Node]:
        """One step on the most promising node. Gives the nodes that take its place."""
        if np.array_equal(node.lower, node.upper) and (there := self.visited.get(_key(node.lower))) is not None:
            return self._settled(node, there)
        self.master.restrict(self.decisions, node.lower, node.upper)
        answer = self.master.solve()
        if answer.ending == "time_limit":
            raise clock.OutOfTime
        if answer.z is None:
            return []
        self.master.age_cuts(answer)
        if node.branch is not None:
            column, side, distance = node.branch
            self.pseudocosts.learn(column, side, (answer.bound - node.bound) / distance)
        node = Node(max(answer.bound, node.bound), node.lower, node.upper)
        x = answer.z[self.decisions]
        distances = np.array([x - node.lower, node.upper - x])
        if distances.min(axis=0).max() > WHOLE:
            column = self.pseudocosts.best(distances)
            return [node.fixing(column, side, distances[side, column]) for side in (0, 1)]
        if node.bound > min([self.least, *(other.bound for other in self.nodes[1:3])]):
            return [node]  # later cuts have put another node ahead of it
        return self._at_whole_point(node, np.where(self.master.instance.integer, np.rint(answer.z), answer.z))

    def _at_whole_point(self, node: Node, z: Floats) -> list[Node]:
        """The first call adds the point's cuts. If it is met again, it is split off from the rest of the node."""
        x = z[self.decisions]
        if (key := _key(x)) not in self.visited:
            self.descent.step()
            there = self.visited[key] = self.master.visit(z)
            if there is not None and self.true_value is None:
                self._offer(there, self.master.objective(there))
            return [node]
        others = []
        for column in np.flatnonzero(node.lower < node.upper).tolist():
            side = int(x[column] == node.upper[column])
            others.append(node.fixing(column, 1 - side))
            node = node.fixing(column, side)
        return others if self.visited[key] is None else [*others, node]

    def _settled(self, leaf: Node, there: Floats) -> list[Node]:
        """A single point waits its turn at its relaxed value, and only then has its integer recourse solved."""
        if leaf.bound < (relaxed := self.master.objective(there)):
            return [Node(relaxed, leaf.lower, leaf.upper)]
        if self.true_value is not None:
            self._offer(there, self.true_value(leaf.lower))
            self.settled.add(_key(leaf.lower))
        return []

    def _offer(self, z: Floats, value: float) -> None:
        if value < self.least:
            self.best, self.least, self.tolerance = z, value, self.master.tolerance(z, self.gap)


def _key(x: Floats) -> bytes:
    return x.astype(int).tobytes()
