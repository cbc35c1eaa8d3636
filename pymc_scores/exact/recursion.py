"""Predictive distributions of normal linear models by recursive least squares, and their scores.

The coefficients have flat priors, and so does log σ if `sigma` is None. Each row is predicted from the rows before it,
except for the first `start`, which are only conditioned on. A row's *term* is its loss under a scoring rule: minus the
log predictive density, or the Hyvärinen score 2u′ + u², where u is the derivative in y of that log density.

Every function takes a batch of regressions. `data` has the shape (designs, rows, p + 1), with p predictors and then
the response. It is reduced by QR factorisations, and X′X is never formed, so badly scaled predictors lose little
accuracy.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import betaln, digamma, gammaln, ndtr, stdtr

# The fit is updated with this many rows at once, so that the Python loop is short. A batch of several designs takes
# half as many, and either number is raised to the number of predictors if that is larger.
BLOCK = 24


def joint_terms(data: np.ndarray, sigma: float | None) -> np.ndarray:
    """Each row's Hyvärinen score given all the other rows, of shape (designs, rows)."""
    q = np.linalg.qr(data[..., :-1]).Q
    _, n, p = q.shape
    y = data[..., -1]
    fitted = np.einsum("bnp,bp->bn", q, np.einsum("bnp,bn->bp", q, y))
    squares = (y - fitted) ** 2
    leverage = (q**2).sum(axis=2)
    return _hyvarinen_terms(squares, 1 - leverage, rss=squares.sum(axis=1, keepdims=True), nu=n - p, sigma=sigma)


def prequential_terms(data: np.ndarray, start: int, sigma: float | None) -> np.ndarray:
    """Each later row's Hyvärinen score given the rows before it, of shape (designs, rows − start).

    The first `start` rows must have full rank.
    """
    return predictives(data, start, sigma).hyvarinen


@dataclass(frozen=True)
class Predictives:
    """The predictive distribution of each row after the start, given the rows before it.

    It is Normal if σ is known, and otherwise Student t. The arrays have shape (designs, rows − start).

    Attributes
    ----------
    residuals : array
        The recursive residuals: each row's error of prediction divided by k, so that its variance is σ².
    inflation : array
        k² = 1 + x′(X′X)⁻¹x, for the row's predictors x and the earlier rows X. The predictive variance is k²σ².
    rss : array
        The residual sum of squares of the earlier rows.
    nu : array of shape (rows − start,)
        The degrees of freedom of `rss`.
    sigma : float or None
        The standard deviation of the noise, or None if it is unknown.
    """

    residuals: np.ndarray
    inflation: np.ndarray
    rss: np.ndarray
    nu: np.ndarray
    sigma: float | None

    @property
    def squares(self) -> np.ndarray:
        return self.residuals**2

    @property
    def hyvarinen(self) -> np.ndarray:
        """Each row's Hyvärinen score."""
        # In the fit that includes the row, its residual is the recursive one over k, and its leverage is 1 − 1/k².
        return _hyvarinen_terms(
            squares=self.squares / self.inflation,
            one_minus_leverage=1 / self.inflation,
            rss=self.rss + self.squares,
            nu=self.nu + 1,
            sigma=self.sigma,
        )

    @property
    def log(self) -> np.ndarray:
        """Each row's log score, which is minus its log predictive density."""
        if self.sigma is not None:
            return (self.squares / self.sigma**2 + np.log(2 * np.pi * self.sigma**2 * self.inflation)) / 2
        log_normaliser = np.log(self.rss * self.inflation) / 2 + betaln(0.5, self.nu / 2)
        return log_normaliser + (self.nu + 1) / 2 * np.log1p(self.squares / self.rss)

    @property
    def information(self) -> np.ndarray:
        """The Fisher information of each predictive distribution about its location."""
        if self.sigma is not None:
            return self.sigma**-2 / self.inflation
        return self.nu / self.rss * (self.nu + 1) / (self.nu + 3) / self.inflation

    def transforms(self) -> np.ndarray:
        """Each row's probability integral transform, P(Y ≤ y | the earlier rows)."""
        if self.sigma is not None:
            return ndtr(self.residuals / self.sigma)
        return stdtr(self.nu, self.residuals / np.sqrt(self.rss / self.nu))

    def start_fit(self, start: int) -> np.ndarray:
        """Each design's posterior mean log likelihood of the first `start` rows, up to a constant that all share."""
        # Given σ, the posterior mean of the sum of squared errors is rss + pσ², where p = start − nu. If σ is unknown,
        # rss/σ² is χ² with nu degrees of freedom, and only the mean of −start·log σ differs between the designs.
        rss = self.rss[:, 0]
        nu = self.nu[0]
        if self.sigma is not None:
            return -(rss / self.sigma**2 + start - nu) / 2
        return -start / 2 * (np.log(rss) - digamma(nu / 2))


