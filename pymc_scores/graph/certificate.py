"""Check numerically that a model still has the density that PyMC would fit, after it is read or rewritten.

The package copies a model's graph, and integrates latent variables out of the copy where it recognises a pattern, such
as Normal group effects in the mean of a Normal. A pattern that matched too much would give a wrong number in silence.
So the copy is compared with PyMC's own log density, and each rewrite with the density before it, at a few random
values of the parameters. Such a check is called a certificate.

Write y for the data, z for the latents that are integrated out, and θ for the other parameters. The copy is a
`Factors`: a `Parameter` for each free variable and an `Observed` for each observed one, each with a symbolic input
`value` and a log density `logp`. A parameter's `forward` is the graph from `value` to its unconstrained scale, and its
`backward` is the graph from the input `unconstrained` to its natural scale.

- If z is Gaussian, log p(y, z | θ) is quadratic in z. Its value, gradient and Hessian then give the integral
  log p(y | θ) exactly, and the rewritten likelihood must equal that.
- If z is summed over, or integrated by quadrature, one term of the sum must equal log p(y, z | θ) at that term's z.
"""

import math
from collections.abc import Callable, Mapping, Sequence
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
from pymc_scores.graph.factors import JITTER, Factors, Observed, Parameter
from pymc_scores.graph.operations import by_row, depends_on

type Assignment = dict[Variable, np.ndarray]  # a value for each input of a graph: the parameters and the data
# From points with shape (points, size) to a function's values, (points,), and its gradients, (points, size).
type Differentiable = Callable[[np.ndarray], list[np.ndarray]]

NEGLIGIBLE = 1e-3  # a difference in a log density that is far below the Monte Carlo error of any score
RELATIVE_ERROR = 1e-6  # what rounding may add to that difference, as a share of the log density
RELATIVE_ERROR_IN_FLOAT32 = 1e-3  # the same, if any variable has single precision
ROUND_TRIP_ERROR = 1e-4  # the relative error within which a transform and its inverse must return a value

MAX_CHECKED_IN_FULL = 500  # with more rows than this, a Gaussian integral is checked on its first rows, to save time
FIRST_ROWS = 100  # the number of those rows
BATCH_ELEMENTS = 2**20  # the rough size of the arrays when many values of z are tried at once, which bounds the memory
BAND = 33  # a Hessian is first taken to be zero outside this many central diagonals, which costs as many gradients
MAX_DENSE = 4000  # if that fails, it is computed in full for up to this many latents
TEST_SCALES = (0.1, 3.0, 100.0)  # a function must be quadratic at random z of each of these sizes
NEWTON_STEPS = 3  # one step would reach the mode of a quadratic, but for rounding


@dataclass(frozen=True)
class Pieces:
    """One term of a sum or a quadrature over latents, as a rewrite computes it. Both fields may depend on θ."""

    logp: Variable  # the sum of the factors of log p(y, z | θ) that depend on z
    state: Mapping[Variable, Variable | np.ndarray]  # the z of this term, as a value for each latent


def rewritten(
    factors: Factors, latents: list[Parameter], replaced: Sequence[Observed], how: str, pieces: Pieces | None = None
) -> Factors:
    """The model with `latents` integrated out if the check succeeds, and otherwise `factors` unchanged.

    `replaced` holds the observed variables with their new, integrated likelihoods. `how` names the method for the
    user, as in "by quadrature". A sum or a quadrature passes one of its terms as `pieces`. Without that, the latents
    are taken to be Gaussian. The new model's `passes` record what was integrated out, and how.
    """
    holds = _pieces_hold(factors, latents, pieces) if pieces else gaussian_integral_holds(factors, latents, replaced)
    if not holds:
        return factors
    description = f"{', '.join(p.name for p in latents)} {how}"
    return replace(factors.without(latents, replaced), passes=[*factors.passes, description])


def same_density(ours: Variable, theirs: Variable, points: Sequence[Assignment], are_stable: bool = False) -> bool:
    """Whether two graphs of a log density agree at all those `points` where the reference, `theirs`, is not NaN.

    Pass `are_stable` if both are numerically stable already, to skip PyTensor's slow rewrites.
    """
    function = NumPyFunction(list(points[0]), simplified_together([ours, theirs], are_stable))
    for point in points:
        our_value, their_value = function(*point.values())
        if not np.isnan(their_value) and not _is_close(our_value, their_value, point):
            return False
    return True


def misread(name: str) -> ScoreError:
    """The error to raise if the copy of an observed variable's log density fails its check."""
    return ScoreError(
        f"The log density of '{name}' as this package reads it is not the one that PyMC gives, so there is no score. "
        "Write the likelihood another way, such as a pm.CustomDist with one log density for each row."
    )


