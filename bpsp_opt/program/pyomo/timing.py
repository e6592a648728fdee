"""Periods in a Pyomo model: from an ordered Set, or from a list of the components that have a time axis."""

from collections import defaultdict
from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyomo.environ as pyo

from bpsp_opt.arrays import Ints
from bpsp_opt.errors import ModelError, listing
from bpsp_opt.program.form import Form
from bpsp_opt.program.timing import INFERRED, TIMELESS, Spread, Timing, axis_listed, first_uses, refuse_unlisted

Axes = dict[int, int]  # the time axis of each component that has one, by its id
Options = dict[int, list[int]]  # the axes that could be, where that is in doubt


def read(time: Any, model: Any, variables: list[Any], entries: list[Any], form: Form) -> Timing:
    """`variables` are the form's first columns, and `entries` its uncertain values."""
    parts = _Parts(variables, entries, form)
    is_listed = isinstance(time, list | tuple) and not _are_labels(time)
    if is_listed:
        axes = _listed(time)
        uncertain = (owner for key, owner in parts.owners.items() if key in axes and owner.ctype is not pyo.Var)
        labels = next((members(owner, axes[id(owner)]) for owner in uncertain), [])
    else:
        labels = _periods(time)
        axes = _by_set(time, labels, parts)
    timing = Timing(labels, *parts.periods(axes, labels), lambda entry: entries[entry].name, _spreads(model, variables))
    return refuse_unlisted(timing, form) if is_listed else timing


class _Parts:
    """`owners` are the components and blocks of the variables and uncertain values, by id."""

    def __init__(self, variables: list[Any], entries: list[Any], form: Form) -> None:
        self.form, self.owners = form, {}
        # Under each owner, the places of its entries among the columns and then the values, with their keys in it.
        self.places: dict[int, list[tuple[int, tuple[Any, ...]]]] = defaultdict(list)
        self._count, self._given = len(variables), len(entries)
        for place, entry in (*enumerate(entries, form.shape[1]), *enumerate(variables)):
            for owner, key in _lineage(entry):
                self.owners[id(owner)] = owner
                self.places[id(owner)].append((place, key))

    def periods(self, axes: Axes, labels: list[Any]) -> tuple[Ints, Ints]:
        """Of the columns, and of the uncertain values. A component's own axis overrides that of its block."""
        width = self.form.shape[1]
        periods = np.full(width + self._given, TIMELESS)
        periods[self._count : width] = INFERRED
        timed = [owner for key, owner in self.owners.items() if key in axes and labels]
        for owner in sorted(timed, key=lambda owner: len(owner.name)):
            axis, own = axes[id(owner)], self.places[id(owner)]
            period = _placed(owner, axis, labels)
            periods[[place for place, _ in own]] = [period[key[axis]] for _, key in own]
        return periods[:width], periods[width:]

    def follows_time(self, owner: Any, axis: int, labels: list[Any], uses: list[float]) -> bool | None:
        """Whether entries with later labels on that axis are first used later, or None if the rows do not say."""
        first: dict[Any, float] = {}
        for place, key in self.places[id(owner)]:
            if place < len(uses) and not np.isnan(uses[place]):
                first[key[axis]] = min(uses[place], first.get(key[axis], np.inf))
        period = _placed(owner, axis, labels)
        ordered = [first[label] for label in sorted(first, key=period.__getitem__)]
        if len(period) == 1 and ordered and (own := max(period.values())):
            return ordered[0] >= own
        if len(ordered) < 2 or min(ordered) >= len(labels) - 1:
            return None
        return ordered == sorted(ordered) and ordered[0] < ordered[-1]


def _lineage(entry: Any) -> Iterator[tuple[Any, tuple[Any, ...]]]:
    """The entry's component and each block around it, with its key in each."""
    while entry.parent_block() is not None:
        yield entry.parent_component(), _key(entry.index())
        entry = entry.parent_block()


