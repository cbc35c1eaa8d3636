"""How often each criterion picks the true model: `python tests/benchmarks/selection.py SETS [family ...]`.

Every criterion sees the same data sets. Normal linear families use the closed form of `select`, and
twenty times as many data sets. PSIS-LOO uses importance-resampled draws from a Student t at the posterior's mode.
"""

import itertools
import logging
import sys
import warnings
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from arviz_stats.base import array_stats
from scipy import optimize, special, stats

import pymc_scores as pms

QUIET = {"progressbar": False, "cores": 1, "random_seed": 0}
FIRST_SEED = 2026  # nothing was tuned on the data sets from this one
SIZES, EFFECTS = (40, 150), {"faint": 3.0, "clear": 5.0}  # effects in standard errors
CRITERIA = ("select", "score", "BIC", "AIC", "LOO", "true kept", "false ruled out")


@dataclass
class Candidate:
    """`terms` maps parameter vectors in rows to each observation's log likelihood."""

    size: int
    terms: object
    model: object  # a design matrix, or a function that fills a PyMC model
    log_prior: object = lambda theta: 0
    held_out: object = None  # each observation's log density given the others, where that is not `terms`
    sigma: object = None  # 1 if each row's is known, and the design and the response are divided by it


def normal_linear(X, y):
    def terms(theta):
        return -(((y - theta[:, :-1] @ X.T) / np.exp(theta[:, -1:])) ** 2) / 2 - theta[:, -1:]

    return Candidate(X.shape[1] + 1, terms, X)


def linear_subsets(rng, n, z, present):
    X = np.c_[np.ones(n), rng.normal(size=(n, 3))]
    truth = tuple(range(1, 1 + present * rng.integers(1, 4)))
    y = X[:, truth].sum(axis=1) * z / np.sqrt(n) + rng.normal(size=n)
    subsets = (s for k in range(4) for s in itertools.combinations((1, 2, 3), k))
    return {s: normal_linear(X[:, (0, *s)], y) for s in subsets}, y, truth


def ar_order(rng, n, z, present):
    y, rho = rng.normal(size=n + 53), [0.6, -present * z / np.sqrt(n + z**2)]
    for t in range(2, len(y)):
        y[t] += rho[0] * y[t - 1] + rho[1] * y[t - 2]
    lags = np.column_stack([np.ones(n), *(y[53 - k : -k] for k in (1, 2, 3))])
    return {k: normal_linear(lags[:, : k + 1], y[53:]) for k in (1, 2, 3)}, y[53:], 1 + present


def nested(x, terms, likelihood):
    """Two models with flat priors: a level, and a line in x."""

    def candidate(X):
        return Candidate(
            X.shape[1], lambda theta: terms(theta @ X.T), lambda: likelihood(X @ pm.Flat("b", shape=X.shape[1]))
        )

    return {0: candidate(np.c_[x**0]), 1: candidate(np.c_[x**0, x])}


def poisson(rng, n, z, present):
    x, exposure = rng.normal(size=n), rng.lognormal(1, 0.7, n)
    y = rng.poisson(exposure * np.exp(present * z / np.sqrt(exposure.sum()) * x))
    models = nested(
        x, lambda eta: y * eta - exposure * np.exp(eta), lambda eta: pm.Poisson("y", exposure * pt.exp(eta), observed=y)
    )
    return models, y, present


def logistic(rng, n, z, present):
    x = rng.normal(size=n)
    y = rng.binomial(1, special.expit(present * 2 * z / np.sqrt(n) * x))
    return (
        nested(
            x, lambda eta: special.log_expit((2 * y - 1) * eta), lambda eta: pm.Bernoulli("y", logit_p=eta, observed=y)
        ),
        y,
        present,
    )


def unequal_variances(rng, n, z, present):
    x, sigma = rng.normal(size=n), rng.lognormal(0, 0.7, n)
    y = present * z / np.linalg.norm(x / sigma) * x + sigma * rng.normal(size=n)
    y = y / sigma

    def candidate(X):
        return Candidate(X.shape[1], lambda theta: -((y - theta @ X.T) ** 2) / 2, X, sigma=1)

    return {0: candidate(np.c_[1 / sigma]), 1: candidate(np.c_[1 / sigma, x / sigma])}, y, present


