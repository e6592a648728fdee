"""The data of each job: posteriordb's, from the folder BPSP_DATA, and simulated counts."""

import json
import os
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("BPSP_DATA", "data")) / "posteriors"
FILES = {
    "autoregression": "arK-arK",
    "arma": "arma-arma11",
    "schools_centred": "eight_schools-eight_schools_centered",
    "schools": "eight_schools-eight_schools_noncentered",
    "garch": "garch-garch11",
    "gaussian_process": "gp_pois_regr-gp_pois_regr",
    "kids": "kidiq-kidscore_interaction",
    "temperatures": "kilpisjarvi_mod-kilpisjarvi",
    "mixture": "low_dim_gauss_mix-low_dim_gauss_mix",
    "mesquite": "mesquite-logmesquite",
}
JOBS = (*FILES, "local_level", "local_level_path")


def record(job):
    """The data, and the reference summaries where there are any; or None if the file is absent."""
    if job not in FILES:
        rng = np.random.default_rng(0)
        level = rng.normal(2, 0.5, 50) + rng.normal(0, 0.1, (100, 50)).cumsum(axis=0)
        return {"data": {"y": rng.poisson(np.exp(level))}, "reference": {}}
    path = FOLDER / f"{FILES[job]}.json"
    if not path.exists():
        return None
    found = json.loads(path.read_text())
    return found | {"data": {key: np.array(x) if isinstance(x, list) else x for key, x in found["data"].items()}}


def design(job, d):
    """A regression's predictors and response."""
    if job == "kids":
        columns, y = [d["mom_hs"], d["mom_iq"], d["mom_hs"] * d["mom_iq"]], d["kid_score"]
    elif job == "mesquite":
        logs = [np.log(d[name]) for name in ("diam1", "diam2", "canopy_height", "total_height", "density")]
        columns, y = [*logs, d["group"]], np.log(d["weight"])
    else:
        return np.column_stack([d["y"][d["K"] - i : -i] for i in range(1, d["K"] + 1)]), d["y"][d["K"] :]
    return np.column_stack([np.ones(len(y)), *columns]), y
