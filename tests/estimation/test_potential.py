"""ScorePotential, replace_likelihood and calibrate, as parts of a PyMC model."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_scores as pms

X, NOISE = np.random.default_rng(0).standard_t(8, (2, 200))
Y = 2 * X + NOISE


def log_density(model):
    function = pm.compile(model.value_vars, [model.logp()], mode="FAST_COMPILE")
    return lambda *values: float(function(*values)[0])


def regression():
    with pm.Model(coords={"row": range(200)}) as model:
        x, y = pm.Data("x", X, dims="row"), pm.Data("data", Y, dims="row")
        slope = pm.Normal("slope", 0, 10, initval=0.5)
        pm.Normal("y", pm.Deterministic("mean", slope * x, dims="row"), 1, observed=y, dims="row")
    return model


def test_the_potential_is_minus_rate_times_weight_times_score():
    weight = np.arange(200) % 3
    with pm.Model() as model:
        dist = pm.Normal.dist(pm.Flat("mu"))
        potential = pms.ScorePotential("y", dist, Y, weight=weight, learning_rate=0.25, dims="row")
    assert log_density(model)(0.3) == pytest.approx(-0.25 * weight @ ((Y - 0.3) ** 2 - 2))
    assert model.named_vars_to_dims["y"] == ("row",) and potential.tag.score_potential


@pytest.mark.parametrize(
    "options",
    [{"nuts_sampler": "nutpie"}, {"nuts_sampler": "pymc", "compile_kwargs": {"mode": "FAST_COMPILE"}}],
)
def test_samplers_reach_the_conjugate_posterior(options):
    model = pms.replace_likelihood(regression(), learning_rate=2)
    draws = pm.sample(600, tune=200, chains=1, model=model, random_seed=1, progressbar=False, **options)
    precision, slope = 4 * X @ X + 0.01, draws.posterior["slope"]
    assert float(slope.mean()) == pytest.approx(4 * X @ Y / precision, abs=0.25 * precision**-0.5)
    assert float(slope.std()) == pytest.approx(precision**-0.5, rel=0.15)
    assert draws.posterior["mean"].dims == ("chain", "draw", "row")


def test_a_copy_follows_its_own_data_and_leaves_the_original_alone():
    original = regression()
    copy = pms.replace_likelihood(original)
    pm.set_data({"x": X[:80], "data": -Y[:80]}, coords={"row": range(80)}, model=copy)
    assert float(pms.minimum_score(copy).estimate["slope"]) == pytest.approx(-X[:80] @ Y[:80] / (X[:80] @ X[:80]))
    assert copy.rvs_to_initial_values[copy["slope"]] == 0.5
    expected = stats.norm.logpdf(Y, X).sum() + stats.norm.logpdf(1, 0, 10)
    assert log_density(original)(1.0) == pytest.approx(expected)
    assert [rv.name for rv in original.observed_RVs] == ["y"] and not original.potentials


def test_only_the_variables_named_are_replaced():
    with pm.Model() as model:
        b = pm.Flat("b")
        pm.Normal("y", b * pm.Normal("x", b, observed=X), observed=Y)
    copy = pms.replace_likelihood(model, var_names="x", rule={"x": "brier"}, learning_rate=1)
    brier = 1 / (2 * np.sqrt(np.pi)) - 2 * stats.norm.pdf(X, 0.5)
    assert log_density(copy)(0.5) == pytest.approx(stats.norm.logpdf(Y, X / 2).sum() - brier.sum())
    with pytest.raises(pms.ScoreError, match="no observed variable to replace"):
        pms.replace_likelihood(model, var_names=["z"])
    with pytest.raises(pms.ScoreError, match="rule= has entries for"):
        pms.replace_likelihood(model, rule={"z": "log"})


def test_new_data_outside_the_support_never_give_a_number():
    with pm.Model() as model:
        rate = pm.HalfFlat("rate")
        pms.ScorePotential("y", lambda v: -rate * v, pm.Data("data", np.abs(Y)), support="positive", learning_rate=1)
        pm.set_data({"data": Y})
    assert log_density(model)(0.0) == -np.inf
    with pytest.raises(pms.ScoreError, match="outside its support"):
        pms.minimum_score(model)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"learning_rate": 0}, "positive number"),
        ({"weight": -1}, "must be positive"),
        ({"weight": np.ones(7)}, "broadcasts to"),
        ({"dims": ("a", "b")}, "one dimension for each axis"),
        ({"dims": "short"}, "which has length 3"),
        ({"observed": Y[:, None]}, "shape"),
        ({"observed": pm.Normal.dist(shape=200)}, "random variable"),
    ],
)
def test_bad_arguments_are_refused_and_add_nothing(options, cause):
    with pm.Model(coords={"short": range(3)}) as model, pytest.raises(pms.ScoreError, match=cause):
        pms.ScorePotential("y", pm.Normal.dist(pm.Flat("b") * X), **{"observed": Y} | options)
    assert not model.potentials


def location_and_scale(y):
    with pm.Model() as model:
        mu, sigma = pm.Flat("mu"), pm.HalfFlat("sigma")
        pms.ScorePotential("y", lambda v: -(((v - mu) / sigma) ** 2) / 2, y, support="real", learning_rate=2)
    return model


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_the_calibrated_posterior_has_the_sandwich_spread_in_any_units(unit):
    y = unit * np.random.default_rng(1).gamma(4, size=2000)  # skewed, so the estimates are correlated
    residual = y - y.mean()
    influence = np.c_[residual, (residual**2 / y.var() - 1) / 2] / y.size  # on mu and log sigma
    centre, se = np.array([y.mean(), np.log(y.std())]), np.linalg.norm(influence, axis=0)
    density = log_density(pms.calibrate(location_and_scale(y)))

    grid = np.dstack(np.meshgrid(*[np.linspace(-6, 6, 25)] * 2)).reshape(-1, 2)
    levels = np.array([density(*centre + se * point) for point in grid])
    covariance = np.cov(grid.T, aweights=np.exp(levels - levels.max()), ddof=0)
    np.testing.assert_allclose(covariance, np.corrcoef(influence.T), rtol=0.03)
    # A chain that starts far away is led back.
    for ray in ([1, 0], [0, 1], [-1, 0], [0, -1]):
        levels = [density(*centre + se * t * np.array(ray)) for t in (1, 10, 1e2, 1e3)]
        assert np.isfinite(levels).all() and (np.diff(levels) < 0).all()


def test_calibration_keeps_the_prior_and_the_original():
    original = regression()
    calibrated, best = pms.calibrate(original), X @ Y / (X @ X)
    variance = np.sum((X * (Y - best * X) / (X @ X - X**2)) ** 2)
    density = log_density(calibrated)
    expected = -(0.1**2) / (2 * variance) + np.subtract(*stats.norm.logpdf([best + 0.1, best], 0, 10))
    assert density(best + 0.1) - density(best) == pytest.approx(expected, rel=1e-3)
    assert original.rvs_to_initial_values[original["slope"]] == 0.5 and original.observed_RVs

    with pytest.raises(pms.ScoreError, match="came from pms.calibrate"):
        pms.minimum_score(calibrated)
    pm.set_data({"data": -Y}, model=calibrated)
    with pytest.raises(pms.ScoreError, match="New data changed the calibration"):
        log_density(calibrated)(0.0)


def test_one_series_is_not_calibrated_without_blocks():
    with pm.Model():
        a = pm.HalfFlat("a")
        pms.ScorePotential("y", lambda v: -a * pt.sum(pt.diff(v) ** 2), Y)
        with pytest.raises(pms.ScoreError, match="no variance to calibrate to.*block_size="):
            pms.calibrate()
