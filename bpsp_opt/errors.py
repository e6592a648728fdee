"""Every error that a user can cause, and the argument checks that many calls share."""

from collections.abc import Iterable
from itertools import islice
from numbers import Integral, Real
from typing import Any


class Error(Exception):
    """The parent of every error that bpsp_opt raises on purpose.

    Examples
    --------
    >>> try:
    ...     bp.CVaR(95)
    ... except bp.Error as error:
    ...     print(type(error).__name__)
    ModelError
    """


class ModelError(Error):
    """The statistical model, the program or an argument cannot be used as written.

    Examples
    --------
    >>> bp.CVaR(95)
    Traceback (most recent call last):
    bpsp_opt.errors.ModelError: ...level must be a number ...
    """


class DataError(Error):
    """Data or scenarios have wrong values, shapes or labels.

    Examples
    --------
    >>> bp.Scenarios({"demand": [4, 8], "price": [3, 2, 1]})
    Traceback (most recent call last):
    bpsp_opt.errors.DataError: ...
    """


class InfeasibleError(Error):
    """No decision meets the constraints.

    Examples
    --------
    >>> stock, demand = cp.Variable(name="stock"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(stock), [stock >= demand, stock <= 5])
    >>> bp.solve(bp.Problem(program, [stock], {"demand": demand}), bp.Scenarios({"demand": [4, 8]}))
    Traceback (most recent call last):
    bpsp_opt.errors.InfeasibleError: ...
    """


class SolverError(Error):
    """A fit did not converge, a solve failed, or the program is unbounded.

    Examples
    --------
    >>> sold, price = cp.Variable(name="sold"), cp.Parameter()
    >>> problem = bp.Problem(cp.Problem(cp.Maximize(price * sold)), [sold], {"price": price})
    >>> try:
    ...     bp.solve(problem, bp.Scenarios({"price": [4, 8]}))
    ... except bp.SolverError as error:
    ...     print("unbounded" in str(error))
    True
    """


class UnboundedError(SolverError):
    """The objective improves without limit."""


def listing(items: Iterable[Any], most: int = 6) -> str:
    """The first few items, for a message."""
    shown = [repr(item.item() if hasattr(item, "item") else item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")


def check_type(name: str, value: Any, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise ModelError(f"{name} must be {wanted}, not a {type(value).__name__}.")


def whole_number(name: str, value: Any, least: int = 1, most: float = float("inf")) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ModelError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    if int(value) > most:
        raise ModelError(f"{name} is {value:,}, past the limit of {most:,}. Use a smaller number.")
    return int(value)


def number_between(name: str, value: Any, low: float, high: float) -> float:
    """A number strictly between the two ends."""
    if isinstance(value, bool) or not isinstance(value, Real) or not low < float(value) < high:
        raise ModelError(f"{name} must be a number above {low:g} and below {high:g}, not {value!r}.")
    return float(value)
