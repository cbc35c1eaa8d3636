"""The Hyvärinen score of a multivariate Normal, from its mean and its precision matrix.

For a density q, the score is the loss 2Δ log q(y) + ‖∇ log q(y)‖², where the derivatives are in y. It needs no
normalising constant, so here it needs no determinant, and the precision may be singular or large and sparse.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse.linalg import splu

from pymc_scores.errors import ScoreError
from pymc_scores.validation import as_numbers

ROUNDING = 1e-6  # The matrix may be asymmetric or indefinite by this relative amount, as single precision leaves it.
# The test of definiteness also adds these to the diagonal, so that a row of zeros, or a matrix of them, passes.
SHARE_OF_LARGEST = 1e-12
LEAST_SHIFT = 1e-300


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
        # This refuses values that are not finite. The added 0 lets a matrix with no stored values pass.
        as_numbers(np.append(precision.data, 0), "precision")
    else:
        precision = np.atleast_2d(as_numbers(precision, "precision"))
    length = values.shape[-1]
    if values.ndim > 2 or precision.shape != (length, length) or centre.shape not in ((), (length,), values.shape):
        raise ScoreError(
            f"y, mean and precision have shapes {values.shape}, {centre.shape} and {precision.shape}. For vectors of "
            f"length {length}, pass a mean of that length and a square precision matrix."
        )
    if abs(precision - precision.T).max() > ROUNDING * abs(precision).max():
        raise ScoreError("The precision matrix is not symmetric. Pass the whole matrix, not a triangle or a factor.")
    if not _is_semidefinite(precision):
        raise ScoreError(
            "The precision matrix is not positive semidefinite, so it describes no Normal. Check its sign."
        )
    gradients = precision @ (centre - values).T
    scores = (gradients**2).sum(axis=0) - 2 * precision.diagonal().sum()
    return scores if values.ndim == 2 else float(scores)


def _is_semidefinite(matrix: Any) -> bool:
    """Whether a symmetric matrix, dense or sparse, is positive semidefinite to within rounding.

    A slight rise in the diagonal makes such a matrix definite. It is definite if elimination along the diagonal meets
    only positive pivots, which a sparse LU factorisation can show without forming a dense matrix.
    """
    shift = ROUNDING * np.abs(matrix.diagonal()) + SHARE_OF_LARGEST * abs(matrix).max() + LEAST_SHIFT
    shifted = sparse.csc_array(matrix) + sparse.diags_array(shift)
    try:
        # These options permute rows and columns alike and take the pivots from the diagonal, as the test needs.
        factors = splu(
            shifted.tocsc(), permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )
    except RuntimeError:  # SciPy raises this at a pivot of zero.
        return False
    return bool((factors.U.diagonal() > 0).all())
