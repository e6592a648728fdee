"""A solve in a process of its own, which can be ended when time is up.

Most solvers look at their clock only between iterations. On a large program their set-up, or a single
factorisation, can take many times the whole limit.
"""

import os
import pickle
import subprocess
import sys
import time
from collections.abc import Callable

from bpsp_opt import clock
from bpsp_opt.backends.answer import Answer
from bpsp_opt.errors import Error, SolverError

REPORTING = 0.4  # seconds past the deadline, for a solver that has stopped by itself to hand over its answer


def run(solve: Callable[[], Answer]) -> Answer:
    """`solve` must be picklable."""
    deadline = time.time() + clock.seconds_left()
    command = [sys.executable, "-c", f"import {__name__} as own; own.serve()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    request = pickle.dumps((solve, deadline))
    try:
        finished = subprocess.run(
            command, input=request, capture_output=True, env=environment, timeout=clock.seconds_left() + REPORTING
        )
    except subprocess.TimeoutExpired:
        return Answer("time_limit")
    if finished.returncode:
        raise SolverError(f"The solver's process failed: {finished.stderr.decode(errors='replace')[-300:]}")
    reply = pickle.loads(finished.stdout)
    if isinstance(reply, Error):
        raise reply
    return reply


def serve() -> None:
    """The other process's side."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # solvers print
        solve, deadline = pickle.load(sys.stdin.buffer)
        try:
            with clock.limit(max(deadline - time.time(), 1e-9)):
                pickle.dump(solve(), replies)
        except Error as error:
            pickle.dump(error, replies)
