"""Benders rounds for a decision with integers: the master picks them, and a descent refines the rest.

Three searches follow each other until the gap is small enough. Dives suit a relaxation that is nearly whole, as
a roster's is. Products with set-ups are planned apart. Last, a solver branches on the master.
"""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from bpsp_opt import clock
from bpsp_opt.algorithms.benders_descent import MAX_ROUNDS, Descent
from bpsp_opt.algorithms.benders_products import GAP, ProductSearch
from bpsp_opt.algorithms.branching import WHOLE, Node
from bpsp_opt.algorithms.contract import FEW_INTEGERS, GaveUp
from bpsp_opt.algorithms.products import Products
from bpsp_opt.arrays import Floats
from bpsp_opt.backends.answer import Answer, Effort, Ending
from bpsp_opt.backends.highs_integers import QUICK_SEARCH
from bpsp_opt.program.samples import Average

SETTLING = 300  # times the gap will do on a sample, whose own error is as large: 0.3% by default
ROUGH, FINE = 3e-3, 1e-3  # the relative gaps to which a candidate is first refined, and the relaxation is solved
DIVES, DIVE_VISITS, DIVE_STEPS = 8, 4, 4  # the last is for each integer
BRIEF_DIVES, BRIEF_GAP = 2, 10  # the last is a multiple of the products' usual gap
SHUFFLE = 0.5  # the spread of the random factors that make one dive's order differ from another's
WEAK = 0.01  # the gap after diving from which products are planned apart
REWEIGHTINGS = 3  # of a risk measure, for each of which the products are planned
# Branching on the master: the nodes of one solve, and how many solves may run out of them.
NODES, PROVING_NODES, LONG_SOLVES = 300, 5000, 3
ALL_NODES = 30_000  # of all solves, since each of many may stay just short of its own limit
SAMPLED_ROUNDS = 30
TRIED = 3  # of the solutions that one master solve meets


