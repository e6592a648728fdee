"""The record of what a solve did, which also goes to the logger "bpsp_opt"."""

import logging
import time
from typing import NamedTuple

LOGGER = logging.getLogger("bpsp_opt")


class Step(NamedTuple):
    step: str
    scenarios: int
    outcome: str
    reason: str
    seconds: float


class Trace:
    """Each step is timed from the end of the one before."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._passed_over: set[tuple[str, str]] = set()
        self._last = time.perf_counter()

    def record(self, step: str, scenarios: int, outcome: str, reason: str = "") -> None:
        now = time.perf_counter()
        self.steps.append(Step(step, scenarios, outcome, reason, now - self._last))
        LOGGER.info(
            "%s, %d scenarios: %s%s (%.3f s)", step, scenarios, outcome, reason and f": {reason}", now - self._last
        )
        self._last = now

    def pass_over(self, step: str, scenarios: int, outcome: str, reason: str) -> None:
        """A refusal is recorded once, however many samples it holds for."""
        if (step, reason) not in self._passed_over:
            self._passed_over.add((step, reason))
            self.record(step, scenarios, outcome, reason)
