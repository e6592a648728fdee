"""A progress bar for work that turns out to be slow, on a terminal or in a notebook only."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

DELAY_SECONDS = 2.0


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress(description: str, total: int | None = None) -> Iterator[Callable[[], None]]:
    """Yield a function to call once per step."""
    start, steps = time.monotonic(), 0
    bar: Any = None

    def step() -> None:
        nonlocal bar, steps
        steps += 1
        if bar is not None:
            bar.update()
        elif time.monotonic() - start > DELAY_SECONDS and _watched():
            from tqdm import tqdm

            bar = tqdm(desc=description, total=total, initial=steps, leave=False, unit="step")

    try:
        yield step
    finally:
        if bar is not None:
            bar.close()
