"""The slopes of a sparse affine function, from few of its values."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Sparse
from bpsp_opt.program.colouring import independent_sets
from bpsp_opt.program.instance import resized

NOISE = 1e-13  # a change below this share of a number is rounding
AGREEMENT = 1e-10  # of a number's terms. Slopes are differences, so they carry more rounding than the number does


def _fitting(values: Floats, size: int) -> Floats:
    return np.pad(values, (0, size - len(values)))


@dataclass(frozen=True)
class Affine:
    """The function is `values` + slopes @ (point - centre). It is zero in any entries beyond these."""

    centre: Floats
    values: Floats
    slopes: Sparse

    def agrees(self, point: Floats, values: Floats) -> bool:
        slopes, at_centre = resized(self.slopes, len(values), len(point)), _fitting(self.values, len(values))
        terms = np.abs(at_centre) + abs(slopes) @ (np.abs(point) + np.abs(self.centre))
        return bool((np.abs(at_centre + slopes @ (point - self.centre) - values) <= AGREEMENT * terms).all())


def fitted(function: Callable[[Floats], Floats | None], centre: Floats, steps: Floats, most: float) -> Affine | None:
    """What the function is if it is affine. None if it fails at some point, or needs over `most` calls.

    Every input takes its step. The inputs are then halved again and again, to see which half each output's
    change came from. Groups of inputs that move different outputs are halved in the same call. So k inputs
    take log2(k) calls if each output has one input, and k calls if some output has them all.
    """
    values, moved = function(centre), function(centre + steps)
    if values is None or moved is None:
        return None
    values = _fitting(values, len(moved))
    noise, inputs = NOISE * (np.abs(values) + np.abs(moved)), np.arange(len(centre))
    output = np.flatnonzero(np.abs(moved - values) > noise)
    group, change = np.zeros(len(output), dtype=int), (moved - values)[output]
    for bit in reversed(range((len(centre) - 1).bit_length())):
        of_first_half = np.zeros(len(output))
        sets = independent_sets(group, output)
        if (most := most - len(sets)) < 0:
            return None
        for groups in sets:
            if (moved := function(centre + steps * np.isin(inputs >> bit, 2 * groups))) is None:
                return None
            own = np.isin(group, groups)
            of_first_half[own] = moved[output[own]] - values[output[own]]
        output, group = np.tile(output, 2), np.append(2 * group, 2 * group + 1)
        change = np.append(of_first_half, change - of_first_half)
        is_real = (np.abs(change) > noise[output]) & (group << bit < len(centre))
        output, group, change = output[is_real], group[is_real], change[is_real]
    slopes = sparse.csr_array((change / steps[group], (output, group)), (len(values), len(centre)))
    return Affine(centre, values, slopes)
