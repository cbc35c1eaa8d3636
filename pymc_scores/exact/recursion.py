"""Hyvärinen terms of normal linear models with flat coefficients, for a batch of designs at once.

`data` has the shape (designs, rows, p + 1), with the response last. Only orthogonal factorisations touch it,
so raw predictors cost no more accuracy than they must.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular
from scipy.special import betaln, digamma, gammaln, ndtr, stdtr

BLOCK = 24  # rows taken in at once


def joint_terms(data: np.ndarray, sigma: float | None) -> np.ndarray:
    """Each row's score given all the others."""
    q = np.linalg.qr(data[..., :-1])[0]
    y = data[..., -1]
    residuals = y - np.einsum("bnp,bp->bn", q, np.einsum("bnp,bn->bp", q, y))
    rss = (residuals**2).sum(axis=1, keepdims=True)
    return _terms(residuals**2, 1 - (q**2).sum(axis=2), rss, q.shape[1] - q.shape[2], sigma)


def prequential_terms(data: np.ndarray, start: int, sigma: float | None) -> np.ndarray:
    """Each later row's score given those before it. The first `start` rows must have full rank."""
    return predictives(data, start, sigma).hyvarinen


@dataclass(frozen=True)
class Predictives:
    """The one-step predictives of the rows after the start: Normal, or Student t if σ is unknown."""

    residuals: np.ndarray  # the recursive ones
    inflation: np.ndarray  # k², the predictive variance over σ²
    rss: np.ndarray  # of the rows before
    nu: np.ndarray  # their residual degrees of freedom
    sigma: float | None

    @property
    def squares(self) -> np.ndarray:
        return self.residuals**2

    @property
    def hyvarinen(self) -> np.ndarray:
        return _terms(
            self.squares / self.inflation, 1 / self.inflation, self.rss + self.squares, self.nu + 1, self.sigma
        )

    @property
    def log(self) -> np.ndarray:
        if self.sigma is not None:
            return (self.squares / self.sigma**2 + np.log(2 * np.pi * self.sigma**2 * self.inflation)) / 2
        spread = np.log(self.rss * self.inflation) / 2 + betaln(0.5, self.nu / 2)
        return spread + (self.nu + 1) / 2 * np.log1p(self.squares / self.rss)

    @property
    def information(self) -> np.ndarray:
        precision = self.sigma**-2 if self.sigma else self.nu / self.rss * (self.nu + 1) / (self.nu + 3)
        return precision / self.inflation

    def transforms(self) -> np.ndarray:
        """Each row's probability integral transform."""
        z = self.residuals / (self.sigma or np.sqrt(self.rss / self.nu))
        return ndtr(z) if self.sigma else stdtr(self.nu, z)

    def start_fit(self, start: int) -> np.ndarray:
        """The posterior mean log likelihood of the start, up to a constant that all designs share."""
        rss = self.rss[:, 0]
        nu = self.nu[0]
        return -(rss / self.sigma**2 + start - nu) / 2 if self.sigma else -start / 2 * (np.log(rss) - digamma(nu / 2))


def log_evidence(data: np.ndarray, sigma: float | None) -> np.ndarray:
    """The log marginal likelihood, under flat priors on the coefficients and on log σ."""
    p = data.shape[2] - 1
    padding = np.zeros((len(data), data.shape[2], data.shape[2]))
    squares = np.linalg.qr(np.concatenate([data, padding], axis=1), "r").diagonal(0, 1, 2) ** 2
    volume = -np.log(squares[:, :p]).sum(axis=1) / 2
    rss = squares[:, p]
    nu = data.shape[1] - p
    if sigma is not None:
        return volume - rss / (2 * sigma**2) - nu / 2 * np.log(2 * np.pi * sigma**2)
    return volume + gammaln(nu / 2) - nu / 2 * np.log(np.pi * rss)


def predictives(data: np.ndarray, start: int, sigma: float | None) -> Predictives:
    designs = data.shape[0]
    n = data.shape[1]
    p = data.shape[2] - 1
    factor = np.linalg.qr(np.concatenate([np.zeros((designs, p + 1, p + 1)), data[:, :start]], axis=1), "r")
    rss = factor[:, p, p, None] ** 2
    length = max(BLOCK if designs == 1 else BLOCK // 2, p)
    residuals, widths = np.empty((2, designs, n - start))
    for first in range(start, n, length):
        block = data[:, first : first + length]
        place = slice(first - start, first - start + length)
        loadings = _forward_solve(factor[:, :p, :p].mT, block[..., :p].mT)
        errors = block[..., p:] - loadings.mT @ factor[:, :p, p:]
        # The block's predictive covariance is I + loadings′·loadings, and `root` is its Cholesky factor.
        noise = np.broadcast_to(np.eye(block.shape[1]), (designs, block.shape[1], block.shape[1]))
        root = np.linalg.qr(np.concatenate([loadings, noise], axis=1), "r").mT
        residuals[:, place] = _forward_solve(root, errors)[..., 0]
        widths[:, place] = root.diagonal(0, 1, 2)
        factor = np.linalg.qr(np.concatenate([factor, block], axis=1), "r")
    before = np.column_stack([rss, residuals[:, :-1] ** 2]).cumsum(axis=1)
    return Predictives(residuals * np.sign(widths), widths**2, before, np.arange(start, n) - p, sigma)


def _terms(
    squares: np.ndarray, free: np.ndarray, rss: np.ndarray, nu: np.ndarray | int, sigma: float | None
) -> np.ndarray:
    """2u′ + u² from a row's squared residual and one minus its leverage, in the fit that includes it."""
    if sigma is not None:
        return (squares - 2 * free * sigma**2) / sigma**4
    return nu * ((4 + nu) * squares / rss - 2 * free) / rss


def _forward_solve(lower: np.ndarray, b: np.ndarray) -> np.ndarray:
    if len(lower) == 1 and lower.size:
        return solve_triangular(lower[0], b[0], lower=True, check_finite=False)[None]
    x = b.copy()
    for i in range(lower.shape[1]):
        x[:, i] = (x[:, i] - np.einsum("bj,bjk->bk", lower[:, i, :i], x[:, :i])) / lower[:, i, i, None]
    return x
