"""A CVXPY expression for many scenarios at once: one row each, holding its entries in column-major order."""

from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.add_expr import AddExpression
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression
from cvxpy.atoms.affine.unary_operators import NegExpression
from cvxpy.atoms.elementwise.elementwise import Elementwise
from cvxpy.atoms.elementwise.power import Power
from cvxpy.atoms.pnorm import Pnorm
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Shape
from bpsp_opt.errors import ModelError

ENTRYWISE = (Elementwise, AddExpression, NegExpression, cp.multiply, DivExpression)
ROW_REDUCTIONS = (cp.max, cp.min, cp.norm1, cp.norm_inf, cp.log_sum_exp)


def _positions(shape: Shape) -> Ints:
    return np.arange(int(np.prod(shape))).reshape(shape, order="F")


class Stacker:
    """`values` gives each uncertain parameter's rows, by its id."""

    def __init__(self, values: dict[int, Floats], scenarios: int) -> None:
        self.values, self.scenarios = values, scenarios
        self._known: dict[int, Any] = {}

    def varies(self, node: Any) -> bool:
        return any(parameter.id in self.values for parameter in node.parameters())

    def __call__(self, node: Any) -> Any:
        if id(node) not in self._known:
            self._known[id(node)] = self._stack(node)
        return self._known[id(node)]

    def _picked(self, node: Any, positions: Ints) -> Any:
        index = positions.ravel(order="F")
        return self(node) if np.array_equal(index, np.arange(node.size)) else self(node)[:, index]

    def _stack(self, node: Any) -> Any:
        if not self.varies(node):
            return np.ones((self.scenarios, 1)) @ cp.reshape(node, (1, node.size), order="F")
        if isinstance(node, cp.Parameter):
            return cp.Constant(self.values[node.id])
        varying = [i for i, arg in enumerate(node.args) if self.varies(arg)]
        if any(isinstance(data, cp.Expression) and self.varies(data) for data in node.get_data() or ()):
            return self._looped(node)
        if isinstance(node, ENTRYWISE):
            return node.copy([self._picked(a, np.broadcast_to(_positions(a.shape), node.shape)) for a in node.args])
        if isinstance(node, MulExpression) and max(arg.ndim for arg in node.args) <= 2:
            return self._product(*node.args)
        if isinstance(node, AffAtom) and len(varying) == len(node.args) == 1:
            probe = cp.Variable(node.args[0].shape, value=np.zeros(node.args[0].shape))
            jacobian = node.copy([probe]).grad[probe]
            return self(node.args[0]) @ (
                jacobian if sparse.issparse(jacobian) else np.reshape(jacobian, (probe.size, -1))
            )
        if node.size == 1 and (reduced := self._reduced(node)) is not None:
            return cp.reshape(reduced, (self.scenarios, 1), order="F")
        return self._looped(node)

    def _product(self, left: Any, right: Any) -> Any:
        a = _positions(left.shape).reshape(-1, left.shape[-1] if left.ndim else 1)
        b = _positions(right.shape).reshape(a.shape[1], -1)
        if b.shape[1] == 1 and len(a) == 1 and not (self.varies(left) and self.varies(right)):
            fixed, other = (right, left) if self.varies(left) else (left, right)
            return self(other) @ cp.reshape(fixed, (fixed.size, 1), order="F")
        inner_first = np.broadcast_arrays(a.T[:, :, None], b[:, None, :])
        products = cp.multiply(self._picked(left, inner_first[0]), self._picked(right, inner_first[1]))
        return products @ sparse.kron(sparse.eye_array(len(a) * b.shape[1]), np.ones((len(b), 1)), format="csc")

    def _reduced(self, node: Any) -> Any:
        if type(node) in ROW_REDUCTIONS:
            return type(node)(self(node.args[0]), axis=1)
        if isinstance(node, Pnorm) and node.p == 2:
            return cp.norm(self(node.args[0]), 2, axis=1)
        if isinstance(node, cp.quad_over_lin) and not node.args[1].variables() and not self.varies(node.args[1]):
            return cp.sum(cp.square(self(node.args[0])), axis=1) / node.args[1]
        return None

    def _looped(self, node: Any) -> Any:
        """For the atoms that CVXPY cannot apply along an axis."""
        return cp.vstack([cp.vec(self._single(node, s), order="F") for s in range(self.scenarios)])

    def _single(self, node: Any, s: int) -> Any:
        if not self.varies(node):
            return node
        if isinstance(node, cp.Parameter):
            return cp.Constant(self.values[node.id][s].reshape(node.shape, order="F"))
        if isinstance(node, cp.Variable):
            raise ModelError(f"The bounds of {node.name()!r} are uncertain. Use bp.Problem, or certain bounds.")
        args = [self._single(arg, s) for arg in node.args]
        return with_setting(node, args, lambda setting: self._single(setting, s))


def with_setting(node: Any, args: list[Any], replace: Any) -> Any:
    """A copy of an atom. `copy` alone would keep the Parameter in power(x, p) and huber(x, m)."""
    if isinstance(node, Power) and node.p.parameters():
        exponent = replace(node.p)
        if exponent.parameters():
            raise ModelError(f"The exponent of {node} is uncertain, which changes its cone. Use a certain one.")
        return cp.power(args[0], float(exponent.value))
    if hasattr(node, "M") and node.M.parameters():
        return cp.huber(args[0], replace(node.M))
    return node.copy(args)
