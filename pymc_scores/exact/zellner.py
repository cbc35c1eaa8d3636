"""Bayes factors under the prior of Zellner and Siow: a g-prior with g ~ InverseGamma(½, n/2)."""

import numpy as np
from scipy.special import logsumexp


def over_g(
    n: float, k: np.ndarray, fit: np.ndarray, residual_degrees: float | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For models with k columns more than the smallest: the log factor, and the mean and variance of g/(1 + g).

    With the smallest model's `residual_degrees`, `fit` is the ratio of the residual sums of squares. Without them it
    is the gain in deviance.
    """
    signal = np.max(fit if residual_degrees is None else n / np.maximum(fit, 1e-300), initial=0)
    # The integrand is smooth in log g, √(2/k) wide, and falls as g^(−(k + 1)/2) beyond the signal's ratio to the noise.
    largest = np.max(k, initial=0) + 1
    step = min(0.4, np.sqrt(1.5 / largest))
    g = np.exp(np.arange(np.log(n / largest) - 4, np.log(n + signal) + 16, step))
    k = np.asarray(k)[:, None]
    fit = np.asarray(fit)[:, None]
    shrinkage = g / (1 + g)
    if residual_degrees is None:
        levels = (fit * shrinkage - k * np.log1p(g)) / 2
    else:
        levels = ((residual_degrees - k) * np.log1p(g) - residual_degrees * np.log1p(g * fit)) / 2
    levels += (np.log(n / (2 * np.pi * g)) - n / g) / 2
    total = logsumexp(levels, axis=1)
    mean, square = (np.exp(levels - total[:, None]) @ np.column_stack([shrinkage, shrinkage**2])).T
    return np.where(k[:, 0] > 0, total + np.log(step), 0.0), mean, np.maximum(square - mean**2, 0)
