"""A portfolio with unknown means and covariances, a cone and CVaR: python portfolio.py [returns.csv]"""

import sys

import cvxpy as cp
import numpy as np
import pandas as pd

import bpsp_opt as bp

if len(sys.argv) > 1:  # dates, then one column of monthly returns per asset, as fractions
    returns = pd.read_csv(sys.argv[1], index_col=0)
    if "NoDur" in returns:  # Ken French's table: keep the twelve industries
        returns = returns.loc[:, "NoDur":"Other"]
    returns = bp.tidy_history(returns).iloc[-120:]
else:
    print("No table given: these returns are simulated.")
    rng = np.random.default_rng(0)
    returns = pd.DataFrame(
        0.008 + rng.normal(0, 0.04, (120, 1)) * rng.uniform(0.4, 1.4, 8) + rng.normal(0, 0.03, (120, 8))
    )
assets = returns.shape[1]

model = bp.Model()
mean = model.latent("mean", bp.Normal(0.007, 0.004), labels=returns.columns)
sd = model.latent("sd", bp.HalfNormal(0.1), labels=returns.columns)
monthly = bp.MultivariateNormal(mean, model.latent("correlation", bp.LKJ(assets, 2)) * np.outer(sd, sd))
model.observe("history", monthly, returns)
model.predict("returns", monthly)

weights, gain = cp.Variable(assets, name="weights", nonneg=True), cp.Parameter(assets)
program = cp.Problem(cp.Maximize(gain @ weights), [cp.sum(weights) == 1, cp.norm(weights - 1 / assets) <= 0.3])
problem = bp.Problem(program, decide=[weights], uncertain={"returns": gain}, risk=bp.CVaR(0.95, weight=0.5))

result = bp.solve(problem, bp.fit(model))
print(result)
print(pd.Series(weights.value, returns.columns).round(3).loc[lambda w: w > 0].to_string())
