import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import bpsp_opt as bp
from tests import cases, public_data


def test_q_of_the_exponential_case():
    log_rate = np.log(bp.fit(cases.exponential_demand()).draws(2**14)["rate"])
    assert (log_rate.mean(), log_rate.std()) == pytest.approx((-0.6117, 0.3201), abs=2e-4)


def test_censored_poisson():
    model, sales = bp.Model(), np.array([288, 300, 300, 271, 300, 295, 300, 300])
    model.observe("sales", bp.Poisson(model.latent("mean", bp.Gamma(2, 0.01))), sales, censored=sales == 300)
    summary = bp.fit(model).summary().loc["mean"]
    assert summary["mean"] == pytest.approx(303.83, abs=0.02)
    assert summary["sd"] == pytest.approx(7.257, rel=0.005)


@pytest.mark.parametrize("family", ["meanfield", "fullrank", "lowrank", "auto"])
def test_gaussian_posterior_is_found_exactly(family):
    design = np.column_stack([np.ones(8), cases.B_X])
    precision = design.T @ design / 64 + np.diag([1e-4, 1e-2])
    covariance = np.diag(1 / np.diag(precision)) if family == "meanfield" else np.linalg.inv(precision)
    posterior = bp.fit(cases.regression_demand(18), family)
    draws = np.column_stack(list(posterior.draws(2**14).values()))
    np.testing.assert_allclose(draws.mean(0), np.linalg.solve(precision, design.T @ cases.B_DEMAND / 64), atol=0.03)
    np.testing.assert_allclose(np.cov(draws.T), covariance, rtol=0.02, atol=1e-3)
    evidence = stats.multivariate_normal.logpdf(
        cases.B_DEMAND, cov=64 * np.eye(8) + design @ np.diag([1e4, 1e2]) @ design.T
    )
    divergence = -0.5 * np.linalg.slogdet(covariance @ precision)[1]
    assert posterior.elbo == pytest.approx(evidence - divergence, abs=0.01)
    assert (posterior.khat > 0.7) == (family == "meanfield")


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e9])
def test_any_scale_of_data(scale):
    data, model = scale * np.random.default_rng(0).normal(5, 1, 200), bp.Model()
    model.observe("y", bp.Normal(model.latent("mean", bp.Flat()), model.latent("sd", bp.HalfFlat())), data)
    summary = bp.fit(model).summary()
    np.testing.assert_allclose(summary["mean"], [data.mean(), data.std()], rtol=0.01)
    assert summary.loc["mean", "sd"] == pytest.approx(data.std() / np.sqrt(200), rel=0.02)


@pytest.mark.parametrize("name", [name for name in public_data.POSTERIORS if "schools" not in name])
def test_full_rank_is_close_on_posteriordb(name):
    model, reference = public_data.posteriordb(name)
    mean_error, sd_error = public_data.errors_against(bp.fit(model), reference)
    assert mean_error < 0.1 and sd_error < 0.15


def test_many_latents_against_their_conjugate_posteriors():
    rng, model = np.random.default_rng(0), bp.Model()
    sales = rng.poisson(rng.gamma(4, 5, 1000), (30, 1000))
    model.observe("sales", bp.Poisson(model.latent("rate", bp.Gamma(2, 0.1), size=1000)), sales)
    summary, shape = bp.fit(model).summary(), 2 + sales.sum(0)
    assert np.abs(summary["mean"] * 30.1 - shape).div(np.sqrt(shape)).max() < 0.05
    np.testing.assert_allclose(summary["sd"], np.sqrt(shape) / 30.1, rtol=0.04)


def test_a_bound_that_is_a_latent():
    model = bp.Model()
    model.latent("inner", bp.Uniform(0, model.latent("outer", bp.Gamma(50, 5))))
    draws = bp.fit(model).draws(4096)
    assert (draws["inner"] < draws["outer"]).all()
    assert draws["inner"].mean() == pytest.approx(5, rel=0.01)


def test_failures_are_errors_that_name_the_culprit():
    model = bp.Model()
    model.latent("fine", bp.Normal(0, 1))
    model.latent("loose", bp.Flat())
    with pytest.raises(bp.Error, match="'loose'"):
        bp.fit(model)
    model = bp.Model()
    model.observe("sales", bp.Poisson(model.latent("mean", bp.Normal(0, 5))), [0, 1, 0])
    with pytest.raises(bp.Error, match="'sales'"):
        bp.fit(model)
    model = bp.Model()
    model.observe("y", bp.Normal(bp.apply(lambda t: float(t), model.latent("t", bp.Normal(0, 1))), 1), [1])
    with pytest.raises(bp.ModelError, match="autograd"):
        bp.fit(model)
    with pytest.raises(bp.ModelError, match="family"):
        bp.fit(model, "gaussian")


def test_a_posterior_keeps_its_model_and_repeats_with_its_seed():
    model = cases.poisson_products()
    posterior = bp.fit(model)
    model.predict("later", bp.Normal(0, 1))
    assert posterior.scenarios(8).keys() == ["rate", "demand"]
    again = bp.fit(cases.poisson_products())
    np.testing.assert_array_equal(posterior.scenarios(64, 1)["demand"], again.scenarios(64, 1)["demand"])
    assert not np.array_equal(posterior.draws(64, 1)["rate"], posterior.draws(64, 2)["rate"])
    doubled = posterior.assign(demand=lambda s: 2 * s["demand"])
    np.testing.assert_array_equal(doubled.scenarios(64)["demand"], 2 * posterior.scenarios(64)["demand"])
    with pytest.raises(bp.Error, match="limit"):
        posterior.scenarios(10**9)


