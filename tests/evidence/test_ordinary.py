"""The marginal likelihood and the ordinary Bayes factor, against closed forms and quadrature.

The draws are exact ones wherever the posterior is known, which is faster than sampling.
"""

import arviz as az
import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import integrate, special, stats

import pymc_scores as pms
from pymc_scores.smc import masses
from pymc_scores.smc.bridge import bridge_sampling

QUIET = {"random_seed": 1, "cores": 1, "progressbar": False}
ORDERED = pm.distributions.transforms.ordered


def as_fit(**draws):
    return az.from_dict({"posterior": {name: own.reshape(4, -1, *own.shape[1:]) for name, own in draws.items()}})


def assert_near(result, expected, tolerance=0.05):
    assert abs(result.log_value - expected) < min(tolerance, 4 * result.mcse + 0.005)


def regression(X, y, sd=2.0, count=2000):
    """With unit noise: the model, exact draws, and the log marginal likelihood."""
    with pm.Model() as model:
        pm.Normal("y", X @ pm.Normal("beta", 0, sd, shape=X.shape[1]), 1, observed=y)
    covariance = np.linalg.inv(X.T @ X + np.eye(X.shape[1]) / sd**2)
    draws = np.random.default_rng(0).multivariate_normal(covariance @ X.T @ y, covariance, count)
    return model, as_fit(beta=draws), stats.multivariate_normal.logpdf(y, cov=np.eye(len(y)) + sd**2 * X @ X.T)


def simulated(columns, rows=60):
    rng = np.random.default_rng(columns)
    X = rng.normal(size=(rows, columns))
    return X, X[:, 0] + rng.normal(size=rows)


@pytest.mark.parametrize("columns", [1, 8, 150])
def test_a_regression_from_its_draws(columns):
    model, fit, expected = regression(*simulated(columns, 200))
    result = pms.marginal_likelihood(model, fit, **QUIET)
    assert_near(result, expected)
    assert result.method == "bridge sampling"


@pytest.mark.parametrize("columns", [3, 50])
def test_a_regression_without_draws(columns):
    model, _, expected = regression(*simulated(columns), sd=0.3)
    result = pms.marginal_likelihood(model, **QUIET)
    assert_near(result, expected)
    assert result.method == "importance sampling"


def test_particles_serve_where_the_importance_sample_is_not_trusted(monkeypatch):
    monkeypatch.setattr(masses.Sample, "is_trusted", lambda sample, forecast: False)
    model, _, expected = regression(*simulated(10), sd=0.3)
    result = pms.marginal_likelihood(model, **QUIET)
    assert_near(result, expected, 0.15)
    assert result.method == "tempering from the prior"


def test_the_error_allows_for_autocorrelation():
    class LogGamma:
        def gradient(self, theta, position):
            return (theta - np.exp(theta)).sum(axis=1), 1 - np.exp(theta)

        def log_density(self, theta, position):
            return self.gradient(theta, position)[0]

    rng, found = np.random.default_rng(0), []
    for _ in range(60):
        sticky = np.log(rng.exponential(size=(4, 100, 3))).repeat(10, axis=1)
        found.append(bridge_sampling(LogGamma(), None, sticky, rng))
    values, errors = np.transpose(found)
    assert 0.7 < np.sqrt(np.mean(values**2)) / errors.mean() < 1.4


def restricted(kind):
    """A prior that PyMC leaves with less than its whole mass, and the log of the mass that it has."""
    if kind == "ordered":
        return pm.Normal("mu", 0, 5, shape=3, transform=ORDERED, initval=[-1, 0, 1]), -np.log(6)
    if kind == "interval":
        half = pm.distributions.transforms.Interval(-20, 20)
        return pm.Normal("mu", 0, 5, shape=3, transform=half), 3 * np.log(1 - 2 * stats.norm.sf(4))
    if kind == "flat":
        mu = pm.Flat("mu", shape=3)
        pm.Potential("normal", -(mu**2).sum() / 50)
        return mu, 0.0
    mu = pm.Normal("mu", 0, 5, shape=3, initval=[-1, 0, 1])
    pm.Potential("sign", pt.where(mu[2] > 0, 0, -np.inf))
    return mu, -np.log(2)


@pytest.mark.parametrize("kind", ["ordered", "interval", "flat", "cut"])
def test_a_restricted_prior_is_divided_by_its_mass(kind):
    y = np.array([-4, 0, 4]) + np.random.default_rng(0).normal(size=(20, 3))
    with pm.Model():
        mu, log_mass = restricted(kind)
        pm.Normal("y", mu, 1, observed=y)
        result = pms.marginal_likelihood(**QUIET)
    assert_near(result, stats.multivariate_normal.logpdf(y.T, cov=25 + np.eye(20)).sum() - log_mass)
    assert "divided by its own mass" in str(result)


