"""The sample average of one CVXPY expression."""

from typing import Any

import cvxpy as cp
import numpy as np

from bpsp_opt.errors import ModelError
from bpsp_opt.program.cvxpy.reader import binding, check_leaves
from bpsp_opt.program.cvxpy.rewriting import refuse_callbacks
from bpsp_opt.program.cvxpy.stacking import Stacker
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.reading import not_decided
from bpsp_opt.scenarios import Scenarios


def expectation(expression: Any, scenarios: Scenarios, decide: list[Any], uncertain: dict[str, Any]) -> Any:
    if not isinstance(expression, cp.Expression):
        raise ModelError(f"bp.expectation takes an expression, not a {type(expression).__name__}.")
    parameters = list(uncertain.values())
    check_leaves(expression, parameters, cp.Parameter, "uncertain")
    refuse_callbacks(expression, parameters)
    decided = {getattr(variable, "id", None) for variable in decide}
    if stray := [variable.name() for variable in expression.variables() if variable.id not in decided]:
        raise not_decided(stray)
    ends = np.cumsum([0, *(parameter.size for parameter in parameters)])
    bindings = [binding(name, parameter, strict=False) for name, parameter in uncertain.items()]
    features = Inputs(bindings, int(ends[-1]), lambda _: None).features(scenarios)
    stack = Stacker({p.id: features[a:b].T for p, a, b in zip(parameters, ends, ends[1:])}, len(scenarios))
    return cp.reshape(scenarios.weights @ stack(expression), expression.shape, order="F")
