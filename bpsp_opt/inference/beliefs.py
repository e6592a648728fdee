"""What a posterior holds about the latents. Each kind turns `width` uniforms into one draw of them."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bpsp_opt.arrays import Floats, Ints, quietly
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.density import Density
from bpsp_opt.model.graph import Op, Random, in_order, run
from bpsp_opt.model.model import Model
from bpsp_opt.model.simulate import draw


@dataclass
class Parametric:
    density: Density
    q: Family

    @property
    def width(self) -> int:
        return self.q.width

    def latents(self, points: Floats) -> dict[str, Floats]:
        return self.density.constrain(self.q.draw(self.q.noise(points)))

    def independent(self, count: int) -> list[Parametric]:
        return [self] * count


class Prior:
    """Each latent is drawn given its parents, by its inverse CDF."""

    def __init__(self, model: Model) -> None:
        self.order = in_order(model.latents)
        ends = np.cumsum([0, *(op.size for op in model.latents)])
        self.spans = {op: slice(a, b) for op, a, b in zip(model.latents, ends, ends[1:])}
        self.width = int(ends[-1])

    @quietly
    def latents(self, points: Floats) -> dict[str, Floats]:
        def realise(op: Random, values: dict[Op, Floats]) -> Floats:
            return draw(op, points[:, self.spans[op]], [values[arg] for arg in op.args])

        values = run(self.order, realise)
        return {op.name: values[op] for op in self.spans}

    def independent(self, count: int) -> list[Prior]:
        return [self] * count


class Particles:
    """Weighted draws on the natural scale. `sets` deals them into independent sets."""

    def __init__(self, values: dict[str, Floats], weights: Floats, sets: Ints | None = None) -> None:
        self.values, self.weights, self.sets = values, weights / weights.sum(axis=0), sets
        self.width = int(len(weights) > 1)

    @cached_property
    def _cumulative(self) -> Floats:
        return np.cumsum(self.weights)[:-1]

    def latents(self, points: Floats) -> dict[str, Floats]:
        index = np.searchsorted(self._cumulative, points[:, 0]) if self.width else np.zeros(len(points), int)
        return {name: array[index] for name, array in self.values.items()}

    def independent(self, count: int) -> list[Particles]:
        """Up to `count` parts that share no Monte Carlo error; or this whole, if it is taken as exact."""
        if self.sets is None:
            return [self] * count
        parts = (self.sets % count == k for k in range(count))
        return [self._part(own) for own in parts if own.any()]

    def _part(self, own: Ints) -> Particles:
        return Particles({name: x[own] for name, x in self.values.items()}, self.weights[own])


class IndependentParticles(Particles):
    """Blocks that are independent, each with its own weights and its own coordinate of a point.

    `weights` and `sets` are draws x blocks. `block_of` gives the block of each entry of each latent.
    """

    def __init__(
        self, values: dict[str, Floats], weights: Floats, sets: Ints | None, block_of: dict[str, Ints]
    ) -> None:
        super().__init__(values, weights, sets)
        self.block_of, self.width = block_of, weights.shape[1]

    def _at(self, index: Ints) -> dict[str, Floats]:
        return {name: np.take_along_axis(x, index[:, self.block_of[name]], axis=0) for name, x in self.values.items()}

    @cached_property
    def _guide(self) -> tuple[Ints, Floats]:
        """For each block, the first draw that reaches each of as many even levels (Chen and Asau, 1974).

        The weights come too, summed and flat, with an end for each block that no point passes.
        """
        levels = np.arange(len(self.weights)) / len(self.weights)
        reached = np.cumsum(np.ascontiguousarray(self.weights.T), axis=1)
        reached[:, -1] = np.inf
        return np.array([row.searchsorted(levels) for row in reached], dtype=np.int32).ravel(), reached.ravel()

    def latents(self, points: Floats) -> dict[str, Floats]:
        """A binary search in each block would take longer than drawing the outcomes does."""
        (starts, reached), count, u = self._guide, len(self.weights), points.T.ravel()
        first = np.repeat(np.arange(self.width) * count, len(points))
        index = first + starts[first + np.minimum((u * count).astype(int), count - 1)]
        behind = np.flatnonzero(reached[index] < u)
        while behind.size:
            index[behind] += 1
            behind = behind[reached[index[behind]] < u[behind]]
        return self._at((index - first).reshape(self.width, -1).T)

    def _part(self, own: Ints) -> IndependentParticles:
        index = np.nonzero(own.T)[1].reshape(self.width, -1).T
        return IndependentParticles(self._at(index), np.take_along_axis(self.weights, index, 0), None, self.block_of)


class PointMass(Particles):
    """At the mode `z` of `density`. `sd` is the scale on which that density varies."""

    def __init__(self, density: Density, z: Floats, sd: Floats) -> None:
        super().__init__(density.constrain(z[None]), np.ones(1))
        self.density, self.z, self.sd = density, z, sd


Belief = Parametric | Particles | Prior
