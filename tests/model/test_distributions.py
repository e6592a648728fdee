"""Every distribution against SciPy, and every hand-written gradient against differences."""

import numpy as np
import pytest
from autograd import grad
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from scipy import special as sc

import bpsp_opt as bp
from bpsp_opt.inference import hierarchies
from bpsp_opt.model import special, supports
from bpsp_opt.model.density import Density

SCALAR = [
    (bp.Normal, (1.5, 2.0), stats.norm(1.5, 2)),
    (bp.LogNormal, (0.5, 0.7), stats.lognorm(0.7, scale=np.exp(0.5))),
    (bp.StudentT, (4.0, 1.0, 2.0), stats.t(4, 1, 2)),
    (bp.HalfNormal, (2.0,), stats.halfnorm(scale=2)),
    (bp.HalfCauchy, (2.0,), stats.halfcauchy(scale=2)),
    (bp.Exponential, (0.4,), stats.expon(scale=2.5)),
    (bp.Gamma, (3.0, 0.5), stats.gamma(3, scale=2)),
    (bp.InverseGamma, (3.0, 2.0), stats.invgamma(3, scale=2)),
    (bp.Weibull, (1.5, 3.0), stats.weibull_min(1.5, scale=3)),
    (bp.Beta, (2.0, 5.0), stats.beta(2, 5)),
    (bp.Uniform, (1.0, 4.0), stats.uniform(1, 3)),
    (bp.Bernoulli, (0.3,), stats.bernoulli(0.3)),
    (bp.Binomial, (20, 0.7), stats.binom(20, 0.7)),
    (bp.Poisson, (6.5,), stats.poisson(6.5)),
    (bp.Poisson, (4000.0,), stats.poisson(4000)),
    (bp.NegativeBinomial, (12.0, 2.5), stats.nbinom(2.5, 2.5 / 14.5)),
    (bp.NegativeBinomial, (3000.0, 40.0), stats.nbinom(40, 40 / 3040)),
]
every_scalar = pytest.mark.parametrize(("kind", "arguments", "exact"), SCALAR, ids=lambda x: getattr(x, "__name__", ""))


def likelihood(model):
    return Density(model, prior=False, jacobian=False)


def assert_gradient(density, z):
    steps = 2e-4 * np.eye(len(z))
    near, far = (density(z + k * steps) - density(z - k * steps) for k in (1, 2))
    differences = (8 * near - far) / (12 * 2e-4)
    np.testing.assert_allclose(density.value_and_gradient(z[None])[1][0], differences, rtol=2e-5, atol=2e-5)


@every_scalar
def test_likelihood_with_gaps_and_censoring(kind, arguments, exact):
    data = exact.ppf(np.random.default_rng(1).uniform(0.01, 0.99, 40))  # differences must not cross a bound
    censored, discrete = np.arange(40) % 3 == 0, hasattr(exact.dist, "pmf")
    each = np.where(censored, exact.logsf(data - discrete), (exact.logpdf if not discrete else exact.logpmf)(data))
    data[::7] = np.nan
    model = bp.Model()
    free = [
        a * np.exp(model.latent(f"a{i}", bp.Normal(0, 1))) if isinstance(a, float) else a
        for i, a in enumerate(arguments)
    ]
    model.observe("data", kind(*free), data, censored=censored)
    density = likelihood(model)
    assert density(np.zeros((1, density.dim)))[0] == pytest.approx(each[~np.isnan(data)].sum(), rel=1e-9)
    assert_gradient(density, np.zeros(density.dim))


