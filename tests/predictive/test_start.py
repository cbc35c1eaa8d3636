"""The start, the order of the rows, and whether the posterior is proper there."""

import numpy as np
import pymc as pm
import pytest
import reference as ref
from reference import QUIET

import pymc_scores as pms
from pymc_scores.protocol.start import default_start

X, Y = ref.regression_data()
GROUP = np.repeat(np.arange(4), 15)
DUMMIES = np.eye(4)[GROUP]
FAST = QUIET | {"particles": 128}


@pytest.mark.parametrize(("d", "n", "start"), [(3, 100, 13), (4, 16, 10), (50, 100, 25), (400, 400, 30)])
def test_default_start(d, n, start):
    assert default_start(d, n) == start


def test_rows_sorted_by_group_are_moved_alike_for_all_models():
    models = {"pooled": ref.regression(X[:, :1], Y), "flat": ref.regression(DUMMIES, Y)}
    results = pms.score_models(models | {"vague": ref.regression(DUMMIES, Y, prior_sd=1e4)}, **ref.PLAIN_SUM, **QUIET)
    order = results["pooled"].order
    assert set(GROUP[order[:9]]) == {0, 1, 2, 3} and (np.diff(order[9:]) > 0).all()
    terms = np.empty(len(Y))
    terms[order] = ref.prequential(ref.hyvarinen(), ref.linear(DUMMIES[order]), Y[order], 9)
    for name in ("flat", "vague"):
        assert (results[name].order == order).all()
        ref.assert_matches(results[name], terms, tolerance=0.6)


@pytest.mark.parametrize("prior", [pm.Flat, lambda name, shape: pm.Normal(name, 0, 1e4, shape=shape)])
@pytest.mark.parametrize("design", [DUMMIES, np.c_[np.ones(60), DUMMIES[:, 1:]]])
def test_each_group_of_a_logistic_model_gets_both_outcomes_into_the_start(prior, design):
    y = np.tile([0, 0, 0, 0, 0, 1, 0, 1, 1, 0, 1, 1, 0, 1, 0], 4)
    y[:15] = np.arange(15) > 13
    with pm.Model():
        pm.Bernoulli("y", logit_p=design @ prior("b", shape=4), observed=y)
        result = pms.prequential_score(**FAST)
    first = result.order[: result.start]
    assert len(set(zip(GROUP[first], y[first]))) == 8


def test_a_given_order_is_followed():
    order = np.random.default_rng(0).permutation(len(Y))
    result = pms.prequential_score(ref.regression(X, Y), order=order, **QUIET)
    ref.assert_matches(result, pms.exact.linear_score(X, Y, order=order).pointwise["y"].values)


def test_shuffles_are_shared_and_averaged():
    designs = {"one": X[:, :1], "two": X[:, :2]}
    models = {k: ref.regression(v, Y, sigma=1) for k, v in designs.items()}
    results = pms.score_models(models, weights=None, shuffles=8, start=12, chains=4, **FAST)
    assert results["one"].order.shape == (8, 60) and (results["one"].order == results["two"].order).all()
    result = results["two"]
    exact = [pms.exact.linear_score(X[:, :2], Y, sigma=1, order=order).score for order in result.order]
    np.testing.assert_allclose(result.shuffle_scores, exact, atol=0.5)
    assert result.shuffle_sd == pytest.approx(np.std(exact, ddof=1), abs=0.3)
    assert float(result.pointwise["y"].sum()) == pytest.approx(result.score) == result.shuffle_scores.mean()
    assert pms.compare(results)["shuffle_sd_diff"].iloc[1] == pms.score_factor(*results.values()).shuffle_sd > 0


