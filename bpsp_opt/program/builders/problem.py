"""`BuiltProblem`: a problem whose program comes from the user's function of plain numbers."""

import gc
import warnings
from annotationlib import Format
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import replace
from functools import partial
from inspect import signature
from numbers import Integral, Real
from typing import Any

import numpy as np

from bpsp_opt import clock
from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.errors import ModelError, listing, number_between
from bpsp_opt.program.builders.arguments import Argument
from bpsp_opt.program.builders.layout import Layout, StructureChange
from bpsp_opt.program.builders.periods import in_the_data
from bpsp_opt.program.builders.reading import BuiltInputs, BuiltReading, dialect, signs
from bpsp_opt.program.builders.response import Response, unrepeatable
from bpsp_opt.program.inputs import Inputs
from bpsp_opt.program.problem import Problem, language_of
from bpsp_opt.program.reading import Reading
from bpsp_opt.program.relaxations import Chance, OnAverage
from bpsp_opt.program.variations import Variations
from bpsp_opt.scenarios import Scenarios

TRIAL_SCENARIOS = 256  # drawn from a posterior, to show where its data lie
SHOWN = 8  # numbers of one argument, in a message
ANOTHER_STRUCTURE = (
    "Only its numbers may change. Write every constraint for all data, with a zero coefficient or a loose "
    "right-hand side where it should not bind."
)


def _names(role: str, names: Any) -> list[str]:
    listed = list(names) if isinstance(names, list | tuple) else [names]
    if not all(isinstance(name, str) for name in listed):
        raise ModelError(f"`{role}` must list the names of variables, as in ['order'], since each build has its own.")
    return listed


def _nothing(_: Floats) -> None:
    pass


