"""Running workers, and judging their decisions on one common sample."""

import os
import pickle
import subprocess
import sys
import threading
import time
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import numpy as np

import bpsp_opt as bp

CACHE = Path(__file__).parent / ".cache"
REGRET = 1e-3


@dataclass
class Run:
    label: str
    seconds: float
    megabytes: float
    answer: object = None  # None if it was stopped or failed
    stages: dict = field(default_factory=dict)


def run(name, table, *arguments, limit=600.0):
    CACHE.mkdir(exist_ok=True)
    source, output, log = (CACHE / f"{part}-{os.getpid()}" for part in ("table", "output", "log"))
    source.write_bytes(pickle.dumps(table))
    output.unlink(missing_ok=True)
    command = [sys.executable, "-m", "benchmarks.worker", name, source, output, *map(str, arguments)]
    with log.open("w") as messages:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=messages, stderr=messages, cwd=CACHE.parents[1])
        timer = threading.Timer(limit, process.kill)
        timer.start()
        process.wait()
        seconds = time.perf_counter() - start
        timer.cancel()
    label = " ".join(map(str, arguments[1:]))
    if not output.exists():
        if seconds < limit:
            raise RuntimeError(f"{name} {label} failed:\n{log.read_text()[-3000:]}")
        return Run(label, seconds, np.nan)
    return Run(label, seconds, *pickle.loads(output.read_bytes()))


def cached(key, compute):
    path = CACHE / key
    if not path.exists():
        value = compute()
        CACHE.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(value))
    return pickle.loads(path.read_bytes())


class Judge:
    """Regret, as a share of the best value, on a large sample from a long NUTS run. Nothing here is timed."""

    def __init__(self, name):
        self.name, self.job = name, import_module(f"benchmarks.jobs.{name}")
        self.table = self.job.table(1, 0)
        if self.table is None:
            return
        self.values = cached(f"{name}-sample", self._sample)
        self.problem, self.scenarios = (
            bp.Problem(**self.job.cvxpy(self.table)),
            bp.Scenarios({self.job.NAME: self.values}),
        )
        self.best = cached(f"{name}-best", lambda: bp.solve(self.problem, self.scenarios).value)

    def _sample(self):
        if "scenarios" in self.table:
            return self.job.sample(self.table, 4096, np.random.default_rng(99))
        draws = {"newsvendor": 2**18, "portfolio": 2**17}.get(self.name, 2**14)
        return run(self.name, self.table, "reference", draws, limit=3600).answer.astype(np.float32)

    def regret(self, x):
        ends = np.cumsum([variable.size for variable in self.problem.decide])
        decision = {v.name(): part.reshape(v.shape) for v, part in zip(self.problem.decide, np.split(x, ends))}
        return abs(bp.evaluate(self.problem, decision, self.scenarios).value / self.best - 1)

    def draws_needed(self):
        """The fewest independent draws, a power of two, whose mean regret over several tries is under 0.1%."""

        def search():
            rng = np.random.default_rng(0)
            for draws in 2 ** np.arange(4, 16):
                samples = (
                    self.values[rng.integers(len(self.values), size=draws)]
                    for _ in range(16 if self.values[0].size < 20 or self.name == "staffing" else 2)
                )
                results = (bp.solve(self.problem, bp.Scenarios({self.job.NAME: sample})) for sample in samples)
                regrets = [self.regret(np.concatenate([np.ravel(x) for x in r.decision.values()])) for r in results]
                if np.mean(regrets) < REGRET:
                    break
            return int(draws)

        return cached(f"{self.name}-draws", search)