def log_evidence(data: np.ndarray, sigma: float | None) -> np.ndarray:
    """Each design's log marginal likelihood, under flat priors on the coefficients and on log σ."""
    n_designs, n, width = data.shape
    p = width - 1
    # Rows of zeros change no sum of squares, and keep the triangular factor square however few rows there are.
    padding = np.zeros((n_designs, width, width))
    triangle = np.linalg.qr(np.concatenate([data, padding], axis=1), mode="r")
    # The first p squares on the diagonal multiply to det X′X, and the last is the residual sum of squares.
    squares = triangle.diagonal(axis1=1, axis2=2) ** 2
    log_volume = -np.log(squares[:, :p]).sum(axis=1) / 2
    rss = squares[:, p]
    nu = n - p
    if sigma is not None:
        return log_volume - rss / (2 * sigma**2) - nu / 2 * np.log(2 * np.pi * sigma**2)
    return log_volume + gammaln(nu / 2) - nu / 2 * np.log(np.pi * rss)


def predictives(data: np.ndarray, start: int, sigma: float | None) -> Predictives:
    """The predictive distribution of each row after the first `start`, which must have full rank.

    The fit so far is kept as the triangular factor R of [X, y], and the rows arrive in blocks. Given the earlier
    blocks, the errors of prediction in a block are jointly Normal. Dividing them by the Cholesky factor of their
    covariance conditions each on those before it in the block, which gives the recursive residuals without a loop over
    the rows.
    """
    n_designs, n, width = data.shape
    p = width - 1
    # Rows of zeros change no sum of squares, and keep the triangular factor square however few rows there are.
    padding = np.zeros((n_designs, width, width))
    triangle = np.linalg.qr(np.concatenate([padding, data[:, :start]], axis=1), mode="r")
    rss_of_start = triangle[:, p, p, None] ** 2
    block_length = max(BLOCK if n_designs == 1 else BLOCK // 2, p)
    residuals = np.empty((n_designs, n - start))
    k = np.empty((n_designs, n - start))
    for first in range(start, n, block_length):
        block = data[:, first : first + block_length]
        n_rows = block.shape[1]
        place = slice(first - start, first - start + n_rows)
        # The first p rows of R are [Rₓ, r], so the coefficients are Rₓ⁻¹r. A row with predictors x has the loadings
        # Rₓ′⁻¹x, and its prediction is their product with r.
        loadings = _forward_solve(triangle[:, :p, :p].mT, block[..., :p].mT)
        errors = block[..., p:] - loadings.mT @ triangle[:, :p, p:]
        # The errors have the covariance σ²(I + loadings′·loadings), and `root` is the Cholesky factor of that bracket.
        identity = np.broadcast_to(np.eye(n_rows), (n_designs, n_rows, n_rows))
        root = np.linalg.qr(np.concatenate([loadings, identity], axis=1), mode="r").mT
        residuals[:, place] = _forward_solve(root, errors)[..., 0]
        k[:, place] = root.diagonal(axis1=1, axis2=2)
        triangle = np.linalg.qr(np.concatenate([triangle, block], axis=1), mode="r")
    rss_before = np.column_stack([rss_of_start, residuals[:, :-1] ** 2]).cumsum(axis=1)
    return Predictives(
        residuals=residuals * np.sign(k),  # QR may give a diagonal entry either sign, which flips its residual.
        inflation=k**2,
        rss=rss_before,
        nu=np.arange(start, n) - p,
        sigma=sigma,
    )


def _hyvarinen_terms(
    squares: np.ndarray, one_minus_leverage: np.ndarray, rss: np.ndarray, nu: np.ndarray | int, sigma: float | None
) -> np.ndarray:
    """The Hyvärinen score of each row, from a least-squares fit that includes the row.

    `squares` holds the rows' squared residuals in that fit, and `rss` and `nu` its residual sum of squares and degrees
    of freedom.
    """
    if sigma is not None:
        return (squares - 2 * one_minus_leverage * sigma**2) / sigma**4
    return nu * ((4 + nu) * squares / rss - 2 * one_minus_leverage) / rss


def _forward_solve(lower: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Solve ``lower @ x = b`` for a batch of lower triangular matrices, with shapes (batch, m, m) and (batch, m, k)."""
    if len(lower) == 1 and lower.size:
        return solve_triangular(lower[0], b[0], lower=True, check_finite=False)[None]
    # Forward substitution is written out so that each row is solved for the whole batch at once.
    x = b.copy()
    for i in range(lower.shape[1]):
        x[:, i] = (x[:, i] - np.einsum("bj,bjk->bk", lower[:, i, :i], x[:, :i])) / lower[:, i, i, None]
    return x
