"""Sub-models whose fit is a least-squares problem: normal linear models, and Wald's statistic for a ScorePotential."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.sandwich import Sandwich
from pymc_scores.exact.zellner import over_g
from pymc_scores.subsets.design import Coordinates, coordinates_of, design_of
from pymc_scores.subsets.family import Ending, Estimates, Family, Fits, not_a_term
from pymc_scores.subsets.terms import SearchedTerms, sums_to_zero

EXACT = 1e-12  # residuals this small, beside the response, are only rounding


@dataclass(frozen=True, eq=False)
class Quadratic(Family):
    residuals: np.ndarray  # of the smallest model
    residual_degrees: int | None  # of the smallest model, if the noise is unknown
    most_listed = 2**17
    averaged = 4000

    @cached_property
    def _triangular(self) -> np.ndarray:
        """A square matrix with the lengths and angles of the terms' columns, and then of the residuals."""
        both = np.column_stack([self.design.columns, self.residuals])
        return np.linalg.qr(np.vstack([both, np.zeros((both.shape[1], both.shape[1]))]), "r")

    def _sums_of_squares(self, masks: np.ndarray) -> np.ndarray:
        columns = self._triangular.T[:-1]
        target = self._triangular.T[-1]
        if not self.design.is_full_rank:
            orthonormal = self.design.bases(masks) @ columns
            fitted = ((orthonormal @ target)[:, None] @ orthonormal)[:, 0]
            return ((target - fitted) ** 2).sum(axis=1)
        sums = np.empty(len(masks))
        for alike, chosen in self.design.by_size(masks):
            with_target = np.column_stack([chosen, np.full(len(alike), len(columns))])
            sums[alike] = np.linalg.qr(self._triangular.T[with_target].mT, "r")[:, -1, -1] ** 2
        return sums

    def _over_g(self, ranks: np.ndarray, rss: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        total = self.residuals @ self.residuals
        return over_g(self.n, ranks, rss / total if self.residual_degrees else total - rss, self.residual_degrees)

    def fit(self, masks: np.ndarray) -> Fits:
        ranks = self.design.ranks(masks)
        rss = self._sums_of_squares(masks)
        total = self.residuals @ self.residuals
        is_exact = np.zeros(len(masks), bool)
        if self.residual_degrees is not None:
            is_exact = (ranks >= self.residual_degrees) | (rss < EXACT**2 * total)
        log_bf, _, _ = self._over_g(ranks, np.where(is_exact, total, rss))
        outcomes = np.where(is_exact, Ending.NO_MAXIMUM, Ending.MAXIMUM)
        return Fits(np.where(is_exact, -np.inf, log_bf), outcomes, heights=-rss / 2)

    def estimates(self, masks: np.ndarray) -> Estimates:
        bases = self.design.bases(masks)
        mean = self.design.projected(bases, self.residuals)
        rss = self._sums_of_squares(masks)
        _, shrinkage, shrinkage_variance = self._over_g(self.design.ranks(masks), rss)
        noise = np.ones(len(masks))
        if self.residual_degrees is not None:
            total = self.residuals @ self.residuals
            noise = (total - shrinkage * (total - rss)) / max(self.residual_degrees - 2, 1)
        covariance = noise[:, None, None] * np.eye(mean.shape[1])
        return Estimates(self.design.axes(bases), mean, covariance, shrinkage, shrinkage_variance)


def least_squares(
    X: np.ndarray, y: np.ndarray, coordinates: Coordinates, n: int, *, is_noise_known: bool, method: str
) -> Quadratic:
    """The sub-models of y = Xθ + noise, from n observations."""
    design = design_of(X, coordinates)
    fitted = y @ design.kept
    residuals = y - design.kept @ fitted
    if not is_noise_known and np.linalg.norm(residuals) <= EXACT * np.linalg.norm(y):
        raise ScoreError("The kept terms fit the data exactly, so nothing is left to explain. Keep fewer.")
    degrees = None if is_noise_known else n - design.n_kept
    return Quadratic(design, fitted @ design.kept_moves, n, method, residuals, degrees)


def wald(fit: Sandwich, terms: SearchedTerms) -> Quadratic:
    """With the jackknife covariance V, the gain of a sub-model is W(all) − W(dropped), for W(A) = θ_A′(V_AA)⁻¹θ_A."""
    if fit.obstacle is not None or fit.degenerate:
        cause = fit.obstacle or f"a single unit determines some of {fit.degenerate}. Drop those terms."
        raise ScoreError(f"The estimate has no variance by which to judge the terms: {cause}")
    parameters = fit.parameters
    theta = fit.minimum.theta
    variables = {}
    unbounded: list[int] = []
    for k, (rv, size, end) in enumerate(zip(parameters.variables, parameters.sizes, np.cumsum(parameters.sizes))):
        places = range(end - size, end)
        if sums_to_zero(parameters.model, rv):
            steps = np.eye(theta.size)[places]
            variables[rv.name] = np.array([parameters.own_scale.slopes(theta, step)[k].ravel() for step in steps])
        elif not parameters.transformed[places].any():
            variables[rv.name] = np.eye(size)
        elif rv.name in terms.variables:
            raise not_a_term(rv.name)
        else:
            continue
        unbounded += places
    errors = fit.moves @ fit.root[unbounded].T  # a row for each unit
    whitener = solve_triangular(np.linalg.qr(errors, "r"), np.eye(len(unbounded))).T
    return least_squares(
        whitener,
        whitener @ theta[unbounded],
        coordinates_of(variables, terms),
        fit.clusters.count,
        is_noise_known=True,
        method="from Wald's statistic with the jackknife covariance, in place of a deviance",
    )
