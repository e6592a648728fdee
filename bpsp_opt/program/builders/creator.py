"""An mpi-sppy scenario creator, as a problem and its scenarios."""

from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.arrays import Floats, Ints
from bpsp_opt.errors import DataError, ModelError, listing
from bpsp_opt.program.builders.layout import Layout, StructureChange
from bpsp_opt.program.builders.problem import ANOTHER_STRUCTURE
from bpsp_opt.program.builders.reading import BuiltReading, dialect, signs
from bpsp_opt.program.inputs import ByLabel, Inputs
from bpsp_opt.program.problem import Problem, language_of
from bpsp_opt.program.reading import Reading
from bpsp_opt.program.variations import Variations
from bpsp_opt.progress import progress
from bpsp_opt.scenarios import Scenarios, check_size

NAME = "numbers"  # of the scenarios' one uncertain value


def from_scenario_creator(
    creator: Callable[..., Any], names: Iterable[str], **kwargs: Any
) -> tuple[Problem, Scenarios]:
    """Take a two-stage model that was written for mpi-sppy.

    Every scenario is built once. The decision and the probabilities are those that the creator attaches. A
    model whose constraints differ between scenarios in more than their numbers is refused.

    Parameters
    ----------
    creator
        The scenario creator: `creator(name, **kwargs)` gives one scenario's Pyomo model.
    names
        The names of the scenarios.
    **kwargs
        Passed to the creator, as mpi-sppy passes `scenario_creator_kwargs`.

    Returns
    -------
    problem : Problem
        Its `program` is the first scenario's model, in which `solve` leaves the decision.
    scenarios : Scenarios
        In the order of `names`. Their one value, "numbers", holds the numbers that differ between the models.

    Examples
    --------
    >>> import pyomo.environ as pyo
    >>> from mpisppy.utils.sputils import attach_root_node
    >>> def creator(name):
    ...     m = pyo.ConcreteModel()
    ...     m.order, m.short = pyo.Var(bounds=(0, None)), pyo.Var(bounds=(0, None))
    ...     m.cover = pyo.Constraint(expr=m.order + m.short >= {"low": 6, "high": 8}[name])
    ...     m.cost = pyo.Objective(expr=m.order + 4 * m.short)
    ...     attach_root_node(m, m.order, [m.order])
    ...     return m
    >>> bp.solve(*bp.from_scenario_creator(creator, ["low", "high"])).decision
    {'order': 8.0}
    """
    if not callable(creator):
        raise ModelError(f"`creator` must be a scenario creator, which is a function, not a {type(creator).__name__}.")
    listed = [] if isinstance(names, str) or not isinstance(names, Iterable) else list(names)
    if not listed:
        raise ModelError(f"`names` must list the names of the scenarios, as in ['scen0', 'scen1'], not {names!r}.")
    if twice := [name for name, count in Counter(listed).items() if count > 1]:
        raise DataError(f"`names` has {listing(twice)} more than once. List each scenario once.")
    check_size(len(listed), 1)
    problem = CreatedProblem(partial(creator, **kwargs), listed)
    return problem, problem.scenarios


