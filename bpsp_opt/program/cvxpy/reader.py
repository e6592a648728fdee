"""A CVXPY problem, read into the two-stage form."""

import warnings
from functools import partial
from itertools import product
from typing import Any

import cvxpy as cp
import numpy as np

from bpsp_opt.arrays import Floats, Ints, Mask, quietly
from bpsp_opt.errors import DataError, ModelError, check_type, listing
from bpsp_opt.program.cvxpy import rewriting, tensors, timing, writer
from bpsp_opt.program.entries import Entries, Triplets, numbering
from bpsp_opt.program.form import AT_LEAST, EQUAL, Form, Name
from bpsp_opt.program.inputs import ByPosition, Inputs
from bpsp_opt.program.instance import Instance
from bpsp_opt.program.reading import Reading, Variable, listed_twice, unlisted_variables
from bpsp_opt.program.timing import Timing


def check_leaves(whole: Any, items: list[Any], kind: Any, role: str) -> None:
    own = {leaf.id for leaf in (whole.variables() if kind is cp.Variable else whole.parameters())}
    for item in items:
        if not isinstance(item, kind):
            raise ModelError(f"`{role}` lists {item}, which is not a whole cvxpy.{kind.__name__}.")
        if item.id not in own:
            raise ModelError(
                f"{item.name()!r} in `{role}` reaches no constraint or objective. Use the {kind.__name__} "
                "itself in the program, not its `.value`."
            )
        if item.is_complex() and role != "recourse":
            raise ModelError(f"{item.name()!r} in `{role}` is complex. Give its two parts as real values.")
    if kind is cp.Parameter and len({item.id for item in items}) < len(items):
        raise ModelError("Two names in `uncertain` fill the same Parameter. Keep one.")


def check(problem: Any, decide: list[Any], recourse: list[Any] | None, uncertain: dict[str, Any]) -> None:
    check_type("The program", problem, cp.Problem, "a cvxpy.Problem")
    check_leaves(problem, decide, cp.Variable, "decide")
    check_leaves(problem, recourse or [], cp.Variable, "recourse")
    check_leaves(problem, list(uncertain.values()), cp.Parameter, "uncertain")
    first, second = ({variable.id: variable for variable in stage} for stage in (decide, recourse or []))
    if both := first.keys() & second.keys():
        raise listed_twice(first[both.pop()].name())
    if recourse is not None and (stray := [v for v in problem.variables() if v.id not in first | second]):
        inner = rewriting.inner_variables(problem)
        if names := [variable.name() for variable in stray if variable.id not in inner]:
            raise unlisted_variables(names)
    if len({variable.name() for variable in first.values()}) < len(first):
        raise ModelError("Two variables in `decide` have the same name. Give each its own `name=`.")


def binding(name: str, parameter: Any, strict: bool) -> ByPosition:
    domain = (0.0 if parameter.is_nonneg() else -np.inf, 0.0 if parameter.is_nonpos() else np.inf)
    return ByPosition(name, f"the Parameter {parameter.name()!r}", domain, strict, parameter.shape)


def _names(component: str, shape: tuple[int, ...]) -> list[Name]:
    """In column-major order."""
    if len(shape) < 2:
        return [Name(component, i) for i in range(shape[0])] if shape else [Name(component)]
    return [Name(component, key[::-1]) for key in product(*map(range, shape[::-1]))]


