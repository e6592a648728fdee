"""Branch-and-Benders, and relaxed integer recourse, against the extensive form and brute force."""

import cvxpy as cp
import numpy as np
import pytest

import bpsp_opt as bp
from bpsp_opt.algorithms import benders_master, benders_tree
from tests import bank, cases


def with_binary_decisions(seed):
    """One of the bank's programs. On odd seeds some of its recourse is integer."""
    dense, rng = bank.random_program(seed), np.random.default_rng(seed)
    own = slice(dense.first)
    dense.integer[own], dense.lower[own], dense.upper[own] = True, seed % 3 - 1, seed % 3
    dense.integer[dense.first :] = (seed % 2) & (rng.random(len(dense.cost)) < 0.5)[dense.first :]
    dense.integer[np.isinf(dense.upper)] = False
    dense.random = {name: entry for name, entry in dense.random.items() if name != "upper"}
    return dense


def servers(seed, sites=6, clients=8, scenarios=5):
    """Open servers now. Later, give each client that is present to one server, or pay for the overflow."""
    rng, pairs = np.random.default_rng(seed), sites * clients
    load = rng.integers(1, 25, (sites, clients))
    by_site = np.kron(np.eye(sites), np.ones(clients)) * load.ravel()
    capacity = np.hstack([-45 * np.eye(sites), by_site, -np.eye(sites)])
    presence = np.hstack([np.zeros((clients, sites)), np.tile(np.eye(clients), sites), np.zeros((clients, sites))])
    is_binary = np.arange(2 * sites + pairs) < sites + pairs
    return bank.Dense(
        first=sites,
        cost=np.concatenate([rng.uniform(15, 30, sites), -load.ravel(), np.full(sites, 100)]),
        matrix=np.vstack([presence, capacity]),
        low=np.append(np.zeros(clients), np.full(sites, -np.inf)),
        high=np.zeros(clients + sites),
        lower=np.zeros(len(is_binary)),
        upper=np.where(is_binary, 1, np.inf),
        integer=is_binary,
        random={"rhs": (list(range(clients)), 1.0 * (rng.random((scenarios, clients)) < 0.6))},
        weights=rng.uniform(0.1, 1, scenarios),
    )


def in_cvxpy(servers):
    sites, clients = servers.first, len(servers.random["rhs"][0])
    opened, given = cp.Variable(sites, boolean=True), cp.Variable(sites * clients, boolean=True)
    z, present = cp.hstack([opened, given, cp.Variable(sites, nonneg=True)]), cp.Parameter(clients)
    rows = [servers.matrix[:clients] @ z == present, servers.matrix[clients:] @ z <= 0]
    return bp.Problem(cp.Problem(cp.Minimize(servers.cost @ z), rows), [opened], {"rhs": present}, "rest")


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    dense = with_binary_decisions(seed)
    expected = dense.optimum()
    for name, value in bank.by_every_algorithm(dense.problem("pyomo"), dense.scenarios).items():
        assert value == (expected and pytest.approx(expected, rel=2e-6, abs=2e-6)), name


@pytest.mark.parametrize("seed", range(4))
def test_integer_recourse_with_cuts_dropped_often(seed, monkeypatch):
    monkeypatch.setattr(benders_master, "IDLE_SOLVES", 5)
    dense = servers(seed)
    result = bp.solve([dense.problem("pyomo"), in_cvxpy(dense)][seed % 2], dense.scenarios, algorithm="benders")
    assert (result.algorithm, result.status) == ("benders", "optimal")
    assert [result.value, result.bound] == pytest.approx([dense.optimum()] * 2, rel=2e-6)


@pytest.mark.parametrize("nodes", [3, 12, 30])
def test_a_tree_that_runs_out_of_work_leaves_the_proof_to_the_extensive_form(nodes, monkeypatch):
    monkeypatch.setattr(benders_tree, "MAX_NODES", nodes)
    dense = servers(0, sites=5, clients=5, scenarios=4)
    monkeypatch.setattr("bpsp_opt.algorithms.benders.Benders.defers", lambda *_: None)
    result = bp.solve(in_cvxpy(dense), dense.scenarios)
    assert result.status == "optimal" and result.value == pytest.approx(dense.optimum(), rel=1e-3)
    assert result.bound <= dense.optimum() + 1e-6 and "benders" in set(result.trace["step"])


@pytest.mark.parametrize(("truck", "algorithm"), [(0.5, "relaxed_recourse"), (40, "extensive")])
def test_whole_trucks_in_the_recourse(truck, algorithm, monkeypatch):
    """Small trucks are nearly continuous. Large ones are not, and the relaxation must be seen to fail."""
    monkeypatch.setattr("bpsp_opt.algorithms.benders.SMALL", 0)
    monkeypatch.setattr("bpsp_opt.algorithms.relaxed_recourse.FEWEST_INTEGERS", 0)
    stock, trucks, d = cp.Variable(name="stock", integer=True), cp.Variable(integer=True), cp.Parameter()
    rows = [stock >= 0, trucks >= 0, stock + truck * trucks >= d]
    problem = bp.Problem(cp.Problem(cp.Minimize(stock + 3 * truck * trucks), rows), [stock], {"d": d}, "rest")
    result = bp.solve(problem, cases.known(bp.Normal(100, 20), name="d"), n_scenarios=32)
    levels = np.arange(200)
    costs = levels + 3 * truck * np.ceil(np.maximum(result.scenarios["d"] - levels[:, None], 0) / truck).mean(axis=1)
    assert result.algorithm == algorithm
    assert result.bound <= costs.min() + 1e-6 and costs[int(result.decision["stock"])] <= 1.005 * costs.min()
