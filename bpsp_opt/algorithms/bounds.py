"""A bound for a search that was cut short before it had one."""

import numpy as np

from bpsp_opt.algorithms.contract import SampledProgram
from bpsp_opt.program.samples import Sample
from bpsp_opt.recourse.hindsight import Hindsight


def quick_bound(sampled: SampledProgram, hindsight: Hindsight) -> float:
    """The relaxation's value for the mean scenario where that is a bound, and else with hindsight in each."""
    form, [average] = sampled.program.form, sampled.averages
    if form.nonlinear:
        return np.nan
    coefficients = (form.cost, form.matrix.value, form.quadratic.value)
    if any(entries.slopes.nnz for entries in coefficients):
        losses = hindsight.losses(average.sample)
        return sampled.value([losses]) if np.isfinite(losses).all() else -np.inf
    # The loss is then convex in the features, so Jensen's inequality holds. No risk measure is below the mean.
    mean = Sample((average.sample.features @ average.weights)[:, None])
    loss = float(hindsight.losses(mean)[0])
    return loss if np.isfinite(loss) else -np.inf
