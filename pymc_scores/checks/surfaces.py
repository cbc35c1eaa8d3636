"""Integrate a density over the simplex or the unit sphere, by importance sampling, to see whether it is normalised.

Both functions return the log of the integral and its standard error, or two NaNs if sampling gives no reliable answer.
Both take the observed data as `rows`, of shape (n, d). `searches` sets the effort spent on the proposal. On the simplex
it is the number of climbs to a mode. On the sphere, each search buys two rounds of adaptation, up to `MOST_ROUNDS`.
"""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import gammaln, log_softmax, softmax

from pymc_scores.checks.integrals import importance_estimate, log_normaliser

LARGEST_EXPONENT = 700  # A share whose log is below minus this number is about to underflow.

# On the sphere, the proposal is adapted in rounds of a few draws, and the integral is then taken from many.
MOST_ROUNDS = 40
DRAWS_PER_ROUND = 2000
FINAL_DRAWS = 40_000
CHUNK = 1000  # The number of draws that are passed to the density at once.
CAPPED_PER_DIMENSION = 10  # While adapting, this many times d of the largest weights are cut to the least of them.
RIDGE = 1e-12  # This is added to the diagonal of the proposal's covariance, to keep it positive definite.

# A function of points, of shape (n, d), and an order. It returns [log densities] for order 0, and [log densities,
# gradients] for order 1.
type LogDensity = Callable[[np.ndarray, int], Sequence[np.ndarray]]


def over_simplex(log_density: LogDensity, rows: np.ndarray, searches: int) -> tuple[float, float]:
    """The log integral over the simplex, and its standard error.

    A point's d coordinates are *shares*, which add up to 1. The logs of the ratios of each share to the last one range
    over all of Rᵈ⁻¹, so the integral is taken in them. The Jacobian is the product of the shares.
    """

    def in_log_ratios(z: np.ndarray) -> list[np.ndarray]:
        log_shares = log_softmax(np.pad(z, ((0, 0), (0, 1))), axis=1)
        shares = np.exp(log_shares)
        log_q, gradient = log_density(shares, 1)
        is_representable = log_shares.min(axis=1) > -LARGEST_EXPONENT
        with_jacobian = np.where(is_representable, log_q + log_shares.sum(axis=1), -np.inf)
        # Off the simplex, the density that we are given is q(y/Σy)/(Σy)ᵈ. Its product with the Jacobian does not change
        # when y is rescaled, so the chain rule needs no term for keeping the sum at one.
        slopes = gradient * shares + 1
        return [with_jacobian, slopes[:, :-1]]

    ratios = np.log(rows[:, :-1] / rows[:, -1:])
    spread = np.where(ratios.std(axis=0) > 0, ratios.std(axis=0), 1.0)
    return log_normaliser(in_log_ratios, ratios, spread, searches)


def over_sphere(log_density: LogDensity, rows: np.ndarray, searches: int) -> tuple[float, float]:
    """The log integral over the unit sphere, and its standard error.

    The proposal is the direction of a Normal vector with mean zero. Its covariance is adapted to the density, and can
    gather the draws at a pair of opposite poles or around an equator. A tenth of the draws are uniform on the sphere,
    so that no region is missed.
    """
    rng = np.random.default_rng(0)
    d = rows.shape[1]
    log_area = np.log(2) + d / 2 * np.log(np.pi) - gammaln(d / 2)

    def sample(covariance: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Unit vectors x from the proposal, with x′·covariance⁻¹·x and the log importance weight of each."""
        root = np.linalg.cholesky(covariance)
        n_uniform = count // 10
        x = rng.normal(size=(count, d))
        x[n_uniform:] = x[n_uniform:] @ root.T
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        quadratic_forms = ((x @ np.linalg.inv(root).T) ** 2).sum(axis=1)
        log_ratio_to_uniform = -np.log(np.diag(root)).sum() - d / 2 * np.log(quadratic_forms)
        # The proposal is a mixture, with the weight 0.1 on the uniform distribution and 0.9 on the adapted one.
        log_proposal = np.logaddexp(np.log(0.1), np.log(0.9) + log_ratio_to_uniform) - log_area
        log_q = np.concatenate([log_density(chunk, 0)[0] for chunk in np.array_split(x, count // CHUNK)])
        return x, quadratic_forms, np.where(np.isnan(log_q), -np.inf, log_q) - log_proposal

    covariance = np.eye(d)
    with np.errstate(all="ignore"):
        for _ in range(min(2 * searches, MOST_ROUNDS)):
            x, quadratic_forms, log_weights = sample(covariance, DRAWS_PER_ROUND)
            if not np.isfinite(log_weights.max()):
                return np.nan, np.nan
            # Capping the weights keeps one lucky draw from deciding the covariance. The cap itself must be finite.
            cap = max(np.sort(log_weights)[-CAPPED_PER_DIMENSION * d], -1e300)
            weights = softmax(np.minimum(log_weights, cap))
            # This is one step of Tyler's fixed-point iteration, which fits a covariance to directions.
            covariance = (x.T * weights / quadratic_forms) @ x
            covariance = covariance / np.trace(covariance) + RIDGE * np.eye(d)
        _, _, log_weights = sample(covariance, FINAL_DRAWS)
        return importance_estimate(log_weights)
