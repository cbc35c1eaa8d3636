"""Sum or integrate a density over one coordinate, as a PyTensor graph that is differentiable in the parameters.

Two kinds of score need this. The Tsallis score, of which the Brier score is a case, holds the integral ∫q^(1+α) of a
power of the density q. A conditional score, such as a pseudo-likelihood, has to normalise each coordinate's density
given the other coordinates.

The parameters are symbolic, so the placing of the nodes is part of the graph, and so are the tests that the result is
accurate. If a test fails, the score is infinite. Nodes always run along a new first axis, in front of the data's axes.

A `SymbolicDensity` has the data as a graph, `value`, and as an array, `data`, which is None if there are no numbers
yet. Its `conditional(trial)` gives, for each coordinate, the unnormalised log density when that coordinate alone takes
its value from `trial`. `conditionals` does the same for a stack of trials. `require_room` refuses a task whose copies
of the data would take too much memory.
"""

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

CONDITIONAL_NODES = 257  # The number of nodes for normalising a conditional density.
POWER_NODES = 1025  # The number of nodes for ∫q^(1+α).
_REACH = 11.0  # The nodes span ±sinh(11), or 30,000 times the density's width.
# The density's centre and width are found first, in a few rounds on fewer nodes.
LOCATING_ROUNDS = 3
LOCATING_NODES = 129
NARROWEST = 0.05  # The width is at least this share of the nodes' spacing, even if one node holds all the mass.

NO_MASS = 300  # A node is left out if the log of its mass lies this far below the largest.
THIN_TAIL = 9  # The log of the outermost term must lie this far below the log of the integral.
SETTLED = 1e-3  # Dropping every second node may change a log integral by no more than this.
# The nodes must recover the total probability of a normalised distribution, with at most this error in its log.
SUM_TOLERANCE = 1e-4
INTEGRAL_TOLERANCE = 1e-3

MOST_LISTED = 2000  # A support with up to this many integers is summed whole.
# A sum over a larger support runs up to WINDOW_MARGIN + WINDOW_FACTOR × the largest count that matters.
WINDOW_MARGIN = 200
WINDOW_FACTOR = 10
# Under a robust rule, the largest count that matters is at most BULK_FACTOR × this quantile of the data + BULK_MARGIN.
BULK_QUANTILE = 0.7
BULK_FACTOR = 20
BULK_MARGIN = 20
# The distribution's typical value matters too, but only up to CAP_FACTOR × the largest count + CAP_MARGIN.
CAP_FACTOR = 10
CAP_MARGIN = 1000

COPIES_PER_NODE = 3  # The check on the memory for ∫q^(1+α) allows for this many copies of the data at each node.

_USE_A_LOCAL_RULE = "Use a local rule, such as the default, which needs no sum or integral."


@dataclass(frozen=True)
class Grid:
    """A log density at the nodes of a sum or a quadrature rule, with the log of each node's weight."""

    log_density: TensorVariable
    log_weight: TensorVariable
    usable: TensorVariable  # A mask of the nodes that carry some mass. The others are left out of every sum.

    @classmethod
    def of(cls, log_density: DensityOfValue, nodes: TensorVariable, log_weight: TensorVariable) -> "Grid":
        """Evaluate the function `log_density` at the nodes."""
        log_mass = disconnected_grad(_or_minus_infinity(log_density(nodes) + log_weight))
        peak = log_mass.max(axis=0)
        usable = log_mass > peak - NO_MASS
        # A node without mass is replaced by the node with the most. Otherwise its gradient could be 0 × inf, or NaN.
        heaviest_node = pt.where(pt.eq(log_mass, peak), nodes, nodes.min(axis=0)).max(axis=0)
        return cls(log_density(pt.where(usable, nodes, heaviest_node)), log_weight, usable)

    def log_integral(self, power: float = 1, step: int = 1) -> TensorVariable:
        """log ∫ q^power, from every `step`-th node."""
        usable = self.usable[::step]
        terms = (power * self.log_density + self.log_weight)[::step]
        # This is a log-sum-exp over the usable nodes. The others get an exponent of 0, which cannot overflow.
        peak = disconnected_grad(pt.where(usable, terms, -np.inf).max(axis=0))
        exponents = pt.where(usable, terms - peak, 0)
        return peak + pt.log(step * pt.where(usable, pt.exp(exponents), 0).sum(axis=0))

    def tails_vanish(self, power: float = 1) -> TensorVariable:
        """Whether the outermost usable nodes add next to nothing to ∫ q^power, as they do unless it diverges."""
        terms = power * self.log_density + self.log_weight
        has_usable_neighbours = self.usable[1:-1] & self.usable[:-2] & self.usable[2:]
        is_inner = pt.zeros_like(self.usable)[1:-1].set(has_usable_neighbours)
        is_outermost = self.usable & ~is_inner
        return pt.where(is_outermost, terms, -np.inf).max(axis=0) < self.log_integral(power) - THIN_TAIL


