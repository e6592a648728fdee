"""One side of one job, as a whole process: python -m benchmarks.worker JOB TABLE OUTPUT ROLE ARGUMENT..."""

import pickle
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

stages, _last = {}, time.perf_counter()


def stage(name):
    global _last
    stages[name], _last = time.perf_counter() - _last, time.perf_counter()


def flat(decision):
    return np.concatenate([np.ravel(values) for values in decision.values()])


def ours(job, t, interface, method):
    """From the table to the decision; or, with the method "given", from the table's scenarios."""
    import bpsp_opt as bp

    import_module("pyomo.environ" if "pyomo" in interface else "cvxpy")
    if "plugin" in interface:
        import_module("bpsp_opt.plugin")
    stage("import")
    source = bp.Scenarios({job.NAME: t["scenarios"]}) if method == "given" else bp.fit(job.model(t))
    stage("fit")
    arguments = getattr(job, interface.removesuffix("-plugin"))(t)
    if interface == "cvxpy-plugin":
        program = arguments.pop("program")
        program.solve(method=f"bpsp.{method}", source=source, **arguments)
        result = program.result
    else:
        result = bp.solve(bp.Problem(**arguments), source, "auto" if method == "given" else method)
    stage("solve")
    return flat(result.decision)


def peer(job, t, inference, solver, draws):
    from benchmarks import peers

    import_module("mpisppy.opt.ef" if solver == "mpi-sppy" else "cvxpy")
    if inference != "given":
        import_module("pymc" if inference == "nutpie" else "numpyro")
    stage("import")
    if inference == "given":
        values = t["scenarios"]
    else:
        values = job.predict(t, getattr(peers, inference)(job, t, int(draws)), np.random.default_rng(0))
    stage("fit")
    decision = peers.mpi_sppy(job, t, values) if solver == "mpi-sppy" else job.extensive(t, values, solver)
    stage("solve")
    return decision


def reference(job, t, draws):
    from benchmarks import peers

    rng = np.random.default_rng(1)
    return job.predict(t, peers.nuts(job, t, int(draws), judging=True), rng)


if __name__ == "__main__":
    name, table, output, role, *arguments = sys.argv[1:]
    answer = globals()[role](
        import_module(f"benchmarks.jobs.{name}"), pickle.loads(Path(table).read_bytes()), *arguments
    )
    # getrusage would report the parent's peak, which a child inherits.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    Path(output).write_bytes(pickle.dumps((int(peak.split()[1]) / 1024, answer, stages)))
