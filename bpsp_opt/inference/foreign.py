"""Draws made by another library, checked against the model's latents."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bpsp_opt.arrays import Array
from bpsp_opt.errors import DataError, listing
from bpsp_opt.inference.beliefs import Particles
from bpsp_opt.model.model import Model
from bpsp_opt.model.nodes import as_node, in_label_order
from bpsp_opt.scenarios import stack_draws
from bpsp_opt.tables import labels_of, refuse_cells


def foreign_draws(model: Model, draws: Any) -> Particles:
    if hasattr(draws, "posterior"):
        draws = draws["posterior"]
    if not isinstance(draws, Mapping) and not hasattr(draws, "keys"):
        raise DataError("`draws` must be a dict of arrays, an InferenceData or a DataTree with a posterior.")
    if missing := [op.name for op in model.latents if op.name not in draws]:
        raise DataError(f"The draws lack the latents {listing(missing)}. They have {listing(draws.keys(), 20)}.")
    values = {op.name: _one_latent(model, op.name, draws[op.name]) for op in model.latents}
    counts = {name: len(array) for name, array in values.items()}
    if len(set(counts.values())) > 1:
        raise DataError(f"The latents differ in their number of draws: {counts}.")
    return Particles(values, np.ones(max(counts.values(), default=1)))


def _one_latent(model: Model, name: str, draws: Any) -> Array:
    latent, owner = model[name], f"The draws of {name!r}"
    array, labels = stack_draws(draws) if hasattr(draws, "dims") else (draws, labels_of(draws)[1:])
    table = as_node(array, owner)
    if table.ndim == latent.ndim + 2 and table.shape[2:] == latent.shape and not labels:
        table = table.reshape(-1, *latent.shape)  # chains by draws
    if table.shape[1:] != latent.shape or not table.ndim or not table.size:
        raise DataError(f"{owner} have shape {table.shape}. Give draws on axis 0, each of shape {latent.shape}.")
    table.labels = (None, *(labels or (None,) * latent.ndim))
    table = in_label_order(table, model.implied_labels(name))
    values = table.op.value  # type: ignore[attr-defined]
    support = latent.op.distribution.values_lie_in  # type: ignore[attr-defined]
    refuse_cells(~support.contains(values), values, owner, f"its prior makes it {support.description}.")
    return values
