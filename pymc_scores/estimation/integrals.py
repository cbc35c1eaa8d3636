"""Sums and integrals over one coordinate, as graphs that are differentiable in the parameters."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.distribution import support_point
from pymc.logprob.utils import CheckParameterValue
from pytensor.gradient import disconnected_grad
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.estimation.conditionals import SymbolicDensity
from pymc_scores.estimation.powers import CLOSED_FORMS
from pymc_scores.graph.distributions import log_density_of
from pymc_scores.graph.families import family, parameters
from pymc_scores.rules import Tsallis
from pymc_scores.rules.choice import spelling
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.scales import sinh_nodes
from pymc_scores.spaces.surface import Surface

type DensityOfValue = Callable[[TensorVariable], TensorVariable]

CONDITIONAL_NODES = 257
POWER_NODES = 1025
_REACH = 11.0  # the nodes span ±sinh(11), or 30,000 widths
_FEWER = "Use a local rule, such as the default, which needs no sum or integral."
SETTLED = 1e-3  # the most by which halving the nodes may change a log integral
MOST_LISTED = 2000  # outcomes, up to which a finite support is summed whole


@dataclass(frozen=True)
class Grid:
    """A log density at the nodes of a sum or quadrature rule, which run along the first axis."""

    log_density: TensorVariable
    log_weight: TensorVariable
    usable: TensorVariable

    @classmethod
    def of(cls, log_density: DensityOfValue, nodes: TensorVariable, log_weight: TensorVariable) -> "Grid":
        # Nodes that carry no mass are swapped for one that does, or their gradient would be 0 × inf.
        mass = disconnected_grad(_or_minus_infinity(log_density(nodes) + log_weight))
        peak = mass.max(axis=0)
        usable = mass > peak - 300
        safe = pt.where(pt.eq(mass, peak), nodes, nodes.min(axis=0)).max(axis=0)
        return cls(log_density(pt.where(usable, nodes, safe)), log_weight, usable)

    def log_integral(self, power: float = 1, step: int = 1) -> TensorVariable:
        """log ∫ q^power, from every `step`-th node."""
        usable = self.usable[::step]
        terms = (power * self.log_density + self.log_weight)[::step]
        peak = disconnected_grad(pt.where(usable, terms, -np.inf).max(axis=0))
        return peak + pt.log(step * (usable * pt.exp(pt.where(usable, terms - peak, 0))).sum(axis=0))

    def tails_vanish(self, power: float = 1) -> TensorVariable:
        """Whether the outermost usable nodes add next to nothing, as they do unless the integral diverges."""
        terms = power * self.log_density + self.log_weight
        inner = self.usable[1:-1] & self.usable[:-2] & self.usable[2:]
        outermost = self.usable & ~pt.zeros_like(self.usable)[1:-1].set(inner)
        return pt.where(outermost, terms, -np.inf).max(axis=0) < self.log_integral(power) - 9


def quadrature(log_density: DensityOfValue, support: Space, start: TensorVariable, count: int) -> Grid:
    """The trapezoid rule on nodes that find the density's bulk, from a `start` inside the support."""
    if support.kind == "circular":
        angles = ((np.arange(count - 1) + 0.5) * 2 * np.pi / (count - 1) - np.pi).reshape(-1, *[1] * start.ndim)
        return Grid.of(log_density, pt.constant(angles), pt.constant(np.log(2 * np.pi / (count - 1))))

    scale = support.scale
    centre = scale.forward(pt.cast(start, "float64"))
    width = pt.switch(centre.std() > 0, centre.std(), 1.0)

    def lay_out(count: int) -> tuple[TensorVariable, TensorVariable, TensorVariable]:
        z, spacing = sinh_nodes(centre, width, _REACH, count)
        return z, spacing, pt.log(spacing) + scale.log_jac_det(z)

    for _ in range(3):
        z, spacing, log_weight = lay_out(129)
        share = pt.special.softmax(_or_minus_infinity(log_density(scale.backward(z)) + log_weight), axis=0)
        centre = (share * z).sum(axis=0)
        width = pt.maximum((share * pt.abs(z - centre)).sum(axis=0), 0.05 * (share * spacing).sum(axis=0))
        centre = disconnected_grad(centre)
        width = disconnected_grad(width)
    z, _, log_weight = lay_out(count)
    return Grid.of(log_density, scale.backward(z), log_weight)


def infinite_unless(condition: TensorVariable, message: str) -> TensorVariable:
    """Zero, or a failed parameter check: an error when evaluated, and an infinite loss to a sampler."""
    return -CheckParameterValue(message, can_be_replaced_by_ninf=True)(
        pt.constant(0.0, dtype="float64"), pt.all(condition)
    )


