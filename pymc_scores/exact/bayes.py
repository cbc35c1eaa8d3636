"""Objective Bayes factors of two normal linear models, in closed form."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from pymc_scores.errors import ScoreError, for_each
from pymc_scores.exact.design import Design, identified, independent
from pymc_scores.exact.evidence import Trained, fractional_evidence, train
from pymc_scores.exact.zellner import over_g
from pymc_scores.protocol.evidence import EvidenceRequest
from pymc_scores.results.bayes_factor import BayesFactor, factor_of
from pymc_scores.validation import RandomSeed, generator

METHODS = ("fractional", "intrinsic", "arithmetic", "median", "partial", "zellner-siow")


def bayes_factor(
    X_a: ArrayLike,
    X_b: ArrayLike,
    y: ArrayLike,
    *,
    method: str = "fractional",
    sigma: float | None = None,
    n_obs: int | None = None,
    start: int | None = None,
    fraction: float | None = None,
    random_seed: RandomSeed = None,
) -> BayesFactor:
    """The Bayes factor of y ~ N(X_a β, σ²I) against y ~ N(X_b β, σ²I), under flat priors on β and log σ.

    By default it is the fractional factor, which `exact.select` reports for the two.
    With m the marginal density, a training sample ℓ gives the partial factor [m_a(y)/m_a(y_ℓ)]/[m_b(y)/m_b(y_ℓ)].
    "partial" takes the first rows as ℓ. "intrinsic", "arithmetic" and "median" take the geometric mean, the mean
    and the median over many ℓ. As its authors advise, the arithmetic mean is of the factor for the larger model,
    and is inverted if that is b; for two of one size it is the geometric mean of the two ways. "fractional" has ∫πLᵇ in
    place of m(y_ℓ).

    "zellner-siow" is for nested designs, with p₀ and p₀ + k columns and a ratio R of their residual sums of squares.
    It is E[(1 + g)^((n − p₀ − k)/2) (1 + gR)^(−(n − p₀)/2)], for g ~ InverseGamma(½, n/2).

    Parameters
    ----------
    X_a, X_b, y, sigma
        As X, y and sigma in `linear_score`. Aliased columns count once.
    method : "fractional", "intrinsic", "arithmetic", "median", "partial" or "zellner-siow"
    n_obs, start, fraction, random_seed
        As in `pymc_scores.bayes_factor`. A minimal training sample has as many rows as the larger model has
        parameters, σ included.

    Returns
    -------
    BayesFactor

    References
    ----------
    Berger and Pericchi (1996). The intrinsic Bayes factor for model selection and prediction. Journal of the
    American Statistical Association 91, 109–122. O'Hagan (1995). Fractional Bayes factors for model comparison.
    Journal of the Royal Statistical Society B 57, 99–138. Liang, Paulo, Molina, Clyde and Berger (2008). Mixtures of g
    priors for Bayesian variable selection. Journal of the American Statistical Association 103, 410–423.

    Examples
    --------
    >>> x, noise = np.random.default_rng(0).normal(size=(2, 100))
    >>> bayes_factor(np.c_[x**0, x], x**0, noise).log_value < 0
    True
    """
    request = EvidenceRequest(method, METHODS, argument="method", n_obs=n_obs, fraction=fraction, start=start)
    designs = for_each({"a": X_a, "b": X_b}, lambda _, X: identified(X, y, sigma))
    rng = generator(random_seed)
    if method == "fractional":
        return factor_of(fractional_evidence(designs, request), "a", "b")
    if method == "zellner-siow":
        if start is not None:
            raise ScoreError("The Zellner–Siow factor has a prior of its own, and no training sample. Drop start=.")
        return BayesFactor(_zellner_siow(designs["a"], designs["b"]), 0.0, np.empty((0, 0), int), method)

    trained = train(designs, start, rng, first_rows=method == "partial")
    if method == "arithmetic":
        return _arithmetic(trained, designs["a"].size, designs["b"].size)
    logs = trained.log_evidence["a"] - trained.log_evidence["b"]
    if method == "median":
        # The error is half the range between the ranks that lie one standard error to either side.
        low, value, high = np.quantile(logs, 0.5 + np.array([-0.5, 0, 0.5]) / np.sqrt(len(logs)))
        spread = (high - low) / 2 * np.sqrt(len(logs))
    else:
        value = logs.mean()
        spread = logs.std()
    return BayesFactor(float(value), trained.error_of_mean(spread), trained.samples, method)


def _arithmetic(trained: Trained, size_a: int, size_b: int) -> BayesFactor:
    """The mean is taken of the factor for the larger model, or both ways if neither is larger."""
    logs = trained.log_evidence["a"] - trained.log_evidence["b"]
    signs = [1, -1] if size_a == size_b else [np.sign(size_a - size_b)]
    means = [sign * (logsumexp(sign * logs) - np.log(len(logs))) for sign in signs]
    spread = np.mean([sign * np.exp(sign * (logs - mean)) for sign, mean in zip(signs, means)], axis=0).std()
    notes: tuple[str, ...] = ()
    if len(means) > 1:
        notes = (f"Neither model is the larger. The two arithmetic means give {means[0]:.3g} and {means[1]:.3g}.",)
    return BayesFactor(float(np.mean(means)), trained.error_of_mean(spread), trained.samples, "arithmetic", notes=notes)


def _zellner_siow(a: Design, b: Design) -> float:
    small, large = sorted((a, b), key=lambda design: design.size)
    (n, kept) = small.X.shape
    k = large.size - small.size
    both = np.column_stack([np.linalg.qr(design.X)[0] for design in (small, large)])
    if len(independent(both)) > kept + k:
        raise ScoreError('The Zellner–Siow factor needs one design to be nested in the other. Use method="fractional".')
    fit = (small.rss - large.rss) / small.sigma**2 if small.sigma else large.rss / small.rss
    value = float(over_g(n, np.array([k]), np.array([fit]), None if small.sigma else n - kept)[0][0])
    return value if large is a else -value
