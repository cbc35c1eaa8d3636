"""The closed forms against the paper's equations and against finite differences of the marginal."""

import numpy as np
import pandas as pd
import pytest
import reference as ref
from scipy import sparse, stats

import pymc_scores as pms
from pymc_scores.exact import compare_subsets, gaussian_score, linear_score

X, Y = ref.regression_data(70, 3)
TERM = ref.hyvarinen()


def terms(*args, **kwargs):
    return linear_score(*args, **kwargs).pointwise["y"].values


def test_equation_4():
    precision, mean = np.linalg.inv(np.cov(X[:, 1:].T)), np.array([1.0, -2.0])
    expected = ref.joint(TERM, stats.multivariate_normal(mean, np.linalg.inv(precision)).logpdf, Y[:2]).sum()
    assert gaussian_score(Y[:2], mean, precision) == pytest.approx(expected, rel=1e-6)
    np.testing.assert_allclose(gaussian_score([Y[:2]] * 2, mean, sparse.csr_matrix(precision)), expected, rtol=1e-6)


def test_equation_10_is_equation_4_with_a_singular_precision():
    projection = np.eye(70) - X @ np.linalg.pinv(X)
    expected = (Y @ projection @ Y - 2 * 67 * 1.5**2) / 1.5**4
    assert linear_score(X, Y, kind="joint", sigma=1.5).score == pytest.approx(expected)
    assert gaussian_score(Y, 0, projection / 1.5**2) == pytest.approx(expected)


def test_equation_11():
    expected = 0
    for t in range(3, 70):
        k2 = 1 + X[t] @ np.linalg.solve(X[:t].T @ X[:t], X[t])
        z2 = (Y[t] - X[t] @ np.linalg.lstsq(X[:t], Y[:t])[0]) ** 2 / k2
        expected += (z2 - 2 * 1.5**2) / (k2 * 1.5**4)
    assert linear_score(X, Y, sigma=1.5, start=3).score == pytest.approx(expected)


@pytest.mark.parametrize("sigma", [None, 1.5])
def test_flat_priors(sigma):
    marginal = ref.linear(X, sigma)
    np.testing.assert_allclose(terms(X, Y, sigma=sigma, start=6), ref.prequential(TERM, marginal, Y, 6), atol=1e-4)
    np.testing.assert_allclose(terms(X, Y, sigma=sigma, kind="joint"), ref.joint(TERM, marginal, Y), atol=1e-5)


@pytest.mark.parametrize("sigma", [None, 1.5])
def test_normal_priors(sigma):
    mean, V = np.array([1.0, 0, -1]), np.array([[2, 0.5, 0], [0.5, 1, 0], [0, 0, 3]])

    def marginal(y):
        rows, residual = X[: len(y)], y - X[: len(y)] @ mean
        form = residual @ np.linalg.solve(rows @ V @ rows.T + (sigma or 1) ** 2 * np.eye(len(y)), residual)
        return -form / 2 if sigma else -len(y) / 2 * np.log(form)

    prior = {"sigma": sigma, "prior_mean": mean, "prior_cov": V}
    np.testing.assert_allclose(terms(X, Y, start=1, **prior), ref.prequential(TERM, marginal, Y, 1), atol=1e-4)
    np.testing.assert_allclose(terms(X, Y, kind="joint", **prior), ref.joint(TERM, marginal, Y), atol=1e-5)


def test_raw_years_and_an_offset_cost_no_accuracy():
    year = np.random.default_rng(0).integers(1950, 2020, 70)
    expected = terms(np.vander((year - 1985) / 20, 4), Y)
    np.testing.assert_allclose(terms(np.vander(year, 4), Y + 1e6), expected, rtol=1e-4, atol=1e-5)


def test_rank_deficient_first_rows():
    dummies = np.eye(5)[np.repeat(np.arange(5), 14)]
    result = linear_score(dummies, Y)
    assert result.order[:6].tolist() == [0, 14, 28, 42, 56, 1]
    for order, start in [(result.order, result.start), (np.arange(70), 57)]:
        expected = ref.prequential(TERM, ref.linear(dummies[order]), Y[order], start)
        np.testing.assert_allclose(terms(dummies, Y, order=order, start=start)[order], expected, atol=1e-4)
    with pytest.raises(pms.ScoreError, match=r"\[3, 4\].*start=57"):
        linear_score(dummies, Y, start=30)


