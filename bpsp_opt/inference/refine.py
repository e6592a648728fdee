"""The posterior itself: by importance weights where they are reliable, and otherwise by HMC."""

import numpy as np
from scipy.special import ndtr

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.errors import Error
from bpsp_opt.inference import importance
from bpsp_opt.inference.beliefs import Belief, IndependentParticles, Particles, Prior
from bpsp_opt.inference.curvature import block_curvatures, inverse_root
from bpsp_opt.inference.diagnostics import DIRECT, Sampling
from bpsp_opt.inference.importance import SETS
from bpsp_opt.inference.mcmc.chains import Chains
from bpsp_opt.inference.modes.survey import Survey
from bpsp_opt.inference.proposals import Component, Proposal
from bpsp_opt.inference.variational import elbo
from bpsp_opt.inference.variational.families import Family, FullRank
from bpsp_opt.model.blocks import BlockMatrix, Blocks
from bpsp_opt.model.density import Density

MAX_WEIGHTED_BLOCK = 32  # coordinates, beyond which the weights of some block among many are sure to fail
CURVE_DIMENSIONS = 6
CURVE_DRAWS = 64


def exact(density: Density, q: Family, rng: np.random.Generator) -> tuple[Belief, Sampling]:
    """Draws, and how they were made. If they cannot be trusted, that is an error."""
    if density.is_known_normal:
        return Prior(density.model), Sampling(DIRECT, 1, density.dim)
    survey = Survey.of(density, q, rng)
    # With one mode, q is a ready proposal in the coordinates that it was fitted in.
    is_q = survey.by_block is None and survey.is_q_alone
    target = density if is_q else survey.density
    proposal = _proposal(target, survey, [q] if is_q else survey.fits, rng)
    if proposal is not None and (weighted := importance.sample(target, proposal, rng)) is not None:
        sampling = Sampling("importance sampling", survey.most_modes, proposal.blocks.count, khat=weighted.khat)
        sets = np.arange(len(weighted.z)) * SETS // len(weighted.z)
        if proposal.blocks.count > 1:
            return _independent_particles(target, weighted.z, weighted.weights, sets), sampling
        order = _neighbourly_order(weighted.z)
        order = order[weighted.weights[order, 0] > 0]
        return Particles(target.constrain(weighted.z[order]), weighted.weights[order, 0], sets[order]), sampling

    run = Chains(density, survey, rng).run()
    iterations, chains, _ = run.draws.shape
    z = run.draws.swapaxes(0, 1).reshape(-1, density.dim)
    order = _neighbourly_order(density.converted(z, run.density))
    particles = Particles(run.density.constrain(z[order]), np.ones(len(z)), order // iterations % SETS)
    by_chain = np.argsort(order).reshape(chains, iterations)
    return particles, Sampling(
        "HMC", survey.most_modes, density.blocks.count, np.nan, run.moves, run.divergences, by_chain
    )


def _proposal(density: Density, survey: Survey, fits: list[Family], rng: np.random.Generator) -> Proposal | None:
    """None where importance sampling could not cover all modes, or has no hope."""
    blocks, modes, q = density.blocks, survey.by_block, fits[0]
    if survey.by_coordinate or (modes is not None and (blocks.shared.size or modes.is_crowded.any())):
        return None
    if blocks.count > 1 and not blocks.shared.size:
        if blocks.largest > MAX_WEIGHTED_BLOCK:
            return None
        return modes.proposal() if modes else Proposal(blocks, [_by_block(density, q)])
    if not elbo.affords_full_rank(density):
        return None
    if modes is not None:
        return modes.proposal()
    whole, full = Blocks.whole(density.dim), [_full_rank(density, fit, rng) for fit in fits]
    return Proposal(whole, [Component(x.mean, BlockMatrix(whole.groups, [x.factor[None]]), np.zeros(1)) for x in full])


def _by_block(density: Density, q: Family) -> Component:
    """Each block's part of q, with the correlations that a mean-field q lacks."""
    blocks, stacks = density.blocks, []
    if isinstance(q, FullRank):
        for group in blocks.groups:
            axes, widths, _ = np.linalg.svd(q.factor[group], full_matrices=False)
            stacks.append((axes * widths[:, None]) @ axes.swapaxes(1, 2))
    else:
        for group, curvature in zip(blocks.groups, block_curvatures(density, blocks, q.mean, q.sd)):
            stacks.append(q.sd[group][..., None] * (inverse_root(curvature) if group.shape[1] > 1 else 1))
    return Component(q.mean, BlockMatrix(blocks.groups, stacks), np.zeros(blocks.count))


def _full_rank(density: Density, q: Family, rng: np.random.Generator) -> FullRank:
    if isinstance(q, FullRank):
        return q
    start = FullRank(q.mean, np.diag(q.sd))
    try:
        return start.at(elbo.maximise(density, start, rng).q.parameters)
    except Error:
        clock.check()
        return start


def _independent_particles(density: Density, z: Floats, weights: Floats, sets: Ints) -> IndependentParticles:
    """Each block's draws are put in the order of its own main axis."""
    blocks = density.blocks
    order = np.argsort(np.ascontiguousarray(_main_scores(z, blocks).T), axis=1).T
    values = density.constrain(np.take_along_axis(z, blocks.spread(order), axis=0))
    weights = np.take_along_axis(weights, order, axis=0)
    return IndependentParticles(values, weights, sets[order], density.structure.blocks_by_entry(blocks))


def _standardised(z: Floats) -> Floats:
    return (z - z.mean(axis=0)) / (z.std(axis=0) + 1e-300)


def _main_scores(z: Floats, blocks: Blocks) -> Floats:
    """Draws x blocks: the first principal component, by power iteration."""
    if blocks.largest == 1:
        return blocks.total(z)
    standard, axis = _standardised(z), 1 + blocks.places / blocks.largest
    for _ in range(8):
        if blocks.count == 1:
            axis = (standard @ axis) @ standard
        else:
            axis = np.sum(standard[:CURVE_DRAWS] * blocks.spread(blocks.total(standard[:CURVE_DRAWS] * axis)), axis=0)
        axis /= blocks.spread(np.sqrt(blocks.total(axis[None] ** 2)[0])) + 1e-300
    return blocks.total(standard * axis)


def _neighbourly_order(z: Floats) -> Ints:
    """An order in which a stratified choice of draws is stratified in space.

    That is a Z-order curve through the principal axes or, with many of them, the line along the main one.
    """
    dim = z.shape[1]
    if not 1 < dim <= CURVE_DIMENSIONS:
        return np.argsort(_main_scores(z, Blocks.whole(dim))[:, 0])
    standard = _standardised(z)
    scores = standard @ np.linalg.eigh(standard.T @ standard)[1]
    cells = (ndtr(scores / (scores.std(axis=0) + 1e-300)) * 255.99).astype(np.uint8)
    bits = np.unpackbits(cells[:, None, ::-1], axis=1).reshape(len(z), -1)
    return np.argsort(bits @ (1 << np.arange(8 * dim)[::-1]))