def normalised_conditionals(
    density: SymbolicDensity, states: np.ndarray | None, power: float
) -> tuple[TensorVariable, TensorVariable | None, TensorVariable]:
    """Each coordinate's conditional log density, its ∫q^(1+power) if power > 0, and a penalty for failure."""
    count = CONDITIONAL_NODES if states is None else len(states)
    density.require_room(count * (4 if states is None else 1), "Normalising its conditionals", _FEWER)
    penalty = pt.constant(0.0, dtype="float64")
    if states is not None:
        nodes = pt.constant(states.reshape(-1, *[1] * density.value.ndim))
        grid = Grid.of(density.conditionals, nodes, penalty)
    else:
        grid = quadrature(density.conditionals, density.support, density.value, count)
        settled = pt.abs(grid.log_integral() - grid.log_integral(step=2)) < SETTLED
        if density.support.kind != "circular":
            settled &= grid.tails_vanish(1) & grid.tails_vanish(1 + power)
        penalty = infinite_unless(
            settled,
            f"A conditional of '{density.name}' has no finite integral, or one that quadrature cannot find. "
            "Check support=, or use a local rule.",
        )
    log_mass = grid.log_integral()
    integral = pt.exp(grid.log_integral(1 + power) - (1 + power) * log_mass) if power else None
    return density.conditional(density.value) - log_mass, integral, penalty


def power_integral(rv: TensorVariable, density: SymbolicDensity, rule: Tsallis) -> TensorVariable:
    """∫q^(1+α), or that sum, of a PyMC distribution."""
    support = density.support
    value = density.value
    title = type(rule).__name__
    if family(rv) in CLOSED_FORMS:
        inputs = (pt.cast(p, "float64") for p in (np.array(rule.power), *parameters(rv)))
        return CLOSED_FORMS[family(rv)](*inputs)
    if density.event_axes:
        by_coordinate = f"pms.rules.Conditional({spelling(rule)}), which takes them one at a time."
        raise ScoreError(
            f"The {title} score of '{density.name}' needs an integral over all its coordinates at once. Use "
            + ('rule="hyvarinen".' if isinstance(support, Surface) else by_coordinate)
        )

    def log_density(nodes: TensorVariable) -> TensorVariable:
        return log_density_of(rv, nodes.astype(value.dtype))

    try:
        start = pt.atleast_Nd(support_point(rv), n=value.ndim)
        start = pt.where(pt.isfinite(start), start, value.mean())
    except NotImplementedError:
        start = value
    if support.discrete:
        nodes, count = _summation_window(density, start, rule)
        grid = Grid.of(log_density, pt.shape_padright(nodes, value.ndim), pt.constant(0.0))
    else:
        grid = quadrature(log_density, support, start, POWER_NODES)
        count = POWER_NODES
    if not all(grid.usable.type.broadcastable[1:]):
        density.require_room(3 * count, f"The {title} score, with parameters that vary between them,", _FEWER)
    settled = pt.abs(grid.log_integral()) < (1e-4 if support.discrete else 1e-3)
    if support.kind == "continuous" and support.obstacle is None:
        settled &= grid.tails_vanish(1 + rule.power)
    message = f"The {title} score of '{density.name}' is infinite, or its density is too wide or spiked to sum."
    return pt.exp(grid.log_integral(1 + rule.power)) + infinite_unless(settled, f"{message} Use another rule.")


def _summation_window(density: SymbolicDensity, start: TensorVariable, rule: Tsallis) -> tuple[TensorVariable, int]:
    """The counts that hold all but a trace of the probability, and about how many they are."""
    lower = float(np.min(density.support.lower))
    upper = float(np.max(density.support.upper))
    if upper - lower < MOST_LISTED and not density.support.sources:
        return pt.constant(np.arange(lower, upper + 1)), int(upper - lower + 1)
    largest = 0 if density.data is None else np.abs(density.data).max()
    farthest = pt.abs(density.value).max()
    if density.data is not None and rule.expects_outliers:
        largest = min(largest, 20 * np.quantile(np.abs(density.data), 0.7) + 20)
        farthest = pt.minimum(farthest, largest)
    # The cap keeps a sampler's wild proposal from asking for all the memory there is.
    centre = pt.minimum(disconnected_grad(pt.abs(start).max()), 10 * largest + 1000)
    reach = 200 + 10 * pt.maximum(farthest, centre)
    first = -reach if np.isinf(lower) else pt.constant(lower)
    return pt.arange(first.astype("int64"), reach.astype("int64")), int(200 + 10 * largest)


def _or_minus_infinity(x: TensorVariable) -> TensorVariable:
    return pt.where(pt.isfinite(x), x, -np.inf)
