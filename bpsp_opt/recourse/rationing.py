"""The best linear recourse for one decision, when some rows limit its usage on average.

Each row gets a price, which frees the scenarios from each other. A small program mixes the responses to the
prices tried so far, and its duals are the next prices (Dantzig and Wolfe, 1960).
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.backends.highs import Highs
from bpsp_opt.errors import SolverError
from bpsp_opt.program.entries import numbering
from bpsp_opt.program.form import EQUAL
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.samples import Average
from bpsp_opt.recourse.linear import KeptBases, LinearRecourse
from bpsp_opt.recourse.usage import Usage
from bpsp_opt.reformulate.elastic import with_penalties
from bpsp_opt.reformulate.units import cost_unit

EXACT = 1e-9  # the share of the recourse's cost that may be left to gain
MAX_ROUNDS = 300
KEPT_PRICES, KEPT_BYTES = 8, 1 << 29  # of bases, for each block and in all
PRICE_BITS = 36  # duals that agree this far are one price, and share their bases


@dataclass(frozen=True)
class Response:
    """One block's best recourse at some prices of its rows, by scenario. `costs` leave those prices out."""

    prices: Floats
    costs: Floats
    usage: Floats  # scenarios x the block's rows
    duals: Floats


@dataclass(frozen=True)
class Rationed:
    """For each block: its responses, and the best mix of them. `missed` is by how much each row is still broken."""

    responses: list[list[Response]]
    mixed: list[Response]
    missed: Floats

    @property
    def costs(self) -> Floats:
        """Of all blocks, by scenario."""
        return np.sum([mixed.costs for mixed in self.mixed], axis=0)


class PricedBlock:
    """`rows` are the limits in which the block counts."""

    def __init__(self, block: LinearRecourse, usage: Usage, features: Floats, kept: int) -> None:
        self.block, self._features, self._most_kept = block, features, kept
        own = numbering(block.columns[block.form.decisions :], usage.untied.form.shape[1])
        terms = usage.on_recourse.renumbered(np.arange(len(usage.signs)), own)
        self.rows: Ints = np.unique(terms.row)
        self._terms = replace(terms, row=np.searchsorted(self.rows, terms.row))
        self._by_term = replace(terms, row=terms.column, column=self._terms.row)
        self._kept: dict[bytes, tuple[LinearRecourse, KeptBases]] = {}

    def respond(self, x: Floats, prices: Floats) -> Response | None:
        """None if some scenario has no feasible recourse."""
        key = prices.tobytes()
        priced, bases = self._kept.pop(key) if key in self._kept else (self._at(prices), self._nearest(prices))
        features, terms = self._features, self._terms
        y = np.zeros((features.shape[1], len(self.block.cost)))
        values, duals = priced.solve(x, features, bases if self._most_kept else None, y)
        self._kept[key] = priced, bases
        if len(self._kept) > self._most_kept:
            del self._kept[next(iter(self._kept))]
        if (values == np.inf).any():
            return None
        if (values == -np.inf).any():
            raise SolverError("the recourse is unbounded at some price of a row that holds on average")
        usage = (y[:, terms.column] * terms.value.at(features).T) @ np.eye(len(self.rows))[terms.row]
        return Response(prices, np.sum(y * self.block.cost.at(features).T, axis=1), usage, duals)

    def _nearest(self, prices: Floats) -> KeptBases:
        """Most of the bases for similar prices are still optimal."""
        nearest = min(self._kept, key=lambda key: np.abs(np.frombuffer(key) - prices).sum(), default=None)
        return KeptBases() if nearest is None else self._kept[nearest][1].for_other_costs()

    def _at(self, prices: Floats) -> LinearRecourse:
        return self.block.with_costs(self.block.cost - self._by_term.times(-prices, len(self.block.cost)))


