"""Chunks of draws on several cores. NumPy releases the GIL, and no result depends on the number of threads."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import Any

from bpsp_opt.cores import usable_cores

MAX_THREADS = 4


def in_threads(function: Callable[[Any], Any], parts: Sequence[Any], most: int = MAX_THREADS) -> list[Any]:
    """The function of each part, under the caller's deadline. After an error, no further part is begun."""
    threads = 1 if len(parts) == 1 else min(most, usable_cores())
    if threads == 1:
        return [function(part) for part in parts]
    context = copy_context()
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda part: context.copy().run(function, part), parts))
