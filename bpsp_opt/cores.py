"""How many threads the library's own pools may use. No result depends on it."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def usable_cores() -> int:
    """The cores that this process may use, or fewer if one of the usual variables says so."""
    asked = (os.environ.get(name, "").partition(",")[0].strip() for name in THREAD_COUNTS)
    return min([os.process_cpu_count() or 1, *(int(count) for count in asked if count.isdecimal() and int(count))])


def on_all_cores[T, R](function: Callable[[T], R], items: Sequence[T]) -> Iterator[R]:
    """`map` in threads, for independent solves that release the GIL, as HiGHS's do."""
    if (threads := min(len(items), usable_cores())) < 2:
        yield from map(function, items)
        return
    contexts = [copy_context() for _ in items]  # they hold the deadline
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(lambda context, item: context.run(function, item), contexts, items)
