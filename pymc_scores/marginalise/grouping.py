"""Find the Gaussian random effects of a mixed model, and the independent groups into which they fall.

In the linear predictor a + u[g[i]] + v[g[i]]·x[i], the rows of one group g share the effects (u[g], v[g]). An *effect*
is one element of a latent variable, and its *loading* in a row is its coefficient in that row's predictor.

The user does not declare the groups. We find them from the model's graph, by seeing which rows each effect enters and
which effects share a prior. The callers integrate each group's effects out, and check the result numerically.

A model is held as its `Factors`: the log densities of its free and observed variables, as PyTensor graphs. Each free
variable is a `Parameter`, with the symbolic input `value`, the log prior `logp`, and an `initial` value.
"""

from typing import NamedTuple

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.gradient import pushforward
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.tensor.basic import Alloc, Join, MakeVector
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Dot, Sum
from pytensor.tensor.shape import Reshape, SpecifyShape
from pytensor.tensor.subtensor import AdvancedIncSubtensor, AdvancedSubtensor, IncSubtensor, Subtensor
from scipy.sparse import block_diag, coo_array, hstack, vstack
from scipy.sparse.csgraph import connected_components

from pymc_scores.backend.graphs import simplified, simplified_together
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.graph.centring import is_gaussian
from pymc_scores.graph.factors import Factors, Observed, Parameter
from pymc_scores.graph.families import family
from pymc_scores.graph.operations import dependents, depends_on, operation
from pymc_scores.marginalise.gaussian import MAX_LATENTS

MAX_EFFECTS = 6  # The most effects in one group. A Kalman filter's cost for each row is quadratic in their number.
MIN_GROUPS = 5  # With fewer groups than this, the effects are left in the model.
# These operations are linear in one input while the others are fixed. A product of two latents passes this test, and is
# caught later, when a loading turns out to depend on a latent.
_LINEAR = (
    *(ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv, ps.Switch, ps.Identity, ps.Second, ViewOp, Dot, Sum, Join, Alloc),
    *(MakeVector, DimShuffle, Reshape, SpecifyShape, Subtensor, AdvancedSubtensor, IncSubtensor, AdvancedIncSubtensor),
)


class Links(NamedTuple):
    """What each effect of one latent variable is tied to, as sparse boolean matrices."""

    priors: coo_array  # (effects, effects): whether the prior ties the two together
    rows: coo_array  # (effects, rows): whether the effect enters the mean of the row


class GroupEffects(NamedTuple):
    """Random effects arranged by group. The *width* is the largest number of effects that a group has.

    The effects of all the `latents` are numbered end to end. A group with fewer effects than the width is padded with
    standard Normals that no row reads.
    """

    latents: list[Parameter]
    groups: np.ndarray  # the group of each row
    table: np.ndarray  # (groups, width): the numbers of each group's effects, and −1 for the padding
    offset: Variable  # (rows,): the predictor when all the effects are zero
    loadings: Variable  # (rows, width)
    prior_mean: Variable  # (groups, width)
    prior_covariance: Variable  # (groups, width, width)


def find_group_effects(factors: Factors, observed: Observed, mean: Variable, other: Variable) -> GroupEffects | None:
    """The effects that enter `mean` linearly and fall into small groups, or None if there are none.

    `mean` is the mean or linear predictor of each row of `observed`. `other` is the likelihood's other parameter, such
    as its noise, and a latent that enters it is left out. The effects must be at least half of all the free values.
    """
    links: dict[Parameter, Links] = {}
    grouping = None
    # Crossed effects cannot all be put in small groups, so the variable with more levels gets the first chance.
    for latent in sorted(indexed_gaussian_latents(factors, observed), key=lambda p: -p.size):
        if depends_on([other], latent.value) or not _is_linear(mean, latent, factors):
            continue
        own_links = _links(latent, mean, factors)
        if own_links is None:
            continue
        joint_grouping = _groups([*links.values(), own_links])
        if joint_grouping is not None:
            links[latent] = own_links
            grouping = joint_grouping
    latents = list(links)
    if grouping is None or 2 * sum(p.size for p in latents) < sum(p.size for p in factors.parameters):
        return None
    return _arranged(latents, mean, *grouping)


def by_latent(latents: list[Parameter], effects: np.ndarray | Variable) -> list[Variable]:
    """A vector of all the effects, cut into a value for each of the latents."""
    ends = np.cumsum([0, *(p.size for p in latents)])
    pieces = (effects[start:stop].reshape(p.initial.shape) for p, start, stop in zip(latents, ends, ends[1:]))
    return [pt.as_tensor(piece).astype(p.value.dtype) for p, piece in zip(latents, pieces)]


def indexed_gaussian_latents(factors: Factors, observed: Observed) -> list[Parameter]:
    """The Gaussian latents that reach the likelihood through an index, as in u[g], and that no other prior reads."""
    lookups = [v for v in ancestors([observed.logp]) if v.owner and isinstance(v.owner.op, AdvancedSubtensor)]
    return [
        p
        for p in factors.parameters
        if p.role == "latent"
        and is_gaussian(p)
        and MIN_GROUPS <= p.size <= MAX_LATENTS
        and depends_on(lookups, p.value)
        and not depends_on(factors.without([p]).prior_terms, p.value)
    ]


