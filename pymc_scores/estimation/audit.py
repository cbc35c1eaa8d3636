"""Checks that a hand-written density is what a rule takes it for."""

from collections.abc import Iterator

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.graph.basic import Apply, Constant
from pytensor.graph.traversal import toposort
from pytensor.scalar.math import Erf, Erfc, Erfcx, Sigmoid, Softplus
from pytensor.tensor import TensorVariable
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_scores.backend.compiled import compile_function
from pymc_scores.backend.compiled import evaluate as evaluate_once
from pymc_scores.checks.smoothness import find_obstacle, log_mass
from pymc_scores.errors import ScoreError
from pymc_scores.estimation.conditionals import Density
from pymc_scores.estimation.locality import operation, read_inputs
from pymc_scores.spaces.scales import Unbounded

_SMOOTH = (
    *(ps.Add, ps.Sub, ps.Mul, ps.Neg, ps.Sqr, ps.Identity, ps.Second, ps.Exp, ps.Expm1),
    *(ps.Sin, ps.Cos, ps.Sinh, ps.Cosh, ps.Tanh, ps.ArcTan, ps.ArcSinh, Erf, Erfc, Erfcx, Sigmoid, Softplus),
)
_SELECTIONS = ("Max", "Min", "Argmax", "SortOp", "ArgSortOp", "Scan", "OpFromGraph", "IfElse")
_MATRIX_FUNCTIONS = ("Det", "SLogDet", "Cholesky", "Eigh", "Eigvalsh", "MatrixInverse")
_CURVES = 24  # observations whose densities are traced
_LARGEST_INTEGRATED = 50_000  # each node of the quadrature evaluates the density of all the data


def require_shape(density: Density) -> None:
    """Refuse a result that is not one log density for each leading index of the data."""
    probe = density.probe
    (result,) = probe.compile([density.log_density])(probe.data)
    if np.shape(result) != probe.data.shape[: density.batch_ndim]:
        raise wrong_shape(density.name, np.shape(result), probe.data.shape)


def wrong_shape(name: str, returned: tuple, expected: tuple) -> ScoreError:
    return ScoreError(
        f"The log density of '{name}' has shape {returned} for data of shape {expected}. It must give one "
        "value for each independent observation, along the data's leading axes, or a scalar if the whole "
        "array is one observation. Check how its parameters broadcast, or sum its terms with pt.sum."
    )


def require_independent(density: Density) -> None:
    """Refuse a density whose entry for one observation reads another."""
    if density.local.elementwise or density.batch_ndim == 0:
        return
    probe = density.probe
    evaluate = probe.compile([density.log_density])
    (before,), moved = evaluate(probe.data), _nudged(density, probe.data)
    # Any two observations differ in some bit of their index.
    index = np.arange(before.size).reshape(before.shape)
    for bit in range(int(before.size - 1).bit_length()):
        for changed in ((index >> bit) % 2 == 0, (index >> bit) % 2 == 1):
            (after,) = evaluate(np.where(changed[(..., *[None] * len(density.event_axes))], moved, probe.data))
            if not np.allclose(after[~changed], before[~changed], rtol=1e-13, atol=0):
                raise ScoreError(
                    f"The observations of '{density.name}' are coupled: the log density of one changes with "
                    "the value of another. If they are one dependent series or field, pass a callable that "
                    "sums the terms to a scalar. To condition on neighbours, read them from the data array."
                )


def require_periodic(density: Density) -> None:
    """Refuse a circular density that does not meet itself after one turn."""
    probe = density.probe
    evaluate = probe.compile([density.log_density])
    first = np.zeros(probe.data.shape, bool)
    first.reshape(*first.shape[: density.batch_ndim], -1)[..., 0] = True
    ends = [evaluate(np.where(first, end, probe.data))[0] for end in (-np.pi + 1e-12, np.pi - 1e-12)]
    if not np.allclose(ends[0], ends[1], rtol=1e-7, atol=1e-6):
        raise ScoreError(
            f"'{density.name}' is circular, but its log density differs at −π and π. Write it in sines and "
            "cosines of angles in radians, or give the bounds of an interval as support=(lower, upper)."
        )


def require_normalised(density: Density) -> None:
    """Refuse a custom distribution whose density does not integrate to one."""
    probe, support = density.probe, density.support
    if density.event_axes or probe.data.size > _LARGEST_INTEGRATED:
        return
    evaluate, cells = probe.compile([density.log_density]), next(_cells_to_trace(density, probe.data.shape))
    observed, data = probe.data.ravel()[cells], probe.data.copy()

    def curves(grid: np.ndarray) -> np.ndarray:
        rows = []
        for row in grid:
            data.flat[cells] = row
            inside = support.contains(data)
            rows.append(np.where(inside, evaluate(np.where(inside, data, probe.data))[0], -np.inf).flat[cells])
        return np.array(rows)

    if (np.abs(log_mass(curves, observed, float(np.std(observed)) or 1.0, support.discrete)) > 1e-3).any():
        raise ScoreError(
            f"The density of '{density.name}' does not integrate to one over {support}, and the log and "
            "Brier scores need it to. Add its normalising constant, pass support=, or use a local rule."
        )


