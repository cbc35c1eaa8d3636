"""Recognise a normal linear model, however it is written, and read off its design matrix.

A variable selection is much faster if each sub-model can be fitted by least squares. But a PyMC model has no design
matrix, only a graph that computes the mean. So we treat that graph as a black box. Its value at zero coefficients is
the offset, and its change when one coefficient is set to 1 is a column of X. The mean is linear if offset + Xβ then
predicts it at random coefficients β.

The model comes as `Factors`, which are the log densities of its variables as PyTensor graphs. Each variable's `value`
is the symbolic input that stands for it in those graphs, and a *point* maps such inputs to arrays. `terms` says which
coefficients a sub-model may fix at zero.

An *element* is one entry of a variable, as the user sees it. β holds the *free values* instead, which are fewer if the
elements sum to zero. A `Parameter` has `size` free values and `initial.size` elements. `Coordinates` lays out all the
free values as one vector, and its matrix `to_elements` maps them to the elements.
"""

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
from pymc_scores.subsets.design import Coordinates, coordinates_of
from pymc_scores.subsets.quadratic import Quadratic, least_squares
from pymc_scores.subsets.terms import SearchedTerms

TRIAL_SIZES = (1, 100)  # Linearity is tested at random coefficients with these standard deviations.
LINEAR = 1e-6  # The largest relative error with which a function still counts as linear.
CANCELLED = 1e-14  # A relative change below this is only rounding.


def linear_model(factors: Factors, terms: SearchedTerms, frequencies: dict[str, np.ndarray]) -> Quadratic | None:
    """The model's sub-models as least-squares problems, or None if it is not a normal linear model.

    The mean must be linear in its parameters. The noise may differ between rows, but must be known up to one common
    factor. `frequencies` says how many times each row counts, for the observed variables that have weights.
    """
    if any(p.role == "latent" for p in factors.parameters):
        return None
    points = random_points(factors)  # Two random values of all the parameters.
    pairs = [_mean_and_noise(o, points) for o in factors.observed]
    if None in pairs:
        return None
    means, noises = zip(*pairs)
    mean = simplified(pt.concatenate([graph.ravel() for graph in means]))
    noise = simplified(pt.concatenate([graph.ravel() for graph in noises]))
    scales = [p for p in factors.parameters if _changes(noise, p, points)]
    coefficients = [p for p in factors.parameters if _changes(mean, p, points) or p.name in terms.variables]
    matrices = {p.name: to_elements(p) for p in coefficients}
    variables = {name: matrix for name, matrix in matrices.items() if matrix is not None}
    # A coefficient must not have a nonlinear constraint, or change the noise as well as the mean.
    if len(variables) < len(coefficients) or any(p in scales for p in coefficients):
        return None
    # Between the two points, the noise must change by the same factor in every row.
    sd, other_sd = (np.asarray(evaluate([noise], point)[0], float) for point in points)
    if not np.allclose(sd / other_sd, sd[0] / other_sd[0]):
        return None

    coordinates = coordinates_of(variables, terms)
    found = _design_and_offset(mean, coefficients, coordinates, points[0])
    if found is None:
        return None
    X, offset = found
    responses = [np.log(o.data) if _kind(o) == "LogNormal" else o.data for o in factors.observed]
    y = np.concatenate([response.ravel() for response in responses])
    counts = np.concatenate([frequencies.get(o.name, np.ones(o.data.shape)).ravel() for o in factors.observed])
    weights = np.sqrt(counts) / sd
    return least_squares(
        X * weights[:, None],
        (y - offset) * weights,
        coordinates,
        n=int(counts.sum()),
        is_noise_known=np.array_equal(sd, other_sd),
        method="Zellner and Siow's, for a normal linear model",
    )


def _design_and_offset(
    mean: Variable, coefficients: list[Parameter], coordinates: Coordinates, point: Assignment
) -> tuple[np.ndarray, np.ndarray] | None:
    """The X and the offset for which mean = offset + Xβ, or None if that fails at random coefficients β."""
    size = len(coordinates.to_elements)
    trials = np.random.default_rng(0).normal(size=(len(TRIAL_SIZES), size)) * np.reshape(TRIAL_SIZES, (-1, 1))
    probes = np.vstack([np.zeros(size), np.eye(size), trials]) @ coordinates.to_elements
    means = _means_at(probes, mean, coefficients, point)
    offset = means[0]
    X = (means[1 : 1 + size] - offset).T
    at_trials = means[1 + size :]
    errors = np.abs(trials @ X.T + offset - at_trials)
    magnitudes = np.abs(trials) @ np.abs(X.T) + np.abs(offset)
    return (X, offset) if (errors <= LINEAR * magnitudes).all() else None


