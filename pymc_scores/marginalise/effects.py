"""Integrate out the Normal random effects of a linear mixed model.

The effects of one group are a state that is drawn afresh for each group, so the Kalman filter serves.
"""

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
from pymc_scores.graph.certificate import rewritten
from pymc_scores.graph.factors import Factors, Parameter
from pymc_scores.graph.families import family, variance_of
from pymc_scores.graph.operations import dependents, depends_on, operation
from pymc_scores.graph.state_space import StateSpace
from pymc_scores.marginalise.discrete import discrete
from pymc_scores.marginalise.gaussian import MAX_LATENTS, mean_and_noise, sole_normal
from pymc_scores.marginalise.kalman import filtered

MAX_EFFECTS = 6  # for one group; the filter's cost is quadratic in them
MIN_GROUPS = 5
# These operations are linear in one input while the others are fixed. A product of two latents shows later, in a
# loading that depends on them.
_LINEAR = (
    *(ps.Add, ps.Sub, ps.Neg, ps.Mul, ps.TrueDiv, ps.Switch, ps.Identity, ps.Second, ViewOp, Dot, Sum, Join, Alloc),
    *(MakeVector, DimShuffle, Reshape, SpecifyShape, Subtensor, AdvancedSubtensor, IncSubtensor, AdvancedIncSubtensor),
)

type Links = tuple[
    coo_array, coo_array
]  # of each latent: the latents that share its prior, and the rows that it enters


def without_group_effects(factors: Factors) -> Factors:
    """The marginal model, where most parameters are effects that enter the mean of one group each, linearly."""
    observed = sole_normal(factors)
    if observed is None or discrete(factors):  # whose sums need independent rows
        return factors
    lookups = [v for v in ancestors([observed.logp]) if v.owner and isinstance(v.owner.op, AdvancedSubtensor)]
    candidates = [
        p
        for p in factors.parameters
        if p.role == "latent"
        and is_gaussian(p)
        and MIN_GROUPS <= p.size <= MAX_LATENTS
        and depends_on(lookups, p.value)
        if not depends_on(factors.without([p]).prior_terms, p.value)
    ]
    if not candidates:
        return factors
    (mean, noise) = mean_and_noise(observed)
    links = dict[Parameter, Links]()
    grouping = None
    # Of crossed effects, the more numerous are taken.
    for p in sorted(candidates, key=lambda p: -p.size):
        if depends_on([noise], p.value) or not _is_linear(mean, p, factors):
            continue
        own = _links(p, mean, factors)
        if own and (found := _groups([*links.values(), own])):
            links[p] = own
            grouping = found
    latents = list(links)
    if grouping is None or 2 * sum(p.size for p in latents) < sum(p.size for p in factors.parameters):
        return factors
    system = _system(latents, mean, noise, *grouping)
    if system is None:
        return factors
    n = len(observed.data)
    marginal = filtered(observed, system, latents[0].name, np.arange(n), n)
    return rewritten(factors, latents, [marginal], "for each group, by the Kalman filter")


def _is_linear(mean: Variable, latent: Parameter, factors: Factors) -> bool:
    """Whether only linear operations lead from the latent to the mean, by a route that no parameter can change."""
    values = [p.value for p in factors.parameters]
    for node in (v.owner for v in dependents(mean, latent.value) if v.owner):
        op = operation(node)
        routing = [v for i, v in enumerate(node.inputs) if v.dtype != "float64" or (i == 0 and op == ps.switch)]
        if not isinstance(op, _LINEAR) or node.outputs[0].dtype != "float64" or depends_on(routing, *values):
            return False
    return True


def _links(latent: Parameter, mean: Variable, factors: Factors) -> Links | None:
    """A NaN shows all that a latent enters. A zero would not, since a loading may vanish at some parameters alone."""
    others = {p.value: p.initial for p in factors.parameters if p is not latent}
    others |= {o.value: o.data for o in factors.observed}
    pull = pt.grad(simplified(latent.logp), latent.value)
    function = NumPyFunction([latent.value, *others], [pt.concatenate([pull.ravel(), mean])])
    function = function.given(latent.initial, *others.values())
    found = []
    for j in range(latent.size):
        (levels,) = function(np.where(np.arange(latent.size) == j, np.nan, 0).reshape(latent.initial.shape))
        if np.isnan(levels[latent.size :]).all() or np.isnan(levels[: latent.size]).sum() > MAX_EFFECTS:
            return None
        found.append(coo_array(np.isnan(levels)[None]))
    links = vstack(found, "csc")
    return links[:, : latent.size], links[:, latent.size :]


def _groups(links: list[Links]) -> tuple[np.ndarray, np.ndarray] | None:
    """The group of each row, and a table of each group's latents, padded with −1.

    It is None if the groups are too few, or if one has more than MAX_EFFECTS latents.
    """
    priors, rows = zip(*links)
    graph = hstack([block_diag(priors), vstack(rows)], "coo")
    size, total = graph.shape
    labels = connected_components(coo_array((graph.data, (graph.row, graph.col)), (total, total)), directed=False)[1]
    seen = np.intersect1d(labels[:size], labels[size:])
    members = [np.flatnonzero(labels[:size] == label) for label in seen]
    if len(members) < MIN_GROUPS or (width := max(map(len, members))) > MAX_EFFECTS:
        return None
    table = np.array([np.pad(own, (0, width - len(own)), constant_values=-1) for own in members])
    # A row that no latent enters can go with any group.
    return np.searchsorted(seen, labels[size:]) % len(seen), table


def _system(
    latents: list[Parameter], mean: Variable, noise: Variable, groups: np.ndarray, table: np.ndarray
) -> StateSpace | None:
    """None unless the effects enter linearly."""
    ends = np.cumsum([0, *(p.size for p in latents)])
    width = table.shape[1]
    is_used = table >= 0

    def split(vector: Variable | np.ndarray) -> list[Variable]:
        pieces = (vector[a:b].reshape(p.initial.shape) for p, a, b in zip(latents, ends, ends[1:]))
        return [pt.as_tensor(piece).astype(p.value.dtype) for p, piece in zip(latents, pieces)]

    values = [p.value for p in latents]
    priors = simplified_together([p.logp for p in latents])
    pull = pt.concatenate([pt.grad(logp, value).ravel() for logp, value in zip(priors, values)])
    # `pull` is the gradient of the log prior, and `bend` below is its Hessian. `Z` is the slope of the mean.
    # Each probe marks one latent of every group. A derivative, unlike a difference, leaves the fixed effects out.
    probes = [split(1.0 * np.isin(np.arange(ends[-1]), column)) for column in table.T]
    Z, bend = (pt.stack([pushforward(f, values, probe, "ignore") for probe in probes], axis=1) for f in (mean, pull))
    at_zero = dict(zip(values, split(np.zeros(ends[-1]))))
    offset, shift, Z, bend = simplified_together([*clone_replace([mean, pull], at_zero), Z, bend])
    if depends_on([Z, bend], *values):
        return None
    shift = shift[table] * is_used
    precision = pt.where(is_used[..., None] & is_used[:, None], -bend[table], np.eye(width))
    if all(family(p.dist) == "Normal" for p in latents):
        W = np.eye(width) / precision.sum(axis=-1, keepdims=True)
    else:
        W = pt.linalg.solve(precision, np.eye(width)[None], b_ndim=2)
    return StateSpace(
        offset, Z, variance_of(noise), pt.zeros((*table.shape, width)), pt.matvec(W, shift), W, groups, width
    )
