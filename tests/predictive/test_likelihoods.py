"""Each kind of likelihood, under both kinds of score, against quadrature over its one or two parameters."""

from dataclasses import dataclass, field

import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import reference as ref
import xarray as xr
from reference import QUIET, Grid, total
from scipy import special, stats

import pymc_scores as pms

N, START = 30, 12
WIDE = (-4, 4, 401)
X = np.random.default_rng(5).normal(size=N)


@dataclass
class Case:
    y: np.ndarray
    grid: Grid
    term: object = field(default_factory=ref.hyvarinen)
    options: dict = field(default_factory=dict)


def one_parameter(y, log_likelihood, *rest, **options):
    """The case of a ~ N(0, 1)."""
    return Case(y, Grid(lambda v, a: total(log_likelihood(v, a)) - a**2 / 2, a=WIDE), *rest, **options)


def gamma(rng, a):
    y = rng.gamma(2, size=N)
    pm.Gamma("y", pt.exp(a), 1, observed=y)
    return one_parameter(y, lambda v, a: stats.gamma.logpdf(v, np.exp(a)), ref.hyvarinen("log"))


def weibull(rng, a):
    y = rng.weibull(1.5, N)
    pm.Weibull("y", 1.5, pt.exp(a), observed=y)
    return one_parameter(y, lambda v, a: stats.weibull_min.logpdf(v, 1.5, 0, np.exp(a)), ref.hyvarinen("log"))


def truncated_normal(rng, a):
    y = rng.beta(2, 2, N)
    pm.TruncatedNormal("y", a, 0.3, lower=0, upper=1, observed=y)

    def logp(v, a):
        return stats.truncnorm.logpdf(v, -a / 0.3, (1 - a) / 0.3, a, 0.3)

    return one_parameter(y, logp, ref.hyvarinen("logit"))


def truncated_gamma(rng, a):
    y = rng.beta(2, 2, N)
    pm.Truncated("y", pm.Gamma.dist(2, pt.exp(a)), upper=1, observed=y)

    def logp(v, a):
        return stats.gamma.logpdf(v, 2, 0, np.exp(-a)) - stats.gamma.logcdf(1, 2, 0, np.exp(-a))

    return one_parameter(y, logp, ref.hyvarinen("logit"))


def von_mises(rng, a):
    y = rng.vonmises(0, 2, N)
    pm.VonMises("y", 0, pt.exp(a), observed=y)
    return one_parameter(y, lambda v, a: stats.vonmises.logpdf(v, np.exp(a)))


def negative_binomial(rng, a):
    y = rng.negative_binomial(3, 0.5, N)
    pm.NegativeBinomial("y", mu=pt.exp(a), alpha=3, observed=y)
    return one_parameter(y, lambda v, a: stats.nbinom.logpmf(v, 3, 3 / (3 + np.exp(a))), ref.root())


def binomial(rng, a):
    y = rng.binomial(4, 0.6, N)
    pm.Binomial("y", 4, logit_p=a, observed=y)
    return one_parameter(y, lambda v, a: stats.binom.logpmf(v, 4, special.expit(a)), ref.root(0, 4))


def zero_inflated(rng, a):
    y = rng.poisson(3, N) * rng.binomial(1, 0.7, N)
    pm.ZeroInflatedPoisson("y", 0.7, pt.exp(a), observed=y)

    def logp(v, a):
        return np.log(0.3 * (v == 0) + 0.7 * stats.poisson.pmf(v, np.exp(a)))

    return one_parameter(y, logp, ref.root())


def matrix_of_counts(rng, a):
    y = rng.poisson(2, (N, 2))
    pm.Poisson("y", pt.exp(a) * np.array([1, 1.5]), observed=y)
    return one_parameter(y, lambda v, a: stats.poisson.logpmf(v, np.exp(a)[..., None] * [1, 1.5]), ref.root())


def bernoulli(rng, a):
    y = rng.binomial(1, special.expit(X))
    pm.Bernoulli("y", logit_p=a * X, observed=y)
    return one_parameter(y, lambda v, a: special.log_expit((2 * v - 1) * a * X[: len(v)]), ref.brier([0, 1]))


def categorical(rng, a):
    y = rng.integers(3, size=N)
    pm.Categorical("y", logit_p=a * X[:, None] * np.arange(3), observed=y)

    def logp(v, a):
        slope = a * X[: len(v)]
        return slope * v - special.logsumexp(slope[..., None] * np.arange(3), axis=-1)

    return one_parameter(y, logp, ref.brier(range(3)))


def ordinal(rng, a):
    y, cuts = rng.integers(3, size=N), np.array([-np.inf, -0.5, 0.7, np.inf])
    pm.OrderedLogistic("y", a * X, cuts[1:3], observed=y)

    def logp(v, a):
        return np.log(special.expit(cuts[v + 1] - a * X[: len(v)]) - special.expit(cuts[v] - a * X[: len(v)]))

    return one_parameter(y, logp, ref.brier(range(3)))


