"""The sample average of one Pyomo expression."""

from typing import Any

import pyomo.environ as pyo
from pyomo.core.expr import identify_mutable_parameters, identify_variables, replace_expressions

from bpsp_opt.errors import ModelError, listing
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.pyomo import components
from bpsp_opt.program.reading import not_decided
from bpsp_opt.scenarios import Scenarios

MAX_NODES = 20_000_000


def expectation(expression: Any, scenarios: Scenarios, decide: list[Any], uncertain: dict[str, Any]) -> Any:
    if not hasattr(expression, "is_numeric_type") or expression.is_indexed() or not expression.is_numeric_type():
        raise ModelError(f"bp.expectation takes one numeric expression, not {expression}. Sum it first.")
    expression = expression.expr if expression.is_named_expression_type() else expression
    decided = components.variables(None, decide, "decide")
    if stray := [v.name for v in identify_variables(expression, include_fixed=False) if id(v) not in decided]:
        raise not_decided(stray)
    bindings, entries = components.parameters(None, uncertain)
    used = {id(entry.parent_component()) for entry in identify_mutable_parameters(expression)}
    owners = {name: next(components.entries(target)).parent_component() for name, target in uncertain.items()}
    if unused := [name for name, owner in owners.items() if id(owner) not in used]:
        raise ModelError(f"The expression does not use the uncertain {listing(unused)}. Use the Param itself.")
    nodes = len(scenarios) * (expression.size() if expression.is_expression_type() else 1)
    if nodes > MAX_NODES:
        raise ModelError(f"The average would have {nodes:,} nodes, past the limit of {MAX_NODES:,}. Use bp.solve.")
    features = Inputs(bindings, len(entries), lambda _: None).features(scenarios)
    return pyo.quicksum(
        weight * replace_expressions(expression, dict(zip(map(id, entries), values)))
        for weight, values in zip(scenarios.weights.tolist(), features.T.tolist())
    )