def test_a_uniform_prior_that_a_transform_cuts_in_half():
    with pm.Model():
        p = pm.Uniform("p", 0, 1, default_transform=pm.distributions.transforms.Interval(0.25, 0.75))
        pm.Binomial("y", 9, p, observed=2)
        result = pms.marginal_likelihood(**QUIET)
    assert_near(result, np.log(2 * integrate.quad(lambda p: stats.binom.pmf(2, 9, p), 0.25, 0.75)[0]))


def test_the_constant_of_an_lkj_prior():
    y = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], 12)
    with pm.Model():
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=3, sd_dist=pm.LogNormal.dist(0, 0.3))
        pm.MvNormal("y", np.zeros(2), chol=chol, observed=y)
        result = pms.marginal_likelihood(**QUIET)
    rng = np.random.default_rng(1)
    rho, sd = 2 * rng.beta(3, 3, (200_000, 1)) - 1, np.exp(rng.normal(0, 0.3, (2, 200_000, 1)))
    logs = stats.norm.logpdf(y[:, 0], 0, sd[0])
    logs += stats.norm.logpdf(y[:, 1], rho * y[:, 0] * sd[1] / sd[0], sd[1] * np.sqrt(1 - rho**2))
    assert result.log_value == pytest.approx(special.logsumexp(logs.sum(axis=1), b=1 / 200_000), abs=0.05)


def test_one_multinomial_observation():
    counts, alpha = np.array([5, 12, 20]), np.array([0.5, 1, 2])
    with pm.Model() as model:
        pm.Multinomial("y", 37, pm.Dirichlet("p", alpha), observed=counts)
    fit = as_fit(p=np.random.default_rng(0).dirichlet(alpha + counts, 2000))
    assert_near(pms.marginal_likelihood(model, fit, **QUIET), stats.dirichlet_multinomial(alpha, 37).logpmf(counts))


def test_draws_that_saw_one_labelling_of_a_mixture():
    rng = np.random.default_rng(0)
    y = np.resize([-3, 3], 40) + rng.normal(size=40)
    with pm.Model() as model:
        pm.NormalMixture("y", [0.5, 0.5], pm.Normal("mu", 0, 3, shape=2), 1, observed=y)
    fit = as_fit(mu=y.reshape(-1, 2).mean(axis=0) + rng.normal(size=(2000, 2)) / np.sqrt(20))
    nodes = np.arange(-5, 5, 0.05)
    one, prior = stats.norm.pdf(y, nodes[:, None]), stats.norm.logpdf(nodes, 0, 3)
    expected = special.logsumexp(np.log((one + one[:, None]) / 2).sum(axis=-1) + prior + prior[:, None], b=0.05**2)
    result = pms.marginal_likelihood(model, fit, **QUIET)
    assert_near(result, expected, 0.15)
    assert "several modes" in str(result)


def test_draws_that_cannot_serve():
    X, y = simulated(20)
    model, fit, _ = regression(X, y)
    with pytest.raises(pms.ScoreError, match="do not follow this model's posterior"):
        pms.marginal_likelihood(model, regression(X, y + X[:, 1])[1], **QUIET)
    with pytest.raises(pms.ScoreError, match="too few for 20 parameters"):
        pms.marginal_likelihood(model, fit.isel(draw=slice(15)), **QUIET)
    apart = fit.posterior["beta"].values.copy()
    apart[..., 0] = np.sort(apart[..., 0], axis=None).reshape(4, -1)
    with pytest.warns(pms.ScoreWarning) as caught:
        pms.marginal_likelihood(model, as_fit(beta=apart.reshape(-1, 20)), **QUIET)
    assert any("not converged" in str(warning.message) for warning in caught)


def test_a_score_has_no_marginal_likelihood():
    with pm.Model(), pytest.raises(pms.ScoreError, match="no marginal likelihood"):
        mu = pm.Normal("mu")
        pms.ScorePotential("y", lambda v: -((v - mu) ** 2) / 2, np.linspace(-1, 1, 20))
        pms.marginal_likelihood(**QUIET)


def t_test(has_effect, noise="log", name="scale"):
    """Student's (1908) ten patients, under Jeffreys's prior on σ written in one of two ways."""
    with pm.Model() as model:
        if noise == "log":
            sigma = pt.exp(pm.Flat(name))
        else:
            sigma = pm.HalfFlat(name)
            pm.Potential("jeffreys", np.log(1 + has_effect) - pt.log(sigma))
        effect = pm.Cauchy("effect", 0, 0.5**0.5) if has_effect else 0
        pm.Normal("d", effect * sigma, sigma, observed=[1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4])
    return model


