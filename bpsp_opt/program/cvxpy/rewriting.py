"""A copy of a CVXPY problem whose conic data are affine in its parameters (DPP).

Certain parameters become constants. A function of uncertain ones becomes a new parameter, and a factor
that has both variables and uncertain parameters becomes a new variable. The user's objects are not changed.
"""

from dataclasses import dataclass
from typing import Any

import cvxpy as cp
import numpy as np
from cvxpy.atoms.affine.affine_atom import AffAtom
from cvxpy.atoms.affine.binary_operators import DivExpression, MulExpression
from cvxpy.atoms.quad_form import QuadForm
from cvxpy.transforms.indicator import indicator
from cvxpy.transforms.partial_optimize import PartialProblem
from scipy import sparse

from bpsp_opt.arrays import Floats
from bpsp_opt.errors import DataError, ModelError
from bpsp_opt.program.cvxpy.stacking import Stacker, with_setting

PRODUCTS = (MulExpression, cp.multiply, cp.kron, cp.conv, cp.convolve)
STRUCTURES = ("symmetric", "PSD", "NSD", "diag", "sparsity", "hermitian")


def is_structured(leaf: Any) -> bool:
    return any(leaf.attributes.get(name) not in (False, None) for name in STRUCTURES)


def _signs(node: Any) -> dict[str, bool]:
    return {"nonneg": node.is_nonneg(), "nonpos": node.is_nonpos() and not node.is_nonneg()}


@dataclass(frozen=True)
class Derived:
    """A new parameter: the value of `expression`, or a square root of that matrix."""

    parameter: Any
    expression: Any
    root: bool = False

    def rows(self, stack: Stacker) -> Floats:
        values = stack(self.expression).value
        values = values.toarray() if hasattr(values, "toarray") else np.asarray(values)
        if not self.root:
            return values
        matrices = values.reshape(-1, *self.expression.shape)
        eigenvalues, vectors = np.linalg.eigh((matrices + matrices.swapaxes(1, 2)) / 2)
        if (eigenvalues[:, 0] < -1e-8 * np.abs(eigenvalues).max(axis=1)).any():
            raise DataError(f"The matrix {self.expression} of a quad_form is not semidefinite in every scenario.")
        return (vectors * np.sqrt(np.maximum(eigenvalues, 0))[:, None, :]).reshape(len(values), -1)


def derive(given: list[Any], derived: list[Derived], features: Floats) -> None:
    """Fill in the features of derived parameters, which follow those of the given ones."""
    ends = np.cumsum([parameter.size for parameter in (*given, *(d.parameter for d in derived))])
    rows = {p.id: features[end - p.size : end].T for p, end in zip(given, ends)}
    stack = Stacker(rows, features.shape[1])
    for item, end in zip(derived, ends[len(given) :]):
        features[end - item.parameter.size : end] = item.rows(stack).T


class Rewriter:
    """`stand_ins` are plain parameters and variables, by the id of the user's own."""

    def __init__(self, uncertain: list[Any], variables: list[Any]) -> None:
        self.uncertain = {parameter.id for parameter in uncertain}
        self.stand_ins = {p.id: cp.Parameter(p.shape, name=p.name(), **_signs(p)) for p in uncertain}
        self.derived: list[Derived] = []
        self.constraints: list[Any] = []
        self._known: dict[int, Any] = {}
        for variable in variables:
            if is_structured(variable) and not variable.is_complex():  # its columns are not its entries
                self.stand_ins[variable.id] = cp.Variable(variable.shape, **_signs(variable))
                self.constraints.append(self.stand_ins[variable.id] == variable)

    def problem(self, problem: Any) -> Any:
        objective = type(problem.objective)(self._operand(problem.objective.expr))
        constraints = self._copies(problem.constraints)
        return cp.Problem(objective, constraints + self.constraints)

    def _copies(self, constraints: list[Any]) -> list[Any]:
        return [c.copy([self._operand(arg) for arg in c.args]) for c in constraints]

    def _varies(self, node: Any) -> bool:
        return any(parameter.id in self.uncertain for parameter in node.parameters())

    def _operand(self, node: Any) -> Any:
        """`node` rewritten, as an argument of something that has variables."""
        new = self._rewritten(node)
        return new if new.variables() or _is_affine_in_parameters(new) else self._parameter(new)

    def _parameter(self, expression: Any, root: bool = False) -> Any:
        parameter = cp.Parameter(expression.shape, **({} if root else _signs(expression)))
        self.derived.append(Derived(parameter, expression, root))
        return parameter

    def _rewritten(self, node: Any) -> Any:
        if id(node) not in self._known:
            self._known[id(node)] = self._rewrite(node)
        return self._known[id(node)]

    def _rewrite(self, node: Any) -> Any:
        if isinstance(node, cp.Variable) or (isinstance(node, cp.Parameter) and self._varies(node)):
            return self.stand_ins.get(node.id, node)
        if isinstance(node, PartialProblem | indicator):  # DCP lets their constraints join the program's own
            is_partial = isinstance(node, PartialProblem)
            self.constraints.extend(self._copies(node.args[0].constraints if is_partial else node.args))
            return self._operand(node.args[0].objective.expr) if is_partial else cp.Constant(0.0)
        if not node.variables():
            if not self._varies(node):
                return cp.Constant(node.value) if node.parameters() else node
            return with_setting(node, [self._rewritten(arg) for arg in node.args], self._rewritten)
        if isinstance(node, DivExpression) and self._varies(node.args[1]):
            reciprocal = self._parameter(1 / self._rewritten(node.args[1]))
            return _entrywise(reciprocal, self._parameter_free(node.args[0]))
        if isinstance(node, QuadForm) and self._varies(node.args[1]):
            sign = 1 if node.is_atom_convex() else -1
            root = self._parameter(sign * self._rewritten(node.args[1]), root=True)
            return sign * cp.sum_squares(root @ cp.vec(self._parameter_free(node.args[0]), order="F"))
        if isinstance(node, QuadForm):
            return node.copy([self._parameter_free(node.args[0]), self._operand(node.args[1])])
        if isinstance(node, cp.quad_over_lin) and self._varies(node.args[1]):
            return node.copy([self._operand(node.args[0]), self._parameter_free(node.args[1])])
        if isinstance(node, PRODUCTS) and any(self._varies(a) and not a.variables() for a in node.args):
            factors = [self._parameter_free(a) if a.variables() else self._operand(a) for a in node.args]
            if isinstance(node, cp.conv | cp.convolve):
                return cp.reshape(_convolution(*factors), node.shape, order="F")
            return _entrywise(*factors) if isinstance(node, cp.multiply) else node.copy(factors)
        return with_setting(node, [self._operand(arg) for arg in node.args], self._operand)

    def _parameter_free(self, node: Any) -> Any:
        """A variable in place of an expression with parameters: its epigraph, which DCP makes tight."""
        new = self._operand(node)
        if not new.parameters():
            return new
        variable = cp.Variable(new.shape, **_signs(new))
        self.constraints.append(
            variable == new if new.is_affine() else variable >= new if new.is_convex() else variable <= new
        )
        return variable


