"""Coordinates for the members of a hierarchy in which it has no funnel.

Suppose that the data say of a member what a normal likelihood with precision p would. Under a prior of scale s, its
posterior then has the standard deviation s / sqrt(1 + p s^2). Its coordinate is its distance from the posterior mean
in those units, so it is non-centred where the data are weak and centred where they are strong, at every s. See Tan
(2021), Use of model reparametrization to improve variational Bayes.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import autograd.numpy as anp
import numpy as np
from autograd.extend import defvjp, primitive

from bpsp_opt.arrays import Array, Floats, Ints
from bpsp_opt.model.blocks import BlockMatrix
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.supports import Support


@dataclass
class Standardised(Support):
    """Each member alone. Its log likelihood, on the unconstrained scale, is near pull x - precision x^2 / 2."""

    prior: Distribution
    precision: Floats
    pull: Floats

    def _posterior(self, parameters: Sequence[Array]) -> tuple[Array, Array]:
        location, scale = self.prior.location_and_scale(*parameters)
        variance = 1 / (scale**-2 + self.precision)
        return location + variance * (self.pull - self.precision * location), anp.sqrt(variance)

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        mean, sd = self._posterior(parameters)
        x, log_jacobian = self.prior.values_lie_in.constrain(mean + sd * z, ())
        return x, anp.log(sd) if log_jacobian is None else anp.log(sd) + log_jacobian

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        mean, sd = self._posterior(parameters)
        return (self.prior.values_lie_in.unconstrain(x, ()) - mean) / sd


@primitive
def _rotated(x: Floats, rotation: BlockMatrix) -> Floats:
    return rotation.times(x.reshape(len(x), -1)).reshape(x.shape)


defvjp(_rotated, lambda _, x, rotation: lambda g: _rotated(g, rotation.T))


@dataclass
class Rotated(Support):
    """Members that the data tie together, as they do the steps of a random walk.

    Within a block, their scales are one factor times `units`. So on the principal `axes` of the likelihood, they
    are independent under both the prior and the data, and `precision` and `pull` are given there.
    """

    prior: Distribution
    precision: Floats
    pull: Floats
    units: Floats
    axes: BlockMatrix
    leader: Ints  # for each member, the first of its block

    def _posterior(self, parameters: Sequence[Array]) -> tuple[Array, Array, Array]:
        """The prior's location; and on the axes, the posterior's shift from it and its standard deviation."""
        location, scale = self.prior.location_and_scale(*parameters)
        if scale[0].size == 1:
            factor = scale / self.units.flat[0]
        else:
            factor = anp.reshape(scale / self.units, (len(scale), -1))[:, self.leader]
        variance = 1 / (factor**-2 + self.precision)
        pull = self.pull
        if np.any(location != 0):
            pull = pull - self.precision * _rotated(location / self.units[None], self.axes.T)
        return location, variance * pull, anp.sqrt(variance)

    def constrain(self, z: Array, parameters: Sequence[Array]) -> tuple[Array, Array | None]:
        location, shift, sd = self._posterior(parameters)
        free = location + self.units * _rotated(shift + sd * z, self.axes)
        x, log_jacobian = self.prior.values_lie_in.constrain(free, ())
        log_volume = anp.log(sd * self.units)
        return x, log_volume if log_jacobian is None else log_volume + log_jacobian

    def unconstrain(self, x: Array, parameters: Sequence[Array]) -> Array:
        location, shift, sd = self._posterior(parameters)
        free = self.prior.values_lie_in.unconstrain(x, ())
        return (_rotated((free - location) / self.units, self.axes.T) - shift) / sd
