"""Recognise a normal linear model, however it is written, and read off its design matrix."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified, vectorised
from pymc_scores.checks.base import NO_DERIVATIVE
from pymc_scores.graph.certificate import Assignment, random_points, same_density
from pymc_scores.graph.factors import Factors, Observed, Parameter
from pymc_scores.graph.families import family, parameters
from pymc_scores.graph.operations import depends_on
from pymc_scores.subsets.design import coordinates_of
from pymc_scores.subsets.quadratic import Quadratic, least_squares
from pymc_scores.subsets.terms import SearchedTerms

# The mean is linear if it is as the design matrix predicts at random coefficients of these sizes, to within this share.
TRIAL_SIZES = (1, 100)
LINEAR = 1e-6
CANCELLED = 1e-14  # a relative change that is only rounding


def linear_model(factors: Factors, terms: SearchedTerms, frequencies: dict[str, np.ndarray]) -> Quadratic | None:
    """None unless the mean is linear in its parameters, and the noise is known but for at most one factor."""
    if any(p.role == "latent" for p in factors.parameters):
        return None
    points = random_points(factors)
    pairs = [_mean_and_noise(o, points) for o in factors.observed]
    if None in pairs:
        return None
    mean, noise = (simplified(pt.concatenate([graph.ravel() for graph in part])) for part in zip(*pairs))
    scales = [p for p in factors.parameters if _changes(noise, p, points)]
    coefficients = [p for p in factors.parameters if _changes(mean, p, points) or p.name in terms.variables]
    matrices = {p.name: to_elements(p) for p in coefficients}
    variables = {name: matrix for name, matrix in matrices.items() if matrix is not None}
    if len(variables) < len(coefficients) or any(p in scales for p in coefficients):
        return None
    sd, other_sd = (np.asarray(evaluate([noise], point)[0], float) for point in points)
    if not np.allclose(sd / other_sd, sd[0] / other_sd[0]):
        return None

    coordinates = coordinates_of(variables, terms)
    size = len(coordinates.to_elements)
    trials = np.random.default_rng(0).normal(size=(len(TRIAL_SIZES), size)) * np.reshape(TRIAL_SIZES, (-1, 1))
    probes = np.vstack([np.zeros(size), np.eye(size), trials]) @ coordinates.to_elements
    means = _means_at(probes, mean, coefficients, points[0])
    offset = means[0]
    at_trials = means[1 + size :]
    X = (means[1 : 1 + size] - offset).T
    misses = np.abs(trials @ X.T + offset - at_trials)
    if not (misses <= LINEAR * (np.abs(trials) @ np.abs(X.T) + np.abs(offset))).all():
        return None

    y = np.concatenate([(np.log(o.data) if _kind(o) == "LogNormal" else o.data).ravel() for o in factors.observed])
    counts = np.concatenate([frequencies.get(o.name, np.ones(o.data.shape)).ravel() for o in factors.observed])
    weights = np.sqrt(counts) / sd
    return least_squares(
        X * weights[:, None],
        (y - offset) * weights,
        coordinates,
        int(counts.sum()),
        is_noise_known=np.array_equal(sd, other_sd),
        method="Zellner and Siow's, for a normal linear model",
    )


def to_elements(p: Parameter) -> np.ndarray | None:
    """The matrix from a variable's free values to its elements. None if a constraint that is not linear ties them."""
    if p.size == p.initial.size:
        return np.eye(p.size)
    steps = np.vstack([np.eye(p.size), np.full(p.size, 2.0)]).reshape(-1, *p.unconstrained.type.shape)
    (values,) = evaluate(vectorised([p.backward], {p.unconstrained: pt.constant(steps.astype(p.unconstrained.dtype))}))
    *rows, at_twos = values.reshape(len(steps), -1)
    return np.array(rows, float) if np.allclose(2 * np.sum(rows, axis=0), at_twos, atol=LINEAR) else None


def _changes(graph: Variable, p: Parameter, points: list[Assignment]) -> bool:
    """Whether it changes with the parameter. A mean that is read from a density holds the scale too, which cancels."""
    if not depends_on([graph], p.value):
        return False
    here, there = points
    (before,), (after,) = (evaluate([graph], point) for point in (here, here | {p.value: there[p.value]}))
    return not np.allclose(before, after, rtol=CANCELLED, atol=0)


def _kind(o: Observed) -> str:
    return family(o.dist) if o.dist is not None else ""


def _mean_and_noise(o: Observed, points: list[Assignment]) -> list[Variable] | None:
    """Those of a Normal or a LogNormal. A density that is written by hand is tested for being Normal."""
    if _kind(o) in ("Normal", "LogNormal"):
        found = [pt.atleast_1d(own) for own in parameters(o.dist)]
        is_whole = o.data.shape == o.layout.shape or o.layout.ndim < 2
        return [pt.broadcast_to(own, o.data.shape) for own in found] if is_whole else None
    if o.support.declared or o.data.dtype.kind != "f" or o.logp.ndim != o.data.ndim:
        return None
    try:
        slope = pt.grad(o.logp.sum(), o.value)
        precision = -pt.grad(slope.sum(), o.value, disconnected_inputs="ignore")
    except NO_DERIVATIVE:
        return None
    slope, precision = clone_replace([slope, precision], {o.value: pt.constant(np.zeros_like(o.data))})
    mean = slope / precision
    normal = (pt.log(precision / (2 * np.pi)) - precision * (o.value - mean) ** 2) / 2
    return [mean, precision**-0.5] if same_density(normal.sum(), o.logp.sum(), points) else None


def _means_at(probes: np.ndarray, mean: Variable, coefficients: list[Parameter], point: Assignment) -> np.ndarray:
    """The mean for each row of `probes`, which has the elements of the coefficients end to end."""
    pieces = np.split(probes, np.cumsum([p.initial.size for p in coefficients])[:-1], axis=1)
    batches = {
        p.value: pt.constant(piece.reshape(-1, *p.initial.shape).astype(p.value.dtype))
        for p, piece in zip(coefficients, pieces)
    }
    (means,) = evaluate(vectorised([mean], batches), point)
    return np.broadcast_to(means, (len(probes), means.shape[-1]))
