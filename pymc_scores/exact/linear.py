"""The Hyvärinen score of a normal linear model."""

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError, warn
from pymc_scores.exact.design import Design
from pymc_scores.exact.recursion import joint_terms, prequential_terms
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.terms import Terms
from pymc_scores.validation import as_numbers


def linear_score(
    X: ArrayLike,
    y: ArrayLike,
    *,
    kind: str = "prequential",
    sigma: float | None = None,
    start: int | None = None,
    order: ArrayLike | None = None,
    prior_mean: ArrayLike | None = None,
    prior_cov: ArrayLike | None = None,
) -> ScoreResult:
    """The exact Hyvärinen score of y ~ N(Xβ, σ²I), in O(np²) time.

    With a flat prior on β and known σ, the joint score is (RSS − 2(n − p)σ²)/σ⁴, and prequential term t is
    (Zₜ² − 2σ²)/(kₜ²σ⁴), for the recursive residual Zₜ and kₜ² = 1 + xₜ′(X′X)ₜ₋₁⁻¹xₜ.

    Parameters
    ----------
    X : array-like
        The design, with its own column of ones if there is an intercept.
    y : array-like
    kind : "prequential" or "joint"
    sigma : float, optional
        The known noise. By default it is unknown, with a flat prior on log σ.
    start, order
        As in `prequential_score`.
    prior_mean, prior_cov : array-like, optional
        A Normal prior on β in place of the flat one. Its covariance is `prior_cov` if σ is known, and
        σ² × `prior_cov` if not. A number or a vector is a diagonal.

    Returns
    -------
    ScoreResult
        Its variable is named "y".

    Examples
    --------
    >>> y = np.array([1.0, 2.0, 6.0])
    >>> round(linear_score(np.ones((3, 1)), y, kind="joint", sigma=1).score, 10)
    10.0
    """
    design = Design(X, y, kind, sigma, start, order)
    prior = _prior_rows(design, prior_mean, prior_cov)
    rows, first = design.training_sample(flat=prior_cov is None)
    data = np.vstack([prior, np.column_stack([design.X, design.y])[rows]])
    n = len(rows)
    design.require_residual(data if kind == "joint" else data[: len(prior) + first + 1])
    values = np.zeros(n)
    if kind == "joint":
        values[rows] = joint_terms(data[None], design.sigma)[0, len(prior) :]
    else:
        values[rows[first:]] = prequential_terms(data[None], len(prior) + first, design.sigma)[0]
    warnings = design.warnings(len(data) - design.X.shape[1])
    warn(warnings)
    terms = Terms(values[None, None], np.argsort(rows)[None], first)
    return design.result(terms, rows[None], "hyvarinen", warnings=warnings, sorted_by_predictor=design.is_sorted)


def _prior_rows(design: Design, mean: ArrayLike | None, covariance: ArrayLike | None) -> np.ndarray:
    """A Normal prior as p further observations."""
    p = design.X.shape[1]
    if covariance is None:
        if mean is not None:
            raise ScoreError("prior_mean= has no effect under a flat prior. Give prior_cov= too.")
        return np.empty((0, p + 1))
    mean = as_numbers(0 if mean is None else mean, "prior_mean")
    covariance = as_numbers(covariance, "prior_cov")
    if mean.shape not in ((), (p,)) or covariance.shape not in ((), (p,), (p, p)):
        raise ScoreError(f"X has {p} columns, so prior_mean needs {p} values and prior_cov {p} × {p}.")
    covariance = covariance if covariance.ndim == 2 else covariance * np.eye(p)
    invalid = ScoreError("prior_cov must be symmetric and positive definite. For a flat prior, leave it out.")
    try:
        root = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        raise invalid from None
    if (np.abs(covariance - covariance.T) > 1e-6 * np.sqrt(np.outer(*[covariance.diagonal()] * 2))).any():
        raise invalid
    return (design.sigma or 1.0) * np.linalg.solve(root, np.column_stack([np.eye(p), mean * np.ones(p)]))
