"""A Pyomo model, read into the two-stage form."""

from collections import defaultdict
from functools import partial
from math import isnan
from typing import Any

import numpy as np
import pyomo.environ as pyo
from pyomo.core.expr import identify_variables

from bpsp_opt.arrays import Floats, Ints, quietly
from bpsp_opt.errors import DataError, ModelError, listing
from bpsp_opt.program.entries import Entries, Triplets
from bpsp_opt.program.form import AT_LEAST, AT_MOST, EQUAL, Form, Name, Sos
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.polynomials import NONE, NUMERIC, Call, Nonlinear, Polynomial, evaluate_call, number
from bpsp_opt.program.pyomo import components, timing, writer
from bpsp_opt.program.pyomo.expressions import Collector
from bpsp_opt.program.reading import Reading, Variable, listed_twice, unlisted_variables
from bpsp_opt.program.sos import with_binaries_for_sos
from bpsp_opt.program.timing import Timing

NO_BOUND = 1e20  # solvers take a bound from here on as none, and MPS readers write the largest float for none


def _stages(model: Any, decide: list[Any], recourse: list[Any] | None) -> tuple[dict[int, Any], dict[int, Any]]:
    """The entries of each stage, once it is clear that the program uses no others."""
    first = components.variables(model, decide, "decide")
    second = components.variables(model, recourse or [], "recourse")
    if both := first.keys() & second.keys():
        raise listed_twice(first[both.pop()].name)
    others = {id(v): v for v in model.component_data_objects(pyo.Var) if id(v) not in first and not v.fixed}
    if recourse is None:
        return first, others
    if others.keys() - second.keys():
        parts = model.component_data_objects((pyo.Constraint, pyo.Objective), active=True)
        used = (v for part in parts for v in identify_variables(part.expr, include_fixed=False))
        if stray := {v.name: None for v in used if id(v) not in first and id(v) not in second}:
            raise unlisted_variables(list(stray))
    return first, second


def check(model: Any, decide: list[Any], recourse: list[Any] | None, uncertain: dict[str, Any]) -> None:
    components.check_model(model)
    components.the_objective(model)
    components.parameters(model, uncertain)
    _stages(model, decide, recourse)


def _derive(given: int, calls: list[Call], features: Floats) -> None:
    for row, call in enumerate(calls, given):
        features[row] = evaluate_call(call, features, None, NUMERIC)


