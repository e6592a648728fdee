"""python -m benchmarks.posteriors [JOB ...] [update] [scaling]. docs/posteriors.md gives the method."""

import argparse
import compileall
import subprocess
import sys
import time
from pathlib import Path
from select import select
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import numpy as np

import bpsp_opt as bp
from benchmarks.jobs import inventory
from benchmarks.posteriors.ours import build
from benchmarks.posteriors.tables import JOBS, record

PILOT = 1000  # NUTS draws in each chain, from which it is reckoned how many give our effective size


def whole_process(job, *draws, limit=np.inf):
    """Seconds until the draws exist, and their least effective size; which is NaN if it was stopped at `limit`."""
    command = [sys.executable, "-m", "benchmarks.posteriors.worker", job, *map(str, draws)]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=Path(__file__).parents[2]) as process:
        if limit < np.inf and not select([process.stdout], [], [], limit)[0]:
            process.kill()
            return limit, np.nan
        process.stdout.readline()
        return time.perf_counter() - start, float(process.stdout.readline())


def exact(job, limit):
    ours, wanted = whole_process(job)
    draws = PILOT
    theirs, size = whole_process(job, draws, limit=limit)
    for _ in range(3):
        if not (size < wanted / 1.1 or size > 1.1 * wanted) or (draws > PILOT and size > wanted):
            break
        draws = int(np.ceil(draws * min(wanted / size, 2 if draws > PILOT else np.inf)))
        theirs, size = whole_process(job, draws, limit=limit)
    bound = "at least " * (not size > wanted / 1.1)
    print(
        f"| {job} | {wanted:,.0f} | {ours:.1f} s | {size:,.0f} | {theirs:.1f} s | {bound}{theirs / ours:.1f}x |",
        flush=True,
    )
    return theirs / ours


def timed(function, *arguments, **options):
    """The median seconds of three calls, and the result."""
    seconds = []
    for _ in range(3):
        start = time.perf_counter()
        result = function(*arguments, **options)
        seconds.append(time.perf_counter() - start)
    return np.median(seconds), result


def update():
    def inventories(scale, days):
        table = inventory.table(scale, 0, days)
        shorter = table | {key: table[key][:-1] for key in ("sales", "weekday", "promotion")}
        return inventory.model(shorter), inventory.model(table)

    counts = record("local_level")["data"]["y"]
    for name, (before, after) in {
        "inventory, 200 series x 91 days": inventories(1, 91),
        "inventory, 2,000 series x 364 days": inventories(10, 364),
        "local level, 50 series x 100 days": [build("local_level", {"y": y}) for y in (counts[:-1], counts)],
    }.items():
        earlier = bp.fit(before)
        (cold, fresh), (warm, updated) = timed(bp.fit, after), timed(bp.fit, after, start=earlier)
        with TemporaryDirectory() as folder:
            earlier.save(Path(folder) / "fit.npz")
            stored = timed(bp.fit, after, start=bp.load(Path(folder) / "fit.npz", before))[0]
        gap = np.abs((updated.q.mean - fresh.q.mean) / fresh.q.sd).max()
        print(
            f"| {name} | {cold:.3f} s | {warm:.3f} s | {cold / warm:.1f}x | {cold / stored:.1f}x | {gap:.2f} sd |",
            flush=True,
        )


def scaling():
    """Series that each have two modes."""
    for series in (100, 1000):
        model = bp.Model()
        parts = [bp.Poisson(model.latent("rate", bp.Gamma(2, 0.08), series)), bp.NegativeBinomial(25, 2)]
        model.observe("sales", bp.Mixture([0.8, 0.2], parts), np.tile([[9], [11], [10], [41], [38], [40]], series))
        print(f"| {series:,} series | {timed(lambda m: bp.fit(m, 'meanfield').refine(), model)[0]:.2f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=[*JOBS, "update", "scaling"])
    parser.add_argument("--limit", type=float, default=120, help="seconds, after which NUTS is stopped")
    options = parser.parse_args()
    compileall.compile_dir(Path(bp.__file__).parent, quiet=1)  # as pip does, and has done for NumPyro
    ratios = [exact(job, options.limit) for job in options.jobs if job in JOBS and record(job)]
    if ratios:
        print(f"Geometric mean: {geometric_mean(ratios):.1f}x")
    for part in (update, scaling):
        if part.__name__ in options.jobs:
            part()