def test_pandas_labels_are_kept():
    index = pd.Index([f"s{i}" for i in range(70)], name="site")
    result = linear_score(pd.DataFrame(X, index), pd.Series(Y, index, dtype="Float64"))
    assert result.pointwise["y"].sel(site="s40") == terms(X, Y)[40]


@pytest.mark.exhaustive
def test_the_prequential_score_is_consistent_and_the_joint_one_is_aic():
    wins = {"prequential": [], "joint": []}
    for seed in range(1000):
        X, y = ref.regression_data(1000, 2, seed)
        larger = np.c_[X, np.random.default_rng([seed, 1]).normal(size=1000)]
        for kind, outcomes in wins.items():
            outcomes.append(pms.score_factor(*(linear_score(x, y, kind=kind) for x in (X, larger))).value < 0)
    assert np.mean(wins["prequential"]) >= 0.93
    assert np.mean(wins["joint"]) == pytest.approx(stats.chi2.cdf(2, 1), abs=0.035)  # three binomial standard errors


@pytest.mark.parametrize("kind", ["prequential", "joint"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.filterwarnings("ignore:The data cannot tell")
def test_subsets_match_single_models(kind, intercept):
    frame = pd.DataFrame({"a": X[:, 1], "b": X[:, 2], "c": np.arange(70) % 3})
    table = compare_subsets(frame, Y, kind=kind, intercept=intercept)
    options = {"start": table.attrs["start"]} if kind == "prequential" else {}
    results = {
        label: linear_score(np.c_[X[:, : int(intercept)], frame[list(names)]], Y, kind=kind, **options)
        for label, names in table["predictors"].items()
    }
    columns = ["rank", "score", "score_diff", "dse", "p_worse", "se"]
    assert len(table) == 8 and len(compare_subsets(frame, Y, always=["c"])) == 4
    peer = pms.compare(results)[columns].rename_axis(columns=None)  # its corner names the rule
    pd.testing.assert_frame_equal(table[columns], peer, check_index_type=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: linear_score(pd.DataFrame({"a": X[:, 1], "b": 2 * X[:, 1], "c": Y**2}), Y),
            r"\['a', 'b'\].*collinear",
        ),
        (lambda: linear_score(X, ref.with_value(Y, 2, np.nan)), "missing"),
        (lambda: linear_score(X, X[:, 1]), "fitted exactly"),
        (lambda: linear_score(X[:5], Y), "shape"),
        (lambda: linear_score(pd.DataFrame(X), pd.Series(Y)[::-1]), "different indexes"),
        (lambda: linear_score(X, Y, prior_cov=-1), "positive definite"),
        (lambda: linear_score(X, Y, kind="joint", start=9), "belong to the prequential"),
        (lambda: compare_subsets(np.random.default_rng(0).normal(size=(70, 21)), Y), "limits are 20"),
        (lambda: gaussian_score([1, 2], 0, [[1, 1], [0, 1]]), "not symmetric"),
    ],
)
def test_refusal(call, message):
    with pytest.raises(pms.ScoreError, match=message):
        call()


def test_few_degrees_of_freedom_get_a_warning():
    with pytest.warns(pms.ScoreWarning, match="4 residual degrees"):
        assert linear_score(X[:7], Y[:7], kind="joint").score == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: compare_subsets(np.random.default_rng(0).normal(size=(5, 20_000)), np.arange(5)), "20,000 predictors"),
        (lambda: gaussian_score([1, 2], 0, -np.eye(2)), "positive semidefinite"),
        (lambda: gaussian_score([1, 2], 0, [[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: linear_score(np.ones(30), 1e-200 * np.sin(np.arange(30))), "Change its units"),
    ],
)
def test_input_that_has_no_score(call, cause):
    with pytest.raises(pms.ScoreError, match=cause):
        call()
