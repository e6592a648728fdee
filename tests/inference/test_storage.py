"""The daily loop: save, load, and fit from an earlier posterior."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import bpsp_opt as bp
from bpsp_opt.model.density import Density
from tests import cases

SALES = pd.DataFrame({"rye": [3, 5, 4, 6, 2, 5], "wheat": [11, 9, 14, 12, 10, 13], "spelt": [1, 0, 2, 1, 1, 3]})


def shop(sales=SALES, pooled=True, sd=1.0):
    """The files in stored/ were saved from this model. Neither may ever change."""
    model = bp.Model()
    spread = model.latent("spread", bp.HalfNormal(sd)) if pooled else sd
    level = model.latent("level", bp.Normal(1.5, spread), labels=sales.columns)
    model.observe("sales", bp.Poisson(np.exp(level)), sales)
    model.predict("demand", bp.Poisson(np.exp(level)))
    return model


def assert_round_trip(posterior, model, path):
    posterior.save(path)
    loaded = bp.load(path, model)
    assert loaded.family == posterior.family and str(loaded) == str(posterior)
    pd.testing.assert_frame_equal(loaded.scenarios(64).to_frame(), posterior.scenarios(64).to_frame())
    pd.testing.assert_frame_equal(loaded.diagnostics, posterior.diagnostics)
    return pickle.loads(pickle.dumps(loaded))


@pytest.mark.parametrize("family", ["meanfield", "fullrank", "lowrank", "student", "laplace", "map", "mle"])
def test_every_family_comes_back_and_can_start_a_fit(family, tmp_path):
    posterior = bp.fit(shop(pooled=False), family)
    loaded = assert_round_trip(posterior, shop(pooled=False), tmp_path / "no suffix")
    again = bp.fit(shop(pooled=False), family, start=loaded)
    np.testing.assert_allclose(again.summary(), posterior.summary(), atol=0.01)


def test_draws_and_priors_come_back(tmp_path):
    funnel = bp.Model()
    funnel.latent("x", bp.Normal(0, np.exp(funnel.latent("v", bp.Normal(0, 2)))), size=5)
    known = bp.Model()
    known.predict("demand", bp.Poisson(3))
    for model, source in (
        (shop(), bp.fit(shop()).refine()),
        (shop(pooled=False), bp.fit(shop(pooled=False)).refine()),
        (funnel, bp.fit(funnel).refine()),
        (shop(), bp.Posterior.from_draws(shop(), bp.fit(shop()).draws(50))),
        (shop(), shop().prior()),
        (known, bp.fit(known)),
    ):
        bp.fit(model, start=assert_round_trip(source, model, tmp_path / "fit.npz"))


def test_a_loaded_fit_starts_the_next_as_the_one_in_memory_does(tmp_path):
    sales = pd.DataFrame(np.random.default_rng(0).poisson(np.linspace(1, 30, 20), (9, 20)))
    yesterday = bp.fit(shop(sales[:-1]), "meanfield")
    loaded = assert_round_trip(yesterday, shop(sales[:-1]), tmp_path / "fit.npz")
    assert loaded.optimum.bound.curvature is not None
    first, second = (bp.fit(shop(sales), "meanfield", start=start) for start in (yesterday, loaded))
    np.testing.assert_allclose(first.q.parameters, second.q.parameters, atol=1e-8)


def test_the_daily_loop_of_a_demand_model_whose_series_change(tmp_path):
    sales = SALES.set_axis(pd.date_range("2025-03-01", periods=6))
    exact = bp.fit(bp.demand_model(sales[:-1])).refine()
    loaded = assert_round_trip(exact, bp.demand_model(sales[:-1]), tmp_path / "fit.npz")
    assert loaded.family == "exact, by direct draws" and (loaded.diagnostics["r_hat"] == 1).all()
    today = bp.demand_model(sales[["spelt", "rye"]].assign(oat=50))
    pd.testing.assert_frame_equal(bp.fit(today, start=loaded).summary(), bp.fit(today).summary())
    with pytest.raises(bp.DataError, match="another model"):
        bp.load(tmp_path / "fit.npz", bp.demand_model(sales))


def test_a_loaded_fit_gives_the_same_calibrated_decision(tmp_path):
    posterior, problem = bp.fit(cases.exponential_demand(), seed=3), cases.newsvendor("cvxpy", 1, 9)
    posterior.save(tmp_path / "fit.npz")
    loaded = bp.load(tmp_path / "fit.npz", cases.exponential_demand())
    first, second = (bp.solve(problem, source, "lcvb").decision["order"] for source in (posterior, loaded))
    assert first == pytest.approx(second, rel=1e-3)


@pytest.mark.parametrize(("name", "pooled"), [("q", True), ("draws", False)])
def test_files_of_the_first_format_still_open(name, pooled):
    loaded = bp.load(Path(__file__).parent / "stored" / f"version-1-{name}.npz", shop(pooled=pooled))
    np.testing.assert_allclose(loaded.summary(), bp.fit(shop(pooled=pooled)).summary(), atol=0.15)


def test_another_model_is_refused_by_what_differs(tmp_path):
    bp.fit(shop()).save(path := tmp_path / "fit.npz")
    edited = SALES.copy()
    edited.iloc[2, 1] += 1
    for model, words in (
        (shop(pooled=False), "latents were"),
        (shop(SALES.iloc[:, :2]), "shape"),
        (shop(SALES.iloc[:, ::-1]), "labels"),
        (shop(sd=1.001), "prior of 'spread'"),
        (shop(edited), "'sales'"),
        (shop(SALES[:-1]), "start=loaded"),
    ):
        with pytest.raises(bp.DataError, match=words):
            bp.load(path, model)


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (bp.Uniform(0, 100), bp.Uniform(20, 120)),
        (bp.Normal(50, 5), bp.Truncated(bp.Normal(50, 5), low=0)),
        (bp.Truncated(bp.Normal(50, 5), low=10), bp.Truncated(bp.Normal(50, 5), low=0)),
    ],
)
def test_other_bounds_are_refused_even_where_the_density_is_the_same(saved, other, tmp_path):
    def build(prior):
        model = bp.Model()
        model.observe("y", bp.Normal(model.latent("mean", prior), 2), [49, 52, 50])
        return model

    assert_round_trip(bp.fit(build(saved)), build(saved), tmp_path / "fit.npz")
    with pytest.raises(bp.DataError, match="'mean' had other bounds"):
        bp.load(tmp_path / "fit.npz", build(other))


class Marker:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_damage_is_refused_and_nothing_is_run(tmp_path):
    posterior, model, path = bp.fit(shop()), shop(), tmp_path / "fit.npz"
    posterior.save(path)
    whole, arrays, expected = path.read_bytes(), dict(np.load(path)), posterior.draws(4)["level"]
    for place in range(0, len(whole), 17):
        path.write_bytes(whole[:place])
        with pytest.raises(bp.DataError):
            bp.load(path, model)
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 8]) + whole[place + 1 :])
        try:  # a zip file has bytes that mean nothing, such as dates
            np.testing.assert_array_equal(bp.load(path, model).draws(4)["level"], expected)
        except bp.DataError as error:
            assert "damaged" in str(error)
    for change, words in (
        ({"version": 2}, "Upgrade"),
        ({"q.mean": np.zeros(9)}, "q.mean"),
        ({"q.mean": np.full(4, np.nan)}, "q.mean"),
        ({"q.mean": np.array([Marker(tmp_path / "ran")])}, "damaged"),
    ):
        np.savez(path, **arrays | change)
        with pytest.raises(bp.DataError, match=words):
            bp.load(path, model)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(bp.DataError, match="Cannot read"):
        bp.load(tmp_path / "absent.npz", model)


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    posterior, path = bp.fit(shop()), tmp_path / "fit.npz"
    posterior.save(path)
    before = path.read_bytes()

    def interrupted(file, **_):
        file.write(b"half")
        raise KeyboardInterrupt

    with pytest.raises(bp.ModelError, match="what-if"):
        posterior.assign(demand=3).save(path)
    with pytest.raises(bp.DataError, match="Cannot save"):
        posterior.save(tmp_path / "absent" / "fit.npz")
    monkeypatch.setattr(np, "savez", interrupted)
    with pytest.raises(KeyboardInterrupt):
        posterior.save(path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]


def test_a_start_saves_work_and_leaves_the_answer(monkeypatch):
    rng = np.random.default_rng(0)
    sales = pd.DataFrame(rng.poisson(rng.lognormal(1.5, 1, 3000), (40, 3000))).add_prefix("item ")
    draws, gradient = [], Density.value_and_gradient
    monkeypatch.setattr(Density, "value_and_gradient", lambda self, z: draws.append(len(z)) or gradient(self, z))
    fresh = bp.fit(shop(sales))
    work = sum(draws)
    for earlier, most in (
        (sales[:-1], 0.5),
        (sales.iloc[:-1, ::-1], 0.5),
        (sales.iloc[:-1, 20:].assign(gone=3), 1),
        (sales.iloc[:-1, :9:-1], 1),
        (1000 * sales, np.inf),
    ):
        start = bp.fit(shop(earlier))
        draws.clear()
        warm = bp.fit(shop(sales), start=start)
        assert sum(draws) < most * work
        assert np.abs((warm.q.mean - fresh.q.mean) / fresh.q.sd).max() < 0.1
        np.testing.assert_allclose(warm.q.sd, fresh.q.sd, rtol=0.05)
    with pytest.raises(bp.ModelError, match="start must be a posterior"):
        bp.fit(shop(), start="fit.npz")
