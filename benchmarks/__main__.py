"""Prints the benchmark's tables as Markdown. Needs the `bench` extra; see docs/performance.md."""

import argparse
import compileall
import platform
import subprocess
import sys
import timeit
from functools import partial
from importlib import import_module
from os import cpu_count
from pathlib import Path

import numpy as np

import bpsp_opt
from benchmarks.harness import Judge, run

JOBS = {
    "newsvendor": ["nvb", "lcvb", "bayes"],
    "inventory": ["nvb", "lcvb", "bayes"],
    "inventory_continuous": ["nvb", "lcvb", "bayes"],
    "inventory_large": ["nvb"],
    "car_parts": ["nvb"],
    "staffing": ["nvb", "bayes"],
    "network": ["nvb", "lcvb"],
    "twenty_term": ["given"],
    "portfolio": ["nvb", "bayes"],
}
SOLVERS = {"car_parts": ["HIGHS"], "staffing": ["HIGHS"], "portfolio": ["CLARABEL"]}
SAME_SCENARIOS = {"inventory": 2048, "network": 2048, "staffing": 512, "portfolio": 8192}


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def header(title, *cells):
    print(f"\n### {title}\n")
    row(*cells)
    row(*["---"] * len(cells))


def typical(first, again, key=lambda each: each.seconds, count=3):
    """The median of `count` runs, if they are short."""
    runs = [first, *(again() for _ in range((count - 1) * (first.seconds < 3)))]
    return sorted(runs, key=key)[len(runs) // 2]


def ours(name, table, interface, method, **options):
    again = partial(run, name, table, "ours", interface, method)
    return typical(again(), again, **options)


def solving(each):
    return each.stages["fit"] + each.stages["solve"] if each.stages else each.seconds


def fastest(name, table, choices, limit):
    """Each peer runs only for as long as it could still be the fastest."""
    best = None
    for choice in choices:
        this = run(name, table, "peer", *choice, limit=limit if best is None else best.seconds)
        best = this if best is None or this.answer is not None else best
    return best


def timing(each):
    if each.answer is None:
        return f"over {each.seconds:.0f} s"
    return f"{each.seconds:.2f} s ({' + '.join(f'{seconds:.2f}' for seconds in each.stages.values())})"


def ratio(peer, seconds, peer_seconds=None):
    return f"{'over ' * (peer.answer is None)}{(peer_seconds or peer.seconds) / seconds:.1f}x"


def pipelines(judges, limit):
    header(
        "From history to decision",
        "Job",
        "Method",
        "Ours (import + fit + solve)",
        "Best peer",
        "Peer's time",
        "Ratio",
        "Regret: ours, peer",
        "Peak MB: ours, peer",
    )
    ratios, twenty_term = [], {}
    for name, judge in judges.items():
        solvers, peers = SOLVERS.get(name, ["CLARABEL", "HIGHS"]), {}
        draws = len(judge.table["scenarios"]) if "scenarios" in judge.table else judge.draws_needed()
        for method in JOBS[name]:
            kind = {"bayes": "nuts", "given": "given"}.get(method, "svi")
            if kind not in peers:
                inferences = ["nutpie"] * (kind == "nuts" and hasattr(judge.job, "pymc_model")) + [kind]
                peers[kind] = fastest(name, judge.table, [(i, s, draws) for i in inferences for s in solvers], limit)
                solvers = peers[kind].label.split()[1:2]  # the faster solver is now known
            mine, peer = ours(name, judge.table, "cvxpy", method), peers[kind]
            regrets = ", ".join(
                "-" if r.answer is None else f"{100 * judge.regret(r.answer):.3f}%" for r in (mine, peer)
            )
            row(
                name,
                method,
                timing(mine),
                peer.label,
                timing(peer),
                ratio(peer, mine.seconds),
                regrets,
                f"{mine.megabytes:.0f}, {peer.megabytes:.0f}",
            )
            if method == JOBS[name][0]:
                ratios.append(peer.seconds / mine.seconds)
            if method == "given":
                twenty_term[name] = mine, peer
    print(f"\nGeometric mean of the first rows: {np.exp(np.mean(np.log(ratios))):.1f}x. Least: {min(ratios):.1f}x.")
    return twenty_term


def same_scenarios(judges, limit, known):
    header("The solve alone, on the same scenarios", "Job", "Scenarios", "Ours", "Best peer", "Peer's time", "Ratio")
    for name, judge in judges.items():
        if name in SAME_SCENARIOS:
            table = {**judge.table, "scenarios": judge.values[: SAME_SCENARIOS[name]].astype(float)}
            solvers = SOLVERS.get(name, ["CLARABEL", "HIGHS"]) + ["mpi-sppy"] * (name != "portfolio")
            mine = ours(name, table, "cvxpy", "given", key=solving, count=15)
            peer = fastest(name, table, [("given", s, 0) for s in solvers], limit)
            peer = typical(peer, partial(run, name, table, "peer", *peer.label.split()), solving, 15)
        elif name in known:
            table, (mine, peer) = judge.table, known[name]
        else:
            continue
        seconds, peer_seconds = solving(mine), solving(peer)
        row(
            name,
            str(len(table["scenarios"])),
            f"{seconds:.3f} s",
            peer.label.split()[1],
            f"{peer_seconds:.3f} s",
            ratio(peer, seconds, peer_seconds),
        )


def variations(names):
    header(
        "Other interfaces, sizes and data (ours alone, first method)",
        "Job",
        "CVXPY",
        "Pyomo",
        "Plug-in",
        "A tenth",
        "Ten times",
        "Untuned variant",
    )
    for name in names:
        job, method = import_module(f"benchmarks.jobs.{name}"), JOBS[name][0]
        if job.table(1, 0) is None:
            continue
        cells = []
        for interface, scale, variant in [
            ("cvxpy", 1, 0),
            ("pyomo", 1, 0),
            ("cvxpy-plugin", 1, 0),
            ("cvxpy", 0.1, 0),
            ("cvxpy", 10, 0),
            ("cvxpy", 1, 1),
        ]:
            if method == "given" and "plugin" in interface:
                cells.append("-")
                continue
            each = run(name, job.table(scale, variant), "ours", interface, method)
            cells.append(f"{each.seconds:.2f} s, {each.megabytes:.0f} MB")
        row(name, *cells)


def warm():
    job = import_module("benchmarks.jobs.newsvendor")
    table = job.table(1, 0)
    header("A warm newsvendor fit and solve", "Interface", "nvb", "lcvb", "bayes")
    for interface in ("cvxpy", "pyomo"):
        problem = bpsp_opt.Problem(**getattr(job, interface)(table))
        calls = [
            lambda m=method, p=problem: bpsp_opt.solve(p, bpsp_opt.fit(job.model(table)), m)
            for method in JOBS["newsvendor"]
        ]
        row(interface, *(f"{1000 * np.median(timeit.repeat(call, number=1, repeat=9)):.0f} ms" for call in calls))


def published():
    job = import_module("benchmarks.jobs.twenty_term")
    if (table := job.table(1, 0)) is not None:
        result = bpsp_opt.solve(bpsp_opt.Problem(**job.cvxpy(table)), bpsp_opt.fit(job.model(table)), n_scenarios=2048)
        header("20term, on fresh scenarios", "Ours", "Published lower bound", "Published upper bound")
        row(f"{result.value:,.0f} ± {result.stderr:.0f}", "254,299 ± 39", "254,312 ± 6")


def imports():
    def seconds(modules):
        code = f"import time; start = time.perf_counter(); import {modules}; print(time.perf_counter() - start)"
        return np.median([float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(7)])

    header("Import", "bpsp_opt", "Its NumPy, SciPy and pandas")
    base = "numpy, pandas, scipy.special, scipy.sparse.csgraph"
    row(f"{seconds('bpsp_opt'):.2f} s", f"{seconds(base):.2f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help="by default, all")
    parser.add_argument("--limit", type=float, default=600, help="seconds after which a peer is stopped")
    parser.add_argument("--tables", nargs="+", default=["peers", "variations", "published", "warm"])
    arguments = parser.parse_args()
    for folder in (Path(bpsp_opt.__file__).parent, Path(__file__).parent):
        compileall.compile_dir(folder, quiet=1)
    print(f"{platform.platform()}, {cpu_count()} cores, Python {platform.python_version()}")
    if "peers" in arguments.tables:
        judges = {name: judge for name in arguments.jobs if (judge := Judge(name)).table is not None}
        same_scenarios(judges, arguments.limit, pipelines(judges, arguments.limit))
    if "variations" in arguments.tables:
        variations(arguments.jobs)
    if "published" in arguments.tables:
        published()
    if "warm" in arguments.tables:
        warm()
        imports()


if __name__ == "__main__":
    main()
