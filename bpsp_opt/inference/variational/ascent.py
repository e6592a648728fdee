"""Limited-memory BFGS whose starting metric follows the iterate.

SciPy's L-BFGS-B starts each update from a multiple of the identity and cannot step back from a value
that is not finite. A variational fit needs both: its natural scales change by orders of magnitude.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from bpsp_opt.arrays import Array, Floats, quietly
from bpsp_opt.inference.variational.families import Metric

Objective = Callable[[Array], tuple[float, Array]]
Pair = tuple[Array, Array, float]  # a step, the fall in the gradient, and their product
MEMORY_VALUES = 20_000_000
PATIENCE = 20  # iterations over which a crawl is judged


@dataclass
class Iterate:
    """A point of the ascent, and the L-BFGS memory with which it was reached."""

    point: Array
    value: float
    gradient: Array
    converged: bool = False
    pairs: deque[Pair] = field(default_factory=deque)


def _direction(gradient: Array, metric: Metric, pairs: deque[Pair]) -> Array:
    vector, shares = gradient.copy(), []
    for step, fall, product in reversed(pairs):
        shares.append(step @ vector / product)
        vector -= shares[-1] * fall
    vector = metric(vector)
    if pairs:
        _, fall, product = pairs[-1]
        vector *= product / (fall @ metric(fall))
    for (step, fall, product), share in zip(pairs, reversed(shares)):
        vector += (share - fall @ vector / product) * step
    return vector


def _line_search(objective: Objective, start: Iterate, direction: Array, length: float) -> Iterate | None:
    """A point that meets the weak Wolfe conditions, or failing that any clear gain."""
    slope, rounding = start.gradient @ direction, 1e-13 * abs(start.value)
    short, long, best = 0.0, np.inf, None
    for _ in range(40):
        point = start.point + length * direction
        value, gradient = objective(point)
        new_slope, gain = gradient @ direction, value - start.value
        finite = np.isfinite(gain) and np.isfinite(new_slope)
        hidden_gain = finite and gain > -rounding and abs(new_slope) < 0.9 * slope
        if finite and (gain > 1e-4 * length * slope or hidden_gain):
            best = Iterate(point, value, gradient)
            if new_slope < 0.9 * slope or long < 2 * length:
                return best
            short, length = length, min(4 * length, (length + long) / 2)
        elif best is not None and long < np.inf:
            return best
        else:
            peak = slope * length / (2 * (slope * length - gain)) if finite else 0.0
            long, length = length, short + (length - short) * float(np.clip(peak, 0.1, 0.5))
            if length * slope < rounding * 1e-3:
                break
    return best


@quietly
def ascend(
    objective: Objective,
    point: Floats,
    metric_at: Callable[[Array, Array], Metric],
    tolerance: float,
    iterations: int,
    pairs: deque[Pair] | None = None,
    each_step: Callable[[], None] = lambda: None,
    longest: Array = np.inf,
    start: Iterate | None = None,
) -> Iterate:
    """Climb until both the whitened gradient's square and the predicted gain are below `tolerance`.

    `start` is the iterate at `point`, if it is known.
    `longest` limits each coordinate's first trial step. A kinked objective has no small gradient. It has converged
    when the gains have died out with the whitened gradient within a twentieth of a standard deviation.
    """
    here = Iterate(point, start.value, start.gradient) if start else Iterate(point, *objective(point))
    memory = deque(pairs or (), maxlen=int(np.clip(MEMORY_VALUES // len(point), 5, 30)))
    recent = deque([here.value], maxlen=PATIENCE)
    for _ in range(iterations if np.isfinite(here.value) and np.isfinite(here.gradient).all() else 0):
        metric = metric_at(here.point, here.gradient)
        steepness = here.gradient @ metric(here.gradient)
        direction = _direction(here.gradient, metric, memory)
        predicted = here.gradient @ direction
        near = steepness < 2.5e-3 * len(point)
        crawling = len(recent) == PATIENCE and here.value - recent[0] < max(10 * tolerance, 1e-7)
        if max(steepness, predicted) < tolerance or (near and crawling):
            here.converged = True
            break
        length = 1.0 if memory else min(1.0, 3 * np.sqrt(len(point) / steepness))
        direction = np.clip(direction, -longest / length, longest / length)
        there = _line_search(objective, here, direction, length) if here.gradient @ direction > 0 else None
        if there is None:
            if not memory:
                here.converged = bool(near)
                break
            memory.clear()
            continue
        step, fall = there.point - here.point, here.gradient - there.gradient
        if step @ fall > 0:
            memory.append((step, fall, step @ fall))
        here = there
        recent.append(here.value)
        each_step()
    here.pairs = memory
    return here
