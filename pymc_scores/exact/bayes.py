"""Objective Bayes factors of two normal linear models, in closed form.

Under flat priors the ordinary Bayes factor is undefined, and each method here gets round that in its own way. The
fractional factor spends a small power of the likelihood on making the priors proper. The partial factor spends a few
rows, a *training sample*, and the intrinsic factors average over many such samples. The Zellner–Siow factor gives the
extra coefficients of the larger model a proper Cauchy prior.
"""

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

    With m the marginal density, a training sample ℓ gives the partial factor [m_a(y)/m_a(y_ℓ)]/[m_b(y)/m_b(y_ℓ)].
    "partial" takes the first rows as ℓ. "intrinsic", "arithmetic" and "median" take the geometric mean, the mean
    and the median over many ℓ. As Berger and Pericchi advise, the arithmetic mean is of the factor in favour of the
    larger model, and is inverted if that is model b. For two models of one size it is taken both ways, and the two
    logs are averaged.

    "fractional", the default, is the factor that `exact.select` reports for the two models. In place of m(y_ℓ) it has
    the integral of the prior times the likelihood, with the likelihood raised to the power `fraction`.

    "zellner-siow" is for nested designs, with n rows and with p₀ and p₀ + k columns. Let R be the larger model's
    residual sum of squares over the smaller's. With σ unknown, the factor in favour of the larger model is
    E[(1 + g)^((n − p₀ − k)/2) (1 + gR)^(−(n − p₀)/2)], for g ~ InverseGamma(½, n/2).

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
    rng = generator(random_seed)  # This also refuses a bad seed, even if the method draws nothing.
    if method == "fractional":
        return factor_of(fractional_evidence(designs, request), "a", "b")
    if method == "zellner-siow":
        if start is not None:
            raise ScoreError("The Zellner–Siow factor has a prior of its own, and no training sample. Drop start=.")
        log_value = _zellner_siow(designs["a"], designs["b"])
        return BayesFactor(log_value, mcse=0.0, training=np.empty((0, 0), int), method=method)

    trained = train(designs, start, rng, first_rows=method == "partial")
    if method == "arithmetic":
        return _arithmetic(trained, designs["a"].size, designs["b"].size)
    log_factors = trained.log_evidence["a"] - trained.log_evidence["b"]
    if method == "median":
        # The share of N samples below the true median has a standard error of 0.5/√N. So the median's own error is
        # half the distance between the quantiles that far to either side. It is multiplied by √N here, because
        # `error_of_mean` divides by √N.
        root_count = np.sqrt(len(log_factors))
        low, value, high = np.quantile(log_factors, 0.5 + np.array([-0.5, 0, 0.5]) / root_count)
        spread = (high - low) / 2 * root_count
    else:
        value = log_factors.mean()
        spread = log_factors.std()
    return BayesFactor(float(value), trained.error_of_mean(spread), trained.samples, method)


def _arithmetic(trained: Trained, size_a: int, size_b: int) -> BayesFactor:
    """The arithmetic intrinsic factor of a against b, for models with these numbers of parameters.

    The mean over the training samples is of the factor in favour of the larger model, and is inverted if that is b. If
    neither is larger, it is taken both ways, and the two logs are averaged.
    """
    log_factors = trained.log_evidence["a"] - trained.log_evidence["b"]
    # A sign of 1 averages the factor of a against b, and −1 that of b against a.
    signs = [1, -1] if size_a == size_b else [np.sign(size_a - size_b)]
    estimates = []
    influences = []
    for sign in signs:
        log_mean = logsumexp(sign * log_factors) - np.log(len(log_factors))
        estimates.append(sign * log_mean)
        # By the delta method, each sample moves the log of a mean in proportion to its factor over that mean.
        influences.append(sign * np.exp(sign * log_factors - log_mean))
    mcse = trained.error_of_mean(np.mean(influences, axis=0).std())
    notes: tuple[str, ...] = ()
    if size_a == size_b:
        one_way, other_way = estimates
        notes = (f"Neither model is the larger. The two arithmetic means give {one_way:.3g} and {other_way:.3g}.",)
    return BayesFactor(float(np.mean(estimates)), mcse, trained.samples, method="arithmetic", notes=notes)


def _zellner_siow(a: Design, b: Design) -> float:
    """The log Zellner–Siow factor of a against b, one of which must be nested in the other."""
    small, large = sorted((a, b), key=lambda design: design.size)
    n, n_shared = small.X.shape
    n_extra = large.size - small.size
    # The designs are nested if the two together span no more than the larger does.
    both = np.column_stack([np.linalg.qr(design.X).Q for design in (small, large)])
    if len(independent(both)) > n_shared + n_extra:
        raise ScoreError('The Zellner–Siow factor needs one design to be nested in the other. Use method="fractional".')
    # `over_g` takes the ratio of the residual sums of squares if σ is unknown, and the drop in deviance if it is known.
    if small.sigma is None:
        fit = large.rss / small.rss
        residual_degrees = n - n_shared
    else:
        fit = (small.rss - large.rss) / small.sigma**2
        residual_degrees = None
    log_factors, _, _ = over_g(n, np.array([n_extra]), np.array([fit]), residual_degrees)
    for_larger = float(log_factors[0])
    return for_larger if large is a else -for_larger
