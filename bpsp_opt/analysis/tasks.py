"""Independent tasks, here or on any `concurrent.futures` executor, with the same results either way."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from bpsp_opt.errors import Error, ModelError
from bpsp_opt.portable import PortableCall
from bpsp_opt.progress import progress


def run_all(
    function: Callable[[Any], Any], tasks: Sequence[Any], executor: Executor | None, description: str
) -> list[Any]:
    """Each task's result, or the exception that it raised: one failure loses no other's work."""
    if executor is None:
        calls: list[Callable[[], Any]] = [partial(function, task) for task in tasks]
    else:
        executor = executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor  # a Dask client
        if not hasattr(executor, "submit"):
            raise ModelError(f"`executor` must be a concurrent.futures executor, not a {type(executor).__name__}.")
        calls = [executor.submit(PortableCall(function), task).result for task in tasks]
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
