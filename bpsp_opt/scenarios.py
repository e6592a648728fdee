"""`Scenarios`: the one value in which the statistical and the decision half meet."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import quantiles
from bpsp_opt.arrays import MAX_SCENARIOS, MAX_VALUES, Array
from bpsp_opt.errors import DataError, listing, whole_number
from bpsp_opt.sampling import generator
from bpsp_opt.tables import (
    Labels,
    as_pandas,
    check_label_counts,
    entry_names,
    labels_of,
    refuse_cells,
    reordering,
    to_floats,
    to_labels,
)


def check_size(count: int, width: int) -> None:
    """Refuse a set of scenarios that is too large, before it is allocated."""
    if count > MAX_SCENARIOS or count * width > MAX_VALUES:
        raise DataError(
            f"{count:,} scenarios of {width:,} values each are past the limit of {MAX_SCENARIOS:,} "
            f"scenarios and {MAX_VALUES:,} values in all. Use fewer scenarios."
        )


class Scenarios:
    """A fixed set of possible futures, each with a probability and a value for every named quantity.

    `scenarios[name]` gives that name's array, and `len(scenarios)` the number of scenarios.

    Parameters
    ----------
    values
        A dict from names to arrays with scenarios on axis 0, or to DataFrames whose columns are labels.
    weights
        One for each scenario. They are scaled to add up to 1, and by default they are equal.
    labels
        A dict from names to a sequence of labels, or to a tuple with one sequence for each axis after the first.
    groups
        For each scenario, the draw of the latents that it came from.

    Attributes
    ----------
    weights : ndarray
        The probability of each scenario.
    labels : dict
        For each name, a tuple with an Index or None for each axis after the first.

    Examples
    --------
    >>> scenarios = bp.Scenarios({"demand": pd.DataFrame({"tea": [4, 8], "milk": [10, 20]})}, weights=[3, 1])
    >>> scenarios.weights @ scenarios["demand"]
    array([ 5. , 12.5])
    """

    outcomes: frozenset[str] = frozenset()  # the names known to be drawn afresh, given the latents
    assigned: frozenset[str] = frozenset()
    is_rough = False  # a stand-in for a distribution, on which a long proof of optimality would be wasted

    def __init__(
        self,
        values: Mapping[str, Any],
        weights: Any = None,
        labels: Mapping[str, Any] | None = None,
        groups: Any = None,
    ) -> None:
        if isinstance(values, pd.DataFrame) or not isinstance(values, Mapping) or not values:
            raise DataError("Scenarios takes a dict from names to arrays, such as {'demand': table}.")
        if labels is not None and (not isinstance(labels, Mapping) or set(labels) - set(values)):
            raise DataError(f"`labels` must be a dict whose keys are among the names {listing(values)}.")
        values = {name: as_pandas(data) for name, data in values.items()}
        tables = [item for item in (*values.values(), weights, groups) if _has_rows(item)]
        rows = tables[0].index if tables else None
        self._values: dict[str, Array] = {}
        self.labels: dict[str, Labels] = {}
        for name, data in values.items():
            self._add(name, _in_row_order(data, rows), (labels or {}).get(name))
        counts = {name: len(array) for name, array in self._values.items()}
        if len(set(counts.values())) > 1:
            raise DataError(f"The values differ in their number of scenarios (axis 0): {counts}.")
        self.weights = _normalised(_in_row_order(weights, rows), len(self))
        self.groups = None if groups is None else np.array(_in_row_order(groups, rows))
        if self.groups is not None and self.groups.shape != (len(self),):
            raise DataError(f"`groups` needs one entry for each of the {len(self)} scenarios.")
        if not all(np.isfinite([array.min(), array.max()]).all() for array in self._values.values()):
            self._drop_empty_rows(rows)
        for array in self._values.values():
            array.flags.writeable = False

    def _add(self, name: str, data: Any, labels: Any) -> None:
        owner = f"Scenarios' {name!r}"
        if getattr(data, "shape", None):
            check_size(len(data), data.size // max(1, len(data)))
        array = to_floats(data, owner, "F")  # as solvers read it, so that they need no copy
        if array.ndim == 0 or array.size == 0:
            raise DataError(f"{owner} holds no scenarios. Give an array with scenarios on axis 0.")
        columns = data.columns if isinstance(data, pd.DataFrame) else None
        carried = labels_of(data)[1:]
        axes = to_labels((carried or None) if labels is None else labels, array.ndim - 1, owner)
        check_label_counts(axes, array.shape[1:], owner)
        if columns is not None and (order := reordering(columns, axes[0])) is not None:
            array = array[:, order]
        self._values[name], self.labels[name] = array, axes

    def _drop_empty_rows(self, rows: Any) -> None:
        """A row that is blank in every table is no scenario. Any other gap is an error."""
        gaps = [np.isnan(array).all(axis=tuple(range(1, array.ndim))) for array in self._values.values()]
        blank = np.all(gaps, axis=0) & (rows is not None)
        blank &= self.weights[~blank].sum() > 0
        for name, array in self._values.items():
            wrong = ~np.isfinite(array)
            wrong[blank] = False
            why = "a scenario needs finite values. Fill or drop that row."
            refuse_cells(wrong, array, f"Scenarios' {name!r}", why, (rows, *self.labels[name]))
            self._values[name] = array[~blank] if blank.any() else array
        self.weights = self.weights[~blank] / self.weights[~blank].sum()
        self.groups = None if self.groups is None else self.groups[~blank]

    @classmethod
    def from_xarray(cls, dataset: Any) -> Scenarios:
        """Scenarios from the predictive draws of PyMC, NumPyro or Stan.

        Parameters
        ----------
        dataset
            An xarray Dataset with the dimensions "chain" and "draw", such as `inference_data["posterior_predictive"]`.

        Returns
        -------
        Scenarios
            There is one for each draw of each chain. The other coordinates become labels.

        Examples
        --------
        >>> import xarray as xr
        >>> draws = xr.Dataset({"demand": (("chain", "draw"), [[4, 6, 5], [7, 5, 3]])})
        >>> len(bp.Scenarios.from_xarray(draws))
        6
        """
        if hasattr(dataset, "dims") and not hasattr(dataset, "data_vars") and dataset.name is not None:
            dataset = dataset.to_dataset()
        if not len(getattr(dataset, "data_vars", ())):
            raise DataError("from_xarray takes one group of draws, such as idata['posterior_predictive'].")
        stacked = {str(name): stack_draws(array) for name, array in dataset.data_vars.items()}
        return cls(
            {name: values for name, (values, _) in stacked.items()},
            labels={name: labels for name, (_, labels) in stacked.items() if any(x is not None for x in labels)},
        )

    @classmethod
    def from_quantiles(cls, name: str, table: Any, n: int = 1024, history: Any = None, seed: int = 0) -> Scenarios:
        """Scenarios from another forecaster's quantiles.

        Parameters
        ----------
        name : str
            The name of the uncertain value, such as "demand".
        table : DataFrame or Series
            Quantile levels x series, with levels between 0 and 1 in the index. Quantiles that cross are sorted.
        n : int
            The number of scenarios.
        history : DataFrame, optional
            Periods x series. The series then have the rank correlations that they had there. Otherwise they are
            independent, and a total varies too little if they really move together.
        seed : int

        Returns
        -------
        Scenarios
            Between levels, quantiles are linear in the normal score, and the outermost slopes run on. A series
            with no negative quantile has no negative scenario.

        Examples
        --------
        >>> table = pd.DataFrame({"tea": [3, 5, 9], "milk": [10, 14, 20]}, index=[0.1, 0.5, 0.9])
        >>> scenarios = bp.Scenarios.from_quantiles("demand", table)
        """
        levels, values, series = quantiles.read(table)
        check_size(whole_number("n", n), values.shape[1])
        points = quantiles.points(n, values.shape[1], series, history, generator(seed))
        drawn = quantiles.interpolated(levels, values, points)
        return cls({name: drawn[:, 0]}) if series is None else cls({name: drawn}, labels={name: series})

    def __getitem__(self, name: str) -> Array:
        if not isinstance(name, str) or name not in self._values:
            raise DataError(f"The scenarios have no {name!r}. They have {listing(self._values, 20)}.")
        return self._values[name]

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(next(iter(self._values.values())))

    def keys(self) -> list[str]:
        """The names of the quantities.

        Returns
        -------
        list of str

        Examples
        --------
        >>> bp.Scenarios({"demand": [4, 8], "price": [3, 2]}).keys()
        ['demand', 'price']
        """
        return list(self._values)

    def assign(self, **changes: Any) -> Scenarios:
        """Ask what would happen if some quantities had other values.

        Scenarios have no model behind them, so nothing else is recomputed. `Posterior.assign` does recompute.

        Parameters
        ----------
        **changes
            Each name takes an array, or a function that computes one from the scenarios.

        Returns
        -------
        Scenarios
            A new set, with the same weights and labels.

        Examples
        --------
        >>> bp.Scenarios({"demand": [4, 8]}).assign(demand=lambda old: 1.5 * old["demand"])["demand"]
        array([ 6., 12.])
        """
        current = self
        for name, change in changes.items():
            new = as_pandas(change(current) if callable(change) else change)
            labels = dict(current.labels)
            old = labels.pop(name, None)
            if isinstance(new, pd.Series) and old and old[0] is not None:
                new = _by_label(new, old[0], f"The assigned {name!r}")
            if not isinstance(new, pd.DataFrame):
                new = to_floats(new, f"The assigned {name!r}")
                shape = current[name].shape if name in current else (len(self), *new.shape[1:])
                try:
                    new = np.broadcast_to(new, shape)
                except ValueError:
                    raise DataError(f"The assigned {name!r} has shape {new.shape}, not {shape}.") from None
                labels[name] = old if old is not None else _shared_labels(current, shape)
            elif old and old[0] is not None:
                order = _by_label(pd.Series(range(new.shape[1]), new.columns), old[0], f"The assigned {name!r}")
                new, labels[name] = new.iloc[:, order[0].astype(int)].set_axis(old[0], axis=1), old
            known = {key: axes for key, axes in labels.items() if axes and any(x is not None for x in axes)}
            current = Scenarios({**current._values, name: new}, self.weights, known, self.groups)
            current.outcomes, current.assigned = self.outcomes, self.assigned.union(changes)
        return current

    def to_frame(self) -> pd.DataFrame:
        """The scenarios as a table.

        Returns
        -------
        DataFrame
            It has a row for each scenario, a column for each entry, and a column for the weight.

        Examples
        --------
        >>> bp.Scenarios({"demand": [4, 8]}).to_frame()
                  demand  weight
        scenario
        0            4.0     0.5
        1            8.0     0.5
        """
        names = [entry for n in self for entry in entry_names(n, self[n].shape[1:], self.labels[n])]
        table = np.column_stack([*(self[name].reshape(len(self), -1) for name in self), self.weights])
        weight = "scenario weight" if "weight" in names else "weight"
        return pd.DataFrame(table, columns=[*names, weight]).rename_axis("scenario")

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name}{list(self[name].shape[1:]) or ''}" for name in self)
        return f"Scenarios({len(self):,} of {shapes})"


def stack_draws(array: Any) -> tuple[Array, Labels]:
    """An xarray DataArray with chain and draw merged into axis 0, and the labels of its other axes."""
    leading = [dim for dim in ("chain", "draw", "sample") if dim in array.dims]
    if not leading:
        raise DataError(f"{array.name!r} has no 'chain', 'draw' or 'sample' dimension. Drop it or rename one.")
    array = array.transpose(*leading, ...)
    # ArviZ numbers a dimension that was given no coordinates: those are positions, not labels.
    named = [None if f"{array.name}_dim_" in str(dim) else array.indexes.get(dim) for dim in array.dims]
    return array.values.reshape(-1, *array.shape[len(leading) :]), tuple(named[len(leading) :])


def _by_label(values: pd.Series, labels: pd.Index, owner: str) -> Array:
    """One value per label, for every scenario. A Series that merely numbers its entries is read by position."""
    if not values.index.is_unique:
        repeated = values.index[values.index.duplicated()]
        raise DataError(f"{owner} repeats the label {listing(repeated)}. Give one value for each label.")
    missing = labels[~labels.isin(values.index)]
    if missing.empty:
        return to_floats(values.loc[labels], owner)[None]
    if values.index.equals(pd.RangeIndex(len(labels))):
        return to_floats(values, owner)[None]
    unknown = values.index[~values.index.isin(labels)]
    instead = f" It has {listing(unknown)}, which the scenarios do not." if len(unknown) else ""
    raise DataError(f"{owner} has no value for {listing(missing)}.{instead} Give one value for each label.")


def _shared_labels(scenarios: Scenarios, shape: tuple[int, ...]) -> Labels:
    """The labels on which all values of this shape agree, for a new value made from them."""
    peers = [scenarios.labels[name] for name in scenarios if scenarios[name].shape == shape]
    agreed = []
    for axis in range(len(shape) - 1):
        known = [labels[axis] for labels in peers if labels[axis] is not None]
        agreed.append(known[0] if known and all(known[0].equals(other) for other in known) else None)
    return tuple(agreed)


def _has_rows(data: Any) -> bool:
    return isinstance(data, pd.DataFrame | pd.Series)


def _in_row_order(data: Any, rows: Any) -> Any:
    order = reordering(data.index, rows) if _has_rows(data) else None
    return data if order is None else data.iloc[order]


def _normalised(weights: Any, count: int) -> Array:
    if weights is None:
        return np.full(count, 1 / count)
    array = to_floats(weights, "`weights`")
    if array.shape != (count,):
        raise DataError(f"`weights` has shape {array.shape}. Give one for each of the {count} scenarios.")
    refuse_cells(~np.isfinite(array) | (array < 0), array, "`weights`", "weights are finite and not negative.")
    if not array.any():
        raise DataError("`weights` are all zero. Give at least one scenario a positive weight.")
    return array / array.sum()