def quadrature(log_density: DensityOfValue, support: Space, start: TensorVariable, count: int) -> Grid:
    """The trapezoid rule on about `count` nodes that follow the bulk of a continuous density.

    On the circle the nodes are evenly spaced. Any other support is mapped onto the real line, where the nodes are dense
    near the density's centre and thin out exponentially. `start` is a first guess at that centre, inside the support.
    """
    if support.kind == "circular":
        n_angles = count - 1  # `count` is odd, so every second angle still makes an evenly spaced grid on the circle.
        angles = (np.arange(n_angles) + 0.5) * 2 * np.pi / n_angles - np.pi
        nodes = pt.constant(_on_new_first_axis(angles, start.ndim))
        return Grid.of(log_density, nodes, log_weight=pt.constant(np.log(2 * np.pi / n_angles)))

    scale = support.scale  # Its `forward` maps the support onto the real line, and its `backward` maps it back.

    def lay_out(centre: TensorVariable, width: TensorVariable, count: int) -> tuple[TensorVariable, ...]:
        """Nodes z on the real line, their spacing, and their log weights with the Jacobian."""
        z, spacing = sinh_nodes(centre, width, _REACH, count)
        return z, spacing, pt.log(spacing) + scale.log_jac_det(z)

    centre = scale.forward(pt.cast(start, "float64"))
    width = pt.switch(centre.std() > 0, centre.std(), 1.0)
    for _ in range(LOCATING_ROUNDS):
        z, spacing, log_weight = lay_out(centre, width, LOCATING_NODES)
        probability = pt.special.softmax(_or_minus_infinity(log_density(scale.backward(z)) + log_weight), axis=0)
        mean = (probability * z).sum(axis=0)
        mean_deviation = (probability * pt.abs(z - mean)).sum(axis=0)
        mean_spacing = (probability * spacing).sum(axis=0)
        # The integral does not depend on where the nodes lie, so no gradient need pass through their places.
        centre = disconnected_grad(mean)
        width = disconnected_grad(pt.maximum(mean_deviation, NARROWEST * mean_spacing))
    z, _, log_weight = lay_out(centre, width, count)
    return Grid.of(log_density, scale.backward(z), log_weight)


def infinite_unless(condition: TensorVariable, message: str) -> TensorVariable:
    """A term to add to a score, which is zero while `condition` holds everywhere.

    Otherwise it is a failed PyMC parameter check. A plain evaluation raises the `message`, and a sampler or an
    optimiser sees an infinite score.
    """
    check = CheckParameterValue(message, can_be_replaced_by_ninf=True)
    return -check(pt.constant(0.0, dtype="float64"), pt.all(condition))


def normalised_conditionals(
    density: SymbolicDensity, states: np.ndarray | None, power: float
) -> tuple[TensorVariable, TensorVariable | None, TensorVariable]:
    """Normalise the density q of each coordinate given the others, by a sum over `states` or else by quadrature.

    Returns log q at the data; ∫q^(1+power), or None if `power` is 0; and a term to add to the score, which is zero
    unless the quadrature has failed. The first two have the shape of the data.
    """
    # A quadrature evaluates the density once more for each round that places its nodes.
    copies = CONDITIONAL_NODES * (1 + LOCATING_ROUNDS) if states is None else len(states)
    density.require_room(copies, "Normalising its conditionals", _USE_A_LOCAL_RULE)
    if states is not None:
        zero = pt.constant(0.0, dtype="float64")
        nodes = pt.constant(_on_new_first_axis(states, density.value.ndim))
        grid = Grid.of(density.conditionals, nodes, log_weight=zero)
        penalty = zero
    else:
        grid = quadrature(density.conditionals, density.support, density.value, CONDITIONAL_NODES)
        is_accurate = pt.abs(grid.log_integral() - grid.log_integral(step=2)) < SETTLED
        if density.support.kind != "circular":
            is_accurate &= grid.tails_vanish(power=1) & grid.tails_vanish(power=1 + power)
        penalty = infinite_unless(
            is_accurate,
            f"A conditional of '{density.name}' has no finite integral, or one that quadrature cannot find. "
            "Check support=, or use a local rule.",
        )
    log_mass = grid.log_integral()
    integral = pt.exp(grid.log_integral(1 + power) - (1 + power) * log_mass) if power else None
    return density.conditional(density.value) - log_mass, integral, penalty


