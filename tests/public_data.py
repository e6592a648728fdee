"""Public data sets, which are not part of the repository. Tests that need one skip without it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import bpsp_opt as bp

FOLDER = Path(os.environ.get("BPSP_DATA", "data"))


def path(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"{name} is not in BPSP_DATA")
    return FOLDER / name


def load(name):
    return json.loads(path(name).read_text())


def _autoregression(model, d):
    y, k = np.array(d["y"]), d["K"]
    lags = np.column_stack([y[k - i : -i] for i in range(1, k + 1)])
    mean = model.latent("alpha", bp.Normal(0, 10)) + lags @ model.latent("beta", bp.Normal(0, 10), size=k)
    model.observe("y", bp.Normal(mean, model.latent("sigma", bp.HalfCauchy(2.5))), y[k:])


def _schools(centred):
    def build(model, d):
        mu, tau = model.latent("mu", bp.Normal(0, 5)), model.latent("tau", bp.HalfCauchy(5))
        if centred:
            theta = model.latent("theta", bp.Normal(mu, tau), size=8)
        else:
            theta = model.derive("theta", mu + tau * model.latent("z", bp.Normal(0, 1), size=8))
        model.observe("y", bp.Normal(theta, d["sigma"]), d["y"])

    return build


def _regression(model, columns, response, noise):
    x = np.column_stack([np.ones(len(response)), *columns])
    beta = model.latent("beta", bp.Flat(), size=x.shape[1])
    model.observe("y", bp.Normal(x @ beta, model.latent("sigma", noise)), response)


def _kids(model, d):
    school, iq = np.array(d["mom_hs"]), np.array(d["mom_iq"])
    _regression(model, [school, iq, school * iq], d["kid_score"], bp.HalfCauchy(2.5))


def _mesquite(model, d):
    logs = [np.log(d[name]) for name in ("diam1", "diam2", "canopy_height", "total_height", "density")]
    _regression(model, [*logs, d["group"]], np.log(d["weight"]), bp.HalfFlat())


def _temperatures(model, d):
    alpha = model.latent("alpha", bp.Normal(d["pmualpha"], d["psalpha"]))
    beta = model.latent("beta", bp.Normal(d["pmubeta"], d["psbeta"]))
    model.observe("y", bp.Normal(alpha + beta * np.array(d["x"]), model.latent("sigma", bp.HalfFlat())), d["y"])


def _mixture(model, d):
    mu = model.derive("mu", np.sort(model.latent("unordered", bp.Normal(0, 2), size=2)))
    sigma, theta = model.latent("sigma", bp.HalfNormal(2), size=2), model.latent("theta", bp.Beta(5, 5))
    model.observe("y", bp.Mixture([theta, 1 - theta], [bp.Normal(mu[k], sigma[k]) for k in (0, 1)]), d["y"])


POSTERIORS = {
    "arK-arK": _autoregression,
    "eight_schools-eight_schools_centered": _schools(True),
    "eight_schools-eight_schools_noncentered": _schools(False),
    "kidiq-kidscore_interaction": _kids,
    "kilpisjarvi_mod-kilpisjarvi": _temperatures,
    "low_dim_gauss_mix-low_dim_gauss_mix": _mixture,
    "mesquite-logmesquite": _mesquite,
}


def posteriordb(name):
    """A posteriordb model, and its reference summaries."""
    record, model = load(f"posteriors/{name}.json"), bp.Model()
    POSTERIORS[name](model, record["data"])
    return model, record["reference"]


def errors_against(posterior, reference):
    """The largest error of a mean, in sds, and the largest relative error of an sd."""
    draws, means, sds = posterior.draws(2**15), [], []
    for entry, expected in reference.items():
        name, _, index = entry.rstrip("]").partition("[")
        x = draws[name][:, int(index) - 1] if index else draws[name]
        means.append(abs(x.mean() - expected["mean"]) / expected["sd"])
        sds.append(abs(x.std() / expected["sd"] - 1))
    return max(means), max(sds)