def to_elements(p: Parameter) -> np.ndarray | None:
    """The matrix from a variable's free values to its elements, with shape (free values, elements).

    It is the identity unless a constraint ties the elements, as when they sum to zero. If that constraint is not
    linear, as for a simplex, the result is None.
    """
    if p.size == p.initial.size:
        return np.eye(p.size)
    # `backward` is the graph of the elements, in terms of the symbolic free values `unconstrained`.
    # The unit vectors give the rows of the matrix, and a vector of twos tests that the transform is linear.
    probes = np.vstack([np.eye(p.size), np.full(p.size, 2.0)]).reshape(-1, *p.unconstrained.type.shape)
    (values,) = evaluate(vectorised([p.backward], {p.unconstrained: pt.constant(probes.astype(p.unconstrained.dtype))}))
    *rows, at_twos = values.reshape(len(probes), -1)
    return np.array(rows, float) if np.allclose(2 * np.sum(rows, axis=0), at_twos, atol=LINEAR) else None


def _changes(graph: Variable, p: Parameter, points: list[Assignment]) -> bool:
    """Whether the value of the graph changes when this parameter alone moves from the first point to the second.

    It is not enough that the graph mentions the parameter. A mean that is derived from a hand-written density mentions
    the scale too, although that cancels.
    """
    if not depends_on([graph], p.value):
        return False
    here, there = points
    (before,) = evaluate([graph], here)
    (after,) = evaluate([graph], here | {p.value: there[p.value]})
    return not np.allclose(before, after, rtol=CANCELLED, atol=0)


def _kind(o: Observed) -> str:
    """The name of the variable's distribution, or an empty string if it has only a log density."""
    return family(o.dist) if o.dist is not None else ""


def _mean_and_noise(o: Observed, points: list[Assignment]) -> list[Variable] | None:
    """The graphs of `mu` and `sigma`, in the shape of the data, if the variable is Normal or LogNormal. Otherwise None.

    A density that is written by hand may be Normal too. Its first two derivatives in the data then give its mean and
    precision, and we check at the `points` that the Normal with those values has the same density.
    """
    if _kind(o) in ("Normal", "LogNormal"):
        found = [pt.atleast_1d(own) for own in parameters(o.dist)]
        # `layout` has the user's shape, missing values included, whereas `data` leaves them out. With values missing
        # from a matrix, the data no longer line up with the parameters.
        is_whole = o.data.shape == o.layout.shape or o.layout.ndim < 2
        return [pt.broadcast_to(own, o.data.shape) for own in found] if is_whole else None
    # Only a hand-written density, whose support is not `declared`, with a term for each continuous value is tried.
    if o.support.declared or o.data.dtype.kind != "f" or o.logp.ndim != o.data.ndim:
        return None
    try:
        slope = pt.grad(o.logp.sum(), o.value)
        precision = -pt.grad(slope.sum(), o.value, disconnected_inputs="ignore")
    except NO_DERIVATIVE:
        return None
    # A Normal log density has the slope precision·(mean − y), which at y = 0 gives the mean.
    slope, precision = clone_replace([slope, precision], {o.value: pt.constant(np.zeros_like(o.data))})
    mean = slope / precision
    normal = (pt.log(precision / (2 * np.pi)) - precision * (o.value - mean) ** 2) / 2
    return [mean, precision**-0.5] if same_density(normal.sum(), o.logp.sum(), points) else None


def _means_at(probes: np.ndarray, mean: Variable, coefficients: list[Parameter], point: Assignment) -> np.ndarray:
    """The mean at each row of `probes`, with shape (probes, observations).

    A probe holds the elements of all the `coefficients`, end to end. The other parameters are as in `point`.
    """
    pieces = np.split(probes, np.cumsum([p.initial.size for p in coefficients])[:-1], axis=1)
    batches = {
        p.value: pt.constant(piece.reshape(-1, *p.initial.shape).astype(p.value.dtype))
        for p, piece in zip(coefficients, pieces)
    }
    (means,) = evaluate(vectorised([mean], batches), point)
    return np.broadcast_to(means, (len(probes), means.shape[-1]))
