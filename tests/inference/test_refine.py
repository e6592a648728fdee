import itertools

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy import stats

import bpsp_opt as bp
from benchmarks.posteriors import ours, tables
from bpsp_opt import clock
from bpsp_opt.inference import importance
from bpsp_opt.inference.mcmc import chains
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.model.density import Density
from tests import cases, public_data


@pytest.mark.parametrize("name", public_data.POSTERIORS)
def test_posteriordb(name):
    model, reference = public_data.posteriordb(name)
    mean_error, sd_error = public_data.errors_against(bp.fit(model).refine(), reference)
    assert mean_error < 0.1 and sd_error < 0.1


@pytest.mark.parametrize("extra", [0, 5, 150])
def test_a_hidden_mode_is_found_and_weighted(extra):
    model = bp.Model()
    model.observe("y", bp.Normal(abs(model.latent("theta", bp.Normal(0.5, 3))), 1), np.full(10, 2.0))
    if extra:
        model.latent("others", bp.Normal(0, 1), size=extra)
    posterior = bp.fit(model)
    assert (posterior.draws(4096)["theta"] < 0).mean() in (0, 1)
    assert (posterior.refine().draws(4096)["theta"] < 0).mean() == pytest.approx(0.445, abs=0.02)


def test_neals_funnel():
    model = bp.Model()
    model.latent("x", bp.Normal(0, np.exp(model.latent("v", bp.Normal(0, 3)) / 2)), size=9)
    v = bp.fit(model).refine().draws(8192)["v"]
    assert abs(v.mean()) < 0.3 and v.std() == pytest.approx(3, rel=0.1)


def two_way(series):
    rng, model = np.random.default_rng(0), bp.Model()
    x, y = rng.normal(2, 1, (6, 1)), rng.normal(size=(6, series))
    level, slope = (model.latent(name, bp.Normal(0, 2), size=series) for name in ("level", "slope"))
    model.observe("y", bp.Normal(level + slope * x + model.latent("day", bp.Normal(0, 1), size=(6, 1)), 0.5), y)
    design = np.hstack(
        [np.tile(np.eye(series), (6, 1)), np.kron(x, np.eye(series)), np.repeat(np.eye(6), series, axis=0)]
    )
    covariance = np.linalg.inv(4 * design.T @ design + np.diag([0.25] * 2 * series + [1] * 6))
    return model, covariance @ design.T @ y.ravel() * 4, covariance


def test_the_preconditioner_is_the_exact_covariance_of_an_arrow():
    model, mean, covariance = two_way(150)
    shape = Preconditioner.at(Density(model), mean[None], np.full(len(mean), 0.3))
    root = shape.colour(np.eye(len(mean)))
    assert shape.roots.groups[0].shape == (150, 2) and len(shape.border) == 6
    np.testing.assert_allclose(root.T @ root, covariance, atol=1e-6)
    np.testing.assert_allclose(shape.pull_back(np.eye(len(mean))), root.T, atol=1e-9)


def test_hmc_on_hundreds_of_correlated_latents():
    """One run leaves each of 406 sds an error of about 4%, so three are averaged."""
    model, mean, covariance = two_way(200)
    runs = [bp.fit(model).refine(seed) for seed in range(3)]
    means, sds = np.mean([run.summary()[["mean", "sd"]] for run in runs], axis=0).T
    sd = np.sqrt(np.diag(covariance))
    assert all("HMC" in run.family for run in runs)
    assert np.abs((means - mean) / sd).max() < 0.2
    np.testing.assert_allclose(sds, sd, rtol=0.12)


def test_chains_that_do_not_mix_raise(monkeypatch):
    monkeypatch.setattr(chains, "BUDGET", 1e8)
    model = bp.Model()
    x, y = model.latent("x", bp.Normal(0, 5)), model.latent("y", bp.Normal(0, 5))
    model.observe("ring", bp.Normal(x**2 + y**2, 1e-3), [25.0])
    with pytest.raises(bp.SolverError, match=r"did not mix in '[xy]'.*method='nvb'"):
        bp.fit(model, "meanfield").refine()


