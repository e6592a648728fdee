"""`Node`: a random quantity that behaves as a NumPy array of one draw, and keeps pandas labels aligned."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import autograd.numpy as anp
import numpy as np
import pandas as pd

from bpsp_opt.arrays import MAX_VALUES, Array, Shape
from bpsp_opt.errors import DataError, Error, ModelError, listing
from bpsp_opt.model import batched, graph, links
from bpsp_opt.model.graph import Batched, Constant, Gather, Op, Regression, folded
from bpsp_opt.tables import Labels, labels_of, reordering, to_floats

REARRANGING = {
    *("reshape", "ravel", "transpose", "swapaxes", "moveaxis", "squeeze", "expand_dims", "broadcast_to"),
    *("tile", "repeat", "take", "roll", "flip", "diagonal", "atleast_1d", "atleast_2d", "delete"),
}
JOINING = {"concatenate", "stack", "hstack", "vstack", "column_stack"}
USE_APPLY = "Wrap the computation in bp.apply(function, node)."


def _operator(name: str, reflected: bool = False) -> Callable[..., Node]:
    def operate(self: Node, *other: Any) -> Node:
        return elementwise(name, *other, self) if reflected else elementwise(name, self, *other)

    return operate


class Node:
    """A latent, an outcome, or an expression in them. Treat it as a NumPy array that holds one draw.

    Nodes come from the methods of `Model`, and from arithmetic on other nodes. They support arithmetic, comparisons,
    `@`, indexing, the ufuncs of NumPy and `scipy.special`, reductions such as `sum` and `cumsum`, reshaping,
    `np.where`, `np.clip`, `np.stack`, `np.concatenate`, `np.outer` and `np.sort`. For anything else there is
    `bp.apply`. A node has no single value, so it cannot go into an `if`. Where a node and a pandas object have the
    same labels, they are matched by label.

    Attributes
    ----------
    shape, size, ndim
        Those of one draw. The library adds the axis of draws.
    labels : tuple
        For each axis, a pandas Index or None.

    Examples
    --------
    >>> level = bp.Model().latent("level", bp.Normal(3, 1), labels=["rye", "wheat"])
    >>> (np.exp(level) * pd.Series({"wheat": 2.0, "rye": 3.5})).sum()
    Node(expression, shape=())
    """

    __pandas_priority__ = 5000  # makes `series * node` come here

    def __init__(self, op: Op, labels: Labels = ()) -> None:
        if op.size > MAX_VALUES:
            raise ModelError(f"A node of shape {op.shape} is past the limit of {MAX_VALUES:,} entries.")
        self.op, self.shape, self.size, self.ndim = op, op.shape, op.size, len(op.shape)
        self.labels = labels or (None,) * self.ndim

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __and__, __rand__ = _operator("logical_and"), _operator("logical_and", True)
    __or__, __ror__ = _operator("logical_or"), _operator("logical_or", True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("abs"), _operator("logical_not")
    __hash__ = object.__hash__

    def __pos__(self) -> Node:
        return self

    def __matmul__(self, other: Any) -> Node:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Node:
        return _matmul(other, self)

    def __getitem__(self, key: Any) -> Node:
        keys = key if isinstance(key, tuple) else (key,)
        if any(isinstance(part, Node) for part in keys):
            raise ModelError(f"A node cannot be an index. {USE_APPLY}")
        keys = tuple(np.asarray(k) if isinstance(k, pd.Series | pd.Index) else k for k in keys)
        picked = _rearranged(self, lambda positions: positions[keys], f"index [{key}]")
        if all(isinstance(k, int | slice) for k in keys):
            padded = zip(self.labels, (*keys, *[slice(None)] * self.ndim))
            picked.labels = tuple(x if x is None else x[k] for x, k in padded if isinstance(k, slice))
        return picked

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar node has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Node]:
        return (self[i] for i in range(len(self)))

    def _has_no_value(self, *_: Any, **__: Any) -> Any:
        raise ModelError(
            "A node has no single value, so it cannot go into `if`, `max`, `math` or `np.array`. Use "
            f"np.where, np.maximum, np.exp or np.stack. For anything else: {USE_APPLY}"
        )

    __bool__ = __float__ = __array__ = _has_no_value

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Node:
        if method != "__call__" or options or ufunc.nout != 1:
            raise ModelError(f"Nodes support only a plain call of {ufunc.__name__}. {USE_APPLY}")
        if ufunc is np.matmul:
            return _matmul(*args)
        name = "abs" if ufunc is np.absolute else ufunc.__name__
        return elementwise(name if name in graph.SPECIAL or hasattr(np, name) else ufunc, *args)

    def __array_function__(self, function: Any, _: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = function.__name__
        if name in REARRANGING and args[0] is self:
            return _rearranged(self, lambda positions: function(positions, *args[1:], **options), name)
        if name in JOINING:
            return _joined(args[0], lambda parts: function(parts, *args[1:], **options), name)
        implementation = partial(_along_axis, name) if name in batched.ALONG_AXIS else FUNCTIONS.get(name)
        if implementation is None:
            raise ModelError(f"Nodes do not support np.{name}. {USE_APPLY}")
        try:
            return implementation(*args, **options)
        except TypeError as error:
            raise ModelError(f"Nodes do not support these arguments of np.{name}. {USE_APPLY}") from error

    def __getattr__(self, name: str) -> Callable[..., Node]:
        """Array methods, such as `.sum(axis)`, are the NumPy functions of the same name."""
        if name in {*batched.ALONG_AXIS, "ravel", "squeeze", "repeat", "take", "clip", "dot", "std", "var"}:
            return partial(getattr(np, name), self)
        raise AttributeError(f"A node has no attribute {name!r}.")

    def reshape(self, *shape: Any) -> Node:
        return _rearranged(self, lambda positions: positions.reshape(*shape), "reshape")

    def flatten(self) -> Node:
        return self.reshape(-1)

    @property
    def T(self) -> Node:
        return Node(_rearranged(self, np.transpose, "transpose").op, self.labels[::-1])

    def __repr__(self) -> str:
        return f"Node({getattr(self.op, 'name', 'expression')}, shape={self.shape})"


def as_node(value: Any, owner: str = "A value in the model") -> Node:
    if isinstance(value, Node):
        return value
    if isinstance(value, list | tuple) and _holds_node(value):
        return _joined(value, np.stack, "stack")
    return Node(Constant(to_floats(value, owner)), labels_of(value))


def _holds_node(items: Sequence[Any]) -> bool:
    return any(isinstance(x, Node) or (isinstance(x, list | tuple) and _holds_node(x)) for x in items)


def in_label_order(node: Node, wanted: Labels) -> Node:
    """`node`, with each axis (counted from the last) that has the wanted labels put in their order."""
    for axis in range(-1, -min(node.ndim, len(wanted)) - 1, -1):
        given: Any = node.labels[axis]
        target: Any = wanted[axis]
        if (order := reordering(given, target)) is not None:
            labels = list(node.labels)
            labels[axis] = target
            node = Node(_rearranged(node, partial(np.take, indices=order, axis=axis), "take").op, tuple(labels))
        elif _are_names(given) and _are_names(target) and len(given) == len(target):
            shared = given.isin(target)
            if shared.any() and not shared.all():
                raise DataError(
                    f"The labels {listing(given[~shared])} do not match "
                    f"{listing(target.difference(given))}. Give both sides the same labels, or pass "
                    "one as a plain array to match by position."
                )
    return node


def _are_names(index: Any) -> bool:
    return index is not None and index.inferred_type == "string"


def aligned(nodes: Sequence[Node]) -> tuple[list[Node], Shape, Labels]:
    """Nodes in one order of labels, with the shape and labels that they broadcast to."""
    try:
        shape = np.broadcast_shapes(*(node.shape for node in nodes))
    except ValueError:
        shapes = " and ".join(str(node.shape) for node in nodes)
        raise ModelError(f"The shapes {shapes} do not broadcast. Add an axis, as in x[:, None].") from None
    labels = [None] * len(shape)
    for node in sorted(nodes, key=lambda node: isinstance(node.op, Constant)):
        for axis in range(-node.ndim, 0):
            if labels[axis] is None and node.shape[axis] == shape[axis]:
                labels[axis] = node.labels[axis]
    return [in_label_order(node, tuple(labels)) for node in nodes], shape, tuple(labels)


def elementwise(function: Callable[..., Array] | str, *args: Any) -> Node:
    nodes, _, labels = aligned([as_node(arg) for arg in args])
    return Node(graph.elementwise(function, *(node.op for node in nodes)), labels)


def _positions(function: Callable[[Any], Array], argument: Any, what: str) -> Array:
    try:
        return function(argument)
    except (IndexError, ValueError, TypeError) as error:
        raise ModelError(f"Cannot {what} {error}") from None


def _rearranged(node: Node, function: Callable[[Array], Array], what: str) -> Node:
    positions = np.arange(node.size).reshape(node.shape)
    index = _positions(function, positions, f"apply {what} to a node of shape {node.shape}:")
    return Node(folded(Gather(node.op, index)))


def _joined(parts: Sequence[Any], function: Callable[[list[Array]], Array], what: str) -> Node:
    nodes = [as_node(part) for part in parts]
    nodes = [in_label_order(node, nodes[0].labels) for node in nodes]
    ends = np.cumsum([node.size for node in nodes])
    positions = [np.arange(end - node.size, end).reshape(node.shape) for node, end in zip(nodes, ends)]
    index = _positions(function, positions, f"{what} the shapes {[node.shape for node in nodes]}:")
    flat = folded(
        Batched(batched.side_by_side, (int(ends[-1]),), *(node.op for node in nodes), rule=links.concatenation)
    )
    return Node(folded(Gather(flat, index)))


def _along_axis(name: str, node: Node, axis: Any = None, *, keepdims: bool = False) -> Node:
    if axis is None and name in ("cumsum", "cumprod"):
        node, axis = node.flatten(), 0
    axes = _positions(
        lambda axis: np.lib.array_utils.normalize_axis_tuple(axis, node.ndim),
        range(node.ndim) if axis is None else axis,
        f"take the {name} of a node of shape {node.shape}:",
    )
    function = partial(batched.along_axis, name, tuple(a + 1 for a in axes))
    if name in ("cumsum", "cumprod"):
        rule = partial(links.along, axes, node.shape)
        return Node(folded(Batched(function, node.shape, node.op, rule=rule)), node.labels)
    kept = [a for a in range(node.ndim) if a not in axes]
    shape = tuple(node.shape[a] for a in kept)
    op = folded(Batched(function, shape, node.op, rule=partial(links.along, axes, shape))) if axes else node.op
    result = Node(op, tuple(node.labels[a] for a in kept))
    return _rearranged(result, partial(np.expand_dims, axis=axes), name) if keepdims else result


def _matmul(first: Any, second: Any) -> Node:
    left, right = as_node(first), as_node(second)
    inner = 0 if right.ndim == 1 else -2
    if not left.ndim or not right.ndim or left.shape[-1] != right.shape[inner]:
        raise ModelError(f"The shapes {left.shape} @ {right.shape} do not fit: the inner sizes must agree.")
    left = in_label_order(left, (right.labels[inner],))
    if isinstance(left.op, Constant) and not left.op.is_assignable and left.ndim == 2 and right.ndim == 1:
        return Node(folded(Regression(left.op.value, right.op)), left.labels[:1])
    batch = _positions(lambda s: np.broadcast_shapes(*s), (left.shape[:-2], right.shape[:-2]), "multiply:")
    columns = slice(-1, None) if right.ndim > 1 else slice(0)
    shape = (*batch, *left.shape[-2:-1], *right.shape[columns])
    labels = (*[None] * len(batch), *left.labels[-2:-1], *right.labels[columns])
    rule = partial(links.matrix_product, shape)
    return Node(folded(Batched(partial(batched.matmul, shape), shape, left.op, right.op, rule=rule)), labels)


def _clip(node: Node, a_min: Any = None, a_max: Any = None) -> Node:
    node = node if a_min is None else elementwise("maximum", node, a_min)
    return node if a_max is None else elementwise("minimum", node, a_max)


def _variance(node: Node, axis: Any = None) -> Node:
    return ((node - node.mean(axis, keepdims=True)) ** 2).mean(axis)


def _diff(node: Node, *, axis: int = -1) -> Node:
    steps = np.arange(node.shape[axis] - 1)
    return node.take(steps + 1, axis=axis) - node.take(steps, axis=axis)


def _sort(node: Node, axis: int = -1) -> Node:
    rule = partial(links.along, (axis,), node.shape)
    return Node(Batched(partial(batched.sort, axis % node.ndim + 1), node.shape, node.op, rule=rule))


def _cholesky(node: Node) -> Node:
    return Node(Batched(batched.cholesky, node.shape, node.op, rule=partial(links.along, (-2, -1), node.shape)))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "where": lambda condition, a, b: elementwise("where", condition, a, b),
    "clip": _clip,
    "dot": lambda a, b: _matmul(a, b) if as_node(a).ndim and as_node(b).ndim else a * b,
    "outer": lambda a, b: as_node(a).reshape(-1, 1) * as_node(b).reshape(1, -1),
    "diag": lambda v: v * np.eye(len(v)) if v.ndim == 1 else np.diagonal(v),
    "append": lambda a, b: _joined([as_node(a).flatten(), as_node(b).flatten()], np.concatenate, "append"),
    "round": lambda a, decimals=0: elementwise("rint", a * 10.0**decimals) / 10.0**decimals,
    "var": _variance,
    "std": lambda node, axis=None: _variance(node, axis) ** 0.5,
    "diff": _diff,
    "sort": _sort,
    "cholesky": _cholesky,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": lambda a: a.size,
    "ones_like": lambda a: np.ones(a.shape),
    "zeros_like": lambda a: np.zeros(a.shape),
}


def apply(fn: Callable[..., Any], *nodes: Any, vectorized: bool = False) -> Node:
    """Make a node from any function of other nodes.

    Parameters
    ----------
    fn : callable
        It gets one draw of each node, and returns a number or an array. Only where the result feeds a prior or an
        observation must it be written with `autograd.numpy`.
    *nodes
        Its arguments. Those that are not nodes reach it unchanged.
    vectorized : bool
        If true, `fn` gets all draws at once on axis 0, and must keep them there. That is much faster.

    Returns
    -------
    Node

    Examples
    --------
    >>> demand = bp.Model().predict("demand", bp.Poisson(10), size=7)
    >>> bp.apply(np.percentile, demand, [25, 75])
    Node(expression, shape=(2,))
    """
    ops = [node.op for node in nodes if isinstance(node, Node)]
    if not callable(fn) or not ops:
        raise ModelError("bp.apply takes a function and at least one node: bp.apply(fn, node).")
    others = {i: node for i, node in enumerate(nodes) if not isinstance(node, Node)}
    function = batched.UserFunction(fn, others, vectorized)
    draws = max((n for op in ops for n in op.shape if n < 16), default=1) + 1  # unlike any short axis
    with np.errstate(all="ignore"):
        try:
            example = Batched(function, (), *ops).compute(*graph.typical_values(ops, draws))
        except Error:
            raise
        except Exception as error:
            raise ModelError(f"bp.apply: {function.name} failed on an example draw: {error!r}") from error
    return Node(folded(Batched(function, anp.shape(example)[1:], *ops)))
