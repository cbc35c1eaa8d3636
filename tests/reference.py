"""Scores by brute force, with nothing of the package: a marginal by quadrature, then finite differences."""

import arviz as az
import numpy as np
import pymc as pm
from scipy import special

QUIET = {"progressbar": False, "cores": 1, "random_seed": 1}
PLAIN_SUM = {"weights": None, "shuffles": 0}
SCALES = {
    "real": (lambda y: y, lambda z: z, lambda z: 0),
    "log": (np.log, np.exp, lambda z: z),
    "logit": (special.logit, special.expit, lambda z: special.log_expit(z) + special.log_expit(-z)),
}


class Grid:
    """`log_joint(y, **parameters)` is the log prior plus the log likelihood, on columns of grid points."""

    def __init__(self, log_joint, **axes):
        mesh = np.meshgrid(*(np.linspace(*axis) for axis in axes.values()))
        self.log_joint, self.points = log_joint, {name: m.reshape(-1, 1) for name, m in zip(axes, mesh)}

    def __call__(self, y):
        return special.logsumexp(self.log_joint(y, **self.points))

    def draws(self, y):
        """Evenly spread posterior draws, in random order."""
        rng = np.random.default_rng(0)
        cumulative = special.softmax(self.log_joint(y, **self.points).ravel()).cumsum()
        picks = rng.permutation(np.searchsorted(cumulative, (np.arange(4000) + 0.5) / 4000))
        return as_idata(**{name: values[picks, 0] for name, values in self.points.items()})


def as_idata(**draws):
    return az.from_dict({"posterior": {k: v.reshape(4, -1, *v.shape[1:]) for k, v in draws.items()}})


def total(terms):
    return terms.reshape(len(terms), -1).sum(axis=1, keepdims=True)


def with_value(y, index, value):
    changed = np.array(y)
    changed[index] = value
    return changed


def hyvarinen(scale="real", step=1e-3):
    forward, backward, log_slope = SCALES[scale] if isinstance(scale, str) else scale

    def term(marginal, y, index):
        z = forward(y[index]) + step * np.array([-1, 0, 1])
        low, middle, high = (marginal(with_value(y, index, backward(v))) + log_slope(v) for v in z)
        return 2 * (low - 2 * middle + high) / step**2 + ((high - low) / (2 * step)) ** 2

    return term


def forward_difference(lower=0, upper=np.inf):
    def term(marginal, y, index):
        def r(v):
            if v < lower or v + 1 > upper:
                return 0
            return np.expm1(marginal(with_value(y, index, v + 1)) - marginal(with_value(y, index, v)))

        return 2 * (r(y[index]) - r(y[index] - 1)) + r(y[index]) ** 2

    return term


def root(lower=0, upper=np.inf):
    def term(marginal, y, index):
        def edge(v, other):
            k = min(v, other) - lower
            ratio = np.exp(marginal(with_value(y, index, other)) - marginal(y))
            return 4 * (k + 1) * (1 - k / (upper - lower)) * (np.sqrt(ratio) - 1)

        return sum(edge(y[index], other) for other in (y[index] - 1, y[index] + 1) if lower <= other <= upper)

    return term


def brier(states):
    def term(marginal, y, index):
        q = special.softmax([marginal(with_value(y, index, state)) for state in states])
        return q @ q - 2 * q[list(states).index(y[index])]

    return term


def joint(term, marginal, y):
    return np.reshape([term(marginal, y, index) for index in np.ndindex(y.shape)], y.shape)


def prequential(term, marginal, y, start):
    terms = np.full(y.shape, np.nan)
    for index in np.ndindex(y.shape):
        if index[0] >= start:
            terms[index] = term(marginal, y[: index[0] + 1], index)
    return terms


def linear(X, sigma=None):
    """The marginal of a regression under flat priors on the coefficients and on log sigma."""

    def marginal(y):
        rows = X[: len(y)]
        rss = ((y - rows @ np.linalg.lstsq(rows, y)[0]) ** 2).sum()
        return -rss / (2 * sigma**2) if sigma else -(len(y) - X.shape[1]) / 2 * np.log(rss)

    return marginal


def assert_matches(result, expected, name="y", tolerance=0.4):
    """The sum and each term are within `tolerance` of a typical term, and the mcse admits the miss."""
    actual, unit = result.pointwise[name].values, np.nanmean(np.abs(expected))
    np.testing.assert_allclose(actual, expected, rtol=0.05, atol=tolerance * unit)
    assert abs(np.nansum(actual - expected)) <= min(tolerance * unit, 5 * result.mcse + 0.03 * unit)


def regression_data(n=60, p=3, seed=0):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(n), rng.normal(size=(n, p - 1))])
    return X, X @ rng.normal(size=p) + rng.normal(size=n)


def regression(X, y, sigma=None, prior_sd=None):
    with pm.Model() as model:
        shape = X.shape[1]
        beta = pm.Normal("beta", 0, prior_sd, shape=shape) if prior_sd else pm.Flat("beta", shape=shape)
        pm.Normal("y", X @ beta, sigma or pm.math.exp(pm.Flat("log_sigma")), observed=y)
    return model


def regression_draws(X, y, seed=0, count=4000):
    """Exact draws of `regression` with flat priors and unknown sigma."""
    rng, (n, p) = np.random.default_rng(seed), X.shape
    fit = np.linalg.lstsq(X, y)[0]
    sigma = np.sqrt(((y - X @ fit) ** 2).sum() / rng.chisquare(n - p, count))
    spread = rng.multivariate_normal(np.zeros(p), np.linalg.inv(X.T @ X), count)
    return as_idata(beta=fit + sigma[:, None] * spread, log_sigma=np.log(sigma))


def log_evidence(X, y, power=1.0):
    """log ∫ likelihood^power of a regression, under flat priors on the coefficients and on log sigma."""
    (n, p), rss = X.shape, ((y - X @ np.linalg.lstsq(X, y)[0]) ** 2).sum()
    nu, volume = power * n - p, np.linalg.slogdet(power * X.T @ X)[1]
    return special.gammaln(nu / 2) - nu / 2 * np.log(np.pi * power * rss) - volume / 2
