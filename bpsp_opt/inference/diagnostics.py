"""How a refined posterior was made, and how good its draws are."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints, power_of_two, quietly
from bpsp_opt.inference.beliefs import Belief, IndependentParticles, Particles
from bpsp_opt.inference.importance import effective_size
from bpsp_opt.model.model import Model
from bpsp_opt.sampling import EDGE, generator
from bpsp_opt.tables import entry_names

DIRECT = "direct draws"
CHAINS = 4
MOST_DRAWS = 1000  # in each chain, where draws are independent
MOST_VALUES = 1 << 25


@dataclass(frozen=True)
class Sampling:
    """The record of one `refine`."""

    method: str
    modes: int  # the most in any block
    blocks: int
    khat: float = np.nan  # of the importance weights, unless they are evidently bounded
    moves: int = 0
    divergences: int = 0
    by_chain: Ints | None = None  # chains x iterations: the places of HMC's draws among the particles

    def rows(self) -> list[tuple[str, str]]:
        rows = [("Blocks", f"{self.blocks:,}"), ("Modes", f"{self.modes}" + " at most in a block" * (self.blocks > 1))]
        if self.by_chain is None:
            why = "the draws are direct" if self.method == DIRECT else "the weights are bounded"
            khat = f"not needed: {why}" if np.isnan(self.khat) else f"{self.khat:.2f}"
            return [*rows, ("Weights' k-hat", khat), ("Divergences", "none: no chains were run")]
        return [
            *rows,
            ("Chains", "{:,} of {:,} draws".format(*self.by_chain.shape)),
            ("Divergences", f"{self.divergences:,} of {self.moves:,} moves"),
        ]


def chains(model: Model, belief: Belief, sampling: Sampling | None) -> dict[str, Floats]:
    """Each latent's equally weighted draws, as `CHAINS` x draws x its shape. No two chains share any error.

    HMC's many short chains are put end to end. Weighted draws are resampled, to no more than they are worth.
    """
    if isinstance(belief, Particles) and sampling is not None and sampling.by_chain is not None:
        return {name: x[sampling.by_chain.reshape(CHAINS, -1)] for name, x in belief.values.items()}
    size = max(1, sum(op.size for op in model.latents))
    count, rng = min(MOST_DRAWS, power_of_two(MOST_VALUES / CHAINS / size, 16, 1 << 20)), generator(0, 4)
    if isinstance(belief, Particles) and belief.sets is None and len(belief.weights) >= CHAINS:
        count = len(belief.weights) // CHAINS  # draws from elsewhere, in the order given
        return {name: x[: CHAINS * count].reshape(CHAINS, count, *x.shape[1:]) for name, x in belief.values.items()}
    if isinstance(belief, Particles) and belief.sets is not None:
        count = min(count, int(effective_size(belief.weights).min()) // CHAINS)
    parts = []
    for part in belief.independent(CHAINS):
        strata = rng.permuted(np.tile(np.arange(count)[:, None], belief.width), axis=0)
        parts.append(part.latents(np.clip((strata + rng.random(strata.shape)) / count, EDGE, 1 - EDGE)))
    return {name: np.array([part[name] for part in parts]) for name in parts[0]}


@quietly
def diagnostic_table(model: Model, belief: Belief, sampling: Sampling | None) -> pd.DataFrame:
    """NaN where the posterior is an approximation. Direct draws have no error but that of their own number."""
    names = [entry for op in model.latents for entry in entry_names(op.name, op.shape, model[op.name].labels)]
    result = pd.DataFrame(np.nan, names, ["r_hat", "ess"])
    if sampling is not None and sampling.method == DIRECT:
        return result.assign(r_hat=1.0, ess=np.inf)
    if not isinstance(belief, Particles) or len(belief.weights) < 4 * CHAINS:
        return result
    from arviz_stats.base import array_stats  # a second to import

    drawn = chains(model, belief, sampling)
    draws = np.concatenate([drawn[op.name].reshape(CHAINS, -1, op.size) for op in model.latents], axis=2)
    result["r_hat"] = array_stats.rhat(draws, chain_axis=0, draw_axis=1)
    if sampling is None or sampling.by_chain is not None:
        result["ess"] = array_stats.ess(draws, chain_axis=0, draw_axis=1)
    elif isinstance(belief, IndependentParticles):
        blocks = np.concatenate([belief.block_of[op.name].ravel() for op in model.latents])
        result["ess"] = effective_size(belief.weights)[blocks]
    else:
        result["ess"] = effective_size(belief.weights)
    return result