@pytest.mark.parametrize(("kind", "arguments", "exact"), SCALAR[:10], ids=lambda x: getattr(x, "__name__", ""))
@pytest.mark.parametrize("standardised", [False, True])
def test_priors_within_a_hierarchy(kind, arguments, exact, standardised):
    model = bp.Model()
    factor = np.exp(model.latent("log_factor", bp.Flat()))
    model.latent(
        "x", kind(*(a if kind is bp.StudentT and i == 0 else a * factor for i, a in enumerate(arguments))), size=(2, 3)
    )
    x, density, charted = exact.rvs((1, 2, 3), random_state=0), Density(model, jacobian=False), Density(model)
    latents = {"log_factor": np.zeros(1), "x": x}
    assert density(density.unconstrain(latents))[0] == pytest.approx(exact.logpdf(x).sum())
    if standardised:
        charted = hierarchies.without_funnels(charted, np.random.default_rng(0).normal(size=(4, 7)), np.ones(7))
    z = charted.unconstrain(latents)
    np.testing.assert_allclose(charted.constrain(z)["x"], x)
    assert_gradient(charted, z[0])


@every_scalar
def test_density_and_quantile(kind, arguments, exact):
    dist, u = kind(*arguments), np.random.default_rng(0).random(500)
    values = [op.value for op in dist.parameters]
    x = dist.quantile(u, *values)
    np.testing.assert_allclose(x, exact.ppf(u), rtol=1e-7)
    np.testing.assert_allclose(
        dist.log_density(x, *values),
        (getattr(exact, "logpmf", None) if hasattr(exact.dist, "pmf") else exact.logpdf)(x),
        rtol=1e-7,
    )


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(-6, 15), st.floats(-3, 8), st.integers(0, 99))
def test_count_quantiles_at_any_scale(log_mean, log_dispersion, seed):
    mean, r, u = (
        np.exp(log_mean),
        np.exp(log_dispersion),
        np.append(np.random.default_rng(seed).random(50), 1 - 1e-11),
    )
    found = bp.NegativeBinomial(mean, r).quantile(u, mean, r)
    assert (stats.nbinom.cdf(found, r, r / (r + mean)) >= u - 1e-9).all()
    assert (stats.nbinom.cdf(found - 1, r, r / (r + mean)) <= u + 1e-9).all()
    np.testing.assert_array_equal(bp.Poisson(mean).quantile(u[:-1], mean), stats.poisson.ppf(u[:-1], mean))


def test_tails_hold_where_scipy_underflows():
    k = np.arange(3000, 9000)
    assert special.log_gammainc(3000.0, 500.0) == pytest.approx(sc.logsumexp(stats.poisson.logpmf(k, 500)), rel=1e-10)
    assert special.log_betainc(3000.0, 2.5, 0.5) == pytest.approx(
        sc.logsumexp(stats.nbinom.logpmf(k, 2.5, 0.5)), rel=1e-10
    )
    assert special.log_gammaincc(2.0, 800.0) == pytest.approx(-800 + np.log(801), rel=1e-12)


@pytest.mark.parametrize(
    ("function", "at"),
    [
        *(
            (f, (0.3,))
            for f in (special.gammaln, special.expit, special.logit, special.log_expit, special.erf, special.ndtr)
        ),
        (special.log_ndtr, (-40.0,)),
        (special.xlogy, (2.0, 3.0)),
        (special.log_rising, (2.5, 7.0)),
        (special.log_rising, (3e6, 900.0)),
        (special.log_gammainc, (3000.0, 500.0)),
        (special.log_gammainc, (200.0, 200.0)),
        (special.log_gammaincc, (2.0, 800.0)),
        (special.log_betainc, (600.0, 600.0, 0.49)),
        (special.log_betainc, (3000.0, 2.5, 0.5)),
    ],
)
def test_primitive_gradients(function, at):
    for i, x in enumerate(at):
        above, below = (function(*at[:i], x * (1 + s), *at[i + 1 :]) for s in (1e-5, -1e-5))
        assert grad(function, i)(*at) == pytest.approx((above - below) / (2e-5 * x), rel=1e-5)


