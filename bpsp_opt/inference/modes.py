"""The search for modes that q has missed. No diagnostic of q, or of chains started from it, can see them."""

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import Error
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.families import Family
from bpsp_opt.model.batched import UserFunction, matmul
from bpsp_opt.model.density import Density
from bpsp_opt.model.distributions.continuous import StudentT
from bpsp_opt.model.distributions.mixtures import Mixture
from bpsp_opt.model.graph import Constant, Elementwise, Gather, Op, Random, in_order, run
from bpsp_opt.model.observations import Data
from bpsp_opt.model.supports import Covariance, Positive, Unit
from bpsp_opt.sampling import uniforms

NEGLIGIBLE = 12.0  # nats below the best mode
PATH = np.linspace(0, 1, 25)[:, None, None]
LINE_WORK = 1 << 21
MONOTONE = ("add", "subtract", "negative", "divide", "exp", "log", "log1p", "expit", "tanh", "sqrt", "where")


@quietly
def prior_draws(density: Density, count: int, rng: np.random.Generator) -> Array:
    """On the unconstrained scale. A latent whose prior cannot be drawn gets a wide normal."""

    def realise(op: Random, values: dict[Op, Array]) -> Array:
        parameters, support = op.aligned(values[arg] for arg in op.args), op.distribution.values_lie_in
        if op.distribution.has_quantile:
            shape = (count, *op.shape)
            return np.broadcast_to(
                op.distribution.quantile(uniforms(count, op.size, rng).reshape(shape), *parameters), shape
            )
        return support.constrain(2 * rng.standard_normal((count, *density.free_shapes[op])), parameters)[0]

    try:
        values = run(in_order(density.model.latents), realise)
        return np.nan_to_num(density.unconstrain({op.name: values[op] for op in density.model.latents}))
    except np.linalg.LinAlgError:
        return density.typical_point() + rng.standard_normal((count, density.dim))


def _dips(density: Density, start: Array, ends: Array) -> tuple[Array, Array]:
    """Along each straight path: how far the density rises again after falling, and the top of that rise."""
    points = start + PATH * (ends - start)
    heights = np.nan_to_num(density(points.reshape(-1, len(start))), nan=-1e300, neginf=-1e300).reshape(
        points.shape[:2]
    )
    fallen = heights < np.maximum.accumulate(heights) - 0.5
    rises = heights - np.minimum.accumulate(np.where(fallen, heights, np.inf))
    return rises.max(axis=0), points[rises.argmax(axis=0), np.arange(len(ends))]


def _starts(density: Density, q: Family, rng: np.random.Generator) -> list[Array]:
    reach = np.maximum(30 * q.sd, 3 + 3 * np.abs(q.mean))  # a vague prior's draws are absurdly far

    def nearby(count: int) -> Array:
        return np.vstack([np.clip(prior_draws(density, count, rng), q.mean - reach, q.mean + reach), -q.mean])

    # A line that climbs again has found something. Lines cost little, and find most of what there is.
    affordable = LINE_WORK // (len(PATH) * density.work)
    smallest_first = np.concatenate(sorted((np.arange(s.start, s.stop) for s in density.spans.values()), key=len))
    axes = np.zeros((min(density.dim, affordable // 2, 32), density.dim))
    axes[np.arange(len(axes)), smallest_first[: len(axes)]] = 1
    found = []
    if len(axes):
        rises, tops = _dips(
            density,
            q.mean,
            np.vstack([nearby(30 if density.dim <= 2 else 2), q.mean + axes * reach, q.mean - axes * reach]),
        )
        found = list(tops[np.argsort(-rises)[: min(4, np.sum(rises > 0.5))]])
    if density.dim > 2 and _may_fold(density):
        found += list(nearby(6 if density.work < 2**14 else 2))
    return found


def _may_fold(density: Density) -> bool:
    """Whether different latents can give the same likelihood: through a mixture, or a map that is not monotone."""
    observed = [seen.distribution for seen in density.model.observations if isinstance(seen, Data)]
    given = [*(op.distribution for op in density.model.latents), *observed]
    if len(observed) < len(density.model.observations) or any(isinstance(d, Mixture | StudentT) for d in observed):
        return True
    for op in in_order(parameter for distribution in given for parameter in distribution.parameters):
        signed = [arg for arg in op.args if not isinstance(arg, Constant) and not _is_positive(arg)]
        function = getattr(op, "function", None)
        if function == "multiply" or getattr(function, "func", None) is matmul:
            if len(signed) > 1:
                return True
        elif signed and (
            isinstance(function, UserFunction) or (isinstance(op, Elementwise) and function not in MONOTONE)
        ):
            return True
    return False


def _is_positive(op: Op) -> bool:
    while isinstance(op, Gather):
        op = op.args[0]
    if isinstance(op, Random):
        return isinstance(op.distribution.values_lie_in, Positive | Unit | Covariance)
    return isinstance(op, Elementwise) and (
        op.function in ("exp", "expit") or (op.function == "multiply" and all(map(_is_positive, op.args)))
    )


@quietly
def other_modes(density: Density, q: Family, rng: np.random.Generator) -> list[Family]:
    """Rough mean-field fits, each cut off from q and from the others by a valley."""
    found: list[Family] = []

    def height(member: Family) -> float:
        return float(elbo.Bound.on_fixed_draws(density, member, np.random.default_rng(0), most=64)(member))

    for start in _starts(density, q, rng):
        try:
            rough = elbo.rough_fit(density, rng, start)
        except Error:
            clock.check()
            continue
        is_new = (_dips(density, rough.mean, np.array([known.mean for known in (q, *found)]))[0] > 0.5).all()
        if is_new and height(rough) > height(q) - NEGLIGIBLE:
            found.append(rough)
    return found
