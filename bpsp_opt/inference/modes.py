"""The search for modes that q has missed. No diagnostic of q, or of chains started from it, can see them."""

import numpy as np

from bpsp_opt.arrays import Array, quietly
from bpsp_opt.errors import Error
from bpsp_opt.inference import elbo
from bpsp_opt.inference.families import Family
from bpsp_opt.model.density import Density
from bpsp_opt.model.graph import Op, Random, in_order, run
from bpsp_opt.sampling import uniforms

NEGLIGIBLE = 12.0  # nats below the best mode
PATH = np.linspace(0, 1, 33)[:, None, None]


@quietly
def prior_draws(density: Density, count: int, rng: np.random.Generator) -> Array:
    """On the unconstrained scale. A latent whose prior cannot be drawn gets a wide normal."""

    def realise(op: Random, values: dict[Op, Array]) -> Array:
        parameters, support = op.aligned(values[arg] for arg in op.args), op.distribution.values_lie_in
        if op.distribution.has_quantile:
            shape = (count, *op.shape)
            return np.broadcast_to(op.distribution.quantile(uniforms(count, op.size, rng).reshape(shape), *parameters), shape)
        return support.constrain(2 * rng.standard_normal((count, *density.free_shapes[op])), parameters)[0]

    try:
        values = run(in_order(density.model.latents), realise)
        return np.nan_to_num(density.unconstrain({op.name: values[op] for op in density.model.latents}))
    except np.linalg.LinAlgError:
        return density.typical_point() + rng.standard_normal((count, density.dim))


def _dips(density: Density, start: Array, ends: Array) -> tuple[Array, Array]:
    """Along each straight path: how far the density rises again after falling, and the top of that rise."""
    points = start + PATH * (ends - start)
    heights = np.nan_to_num(density(points.reshape(-1, len(start))), nan=-1e300, neginf=-1e300).reshape(points.shape[:2])
    fallen = heights < np.maximum.accumulate(heights) - 0.5
    rises = heights - np.minimum.accumulate(np.where(fallen, heights, np.inf))
    return rises.max(axis=0), points[rises.argmax(axis=0), np.arange(len(ends))]


def _starts(density: Density, q: Family, rng: np.random.Generator) -> Array:
    reach = np.maximum(30 * q.sd, 3 + 3 * np.abs(q.mean))  # a vague prior's draws are absurdly far

    def nearby(count: int) -> Array:
        return np.vstack([np.clip(prior_draws(density, count, rng), q.mean - reach, q.mean + reach), -q.mean])

    # A line that climbs again has found something. Lines along the axes cost little and find most of it.
    ends = nearby(30 if density.dim <= 2 else 2)
    if 2 < density.dim <= 2**19 / density.work:
        ends = np.vstack([ends, q.mean + np.diag(reach), q.mean - np.diag(reach)])
    rises, tops = _dips(density, q.mean, ends) if density.work < 2**15 else (np.zeros(0), np.zeros((0, q.dim)))
    found = tops[np.argsort(-rises)[: min(4, np.sum(rises > 0.5))]]
    blind = 0 if density.dim <= 2 or density.work > 2**14 else 6 if density.dim <= 50 else 2
    return np.vstack([found, nearby(blind)]) if blind else found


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
            continue
        is_new = (_dips(density, rough.mean, np.array([known.mean for known in (q, *found)]))[0] > 0.5).all()
        if is_new and height(rough) > height(q) - NEGLIGIBLE:
            found.append(rough)
    return found
