"""The integral of a density over the simplex or the sphere, by importance sampling."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy.special import gammaln, log_softmax, logsumexp, softmax

from pymc_scores.checks.integrals import MAX_ERROR, log_normaliser

LARGEST_EXPONENT = 700  # a share with a more negative log underflows

type Row = Callable[[np.ndarray, int], Sequence[np.ndarray]]  # rows, order -> log densities[, gradients]


def over_simplex(log_density: Row, rows: np.ndarray, searches: int) -> tuple[float, float]:
    """The log integral and its standard error, or NaN, from the log ratios to the last share."""

    def in_log_ratios(z: np.ndarray) -> list[np.ndarray]:
        logs = log_softmax(np.pad(z, ((0, 0), (0, 1))), axis=1)
        shares = np.exp(logs)
        log_q, gradient = log_density(shares, 1)
        # The density is continued off the simplex so that this is already its slope along the simplex.
        return [
            np.where(logs.min(axis=1) > -LARGEST_EXPONENT, log_q + logs.sum(axis=1), -np.inf),
            (gradient * shares + 1)[:, :-1],
        ]

    ratios = np.log(rows[:, :-1] / rows[:, -1:])
    return log_normaliser(in_log_ratios, ratios, np.where(ratios.std(axis=0) > 0, ratios.std(axis=0), 1.0), searches)


def over_sphere(log_density: Row, rows: np.ndarray, searches: int) -> tuple[float, float]:
    """Likewise, from the directions of a centred Normal, whose shape can follow a cap, two poles or a girdle."""
    rng = np.random.default_rng(0)
    d = rows.shape[1]
    log_area = np.log(2) + d / 2 * np.log(np.pi) - gammaln(d / 2)

    def sample(shape: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Directions, a tenth of them uniform; their squared lengths under `shape`; and their log weights."""
        root = np.linalg.cholesky(shape)
        x = rng.normal(size=(count, d))
        x[count // 10 :] = x[count // 10 :] @ root.T
        x /= np.linalg.norm(x, axis=1, keepdims=True)
        lengths = ((x @ np.linalg.inv(root).T) ** 2).sum(axis=1)
        shaped = -np.log(np.diag(root)).sum() - d / 2 * np.log(lengths)
        proposal = np.logaddexp(np.log(0.1), np.log(0.9) + shaped) - log_area
        levels = np.concatenate([log_density(part, 0)[0] for part in np.array_split(x, count // 1000)])
        return x, lengths, np.where(np.isnan(levels), -np.inf, levels) - proposal

    shape = np.eye(d)
    with np.errstate(all="ignore"):
        for _ in range(min(2 * searches, 40)):
            x, lengths, log_weights = sample(shape, 2000)
            if not np.isfinite(log_weights.max()):
                return np.nan, np.nan
            # Capped weights keep one lucky draw from deciding the shape. The update is Tyler's fixed point.
            weights = softmax(np.minimum(log_weights, max(np.sort(log_weights)[-10 * d], -1e300)))
            shape = (x.T * weights / lengths) @ x
            shape = shape / np.trace(shape) + 1e-12 * np.eye(d)
        log_weights = sample(shape, 40_000)[2]
        total = logsumexp(log_weights)
        error = float(np.exp(log_weights - total).std() * np.sqrt(len(log_weights)))
    return (total - np.log(len(log_weights)), error) if error < MAX_ERROR else (np.nan, np.nan)
