"""Pyomo expressions as polynomials.

Pyomo's own representations either evaluate Params or judge linearity by their present values: with p at
0, (p * x) ** 3 passes for a constant. This walk looks at structure alone.
"""

from collections.abc import Callable
from typing import Any

import pyomo.core.expr as expr
from pyomo.common.numeric_types import native_types
from pyomo.environ import value

from bpsp_opt.errors import ModelError
from bpsp_opt.program.polynomials import INVERSE, NONE, ONE, UNARY, Algebra, Polynomial, number


class Collector:
    """`features` numbers the uncertain entries by identity. `column` numbers a variable that is not fixed."""

    def __init__(self, features: dict[int, int], column: Callable[[Any], int]) -> None:
        self.features, self.column = features, column
        self.algebra = Algebra(len(features))
        self.reached: set[int] = set()

    def __call__(self, expression: Any, scale: float = 1.0, total: Polynomial | None = None) -> Polynomial:
        """Add `scale` times the expression to `total`. Sums, however deep, use no recursion."""
        total = {} if total is None else total
        stack = [(expression, scale)]
        while stack:
            node, scale = stack.pop()
            if type(node) in native_types:
                key = ONE
                scale *= node
            elif not node.is_expression_type():
                key, factor = self._leaf(node)
                scale *= factor
            else:
                for key, factor in self._expand(node, scale, stack).items():
                    total[key] = total.get(key, 0.0) + scale * factor
                continue
            total[key] = total.get(key, 0.0) + scale
        return total

    def _leaf(self, node: Any) -> tuple[tuple[int, int, int], float]:
        if node.is_variable_type() and not node.fixed:
            return (NONE, self.column(node), NONE), 1.0
        if (feature := self.features.get(id(node))) is not None:
            self.reached.add(feature)
            return (feature, NONE, NONE), 1.0
        known = value(node, exception=False)
        if known is None or isinstance(known, str | type):
            raise ModelError(f"{node.name!r} has no numeric value. Give it one, or list it in `uncertain`.")
        return ONE, float(known)

    def _expand(self, node: Any, scale: float, stack: list[tuple[Any, float]]) -> Polynomial:
        """Push a linear node's arguments; return the polynomial of any other."""
        if isinstance(node, expr.ProductExpression):
            left, right = node.args
            factor = {ONE: left} if type(left) in native_types else self(left)
            if (known := number(factor)) is None:
                return self.algebra.product(factor, self(right))
            stack.append((right, scale * known))
        elif isinstance(node, expr.SumExpression):
            stack.extend((arg, scale) for arg in reversed(node.args))
        elif isinstance(node, expr.NegationExpression):
            stack.append((node.args[0], -scale))
        elif node.is_named_expression_type():
            if node.expr is None:
                raise ModelError(f"The Expression {node.name!r} is empty. Give it a value.")
            stack.append((node.expr, scale))
        else:
            return self._function(node, [self(arg) for arg in node.args])
        return {}

    def _function(self, node: Any, args: list[Polynomial]) -> Polynomial:
        algebra = self.algebra
        if isinstance(node, expr.DivisionExpression):
            return algebra.quotient(*args)
        if isinstance(node, expr.PowExpression):
            return algebra.power(*args)
        if isinstance(node, expr.Expr_ifExpression):
            return algebra.choice(*args)
        if isinstance(node, expr.InequalityExpression):
            return algebra.call("lt" if node.strict else "le", *args)
        if isinstance(node, expr.EqualityExpression):
            return algebra.call("eq", *args)
        if isinstance(node, expr.RangedExpression):
            sides = (algebra.call("lt" if s else "le", *args[i : i + 2]) for i, s in enumerate(node.strict))
            return algebra.product(*sides)
        is_external = isinstance(node, expr.ExternalFunctionExpression)
        if not is_external and node.getname() in (*UNARY, *INVERSE, "abs", "max", "min"):
            return algebra.call(node.getname(), *args)
        raise ModelError(
            f"The program uses {node.getname()!r}, which is not algebraic. Write it with Pyomo's own "
            "functions or, if it has only uncertain arguments, compute it in the model with bp.apply."
        )