def mixture(rng, a):
    y = rng.normal(size=N) + 2 * rng.binomial(1, 0.6, N)
    pm.NormalMixture("y", [0.4, 0.6], pt.stack([a, a + 2]), 1, observed=y)
    return one_parameter(y, lambda v, a: np.log(0.4 * stats.norm.pdf(v - a) + 0.6 * stats.norm.pdf(v - a - 2)))


def custom_by_logp(rng, a):
    y = rng.logistic(size=N)
    pm.CustomDist("y", a, logp=lambda v, m: m - v - 2 * pt.softplus(m - v), observed=y)
    return one_parameter(y, lambda v, a: stats.logistic.logpdf(v - a))


def custom_by_dist(rng, a):
    y = rng.lognormal(size=N)
    pm.CustomDist("y", a, dist=lambda m, size: pt.exp(pm.Normal.dist(m, size=size)), observed=y)
    return one_parameter(y, lambda v, a: stats.lognorm.logpdf(v, 1, 0, np.exp(a)), ref.hyvarinen("log"))


def custom_counts(rng, a):
    y = rng.poisson(2, N)
    pm.CustomDist("y", a, logp=lambda v, m: v * m - pt.exp(m) - pt.gammaln(v + 1), observed=y)
    return one_parameter(y, lambda v, a: stats.poisson.logpmf(v, np.exp(a)), ref.root(), {"support": "counts"})


COVARIANCE = np.array([[1, 0.6], [0.6, 2]])


def normal_rows(rng, a):
    y = rng.multivariate_normal([0, 0], COVARIANCE, N)
    pm.MvNormal("y", a * np.ones(2), COVARIANCE, observed=y)
    return one_parameter(y, lambda v, a: stats.multivariate_normal.logpdf(v - a[..., None], cov=COVARIANCE))


def student_rows(rng, a):
    y = rng.multivariate_normal([0, 0], COVARIANCE, N)
    pm.MvStudentT("y", 5, mu=a * np.ones(2), scale=COVARIANCE, observed=y)
    return one_parameter(y, lambda v, a: stats.multivariate_t.logpdf(v - a[..., None], shape=COVARIANCE, df=5))


def mixture_of_rows(rng, a):
    y = rng.multivariate_normal([0, 0], COVARIANCE, N)
    pm.Mixture("y", [0.5, 0.5], [pm.MvNormal.dist(m * np.ones(2), COVARIANCE) for m in (a, 1.0)], observed=y)
    normal = stats.multivariate_normal(cov=COVARIANCE)
    return one_parameter(
        y, lambda v, a: np.logaddexp(normal.logpdf(v - a[..., None]), normal.logpdf(v - 1)) - np.log(2)
    )


def named_dimensions(rng, a):
    y = rng.normal(size=(N, 2))
    pm.modelcontext(None).add_coords({"row": range(N), "side": ["left", "right"]})
    slope = pmd.Data("x", X, dims="row") * pmd.as_xtensor(a, dims=())
    pmd.Normal("y", slope, 1, observed=pmd.as_xtensor(xr.DataArray(y, dims=["row", "side"])), dims=("row", "side"))
    return one_parameter(y, lambda v, a: stats.norm.logpdf(v - (a * X[: len(v)])[..., None]))


def likelihood_as_potential(rng, a):
    y = rng.normal(size=N)
    pm.Potential("likelihood", pm.logp(pm.StudentT.dist(4, mu=a), pm.Data("y", y)).sum())
    return one_parameter(y, lambda v, a: stats.t.logpdf(v - a, 4), options={"potentials": {"likelihood": "y"}})


def autoregression(rng, a):
    y = rng.normal(size=N)
    pm.AR("y", pt.stack([0.1, a, -0.2]), 1, constant=True, init_dist=pm.Normal.dist(0, 2, shape=2), observed=y)

    def logp(v, a):
        return total(stats.norm.logpdf(v[2:] - 0.1 - a * v[1:-1] + 0.2 * v[:-2])) - (v[:2] ** 2).sum() / 8

    return one_parameter(y, logp)


def random_walk(rng, a):
    y = rng.normal(size=N).cumsum()
    pm.GaussianRandomWalk("y", 0.1, pt.exp(a), init_dist=pm.Normal.dist(0, 3), observed=y)
    return one_parameter(y, lambda v, a: total(stats.norm.logpdf(np.diff(v), 0.1, np.exp(a))) - v[0] ** 2 / 18)


def garch(rng, a):
    y = rng.normal(size=N)
    pm.GARCH11("y", pt.exp(a), 0.3, 0.4, 1.0, observed=y)

    def logp(v, a):
        variances = [np.ones_like(a)]
        for value in v[:-1]:
            variances.append(np.exp(a) + 0.3 * value**2 + 0.4 * variances[-1])
        return stats.norm.logpdf(v, 0, np.sqrt(np.hstack(variances)))

    return one_parameter(y, logp)


KERNEL = np.exp(-0.5 * (X[:, None] - X) ** 2) + 0.3 * np.eye(N)
LOG_WIDTHS = np.log(np.linalg.cholesky(KERNEL).diagonal())


def _whitened(v):
    return np.linalg.solve(np.linalg.cholesky(KERNEL[: len(v), : len(v)]), v)


