"""Many orders in packs, or with minimums, under a few shared rows: Lagrangian relaxation.

Each product has a list of *options*: the orders at which its cost has a kink. At given prices for the shared rows,
every product takes its cheapest, which gives a bound. At the best prices only a few products are in doubt, and a
small integer program settles those.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.algorithms.kinks import ExpectedCost
from bpsp_opt.algorithms.orders import Orders
from bpsp_opt.arrays import Floats, Ints, Mask, Sparse, first_of_each, largest_by, sum_by
from bpsp_opt.backends.answer import Answer, Effort
from bpsp_opt.backends.highs import Highs
from bpsp_opt.backends.highs_integers import PLAIN_SEARCH
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.instance import Instance
from bpsp_opt.reformulate.elastic import with_penalties
from bpsp_opt.reformulate.minimax import largest_of
from bpsp_opt.reformulate.units import TYPICAL_SIZE, cost_unit

ROUNDS, CLUSTERS = 300, 16  # of prices; and of products, each of which adds a column in every round
PENALTY = 1e4  # for missing a shared row, in multiples of the dearest cost
FAR = 1000  # times the largest kink stands for a quantity with no limit
SPARE, SPARE_PER_ROW = 60, 10  # the options, other than each product's best, that the integer program gets
WIDENINGS, NODES = (1, 8), 300


@dataclass(frozen=True)
class Usages:
    """Each link's expected usage, and the shared row in which it counts, or -1."""

    function: ExpectedCost
    row_of_link: Ints


