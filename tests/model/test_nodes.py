import pickle

import autograd.numpy as anp
import numpy as np
import pandas as pd
import pytest
from scipy import special

import bpsp_opt as bp
from bpsp_opt.model.density import Density
from tests.model.test_distributions import assert_gradient

M = np.arange(12.0).reshape(4, 3) / 10
EXPRESSIONS = [
    lambda s, v, m: (s + v * m - 1) / (2 + v**2),
    lambda s, v, m: M @ v + m @ v + (v @ m.T) * s,
    lambda s, v, m: (m.T @ m) @ M.T + v @ v,
    lambda s, v, m: m[1:, [2, 0]] * v[-1] + m[0, 0] + v[None, :2],
    lambda s, v, m: m[M > 0.5],
    lambda s, v, m: m.sum(0) + m.mean(axis=1, keepdims=True) + np.sum(m) + m.max(-1)[:, None] + v.min(),
    lambda s, v, m: np.where(M > 0.5, v, s) + np.where(m > 0, m, 0.0) + np.clip(v, -0.1, s**2),
    lambda s, v, m: np.maximum(v, 0) + abs(m) + np.exp(s) + np.log1p(v**2) + special.expit(m) + 2**s,
    lambda s, v, m: np.concatenate([v, [1.0, 2.0], m.ravel()]) * np.stack([s, 2.0])[0],
    lambda s, v, m: np.vstack([m, v]).cumsum(axis=0) + np.cumprod(v) + np.diff(m, axis=0).sum(),
    lambda s, v, m: np.outer(v, v) + np.diag(v) + np.tile(v, (3, 1)) + np.roll(v, 1) + np.sort(v),
    lambda s, v, m: m.reshape(2, 6).std(axis=1) + np.dot(v, v) + np.repeat(v, 2)[:2] + v.prod(),
    lambda s, v, m: sum(v) + np.append(v, s),
]


def three_latents():
    model = bp.Model()
    return model, [model.latent(name, bp.Normal(0, 1), size) for name, size in (("s", None), ("v", 3), ("m", (4, 3)))]


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_nodes_behave_as_arrays_of_one_draw(expression):
    model, nodes = three_latents()
    node = model.derive("result", expression(*nodes))
    for count in (3, 4):  # as many draws as an axis has entries
        draws = pickle.loads(pickle.dumps(bp.fit(model, "meanfield"))).draws(count)
        expected = [expression(draws["s"][i], draws["v"][i], draws["m"][i]) for i in range(count)]
        np.testing.assert_allclose(draws["result"], expected, atol=1e-12)
    data = np.ones(node.shape)
    data.flat[0] = np.nan
    model.observe("data", bp.Normal(node, 1), data)
    assert_gradient(Density(model), np.random.default_rng(0).normal(size=16))


@pytest.mark.parametrize("vectorized", [False, True])
def test_apply_feeds_observations_and_predictions(vectorized):
    model = bp.Model()
    theta = model.latent("theta", bp.Flat())
    model.observe(
        "y", bp.Normal(bp.apply(lambda t, k: anp.multiply(k, t), theta, 2.0, vectorized=vectorized), 1), [3.0, 5.0]
    )
    model.derive("rounded", bp.apply(lambda t: float(round(t)), theta))
    draws = bp.fit(model).draws(512)
    assert draws["theta"].mean() == pytest.approx(2, abs=1e-3)
    np.testing.assert_array_equal(draws["rounded"], draws["theta"].round())


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda m, v: v + np.ones(4), "do not broadcast"),
        (lambda m, v: np.ones((2, 4)) @ v, "inner sizes"),
        (lambda m, v: v[7], "out of bounds"),
        (lambda m, v: v.sum(axis=2), "sum"),
        (lambda m, v: max(v[0], 0), "np.maximum"),
        (lambda m, v: np.median(v), "bp.apply"),
        (lambda m, v: bp.Normal(v, -1), "sd must be above zero"),
        (lambda m, v: m.latent("v", bp.Flat()), "already has"),
        (lambda m, v: m.latent("k", bp.Poisson(3)), "discrete"),
        (lambda m, v: m.latent("w", bp.Normal(v, 1), size=4), "full shape"),
        (lambda m, v: m.predict("d", bp.Flat()), "cannot be drawn"),
        (lambda m, v: m.predict("d", bp.Poisson(v), labels=["a", "b"]), "labels"),
        (lambda m, v: m.observe("y", bp.Poisson(v), [[1, -2, 3]]), "-2 at .0, 1.*whole number"),
        (lambda m, v: m.observe("y", bp.Poisson(v), [[1, 2.5, 3]]), "2.5.*whole number"),
        (lambda m, v: m.observe("y", bp.Normal(v, 1), [[1, np.inf, 3]]), "finite"),
        (lambda m, v: m.observe("y", bp.Poisson(v), np.ones((3, 5))), r"shape \(3, 5\)"),
        (lambda m, v: m.observe("y", bp.Poisson(v), [[1, 2, 3], [1]]), "different lengths"),
        (
            lambda m, v: m.observe("y", bp.Poisson(v), pd.DataFrame({"a": ["1", "n/a"], "b": 1, "c": 2})),
            "'n/a' at .1, 'a'",
        ),
        (lambda m, v: m.observe("y", bp.Poisson(v), [[1, 2, 3]], censored=[True]), "censored"),
        (lambda m, v: m.observe("y", bp.Poisson(v * [1, np.nan, 1]), [[1, 2, 3]]), "predictor"),
        (lambda m, v: m.observe("y", bp.Poisson(three_latents()[1][0]), [1]), "another model"),
        (lambda m, v: m.derive("t", bp.apply(lambda x: x.sum(), v, vectorized=True)), "axis 0"),
    ],
)
def test_mistakes_are_raised_where_they_are_made(mistake, words):
    model = bp.Model()
    vector = model.latent("v", bp.Gamma(2, 1), size=3)
    before = repr(model)
    with pytest.raises(bp.Error, match=words):
        mistake(model, vector)
    assert repr(model) == before