def _key(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def members(owner: Any, axis: int) -> list[Any]:
    return list(dict.fromkeys(_key(index)[axis] for index in owner.index_set()))


def _are_labels(time: Any) -> bool:
    return not any(hasattr(axis_listed(item)[0], "parent_component") for item in time)


def _periods(time: Any) -> list[Any]:
    if isinstance(time, list | tuple | range | pd.Index | np.ndarray):
        return list(time)
    if getattr(time, "ctype", None) not in (pyo.Set, pyo.RangeSet) or time.is_indexed():
        raise ModelError("`time` must be an ordered Pyomo Set, or list the components whose first index is time.")
    if not time.isordered() or time.dimen != 1:
        raise ModelError(f"The Set {time.name!r} in `time` must be ordered, with one label for each period.")
    return list(time)


def _listed(time: Any) -> Axes:
    axes = {}
    for owner, axis in map(axis_listed, time):
        if getattr(owner, "ctype", None) not in (pyo.Var, pyo.Param, pyo.Block) or not owner.is_indexed():
            raise ModelError(f"`time` lists {getattr(owner, 'name', owner)!r}, which is no indexed Var or Param.")
        if not -owner.dim() <= axis < owner.dim():
            raise ModelError(f"`time` names axis {axis} of {owner.name!r}, which has {owner.dim()} indices.")
        axes[id(owner)] = axis
    return axes


def _factors(owner: Any) -> list[tuple[Any, int]]:
    """The set behind each index of a component, and the index's place within that set's members."""
    sets = owner.index_set().subsets() if owner.is_indexed() else ()
    return [(each, place) for each in sets for place in range(each.dimen if isinstance(each.dimen, int) else 1)]


def _is_declared(time: Any, factor: Any, place: int) -> bool:
    """Whether a set is `time`, or was made from it or declared within it."""
    if factor.dimen == 1 and factor is not time and hasattr(factor, "subsets"):
        operands = [each for each in factor.subsets(expand_all_set_operators=True) if each is not factor]
        if any(_is_declared(time, each, 0) for each in operands):
            return True
    domain = getattr(factor, "domain", None)
    parts = [] if domain is None or domain is factor else list(domain.subsets())
    return factor is time or (len(parts) == factor.dimen and _is_declared(time, parts[place], 0))


def _by_set(time: Any, labels: list[Any], parts: _Parts) -> Axes:
    """Numbers may label products as well as periods. So where a set was not declared to be time, the rows decide."""
    options, axes = _options(time, labels, parts)
    while options:
        uses, count = first_uses(parts.form, *parts.periods(axes, labels)).tolist(), len(options)
        for key, own in list(options.items()):
            owner = parts.owners[key]
            if any(id(block) in axes for block, _ in _lineage(owner.parent_block())):
                del options[key]  # it has its block's period
                continue
            verdicts = {axis: parts.follows_time(owner, axis, labels, uses) for axis in own}
            found = [axis for axis in own if verdicts[axis]]
            if len(found) == 1 or all(verdict is False for verdict in verdicts.values()):
                axes.update((key, axis) for axis in found)
                del options[key]
        if len(options) == count:
            key, found = _by_labels(options, axes, labels, parts.owners)
            axes.update((key, axis) for axis in found)
            del options[key]
    return axes


def _by_labels(options: Options, axes: Axes, labels: list[Any], owners: dict[int, Any]) -> tuple[int, list[int]]:
    """Where the rows say no more: a component that its labels settle, and its time axis if it has one."""
    periods = set(labels)
    crossed = [set(members(owners[key], a)) for key in axes for a in range(owners[key].dim()) if a != axes[key]]
    for key, own in options.items():
        sets = {axis: found for axis in own if (found := set(members(owners[key], axis))) not in crossed}
        whole = [a for a in sets if sets[a] == periods] or [a for a in sets if sets[a] > periods]
        if len(whole) == 1 or not (sets or periods in crossed):
            return key, whole
    raise _unclear(owners[next(iter(options))])


def _options(time: Any, labels: list[Any], parts: _Parts) -> tuple[Options, Axes]:
    """What the sets alone say. One that is crossed with time somewhere is not time."""
    factors = {key: _factors(owner) for key, owner in parts.owners.items()}
    declared = {key: [a for a, factor in enumerate(own) if _is_declared(time, *factor)] for key, own in factors.items()}
    crossed = {(id(each), place) for key, own in factors.items() if declared[key] for each, place in own}
    options, axes, periods = {}, {}, set(labels)
    for key, owner in parts.owners.items():
        others = (a for a, (each, place) in enumerate(factors[key]) if (id(each), place) not in crossed)
        own = declared[key] or [axis for axis in others if periods.intersection(members(owner, axis))]
        if len(declared[key]) > 1:
            raise _unclear(owner)
        if declared[key] or (len(own) == 1 and not all(isinstance(label, Real) for label in labels)):
            axes[key] = own[0]
        elif own:
            options[key] = own
    return options, axes


def _unclear(owner: Any) -> ModelError:
    return ModelError(
        f"It is not clear which index of {owner.name!r}, if any, is its period. Declare its set `within` the "
        "periods, or pass time=[...] with every component that has a time axis, as in [m.order, (m.stock, 1)]."
    )


def _placed(owner: Any, axis: int, labels: list[Any]) -> dict[Any, int]:
    """The period of each label on that axis. Labels that are no periods lie before the first, or after the last."""
    places, own = {label: t for t, label in enumerate(labels)}, members(owner, axis)
    inside = [label for label in own if label in places]
    if not inside:
        raise ModelError(f"The time axis of {owner.name!r} has {listing(own)}, not the periods {listing(labels)}.")

    is_numeric = all(isinstance(label, Real) for label in (*own, *labels))
    early = [label for label in own if label < labels[0]] if is_numeric else own[: own.index(inside[0])]
    return {label: places.get(label, -1 if label in early else len(labels)) for label in own}


def _spreads(model: Any, variables: list[Any]) -> dict[str, Spread]:
    """A variable over a product of sets gets one axis for each."""
    columns, spreads = {id(var): j for j, var in enumerate(variables)}, {}
    for component in model.component_objects(pyo.Var):
        entries = list(component.values())
        shape = [len(each) for each in component.index_set().subsets()] if component.is_indexed() else []
        shape = shape if np.prod(shape) == len(entries) else [len(entries)]
        own = np.array([columns.get(id(var), -1) for var in entries], dtype=int)
        constants = np.array([var.value if var.fixed else np.nan for var in entries], dtype=float)
        spreads[component.name] = Spread(own.reshape(shape), constants.reshape(shape))
    return spreads