def long_normal(rng, a):
    y = rng.multivariate_normal(np.zeros(N), KERNEL)
    pm.MvNormal("y", np.zeros(N), pt.exp(2 * a) * KERNEL, observed=y)
    return one_parameter(y, lambda v, a: stats.norm.logpdf(_whitened(v), 0, np.exp(a)) - LOG_WIDTHS[: len(v)])


def long_student(rng, a):
    y = rng.multivariate_normal(np.zeros(N), KERNEL)
    pm.MvStudentT("y", 6, mu=np.zeros(N), scale=pt.exp(2 * a) * KERNEL, observed=y)

    def logp(v, a):
        constant = special.gammaln(3 + len(v) / 2) - len(v) / 2 * np.log(6 * np.pi) - LOG_WIDTHS[: len(v)].sum()
        return constant - len(v) * a - (6 + len(v)) / 2 * np.log1p((_whitened(v) ** 2).sum() * np.exp(-2 * a) / 6)

    return one_parameter(y, logp)


def registered_series(rng, a):
    def steps(value, history, rho):
        return pm.logp(pm.StudentT.dist(5, mu=rho * pt.concatenate([[0.0], history[:-1]])), value)

    y = rng.normal(size=N)
    pms.register_conditionals(pm.CustomDist("y", a, logp=lambda v, rho: steps(v, v, rho), observed=y), steps)
    return one_parameter(y, lambda v, a: stats.t.logpdf(v - a * np.append(0, v[:-1]), 5))


def conditional_autoregression(rng, a):
    y, neighbours = rng.normal(size=N), np.roll(np.eye(N), 1, 0) + np.roll(np.eye(N), -1, 0)
    pm.CAR("y", np.zeros(N), neighbours, 0.6, pt.exp(a), observed=y)
    return one_parameter(y, lambda v, a: N * a / 2 - np.exp(a) * (2 * v @ v - 0.6 * v @ neighbours @ v) / 2)


BOTH = [
    gamma, weibull, truncated_normal, truncated_gamma, von_mises, negative_binomial, binomial, zero_inflated,
    matrix_of_counts, bernoulli, categorical, ordinal, mixture, custom_by_logp, custom_by_dist, custom_counts,
    normal_rows, student_rows, mixture_of_rows, named_dimensions, likelihood_as_potential, autoregression,
    random_walk, garch, long_normal, long_student, registered_series,
]  # fmt: skip


def built(build):
    with pm.Model() as model:
        return model, build(np.random.default_rng(3), pm.Normal("a"))


@pytest.mark.parametrize("build", BOTH)
def test_prequential_score(build):
    model, case = built(build)
    result = pms.prequential_score(model, start=START, **case.options, **QUIET)
    ref.assert_matches(result, ref.prequential(case.term, case.grid, case.y, START), tolerance=0.1)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::pymc_scores.ScoreWarning")  # of so few steps
@pytest.mark.parametrize("build", BOTH)
def test_select(build):
    (model, case), (same, _) = built(build), built(build)
    options = {key: dict.fromkeys("ab", own) if key == "potentials" else own for key, own in case.options.items()}
    selection = pms.select({"a": model, "b": same}, order=np.arange(N), start=START, **options, **QUIET)
    assert selection.log_results["a"].score == pytest.approx(case.grid(case.y[:START]) - case.grid(case.y), abs=0.05)
    assert abs(selection.table["log_bf"].iloc[1]) < 0.15 and len(selection.contenders) == 2


@pytest.mark.parametrize("build", [*BOTH, conditional_autoregression])
def test_joint_score(build):
    model, case = built(build)
    result = pms.joint_score(case.grid.draws(case.y), model=model, progressbar=False, **case.options)
    ref.assert_matches(result, ref.joint(case.term, case.grid, case.y), tolerance=0.1)


@pytest.mark.parametrize("build", [gamma, matrix_of_counts, ordinal, student_rows, garch, likelihood_as_potential])
def test_log_rule_is_minus_the_log_evidence_given_the_start(build):
    model, case = built(build)
    result = pms.prequential_score(model, rule="log", start=START, **case.options, **QUIET)
    assert result.score == pytest.approx(case.grid(case.y[:START]) - case.grid(case.y), abs=0.02)


def test_brier_score_of_counts_sums_over_all_outcomes():
    model, case = built(negative_binomial)
    result = pms.prequential_score(model, rule="brier", start=24, **QUIET)
    ref.assert_matches(result, ref.prequential(ref.brier(range(60)), case.grid, case.y, 24), tolerance=0.02)


def test_brier_score_of_a_normal_has_its_closed_form():
    y = 1000 + np.random.default_rng(0).normal(size=20)
    result = pms.prequential_score(ref.regression(np.ones((20, 1)), y, sigma=1), rule="brier", start=5, **QUIET)
    t = np.arange(5, 20)
    sd = np.sqrt(1 + 1 / t)
    expected = 1 / (2 * np.sqrt(np.pi) * sd) - 2 * stats.norm.pdf(y[t], y.cumsum()[t - 1] / t, sd)
    np.testing.assert_allclose(result.pointwise["y"][5:], expected, atol=2e-3)