class Rationing:
    """On one sample. Each solve starts from the prices that the last one used."""

    def __init__(self, usage: Usage, average: Average, keeps_bases: bool = False) -> None:
        self.usage, self.weights, features = usage, average.weights, average.sample.features
        blocks = usage.untied.evaluator.with_duals
        size = sum(block.basis_bytes for block in blocks) * len(average.sample)
        kept = min(KEPT_PRICES, KEPT_BYTES // max(size, 1)) * keeps_bases
        self.blocks = [PricedBlock(block, usage, features, kept) for block in blocks]
        self.on_decisions, self.limit = usage.means(average)
        self.prices = usage.typical_prices
        self._first_prices = [[self.prices[block.rows]] for block in self.blocks]

    def solve(self, x: Floats, penalty: Floats, reward: Floats, tolerance: float = 0.0) -> Rationed | None:
        """To within `tolerance` of the least cost; or None, if some scenario is infeasible.

        A row may be missed at its `penalty`, and room in it earns its `reward`.
        """
        room, least = self.limit - self.on_decisions @ x, np.where(self.usage.is_equality, -penalty, reward)
        responses: list[list[Response]] = []
        for block, tried in zip(self.blocks, self._first_prices):
            first = [block.respond(x, prices) for prices in tried]
            responses.append([response for response in first if response is not None])
            if not responses[-1]:
                return None
        for _ in range(MAX_ROUNDS):
            shares, prices, missed = self._mix(responses, room, penalty, least)
            self.prices = _rounded(np.clip(prices, least, penalty))
            size = sum(self.weights @ np.abs(own[0].costs) for own in responses)
            if self._add_responses(x, responses) <= tolerance + EXACT * size:
                break
        else:
            raise SolverError(f"the prices of rows that hold on average had not settled after {MAX_ROUNDS} rounds")
        self._first_prices = [
            [response.prices for response, share in zip(own, its) if share > 0] for own, its in zip(responses, shares)
        ]
        return Rationed(responses, [_mixed(own, its) for own, its in zip(responses, shares)], missed)

    def used(self, x: Floats, rationed: Rationed) -> Floats:
        """The rows' mean left sides."""
        used = self.on_decisions @ x
        for block, mixed in zip(self.blocks, rationed.mixed):
            used[block.rows] += self.weights @ mixed.usage
        return used

    def _add_responses(self, x: Floats, responses: list[list[Response]]) -> float:
        """At the present prices. Gives what the new ones gain, which bounds what is left to gain."""
        gain = 0.0
        for block, own in zip(self.blocks, responses):
            prices = self.prices[block.rows]
            if any(np.array_equal(prices, each.prices) for each in own) or (new := block.respond(x, prices)) is None:
                continue
            own.append(new)
            *earlier, last = (float(self.weights @ (each.costs + each.usage @ prices)) for each in own)
            gain += max(min(earlier) - last, 0.0)
        return gain

    def _mix(
        self, responses: list[list[Response]], room: Floats, penalty: Floats, least: Floats
    ) -> tuple[list[Floats], Floats, Floats]:
        """Each block's shares of its responses, the rows' prices, and by how much they are missed."""
        counts, rows = [len(own) for own in responses], len(room)
        owner = np.repeat(np.arange(len(counts)), counts)
        listed = [response for own in responses for response in own]
        costs = np.array([self.weights @ response.costs for response in listed])
        entries = np.concatenate([np.append(self.weights @ response.usage, 1.0) for response in listed])
        places = [np.append(self.blocks[block].rows, rows + block) for block in owner]
        starts = np.cumsum([0, *map(len, places)])
        matrix = sparse.csc_array((entries, np.concatenate(places), starts), (rows + len(counts), len(listed)))
        unit, rhs = cost_unit(self.usage.typical_prices), np.append(room, np.ones(len(counts)))
        bounds = np.zeros(len(listed)), np.full(len(listed), np.inf), np.zeros(len(listed), dtype=bool)
        instance = Instance(costs / unit, *bounds, sparse.csr_array(matrix), np.full(len(rhs), EQUAL), rhs)
        answer = Highs(with_penalties(instance, np.arange(rows), -least / unit, penalty / unit), presolve="off").solve()
        if answer.ending == "time_limit":
            raise clock.OutOfTime
        if answer.z is None or answer.duals is None:
            raise SolverError("the responses to the prices of rows that hold on average could not be mixed")
        *shares, under, over = np.split(np.maximum(answer.z, 0), np.cumsum([*counts, rows]))
        return shares, -unit * answer.duals[:rows], over + under * self.usage.is_equality


def _rounded(prices: Floats) -> Floats:
    mantissa, exponent = np.frexp(prices)
    return np.ldexp(np.rint(np.ldexp(mantissa, PRICE_BITS)), exponent - PRICE_BITS) + 0.0


def _mixed(responses: list[Response], shares: Floats) -> Response:
    """A recourse that is feasible too, since the block is linear. Its prices and duals mean nothing."""
    chosen = [(share / shares.sum(), response) for share, response in zip(shares, responses) if share > 0]
    costs = np.sum([share * response.costs for share, response in chosen], axis=0)
    return replace(responses[0], costs=costs, usage=np.sum([share * each.usage for share, each in chosen], axis=0))