class CvxpyReading(Reading):
    @quietly
    def __init__(self, problem: Any, decide: list[Any], recourse: list[Any] | None, uncertain: dict[str, Any]) -> None:
        tensors.skip_used_ids(problem)
        self._parameters, self.constraints = list(uncertain.values()), problem.constraints
        self._decide = list({variable.id: variable for variable in decide}.values())
        decided = {variable.id for variable in decide}
        self._recourse = [variable for variable in problem.variables() if variable.id not in decided]
        self.sign = 1.0 if isinstance(problem.objective, cp.Minimize) else -1.0
        rewriter = rewriting.Rewriter(self._parameters, problem.variables())
        conic, count = self._compile(problem, rewriter)

        self._columns: dict[int, Ints] = {}
        names: list[Name] = []
        places = []
        for place, variable in enumerate((*self._decide, *self._recourse)):
            start = conic.first_column.get(rewriter.stand_ins.get(variable.id, variable).id)
            if start is not None and not variable.is_complex():
                self._columns[variable.id] = len(names) + np.arange(variable.size).reshape(variable.shape, order="F")
                places.append(start + np.arange(variable.size))
                names += _names(self._name(variable, place), variable.shape)
        auxiliary = np.setdiff1d(np.arange(conic.shape[1]), np.concatenate(places))
        names += _names("auxiliary", auxiliary.shape)
        self.variables = [Variable(variable.name(), self._columns[variable.id]) for variable in self._decide]
        self.form = self._form(conic, numbering(np.concatenate([*places, auxiliary]), len(names)), names, count)

        bindings = [binding(name, p, rewriting.relies_on_sign(problem, p)) for name, p in uncertain.items()]
        given = [rewriter.stand_ins[parameter.id] for parameter in self._parameters]
        self.inputs = Inputs(bindings, count, partial(rewriting.derive, given, rewriter.derived))
        self._report_unused(conic, rewriter)

    def _name(self, variable: Any, place: int) -> str:
        return variable.name()

    def _redundant(self, form: Form, users_rows: list[Ints]) -> Mask:
        return move_to_bounds(form, users_rows)

    def _compile(self, problem: Any, rewriter: rewriting.Rewriter) -> tuple[tensors.Conic, int]:
        rewriting.refuse_callbacks(problem, self._parameters)
        for parameter in problem.parameters():
            if parameter.id not in rewriter.uncertain and parameter.value is None:
                raise ModelError(f"The Parameter {parameter.name()!r} has no value. Set it, or list it in `uncertain`.")
        if not problem.is_dcp():
            raise rewriting.not_convex(problem)
        try:
            rewritten = rewriter.problem(problem)
            first_feature, count = {}, 0
            for parameter in (*self._parameters, *(item.parameter for item in rewriter.derived)):
                # A variable's bounds keep the user's own parameter.
                first_feature[parameter.id] = first_feature[rewriter.stand_ins.get(parameter.id, parameter).id] = count
                count += parameter.size
            return tensors.compiled(rewritten, first_feature), count
        except (cp.error.DPPError, cp.error.DCPError, cp.SolverError, NotImplementedError, ValueError) as error:
            raise ModelError(
                f"The program uses a parameter or an atom in a way that cannot be stacked over scenarios "
                f"({str(error)[:200]}). Compute that function of the uncertain values in the model, with "
                "model.derive, and give it a Parameter of its own."
            ) from error

    def _form(self, conic: tensors.Conic, column_of: Ints, names: list[Name], count: int) -> Form:
        m, n = conic.shape
        row_names = _names("implied", (m,))
        rows = {}
        for number, constraint in enumerate(self.constraints):
            if constraint.id in conic.first_row and isinstance(constraint, writer.LINEAR):
                rows[constraint.id] = own = conic.first_row[constraint.id] + np.arange(constraint.size)
                label = getattr(constraint, "label", None) or f"constraints[{number}]"
                row_names[own[0] : own[-1] + 1] = _names(label, constraint.shape)
        left, right = conic.rows.where(conic.rows.column >= 0), conic.rows.where(conic.rows.column < 0)
        cost, offset = conic.cost.where(conic.cost.column >= 0), conic.cost.where(conic.cost.column < 0)
        squares = conic.quadratic
        lower, upper, integer = np.full(n, -np.inf), np.full(n, np.inf), np.zeros(n, dtype=bool)
        lower[column_of[conic.boolean]], upper[column_of[conic.boolean]] = 0, 1
        integer[column_of[conic.boolean]] = integer[column_of[conic.integer]] = True
        form = Form(
            decisions=sum(variable.size for variable in self._decide),
            lower=lower,
            upper=upper,
            integer=integer,
            cost=Entries.summed(column_of[cost.column], cost.feature, cost.value, n, count),
            offset=Entries.summed(offset.row, offset.feature, offset.value, 1, count),
            quadratic=Triplets.summed(
                column_of[squares.row], column_of[squares.column], squares.feature, squares.value, count
            ),
            matrix=Triplets.summed(left.row, column_of[left.column], left.feature, left.value, count),
            sense=np.where(np.arange(m) < conic.equalities, EQUAL, AT_LEAST),
            rhs=Entries.summed(right.row, right.feature, -right.value, m, count),
            column_names=names,
            row_names=row_names,
            cones=conic.cones,
        )
        never_binding = (form.rhs.base == -np.inf) & (form.sense == AT_LEAST) & ~form.curved_rows
        numbers = (left.value, conic.cost.value, squares.value, right.value[~never_binding[right.row]])
        if not all(np.isfinite(values).all() for values in numbers):
            raise DataError("The program has a NaN or infinite number. Look for a gap in its constants.")
        kept = np.flatnonzero(~(never_binding | self._redundant(form, list(rows.values()))))
        new_row = numbering(kept, m)
        self._rows = {key: new_row[own] for key, own in rows.items()}
        return form.part(kept, np.arange(n))

    def _report_unused(self, conic: tensors.Conic, rewriter: rewriting.Rewriter) -> None:
        """Only a warning: the zeros of a constant matrix leave entries unused, and rightly so."""
        used = np.concatenate([conic.cost.feature, conic.quadratic.feature, conic.rows.feature])
        feeding = {p.id for item in rewriter.derived for p in item.expression.parameters()}
        start = 0
        for parameter in self._parameters:
            unused = np.setdiff1d(np.arange(parameter.size), used - start)
            start += parameter.size
            if (
                unused.size
                and rewriter.stand_ins[parameter.id].id not in feeding
                and not rewriting.is_structured(parameter)
            ):
                names = _names(parameter.name(), parameter.shape)
                entries = listing(str(names[i]) for i in unused)
                warnings.warn(f"The uncertain values {entries} have no effect on the program.", stacklevel=2)

    def store(self, z: Floats, features: Floats | None = None) -> None:
        if features is not None:
            ends = np.cumsum([parameter.size for parameter in self._parameters])
            for parameter, values in zip(self._parameters, np.split(features, ends)):
                parameter.save_value(values.reshape(parameter.shape, order="F"))
        for variable in (*self._decide, *self._recourse):
            columns = self._columns.get(variable.id)
            known = columns is not None and columns.max() < len(z)
            value = np.asarray(z[columns] + 0.0) if known else None
            variable.save_value(variable.project(value) if known and variable.attributes["diag"] else value)

    def named_duals(self, duals: Floats) -> dict[Any, Any]:
        named = {}
        for constraint in self.constraints:
            rows = self._rows.get(constraint.id)
            if rows is not None and not np.isnan(values := np.where(rows >= 0, duals[rows], 0.0)).any():
                named[constraint] = (values + 0.0).reshape(constraint.shape, order="F")[()]
        return named

    def rows_of(self, constraint: Any) -> Ints:
        rows = self._rows.get(getattr(constraint, "id", None), np.zeros(0, dtype=int))  # type: ignore[arg-type]
        return rows[rows >= 0]

    def timing(self, time: Any) -> Timing:
        return timing.read(time, [*self._decide, *self._recourse], self._parameters, self._columns, self.form)

    def native(self, instance: Instance, columns: list[Name], rows: list[Name]) -> Any:
        return writer.named_problem(instance, self._decide, columns, self.sign)


def move_to_bounds(form: Form, users_rows: list[Ints]) -> Mask:
    """Tighten the bounds by rows that are only bounds, and say which rows that makes redundant.

    The user's own rows stay, for their duals and names.
    """
    terms = form.matrix
    simple = (np.bincount(terms.row, minlength=form.shape[0]) == 1) & (form.sense == AT_LEAST)
    simple &= form.certain_linear_rows
    for rows in users_rows:
        simple[rows] = False
    terms = terms.where(simple[terms.row])
    limit, is_lower = form.rhs.base[terms.row] / terms.value.base + 0.0, terms.value.base > 0
    np.maximum.at(form.lower, terms.column[is_lower], limit[is_lower])
    np.minimum.at(form.upper, terms.column[~is_lower], limit[~is_lower])
    return simple


read = CvxpyReading
