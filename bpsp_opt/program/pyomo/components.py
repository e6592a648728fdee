"""Which parts of a Pyomo model are decided, recourse or uncertain; and which cannot be honoured."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
import pyomo.environ as pyo
from pyomo.core.base.indexed_component_slice import IndexedComponent_slice
from pyomo.core.expr import identify_mutable_parameters, identify_variables

from bpsp_opt.errors import ModelError, listing
from bpsp_opt.program.inputs import ByLabel

HONOURED = {
    *(pyo.Var, pyo.Param, pyo.Constraint, pyo.Objective, pyo.Expression, pyo.SOSConstraint, pyo.Block),
    *(pyo.Set, pyo.RangeSet, pyo.SetOf, pyo.Suffix, pyo.BuildAction, pyo.BuildCheck, pyo.BooleanVar),
    pyo.ExternalFunction,  # harmless until it is called
}
TRANSFORMATIONS = {
    "Disjunct": "gdp.hull",
    "Disjunction": "gdp.hull",
    "LogicalConstraint": "core.logical_to_linear",
    "Complementarity": "mpec.simple_nonlinear",
    "Arc": "network.expand_arcs",
    "DerivativeVar": "dae.finite_difference",
    "Integral": "dae.finite_difference",
}
INERT = ("Port", "ContinuousSet")


def check_model(model: Any) -> None:
    if getattr(model, "ctype", None) is not pyo.Block or not hasattr(model, "component_data_objects"):
        raise ModelError(f"The program must be a Pyomo ConcreteModel, not a {type(model).__name__}.")
    if not model.is_constructed():
        raise ModelError("The program is an AbstractModel. Pass model.create_instance(data) instead.")
    for kind in model.collect_ctypes(active=True) - HONOURED:
        found = next(model.component_data_objects(kind, active=True), None)
        if found is not None and kind.__name__ not in INERT:
            transformation = TRANSFORMATIONS.get(kind.__name__)
            remedy = f"Apply TransformationFactory({transformation!r}) first" if transformation else "Remove it"
            raise ModelError(f"{found.name!r} is a {kind.__name__}, which cannot be solved as it is. {remedy}.")


def the_objective(model: Any) -> Any:
    objectives = list(model.component_data_objects(pyo.Objective, active=True))
    if len(objectives) != 1:
        names = listing(objective.name for objective in objectives) or "none"
        raise ModelError(f"The program needs exactly one active Objective. It has {names}.")
    return objectives[0]


def entries(item: Any) -> Iterator[Any]:
    if isinstance(item, list | tuple | IndexedComponent_slice):
        for part in item:
            yield from entries(part)
    elif hasattr(item, "is_indexed") and item.is_indexed():
        yield from item.values()
    else:
        yield item


def index(model: Any, component: str, keys: list[Any]) -> pd.Index:
    """Some keys of a component, with the names of its sets. A set that comes twice is numbered, as in node_2."""
    labels, owner = pd.Index(keys), model.model().find_component(component)
    names = _set_names(owner.index_set()) if owner is not None and owner.is_indexed() else []
    if len(names) != labels.nlevels:
        return labels
    uses = [names[: i + 1].count(name) for i, name in enumerate(names)]
    return labels.set_names([f"{name}_{use}" if name and use > 1 else name for name, use in zip(names, uses)])


def _set_names(own: Any) -> list[str | None]:
    """One for each dimension, and None where the set has no name, as a plain list has not."""
    factors = list(own.subsets(expand_all_set_operators=False))
    if len(factors) > 1:
        return [name for factor in factors for name in _set_names(factor)]
    block, dimen = own.parent_block(), own.dimen
    name = own.local_name if block is not None and block.component(own.local_name) is own else None
    if not isinstance(dimen, int) or dimen == 1:
        return [name]
    if own.domain is not own and len(within := _set_names(own.domain)) == dimen and all(within):
        return within  # some pairs of two sets, such as arcs
    return [name and f"{name}_{i + 1}" for i in range(dimen)]


def _check_owner(model: Any, component: Any, role: str) -> None:
    if model is not None and component.model() is not model.model():
        raise ModelError(f"{component.name!r} in `{role}` belongs to another model. Use the program's own.")


def variables(model: Any, items: list[Any], role: str) -> dict[int, Any]:
    """The entries of listed variables, slices and blocks, by identity: Pyomo's are not hashable."""
    found, parents = {}, {}
    for entry in entries(items):
        kind = getattr(entry, "ctype", None)
        if kind is pyo.Var:
            found[id(entry)] = entry
        elif hasattr(entry, "component_data_objects"):
            found.update((id(var), var) for var in entry.component_data_objects(pyo.Var))
        elif kind is pyo.BooleanVar and entry.get_associated_binary() is not None:
            found[id(entry.get_associated_binary())] = entry.get_associated_binary()
        else:
            raise ModelError(f"`{role}` lists {getattr(entry, 'name', entry)!r}, which is not a Pyomo Var.")
        parents[id(entry.parent_component())] = entry.parent_component()
    for parent in parents.values():
        _check_owner(model, parent, role)
    return found