def test_draws_from_elsewhere_are_aligned_and_checked():
    model = bp.Model()
    model.predict("demand", bp.Poisson(model.latent("rate", bp.Gamma(2, 1), labels=["a", "b"])))
    drawn = xr.Dataset(
        {"rate": (("chain", "draw", "item"), np.tile([50.0, 5.0], (2, 10, 1)))}, coords={"item": ["b", "a"]}
    )
    for draws in (xr.DataTree.from_dict({"posterior": drawn}), {"rate": np.tile([5.0, 50.0], (20, 1))}):
        demand = bp.Posterior.from_draws(model, draws).scenarios(2048)["demand"]
        np.testing.assert_allclose(demand.mean(0), [5, 50], rtol=0.01)
    for draws, words in (
        ({}, "lack"),
        ({"rate": np.ones((5, 3))}, "shape"),
        ({"rate": -np.ones((5, 2))}, "above zero"),
    ):
        with pytest.raises(bp.DataError, match=words):
            bp.Posterior.from_draws(model, draws)


@pytest.mark.slow
def test_no_latent_is_left_behind_among_forty_thousand():
    rng, products = np.random.default_rng(0), 20_000
    level, lift = rng.normal(2.5, 0.8, products), rng.normal(0.4, 0.15, products)
    promotion = 1.0 * (rng.random((100, products)) < 0.15)
    sales = rng.negative_binomial(6, 6 / (6 + np.exp(level + lift * promotion)))
    model = bp.Model()

    def pooled(name):
        centre, spread = model.latent(f"{name}_mean", bp.Normal(0, 2)), model.latent(f"{name}_sd", bp.HalfNormal(1))
        return model.latent(name, bp.Normal(centre, spread), products)

    model.observe("sales", bp.NegativeBinomial(np.exp(pooled("level") + pooled("lift") * promotion), 6), sales)
    draws = bp.fit(model).draws(64)
    for name, truth in (("level", level), ("lift", lift)):
        assert np.abs((draws[name].mean(axis=0) - truth) / draws[name].std(axis=0)).max() < 6


def test_draws_in_single_precision():
    rows = np.random.default_rng(0).normal(size=(200, 3, 3)).astype("float32")
    rows /= np.linalg.norm(rows, axis=2, keepdims=True)
    model = bp.Model()
    model.latent("correlation", bp.LKJ(3))
    model.latent("shares", bp.Dirichlet(np.ones(3)))
    draws = {"correlation": rows @ rows.swapaxes(1, 2), "shares": rows[:, 0] ** 2}
    assert bp.Posterior.from_draws(model, draws).draws(10)["correlation"].shape == (10, 3, 3)


@pytest.mark.parametrize("family", ["meanfield", "lowrank"])
@pytest.mark.parametrize(("first", "lines"), [(2010, 1), (45_000, 1), (2010, 30)])
def test_lines_against_calendar_years(family, first, lines):
    year, model = first + np.arange(7.0)[:, None], bp.Model()
    y = np.random.default_rng(0).normal(5200 - 86 * np.arange(7)[:, None], 30, (7, lines))
    a, b = (model.latent(name, bp.Normal(0, 1e9), lines) for name in "ab")
    model.observe("y", bp.Normal(a + b * year, 30), y)
    np.testing.assert_allclose(bp.fit(model, family).draws(64)["b"].mean(0), np.polyfit(year[:, 0], y, 1)[0], atol=0.1)


@pytest.mark.parametrize(
    "is_after", [np.greater, lambda t, c: t > np.floor(c), lambda t, c: bp.apply(lambda x: 0 * x + (t > x), c)]
)
def test_a_jump_is_named_and_its_remedy_works(is_after):
    week = np.arange(60)

    def fitted(is_after):
        model = bp.Model()
        a, b = (model.latent(name, bp.Gamma(2, 0.2)) for name in "ab")
        mean = a + (b - a) * is_after(week, model.latent("change", bp.Uniform(0, 59)))
        model.observe("sales", bp.Poisson(mean), np.random.default_rng(0).poisson(np.where(week < 40, 10, 20)))
        return bp.fit(model)

    with pytest.raises(bp.ModelError, match=r"jumps as 'change' moves.*'sales'.*expit"):
        fitted(is_after)
    if is_after is np.greater:
        assert fitted(lambda t, c: special.expit(t - c)).refine().draws(512)["change"].mean() == pytest.approx(
            39.5, abs=1.5
        )


def test_a_comparison_that_leaves_the_density_continuous_is_fitted():
    model = bp.Model()
    x = model.latent("x", bp.Normal(0, 1))
    model.observe("y", bp.Normal(np.where(x > 0, x, 0.5 * x), 1), [0.0])
    assert (bp.fit(model).refine().draws(4096)["x"] > 0).mean() == pytest.approx(1 / (1 + 1.6**0.5), abs=0.01)
