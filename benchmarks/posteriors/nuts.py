"""The jobs in NumPyro, in double precision, with one chain on each core."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions as dist
from numpyro import sample
from numpyro.distributions import constraints
from numpyro.infer import MCMC, NUTS, init_to_uniform, init_to_value

from benchmarks.posteriors.tables import design

CHAINS = min(os.cpu_count(), 4)
WARM_UP = 500
numpyro.set_host_device_count(CHAINS)
numpyro.enable_x64()


def flat(support=constraints.real, shape=()):
    return dist.ImproperUniform(support, (), shape)


def autoregression(d):
    lags, y = design("autoregression", d)
    mean = sample("alpha", dist.Normal(0, 10)) + lags @ sample("beta", dist.Normal(0, 10).expand([d["K"]]))
    sample("y", dist.Normal(mean, sample("sigma", dist.HalfCauchy(2.5))), obs=y)


def arma(d):
    mu, y = sample("mu", dist.Normal(0, 10)), d["y"]
    phi, theta = sample("phi", dist.Normal(0, 2)), sample("theta", dist.Normal(0, 2))
    _, errors = jax.lax.scan(lambda e, gap: (gap - theta * e,) * 2, 0.0, y - mu - phi * jnp.append(mu, y[:-1]))
    sample("y", dist.Normal(0, sample("sigma", dist.HalfCauchy(2.5))), obs=errors)


def schools_centred(d):
    prior = dist.Normal(sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5)))
    sample("y", dist.Normal(sample("theta", prior.expand([8])), d["sigma"]), obs=d["y"])


def schools(d):
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    sample("y", dist.Normal(mu + tau * sample("z", dist.Normal().expand([8])), d["sigma"]), obs=d["y"])


def garch(d):
    mu, alpha0, y = sample("mu", flat()), sample("alpha0", flat(constraints.positive)), d["y"]
    (alpha1, beta1, _), first = sample("shares", dist.Dirichlet(np.ones(3))), d["sigma1"] ** 2
    _, later = jax.lax.scan(lambda v, push: (push + beta1 * v,) * 2, first, alpha0 + alpha1 * (y[:-1] - mu) ** 2)
    sample("y", dist.Normal(mu, jnp.sqrt(jnp.append(first, later))), obs=y)


def gaussian_process(d):
    rho, alpha, x = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2)), d["x"]
    kernel = alpha**2 * jnp.exp((x - x[:, None]) ** 2 * (-0.5 / rho**2)) + 1e-10 * np.eye(len(x))
    f = jnp.linalg.cholesky(kernel) @ sample("z", dist.Normal().expand([len(x)]))
    sample("k", dist.Poisson(jnp.exp(f)), obs=d["k"])


def _regression(x, y, noise):
    sample("y", dist.Normal(x @ sample("beta", flat(shape=x.shape[1:])), sample("sigma", noise)), obs=y)


def kids(d):
    _regression(*design("kids", d), dist.HalfCauchy(2.5))


def mesquite(d):
    _regression(*design("mesquite", d), flat(constraints.positive))


def temperatures(d):
    alpha = sample("alpha", dist.Normal(d["pmualpha"], d["psalpha"]))
    beta = sample("beta", dist.Normal(d["pmubeta"], d["psbeta"]))
    sample("y", dist.Normal(alpha + beta * d["x"], sample("sigma", flat(constraints.positive))), obs=d["y"])


def mixture(d):
    mu = sample("mu", flat(constraints.ordered_vector, (2,)))
    numpyro.factor("prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    first, second = (dist.Normal(mu[k], sigma[k]).log_prob(d["y"]) for k in (0, 1))
    numpyro.factor("y", jnp.logaddexp(jnp.log(theta) + first, jnp.log1p(-theta) + second).sum())


def local_level(d):
    steps = sample("steps", dist.Normal(0, sample("pace", dist.HalfNormal(0.3))).expand(d["y"].shape))
    level = sample("first", dist.Normal(2, 1).expand(d["y"].shape[1:])) + steps.cumsum(axis=0)
    numpyro.factor("y", jnp.sum(d["y"] * level - jnp.exp(level)))


def local_level_path(d):
    pace, level = sample("pace", dist.HalfNormal(0.3)), sample("level", flat(shape=d["y"].shape))
    sample("first", dist.Normal(2, 1), obs=level[0])
    sample("steps", dist.Normal(0, pace), obs=jnp.diff(level, axis=0))
    numpyro.factor("y", jnp.sum(d["y"] * level - jnp.exp(level)))


def run(job, data, draws):
    """Each latent's chains x draws. A small model gets a dense mass matrix, which makes NUTS much faster."""
    is_small = not job.startswith("local_level")
    # A chain stalls where the recursion explodes.
    start = (
        init_to_value(values={"mu": 0.0, "phi": 0.9, "theta": 0.0, "sigma": 0.2}) if job == "arma" else init_to_uniform
    )
    kernel = NUTS(
        globals()[job], dense_mass=is_small, regularize_mass_matrix=job != "temperatures", init_strategy=start
    )
    chains = MCMC(kernel, num_warmup=WARM_UP, num_samples=draws, num_chains=CHAINS, progress_bar=False)
    chains.run(jax.random.key(0), data)
    return {name: np.asarray(x) for name, x in chains.get_samples(group_by_chain=True).items()}
