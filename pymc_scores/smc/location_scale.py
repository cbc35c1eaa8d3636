"""The location and spread of a posterior, and Student t distributions that have them.

A `LocationScale` is the affine map θ = centre + z @ root. It takes *standardised* points z, which have about zero mean
and unit covariance, to parameters θ. Other files call one a *shape*. It serves as the metric of Hamiltonian Monte
Carlo, and as the location and scale of a Student t proposal for importance sampling. Points are the rows of an array.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
from scipy import special, stats
from scipy.linalg import lapack

from pymc_scores.smc.particles import log_total, normalised

SOBOL_BITS = 30  # The binary digits in each coordinate of a Sobol point.
RIDGE = 1e-5  # This is added to a standardised variance, so that it stays positive where the points do not vary.
# These shares of its own diagonal are added to a matrix, so that rounding cannot make its Cholesky factor fail.
FITTED_JITTER = 1e-13
SAMPLE_JITTER = 1e-10
LONGEST_GRADIENT = 8  # A gradient is shortened to at most this multiple of the median length.
TINY = 1e-300  # This avoids a division by zero.
# These bound the squared ratio of the points' variance to a fitted one from below: see `_least_eigenvalue`.
LEAST_EIGENVALUE_IF_MANY = 0.1
LEAST_EIGENVALUE_IF_FEW = 1e-10
FLOOR_FADING = 8  # The higher this power, the more points it takes for the first of those bounds to apply.


@dataclass(frozen=True)
class LocationScale:
    """The map θ = centre + z @ root from a standardised z. The covariance of θ is then rootᵀ·root."""

    centre: np.ndarray
    root: np.ndarray  # a square matrix, which need not be triangular
    inverse: np.ndarray  # the inverse of `root`
    log_det: float  # the log determinant of `root`

    @classmethod
    def diagonal(cls, centre: np.ndarray, scales: np.ndarray) -> "LocationScale":
        """The shape of uncorrelated parameters with these standard deviations."""
        return cls(centre, np.diag(scales), np.diag(1 / scales), float(np.log(scales).sum()))

    def standardise(self, theta: np.ndarray) -> np.ndarray:
        """The z that this map takes to `theta`."""
        return (theta - self.centre) @ self.inverse

    def reshaped(self, shift: np.ndarray, covariance: np.ndarray) -> "LocationScale":
        """The shape that has the mean `shift` and this covariance, both given in the present standardised coordinates.

        With predictors on their raw scales, a covariance matrix of θ itself can be too ill-conditioned to factorise
        accurately. A series of small changes in standardised coordinates keeps the accuracy.
        """
        factor = np.linalg.cholesky(covariance + FITTED_JITTER * np.diag(np.diag(covariance)), upper=True)
        inverse_factor = lapack.dtrtri(factor)[0]
        return LocationScale(
            centre=self.centre + shift @ self.root,
            root=factor @ self.root,
            inverse=self.inverse @ inverse_factor,
            log_det=self.log_det + float(np.log(np.diag(factor)).sum()),
        )

    def matching_moments(self, theta: np.ndarray, weights: np.ndarray) -> "LocationScale":
        """The shape with the weighted mean and covariance of the points. The weights add up to 1."""
        z = self.standardise(theta)
        mean = weights @ z
        deviations = z - mean
        return self.reshaped(mean, (deviations.T * weights) @ deviations + RIDGE * np.eye(len(mean)))

    def matching_gradients(self, theta: np.ndarray, gradient: np.ndarray) -> "LocationScale":
        """The shape fitted to some points and to the gradient of the log density at each.

        A Normal density has the gradient ∇ = −Σ⁻¹(θ − μ). So Σ·Cov(∇)·Σ = Cov(θ) and μ = mean(θ) + Σ·mean(∇),
        whichever points are given, and we solve these for Σ and μ. Unlike the sample covariance, the result hardly
        depends on the points. That matters because a metric that depends on the particles which it moves biases them.
        """
        z = self.standardise(theta)
        slopes = _trimmed(np.nan_to_num(gradient, posinf=0, neginf=0) @ self.root.T)
        # With Cov(z) = L·Lᵀ, the solution is Σ = L·(Lᵀ·Cov(∇)·L)^(−1/2)·Lᵀ.
        lower = np.linalg.cholesky(_covariance(z))
        values, vectors = np.linalg.eigh(lower.T @ _covariance(slopes) @ lower)
        values = np.maximum(values, _least_eigenvalue(*z.shape))
        half = lower @ vectors * values**-0.25  # Each of the two factors of Σ takes half of the power −1/2.
        covariance = half @ half.T
        return self.reshaped(z.mean(axis=0) + slopes.mean(axis=0) @ covariance, covariance)

    def log_density(self, theta: np.ndarray, nu: np.ndarray | float) -> np.ndarray:
        """The log density at each point of the Student t with this shape and `nu` degrees of freedom.

        If `nu` is an array, the result has a row for each of its values.
        """
        z = self.standardise(theta)
        return self.log_density_at(np.einsum("ij,ij->i", z, z), nu)

    def log_density_at(self, distances: np.ndarray, nu: np.ndarray | float) -> np.ndarray:
        """The Student t log density at points that have these squared Mahalanobis distances from the centre."""
        d = len(self.centre)
        nu = np.asarray(nu)[..., None]
        constant = special.gammaln((nu + d) / 2) - special.gammaln(nu / 2) - d / 2 * np.log(nu * np.pi)
        return constant - self.log_det - (nu + d) / 2 * np.log1p(distances / nu)


def _least_eigenvalue(count: int, dimension: int) -> float:
    """The floor on the eigenvalues in `matching_gradients`, which keeps the fit from being far wider than the points.

    Hard bounds confine a density without any gradient, so the gradients alone could suggest an endless width. But a
    few points understate the spread in some directions, so the floor fades as their count falls to twice the dimension.
    """
    trust_in_points = (1 - min(1, 2 * dimension / count)) ** FLOOR_FADING
    return LEAST_EIGENVALUE_IF_MANY * trust_in_points + LEAST_EIGENVALUE_IF_FEW


def _covariance(x: np.ndarray) -> np.ndarray:
    """The sample covariance of the rows, with a little added to keep it positive definite."""
    deviations = x - x.mean(axis=0)
    covariance = deviations.T @ deviations / len(x)
    return covariance + np.diag(RIDGE + SAMPLE_JITTER * np.diag(covariance))


def _trimmed(gradients: np.ndarray) -> np.ndarray:
    """The gradients, with the rare huge ones shortened. Those come from narrow regions, such as a funnel's neck."""
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(gradients, axis=1, keepdims=True)
    longest = LONGEST_GRADIENT * np.median(lengths) + TINY
    return gradients * np.minimum(1, longest / np.maximum(lengths, TINY))


