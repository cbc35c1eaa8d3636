"""Estimate the precision matrix of a Gaussian Markov chain by minimising the Hyvärinen score.

The precision of a series of N values is Φ = αI + βA, where A has ones beside its diagonal and zeros elsewhere. The
likelihood needs det Φ, but the Hyvärinen score needs no normalising constant, and its minimum has a closed form. Both
estimators are from Musio and Dawid, Local scoring rules: a versatile tool for inference.
"""

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError, warn
from pymc_scores.validation import as_numbers

SINGULAR = 1e-13  # A correlation matrix with an eigenvalue under this is singular but for rounding.
ASYMMETRY = 1e-6  # A correlation matrix counts as symmetric if it is so to within this.
EXACT_FIT = 1e-24  # A residual sum of squares under this share of the total is only rounding error.


def tridiagonal_precision(y: ArrayLike) -> tuple[float, float]:
    """Estimate (α, β) from a series y ~ N(0, Φ⁻¹), without det Φ.

    With zᵣ = yᵣ₋₁ + yᵣ₊₁, and zero beyond the ends, the score is −2Nα + Σ(αyᵣ + βzᵣ)². It is least at
    α = N/(s_yy − s_yz²/s_zz) and β = −α·s_yz/s_zz, where s_yz = Σyᵣzᵣ and so on. That is also the
    pseudo-likelihood estimate.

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
    rss = np.sum((series - slope * neighbours) ** 2)
    if not rss > EXACT_FIT * np.sum(series**2):  # Written this way, the test also catches a slope of NaN.
        raise ScoreError(
            "y is proportional to the sum of its neighbours, or that sum is zero, so the score has no unique "
            "minimum in alpha and beta. Use a longer series."
        )
    alpha = series.size / rss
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
    if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or len(matrix) < 2:
        raise ScoreError(f"S has shape {matrix.shape}. Pass the square matrix Y.T @ Y, of two or more rows.")
    size = len(matrix)
    if not isinstance(nu, int | float | np.number) or not size + 1 < nu < np.inf:
        raise ScoreError(
            f"The Wishart estimate needs nu > N + 1 = {size + 1}, and nu is {nu!r}. With fewer series, pass "
            "the series themselves to tridiagonal_precision."
        )
    # The tiny addend keeps a zero on the diagonal from causing a division by zero, even when two scales are multiplied.
    scale = np.sqrt(np.abs(np.diag(matrix))) + np.finfo(float).tiny ** 0.5
    correlation = matrix / np.outer(scale, scale)
    if not np.allclose(correlation, correlation.T, atol=ASYMMETRY) or np.linalg.eigvalsh(correlation)[0] < SINGULAR:
        raise ScoreError("S is not symmetric and positive definite. Pass Y.T @ Y, with a series in each row of Y.")
    inverse = (nu - size - 1) * np.linalg.inv((matrix + matrix.T) / 2)
    return _checked(np.diag(inverse).mean(), np.diag(inverse, k=1).mean(), size)


def _checked(alpha: float, beta: float, size: int) -> tuple[float, float]:
    """The pair (α, β), with a warning if the precision matrix of this size that it gives is not positive definite."""
    smallest_eigenvalue = alpha - 2 * abs(beta) * np.cos(np.pi / (size + 1))
    if smallest_eigenvalue <= 0:
        warn(
            [
                f"The score is least at alpha = {alpha:.4g}, beta = {beta:.4g}, outside the region where "
                "the precision is positive definite, so these describe no distribution. Remove any mean or "
                "trend, or use more data."
            ]
        )
    return float(alpha), float(beta)
