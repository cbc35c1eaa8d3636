"""The Tsallis rule and the weighted Hyvärinen rule."""

import contextlib

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy import integrate, optimize, special, stats

import pymc_scores as pms
from pymc_scores.backend.compiled import compile_function
from pymc_scores.rules import Conditional, Tsallis, Weighted

PROPERTY = settings(max_examples=3, deadline=None, derandomize=True, database=None, phases=[Phase.generate])
# Newcomb's passage times of light in 1882, from R's MASS::newcomb.
NEWCOMB = np.array([
    28, -44, 29, 30, 24, 28, 37, 32, 36, 27, 26, 28, 29, 26, 27, 22, 23, 20, 25, 25, 36, 23, 31, 32, 24, 27, 33, 16,
    24, 29, 36, 21, 28, 26, 27, 27, 32, 25, 28, 24, 40, 21, 31, 32, 28, 26, 30, 27, 26, 24, 32, 29, 34, -2, 25, 19,
    36, 29, 30, 22, 28, 33, 39, 25, 16, 23,
])  # fmt: skip
Y = np.random.default_rng(0).gamma(4, 0.5, 30)
COV = np.array([[2.0, 0.6], [0.6, 1.0]])


def scores(*args, **kwargs):
    return compile_function([], [pms.score(*args, **kwargs)])()[0]


def robust_fit(likelihood, power=0.5):
    with pm.Model() as model:
        likelihood()
    return pms.minimum_score(pms.replace_likelihood(model, rule=Tsallis(power)), block_size=1)


@pytest.mark.parametrize(
    ("dist", "twin"),
    [
        (pm.Normal.dist(1, 2), stats.norm(1, 2)),
        (pm.StudentT.dist(3, mu=1, sigma=2), stats.t(3, 1, 2)),
        (pm.Cauchy.dist(1, 2), stats.cauchy(1, 2)),
        (pm.Laplace.dist(0, 2), stats.laplace(0, 2)),
        (pm.Exponential.dist(2), stats.expon(0, 0.5)),
        (pm.Gamma.dist(0.8, 2), stats.gamma(0.8, 0, 0.5)),
        (pm.Beta.dist(2, 0.9), stats.beta(2, 0.9)),
        (pm.LogNormal.dist(0.5, 0.75), stats.lognorm(0.75, 0, np.exp(0.5))),
        (pm.Uniform.dist(-1, 2), stats.uniform(-1, 3)),
        (pm.Weibull.dist(1.5, 2), stats.weibull_min(1.5, 0, 2)),
        (pm.Bernoulli.dist(0.25), stats.bernoulli(0.25)),
        (pm.Poisson.dist(7), stats.poisson(7)),
        (pm.Binomial.dist(9, 0.25), stats.binom(9, 0.25)),
    ],
)
def test_the_tsallis_score(dist, twin):
    y, a = twin.ppf([0.2, 0.9]), 0.3
    if hasattr(twin.dist, "pmf"):
        q, integral = twin.pmf(y), (twin.pmf(np.arange(99)) ** (1 + a)).sum()
    else:
        q, integral = twin.pdf(y), integrate.quad(lambda x: twin.pdf(x) ** (1 + a), *twin.support())[0]
    np.testing.assert_allclose(scores(dist, y, rule=Tsallis(a)), a * integral - (1 + a) * q**a, rtol=1e-6)


@pytest.mark.parametrize(
    ("dist", "twin"),
    [
        (pm.MvNormal.dist([0, 1], COV), stats.multivariate_normal([0, 1], COV)),
        (pm.MvStudentT.dist(4, mu=[0, 1], scale=COV), stats.multivariate_t([0, 1], COV, 4)),
        (pm.Dirichlet.dist([2, 3, 4]), stats.dirichlet([2, 3, 4])),
    ],
)
def test_the_tsallis_score_of_rows(dist, twin):
    y = twin.rvs(20_000, random_state=0)
    powers = twin.pdf(y.T if y.shape[1] == 3 else y) ** 0.5
    expected = 0.5 * powers.mean() - 1.5 * powers[:3]
    np.testing.assert_allclose(scores(dist, y[:3], rule=Tsallis(0.5)), expected, atol=0.005 * powers.mean())


@PROPERTY
@given(st.floats(0.05, 2), st.floats(1, 9), st.floats(0.5, 2))
def test_the_tsallis_rule_is_proper(a, mean, ratio):
    y = np.arange(120)
    p, q = stats.poisson.pmf(y, mean), stats.nbinom.pmf(y, 5, 5 / (5 + ratio * mean))
    own, rival = (
        scores(d, y, rule=Tsallis(a)) for d in (pm.Poisson.dist(mean), pm.NegativeBinomial.dist(ratio * mean, 5))
    )
    assert 0 < p @ (rival - own) == pytest.approx((p ** (1 + a) - (1 + a) * p * q**a + a * q ** (1 + a)).sum(), 1e-4)


