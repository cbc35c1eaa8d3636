"""Objective Bayes factors of two normal linear models, in closed form."""

from itertools import combinations
from math import comb

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import logsumexp

from pymc_scores.errors import ScoreError, for_each
from pymc_scores.exact.design import Design, identified, independent, proper_orders
from pymc_scores.exact.recursion import log_evidence
from pymc_scores.exact.zellner import over_g
from pymc_scores.protocol.protocol import TRAINING, Request
from pymc_scores.protocol.start import first_start
from pymc_scores.results.bayes_factor import BayesFactor, check_method
from pymc_scores.validation import RandomSeed, generator

METHODS = ("partial", "intrinsic", "arithmetic", "median", "fractional", "zellner-siow")
TRAINING_SAMPLES = 2000  # all of them if there are no more than this, and otherwise this many at random


def bayes_factor(
    X_a: ArrayLike,
    X_b: ArrayLike,
    y: ArrayLike,
    *,
    method: str = "intrinsic",
    sigma: float | None = None,
    start: int | None = None,
    fraction: float | None = None,
    random_seed: RandomSeed = None,
) -> BayesFactor:
    """The Bayes factor of y ~ N(X_a β, σ²I) against y ~ N(X_b β, σ²I), under flat priors on β and log σ.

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
    method : "intrinsic", "arithmetic", "median", "partial", "fractional" or "zellner-siow"
    start, fraction, random_seed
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
    >>> bayes_factor(np.c_[x**0, x], x**0, noise, method="fractional", fraction=0.03).log_value < 0
    True
    """
    check_method(method, METHODS, start, fraction)
    designs = list(for_each({"a": X_a, "b": X_b}, lambda _, X: identified(X, y, sigma)).values())
    n, rng, sizes = len(designs[0].y), generator(random_seed), [d.X.shape[1] for d in designs]
    if method == "zellner-siow":
        if start is not None:
            raise ScoreError("The Zellner–Siow factor has a prior of its own, and no training sample. Drop start=.")
        return BayesFactor(_zellner_siow(*designs), 0.0, np.empty((0, 0), int), method)
    size = first_start(designs[0].protocol(Request(start=start)), max(design.size for design in designs))

    def log_ratio(rows: np.ndarray) -> np.ndarray:
        a, b = (log_evidence(np.column_stack([d.X, d.y])[rows], d.sigma) for d in designs)
        return a - b

    every_row, notes = np.arange(n)[None], tuple[str, ...]()
    if method == "fractional":
        fraction = size / n if fraction is None else fraction
        if sigma is None and fraction * n <= max(sizes):
            raise ScoreError(
                f"A fraction of {fraction:.3g} leaves sigma improper. Use fraction={(max(sizes) + 1) / n:.3g} or more."
            )
        value = designs[0].gain(fraction) - designs[1].gain(fraction)
        return BayesFactor(value, 0.0, np.empty((0, 0), int), method, fraction)

    is_random = method != "partial" and comb(n, min(size, n - size, 12)) > TRAINING_SAMPLES
    training = _training_samples(designs, method, size, start, rng if is_random else None)
    logs = log_ratio(every_row) - log_ratio(training)
    if method == "arithmetic":
        signs = [1] if sizes[0] > sizes[1] else [-1] if sizes[0] < sizes[1] else [1, -1]
        means = [sign * (logsumexp(sign * logs) - np.log(len(logs))) for sign in signs]
        value = float(np.mean(means))
        spread = np.mean([sign * np.exp(sign * (logs - mean)) for sign, mean in zip(signs, means)], axis=0).std()
        if len(means) > 1:
            notes = (f"Neither model is the larger. The two arithmetic means give {means[0]:.3g} and {means[1]:.3g}.",)
    elif method == "median":  # the error is half the range of the ranks one standard error either side
        low, value, high = np.quantile(logs, 0.5 + np.array([-0.5, 0, 0.5]) / np.sqrt(len(logs)))
        spread = (high - low) / 2 * np.sqrt(len(logs))
    else:
        value, spread = logs.mean(), logs.std()
    return BayesFactor(float(value), float(is_random * spread / np.sqrt(len(logs))), training, method, notes=notes)


def _zellner_siow(a: Design, b: Design) -> float:
    small, large = sorted((a, b), key=lambda design: design.size)
    (n, kept), k = small.X.shape, large.size - small.size
    both = np.column_stack([np.linalg.qr(design.X)[0] for design in (small, large)])
    if len(independent(both)) > kept + k:
        raise ScoreError('The Zellner–Siow factor needs one design to be nested in the other. Use method="fractional".')
    fit = (small.rss - large.rss) / small.sigma**2 if small.sigma else large.rss / small.rss
    value = float(over_g(n, np.array([k]), np.array([fit]), None if small.sigma else n - kept)[0][0])
    return value if large is a else -value


def _training_samples(
    designs: list[Design], method: str, size: int, given: int | None, rng: np.random.Generator | None
) -> np.ndarray:
    n = len(designs[0].y)
    if method != "partial":
        if rng is None:
            samples = np.array(list(combinations(range(n), size)), int)
        else:
            samples = np.array([rng.choice(n, size, replace=False) for _ in range(TRAINING_SAMPLES)])
        proper = np.all([design.is_proper(samples) for design in designs], axis=0)
        if proper.sum() >= (1 if rng is None else 100):
            return samples[proper]
    # Where few samples are proper, as with a rare level, the rows that they need are moved into them.
    request = Request(start=given, shuffles=0 if method == "partial" else 100, defaults=TRAINING)
    orders, size = proper_orders(designs, designs[0].protocol(request, random_seed=rng or 0))
    return orders[:, :size]
