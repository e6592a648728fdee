"""Would other priors do better on a table that they were not chosen on? python -m benchmarks.demand_tuning

Each candidate is run on the earlier origins. Then each table is left out in turn, and gets the candidate that was
best on the others.
"""

import numpy as np
import pandas as pd

from benchmarks.real_data import costs, model_orders
from benchmarks.sales_cases import CASES
from bpsp_opt.templates import demand

CANDIDATES = [
    demand.Level(),  # the defaults
    demand.Level(persistence=0.5),
    demand.Level(memory=400),
    demand.Noise(power=1.1),
    demand.Noise(memory=8),
    demand.Yearly(sd=0.04, own_sd=0.03),
    demand.Trend(sd=0.05, own_sd=0.025),
    demand.Weekdays(own_sd=0.16),
]


def log_cost(case, part):
    origins = case.origins(tuning=True)
    ordered = [model_orders(case, origin, refine=False, n=512, parts=[part]) for origin in origins]
    return np.log(costs(case, origins, ordered).sum(axis=0)).mean()


if __name__ == "__main__":
    logs = pd.DataFrame([[log_cost(case, part) for part in CANDIDATES] for case in CASES])
    changes = 100 * logs.sub(logs[0], axis=0).groupby([case.name.split(",")[0] for case in CASES]).mean()
    print(changes.T.set_axis(map(repr, CANDIDATES)).round(1).to_string())
    for table in changes.index:
        best = changes.drop(table).mean().idxmin()
        print(f"{table}: {changes.loc[table, best]:+.1f}% against the defaults, with {CANDIDATES[best]}")