@contextmanager
def _uncollected() -> Iterator[None]:
    """A model that dies young is cheap to collect. One that is scanned as it grows doubles the time of a build."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class BuiltProblem(Problem):
    """`program` is the build for the example values."""

    def __init__(
        self, build: Callable[..., Any], decide: Any, uncertain: Any, recourse: Any, relax: Any, **options: Any
    ) -> None:
        if not callable(build):
            raise ModelError("from_builder takes the function that builds your model. For a model, use bp.Problem.")
        if not isinstance(uncertain, Mapping) or not uncertain or not all(isinstance(key, str) for key in uncertain):
            raise ModelError("`uncertain` must map the builder's arguments to examples, as in {'demand': 100.0}.")
        self.build, self._arguments = build, [Argument(name, example) for name, example in uncertain.items()]
        self._example = np.concatenate([argument.values for argument in self._arguments])
        self._decided = _names("decide", decide)
        self._later = None if isinstance(recourse, str) and recourse == "rest" else _names("recourse", recourse)
        program = self._model(self._example)
        self.language = language_of(program)
        first, second = self._stages(program)
        relax = [self._resolved(program, item) for item in (relax if isinstance(relax, list | tuple) else [relax])]
        super().__init__(program, first, {}, "rest" if second is None else second, relax, **options)
        self.uncertain = dict(uncertain)
        if self.time is not None:
            self.time = dialect(self.language).time(program, self.time, self._arguments)
        layout = Layout(self._reading(program))
        self._as_built = layout.numbers(layout.first)
        if changed := layout.difference(self._as_built, self._numbers(layout, self._example)):
            raise unrepeatable(changed)

    def _resolved(self, program: Any, item: Any) -> Any:
        """A relaxation, with the program's own constraints in place of their names."""
        if not isinstance(item, Chance | OnAverage):
            return item
        names = item.constraint if isinstance(item.constraint, list | tuple) else [item.constraint]
        if not all(isinstance(name, str) for name in names):
            raise ModelError("With a builder, `relax` takes the names of constraints, as in bp.Chance('cover', 0.95).")
        return replace(item, constraint=[dialect(self.language).constraint(program, name) for name in names])

    def _data(self, point: Floats) -> dict[str, Floats]:
        ends = np.cumsum([len(argument.values) for argument in self._arguments])
        return {argument.name: values for argument, values in zip(self._arguments, np.split(point, ends))}

    def _described(self, point: Floats) -> str:
        return "; ".join(
            f"{name} = {', '.join(f'{x:.6g}' for x in values[:SHOWN])}{', ...' * (len(values) > SHOWN)}"
            for name, values in self._data(point).items()
        )

    def _model(self, point: Floats) -> Any:
        data = {own.name: own.like_example(values) for own, values in zip(self._arguments, self._data(point).values())}
        try:
            model = self.build(**data)
        except Exception as error:
            raise ModelError(
                f"The builder failed for {self._described(point)} ({type(error).__name__}: {error}). It must take "
                "each name in `uncertain` as an argument, and work for all values that can occur."
            ) from error
        if language_of(model) is None:
            raise ModelError(
                f"The builder must return a Pyomo ConcreteModel or a cvxpy.Problem, not a {type(model).__name__}."
            )
        return model

    def _stages(self, model: Any) -> tuple[list[Any], list[Any] | None]:
        named = partial(dialect(self.language).variables, model)
        return named(self._decided), None if self._later is None else named(self._later)

    def _reading(self, model: Any) -> Reading:
        return dialect(self.language).read(model, *self._stages(model))

    def _rebuilt(self, features: Floats) -> tuple[Any, Reading]:
        model = self._model(features[: len(self._example)])
        return model, self._reading(model)

    @_uncollected()
    def _run(self, point: Any) -> None:
        clock.check()
        with dialect(self.language).hushed():
            self._model(point)

    @_uncollected()
    def _numbers(self, layout: Layout, point: Floats, is_probe: bool = False) -> Floats:
        clock.check()
        with dialect(self.language).hushed() if is_probe else nullcontext():
            model = self._model(point)
            try:
                return layout.numbers(self._reading(model))
            except StructureChange as change:
                raise ModelError(
                    f"The model's structure changes with the data: {change} is not the same for "
                    f"{self._described(point)} as for the example. {ANOTHER_STRUCTURE}"
                ) from None
            except Exception as error:
                error.add_note(f"This is in the build for {self._described(point)}.")
                raise

    def read(self) -> Reading:
        return self._read(self._example[:, None], is_whole=False)

    def read_for(self, source: Scenarios | Callable[[int], Scenarios]) -> Reading:
        scenarios = source if isinstance(source, Scenarios) else source(TRIAL_SCENARIOS)
        return self._read(self._given.features(scenarios), is_whole=scenarios is source)

    @property
    def _given(self) -> Inputs:
        return Inputs([argument.binding for argument in self._arguments], len(self._example), _nothing)

    @quietly
    def _read(self, table: Floats, is_whole: bool) -> Reading:
        layout, given = Layout(self._reading(self.program)), self._given
        self._refuse_edits(layout)
        microseconds = dialect(self.language).microseconds(len(layout))
        build = partial(self._numbers, layout)
        response = Response(layout, build, self._run, table, is_whole, microseconds, needs_law=self.time is not None)
        if not response.varying.size and np.ptp(table, axis=1).any():
            warnings.warn(
                f"The uncertain values {listing(self.uncertain)} change no number of the built model. If they should, "
                "make the builder read its arguments, and not a global or a cached copy.",
                stacklevel=2,
            )
        reference, varying = response.reference, response.varying
        form = layout.form(reference, varying, signs(reference[varying]), given.count)
        inputs: Inputs = BuiltInputs(given.bindings, form.features, _nothing, given, response)
        if self.time is not None:
            form, inputs = in_the_data(form, response, given, signs(reference[varying]))
        return BuiltReading(str(self.language), layout, form, inputs, self._rebuilt)

    def _refuse_edits(self, layout: Layout) -> None:
        """A change to `program` would reach no other build, unless the builder itself shares in it."""
        present = layout.numbers(layout.first)
        if np.array_equal(present, self._as_built):
            return
        fresh = self._numbers(layout, self._example)
        if changed := layout.difference(layout.numbers(self._reading(self.program)), fresh):
            raise ModelError(
                f"problem.program has been changed at {changed!r}, but every scenario comes from the builder. Undo "
                "that, and make the number an argument of the builder."
            )

    def variations(self, parameter: Any, step: float) -> Variations:
        return Variations([partial(nullcontext, self.with_argument(parameter, self._default(parameter) + step))])

    def with_argument(self, name: str, value: float) -> BuiltProblem:
        """The same problem, with another value for a certain argument."""
        twin, value = copy(self), number_between(name, value, -np.inf, np.inf)
        is_whole = isinstance(self._default(name), Integral) and value.is_integer()
        twin.build = partial(self.build, **{name: int(value) if is_whole else value})
        return twin

    def _default(self, parameter: Any) -> Any:
        """Of a certain argument, which the builder has as a default or through functools.partial."""
        certain = {
            name: own.default
            for name, own in signature(self.build, annotation_format=Format.STRING).parameters.items()
            if isinstance(own.default, Real) and name not in self.uncertain
        }
        if not isinstance(parameter, str) or parameter not in certain:
            raise ModelError(
                "With a builder, give the name of a certain argument whose default is a number. It "
                f"has {listing(certain) or 'none'}. Give it one, as in build(demand, budget=100)."
            )
        return certain[parameter]