@pytest.mark.parametrize(("power", "expected"), [(0.25, (27.64, 5.04)), (0.5, (27.52, 4.90)), (1, (27.29, 4.67))])
def test_newcomb(power, expected):
    fit = robust_fit(lambda: pm.Normal("y", pm.Flat("mu"), pm.HalfFlat("sigma"), observed=NEWCOMB), power)
    np.testing.assert_allclose([fit.estimate["mu"], fit.estimate["sigma"]], expected, atol=0.005)
    assert pms.ScoreEstimate.from_datatree(fit.to_datatree()).penalty == fit.penalty


def test_a_cluster_of_leverage_points_does_not_capture_the_line():
    x, noise = np.random.default_rng(1).normal(size=(2, 100))
    x[:20] += 8
    y = np.where(np.arange(100) < 20, -10, 1 + 2 * x) + noise / 2
    fit = robust_fit(lambda: pm.Normal("y", pm.Flat("a") + pm.Flat("b") * x, pm.HalfFlat("sigma"), observed=y))
    assert float(fit.estimate["b"]) == pytest.approx(2, abs=0.2)


def test_a_wild_count_has_no_say():
    x = np.linspace(-1, 1, 60)
    y, counts = np.r_[np.random.default_rng(2).poisson(np.exp(1 + x[:-1])), 10**6], np.arange(99)[:, None]
    fit = robust_fit(lambda: pm.Poisson("y", pt.exp(1 + pm.Flat("b") * x), observed=y))

    def loss(b):
        twin = stats.poisson(np.exp(1 + b * x))
        return 0.5 * (twin.pmf(counts) ** 1.5).sum() - 1.5 * (twin.pmf(y) ** 0.5).sum()

    assert float(fit.estimate["b"]) == pytest.approx(optimize.minimize_scalar(loss, (0.5, 1.5)).x, 1e-5)


def test_a_robust_posterior_in_one_line():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), 5, observed=NEWCOMB)
    robust = pms.replace_likelihood(model, rule=Tsallis(0.5))
    fit, calibrated, mu = pms.minimum_score(robust), pms.calibrate(robust), np.linspace(-60, 60, 601)
    log_density = compile_function(calibrated.value_vars, [calibrated.logp()])
    mass = special.softmax([log_density(np.array(m))[0] for m in mu])
    assert mass @ mu == pytest.approx(float(fit.estimate["mu"]), abs=0.05)
    assert np.sqrt(mass @ (mu - mass @ mu) ** 2) == pytest.approx(float(fit.se["mu"]), 0.05)


def test_tsallis_on_conditionals():
    with pytest.raises(pms.ScoreError, match=r"Conditional\(pms.rules.Tsallis\(power=0.5\)\)"):
        pms.score(lambda v: -(v**2) / 2, Y - 2, rule=Tsallis(0.5))
    found = scores(lambda v: -(v**2) / 2, Y - 2, rule=Conditional(Tsallis(power=0.5)))
    np.testing.assert_allclose(found, scores(pm.Normal.dist(), Y - 2, rule=Tsallis(0.5)), rtol=1e-6)


def test_the_prequential_tsallis_score():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mu"), 1, observed=Y)
    result, t = pms.prequential_score(model, rule=Tsallis(0.5), start=5, **ref.QUIET), np.arange(5, 30)
    sd = np.sqrt(1 + 1 / t)
    terms = 0.5 / (2 * np.pi * sd**2) ** 0.25 / 1.5**0.5 - 1.5 * stats.norm.pdf(Y[t], Y.cumsum()[t - 1] / t, sd) ** 0.5
    assert result.score == pytest.approx(terms.sum(), abs=4 * result.mcse + 0.01)


@pytest.mark.parametrize("power", [0, -1, np.nan, np.inf, True, "1"])
def test_a_power_must_be_positive(power):
    with pytest.raises(pms.ScoreError, match="positive power"):
        Tsallis(power)


@PROPERTY
@given(st.floats(-1, 2), st.floats(0.1, 2), st.integers(1, 2))
def test_the_weighted_rule_is_proper(true, quoted, m):
    nodes, weights = np.polynomial.legendre.leggauss(40)
    y, rule = (nodes + 1) / 2, Weighted(lambda y: (y * (1 - y)) ** m)
    mass = weights * np.exp(-2 * (y - true) ** 2)
    own = scores(pm.TruncatedNormal.dist(np.array(true), 0.5, lower=0, upper=1), y, rule=rule)
    rival = scores(lambda v: quoted * v**3, y, rule=rule, support="unit")
    distance = rule.w(y) * (3 * quoted * y**2 + 4 * (y - true)) ** 2
    assert mass @ (rival - own) == pytest.approx(mass @ distance, 1e-5)


