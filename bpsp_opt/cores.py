"""How many threads the library's own pools may use. No result depends on it."""

import os

THREAD_COUNTS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


def usable_cores() -> int:
    """The machine's cores, or fewer if one of the usual variables says so."""
    asked = (os.environ.get(name, "").partition(",")[0].strip() for name in THREAD_COUNTS)
    return min([os.cpu_count() or 1, *(int(count) for count in asked if count.isdecimal() and int(count))])