class _Builder:
    """Gathers the rows and columns of one reading."""

    def __init__(self, first: dict[int, Any], second: dict[int, Any], entries: list[Any]) -> None:
        self.second = second
        self.variables = list(first.values())
        self.columns = {key: j for j, key in enumerate(first)}
        self.collect = Collector({id(entry): f for f, entry in enumerate(entries)}, self.column)
        self.terms: list[tuple[int, int, int, float]] = []  # row, column (NONE for a constant), feature, value
        self.sense: list[int] = []
        self.row_names: list[Name] = []
        self.rows_by_constraint: dict[int, list[int]] = defaultdict(list)
        self.nonlinear: list[Nonlinear] = []
        self._component_names: dict[int, str] = {}

    def name(self, entry: Any) -> Name:
        parent = entry.parent_component()
        if id(parent) not in self._component_names:
            self._component_names[id(parent)] = parent.name
        return Name(self._component_names[id(parent)], entry.index())

    def column(self, var: Any) -> int:
        j = self.columns.get(id(var))
        if j is None:
            if id(var) not in self.second:
                raise unlisted_variables([var.name])
            j = self.columns[id(var)] = len(self.variables)
            self.variables.append(var)
        return j

    def add_row(self, name: Name, left: Polynomial, sense: int) -> None:
        """The row `left` (sense) 0."""
        row, curved = len(self.sense), []
        for key, value in left.items():
            feature, first, second = key
            if second == NONE and type(first) is int:
                self.terms.append((row, first, feature, value))
            elif value:
                curved.append((key, value))
        if curved:
            self.nonlinear.append(Nonlinear.of(row, tuple(curved)))
        self.sense.append(sense)
        self.row_names.append(name)

    def add_constraint(self, constraint: Any) -> None:
        low, body, high = constraint.to_bounded_expression()
        sides = [(low, EQUAL)] if constraint.equality else [(low, AT_LEAST), (high, AT_MOST)]
        for bound, sense in sides:
            right = None if bound is None else self.collect(bound, -1.0)
            if right is not None and not (sense and number(right) == sense * np.inf):
                self.rows_by_constraint[id(constraint)].append(len(self.sense))
                self.add_row(self.name(constraint), self.collect(body, 1.0, right), sense)

    def bound(self, j: int, expression: Any, sense: int) -> float:
        """A certain bound's value. An uncertain one becomes a row."""
        if expression is None or type(expression) in (int, float):
            return -sense * np.inf if expression is None else expression
        right = self.collect(expression, -1.0)
        if (known := number(right)) is not None:
            return -known
        component, key = self.name(self.variables[j])
        side = "lower" if sense == AT_LEAST else "upper"
        self.add_row(Name(f"{component}_{side}_bound", key), {**right, (NONE, j, NONE): 1.0}, sense)
        return -sense * np.inf

    def domain(self, j: int) -> tuple[float, float, bool]:
        var = self.variables[j]
        if var.fixed:
            known = number(self.collect(var))
            return known, known, False  # type: ignore[return-value]
        integer = not var.is_continuous()
        if integer and not var.is_integer():
            raise ModelError(
                f"The domain of {var.name!r} is neither an interval nor a range of integers. Choose among "
                "its values with binary variables."
            )
        return self.bound(j, var.lower, AT_LEAST), self.bound(j, var.upper, AT_MOST), integer

    def sos(self, constraint: Any) -> Sos:
        members = sorted(constraint.get_items(), key=lambda item: pyo.value(item[1]))
        self.second.update((id(var), var) for var, _ in members if var.fixed)  # they keep their place
        return Sos(constraint.level, np.array([self.column(var) for var, _ in members], dtype=int))

    def form(self, model: Any, objective: Polynomial, decisions: int) -> Form:
        for constraint in model.component_data_objects(pyo.Constraint, active=True):
            self.add_constraint(constraint)
        sos = [self.sos(constraint) for constraint in model.component_data_objects(pyo.SOSConstraint, active=True)]
        domains = [self.domain(j) for j in range(len(self.variables))]
        names = [self.name(var) for var in self.variables]
        curved = {key: value for key, value in objective.items() if isinstance(key[1], Call)}
        if curved:  # with any quadratic terms, which need not be convex on their own
            curved.update({key: value for key, value in objective.items() if key[2] != NONE})
            self.add_row(Name("nonlinear_objective"), {**curved, (NONE, len(names), NONE): -1.0}, EQUAL)
            objective = {key: value for key, value in objective.items() if key not in curved}
            objective[NONE, len(names), NONE] = 1.0
            domains.append((-np.inf, np.inf, False))
            names.append(Name("nonlinear_cost"))

        count = self.collect.algebra.given + len(self.collect.algebra.derived)
        row, column, feature, value = _table(self.terms)
        self._check_finite(row, value, list(objective.values()))
        free = column == NONE
        f, first, second, c = _table([(*key, value) for key, value in objective.items()])
        linear, squared = (first != NONE) & (second == NONE), second != NONE
        is_curved = self.nonlinear or squared.any()
        lower, upper, integer = np.array(domains, dtype=float).T
        if np.isnan([lower, upper]).any():
            raise DataError(f"A bound of {names[np.argmax(np.isnan(lower) | np.isnan(upper))]} is NaN. Use None.")
        lower[lower <= -NO_BOUND], upper[upper >= NO_BOUND] = -np.inf, np.inf
        return Form(
            decisions=decisions,
            lower=lower,
            upper=upper,
            integer=integer > 0,
            cost=Entries.summed(first[linear], f[linear], c[linear], len(names), count),
            offset=Entries.summed(0 * f[first == NONE], f[first == NONE], c[first == NONE], 1, count),
            quadratic=Triplets.summed(first[squared], second[squared], f[squared], c[squared], count),
            matrix=Triplets.summed(row[~free], column[~free], feature[~free], value[~free], count),
            sense=np.array(self.sense, dtype=int),
            rhs=Entries.summed(row[free], feature[free], -value[free], len(self.sense), count),
            column_names=names,
            row_names=self.row_names,
            nonlinear=self.nonlinear,
            sos=sos,
            start={n: v.value for n, v in zip(names, self.variables) if v.value is not None} if is_curved else {},
        )

    def _check_finite(self, row: Ints, value: Floats, costs: list[float]) -> None:
        wrong = [str(self.row_names[i]) for i in row[~np.isfinite(value)][:1]]
        if wrong or not np.isfinite(costs).all():
            raise DataError(
                f"{'The constraint ' + wrong[0] if wrong else 'The objective'} has a NaN or infinite number. "
                "Look for a gap in its Params, or a division by zero."
            )