@pytest.mark.parametrize(
    ("support", "shape", "entries"),
    [
        (supports.POSITIVE, (2,), lambda x: x),
        (supports.UNIT, (2,), lambda x: x),
        (supports.Simplex(), (4,), lambda x: x[..., :-1]),
        (supports.Covariance(), (3, 3), lambda x: x[(..., *np.tril_indices(3))]),
        (supports.Correlation(), (4, 4), lambda x: x[(..., *np.tril_indices(4, -1))]),
    ],
)
def test_jacobians(support, shape, entries):
    z = np.random.default_rng(0).normal(size=(1, *support.free_shape(shape)))
    x, log_jacobian = support.constrain(z, ())
    steps = 1e-6 * np.eye(z.size)
    jacobian = (entries(support.constrain(z + steps, ())[0]) - entries(support.constrain(z - steps, ())[0])) / 2e-6
    assert log_jacobian.sum() == pytest.approx(np.linalg.slogdet(jacobian)[1], abs=1e-6)
    assert support.contains(x).all()
    np.testing.assert_allclose(support.unconstrain(x, ()), z)


COV = np.array([[2.0, 0.8, 0.3], [0.8, 1.0, -0.2], [0.3, -0.2, 1.5]])


@pytest.mark.parametrize("by_row", [False, True])
def test_multivariate_normal_integrates_gaps_out(by_row):
    data = np.random.default_rng(0).normal(size=(12, 3))
    data[2, 1] = data[5] = data[7, [0, 2]] = data[8, 1] = np.nan
    trend = by_row * np.arange(12.0)[:, None] / 10
    model = bp.Model()
    mean, cov = model.latent("mean", bp.Flat(), size=3), model.latent("cov", bp.InverseWishart(5, np.eye(3)))
    model.observe("y", bp.MultivariateNormal(mean + trend if by_row else mean, cov), data)
    density = likelihood(model)
    z = density.unconstrain({"mean": np.ones((1, 3)), "cov": COV[None]})
    seen = [(row, ~np.isnan(row)) for row in data - trend if not np.isnan(row).all()]
    expected = sum(stats.multivariate_normal.logpdf(row[k] - 1, cov=COV[np.ix_(k, k)]) for row, k in seen)
    assert density(z)[0] == pytest.approx(expected)
    assert_gradient(Density(model), z[0])


def test_matrix_and_share_priors():
    assert bp.InverseWishart(6, COV).log_density(COV @ COV, 6.0, COV) == pytest.approx(
        stats.invwishart.logpdf(COV @ COV, 6, COV)
    )
    shares, alpha = np.array([0.2, 0.5, 0.3]), np.array([2.0, 3.0, 1.5])
    assert bp.Dirichlet(alpha).log_density(shares, alpha) == pytest.approx(stats.dirichlet.logpdf(shares, alpha))
    assert integrate.quad(lambda r: np.exp(bp.LKJ(2).log_density(np.array([[1, r], [r, 1]]), 2.5)), -1, 1)[
        0
    ] == pytest.approx(1)
    assert np.exp(-bp.LKJ(3).log_density(np.eye(3), 1.0)) == pytest.approx(np.pi**2 / 2)  # the elliptope's volume
    model = bp.Model()
    for name, dist in {
        "w": bp.InverseWishart(12, COV),
        "d": bp.Dirichlet(alpha),
        "n": bp.MultivariateNormal(0, COV),
    }.items():
        model.predict(name, dist)
    drawn = bp.fit(model).scenarios(8192)
    np.testing.assert_allclose(drawn["w"].mean(0), COV / 8, atol=0.005)
    np.testing.assert_allclose(drawn["d"].mean(0), alpha / alpha.sum(), atol=0.002)
    np.testing.assert_allclose(np.cov(drawn["n"].T), COV, atol=0.03)


