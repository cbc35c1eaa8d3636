"""The one check on every reading and rewrite of a model: its density is still the one that PyMC would fit.

Readers and passes match patterns, and a pattern that matches too much would give a wrong number in silence. A reading
is held against PyMC's own log density, and each rewrite against the density before it, at a few random points.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from scipy import sparse
from scipy.sparse.linalg import splu

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.graphs import simplified_together, vectorised
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import Factors, Observed, Parameter
from pymc_scores.graph.operations import by_row, depends_on

type Assignment = dict[Variable, np.ndarray]
type Differentiable = Callable[[np.ndarray], list[np.ndarray]]  # from points in rows to values and gradients

NEGLIGIBLE = 1e-3  # in a log density: far below the Monte Carlo error of any score
WHOLE, PIECE = 500, 100  # of more rows than the first, a Gaussian integral is checked on the second
BAND, MAX_DENSE = 33, 4000  # a Hessian is tried as a band of this width, and then in full up to this size


@dataclass(frozen=True)
class Pieces:
    """What a sum or a quadrature adds up, at one `state` of its latents. Both may depend on the other parameters."""

    logp: Variable
    state: Mapping[Variable, Variable | np.ndarray]


def rewritten(
    factors: Factors, latents: list[Parameter], replaced: Sequence[Observed], how: str, pieces: Pieces | None = None
) -> Factors:
    """The factors with the `latents` integrated out of the `replaced` variables, or as they were if that is not right.

    Without `pieces`, the latents are Gaussian.
    """
    holds = _pieces_hold(factors, latents, pieces) if pieces else gaussian_integral_holds(factors, latents, replaced)
    text = f"{', '.join(p.name for p in latents)} {how}"
    return replace(factors.without(latents, replaced), passes=[*factors.passes, text]) if holds else factors


def same_density(ours: Variable, theirs: Variable, points: Sequence[Assignment], are_stable: bool = False) -> bool:
    """Whether two log densities agree wherever the second is a number."""
    function = NumPyFunction(list(points[0]), simplified_together([ours, theirs], are_stable))
    found = ((function(*point.values()), point) for point in points)
    return all(np.isnan(b) or _is_close(a, b, point) for (a, b), point in found)


def misread(name: str) -> ScoreError:
    return ScoreError(
        f"The log density of '{name}' as this package reads it is not the one that PyMC gives, so there is no score. "
        "Write the likelihood another way, such as a pm.CustomDist with one log density for each row."
    )


def random_points(factors: Factors, count: int = 2) -> list[Assignment]:
    """The data, and values of the parameters near their initial ones."""
    initial = {p.value: p.initial for p in factors.parameters} | {o.value: o.data for o in factors.observed}
    continuous = [p for p in factors.parameters if p.initial.dtype.kind == "f"]
    origins = evaluate([p.forward for p in continuous], initial)
    rng = np.random.default_rng(0)
    points = [dict(initial) for _ in range(count)]
    for p, origin in zip(continuous, origins):
        for point in points:  # in the model's order, since a bound may read an earlier parameter
            moved = origin + rng.uniform(-0.3, 0.3, origin.shape)
            point[p.value] = evaluate([p.backward], point | {p.unconstrained: moved})[0] if p.transformed else moved
    return points


def _is_close(ours: np.ndarray | float, theirs: np.ndarray | float, point: Assignment) -> bool:
    is_single = any(v.dtype == "float32" for v in point)
    return bool(np.isclose(ours, theirs, rtol=1e-3 if is_single else 1e-6, atol=NEGLIGIBLE).all())


def _pieces_hold(factors: Factors, latents: list[Parameter], pieces: Pieces) -> bool:
    terms = [*(p.logp for p in factors.parameters), *factors.potentials, *(o.logp.sum() for o in factors.observed)]
    joint = pt.add(0.0, *(term for term in terms if depends_on([term], *pieces.state)))
    for p in (p for p in latents if p.transformed):  # PyMC has no density where the transform does not reach
        is_reached = pt.allclose(clone_replace(p.backward, {p.unconstrained: p.forward}), p.value, 1e-4)
        joint = pt.where(is_reached, joint, -np.inf)
    state = {value: pt.as_tensor(x).astype(value.dtype) for value, x in pieces.state.items()}
    return same_density(pieces.logp, clone_replace(joint, state), random_points(factors.without(latents)))


def gaussian_integral_holds(factors: Factors, latents: list[Parameter], replaced: Sequence[Observed]) -> bool:
    """log p(y, z | θ) must be quadratic in z. Its value, gradient and Hessian then give log p(y | θ)."""
    before = [o for new in replaced for o in factors.observed if o.name == new.name]
    is_long = all(o.logp.ndim and o.n_rows > WHOLE for o in (*before, *replaced))

    def likelihood(observed: Sequence[Observed]) -> Variable:
        terms = (by_row(o.logp)[: np.searchsorted(o.rows, PIECE)] if is_long else o.logp for o in observed)
        return pt.add(0.0, *(term.sum() for term in terms))

    ends = np.cumsum([0, *(p.initial.size for p in latents)])
    z = pt.tensor(shape=(int(ends[-1]),), dtype="float64")
    batch = pt.tensor(shape=(None, int(ends[-1])), dtype="float64")
    in_z = {p.value: z[a:b].reshape(p.initial.shape).astype(p.value.dtype) for p, a, b in zip(latents, ends, ends[1:])}
    parts = simplified_together(clone_replace([pt.add(0.0, *(p.logp for p in latents)), likelihood(before)], in_z))
    points = random_points(factors.without(latents))
    verdicts = []
    graphs = ([part, pt.grad(part, z, disconnected_inputs="ignore")] for part in parts)
    functions = [NumPyFunction([batch, *points[0]], vectorised(pair, {z: batch})) for pair in graphs]
    claim = NumPyFunction(list(points[0]), [likelihood(replaced)])
    chunk = 1 + 2**20 // max(ends[-1], before[0].data.size)

    def smooth(function: NumPyFunction, point: Assignment, at: np.ndarray) -> list[np.ndarray]:
        found = [(function(some, *point.values()), some) for some in np.array_split(at, -(-len(at) // chunk))]
        return [np.concatenate([np.broadcast_to(own[i], some.shape[: i + 1]) for own, some in found]) for i in (0, 1)]

    with np.errstate(all="ignore"):
        for point in points:
            own = [partial(smooth, function, point) for function in functions]
            if all(np.isfinite(f(np.zeros((1, ends[-1])))[0]) for f in own):
                verdicts.append(_is_close(claim(*point.values())[0], _log_integral(own, int(ends[-1]), point), point))
    return bool(verdicts) and all(verdicts)


def _log_integral(parts: Sequence[Differentiable], size: int, point: Assignment) -> float:
    """Of the exponential of a sum of quadratic functions. NaN if one of them is not quadratic."""
    precisions = [next(_precisions(part, size, point), None) for part in parts]
    if any(precision is None for precision in precisions):
        return np.nan
    try:
        factor = splu(sparse.csc_array(sum(precisions)))  # type: ignore[arg-type]
    except RuntimeError:  # singular
        return np.nan
    mode = np.zeros((1, size))
    for _ in range(3):  # one step would do, but for rounding
        mode = mode + factor.solve(sum(part(mode)[1][0] for part in parts))
    return sum(part(mode)[0][0] for part in parts) - np.log(np.abs(factor.U.diagonal()) / (2 * np.pi)).sum() / 2


def _precisions(part: Differentiable, size: int, point: Assignment) -> Iterator[sparse.coo_array]:
    """Minus the Hessian, from each set of probes with which it predicts the function both near and far."""
    tests = np.random.default_rng(0).normal(size=(3, size)) * [[0.1], [3.0], [100.0]]
    (level, *levels), (slope, *slopes) = part(np.vstack([np.zeros(size), tests]))
    active = np.flatnonzero(np.any(slopes != slope, axis=0))
    places = np.arange(len(active))
    count = len(active)
    periods = [min(count, BAND), count] if count <= MAX_DENSE else [BAND]
    for period in dict.fromkeys(periods):
        # Coordinates a period apart share a probe, and each entry is put down to the nearest of them.
        probes = np.zeros((max(period, 1), size))
        colours = np.arange(period)[:, None]
        probes[places % max(period, 1), active] = 1
        changes = (slope - part(probes)[1])[:period, active]
        columns = (
            colours + 0 * places if period == count else places + (colours - places + BAND // 2) % BAND - BAND // 2
        )
        k, i = np.nonzero((changes != 0) & (columns >= 0) & (columns < count))
        precision = sparse.coo_array((changes[k, i], (active[i], active[columns[k, i]])), (size, size))
        if _is_close(tests @ slope - np.vecdot(tests, (precision @ tests.T).T) / 2 + level, np.array(levels), point):
            yield precision
