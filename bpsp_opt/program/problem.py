"""`Problem`: the user's program, with what is decided when, and what is uncertain."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

from bpsp_opt.errors import ModelError
from bpsp_opt.portable import Portable
from bpsp_opt.program.reading import Reading
from bpsp_opt.program.relaxations import Chance, OnAverage
from bpsp_opt.program.variations import Variations
from bpsp_opt.risk.measure import Risk
from bpsp_opt.scenarios import Scenarios


def language_of(item: Any) -> str | None:
    """ "pyomo" or "cvxpy", for an object of either. Neither is imported to find out."""
    modules = {kind.__module__.partition(".")[0] for kind in type(item).__mro__}
    return next((name for name in ("pyomo", "cvxpy") if name in modules and name in sys.modules), None)


def as_list(items: Any) -> list[Any]:
    return list(items) if language_of(items) is None and hasattr(items, "__iter__") else [items]


def checked_uncertain(uncertain: Any) -> dict[str, Any]:
    if not isinstance(uncertain, Mapping) or not all(isinstance(name, str) for name in uncertain):
        raise ModelError("`uncertain` must map names to parameters, as in {'demand': m.demand}.")
    return dict(uncertain)


class Problem(Portable):
    """Your optimisation model, with what is uncertain in it and what must be decided first.

    Every call that takes a problem reads the program's data afresh, so you may change its parameters between calls.

    Parameters
    ----------
    program
        A Pyomo `ConcreteModel` or a `cvxpy.Problem`, written for one scenario.
    decide
        The variables that are fixed before the outcome is known.
    uncertain
        A dict from the name of each latent or outcome to the mutable `Param` or the `Parameter` that it fills.
    recourse
        The variables that are chosen once the outcome is known, or "rest" for all that are not in `decide`.
    relax
        `Chance` and `OnAverage` objects, for the constraints that need not hold in every scenario.
    risk
        A risk measure to take the place of the mean: `CVaR`, `Entropic` or `Robust`.
    time
        Makes this a plan over several periods, in which no period knows the future. Give an ordered Pyomo `Set` of
        periods. Or, in either language, list the variables and uncertain values whose first axis is time, with
        `(component, axis)` for any other axis.

        A `decide` entry of a period is chosen knowing the outcomes before that period, and a `recourse` entry knows
        that period's too. A `decide` variable without time is fixed now, and a `recourse` one at the end. What carries
        over, such as stock, is found from the constraints. `solve` then returns a `PolicyResult`.

        The program must be linear, with or without integers, and have at most 1,000 periods. It cannot have a `risk`
        or a `Chance`, but it may ask for a fill rate with `OnAverage`.

    Examples
    --------
    >>> m = pyo.ConcreteModel()
    >>> m.demand = pyo.Param(mutable=True, initialize=0)
    >>> m.order, m.short = pyo.Var(bounds=(0, None)), pyo.Var(bounds=(0, None))
    >>> m.cover = pyo.Constraint(expr=m.order + m.short >= m.demand)
    >>> m.cost = pyo.Objective(expr=m.order + 4 * m.short)
    >>> problem = bp.Problem(m, decide=[m.order], uncertain={"demand": m.demand}, recourse=[m.short])
    >>> bp.solve(problem, bp.Scenarios({"demand": [2, 4, 6, 8, 10]})).decision
    {'order': 8.0}
    """

    def __init__(
        self,
        program: Any,
        decide: Any,
        uncertain: Mapping[str, Any],
        recourse: Any = (),
        relax: Any = (),
        risk: Risk | None = None,
        time: Any = None,
    ) -> None:
        self.language = language_of(program)
        if self.language is None:
            raise ModelError(f"The program must be a Pyomo ConcreteModel or a cvxpy.Problem, not {program!r}.")
        if isinstance(decide, str) or (isinstance(recourse, str) and recourse != "rest"):
            raise ModelError("`decide` and `recourse` list variables, not names. Only recourse='rest' is text.")
        self.program, self.uncertain = program, checked_uncertain(uncertain)
        self.decide = as_list(decide)
        self.recourse = None if isinstance(recourse, str) else as_list(recourse)  # None is "rest"
        self.relax, self.risk, self.time = as_list(relax), risk, time
        if wrong := [item for item in self.relax if not isinstance(item, Chance | OnAverage)]:
            raise ModelError(f"`relax` lists bp.Chance and bp.OnAverage objects, not {wrong[0]}. Wrap it in one.")
        if not isinstance(risk, Risk | None):
            raise ModelError(f"`risk` must be a risk measure such as bp.CVaR(0.95), or None, not {risk!r}.")
        if not self.decide:
            raise ModelError("`decide` is empty. List the variables to fix before the outcome is known.")
        self._reader().check(self.program, self.decide, self.recourse, self.uncertain)

    def _reader(self) -> Any:
        return import_module(f"bpsp_opt.program.{self.language}.reader")

    def read(self) -> Reading:
        return self._reader().read(self.program, self.decide, self.recourse, self.uncertain)

    def read_for(self, source: Scenarios | Callable[[int], Scenarios]) -> Reading:
        """`source` is the scenarios, or draws some. Only a builder's reading depends on where its data lie."""
        return self.read()

    def variations(self, parameter: Any, step: float) -> Variations:
        """This problem with each entry of a certain parameter raised by `step`."""
        return import_module(f"bpsp_opt.program.{self.language}.variations").variations(self, parameter, step)

    @staticmethod
    def from_builder(
        build: Callable[..., Any],
        decide: Any,
        uncertain: Mapping[str, Any],
        recourse: Any = (),
        relax: Any = (),
        **options: Any,
    ) -> Problem:
        """A problem from your function that builds a Pyomo or CVXPY model out of plain numbers.

        The function may compute its coefficients from the data in any way. Where fresh builds show them to be
        affine in the data, a few dozen builds serve any number of scenarios. Otherwise each scenario is built.
        A model whose constraints change with the data, and not only its numbers, is refused.

        Parameters
        ----------
        build
            `build(**data)` gives the model for one scenario.
        decide
            The names of the variables that are fixed before the outcome is known.
        uncertain
            Each uncertain argument's name, which is also the outcome's, to an example of it: a number, array,
            list, dict, Series or DataFrame. The builder gets its data in the same form.
        recourse
            The names of the variables that are chosen afterwards, or "rest".
        relax
            As for `Problem`, with each constraint given by its name.
        **options
            Other arguments of `Problem`, such as `risk`. `time` takes names: that of a Pyomo Set, or
            those of the variables and arguments that have a time axis.

        Returns
        -------
        Problem
            Its `program` is the model for the examples, in which `solve` leaves the decision.

        Examples
        --------
        >>> import cvxpy as cp
        >>> def build(demand):
        ...     order = cp.Variable(name="order", nonneg=True)
        ...     return cp.Problem(cp.Minimize(order + 4 * cp.pos(float(demand) - order)))
        >>> problem = bp.Problem.from_builder(build, decide=["order"], uncertain={"demand": 7.0})
        >>> bp.solve(problem, bp.Scenarios({"demand": [6, 8]})).decision
        {'order': 8.0}
        """
        built = import_module("bpsp_opt.program.builders.problem").BuiltProblem
        return built(build, decide, uncertain, recourse, relax, **options)

    def __repr__(self) -> str:
        return f"Problem({self.language}, uncertain: {', '.join(self.uncertain)})"
