"""Formulas for observations that depend on each other: time series, and multivariate and spatial Normals.

PyMC gives such a distribution one log density for all its values, and the two scores each need more than that.

- The prequential score predicts each value from the earlier ones. It needs the *one-step conditionals*
  log p(y[t] | y[:t]), which `one_step_conditionals` builds for PyMC's series and for those that a user registers.
- The joint score needs the *curvature*: the diagonal of the Hessian of the joint log density in y. Automatic
  differentiation may need a gradient for each value to find it, so `whole_density` gives closed forms where it can.

A conditional takes the series twice: as `value`, a symbolic input, and as `history`, a constant that holds the data.
Term t reads `value` only at t, so it can be differentiated in y[t] with the past held fixed.

An `Observed` is one observed variable. Its `dist` is its PyMC distribution, or None if its `logp` is not that of one,
and `family` gives the name of a distribution, such as "GARCH11". It has `gaps` if it is multivariate, with missing
values that are still parameters of the model. `dense` is set if all its rows together are one multivariate Normal or t.
"""

from collections.abc import Callable

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph.basic import Variable
from pytensor.graph.op import Op
from pytensor.tensor.random.op import RandomVariable

from pymc_scores.errors import ScoreError
from pymc_scores.graph.dense import dense_curvature
from pymc_scores.graph.factors import DenseNormal, Observed
from pymc_scores.graph.families import adjacency, family, parameters

type Conditionals = Callable[..., Variable]

_REGISTERED: dict[type, Conditionals] = {}  # the users' own conditionals, by the class of the distribution's Op


def register_conditionals(distribution: Variable | type, conditionals: Conditionals) -> None:
    """Teach the prequential score the one-step conditionals of a series.

    The prequential score (Dawid 1984) predicts each value from those before it. So it needs each term of
    log p(y | θ) = Σ log p(y[t] | y[:t], θ), and a log density of the whole series gives only their sum.

    Parameters
    ----------
    distribution : model variable, PyMC distribution class or Op class
        The distribution to which they belong. For a ``pm.CustomDist``, pass the variable.
    conditionals : callable
        ``conditionals(value, history, *parameters)`` returns a vector whose element t is
        log p(value[t] | history[:t], parameters). Both arrays hold the data, but ``value`` must be read
        only at t, and ``history`` only before t. The sum is checked against the model's own log density.

    References
    ----------
    Dawid (1984). Statistical theory: the prequential approach. *Journal of the Royal Statistical Society A* 147,
    278–292.

    Examples
    --------
    >>> import numpy as np, pymc as pm, pytensor.tensor as pt, pymc_scores as pms
    >>> def steps(value, history, sigma):
    ...     return pm.logp(pm.Normal.dist(pt.concatenate([[0.0], history[:-1]]), sigma), value)
    >>> with pm.Model():
    ...     walk = pm.CustomDist("y", pm.HalfNormal("sigma"), logp=lambda v, s: steps(v, v, s),
    ...                          observed=np.array([0.3, 0.1, 0.9]))
    >>> pms.register_conditionals(walk, steps)
    """
    op_type = type(distribution.owner.op) if isinstance(distribution, Variable) else distribution
    op_type = getattr(op_type, "rv_type", None) or op_type  # A PyMC distribution class names its Op class there.
    if not (isinstance(op_type, type) and issubclass(op_type, Op) and callable(conditionals)):
        raise ScoreError("register_conditionals takes a model variable or a distribution class, and a function.")
    _REGISTERED[op_type] = conditionals


def one_step_conditionals(observed: Observed) -> Variable | None:
    """log p(value[t] | data[:t]) for each row t, or None unless the variable is one known series without gaps."""
    dist = observed.dist
    if dist is None or observed.gaps:
        return None
    history = pt.constant(observed.data)
    for op_class in type(dist.owner.op).__mro__:
        if op_class in _REGISTERED:
            return pt.as_tensor(_REGISTERED[op_class](observed.value, history, *parameters(dist)))
    build = _SERIES.get(family(dist))
    # In a batch of several series, each row is a whole series, and those are independent.
    if build is None or dist.ndim != dist.owner.op.ndim_supp:
        return None
    return build(dist.owner.op, observed.value, history, *dist.owner.inputs)


