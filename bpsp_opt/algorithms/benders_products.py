"""Products with set-ups that share a capacity: price the shared rows, and plan each product on its own.

A product's few integers are searched exactly, which gives a far better bound than their relaxation does. A small
program mixes the plans that have been met, and its duals are the next prices (Dantzig and Wolfe, 1960).
"""

import heapq
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.algorithms.benders_master import MeanMaster
from bpsp_opt.algorithms.branching import WHOLE, Node, Pseudocosts
from bpsp_opt.algorithms.contract import GaveUp, SampledProgram, WarmStart
from bpsp_opt.algorithms.products import Products
from bpsp_opt.arrays import Floats, largest_by
from bpsp_opt.backends.highs import Highs
from bpsp_opt.backends.highs_integers import QUICK_SEARCH
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.samples import Average
from bpsp_opt.recourse.program import Program
from bpsp_opt.reformulate.averages import first_stages
from bpsp_opt.reformulate.elastic import with_penalties
from bpsp_opt.reformulate.units import cost_unit

MOST_INTEGERS = 30  # of one product
GAP = 5e-4  # of the bound, and of each product's search. Mixing plans loses more than this anyway
ROUNDS, NODES = 20, 2000  # of prices, and of one product's search at each
CLUSTERS = 4
PENALTY = 100  # for missing a shared row while there are few plans, in multiples of the dearest cost
CHOOSING_NODES = 500
REACH = 0.02  # of the objective: a plan that loses more than this at the last prices is not chosen


def plannable_apart(program: Program) -> Products | None:
    """The products, if there are several and each is small enough to search."""
    products, form = Products.of(program), program.form
    decisions = np.bincount(products.of_column[: form.decisions] + 1, minlength=len(products) + 1)[1:]
    return products if len(products) > 1 and decisions.all() and 0 < products.integers.max() <= MOST_INTEGERS else None


class _Product:
    """`plans` are whole values of its shared columns, and `values` their true costs."""

    def __init__(self, program: Program, average: Average, gap: float) -> None:
        self.master = MeanMaster(SampledProgram(program, [average]), gap, WarmStart(), CLUSTERS)
        self.columns = np.arange(len(program.structure.shared_columns))
        self.costs = self.master.instance.cost[self.columns]
        self.integers = np.flatnonzero(self.master.instance.integer)
        self.root = Node(-np.inf, np.ceil(self.master.lower[self.integers]), np.floor(self.master.upper[self.integers]))
        self.pseudocosts = Pseudocosts(len(self.integers))
        self.plans: list[Floats] = []
        self.values: list[float] = []

    def search(self, prices: Floats) -> float:
        """A bound on the least of cost + prices . plan. It is infinite if the product has no feasible plan."""
        master = self.master
        master.set_costs(self.columns, self.costs + prices)
        least = min((value + float(prices @ plan) for value, plan in zip(self.values, self.plans)), default=np.inf)
        nodes, closed, tolerance = [self.root], np.inf, 0.0
        for _ in range(NODES):
            if not nodes or nodes[0].bound >= least - tolerance:
                break
            node = heapq.heappop(nodes)
            master.restrict(self.integers, node.lower, node.upper)
            answer = master.solve()
            if answer.ending == "time_limit":
                raise clock.OutOfTime
            if answer.ending == "unbounded":
                raise GaveUp("a product's own master problem is unbounded")
            if answer.z is None:
                continue
            master.age_cuts(answer)
            whole, is_first = answer.z[self.integers], not self.plans
            if node.branch is not None:
                self.pseudocosts.learn(*node.branch[:2], (answer.bound - node.bound) / node.branch[2])
            # Until there is a plan, some estimates may be held at zero, and bound nothing.
            node = Node(-np.inf if is_first else answer.bound, node.lower, node.upper)
            tolerance = master.tolerance(answer.z, master.gap)
            distances = np.array([whole - np.floor(whole), np.ceil(whole) - whole])
            if node.bound >= least - tolerance:
                closed = min(closed, node.bound)
            elif distances.min(axis=0).max(initial=0) > WHOLE:
                column = self.pseudocosts.best(distances)
                for child in node.split(column, whole[column]):
                    heapq.heappush(nodes, child if np.isfinite(node.bound) else replace(child, branch=None))
            else:
                least = min(least, self._visit(master.instance.rounded(answer.z), answer.z, prices))
                heapq.heappush(nodes, node)
        return min([least, closed, *(node.bound for node in nodes[:1])])

    def _visit(self, rounded: Floats, z: Floats, prices: Floats) -> float:
        if (there := self.master.visit(np.append(rounded[self.columns], z[len(self.columns) :]))) is None:
            return np.inf
        self.plans.append(there[self.columns])
        self.values.append(self.master.objective(there) - float(prices @ self.plans[-1]))
        return self.master.objective(there)


