"""Weights, and the root rule."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from reference import QUIET
from scipy import special, stats

import pymc_scores as pms

RNG, N = np.random.default_rng(0), 24
Y, COUNTS, PAIRS = RNG.normal(size=N), RNG.binomial(10, 0.3, N), RNG.normal(size=(N, 2))
COVARIANCE = np.array([[1.0, 0.6], [0.6, 2.0]])


def weights_of(build, y, **options):
    with pm.Model():
        build(pm.Normal("a"), y)
        return pms.prequential_score(weights="auto", start=6, **options, **QUIET)._terms().weights[0].reshape(y.shape)


def on_the_line(logp, z, nodes):
    """1/E[u²] for the last predictive, on a fine grid."""
    a = np.linspace(-4, 4, 401)[:, None]
    q = special.softmax(logp(z[:-1], a).sum(axis=1) - a[:, 0] ** 2 / 2) @ np.exp(logp(nodes, a))
    return q.sum() / (q * np.gradient(np.log(q + 1e-300), nodes) ** 2).sum()


def on_counts(logp, y, edges):
    a, states = np.linspace(-4, 4, 401)[:, None], np.arange(len(edges) + 1)
    q = special.softmax(logp(y[:-1], a).sum(axis=1) - a[:, 0] ** 2 / 2) @ np.exp(logp(states, a))
    return 1 / (4 * edges @ np.diff(np.sqrt(q)) ** 2)


def hurdle_logp(y, a):
    mean = 40 * np.exp(a)
    return np.where(y == 0, np.log(0.4), np.log(0.6) + stats.poisson.logpmf(y, mean) - np.log(-np.expm1(-mean)))


HURDLE_COUNTS = (Y > -0.3) * (30 + 3 * COUNTS)
K = np.arange(10)
CASES = {
    "far from the start": (
        lambda a, y: pm.Normal("y", a + 1e4 * np.arange(N), 1, observed=y),
        Y + 1e4 * np.arange(N),
        {},
        1 + 1 / N,
    ),
    "Cauchy": (
        lambda a, y: pm.Cauchy("y", a, 1, observed=y),
        Y,
        {},
        on_the_line(lambda v, a: stats.cauchy.logpdf(v - a), Y, np.linspace(-300, 300, 12001)),
    ),
    "on the log scale": (
        lambda a, y: pm.Gamma("y", 2, pt.exp(a), observed=y),
        np.exp(Y),
        {},
        on_the_line(lambda z, a: 2 * (z + a) - np.exp(z + a), Y, np.linspace(-15, 5, 2001)),
    ),
    "angles": (
        lambda a, y: pm.VonMises("y", a, 3, observed=y),
        Y,
        {},
        on_the_line(lambda v, a: 3 * np.cos(v - a), Y, np.linspace(-np.pi, np.pi, 2001)),
    ),
    "binomial": (
        lambda a, y: pm.Binomial("y", 10, logit_p=a, observed=y),
        COUNTS,
        {"rule": "root"},
        on_counts(lambda v, a: stats.binom.logpmf(v, 10, special.expit(a)), COUNTS, (K + 1) * (10 - K) / 10),
    ),
    "large counts": (
        lambda a, y: pm.NegativeBinomial("y", mu=100 * pt.exp(a), alpha=5, observed=y),
        30 * COUNTS + 10,
        {"rule": "root"},
        on_counts(
            lambda v, a: stats.nbinom.logpmf(v, 5, 1 / (1 + 20 * np.exp(a))), 30 * COUNTS + 10, np.arange(1, 1500)
        ),
    ),
    "large counts beyond a hurdle": (
        lambda a, y: pm.HurdlePoisson("y", 0.6, 40 * pt.exp(a), observed=y),
        HURDLE_COUNTS,
        {"rule": "root"},
        on_counts(hurdle_logp, HURDLE_COUNTS, np.arange(1, 400)),
    ),
    "rows": (
        lambda a, y: pm.MvNormal("y", 0 * a + np.zeros(2), COVARIANCE, observed=y),
        PAIRS,
        {},
        1 / np.diag(np.linalg.inv(COVARIANCE)),
    ),
    "one long vector": (
        lambda a, y: pm.MvNormal("y", 0 * a + np.zeros(N), 1 + np.eye(N), observed=y),
        Y,
        {"particles": 32},
        1 + 1 / N,
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("ignore:The rows are sorted by the response")
def test_a_weight_is_the_reciprocal_of_the_information(name):
    build, y, options, expected = CASES[name]
    np.testing.assert_allclose(weights_of(build, y, **options)[-1], expected, rtol=0.06)


@pytest.mark.parametrize(
    "build, y, options",
    [
        (lambda tilt, y: pm.VonMises("y", 0, tilt, observed=y), np.linspace(-np.pi, np.pi, N, endpoint=False), {}),
        (lambda tilt, y: pm.Binomial("y", 1, logit_p=tilt, observed=y), np.arange(N) % 2, {"rule": "root"}),
        (lambda tilt, y: pm.BetaBinomial("y", 1 + tilt, 1, n=1, observed=y), np.arange(N) % 2, {"rule": "hyvarinen"}),
        (lambda tilt, y: pm.BetaBinomial("y", 1 + tilt, 1, n=2, observed=y), np.arange(N) % 3, {"rule": "root"}),
    ],
    ids=["angles", "one trial", "one trial by forward differences", "two trials"],
)
@pytest.mark.filterwarnings("ignore::pymc_scores.ScoreWarning")
def test_near_a_uniform_predictive_a_gap_in_score_is_a_gap_in_deviance(build, y, options):
    """The data are spread evenly, so each gap equals its expectation under the uniform distribution."""
    scores, deviances = [], []
    for tilt in (1e-6, 0.05):
        with pm.Model() as model:
            build(tilt + 0 * pm.Normal("a"), y)
        scores.append(pms.prequential_score(model, weights="auto", start=0, **options, **QUIET))
        terms = model.compile_logp(model.observed_RVs, sum=False)({"a": 0.0})[0]
        deviances.append(-2 * terms.sum())
    assert scores[1].score - scores[0].score == pytest.approx(deviances[1] - deviances[0], rel=0.1)


def test_a_weight_does_not_depend_on_its_own_outcome():
    def build(a, y):
        pm.StudentT("y", 4, mu=a, observed=y)

    one, other = (weights_of(build, ref.with_value(Y, 15, value)) for value in (0.0, 3.0))
    np.testing.assert_allclose(one[:16], other[:16], rtol=2e-3)
    assert not np.allclose(one[16:], other[16:], rtol=2e-3)


def test_responses_in_different_units_add_up():
    def score(unit):
        with pm.Model():
            pm.Normal("u", pm.Flat("a"), observed=Y)
            pm.Normal("v", pm.Flat("b"), unit, observed=unit * PAIRS[:, 0])
            return pms.prequential_score(weights="auto", **QUIET)

    assert score(1e4).score == pytest.approx(score(1.0).score, abs=0.4)


def test_given_weights_follow_their_rows_and_must_match():
    X, y = ref.regression_data(N, 2)
    weights, order = RNG.uniform(0.5, 2, N), RNG.permutation(N)
    result = pms.prequential_score(ref.regression(X, y), weights=weights, order=order, **QUIET)
    plain = pms.exact.linear_score(X, y, order=order)
    ref.assert_matches(result, weights * plain.pointwise["y"].values)
    with pytest.raises(pms.ScoreError, match="different weights"):
        pms.compare({"weighted": result, "plain": plain})


@pytest.mark.parametrize(
    "options",
    [{"weights": np.ones(3)}, {"weights": -np.ones(N)}, {"weights": "equal"}, {"weights": "auto", "rule": "logcosh"}],
)
def test_bad_weights(options):
    with pytest.raises(pms.ScoreError, match="weights="):
        pms.prequential_score(ref.regression(np.ones((N, 1)), Y), **options, **QUIET)


def root(lower, n):
    def term(marginal, y, index):
        k = y[index] - lower
        edges = {1: (k + 1) * (1 - k / n), -1: k * (1 - (k - 1) / n)}
        ratios = ((marginal(ref.with_value(y, index, y[index] + j)) - marginal(y), w) for j, w in edges.items() if w)
        return 4 * sum(w * np.expm1(ratio / 2) for ratio, w in ratios)

    return term


@pytest.mark.parametrize(
    ("build", "logp", "y", "term"),
    [
        (
            lambda a: pm.Binomial.dist(10, logit_p=a),
            lambda v, a: stats.binom.logpmf(v, 10, special.expit(a)),
            COUNTS,
            root(0, 10),
        ),
        (
            lambda a: pm.Geometric.dist(pt.sigmoid(a)),
            lambda v, a: stats.geom.logpmf(v, special.expit(a)),
            COUNTS + 1,
            root(1, np.inf),
        ),
    ],
)
def test_the_root_rule_in_both_scores_and_in_estimation(build, logp, y, term):
    with pm.Model() as model:
        model.register_rv(build(pm.Normal("a") + np.zeros(N)), "y", observed=y)
    grid = ref.Grid(lambda v, a: ref.total(logp(v, a)) - a**2 / 2, a=(-4, 3, 701))
    ref.assert_matches(
        pms.prequential_score(model, rule=pms.rules.Root(), start=6, **QUIET), ref.prequential(term, grid, y, 6)
    )
    ref.assert_matches(
        pms.joint_score(grid.draws(y), model=model, rule="root", progressbar=False), ref.joint(term, grid, y)
    )
    expected = ref.joint(term, lambda v: logp(v, -0.5).sum(), y)
    np.testing.assert_allclose(
        pms.score(build(pt.constant(-0.5, dtype=float)), y, rule="root").eval(mode="FAST_COMPILE"), expected
    )


def test_the_forward_difference_points_to_the_root_rule():
    with pm.Model():
        pm.Poisson("y", pm.HalfFlat("rate"), observed=COUNTS)
        result = pms.prequential_score(rule="hyvarinen", particles=64, **QUIET)
    assert "Note: " in repr(result) and "root" in result.notes[0].lower()


def test_each_model_counts_in_a_weight_by_its_probability_given_the_earlier_rows():
    X, y = ref.regression_data(20, 2)
    y = y - X @ np.linalg.lstsq(X, y)[0] + 0.4 * X[:, 1]
    designs, start = {0: X[:, :1], 1: X}, 4

    def fit(design, t):
        """The residuals of all rows, and their predictive variances, given the first t rows and a noise sd of 1."""
        inverse = np.linalg.inv(design[:t].T @ design[:t])
        return y - design @ inverse @ design[:t].T @ y[:t], 1 + np.diag(design @ inverse @ design.T)

    log_odds = np.array([-((fit(d, start)[0][:start] ** 2).sum() + d.shape[1]) / 2 for d in designs.values()])
    expected = np.zeros(2)
    for t in range(start, len(y)):
        residuals, variances = np.array([np.array(fit(d, t))[:, t] for d in designs.values()]).T
        weight = np.exp(special.softmax(log_odds) @ np.log(variances))
        expected += weight * (residuals**2 / variances**2 - 2 / variances)
        log_odds += stats.norm.logpdf(residuals, 0, np.sqrt(variances))
    selection = pms.exact.select(designs, y, sigma=1, start=start, shuffles=0)
    np.testing.assert_allclose(selection.table.loc[[0, 1], "score"], expected)
