"""Objective Bayes factors against quadrature and conjugate forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import reference as ref
from reference import QUIET
from scipy import special, stats

import pymc_scores as pms

X, Y = ref.regression_data(12, 1, seed=2)
NONE = X[:, :0]


def log_ratio(y, power=1.0):
    """A free mean against a mean of zero, by quadrature."""
    mu, sigma = np.meshgrid(np.sinh(np.linspace(-9, 9, 1201)), np.exp(np.linspace(-6, 9, 301)))

    def log_likelihood(mu, sigma):
        return power * stats.norm.logpdf(y[:, None, None], mu, sigma).sum(axis=0)

    free = special.logsumexp(log_likelihood(mu, sigma), b=np.hypot(1, mu) * 0.015)
    return free - special.logsumexp(log_likelihood(0, sigma[:, :1]))


def test_closed_forms_against_quadrature():
    partial = pms.exact.bayes_factor(X, NONE, Y, method="partial", start=4)
    assert partial.log_value == pytest.approx(log_ratio(Y) - log_ratio(Y[:4]), abs=1e-4)
    fractional = pms.exact.bayes_factor(X, NONE, Y, method="fractional", fraction=0.3)
    assert fractional.log_value == pytest.approx(log_ratio(Y) - log_ratio(Y, 0.3), abs=1e-4)


def test_the_three_means_over_all_minimal_samples():
    """Two values give the factor π(y₁² + y₂²)/|y₁ − y₂|."""
    i, j = np.triu_indices(12, 1)
    logs = log_ratio(Y) - np.log(np.pi * (Y[i] ** 2 + Y[j] ** 2) / np.abs(Y[i] - Y[j]))
    expected = {"intrinsic": logs.mean(), "arithmetic": np.log(np.exp(logs).mean()), "median": np.median(logs)}
    for method, value in expected.items():
        one, other = (pms.exact.bayes_factor(*pair, Y, method=method, start=2) for pair in ((X, NONE), (NONE, X)))
        assert one.log_value == pytest.approx(value, abs=1e-4) == -other.log_value
        assert one.mcse == 0 and len(one.training) == 66


@pytest.mark.parametrize("method", ["intrinsic", "arithmetic", "median"])
def test_the_error_of_random_samples(method):
    x, y = ref.regression_data(60, 2)
    found = [pms.exact.bayes_factor(x, x[:, :1], y, method=method, start=12, random_seed=s) for s in range(80)]
    assert np.std([f.log_value for f in found]) == pytest.approx(np.mean([f.mcse for f in found]), rel=0.35)


@pytest.mark.parametrize("method", ["partial", "intrinsic", "fractional"])
def test_poisson_against_geometric(method):
    y = np.random.default_rng(0).poisson(3, 40)
    with pm.Model() as poisson:
        pm.Poisson("y", pt.exp(pm.Flat("a")), observed=y)
    with pm.Model() as geometric:
        pm.NegativeBinomial("y", mu=pt.exp(pm.Flat("a")), alpha=1, observed=y)

    def ratio(v, b=1.0):
        n, total = b * len(v), b * v.sum()
        return special.gammaln(total) - total * np.log(n) - b * special.gammaln(v + 1).sum() - special.betaln(total, n)

    found = pms.bayes_factor(poisson, geometric, method=method, **QUIET)
    base = ratio(y, 1 / 40) if method == "fractional" else np.mean([ratio(y[rows]) for rows in found.training])
    assert found.log_value == pytest.approx(ratio(y) - base, abs=0.06) and 0 < found.mcse < 0.3
    assert f"Log {method} Bayes factor of 'a' against 'b'" in repr(found)


def test_the_fraction_counts_the_jacobian_of_a_response():
    x, z = ref.regression_data(40, 1)
    with pm.Model() as lognormal:
        pm.LogNormal("y", pm.Flat("a"), pt.exp(pm.Flat("s")), observed=np.exp(z))
    options = {"method": "fractional", "response": {"b": "log"}}
    assert pms.bayes_factor(lognormal, ref.regression(x, z), **options, **QUIET).log_value == pytest.approx(0, abs=0.1)


def test_a_series_has_no_random_training_samples():
    with pm.Model() as series:
        pm.AR("y", pm.Flat("rho", shape=1), init_dist=pm.Normal.dist(), observed=Y)
    partial, intrinsic = (
        pms.bayes_factor(series, ref.regression(X, Y, 1), method=method, particles=64, **QUIET)
        for method in ("partial", "intrinsic")
    )
    assert (intrinsic.method, intrinsic.log_value) == ("partial", partial.log_value)
    assert "only training sample is the first rows" in intrinsic.notes[0]


def test_the_start_of_a_fraction_counts_observations():
    successes, models = np.array([4, 12]), []
    for size in (2, 1):
        with pm.Model() as model:
            pm.Binomial("y", 20, pm.Beta("p", 1, 1, shape=size), observed=successes)
        models.append(model)
    assert pms.bayes_factor(*models, start=10, **QUIET).fraction == 10 / 40
    assert pms.bayes_factor(*models, n_obs=8, **QUIET).fraction == 2 / 8
    assert pms.exact.bayes_factor(X, NONE, Y, start=3, n_obs=6).log_value == pytest.approx(
        log_ratio(Y) - log_ratio(Y, 0.5), abs=1e-4
    )


def test_a_start_of_nothing_finds_no_evidence_in_noise():
    with pytest.raises(pms.ScoreError, match="start=0 must be at least 1.*Leave it out"):
        pms.exact.bayes_factor(X, NONE, Y, sigma=1.0, start=0)
    assert pms.exact.bayes_factor(X, NONE, Y, sigma=1.0).fraction == 1 / 12


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "posterior"}, "unknown"),
        ({"method": "intrinsic", "fraction": 0.5}, "belongs to"),
        ({"method": "partial", "n_obs": 5}, "n_obs= sets the fraction"),
        ({"n_obs": 2}, "would take all of n_obs=2"),
        ({"n_obs": 2.5}, "whole number"),
        ({"start": 1}, "start=1 must be at least 2"),
        ({"start": 12}, "less than all 12"),
        ({"start": 4, "fraction": 0.5}, "only one of"),
        ({"method": "fractional", "fraction": 1.5}, "between 0 and 1"),
        ({"method": "fractional", "fraction": 0.05}, "improper"),
        ({"method": "partial", "start": 1}, "improper"),
    ],
)
def test_refusal(options, cause):
    with pytest.raises(pms.ScoreError, match=cause):
        pms.exact.bayes_factor(X, NONE, Y, **options)
    with pytest.raises(pms.ScoreError, match=cause):
        pms.bayes_factor(ref.regression(X, Y), ref.regression(X, Y, 1), **options, **QUIET)


@pytest.mark.filterwarnings("ignore::pymc_scores.ScoreWarning")
def test_the_error_of_an_exact_intrinsic_factor_is_its_scatter_over_seeds():
    X, y = ref.regression_data(60, 3)
    designs = {"full": X, "small": X[:, :2]}
    tables = [pms.exact.select(designs, y, evidence="intrinsic", random_seed=seed).table for seed in range(40)]
    scatter = np.std([table["log_bf"].min() for table in tables])
    assert np.mean([table["mcse_log_bf"].max() for table in tables]) == pytest.approx(scatter, rel=0.3)
