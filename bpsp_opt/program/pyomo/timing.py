"""Periods in a Pyomo model: from an ordered Set, or from a list of the components that have a time axis."""

from collections.abc import Iterator
from numbers import Real
from typing import Any

import numpy as np
import pyomo.environ as pyo

from bpsp_opt.errors import ModelError, listing
from bpsp_opt.program.timing import INFERRED, TIMELESS, Spread, Timing, axis_listed


def read(time: Any, model: Any, variables: list[Any], entries: list[Any], width: int) -> Timing:
    """`variables` are the first of the form's `width` columns, and `entries` its uncertain values."""
    owners = list({id(each): each for entry in (*entries, *variables) for each, _ in _lineage(entry)}.values())
    if isinstance(time, list | tuple) and not _are_labels(time):
        axes = _listed(time)
        uncertain = (owner for owner in owners if id(owner) in axes and owner.ctype is not pyo.Var)
        labels = next((members(owner, axes[id(owner)]) for owner in uncertain), [])
    else:
        labels, axes = _periods(time), _by_set(time, owners)
    periods = {id(owner): _placed(owner, axes[id(owner)], labels) for owner in owners if id(owner) in axes and labels}

    def period(entry: Any) -> int:
        timed = ((id(owner), key) for owner, key in _lineage(entry) if id(owner) in periods)
        return next((periods[owner][key[axes[owner]]] for owner, key in timed), TIMELESS)

    columns = np.array([*map(period, variables), *[INFERRED] * (width - len(variables))])
    given = np.array([period(entry) for entry in entries])
    return Timing(labels, columns, given, lambda entry: entries[entry].name, _spreads(model, variables))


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
    if isinstance(time, list | tuple | range):
        return list(time)
    if getattr(time, "ctype", None) not in (pyo.Set, pyo.RangeSet) or time.is_indexed():
        raise ModelError("`time` must be an ordered Pyomo Set, or list the components whose first index is time.")
    if not time.isordered() or time.dimen != 1:
        raise ModelError(f"The Set {time.name!r} in `time` must be ordered, with one label for each period.")
    return list(time)


def _listed(time: Any) -> dict[int, int]:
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


def _by_set(time: Any, owners: list[Any]) -> dict[int, int]:
    """The time axis of each component that has one.

    Another set stands for time if it was declared within it, or if it holds every period and is not crossed with it.
    """
    periods, factors = set(time), {id(owner): _factors(owner) for owner in owners}

    def is_declared(factor: Any, place: int) -> bool:
        if factor.dimen == 1 and factor is not time and hasattr(factor, "subsets"):
            operands = [each for each in factor.subsets(expand_all_set_operators=True) if each is not factor]
            if any(is_declared(each, 0) for each in operands):
                return True
        domain = getattr(factor, "domain", None)
        parts = [] if domain is None or domain is factor else list(domain.subsets())
        return factor is time or (len(parts) == factor.dimen and is_declared(parts[place], 0))

    declared = {key: [a for a, factor in enumerate(own) if is_declared(*factor)] for key, own in factors.items()}
    crossed = {(id(each), place) for key, own in factors.items() if declared[key] for each, place in own}
    axes: dict[int, int] = {}
    for owner in owners:
        others = [a for a, (each, place) in enumerate(factors[id(owner)]) if (id(each), place) not in crossed]
        shares = {a: len(periods.intersection(members(owner, a))) / len(periods) for a in others}
        found = declared[id(owner)] or [axis for axis, share in shares.items() if share == 1]
        if len(found) > 1 or (not found and max(shares.values(), default=0) > 0.5):
            raise ModelError(
                f"It is not clear which index of {owner.name!r}, if any, is its period. Declare its set `within` the "
                "periods, or pass time=[...] with every component that has a time axis, as in [m.order, (m.stock, 1)]."
            )
        axes.update((id(owner), axis) for axis in found)
    return axes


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
