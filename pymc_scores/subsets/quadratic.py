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
    """The sub-models of a linear model.

    In `design`, the kept parameters have been regressed out of the terms' columns. So a sub-model is fitted by
    regressing the smallest model's `residuals` on the columns of its terms alone.
    """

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
        # Rows of zeros change no inner product, and make the factor square even if there are more columns than rows.
        padding = np.zeros((both.shape[1], both.shape[1]))
        return np.linalg.qr(np.vstack([both, padding]), "r")

    def _sums_of_squares(self, masks: np.ndarray) -> np.ndarray:
        """The residual sum of squares of each sub-model."""
        columns = self._triangular.T[:-1]  # Each of the terms' columns is held as a row.
        target = self._triangular.T[-1]
        if not self.design.is_full_rank:
            # Some columns may be linearly dependent, so we project on an orthonormal basis of each sub-model's span.
            orthonormal = self.design.bases(masks) @ columns
            fitted = ((orthonormal @ target)[:, None] @ orthonormal)[:, 0]
            return ((target - fitted) ** 2).sum(axis=1)
        # In the QR decomposition of [columns, target], the last diagonal entry is ± the length of the residual.
        sums = np.empty(len(masks))
        target_index = len(columns)
        # Sub-models with the same number of columns are decomposed together, as one stack of matrices.
        for same_size, column_indices in self.design.by_size(masks):
            with_target = np.column_stack([column_indices, np.full(len(same_size), target_index)])
            factors = np.linalg.qr(self._triangular.T[with_target].mT, "r")
            sums[same_size] = factors[:, -1, -1] ** 2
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
        # An exact fit is given the smallest model's sum of squares as a placeholder, since its factor is discarded.
        log_bf, _, _ = self._over_g(ranks, np.where(is_exact, total, rss))
        outcomes = np.where(is_exact, Ending.NO_MAXIMUM, Ending.MAXIMUM)
        # `heights` holds the greatest log likelihoods up to a shared constant, here for noise of variance 1.
        return Fits(np.where(is_exact, -np.inf, log_bf), outcomes, heights=-rss / 2)

    def estimates(self, masks: np.ndarray) -> Estimates:
        """The least-squares estimates, in an orthonormal basis of each sub-model, where they are uncorrelated.

        They are measured from `origin`, the smallest model's estimate, and are not yet shrunk by g/(1 + g).
        """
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
    # The columns of `design.kept` are an orthonormal basis of the smallest model, so its fit is a projection.
    kept_coefficients = y @ design.kept
    residuals = y - design.kept @ kept_coefficients
    if not is_noise_known and np.linalg.norm(residuals) <= EXACT * np.linalg.norm(y):
        raise ScoreError("The kept terms fit the data exactly, so nothing is left to explain. Keep fewer.")
    degrees = None if is_noise_known else n - design.n_kept
    origin = kept_coefficients @ design.kept_moves  # This is the smallest model's estimate of θ.
    return Quadratic(design, origin, n, method, residuals=residuals, residual_degrees=degrees)


def wald(fit: Sandwich, terms: SearchedTerms) -> Quadratic:
    """The sub-models of a minimum-score estimate θ with the jackknife covariance V, judged by Wald's statistic.

    For a set A of coefficients, let W(A) = θ_A′(V_AA)⁻¹θ_A. A sub-model's gain over the smallest one is W(all terms) −
    W(dropped terms). That is the fall in the sum of squares in a linear model with X = V^(−½), y = Xθ and known noise.
    """
    # `obstacle` says why no covariance can be found, and `degenerate` names the parameters along which the gradient
    # does not vary between the independent units of the data.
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
            # Its values are a linear function of its entries in θ, so their derivatives are the rows of the matrix.
            unit_vectors = np.eye(theta.size)[places]
            derivatives = [parameters.own_scale.slopes(theta, direction)[k].ravel() for direction in unit_vectors]
            variables[rv.name] = np.array(derivatives)
        elif not parameters.transformed[places].any():
            variables[rv.name] = np.eye(size)
        elif rv.name in terms.variables:
            raise not_a_term(rv.name)
        else:
            continue
        unbounded += places
    # Each row says how the estimate moves when one independent unit of the data is left out, and V = errorsᵀ·errors.
    # `fit.moves` holds these moves in coordinates in which the Hessian is the identity, and `fit.root` maps them to θ.
    errors = fit.moves @ fit.root[unbounded].T
    # The triangular factor R of `errors` has RᵀR = V. So X = R⁻ᵀ has XᵀX = V⁻¹, and serves as V^(−½).
    triangular = np.linalg.qr(errors, "r")
    whitener = solve_triangular(triangular, np.eye(len(unbounded))).T
    return least_squares(
        whitener,
        whitener @ theta[unbounded],
        coordinates_of(variables, terms),
        n=fit.clusters.count,
        is_noise_known=True,
        method="from Wald's statistic with the jackknife covariance, in place of a deviance",
    )
