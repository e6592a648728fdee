"""From values of the latents, and uniform points for the outcomes, to values of named nodes."""

from collections.abc import Collection, Iterable

import numpy as np

from bpsp_opt.arrays import Array, Floats, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.model.batched import UserFunction
from bpsp_opt.model.graph import Constant, Op, Random, in_order
from bpsp_opt.model.recursion import Recursion


def is_latent(op: Op) -> bool:
    return isinstance(op, Random) and not op.is_outcome


def runs_users_code(ops: Iterable[Op]) -> bool:
    """A user's function or distribution may hold a solver or a generator, which threads could not share."""
    return any(
        isinstance(getattr(op, "function", None), UserFunction)
        or (isinstance(op, Random) and any(part.is_users for part in op.distribution.with_parts()))
        or (isinstance(op, Recursion) and runs_users_code(op.step.body))
        for op in ops
    )


def uniform_spans(targets: Iterable[Op]) -> dict[str, slice]:
    """The coordinates of a uniform point from which each outcome behind the targets is drawn."""
    drawn = [op for op in in_order(targets, given=is_latent) if isinstance(op, Random) and op.is_outcome]
    ends = np.cumsum([0, *(op.size for op in drawn)])
    return {op.name: slice(int(a), int(b)) for op, a, b in zip(drawn, ends, ends[1:])}


class Simulator:
    """Computes only what the targets need. The values of the `known` operations come with each call."""

    def __init__(self, targets: dict[str, Op], spans: dict[str, slice], known: Collection[Op] = ()) -> None:
        self.targets, self.spans = targets, spans
        self.order = in_order(targets.values(), given=lambda op: is_latent(op) or op in known)
        self.width = max((span.stop for span in spans.values()), default=0)
        self.largest = max((op.largest for op in self.order if not isinstance(op, Constant)), default=1)
        loops = sum(not getattr(getattr(op, "function", None), "vectorized", True) for op in self.order)
        self.microseconds = 0.1 * self.width + 0.01 * self.largest + 20 * loops

    @quietly
    def __call__(
        self, latents: dict[str, Floats], points: Floats, repeats: int, known: dict[Op, Floats]
    ) -> dict[str, Floats]:
        """Each draw of the latents serves `repeats` consecutive rows of `points` and of the known values."""
        values, varying = dict(known), set(known)

        def per_scenario(op: Op) -> Floats:
            stays = repeats == 1 or op in varying or isinstance(op, Constant)
            return values[op] if stays else np.repeat(values[op], repeats, axis=0)

        for op in (op for op in self.order if op not in known):
            if isinstance(op, Random) and not op.is_outcome:
                values[op] = latents[op.name]
            elif isinstance(op, Random):
                values[op] = draw(op, points[:, self.spans[op.name]], [per_scenario(arg) for arg in op.args])
                varying.add(op)
            elif varying.isdisjoint(op.args):
                values[op] = op.compute(*(values[arg] for arg in op.args))
            else:
                values[op] = op.compute(*map(per_scenario, op.args))
                varying.add(op)
        result = {}
        for name, op in self.targets.items():
            result[name] = np.broadcast_to(per_scenario(op), (len(points), *op.shape))
            if not np.isfinite(result[name]).all():
                raise ModelError(
                    f"Some draws of {name!r} are NaN or infinite. Look for a gap in a predictor, the log or "
                    "root of a value that can be negative, or a prior so vague that it overflows."
                )
        return result


def draw(op: Random, points: Array, arguments: list[Array]) -> Array:
    distribution, shape = op.distribution, (len(points), *op.shape)
    parameters = op.aligned(arguments)
    for fault in distribution.faults(*parameters):
        if fault.where.any():
            example = np.broadcast_to(fault.values, fault.where.shape)[fault.where][0]
            raise ModelError(
                f"The {fault.what} of {op.name!r} must be {fault.must}, but it is {example:g} in some draws. "
                "Give it a prior with that support, or transform it."
            )
    try:
        return np.broadcast_to(distribution.quantile(points.reshape(shape), *parameters), shape)
    except np.linalg.LinAlgError:
        raise ModelError(
            f"The covariance of {op.name!r} is not positive definite in some draws. Build it from "
            "bp.InverseWishart or bp.LKJ."
        ) from None