def _table(terms: list[Any]) -> tuple[Ints, Ints, Ints, Floats]:
    table = np.array(terms, dtype=float).reshape(-1, 4).T
    first, second, third = table[:3].astype(int)
    return first, second, third, table[3]


def _by_component(model: Any, names: list[Name]) -> list[Variable]:
    places: dict[str, list[int]] = defaultdict(list)
    for j, name in enumerate(names):
        places[name.component].append(j)
    return [
        Variable(component, np.array(own[0]))
        if names[own[0]].key is None
        else Variable(component, np.array(own), components.index(model, component, [names[j].key for j in own]))
        for component, own in places.items()
    ]


class PyomoReading(Reading):
    @quietly
    def __init__(self, model: Any, decide: list[Any], recourse: list[Any] | None, uncertain: dict[str, Any]) -> None:
        components.check_model(model)
        self._model = model  # its variables hold it only weakly, and a result may outlive its problem
        first, second = _stages(model, decide, recourse)
        bindings, self.entries = components.parameters(model, uncertain)
        components.check_disjunctions(model, {id(entry) for entry in self.entries})
        objective, builder = components.the_objective(model), _Builder(first, second, self.entries)
        self.sign = 1.0 if objective.is_minimizing() else -1.0
        form = builder.form(model, builder.collect(objective.expr, self.sign), len(first))
        if unused := [entry.name for f, entry in enumerate(self.entries) if f not in builder.collect.reached]:
            raise ModelError(
                f"The uncertain values {listing(unused)} reach no active constraint, bound or objective. "
                "value(), fix(), initialize= and Piecewise rules copy a Param's present number: use the Param "
                "itself. If those entries really are unused, list only the others in `uncertain`."
            )
        self.form = with_binaries_for_sos(form)
        self.inputs = Inputs(
            bindings, form.features, partial(_derive, len(self.entries), list(builder.collect.algebra.derived))
        )
        self.variables = _by_component(model, form.column_names[: form.decisions])
        self.columns, self._recourse = builder.variables, list(second.values())
        self._rows = dict(builder.rows_by_constraint)
        self._user_rows = sum(map(len, self._rows.values()))

    def store(self, z: Floats, features: Floats | None = None) -> None:
        if features is not None:
            for entry, value in zip(self.entries, features.tolist()):
                if value not in entry.parent_component().domain:
                    raise DataError(f"{entry.name!r} cannot take this scenario's {value:g}: widen its `within`.")
            for entry, value in zip(self.entries, features.tolist()):
                entry.set_value(value)
        for var in self._recourse:
            if not var.fixed:
                var.set_value(None)
        for var, value in zip(self.columns, (z + 0.0).tolist()):
            if not var.fixed:
                var.set_value(None if isnan(value) else value, skip_validation=True)

    def named_duals(self, duals: Floats) -> dict[Any, Any]:
        totals: dict[Name, float] = defaultdict(float)  # a ranged constraint has two rows
        for row in np.flatnonzero(~np.isnan(duals[: self._user_rows])):
            totals[self.form.row_names[row]] += self.sign * duals[row]
        groups = _by_component(self._model, list(totals))
        return {group.name: group.labelled(np.array(list(totals.values()))) for group in groups}

    def rows_of(self, constraint: Any) -> Ints:
        return np.array([i for entry in components.entries(constraint) for i in self._rows.get(id(entry), ())], int)

    def timing(self, time: Any) -> Timing:
        return timing.read(time, self._model, self.columns, self.entries, self.form)

    def native(self, instance: Instance, columns: list[Name], rows: list[Name]) -> Any:
        return writer.model_of(instance, columns, rows, self.sign)[0]


read = PyomoReading