SALES = pd.DataFrame({"a": [1, 2, 0], "b": [10, 12, 9], "c": [30, 35, 31]})


def rates(sales, censored=None, **options):
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(2, 0.1), labels=["a", "b", "c"])
    model.observe("sales", bp.Poisson(rate * options.get("factor", 1)), sales, censored=censored)
    return bp.fit(model).summary()


def test_tables_as_people_keep_them():
    clean = rates(SALES, SALES > 30, factor=np.array([1, 2, 3]))
    untidy = SALES.reindex([2, 0, 9, 1]).astype("Int64")[["c", "a", "b"]]
    flags = (untidy > 30).iloc[::-1, ::-1]
    pd.testing.assert_frame_equal(rates(untidy, flags, factor=pd.Series({"b": 2, "c": 3, "a": 1})), clean, rtol=1e-6)
    with pytest.raises(bp.DataError, match="'C' do not match 'c'"):
        rates(SALES.rename(columns={"c": "C"}))


def test_one_set_of_labels_in_two_orders_is_refused_where_only_position_links_them():
    model = bp.Model()
    rate = model.latent("rate", bp.Gamma(2, 0.1), size=3)
    model.observe("sales", bp.Poisson(rate), SALES)
    with pytest.raises(bp.DataError, match="another order"):
        model.observe("more", bp.Poisson(rate), SALES[["c", "a", "b"]])
    with pytest.raises(bp.DataError, match="another order"):
        model.predict("demand", bp.Poisson(rate), labels=["c", "a", "b"])
    model.predict("demand", bp.Poisson(rate[[2, 0, 1]]), labels=["c", "a", "b"])


def test_a_gap_that_where_leaves_out_leaves_the_gradient_whole():
    price, model = np.array([1.0, np.nan, 3.0]), bp.Model()
    effect = np.exp(model.latent("slope", bp.Normal(0, 1)) * price) / model.latent("scale", bp.LogNormal(0, 1))
    model.observe("y", bp.Normal(np.where(np.isnan(price), 0, effect), 1), [1, 0, 2])
    assert_gradient(Density(model), np.array([0.3, -0.2]))


@pytest.mark.parametrize("vectorized", [False, True])
def test_apply_takes_named_constants(vectorized):
    model = bp.Model()
    price, rate = model.derive("price", [2.0, 3.0]), model.latent("rate", bp.Gamma(2, 1), size=2)
    model.derive("revenue", bp.apply(lambda p, r: p * r, price, rate, vectorized=vectorized))
    model.derive("doubled", bp.apply(lambda p: 2 * p, price, vectorized=vectorized))
    for source in (model.prior(), model.prior().assign(price=[5.0, 7.0])):
        scenarios = source.scenarios(8)
        np.testing.assert_allclose(scenarios["revenue"], scenarios["price"] * scenarios["rate"])
        np.testing.assert_allclose(scenarios["doubled"], 2 * scenarios["price"])
