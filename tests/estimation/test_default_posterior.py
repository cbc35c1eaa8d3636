"""A ScorePotential is calibrated when it is sampled, or it refuses. It never has an arbitrary spread by default."""

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.model.transform.optimization import freeze_dims_and_data
from scipy import signal

import pymc_scores as pms

X, NOISE = np.random.default_rng(0).standard_t(8, (2, 200))
SERIES = signal.lfilter([1], [1, -0.5], np.random.default_rng(1).normal(size=1000))


def log_density(model):
    function = pm.compile(model.value_vars, [model.logp()], mode="FAST_COMPILE")
    return lambda *values: float(function(*values)[0])


def location(y, **options):
    with pm.Model() as model:
        mu = pm.Flat("mu")
        pms.ScorePotential("y", lambda v: -((v - mu) ** 2) / 2, pm.Data("data", y), support="real", **options)
    return model


def spread(model, centre, step):
    """The standard deviation of a Normal posterior, from its second difference."""
    density = log_density(model)
    return step / np.sqrt(2 * density(centre) - density(centre + step) - density(centre - step))


def jackknife_se(y):
    return y.std() * np.sqrt(len(y)) / (len(y) - 1)


@pytest.mark.parametrize(
    "unit, options",
    [(1e5, {"nuts_sampler": "nutpie"}), (1e-5, {"nuts_sampler": "pymc", "compile_kwargs": {"mode": "FAST_COMPILE"}})],
)
def test_samplers_reach_the_sampling_error_in_any_units(unit, options):
    y = unit * (30 + X)
    draws = pm.sample(600, tune=300, chains=1, model=location(y), random_seed=1, progressbar=False, **options)
    assert float(draws.posterior["mu"].mean()) == pytest.approx(y.mean(), abs=0.3 * jackknife_se(y))
    assert float(draws.posterior["mu"].std()) == pytest.approx(jackknife_se(y), rel=0.15)


def test_it_is_the_density_of_the_calibrated_copy_with_all_that_was_added_later():
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3)
        pms.ScorePotential("first", lambda v: -((v - mu) ** 2), X)
        log_density(model)
        sigma = pm.HalfNormal("sigma")
        pm.Normal("second", mu, sigma, observed=NOISE)
        with pm.Model("inner"):
            pms.ScorePotential("third", lambda v: -(((v - mu) / sigma) ** 2), X + NOISE)
    ours, copy = log_density(model), log_density(pms.calibrate(model))
    for point in ([0, 0], [0.2, 0.3], [5, -1]):
        assert ours(*point) == pytest.approx(copy(*point))


def test_new_data_are_calibrated_again_and_an_old_function_refuses_them():
    model = location(X)
    old = log_density(model)
    pm.set_data({"data": 20 * NOISE[:80]}, model=model)
    assert spread(model, 20 * NOISE[:80].mean(), 1.0) == pytest.approx(jackknife_se(20 * NOISE[:80]), rel=1e-3)
    with pytest.raises(pms.ScoreError, match="New data changed the calibration"):
        old(0.0)


def test_a_pickled_model_still_calibrates_itself():
    assert spread(cloudpickle.loads(cloudpickle.dumps(location(X))), 0.0, 0.1) == pytest.approx(
        jackknife_se(X), rel=1e-3
    )


@pytest.mark.parametrize("copy", [freeze_dims_and_data, pm.Model.copy])
def test_a_copy_by_pymc_refuses_and_one_of_the_calibrated_model_works(copy):
    model = location(X)
    for attempt in (lambda: log_density(copy(model))(0.0), lambda: pm.sample(model=copy(model), progressbar=False)):
        with pytest.raises(pms.ScoreError, match=r"copy from pms.calibrate\(model\)"):
            attempt()
    calibrated = pms.calibrate(model)
    calibrated.set_initval(calibrated["mu"], None)  # which PyMC's plain copy demands
    assert spread(copy(calibrated), 0.0, 0.1) == pytest.approx(jackknife_se(X), rel=1e-3)


def test_a_frozen_score_is_not_taken_for_a_prior():
    with pytest.raises(pms.ScoreError, match="Pass the original model"):
        pms.select({"frozen": freeze_dims_and_data(location(X)), "live": location(X)})


def series(**options):
    with pm.Model() as model:
        b = pm.Flat("b")
        pms.ScorePotential("y", lambda v: -pt.sum(v**2) / 2 - b * pt.sum(v[1:] * v[:-1]), SERIES, **options)
    return model


def test_one_series_is_refused_and_its_blocks_serve_every_function():
    with pytest.raises(pms.ScoreError, match="cannot be sampled.*block_size=.*learning_rate="):
        pm.sample(model=series(), progressbar=False)
    assert np.isfinite(log_density(series(learning_rate=1))(0.1))
    fit = pms.minimum_score(series(), block_size=25)
    for options in ({"block_size": 25}, {"groups": np.arange(1000) // 25}):
        assert pms.minimum_score(series(**options)).se.equals(fit.se)
        assert spread(series(**options), float(fit.estimate["b"]), 0.01) == pytest.approx(float(fit.se["b"]))


def test_random_effects_are_refused_when_sampled_and_not_when_built():
    with pm.Model() as model:
        effects = pm.Normal("effect", 0, pm.HalfNormal("tau"), shape=5)
        pm.Normal("y", effects[np.arange(200) % 5], observed=X)
    scored = pms.replace_likelihood(model)
    with pytest.raises(pms.ScoreError, match="cannot be sampled.*'effect' is a random effect"):
        scored.logp()


def test_a_number_and_auto_do_not_mix():
    with location(X) as model:
        pms.ScorePotential("z", pm.Normal.dist(model["mu"]), NOISE, learning_rate=2)
    with pytest.raises(pms.ScoreError, match=r"\['z'\] have a number"):
        model.logp()


def test_a_sub_model_of_a_search_is_calibrated():
    with pm.Model() as model:
        mean = pm.Flat("a") + pm.Flat("b") * NOISE
        pms.ScorePotential("y", lambda v: -((v - mean) ** 2), X)
    level = pms.search(model, "b", progressbar=False).models(2)["(none)"]
    assert spread(level, 0.0, 0.1) == pytest.approx(jackknife_se(X), rel=1e-3)