class CreatedProblem(Problem):
    """Read once, when it is made. `program` is the first scenario's model."""

    def __init__(self, creator: Callable[[str], Any], names: list[str]) -> None:
        self._creator, self._names = creator, names
        program, decide = self._created(names[0])
        super().__init__(program, decide, {}, "rest")
        self._layout = layout = Layout(dialect("pyomo").read(program, decide, None))
        self._as_built = first = layout.numbers(layout.first)
        changes: list[tuple[Ints, Floats]] = [(np.zeros(0, dtype=int), np.zeros(0))]  # from the first scenario
        weights = [_probability(program, names[0], len(names))]
        with progress("Building scenarios", len(names) - 1) as step:
            for name in names[1:]:
                model, reading = self._scenario(name)
                try:
                    numbers = layout.numbers(reading)
                except StructureChange as change:
                    raise ModelError(
                        f"The model's structure changes with the scenario: {change} is not the same in {name!r} as "
                        f"in {names[0]!r}. {ANOTHER_STRUCTURE}"
                    ) from None
                slots = np.flatnonzero(numbers != layout.padded(first))
                changes.append((slots, numbers[slots]))
                weights.append(_probability(model, name, len(names)))
                step()

        changed = np.unique(np.concatenate([slots for slots, _ in changes]))
        self._varying: Ints = changed if changed.size else np.arange(1)  # a scenario needs a value
        varying = self._varying
        check_size(len(names), len(varying))
        table = np.tile(layout.padded(first)[varying], (len(names), 1))
        for row, (own, values) in zip(table, changes):
            row[np.searchsorted(varying, own)] = values
        self.uncertain = {NAME: _made_unique(layout.labels(varying))}
        self.scenarios = Scenarios({NAME: pd.DataFrame(table, columns=self.uncertain[NAME])}, weights)

    def _created(self, name: str) -> tuple[Any, list[Any]]:
        """A scenario's model, and its first-stage variables."""
        try:
            model = self._creator(name)
        except Exception as error:
            raise ModelError(
                f"The scenario creator failed for {name!r} ({type(error).__name__}: {error}). Check the name, and "
                "pass the creator's other arguments by keyword."
            ) from error
        nodes = getattr(model, "_mpisppy_node_list", None) if language_of(model) == "pyomo" else None
        if not nodes:
            raise ModelError(
                f"The scenario creator gave {name!r} no stages. It must return a Pyomo model on which "
                "mpisppy.utils.sputils.attach_root_node has been called."
            )
        if len(nodes) > 1:
            raise ModelError(
                f"The scenario {name!r} has {len(nodes) + 1} stages (its nodes are {listing(n.name for n in nodes)}), "
                "and from_scenario_creator takes two. Solve it with mpi-sppy."
            )
        # As in mpi-sppy's extensive form, which ties the supplementary variables and not the surrogates.
        root = nodes[0]
        decide = [var for var in root.nonant_vardata_list if var not in getattr(root, "surrogate_vardatas", ())]
        return model, decide + root.nonant_ef_suppl_vardata_list

    def _scenario(self, name: str) -> tuple[Any, Reading]:
        model, decide = self._created(name)
        return model, dialect("pyomo").read(model, decide, None)

    def _rebuilt(self, features: Floats) -> tuple[Any, Reading]:
        matches = np.flatnonzero((self.scenarios[NAME] == features[: len(self._varying)]).all(axis=1))
        if not matches.size:
            raise DataError("The creator builds only its own scenarios. Load one of those, by its position.")
        name = self._names[matches[0]]
        model, reading = self._scenario(name)
        solved = self._layout.padded(self._as_built).copy()
        solved[self._varying] = self.scenarios[NAME][matches[0]]
        if changed := self._layout.difference(solved, self._layout.numbers(reading)):
            raise ModelError(
                f"The creator now gives {name!r} another number at {changed!r} than it did at first. Seed its random "
                "numbers from the scenario's name."
            )
        return model, reading

    def read(self) -> Reading:
        layout, varying = self._layout, self._varying
        try:
            present = layout.numbers(dialect("pyomo").read(self.program, self.decide, None))
        except StructureChange:
            present = np.zeros(0)
        if not np.array_equal(present, layout.padded(self._as_built)):
            raise ModelError(
                "problem.program has been changed, but it is only the first scenario's model. Undo that, change the "
                "creator or its arguments, and call bp.from_scenario_creator again."
            )
        factors = signs(present[varying])
        form = layout.form(present, varying, factors, len(varying))
        binding = ByLabel(NAME, "the creator's model", (-np.inf, np.inf), False, self.uncertain[NAME])
        inputs = Inputs([binding], form.features, partial(_signed, factors))
        return BuiltReading("pyomo", layout, form, inputs, self._rebuilt)

    def variations(self, parameter: Any, step: float) -> Variations:
        raise ModelError(
            "A scenario creator's models share no Param. Call bp.from_scenario_creator again with another value of "
            "its argument, and compare the two results."
        )


def _signed(factors: Floats, features: Floats) -> None:
    features[len(factors) :] = factors[:, None] * features[: len(factors)]


def _probability(model: Any, name: str, count: int) -> float:
    """mpi-sppy takes a scenario without one as equally likely."""
    given = getattr(model, "_mpisppy_probability", "uniform")
    try:
        return 1 / count if given is None or given == "uniform" else float(given)
    except TypeError, ValueError:
        raise DataError(f"The probability of {name!r} is {given!r}. Give a number, or 'uniform'.") from None


def _made_unique(labels: list[str]) -> list[str]:
    """The two sides of a ranged constraint have one name."""
    earlier = pd.Series(labels).groupby(labels).cumcount()
    return [f"{label} ({count + 1})" if count else label for label, count in zip(labels, earlier)]
