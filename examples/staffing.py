"""A roster of whole shifts for tomorrow, under a service level: python staffing.py [calls.csv]

Each half hour has, with probability 90%, enough agents to answer 80% of its calls within 20 seconds.
"""

import sys

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bpsp_opt as bp

HANDLING_SECONDS, SHIFT_HALF_HOURS = 120, (8, 12, 16)

if len(sys.argv) > 1:  # the columns date, time and calls, per five minutes
    rows = pd.read_csv(sys.argv[1], usecols=["date", "time", "calls"]).dropna(how="all")
    rows["start"] = pd.to_datetime(rows["time"], format="mixed").dt.floor("30min").dt.strftime("%H:%M")
    groups = rows.groupby(["date", "start"])["calls"]
    calls = groups.sum().where(groups.count() == 6).unstack().dropna(axis=1, how="all")
    calls = bp.tidy_history(calls).dropna(how="all").iloc[-20:]
else:
    print("No table given: these calls are simulated.")
    rng, starts = np.random.default_rng(0), pd.date_range("07:00", periods=28, freq="30min").strftime("%H:%M")
    rate = (300 + 1200 * np.sin(np.linspace(0, 3, 28)) ** 2) * rng.lognormal(0, 0.07, (20, 1))
    calls = pd.DataFrame(rng.poisson(rate), pd.bdate_range("2025-03-03", periods=20), starts)

model = bp.arrival_model(calls)
load = model["rate"] * HANDLING_SECONDS / 1800
model.derive("needed", bp.queues.agents_needed(load, service=0.8, within=20, handling=HANDLING_SECONDS))

slots = list(calls.columns)
covers = {(slots[i], n / 2): slots[i : i + n] for n in SHIFT_HALF_HOURS for i in range(len(slots) - n + 1)}
m = pyo.ConcreteModel()
m.needed = pyo.Param(slots, mutable=True, initialize=0)
m.shifts = pyo.Var(list(covers), within=pyo.NonNegativeIntegers)
m.enough = pyo.Constraint(slots, rule=lambda m, t: sum(m.shifts[s] for s in covers if t in covers[s]) >= m.needed[t])
m.paid_hours = pyo.Objective(expr=sum((hours + 0.5) * m.shifts[start, hours] for start, hours in covers))

problem = bp.Problem(m, decide=[m.shifts], uncertain={"needed": m.needed}, relax=[bp.Chance(m.enough, 0.9)])
print(bp.solve(problem, bp.fit(model)))
