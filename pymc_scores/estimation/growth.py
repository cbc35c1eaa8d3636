"""Whether a fitted density without its normaliser could have one."""

import numpy as np
from pytensor.graph.basic import Variable

from pymc_scores.backend.compiled import ArrayFunction
from pymc_scores.checks.weights import Weight
from pymc_scores.estimation.conditionals import SymbolicDensity
from pymc_scores.graph.operations import MATRIX_FUNCTIONS, operation

SOLVED = 1e-12  # the squared residual at which conjugate gradients stop


def grows_without_bound(density: SymbolicDensity, weight: Weight | None = None) -> bool:
    """Whether the log density keeps rising along some ray from the data, so that it has no normaliser.

    A ray does not count once it has left the region in which the `weight` is positive.
    """
    probe = density.probe
    support = density.support
    if support.kind in ("circular", "sphere") or (support.discrete and density.event_axes):
        return False
    evaluate = probe.compile([density.log_density])
    if support.kind == "simplex":
        return _grows_towards_a_face(density, evaluate)
    nodes = (v.owner for v in density.local.moving if v.owner)
    matrices = [node.inputs[0] for node in nodes if type(operation(node)).__name__ in MATRIX_FUNCTIONS]
    if matrices:
        return _grows_in_the_cone(density, matrices[0], evaluate)
    rays = [np.isinf(support.upper) * 1.0, np.isinf(support.lower) * -1.0]
    if density.event_axes and all(np.all(ray) for ray in rays):
        rays += _upward_curvature(density)
    reach = np.ceil(np.abs(probe.data).max())
    for ray in rays:
        if weight and not weight(probe.data + 1e3 * reach * ray).any():
            continue
        levels = np.array([evaluate(probe.data + t * reach * ray)[0] for t in (0, 1e3, 1e4, 1e5)])
        if (levels[1:] > levels[:-1]).all(axis=0).any():
            return True
    return False


def _grows_towards_a_face(density: SymbolicDensity, evaluate: ArrayFunction) -> bool:
    """Whether the density of the log ratios keeps rising as one share vanishes, as under a Dirichlet with α < 0."""
    data = density.probe.data
    for part in np.eye(data.shape[-1]):
        moved = [data * np.exp(-t * part) for t in (20, 40, 80)]
        levels = np.array([evaluate(y)[0] + np.log(y).sum(axis=density.event_axes) for y in moved])
        if (levels[1:] > levels[:-1]).all(axis=0).any():
            return True
    return False


def _grows_in_the_cone(density: SymbolicDensity, matrix: Variable, evaluate: ArrayFunction) -> bool:
    """For data that fill a matrix S, whether the log density keeps rising along some ray S + t·vv′.

    Other rays would leave the positive definite matrices. Under a Wishart, v′Φv < 0 makes such a ray.
    """
    probe = density.probe
    entries = probe.compile([matrix])(np.arange(probe.data.size, dtype=float).reshape(probe.data.shape))[0]
    if entries.ndim != 2 or not np.array_equal(np.unique(entries), np.arange(probe.data.size)):
        return False  # the matrix is no mere arrangement of the data
    index = entries.astype(int)
    reach = 1e5 * np.abs(probe.data).max()
    identity = np.zeros(probe.data.size)
    identity[np.diag(index)] = 1
    # Far out, only the part of the log density that is linear in S is left.
    slope = probe.compile([density.gradient])(probe.data + reach * identity.reshape(probe.data.shape))[0].ravel()
    linear = (slope / np.bincount(index.ravel()))[index]
    if not np.isfinite(linear).all():
        return False
    v = np.linalg.eigh(linear + linear.T)[1][:, -1]
    ray = np.zeros(probe.data.size)
    ray[index] = np.outer(v, v)
    levels = np.array([evaluate(probe.data + t * reach * ray.reshape(probe.data.shape))[0] for t in (0, 0.01, 0.1, 1)])
    return bool((levels[1:] > levels[:-1]).all())


def _upward_curvature(density: SymbolicDensity) -> list[np.ndarray]:
    """A direction in which the log density is convex, if conjugate gradients meet one."""
    probe = density.probe
    vector = density.value.type()
    product = probe.compile([density.hessian_times(vector)], vector)
    direction = residual = np.random.default_rng(0).normal(size=probe.data.shape)
    for _ in range(max(100, min(2 * probe.data.size, 30_000_000 // probe.data.size))):
        image = -product(probe.data, direction)[0]
        curvature = np.sum(direction * image)
        size = np.sum(residual**2)
        if curvature < 0:
            return [direction / np.abs(direction).max()]
        if not curvature > 0 or size < SOLVED:
            break
        residual = residual - size / curvature * image
        direction = residual + np.sum(residual**2) / size * direction
    return []
