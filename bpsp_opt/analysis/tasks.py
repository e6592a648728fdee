"""Independent tasks, here or on any `concurrent.futures` executor, with the same results either way."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from bpsp_opt import clock
from bpsp_opt.errors import Error, ModelError
from bpsp_opt.portable import PortableCall
from bpsp_opt.progress import progress


def _in_turn(function: Callable[[Any], Any], left: int, task: Any) -> Any:
    clock.check()
    with clock.portion(left):
        return function(task)


def _by_wall_clock(function: Callable[[Any], Any], deadline: float, task: Any) -> Any:
    """A worker may be on another machine, where only the time of day means the same."""
    if (seconds := deadline - time.time()) <= 0:
        raise clock.OutOfTime
    with clock.limit(seconds if math.isfinite(seconds) else None):
        return function(task)


def run_all(
    function: Callable[[Any], Any], tasks: Sequence[Any], executor: Executor | None, description: str
) -> list[Any]:
    """Each task's result, or the exception that it raised: one failure loses no other's work.

    Under a time limit the tasks share it, and one that would start too late fails at once.
    """
    if executor is None:
        calls: list[Callable[[], Any]] = [
            partial(_in_turn, function, len(tasks) - done, task) for done, task in enumerate(tasks)
        ]
    else:
        executor = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor  # a Dask client
        if not hasattr(executor, "submit"):
            raise ModelError(f"`executor` must be a concurrent.futures executor, not a {type(executor).__name__}.")
        timed = partial(_by_wall_clock, function, time.time() + clock.seconds_left())
        calls = [executor.submit(PortableCall(timed), task).result for task in tasks]
    results = []
    with progress(description, len(tasks)) as step:
        for call in calls:
            try:
                results.append(call())
            except Exception as error:
                results.append(error)
            step()
    if all(isinstance(result, Exception) for result in results):
        if isinstance(results[0], Error):
            raise results[0]
        raise ModelError(f"Every task failed; the first with {results[0]!r}.") from results[0]
    return results