def _entrywise(*factors: Any) -> Any:
    """As a product with a diagonal matrix: CVXPY's `multiply` by a parameter takes memory quadratic in its size."""
    product = cp.multiply(*factors)
    if product.size == 1:
        return product
    varying, other = (
        cp.vec(arg if arg.shape == product.shape else cp.broadcast_to(arg, product.shape), order="F")
        for arg in sorted(product.args, key=lambda arg: bool(arg.variables()))
    )
    return cp.reshape(cp.diag(varying) @ other, product.shape, order="F")


def _convolution(kernel: Any, signal: Any) -> Any:
    """As sums of products, since CVXPY's own takes no parameter in its kernel."""
    i, j = np.indices((kernel.size, signal.size)).reshape(2, -1)
    products = _entrywise(cp.vec(kernel, order="F")[i], cp.vec(signal, order="F")[j])
    return sparse.csr_array((np.ones(len(i)), (i + j, np.arange(len(i))))) @ products


def inner_variables(node: Any) -> set[int]:
    """The ids of the variables that `partial_optimize` has made its own, which the user cannot list."""
    found, seen, stack = set(), set(), [node.objective, *node.constraints]
    while stack:
        if id(node := stack.pop()) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, PartialProblem):
            found |= {own.id for own in node.variables()} - {own.id for own in node.dont_opt_vars}
        else:
            stack.extend(node.args)
    return found


def refuse_callbacks(whole: Any, uncertain: list[Any]) -> None:
    """A callback that fails once the uncertain parameters have no values reads them, and would keep one value."""
    callbacks = [parameter for parameter in whole.parameters() if isinstance(parameter, cp.CallbackParam)]
    plain = [parameter for parameter in uncertain if not isinstance(parameter, cp.CallbackParam)]
    if not callbacks:
        return
    before = [parameter.value for parameter in plain]
    try:
        for parameter in plain:
            parameter.save_value(None)
        for callback in callbacks:
            if not (any(callback is parameter for parameter in uncertain) or _has_value(callback)):
                raise ModelError(
                    f"The CallbackParam {callback.name()!r} reads an uncertain Parameter, or has no value. Write "
                    "its expression in the program instead, which need not be DPP."
                )
    finally:
        for parameter, value in zip(plain, before):
            parameter.save_value(value)


def _has_value(callback: Any) -> bool:
    try:
        return callback.value is not None and not np.isnan(callback.value).any()
    except Exception:
        return False


def _is_affine_in_parameters(node: Any) -> bool:
    if not node.parameters() or isinstance(node, cp.Parameter):
        return True
    varying = [bool(arg.parameters()) for arg in node.args]
    if (isinstance(node, PRODUCTS) and all(varying)) or (isinstance(node, DivExpression) and varying[1]):
        return False
    is_linear = isinstance(node, AffAtom) and type(node).__name__ != "cumprod"
    return is_linear and all(_is_affine_in_parameters(arg) for arg in node.args)


def relies_on_sign(problem: Any, parameter: Any) -> bool:
    """Whether the problem is convex only through the parameter's declared sign."""
    if not (parameter.is_nonneg() or parameter.is_nonpos()):
        return False
    unsigned = {id(parameter): cp.Parameter(parameter.shape)}
    parts = (
        part for part in (problem.objective, *problem.constraints) if parameter.id in {p.id for p in part.parameters()}
    )
    try:
        return not all(part.tree_copy(unsigned).is_dcp() for part in parts)
    except ValueError:
        return True


def not_convex(problem: Any) -> ModelError:
    culprit = next(part for part in (problem.objective, *problem.constraints) if not part.is_dcp())
    return ModelError(
        f"The program does not follow CVXPY's DCP rules at: {str(culprit)[:200]}. A parameter that multiplies "
        "a convex or concave term needs a sign, such as Parameter(nonneg=True)."
    )