def parameters(model: Any, uncertain: dict[str, Any]) -> tuple[list[ByLabel], list[Any]]:
    """A binding per name, and all uncertain entries in the order of the features."""
    bindings, every = [], []
    for name, target in uncertain.items():
        whole = getattr(target, "ctype", None) is pyo.Param and target.parent_component() is target
        if whole and not target.mutable:
            raise ModelError(
                f"The Param {target.name!r} is not mutable, so Pyomo has already put its numbers into the "
                "expressions. Declare it with mutable=True, or give the function that builds the model to "
                "bp.Problem.from_builder."
            )
        own = list(entries(target))
        kinds = {getattr(entry, "ctype", None) for entry in own}
        if kinds != {pyo.Param} or len({entry.parent_component().local_name for entry in own}) > 1:
            raise ModelError(
                f"uncertain[{name!r}] is {getattr(target, 'name', target)!r}. It must be a Pyomo Param "
                "declared with mutable=True and with values, or some entries of one."
            )
        parent = own[0].parent_component()
        _check_owner(model, parent, "uncertain")
        if whole and target.is_indexed():
            keys = list(target.keys())
        elif isinstance(target, list | tuple | IndexedComponent_slice):
            keys = _keys(target, own)
        else:
            keys = [None]
        domain = _interval(parent.domain)
        bindings.append(ByLabel(name, f"the Param {(target if whole else parent).name!r}", domain, False, keys))
        every += own
    if len({id(entry) for entry in every}) < len(every):
        raise ModelError("Two names in `uncertain` fill the same Param. Keep one, or combine them in the model.")
    return bindings, every


def _interval(domain: Any) -> tuple[float, float]:
    low, high = (float(end) if isinstance(end, int | float) else None for end in domain.bounds())
    return -float("inf") if low is None else low, float("inf") if high is None else high


def _keys(target: Any, own: list[Any]) -> list[Any]:
    if isinstance(target, IndexedComponent_slice):
        return list(target.wildcard_keys())
    return [entry.index() for entry in own]


def check_disjunctions(model: Any, uncertain: set[int]) -> None:
    """GDP transformations turn some uncertain values into plain numbers. Refuse where they have."""
    kinds = [kind for kind in model.collect_ctypes() if kind.__name__ == "Disjunct"]
    if not kinds:
        return

    def varying(*expressions: Any) -> set[int]:
        found = (p for e in expressions if e is not None for p in identify_mutable_parameters(e))
        return uncertain.intersection(map(id, found))

    for disjunct in model.component_data_objects(kinds[0], descend_into=(pyo.Block, kinds[0])):
        if disjunct.transformation_block is None:
            continue
        is_hull = disjunct.transformation_block.component("disaggregatedVars") is not None
        for constraint in disjunct.component_data_objects(pyo.Constraint):
            low, body, high = constraint.to_bounded_expression()
            bounds = varying(*(side for v in identify_variables(body) for side in (v.lower, v.upper)))
            if is_hull and (bounds or varying(body)):
                copies = pyo.TransformationFactory("gdp.hull").get_transformed_constraints(constraint)
                if bounds or varying(body) - (varying(*(c.expr for c in copies)) - varying(low, high)):
                    raise ModelError(
                        f"gdp.hull has frozen an uncertain value of {constraint.name!r} at its present number. "
                        "It keeps only a Param alone on one side. Use gdp.bigm, with an explicit bigM=."
                    )
            if not is_hull and (bounds or varying(low, body, high)) and _has_estimated_m(constraint):
                raise ModelError(
                    f"The big M of {constraint.name!r} was estimated from the present value of an uncertain "
                    "Param, and may be too small in other scenarios. Pass an explicit bigM= to gdp.bigm."
                )


def _has_estimated_m(constraint: Any) -> bool:
    try:
        sides = pyo.TransformationFactory("gdp.bigm").get_M_value_src(constraint)
    except KeyError:  # another transformation, whose constants cannot be traced
        return True
    return any(value is not None and source is None for value, source, _ in sides)
