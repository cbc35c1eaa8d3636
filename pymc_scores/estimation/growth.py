"""Whether a fitted density without its normaliser could have one."""

import numpy as np

from pymc_scores.estimation.conditionals import SymbolicDensity
from pymc_scores.graph.operations import MATRIX_FUNCTIONS, operation


def grows_without_bound(density: SymbolicDensity) -> bool:
    """Whether the log density keeps rising along some ray from the data, so that it has no normaliser."""
    probe, support = density.probe, density.support
    if support.kind == "circular" or (support.discrete and density.event_axes):
        return False
    if any(type(operation(v.owner)).__name__ in MATRIX_FUNCTIONS for v in density.local.moving if v.owner):
        return False  # the data are a matrix, and a ray would leave the positive definite ones
    evaluate = probe.compile([density.log_density])
    rays = [np.isinf(support.upper) * 1.0, np.isinf(support.lower) * -1.0]
    if density.event_axes and all(np.all(ray) for ray in rays):
        rays += _upward_curvature(density)
    reach = np.ceil(np.abs(probe.data).max())
    for ray in rays:
        levels = np.array([evaluate(probe.data + t * reach * ray)[0] for t in (0, 1e3, 1e4, 1e5)])
        if (levels[1:] > levels[:-1]).all(axis=0).any():
            return True
    return False


def _upward_curvature(density: SymbolicDensity) -> list[np.ndarray]:
    """A direction in which the log density is convex, if conjugate gradients meet one."""
    probe, vector = density.probe, density.value.type()
    product = probe.compile([density.hessian_times(vector)], vector)
    direction = residual = np.random.default_rng(0).normal(size=probe.data.shape)
    for _ in range(max(100, min(2 * probe.data.size, 30_000_000 // probe.data.size))):
        image = -product(probe.data, direction)[0]
        curvature, size = np.sum(direction * image), np.sum(residual**2)
        if curvature < 0:
            return [direction / np.abs(direction).max()]
        if not curvature > 0 or size < 1e-12:
            break
        residual = residual - size / curvature * image
        direction = residual + np.sum(residual**2) / size * direction
    return []
