import numpy as np
import pandas as pd
import pytest
from scipy import stats

import bpsp_opt as bp
from bpsp_opt.sampling import generator


@pytest.fixture(scope="module")
def posterior():
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(200, 10), labels=["a", "b"])
    price = model.derive("price", 3.0)
    mean = model.derive("mean", rate * (price / 3) ** -2)
    demand = model.predict("demand", bp.Poisson(mean))
    model.derive("revenue", price * demand)
    model.derive("same", demand)
    model.derive("log_scale", np.log(model.derive("scale", np.exp(rate))))
    model.predict("weather", bp.Normal(0, 1))
    return bp.fit(model)


def test_outcomes_are_drawn_again_from_the_same_points(posterior):
    before, after = posterior.scenarios(512), posterior.assign(rate=lambda s: 2 * s["rate"]).scenarios(512)
    np.testing.assert_allclose(after["mean"], 2 * before["rate"])
    np.testing.assert_array_equal(after["weather"], before["weather"])
    np.testing.assert_array_equal(after["revenue"], 3 * after["demand"])
    low, high = (stats.poisson.cdf(before["demand"] - k, before["mean"]) for k in (1, 0))
    assert (stats.poisson.ppf(low, after["mean"]) <= after["demand"]).all()
    assert (after["demand"] <= stats.poisson.ppf(high, after["mean"])).all()


def test_a_named_constant_reaches_what_was_computed_from_it(posterior):
    changed = posterior.assign(price=6)
    after = changed.scenarios(2048)
    assert after["demand"].mean() == pytest.approx(5, rel=0.01)
    np.testing.assert_array_equal(after["revenue"], 6 * after["demand"])
    assert changed.assigned == {"price", "mean", "demand", "revenue", "same"}
    np.testing.assert_allclose(posterior.assign(scale=np.e).draws(4)["log_scale"], 1)


def test_earlier_what_ifs_hold_and_follow(posterior):
    changes = {
        "demand": lambda s: s["demand"] + 100,
        "total": lambda s: s["demand"].sum(axis=1),
        "revenue": 7,
        "rate": pd.Series({"b": 50, "a": 5}),
    }
    chained = posterior
    for name, change in changes.items():
        chained = chained.assign(**{name: change})
    for changed in (chained, posterior.assign(**changes), posterior.assign(**dict(reversed(changes.items())))):
        after = changed.scenarios(2048)
        np.testing.assert_allclose(after["demand"].mean(axis=0), [105, 150], rtol=0.002)
        np.testing.assert_array_equal(after["total"], after["demand"].sum(axis=1))
        assert (after["revenue"] == 7).all()


def test_what_ifs_compound_and_spare_what_comes_before(posterior):
    before = posterior.scenarios(64)
    after = posterior.assign(old=lambda s: s["rate"], rate=lambda s: 2 * s["old"], same=0)
    after = after.assign(rate=lambda s: s["rate"] + 1).scenarios(64)
    np.testing.assert_allclose(after["mean"], 2 * before["rate"] + 1)
    np.testing.assert_array_equal(after["old"], before["rate"])
    assert after["demand"].min() > 0


def test_nested_scenarios_follow_a_what_if(posterior):
    predictive = posterior.assign(rate=lambda s: 10 * s["rate"]).predictive(["demand"])
    outer, inner = predictive.nested_points(8, 256, generator(0))
    latents = predictive.belief.latents(outer)
    demand = predictive.given(latents, inner, 256)["demand"].reshape(8, 256, 2)
    np.testing.assert_allclose(demand.mean(axis=1), 10 * latents["rate"], rtol=0.002)


def test_an_impossible_what_if_is_refused_at_once(posterior):
    with pytest.raises(bp.ModelError, match="Poisson of 'demand'"):
        posterior.assign(rate=-1)