class ProductSearch:
    """`bound` is the best so far, and is infinite if the program is infeasible."""

    def __init__(self, products: Products, average: Average, gap: float, step: Callable[[], None]) -> None:
        structure, self.gap, self.step = products.program.structure, gap, step
        owner = products.of_column[structure.shared_columns]
        self.columns = [np.flatnonzero(owner == product) for product in range(len(products))]
        self.products = [
            _Product(products.program_of(product), replace(average, constant=0.0), gap)
            for product in range(len(products))
        ]
        # A product's own rows, bounds and costs are in its plans.
        [whole] = first_stages(structure, [average])
        shared = whole.part(products.of_row[structure.shared_rows] < 0, np.ones(len(owner), bool), 0 * whole.cost)
        self.limits = whole.lower, whole.upper
        self.shared = replace(
            shared,
            cost=shared.cost * (owner < 0),
            lower=np.where(owner < 0, shared.lower, -np.inf),
            upper=np.where(owner < 0, shared.upper, np.inf),
        )
        costs = products.program.typical.size_of(products.program.form.cost)
        terms = shared.matrix.tocoo()
        self.unit = cost_unit(costs)
        self.penalty = (
            PENALTY * costs.max() / np.nan_to_num(largest_by(terms.row, abs(terms.data), terms.shape[0]), nan=1)
        )
        self.bound = -np.inf

    def run(self) -> Floats | None:
        """The shared columns of the best whole choice among the plans, if there is one."""
        if max(product.search(0 * product.costs) for product in self.products) == np.inf:
            self.bound = np.inf
        if not all(product.plans for product in self.products):
            return None
        rows, ends = len(self.shared.rhs), np.cumsum([len(own) + 1 for own in self.columns])
        for _ in range(ROUNDS):
            mixing = with_penalties(self._mixing().relaxed(), np.arange(rows), self.penalty, self.penalty)
            answer = Highs(replace(mixing, cost=mixing.cost / self.unit)).solve()
            clock.check()
            if answer.z is None or answer.duals is None:
                raise GaveUp("the products' plans could not be mixed")
            value, prices = answer.bound * self.unit, answer.duals * self.unit
            duals = np.split(prices[rows:], ends[:-1])
            gain = sum(max(own[-1] - product.search(own[:-1]), 0) for product, own in zip(self.products, duals))
            self.bound, size = max(self.bound, value - gain + mixing.offset), np.abs(mixing.cost) @ np.abs(answer.z)
            self.step()
            if value + mixing.offset - self.bound <= 2 * self.gap * size:
                break
        return self._chosen(prices, REACH * float(size))

    def _mixing(self) -> Instance:
        """Each product's columns equal a mix of its plans, whose shares sum to 1."""
        values = np.concatenate([product.values for product in self.products])
        each = sparse.eye_array(len(self.shared.cost), format="csr")
        on_columns = [sparse.vstack([each[own], sparse.csr_array((1, each.shape[1]))]) for own in self.columns]
        on_plans = [np.vstack([-np.transpose(own.plans), np.ones(len(own.plans))]) for own in self.products]
        rhs = np.concatenate([np.append(np.zeros(len(own)), 1.0) for own in self.columns])
        on_shares = sparse.block_diag([sparse.coo_array(own) for own in on_plans])
        matrix = sparse.hstack([sparse.vstack(on_columns), on_shares], format="csr")
        matrix.eliminate_zeros()
        return self.shared.with_columns(len(values), 0, np.inf, values).with_rows(matrix, EQUAL, rhs)

    def _chosen(self, duals: Floats, reach: float) -> Floats | None:
        """A mix whose integers are whole is feasible, and costs no more than its plans do on average."""
        mixing, first = self._mixing(), len(self.shared.cost)
        mixing.lower[:first], mixing.upper[:first] = self.limits
        losing = mixing.cost - mixing.matrix.T @ duals
        for most in (reach, np.inf):
            is_out = (losing > most) & (np.arange(len(losing)) >= first)
            few = replace(mixing.fixing(is_out, 0 * losing), cost=mixing.cost / self.unit)
            answer = Highs(few, mip_rel_gap=self.gap, mip_max_nodes=CHOOSING_NODES, **QUICK_SEARCH).solve()
            if answer.z is not None:
                return few.rounded(answer.z)[:first]
        return None
