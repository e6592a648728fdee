"""No decision may depend on an outcome that comes after it."""

import itertools
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import bpsp_opt as bp
from benchmarks.jobs.stock import Case

PERIODS = 4
ITEMS = pd.DataFrame({"holding": 1, "shortage": 7, "lead_time": [0, 2], "pack": [4, 1], "price": 1, "order_cost": 3})


@cache
def policy(kind):
    """Each is solved once. The rate is unknown, so the past does bear on the future."""
    rng = np.random.default_rng(0)
    if kind == "replenishment":
        demand = rng.poisson(rng.gamma(3, 3, (300, 1, 2)), (300, PERIODS, 2))
        return bp.solve(bp.replenishment(ITEMS, budget=25, periods=PERIODS), bp.Scenarios({"demand_by_period": demand}))
    case = Case((10,) * PERIODS, 9, prior=(3, 0.3), setup=15 * (kind == "set-ups"), lead=1 * (kind == "lead time"))
    if kind == "tree":
        return bp.solve(case.in_cvxpy(), bp.Scenarios({"demand": list(itertools.product([4, 15], repeat=PERIODS))}))
    return bp.solve(case.in_pyomo(), bp.Scenarios({"demand": rng.poisson(rng.gamma(3, 3, (300, 1)), (300, PERIODS))}))


@pytest.mark.parametrize("kind", ["lead time", "set-ups", "tree", "replenishment"])
@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.integers(0, PERIODS - 1), arrays(float, (2, 8, PERIODS, 2), elements=st.sampled_from([0, 4, 9, 15, 40])))
def test_changing_later_outcomes_changes_no_earlier_decision(kind, known, draws):
    first, second = draws if kind == "replenishment" else draws[..., 0]
    second = np.concatenate([first[:, :known], second[:, known:]], axis=1)
    name, later = ("demand_by_period", "stock") if kind == "replenishment" else ("demand", "left")
    one, other = (policy(kind).simulate(bp.Scenarios({name: paths})) for paths in (first, second))
    np.testing.assert_allclose(one["order"][:, : known + 1], other["order"][:, : known + 1], atol=1e-6)
    np.testing.assert_allclose(one[later][:, :known], other[later][:, :known], atol=1e-6)


@pytest.mark.parametrize("language", ["pyomo", "cvxpy"])
@pytest.mark.parametrize("setup", [0, 30])
def test_a_tree_matches_mpi_sppys_multistage_extensive_form(language, setup):
    sputils = pytest.importorskip("mpisppy.utils.sputils")
    import pyomo.environ as pyo
    from mpisppy.scenario_tree import ScenarioNode

    case, chances, steps = Case((10,) * 3, 6, capacity=16, setup=setup), np.array([0.2, 0.5, 0.3]), np.array([-5, 0, 6])
    branches = np.array(list(itertools.product(range(3), repeat=3)))
    demand, weights = 15 + steps[branches].cumsum(axis=1), chances[branches].prod(axis=1)

    def scenario(name):
        place, m = int(name), case.in_pyomo().program
        m.demand.store_values(dict(enumerate(demand[place].tolist(), 1)))
        m._mpisppy_probability, m._mpisppy_node_list, node = weights[place], [], "ROOT"
        for t, branch in enumerate(branches[place], 1):
            now = [m.order[t], *([m.running[t]] if setup else [])]
            chance, parent = (chances[branches[place, t - 2]], node.rpartition("_")[0]) if t > 1 else (1, None)
            m._mpisppy_node_list.append(ScenarioNode(node, chance, t, 0, now, m, parent_name=parent))
            node = f"{node}_{branch}"
        return m

    theirs = sputils.create_EF([str(place) for place in range(len(demand))], scenario)
    pyo.SolverFactory("highs").solve(theirs, options={"mip_rel_gap": 0})
    result = bp.solve(getattr(case, f"in_{language}")(), bp.Scenarios({"demand": demand}, weights=weights))
    assert (result.algorithm, result.status) == ("extensive", "optimal")
    assert result.value == pytest.approx(pyo.value(theirs.EF_Obj), rel=1e-6)
