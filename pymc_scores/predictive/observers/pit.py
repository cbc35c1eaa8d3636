"""Each row's probability integral transform, P(Y ≤ y | the earlier rows), by quadrature of its predictive density.

Under a model that fits, these transforms are uniform, so they serve to check the fit. The predictive density is a
mixture over the particles that stand for the posterior. Its mass below y, at y and above y are found separately, so no
cdf is needed, and a total near 1 shows that the nodes of the quadrature have found all of the mass. An *atom* is a
value of otherwise continuous data that has a probability, such as a censoring bound.

A chain is one run of the particle sampler through the rows, in one of several orders. The rows arrive in steps, and are
evaluated in tiles: a `Tile` holds the rows of a range of steps, along with any earlier rows that their density needs.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from pymc_scores.graph.families import censoring_bounds, family
from pymc_scores.graph.likelihood import Likelihood, Tile
from pymc_scores.predictive.chains.posterior import Order, posterior_of
from pymc_scores.predictive.observers.base import Chain, Observer, Watcher, picked
from pymc_scores.predictive.read.outcomes import Outcome
from pymc_scores.smc.ibis import After, Before
from pymc_scores.smc.rejuvenation import State
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.interval import Interval
from pymc_scores.spaces.scales import on_scale, sinh_nodes

# The chains of the first order share PARTICLES between them, until they have seen about twice as many steps as they
# began with. The number then falls in inverse proportion to the steps seen, down to FEWEST, since the posterior narrows
# and the predictive depends less on the particles.
PARTICLES = 512
COSTLY_PARTICLES = 160  # This replaces PARTICLES if each value of the density takes an integral over a group's effect.
FEWEST = 48
FEWEST_IN_A_CHAIN = 16  # A chain of the first order never gets fewer than this.
# Each chain of a later order gets the first order's total divided by this. Only the first order is shown, and the
# errors of the others average out in the test of fit.
FEWER_IN_OTHER_ORDERS = 10
BATCH_VALUES = 2**17  # the most particles × nodes in one evaluation, which is 1 MB an array

# The nodes.
NODES = 44  # on each side of y
# For continuous data the log of a node's distance from y, in widths, is LOG_CENTRE + LOG_SPREAD·sinh(t) for |t| up to
# LOG_REACH. So the nodes are densest at about a third of a width, and run from e⁻¹³ to e¹¹ widths. The *width* is at
# first the standard deviation of the data, on a scale that maps their support onto the real line.
LOG_CENTRE = -1.0
LOG_SPREAD = 1.2
LOG_REACH = 3.0
MAX_TRIES = 3  # Up to this many widths are tried, until the masses add up to 1.
# Where counts have no bound, the nodes reach COUNT_REACH × (|y| + the data's sd + COUNT_MARGIN) away from y. The margin
# keeps that distance long where the counts are small.
COUNT_REACH = 20
COUNT_MARGIN = 5

# The accuracy.
SLACK = 0.05  # the most by which the total mass may miss 1; dividing by the total removes most of such an error
WANTED_SLACK = SLACK / 5  # a total that is this near to 1 ends the search for a width
FAR_OUT = 1e-3  # a tail with less mass than this is known well enough, even if the nodes missed the other side
SEEN_TAIL = FAR_OUT**2  # the nodes have seen the upper tail of a count if they find more mass than this there
TINY = 1e-300  # the least divisor

type Density = Callable[[np.ndarray], np.ndarray]  # each row's predictive density, at values with shape (nodes, rows)


@dataclass(frozen=True, eq=False)
class Sides:
    """Computes the predictive mass below, at and above each value of one variable."""

    index: int  # the variable's place among the model's observed variables
    y: np.ndarray
    space: Space
    atoms: np.ndarray  # (2, rows): whether the lower and the upper end of a continuous support has a probability

    @classmethod
    def of(cls, outcome: Outcome, space: Space) -> "Sides":
        """For a scored variable with this support. A hurdle gives an atom at zero, and censoring one at each bound."""
        observed = outcome.observed
        ends = np.array([space.lower, space.upper], float)
        atoms = np.zeros(ends.shape, bool)
        if space.discrete:
            return cls(outcome.index, observed.data, space, atoms)
        if observed.dist is not None and family(observed.dist) == "_Hurdle":
            ends[0] = 0
            atoms[0] = True
        censoring = None if observed.dist is None else censoring_bounds(observed.dist)
        if censoring:
            given_bounds, uncensored = censoring
            bounds = np.array([observed.like_data(bound) for bound in given_bounds])
            uncensored_ends = [observed.like_data(uncensored.lower), observed.like_data(uncensored.upper)]
            # A bound censors something only if it lies inside the support of the uncensored distribution.
            atoms = np.array([bounds[0] > uncensored_ends[0], bounds[1] < uncensored_ends[1]])
            ends = np.where(atoms, bounds, uncensored_ends)
        return cls(outcome.index, observed.data, Interval(*ends), atoms)

    def masses(self, likelihood: Likelihood, theta: np.ndarray, weights: np.ndarray, tile: Tile) -> np.ndarray:
        """The masses below, at and above y for the rows of a tile, with shape (3, rows).

        `weights` has the shape (particles, rows). A column adds up to 1, or is zero for a row that is not wanted.
        """

        def density(values: np.ndarray) -> np.ndarray:
            total = np.zeros(values.shape)
            batch_size = max(1, BATCH_VALUES // values.size)
            for first in range(0, len(theta), batch_size):
                batch = slice(first, first + batch_size)
                logp = likelihood.profile(self.index, theta[batch], tile.arguments(), values)
                total += np.einsum("pgr,pr->gr", np.nan_to_num(np.exp(logp), posinf=0), weights[batch])
            return total

        rows = tile.rows[self.index]
        ends = np.array([self.space.lower, self.space.upper], float)[:, rows]
        if self.space.discrete:
            return self._discrete_masses(density, rows, ends)
        return self._continuous_masses(density, rows, ends, is_wanted=weights.any(axis=0))

    def _discrete_masses(self, density: Density, rows: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The three masses of counts, by sums. `ends` holds the bounds of the support, with shape (2, rows)."""
        y = self.y[rows]
        lower, upper = ends
        nodes_below, cells_below = _counts_beyond(y, lower, sign=-1, spread=self.y.std())
        nodes_above, cells_above = _counts_beyond(y, upper, sign=1, spread=self.y.std())
        below = (density(nodes_below) * cells_below).sum(axis=0)
        above = (density(nodes_above) * cells_above).sum(axis=0)
        (at,) = density(y[None])
        # An early predictive can reach far past the highest node. Any missing mass is put into that upper tail, if the
        # nodes have seen some mass there, or if those below y are too close together to have missed a peak. The test of
        # closeness is that no node stands for more than √y counts, the standard deviation of a Poisson with the mean y.
        has_seen_upper_tail = above > SEEN_TAIL
        is_fine_below = cells_below.max(axis=0) ** 2 <= np.maximum(y, 1)
        is_open_above = np.isinf(upper) & np.isfinite(lower)
        takes_the_rest = is_open_above & (has_seen_upper_tail | is_fine_below) & (below + at < 1 - FAR_OUT)
        return np.array([below, at, np.where(takes_the_rest, 1 - below - at, above)])

    def _continuous_masses(
        self, density: Density, rows: np.ndarray, ends: np.ndarray, is_wanted: np.ndarray
    ) -> np.ndarray:
        """The three masses of continuous data, by quadrature on a scale z that maps the support onto the real line."""
        y = self.y[rows]
        space = Interval(*ends)
        atoms = self.atoms[:, rows]
        atom_masses = np.zeros(atoms.shape)
        if atoms.any():
            atom_masses = np.where(atoms, density(np.where(atoms, ends, y)), 0)

        z = on_scale(self.y, self.space.scale)
        centre = np.nan_to_num(z[rows], posinf=0, neginf=0)  # A value at an end is infinite on this scale.
        width = np.full(len(y), z[np.isfinite(z)].std() or 1.0)
        log_distances, spacing = sinh_nodes(np.full(len(y), LOG_CENTRE), LOG_SPREAD, LOG_REACH, NODES)
        for _ in range(MAX_TRIES):
            distances = width * np.exp(log_distances)
            # The nodes have the shape (2, NODES, rows), with those below y first.
            nodes, dy_dz, _ = space.scale.inverse(centre + np.array([-distances, distances]))
            inside = space.contains(nodes, ends=False)
            heights = density(np.where(inside, nodes, y).reshape(-1, len(y))).reshape(nodes.shape)
            mass = np.where(inside, heights * dy_dz * distances * spacing, 0)
            total = mass.sum(axis=(0, 1))
            is_complete = np.abs(total + atom_masses.sum(axis=0) - 1) < WANTED_SLACK
            if is_complete[is_wanted].all():
                break
            # The next try puts the densest nodes at the typical distance of the mass that this one found.
            mean_log_distance = (mass * np.log(distances)).sum(axis=(0, 1)) / total
            width = np.where(total > 0, np.exp(mean_log_distance - LOG_CENTRE), width)

        # If y is itself the atom at one end, all the continuous mass lies on the other side of it.
        is_at_atom = atoms & (y == ends)
        on_other_side = np.where(is_at_atom[::-1], total, 0)  # Reversed, (lower, upper) lines up with (below, above).
        continuous = np.where(is_at_atom.any(axis=0), on_other_side, mass.sum(axis=1))
        below, above = continuous + np.where(is_at_atom, 0, atom_masses)
        at = np.where(is_at_atom, atom_masses, 0).sum(axis=0)
        return np.array([below, at, above])