def initial_rows(observed: Observed) -> int:
    """How many values at the beginning of a series cannot be scored, since they have no proper density of their own.

    That is so if their distribution is flat, or is one joint distribution for the first values of an autoregression.
    """
    dist = observed.dist
    # A single series has one log density for all its values. Anything else has no initial rows to leave out.
    if dist is None or observed.logp.ndim > 0:
        return 0
    kind = family(dist)
    if kind == "AutoRegressive":
        first = dist.owner.inputs[2]
        if family(first) == "Flat" or first.owner.op.ndim_supp > 0:
            return dist.owner.op.ar_order
    elif kind in ("RandomWalk", "EulerMaruyama"):
        first = dist.owner.inputs[0]
        if family(first) == "Flat":
            return 1
    return 0


# Each of the next functions builds the conditionals of one of PyMC's series. After `history`, it takes the inputs of
# that series' Op. Among them, `first` is the distribution of the initial values.


def _autoregression(
    op: Op, value: Variable, history: Variable, rho: Variable, sigma: Variable, first: Variable, *_: Variable
) -> Variable:
    """y[t] ~ Normal(constant + Σ rho[k]·y[t−k], sigma)."""
    order = op.ar_order
    data = history.data
    columns = [data[order - k : -k] for k in range(1, order + 1)]
    if op.constant_term:
        columns.insert(0, np.ones(len(data) - order))
    # The initial values get rows of zeros, so that the design has a row for every t. Their terms are replaced below.
    design = np.vstack([np.zeros((order, len(columns))), np.column_stack(columns)])
    later = pm.logp(pm.Normal.dist(pt.dot(design, rho[: len(columns)]), sigma), value)
    is_initial = np.arange(len(data)) < order
    if first.owner.op.ndim_supp > 0:  # Jointly distributed initial values are never scored, so they share their total.
        return pt.where(is_initial, pm.logp(first, history[:order]) / order, later)
    if _has_scalar_parameters(first):
        return pt.where(is_initial, _logp_of_each(first, value), later)
    return pt.concatenate([pm.logp(first, value[:order]), later[order:]])


def _random_walk(op: Op, value: Variable, history: Variable, first: Variable, step: Variable, *_: Variable) -> Variable:
    """y[t] − y[t−1] has the distribution `step`."""
    if _has_scalar_parameters(first) and _has_scalar_parameters(step):
        previous = np.append(history.data[0], history.data[:-1])  # The first entry is only a filler.
        increments = pt.specify_shape(value - previous, value.type.shape)
        is_initial = np.arange(len(history.data)) == 0
        return pt.where(is_initial, _logp_of_each(first, value), _logp_of_each(step, increments))
    return pt.concatenate([pm.logp(first, value[:1]), pm.logp(step, value[1:] - history[:-1])])


def _euler_maruyama(
    op: Op, value: Variable, history: Variable, first: Variable, _: Variable, *rest: Variable
) -> Variable:
    """y[t] ~ Normal(y[t−1] + dt·drift, √dt·diffusion), where the user's function of y[t−1] gives those two."""
    sde_parameters = rest[:-1]  # The last input is the random generator.
    drift, diffusion = op.sde_fn(history[:-1], *(p[..., None] for p in sde_parameters))
    later = pm.Normal.dist(history[:-1] + op.dt * drift, pt.sqrt(op.dt) * diffusion)
    return pt.concatenate([pm.logp(first, value[0])[None], pm.logp(later, value[1:])])


def _garch(op: Op, value: Variable, history: Variable, *inputs: Variable) -> Variable:
    """y[t] ~ Normal(0, √v[t]), where v is the variance of a GARCH(1, 1)."""
    omega, alpha, beta, initial_sd = inputs[:4]
    variance = _garch_variance(history, omega, alpha, beta, initial_sd)
    return pm.logp(pm.Normal.dist(0, pt.sqrt(variance)), value)


def _markov_chain(
    op: Op, value: Variable, history: Variable, P: Variable, _: Variable, first: Variable, *rest: Variable
) -> Variable:
    """y[t] has the probability P[y[t−order], ..., y[t−1], y[t]]."""
    order = op.n_lags
    lags = [np.roll(history.data, k) for k in range(order, 0, -1)]
    later = pt.log(P[(*lags, value)])
    initial = pm.logp(change_dist_size(first, (order,)), value[:order], warn_rvs=False)
    return pt.concatenate([initial, later[order:]])


_SERIES: dict[str, Callable[..., Variable]] = {
    "AutoRegressive": _autoregression,
    "RandomWalk": _random_walk,
    "EulerMaruyama": _euler_maruyama,
    "GARCH11": _garch,
    "DiscreteMarkovChain": _markov_chain,
}


