"""What does not carry over to periods is refused by name."""

import pyomo.environ as pyo
import pytest

import bpsp_opt as bp
from benchmarks.jobs.stock import Case

CASE = Case((10, 10), 9, prior=(3, 0.3))
TREE = bp.Scenarios({"demand": [[8, 8], [8, 12], [12, 8], [12, 12]]})


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (lambda m: {"risk": bp.CVaR(0.9)}, "CVaR"),
        (lambda m: {"relax": [bp.Chance(m.served, 0.9)]}, "Chance"),
        (lambda m: {"relax": [bp.OnAverage(m.served, tail=0.9)]}, "tail"),
    ],
)
def test_risk_is_refused(options, name):
    m = CASE.in_pyomo().program
    m.served = pyo.Constraint(expr=m.short[2] <= 1)
    with pytest.raises(bp.ModelError, match=f"{name}.*`time`"):
        bp.solve(bp.Problem(m, [m.order], {"demand": m.demand}, "rest", time=m.weeks, **options(m)), TREE)


def test_two_stage_methods_and_judgements_are_refused():
    problem = CASE.in_pyomo()
    result = bp.solve(problem, TREE)
    for name, call in [
        ("RSVB", lambda: bp.solve(problem, CASE.posterior(), bp.RSVB(0.1))),
        ("This call", lambda: bp.evaluate(problem, result, TREE)),
        ("This call", lambda: bp.compare(problem, TREE)),
        ("explain", result.explain),
        ("duals", lambda: result.duals),
    ]:
        with pytest.raises(bp.ModelError, match=f"{name}.*`time`"):
            call()
