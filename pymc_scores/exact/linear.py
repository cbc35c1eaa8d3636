"""The Hyvärinen score of one normal linear model, in closed form.

The score is a loss, 2u′ + u², where u is the derivative in y of the log predictive density. It needs no normalising
constant, so flat priors will do. It is a sum with one *term* for each row. The prequential score predicts each row from
those before it, after a *start* of rows that are only conditioned on. The joint score predicts each from all the
others.

The formulas assume a flat prior on the coefficients, so a Normal prior is written as extra rows of data.
"""

import numpy as np
from numpy.typing import ArrayLike

from pymc_scores.errors import ScoreError, warn
from pymc_scores.exact.design import Design
from pymc_scores.exact.recursion import joint_terms, prequential_terms
from pymc_scores.results.score import ScoreResult
from pymc_scores.results.terms import Terms
from pymc_scores.validation import as_numbers

ASYMMETRY = 1e-6  # A prior covariance counts as symmetric if its correlations are so to within this.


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
    design = Design(X, y, kind, sigma, start, order)  # This checks the arguments, and holds them.
    prior = _prior_rows(design, prior_mean, prior_cov)
    # `rows` lists the row numbers in the order of prediction. The joint score has a start of 0.
    rows, start = design.order_and_start(flat=prior_cov is None)
    data = np.vstack([prior, np.column_stack([design.X, design.y])[rows]])
    n_unscored = len(prior) + start
    values = np.zeros(len(rows))  # The terms are kept in the user's order of the rows, with 0 for those of the start.
    # If σ is unknown, `require_residual` refuses rows that are fitted exactly, since they leave its posterior improper.
    # The formulas take a batch of designs, so `data` gets a leading axis of length 1.
    if kind == "joint":
        design.require_residual(data)
        values[rows] = joint_terms(data[None], design.sigma)[0, n_unscored:]
    else:
        # With σ unknown, a term divides by the RSS up to and including its row, so the first scored row is checked too.
        design.require_residual(data[: n_unscored + 1])
        values[rows[start:]] = prequential_terms(data[None], n_unscored, design.sigma)[0]
    warnings = design.warnings(residual_degrees=len(data) - design.X.shape[1])
    warn(warnings)
    # There is one order of the rows and, since the values are exact, one Monte Carlo replicate. Each gets an axis of
    # length 1. `steps` gives each row's place in the order.
    terms = Terms(values=values[None, None], steps=np.argsort(rows)[None], start=start)
    return design.result(terms, rows[None], rule="hyvarinen", warnings=warnings, sorted_by_predictor=design.is_sorted)


def _prior_rows(design: Design, mean: ArrayLike | None, covariance: ArrayLike | None) -> np.ndarray:
    """A Normal prior on the p coefficients, as p extra rows of [X, y]. A flat prior gives no rows.

    If the covariance is LL′, the rows are L⁻¹[I, mean], times σ if that is known. Their likelihood is the prior's
    density.
    """
    p = design.X.shape[1]
    if covariance is None:
        if mean is not None:
            raise ScoreError("prior_mean= has no effect under a flat prior. Give prior_cov= too.")
        return np.empty((0, p + 1))
    mean = as_numbers(0 if mean is None else mean, "prior_mean")
    covariance = as_numbers(covariance, "prior_cov")
    if mean.shape not in ((), (p,)) or covariance.shape not in ((), (p,), (p, p)):
        raise ScoreError(f"X has {p} columns, so prior_mean needs {p} values and prior_cov {p} × {p}.")
    if covariance.ndim < 2:
        covariance = covariance * np.eye(p)
    invalid = ScoreError("prior_cov must be symmetric and positive definite. For a flat prior, leave it out.")
    try:
        root = np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        raise invalid from None
    variances = covariance.diagonal()
    if (np.abs(covariance - covariance.T) > ASYMMETRY * np.sqrt(np.outer(variances, variances))).any():
        raise invalid
    return (design.sigma or 1.0) * np.linalg.solve(root, np.column_stack([np.eye(p), mean * np.ones(p)]))
