"""The large-sample theory, on a newsvendor with simulated exponential demand: python theory.py [plot.png]"""

import sys

import cvxpy as cp
import numpy as np
from scipy import stats

import bpsp_opt as bp

MEAN = 2.0


def simulate(size, rng):
    return rng.exponential(MEAN, size)


def exponential(history):
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(2, 2))
    model.observe("history", bp.Exponential(rate), history)
    model.predict("demand", bp.Exponential(rate))
    return model


order, demand = cp.Variable(name="order", nonneg=True), cp.Parameter()
problem = bp.Problem(
    cp.Problem(cp.Minimize(cp.maximum(order - demand, 9 * (demand - order)))), [order], {"demand": demand}
)
truth = bp.Model()
truth.predict("demand", bp.Exponential(1 / MEAN))

print("1. Errors fall as n^-1/2, and regret as 1/n.")
study = bp.study(
    problem, bp.fit(truth), simulate, exponential, sizes=[16, 64, 256, 1024], replications=60, n_scenarios=4096
)
print(study)
if len(sys.argv) > 1:
    bp.plots.study(study)[0].figure.savefig(sys.argv[1])

print("\n2. The posterior turns Gaussian.")
rng = np.random.default_rng(0)
for size in (5, 50, 500):
    rate = bp.fit(exponential(simulate(size, rng))).refine().draws(8192)["rate"]
    distance = stats.kstest(rate, stats.norm(rate.mean(), rate.std()).cdf).statistic
    print(f"   n = {size:3}: skewness {stats.skew(rate):.2f}, Kolmogorov distance from a normal {distance:.3f}")

print("\n3. Under a wrong likelihood (demand is really Gamma with shape 0.25), only the sandwich covers.")
covered = {"fullrank": [], "sandwich": []}
for _ in range(150):
    model = exponential(rng.gamma(0.25, MEAN / 0.25, 400))
    for family, hits in covered.items():
        low, high = np.quantile(bp.fit(model, family).draws(1024)["rate"], [0.05, 0.95])
        hits.append(low <= 1 / MEAN <= high)
for family, hits in covered.items():
    print(f"   {family}: 90% intervals cover {np.mean(hits):.0%} +/- {stats.sem(hits):.0%}")