def test_mixtures():
    counts, censored = np.array([0, 0, 3, 5, 0, 9.0]), np.array([0, 1, 0, 0, 0, 1], dtype=bool)
    model = bp.Model()
    scale = np.exp(model.latent("s", bp.Normal(0, 1)))
    model.observe("zip", bp.ZeroInflated(bp.Poisson(4 * scale), 0.3 * scale), counts, censored=censored)
    model.observe("zig", bp.ZeroInflated(bp.Gamma(2 * scale, 1), 0.3), counts)
    model.observe(
        "mix",
        bp.Mixture([0.4 * scale, 1 - 0.4 * scale], [bp.Normal(scale, 1), bp.Gamma(2, scale)]),
        counts - 1,
        censored=censored,
    )
    poisson, gamma, normal, y = stats.poisson(4), stats.gamma(2), stats.norm(1), counts - 1
    expected = [
        np.where(censored, 0.7 * poisson.sf(counts - 1), 0.7 * poisson.pmf(counts)) + 0.3 * (counts == 0),
        np.where(counts == 0, 0.3, 0.7 * gamma.pdf(counts)),
        np.where(censored, 0.4 * normal.sf(y) + 0.6 * gamma.sf(y), 0.4 * normal.pdf(y) + 0.6 * gamma.pdf(y)),
    ]
    assert likelihood(model)(np.zeros((1, 1)))[0] == pytest.approx(np.log(expected).sum())
    assert_gradient(likelihood(model), np.zeros(1))
    model = bp.Model()
    model.predict("zip", bp.ZeroInflated(bp.Poisson(4), 0.3))
    model.predict("mix", bp.Mixture([0.4, 0.6], [bp.Normal(-5, 1), bp.Gamma(2, 1)]))
    drawn = bp.fit(model).scenarios(4096)
    assert (drawn["zip"] == 0).mean() == pytest.approx(0.3 + 0.7 * np.exp(-4), abs=1e-3)
    assert drawn["mix"].mean() == pytest.approx(-0.8, abs=0.01)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.booleans(), st.booleans(), st.booleans(), st.sampled_from([3, 3000]))
def test_pooling_changes_nothing(seed, gaps, continuous, own_dispersion, size):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(30, 4)) if continuous else rng.integers(2, size=(30, 4))
    day, data = np.arange(30) % 7, rng.poisson(size, (30, 4)).astype(float)
    data[rng.random(data.shape) < 0.2 * gaps] = np.nan

    def parameters(level, week, slope, r):
        return size * np.exp(level + week[day][:, None] + np.maximum(slope, 0) * x), np.exp(r)

    model, shapes = bp.Model(), {"level": (4,), "week": (7,), "slope": (4,), "r": (4,) if own_dispersion else ()}
    model.observe(
        "y", bp.NegativeBinomial(*parameters(*(model.latent(n, bp.Flat(), s) for n, s in shapes.items()))), data
    )
    density = likelihood(model)
    z = 0.3 * rng.normal(size=(1, density.dim))
    mean, r = parameters(*(value[0] for value in density.constrain(z).values()))
    assert density(z)[0] == pytest.approx(np.nansum(stats.nbinom.logpmf(data, r, r / (r + mean))), rel=1e-9)
    assert_gradient(density, z[0])


def test_a_user_distribution():
    class Rayleigh(bp.Distribution):
        support = "positive"

        def log_density(self, x, scale):
            return np.log(x / scale**2) - x**2 / (2 * scale**2)

        def quantile(self, u, scale):
            return scale * np.sqrt(-2 * np.log1p(-u))

    data, model = stats.rayleigh(scale=3).rvs(2000, random_state=0), bp.Model()
    scale = model.latent("scale", bp.HalfFlat())
    model.observe("data", Rayleigh(scale), data)
    model.predict("next", Rayleigh(scale))
    assert bp.fit(model).scenarios(4096)["next"].mean() == pytest.approx(
        np.sqrt(np.mean(data**2) * np.pi / 4), rel=2e-3
    )
    with pytest.raises(bp.ModelError, match="log_survival"):
        model.observe("more", Rayleigh(scale), [1.0], censored=[True])
        bp.fit(model)
