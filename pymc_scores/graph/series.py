"""Dependent observations: one-step conditionals for the prequential score, curvatures for the joint one."""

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

_REGISTERED: dict[type, Conditionals] = {}


def register_conditionals(distribution: Variable | type, conditionals: Conditionals) -> None:
    """Teach the prequential score the one-step conditionals of a series.

    Parameters
    ----------
    distribution : model variable, PyMC distribution class or Op class
        The distribution to which they belong. For a ``pm.CustomDist``, pass the variable.
    conditionals : callable
        ``conditionals(value, history, *parameters)`` returns a vector whose element t is
        log p(value[t] | history[:t], parameters). Both arrays hold the data, but ``value`` must be read
        only at t, and ``history`` only before t. The sum is checked against the model's own log density.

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
    op_type = getattr(op_type, "rv_type", None) or op_type
    if not (isinstance(op_type, type) and issubclass(op_type, Op) and callable(conditionals)):
        raise ScoreError("register_conditionals takes a model variable or a distribution class, and a function.")
    _REGISTERED[op_type] = conditionals


def one_step_conditionals(observed: Observed) -> Variable | None:
    """log p(value[t] | data[:t]) for each row t, if the distribution is a known series."""
    dist = observed.dist
    history = pt.constant(observed.data)
    if dist is None or observed.gaps:
        return None
    custom = next((_REGISTERED[cls] for cls in type(dist.owner.op).__mro__ if cls in _REGISTERED), None)
    if custom:
        return pt.as_tensor(custom(observed.value, history, *parameters(dist)))
    build = _SERIES.get(family(dist))
    if build is None or dist.ndim != dist.owner.op.ndim_supp:  # a batch of series is a batch of rows
        return None
    return build(dist.owner.op, observed.value, history, *dist.owner.inputs)


def initial_rows(observed: Observed) -> int:
    """How many first values of a series have no conditional density of their own."""
    dist = observed.dist
    if dist is None or family(dist) not in ("AutoRegressive", "RandomWalk", "EulerMaruyama") or observed.logp.ndim:
        return 0
    autoregressive = family(dist) == "AutoRegressive"
    first = dist.owner.inputs[2 if autoregressive else 0]
    if family(first) == "Flat" or (autoregressive and first.owner.op.ndim_supp):
        return dist.owner.op.ar_order if autoregressive else 1
    return 0


def _autoregression(
    op: Op, value: Variable, history: Variable, rho: Variable, sigma: Variable, first: Variable, *_: Variable
) -> Variable:
    order = op.ar_order
    data = history.data
    lags = [data[order - k : -k] for k in range(1, order + 1)]
    design = np.column_stack([np.ones(len(data) - order)] * op.constant_term + lags)
    design = np.vstack([np.zeros((order, design.shape[1])), design])
    later = pm.logp(pm.Normal.dist(pt.dot(design, rho[: design.shape[1]]), sigma), value)
    if first.owner.op.ndim_supp:  # these rows are never scored, so only their sum matters
        return pt.where(np.arange(len(data)) < order, pm.logp(first, history[:order]) / order, later)
    if _is_one_for_all(first):
        return pt.where(np.arange(len(data)) < order, _each(first, value), later)
    return pt.concatenate([pm.logp(first, value[:order]), later[order:]])


def _is_one_for_all(dist: Variable) -> bool:
    """Whether it can be applied to every row. Unlike a concatenation, that can be computed for some rows only."""
    plain = isinstance(dist.owner.op, RandomVariable) and dist.owner.op.ndim_supp == 0
    return plain and all(all(p.type.broadcastable) for p in parameters(dist))


def _each(dist: Variable, value: Variable) -> Variable:
    return pm.logp(change_dist_size(dist, value.type.shape), value)


def _random_walk(op: Op, value: Variable, history: Variable, first: Variable, step: Variable, *_: Variable) -> Variable:
    if _is_one_for_all(first) and _is_one_for_all(step):
        steps = pt.specify_shape(value - np.append(history.data[0], history.data[:-1]), value.type.shape)
        return pt.where(np.arange(len(history.data)) < 1, _each(first, value), _each(step, steps))
    return pt.concatenate([pm.logp(first, value[:1]), pm.logp(step, value[1:] - history[:-1])])


def _euler_maruyama(
    op: Op, value: Variable, history: Variable, first: Variable, _: Variable, *rest: Variable
) -> Variable:
    drift, diffusion = op.sde_fn(history[:-1], *(p[..., None] for p in rest[:-1]))
    later = pm.Normal.dist(history[:-1] + op.dt * drift, pt.sqrt(op.dt) * diffusion)
    return pt.concatenate([pm.logp(first, value[0])[None], pm.logp(later, value[1:])])


def _garch(op: Op, value: Variable, history: Variable, *inputs: Variable) -> Variable:
    return pm.logp(pm.Normal.dist(0, pt.sqrt(_garch_variance(history, *inputs[:4]))), value)


def _markov_chain(
    op: Op, value: Variable, history: Variable, P: Variable, _: Variable, first: Variable, *rest: Variable
) -> Variable:
    order = op.n_lags
    data = history.data
    later = pt.log(P[(*(np.roll(data, k) for k in range(order, 0, -1)), value)])
    initial = pm.logp(change_dist_size(first, (order,)), value[:order], warn_rvs=False)
    return pt.concatenate([initial, later[order:]])


_SERIES: dict[str, Callable[..., Variable]] = {
    "AutoRegressive": _autoregression,
    "RandomWalk": _random_walk,
    "EulerMaruyama": _euler_maruyama,
    "GARCH11": _garch,
    "DiscreteMarkovChain": _markov_chain,
}


def _garch_variance(y: Variable, omega: Variable, alpha: Variable, beta: Variable, initial: Variable) -> Variable:
    shocks = pt.concatenate([initial[None] ** 2, omega + alpha * y[:-1] ** 2])
    return _discounted_sums(shocks, beta, y.type.shape[0])


def _discounted_sums(x: Variable, discount: Variable, length: int) -> Variable:
    """s[t] = x[t] + discount·s[t−1], by doubling: unlike a Scan, this can be batched over particles."""
    shift = 1
    while shift < length:
        x = pt.concatenate([x[:shift], x[shift:] + discount * x[:-shift]])
        shift = 2 * shift
        discount = discount**2
    return x


def whole_density(observed: Observed) -> tuple[Variable, Variable | None]:
    """The log density, and the diagonal of its Hessian in the value where that has a closed form."""
    dist = observed.dist
    y = observed.value
    length = observed.data.shape[-1]
    if observed.dense is not None:
        return observed.logp, dense_curvature(observed.dense, y, length)
    if dist is None or observed.gaps:
        return observed.logp, None
    kind = family(dist)
    if kind in ("MvNormal", "MvStudentT") and dist.ndim == y.ndim:
        *nu, mean, scale = parameters(dist)
        return observed.logp, dense_curvature(DenseNormal(mean, scale, *nu), y, length)
    if kind == "CAR":
        (*_, alpha, tau, _) = parameters(dist)
        neighbours = adjacency(dist)
        degrees = neighbours.sum(axis=-1) - alpha[..., None] * pt.diagonal(neighbours, axis1=-2, axis2=-1)
        return observed.logp, pt.broadcast_to(-tau[..., None] * degrees, y.shape)
    if kind == "GARCH11" and y.ndim == 1:
        omega, alpha, beta, initial = dist.owner.inputs[:4]
        variance = _garch_variance(y, omega, alpha, beta, initial)

        def after(x: Variable, discount: Variable) -> Variable:
            return pt.concatenate([_discounted_sums(x[::-1], discount, length)[::-1][1:], np.zeros(1)])

        slope = (y**2 / variance - 1) / (2 * variance)
        bend = (0.5 - y**2 / variance) / variance**2
        curvature = -1 / variance + 2 * alpha * after(slope, beta) + (2 * alpha * y) ** 2 * after(bend, beta**2)
        return pm.logp(pm.Normal.dist(0, pt.sqrt(variance)), y).sum(), curvature
    return observed.logp, None
