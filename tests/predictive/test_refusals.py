"""Bad input gets a ScoreError that names the cause, and a doubtful estimate a ScoreWarning."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from reference import QUIET
from scipy import stats

import pymc_scores as pms

X, Y = ref.regression_data(40, 2)
COUNTS, POSITIVE = np.random.default_rng(0).poisson(2, 40), np.exp(Y)
FAST = QUIET | {"particles": 128}


def custom(logp, y=Y):
    return lambda a: pm.CustomDist("y", a, logp=logp, observed=y)


# Each has a density, and its log at the data for a given a.
NOT_SMOOTH = {
    "kink": (lambda a: pm.Laplace("y", a, 1, observed=Y), lambda v, a: stats.laplace.logpdf(v - a)),
    "custom kink": (
        custom(lambda v, a: -pt.abs(v - a) - np.log(2)),
        lambda v, a: stats.laplace.logpdf(v - a),
    ),
    "moving support": (
        lambda a: pm.Uniform("y", -9, 9 + pt.exp(a), observed=Y),
        lambda v, a: stats.uniform.logpdf(v, -9, 18 + np.exp(a)),
    ),
    "censored": (
        lambda a: pm.Censored("y", pm.Normal.dist(a), upper=0.5, observed=Y.clip(max=0.5)),
        lambda v, a: np.where(v < 0.5, stats.norm.logpdf(v - a), stats.norm.logsf(0.5 - a)),
    ),
    "custom atom": (
        custom(
            lambda v, a: pt.where(v < 0.5, pm.logp(pm.Normal.dist(a), v), pm.logcdf(pm.Normal.dist(0.5), a)),
            Y.clip(max=0.5),
        ),
        lambda v, a: np.where(v < 0.5, stats.norm.logpdf(v - a), stats.norm.logsf(0.5 - a)),
    ),
}


@pytest.mark.parametrize("name", NOT_SMOOTH)
def test_a_density_that_is_not_smooth_is_sent_to_the_log_rule(name):
    build, logp = NOT_SMOOTH[name]
    with pm.Model():
        build(pm.Normal("a"))
        with pytest.raises(pms.ScoreError, match="'y'.*rule=.log."):
            pms.prequential_score(**QUIET)
        result = pms.prequential_score(rule="log", start=10, **QUIET)
    grid = ref.Grid(lambda v, a: ref.total(logp(v, a)) - a**2 / 2, a=(-5, 5, 2001))
    assert result.score == pytest.approx(grid(Y[:10]) - grid(Y), abs=0.05)


def minibatch(a):
    pm.Normal("y", a, observed=pm.Minibatch(Y, batch_size=8), total_size=40)


def censoring_idiom(a):
    pm.Normal("y", a, observed=Y[Y < 1])
    pm.Potential("censored", pm.logcdf(pm.Normal.dist(a), np.linspace(1, 2, 7)))


def normal(a):
    pm.Normal("y", a, observed=Y)


REFUSALS = [
    (lambda a: None, {}, "no observed variable"),
    (
        lambda a: pm.Normal("y", a, observed=ref.with_value(Y, 3, np.inf)),
        {},
        "'y' are not finite at index .3.",
    ),
    (
        lambda a: pm.Normal("y", a * ref.with_value(Y, 33, np.nan), observed=Y),
        {},
        "'y' is not finite in row 33",
    ),
    (
        lambda a: pm.Gamma("y", 2, pt.exp(a), observed=ref.with_value(POSITIVE, 5, 0)),
        {},
        "'y'.*end of.*row 5",
    ),
    (lambda a: pm.Poisson("y", pt.exp(a), observed=COUNTS - 1), {}, "'y' has .* outside"),
    (lambda a: pm.Normal("y", a, observed=Y, total_size=400), {}, "'y'.*total_size"),
    (minibatch, {}, "'y'.*Minibatch"),
    (lambda a: [normal(a), pm.Potential("tail", 7 * pm.logcdf(pm.Normal.dist(a), 1))], {}, "'tail' holds data"),
    (censoring_idiom, {}, "'censored' holds data"),
    (custom(lambda v, a: -pt.exp(a) * v**2), {}, "'y'.*ScorePotential"),
    (custom(lambda v, a: -((v - a) ** 2)), {"rule": "log"}, "'y' does not integrate to 1"),
    (custom(lambda v, a: -(a**2) * np.ones(40)), {}, "'y' ignores the value"),
    (custom(lambda v, a: -((v - a * pt.roll(v, 1)) ** 2)), {}, "rows of 'y' depend on each other"),
    (lambda a: pms.ScorePotential("y", lambda v: -((v - a) ** 2), Y), {}, "'y' is a ScorePotential"),
    (lambda a: pm.Normal("y", pm.Normal("b", shape=2001)[:40], observed=Y), {"rule": "log"}, "up to 2,000"),
    (
        lambda a: pm.MvNormal("y", a * pt.ones(30_000), pt.eye(30_000), observed=np.zeros(30_000)),
        {},
        "up to 2,000",
    ),
    (normal, {"var_names": ["z"]}, "var_names"),
    (normal, {"rule": pms.rules.CentralDifference()}, "'y' is continuous"),
    (normal, {"transform": "log"}, "'y'.*transform"),
    (normal, {"transform": {"z": None}}, "transform= has entries for .'z'."),
    (normal, {"support": "counts"}, "support= contradicts"),
    (normal, {"order": np.zeros(40, int)}, "order= must hold"),
    (normal, {"groups": [1, 2]}, "groups= needs one label"),
    (normal, {"start": 2.5}, "whole number"),
    (normal, {"potentials": ["a"]}, "must be a dict"),
    (normal, {"backend": "abacus"}, "backend='abacus'"),
]


@pytest.mark.parametrize(("build", "options", "message"), REFUSALS, ids=[r[2] for r in REFUSALS])
def test_refusal(build, options, message):
    with pm.Model():
        build(pm.Normal("a"))
        with pytest.raises(pms.ScoreError, match=message):
            pms.prequential_score(**options, **FAST)


def model(build):
    with pm.Model() as built:
        build(pm.Normal("a"))
    return built


@pytest.mark.parametrize(
    ("one", "other", "options", "message"),
    [
        (normal, lambda a: pm.Normal("y", a, observed=Y[::-1]), {}, "different data"),
        (normal, lambda a: pm.Normal("y", a, observed=Y[:33]), {}, "40 values and 33"),
        (normal, normal, {"shufles": 2}, "Did you mean .'shuffles'."),
        (
            lambda a: pm.Poisson("y", pt.exp(a), observed=COUNTS),
            lambda a: pm.Normal("y", a, observed=COUNTS),
            {},
            "a probability and a density",
        ),
        (
            NOT_SMOOTH["censored"][0],
            lambda a: pm.Normal("y", a, observed=Y.clip(max=0.5)),
            {"rule": "log"},
            "atoms",
        ),
        (normal, lambda a: pm.VonMises("y", a, 1, observed=Y), {}, "circular"),
        (normal, NOT_SMOOTH["kink"][0], {"rule": "hyvarinen"}, "Model 'other': 'y' has a kink"),
    ],
)
def test_models_that_cannot_be_compared(one, other, options, message):
    with pytest.raises(pms.ScoreError, match=f"(?i){message}"):
        pms.compare({"one": model(one), "other": model(other)}, **options, **FAST)


@pytest.mark.parametrize("seed", [-1, 1.5, "one"])
def test_a_bad_seed(seed):
    with pytest.raises(pms.ScoreError, match="random_seed"):
        pms.prequential_score(model(normal), random_seed=seed)


def test_an_undeclared_support_is_found_and_reported():
    exponential = custom(lambda v, a: pt.where(v > 0, a - pt.exp(a) * v, -np.inf), POSITIVE)
    with pytest.warns(pms.ScoreWarning, match="support of 'y' is not declared.*0, inf"):
        found = pms.prequential_score(model(exponential), **FAST)
    known = pms.prequential_score(model(lambda a: pm.Exponential("y", pt.exp(a), observed=POSITIVE)), **FAST)
    assert found.score == pytest.approx(known.score, abs=1e-3)


def test_a_scale_with_an_end_gets_a_warning():
    with pytest.warns(pms.ScoreWarning, match="has an end"):
        pms.prequential_score(
            model(lambda a: pm.Exponential("y", pt.exp(a), observed=POSITIVE)), transform=None, **FAST
        )


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (ref.regression(X[:, :1], Y), "'beta' has shape"),
        (model(normal), "lack the model's parameter 'a'"),
        (ref.regression(X * [1, 3], Y), "do not follow this model's posterior"),
        (ref.regression(X, Y + 1), "do not follow this model's posterior"),
        (ref.regression(X, Y, prior_sd=0.05), "do not follow this model's posterior"),
    ],
)
def test_draws_from_another_model_are_refused(other, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.joint_score(ref.regression_draws(X, Y), model=other, progressbar=False)


def test_the_joint_log_score_is_left_to_arviz():
    with pytest.raises(pms.ScoreError, match="az.loo"):
        pms.joint_score(ref.regression_draws(X, Y), model=ref.regression(X, Y), rule="log")


def test_unconverged_and_divergent_draws_get_warnings_that_stay_on_the_result():
    idata = ref.regression_draws(X, Y)
    idata["posterior"]["log_sigma"] += 0.05 * (idata["posterior"]["chain"] - 1.5) * 2
    idata["sample_stats"] = (idata["posterior"]["draw"] + 0 * idata["posterior"]["chain"] < 2).to_dataset(
        name="diverging"
    )
    with pytest.warns(pms.ScoreWarning) as caught:
        result = pms.joint_score(idata, model=ref.regression(X, Y), progressbar=False)
    assert result.warnings == tuple(str(w.message) for w in caught)
    assert "not converged" in result.warnings[0] and "8 divergences" in result.warnings[1]


def test_heavy_tailed_ratios_get_a_warning():
    """With one count, the ratio q(y − 1)/q(y) = E[y/λ] has infinite variance."""
    with pm.Model() as single:
        pm.Poisson("y", pm.Gamma("rate", 0.1, 1), observed=[1])
    idata = ref.as_idata(rate=np.random.default_rng(0).gamma(1.1, 0.5, 4000))
    with pytest.warns(pms.ScoreWarning, match="heavy-tailed"):
        pms.joint_score(idata, model=single, progressbar=False)