class IntegerSearch:
    """`products` is None unless they can be planned apart."""

    def __init__(self, descent: Descent, effort: Effort, products: Products | None) -> None:
        self.descent, self.master, self.effort, self.products = descent, descent.master, effort, products
        self.integers = np.flatnonzero(self.master.instance.integer)
        self.root = Node(-np.inf, self.master.lower[self.integers], self.master.upper[self.integers])
        self.settles = not effort.proves and len(self.integers) > FEW_INTEGERS
        self.gap = effort.gap * (SETTLING if self.settles else 1)
        self.best: Floats | None = None
        self.bound = -np.inf
        self.duals: Floats | None = None  # of the relaxation
        self._refined: set[bytes] = set()

    def run(self, start: Floats) -> Answer:
        ending: Ending = "time_limit"
        with suppress(clock.OutOfTime):
            ending = self._search(start)
        if ending == "converged" and not self._is_within(self.effort.gap):
            ending = "stopped"
        return Answer(ending, self.best, self.duals, self.bound)

    def _search(self, start: Floats) -> Ending:
        master = self.master
        is_whole = np.abs(start - master.instance.rounded(start))[self.integers].max() < WHOLE
        if is_whole:
            self._keep(start)
        relaxed = self.descent.descend(start, FINE)  # its cuts are cheap, and mostly stay useful
        if relaxed.z is not None and master.is_hopeless(relaxed.z):
            return "stopped"
        self.bound, self.duals = relaxed.bound, relaxed.duals
        master.insist()
        if is_whole:
            self._consider(start)
        for dive in range(BRIEF_DIVES if self.effort.is_brief else DIVES):
            # A dive is cheap, so it is worth a smaller gain than a solver's search is. It is no use far from the bound.
            if self._is_within(self.gap / 3) or (dive > 1 and self.best is not None and not self._is_within(WEAK)):
                break
            self._dive(np.random.default_rng(dive).lognormal(0, SHUFFLE, len(self.integers)))
        is_weak = len(self.integers) > FEW_INTEGERS and not self._is_within(WEAK)
        if is_weak and self.products is not None and self._plan_apart(self.products):
            return "stopped"  # branching on so weak a master would not reach the products' bound
        if self.effort.is_brief and self._is_within(WEAK):
            return "stopped"
        return "converged" if self._is_within(self.gap) else self._branch()

    def _dive(self, shuffle: Floats) -> None:
        """Round one integer after another, the dearest first, each way that raises the master's value less."""
        master, integers, visits = self.master, self.integers, 0
        costs = np.abs(master.instance.cost[integers])
        costs += WHOLE * (costs.max() or 1.0)
        node, z = self._solved(self.root)
        for _ in range(DIVE_STEPS * len(integers) + DIVE_VISITS):
            if z is None or visits == DIVE_VISITS or node.bound >= self._least:
                break
            distances = np.abs(z - np.rint(z))[integers]
            if distances.max() > WHOLE:
                column = int(np.argmax((distances > WHOLE) * costs * shuffle))
                children = map(self._solved, node.split(column, z[integers[column]]))
                node, z = min(children, key=lambda child: child[0].bound)
                continue
            visits += 1
            there = self._consider(master.instance.rounded(z))
            if there is not None and master.objective(there) - node.bound <= master.tolerance(there, self.gap / 4):
                break
            node, z = self._solved(node)  # the new cuts may show a better point, or one that is feasible
        master.restrict(integers, self.root.lower, self.root.upper)

    def _solved(self, node: Node) -> tuple[Node, Floats | None]:
        self.master.restrict(self.integers, node.lower, node.upper)
        answer, _ = self.master.propose(np.zeros(self.master.decisions), np.inf)
        if answer.ending == "time_limit":
            raise clock.OutOfTime
        return replace(node, bound=np.inf if answer.z is None else answer.bound), answer.z

    def _plan_apart(self, products: Products) -> bool:
        """False if that gives no decision."""
        master, mixed, gap = self.master, None, GAP * (BRIEF_GAP if self.effort.is_brief else 1)
        for count in range(1, REWEIGHTINGS + 1 if master.is_for_risk and not self.effort.is_brief else 2):
            if (average := self._minorant()) is None:
                return False
            if mixed is not None:
                average = replace(average, weights=mixed.weights + (average.weights - mixed.weights) / count)
            mixed, search = (
                average,
                ProductSearch(products, average.only(np.flatnonzero(average.weights)), gap, self.descent.step),
            )
            try:
                plan = search.run()
            except GaveUp:
                return False
            finally:
                self.bound = max(self.bound, search.bound)
            if plan is None:
                return False
            self._consider(np.append(plan, np.zeros(len(master.lower) - len(plan))))
        return self.best is not None

    def _minorant(self) -> Average | None:
        """An average that lies below the objective, and for a risk measure touches it at the best point."""
        if not self.master.is_for_risk:
            return self.master.minorant(np.zeros(0))
        duals = None if self.best is None else self._with_integers_of(self.best, FINE).duals
        return None if duals is None else self.master.minorant(duals)

    def _branch(self) -> Ending:
        master, nodes = self.master, PROVING_NODES if self.effort.proves else NODES
        long_solves, spent = 0, 0
        master.highs.set(mip_improving_solution_save=True, mip_rel_gap=self.gap / 2)
        master.highs.set(mip_max_nodes=nodes)
        master.highs.set(**(QUICK_SEARCH if self.settles and self.best is not None else {}))
        for _ in range(SAMPLED_ROUNDS if self.settles else MAX_ROUNDS):
            master.highs.set_integer(self.integers, True)
            if self.best is not None:
                master.highs.suggest(self.best)
            answer, _ = master.propose(np.zeros(master.decisions), np.inf)
            if answer.ending == "unbounded" or (answer.ending == "infeasible" and self.best is not None):
                raise GaveUp(f"its master problem is {answer.ending}")
            self.bound = max(self.bound, answer.bound)
            if answer.z is None:
                return answer.ending
            self.descent.step()
            spent += master.highs.model.getInfo().mip_node_count
            met = [np.array(saved.col_value) for saved in master.highs.model.getSavedMipSolutions()][-TRIED:-1]
            master.highs.set_integer(self.integers, False)
            tried = [] if self._is_within(self.gap) else [answer.z, *met]
            truths = [self._consider(np.where(master.instance.integer, np.rint(z), z)) for z in tried]
            if self._is_within(self.gap):
                return "converged"
            long_solves += answer.ending == "stopped"
            # A penalty can hide in an estimate of cost, and then only the true estimates show it.
            is_stuck = master.breaks(answer.z) or (
                truths[0] is not None
                and master.breaks(truths[0])
                and master.objective(truths[0]) - answer.bound <= master.tolerance(truths[0], self.gap)
            )
            if answer.ending == "time_limit" or long_solves == LONG_SOLVES or spent > ALL_NODES or is_stuck:
                return "time_limit" if answer.ending == "time_limit" else "stopped"
        return "stopped"

    @property
    def _least(self) -> float:
        return np.inf if self.best is None else self.master.objective(self.best)

    def _is_within(self, gap: float) -> bool:
        return self.best is not None and self._least - self.bound <= self.master.tolerance(self.best, gap)

    def _consider(self, z: Floats) -> Floats | None:
        """Keep the best point with z's integers, if it is the best so far. Gives `z` with true estimates."""
        master, least = self.master, self._least
        master.gap = self.gap / 4
        if (there := master.visit(z)) is None:
            return None
        self._keep(there)
        key = np.rint(z[self.integers]).astype(int).tobytes()
        if master.instance.integer[: master.decisions].all() or key in self._refined:
            return there
        self._refined.add(key)
        rough = self._with_integers_of(there, ROUGH).z
        assert rough is not None
        if master.objective(rough) - master.tolerance(rough, ROUGH) < least and not master.is_hopeless(rough):
            self._with_integers_of(rough, min(self.gap / 4, FINE) if self.settles else self.effort.gap)
        return there

    def _with_integers_of(self, z: Floats, gap: float) -> Answer:
        self.master.restrict(self.integers, z[self.integers], z[self.integers])
        answer = self.descent.descend(z, gap)
        self.master.restrict(self.integers, self.root.lower, self.root.upper)
        self._keep(answer.z)
        return answer

    def _keep(self, z: Floats | None) -> None:
        if z is not None and not self.master.breaks(z) and self.master.objective(z) < self._least:
            self.best = z
