"""Data attached to a model: checked, aligned by label, and reduced to likelihood terms."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Array, Floats, Mask, quietly
from bpsp_opt.errors import DataError, ModelError
from bpsp_opt.model.distributions.base import Distribution
from bpsp_opt.model.graph import Constant, Op, typical_values
from bpsp_opt.model.nodes import Node, as_node, in_label_order
from bpsp_opt.model.pooling import Cells
from bpsp_opt.tables import Labels, refuse_cells


@dataclass(frozen=True)
class Observation:
    """`weight` times the sum of all entries of `terms` is this observation's part of the log joint."""

    name: str
    terms: list[Op]
    weight: float


@dataclass(frozen=True)
class Data(Observation):
    """Where a cell is `censored`, its real value lay from `values` to `upper`."""

    distribution: Distribution
    values: Floats
    censored: Mask
    upper: Floats
    labels: Labels

    def by_cell(self, parameters: list[Array], draws: int, data: Floats | None = None) -> Floats:
        """The log likelihood, unpooled: draws x rows x entries. `data` stands in for the values, uncensored."""
        distribution, values = self.distribution, self.values if data is None else data
        own, rows = (
            distribution.aligned(parameters, values.ndim),
            values.shape[: values.ndim - distribution.event_ndim],
        )
        each = distribution.log_density(values[None], *own)
        if data is None and self.censored.any():
            each = np.where(self.censored, distribution.log_between(values[None], self.upper[None], *own), each)
        missing = np.isnan(values).reshape(*rows, -1).any(axis=-1)
        return np.broadcast_to(np.where(missing, 0, each), (draws, *rows)).reshape(draws, rows[0] if rows else 1, -1)


@dataclass(frozen=True)
class Loss(Observation):
    calibrate: bool


@quietly
def observed(name: str, distribution: Distribution, data: Any, censored: Any, upper: Any, weight: float) -> Data:
    owner = f"The data of {name!r}"
    table = as_node(data, owner)
    if not isinstance(table.op, Constant):
        raise DataError(f"{owner} is a node. Give numbers: an array, a list or a pandas object.")
    if table.shape[1:] == (1,) and distribution.shape == table.shape[:1]:
        table = table[:, 0]  # a one-column table against one value per row
    if table.size == 0 and distribution.event_ndim < table.ndim:
        empty = np.empty(table.shape)
        return Data(name, [], weight, distribution, empty, empty > 0, empty, table.labels)
    if not fits(distribution.shape, table.shape):
        raise DataError(
            f"{owner} has shape {table.shape}, but its {distribution.name} has shape {distribution.shape}. "
            "Put one observation in each row, and give the distribution one entry per column, or per cell."
        )
    table = in_label_order(table, distribution.labels)
    values = table.op.value  # type: ignore[attr-defined]
    present = ~np.isnan(values)
    flags = _censoring(name, censored, table, present)
    ends = _upper_ends(name, upper, table, flags)
    flags |= ends > values
    why = "data must be finite. Write NaN for a gap; for a value below a limit, write -inf and give `upper`."
    refuse_cells(np.isinf(values) & ~(flags & (values < 0)), values, owner, why, table.labels)
    least = distribution.values_lie_in.ends[0]
    if least > -np.inf:
        values = np.where(np.isneginf(values), least, values)
    wrong, description = distribution.impossible(values, flags)
    why = f"a value of {distribution.name} is {description}. Correct it, or choose another distribution."
    refuse_cells(wrong & present & ~np.isneginf(values), values, owner, why, table.labels)
    _check_upper_ends(name, distribution, ends, flags, table.labels)
    _check_arguments(owner, distribution, table, present)

    terms = []
    if (present & ~flags).any():
        terms += distribution.likelihood(Cells(values, present & ~flags))
    if (at_least := flags & np.isinf(ends) & (values > least)).any():
        terms += distribution.censored_likelihood(Cells(values, at_least))
    if (bounded := flags & np.isfinite(ends)).any():
        terms += distribution.interval_likelihood(Cells(values, bounded), ends)
    return Data(name, terms, weight, distribution, values, flags, ends, table.labels)


