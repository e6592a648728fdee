"""Policies over time: against exact optima, against a scenario tree, and on many items.

Run `python -m benchmarks.periods`, or name some of its parts: exact, tree, items.
"""

import sys
import time
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.optimize import linprog

import bpsp_opt as bp
from benchmarks.jobs.stock import CASES, MOST

# The peer's trees: the branches in each of the first periods. After those, demand is at its mean.
TREES = [(10,), (10, 5, 3), (10, 5, 3, 3, 2, 2), (10, 5, 3, 3, 2, 2, 2, 2, 2)]


def timed(call, *arguments):
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


def exact():
    print("| Case | Optimum | Above it: CVXPY, Pyomo | Seconds |\n| --- | --- | --- | --- |")
    for name, case in CASES.items():
        least = case.exact().min()
        runs = [timed(bp.solve, problem, case.posterior()) for problem in (case.in_cvxpy(), case.in_pyomo())]
        excess = (f"{result.value / least - 1:+.2%} ± {result.stderr / least:.2%}" for result, _ in runs)
        print(f"| {name} | {least:.2f} | {', '.join(excess)} | {', '.join(f'{t:.1f}' for _, t in runs)} |", flush=True)


@cache
def branches(mean, count):
    """Each is the mean of an equally likely slice of the distribution."""
    return stats.poisson.ppf((np.arange(200 * count) + 0.5) / (200 * count), mean).reshape(count, -1).mean(axis=1)


def tree_level(case, means, branching):
    """The stock to order up to, and the cost, by the extensive form of a tree whose first order has no limit."""
    parents, demands, weights, last = [], [], [], np.array([-1])
    chance = np.ones(1)
    for t, mean in enumerate(means):
        count = branching[t] if t < len(branching) else 1
        first = sum(map(len, parents))
        parents.append(np.repeat(last, count))
        demands.append(np.tile(branches(mean, count), len(last)))
        weights.append(chance := np.repeat(chance, count) / count)
        last = first + np.arange(len(chance))
    parent, demand, weight = map(np.concatenate, (parents, demands, weights))
    nodes = np.arange(len(parent))
    from_parent = sparse.csr_array((np.ones(len(nodes)), (nodes, parent + 1)), (len(nodes), len(nodes) + 1))
    change = sparse.eye_array(len(nodes)) - from_parent[:, 1:]
    bounds = [(0, None)] + [(0, case.capacity)] * len(nodes) + [(0, None)] * 2 * len(nodes)
    costs = np.r_[np.zeros(len(nodes) + 1), weight, case.penalty * weight]
    found = linprog(costs, A_eq=sparse.hstack([-from_parent, change, -change]), b_eq=-demand, bounds=bounds)
    return round(found.x[0]), found.fun


def cost_of_levels(case, levels):
    """Exactly, by the distribution of the stock."""
    net, units, cost = np.arange(-MOST, MOST + 1), np.arange(MOST), 0
    chances = 1.0 * (net == 0)
    for mean, level in zip(case.means, levels):
        after = (net + np.clip(level - net, 0, case.capacity))[:, None] - units
        joint = np.outer(chances, stats.poisson.pmf(units, mean))
        chances = np.bincount((after + MOST).clip(0).ravel(), joint.ravel(), len(net))
        cost += chances @ np.maximum(net, -case.penalty * net)
    return cost


def tree():
    """The peer solves a tree again in each period, which gives it a policy. Its cost is then found exactly."""
    case = replace(CASES["capacity"], means=(CASES["capacity"].means * 3)[:20])
    least = case.exact().min()
    result, seconds = timed(bp.solve, case.in_cvxpy(), case.posterior())
    print("| Policy | True cost, above the optimum | Claimed cost | Seconds: all periods, the first alone |")
    print("| --- | --- | --- | --- |")
    print(f"| Ours | {result.value / least - 1:+.2%} ± {result.stderr / least:.2%} | The same | {seconds:.1f} |")
    for branching in TREES:
        solves = [timed(tree_level, case, case.means[t:], branching) for t in range(len(case.means))]
        cost, ((_, claimed), first) = cost_of_levels(case, [level for (level, _), _ in solves]), solves[0]
        seconds = f"{sum(t for _, t in solves):.1f}, {first:.2f}"
        name = f"A tree of {np.prod(branching):,} paths"
        print(f"| {name} | {cost / least - 1:+.2%} | {claimed / least - 1:+.0%} | {seconds} |", flush=True)


def from_history(sales, items):
    usual = sales.iloc[-13:].mean()
    problem = bp.replenishment(items, np.ceil(usual * items["lead_time"]), budget=1.1 * usual @ items["price"])
    return bp.solve(problem, bp.fit(bp.demand_model(sales, horizon=problem.periods)))


def items():
    """Two years of weekly sales, with lead times of 0 to 2, packs, order costs and a budget."""
    print("| Items | Seconds from history to orders |\n| --- | --- |")
    for count in (30, 300, 3000):
        rng, weeks = np.random.default_rng(count), pd.date_range("2024-01-01", periods=104, freq="7D")
        rates = rng.lognormal(2, 1, count) * np.exp(rng.normal(0, 0.05, (len(weeks), count)).cumsum(axis=0))
        sales = pd.DataFrame(rng.negative_binomial(8, 8 / (8 + rates)), weeks)
        price = rng.lognormal(1, 0.5, count)
        table = pd.DataFrame({"price": price, "holding": 0.02 * price, "shortage": 0.3 * price})
        table["lead_time"], table["pack"] = rng.integers(3, size=count), rng.choice([1, 6, 12], count)
        table["order_cost"] = rng.choice([0, 2], count)
        print(f"| {count:,} | {timed(from_history, sales, table)[1]:.1f} |", flush=True)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["exact", "tree", "items"]:
        {"exact": exact, "tree": tree, "items": items}[part]()
        print()
