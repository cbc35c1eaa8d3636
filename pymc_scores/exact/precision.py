"""Hyvärinen estimates of the tridiagonal precision Φ = αI + βA, where A has ones beside its diagonal."""

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError, warn
from pymc_scores.validation import as_numbers

SINGULAR = 1e-13  # the least eigenvalue of a correlation matrix that is more than rounding


def tridiagonal_precision(y: ArrayLike) -> tuple[float, float]:
    """Estimate (α, β) from a series y ~ N(0, Φ⁻¹), without det Φ.

    With zᵣ = yᵣ₋₁ + yᵣ₊₁, and zero beyond the ends, the score is −2Nα + Σ(αyᵣ + βzᵣ)². It is least at
    α = N/(s_yy − s_yz²/s_zz) and β = −α·s_yz/s_zz, which is also the pseudo-likelihood estimate.

    Parameters
    ----------
    y : array-like
        One series of mean zero, or a matrix with an independent series in each row.

    Examples
    --------
    >>> np.round(tridiagonal_precision([1.0, 0.5, -1.0, -2.0, 0.5]), 3)
    array([ 0.846, -0.251])
    """
    series = as_numbers(y, "y")
    if series.ndim not in (1, 2) or series.shape[-1] < 2:
        raise ScoreError(f"y has shape {series.shape}. Pass one series of two or more values, or one in each row.")
    neighbours = np.zeros_like(series)
    neighbours[..., 1:] += series[..., :-1]
    neighbours[..., :-1] += series[..., 1:]
    slope = np.sum(series * neighbours) / np.sum(neighbours**2) if neighbours.any() else np.nan
    residual = np.sum((series - slope * neighbours) ** 2)
    if not residual > 1e-24 * np.sum(series**2):
        raise ScoreError(
            "y is proportional to the sum of its neighbours, or that sum is zero, so the score has no unique "
            "minimum in alpha and beta. Use a longer series."
        )
    alpha = series.size / residual
    return _checked(alpha, -alpha * slope, series.shape[-1])


def wishart_precision(S: ArrayLike, nu: float) -> tuple[float, float]:
    """Estimate (α, β) from S ~ Wishart(ν, Φ⁻¹), by the Hyvärinen score of its upper triangle.

    α and β are ν − N − 1 times the means of the diagonal and of the first off-diagonal of S⁻¹. Both are
    unbiased.

    Parameters
    ----------
    S : array-like
        The N × N sums of squares and products of `nu` independent series of mean zero.
    nu : float
        The degrees of freedom, above N + 1.

    Examples
    --------
    >>> np.round(wishart_precision([[10.0, 2.0], [2.0, 10.0]], nu=15), 3)
    array([ 1.25, -0.25])
    """
    matrix = as_numbers(S, "S")
    if matrix.ndim != 2 or not 2 <= len(matrix) == matrix.shape[1]:
        raise ScoreError(f"S has shape {matrix.shape}. Pass the square matrix Y.T @ Y, of two or more rows.")
    size = len(matrix)
    if not isinstance(nu, int | float | np.number) or not size + 1 < nu < np.inf:
        raise ScoreError(
            f"The Wishart estimate needs nu > N + 1 = {size + 1}, and nu is {nu!r}. With fewer series, pass "
            "the series themselves to tridiagonal_precision."
        )
    scale = np.sqrt(np.abs(np.diag(matrix))) + np.finfo(float).tiny ** 0.5
    correlation = matrix / np.outer(scale, scale)
    if not np.allclose(correlation, correlation.T, atol=1e-6) or np.linalg.eigvalsh(correlation)[0] < SINGULAR:
        raise ScoreError("S is not symmetric and positive definite. Pass Y.T @ Y, with a series in each row of Y.")
    inverse = (nu - size - 1) * np.linalg.inv((matrix + matrix.T) / 2)
    return _checked(np.diag(inverse).mean(), np.diag(inverse, 1).mean(), size)


def _checked(alpha: float, beta: float, size: int) -> tuple[float, float]:
    if alpha <= 2 * abs(beta) * np.cos(np.pi / (size + 1)):  # the smallest eigenvalue of Φ is not positive
        warn(
            [
                f"The score is least at alpha = {alpha:.4g}, beta = {beta:.4g}, outside the region where "
                "the precision is positive definite, so these describe no distribution. Remove any mean or "
                "trend, or use more data."
            ]
        )
    return float(alpha), float(beta)