def _is_linear(mean: Variable, latent: Parameter, factors: Factors) -> bool:
    """Whether only linear operations lead from the latent to the mean, with indices and conditions that are fixed."""
    values = [p.value for p in factors.parameters]
    for node in (v.owner for v in dependents(mean, latent.value) if v.owner):
        op = operation(node)
        # The selectors are the indices, shapes and conditions: any input that is not a float64, and a switch's first.
        dtypes = [getattr(v, "dtype", None) for v in node.inputs]  # An unknown length in a shape has no dtype.
        selectors = [v for i, v in enumerate(node.inputs) if dtypes[i] != "float64" or (i == 0 and op == ps.switch)]
        if not isinstance(op, _LINEAR) or node.outputs[0].dtype != "float64" or depends_on(selectors, *values):
            return False
    return True


def _links(latent: Parameter, mean: Variable, factors: Factors) -> Links | None:
    """What each effect of the latent is tied to. None if one enters every row, or shares its prior with too many.

    We set one effect to NaN, and see where the NaN appears in the mean and in the gradient of the log prior. A finite
    change could miss a link, since a loading may happen to be zero at the initial parameters.
    """
    others = {p.value: p.initial for p in factors.parameters if p is not latent}
    others |= {o.value: o.data for o in factors.observed}
    prior_gradient = pt.grad(simplified(latent.logp), latent.value)
    function = NumPyFunction([latent.value, *others], [pt.concatenate([prior_gradient.ravel(), mean])])
    function = function.given(latent.initial, *others.values())  # It is now a function of the latent alone.
    reached = []
    for j in range(latent.size):
        with_one_nan = np.where(np.arange(latent.size) == j, np.nan, 0).reshape(latent.initial.shape)
        (outputs,) = function(with_one_nan)
        is_nan = np.isnan(outputs)
        in_prior = is_nan[: latent.size]
        in_rows = is_nan[latent.size :]
        if in_rows.all() or np.count_nonzero(in_prior) > MAX_EFFECTS:
            return None
        reached.append(coo_array(is_nan[None]))
    links = vstack(reached, "csc")
    return Links(priors=links[:, : latent.size], rows=links[:, latent.size :])


def _groups(links: list[Links]) -> tuple[np.ndarray, np.ndarray] | None:
    """The group of each row, and a table of each group's effects, with shape (groups, width) and padded with −1.

    The effects of all the latents are numbered end to end. A group is a connected component of the network whose nodes
    are the effects and the rows. The result is None if the groups are too few, or if one has too many effects.
    """
    priors, rows = zip(*links)
    edges = hstack([block_diag(priors), vstack(rows)], "coo")
    n_effects, n_nodes = edges.shape
    network = coo_array((edges.data, (edges.row, edges.col)), (n_nodes, n_nodes))
    _, components = connected_components(network, directed=False)
    of_effects = components[:n_effects]
    of_rows = components[n_effects:]
    # A group needs both an effect and a row. The effects of a component without rows integrate to 1, and are left out.
    groups = np.intersect1d(of_effects, of_rows)
    if len(groups) < MIN_GROUPS:
        return None
    members = [np.flatnonzero(of_effects == group) for group in groups]
    width = max(map(len, members))
    if width > MAX_EFFECTS:
        return None
    table = np.array([np.pad(effects, (0, width - len(effects)), constant_values=-1) for effects in members])
    # A row that no effect enters can go with any group, and the remainder gives it a valid one.
    return np.searchsorted(groups, of_rows) % len(groups), table


def _arranged(latents: list[Parameter], mean: Variable, groups: np.ndarray, table: np.ndarray) -> GroupEffects | None:
    """The loadings and the prior of each group's effects. None unless they enter linearly.

    `groups` and `table` are as `_groups` returns them. A Gaussian log prior has the gradient Q(m − z) in the effects z.
    So its Hessian gives the precision Q, and its gradient at zero gives Qm, and with that the mean m.
    """
    n_effects = sum(p.size for p in latents)
    width = table.shape[1]
    is_used = table >= 0
    values = [p.value for p in latents]
    priors = simplified_together([p.logp for p in latents])
    prior_gradient = pt.concatenate([pt.grad(logp, value).ravel() for logp, value in zip(priors, values)])
    # The groups are independent, so direction k can move the k-th effect of every group at once.
    directions = [by_latent(latents, np.where(np.isin(np.arange(n_effects), column), 1.0, 0.0)) for column in table.T]

    def derivatives(graph: Variable) -> Variable:
        # Unlike a difference of two values, a derivative does not carry the fixed effects along in its graph.
        columns = [pushforward(graph, values, direction, disconnected_outputs="ignore") for direction in directions]
        return pt.stack(columns, axis=1)

    loadings = derivatives(mean)  # (rows, width)
    hessian = derivatives(prior_gradient)  # (effects, width)
    at_zero = clone_replace([mean, prior_gradient], dict(zip(values, by_latent(latents, np.zeros(n_effects)))))
    offset, gradient_at_zero, loadings, hessian = simplified_together([*at_zero, loadings, hessian])
    if depends_on([loadings, hessian], *values):
        return None

    # The padding in the table gets a standard Normal prior.
    gradient_at_zero = gradient_at_zero[table] * np.where(is_used, 1.0, 0.0)
    precision = pt.where(is_used[..., None] & is_used[:, None], -hessian[table], np.eye(width))
    if all(family(p.dist) == "Normal" for p in latents):  # The precision is diagonal.
        covariance = np.eye(width) / precision.sum(axis=-1, keepdims=True)
    else:
        covariance = pt.linalg.solve(precision, np.eye(width)[None], b_ndim=2)
    prior_mean = pt.matvec(covariance, gradient_at_zero)
    return GroupEffects(latents, groups, table, offset, loadings, prior_mean, covariance)
