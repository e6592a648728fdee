"""A stage's future cost, as cuts on the state that it leaves (Pereira and Pinto, 1991).

Cuts are arrays of blocks x classes x cuts x numbers. The numbers are a slope for each state, a weight and a constant,
and mean: weight x future cost >= slopes . state + constant. A weight of 0 rules out states with no feasible future.
"""

import numpy as np

from bpsp_opt.arrays import Floats, Ints, chunks
from bpsp_opt.periods.chain import Link
from bpsp_opt.periods.steps import Cases, Rule

HELD_VALUES = 1 << 22


def no_cost(blocks: int, classes: int, states: int) -> Floats:
    cuts = np.zeros((blocks, classes, 1, states + 2))
    cuts[..., -2] = 1
    return cuts


def cuts_at(states: Floats, rule: Rule, link: Link, whole: bool) -> Floats:
    """One cut for each of the trial `states` (blocks x trials x state), from the next stage's `rule` and `link`.

    With `whole` integers the cost is not convex. Each cut is then lowered until it lies under the cost at every trial,
    so that together they outline its convex hull, which has the same minimum.
    """
    size = link.leads_to.shape[1] * states.shape[1] * (states.shape[2] + 8)
    blocks = np.arange(len(states))
    return np.concatenate([_cuts(states, blocks[p], rule, link, whole) for p in chunks(len(states), size, HELD_VALUES)])


def _cuts(states: Floats, blocks: Ints, rule: Rule, link: Link, whole: bool) -> Floats:
    states, (_, trials, width), atoms = states[blocks], states.shape, link.leads_to.shape[1]
    cases = Cases(
        np.repeat(blocks, trials * atoms),
        np.repeat(states, atoms, axis=1).reshape(len(blocks) * trials * atoms, width),
        np.repeat(link.atoms[blocks].swapaxes(1, 2), trials, axis=0).reshape(len(blocks) * trials * atoms, -1),
        np.repeat(link.leads_to[blocks], trials, axis=0).ravel(),
    )
    moves, shape = rule.moves(cases, whole), (len(blocks), atoms, trials)
    found = np.column_stack([moves.slopes, moves.is_feasible, moves.values])
    found = found.reshape(len(blocks), trials, atoms, width + 2).swapaxes(1, 2)
    cuts = (link.chances[blocks] @ found.reshape(*shape[:2], -1)).reshape(len(blocks), -1, trials, width + 2)
    cuts[..., -2] = 1
    if not moves.is_feasible.all():
        # A state is ruled out by the atom that is furthest from having a move.
        proofs = found / np.abs(found[..., :-2]).max(axis=3, initial=1e-9, keepdims=True)
        depths = np.where(found[..., -2] == 0, proofs[..., -1], -np.inf)
        depths = np.where(link.is_possible[blocks][..., None], depths[:, None], -np.inf)
        worst = np.take_along_axis(proofs, depths.argmax(axis=2)[..., None], axis=1)
        cuts = np.where(np.isfinite(depths.max(axis=2))[..., None], worst, cuts)
    values, is_cost = cuts[..., -1].copy(), cuts[..., -2] > 0
    cuts[..., -1] -= np.einsum("bctk,btk->bct", cuts[..., :-2], states)
    if whole:
        below = np.where(is_cost, values, np.inf)[:, :, None] - cuts[..., :-2] @ states.swapaxes(1, 2)[:, None]
        cuts[..., -1] = np.where(is_cost, below.min(axis=3), cuts[..., -1])
    return cuts


def useful(cuts: Floats, states: Floats) -> Floats:
    """Only the cuts that are the highest at one of the states, and those that rule one out the most."""
    heights = cuts[..., :-2] @ states.swapaxes(1, 2)[:, None] + cuts[..., -1:]
    is_cost, is_kept = cuts[..., -2:-1] > 0, np.zeros(cuts.shape[:3], dtype=bool)
    np.put_along_axis(is_kept, np.where(is_cost, heights, -np.inf).argmax(axis=2), True, axis=2)
    if not is_cost.all():
        np.put_along_axis(is_kept, np.where(is_cost, -np.inf, heights).argmax(axis=2), True, axis=2)
    order = np.argsort(~is_kept, axis=2, kind="stable")[:, :, : is_kept.sum(axis=2).max()]
    return np.take_along_axis(cuts, order[..., None], axis=2)
