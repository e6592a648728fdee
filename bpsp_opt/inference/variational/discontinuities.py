"""A fit follows gradients, which cannot see a jump in the density. So a model that has one is refused."""

import numpy as np

from bpsp_opt.arrays import Floats, power_of_two, quietly
from bpsp_opt.errors import ModelError, listing
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.batched import UserFunction
from bpsp_opt.model.density import Density
from bpsp_opt.model.graph import Op
from bpsp_opt.model.recursion import Recursion

STEPS = (
    *("less", "less_equal", "greater", "greater_equal", "sign", "heaviside"),
    *("floor", "ceil", "rint", "trunc", "floor_divide", "mod", "remainder"),
)
LEAST_JUMP = 0.01  # nats
HALVINGS = 40
WORK = 1 << 18  # numbers computed in one evaluation of all segments


def _may_jump(ops: list[Op]) -> bool:
    functions = (getattr(op, "function", None) for op in ops)
    return any(isinstance(f, UserFunction) or f in STEPS for f in functions) or any(
        _may_jump(op.step.body) for op in ops if isinstance(op, Recursion)
    )


def _unexplained(first: Floats, second: Floats) -> Floats:
    """The change in the density that the gradients do not account for. A row is a point, its gradient and its value."""
    (start, slope), (end, end_slope) = (np.split(x[:, :-1], 2, axis=1) for x in (first, second))
    change = second[:, -1] - first[:, -1] - np.sum((slope + end_slope) * (end - start), axis=1) / 2
    return np.where(np.isfinite(change), np.abs(change), 0)


@quietly
def refuse_jumps(density: Density, q: Family) -> None:
    """Halve short segments within q, keeping the half that is less smooth. Only a jump survives that."""
    if not _may_jump(density.order):
        return

    def evaluated(z: Floats) -> Floats:
        value, gradient = density.value_and_gradient(z)
        return np.column_stack([z, gradient, value])

    rng, dim = np.random.default_rng(0), density.dim
    noise = rng.standard_normal((power_of_two(WORK / density.work, 4, 16), q.width))
    first, second = evaluated(q.draw(noise)), evaluated(q.draw(noise + rng.standard_normal(noise.shape)))
    for _ in range(HALVINGS):
        rough = _unexplained(first, second) > LEAST_JUMP
        if not rough.any():
            return
        first, second = first[rough], second[rough]
        middle = evaluated((first[:, :dim] + second[:, :dim]) / 2)
        is_early = (_unexplained(first, middle) > _unexplained(middle, second))[:, None]
        first, second = np.where(is_early, first, middle), np.where(is_early, middle, second)

    ends = np.array([first[0, :dim], second[0, :dim]])
    changes = {
        name: abs(np.diff(part.reshape(2, -1).sum(axis=1))[0]) for name, _, part in density.terms(ends) if part.ndim
    }
    crossings = np.tile(ends[0], (len(density.spans), 1))
    for row, span in zip(crossings, density.spans.values()):
        row[span] = ends[1, span]
    jumps = np.abs(density(crossings) - first[0, -1]) > LEAST_JUMP
    culprits = [op.name for op, is_jump in zip(density.spans, jumps) if is_jump or not jumps.any()]
    raise ModelError(
        f"The density jumps as {listing(culprits)} moves, through a comparison or a rounding"
        f"{''.join(f' in {name!r}' for name, change in changes.items() if change > LEAST_JUMP)}, and a fit cannot "
        "see a jump. Make the step smooth: for np.where(t < change, a, b), write "
        "a + (b - a) * scipy.special.expit((t - change) / width), with a width of about one period."
    )
