"""The large-sample theory, on a newsvendor with simulated exponential demand."""

import argparse

import cvxpy as cp
import numpy as np
from scipy import stats

import bpsp_opt as bp

MEAN = 2.0

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("plot", nargs="?", help="an image file for the plot of the errors")
parser.add_argument("--quick", action="store_true", help="take seconds and not a minute, with much noisier figures")
arguments = parser.parse_args()
replications, histories = (3, 15) if arguments.quick else (60, 150)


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

print("The demand is simulated.\n\n1. Errors fall as n^-1/2, and regret as 1/n.")
study = bp.study(
    problem,
    bp.fit(truth),
    simulate,
    exponential,
    sizes=[16, 64, 256, 1024],
    replications=replications,
    n_scenarios=4096,
)
print(study)
if arguments.plot:
    bp.plots.study(study)[0].figure.savefig(arguments.plot)

print("\n2. The posterior turns Gaussian.")
rng = np.random.default_rng(0)
for size in (5, 50, 500):
    rate = bp.fit(exponential(simulate(size, rng))).refine().draws(8192)["rate"]
    distance = stats.kstest(rate, stats.norm(rate.mean(), rate.std()).cdf).statistic
    print(f"   n = {size:3}: skewness {stats.skew(rate):.2f}, Kolmogorov distance from a normal {distance:.3f}")

print("\n3. Under a wrong likelihood (demand is really Gamma with shape 0.25), only the sandwich covers.")
covered = {"fullrank": [], "sandwich": []}
for _ in range(histories):
    model = exponential(rng.gamma(0.25, MEAN / 0.25, 400))
    for family, hits in covered.items():
        low, high = np.quantile(bp.fit(model, family).draws(1024)["rate"], [0.05, 0.95])
        hits.append(low <= 1 / MEAN <= high)
for family, hits in covered.items():
    print(f"   {family}: 90% intervals cover {np.mean(hits):.0%} +/- {stats.sem(hits):.0%}")