def random_points(factors: Factors, count: int = 2) -> list[Assignment]:
    """`count` assignments of the data, and of random values of the parameters near their initial ones.

    Continuous parameters are moved on their unconstrained scale, by up to `JITTER`, and discrete ones stay. Every call
    gives the same points.
    """
    initial = {p.value: p.initial for p in factors.parameters} | {o.value: o.data for o in factors.observed}
    continuous = [p for p in factors.parameters if p.initial.dtype.kind == "f"]
    origins = evaluate([p.forward for p in continuous], initial)
    rng = np.random.default_rng(0)
    points = [dict(initial) for _ in range(count)]
    # The parameters are moved in the model's order, since the bounds of one may depend on an earlier one.
    for p, origin in zip(continuous, origins):
        for point in points:
            moved = origin + rng.uniform(-JITTER, JITTER, origin.shape)
            point[p.value] = evaluate([p.backward], point | {p.unconstrained: moved})[0] if p.transformed else moved
    return points


def _is_close(ours: np.ndarray | float, theirs: np.ndarray | float, point: Assignment) -> bool:
    """Whether two log densities agree, given the precision of the variables in `point`."""
    is_single_precision = any(v.dtype == "float32" for v in point)
    relative_error = RELATIVE_ERROR_IN_FLOAT32 if is_single_precision else RELATIVE_ERROR
    return bool(np.isclose(ours, theirs, rtol=relative_error, atol=NEGLIGIBLE).all())


def _pieces_hold(factors: Factors, latents: list[Parameter], pieces: Pieces) -> bool:
    """Whether one term of a sum or quadrature equals the model's own factors that involve z, at the term's z."""
    terms = [*(p.logp for p in factors.parameters), *factors.potentials, *(o.logp.sum() for o in factors.observed)]
    joint = pt.add(0.0, *(term for term in terms if depends_on([term], *pieces.state)))
    for p in latents:
        if p.transformed:
            # PyMC gives no density to a value that the transform cannot produce, and such a value fails a round trip.
            round_trip = clone_replace(p.backward, {p.unconstrained: p.forward})
            joint = pt.where(pt.allclose(round_trip, p.value, rtol=ROUND_TRIP_ERROR), joint, -np.inf)
    state = {value: pt.as_tensor(x).astype(value.dtype) for value, x in pieces.state.items()}
    return same_density(pieces.logp, clone_replace(joint, state), random_points(factors.without(latents)))


def gaussian_integral_holds(factors: Factors, latents: list[Parameter], replaced: Sequence[Observed]) -> bool:
    """Whether the likelihood of the `replaced` variables is that of `factors` with Gaussian `latents` integrated out.

    Values of θ at which the model has no density are skipped, but at least one must be left.
    """
    originals = [o for new in replaced for o in factors.observed if o.name == new.name]
    is_long = all(o.logp.ndim > 0 and o.n_rows > MAX_CHECKED_IN_FULL for o in (*originals, *replaced))
    size = int(sum(p.initial.size for p in latents))
    z = pt.tensor(shape=(size,), dtype="float64")
    log_prior = pt.add(0.0, *(p.logp for p in latents))
    log_likelihood = _log_likelihood(originals, first_rows_only=is_long)
    parts = simplified_together(clone_replace([log_prior, log_likelihood], _as_slices(latents, z)))

    points = random_points(factors.without(latents))
    inputs = list(points[0])
    batch = pt.tensor(shape=(None, size), dtype="float64")
    functions = []
    for part in parts:
        gradient = pt.grad(part, z, disconnected_inputs="ignore")
        functions.append(NumPyFunction([batch, *inputs], vectorised([part, gradient], {z: batch})))
    claimed = NumPyFunction(inputs, [_log_likelihood(replaced, first_rows_only=is_long)])
    batch_size = 1 + BATCH_ELEMENTS // max(size, originals[0].data.size)

    verdicts = []
    with np.errstate(all="ignore"):
        for point in points:
            # These are the log prior of z and the log likelihood, as functions of z alone at this θ.
            parts_in_z = [partial(_values_and_gradients, function, point, batch_size) for function in functions]
            has_density = all(np.isfinite(part(np.zeros((1, size)))[0]) for part in parts_in_z)
            if has_density:
                (claim,) = claimed(*point.values())
                verdicts.append(_is_close(claim, _log_integral(parts_in_z, size, point), point))
    return bool(verdicts) and all(verdicts)


def _log_likelihood(observed: Sequence[Observed], *, first_rows_only: bool) -> Variable:
    """The total log density of these variables, over all their rows or over the first `FIRST_ROWS`."""
    terms = [by_row(o.logp)[: np.searchsorted(o.rows, FIRST_ROWS)] if first_rows_only else o.logp for o in observed]
    return pt.add(0.0, *(term.sum() for term in terms))