def variance_component(rng, n, z, present):
    """Ten groups. BIC and AIC take the likelihood with the effects integrated out."""
    size, group = n // 10, np.arange(n) % 10
    y = present * np.sqrt(z**2 / 4 / size) * rng.normal(size=10)[group] + rng.normal(size=n)

    def given(theta, others):
        """Each row's log density given those of its group that `others` marks."""
        mask = others & (group[:, None] == group)
        noise, residuals = np.exp(2 * theta[:, 1:2]), y - theta[:, :1]
        variance = 1 / (np.exp(-2 * theta[:, 2:]) + mask.sum(axis=1) / noise)
        errors = residuals - variance * (residuals @ mask.T) / noise
        return -(errors**2 / (noise + variance) + np.log(noise + variance)) / 2

    def pooled():
        pm.Normal("y", pm.Flat("mu"), pt.exp(pm.Flat("log_sigma")), observed=y)

    def varying():
        effects = pm.Normal("effect", pm.Flat("mu"), pm.HalfNormal("tau"), shape=10)
        pm.Normal("y", effects[group], pt.exp(pm.Flat("log_sigma")), observed=y)

    larger = Candidate(
        3,
        lambda theta: given(theta, np.tri(n, k=-1, dtype=bool)),
        varying,
        lambda theta: theta[:, 2] - np.exp(2 * theta[:, 2]) / 2,
        lambda theta: given(theta, ~np.eye(n, dtype=bool)),
    )
    return {0: Candidate(2, normal_linear(np.ones((n, 1)), y).terms, pooled), 1: larger}, y, present


def fixed_or_hierarchical(rng, n, z, present):
    """Groups of five, with known noise. Fixed effects are spread far wider than the hierarchy's prior expects."""
    count = n // 5
    group = np.arange(n) % count
    effects = np.linspace(-4 * z, 4 * z, count) if present else z / 2 / np.sqrt(5) * rng.normal(size=count)
    y = effects[group] + rng.normal(size=n)

    def given(theta, others):
        mask = others & (group[:, None] == group)
        residuals = y - theta[:, :1]
        variance = 1 / (np.exp(-2 * theta[:, 1:]) + mask.sum(axis=1))
        errors = residuals - variance * (residuals @ mask.T)
        return -(errors**2 / (1 + variance) + np.log(1 + variance)) / 2

    def hierarchical():
        pm.Normal("y", pm.Normal("effect", pm.Flat("mu"), pm.HalfNormal("tau"), shape=count)[group], 1, observed=y)

    def fixed():
        pm.Normal("y", pm.Flat("effect", shape=count)[group], 1, observed=y)

    def fixed_given_the_others(theta):
        others = (np.bincount(group, y)[group] - y) / 4
        return np.tile(-((y - others) ** 2 / 1.25 + np.log(1.25)) / 2, (len(theta), 1))

    candidates = {
        0: Candidate(
            2,
            lambda theta: given(theta, np.tri(n, k=-1, dtype=bool)),
            hierarchical,
            lambda theta: theta[:, 1] - np.exp(2 * theta[:, 1]) / 2,
            lambda theta: given(theta, ~np.eye(n, dtype=bool)),
        ),
        # Importance sampling is poor in thirty dimensions, so LOO is exact here.
        1: Candidate(count, lambda theta: -((y - theta[:, group]) ** 2) / 2, fixed, held_out=fixed_given_the_others),
    }
    return candidates, y, present


def twelve_rows(rng, n, z, present):
    return linear_subsets(rng, 12, z, present)


def not_nested(rng, n, z, present):
    """Each family is true in a third of the sets. The larger its coefficient of variation, the clearer that is."""
    shape, truth = {3.0: 4.0, 5.0: 1.5}[z], int(rng.integers(3))
    y = [rng.gamma(shape, size=n), rng.lognormal(0, shape**-0.5, n), rng.weibull(shape**0.5, n)][truth]
    families = [
        (lambda a, b: stats.gamma.logpdf(y, a, scale=1 / b), lambda a, b: pm.Gamma("y", a, b, observed=y)),
        (lambda a, b: stats.lognorm.logpdf(y, a, scale=b), lambda a, b: pm.LogNormal("y", pt.log(b), a, observed=y)),
        (lambda a, b: stats.weibull_min.logpdf(y, a, scale=b), lambda a, b: pm.Weibull("y", a, b, observed=y)),
    ]

    def candidate(logpdf, likelihood):
        return Candidate(
            2,
            lambda theta: logpdf(np.exp(theta[:, :1]), np.exp(theta[:, 1:])),
            lambda: likelihood(pt.exp(pm.Flat("a")), pt.exp(pm.Flat("b"))),
        )

    return {k: candidate(*pair) for k, pair in enumerate(families)}, y, truth


