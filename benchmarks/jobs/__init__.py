"""One module per job. Each gives the same things, and imports a library only where it uses it.

table(scale, variant)            the history and the costs; `variant` 1 is data that nothing was tuned on
model(t), cvxpy(t), pyomo(t)     for bpsp_opt: the statistical model, and the Problem in each language
numpyro_model(t)                 for the peers: the same statistical model
predict(t, latents, rng)         one independent predictive draw per draw of the latents
extensive(t, values, solver)     the vectorised extensive form's decision
NAME                             the name of the uncertain value
"""

import os
from pathlib import Path


def public(name):
    """A public data set in the folder BPSP_DATA, or None."""
    path = Path(os.environ.get("BPSP_DATA", "")) / name
    return path if path.is_file() else None
