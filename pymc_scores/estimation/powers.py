"""Closed forms of ∫q^(1+a), the integral of a power of the density q, for common distributions.

The Tsallis score of power a needs this integral, and the Brier score needs it for a = 1. For a discrete distribution it
is a sum. `CLOSED_FORMS` maps the name of a PyMC distribution to a function of a and of its parameters. These are the
parameters of the random variable's Op, which may differ from those that a user passes: a Gamma has a scale and not a
rate.
"""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable


def _normal(a: TensorVariable, log_determinant: TensorVariable, size: TensorVariable | int = 1) -> TensorVariable:
    """The integral for a Normal in `size` dimensions. `log_determinant` is log σ, or ½ log det of the covariance."""
    return pt.exp(-a * log_determinant - size * (a * np.log(2 * np.pi) + pt.log1p(a)) / 2)


def _student_t(
    a: TensorVariable, nu: TensorVariable, log_determinant: TensorVariable, size: TensorVariable | int = 1
) -> TensorVariable:
    """The integral for a Student t in `size` dimensions. `log_determinant` is log σ, or ½ log det of its scale."""

    def log_mass(exponent: TensorVariable) -> TensorVariable:
        """log ∫(1 + r²/ν)^(−exponent) dy, where r is the standardised distance of y from the centre."""
        return pt.gammaln(exponent - size / 2) - pt.gammaln(exponent) + size * pt.log(np.pi * nu) / 2 + log_determinant

    return pt.exp(log_mass((1 + a) * (nu + size) / 2) - (1 + a) * log_mass((nu + size) / 2))


def _gamma(a: TensorVariable, shape: TensorVariable, scale: TensorVariable) -> TensorVariable:
    """The integral for a Gamma. q^(1+a) is a Gamma kernel with the shape `raised`, and diverges unless that is > 0."""
    raised = (1 + a) * shape - a
    log_integral = pt.gammaln(raised) - (1 + a) * pt.gammaln(shape) - raised * pt.log1p(a) - a * pt.log(scale)
    return pt.where(raised > 0, pt.exp(log_integral), np.inf)


def _dirichlet(a: TensorVariable, shapes: TensorVariable) -> TensorVariable:
    """The integral for a Dirichlet. q^(1+a) is a Dirichlet kernel with the shapes `raised`, which must all be > 0."""

    def log_beta(x: TensorVariable) -> TensorVariable:
        return pt.gammaln(x).sum(axis=-1) - pt.gammaln(x.sum(axis=-1))

    raised = (1 + a) * shapes - a
    return pt.where((raised > 0).all(axis=-1), pt.exp(log_beta(raised) - (1 + a) * log_beta(shapes)), np.inf)


def _log_determinant_and_size(matrix: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
    """½ log det of a positive definite matrix, and its number of rows."""
    diagonal = pt.diagonal(pt.linalg.cholesky(matrix), axis1=-2, axis2=-1)
    return pt.log(diagonal).sum(axis=-1), diagonal.shape[-1]


CLOSED_FORMS: dict[str, Callable[..., TensorVariable]] = {
    "Bernoulli": lambda a, p: p ** (1 + a) + (1 - p) ** (1 + a),
    "Beta": lambda a, first, second: _dirichlet(a, pt.stack(pt.broadcast_arrays(first, second), axis=-1)),
    "Categorical": lambda a, p: (p ** (1 + a)).sum(axis=-1),
    "Cauchy": lambda a, loc, scale: _student_t(a, pt.constant(1.0, dtype="float64"), pt.log(scale)),
    "Dirichlet": _dirichlet,
    "Exponential": lambda a, scale: scale**-a / (1 + a),
    "Gamma": _gamma,
    "Laplace": lambda a, loc, scale: (2 * scale) ** -a / (1 + a),
    # The integral of a LogNormal equals that of a Normal whose log σ is shifted by this much.
    "LogNormal": lambda a, mu, sigma: _normal(a, pt.log(sigma) + mu - a * sigma**2 / (2 + 2 * a)),
    "MvNormal": lambda a, mu, cov: _normal(a, *_log_determinant_and_size(cov)),
    "MvStudentT": lambda a, nu, mu, scale: _student_t(a, nu, *_log_determinant_and_size(scale)),
    "Normal": lambda a, mu, sigma: _normal(a, pt.log(sigma)),
    "StudentT": lambda a, nu, mu, sigma: _student_t(a, nu, pt.log(sigma)),
    "Uniform": lambda a, lower, upper: (upper - lower) ** -a,
}
