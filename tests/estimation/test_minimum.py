"""Minimum-score estimates against closed forms, statsmodels and direct minimisation."""

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import linalg, optimize, stats

import pymc_scores as pms


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def model():
    with pm.Model() as model:
        yield model


def estimates(model=None, **options):
    return pms.minimum_score(model, **options).summary()["estimate"].to_numpy()


def least(function, start):
    return optimize.minimize(function, start, method="Nelder-Mead", options={"xatol": 1e-8}).x


@pytest.mark.parametrize("normalised", [False, True])
def test_von_mises_without_its_bessel_function(model, rng, normalised):
    y = rng.vonmises(3, 2, 300) % (2 * np.pi)
    mu, kappa = pm.VonMises("mu", 0, 0.1), pm.HalfFlat("kappa")
    dist = pm.VonMises.dist(mu, kappa) if normalised else lambda v: kappa * pt.cos(v - mu)
    pms.ScorePotential("y", dist, y, support="circular")
    slopes = np.c_[-np.sin(y), np.cos(y)]
    a, b = np.linalg.solve(slopes.T @ slopes, [np.cos(y).sum(), np.sin(y).sum()])
    np.testing.assert_allclose(estimates(), [np.arctan2(b, a), np.hypot(a, b)], rtol=1e-8)


def test_truncated_normal_without_its_mass(model, rng):
    y = stats.truncnorm.rvs(-1, 2, loc=1, size=500, random_state=rng)
    mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
    pms.ScorePotential("y", lambda v: -(((v - mu) / sigma) ** 2) / 2, y, support=(0, 3))
    # On the logit scale, the score is the weighted one: (h u)² + 2h²u′ + 4hh′u, plus a constant.
    h, slope = y * (3 - y) / 3, 1 - 2 * y / 3

    def total(theta):
        u = (theta[0] - y) / theta[1] ** 2
        return np.sum((h * u) ** 2 - 2 * h**2 / theta[1] ** 2 + 4 * h * slope * u)

    np.testing.assert_allclose(estimates(), least(total, [1, 1]), rtol=1e-6)


def test_conway_maxwell_poisson_regression_without_its_series(model, rng):
    x, k = rng.normal(size=600), np.arange(60)
    mass = np.exp(np.outer(1 + 0.5 * x, k) - 1.4 * np.cumsum(np.log(np.maximum(k, 1))))
    y = np.array([rng.choice(k, p=row / row.sum()) for row in mass])
    b, nu = pm.Flat("b", shape=2), pm.HalfFlat("nu")
    pms.ScorePotential("y", lambda v: v * (b[0] + b[1] * x) - nu * pt.gammaln(v + 1), y, support="counts")

    def total(theta):
        rate = np.exp(theta[0] + theta[1] * x)
        above, below = rate / (y + 1) ** theta[2], y ** theta[2] / rate
        return 4 * np.sum((y + 1) * (np.sqrt(above) - 1) + y * (np.sqrt(below) - 1))

    table = pms.minimum_score().summary()
    np.testing.assert_allclose(table["estimate"], least(total, [1, 0.5, 1.4]), rtol=1e-6)
    assert (np.abs(table["estimate"] - [1, 0.5, 1.4]) < 3 * table["se"]).all()


def test_gaussian_graphical_model(model, rng):
    y, (i, j) = rng.multivariate_normal(np.zeros(4), np.eye(4) + 0.4, 300), np.triu_indices(4)
    upper = pm.Flat("upper", shape=10)
    precision = pt.zeros((4, 4))[i, j].set(upper)[j, i].set(upper)
    pms.ScorePotential("y", lambda v: -((v @ precision) * v).sum(-1) / 2, y)
    expected = linalg.solve_continuous_lyapunov(y.T @ y / 300, 2 * np.eye(4))
    np.testing.assert_allclose(estimates(), expected[i, j], rtol=1e-8)