@pytest.mark.parametrize("cut", [False, True])
def test_truncation_to_a_disc(cut):
    y = np.random.default_rng(3).normal([0.8, -0.3], 1, (900, 2))
    y = y[(y**2).sum(1) < 1]
    w = 1 - (y**2).sum(1)
    with pm.Model():
        mu = pm.Flat("mu", shape=2)

        def log_density(v):
            return -((v - mu) ** 2).sum(-1) / 2 + (pt.where((v**2).sum(-1) < 1, 0, -np.inf) if cut else 0)

        pms.ScorePotential("y", log_density, y, rule=Weighted(lambda y: 1 - (y**2).sum(-1)))
        fit = pms.minimum_score()
    np.testing.assert_allclose(fit.estimate["mu"], (w + 2) @ y / w.sum())
    assert (np.abs(fit.estimate["mu"] - [0.8, -0.3]) < 3 * fit.se["mu"]).all()


def test_the_weighted_predictive_score_of_data_that_reach_their_bound():
    y = np.r_[Y, 0.0]
    with pm.Model() as model:
        pm.Exponential("y", pm.HalfFlat("rate"), observed=y)
    result = pms.prequential_score(model, rule=Weighted(lambda y: y), start=8, **ref.QUIET)
    shape, total = np.arange(8, 31) + 2, y.cumsum()[8:]
    expected = y[8:] * (2 * shape + shape**2) / total**2 - 2 * shape / total
    assert result.score == pytest.approx(expected.sum(), abs=4 * result.mcse + 0.01)
    assert pms.ScoreResult.from_datatree(result.to_datatree()).rule == result.rule
    with pytest.raises(pms.ScoreError, match="does not vanish at 0"):
        pms.prequential_score(model, rule=Weighted(lambda y: 1 + y), **ref.QUIET)


@pytest.mark.parametrize(
    ("dist", "w", "message"),
    [
        (pm.Exponential.dist(), lambda y: 1 + y, "does not vanish at 0"),
        (pm.Exponential.dist(), lambda y: 1, "does not vanish at 0"),
        (pm.Uniform.dist(0, 9), lambda y: y, "does not vanish at 9"),
        (pm.Exponential.dist(), lambda y: y * (2 - y), "negative.*in row"),
        (pm.Exponential.dist(), lambda y: 0 * y, "zero at all the data"),
        (pm.Exponential.dist(), lambda y: y > 0, "jump"),
        (pm.Exponential.dist(), lambda y: y * (y < 3), "jump"),
        (pm.Exponential.dist(), lambda y: y / y.mean(), "reads other values"),
        (pm.Exponential.dist(), lambda y: y * pm.HalfNormal.dist(), "depends on a parameter"),
        (pm.Exponential.dist(), lambda y: min(y, 1), "PyTensor operations"),
        (pm.Gamma.dist(0.5, 1), lambda y: y, "too slowly"),
        (lambda v: pt.where(v < 6, -v, -np.inf), lambda y: y, "ends where the weight w does not vanish"),
    ],
)
def test_a_weight_that_would_not_be_proper_is_refused(dist, w, message):
    with pytest.raises(pms.ScoreError, match=message):
        pms.score(dist, Y, rule=Weighted(w), support="positive")


def test_a_spike_at_the_bound_needs_a_square():
    with pm.Model() as model:
        pm.Gamma("y", pm.HalfFlat("shape"), 1, observed=np.random.default_rng(4).gamma(0.7, size=300))
    with pytest.warns(pms.ScoreWarning, match="too slowly"):
        linear = pms.minimum_score(pms.replace_likelihood(model, rule=Weighted(lambda y: y)))
    square = pms.minimum_score(pms.replace_likelihood(model, rule=Weighted(lambda y: pt.minimum(y, 1) ** 2)))
    assert float(square.estimate["shape"]) == pytest.approx(0.7, abs=3 * float(square.se["shape"]))
    with pytest.raises(pms.ScoreError, match="different rules"):
        pms.compare({"linear": linear, "square": square})


@pytest.mark.parametrize("shape, is_doubted", [(0.25, True), (2.0, False)])
def test_a_truth_beyond_the_edge_at_which_the_integral_diverges(shape, is_doubted):
    """The integral of q^1.5 is infinite for a shape under 1/3, and that of q^1.1 only under 1/11."""
    with pm.Model() as model:
        pm.Gamma(
            "y", pm.HalfFlat("shape"), pm.HalfFlat("rate"), observed=np.random.default_rng(0).gamma(shape, size=300)
        )
    with pytest.warns(pms.ScoreWarning, match="smaller power") if is_doubted else contextlib.nullcontext():
        pms.minimum_score(pms.replace_likelihood(model, rule=pms.rules.Tsallis(0.5)))
    fit = pms.minimum_score(pms.replace_likelihood(model, rule=pms.rules.Tsallis(0.1)))
    assert fit.estimate["shape"] == pytest.approx(shape, rel=0.2)
