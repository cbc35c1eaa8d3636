"""The mass of a model's prior, by which its marginal likelihood is divided.

PyMC does not renormalise a prior that a transform or a Potential restricts, so an ordered prior on three values has the
mass 1/6. The variables whose prior may not integrate to 1 are gathered, with all the variables on which their priors
depend, into groups that are independent of each other. The mass of each group is measured by importance sampling. Every
other variable integrates to 1. `Factors` holds a model's log density, or a group's, as PyTensor graphs.
"""

from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.replace import clone_replace
from scipy.sparse.csgraph import connected_components

from pymc_scores.backend.compiled import compile_function
from pymc_scores.backend.graphs import simplified, vectorised
from pymc_scores.errors import ScoreError
from pymc_scores.graph.factors import Factors, Parameter, ParameterVector
from pymc_scores.graph.families import family
from pymc_scores.graph.operations import depends_on
from pymc_scores.results.text import listed
from pymc_scores.smc.laplace import approximations, coordinate_scales
from pymc_scores.smc.location_scale import LocationScale
from pymc_scores.smc.masses import log_masses
from pymc_scores.smc.particles import Position
from pymc_scores.smc.propriety import escapes

FLAT = ("Flat", "HalfFlat")
# PyMC's constants for these are missing or in doubt, and a user's own density may lack one too.
UNSURE = ("LKJ", "Wishart", "ICAR", "Custom")
MOST_MEASURED = 200  # a group with more elements is too large for importance sampling, and is refused unless flat
COMPARED_POINTS = 4  # two improper priors are compared by their log densities at this many fixed points
EFFORT = 4  # a prior is cheap to evaluate, so it gets this many times the usual draws


@dataclass(frozen=True, eq=False)
class ImproperPrior:
    """A group of variables whose prior has no finite mass, and its log density at a few fixed points."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    levels: np.ndarray  # the log densities; the points are the same for every group of this size

    def is_like(self, other: "ImproperPrior") -> bool:
        """Whether the two differ by a constant factor at most."""
        if (self.names, self.shapes) != (other.names, other.shapes):
            return False
        return bool(np.allclose(self.levels - self.levels[0], other.levels - other.levels[0]))


@dataclass(frozen=True)
class PriorMass:
    """The log mass of a model's whole prior.

    An improper group has no finite mass, and counts with its density at one fixed point instead. The same improper
    prior then cancels between two models, whatever constant each has.
    """

    log_value: float
    mcse: float  # the Monte Carlo error of `log_value`
    measured: list[str]  # the names of the variables whose mass was measured
    improper: list[ImproperPrior]


class GroupPrior:
    """The joint prior of one group of variables, as a function of a batch of unconstrained vectors `theta`.

    The importance sampler passes a `position`, which says how much of the data to include. A prior ignores it.
    """

    def __init__(self, factors: Factors) -> None:
        vector = ParameterVector(factors)
        self.vector = vector
        data = {o.value: pt.constant(o.data) for o in factors.observed}
        total = pt.add(np.float64(0), *factors.prior_terms)
        total = simplified(clone_replace(vector.bind([total])[0], data))
        gradient = pt.grad(total, vector.theta, disconnected_inputs="ignore")
        batch = pt.tensor(shape=(None, vector.size), dtype="float64")
        self._function = compile_function([batch], vectorised([total, gradient], {vector.theta: batch}), stable=True)

    def gradient(self, theta: np.ndarray, position: Position | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The log density at each row of `theta`, and its gradient."""
        levels, slopes = self._function(theta)
        levels = np.broadcast_to(levels, len(theta))
        return np.where(np.isfinite(levels), levels, -np.inf), np.broadcast_to(slopes, theta.shape)

    def log_density(self, theta: np.ndarray, position: Position | None = None) -> np.ndarray:
        return self.gradient(theta)[0]


def prior_mass(factors: Factors, rng: np.random.Generator) -> PriorMass:
    """The mass of a model's prior, as the product over its groups. It refuses a group that cannot be measured."""
    log_value = 0.0
    variance = 0.0
    measured = []
    improper = []
    for group in _groups(factors):
        names = [p.name for p in group.parameters]
        if sum(p.size for p in group.parameters) > MOST_MEASURED and not _is_flat(group):
            raise _unmeasured(names)
        has_discrete_variable = any(p.initial.dtype.kind != "f" for p in group.parameters)
        if has_discrete_variable:
            raise _unmeasured(names)
        prior = GroupPrior(group)
        with np.errstate(all="ignore"):
            replicates = None if _is_flat(group) else _log_mass(prior, group, rng)
        if replicates is None:
            points = np.random.default_rng(0).normal(size=(COMPARED_POINTS, prior.vector.size))
            shapes = tuple(p.initial.shape for p in group.parameters)
            improper.append(ImproperPrior(tuple(names), shapes, prior.log_density(points)))
            log_value += improper[-1].levels[0]
        else:
            measured += names
            log_value += replicates.mean()
            variance += replicates.var(ddof=1) / len(replicates)
    return PriorMass(float(log_value), float(np.sqrt(variance)), measured, improper)


