"""The formulas against a birth-death chain, solved numerically."""

import numpy as np
import pytest
from scipy import special
from scipy.linalg import expm

import bpsp_opt as bp
from bpsp_opt import queues


def chain(agents, load, patience=np.inf, room=20_000):
    """The stationary probabilities of 0, 1, ... calls in the system, with a handling time of 1."""
    n = np.arange(1, agents + room + 1)
    return special.softmax(
        np.append(0, np.cumsum(np.log(load / (np.minimum(n, agents) + np.maximum(n - agents, 0) / patience))))
    )


@pytest.mark.parametrize(("agents", "load"), [(1, 0.5), (12, 10.3), (300, 250.0), (5000, 4950.0), (5000, 4000.0)])
def test_erlang_b_and_c(agents, load):
    waiting = chain(agents, load)[agents:]
    assert queues.erlang_b(agents, load) == pytest.approx(chain(agents, load, room=0)[-1], rel=1e-7)
    assert queues.erlang_c(agents, load) == pytest.approx(waiting.sum(), rel=1e-7)
    assert queues.waiting_time(agents, load, 3) == pytest.approx(3 * waiting @ np.arange(len(waiting)) / load, rel=1e-7)
    late = waiting @ special.gammaincc(np.arange(len(waiting)) + 1, agents * 0.02)
    assert queues.service_level(agents, load, 0.06, 3) == pytest.approx(1 - late, rel=1e-7)
    needed = queues.agents_needed(load, 0.8, 0.1)
    assert queues.service_level(needed - 1, load, 0.1) < 0.8 <= queues.service_level(needed, load, 0.1)


@pytest.mark.parametrize(
    ("agents", "load", "patience"), [(5, 4.0, 2.0), (5, 9.0, 0.5), (3000, 2990.0, 1.5), (3000, 4500.0, 2.0)]
)
def test_erlang_a(agents, load, patience):
    waiting = chain(agents, load, patience)[agents:]
    queue = waiting @ np.arange(len(waiting))
    assert queues.erlang_a(agents, load, 2 * patience, 2) == pytest.approx(waiting.sum(), rel=1e-7)
    assert queues.abandonment(agents, load, patience) == pytest.approx(queue / patience / load, rel=1e-7)
    assert queues.waiting_time(agents, load, patience=patience) == pytest.approx(queue / load, rel=1e-7)
    if agents < 10:  # the calls ahead of a patient caller leave one by one
        rates = agents + np.arange(80) / patience
        late = waiting[:80] @ expm(0.3 * (np.diag(rates[1:], -1) - np.diag(rates))).sum(axis=1)
        assert queues.service_level(agents, load, 0.3, patience=patience) == pytest.approx(1 - late, rel=1e-7)


def test_edges():
    assert list(queues.erlang_c([0, 5, 5, 5], [3, 5, 9e3, 0])) == [1, 1, 1, 0]
    assert (queues.service_level(5, 6, 1), queues.waiting_time(5, 5), queues.erlang_b(0, 2)) == (0, np.inf, 1)
    assert queues.erlang_b(10, 1e5) == pytest.approx(chain(10, 1e5, room=0)[-1])
    with pytest.raises(bp.ModelError, match="load"):
        queues.erlang_c(3, -1)


def test_a_table_over_draws():
    model, agents = bp.Model(), np.arange(30)
    load = model.latent("load", bp.Gamma(20, 2), size=2)
    model.derive("wait", queues.erlang_c(agents, load[:, None]))
    draws = bp.fit(model).draws(4)
    np.testing.assert_allclose(
        draws["wait"], [[[queues.erlang_c(k, a) for k in agents] for a in row] for row in draws["load"]], rtol=1e-9
    )
