"""An instance as a Pyomo model."""

from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import pyomo.environ as pyo
from pyomo.core.expr import LinearExpression, MaxExpression, MinExpression

from bpsp_opt import clock
from bpsp_opt.program.form import AT_MOST, EQUAL, Name
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.polynomials import INVERSE, OPERATORS, UNARY

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **OPERATORS,
    **{name: getattr(pyo, name) for name in UNARY + INVERSE},
    "max": lambda *args: MaxExpression(args),
    "min": lambda *args: MinExpression(args),
    "if": pyo.Expr_if,
}


def _add(model: Any, names: list[Name], make: Callable[..., Any]) -> list[Any]:
    """Indexed components for the names. Returns (component, key) for each, in order."""
    keys: dict[str, dict[Any, None]] = defaultdict(dict)
    places = []
    for component, key in names:
        while key in keys[component]:  # the second side of a ranged constraint
            component += "_upper"
        keys[component][key] = None
        places.append((component, key))
    made = {}
    for component, own in keys.items():
        made[component] = make() if None in own else make(pyo.Set(initialize=list(own), dimen=None))
        name = component
        while hasattr(model, name):
            name += "_"
        model.add_component(name, made[component])
    return [(made[component], key) for component, key in places]


def model_of(
    instance: Instance, columns: list[Name], rows: list[Name], sign: float = 1.0
) -> tuple[Any, list[Any], list[Any]]:
    """The model, with its variables and constraints in the instance's order."""
    model = pyo.ConcreteModel("extensive_form")
    z = [component[key] for component, key in _add(model, columns, pyo.Var)]
    for var, low, high, integer in zip(z, instance.lower.tolist(), instance.upper.tolist(), instance.integer):
        var.bounds = (low, high)
        if integer:
            var.domain = pyo.Binary if (low, high) == (0, 1) else pyo.Integers

    def linear(indices: list[int], values: list[float]) -> Any:
        clock.check()  # a large model takes Pyomo many seconds to build
        pairs = [(z[j], value) for j, value in zip(indices, values) if value] or [(z[0], 0.0)]
        return LinearExpression(linear_vars=[v for v, _ in pairs], linear_coefs=[c for _, c in pairs])

    starts, indices, values = (
        x.tolist() for x in (instance.matrix.indptr, instance.matrix.indices, instance.matrix.data)
    )
    bodies = [linear(indices[a:b], values[a:b]) for a, b in pairwise(starts)]
    for term, features in instance.nonlinear:
        bodies[term.row] = bodies[term.row] + term.value(features.tolist(), z, FUNCTIONS)
    constraints = []
    for (component, key), body, sense, rhs in zip(
        _add(model, rows, pyo.Constraint), bodies, instance.sense, instance.rhs.tolist()
    ):
        component[key] = body == rhs if sense == EQUAL else body <= rhs if sense == AT_MOST else body >= rhs
        constraints.append(component[key])
    for number, sos in enumerate(instance.sos):
        members = [z[j] for j in sos.columns]
        rule = lambda _, members=members: (members, list(range(1, len(members) + 1)))  # noqa: E731
        model.add_component(f"sos_{number}", pyo.SOSConstraint(rule=rule, sos=sos.level))

    objective = linear(list(range(len(z))), (sign * instance.cost).tolist()) + sign * instance.offset
    if instance.quadratic is not None:
        terms = instance.quadratic.tocoo()
        objective += pyo.quicksum(sign * float(c) * z[i] * z[j] for i, j, c in zip(terms.row, terms.col, terms.data))
    [(component, _)] = _add(model, [Name("objective")], pyo.Objective)
    component.set_value(objective)
    component.sense = pyo.minimize if sign > 0 else pyo.maximize
    return model, z, constraints
