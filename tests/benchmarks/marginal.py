"""`marginal_likelihood` against known values: `python tests/benchmarks/marginal.py FITS [model ...]`.

With 0 fits it runs the peers: `pm.sample_smc`, and for two models R's bridgesampling on our draws. That needs `Rscript`
on the path, with the conda-forge package r-bridgesampling.
"""

import logging
import subprocess
import sys
import tempfile
import time
import tracemalloc
import warnings
from functools import partial

import numpy as np
import nutpie
import pymc as pm
from scipy import special, stats

import pymc_scores as pms


def regression(columns, rows):
    rng = np.random.default_rng(columns)
    X = rng.normal(size=(rows, columns))
    y = X[:, 0] + rng.normal(size=rows)
    with pm.Model() as model:
        sigma = pm.math.sqrt(pm.InverseGamma("variance", 3, 2))
        pm.Normal("y", X @ pm.Normal("beta", 0, 2 * sigma, shape=columns), sigma, observed=y)
    return model, stats.multivariate_t(shape=2 / 3 * (np.eye(rows) + 4 * X @ X.T), df=6).logpdf(y), np.c_[y, X]


def shares():
    counts, alpha = np.array([3, 14, 17, 26]), np.array([0.5, 1, 2, 3])
    with pm.Model() as model:
        pm.Multinomial("y", 60, pm.Dirichlet("p", alpha), observed=counts)
    return model, stats.dirichlet_multinomial(alpha, 60).logpmf(counts)


def rates(groups):
    """Each group has a Poisson rate of its own, under a Gamma(4, 1) prior, and three counts."""
    rng = np.random.default_rng(groups)
    y = rng.poisson(rng.gamma(4, size=groups), (3, groups))
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 4, 1, shape=groups)[np.tile(np.arange(groups), 3)], observed=y.ravel())
    shapes = 4 + y.sum(axis=0)
    return model, (special.gammaln(shapes) - special.gammaln(4) - shapes * np.log(4)).sum() - special.gammaln(
        y + 1
    ).sum()


def schools():
    """The coaching experiments of Rubin (1981), Journal of Educational Statistics 6."""
    y, se = np.array([28, 8, -3, 7, -1, 1, 18, 12.0]), np.array([15, 10, 16, 11, 9, 11, 10, 18.0])
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu", 0, 5) + pm.HalfNormal("tau", 5) * pm.Normal("z", shape=8), se, observed=y)
    taus = np.arange(0.01, 40, 0.02)
    levels = [stats.multivariate_normal.logpdf(y, cov=25 + np.diag(se**2 + tau**2)) for tau in taus]
    return model, special.logsumexp(levels + stats.halfnorm.logpdf(taus, scale=5), b=0.02)


def trials():
    rng = np.random.default_rng(0)
    y = rng.binomial(12, special.expit(-0.5 + 0.8 * rng.normal(size=150)))
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 2) + pm.HalfNormal("tau", 1) * pm.Normal("z", shape=150)
        pm.Binomial("y", 12, logit_p=eta, observed=y)
    z, weights = special.roots_hermitenorm(60)
    a, tau = np.meshgrid(np.arange(-1.5, 0.5, 0.02), np.arange(0.01, 1.8, 0.02))
    chances = special.expit(a[..., None, None] + tau[..., None, None] * z)
    by_count = stats.binom.pmf(np.arange(13)[:, None], 12, chances) @ weights / weights.sum()
    levels = np.log(by_count) @ np.bincount(y, minlength=13) + stats.norm.logpdf(a, 0, 2) + stats.halfnorm.logpdf(tau)
    return model, special.logsumexp(levels, b=0.02**2)


