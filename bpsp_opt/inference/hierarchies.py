"""Fitting the coordinates of `model/charts.py` to a model's hierarchies."""

import numpy as np

from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.inference.curvature import block_curvatures
from bpsp_opt.inference.preconditioner import MAX_BLOCK, MAX_ENTRIES
from bpsp_opt.inference.variational.families import Family, MeanField
from bpsp_opt.model.blocks import BlockMatrix, Blocks
from bpsp_opt.model.charts import Rotated, Standardised
from bpsp_opt.model.density import Density
from bpsp_opt.model.graph import Constant, Random, in_order
from bpsp_opt.model.supports import Support

POINTS = 4  # over which the likelihood's slope and curvature are averaged


def members(density: Density) -> list[Random]:
    """The latents whose prior has a width that is learnt."""
    return [
        op
        for op in density.model.latents
        if any(not isinstance(op.args[i], Constant) for i in op.distribution.width_parameters)
    ]


def charted(density: Density, q: Family, rng: np.random.Generator) -> tuple[Density, Family]:
    """The density in coordinates that suit q, and a likeness of q in them."""
    if not members(density):
        return density, q
    noise = rng.standard_normal((POINTS // 2, q.width))
    chart, sd = without_funnels(density, q.draw(np.vstack([noise, -noise])), q.sd), q.sd.copy()
    for op, span in density.spans.items():
        sd[span] = sd[span] if chart.supports[op] is density.supports[op] else 1.0
    return chart, MeanField(chart.converted(q.mean[None], density)[0], sd)


@quietly
def without_funnels(density: Density, draws: Floats, sd: Floats) -> Density:
    """The density in coordinates that suit the region of some draws."""
    points = draws[:POINTS]
    is_local = {op: (density.blocks.of[span] >= 0).all() for op, span in density.spans.items()}
    charts = {}
    for op in members(density):
        if is_local[op] or not any(is_local.get(parent) for parent in in_order(op.args)):  # type: ignore[call-overload]
            charts[op] = _chart(density, op, points, sd)
    return density.in_charts(charts) if charts else density


def _chart(density: Density, latent: Random, points: Floats, sd: Floats) -> Support:
    span, likelihood = density.spans[latent], density.without_prior_of(latent)
    blocks = density.structure.within(latent)
    if blocks.largest > MAX_BLOCK or np.sum(blocks.sizes**2) > MAX_ENTRIES:
        return density.supports[latent]  # so many tied members pin their scale down, and their curvature has a band
    slope = np.nan_to_num(likelihood.value_and_gradient(points)[1]).mean(axis=0)[span]
    centre = points.mean(axis=0)[span]

    own = Blocks(blocks.of[span])
    by_point = [block_curvatures(likelihood, blocks, point, sd) for point in points]
    stacks = [np.mean(each, axis=0) for each in zip(*by_point)]
    values, _ = density.evaluate(points, in_order(latent.args))
    scales = latent.distribution.location_and_scale(*latent.aligned(values[arg] for arg in latent.args))[1]
    scales = np.broadcast_to(scales, (len(points), *latent.shape)).reshape(len(points), -1)
    units, leader, precision = scales[0], np.empty(latent.size, dtype=np.intp), np.empty(latent.size)
    for group, stack in zip(own.groups, stacks):
        leader[group] = group[:, :1]
        precision[group] = np.diagonal(stack, axis1=1, axis2=2) / sd[span][group] ** 2
    if own.largest == 1 or not np.allclose(scales / units, (scales / units)[:, leader]):
        return _standardised(latent, precision, slope, centre)

    rotations = []
    for group, stack in zip(own.groups, stacks):
        ratio = (units / sd[span])[group]
        precision[group], vectors = np.linalg.eigh(stack * ratio[:, :, None] * ratio[:, None, :])
        rotations.append(vectors)
    axes, precision = BlockMatrix(own.groups, rotations), np.maximum(precision, 0)
    along_slope, along_centre = axes.T.times(np.array([slope * units, centre / units]))
    pull = along_slope + precision * along_centre
    shape = latent.shape
    return Rotated(
        latent.distribution,
        precision.reshape(shape),
        pull.reshape(shape),
        units.reshape(shape),
        axes,
        leader.reshape(shape),
    )


def _standardised(latent: Random, precision: Floats, slope: Floats, centre: Floats) -> Standardised:
    precision = np.maximum(np.nan_to_num(precision), 0)
    pull = np.where(precision > 0, slope + precision * centre, 0)
    return Standardised(latent.distribution, precision.reshape(latent.shape), pull.reshape(latent.shape))
