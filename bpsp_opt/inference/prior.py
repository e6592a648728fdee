"""A model's prior, as a source."""

from bpsp_opt.errors import ModelError, whole_number
from bpsp_opt.inference.beliefs import Prior
from bpsp_opt.inference.fit import fit
from bpsp_opt.inference.posterior import Posterior
from bpsp_opt.model.distributions.continuous import Flat
from bpsp_opt.model.model import Model, source_of_prior


@source_of_prior.register
def prior(model: Model, seed: int) -> Posterior:
    model, seed = model.observing([]), whole_number("seed", seed, 0)
    for op in model.latents:
        if any(isinstance(part, Flat) for part in op.distribution.with_parts()):
            raise ModelError(
                f"The prior of {op.name!r} is flat, so there is nothing to draw from. Give it a proper prior on "
                "the scale of the data."
            )
    if all(op.distribution.has_quantile for op in model.latents):
        return Posterior(model, Prior(model), "prior")
    sampled = fit(model, seed=seed).refine(seed)
    sampled.family = "prior"
    return sampled
