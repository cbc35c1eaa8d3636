"""∫q^(1+a) in closed form, by the name of the family. The other arguments are those of PyMC's Op."""

from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable


def _normal(a: TensorVariable, log_determinant: TensorVariable, size: TensorVariable | int = 1) -> TensorVariable:
    """The determinant is that of the covariance's root."""
    return pt.exp(-a * log_determinant - size * (a * np.log(2 * np.pi) + pt.log1p(a)) / 2)


def _student_t(
    a: TensorVariable, nu: TensorVariable, log_determinant: TensorVariable, size: TensorVariable | int = 1
) -> TensorVariable:
    def log_mass(exponent: TensorVariable) -> TensorVariable:
        return pt.gammaln(exponent - size / 2) - pt.gammaln(exponent) + size * pt.log(np.pi * nu) / 2 + log_determinant

    return pt.exp(log_mass((1 + a) * (nu + size) / 2) - (1 + a) * log_mass((nu + size) / 2))


def _gamma(a: TensorVariable, shape: TensorVariable, scale: TensorVariable) -> TensorVariable:
    raised = (1 + a) * shape - a
    log_integral = pt.gammaln(raised) - (1 + a) * pt.gammaln(shape) - raised * pt.log1p(a) - a * pt.log(scale)
    return pt.where(raised > 0, pt.exp(log_integral), np.inf)


def _dirichlet(a: TensorVariable, shapes: TensorVariable) -> TensorVariable:
    def log_beta(x: TensorVariable) -> TensorVariable:
        return pt.gammaln(x).sum(axis=-1) - pt.gammaln(x.sum(axis=-1))

    raised = (1 + a) * shapes - a
    return pt.where((raised > 0).all(axis=-1), pt.exp(log_beta(raised) - (1 + a) * log_beta(shapes)), np.inf)


def _ellipse(matrix: TensorVariable) -> tuple[TensorVariable, TensorVariable]:
    """The log determinant of the matrix's root, and its size."""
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
    "LogNormal": lambda a, mu, sigma: _normal(a, pt.log(sigma) + mu - a * sigma**2 / (2 + 2 * a)),
    "MvNormal": lambda a, mu, cov: _normal(a, *_ellipse(cov)),
    "MvStudentT": lambda a, nu, mu, scale: _student_t(a, nu, *_ellipse(scale)),
    "Normal": lambda a, mu, sigma: _normal(a, pt.log(sigma)),
    "StudentT": lambda a, nu, mu, sigma: _student_t(a, nu, pt.log(sigma)),
    "Uniform": lambda a, lower, upper: (upper - lower) ** -a,
}