class Lagrangian:
    """`objectives` have only the shared rows. Each has its `costs` added, as a function of `links` @ z."""

    def __init__(
        self,
        objectives: list[Instance],
        orders: Orders,
        links: Sparse,
        costs: list[ExpectedCost],
        usages: Usages | None,
    ) -> None:
        self.orders, self.rows, self.count = orders, len(objectives[0].rhs), len(orders.is_whole)
        self.is_free = orders.owner < 0
        self.objectives = [own.part(np.ones(self.rows, bool), self.is_free, 0 * own.cost) for own in objectives]
        link_of = np.argsort(orders.owner[links.indices[links.indptr[:-1]]])
        link_terms = (links @ orders.terms)[link_of]
        functions = [*costs, *([usages.function] if usages else [])]
        self.product, self.switch, self.quantity, self.is_far = _options(orders, link_terms, link_of, functions)
        self.starts = first_of_each(self.product)

        # What each option adds to the shared rows and then to the objectives, as a sparse matrix.
        options, link = np.arange(len(self.product)), link_of[self.product]
        factors = np.array([self.quantity, self.switch, np.ones(len(options))])
        at = np.sum(link_terms[self.product].T * factors, axis=0)
        lines = sparse.vstack([objectives[0].matrix, np.array([own.cost for own in objectives])], format="csr")
        shape = self.count, len(options)
        spread = (sparse.csr_array((own, (self.product, options)), shape) for own in factors)
        table = sum(own @ onto for own, onto in zip(orders.by_product(lines), spread))
        table += sparse.vstack(
            [sparse.csr_array((self.rows, len(options))), np.array([own.at(link, at) for own in costs])]
        )
        if usages is not None:
            own = np.flatnonzero(usages.row_of_link[link] >= 0)
            table += sparse.csr_array(
                (usages.function.at(link, at)[own], (usages.row_of_link[link][own], own)), table.shape
            )
        self.table = sparse.csc_array(table)

        kinks = costs[0].partition.kinks
        sizes = np.abs(np.concatenate([objectives[0].cost, costs[0].slope, sum_by(kinks.link, kinks.mass)]))
        terms = objectives[0].matrix.tocoo()
        self.unit = cost_unit(sizes)
        self.penalty = (
            PENALTY * (sizes.max() or 1) / np.nan_to_num(largest_by(terms.row, abs(terms.data), self.rows), nan=1)
        )

    def solve(self, effort: Effort) -> Answer | None:
        """With the prices of the best bound for its duals. None if it finds no decision."""
        if len(self.starts) < self.count:
            return Answer("infeasible")
        bound, duals, losing = self._best_prices(effort.gap)
        for widening in WIDENINGS:
            if (z := self._settled(losing, widening * (SPARE + SPARE_PER_ROW * self.rows), effort.gap)) is not None:
                return Answer("stopped", z, duals, bound)
        return None

    def _cheapest(self, values: Floats) -> Ints:
        is_least = np.flatnonzero(values == np.minimum.reduceat(values, self.starts)[self.product])
        return is_least[first_of_each(self.product[is_least])]

    def _mixing(self, columns: Sparse, groups: Ints, fixed: Floats, is_elastic: bool) -> list[Instance]:
        """For each objective: the shares of these columns sum to 1 in each group, and `fixed` is added."""
        first, count = self.objectives[0], len(groups)
        instance = replace(first.with_columns(count, 0, np.inf), rhs=first.rhs - fixed[: self.rows])
        instance = replace(instance, matrix=sparse.hstack([first.matrix, columns[: self.rows]], format="csr"))
        instance = instance.with_rows(
            sparse.csr_array((np.ones(count), (groups, len(first.cost) + np.arange(count)))), EQUAL, 1.0
        )
        if is_elastic:
            instance = with_penalties(instance, np.arange(self.rows), self.penalty, self.penalty)
        slacks = instance.cost[len(first.cost) + count :]
        return [
            replace(
                instance,
                cost=np.concatenate([own.cost, costs, slacks]) / self.unit,
                offset=(own.offset + constant) / self.unit,
            )
            for own, costs, constant in zip(self.objectives, columns[self.rows :].toarray(), fixed[self.rows :])
        ]

    def _best_prices(self, gap: float) -> tuple[float, Floats, Floats]:
        """The best bound, its duals, and what each option loses at those against its product's best."""
        cluster, averages = np.arange(self.count) % CLUSTERS, len(self.objectives)
        factors = np.append(np.zeros(self.rows), np.full(averages, 1 / averages))
        columns: list[Sparse] = []
        value, size, shares, best = np.inf, 0.0, np.zeros(CLUSTERS), (-np.inf, factors)
        for _ in range(ROUNDS):
            clock.check()
            values = factors @ self.table
            chosen = self._cheapest(values)
            bound = value + float(values[chosen].sum() - shares.sum())
            if columns and bound > best[0] and not self._runs_away(values):
                best = bound, factors
            if value - best[0] <= gap * size / 2:
                break
            columns.append(
                self.table @ sparse.csc_array((np.ones(self.count), (chosen, cluster)), (len(values), CLUSTERS))
            )
            groups = np.tile(np.arange(CLUSTERS), len(columns))
            objectives = self._mixing(sparse.hstack(columns, format="csr"), groups, 0 * factors, is_elastic=True)
            mixing = largest_of(objectives, as_cones=False)
            answer = Highs(mixing).solve()
            if answer.z is None or answer.duals is None:
                break
            value = self.unit * (answer.bound + mixing.offset)
            size = self.unit * float(np.abs(objectives[0].cost * answer.z[: len(objectives[0].cost)]).sum())
            duals, shares, weights = np.split(self.unit * answer.duals, [self.rows, self.rows + CLUSTERS])
            factors = np.append(-duals, weights / weights.sum() if averages > 1 else 1.0)
        values = best[1] @ self.table
        return best[0], -best[1][: self.rows], values - values[self._cheapest(values)][self.product]

    def _runs_away(self, values: Floats) -> bool:
        """Whether some priced cost still falls at the end of a range that has no end."""
        far = np.flatnonzero(self.is_far)
        inner = np.where(self.quantity[far] > 0, far - 1, far + 1)
        return bool((values[far] < values[inner] - 1e-12 * np.abs(values[far])).any())

    def _settled(self, losing: Floats, spare: int, gap: float) -> Floats | None:
        """The best whole mix of each product's best option and of the `spare` others that lose least."""
        best = self._cheapest(losing)
        others = np.setdiff1d(np.flatnonzero(~self.is_far), best)
        others = others[np.argsort(losing[others], kind="stable")[:spare]] if others.size else best[:1]
        doubtful = np.unique(self.product[others])
        options = np.union1d(best[doubtful], others)
        groups, first = np.searchsorted(doubtful, self.product[options]), int(self.is_free.sum())
        fixed = self.table[:, np.delete(best, doubtful)].sum(axis=1)
        mixing = largest_of(self._mixing(sparse.csr_array(self.table[:, options]), groups, fixed, False), False)
        # A continuous quantity may lie between two options, if they have one value of the switch.
        shares, width = first + np.arange(len(options)), len(mixing.cost)
        mixing.integer[shares] = self.orders.is_whole[self.product[options]]
        switches = sparse.csr_array((self.switch[options], (groups, shares)), (len(doubtful), width))
        mixing = mixing.with_columns(len(doubtful), 0, 1)
        mixing.integer[width:] = True
        mixing = mixing.with_rows(sparse.hstack([switches, -sparse.eye_array(len(doubtful))]), EQUAL, 0.0)
        allowed = gap * np.abs(self.table[[self.rows]][:, best]).sum() / self.unit / 2
        z = Highs(mixing, mip_abs_gap=allowed, mip_rel_gap=0.0, mip_max_nodes=NODES, **PLAIN_SEARCH).solve().z
        if z is None:
            return None
        z, quantity, switch = mixing.rounded(z), self.quantity[best], self.switch[best]
        quantity[doubtful], switch[doubtful] = np.bincount(groups, z[shares] * self.quantity[options]), z[width:]
        columns = self.orders.columns(quantity, switch)
        columns[self.is_free] = z[:first]
        return columns