def _counts_beyond(y: np.ndarray, end: np.ndarray, sign: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Nodes for a sum over the counts between y and one `end` of the support, and how many counts each stands for.

    `sign` is −1 for the counts below y and 1 for those above. The nodes are spaced along a logistic curve, so they take
    every count near y and near the end, and skip some in between. Both results have the shape (nodes, rows).
    """
    span_if_unbounded = np.round(COUNT_REACH * (np.abs(y) + spread + COUNT_MARGIN))
    span = np.where(np.isfinite(end), np.abs(end - y), span_if_unbounded)
    logits = np.linspace(-1, 1, 2 * NODES)[:, None] * np.log(2 * span + 1)
    distances = np.round(0.5 + span * expit(logits))
    # A count covers the half unit to each side of it, and a node stands for the counts up to halfway to the next one.
    midpoints = (distances[1:] + distances[:-1]) / 2
    edges = np.vstack([np.full(len(y), 0.5), midpoints, span + 0.5]).clip(0.5, span + 0.5)
    return y + sign * np.minimum(distances, span), np.diff(edges, axis=0)


@dataclass(frozen=True, eq=False)
class Transforms(Observer):
    """Records each variable's three masses as ``sides``, with shape (3, rows). Rows that are not predicted get NaN."""

    parts: list[Sides]  # one for each scored variable
    chains: int  # the number of chains in each order, whose masses will be averaged

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        chain["sides"] = [np.full((3, len(part.y)), np.nan) for part in self.parts]
        # The particles are thinned by systematic resampling, which needs one random offset. It comes from a stream of
        # its own, so that no score depends on whether the fit is checked.
        offset = rng.spawn(1)[0].uniform()

        def see(block: Before | After) -> None:
            if isinstance(block, After):  # A predictive density comes from the posterior before its step.
                return
            likelihood = posterior_of(block.state).likelihood
            most = COSTLY_PARTICLES if likelihood.has_costly_rows else PARTICLES
            count = self._particles_at(block.start, order, most)
            for steps, theta, weights in picked(block, order, count, offset):
                normalised = weights / weights.sum(axis=0)
                for tile in likelihood.tiles(order.schedule, steps.start, steps.stop):
                    for part, out in zip(self.parts, chain["sides"]):
                        rows = tile.rows[part.index]
                        wanted = tile.own[part.index]  # This leaves out the rows that the tile holds only as history.
                        # Each wanted row takes the particles' weights from just before its own step.
                        shares = np.zeros((len(theta), len(rows)))
                        shares[:, wanted] = normalised[:, tile.steps[part.index] - steps.start]
                        if shares.any():
                            out[:, rows[wanted]] = part.masses(likelihood, theta, shares, tile)[:, wanted]

        return see

    def _particles_at(self, step: int, order: Order, most: int) -> int:
        """How many particles one chain uses for the predictives at this step."""
        in_all = np.clip(most * 2 * (order.start + 1) / (step + 1), FEWEST, most)
        if order.is_first:
            return int(max(in_all / self.chains, FEWEST_IN_A_CHAIN))
        return int(in_all / FEWER_IN_OTHER_ORDERS)


def transforms(sides: np.ndarray, uniform: np.ndarray) -> np.ndarray | None:
    """The transform of each row, from its three masses in `sides`. It is None if the nodes missed too much mass.

    The mass at y itself is split at random, by one `uniform` number for each row, so that counts too give a uniform
    transform.
    """
    below = sides[0] + uniform * sides[1]
    above = sides[2] + (1 - uniform) * sides[1]
    is_whole = np.abs(below + above - 1) < SLACK
    is_far_out = np.minimum(below, above) < FAR_OUT
    if not (is_whole | is_far_out | np.isnan(below)).all():
        return None
    # Where mass is missing, the row lies far out in one tail, and that tail's mass alone gives the transform.
    from_smaller_tail = np.where(below < above, below, 1 - above)
    return np.where(is_whole, below / np.maximum(below + above, TINY), from_smaller_tail)