def test_a_group_is_one_step():
    labels = np.array(list("abcdefghijkl") * 5)
    result = pms.prequential_score(ref.regression(X, Y), groups=labels, start=4, **QUIET)
    order, terms = np.argsort(labels, kind="stable"), np.full(60, np.nan)
    for place in range(20, 60):
        terms[order[place]] = ref.hyvarinen()(ref.linear(X[order]), Y[order[: place // 5 * 5 + 5]], place)
    ref.assert_matches(result, terms)
    assert result.se == pytest.approx(np.sqrt(8) * terms[order[20:]].reshape(8, 5).sum(1).std(ddof=1), rel=0.03)


def test_rows_sorted_by_the_response_get_a_warning():
    with pytest.warns(pms.ScoreWarning, match="sorted by the response"):
        result = pms.prequential_score(ref.regression(X[:, :1], np.sort(Y), sigma=1), **FAST)
    assert "sorted" in result.warnings[0]


def late_effect():
    pm.Normal("y", pm.Flat("level") + pm.Flat("late") * (GROUP == 3), 1, observed=Y)


def collinear():
    pm.Normal("y", pm.Flat("first") + 3 * pm.Flat("second") + pm.Flat("slope") * X[:, 1], 1, observed=Y)


def unused():
    pm.Normal("y", pm.Flat("level"), 1, observed=Y)
    pm.HalfFlat("idle")


def separated():
    pm.Bernoulli("y", logit_p=pm.Flat("slope") * X[:, 1], observed=X[:, 1] > 0)


def flat_hyperprior():
    effects = pm.Normal("a", pm.Flat("shift") * np.array([0, 0, 0, 1]), pm.HalfNormal("tau"))
    pm.Normal("y", effects[GROUP], 1, observed=Y)


def flat_noise():
    pm.Normal("y", X @ pm.Normal("b", shape=3), pm.math.exp(pm.Flat("log_sigma")), observed=Y)


@pytest.mark.parametrize(
    ("build", "start", "message"),
    [
        (late_effect, 20, "'late' is still improper.*start=46"),
        (collinear, None, "'first', 'second' is improper.*all the data"),
        (unused, None, "'idle'.*all the data"),
        (separated, None, "'slope'.*all the data"),
        (flat_hyperprior, 20, "'shift' is still improper"),
        (flat_noise, 0, "'log_sigma' is still improper"),
        (flat_noise, 2, "'log_sigma' is still improper"),
        (late_effect, 60, "none of the 60 steps"),
    ],
)
def test_an_improper_start_is_refused_by_name(build, start, message):
    with pm.Model(), pytest.raises(pms.ScoreError, match=message):
        build()
        pms.prequential_score(start=start, **FAST)


@pytest.mark.filterwarnings("ignore::pymc_scores.ScoreWarning")  # so few steps are left
@pytest.mark.parametrize(
    ("p", "seed", "units"), [(7, 0, 0.01), (7, 0, 1), (7, 0, 3), (2, 4, 100), (2, 13, 1), (4, 1, 1), (10, 0, 1)]
)
def test_the_default_start_outlasts_the_coefficients_when_the_noise_is_flat(p, seed, units):
    X, y = ref.regression_data(2 * p + 2, p, seed)
    assert pms.prequential_score(ref.regression(units * X, units * y, prior_sd=1), **FAST).start > p + 1


def test_proper_priors_need_no_start():
    result = pms.prequential_score(ref.regression(X, Y, sigma=1, prior_sd=2), start=0, **QUIET)
    ref.assert_matches(result, pms.exact.linear_score(X, Y, sigma=1, prior_cov=4, start=0).pointwise["y"].values)


@pytest.mark.parametrize("options", [{"shuffles": 2}, {"order": np.arange(60)[::-1]}])
def test_a_series_cannot_be_reordered(options):
    with pm.Model(), pytest.raises(pms.ScoreError, match="'y' is a time series"):
        pm.AR("y", pm.Flat("rho", shape=1), init_dist=pm.Normal.dist(), observed=Y)
        pms.prequential_score(**options, **FAST)


def test_a_lagged_response_among_the_predictors_marks_a_series():
    with pytest.raises(pms.ScoreError, match="'y' is a time series"):
        pms.prequential_score(ref.regression(np.c_[X[1:], Y[:-1]], Y[1:]), shuffles=2, **FAST)


def test_the_start_never_swallows_every_step():
    with pytest.raises(pms.ScoreError, match="'beta.*until the last of the 4 steps"):
        pms.prequential_score(ref.regression(DUMMIES, Y, sigma=1), groups=GROUP, **FAST)
    vague = pms.prequential_score(ref.regression(DUMMIES, Y, sigma=1, prior_sd=1e3), groups=GROUP, **QUIET)
    joint = pms.exact.linear_score(DUMMIES, Y, sigma=1, kind="joint").pointwise["y"].values
    ref.assert_matches(vague, np.where(GROUP >= 1, joint, np.nan))


@pytest.mark.parametrize("first", range(3))
def test_very_short_data_get_a_start_that_is_proper_and_a_warning(first):
    with pytest.warns(pms.ScoreWarning, match="leaves only"):
        result = pms.prequential_score(ref.regression(X[:4, :1], Y[first : first + 4]), **FAST)
    assert result.start >= 2


def test_an_offset_of_a_billion_is_not_taken_for_a_lack_of_identification():
    result = pms.prequential_score(ref.regression(X, Y + 1e9), **QUIET)
    ref.assert_matches(result, pms.exact.linear_score(X, Y).pointwise["y"].values)


@pytest.mark.exhaustive
def test_a_far_ridge_is_not_taken_for_an_escape():
    """A slanted ray from this mode falls by thousands, and climbs again until the variance overflows."""
    rng = np.random.default_rng(12)
    y = rng.poisson(np.exp(1.5 + 0.6 * rng.normal(size=2500)))[:110]
    with pm.Model() as model:
        effects = pm.LogNormal("tau", -0.5, 0.5) * pm.Normal("z", shape=len(y))
        pm.Poisson("y", pm.math.exp(pm.Flat("a") + effects), observed=y)
    assert pms.prequential_score(model, start=100, rule="log", **FAST).start == 100