def _options(
    orders: Orders, link_terms: Floats, link_of: Ints, functions: list[ExpectedCost]
) -> tuple[Ints, Floats, Floats, Mask]:
    """Their products, switches and quantities, in that order; and which stand for the end of an endless range."""
    count = len(link_of)
    kinks = [function.partition.kinks for function in functions]
    product = np.argsort(link_of)[np.concatenate([own.link for own in kinks])]
    position, (slope, on_switch, constant) = np.concatenate([own.position for own in kinks]), link_terms[product].T
    found = []
    for switch, (lowest, highest) in enumerate(zip(orders.lowest, orders.highest)):
        at = (position - constant - switch * on_switch) / np.where(slope == 0, np.inf, slope)
        ends = np.nan_to_num(np.array([lowest, highest]), posinf=0, neginf=0)
        far = np.ceil(FAR * (TYPICAL_SIZE + largest_by(product, np.abs(at), count)) + np.abs(ends).sum(axis=0))
        is_whole, every = orders.is_whole[product], np.arange(count)
        quantity = np.concatenate([np.where(is_whole, np.floor(at), at), np.ceil(at[is_whole]), -far, far])
        owner = np.concatenate([product, product[is_whole], every, every])
        is_possible = ((lowest <= highest) & (lowest < np.inf))[owner]
        quantity = np.clip(quantity, lowest[owner], highest[owner])
        found.append(((2 * owner + switch) + 1j * np.where(is_possible, quantity, 0))[is_possible])
    options = np.unique(np.concatenate(found))  # complex numbers sort by real part first
    line, quantity = options.real.astype(int), options.imag.copy()
    product, is_on = np.divmod(line, 2)
    is_first, is_last = np.diff(line, prepend=-1) > 0, np.diff(line, append=2 * count) > 0
    is_far = (is_first & np.isinf(orders.lowest[is_on, product])) | (is_last & np.isinf(orders.highest[is_on, product]))
    return product, 1.0 * is_on, quantity, is_far
