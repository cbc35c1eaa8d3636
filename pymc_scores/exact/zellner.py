"""Bayes factors of nested regressions under the prior of Zellner and Siow, by numerical integration.

A g-prior gives a model's extra coefficients a Normal prior with mean 0, and with g times the covariance of their
estimates. For a fixed g the Bayes factor against the model without them has a closed form, and the posterior mean
shrinks their estimates by g/(1 + g). Zellner and Siow's Cauchy prior is the mixture over g ~ InverseGamma(½, n/2). So
one integral remains, which is taken as a sum over an even grid in log g.

Liang, Paulo, Molina, Clyde and Berger (2008). Mixtures of g priors for Bayesian variable selection. Journal of the
American Statistical Association 103, 410–423.
"""

import numpy as np
from scipy.special import logsumexp

# With k extra columns, the integrand has a peak about √(2/k) wide in log g. The grid's step is a little under that
# width, √(STEP_SCALE/(k + 1)), and never over LONGEST_STEP.
STEP_SCALE = 1.5
LONGEST_STEP = 0.4
# The grid reaches this far in log g beyond where the peak can lie. Below it the prior falls as exp(−n/2g). Above it
# the integrand falls only as g^(−(k + 1)/2), so that side needs more room.
MARGIN_BELOW = 4
MARGIN_ABOVE = 16
LEAST_RATIO = 1e-300  # This stands in for the ratio of sums of squares of an exact fit, which is 0.


def over_g(
    n: float, k: np.ndarray, fit: np.ndarray, residual_degrees: float | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each model's log Bayes factor against a base model, and its posterior mean and variance of g/(1 + g).

    Parameters
    ----------
    n : float
        The number of observations.
    k : array of shape (models,)
        How many more columns each model has than the base model, which is nested in them all.
    fit : array of shape (models,)
        If `residual_degrees` is given, each model's residual sum of squares over the base model's. If not, the base
        model's deviance minus each model's.
    residual_degrees : float, optional
        The base model's residual degrees of freedom, if the variance of the noise is unknown.
    """
    g, step = _grid(n, k, fit, residual_degrees)
    k = np.asarray(k)[:, None]
    fit = np.asarray(fit)[:, None]
    shrinkage = g / (1 + g)
    if residual_degrees is None:
        log_factor_given_g = (fit * shrinkage - k * np.log1p(g)) / 2
    else:
        log_factor_given_g = ((residual_degrees - k) * np.log1p(g) - residual_degrees * np.log1p(g * fit)) / 2
    log_prior_of_log_g = (np.log(n / (2 * np.pi * g)) - n / g) / 2
    log_integrand = log_factor_given_g + log_prior_of_log_g
    log_sum = logsumexp(log_integrand, axis=1)
    log_factor = np.where(k[:, 0] > 0, log_sum + np.log(step), 0.0)

    posterior = np.exp(log_integrand - log_sum[:, None])
    mean, mean_square = (posterior @ np.column_stack([shrinkage, shrinkage**2])).T
    return log_factor, mean, np.maximum(mean_square - mean**2, 0)


def _grid(n: float, k: np.ndarray, fit: np.ndarray, residual_degrees: float | None) -> tuple[np.ndarray, float]:
    """Values of g that cover the integrands of all the models, and the step between their logs."""
    # A model that fits much better than the base model has its peak at a large g, up to about this ratio.
    signal_to_noise = fit if residual_degrees is None else n / np.maximum(fit, LEAST_RATIO)
    largest_k = np.max(k, initial=0)
    step = min(LONGEST_STEP, np.sqrt(STEP_SCALE / (largest_k + 1)))
    lowest = np.log(n / (largest_k + 1)) - MARGIN_BELOW
    highest = np.log(n + np.max(signal_to_noise, initial=0)) + MARGIN_ABOVE
    return np.exp(np.arange(lowest, highest, step)), step