def _as_slices(latents: list[Parameter], z: Variable) -> dict[Variable, Variable]:
    """The value of each latent as its own part of the vector `z`."""
    ends = np.cumsum([0, *(p.initial.size for p in latents)])
    return {
        p.value: z[start:stop].reshape(p.initial.shape).astype(p.value.dtype)
        for p, start, stop in zip(latents, ends, ends[1:])
    }


def _values_and_gradients(
    function: NumPyFunction, point: Assignment, batch_size: int, zs: np.ndarray
) -> list[np.ndarray]:
    """The value and gradient of `function` at each row of `zs`, computed at most `batch_size` rows at a time."""
    values = []
    gradients = []
    for batch in np.array_split(zs, math.ceil(len(zs) / batch_size)):
        value, gradient = function(batch, *point.values())
        # A result that does not depend on z comes back without the axis of the batch.
        values.append(np.broadcast_to(value, len(batch)))
        gradients.append(np.broadcast_to(gradient, batch.shape))
    return [np.concatenate(values), np.concatenate(gradients)]


def _log_integral(parts: Sequence[Differentiable], size: int, point: Assignment) -> float:
    """log ∫ exp f(z) dz, where f is the sum of the quadratic `parts`. It is NaN if one of them is not quadratic.

    With P for minus the Hessian of f, that is f(mode) − ½ log det(P / 2π).
    """
    precisions = [_precision(part, size, point) for part in parts]
    if any(precision is None for precision in precisions):
        return np.nan
    try:
        lu = splu(sparse.csc_array(sum(precisions)))  # type: ignore[arg-type]
    except RuntimeError:  # The matrix is singular.
        return np.nan
    mode = np.zeros((1, size))
    for _ in range(NEWTON_STEPS):
        gradient = sum(part(mode)[1][0] for part in parts)
        mode = mode + lu.solve(gradient)
    height = sum(part(mode)[0][0] for part in parts)
    log_determinant = np.log(np.abs(lu.U.diagonal()) / (2 * np.pi)).sum()
    return height - log_determinant / 2


def _precision(function: Differentiable, size: int, point: Assignment) -> sparse.coo_array | None:
    """Minus the Hessian of a quadratic function of z, or None if no such matrix is found.

    A matrix is accepted if the quadratic that it defines predicts the function at test points both near and far. A
    banded matrix is tried first, since it costs few gradients, and then a full one.
    """
    tests = np.random.default_rng(0).normal(size=(len(TEST_SCALES), size)) * np.array(TEST_SCALES)[:, None]
    values, gradients = function(np.vstack([np.zeros(size), tests]))
    # A coordinate is active if its gradient differs between these points. The others have zero rows in the Hessian.
    active = np.flatnonzero(np.any(gradients[1:] != gradients[0], axis=0))
    # A period is a number of gradients to take: first enough for a banded Hessian, and then for a full one.
    periods = [min(len(active), BAND)]
    if BAND < len(active) <= MAX_DENSE:
        periods.append(len(active))
    for period in periods:
        precision = _probed_precision(function, gradients[0], active, period)
        # This is f(0) + gᵀz − ½ zᵀPz at each test point z, for the gradient g at 0 and the precision P.
        predicted = tests @ gradients[0] - np.vecdot(tests, (precision @ tests.T).T) / 2 + values[0]
        if _is_close(predicted, values[1:], point):
            return precision
    return None


def _probed_precision(
    function: Differentiable, gradient_at_zero: np.ndarray, active: np.ndarray, period: int
) -> sparse.coo_array:
    """Minus the Hessian of a quadratic among its `active` coordinates, from the gradient at `period` points.

    Moving one coordinate from 0 to 1 changes the gradient by one column of the Hessian. Probe k moves the coordinates
    k, k + period, k + 2·period, ... at once, and so gives the sum of their columns. If the Hessian is banded, only the
    column nearest to the diagonal adds to each entry of that sum. `period` is `BAND`, or else the number of active
    coordinates, which gives each its own probe.
    """
    size = len(gradient_at_zero)
    count = len(active)
    places = np.arange(count)
    n_probes = max(period, 1)
    probes = np.zeros((n_probes, size))
    probes[places % n_probes, active] = 1
    changes = (gradient_at_zero - function(probes)[1])[:period, active]  # (period, count)

    # columns[k, i] is the column to which the change in entry i under probe k is put down.
    probe_numbers = np.arange(period)[:, None]
    if period == count:
        columns = np.broadcast_to(probe_numbers, changes.shape)
    else:
        # Of the coordinates that probe k moves, just one lies within BAND // 2 of i. This is its offset from i.
        offsets = (probe_numbers - places + BAND // 2) % BAND - BAND // 2
        columns = places + offsets
    k, i = np.nonzero((changes != 0) & (columns >= 0) & (columns < count))
    return sparse.coo_array((changes[k, i], (active[i], active[columns[k, i]])), shape=(size, size))
