"""The kinds of operation in a model's graph, and their evaluation with all draws on axis 0.

A constant's value has no axis of draws. `nodes.py` gives these the manners of a NumPy array.
"""

from collections.abc import Callable, Iterable
from copy import copy
from functools import cached_property
from math import prod
from typing import Any

import autograd.numpy as anp
import numpy as np
from autograd.tracer import getval, isbox
from scipy import sparse

from bpsp_opt.arrays import MAX_VALUES, Array, Floats, Ints, Shape
from bpsp_opt.errors import ModelError
from bpsp_opt.model import special
from bpsp_opt.model.links import UNTAGGED, Links, Rule, all_to_all

SPECIAL = (
    "gammaln",
    "expit",
    "logit",
    "log_expit",
    "erf",
    "ndtr",
    "log_ndtr",
    "xlogy",
    "log_chances",
    "where",
    "add",
    "subtract",
    "multiply",
)


class Op:
    """An operation on the values of `args`, with the shape of one draw."""

    def __init__(self, shape: Shape, *args: Op) -> None:
        self.shape, self.args = shape, args
        self.size = prod(shape)
        if self.size > MAX_VALUES:
            raise ModelError(f"A value of shape {shape} is past the limit of {MAX_VALUES:,} entries. Check its axes.")
        self.is_outcome: bool = any(arg.is_outcome for arg in args)
        self.has_gaps: bool = any(arg.has_gaps for arg in args)  # whether missing data may make an entry NaN

    def compute(self, *values: Array) -> Array:
        raise NotImplementedError

    @property
    def largest(self) -> int:
        """The numbers, per draw, in the largest array that computing it takes."""
        return self.size

    @property
    def work(self) -> int:
        """The numbers, per draw, that it computes."""
        return self.size

    @property
    def by_entry(self) -> Op:
        """For a term of the density: an operation with the same sum, whose entries have not been added up."""
        return self

    def untraced(self) -> Callable[..., Floats]:
        """`compute`, for a loop on plain arrays in which every microsecond counts."""
        return self.compute

    def tags(self, links: Links, *tags: Ints) -> Ints:
        """Its entries' tags, from its arguments'. See `links.py`."""
        return all_to_all(links, *tags)

    def with_args(self, args: list[Op]) -> Op:
        """The same operation on other arguments of the same shapes."""
        twin = copy(self)
        twin.args = tuple(args)
        twin.is_outcome = any(arg.is_outcome for arg in args)
        return twin


class Constant(Op):
    """A what-if can replace a constant that has a name, so those computed from one keep their `formula`."""

    is_assignable = False
    formula: Op | None = None

    def __init__(self, value: Array) -> None:
        self.value = np.asarray(value, dtype=float)
        super().__init__(self.value.shape)
        self.has_gaps = bool(np.isnan(self.value).any())

    def compute(self, *values: Array) -> Array:
        return self.value


class Elementwise(Op):
    """`function` is a callable, or the name of one: autograd's wrappers cannot be pickled."""

    def __init__(self, function: Callable[..., Array] | str, *args: Op) -> None:
        super().__init__(np.broadcast_shapes(*(arg.shape for arg in args)), *args)
        self.function = function

    def compute(self, *values: Array) -> Array:
        function = self.function
        if isinstance(function, str):
            function = getattr(special if function in SPECIAL else anp, function)
        padded = [pad(v, arg, len(self.shape)) for v, arg in zip(values, self.args)]
        if self.has_gaps and any(map(isbox, padded)):
            # An entry that nothing uses has a gradient of zero, but zero times its NaN would spoil the rest.
            gaps = np.isnan(function(*map(getval, padded)))
            padded = [special.held_at(gaps, v) if isbox(v) else v for v in padded] if gaps.any() else padded
        result = function(*padded)
        return result.astype(float) if result.dtype == bool else result

    def untraced(self) -> Callable[..., Floats]:
        ufunc = getattr(np, self.function, None) if isinstance(self.function, str) else None
        if not isinstance(ufunc, np.ufunc) or "d" * ufunc.nin + "->d" not in ufunc.types:
            return self.compute
        missing = [0 if isinstance(arg, Constant) else len(self.shape) - len(arg.shape) for arg in self.args]
        if not any(missing):
            return ufunc
        keys = [(slice(None), *[None] * count) if count else ... for count in missing]
        return lambda *values: ufunc(*[value[key] for value, key in zip(values, keys)])

    def tags(self, links: Links, *tags: Ints) -> Ints:
        return links.join(*tags)


class Gather(Op):
    """Any rearrangement: each entry is the entry of the argument at a flat `index`."""

    def __init__(self, arg: Op, index: Array) -> None:
        super().__init__(np.shape(index), arg)
        self.index = np.ravel(index)
        self.is_reshape = self.size == arg.size and bool((np.diff(self.index) == 1).all())

    @cached_property
    def scatter(self) -> Any:
        columns = (np.ones(self.size), self.index, np.arange(self.size + 1))
        return sparse.csc_array(columns, shape=(self.args[0].size, self.size))

    def compute(self, *values: Array) -> Array:
        if self.is_reshape:
            return anp.reshape(values[0], (len(values[0]), *self.shape))
        return special.gather(values[0], self.index.reshape(self.shape), self.scatter)

    def tags(self, links: Links, *tags: Ints) -> Ints:
        return np.broadcast_to(tags[0], self.args[0].shape).ravel()[self.index].reshape(self.shape)


