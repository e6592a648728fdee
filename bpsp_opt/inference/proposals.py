"""A mixture of Student distributions for each block, to weight draws from and to jump between modes by."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special as sc

from bpsp_opt.arrays import Floats, Ints, quietly
from bpsp_opt.inference.variational.families import student_quantile
from bpsp_opt.model.blocks import BlockMatrix, Blocks
from bpsp_opt.model.density import Density
from bpsp_opt.sampling import uniforms

LEAST_SHARE = 0.1  # of the draws, that is spread evenly over the components whatever their weights
PRIOR_DRAWS = 5  # per dimension: how many draws a component's present shape is worth when it is refitted


@dataclass(frozen=True)
class Component:
    """One location and shape for every block. A block in which `log_weight` is minus infinity does not use it."""

    mean: Floats
    root: BlockMatrix
    log_weight: Floats
    adapts: bool = True

    @cached_property
    def inverse(self) -> BlockMatrix:
        return self.root.mapped(np.linalg.inv, np.reciprocal)

    def log_volumes(self, blocks: Blocks) -> Floats:
        result = np.empty(blocks.count)
        for group, stack in zip(self.root.groups, self.root.stacks):
            volumes = np.linalg.slogdet(stack)[1] if stack.ndim == 3 else np.log(stack).sum(axis=1)
            result[blocks.of[group[:, 0]]] = volumes
        return result

    def precisions(self) -> Floats:
        """The curvature along each coordinate."""
        result = np.zeros(len(self.mean))
        for group, stack in zip(self.inverse.groups, self.inverse.stacks):
            result[group] = (stack**2).sum(axis=1) if stack.ndim == 3 else stack**2
        return result


def diagonal(blocks: Blocks, sd: Floats) -> BlockMatrix:
    return BlockMatrix(blocks.groups, [sd[group] for group in blocks.groups])


class Proposal:
    """The tails are Student's: a normal's are too light for importance weights to have a variance."""

    def __init__(self, blocks: Blocks, components: list[Component], df: float | None = None) -> None:
        self.blocks, self.components = blocks, components
        self.df = df or 4 + 2 * blocks.largest  # heavier tails would waste the draws of a large block
        log_weights = np.array([part.log_weight for part in components])
        is_used = log_weights > -np.inf
        self.used = is_used.sum(axis=0)
        self.weights = (1 - LEAST_SHARE) * sc.softmax(log_weights, axis=0) + LEAST_SHARE * is_used / self.used
        with np.errstate(divide="ignore"):
            self._offsets = np.log(self.weights) - [part.log_volumes(blocks) for part in components]

    def _chosen(self, u: Floats) -> Ints:
        return sum((u > below for below in np.cumsum(self.weights, axis=0)[:-1]), np.zeros(u.shape, dtype=np.intp))

    def _placed(self, white: Floats, chosen: Ints) -> Floats:
        points = self.components[0].mean + self.components[0].root.times(white)
        for k, part in enumerate(self.components[1:], 1):
            np.copyto(points, part.mean + part.root.times(white), where=self.blocks.spread(chosen == k))
        return points

    def draw(self, n: int, rng: np.random.Generator) -> Floats:
        """Stratified in every block, which must hold all coordinates."""
        dim, is_mixture = len(self.blocks.of), len(self.components) > 1
        points = uniforms(n, dim + is_mixture * self.blocks.count, rng)
        return self._placed(student_quantile(self.df, points[:, :dim]), self._chosen(points[:, dim:]))

    def _by_component(self, z: Floats) -> Floats:
        """Components x draws x blocks: the log of weight times density, up to a constant."""
        result = np.empty((len(self.components), len(z), self.blocks.count))
        for k, part in enumerate(self.components):
            white = part.inverse.times(z - part.mean)
            result[k] = self._offsets[k] - (self.df + 1) / 2 * self.blocks.total(np.log1p(white**2 / self.df))
        return result

    def log_density(self, z: Floats) -> Floats:
        return _log_total(self._by_component(z))

    @quietly
    def refitted(self, z: Floats, weights: Floats) -> Proposal:
        """One step of expectation-maximisation towards draws, whose weights in each block sum to their worth."""
        shares = np.nan_to_num(sc.softmax(self._by_component(z), axis=0)) * weights
        components = []
        for part, share in zip(self.components, shares):
            counts = share.sum(axis=0)
            log_weight = np.where(part.log_weight > -np.inf, np.log(counts + 1e-3), -np.inf)
            part = _moment_matched(self.blocks, part, z, share) if part.adapts else part
            components.append(replace(part, log_weight=log_weight))
        return Proposal(self.blocks, components, self.df)

    @quietly
    def jump(self, density: Density, z: Floats, rng: np.random.Generator, rounds: int) -> Floats:
        """Metropolis moves of each block. One is to a fresh draw, and the next to the matching point of a component.

        Both are accepted by the ratio of the importance weights. The second also works in many dimensions.
        """
        by_component = self._by_component(z)
        ratio = density.by_block(z, self.blocks) - _log_total(by_component)
        for round_ in range(rounds):
            white = rng.standard_t(self.df, z.shape) if round_ % 2 == 0 else np.zeros(z.shape)
            if round_ % 2:
                here = np.argmax(by_component + rng.gumbel(size=by_component.shape), axis=0)
                for k, part in enumerate(self.components):
                    np.copyto(white, part.inverse.times(z - part.mean), where=self.blocks.spread(here == k))
            offered = np.where(self.blocks.of < 0, z, self._placed(white, self._chosen(rng.random(ratio.shape))))
            there = self._by_component(offered)
            new_ratio = density.by_block(offered, self.blocks) - _log_total(there)
            accepted = rng.exponential(size=ratio.shape) > ratio - new_ratio
            z = np.where(self.blocks.spread(accepted), offered, z)
            ratio, by_component = np.where(accepted, new_ratio, ratio), np.where(accepted, there, by_component)
        return z


def _log_total(terms: Floats) -> Floats:
    if len(terms) == 1:
        return terms[0]
    top = terms.max(axis=0)
    return top + np.log(np.exp(terms - top).sum(axis=0))


def _moment_matched(blocks: Blocks, part: Component, z: Floats, share: Floats) -> Component:
    mean, stacks = part.mean.copy(), []
    for group, root in zip(part.root.groups, part.root.stacks):
        weights = share.T[blocks.of[group[:, 0]], None, :]  # blocks x 1 x draws
        prior = PRIOR_DRAWS * group.shape[1]
        worth = weights.sum(axis=2) + prior
        gaps = np.where(weights > 0, z.T[group] - mean[group][..., None], 0)
        shift = (gaps * weights).sum(axis=2) / worth
        mean[group] += shift
        gaps -= shift[..., None]
        if root.ndim == 2:
            stacks.append(np.sqrt(((gaps**2 * weights).sum(axis=2) + prior * root**2) / worth))
        else:  # in the present coordinates, where the matrix is well conditioned
            white = np.linalg.inv(root) @ gaps
            spread = (white * weights) @ white.swapaxes(1, 2) + prior * np.eye(group.shape[1])
            stacks.append(root @ np.linalg.cholesky(spread / worth[..., None]))
    return replace(part, mean=mean, root=BlockMatrix(part.root.groups, stacks))
