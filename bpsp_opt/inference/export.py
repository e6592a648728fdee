"""A posterior as ArviZ's groups: draws with their labels, the data, and the pointwise log likelihood."""

from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, chunks, quietly
from bpsp_opt.errors import ModelError
from bpsp_opt.model.graph import Op, in_order, run
from bpsp_opt.model.model import Model
from bpsp_opt.model.observations import Data
from bpsp_opt.scenarios import check_size
from bpsp_opt.tables import Labels

MOST_VALUES = 1 << 26  # in all groups: longer chains are thinned
FEWEST_DRAWS = 25  # in a chain
SAMPLE = ("chain", "draw")


def _axes(name: str, labels: Labels, shape: tuple[int, ...], taken: dict[str, Any]) -> dict[str, Any]:
    """Each axis's name and coordinates. An index keeps its own name, unless something else has it."""
    axes: dict[str, Any] = {}
    for i, (index, length) in enumerate(zip(labels, shape)):
        if index is None:
            axes[f"{name}_dim_{i}"] = np.arange(length)
            continue
        own = index.name if isinstance(index.name, str) and index.name not in axes else None
        if isinstance(index, pd.MultiIndex):
            index = pd.Index([",".join(map(str, key)) for key in index])
        is_free = own is not None and index.equals(taken.setdefault(own, index))
        axes[own if own and is_free else f"{name}_axis_{i}"] = index.to_numpy()
    return axes


@quietly
def _evaluated(model: Model, latents: dict[str, Floats], data: list[Data], width: int) -> dict[str, Floats]:
    """By name and draw: each latent and derived latent, and each observed cell's log likelihood."""
    named = {name: node.op for name, node in model.named.items() if not node.op.is_outcome}
    targets: list[Op] = [*named.values(), *(op for seen in data for op in seen.distribution.parameters)]
    order, count = in_order(targets), len(next(iter(latents.values())))
    result: dict[str, list[Floats]] = {}
    for rows in chunks(count, width):
        values = run(order, lambda op, _, rows=rows: latents[op.name][rows])  # type: ignore[misc]
        draws = rows.stop - rows.start
        for name, op in named.items():
            result.setdefault(name, []).append(np.broadcast_to(values[op], (draws, *op.shape)))
        for seen in data:
            parameters = [values[op] for op in seen.distribution.parameters]
            result.setdefault(seen.name, []).append(seen.by_cell(parameters, draws))
    return {name: np.concatenate(parts) for name, parts in result.items()}


def to_arviz(model: Model, chains: dict[str, Floats]) -> Any:
    try:
        import xarray as xr
    except ImportError:
        raise ModelError("to_arviz needs ArviZ. Install it with `pip install arviz`.") from None

    data = [seen for seen in model.observations if isinstance(seen, Data) and not np.isnan(seen.values).all()]
    named = {name: node for name, node in model.named.items() if not node.op.is_outcome}
    width = sum(node.size for node in named.values()) + sum(seen.values.size for seen in data)
    count, length = next(iter(chains.values())).shape[:2]
    thinning = max(1, min(-(-count * length * width // MOST_VALUES), length // FEWEST_DRAWS))
    sample = {"chain": np.arange(count), "draw": np.arange(len(range(0, length, thinning)))}
    check_size(count * len(sample["draw"]), width)
    values = _evaluated(model, {name: np.concatenate(x[:, ::thinning]) for name, x in chains.items()}, data, width)
    taken: dict[str, Any] = dict.fromkeys([*SAMPLE, *model.named, *(seen.name for seen in data)])

    def labelled(array: Floats, axes: dict[str, Any]) -> Any:
        return xr.DataArray(array.reshape([len(x) for x in axes.values()]), axes, list(axes))

    groups: dict[str, dict[str, Any]] = {"posterior": {}, "log_likelihood": {}, "observed_data": {}}
    for name, node in named.items():
        groups["posterior"][name] = labelled(
            values[name], sample | _axes(name, model.implied_labels(name), node.shape, taken)
        )
    for seen in data:
        axes = _axes(seen.name, seen.labels, seen.values.shape, taken)
        groups["observed_data"][seen.name] = labelled(seen.values, axes)
        rows = dict(list(axes.items())[: seen.values.ndim - seen.distribution.event_ndim])
        present = ~np.isnan(seen.values).reshape(values[seen.name][0].size, -1).all(axis=1)
        pointwise = values[seen.name].reshape(-1, present.size)
        if not present.all() or not rows:  # a gap is no observation, and must not count as one
            pointwise, rows = pointwise[:, present], {f"{seen.name}_cell": np.flatnonzero(present)}
        groups["log_likelihood"][seen.name] = labelled(pointwise, sample | rows)
    datasets: dict[str, Any] = {name: xr.Dataset(group) for name, group in groups.items() if group}
    return xr.DataTree.from_dict(datasets)