def test_khat_has_the_sign_of_a_known_tail():
    ratios = -0.6 * np.log(np.random.default_rng(0).random(40_000))
    assert importance.smoothed(ratios)[1] == pytest.approx(0.6, abs=0.1)
    log_weights, khat = array_stats.psislw(-ratios)  # ArviZ negates them
    assert importance.smoothed(ratios)[1] == pytest.approx(khat, abs=0.01)
    np.testing.assert_allclose(importance.smoothed(ratios)[0], np.exp(log_weights), rtol=0.02)
    assert importance.smoothed(np.zeros(100))[1] == 0


def overdispersed(distribution=bp.Poisson):
    model = bp.Model()
    model.observe(
        "sales", distribution(model.latent("mean", bp.HalfFlat())), np.tile([3, 19, 7, 0, 26, 11, 5, 14, 2, 23], 20)
    )
    return model


@pytest.mark.parametrize(("family", "sd"), [("laplace", 0.2345), ("sandwich", 0.6164), ("map", 0), ("mle", 0)])
def test_asymptotic_families(family, sd):
    summary = bp.fit(overdispersed(), family).summary().loc["mean"]
    assert summary["q50"] == pytest.approx(11, rel=1e-3) and summary["sd"] == pytest.approx(sd, rel=0.005)


def test_modes_are_on_the_natural_scale():
    model = bp.Model()
    model.observe("calls", bp.Poisson(model.latent("rate", bp.Gamma(2, 0.5))), [3, 5])
    assert bp.fit(model, "map").draws(1)["rate"] == pytest.approx(9 / 2.5, rel=1e-5)
    assert bp.fit(model, "mle").draws(1)["rate"] == pytest.approx(4, rel=1e-5)


def test_the_sandwich_is_whites_estimator_in_a_regression():
    rng, model = np.random.default_rng(0), bp.Model()
    design = np.column_stack([np.ones(300), rng.normal(50, 3, 300)])
    y = design @ [1, 2] + rng.normal(size=300) * (design[:, 1] - 50)
    model.observe("y", bp.Normal(design @ model.latent("b", bp.Flat(), size=2), 1), y)
    bread, residuals = np.linalg.inv(design.T @ design), y - design @ np.linalg.lstsq(design, y)[0]
    expected = bread @ (design.T * residuals**2) @ design @ bread
    np.testing.assert_allclose(np.cov(bp.fit(model, "sandwich").draws(2**14)["b"].T), expected, rtol=0.01)


@pytest.mark.parametrize("family", ["map", "mle"])
def test_no_interior_mode_is_an_error(family):
    model = bp.Model()
    model.observe("sales", bp.Poisson(model.latent("rate", bp.Exponential(1))), np.zeros(5))
    with pytest.raises(bp.SolverError, match="no interior mode in 'rate'"):
        bp.fit(model, family)
    model = bp.Model()
    theta = model.latent(
        "theta", bp.Normal(model.latent("mu", bp.Normal(0, 5)), model.latent("tau", bp.HalfCauchy(5))), size=4
    )
    model.observe("y", bp.Normal(theta, 10), [3, -2, 5, 1])
    with pytest.raises(bp.SolverError, match=r"no interior mode in '(tau|mu)'"):
        bp.fit(model, family)


def test_the_student_family_finds_heavy_tails():
    model = bp.Model()
    model.latent("x", bp.StudentT(3, 1, 2))
    posterior = bp.fit(model, "student")
    assert np.quantile(posterior.draws(2**14)["x"], 0.99) == pytest.approx(stats.t.ppf(0.99, 3, 1, 2), rel=0.02)
    assert bp.fit(model).elbo < posterior.elbo == pytest.approx(0, abs=0.005)


def pinball(data, rate, prior=None):
    model = bp.Model()
    miss = np.asarray(data) - model.latent("quantile", prior or bp.Normal(15, 10))
    model.observe_loss("pinball", np.maximum(0.8 * miss, -0.2 * miss), rate)
    return model