def _upper_ends(name: str, upper: Any, table: Node, at_least: Mask) -> Floats:
    """The most that each value can have been: itself, where it is exact."""
    values = table.op.value  # type: ignore[attr-defined]
    if upper is None:
        return np.where(at_least, np.inf, values)
    owner = f"`upper` of {name!r}"
    given = as_node(upper, owner)
    if given.shape[1:] == (1,) and table.shape == given.shape[:1]:
        given = given[:, 0]
    if not isinstance(given.op, Constant) or not fits(given.shape, table.shape):
        raise DataError(f"{owner} has shape {given.shape}. Give numbers in the data's shape, {table.shape}.")
    ends = np.broadcast_to(in_label_order(given, table.labels).op.value, table.shape)  # type: ignore[attr-defined]
    refuse_cells(ends < values, ends, owner, "it must not be below the data. Swap the two.", table.labels)
    why = "`censored` says that this value has no upper end. Use one of the two for each cell."
    refuse_cells(at_least & (ends > values) & np.isfinite(ends), ends, owner, why, table.labels)
    return np.where(at_least, np.inf, np.where(np.isnan(ends + 0 * np.sign(values)), values, ends))


def _check_upper_ends(name: str, distribution: Distribution, ends: Floats, censored: Mask, labels: Labels) -> None:
    support, low = distribution.values_lie_in, as_node(distribution.bounds()[0]).op
    least = low.value if isinstance(low, Constant) else -np.inf
    wrong = (ends < least) if support.discrete or distribution.has_atoms else (ends <= least)
    why = f"{distribution.name} has no values below it. Correct it, or choose another distribution."
    refuse_cells(censored & wrong, ends, f"`upper` of {name!r}", why, labels)
    why = "the upper end of a count is a whole number, which is included."
    refuse_cells(censored & support.discrete & (ends != np.floor(ends)), ends, f"`upper` of {name!r}", why, labels)


def fits(inner: tuple[int, ...], outer: tuple[int, ...]) -> bool:
    return len(inner) <= len(outer) and all(a in (1, b) for a, b in zip(inner[::-1], outer[::-1]))


def _censoring(name: str, censored: Any, table: Node, present: Array) -> Array:
    if censored is None:
        return np.zeros(table.shape, dtype=bool)
    owner = f"`censored` of {name!r}"
    flags = as_node(censored, owner)
    if not isinstance(flags.op, Constant) or flags.shape not in ((), table.shape):
        raise DataError(f"{owner} has shape {flags.shape}. Give booleans in the data's shape, {table.shape}.")
    flags = in_label_order(flags, table.labels)
    for own, dates in zip(flags.labels, table.labels):
        if isinstance(own, pd.DatetimeIndex) and isinstance(dates, pd.DatetimeIndex) and not own.equals(dates):
            raise DataError(
                f"{owner} has other dates than the data. Give both the same index, or pass a plain array to match "
                "by position."
            )
    values = np.broadcast_to(flags.op.value, table.shape)  # type: ignore[attr-defined]
    wrong = present & (values != 0) & (values != 1)
    refuse_cells(wrong, values, owner, "it must be True or False wherever there is data.", table.labels)
    return present & (values == 1)


def _check_arguments(owner: str, distribution: Distribution, table: Node, present: Array) -> None:
    """A gap in a predictor is harmless only where the data has one too."""
    if distribution.event_ndim:
        return
    for value in distribution.aligned(typical_values(distribution.parameters), table.ndim):
        if np.isnan(value).any():
            gaps = np.broadcast_to(np.isnan(value), (1, *table.shape))[0] & present
            why = (
                f"an argument of its {distribution.name} is NaN there. Fill the gap in the predictor or set "
                "this value to NaN; and keep logs and roots to positive values."
            )
            refuse_cells(gaps, table.op.value, owner, why, table.labels)  # type: ignore[attr-defined]


def check_before_outcomes(what: str, ops: list[Op]) -> None:
    if any(op.is_outcome for op in ops):
        raise ModelError(f"{what} depends on a predicted value. Only later predictions may use one.")
