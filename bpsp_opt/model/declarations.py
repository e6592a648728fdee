"""Reading the shape, labels and start that a latent or an outcome is declared with."""

from typing import Any

import numpy as np

from bpsp_opt.arrays import Array, Shape
from bpsp_opt.errors import ModelError, whole_number
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.graph import Constant, Gather, Op, Random, in_order
from bpsp_opt.model.nodes import Node, as_node, in_label_order
from bpsp_opt.model.observations import fits
from bpsp_opt.tables import Labels, to_labels


def checked_start(name: str, start: Any, node: Node, prior: Distribution) -> Array:
    guess = in_label_order(as_node(start, f"The start of {name!r}"), node.labels).op
    if isinstance(guess, Constant) and fits(guess.shape, node.shape):
        values = np.broadcast_to(guess.value, node.shape)
        if prior.values_lie_in.contains(values).all():
            return values
    raise ModelError(f"The start of {name!r} must be numbers of shape {node.shape}: {prior.values_lie_in.description}.")


def random_ancestors(ops: list[Op]) -> list[Random]:
    return [op for op in in_order(ops, lambda op: isinstance(op, Random)) if isinstance(op, Random)]


def shuffles(op: Gather, length: int) -> bool:
    return op.shape == op.args[0].shape == (length,) and bool((np.diff(op.index) < 0).any())


def merged_labels(given: Labels, carried: Labels, shape: Shape = ()) -> Labels:
    carried = (None,) * (len(given) - len(carried)) + carried
    if shape:
        carried = tuple(x if x is not None and len(x) == n else None for x, n in zip(carried, shape))
    return tuple(own if own is not None else other for own, other in zip(given, carried))


def declared_shape(name: str, size: Any, labels: Any, dist: Distribution) -> Shape:
    if size is not None:
        sizes = size if isinstance(size, tuple | list) else (size,)
        shape = tuple(whole_number(f"The size of {name!r}", n) for n in sizes)
    elif labels is None:
        shape = dist.shape
    else:
        per_axis = isinstance(labels, tuple) and not any(np.isscalar(axis) for axis in labels)
        axes = to_labels(labels, len(labels) if per_axis else max(1, len(dist.shape)), repr(name))
        own = (1,) * (len(axes) - len(dist.shape)) + dist.shape
        shape = tuple(len(axis) if axis is not None and n == 1 else n for axis, n in zip(axes, own))
    if not fits(dist.shape, shape) or 0 in shape:
        raise ModelError(
            f"{name!r} has size {shape}, but its {dist.name} has shape {dist.shape}. `size` is the full "
            "shape, and the distribution must broadcast to it."
        )
    return shape