def test_gibbs_posterior_of_a_pinball_loss():
    model = pinball([12, 15, 9, 22, 17, 14, 31, 11, 19, 16], 0.5)
    summary = bp.fit(model).refine().summary().loc["quantile"]
    assert (summary["mean"], summary["sd"]) == pytest.approx((20.489, 2.398), abs=0.01)
    for family in ("auto", "laplace"):  # the Hessian is 0, and the prior alone would give an sd of 10
        assert bp.fit(model, family).summary().loc["quantile", "sd"] == pytest.approx(2.398, rel=0.1)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_a_calibrated_rate_gives_the_quantiles_sampling_error(scale):
    data = scale * stats.norm.ppf((np.arange(1000) + 0.5) / 1000, 20, 4)
    expected = scale * np.sqrt(0.16 / 1000) / stats.norm.pdf(stats.norm.ppf(0.8, 20, 4), 20, 4)
    assert bp.fit(pinball(data, "auto", bp.Normal(0, 100 * scale))).summary()["sd"].item() == pytest.approx(
        expected, rel=0.05
    )


def test_a_loss_with_no_gradient_is_refused():
    model = bp.Model()
    model.observe_loss("errors", model.latent("cut", bp.Normal(0, 1)) > np.arange(5.0), 1.0)
    with pytest.raises(bp.ModelError, match="'errors' has no gradient"):
        bp.fit(model)


def test_a_tempered_likelihood():
    model = bp.Model()
    model.observe("y", bp.Normal(model.latent("mean", bp.Flat()), 2), np.arange(16.0), power=0.25)
    assert bp.fit(model).summary()["sd"].item() == pytest.approx(1, rel=1e-3)


def test_checks_tell_a_wrong_model_from_a_right_one():
    check = bp.fit(overdispersed()).check()
    failed = set(check.table.query("advice != ''").index.get_level_values("test"))
    assert {"dispersion", "zeros", "information matrix"} <= failed and "NegativeBinomial" in str(check)
    rng, model = np.random.default_rng(0), bp.Model()
    model.observe(
        "y", bp.Normal(model.latent("m", bp.Flat()), model.latent("s", bp.HalfFlat())), rng.standard_t(2, 400)
    )
    assert "StudentT" in str(bp.fit(model).check())
    for seed in range(8):
        demand, model = np.random.default_rng(seed).poisson([2, 30], (60, 2)), bp.Model()
        rate = model.latent("rate", bp.Gamma(1, 0.1), size=2)
        model.observe("sales", bp.Poisson(rate), np.minimum(demand, 32), censored=demand >= 32)
        assert bp.fit(model).check().passed


def test_the_sieve_grows_only_with_evidence():
    rng = np.random.default_rng(0)
    two_humps = np.where(rng.random(500) < 0.7, rng.lognormal(3, 0.1, 500), rng.lognormal(4, 0.1, 500))
    posterior = bp.sieve(two_humps)
    assert posterior.model["centre"].size == 2 and bp.sieve(rng.lognormal(2, 0.4, 500)).model["centre"].size == 1
    order = bp.solve(cases.newsvendor("pyomo", 1, 9), posterior).decision["order"]
    assert order == pytest.approx(np.quantile(two_humps, 0.9), rel=0.02)


@pytest.mark.parametrize("checks", [0, 3, 30])
def test_refine_stops_at_the_deadline_and_keeps_nothing(monkeypatch, checks):
    posterior, calls = bp.fit(two_way(200)[0]), itertools.count()
    with monkeypatch.context() as patch, pytest.raises(clock.OutOfTime):
        patch.setattr(clock, "is_late", lambda: next(calls) >= checks)
        posterior.refine()
    with pytest.raises(bp.SolverError, match="time_limit"):
        posterior.refine(time_limit=1e-9)
    assert posterior.refine(time_limit=600).family.startswith("exact")


@pytest.mark.parametrize("job", ["arma", "garch", "gaussian_process"])
def test_recursions_and_a_gaussian_process_on_posteriordb(job):
    public_data.path(f"posteriors/{tables.FILES[job]}.json")
    record = tables.record(job)
    posterior = bp.fit(ours.build(job, record["data"])).refine()
    mean_error, sd_error = public_data.errors_against(posterior, record["reference"])
    assert mean_error < 0.1 and sd_error < 0.1
