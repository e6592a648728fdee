"""Staff a hospital ward for next week from its admissions: python ward.py

Patients stay for some days, so admissions give the beds in use, and those the nurses that each shift needs. Nurses
work five days in a row, or two. A few can be called from the bank, at a price. On each day, with probability 95%,
no shift is short of a nurse.
"""

import numpy as np
import pandas as pd
import pyomo.environ as pyo

import bpsp_opt as bp

DAYS = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]
BEDS_PER_NURSE, PREMIUM = {"early": 4, "late": 5, "night": 8}, {"early": 1.0, "late": 1.1, "night": 1.3}
STILL_IN = np.array([1, 0.85, 0.65, 0.45, 0.3, 0.15, 0.05])  # the share of patients, by days since admission
WAGES, BANK_WAGE, BANK_NURSES = {5: 1000, 2: 440}, 330, 2  # by days in a row; for one shift; on one shift

print("These admissions are simulated.")
usual = np.array([14, 13, 12, 12, 10, 6, 7])
admissions = pd.DataFrame(np.random.default_rng(0).poisson(usual, (12, 7)), columns=DAYS)  # a row for each week

model = bp.Model()
rate = model.latent("rate", bp.Gamma(2, 0.2), size=7)
model.observe("admissions", bp.Poisson(rate), admissions)
fortnight = np.concatenate([admissions.iloc[-1].to_numpy(), np.zeros(7)])  # last week's are known
since = np.arange(7, 14)[:, None] - np.arange(14)
stays = np.where((since >= 0) & (since < 7), STILL_IN[since % 7], 0)  # next week's days x the fortnight's
beds = stays @ fortnight + stays[:, 7:] @ model.predict("admitted", bp.Poisson(rate))
model.derive("needed", beds[:, None] / np.array(list(BEDS_PER_NURSE.values())), labels=(DAYS, list(BEDS_PER_NURSE)))

m = pyo.ConcreteModel()
m.needed = pyo.Param(DAYS, list(BEDS_PER_NURSE), mutable=True, initialize=0)
m.nurses = pyo.Var(DAYS, list(BEDS_PER_NURSE), list(WAGES), within=pyo.NonNegativeIntegers)  # by their first day
m.bank = pyo.Var(m.needed.index_set(), bounds=(0, BANK_NURSES))
m.short = pyo.Var(m.needed.index_set(), bounds=(0, None))


def on_duty(day, shift):
    return sum(m.nurses[a, s, n] for a, s, n in m.nurses if s == shift and (DAYS.index(day) - DAYS.index(a)) % 7 < n)


m.cover = pyo.Constraint(
    m.needed.index_set(), rule=lambda m, d, s: on_duty(d, s) + m.bank[d, s] + m.short[d, s] >= m.needed[d, s]
)
m.safe = pyo.Constraint(DAYS, rule=lambda m, d: sum(m.short[d, :]) <= 0)
wages = sum(WAGES[n] * PREMIUM[s] * m.nurses[a, s, n] for a, s, n in m.nurses)
m.cost = pyo.Objective(expr=wages + BANK_WAGE * sum(PREMIUM[s] * (m.bank[d, s] + m.short[d, s]) for d, s in m.bank))

problem = bp.Problem(m, [m.nurses], {"needed": m.needed}, "rest", relax=[bp.Chance(m.safe, 0.95)])
print(bp.solve(problem, bp.fit(model)))
print("\nNurses on duty")
print(pd.DataFrame({day: {s: round(pyo.value(on_duty(day, s))) for s in BEDS_PER_NURSE} for day in DAYS}))