MODELS = {
    "regression_2": partial(regression, 1, 20),
    "shares_3": shares,
    "schools_10": schools,
    "regression_11": partial(regression, 10, 80),
    "rates_20": partial(rates, 20),
    "regression_101": partial(regression, 100, 300),
    "trials_152": trials,
    "rates_500": partial(rates, 500),
}
RUN = {"chains": 4, "cores": 1, "progressbar": False}
IN_R = """
suppressMessages(library(bridgesampling)); set.seed(1)
rows <- as.matrix(read.table("rows")); y <- rows[, 1]; X <- rows[, -1, drop = FALSE]
draws <- as.matrix(read.table("draws")); d <- ncol(draws)
log_posterior <- function(theta, data) {
  v <- theta[1]; beta <- theta[-1]
  dgamma(1 / v, 3, 2, log = TRUE) - 2 * log(v) + sum(dnorm(beta, 0, 2 * sqrt(v), log = TRUE)) +
    sum(dnorm(y, X %*% beta, sqrt(v), log = TRUE))
}
bounds <- function(values) setNames(values, colnames(draws))
found <- bridge_sampler(draws, log_posterior = log_posterior, data = NULL, silent = TRUE,
                        lb = bounds(c(0, rep(-Inf, d - 1))), ub = bounds(rep(Inf, d)))
cat(sprintf("%.5f", c(found$logml, error_measures(found)$cv)))
"""


def timed(function, *arguments, **options):
    begin = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - begin


def ours(model, fit, seed=0):
    return pms.marginal_likelihood(model, fit, random_seed=seed, cores=1, progressbar=False)


def accuracy(model, expected, fits):
    compiled = nutpie.compile_pymc_model(model)
    results, seconds = [], []
    for seed in range(fits):
        fit = nutpie.sample(compiled, chains=4, cores=1, seed=seed + 1, progress_bar=False)
        result, spent = timed(ours, model, fit, seed)
        results.append(result)
        seconds.append(spent)
    _, fit_seconds = timed(pm.sample, model=model, nuts_sampler="nutpie", **RUN)
    error, mcse = (
        np.sqrt(np.mean(np.square(own))) for own in zip(*((r.log_value - expected, r.mcse) for r in results))
    )
    return (
        f"error {error:.4f}, mcse {mcse:.4f}, ratio {error / mcse:.2f}, "
        f"{sum(bool(r.warnings) for r in results)} warned, "
        f"{np.median(seconds):.1f} s, which is {np.median(seconds) / fit_seconds:.2f} of a fit"
    )


def peers(name, model, expected, rows=None):
    smc = pm.sample_smc(model=model, random_seed=1, chains=2, cores=1, progressbar=False)
    by_stage = smc.sample_stats["log_marginal_likelihood"].values.reshape(2, -1)
    by_chain = [np.hstack(list(stages))[-1] for stages in by_stage]
    text = f"sample_smc is off by {np.mean(by_chain) - expected:.2f}"
    if name not in ("regression_11", "regression_101"):
        return text
    fit = pm.sample(model=model, nuts_sampler="nutpie", random_seed=1, **RUN)
    draws = np.c_[fit.posterior["variance"].values.ravel(), fit.posterior["beta"].values.reshape(4000, -1)]
    with tempfile.TemporaryDirectory() as folder:
        np.savetxt(f"{folder}/rows", rows)
        np.savetxt(f"{folder}/draws", draws)
        printed = subprocess.run(["Rscript", "-e", IN_R], cwd=folder, capture_output=True, text=True, check=True).stdout
    value, error = map(float, printed.split())
    peaks = []
    for length in (250, 1000):
        tracemalloc.start()
        result = ours(model, fit.isel(draw=slice(length)))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return (
        f"{text}, R by {value - expected:.4f} (its error {error:.4f}), ours by {result.log_value - expected:.4f} (mcse "
        f"{result.mcse:.4f}); four times the draws take {peaks[1] / peaks[0]:.1f} times the memory"
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    for name in sys.argv[2:] or MODELS:
        model, expected, *rows = MODELS[name]()
        fits = int(sys.argv[1])
        print(f"{name}: {accuracy(model, expected, fits) if fits else peers(name, model, expected, *rows)}", flush=True)