def power_integral(rv: TensorVariable, density: SymbolicDensity, rule: Tsallis) -> TensorVariable:
    """∫q^(1+α) for the PyMC distribution `rv` and the rule's power α, or the same sum if `rv` is discrete.

    A closed form is used if there is one. Otherwise the distribution must be univariate.
    """
    support = density.support
    value = density.value
    title = type(rule).__name__
    if family(rv) in CLOSED_FORMS:
        inputs = (pt.cast(p, "float64") for p in (np.array(rule.power), *parameters(rv)))
        return CLOSED_FORMS[family(rv)](*inputs)
    if density.event_axes:  # Each observation has several coordinates.
        if isinstance(support, Surface):  # On the simplex or the sphere, the other coordinates fix each one.
            remedy = 'rule="hyvarinen"'
        else:
            remedy = f"pms.rules.Conditional({spelling(rule)}), which takes them one at a time"
        raise ScoreError(
            f"The {title} score of '{density.name}' needs an integral over all its coordinates at once. Use {remedy}."
        )

    def log_density(nodes: TensorVariable) -> TensorVariable:
        return log_density_of(rv, nodes.astype(value.dtype))

    # The first guess at the centre is PyMC's typical value of the distribution, or failing that, comes from the data.
    try:
        start = pt.atleast_Nd(support_point(rv), n=value.ndim)
        start = pt.where(pt.isfinite(start), start, value.mean())
    except NotImplementedError:
        start = value
    if support.discrete:
        nodes, count = _summation_window(density, start, rule)
        grid = Grid.of(log_density, pt.shape_padright(nodes, value.ndim), log_weight=pt.constant(0.0))
    else:
        grid = quadrature(log_density, support, start, POWER_NODES)
        count = POWER_NODES
    varies_by_observation = not all(grid.usable.type.broadcastable[1:])
    if varies_by_observation:
        task = f"The {title} score, with parameters that vary between them,"
        density.require_room(COPIES_PER_NODE * count, task, _USE_A_LOCAL_RULE)
    tolerance = SUM_TOLERANCE if support.discrete else INTEGRAL_TOLERANCE
    is_accurate = pt.abs(grid.log_integral()) < tolerance
    # The tails are tested only if the density is not known to have a kink, a jump or a moving bound.
    if support.kind == "continuous" and support.obstacle is None:
        is_accurate &= grid.tails_vanish(1 + rule.power)
    message = f"The {title} score of '{density.name}' is infinite, or its density is too wide or spiked to sum."
    return pt.exp(grid.log_integral(1 + rule.power)) + infinite_unless(is_accurate, f"{message} Use another rule.")


def _summation_window(density: SymbolicDensity, start: TensorVariable, rule: Tsallis) -> tuple[TensorVariable, int]:
    """The integers to sum over, as a graph, and about how many they are.

    A small fixed support is taken whole. Otherwise the range reaches well beyond both the data and `start`, the
    distribution's typical value, so that it should hold all but a trace of the probability.
    """
    lower = float(np.min(density.support.lower))
    upper = float(np.max(density.support.upper))
    has_fixed_bounds = not density.support.sources  # The `sources` are the bounds that pm.set_data can move.
    if upper - lower < MOST_LISTED and has_fixed_bounds:
        return pt.constant(np.arange(lower, upper + 1)), int(upper - lower + 1)
    # The largest count is needed both as a number, for the present data, and as a graph that follows pm.set_data.
    largest = 0 if density.data is None else np.abs(density.data).max()
    largest_in_graph = pt.abs(density.value).max()
    if density.data is not None and rule.expects_outliers:
        # A robust fit ignores a wild count, so the range follows the bulk of the data.
        largest = min(largest, BULK_FACTOR * np.quantile(np.abs(density.data), BULK_QUANTILE) + BULK_MARGIN)
        largest_in_graph = pt.minimum(largest_in_graph, largest)
    # The cap keeps a sampler's wild proposal from asking for all the memory there is.
    centre = pt.minimum(disconnected_grad(pt.abs(start).max()), CAP_FACTOR * largest + CAP_MARGIN)
    end = WINDOW_MARGIN + WINDOW_FACTOR * pt.maximum(largest_in_graph, centre)
    first = -end if np.isinf(lower) else pt.constant(lower)
    return pt.arange(first.astype("int64"), end.astype("int64")), int(WINDOW_MARGIN + WINDOW_FACTOR * largest)


def _on_new_first_axis(nodes: np.ndarray, ndim: int) -> np.ndarray:
    """A vector of nodes with `ndim` further axes of length 1, so that it broadcasts against the data."""
    return nodes.reshape((-1,) + (1,) * ndim)


def _or_minus_infinity(x: TensorVariable) -> TensorVariable:
    return pt.where(pt.isfinite(x), x, -np.inf)