def _has_scalar_parameters(dist: Variable) -> bool:
    """Whether a distribution is univariate with scalar parameters, so that it can be applied to every row.

    The conditionals can then be joined by ``where``. Unlike a concatenation, that can be computed for some rows only.
    """
    is_univariate = isinstance(dist.owner.op, RandomVariable) and dist.owner.op.ndim_supp == 0
    return is_univariate and all(all(p.type.broadcastable) for p in parameters(dist))


def _logp_of_each(dist: Variable, value: Variable) -> Variable:
    """The log density of each element of `value` under a univariate distribution, whatever size that was given."""
    return pm.logp(change_dist_size(dist, value.type.shape), value)


def _garch_variance(y: Variable, omega: Variable, alpha: Variable, beta: Variable, initial_sd: Variable) -> Variable:
    """The variances v[t] = omega + alpha·y[t−1]² + beta·v[t−1], with v[0] = initial_sd²."""
    shocks = pt.concatenate([initial_sd[None] ** 2, omega + alpha * y[:-1] ** 2])
    return _discounted_sums(shocks, beta, y.type.shape[0])


def _discounted_sums(x: Variable, discount: Variable, length: int) -> Variable:
    """The sums s[t] = x[t] + discount·s[t−1], for a vector x of the given length.

    Each round doubles the number of earlier terms that every sum holds, so about log₂(length) rounds are enough. Unlike
    a Scan, these array operations can be batched over many values of the parameters.
    """
    shift = 1
    while shift < length:
        x = pt.concatenate([x[:shift], x[shift:] + discount * x[:-shift]])
        shift = 2 * shift
        discount = discount**2
    return x


def whole_density(observed: Observed) -> tuple[Variable, Variable | None]:
    """A variable's joint log density and its curvature. The curvature is None unless it has a closed form here."""
    dist = observed.dist
    y = observed.value
    length = observed.data.shape[-1]
    if observed.dense is not None:
        return observed.logp, dense_curvature(observed.dense, y, length)
    if dist is None or observed.gaps:
        return observed.logp, None
    kind = family(dist)
    if kind in ("MvNormal", "MvStudentT") and dist.ndim == y.ndim:
        *nu, mean, scale = parameters(dist)  # `nu` is an empty list for a Normal.
        return observed.logp, dense_curvature(DenseNormal(mean, scale, *nu), y, length)
    if kind == "CAR":
        return observed.logp, _car_curvature(dist, y)
    if kind == "GARCH11" and y.ndim == 1:
        return _garch_density_and_curvature(dist, y, length)
    return observed.logp, None


def _car_curvature(dist: Variable, y: Variable) -> Variable:
    """Minus the diagonal of a CAR's precision matrix tau·(D − alpha·W), where D holds the row sums of W."""
    *_, alpha, tau, _ = parameters(dist)
    W = adjacency(dist)
    diagonal = W.sum(axis=-1) - alpha[..., None] * pt.diagonal(W, axis1=-2, axis2=-1)
    return pt.broadcast_to(-tau[..., None] * diagonal, y.shape)


def _garch_density_and_curvature(dist: Variable, y: Variable, length: int) -> tuple[Variable, Variable]:
    """The joint log density of a GARCH(1, 1), written without a Scan, and its curvature.

    y[t] enters its own Normal density, and adds alpha·beta^(s−t−1)·y[t]² to each later variance v[s]. The chain rule
    then gives one term for the first, and two sums over s > t for the second.
    """
    omega, alpha, beta, initial_sd = dist.owner.inputs[:4]
    variance = _garch_variance(y, omega, alpha, beta, initial_sd)

    def sum_over_later(x: Variable, discount: Variable) -> Variable:
        """Σ discount^(s−t−1)·x[s] over s > t, for each t."""
        from_t_onwards = _discounted_sums(x[::-1], discount, length)[::-1]
        return pt.concatenate([from_t_onwards[1:], np.zeros(1)])

    # These are the derivatives of each value's log density in its own variance.
    first_derivative = (y**2 / variance - 1) / (2 * variance)
    second_derivative = (0.5 - y**2 / variance) / variance**2
    curvature = (
        -1 / variance
        + 2 * alpha * sum_over_later(first_derivative, beta)
        + (2 * alpha * y) ** 2 * sum_over_later(second_derivative, beta**2)
    )
    return pm.logp(pm.Normal.dist(0, pt.sqrt(variance)), y).sum(), curvature
