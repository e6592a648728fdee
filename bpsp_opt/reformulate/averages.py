"""Weighted averages over a sample as one extensive form, with any rows that need hold only on average."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import sparse

from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.samples import Average, Coupling
from bpsp_opt.program.structure import Structure
from bpsp_opt.program.tiling import Tiling


def extensive_forms(
    structure: Structure, averages: Sequence[Average], coupling: Coupling | None = None
) -> tuple[Tiling, list[Instance]]:
    """One instance for each average, all on the same rows. The samples follow each other in the tiling."""
    everything = [*averages, coupling.average] if coupling else averages
    samples = list(dict.fromkeys(average.sample for average in everything))
    features = samples[0].features if len(samples) == 1 else np.hstack([own.features for own in samples])
    tiling = Tiling.of_blocks(structure, features)

    def padded(average: Average) -> Floats:
        return np.concatenate([average.weights if own is average.sample else np.zeros(len(own)) for own in samples])

    if coupling is not None:
        tiling.instance = _with_means(tiling, coupling.rows, padded(coupling.average))
    return tiling, [_plus(tiling.weighted(padded(average)), average.constant) for average in averages]


def first_stages(structure: Structure, averages: Sequence[Average]) -> list[Instance]:
    """The part that all scenarios share, with each average's own costs and constant."""
    shared = structure.first_stage()
    no_rows, no_columns = (np.zeros(size, dtype=bool) for size in shared.shape)
    return [
        _plus(Tiling(shared, no_rows, no_columns, average.sample.features).weighted(average.weights), average.constant)
        for average in averages
    ]


def _plus(instance: Instance, constant: float) -> Instance:
    return replace(instance, offset=instance.offset + constant)


def _with_means(tiling: Tiling, rows: Ints, weights: Floats) -> Instance:
    """With the copies of those rows emptied, and their sums added at the end. Other rows keep their places."""
    instance, count = tiling.instance, len(weights)
    copies = tiling.rows.of(rows).ravel()
    # The weights average 1, since solvers drop tiny coefficients.
    entries = np.tile(weights * count, len(rows)), (np.repeat(np.arange(len(rows)), count), copies)
    sums = sparse.csr_array(entries, (len(rows), len(instance.rhs)))
    is_kept = np.ones(len(instance.rhs))
    is_kept[copies] = 0
    emptied = sparse.csr_array(sparse.diags_array(is_kept) @ instance.matrix)
    emptied.eliminate_zeros()
    slack_rhs = np.where(is_kept, instance.rhs, -instance.sense)
    rest = replace(instance, matrix=emptied, rhs=slack_rhs, is_coupled=True)
    return rest.with_rows(sums @ instance.matrix, tiling.form.sense[rows], sums @ instance.rhs)