def test_ising_pseudo_likelihood_is_a_logistic_regression(model, rng):
    y = np.where(rng.normal(size=(31, 30)).cumsum(axis=1)[1:] > 0, 1, -1)
    field, coupling = pm.Flat("field"), pm.Flat("coupling")

    def ising(v):
        return field * v.sum() + coupling * ((v[1:] * v[:-1]).sum() + (v[:, 1:] * v[:, :-1]).sum())

    pms.ScorePotential("y", ising, y, rule=pms.rules.Conditional("log", states=(-1, 1)))
    p = np.pad(y, 1)
    around = p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]
    tiles = np.add.outer(np.arange(30) // 6 * 5, np.arange(30) // 6)
    outcome, design = y.ravel() > 0, 2 * sm.add_constant(around.ravel())
    whole, *without = (
        sm.Logit(outcome[kept], design[kept]).fit(disp=0).params for kept in (tiles.ravel() != k for k in range(-1, 25))
    )
    table = pms.minimum_score(block_size=6).summary()
    np.testing.assert_allclose(table["estimate"], whole, rtol=1e-6)
    np.testing.assert_allclose(table["se"], np.linalg.norm(without - whole, axis=0), rtol=1e-3)


@pytest.mark.parametrize(("unit", "seed"), [(1e-9, 0), (1e-9, 1), (1e-9, 3), (1e9, 0)])
def test_natural_parameters_in_raw_units(model, unit, seed):
    rng = np.random.default_rng(seed)
    y, z = unit * rng.normal(50, 2, 200), unit * rng.gamma(3, size=200)
    shift, precision, shape, rate = pm.Flat("shift"), *map(pm.HalfFlat, ["precision", "shape", "rate"])
    options = {"learning_rate": 2, "support": "real", "weight": unit**2}
    pms.ScorePotential("y", lambda v: shift * v - precision * v**2 / 2, y, **options)
    pms.ScorePotential("z", lambda v: (shape - 1) * pt.log(v) - rate * v, z, support="positive")
    expected = [y.mean() / y.var(), 1 / y.var(), z.mean() ** 2 / z.var(), z.mean() / z.var()]
    np.testing.assert_allclose(estimates(), expected, rtol=1e-7)


def test_log_cosh_in_large_units_is_half_the_hyvarinen_score(model, rng):
    y = 1e8 * rng.normal(50, 2, 100)
    mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
    options = {"rule": "logcosh", "support": "real", "learning_rate": 2}
    pms.ScorePotential("y", lambda v: -(((v - mu) / sigma) ** 2) / 2, y, **options)
    fit = pms.minimum_score()
    np.testing.assert_allclose(fit.summary()["estimate"], [y.mean(), y.std()], rtol=1e-8)
    np.testing.assert_allclose(fit.score, -50 / y.var(), rtol=1e-8)


def test_collinear_predictors_in_raw_units(model):
    data = sm.datasets.longley.load_pandas()
    X = sm.add_constant(data.exog).to_numpy()
    dist = pm.Normal.dist(X @ pm.Flat("b", shape=7), pm.HalfFlat("sigma"))
    pms.ScorePotential("y", dist, data.endog, learning_rate=2)
    with pytest.warns(pms.ScoreWarning, match="16 independent units for 8"):
        table = pms.minimum_score().summary()[:7]
    ols = sm.OLS(data.endog, X).fit(cov_type="HC3")
    np.testing.assert_allclose(table["estimate"], ols.params, rtol=1e-5)
    np.testing.assert_allclose(table["se"], ols.bse, rtol=0.01)


def test_single_precision_models_are_fitted_in_double(rng):
    y = (1000 + rng.normal(size=500)).astype("float32")
    with pytensor.config.change_flags(floatX="float32"), pm.Model():
        pms.ScorePotential("y", pm.Normal.dist(pm.Normal("mu"), pm.HalfNormal("sigma")), y)
        np.testing.assert_allclose(estimates(), [y.mean(dtype=float), y.std(dtype=float)], rtol=1e-7)
        assert pms.calibrate()["mu"].dtype == "float32"


def test_a_derived_distribution_keeps_the_models_parameters(model, rng):
    y = np.maximum(rng.normal(size=200), 0)
    pm.Censored("y", pm.Normal.dist(pm.Flat("mu"), pm.HalfFlat("sigma")), 0, None, observed=y)

    def total(theta):
        return -np.where(y > 0, stats.norm.logpdf(y, *theta), stats.norm.logcdf(0, *theta)).sum()

    np.testing.assert_allclose(estimates(), least(total, [0, 1]), rtol=1e-5)


def test_the_brier_estimate_differentiates_through_its_quadrature(model, rng):
    y = rng.logistic(1, 2, 100)
    pms.ScorePotential("y", pm.Logistic.dist(1, pm.HalfFlat("s")), y, rule="brier")
    expected = least(lambda s: np.sum(1 / (6 * s) - 2 * stats.logistic.pdf(y, 1, s)), [2])
    np.testing.assert_allclose(estimates(), expected, rtol=1e-6)


def test_labelled_tensors(rng):
    X, y = rng.normal(size=(50, 2)), rng.normal(size=50)
    with pm.Model(coords={"row": range(50), "term": ["a", "b"]}) as model:
        mean = pmd.Data("X", X, dims=("row", "term")).dot(pmd.Normal("b", dims="term"))
        pmd.Normal("y", mean, 1.0, observed=pmd.Data("data", y, dims="row"), dims="row")
    estimate = pms.minimum_score(pms.replace_likelihood(model)).estimate["b"]
    np.testing.assert_allclose(estimate.sel(term=["a", "b"]), np.linalg.lstsq(X, y)[0])


def test_bambi_intercepts_are_reported_uncentred():
    bambi = pytest.importorskip("bambi")
    data = sm.datasets.engel.load_pandas().data
    ols = sm.OLS(data["foodexp"], sm.add_constant(data["income"])).fit(cov_type="HC3")
    model = bambi.Model("foodexp ~ income", data)
    for version in (model, pms.replace_likelihood(model, learning_rate=2)):
        table = pms.minimum_score(version).summary().loc[["Intercept", "income"], ["estimate", "se"]]
        np.testing.assert_allclose(table["estimate"], ols.params, rtol=1e-7)
        np.testing.assert_allclose(table["se"], ols.bse, rtol=0.01)
    assert [d.name for d in pms.calibrate(model).deterministics if "Intercept" in d.name] == ["Intercept"]
    assert not model.built


@pytest.mark.exhaustive
def test_a_covariance_prior_and_a_zero_sum_constraint(model, rng):
    y = rng.multivariate_normal([1, 3], np.eye(2) + 0.5, 100)
    packed = pm.LKJCholeskyCov("L", n=2, eta=1, sd_dist=pm.Exponential.dist(1), compute_corr=False)
    mean = pm.Flat("mean") + pm.ZeroSumNormal("contrast", shape=2)
    pms.ScorePotential("y", pm.MvNormal.dist(mean, chol=pm.math.expand_packed_triangular(2, packed)), y)
    factor = np.linalg.cholesky(np.cov(y.T, ddof=0))[np.tril_indices(2)]
    np.testing.assert_allclose(estimates(), [*factor, y.mean(), *(y.mean(axis=0) - y.mean())], rtol=1e-7)


Y = np.random.default_rng(1).standard_t(4, 120)
GROUP = np.arange(120) % 6


def huber(mu):
    return lambda v: -pt.where(abs(v - mu) < 1, (v - mu) ** 2 / 2, abs(v - mu) - 0.5)


def hierarchy():
    pm.Normal("y", pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=6)[GROUP], observed=Y)