def classical(candidate, n, rng):
    """BIC, AIC and −2 elpd_loo."""

    def log_posterior(theta):
        return candidate.terms(theta).sum(axis=1) + candidate.log_prior(theta)

    zero, d = np.zeros(candidate.size), candidate.size
    deviance = 2 * optimize.minimize(lambda theta: -candidate.terms(theta[None]).sum(), zero).fun
    mode = optimize.minimize(lambda theta: -log_posterior(theta[None])[0], zero)
    proposal = stats.multivariate_t(mode.x, 1.5 * (mode.hess_inv + mode.hess_inv.T) / 2, df=5)
    draws = proposal.rvs(4000, rng).reshape(-1, d)
    weights = special.softmax(np.nan_to_num(log_posterior(draws), nan=-np.inf) - proposal.logpdf(draws))
    draws = draws[np.searchsorted(weights.cumsum(), (np.arange(1000) + 0.5) / 1000)]
    terms = (candidate.held_out or candidate.terms)(draws).T
    log_weights = array_stats.psislw(terms, r_eff=1.0)[0] if np.ptp(terms, axis=1).any() else -np.log(len(draws))
    elpd = special.logsumexp(log_weights + terms, axis=1).sum()
    return deviance + d * np.log(n), deviance + 2 * d, -2 * elpd


def picks(candidates, y, truth, rng):
    if isinstance(candidates[truth].model, np.ndarray):
        designs = {name: c.model for name, c in candidates.items()}
        selection = pms.exact.select(designs, y, sigma=candidates[truth].sigma, random_seed=0)
    else:
        models = {}
        for name, candidate in candidates.items():
            with pm.Model() as models[name]:
                candidate.model()
        selection = pms.select(models, **QUIET)
    others = np.nanargmin([classical(c, len(y), rng) for c in candidates.values()], axis=0)
    chosen = [selection.best, selection.table["score"].idxmin(), *(list(candidates)[k] for k in others)]
    ruled_out = np.mean([name not in selection.contenders for name in candidates if name != truth])
    return [*(name == truth for name in chosen), truth in selection.contenders, ruled_out]


FAMILIES = [
    linear_subsets,
    ar_order,
    poisson,
    logistic,
    unequal_variances,
    variance_component,
    twelve_rows,
    not_nested,
    fixed_or_hierarchical,
]
CLOSED_FORMS = [linear_subsets, ar_order, unequal_variances, twelve_rows]

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.getLogger("pymc").setLevel(logging.ERROR)
    for family in (f for f in FAMILIES if f.__name__ in sys.argv or len(sys.argv) == 2):
        sets, hits = int(sys.argv[1]) * (20 if family in CLOSED_FORMS else 1), {}
        for (n, effect), k in itertools.product(itertools.product(SIZES, EFFECTS), range(sets)):
            rng = np.random.default_rng([FIRST_SEED, FAMILIES.index(family), n, int(EFFECTS[effect]), k])
            try:
                found = picks(*family(rng, n, EFFECTS[effect], k % 2), rng)
            except pms.ScoreError as error:
                print(f"{family.__name__}, n = {n}, {effect}, set {k} was refused: {error}")
                continue
            for cell in ((n, effect), ("even sets", "odd sets")[k % 2], "all"):
                hits.setdefault(cell, []).append(found)
        for cell, rows in hits.items():
            own = np.array(rows, float)
            shares = ", ".join(f"{name} {share:.3f}" for name, share in zip(CRITERIA, own.mean(axis=0)))
            error = stats.sem(own[:, 0] - own[:, 2])
            print(f"{family.__name__} {cell}, {len(own)} sets: {shares}; se of select − BIC {error:.3f}", flush=True)
