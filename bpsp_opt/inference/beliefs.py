"""What a posterior holds about the latents. Each kind turns `width` uniforms into one draw of them."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.density import Density


@dataclass
class Parametric:
    density: Density
    q: Family

    @property
    def width(self) -> int:
        return self.q.width

    def latents(self, points: Array) -> dict[str, Array]:
        return self.density.constrain(self.q.draw(self.q.noise(points)))

    def independent(self, count: int) -> list["Parametric"]:
        return [self] * count


class Particles:
    """Weighted draws on the natural scale. `sets` deals them into independent sets."""

    def __init__(self, values: dict[str, Array], weights: Array, sets: Array = None) -> None:
        self.values, self.weights, self.sets = values, weights / weights.sum(), sets
        self.width = int(len(weights) > 1)
        self._cumulative = np.cumsum(self.weights)[:-1]

    def latents(self, points: Array) -> dict[str, Array]:
        index = np.searchsorted(self._cumulative, points[:, 0]) if self.width else np.zeros(len(points), int)
        return {name: array[index] for name, array in self.values.items()}

    def independent(self, count: int) -> list["Particles"]:
        """Up to `count` parts that share no Monte Carlo error; or this whole, if it is taken as exact."""
        if self.sets is None:
            return [self] * count
        parts = (self.sets % count == k for k in range(count))
        return [Particles({n: x[own] for n, x in self.values.items()}, self.weights[own]) for own in parts if own.any()]


class PointMass(Particles):
    """At the mode `z` of `density`. `sd` is the scale on which that density varies."""

    def __init__(self, density: Density, z: Array, sd: Array) -> None:
        super().__init__(density.constrain(z[None]), np.ones(1))
        self.density, self.z, self.sd = density, z, sd


Belief = Parametric | Particles
