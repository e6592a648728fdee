"""Priors, diagnostics, reports and the export to ArviZ."""

from threading import get_ident

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpsp_opt as bp
from bpsp_opt.model import threads
from tests import cases
from tests.inference.test_storage import SALES, shop


def test_the_prior_ignores_the_data():
    model = shop(sd=0.3)
    scenarios = model.prior().scenarios(8192)
    assert scenarios["level"].mean() == pytest.approx(1.5, abs=0.01)
    assert scenarios["level"].std() == pytest.approx(0.3, rel=0.03)
    assert list(scenarios.labels["demand"][0]) == list(SALES) and len(model.observations) == 1
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(4, 0.2))
    model.observe("sales", bp.Poisson(rate), [100, 120])
    model.predict("demand", bp.Poisson(rate))
    order = bp.solve(cases.newsvendor("cvxpy", 1, 9), model.prior()).decision["order"]
    assert order == pytest.approx(stats.nbinom.ppf(0.9, 4, 1 / 6), abs=1)


def test_a_prior_without_a_quantile_is_sampled_and_a_flat_one_is_refused():
    model = bp.Model()
    model.latent("correlation", bp.LKJ(2, 2))
    assert model.prior().draws(4096)["correlation"][:, 0, 1].var() == pytest.approx(0.2, rel=0.05)
    model.latent("anything", bp.Flat())
    with pytest.raises(bp.ModelError, match="'anything' is flat"):
        model.prior()


def test_diagnostics_and_reports():
    funnel = bp.Model()
    funnel.latent("x", bp.Normal(0, np.exp(funnel.latent("v", bp.Normal(0, 2)))), size=5)
    for model, words in ((shop(pooled=False), "k-hat"), (funnel, r"Divergences +\d+ of")):
        q = bp.fit(model)
        table = q.refine().diagnostics
        assert list(table.index) == list(q.summary().index) and list(table) == ["r_hat", "ess"]
        assert (table["r_hat"] < 1.01).all() and (table["ess"] > 1000).all()
        assert pd.Series(str(q.refine())).str.contains(words).all() and "k-hat" in str(q)
    stuck = {"v": np.random.default_rng(0).normal(np.arange(4)[:, None], 1, (4, 100)), "x": np.ones((4, 100, 5))}
    assert bp.Posterior.from_draws(funnel, stuck).diagnostics.loc["v", "r_hat"] > 1.3


def test_the_export_has_labels_and_one_likelihood_for_each_observed_cell():
    arviz = pytest.importorskip("arviz")
    sales = SALES.rename_axis(columns="bread").astype(float)
    sales.iloc[1, 2] = np.nan
    model = shop(sales)
    model.observe("waits", bp.Exponential(model["spread"]), [1.0, 2.0], upper=[np.nan, 3])
    exported = bp.fit(model).refine().to_arviz()
    level, rate = exported["posterior"]["level"], exported["posterior"]["spread"].values
    assert level.dims == ("chain", "draw", "bread") and list(level["bread"]) == list(SALES)
    each = stats.poisson.logpmf(sales.values, np.exp(level.values[:, :, None]))
    np.testing.assert_allclose(exported["log_likelihood"]["sales"], each[:, :, sales.notna().values])
    np.testing.assert_allclose(
        exported["log_likelihood"]["waits"][..., 1], np.log(np.exp(-2 * rate) - np.exp(-3 * rate))
    )
    assert "level[rye]" in arviz.summary(exported).index
    assert bp.Posterior.from_draws(model, exported).draws(8)["level"].shape == (8, 3)


@pytest.mark.filterwarnings("ignore")
def test_summary_and_loo_agree_with_pymc():
    pm, arviz = pytest.importorskip("pymc"), pytest.importorskip("arviz")
    with pm.Model(coords={"bread": SALES.columns}):
        level = pm.Normal("level", 1.5, pm.HalfNormal("spread", 1), dims="bread")
        pm.Poisson("sales", pm.math.exp(level), observed=SALES.values)
        theirs = pm.sample(2000, tune=500, chains=2, cores=1, random_seed=0, progressbar=False)
        pm.compute_log_likelihood(theirs, progressbar=False)
    ours = bp.fit(shop()).refine().to_arviz()
    expected = arviz.summary(theirs)
    found = arviz.summary(ours).loc[expected.index]
    assert (np.abs(found["mean"] - expected["mean"]) < 0.1 * expected["sd"]).all()
    np.testing.assert_allclose(found["sd"], expected["sd"], rtol=0.1)
    np.testing.assert_allclose(*(arviz.loo(x, pointwise=True).elpd_i.values for x in (ours, theirs)), atol=0.06)


def test_normals_that_no_data_involve_are_fitted_and_drawn_exactly():
    model = bp.Model()
    model.latent("state", bp.Normal([5, -300], [[2], [1e-3], [40]]))
    model.observe("past", bp.Poisson(3), [2, 4])
    q = bp.fit(model)
    for posterior in (q, q.refine()):
        drawn = posterior.draws(4096)["state"]
        scores = (drawn - [5, -300]) / [[2], [1e-3], [40]]
        np.testing.assert_allclose([scores.mean(axis=0), scores.std(axis=0) - 1], 0, atol=0.01)
    assert q.refine().family == "exact, by direct draws"


def test_threads_change_no_scenario_and_never_run_a_users_function(monkeypatch):
    model, callers = bp.Model(), set()
    demand = model.predict("demand", bp.Poisson(model.latent("rate", bp.Gamma(2, 1), size=400)))
    drawn = []
    for cores in (1, 3):
        monkeypatch.setattr(threads, "usable_cores", lambda cores=cores: cores)
        drawn.append(model.prior().scenarios(1000)["demand"])
    np.testing.assert_array_equal(*drawn)
    model.derive("total", bp.apply(lambda x: callers.add(get_ident()) or x.sum(axis=1), demand, vectorized=True))
    model.prior().scenarios(1000)
    assert callers == {get_ident()}
