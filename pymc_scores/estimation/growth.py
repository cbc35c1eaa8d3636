"""Detect a fitted density that cannot be normalised, because it grows without bound.

A score that ignores the normalising constant can be least at parameters for which no constant exists, such as a
Gaussian with a precision matrix that is not positive definite. We follow a few rays outwards from the data, and see
whether the log density keeps rising along one. That can reveal such a fit, but cannot rule it out.

The density's `probe` holds the data and the fitted parameters, and `probe.compile` turns a graph into a function of the
data at those parameters. The density's `event_axes` are the axes of the data that run over the coordinates of one
observation, so there are none if the observations are scalars.
"""

import numpy as np
from pytensor.graph.basic import Variable

from pymc_scores.backend.compiled import ArrayFunction
from pymc_scores.checks.weights import Weight
from pymc_scores.estimation.conditionals import SymbolicDensity
from pymc_scores.graph.operations import MATRIX_FUNCTIONS, operation

# The log density is compared at these distances along a ray, in multiples of the largest absolute value in the data.
DISTANCES = (0, 1e3, 1e4, 1e5)
LOG_SHRINKAGES = (20, 40, 80)  # On the simplex, one share is divided by e to each of these powers instead.
SHARES_OF_CONE_RAY = (0, 0.01, 0.1, 1)  # For a positive definite matrix, these shares of the largest distance are used.
SOLVED = 1e-12  # Conjugate gradients stop at this squared residual.
# They also stop once the steps times the number of data values reach this budget, but not before the fewest steps.
STEP_BUDGET = 30_000_000
FEWEST_STEPS = 100


def grows_without_bound(density: SymbolicDensity, weight: Weight | None = None) -> bool:
    """Whether the log density keeps rising along some ray from the data, so that it has no normalising constant.

    `weight` is that of a weighted Hyvärinen score. A ray does not count if it leaves the region where that is positive.
    The circle, the sphere and discrete vectors are not searched.
    """
    probe = density.probe
    support = density.support
    if support.kind in ("circular", "sphere") or (support.discrete and density.event_axes):
        return False
    evaluate = probe.compile([density.log_density])
    if support.kind == "simplex":
        return _grows_towards_a_face(density, evaluate)
    # If the data enter a determinant, an inverse or the like, they are taken to be a positive definite matrix.
    # `local.moving` holds the variables of the graph whose values change with the data.
    nodes = (var.owner for var in density.local.moving if var.owner)
    matrices = [node.inputs[0] for node in nodes if type(operation(node)).__name__ in MATRIX_FUNCTIONS]
    if matrices:
        return _grows_in_the_cone(density, matrices[0], evaluate)

    # One ray raises all the values that have no upper bound, and one lowers all those that have no lower bound.
    rays = [np.where(np.isinf(support.upper), 1.0, 0.0), np.where(np.isinf(support.lower), -1.0, 0.0)]
    if density.event_axes and not support.bounded:
        rays += _upward_curvature(density)
    unit = np.ceil(np.abs(probe.data).max())
    for ray in rays:
        if weight and not weight(probe.data + DISTANCES[1] * unit * ray).any():
            continue
        if _keeps_rising([evaluate(probe.data + distance * unit * ray)[0] for distance in DISTANCES]):
            return True
    return False


def _keeps_rising(log_densities: list[np.ndarray]) -> bool:
    """Whether the log density of some observation rises from each entry of the list to the next."""
    levels = np.array(log_densities)
    return bool((levels[1:] > levels[:-1]).all(axis=0).any())


def _grows_towards_a_face(density: SymbolicDensity, evaluate: ArrayFunction) -> bool:
    """Whether the density of the log ratios keeps rising as one share vanishes, as under a Dirichlet with α < 0."""
    data = density.probe.data
    for one_share in np.eye(data.shape[-1]):
        moved = [data * np.exp(-shrinkage * one_share) for shrinkage in LOG_SHRINKAGES]
        # The sum of the logs is the log Jacobian of the change to the log scale.
        if _keeps_rising([evaluate(y)[0] + np.log(y).sum(axis=density.event_axes) for y in moved]):
            return True
    return False


def _grows_in_the_cone(density: SymbolicDensity, matrix: Variable, evaluate: ArrayFunction) -> bool:
    """For data that fill a positive definite `matrix` S, whether the log density keeps rising along a ray S + t·vv′.

    Rays of this form stay among the positive definite matrices. A Wishart log density, with its term −tr(ΦS)/2, rises
    along one if v′Φv < 0.
    """
    probe = density.probe
    shape = probe.data.shape
    size = probe.data.size
    # Passing 0, 1, 2, … as the data shows which value of the data each entry of the matrix holds.
    entries = probe.compile([matrix])(np.arange(size, dtype=float).reshape(shape))[0]
    is_arrangement_of_data = entries.ndim == 2 and np.array_equal(np.unique(entries), np.arange(size))
    if not is_arrangement_of_data:
        return False
    index = entries.astype(int)
    far = DISTANCES[-1] * np.abs(probe.data).max()

    # Far out along the identity matrix, the gradient is that of the part of the log density that is linear in S. A
    # value that fills two entries of S has its slope shared between them.
    identity = np.zeros(size)
    identity[np.diag(index)] = 1
    slope = probe.compile([density.gradient])(probe.data + far * identity.reshape(shape))[0].ravel()
    linear_part = (slope / np.bincount(index.ravel()))[index]
    if not np.isfinite(linear_part).all():
        return False
    # That part rises fastest for the eigenvector v with the largest eigenvalue.
    _, eigenvectors = np.linalg.eigh(linear_part + linear_part.T)
    v = eigenvectors[:, -1]
    ray = np.zeros(size)
    ray[index] = np.outer(v, v)
    levels = np.array([evaluate(probe.data + share * far * ray.reshape(shape))[0] for share in SHARES_OF_CONE_RAY])
    return bool((levels[1:] > levels[:-1]).all())


def _upward_curvature(density: SymbolicDensity) -> list[np.ndarray]:
    """A list with one direction in which the log density curves upwards at the data, or an empty list.

    We run conjugate gradients on minus the Hessian, from a random right-hand side. That needs only products with the
    Hessian, and meets a direction of negative curvature before it converges if the matrix is not positive definite.
    """
    probe = density.probe
    vector = density.value.type()
    hessian_times = probe.compile([density.hessian_times(vector)], vector)
    residual = np.random.default_rng(0).normal(size=probe.data.shape)
    direction = residual
    n_steps = max(FEWEST_STEPS, min(2 * probe.data.size, STEP_BUDGET // probe.data.size))
    for _ in range(n_steps):
        product = -hessian_times(probe.data, direction)[0]
        curvature = np.sum(direction * product)
        squared_residual = np.sum(residual**2)
        if curvature < 0:
            return [direction / np.abs(direction).max()]
        if not curvature > 0 or squared_residual < SOLVED:
            break
        residual = residual - squared_residual / curvature * product
        direction = residual + np.sum(residual**2) / squared_residual * direction
    return []
