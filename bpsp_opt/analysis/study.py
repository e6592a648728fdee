"""`study`: each method's gaps against sample size, by simulation from a known truth."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt.analysis.tasks import run_all
from bpsp_opt.arrays import quietly
from bpsp_opt.errors import Error, ModelError, check_type, whole_number
from bpsp_opt.inference.fit import fit
from bpsp_opt.methods.job import Job, Source
from bpsp_opt.methods.sampler import Sampler
from bpsp_opt.methods.solve import decide
from bpsp_opt.model.model import Model
from bpsp_opt.program.problem import Problem
from bpsp_opt.sampling import generator
from bpsp_opt.scenarios import Scenarios

METHODS = {"nvb": ("auto", "nvb"), "lcvb": ("auto", "lcvb"), "bayes": ("auto", "bayes"), "plug-in": ("mle", "auto")}
GAPS = ["value_error", "decision_error", "regret"]


@dataclass(repr=False)
class Study:
    """`runs` has a row per size, replication and method; `failures` has those that raised."""

    runs: pd.DataFrame
    failures: pd.DataFrame

    @property
    def table(self) -> pd.DataFrame:
        """Each gap's mean and standard error, by method and size."""
        groups = self.runs.groupby(["method", "size"], sort=False)[GAPS]
        return groups.mean().join(groups.sem().add_suffix("_stderr")).sort_index()

    @property
    @quietly
    def rates(self) -> pd.DataFrame:
        """The slope of log gap on log size, and its standard error. Theory gives -1/2, -1/2 and -1."""
        rows: dict[str, dict[str, Any]] = {}
        for method, table in self.table.groupby("method"):
            sizes = np.log(table.index.get_level_values("size").to_numpy(dtype=float))
            leverage = (sizes - sizes.mean()) / np.sum((sizes - sizes.mean()) ** 2)
            for gap in GAPS:
                rows.setdefault(method, {})[gap] = leverage @ np.log(table[gap])
                rows[method][f"{gap}_stderr"] = np.linalg.norm(leverage * table[f"{gap}_stderr"] / table[gap])
        return pd.DataFrame.from_dict(rows, orient="index")

    def __repr__(self) -> str:
        failed = f"\n{len(self.failures)} runs failed: see .failures" if len(self.failures) else ""
        return (
            f"{self.table.to_string(float_format='{:.3g}'.format)}\n\nRates\n{self.rates.round(2).to_string()}{failed}"
        )


def _replicate(
    problem: Problem,
    simulate: Callable[..., Any],
    build: Callable[..., Model],
    methods: Any,
    n_scenarios: int | None,
    seed: int,
    task: tuple[int, int],
) -> dict[str, Any]:
    """By method: the decision and its reported value, or the error."""
    rng = generator(seed, *task)
    model, own_seed, fits = build(simulate(task[0], rng)), int(rng.integers(2**31)), {}
    found: dict[str, Any] = {}
    for name, (family, method) in methods.items():
        try:
            if family not in fits:
                fits[family] = fit(model, family, own_seed)
            result = decide(problem, fits[family], method, n_scenarios=n_scenarios, seed=own_seed)
            found[name] = result.x, result.assessment.value
        except Error as error:
            found[name] = error
    return found


def study(
    problem: Problem,
    truth: Source,
    simulate: Callable[[int, np.random.Generator], Any],
    model: Callable[[Any], Model],
    sizes: Sequence[int],
    methods: Sequence[str] | Mapping[str, tuple[str, Any]] = tuple(METHODS),
    replications: int = 30,
    n_scenarios: int | None = None,
    executor: Executor | None = None,
    seed: int = 0,
) -> Study:
    """`simulate(size, rng)` makes data, `model(data)` a Model, and `truth` is the true source of scenarios.

    `methods` are among "nvb", "lcvb", "bayes" and "plug-in", or a dict from names to (family, method).
    """
    check_type("`sizes`", sizes, Iterable, "a list of sample sizes")
    check_type("`methods`", methods, list | tuple | Mapping, "a list of names, or a dict")
    if not isinstance(methods, Mapping):
        if unknown := set(methods) - set(METHODS):
            raise ModelError(
                f"The methods {sorted(unknown)} are unknown. Use {list(METHODS)}, or a dict of (family, method)."
            )
        methods = {name: METHODS[name] for name in methods}
    tasks = [
        (whole_number("A size", n), r) for n in sizes for r in range(whole_number("replications", replications, 2))
    ]
    job = Job(problem, truth)
    if isinstance(truth, Scenarios):
        batch = job.batch(truth)
    else:
        sampler = Sampler(job, truth, seed)
        batch = sampler.for_solving(sampler.affordable(2, 1024, 1 << 16, solving=True))
    best = job.decide(batch).x
    least, runs, failures = job.value(best, batch), [], []
    work = partial(_replicate, problem, simulate, model, dict(methods), n_scenarios, seed)
    for (size, replication), found in zip(tasks, run_all(work, tasks, executor, "Replications")):
        for name in methods:
            answer = found if isinstance(found, Exception) else found[name]
            if isinstance(answer, Exception):
                failures.append((name, size, replication, str(answer)))
                continue
            x, value = answer
            regret = job.value(x, batch) - least
            distance = 0.0 if abs(regret) <= 1e-12 * abs(least) else np.linalg.norm(x - best)  # optima may tie
            runs.append((name, size, replication, abs(value - least), distance, regret))
    if not runs:
        raise ModelError(f"Every run failed; the first with: {failures[0][-1]}")
    keys = ["method", "size", "replication"]
    return Study(pd.DataFrame(runs, columns=keys + GAPS), pd.DataFrame(failures, columns=[*keys, "error"]))
