"""Integer programs, service levels and large LPs against their extensive forms: python -m benchmarks.integers"""

import argparse
import time
from dataclasses import replace
from functools import partial

import numpy as np

import bpsp_opt as bp
from benchmarks.calls import Case
from benchmarks.jobs import hard, twenty_term
from bpsp_opt import clock
from bpsp_opt.backends import clarabel
from bpsp_opt.backends.highs import Highs
from bpsp_opt.program.structure import Structure
from bpsp_opt.reformulate.averages import extensive_forms

DEFAULT_GAP = 1e-4  # HiGHS's own


def large_cvar():
    case = Case("cvxpy", 2000)
    return case.problem(risk=bp.CVaR(0.9)), case.exact


def freight():
    table = twenty_term.table(1, 0)
    return table and (bp.Problem(**twenty_term.cvxpy(table)), bp.Scenarios({"rhs": table["scenarios"]}))


# Each job, and the ratio at which its peer is stopped. Without one, there is no peer.
JOBS = {
    **{name: (partial(hard.published, name), 20) for name in ("sslp_5_25_50", "sslp_10_50_50")},
    "sslp_10_50_500": (partial(hard.published, "sslp_10_50_500"), None),
    **{name: (partial(hard.published, name), 2) for name in ("sizes5", "dcap233_200")},
    "roster": (hard.roster, 5),
    "roster_whole_agency": (partial(hard.roster, whole_agency=True), 5),
    "roster_average": (partial(hard.roster, "average"), 5),
    "roster_chance": (partial(hard.roster, "chance"), None),
    "facility": (hard.facility, 5),
    "lot_sizes": (hard.lot_sizes, 5),
    "fill_rates_280": (partial(hard.fill_rates, 280), 20),
    "fill_rates_2000": (partial(hard.fill_rates, 2000), None),
    "packs_2000": (partial(hard.packs, 2000), 20),
    "cvar_2000": (large_cvar, None),
    **{name: (partial(hard.published, name), 10) for name in ("ssn", "storm")},
    "20term": (freight, 10),
    "roster_variant": (partial(hard.roster, variant=1), None),
    "roster_average_variant": (partial(hard.roster, "average", variant=1), None),
    "roster_chance_variant": (partial(hard.roster, "chance", variant=1), None),
    "facility_variant": (partial(hard.facility, 1), None),
    "lot_sizes_variant": (partial(hard.lot_sizes, 1), None),
}


def extensive_form(result):
    """On the result's own scenarios, in the user's units."""
    job = result.job
    average, coupling = job.batch(result.scenarios).average.merged(), job.limits.coupling
    structure = Structure(job.limits.program.original)
    return extensive_forms(structure, [average], coupling and replace(coupling, average=average))[1][0]


def peer(instance, gap, limit):
    """The fastest solver's name and seconds, which leave out building the program. No name if all were stopped."""
    solvers = {"HiGHS": lambda: Highs(instance, mip_rel_gap=gap).solve()}
    if not instance.integer.any():
        solvers = {
            "Clarabel": partial(clarabel.solve, instance),
            "HiGHS, interior point": lambda: Highs(instance, solver="ipm").solve(),
            "HiGHS, simplex": lambda: Highs(instance, solver="simplex").solve(),
        }
    fastest = None
    for name, solve in solvers.items():
        start = time.perf_counter()
        with clock.limit(limit):
            has_ended = solve().ending == "converged"
        if has_ended and (seconds := time.perf_counter() - start) < limit:
            fastest, limit = name, seconds
    return fastest, limit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help="by default, all")
    parser.add_argument("--limit", type=float, default=150, help="seconds after which a peer is stopped; 0 for no peer")
    arguments = parser.parse_args()
    print("| Job | Scenarios | Value | Gap | Ours | Peer | Ratio |\n" + "| --- " * 7 + "|")
    for name in arguments.jobs:
        build, ratio = JOBS[name]
        if (job := build()) is None:
            continue
        start = time.perf_counter()
        result = bp.solve(*job)
        seconds, against = time.perf_counter() - start, "- | -"
        if ratio and arguments.limit:
            gap, limit = max(result.gap, DEFAULT_GAP), min(ratio * seconds, arguments.limit)
            solver, theirs = peer(extensive_form(result), gap, limit)
            over = "over " * (solver is None)
            against = f"{over}{theirs:.1f} s{f', {solver}' * bool(solver)} | {over}{theirs / seconds:.1f}x"
        value = f"{result.value:,.{1 if np.abs(result.value) < 1e4 else 0}f}"
        print(
            f"| {name} | {len(result.scenarios):,} | {value} | {100 * result.gap:.2f}% | {seconds:.1f} s | {against} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
