"""The mass of a model's prior, by which its marginal likelihood is divided.

PyMC does not renormalise a prior that a transform or a Potential restricts, so an ordered prior on three values has the
mass 1/6. The variables of which that may be true are gathered in independent groups, with all their parents, and the
mass of each group is measured. Every other variable integrates to 1.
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
MOST_MEASURED = 200  # variables in one group
EFFORT = 4  # a prior is cheap to evaluate, so it gets this many times the usual draws


@dataclass(frozen=True, eq=False)
class ImproperPrior:
    """A group of variables whose prior has no finite mass, and its log density at a few fixed points."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    levels: np.ndarray

    def is_like(self, other: "ImproperPrior") -> bool:
        """Whether the two differ by a constant factor at most."""
        if (self.names, self.shapes) != (other.names, other.shapes):
            return False
        return bool(np.allclose(self.levels - self.levels[0], other.levels - other.levels[0]))


@dataclass(frozen=True)
class PriorMass:
    """An improper prior counts with its height at one point, so that the same prior cancels between two models."""

    log_value: float
    mcse: float
    measured: list[str]
    improper: list[ImproperPrior]


class GroupPrior:
    """The joint prior of some variables, on their unconstrained scale. It is the same at every position."""

    def __init__(self, factors: Factors) -> None:
        vector = self.vector = ParameterVector(factors)
        data = {o.value: pt.constant(o.data) for o in factors.observed}
        total = pt.add(np.float64(0), *factors.prior_terms)
        total = simplified(clone_replace(vector.bind([total])[0], data))
        gradient = pt.grad(total, vector.theta, disconnected_inputs="ignore")
        batch = pt.tensor(shape=(None, vector.size), dtype="float64")
        self._function = compile_function([batch], vectorised([total, gradient], {vector.theta: batch}), stable=True)

    def gradient(self, theta: np.ndarray, position: Position | None = None) -> tuple[np.ndarray, np.ndarray]:
        levels, slopes = self._function(theta)
        levels = np.broadcast_to(levels, len(theta))
        return np.where(np.isfinite(levels), levels, -np.inf), np.broadcast_to(slopes, theta.shape)

    def log_density(self, theta: np.ndarray, position: Position | None = None) -> np.ndarray:
        return self.gradient(theta)[0]


def prior_mass(factors: Factors, rng: np.random.Generator) -> PriorMass:
    log_value = variance = 0.0
    measured = []
    improper = []
    for group in _groups(factors):
        names = [p.name for p in group.parameters]
        if sum(p.size for p in group.parameters) > MOST_MEASURED and not _is_flat(group):
            raise _unmeasured(names)
        if any(p.initial.dtype.kind != "f" for p in group.parameters):
            raise _unmeasured(names)
        prior = GroupPrior(group)
        with np.errstate(all="ignore"):
            replicates = None if _is_flat(group) else _log_mass(prior, group, rng)
        if replicates is None:
            points = np.random.default_rng(0).normal(size=(4, prior.vector.size))
            shapes = tuple(p.initial.shape for p in group.parameters)
            improper.append(ImproperPrior(tuple(names), shapes, prior.log_density(points)))
            log_value += improper[-1].levels[0]
        else:
            measured += names
            log_value += replicates.mean()
            variance += replicates.var(ddof=1) / len(replicates)
    return PriorMass(float(log_value), float(np.sqrt(variance)), measured, improper)


def _groups(factors: Factors) -> list[Factors]:
    def read_by(graphs: list[Variable]) -> list[Parameter]:
        return [p for p in factors.parameters if depends_on(graphs, p.value)]

    involved = set(read_by(factors.potentials))
    involved |= {p for p in factors.parameters if p.is_restricted or _has_flat_part(p) or _is_unsure(p)}
    while parents := set(read_by([p.logp for p in involved])) - involved:
        involved |= parents
    variables = [p for p in factors.parameters if p in involved]

    # The variables and the Potentials are the nodes of a graph, with an edge from each to the variables that it reads.
    terms = [*(p.logp for p in variables), *factors.potentials]
    edges = np.zeros((len(terms), len(terms)), bool)
    for j, p in enumerate(variables):
        edges[:, j] = [depends_on([term], p.value) for term in terms]
    count, labels = connected_components(edges, directed=False) if terms else (0, [])
    return [
        Factors(
            parameters=[p for p, label in zip(variables, labels) if label == k],
            observed=factors.observed,
            potentials=[term for term, label in zip(factors.potentials, labels[len(variables) :]) if label == k],
        )
        for k in range(count)
    ]


def _has_flat_part(p: Parameter) -> bool:
    """A series may have a flat prior on its first value."""
    return any(family(v) in FLAT for v in (p.dist, *p.dist.owner.inputs) if v.owner)


def _is_unsure(p: Parameter) -> bool:
    return any(word in family(p.dist) for word in UNSURE)


def _is_flat(group: Factors) -> bool:
    return not group.potentials and any(map(_has_flat_part, group.parameters))


def _log_mass(prior: GroupPrior, group: Factors, rng: np.random.Generator) -> np.ndarray | None:
    """Replicates of it, or None if the prior is improper."""
    start = prior.vector.initial
    if not len(start):  # a Potential that is a constant
        return prior.log_density(np.empty((2, 0)))
    (shape, _), *_ = approximations(prior.log_density, prior.gradient, start[None], rng)
    # The search may end against a wall, where the curvature says nothing of the prior's extent.
    scales = coordinate_scales(prior.log_density, start)
    guesses = [shape, LocationScale.diagonal(start, scales)]
    may_be_improper = any(_has_flat_part(p) or _is_unsure(p) for p in group.parameters)
    if may_be_improper and escapes(
        prior.log_density, start, scales, shape.root[np.linalg.norm(shape.root / scales, axis=1) > 1]
    ):
        return None
    masses = log_masses(prior, [guesses], 1, [0], EFFORT, lambda theta, weights: weights.sum(), rng)  # type: ignore[arg-type]
    if masses is None:
        raise _unmeasured([p.name for p in group.parameters])
    return masses.logs[:, 0]


def _unmeasured(names: list[str]) -> ScoreError:
    return ScoreError(
        f"The prior of {listed(names)} may not integrate to 1, since a Potential, a transform or its own density "
        "changes its mass, and that mass could not be measured. Use a distribution that is normalised, such as "
        "pm.Truncated or pm.ZeroSumNormal, or an objective Bayes factor, which needs no such constant."
    )
