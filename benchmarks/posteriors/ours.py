"""The jobs in bpsp_opt. Each takes an empty model and the data."""

import numpy as np

import bpsp_opt as bp
from benchmarks.posteriors.tables import design


def autoregression(m, d):
    lags, y = design("autoregression", d)
    mean = m.latent("alpha", bp.Normal(0, 10)) + lags @ m.latent("beta", bp.Normal(0, 10), d["K"])
    m.observe("y", bp.Normal(mean, m.latent("sigma", bp.HalfCauchy(2.5))), y)


def arma(m, d):
    mu, y = m.latent("mu", bp.Normal(0, 10)), d["y"]
    phi, theta = m.latent("phi", bp.Normal(0, 2)), m.latent("theta", bp.Normal(0, 2))
    errors = bp.scan(lambda error, now, last: now - mu - phi * last - theta * error, 0, y, np.append(mu, y[:-1]))
    m.observe("y", bp.Normal(y - errors, m.latent("sigma", bp.HalfCauchy(2.5))), y)


def schools_centred(m, d):
    prior = bp.Normal(m.latent("mu", bp.Normal(0, 5)), m.latent("tau", bp.HalfCauchy(5)))
    m.observe("y", bp.Normal(m.latent("theta", prior, 8), d["sigma"]), d["y"])


def schools(m, d):
    mu, tau = m.latent("mu", bp.Normal(0, 5)), m.latent("tau", bp.HalfCauchy(5))
    m.observe("y", bp.Normal(m.derive("theta", mu + tau * m.latent("z", bp.Normal(0, 1), 8)), d["sigma"]), d["y"])


def garch(m, d):
    mu, alpha0, y = m.latent("mu", bp.Flat()), m.latent("alpha0", bp.HalfFlat()), d["y"]
    shares = m.latent("shares", bp.Dirichlet(np.ones(3)))  # flat on the triangle
    alpha1, beta1, first = m.derive("alpha1", shares[0]), m.derive("beta1", shares[1]), d["sigma1"] ** 2
    later = bp.scan(lambda variance, last: alpha0 + alpha1 * (last - mu) ** 2 + beta1 * variance, first, y[:-1])
    m.observe("y", bp.Normal(mu, np.sqrt(np.append(first, later))), y)


def gaussian_process(m, d):
    rho, alpha, x = m.latent("rho", bp.Gamma(25, 4)), m.latent("alpha", bp.HalfNormal(2)), d["x"]
    kernel = alpha**2 * np.exp((x - x[:, None]) ** 2 * (-0.5 / rho**2)) + 1e-10 * np.eye(len(x))
    f = m.derive("f", np.linalg.cholesky(kernel) @ m.latent("z", bp.Normal(0, 1), len(x)))
    m.observe("k", bp.Poisson(np.exp(f)), d["k"])


def _regression(m, x, y, noise):
    m.observe("y", bp.Normal(x @ m.latent("beta", bp.Flat(), x.shape[1]), m.latent("sigma", noise)), y)


def kids(m, d):
    _regression(m, *design("kids", d), bp.HalfCauchy(2.5))


def mesquite(m, d):
    _regression(m, *design("mesquite", d), bp.HalfFlat())


def temperatures(m, d):
    alpha = m.latent("alpha", bp.Normal(d["pmualpha"], d["psalpha"]))
    beta = m.latent("beta", bp.Normal(d["pmubeta"], d["psbeta"]))
    m.observe("y", bp.Normal(alpha + beta * d["x"], m.latent("sigma", bp.HalfFlat())), d["y"])


def mixture(m, d):
    mu = m.derive("mu", np.sort(m.latent("unordered", bp.Normal(0, 2), 2)))
    sigma, theta = m.latent("sigma", bp.HalfNormal(2), 2), m.latent("theta", bp.Beta(5, 5))
    m.observe("y", bp.Mixture([theta, 1 - theta], [bp.Normal(mu[k], sigma[k]) for k in (0, 1)]), d["y"])


def local_level(m, d):
    """Centred, with the steps as latents."""
    steps = m.latent("steps", bp.Normal(0, m.latent("pace", bp.HalfNormal(0.3))), d["y"].shape)
    first = m.latent("first", bp.Normal(2, 1), d["y"].shape[1])
    m.observe("y", bp.Poisson(np.exp(first + steps.cumsum(axis=0))), d["y"])


def local_level_path(m, d):
    """Centred, with the levels as latents."""
    pace, level = m.latent("pace", bp.HalfNormal(0.3)), m.latent("level", bp.Flat(), d["y"].shape)
    m.observe("first", bp.Normal(level[0], 1), np.full(level.shape[1], 2))
    m.observe("steps", bp.Normal(np.diff(level, axis=0), pace), np.zeros(d["y"][1:].shape))
    m.observe("y", bp.Poisson(np.exp(level)), d["y"])


def build(job, data):
    model = bp.Model()
    globals()[job](model, data)
    return model