@dataclass(frozen=True)
class StudentMixture:
    """A weighted sum of Student t densities, for use as an importance proposal."""

    shapes: Sequence[LocationScale]
    weights: Sequence[float] | np.ndarray  # They need not add up to 1, and are used as they are.
    nu: Sequence[float] | float  # the degrees of freedom, for each component or for all of them

    def draws(self, counts: Sequence[int] | np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`counts[k]` draws from each component k, stacked in the order of the components."""
        parts = []
        for shape, count, nu in zip(self.shapes, counts, self._each_nu()):
            parts.append(shape.centre + student_draws(rng, count, len(shape.centre), nu) @ shape.root)
        return np.concatenate(parts)

    def log_density(self, theta: np.ndarray) -> np.ndarray:
        """The log density at each point. It is −inf if there are no components."""
        components = zip(self.shapes, self.weights, self._each_nu())
        terms = (np.log(weight) + shape.log_density(theta, nu) for shape, weight, nu in components)
        return reduce(np.logaddexp, terms, np.full(len(theta), -np.inf))

    def gradient(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient, which averages the components' gradients by their shares of the density."""
        levels = []
        slopes = []
        for shape, weight, nu in zip(self.shapes, self.weights, self._each_nu()):
            z = shape.standardise(theta)
            distances = np.einsum("ij,ij->i", z, z)
            levels.append(np.log(weight) + shape.log_density_at(distances, nu))
            slopes.append((z @ shape.inverse.T) * (-(nu + z.shape[1]) / (nu + distances))[:, None])
        by_point = np.transpose(levels)
        log_density = log_total(by_point)
        shares = normalised(by_point)  # (points, components)
        return log_density, np.einsum("ik,kij->ij", shares, slopes)

    def _each_nu(self) -> np.ndarray:
        return np.broadcast_to(self.nu, len(self.shapes))


def student_draws(rng: np.random.Generator, count: int, dimension: int, nu: float) -> np.ndarray:
    """Independent draws from the standard multivariate Student t, with the shape (count, dimension)."""
    return rng.standard_normal((count, dimension)) / np.sqrt(rng.chisquare(nu, (count, 1)) / nu)


def even_student_draws(count: int, dimension: int, nu: float, rng: np.random.Generator) -> np.ndarray:
    """Standard Student t draws that cover the space more evenly than independent ones, without bias.

    They are antithetic pairs, z and −z, from a Sobol sequence. A random digital shift, which is an exclusive-or of all
    the points with one random point, makes each of them uniform on the cube and keeps them evenly spread.
    """
    n_pairs = (count + 1) // 2
    shifted = _sobol(n_pairs, dimension) ^ rng.integers(2**SOBOL_BITS, size=dimension)
    normal_draws = special.ndtri((shifted + 0.5) / 2**SOBOL_BITS)
    draws = normal_draws / np.sqrt(rng.chisquare(nu, (n_pairs, 1)) / nu)
    return np.stack([draws, -draws], axis=1).reshape(-1, dimension)[:count]


@lru_cache(maxsize=16)
def _sobol(count: int, dimension: int) -> np.ndarray:
    """The first `count` points of a fixed Sobol sequence, as integers of `SOBOL_BITS` binary digits."""
    points = stats.qmc.Sobol(dimension, bits=SOBOL_BITS, rng=0).random_base2((count - 1).bit_length())
    return (points[:count] * 2**SOBOL_BITS).astype(np.int64)
