"""What a posterior holds about the latents. Each kind turns `width` uniforms into one draw of them."""

from dataclasses import dataclass

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.inference.families import Family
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


class Particles:
    """Weighted draws on the natural scale. A point mass is one of them."""

    def __init__(self, values: dict[str, Array], weights: Array) -> None:
        self.values, self.weights = values, weights / weights.sum()
        self.width = int(len(weights) > 1)
        self._cumulative = np.cumsum(self.weights)[:-1]

    def latents(self, points: Array) -> dict[str, Array]:
        index = np.searchsorted(self._cumulative, points[:, 0]) if self.width else np.zeros(len(points), int)
        return {name: array[index] for name, array in self.values.items()}


Belief = Parametric | Particles
