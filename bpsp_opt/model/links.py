"""Which unknowns meet in the graph, entry by entry.

Each entry of a node carries a tag: the number of one unknown on which it depends, or `UNTAGGED`. Where an
operation combines entries with different tags, it links those unknowns and keeps either tag. Unknowns that no
chain of links connects never meet. An array of tags need only broadcast to its node's shape.
"""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Ints, Shape, group_codes

UNTAGGED = -1
NO_TAGS = np.array(UNTAGGED)


class Links:
    """The links found so far among `count` unknowns."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pairs = [np.zeros((2, 0), dtype=np.intp)]

    def link(self, first: Ints, second: Ints) -> None:
        if first.max(initial=UNTAGGED) > UNTAGGED and second.max(initial=UNTAGGED) > UNTAGGED:
            differ = (first != second) & (first > UNTAGGED) & (second > UNTAGGED)
            if differ.any():
                self._pairs.append(np.array([np.broadcast_to(x, differ.shape)[differ] for x in (first, second)]))

    def join(self, *tags: Ints) -> Ints:
        """The tags of an elementwise function."""
        joined = NO_TAGS
        for more in tags:
            if more.max(initial=UNTAGGED) > UNTAGGED:
                self.link(joined, more)
                joined = np.maximum(joined, more)
        return joined

    def reduce(self, tags: Ints, axes: tuple[int, ...] | None = None) -> Ints:
        """The tags of a function along some axes, or all. Those axes stay, with length 1."""
        joined = np.max(tags, axis=axes, keepdims=True, initial=UNTAGGED)
        self.link(tags, joined)
        return joined

    def components(self) -> Ints:
        """A number for each unknown, which it shares with all that it is connected to."""
        pairs = np.hstack(self._pairs)
        if not pairs.size:
            return np.arange(self.count)
        graph = sparse.csr_array((np.ones(pairs.shape[1], dtype=bool), tuple(pairs)), shape=(self.count, self.count))
        return group_codes(sparse.csgraph.connected_components(graph, directed=False)[1])


Rule = Callable[..., Ints]  # from the links and its arguments' tags, at their full shapes, to an operation's


def all_to_all(links: Links, *tags: Ints) -> Ints:
    """The rule for a function about which nothing is known."""
    return links.join(*(links.reduce(x).reshape(()) for x in tags))


def along(axes: tuple[int, ...], shape: Shape, links: Links, tags: Ints) -> Ints:
    """The rule for a sum, a running sum or a sort, whose result has `shape`."""
    joined = links.reduce(tags, axes)
    return joined if len(shape) == tags.ndim else joined.reshape(shape)


def by_row(own_ndims: tuple[int, ...], links: Links, *tags: Ints) -> Ints:
    """The rule for one number from each row, where a row of each argument is its last `own_ndims` axes."""
    rows = []
    for own, ndim in zip(tags, own_ndims):
        rows.append(links.reduce(own, tuple(range(-ndim, 0))).reshape(own.shape[: own.ndim - ndim]))
    return links.join(*rows)


def concatenation(_: Links, *tags: Ints) -> Ints:
    return np.concatenate([x.ravel() for x in tags])


def matrix_product(shape: Shape, links: Links, left: Ints, right: Ints) -> Ints:
    left = left[None, :] if left.ndim == 1 else left
    right = right[:, None] if right.ndim == 1 else right
    rows, columns = links.reduce(left, (-1,)), links.reduce(right, (-2,))
    return np.broadcast_to(links.join(rows, columns), np.broadcast_shapes(rows.shape, columns.shape)).reshape(shape)


def places_within(groups: Ints) -> Ints:
    """For each item, how many earlier items are in its group."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    places = np.empty(len(groups), dtype=np.intp)
    places[order] = np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    return places
