"""How many copies of each cloud job to start, so that the first to finish meets a latency target."""

import cvxpy as cp
import numpy as np

import bpsp_opt as bp

TARGET_SECONDS, COPIES = 6.0, np.arange(1, 7)
print("These latencies are simulated. Runs were cut off at 10 s, so some are censored.")
latencies = np.minimum(np.random.default_rng(0).lognormal([0.2, 0.8, 1.2], [0.6, 0.8, 0.7], (60, 3)), 10)

model = bp.Model()
mu, sigma = model.latent("mu", bp.Normal(1, 2), size=3), model.latent("sigma", bp.HalfNormal(1), size=3)
model.observe("runs", bp.LogNormal(mu, sigma), latencies, censored=latencies == 10)
each_copy = model.predict("each_copy", bp.LogNormal(mu[:, None], sigma[:, None]), size=(3, len(COPIES)))
fastest = model.derive("fastest", bp.apply(lambda t: np.minimum.accumulate(t, axis=-1), each_copy, vectorized=True))

pick, latency = cp.Variable((3, len(COPIES)), name="pick", boolean=True), cp.Parameter((3, len(COPIES)))
in_time = (cp.sum(cp.multiply(latency, pick), axis=1) <= TARGET_SECONDS).set_label("in time")
machine_seconds = cp.sum(cp.multiply(latency, pick) @ COPIES)  # all copies stop when one finishes
program = cp.Problem(cp.Minimize(machine_seconds), [cp.sum(pick, axis=1) == 1, in_time])

result = bp.solve(bp.Problem(program, [pick], {"fastest": latency}, relax=[bp.Chance(in_time, 0.99)]), bp.fit(model))
print(result)
print("Copies per kind of job:", result.decision["pick"] @ COPIES)
