"""Pseudo-Bayes estimates, as decisions on a latent: under a likelihood that is wrong, and with no likelihood."""

import cvxpy as cp
import numpy as np

import bpsp_opt as bp

print("These lead times are simulated from a lognormal. Their true mean is 8.37, and their 80% quantile is 11.26.")
lead_times = np.random.default_rng(0).lognormal(2, 0.5, 150)


def show_estimates(name, posterior):
    """A point estimate is the decision that minimises a loss on the latent."""
    estimate, latent = cp.Variable(name="estimate"), cp.Parameter()
    losses = {
        "absolute error (the posterior median)": cp.abs(estimate - latent),
        "too low is four times worse": cp.maximum(estimate - latent, 4 * (latent - estimate)),
    }
    for title, loss in losses.items():
        result = bp.solve(bp.Problem(cp.Problem(cp.Minimize(loss)), [estimate], {name: latent}), posterior)
        print(f"  {title}: {result.decision['estimate']:.2f}")


print("\nThe mean, under a misspecified likelihood: an exponential, which is far more spread out than these data")
model = bp.Model()
model.observe("lead_times", bp.Exponential(1 / model.latent("mean", bp.LogNormal(2, 1))), lead_times)
approximate = bp.fit(model)
print(approximate.check())
print(f"The sample mean is {lead_times.mean():.2f}, with a standard error of {lead_times.std() / 150**0.5:.2f}.")

# The pseudo-posterior centres on the right mean, but takes its width from the wrong likelihood.
# The sandwich takes its width from the data.
for title, posterior in {"Pseudo-posterior": approximate.refine(), "Sandwich": bp.fit(model, "sandwich")}.items():
    draws = posterior.draws(4096)["mean"]
    print(f"{title}: {draws.mean():.2f}, with a standard deviation of {draws.std():.2f}")
    show_estimates("mean", posterior)

print("\nThe 80% quantile, with a loss in place of a likelihood")
model = bp.Model()
miss = lead_times - model.latent("quantile", bp.Normal(10, 10))
model.observe_loss("pinball", np.maximum(0.8 * miss, -0.2 * miss), learning_rate="auto")
gibbs = bp.fit(model).refine()
print(gibbs.summary())
show_estimates("quantile", gibbs)
