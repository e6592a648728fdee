"""`study`: each method's gaps against sample size, by simulation from a known truth."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from bpsp_opt import clock
from bpsp_opt.analysis.tasks import run_all
from bpsp_opt.arrays import Floats, quietly
from bpsp_opt.errors import Error, ModelError, check_type, whole_number
from bpsp_opt.inference.fit import fit
from bpsp_opt.methods import anytime
from bpsp_opt.methods.job import Job, Source
from bpsp_opt.methods.sampling.sampler import Sampler
from bpsp_opt.methods.solve import decide
from bpsp_opt.model.model import Model
from bpsp_opt.program.problem import Problem
from bpsp_opt.sampling import generator
from bpsp_opt.scenarios import Scenarios

METHODS = {"nvb": ("auto", "nvb"), "lcvb": ("auto", "lcvb"), "bayes": ("auto", "bayes"), "plug-in": ("mle", "auto")}
GAPS = ["value_error", "decision_error", "regret"]
TRUTH = 2, 1024, 1 << 16  # nominal seconds, and the least and most scenarios that stand for the truth
# Shares of the time left: for the best decision under the truth, and then for the runs.
TRUTH_SHARE, RUNS_SHARE = 0.2, 0.8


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


class _Reference:
    """The best decision under the truth, on one large sample from it."""

    def __init__(self, job: Job, truth: Source, seed: int) -> None:
        self.job = job
        with clock.share(TRUTH_SHARE):
            if isinstance(truth, Scenarios):
                self.batch = job.batch(truth)
            else:
                sampler = Sampler(job, truth, seed)
                self.batch = sampler.for_solving(sampler.to_solve(*TRUTH))
            best = anytime.decide(job, self.batch).x
        assert best is not None
        self.best, self.least = best, job.value(best, self.batch)

    def errors(self, x: Floats, value: float) -> tuple[float, float, float] | Exception:
        """In the order of `GAPS`."""
        try:
            with clock.overtime():
                regret = self.job.value(x, self.batch) - self.least
        except clock.OutOfTime as error:
            return error
        is_tie = abs(regret) <= 1e-12 * abs(self.least)
        return abs(value - self.least), 0.0 if is_tie else float(np.linalg.norm(x - self.best)), regret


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
            with clock.portion(len(methods) - len(found)):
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
    time_limit: float | None = None,
) -> Study:
    """Each method's errors against the length of the history, by simulation from a known truth.

    Parameters
    ----------
    problem
        Your program, as a `Problem`.
    truth
        The true source of scenarios.
    simulate, model
        `simulate(size, rng)` makes data, and `model(data)` a `Model`.
    sizes, replications
        The lengths of history, and how many histories of each.
    methods
        Among "nvb", "lcvb", "bayes" and "plug-in"; or a dict from names to (family, method).
    n_scenarios, seed
        As for `solve`.
    executor
        Any `concurrent.futures` executor, or a Dask client.
    time_limit
        Seconds for the whole call, which the runs share. One that gets no answer is listed in `failures`.

    Returns
    -------
    Study
        Its `table` has each error's mean by method and size, and `rates` the slope of log error on log size. `runs`
        has a row for each run, and `failures` has those that raised.

    Examples
    --------
    >>> def model(history):
    ...     belief = bp.Model()
    ...     mean = belief.latent("mean", bp.Normal(100, 30))
    ...     belief.observe("history", bp.Normal(mean, 10), history)
    ...     belief.predict("demand", bp.Normal(mean, 10))
    ...     return belief
    >>> def simulate(size, rng):
    ...     return rng.normal(100, 10, size)
    >>> truth = bp.Scenarios({"demand": simulate(500, np.random.default_rng(0))})
    >>> order, demand = cp.Variable(name="order"), cp.Parameter()
    >>> program = cp.Problem(cp.Minimize(order + 4 * cp.pos(demand - order)))
    >>> problem = bp.Problem(program, [order], {"demand": demand})
    >>> found = bp.study(problem, truth, simulate, model, sizes=[4, 64], methods=["nvb"], replications=3)
    >>> found.table.index.tolist()
    [('nvb', 4), ('nvb', 64)]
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
    work = partial(_replicate, problem, simulate, model, dict(methods), n_scenarios, seed)
    with clock.limit(time_limit):
        reference = _Reference(Job(problem, truth), truth, seed)
        with clock.share(RUNS_SHARE):
            answers = run_all(work, tasks, executor, "Replications")
        runs, failures = [], []
        for (size, replication), found in zip(tasks, answers):
            for name in methods:
                answer = found if isinstance(found, Exception) else found[name]
                errors = answer if isinstance(answer, Exception) else reference.errors(*answer)
                if isinstance(errors, Exception):
                    failures.append((name, size, replication, str(errors)))
                else:
                    runs.append((name, size, replication, *errors))
    if not runs:
        raise ModelError(f"Every run failed; the first with: {failures[0][-1]}")
    keys = ["method", "size", "replication"]
    return Study(pd.DataFrame(runs, columns=keys + GAPS), pd.DataFrame(failures, columns=[*keys, "error"]))
