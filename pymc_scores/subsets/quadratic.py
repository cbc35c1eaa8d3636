"""Variable selection where the fit of each sub-model is a least-squares problem.

A term is a set of coefficients that a sub-model may fix at zero. The smallest model has no terms, only the parameters
that are always kept. A batch of sub-models is given by `masks`, a boolean matrix with shape (sub-models, terms). Each
gets a Bayes factor against the smallest model from its residual sum of squares. The prior is that of Zellner and Siow,
a g-prior with g ~ InverseGamma(½, n/2): see Liang, Paulo, Molina, Clyde and Berger (2008).

There are two uses. `least_squares` is for a normal linear model. `wald` is for a model that is estimated by minimising
a score and has no likelihood. It treats the estimate as one Normal observation of the parameters.
"""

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

EXACT = 1e-12  # Residuals that are this small, relative to the response, are only rounding.


@dataclass(frozen=True, eq=False)
class Quadratic(Family):
    """The sub-models of a linear model. The terms' columns in `design` are orthogonal to those of the kept ones."""

    residuals: np.ndarray  # Those of the smallest model.
    residual_degrees: int | None  # Their degrees of freedom, or None if the noise is known to have variance 1.
    most_listed = 2**17  # With more sub-models than this, they are sampled.
    averaged = 4000  # The number of draws of a sub-model over which the coefficients are averaged.

    @cached_property
    def _triangular(self) -> np.ndarray:
        """A square matrix whose columns have the same inner products as the terms' columns followed by the residuals.

        It stands in for the data, so that the cost of a fit does not depend on the number of rows.
        """
        both = np.column_stack([self.design.columns, self.residuals])
        return np.linalg.qr(np.vstack([both, np.zeros((both.shape[1], both.shape[1]))]), "r")

    def _sums_of_squares(self, masks: np.ndarray) -> np.ndarray:
        """The residual sum of squares of each sub-model."""
        columns = self._triangular.T[:-1]
        target = self._triangular.T[-1]
        if not self.design.is_full_rank:
            orthonormal = self.design.bases(masks) @ columns
            fitted = ((orthonormal @ target)[:, None] @ orthonormal)[:, 0]
            return ((target - fitted) ** 2).sum(axis=1)
        # In the QR decomposition of [columns, target], the last diagonal entry is ± the length of the residual.
        sums = np.empty(len(masks))
        for alike, chosen in self.design.by_size(masks):
            with_target = np.column_stack([chosen, np.full(len(alike), len(columns))])
            sums[alike] = np.linalg.qr(self._triangular.T[with_target].mT, "r")[:, -1, -1] ** 2
        return sums

    def _over_g(self, ranks: np.ndarray, rss: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Integrate over g, for each sub-model's log Bayes factor and its posterior mean and variance of g/(1 + g)."""
        total = self.residuals @ self.residuals
        # With unknown noise the ratio of the sums of squares matters, and with known noise their difference.
        fit = rss / total if self.residual_degrees else total - rss
        return over_g(self.n, ranks, fit, self.residual_degrees)

    def fit(self, masks: np.ndarray) -> Fits:
        """The log Bayes factors. If the noise is unknown, a sub-model that fits the data exactly gets −inf."""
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
        """The least-squares estimates, in an orthonormal basis of each sub-model, where they are uncorrelated."""
        bases = self.design.bases(masks)
        mean = self.design.projected(bases, self.residuals)
        rss = self._sums_of_squares(masks)
        _, shrinkage, shrinkage_variance = self._over_g(self.design.ranks(masks), rss)
        noise_variance = np.ones(len(masks))
        if self.residual_degrees is not None:  # An unknown variance is replaced by its posterior mean.
            total = self.residuals @ self.residuals
            noise_variance = (total - shrinkage * (total - rss)) / max(self.residual_degrees - 2, 1)
        covariance = noise_variance[:, None, None] * np.eye(mean.shape[1])
        return Estimates(self.design.axes(bases), mean, covariance, shrinkage, shrinkage_variance)


def least_squares(
    X: np.ndarray, y: np.ndarray, coordinates: Coordinates, n: int, *, is_noise_known: bool, method: str
) -> Quadratic:
    """The sub-models of y = Xθ + noise, where the noise has variance 1 if it is known.

    `coordinates` says which entries of θ belong to each term, and `n` is the number of observations that the rows stand
    for. `method` is a clause that describes the Bayes factors to the user.
    """
    design = design_of(X, coordinates)
    fitted = y @ design.kept
    residuals = y - design.kept @ fitted
    if not is_noise_known and np.linalg.norm(residuals) <= EXACT * np.linalg.norm(y):
        raise ScoreError("The kept terms fit the data exactly, so nothing is left to explain. Keep fewer.")
    degrees = None if is_noise_known else n - design.n_kept
    origin = fitted @ design.kept_moves
    return Quadratic(design, origin, n, method, residuals=residuals, residual_degrees=degrees)


def wald(fit: Sandwich, terms: SearchedTerms) -> Quadratic:
    """The sub-models of a minimum-score estimate θ with the jackknife covariance V, judged by Wald's statistic.

    For a set A of coefficients, let W(A) = θ_A′(V_AA)⁻¹θ_A. A sub-model's gain over the smallest one is W(all terms) −
    W(dropped terms). That is the fall in the sum of squares in a linear model with X = V^(−½), y = Xθ and known noise.
    """
    if fit.obstacle is not None or fit.degenerate:
        cause = fit.obstacle or f"a single unit determines some of {fit.degenerate}. Drop those terms."
        raise ScoreError(f"The estimate has no variance by which to judge the terms: {cause}")
    parameters = fit.parameters
    theta = fit.minimum.theta
    variables = {}  # For each variable, the matrix from its entries in θ to the values that the user sees.
    unbounded: list[int] = []  # The entries of θ that are used. Those on a log or other curved scale are left out.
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
    # Each row says how the estimate moves when one independent unit of the data is left out, and V = errorsᵀ·errors.
    errors = fit.moves @ fit.root[unbounded].T
    whitener = solve_triangular(np.linalg.qr(errors, "r"), np.eye(len(unbounded))).T
    return least_squares(
        whitener,
        whitener @ theta[unbounded],
        coordinates_of(variables, terms),
        n=fit.clusters.count,
        is_noise_known=True,
        method="from Wald's statistic with the jackknife covariance, in place of a deviance",
    )