def likelihood_in_a_potential():
    mu = pm.Flat("mu")
    pm.Normal("y", mu, observed=Y)
    pm.Potential("more", -((Y[:50] - mu) ** 2))


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: pm.Flat("mu"), "no ScorePotential"),
        (lambda: pm.Normal("y", observed=Y), "no free variable"),
        (lambda: pm.Normal("y", pm.Poisson("k", 2), observed=Y), "'k' is discrete"),
        (lambda: pm.Normal("y", pm.Flat("a") + pm.Flat("b"), observed=Y), "singular Hessian.*'a', 'b'"),
        (lambda: pm.Bernoulli("y", logit_p=pm.Flat("b") * Y, observed=Y > 0), "no minimum.*'b'"),
        (lambda: pm.Normal("y", pm.HalfNormal("mu"), observed=Y - 5), "no minimum.*'mu'"),
        (lambda: pm.Normal("y", pm.Flat("b") * np.r_[np.nan, Y[1:]], observed=Y), "not finite"),
        (lambda: pm.Normal("y", pm.Flat("mu"), observed=np.r_[np.nan, Y]), "'y' has missing"),
        (lambda: pm.Normal("y", pm.Flat("b", shape=2001).sum(), observed=Y), "limit is 2,000"),
        (lambda: pms.ScorePotential("y", huber(pm.Flat("mu")), Y), "jumps or kinks in 'mu'"),
        (hierarchy, "'effect' is a random effect"),
        (likelihood_in_a_potential, "'more' holds data"),
    ],
)
def test_a_model_without_an_estimate_is_refused_with_its_cause(model, build, cause):
    build()
    with pytest.raises(pms.ScoreError, match=cause):
        pms.minimum_score()


def test_a_parameter_that_only_scales_the_density_is_named(model):
    mu, constant = pm.Flat("mu"), pm.Flat("constant")
    pms.ScorePotential("y", lambda v: constant - (v - mu) ** 2, Y)
    with pytest.raises(pms.ScoreError, match="no unique minimum in 'constant'\\."):
        pms.minimum_score()


def test_the_lowest_of_several_minima_is_kept(model, rng):
    y = 1e3 * np.r_[rng.normal(0, 1, 60), rng.normal(25, 1, 140)]
    pms.ScorePotential("y", pm.Cauchy.dist(pm.Flat("mu"), 1e3), y)
    grid = np.linspace(-5, 30, 7001)
    r = y / 1e3 - grid[:, None]
    assert estimates()[0] / 1e3 == pytest.approx(
        grid[((8 * r**2 - 4) / (1 + r**2) ** 2).sum(axis=1).argmin()], abs=0.01
    )


def test_a_mixture_in_raw_units_needs_no_initial_values(model, rng):
    y = np.r_[rng.normal(55, 6, 100), rng.normal(80, 6, 200)]
    pms.ScorePotential("y", pm.NormalMixture.dist([1 / 3, 2 / 3], pm.Flat("mu", shape=2), pm.HalfFlat("s")), y)
    np.testing.assert_allclose(estimates(block_size=1), [55, 80, 6], atol=2)


def test_a_chance_cluster_is_not_taken_for_the_lowest_minimum(model):
    """These data have a far lower score at mu = 1.07 and sigma = 0.15."""
    y = np.random.default_rng(0).standard_t(3, 40)
    pms.ScorePotential("y", pm.StudentT.dist(3, mu=pm.Flat("mu"), sigma=pm.HalfFlat("sigma")), y)
    mu, sigma = estimates()
    assert abs(mu) < 0.5 and 0.7 < sigma < 2