@pytest.mark.parametrize("noise", ["log", "potential"])
def test_an_improper_prior_cancels_only_if_both_models_have_it(noise):
    t = stats.ttest_1samp([1.2, 2.4, 1.3, 1.3, 0, 1, 1.8, 0.8, 4.6, 1.4], 0).statistic
    by_effect = integrate.quad(lambda e: stats.nct.pdf(t, 9, e * 10**0.5) * stats.cauchy.pdf(e, 0, 0.5**0.5), -2, 6)
    factor = pms.bayes_factor(t_test(True, noise), t_test(False, noise), method="ordinary", **QUIET)
    assert_near(factor, np.log(by_effect[0] / stats.t.pdf(t, 9)))
    assert "taken to cancel" in str(factor)
    with pytest.raises(pms.ScoreError, match="'scale' is improper"):
        pms.marginal_likelihood(t_test(True, noise), **QUIET)
    with pytest.raises(pms.ScoreError, match="same name and shape"):
        pms.bayes_factor(t_test(True, noise), t_test(False, noise, "other"), method="ordinary", **QUIET)
    assert pms.bayes_factor(t_test(True, noise), t_test(False, noise, "other"), **QUIET).log_value > 1


def test_a_selection_from_fits(tmp_path):
    X, y = simulated(3)
    found = {size: regression(X[:, :size], y, sd=100) for size in (1, 3)}
    pairs = {size: (model, fit) for size, (model, fit, _) in found.items()}
    selection = pms.select(pairs, evidence="ordinary", loo=True, **QUIET)
    assert selection.table["log_bf"][3] == pytest.approx(found[3][2] - found[1][2], abs=0.02)
    # Under Lindley's paradox, each coefficient costs log 2 when its prior's width doubles.
    np.testing.assert_allclose(selection.prior_effect["beta"], -np.log(2) * np.array([1, 3]), atol=0.08)
    assert "taken as written" in str(selection) and "The prior of 'beta' matters" in str(selection)
    columns = ["r_hat", "ess_bulk", "divergences", "elpd_loo", "loo_dse"]
    pd.testing.assert_frame_equal(
        selection.table[columns], pms.compare(pairs, loo=True, **QUIET)[columns], check_names=False
    )
    mixed = pms.average(selection, {1: pairs[1]}, var_names="beta")
    assert mixed.posterior["beta"].values.mean() == pytest.approx(pairs[1][1].posterior["beta"].values.mean(), abs=0.01)

    selection.to_datatree().to_netcdf(tmp_path / "selection.nc")
    opened = pms.Selection.from_datatree(xr.open_datatree(tmp_path / "selection.nc"))
    assert str(opened) == str(selection) and opened.prior_effect.equals(selection.prior_effect)
    with pytest.raises(pms.ScoreError, match="Pass \\(model, idata\\) pairs"):
        pms.select({size: model for size, (model, _) in pairs.items()}, loo=True, **QUIET)


def test_a_model_of_the_log_and_one_without_parameters(tmp_path):
    y = np.exp(np.random.default_rng(0).normal(size=15))
    with pm.Model() as logged:
        pm.Normal("y", pm.Normal("mu", 0, 1), 1, observed=np.log(y))
    with pm.Model() as fixed:
        pm.Exponential("y", 0.5, observed=y)
    expected = stats.multivariate_normal.logpdf(np.log(y), cov=1 + np.eye(15)) - np.log(y).sum()
    factor = pms.bayes_factor(logged, fixed, method="ordinary", response={"a": "log"}, **QUIET)
    assert_near(factor, expected - stats.expon.logpdf(y, scale=2).sum())
    result = pms.marginal_likelihood(fixed, **QUIET)
    result.to_datatree().to_netcdf(tmp_path / "result.nc")
    assert vars(pms.MarginalLikelihood.from_datatree(xr.open_datatree(tmp_path / "result.nc"))) == vars(result)


def test_bambi_s_automatic_priors_are_kept():
    X, y = simulated(1)
    model = bmb.Model("y ~ 0 + x", pd.DataFrame({"x": X[:, 0], "y": y}), priors={"sigma": 1})
    sd = float(model.parameters["mu"].terms["x"].prior.args["sigma"])
    assert_near(pms.marginal_likelihood(model, **QUIET), regression(X, y, sd)[2])
