"""A risk measure written into the extensive form, by the rows that the measure itself gives."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints, Sparse
from bpsp_opt.program.form import AT_LEAST
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.samples import Measure
from bpsp_opt.program.tiling import Tiling
from bpsp_opt.reformulate.units import typical_cost
from bpsp_opt.risk.measure import group_shares


def with_risk(instance: Instance, tiling: Tiling, measure: Measure, only: Ints | None = None) -> Instance:
    """With the measure for its objective, in place of the mean loss. The measure's scenarios come first.

    With `only`, just those scenarios get rows, which gives a relaxation.
    """
    weights = measure.average.weights
    groups = np.arange(len(weights)) if measure.groups is None else measure.groups
    totals, shares = group_shares(weights, groups)
    kept = np.flatnonzero(totals > 0) if only is None else only
    means = sparse.csr_array((shares, (groups, np.arange(len(groups)))), (len(totals), tiling.features.shape[1]))
    slopes, constants = (means[kept] @ part for part in tiling.linear_losses())
    # Losses are counted from a typical one, and in a unit that suits their coefficients.
    centre = float(np.median(constants))
    unit = typical_cost(slopes.data)
    epigraph = measure.risk.epigraph(totals[kept], unit)

    def affine(on_losses: Sparse, on_columns: Sparse, own: Floats) -> tuple[Sparse, Floats]:
        matrix = sparse.hstack([on_losses @ slopes / unit, on_columns], format="csr")
        return matrix, own + on_losses @ (constants - centre) / unit

    share = epigraph.mean_share
    offset = share * instance.offset + (1 - share) * centre
    instance = replace(instance, cost=share * instance.cost, offset=offset, is_coupled=True)
    instance = instance.with_columns(len(epigraph.cost), epigraph.lower, np.inf, unit * epigraph.cost)
    matrix, constant = affine(*epigraph.rows)
    instance = instance.with_rows(matrix, AT_LEAST, -constant)
    return instance.with_cones("exp", *(affine(*part) for part in epigraph.cones)) if epigraph.cones else instance
