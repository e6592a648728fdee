"""Recursions against plain loops, and their gradients against differences."""

import numpy as np
import pandas as pd
import pytest

import bpsp_opt as bp
from bpsp_opt.model.density import Density
from tests.model.test_distributions import assert_gradient

ROWS = np.random.default_rng(0).normal(size=(9, 3))
MIXING = np.random.default_rng(1).normal(size=(3, 3)) / 3

# From a scalar a, a vector b and a table x, each gives a step, a start and the inputs.
RECURSIONS = {
    "scalar": lambda a, b, x: (lambda s, y: a * s + (y - b[0]) ** 2, 0.5, ROWS[:, 0]),
    "start widens": lambda a, b, x: (lambda s, y, e: np.tanh(a * s) + b * y + e, 0.0, ROWS[:, 0], x),
    "trend": lambda a, b, x: (lambda s, e: (s[0] + s[1], a * s[1] + e), (b, 0.1), x),
    "mixing": lambda a, b, x: (lambda s, e: MIXING @ s + np.cumsum(e) * a, b, x),
    "shift": lambda a, b, x: (lambda s, y: np.append(a * s[-1] + y, s[:-1]), b, ROWS[:, 1]),
    "kinked": lambda a, b, x: (lambda s, e: np.where(s > 0, s, a * s) + np.maximum(e, b), a, x),
    "no rows read": lambda a, b, x: (lambda s, _: s * a, b, np.arange(9)),
    "state ignored": lambda a, b, x: (lambda s, e: (e * a, s[0], 2.0), (0, 0, 0), x),
    "many coupled": lambda a, b, x: (lambda s, y: a * s + s.mean() * y, np.linspace(0, 1, 70) * b[0], ROWS[:, 0]),
}


def looped(step, state, *inputs):
    states = [state := step(state, *rows) for rows in zip(*inputs)]
    parts = zip(*states) if isinstance(state, tuple) else [states]
    return [np.array(np.broadcast_arrays(*part)) for part in parts]


@pytest.mark.parametrize("name", RECURSIONS)
@pytest.mark.filterwarnings("ignore:Output seems independent")
def test_values_and_gradients(name):
    model = bp.Model()
    latents = [model.latent(key, bp.Normal(0, 0.5), size) for key, size in (("a", ()), ("b", 3), ("x", (9, 3)))]
    result = bp.scan(*RECURSIONS[name](*latents))
    parts = result if isinstance(result, tuple) else [result]
    for k, part in enumerate(parts):
        model.derive(f"part{k}", part)
    rng = np.random.default_rng(2)
    draws = {op.name: rng.normal(0, 0.5, (1, *op.shape)) for op in model.latents}
    found = bp.Posterior.from_draws(model, draws).draws(2)
    for k, expected in enumerate(looped(*RECURSIONS[name](*(x[0] for x in draws.values())))):
        np.testing.assert_allclose(found[f"part{k}"][1], expected, atol=1e-12)
        model.observe(f"seen{k}", bp.Normal(parts[k], 1), np.ones(parts[k].shape))
    density = Density(model)
    assert_gradient(density, density.unconstrain(draws)[0])


def test_a_predicted_autoregression_has_its_variance_and_labels():
    model = bp.Model()
    phi = model.derive("phi", pd.Series({"b": 0.9, "a": 0.5}))
    shocks = model.predict("shocks", bp.Normal(0, 1), labels=(range(1, 21), ["a", "b"]))
    path = model.derive("path", bp.scan(lambda s, e: phi * s + e, pd.Series({"a": 0.0, "b": 10.0}), shocks))
    assert list(path.labels[0]) == list(range(1, 21)) and list(path.labels[1]) == ["a", "b"]
    posterior, rho = bp.fit(model), np.array([0.5, 0.9])
    last = posterior.scenarios(8192)["path"][:, -1]
    np.testing.assert_allclose(last.mean(axis=0), [0, 10 * 0.9**20], atol=0.01)
    np.testing.assert_allclose(last.var(axis=0), (1 - rho**40) / (1 - rho**2), rtol=0.06)
    changed = posterior.assign(phi=0).scenarios(8)
    np.testing.assert_array_equal(changed["path"], changed["shocks"])


def test_constants_nested_scans_and_user_functions():
    np.testing.assert_allclose(bp.scan(lambda s, y: s + y, 0, ROWS).op.value, ROWS.cumsum(axis=0))
    model = bp.Model()
    a = model.latent("a", bp.Normal(0, 1))

    def step(total, row):
        return bp.apply(lambda s: s / 2, bp.scan(lambda s, y: a * s + y, total, row)[-1])

    model.observe("y", bp.Normal(bp.scan(step, 0.0, ROWS), 1), np.zeros(9))
    assert_gradient(Density(model), np.array([0.7]))


def test_mistakes_are_named():
    model = bp.Model()
    for arguments, words in (
        ((lambda s: s, 0), "at least one input"),
        ((lambda s, a, b: s, 0, ROWS, ROWS[1:]), "same rows"),
        ((lambda s, y: (s, y), 0, ROWS), "one value"),
        ((lambda s, y: y, (0, 0), ROWS), "tuple of 2"),
        ((lambda s: s, 0, ROWS), "failed"),
        ((lambda s, y: s[None], 0, ROWS), "larger state"),
        ((lambda s, y: s + model.predict("e", bp.Normal(0, 1)), 0, ROWS), "as an input"),
    ):
        with pytest.raises(bp.ModelError, match=words):
            bp.scan(*arguments)
    assert not model.named


@pytest.mark.parametrize("steps_over", [True, False])
def test_gaps_in_the_rows_leave_the_gradient_whole(steps_over):
    table = ROWS.copy()
    table[6:, 1] = np.nan  # a series that ends early needs no care
    if steps_over:
        table[3, 0] = np.nan

    def step(level, seen):
        moved = level + gain * (seen - level)
        return np.where(np.isnan(seen), level, moved) if steps_over else moved

    model = bp.Model()
    gain = model.latent("gain", bp.Normal(0, 1), size=3)
    model.observe("y", bp.Normal(bp.scan(step, 0.0, table)[:-1], 1), table[1:])
    density, at = Density(model, prior=False), np.array([0.2, 0.5, 0.7])
    smoothed = [pd.Series([0, *y]).ewm(alpha=a, adjust=False, ignore_na=True).mean() for a, y in zip(at, table.T)]
    errors = table[1:] - np.transpose(smoothed)[1:-1]
    assert density(at[None])[0] == pytest.approx(-np.nansum(errors**2 + np.log(2 * np.pi)) / 2)
    assert_gradient(density, at)
