"""Carrying an earlier fit over to a model with more rows, or other series."""

import numpy as np

from bpsp_opt.arrays import Ints, quietly
from bpsp_opt.inference.beliefs import Belief
from bpsp_opt.inference.variational.elbo import START_SD
from bpsp_opt.inference.variational.families import Family, FullRank, LowRank, MeanField
from bpsp_opt.model.density import Density
from bpsp_opt.model.graph import Random
from bpsp_opt.sampling import uniforms

NEW = -1  # the source of a coordinate that the earlier model did not have
DRAWS = 64


def _sources_of(latent: Random, density: Density, old: Random, earlier: Density) -> Ints:
    """Along each axis, entries are matched by label if both have labels, and otherwise by position."""
    shape, old_shape = density.free_shapes[latent], earlier.free_shapes[old]
    labels, old_labels = density.model.implied_labels(latent.name), earlier.model.implied_labels(old.name)
    is_alike = type(density.supports[latent]) is type(earlier.supports[old]) and len(shape) == len(old_shape)
    if not is_alike or (latent.distribution.event_ndim and shape[-1] != old_shape[-1]):
        return np.full(shape, NEW)
    sources = np.arange(earlier.spans[old].start, earlier.spans[old].stop).reshape(old_shape)
    for axis, (length, own, other) in enumerate(zip(shape, labels, old_labels)):
        index = np.where(np.arange(length) < old_shape[axis], np.arange(length), NEW)
        if own is not None and other is not None and len(own) == length and other.is_unique:
            index = other.get_indexer(own)
        is_new = (index == NEW).reshape(-1, *[1] * (len(shape) - axis - 1))
        sources = np.where(is_new, NEW, sources.take(index, axis=axis))
    return sources


def sources(density: Density, earlier: Density) -> Ints:
    """For each coordinate, the earlier model's coordinate of the same entry of the same latent, or `NEW`."""
    found, by_name = np.full(density.dim, NEW), {op.name: op for op in earlier.spans}
    for op, span in density.spans.items():
        if op.name in by_name:
            found[span] = _sources_of(op, density, by_name[op.name], earlier).ravel()
    return found


@quietly
def moments(density: Density, belief: Belief) -> MeanField:
    """A stand-in for the q that draws from elsewhere lack."""
    z = np.nan_to_num(density.unconstrain(belief.latents(uniforms(DRAWS, belief.width, np.random.default_rng(0)))))
    return MeanField(z.mean(axis=0), np.where(np.ptp(z, axis=0) > 0, z.std(axis=0), START_SD))


def carried_over(density: Density, q: Family, source: Ints, family: str) -> Family:
    """In `family` if q is, and otherwise mean field. New entries start where a fresh fit's do."""
    is_new = source == NEW
    mean = np.where(is_new, density.typical_point(), q.mean[source]) if is_new.any() else q.mean[source]
    if not is_new.any() and isinstance(q, FullRank) and family == "fullrank":
        return FullRank.from_root(mean, q.factor[source])
    if not is_new.any() and isinstance(q, LowRank) and family == "lowrank":
        return LowRank(mean, q.own[source], q.loadings[source])
    return MeanField(mean, np.where(is_new, START_SD, q.sd[source]))
