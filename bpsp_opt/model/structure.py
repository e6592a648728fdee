"""Reading from a model's graph which latents are independent, or independent given a few shared ones."""

from collections.abc import Iterator
from math import prod

import numpy as np

from bpsp_opt.arrays import Ints, Shape, group_codes
from bpsp_opt.model.blocks import SHARED, Blocks, summing_matrix
from bpsp_opt.model.graph import Op, Random, in_order
from bpsp_opt.model.links import NO_TAGS, Links, by_row

FEWEST_BLOCKS = 3  # fewer, given shared latents, are not worth treating apart


def batch_shape(latent: Random) -> Shape:
    """The shape of a latent's log prior: one entry for each vector or matrix."""
    return latent.shape[: len(latent.shape) - latent.distribution.event_ndim]


class Structure:
    """The coordinates that meet in some term of the density. Its terms are the latents' priors, then `terms`."""

    def __init__(self, spans: dict[Random, slice], terms: list[Op]) -> None:
        self.spans, self.terms = spans, terms
        self.dim = max((span.stop for span in spans.values()), default=0)
        self.order = in_order([*spans, *terms])

    def _size(self, latents: frozenset[Random]) -> int:
        return sum(self.spans[op].stop - self.spans[op].start for op in latents)

    def _linked(self, shared: frozenset[Random]) -> tuple[Ints, list[Ints]]:
        """Each coordinate's block if the `shared` latents are held, and the tags of each term."""
        links, tags = Links(self.dim), dict[Op, Ints]()
        priors = {}
        for op in self.order:
            given = [tags[arg] for arg in op.args]
            if not isinstance(op, Random):
                tags[op] = op.tags(links, *given) if any(x.max(initial=SHARED) > SHARED for x in given) else NO_TAGS
                continue
            own = np.arange(self.spans[op].start, self.spans[op].stop).reshape((*batch_shape(op), -1))
            ndims = (1, *(op.distribution.parameter_ndims or [0] * len(given)))
            parameters = (np.broadcast_to(x, arg.shape) for x, arg in zip(given, op.args))
            priors[op] = by_row(ndims, links, np.array([SHARED]) if op in shared else own, *parameters)
            # A latent's value can depend on its parameters too, through its bounds or its standardisation.
            tags[op] = priors[op].reshape(priors[op].shape + (1,) * op.distribution.event_ndim)
        of = links.components()
        for op in shared:
            of[self.spans[op]] = SHARED
        of[of != SHARED] = group_codes(of[of != SHARED])
        found = [np.broadcast_to(priors[op], batch_shape(op)) for op in self.spans]
        return of, found + [np.broadcast_to(tags[term], term.shape) for term in self.terms]

    def _candidates(self) -> Iterator[frozenset[Random]]:
        """Sets of latents that may be the shared ones: the smallest, or all that lack some axis."""
        for size in {op.size for op in self.spans}:
            yield frozenset(op for op in self.spans if op.size < size)
        for length in {n for op in self.spans for n in batch_shape(op) if n >= FEWEST_BLOCKS}:
            yield frozenset(op for op in self.spans if length not in batch_shape(op))
            yield frozenset(op for op in self.spans if batch_shape(op)[-1:] != (length,))

    def best_blocks(self) -> Blocks:
        """The partition with the fewest shared coordinates plus the smallest largest block.

        That is the dimension of the problem which is left, as the width of a tree decomposition is.
        """
        best, least = None, self.dim
        position = {op: i for i, op in enumerate(self.spans)}
        candidates = sorted(
            set(self._candidates()), key=lambda ops: (self._size(ops), sorted(position[op] for op in ops))
        )
        for shared in candidates:
            if self._size(shared) + 1 >= least:
                break
            of, tags = self._linked(shared)
            sizes = np.bincount(of[of != SHARED])
            width = self._size(shared) + sizes.max()
            if width < least and (len(sizes) >= FEWEST_BLOCKS or not shared):
                best, least = (of, tags), width
            if not shared and 2 * width <= self.dim:  # independent parts are never worth joining
                break
        if best is None:
            return Blocks.whole(self.dim)
        of, tags = best
        block_of = np.append(of, SHARED)
        return Blocks(of, [summing_matrix(block_of[own.ravel()], of.max() + 1) for own in tags])

    def within(self, latent: Random) -> Blocks:
        """The blocks of one latent's coordinates, given all other latents."""
        return Blocks(self._linked(frozenset(self.spans) - {latent})[0])

    def blocks_by_entry(self, blocks: Blocks) -> dict[str, Ints]:
        """The block of each entry of each latent."""
        found = {}
        for op, span in self.spans.items():
            first = blocks.of[span].reshape(prod(batch_shape(op)), -1)[:, :1]
            found[op.name] = np.repeat(first, op.size // len(first), axis=1).reshape(op.shape)
        return found
