"""Shares and directions, against formulas that are written without the package."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_scores as pms
from pymc_scores.backend.compiled import compile_function

RNG = np.random.default_rng(0)
MEAN, POLE = np.array([0.2, 0.3, 0.5]), np.array([0.6, 0.0, 0.8])
SHARES, DIRECTIONS = RNG.dirichlet(8 * MEAN, 40), stats.vonmises_fisher(POLE, 6).rvs(40, random_state=RNG)
PROPERTY = settings(max_examples=3, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
SEEDS = st.integers(0, 10**6)


def scores(*args, **kwargs):
    return compile_function([], [pms.score(*args, **kwargs)])()[0]


def dirichlet_score(alpha, x):
    return ((alpha - alpha.sum() * x) ** 2).sum(-1) - 2 * alpha.sum() * (1 - (x**2).sum(-1))


def sphere_score(x, gradient, hessian):
    projection = np.eye(x.shape[1]) - x[:, :, None] * x[:, None]
    laplacian = np.trace(projection @ hessian, axis1=1, axis2=2) - (x.shape[1] - 1) * (x * gradient).sum(1)
    return 2 * laplacian + ((projection @ gradient[..., None]) ** 2).sum((1, 2))


def fisher_bingham(linear, matrix):
    return lambda v: v @ linear + ((v @ matrix) * v).sum(-1)


def logistic_normal(v, mu, sigma):
    """Independent Normal log shares, closed to sum to one."""
    d, z = v.shape[-1], pt.log(v) - mu
    z = z - z.mean(-1, keepdims=True)
    constant = (d - 1) * pt.log(np.sqrt(2 * np.pi) * sigma) + pt.log(d) / 2
    return -(z**2).sum(-1) / (2 * sigma**2) - constant - pt.log(v).sum(-1)


def fisher(v, natural):
    kappa = pt.sqrt((natural**2).sum(-1) + 1e-12)
    return (v * natural).sum(-1) + pt.log(kappa / (2 * np.pi)) - kappa - pt.log1mexp(-2 * kappa)


def dirichlet_model(x=SHARES):
    with pm.Model() as model:
        pm.Dirichlet("y", pt.exp(pm.Flat("t")) * MEAN, observed=x)
    return model


def by_hand(logp, x):
    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("t", 0, 2), logp=logp, observed=x, signature=f"()->({x.shape[1]})")
    return model


def fit(log_density, size, x, support, **options):
    with pm.Model():
        theta = pm.Flat("theta", shape=size)
        pms.ScorePotential("y", lambda v: log_density(v, theta), x, support=support, learning_rate=0.5)
        return pms.minimum_score(**options)


@pytest.mark.parametrize("alpha", [[0.05, 3.0], [0.1, 0.1, 40.0], np.linspace(0.3, 5, 12)])
def test_the_score_of_a_dirichlet(alpha):
    x = np.random.default_rng(1).dirichlet(alpha, (5, 4))
    np.testing.assert_allclose(scores(pm.Dirichlet.dist(alpha), x), dirichlet_score(np.array(alpha), x), atol=1e-8)


@pytest.mark.parametrize("d", [2, 3, 11])
def test_the_score_on_a_sphere(d):
    rng = np.random.default_rng(d)
    linear, matrix, x = rng.normal(size=d), rng.normal(size=(d, d)), rng.normal(size=(9, d))
    x = np.r_[x / np.linalg.norm(x, axis=1, keepdims=True), np.eye(d)[:1], -np.eye(d)[-1:]]
    expected = sphere_score(x, linear + x @ (matrix + matrix.T), matrix + matrix.T)
    density = fisher_bingham(linear, matrix)
    np.testing.assert_allclose(scores(density, x, support="sphere"), expected, atol=1e-9)
    assert scores(lambda v: density(v).sum(), x, support="sphere") == pytest.approx(expected.sum())


@pytest.mark.exhaustive
@PROPERTY
@given(SEEDS)
def test_the_simplex_score_is_proper_and_ignores_the_order_of_parts(seed):
    rng = np.random.default_rng(seed)
    truth, quoted, order = rng.uniform(1, 5, 3), rng.uniform(1, 5, 3), rng.permutation(3)
    x = special.softmax(np.c_[np.mgrid[-20:20:0.4, -20:20:0.4].reshape(2, -1).T, np.zeros(10**4)], axis=1)
    mass, sigma = special.softmax(np.log(x) @ truth), np.float64(0.8)
    rival = scores(lambda v: logistic_normal(v, np.log(quoted), sigma), x, support="simplex")
    z = np.log(x / quoted)
    distance = ((truth - truth.sum() * x + (z - z.mean(1, keepdims=True)) / sigma**2) ** 2).sum(1)
    assert mass @ (rival - dirichlet_score(truth, x)) == pytest.approx(mass @ distance, rel=1e-4)
    permuted = scores(lambda v: logistic_normal(v, np.log(quoted[order]), sigma), x[:, order], support="simplex")
    np.testing.assert_allclose(permuted, rival, atol=1e-8)


@pytest.mark.exhaustive
@PROPERTY
@given(SEEDS)
def test_the_sphere_score_is_proper_and_ignores_rotations(seed):
    rng = np.random.default_rng(seed)
    (a, b), (A, B), turn = rng.normal(size=(2, 3)), rng.normal(size=(2, 3, 3)), stats.ortho_group.rvs(3, 1, rng)
    heights, weights = np.polynomial.legendre.leggauss(30)
    h, angle = (part.ravel() for part in np.meshgrid(heights, np.arange(50) * np.pi / 25))
    x = np.c_[np.sqrt(1 - h**2) * np.cos(angle), np.sqrt(1 - h**2) * np.sin(angle), h]
    mass = np.tile(weights, 50) * np.exp(fisher_bingham(a, A)(x))
    rival, gap = scores(fisher_bingham(b, B), x, support="sphere"), a - b + x @ (A + A.T - B - B.T)
    distance = (gap**2).sum(1) - (gap * x).sum(1) ** 2
    assert mass @ (rival - sphere_score(x, a + x @ (A + A.T), A + A.T)) == pytest.approx(mass @ distance)
    turned = scores(fisher_bingham(turn @ b, turn @ B @ turn.T), x @ turn.T, support="sphere")
    np.testing.assert_allclose(turned, rival, atol=1e-9)


def brute_force(kind, log_likelihood, x, start):
    """Finite differences of a marginal over one parameter, along straight lines of log ratios or great circles."""
    t, total = np.linspace(-1, 5, 401)[:, None], 0.0
    each = log_likelihood(t, x)
    for i in range(start or 0, len(x)):
        others = (each[:, :i] if start else np.delete(each, i, 1)).sum(1, keepdims=True) - (kind == "sphere") * t**2 / 8
        for axis in np.linalg.svd(x[[i]] if kind == "sphere" else np.ones((1, 3)))[2][1:]:
            steps = 1e-3 * np.array([[-1], [0], [1]])
            if kind == "sphere":
                own = log_likelihood(t, np.cos(steps) * x[i] + np.sin(steps) * axis)
            else:
                points = special.softmax(np.log(x[i]) + steps * axis, axis=1)
                own = log_likelihood(t, points) + np.log(points).sum(1)
            low, middle, high = special.logsumexp(others + own, axis=0)
            total += 2e6 * (high - 2 * middle + low) + (500 * (high - low)) ** 2
    cumulative = special.softmax(each.sum(1) - (kind == "sphere") * t[:, 0] ** 2 / 8).cumsum()
    draws = t[np.searchsorted(cumulative, (np.random.default_rng(0).permutation(4000) + 0.5) / 4000), 0]
    return total, ref.as_idata(t=draws)


@pytest.mark.parametrize("start", [8, None])
@pytest.mark.parametrize("kind", ["simplex", "sphere"])
def test_predictive_scores(kind, start):
    def log_likelihood(t, x):
        if kind == "sphere":
            return np.exp(t) * (x @ POLE) + t - np.log(np.sinh(np.exp(t)))
        alpha = np.exp(t) * MEAN
        return (alpha - 1) @ np.log(x).T + special.gammaln(np.exp(t)) - special.gammaln(alpha).sum(1, keepdims=True)

    x = DIRECTIONS if kind == "sphere" else SHARES
    model = by_hand(lambda v, t: fisher(v, pt.exp(t)[..., None] * POLE), x) if kind == "sphere" else dirichlet_model()
    expected, idata = brute_force(kind, log_likelihood, x, start)
    if start:
        result = pms.prequential_score(model, start=start, support=kind, **ref.QUIET)
    else:
        result = pms.joint_score(idata, model=model, support=kind, progressbar=False)
    assert result.score == pytest.approx(expected, abs=4 * result.mcse + 0.05)
    assert not result.notes
    assert pms.ScoreResult.from_datatree(result.to_datatree()).score == result.score


@pytest.mark.exhaustive
def test_select_sets_a_dirichlet_against_a_logistic_normal():
    x = np.random.default_rng(2).dirichlet(2 * MEAN, 100)
    rival = by_hand(lambda v, t: logistic_normal(v, special.digamma(2 * MEAN), pt.exp(t)), x)
    selection = pms.select({"dirichlet": dirichlet_model(x), "normal": rival}, shuffles=8, **ref.QUIET)
    assert (selection.best, selection.rule) == ("dirichlet", "hyvarinen")
    assert selection.table.loc["normal", "log_bf"] < -2
    # With the right weights, each of a row's two dimensions adds about −1.
    assert selection.table.loc["dirichlet", "score"] / 190 == pytest.approx(-1, abs=0.2)


def test_weights_put_directions_on_the_scale_of_a_deviance():
    model = by_hand(lambda v, t: fisher(v, pt.exp(t)[..., None] * POLE), DIRECTIONS)
    result = pms.prequential_score(model, support="sphere", weights="auto", start=10, particles=64, **ref.QUIET)
    assert result.score / 60 == pytest.approx(-1, abs=0.35)


def test_whole_rows_may_be_missing():
    with pytest.warns(pm.exceptions.ImputationWarning):
        model = dirichlet_model(np.insert(SHARES, 20, np.nan, axis=0))
    found, clean = (pms.prequential_score(m, start=8, **ref.QUIET) for m in (model, dirichlet_model()))
    assert found.score == pytest.approx(clean.score, abs=6 * clean.mcse)


@pytest.mark.parametrize(
    ("logp", "x", "support"),
    [
        (lambda v, t: pt.exp(t) * (v @ POLE), DIRECTIONS, "sphere"),
        (lambda v, t: 3 * t * (v @ POLE) ** 2, DIRECTIONS, "sphere"),
        (lambda v, t: logistic_normal(v, 0, pt.exp(t)) + pt.log(v).sum(-1), SHARES, "simplex"),
    ],
)
def test_a_predictive_score_needs_the_normaliser(logp, x, support):
    with pytest.raises(pms.ScoreError, match="does not integrate to 1 over the"):
        pms.prequential_score(by_hand(logp, x), support=support, **ref.QUIET)


@pytest.mark.exhaustive
def test_the_criterion_chooses_kent_for_an_oval():
    rng = np.random.default_rng(3)
    x = stats.vonmises_fisher([0, 0, 1], 10).rvs(3000, random_state=rng)
    x = x[rng.uniform(size=3000) < np.exp(3 * (x[:, 0] ** 2 - x[:, 1] ** 2 - 1))]

    def kent(v, theta):
        return v @ theta[:3] + theta[3] * (v[:, 0] ** 2 - v[:, 1] ** 2)

    fits = {"fisher": fit(lambda v, theta: v @ theta, 3, x, "sphere"), "kent": fit(kent, 4, x, "sphere")}
    assert (np.abs(fits["kent"].estimate["theta"] - [0, 0, 10, 3]) < 3 * fits["kent"].se["theta"]).all()
    assert pms.compare(fits).index[0] == "kent"
    assert pms.ScoreEstimate.from_datatree(fits["kent"].to_datatree()).penalty == fits["kent"].penalty


def test_rounded_and_single_precision_shares_are_closed():
    rounded, dist = SHARES.round(2).clip(0.01), pm.Dirichlet.dist(8 * MEAN)
    closed = rounded / rounded.sum(1, keepdims=True)
    np.testing.assert_allclose(scores(dist, pd.DataFrame(rounded)), dirichlet_score(8 * MEAN, closed), atol=1e-9)
    np.testing.assert_allclose(scores(dist, np.float32(SHARES)), dirichlet_score(8 * MEAN, SHARES), atol=1e-5)
    with pytest.raises(pms.ScoreError, match="Divide each row by its sum, and sample again"):
        pms.joint_score(ref.as_idata(t=np.ones(400)), model=dirichlet_model(rounded), progressbar=False)
    found, clean = (pms.prequential_score(dirichlet_model(x), particles=64, **ref.QUIET) for x in (rounded, closed))
    assert found.score == pytest.approx(clean.score)
    assert "divided by its sum" in found.notes[0]


def test_the_log_score_is_still_the_likelihood():
    expected = -stats.dirichlet.logpdf(SHARES.T, 8 * MEAN)
    np.testing.assert_allclose(scores(pm.Dirichlet.dist(8 * MEAN), SHARES, rule="log"), expected)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.r_[SHARES[:7], [[0.5, 0, 0.5]], SHARES[7:]], "zero or negative.*row 7"),
        (100 * SHARES, "percentages: divide them by 100"),
        (0.9 * SHARES, r"sum of 1: that of row 0 is 0.9\."),
    ],
)
def test_what_is_no_composition_is_refused(x, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.prequential_score(dirichlet_model(x), **ref.QUIET)
    with pytest.raises(pms.ScoreError, match=message):
        pms.replace_likelihood(dirichlet_model(x))


@pytest.mark.parametrize(
    ("dist", "x", "options", "message"),
    [
        (lambda v: v @ POLE, 2 * DIRECTIONS, {"support": "sphere"}, "np.linalg.norm"),
        (lambda v: v @ POLE, DIRECTIONS, {}, 'support="sphere"'),
        (lambda v: v @ POLE, DIRECTIONS, {"support": "sphere", "rule": "logcosh"}, "free coordinates"),
        (lambda v: v @ POLE, DIRECTIONS, {"support": "sphere", "rule": pms.rules.Conditional()}, "fix each one"),
        (lambda v: -abs(v @ POLE - 0.8), DIRECTIONS, {"support": "sphere"}, "kink"),
        (pm.MvNormal.dist(POLE, np.eye(3)), DIRECTIONS, {"support": "sphere"}, "pass a function"),
        (pm.Dirichlet.dist(MEAN), SHARES, {"transform": None}, "scale of its own"),
        (pm.Dirichlet.dist(MEAN), SHARES, {"support": (0.001, 1)}, "Correct support="),
    ],
)
def test_refusal(dist, x, options, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.score(dist, x, **options)


def test_the_advised_remedies():
    normal = pm.MvNormal.dist(POLE, np.eye(3))
    latitude, longitude = np.arcsin(DIRECTIONS[:, 2]), np.arctan2(DIRECTIONS[:, 1], DIRECTIONS[:, 0])
    x = np.c_[np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    expected = sphere_score(DIRECTIONS, POLE, np.zeros((3, 3)))
    np.testing.assert_allclose(scores(lambda v: pm.logp(normal, v), x, support="sphere"), expected, atol=1e-9)
    counts = pm.DirichletMultinomial.dist(4, MEAN)
    assert np.isfinite(scores(counts, [[2, 0, 2]], rule="log")).all()
