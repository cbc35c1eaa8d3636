"""Standard errors and the criterion, for independent rows, clusters, blocks and composite scores."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from scipy import optimize, signal, stats

import pymc_scores as pms
from pymc_scores.estimation.sandwich import serially_correlated

Y = np.random.default_rng(0).standard_t(8, (2, 200))
SERIES = signal.lfilter([1], [1, -0.6], Y[0])


def location_model(*data, weights=(1, 1)):
    with pm.Model() as model:
        mu = pm.Flat("mu")
        for name, y, weight in zip("ab", data, weights):
            pms.ScorePotential(name, lambda v: -((v - mu) ** 2) / 2, y, weight=weight)
    return model


@pytest.fixture(scope="module")
def chain():
    with pm.Model() as model:
        alpha, beta = pm.HalfFlat("alpha"), pm.Flat("beta")
        pms.ScorePotential("y", lambda v: -alpha * (v @ v) / 2 - beta * (v[1:] @ v[:-1]), SERIES)
    return model


def test_errors_are_on_the_parameters_own_scale_and_priors_play_no_part():
    y = Y[0]
    with pm.Model():
        sigma = pm.LogNormal("sigma", 3, 0.01)
        pm.Potential("jeffreys", -pt.log(sigma))
        pms.ScorePotential("y", pm.Normal.dist(pm.Normal("mu", 9, 0.01), sigma), y, learning_rate=7)
        fit = pms.minimum_score()
    residual, s = y - y.mean(), y.std()
    influence = np.c_[(residual**2 - s**2) / (2 * s), residual] / 200
    others = np.array([np.delete(y, i) for i in range(200)])
    moves = np.c_[s * np.log(others.std(axis=1) / s), others.mean(axis=1) - y.mean()]
    np.testing.assert_allclose(fit.covariance.loc[["sigma", "mu"], ["sigma", "mu"]], moves.T @ moves, rtol=0.005)
    penalty = np.sum(influence**2, axis=0) @ [8 * 200 / s**4, 2 * 200 / s**4]  # tr(K · covariance)
    assert fit.information_criterion == pytest.approx(-200 / s**2 + penalty)
    interval = fit.summary(0.9).loc["mu", ["lower", "upper"]]
    np.testing.assert_allclose(interval, stats.t.interval(0.9, 198, y.mean(), s * 200**0.5 / 199), atol=1e-4)


def test_clusters_get_the_jackknife_and_their_neglect_is_noticed():
    data = sm.datasets.grunfeld.load_pandas().data
    X, firm = sm.add_constant(data[["value", "capital"]]).to_numpy(), data["firm"].factorize()[0]
    with pm.Model() as model:
        pm.Data("firm", firm)
        pm.Normal("y", X @ pm.Flat("b", shape=3), pm.HalfFlat("sigma"), observed=data["invest"])
    whole, *without = (np.linalg.lstsq(X[firm != k], data["invest"][firm != k])[0] for k in range(-1, 11))
    for groups in (data["firm"], "firm"):
        with pytest.warns(pms.ScoreWarning, match="11 independent units"):
            table = pms.minimum_score(model, groups=groups).summary()[:3]
        np.testing.assert_allclose(table["se"], np.linalg.norm(without - whole, axis=0), rtol=0.01)
        np.testing.assert_allclose((table["upper"] - whole) / table["se"], stats.t.ppf(0.975, 10))
    with pytest.warns(pms.ScoreWarning, match="correlated between neighbouring rows"):
        pms.minimum_score(model)


def test_a_constant_column_does_not_pass_for_sorted_data():
    walk = np.random.default_rng(0).normal(size=200).cumsum()
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), 1, observed=np.column_stack([walk, np.zeros(200)]))
    with pytest.warns(pms.ScoreWarning, match="correlated between neighbouring rows"):
        pms.minimum_score(model)


def test_independent_rows_are_seldom_taken_for_correlated():
    skewed = np.random.default_rng(1).normal(size=(300, 200, 3)) ** 2
    assert sum(serially_correlated(g - g.mean(axis=0)) for g in skewed) <= 1


def test_one_series_has_no_variance_until_it_is_cut_into_blocks(chain):
    with pytest.warns(pms.ScoreWarning, match="No standard errors.*block_size="):
        fit = pms.minimum_score(chain)
    assert np.isnan([*fit.summary()["se"], fit.information_criterion]).all()
    assert "not available" in repr(fit)

    design = np.c_[SERIES, np.convolve(SERIES, [1, 0, 1], "same")]

    def estimate(rows):
        return np.linalg.solve(design[rows].T @ design[rows], [rows.sum(), 0])

    whole, *without = (estimate(np.arange(200) // 10 != k) for k in range(-1, 20))
    moves = np.array([[whole[0] * np.log(alpha / whole[0]), beta - whole[1]] for alpha, beta in without])
    for options in ({"block_size": 10}, {"groups": np.arange(200) // 10}):
        np.testing.assert_allclose(pms.minimum_score(chain, **options).covariance, moves.T @ moves, rtol=0.005)


@pytest.mark.parametrize("rows, columns", [(20, 5), (1500, 40)])
def test_a_regression_gets_hc3_even_with_more_rows_than_are_refitted(rows, columns):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(rows, columns - 1)), np.arange(rows) < 4]
    y = rng.normal(size=rows)
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Flat("beta", shape=columns), 1, observed=y)
    errors = pms.minimum_score(pms.replace_likelihood(model)).se["beta"]
    np.testing.assert_allclose(errors, sm.OLS(y, X).fit().HC3_se, rtol=0.02)


def test_weighted_pieces_share_their_rows():
    fit, pooled = pms.minimum_score(location_model(*Y, weights=(1, 3))), (Y[0] + 3 * Y[1]) / 4
    np.testing.assert_allclose(fit.summary().iloc[0, :2], [pooled.mean(), pooled.std() * 200**0.5 / 199], rtol=1e-4)


def test_pieces_of_different_lengths_are_separate_samples():
    fit, pooled = pms.minimum_score(location_model(Y[0], Y[1, :50])), np.r_[Y[0], Y[1, :50]]
    np.testing.assert_allclose(fit.summary().iloc[0, :2], [pooled.mean(), pooled.std() * 250**0.5 / 249], rtol=1e-4)


def test_pairwise_likelihood():
    y = np.random.default_rng(2).multivariate_normal(np.zeros(3), np.eye(3) / 2 + 0.5, 100)
    pairs = y[:, np.transpose(np.triu_indices(3, 1))]
    with pm.Model():
        rho = pm.Uniform("rho", -1, 1)
        pms.ScorePotential("y", pm.MvNormal.dist(np.zeros(2), rho + (1 - rho) * np.eye(2)), pairs, rule="log")
        table = pms.minimum_score().summary()

    def by_row(rho):
        return -stats.multivariate_normal.logpdf(pairs, cov=[[1, rho], [rho, 1]]).sum(axis=1)

    def least(rows):
        found = optimize.minimize_scalar(lambda rho: by_row(rho)[rows].sum(), bounds=(0, 0.9), options={"xatol": 1e-9})
        return found.x

    best, *without = (least(np.arange(100) != i) for i in range(-1, 100))
    se = (1 - best**2) * np.linalg.norm(np.arctanh(without) - np.arctanh(best))
    np.testing.assert_allclose(table.iloc[0, :2], [best, se], rtol=1e-3)


@pytest.mark.parametrize(
    ("data", "options", "doubt"),
    [
        ((SERIES[1:], SERIES[:-1]), {}, "repeat in neighbouring rows"),
        ((Y[0],), {"block_size": 200}, "too few"),
    ],
)
def test_dependent_or_too_few_units_give_no_variance(data, options, doubt):
    with pytest.warns(pms.ScoreWarning, match=doubt):
        fit = pms.minimum_score(location_model(*data), **options)
    assert np.isnan(fit.se["mu"])


def test_a_parameter_that_one_row_determines_is_flagged():
    with pm.Model():
        pm.Normal("y", pm.Flat("mu") + pm.Flat("rare") * (np.arange(200) == 7), observed=Y[0])
        with pytest.warns(pms.ScoreWarning, match="'rare' are too small"):
            pms.minimum_score()
        with pytest.raises(pms.ScoreError, match="no variance to calibrate .*'rare'"):
            pms.calibrate()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"groups": np.arange(7)}, "shape"),
        ({"groups": [None] * 200}, "missing labels"),
        ({"groups": "nothing"}, "no pm.Data"),
        ({"groups": {"z": np.arange(200)}}, "an entry for each"),
        ({"groups": np.arange(200), "block_size": 2}, "not both"),
        ({"block_size": 0}, "positive integer"),
        ({"block_size": 2.5}, "positive integer"),
        ({"block_size": (2, 2)}, "more axes"),
    ],
)
def test_bad_units_are_refused(chain, options, cause):
    with pytest.raises(pms.ScoreError, match=cause):
        pms.minimum_score(chain, **options)