def obstacle_to_derivatives(density: Density, transform: Transform | None) -> str | None:
    """Trace the density through the data in search of a kink, a jump, an atom or an edge."""
    if not _may_be_rough(density):
        return None
    probe, (u, du), z = density.probe, density.derivatives(), pt.tensor(shape=density.probe.data.shape)
    evaluate = probe.compile([density.per_coordinate(density.log_density) + pt.zeros_like(u), u, du])
    y = z if transform is None else transform.backward(z)
    slope = pt.grad(y.sum(), z)
    to_data = compile_function([z], [y, slope, pt.grad(slope.sum(), z, disconnected_inputs="ignore")])
    scaled = on_scale(probe.data, transform)
    # Far out, rounding pins a value to the end of its support. A parabola stands in for the density there.
    margin = np.inf if transform is None else 6.0

    for cells in _cells_to_trace(density, probe.data.shape):

        def curves(grid: np.ndarray, cells: np.ndarray = cells) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            rows, point, data = [], scaled.copy(), probe.data.copy()
            clipped = np.clip(grid, scaled.min() - margin, scaled.max() + margin)
            for row in clipped:
                point.flat[cells] = row
                y, slope, bend = (np.asarray(part).flat[cells] for part in to_data(point))
                data.flat[cells] = y
                log_q, u, du = (np.asarray(part).flat[cells] for part in evaluate(data))
                rows.append([log_q, u * slope, du * slope**2 + u * bend])
            (log_q, u, du), beyond = np.moveaxis(np.array(rows), 1, 0), grid - clipped
            if transform is None:
                return log_q, u, du
            return log_q + beyond * (u + beyond * du / 2), u + beyond * du, du

        if obstacle := find_obstacle(curves, scaled.flat[cells], float(np.std(scaled)) or 1.0):
            return obstacle
    return None


def grows_without_bound(density: Density) -> bool:
    """Whether the log density keeps rising along some ray from the data, so that it has no normaliser."""
    probe, support = density.probe, density.support
    if support.kind == "circular" or (support.discrete and density.event_axes):
        return False
    if any(type(operation(v.owner)).__name__ in _MATRIX_FUNCTIONS for v in density.local.moving if v.owner):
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


def on_scale(data: np.ndarray, transform: Transform | None) -> np.ndarray:
    """The data on the scale scored."""
    data = np.array(data, float)
    return data if transform is None else np.array(evaluate_once([transform.forward(pt.constant(data))])[0])


def _upward_curvature(density: Density) -> list[np.ndarray]:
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


def _nudged(density: Density, data: np.ndarray) -> np.ndarray:
    """Other values inside the support."""
    support = density.support
    if support.discrete:
        return np.where(data + 1 <= support.upper, data + 1, np.maximum(data - 1, support.lower))
    scale, z = (
        Unbounded(support.lower, support.upper),
        on_scale(data, Unbounded(support.lower, support.upper)),
    )
    step = 1e-3 * (np.std(z) or 1.0) * np.random.default_rng(0).uniform(0.5, 1, z.shape)
    return evaluate_once([scale.backward(pt.constant(z + step))])[0]


def _cells_to_trace(density: Density, shape: tuple[int, ...]) -> Iterator[np.ndarray]:
    """Sets of flat indices, with at most one in each observation, that together vary several coordinates."""
    observations, width = (int(np.prod(part)) for part in np.split(np.array(shape), [density.batch_ndim]))
    rows = np.unique(np.linspace(0, observations - 1, _CURVES).astype(int))
    columns = np.unique(np.linspace(0, width - 1, _CURVES if observations > 1 or width < 9 else 3).astype(int))
    for first in range(0, len(columns), len(rows)):
        yield rows * width + np.resize(np.roll(columns, -first), len(rows))


def _may_be_rough(density: Density) -> bool:
    """Whether the data pass through any operation that could break the density or its slope."""
    moving = {density.value}
    for node in toposort([density.log_density], blockers=[density.value]):
        # A determinant of the data marks the edge of a matrix's support, where its density dies away.
        if moving.isdisjoint(read_inputs(node)) or type(operation(node)).__name__ in _MATRIX_FUNCTIONS:
            continue
        moving.update(node.outputs)
        if not _is_smooth(node, moving):
            return True
    return False


def _is_smooth(node: Apply, moving: set[TensorVariable]) -> bool:
    op = operation(node)
    if not isinstance(node.op, Elemwise):
        return type(op).__name__ not in _SELECTIONS
    if isinstance(op, ps.Pow):
        exponent = node.inputs[1]
        while exponent.owner and isinstance(exponent.owner.op, DimShuffle):
            exponent = exponent.owner.inputs[0]
        return isinstance(exponent, Constant) and bool(np.all((exponent.data % 1 == 0) & (exponent.data >= 0)))
    if isinstance(op, ps.TrueDiv) and node.inputs[1] not in moving:
        return True
    if isinstance(op, ps.Cast):
        return node.outputs[0].dtype.startswith("float")
    return isinstance(op, _SMOOTH)
