"""A location and a scale matrix: the metric of the moves, and the shape of an importance proposal."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, reduce

import numpy as np
from scipy import special, stats
from scipy.linalg import lapack

from pymc_scores.smc.particles import log_total, normalised

SOBOL_BITS = 30
RIDGE = 1e-5  # added to a variance, so that it stays positive where the particles do not vary


@dataclass(frozen=True)
class LocationScale:
    """θ = centre + z @ root, for a standardised z."""

    centre: np.ndarray
    root: np.ndarray
    inverse: np.ndarray
    log_det: float

    @classmethod
    def diagonal(cls, centre: np.ndarray, scales: np.ndarray) -> "LocationScale":
        return cls(centre, np.diag(scales), np.diag(1 / scales), float(np.log(scales).sum()))

    def standardise(self, theta: np.ndarray) -> np.ndarray:
        return (theta - self.centre) @ self.inverse

    def reshaped(self, shift: np.ndarray, covariance: np.ndarray) -> "LocationScale":
        """The location and scale with this mean and covariance in the present z.

        Composing small changes keeps the accuracy that raw predictors would cost a covariance matrix.
        """
        factor = np.linalg.cholesky(covariance + 1e-13 * np.diag(np.diag(covariance)), upper=True)
        return LocationScale(
            self.centre + shift @ self.root,
            factor @ self.root,
            self.inverse @ lapack.dtrtri(factor)[0],
            self.log_det + float(np.log(np.diag(factor)).sum()),
        )

    def matching_moments(self, theta: np.ndarray, weights: np.ndarray) -> "LocationScale":
        z = self.standardise(theta)
        mean = weights @ z
        z = z - mean
        return self.reshaped(mean, (z.T * weights) @ z + RIDGE * np.eye(len(mean)))

    def matching_gradients(self, theta: np.ndarray, gradient: np.ndarray) -> "LocationScale":
        """The covariance Σ with Σ·Cov(∇)·Σ = Cov(θ).

        For a Normal target this is exact whichever points are given. So, unlike their sample covariance,
        it hardly depends on the particles that it is about to move, which would bias them.
        """
        z = self.standardise(theta)
        pull = _trimmed(np.nan_to_num(gradient, posinf=0, neginf=0) @ self.root.T)
        spread, steepness = (_covariance(x) for x in (z, pull))
        lower = np.linalg.cholesky(spread)
        values, vectors = np.linalg.eigh(lower.T @ steepness @ lower)
        # Hard walls confine a density without any gradient, so never go far beyond the particles' spread.
        half = lower @ vectors * np.maximum(values, 0.1 * (1 - min(1, 2 * z.shape[1] / len(z))) ** 8 + 1e-10) ** -0.25
        covariance = half @ half.T
        return self.reshaped(z.mean(axis=0) + pull.mean(axis=0) @ covariance, covariance)

    def log_density(self, theta: np.ndarray, nu: np.ndarray | float) -> np.ndarray:
        """The log density of the Student t with this scale matrix; for an array of `nu`, one row each."""
        z = self.standardise(theta)
        return self.log_density_at(np.einsum("ij,ij->i", z, z), nu)

    def log_density_at(self, distances: np.ndarray, nu: np.ndarray | float) -> np.ndarray:
        """As `log_density`, for points whose standardised z have these squared lengths."""
        d = len(self.centre)
        nu = np.asarray(nu)[..., None]
        constant = special.gammaln((nu + d) / 2) - special.gammaln(nu / 2) - d / 2 * np.log(nu * np.pi)
        return constant - self.log_det - (nu + d) / 2 * np.log1p(distances / nu)


@dataclass(frozen=True)
class StudentMixture:
    """An importance proposal. Its density sums the components' with these weights, which need not add up to 1."""

    shapes: Sequence[LocationScale]
    weights: Sequence[float] | np.ndarray
    nu: Sequence[float] | float

    def draws(self, counts: Sequence[int] | np.ndarray, rng: np.random.Generator) -> np.ndarray:
        parts = zip(self.shapes, counts, np.broadcast_to(self.nu, len(self.shapes)))
        return np.concatenate([s.centre + student_draws(rng, n, len(s.centre), nu) @ s.root for s, n, nu in parts])

    def log_density(self, theta: np.ndarray) -> np.ndarray:
        parts = zip(self.shapes, self.weights, np.broadcast_to(self.nu, len(self.shapes)))
        terms = (np.log(weight) + shape.log_density(theta, nu) for shape, weight, nu in parts)
        return reduce(np.logaddexp, terms, np.full(len(theta), -np.inf))

    def gradient(self, theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The log density and its gradient, which is the mean of the components' gradients by their shares in it."""
        levels = []
        slopes = []
        for shape, weight, nu in zip(self.shapes, self.weights, np.broadcast_to(self.nu, len(self.shapes))):
            z = shape.standardise(theta)
            distances = np.einsum("ij,ij->i", z, z)
            levels.append(np.log(weight) + shape.log_density_at(distances, nu))
            slopes.append((z @ shape.inverse.T) * (-(nu + z.shape[1]) / (nu + distances))[:, None])
        by_point = np.transpose(levels)
        return log_total(by_point), np.einsum("ik,kij->ij", normalised(by_point), slopes)


def student_draws(rng: np.random.Generator, count: int, dimension: int, nu: float) -> np.ndarray:
    return rng.standard_normal((count, dimension)) / np.sqrt(rng.chisquare(nu, (count, 1)) / nu)


def _covariance(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(axis=0)
    covariance = x.T @ x / len(x)
    return covariance + np.diag(RIDGE + 1e-10 * np.diag(covariance))


def _trimmed(rows: np.ndarray) -> np.ndarray:
    """Shorten the rare huge gradients of a funnel's neck."""
    with np.errstate(over="ignore"):
        lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return rows * np.minimum(1, (8 * np.median(lengths) + 1e-300) / np.maximum(lengths, 1e-300))


def even_student_draws(count: int, dimension: int, nu: float, rng: np.random.Generator) -> np.ndarray:
    """Standard Student t draws that cover the space more evenly than independent ones, without bias.

    They are antithetic pairs from a Sobol sequence under a random digital shift.
    """
    shifted = _sobol((count + 1) // 2, dimension) ^ rng.integers(2**SOBOL_BITS, size=dimension)
    draws = special.ndtri((shifted + 0.5) / 2**SOBOL_BITS) / np.sqrt(rng.chisquare(nu, (len(shifted), 1)) / nu)
    return np.stack([draws, -draws], axis=1).reshape(-1, dimension)[:count]


@lru_cache(maxsize=16)
def _sobol(count: int, dimension: int) -> np.ndarray:
    points = stats.qmc.Sobol(dimension, bits=SOBOL_BITS, rng=0).random_base2((count - 1).bit_length())
    return (points[:count] * 2**SOBOL_BITS).astype(np.int64)
