"""From values of the latents, and uniform points for the outcomes, to values of named nodes."""

from collections.abc import Iterable

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.model.graph import Constant, Op, Random, in_order, run
from bpsp_opt.model.model import Model


def _is_latent(op: Op) -> bool:
    return isinstance(op, Random) and not op.is_outcome


class Simulator:
    """Computes only what the names need. `width` is the number of uniforms that one scenario takes."""

    def __init__(self, model: Model, names: Iterable[str]) -> None:
        self.targets = {name: model[name].op for name in names}
        self.order = in_order(self.targets.values(), given=_is_latent)
        drawn = [op for op in self.order if isinstance(op, Random) and op.is_outcome]
        ends = np.cumsum([0, *(op.size for op in drawn)])
        self.spans = {op: slice(a, b) for op, a, b in zip(drawn, ends, ends[1:])}
        self.width = int(ends[-1])
        self.largest = max((op.size for op in self.order if not isinstance(op, Constant)), default=1)
        loops = sum(not getattr(getattr(op, "function", None), "vectorized", True) for op in self.order)
        self.microseconds = 0.1 * self.width + 0.01 * self.largest + 20 * loops

    @quietly
    def __call__(self, latents: dict[str, Array], points: Array, repeats: int = 1) -> dict[str, Array]:
        """Each draw of the latents serves `repeats` consecutive rows of `points`."""
        values = run([op for op in self.order if not op.is_outcome], lambda op, _: latents[op.name])

        def per_scenario(op: Op) -> Array:
            stays = repeats == 1 or op.is_outcome or isinstance(op, Constant)
            return values[op] if stays else np.repeat(values[op], repeats, axis=0)

        for op in (op for op in self.order if op.is_outcome):
            arguments = [per_scenario(arg) for arg in op.args]
            if isinstance(op, Random):
                values[op] = draw(op, points[:, self.spans[op]], arguments)
            else:
                values[op] = op.compute(*arguments)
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
    for (name, domain), value in zip(distribution.domains.items(), parameters):
        if not distribution.event_ndim and not (inside := domain.contains(value)).all():
            raise ModelError(
                f"The {name} of the {distribution.name} of {op.name!r} must be {domain.description}, but it "
                f"is {value[~inside][0]:g} in some draws. Give it a prior with that support, or transform it."
            )
    try:
        return np.broadcast_to(distribution.quantile(points.reshape(shape), *parameters), shape)
    except np.linalg.LinAlgError:
        raise ModelError(
            f"The covariance of {op.name!r} is not positive definite in some draws. Build it from "
            "bp.InverseWishart or bp.LKJ."
        ) from None
