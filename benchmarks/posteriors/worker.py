"""One side of one job, as a whole process: python -m benchmarks.posteriors.worker JOB [NUTS_DRAWS]

It prints a line when it has its draws, which stops the clock, and then their least effective sample size.
"""

import sys

import numpy as np

from benchmarks.posteriors.tables import record

if __name__ == "__main__":
    job, *draws = sys.argv[1:]
    if draws:
        from benchmarks.posteriors import nuts

        chains = nuts.run(job, record(job)["data"], int(draws[0]))
        print("done", flush=True)
        from arviz_stats.base import array_stats

        print(min(np.min(array_stats.ess(x, chain_axis=0, draw_axis=1)) for x in chains.values()))
    else:
        import bpsp_opt as bp
        from benchmarks.posteriors import ours

        posterior = bp.fit(ours.build(job, record(job)["data"])).refine()
        print("done", flush=True)
        print(posterior.diagnostics["ess"].min())
