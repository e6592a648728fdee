"""The blocks that are read from the graph, and the coordinates and preconditioners that are built on them."""

import numpy as np
import pytest
from scipy import special, stats

import bpsp_opt as bp
from bpsp_opt.inference import hierarchies
from bpsp_opt.inference.beliefs import IndependentParticles
from bpsp_opt.inference.mcmc import chains, hmc
from bpsp_opt.inference.mcmc.stretches import Stretch
from bpsp_opt.inference.preconditioner import Preconditioner
from bpsp_opt.model.charts import Rotated
from bpsp_opt.model.density import Density
from tests.model.test_distributions import assert_gradient

COUNTS = np.random.default_rng(0).poisson(3, (5, 8))
GROUP = np.array([0, 0, 0, 1, 1, 2, 3, 3])


def normal(model, name, size=None):
    return model.latent(name, bp.Normal(0, 1), size)


# The log mean of COUNTS; then the numbers of blocks and of shared coordinates.
LAYOUTS = {
    "independent": (lambda m: normal(m, "a", 8) + normal(m, "b", 8) * np.arange(5)[:, None], 8, 0),
    "two-way": (lambda m: normal(m, "a", 8) + normal(m, "day", (5, 1)), 8, 5),
    "series first": (lambda m: normal(m, "steps", (8, 5)).cumsum(axis=1).T, 8, 0),
    "ragged groups": (lambda m: normal(m, "a", 8) + normal(m, "group", 4)[GROUP], 4, 0),
    "one-hot": (lambda m: np.eye(4)[GROUP] @ normal(m, "group", 4), 4, 0),
    "basis": (lambda m: np.vander(np.arange(5) / 5, 3) @ normal(m, "weights", (3, 8)), 8, 0),
    "scan": (
        lambda m: (lambda phi: bp.scan(lambda s, e: phi * s + e, 0, normal(m, "e", (5, 8))))(normal(m, "phi")),
        8,
        1,
    ),
    "scan across": (lambda m: bp.scan(lambda s, e: np.roll(s, 1) + e, 0, normal(m, "e", (5, 8))), 1, 0),
    "vectors": (lambda m: m.latent("p", bp.Dirichlet(np.ones(5) * np.exp(normal(m, "k"))), (8, 5)).T, 8, 1),
    "centred": (lambda m: (lambda a: a - a.mean())(normal(m, "a", 8)), 1, 0),
    "opaque": (lambda m: bp.apply(lambda a: a[::-1], normal(m, "a", 8)), 1, 0),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_blocks_density_is_its_part_of_the_whole(name):
    layout, count, shared = LAYOUTS[name]
    model, rng = bp.Model(), np.random.default_rng(0)
    model.observe("y", bp.NegativeBinomial(np.exp(layout(model)), 4), COUNTS, censored=COUNTS > 4, power=0.5)
    density = Density(model)
    blocks = density.blocks
    assert (blocks.count, len(blocks.shared)) == (count, shared)
    here, there = rng.normal(size=(2, density.dim)) / 2
    one_moved = np.where(blocks.of == np.arange(count)[:, None], there, here)
    all_moved = np.where(blocks.of >= 0, there, here)
    gains = np.diff(density.by_block(np.array([here, all_moved]), blocks), axis=0)[0]
    np.testing.assert_allclose(gains, density(one_moved) - density(here[None]), atol=1e-9)


def walk(times, form, series=2):
    model, y = bp.Model(), np.random.default_rng(0).normal(size=(times, series)).cumsum(axis=0)
    if form == "path":
        path = model.latent("path", bp.Flat(), y.shape)
        model.observe("steps", bp.Normal(np.diff(path, axis=0), 0.2), np.zeros((times - 1, series)))
    else:
        path = normal(model, "first", series) + model.latent("steps", bp.Normal(0, 0.2), y.shape).cumsum(axis=0)
    model.observe("y", bp.Normal(path, 1), y)
    return Density(model)


@pytest.mark.parametrize("form", ["path", "steps"])
@pytest.mark.parametrize("times", [40, 5000])
def test_the_preconditioner_whitens_a_time_axis_of_any_length(form, times):
    density = walk(times, form)
    origin, white = np.zeros((1, density.dim)), np.random.default_rng(0).normal(size=(3, density.dim))
    shape = Preconditioner.at(density, origin, np.full(density.dim, 0.1))
    fall = density.value_and_gradient(origin)[1] - density.value_and_gradient(shape.colour(white))[1]
    np.testing.assert_allclose(shape.pull_back(fall), white, atol=0.01)
    assert bool(shape.bands) == (times > 1000)


def test_the_coordinates_of_a_random_walk_keep_its_density():
    model, rng = bp.Model(), np.random.default_rng(0)
    scale = model.latent("scale", bp.HalfNormal(1), 2) * np.array([[1], [2], [3]])
    steps = model.latent("steps", bp.Normal(normal(model, "drift"), scale))
    model.observe("y", bp.Poisson(np.exp(steps.cumsum(axis=0))), COUNTS[:3, :2])
    centred = Density(model)
    chart, z = hierarchies.without_funnels(centred, rng.normal(size=(8, 9)) / 4, np.ones(9)), rng.normal(size=(1, 9))
    assert isinstance(chart.supports[steps.op], Rotated)
    there = centred.converted(z, chart)
    jacobian = (centred.converted(z + 1e-6 * np.eye(9), chart) - there) / 1e-6
    assert chart(z) == pytest.approx(centred(there) + np.linalg.slogdet(jacobian)[1], abs=1e-4)
    np.testing.assert_allclose(chart.converted(there, centred), z)
    assert_gradient(chart, z[0])


def test_the_scale_of_observed_differences_is_moved_with_its_paths(monkeypatch):
    rng, times, series = np.random.default_rng(0), 30, 10
    y = rng.normal(0, 0.5, (times, series)).cumsum(axis=0) + rng.normal(size=(times, series))
    model = bp.Model()
    pace, path = model.latent("pace", bp.LogNormal(-1, 0.7)), model.latent("path", bp.Flat(), y.shape)
    model.observe("steps", bp.Normal(np.diff(path, axis=0), pace), np.zeros((times - 1, series)))
    model.observe("y", bp.Normal(path, 1), y)
    # The data's differences are normal, and independent along these axes.
    differences = np.diff(np.eye(times), axis=0)
    noise, axes = np.linalg.eigh(differences @ differences.T)
    grid = np.linspace(-3, 1, 400)
    sd = np.sqrt(np.exp(2 * grid)[:, None] + noise)[..., None]
    likelihood = stats.norm.logpdf(axes.T @ differences @ y, 0, sd).sum(axis=(1, 2))
    weights = special.softmax(stats.norm.logpdf(grid, -1, 0.7) + likelihood)
    mean, moves, move = weights @ grid, [], Stretch.move
    spread = np.sqrt(weights @ (grid - mean) ** 2)
    monkeypatch.setattr(Stretch, "move", lambda *arguments: moves.append(1) or move(*arguments))
    monkeypatch.setattr(chains, "_wanted_size", lambda *_: 1500.0)  # more than HMC alone gives in a round
    drawn = np.log(bp.fit(model).refine().draws(4096)["pace"])
    assert moves
    assert drawn.mean() == pytest.approx(mean, abs=0.12 * spread)
    assert drawn.std() == pytest.approx(spread, rel=0.1)


def gamma_poisson():
    counts, model = np.random.default_rng(1).poisson(4, 12), bp.Model()
    mean, cv = model.latent("mean", bp.Gamma(2, 0.5)), model.latent("cv", bp.HalfNormal(1))
    model.observe("counts", bp.Poisson(model.latent("rate", bp.Gamma(cv**-2, cv**-2 / mean), size=12)), counts)
    return model, counts


def test_a_centred_gamma_hierarchy():
    model, counts = gamma_poisson()
    m, c = np.meshgrid(np.linspace(0.5, 12, 100), np.linspace(0.005, 2.495, 250))
    likelihood = stats.nbinom.logpmf(counts, c[..., None] ** -2, (1 / (1 + m * c**2))[..., None]).sum(-1)
    weights = special.softmax(stats.gamma.logpdf(m, 2, scale=2) - c**2 / 2 + likelihood)
    assert bp.fit(model).refine().draws(8192)["cv"].mean() == pytest.approx((weights * c).sum(), abs=0.01)


def test_a_centred_beta_hierarchy():
    hits, model = np.random.default_rng(0).binomial(20, 0.25, 15), bp.Model()
    size = np.exp(model.latent("log_size", bp.Normal(3, 2)))
    model.observe("hits", bp.Binomial(20, model.latent("p", bp.Beta(size / 4, 3 * size / 4), 15)), hits)
    grid = np.linspace(-3, 13, 400)
    sizes = np.exp(grid)[:, None]
    weights = special.softmax(
        stats.norm.logpdf(grid, 3, 2) + stats.betabinom.logpmf(hits, 20, sizes / 4, 3 * sizes / 4).sum(1)
    )
    assert bp.fit(model).refine().draws(8192)["log_size"].mean() == pytest.approx(weights @ grid, abs=0.08)


def test_divergences_are_an_error_with_a_remedy_for_the_distribution(monkeypatch):
    monkeypatch.setattr(hierarchies, "without_funnels", lambda density, *_: density)
    monkeypatch.setattr(chains.Chains, "_shortfall", lambda self, draws: (0.5, 0))
    monkeypatch.setattr(chains, "ROUNDS", 1)
    monkeypatch.setattr(hmc, "DIVERGENT", 20.0)
    with pytest.raises(bp.SolverError, match=r"of the moves diverged.*'cv'.*NegativeBinomial"):
        bp.fit(gamma_poisson()[0]).refine()


def test_resampling_blocks_inverts_each_ones_weights():
    rng = np.random.default_rng(0)
    weights = rng.lognormal(0, 4, (200, 7)) * (rng.random((200, 7)) < 0.6)
    draws, points = np.tile(np.arange(200.0)[:, None], 7), rng.random((500, 7))
    found = IndependentParticles({"x": draws}, weights, None, {"x": np.arange(7)}).latents(points)["x"]
    for block, own in enumerate(weights.T):
        np.testing.assert_array_equal(found[:, block], np.searchsorted(own.cumsum() / own.sum(), points[:, block]))
