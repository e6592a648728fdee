"""A pseudo-Bayes estimate, as a decision on a latent: the 80% quantile of lead times, with no likelihood."""

import cvxpy as cp
import numpy as np

import bpsp_opt as bp

print("These lead times are simulated; their true 80% quantile is 11.26.")
lead_times = np.random.default_rng(0).lognormal(2, 0.5, 150)

model = bp.Model()
miss = lead_times - model.latent("quantile", bp.Normal(10, 10))
model.observe_loss("pinball", np.maximum(0.8 * miss, -0.2 * miss), learning_rate="auto")
posterior = bp.fit(model)
print(posterior.refine().summary())

estimate, quantile = cp.Variable(name="estimate"), cp.Parameter()
losses = {
    "absolute error (the posterior median)": cp.abs(estimate - quantile),
    "too low is four times worse": cp.maximum(estimate - quantile, 4 * (quantile - estimate)),
}
for name, loss in losses.items():
    result = bp.solve(bp.Problem(cp.Problem(cp.Minimize(loss)), [estimate], {"quantile": quantile}), posterior)
    print(f"{name}: {result.decision['estimate']:.2f}")
