"""The Hyvärinen score of a multivariate Normal."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import splu

from pymc_scores.errors import ScoreError
from pymc_scores.validation import as_numbers


def gaussian_score(
    y: ArrayLike, mean: ArrayLike, precision: ArrayLike | sparse.sparray | sparse.spmatrix
) -> float | np.ndarray:
    """The Hyvärinen score −2 tr Φ + ‖Φ(y − μ)‖² of y under N(μ, Φ⁻¹).

    Parameters
    ----------
    y : array-like
        One vector, or one in each row.
    mean : array-like
        μ, broadcast against `y`.
    precision : array-like or sparse matrix
        The positive semidefinite matrix Φ. It may be singular, as under an improper prior.

    Returns
    -------
    float, or an array with one score for each row

    Examples
    --------
    >>> gaussian_score([1.0, 2.0], 0, [[2.0, 0.0], [0.0, 1.0]])
    2.0
    """
    values = np.atleast_1d(as_numbers(y, "y"))
    centre = as_numbers(mean, "mean")
    if sparse.issparse(precision):
        precision = sparse.csr_array(precision, dtype=float)
        as_numbers(np.append(precision.data, 0), "precision")
    else:
        precision = np.atleast_2d(as_numbers(precision, "precision"))
    length = values.shape[-1]
    if values.ndim > 2 or precision.shape != (length, length) or centre.shape not in ((), (length,), values.shape):
        raise ScoreError(
            f"y, mean and precision have shapes {values.shape}, {centre.shape} and {precision.shape}. For vectors of "
            f"length {length}, pass a mean of that length and a square precision matrix."
        )
    if abs(precision - precision.T).max() > 1e-6 * abs(precision).max():
        raise ScoreError("The precision matrix is not symmetric. Pass the whole matrix, not a triangle or a factor.")
    if not _is_semidefinite(precision):
        raise ScoreError(
            "The precision matrix is not positive semidefinite, so it describes no Normal. Check its sign."
        )
    scores = ((precision @ (values - centre).T) ** 2).sum(axis=0) - 2 * precision.diagonal().sum()
    return scores if values.ndim == 2 else float(scores)


def _is_semidefinite(matrix: Any) -> bool:
    """Whether the pivots stay positive once rounding error is allowed for."""
    diagonal = matrix.diagonal()
    shifted = sparse.csc_array(matrix) + sparse.diags_array(
        1e-6 * np.abs(diagonal) + 1e-12 * abs(matrix).max() + 1e-300
    )
    try:
        pivots = splu(
            shifted.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        ).U.diagonal()
    except RuntimeError:  # a pivot of zero
        return False
    return bool((pivots > 0).all())