def _groups(factors: Factors) -> list[Factors]:
    """The independent groups of variables and Potentials whose joint prior may not integrate to 1."""

    def read_by(graphs: list[Variable]) -> set[Parameter]:
        return {p for p in factors.parameters if depends_on(graphs, p.value)}

    # `is_restricted` marks a variable with an unusual transform, which may cut off a part of its prior.
    involved = read_by(factors.potentials)
    involved |= {p for p in factors.parameters if p.is_restricted or _has_flat_part(p) or _is_unsure(p)}
    # Add the variables on which their priors depend, and so on up the hierarchy.
    while True:
        parents = read_by([p.logp for p in involved]) - involved
        if not parents:
            break
        involved |= parents
    variables = [p for p in factors.parameters if p in involved]

    # The variables and the Potentials are the nodes of a graph, with an edge from each to the variables that it reads.
    terms = [*(p.logp for p in variables), *factors.potentials]
    if not terms:
        return []
    edges = np.zeros((len(terms), len(terms)), bool)
    for j, p in enumerate(variables):
        edges[:, j] = [depends_on([term], p.value) for term in terms]
    count, labels = connected_components(edges, directed=False)
    return [
        Factors(
            parameters=[p for p, label in zip(variables, labels) if label == k],
            observed=factors.observed,
            potentials=[term for term, label in zip(factors.potentials, labels[len(variables) :]) if label == k],
        )
        for k in range(count)
    ]


def _has_flat_part(p: Parameter) -> bool:
    """Whether a variable's prior is flat, or is built from a flat one, as a series with a flat first value is."""
    return any(family(v) in FLAT for v in (p.dist, *p.dist.owner.inputs) if v.owner)


def _is_unsure(p: Parameter) -> bool:
    """Whether a variable's own density may lack its normalising constant."""
    return any(word in family(p.dist) for word in UNSURE)


def _is_flat(group: Factors) -> bool:
    """Whether a group is certainly improper: it has a flat prior, and no Potential that could make it proper."""
    return not group.potentials and any(map(_has_flat_part, group.parameters))


def _log_mass(prior: GroupPrior, group: Factors, rng: np.random.Generator) -> np.ndarray | None:
    """Several independent estimates of a group's log mass, or None if its prior is improper."""
    start = prior.vector.initial
    if not len(start):
        # The group is a constant Potential. Its value is given twice, so that the estimates have a variance of zero.
        return prior.log_density(np.empty((2, 0)))
    # This is a Normal approximation at the mode. A draw from it is centre + z·root for a standard Normal vector z. So
    # each row of `root` is a move of one standard deviation. These are its *axes*, which need not be orthogonal.
    mode, _ = approximations(prior.log_density, prior.gradient, start[None], rng)[0]
    # The search for the mode may end against a bound, where the curvature says nothing of the prior's extent. So the
    # proposal gets a second component, around the initial point.
    scales = coordinate_scales(prior.log_density, start)
    proposal = [mode, LocationScale.diagonal(start, scales)]
    if any(_has_flat_part(p) or _is_unsure(p) for p in group.parameters):
        # The prior is improper if it fails to fall along a coordinate, or along one of the mode's wide axes. Those are
        # the axes that are longer than 1 when each coordinate is measured in its own scale.
        wide_axes = mode.root[np.linalg.norm(mode.root / scales, axis=1) > 1]
        if escapes(prior.log_density, start, scales, wide_axes):
            return None

    def unused_statistic(theta: np.ndarray, weights: np.ndarray) -> np.ndarray:
        return weights.sum()

    # `log_masses` integrates a sequence of `steps` densities. Here that has one member, whose index is 0, and `precise`
    # asks for a small error in it. A statistic of the weighted draws must be passed too, though none is needed here.
    masses = log_masses(
        prior,  # type: ignore[arg-type]
        guesses=[proposal],
        steps=1,
        precise=[0],
        effort=EFFORT,
        statistic=unused_statistic,
        rng=rng,
    )
    if masses is None:
        raise _unmeasured([p.name for p in group.parameters])
    return masses.logs[:, 0]  # `logs` has a row for each estimate, and a column for each density.


def _unmeasured(names: list[str]) -> ScoreError:
    return ScoreError(
        f"The prior of {listed(names)} may not integrate to 1, since a Potential, a transform or its own density "
        "changes its mass, and that mass could not be measured. Use a distribution that is normalised, such as "
        "pm.Truncated or pm.ZeroSumNormal, or an objective Bayes factor, which needs no such constant."
    )
