import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import bpsp_opt as bp
from bpsp_opt.sampling import generator, uniforms

TABLE = pd.DataFrame({"a": [1.0, 2, 3], "b": [4.0, 5, 6]})


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 80), st.integers(0, 99))
def test_centred_points_fill_every_stratum_of_every_coordinate(n, dim, seed):
    points = np.sort(uniforms(n, dim, generator(seed), centred=True), axis=0)
    np.testing.assert_allclose(points, np.tile((np.arange(n)[:, None] + 0.5) / n, dim), atol=1e-12)


def test_lattices_beat_independent_points():
    errors = [
        np.exp(uniforms(1024, 6, generator(seed))).prod(axis=1).mean() / (np.e - 1) ** 6 - 1 for seed in range(20)
    ]
    assert np.sqrt(np.mean(np.square(errors))) < 0.77 / np.sqrt(1024) / 10


def test_weights_labels_and_what_ifs():
    scenarios = bp.Scenarios({"d": TABLE}, weights=[1, 1, 2])
    more = scenarios.assign(d=lambda s: 2 * s["d"], total=lambda s: s["d"].sum(axis=1))
    assert more.to_frame().to_dict("list") == {
        "d[a]": [2, 4, 6],
        "d[b]": [8, 10, 12],
        "total": [10, 14, 18],
        "weight": [0.25, 0.25, 0.5],
    }
    np.testing.assert_array_equal(scenarios["d"], TABLE)
    np.testing.assert_array_equal(scenarios.assign(d=TABLE[["b", "a"]])["d"], TABLE)
    np.testing.assert_array_equal(scenarios.assign(d=pd.Series({"b": 2, "a": 1}))["d"], [[1, 2]] * 3)


def test_untidy_tables():
    untidy = TABLE.reindex([0, 7, 1, 2]).astype("Float64")
    scenarios = bp.Scenarios({"d": untidy, "e": untidy.iloc[::-1]})
    np.testing.assert_array_equal(scenarios["d"], TABLE)
    np.testing.assert_array_equal(scenarios["e"], TABLE)
    np.testing.assert_allclose(scenarios.weights, 1 / 3)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (({"d": TABLE.where(TABLE != 5)},), "nan at .1, 'b'"),
        (({"d": [1, np.inf]},), "finite"),
        (({"d": ["x"]},), "not a number"),
        (({"d": [1, 2], "e": [1]},), "number of scenarios"),
        (({"d": [1, 2]}, [1, -1]), "not negative"),
        (({"d": [1, 2]}, [0, 0]), "all zero"),
        (({"d": TABLE.set_axis(["a", "a"], axis=1)},), "more than once"),
        (({"d": []},), "no scenarios"),
        (({"d": np.broadcast_to(1.0, (10**6, 10**4))},), "limit"),
        ((TABLE,), "dict"),
    ],
)
def test_bad_scenarios(arguments, words):
    with pytest.raises(bp.DataError, match=words):
        bp.Scenarios(*arguments)


def test_from_xarray_stacks_chains_wherever_they_are():
    values = np.arange(24.0).reshape(2, 3, 4)
    data = xr.Dataset({"d": (("item", "draw", "chain"), values)}, coords={"item": ["x", "y"]})
    scenarios = bp.Scenarios.from_xarray(data)
    np.testing.assert_array_equal(scenarios["d"], values.T.reshape(12, 2))
    assert list(scenarios.labels["d"][0]) == ["x", "y"]


LEVELS = [0.05, 0.3, 0.5, 0.9]
QUANTILES = pd.DataFrame({"a": stats.norm.ppf(LEVELS, 100, 10), "b": [0, 0, 1, 6], "c": [-5, -1, 0, 2]}, LEVELS)


def test_quantiles_are_reproduced_and_their_tails_run_on():
    scenarios = bp.Scenarios.from_quantiles("d", QUANTILES.iloc[::-1].rename(index=str), n=4000)
    np.testing.assert_allclose(np.quantile(scenarios["d"], LEVELS, axis=0), QUANTILES, atol=0.02)
    assert np.quantile(scenarios["d"][:, 0], 0.99) == pytest.approx(stats.norm.ppf(0.99, 100, 10), rel=0.002)
    assert scenarios["d"][:, 1].min() == 0 and list(scenarios.labels["d"][0]) == list("abc")
    assert np.abs(np.corrcoef(scenarios["d"].T) - np.eye(3)).max() < 0.06
    bounded = bp.Scenarios.from_quantiles("d", pd.Series([2, 9, 3], [0, 0.5, 1]))["d"]
    assert bounded.shape == (1024,) and (bounded.min(), bounded.max()) == (2, 9)


def test_series_move_together_as_in_their_history():
    correlation = np.array([[1, 0.8, -0.5], [0.8, 1, -0.4], [-0.5, -0.4, 1]])
    history = pd.DataFrame(np.exp(np.random.default_rng(0).multivariate_normal(np.zeros(3), correlation, 500)))
    table = pd.DataFrame({k: QUANTILES["a"] for k in range(3)})
    drawn = bp.Scenarios.from_quantiles("d", table, 4096, history.iloc[:, ::-1])["d"]
    np.testing.assert_allclose(stats.spearmanr(drawn)[0], history.corr("spearman"), atol=0.05)
    np.testing.assert_allclose(np.quantile(drawn, LEVELS, axis=0), table, atol=0.05)


@pytest.mark.parametrize(
    ("table", "options", "words"),
    [
        (QUANTILES.T, {}, "Transpose"),
        (QUANTILES.set_axis([5, 30, 50, 90]), {}, "between 0 and 1"),
        (QUANTILES[:1], {}, "two or more"),
        (QUANTILES.replace(6, np.nan), {}, "finite"),
        (QUANTILES, {"history": QUANTILES[["a"]]}, "one column for each"),
        (QUANTILES, {"n": 10**9}, "limit"),
    ],
)
def test_quantiles_that_cannot_be_read(table, options, words):
    with pytest.raises(bp.DataError, match=words):
        bp.Scenarios.from_quantiles("d", table, **options)
