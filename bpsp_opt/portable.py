"""Objects that reach other processes whole, with the lambdas that Pyomo rules and users' functions often are."""

from collections.abc import Callable
from typing import Any, Self

import cloudpickle


def _restored(kind: type, state: bytes) -> Any:
    restored: Any = object.__new__(kind)
    vars(restored).update(cloudpickle.loads(state))
    return restored


class Portable:
    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (type(self), cloudpickle.dumps(vars(self)))

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin


class PortableCall(Portable):
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self.function = function

    def __call__(self, argument: Any) -> Any:
        return self.function(argument)