class Regression(Op):
    """A constant matrix times a vector, kept apart so that single rows can be pooled or left out."""

    def __init__(self, matrix: Array, vector: Op) -> None:
        super().__init__(matrix.shape[:1], vector)
        self.matrix = matrix

    def compute(self, *values: Array) -> Array:
        return anp.dot(values[0], self.matrix.T)

    def tags(self, links: Links, *tags: Ints) -> Ints:
        return links.reduce(np.where(self.matrix != 0, tags[0], UNTAGGED), (1,))[:, 0]


class Batched(Op):
    """Any function of whole batches. A constant argument arrives as a batch of one.

    `rule` says which entries it combines.
    """

    def __init__(self, function: Callable[..., Array], shape: Shape, *args: Op, rule: Rule = all_to_all) -> None:
        super().__init__(shape, *args)
        self.function, self.rule = function, rule

    def tags(self, links: Links, *tags: Ints) -> Ints:
        return self.rule(links, *(np.broadcast_to(own, arg.shape) for own, arg in zip(tags, self.args)))

    def compute(self, *values: Array) -> Array:
        return self.function(*(v[None] if isinstance(a, Constant) else v for v, a in zip(values, self.args)))


class Random(Op):
    """A latent or an outcome. Its arguments are its distribution's parameters."""

    def __init__(self, name: str, distribution: Any, shape: Shape, is_outcome: bool) -> None:
        super().__init__(shape, *distribution.parameters)
        self.name, self.distribution, self.is_outcome = name, distribution, is_outcome

    def with_args(self, args: list[Op]) -> Op:
        return Random(self.name, self.distribution.with_parameters(args), self.shape, self.is_outcome)

    def aligned(self, values: Iterable[Array]) -> list[Array]:
        """Parameter values, padded to broadcast against a batch of this node's values."""
        return self.distribution.aligned(values, len(self.shape))


class Slot(Op):
    """A value that a recursion hands to its step."""

    def __init__(self, shape: Shape, has_gaps: bool = False) -> None:
        super().__init__(shape)
        self.has_gaps = has_gaps


def pad(value: Array, op: Op, ndim: int) -> Array:
    """Insert axes after the axis of draws, so that one draw has `ndim` of them."""
    if isinstance(op, Constant) or len(op.shape) == ndim:
        return value
    return anp.reshape(value, (len(value), *[1] * (ndim - len(op.shape)), *op.shape))


def folded(op: Op) -> Op:
    """`op`, computed now if its arguments are constants."""
    constants = [arg.value for arg in op.args if isinstance(arg, Constant)]
    if len(constants) < len(op.args):
        return op
    with np.errstate(all="ignore"):
        if isinstance(op, Gather | Regression):
            result = Constant(op.compute(constants[0][None])[0])
        else:
            result = Constant(np.reshape(op.compute(*constants), op.shape))
    if any(map(is_assignable, op.args)):
        result.is_assignable, result.formula = True, op
    return result


def is_assignable(op: Op) -> bool:
    """Whether a what-if may change the value."""
    return not isinstance(op, Constant) or op.is_assignable


def elementwise(function: Callable[..., Array] | str, *args: Any) -> Op:
    ops = [arg if isinstance(arg, Op) else Constant(arg) for arg in args]
    return folded(Elementwise(function, *ops))


def in_order(targets: Iterable[Op], given: Callable[[Op], bool] = lambda op: False) -> list[Op]:
    """All that the targets need, arguments first. The arguments of a `given` operation are not needed."""
    order: list[Op] = []
    seen: set[Op] = set()
    stack = [(op, False) for op in reversed(list(targets))]
    while stack:
        op, expanded = stack.pop()
        if expanded:
            order.append(op)
        elif op not in seen:
            seen.add(op)
            stack.append((op, True))
            stack.extend((arg, False) for arg in (() if given(op) else reversed(op.args)))
    return order


def substituted(targets: list[Op], replacements: dict[Op, Op], stays: Callable[[Op], bool]) -> list[Op]:
    """Copies of the targets that read the replacements. What `stays`, or reads none of them, is not copied."""
    new = dict(replacements)
    for op in in_order(targets, given=lambda op: op in replacements or stays(op)):
        if op in new or stays(op):
            continue
        if isinstance(op, Constant) and op.formula is not None:
            [formula] = substituted([op.formula], new, stays)
            if formula is not op.formula:
                new[op] = formula
        elif any(arg in new for arg in op.args):
            new[op] = op.with_args([new.get(arg, arg) for arg in op.args])
    return [new.get(op, op) for op in targets]


def run(order: list[Op], realise: Callable[[Random, dict[Op, Array]], Array]) -> dict[Op, Array]:
    """Evaluate operations in order. `realise` gives the values of latents and outcomes."""
    values: dict[Op, Array] = {}
    for op in order:
        if isinstance(op, Random):
            values[op] = realise(op, values)
        else:
            values[op] = op.compute(*(values[arg] for arg in op.args))
    return values


def typical_values(targets: list[Op], draws: int = 1) -> list[Array]:
    """The targets' values with every latent and outcome near the middle of its distribution."""

    def realise(op: Random, values: dict[Op, Array]) -> Array:
        parameters = op.aligned(values[arg] for arg in op.args)
        return op.distribution.typical((draws, *op.shape), parameters, op.is_outcome)

    values: dict[Op, Array] = {}
    with np.errstate(all="ignore"):
        for op in in_order(targets):
            if isinstance(op, Slot):
                values[op] = np.full((draws, *op.shape), 0.5)
            else:
                values[op] = realise(op, values) if isinstance(op, Random) else op.compute(*map(values.get, op.args))
    return [values[op] for op in targets]
