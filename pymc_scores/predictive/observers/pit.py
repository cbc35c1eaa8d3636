"""Each row's probability integral transform, P(Y ≤ y | the earlier rows), by quadrature of its predictive density.

The two sides of y are integrated apart, so no cdf is needed. That they add up to 1 shows that the nodes found the mass.
"""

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

NODES = 44  # on each side
PARTICLES, FEWEST = 512, 48  # over all chains, at first; the predictive depends less on them as the rows arrive
FEWER_IN_OTHER_ORDERS = 10  # only the first order is shown, and the errors of the others average out in the test
SLACK = 0.05  # of the total mass. Dividing by the total removes most of such an error
FAR_OUT = 1e-3  # a tail this small is known well enough without the rest


@dataclass(frozen=True, eq=False)
class Sides:
    """For one variable: the predictive's mass below each value, at it, and above it."""

    index: int
    y: np.ndarray
    space: Space
    atoms: np.ndarray  # whether the lower and the upper end of each row's support has a probability of its own

    @classmethod
    def of(cls, outcome: Outcome, space: Space) -> "Sides":
        o = outcome.observed
        ends = np.array([space.lower, space.upper], float)
        atoms = np.zeros(ends.shape, bool)
        if not space.discrete and o.dist is not None and family(o.dist) == "_Hurdle":
            ends[0] = 0
            atoms[0] = True
        if not space.discrete and o.dist is not None and (found := censoring_bounds(o.dist)):
            bounds = np.array([o.like_data(b) for b in found[0]])
            inner = [o.like_data(b) for b in (found[1].lower, found[1].upper)]
            atoms = np.array([bounds[0] > inner[0], bounds[1] < inner[1]])
            ends = np.where(atoms, bounds, inner)
        return cls(outcome.index, o.data, space if space.discrete else Interval(*ends), atoms)

    def masses(self, likelihood: Likelihood, theta: np.ndarray, weights: np.ndarray, tile: Tile) -> np.ndarray:
        """With shape (3, rows). `weights` has a column for each row of the tile, and is zero for those not wanted."""
        rows = tile.rows[self.index]
        y = self.y[rows]
        ends = np.array([self.space.lower, self.space.upper], float)[:, rows]

        def density(values: np.ndarray) -> np.ndarray:
            total = np.zeros(values.shape)
            size = max(1, 2**17 // values.size)
            for batch in (slice(i, i + size) for i in range(0, len(theta), size)):
                logp = likelihood.profile(self.index, theta[batch], tile.arguments(), values)
                total += np.einsum("pgr,pr->gr", np.nan_to_num(np.exp(logp), posinf=0), weights[batch])
            return total

        if self.space.discrete:
            sides = [_counts_beyond(y, end, sign, self.y.std()) for end, sign in zip(ends, (-1, 1))]
            below, above = ((density(nodes) * cells).sum(axis=0) for nodes, cells in sides)
            (at,) = density(y[None])
            # An early predictive can reach far past any nodes. What they miss is in the upper tail, if they have seen
            # that tail or are as close below y as a Poisson is wide.
            is_above = (above > FAR_OUT**2) | (sides[0][1].max(axis=0) ** 2 <= np.maximum(y, 1))
            is_short = np.isinf(ends[1]) & np.isfinite(ends[0]) & is_above & (below + at < 1 - FAR_OUT)
            return np.array([below, at, np.where(is_short, 1 - below - at, above)])
        space = Interval(*ends)
        atoms = self.atoms[:, rows]
        at_ends = density(np.where(atoms, ends, y)) * atoms if atoms.any() else 0 * atoms
        is_at = atoms & (y == ends)
        z = on_scale(self.y, self.space.scale)
        width = np.full(len(y), z[np.isfinite(z)].std() or 1.0)
        logs, spacing = sinh_nodes(np.full(len(y), -1.0), 1.2, 3.0, NODES)
        for _ in range(3):  # on the scale without bounds, at distances whose logarithms thin out from `width`
            offsets = width * np.exp(logs)
            nodes, slope, _ = space.scale.inverse(
                np.nan_to_num(z[rows], posinf=0, neginf=0) + np.array([-offsets, offsets])
            )
            inside = space.contains(nodes, ends=False)
            mass = density(np.where(inside, nodes, y).reshape(-1, len(y))).reshape(nodes.shape)
            mass = np.where(inside, mass * slope * offsets * spacing, 0)
            total = mass.sum(axis=(0, 1))
            if ((np.abs(total + at_ends.sum(axis=0) - 1) < SLACK / 5) | ~weights.any(axis=0)).all():
                break
            width = np.where(total > 0, np.exp(1 + (mass * np.log(offsets)).sum(axis=(0, 1)) / total), width)
        below, above = np.where(is_at.any(axis=0), total * is_at[::-1], mass.sum(axis=1)) + at_ends * ~is_at
        return np.array([below, (at_ends * is_at).sum(axis=0), above])


def _counts_beyond(y: np.ndarray, end: np.ndarray, sign: int, spread: float) -> tuple[np.ndarray, np.ndarray]:
    """Counts on one side of y, and how many each stands for. All those near y and near the end are there."""
    span = np.where(np.isfinite(end), np.abs(end - y), np.round(20 * (np.abs(y) + spread + 5)))
    steps = np.round(0.5 + span * expit(np.linspace(-1, 1, 2 * NODES)[:, None] * np.log(2 * span + 1)))
    edges = np.vstack([np.full(len(y), 0.5), (steps[1:] + steps[:-1]) / 2, span + 0.5]).clip(0.5, span + 0.5)
    return y + sign * np.minimum(steps, span), np.diff(edges, axis=0)


@dataclass(frozen=True, eq=False)
class Transforms(Observer):
    """Keeps each variable's ``sides``. This many `chains` share the particles that it takes."""

    parts: list[Sides]
    chains: int

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        chain["sides"] = [np.full((3, len(own.y)), np.nan) for own in self.parts]
        schedule = order.schedule
        offset = rng.spawn(1)[0].uniform()  # from a stream of its own, so that no score depends on this observer

        def see(block: Before | After) -> None:
            if isinstance(block, After):
                return
            wanted = np.clip(PARTICLES * 2 * (order.start + 1) / (block.start + 1), FEWEST, PARTICLES)
            count = max(wanted / self.chains, 16) if order.is_first else wanted / FEWER_IN_OTHER_ORDERS
            likelihood = posterior_of(block.state).likelihood
            for steps, theta, weights in picked(block, order, int(count), offset):
                for tile in likelihood.tiles(schedule, steps.start, steps.stop):
                    for own, out in zip(self.parts, chain["sides"]):
                        rows = tile.rows[own.index]
                        wanted_rows = tile.own[own.index]
                        shares = np.zeros((len(theta), len(rows)))
                        shares[:, wanted_rows] = (weights / weights.sum(axis=0))[:, tile.steps[own.index] - steps.start]
                        if shares.any():
                            out[:, rows[wanted_rows]] = own.masses(likelihood, theta, shares, tile)[:, wanted_rows]

        return see


def transforms(sides: np.ndarray, uniform: np.ndarray) -> np.ndarray | None:
    """From the mean masses. A value with a probability gets a random place in it. None if the nodes lost the mass."""
    below = sides[0] + uniform * sides[1]
    above = sides[2] + (1 - uniform) * sides[1]
    is_whole = np.abs(below + above - 1) < SLACK
    if not (is_whole | (np.minimum(below, above) < FAR_OUT) | np.isnan(below)).all():
        return None
    return np.where(is_whole, below / np.maximum(below + above, 1e-300), np.where(below < above, below, 1 - above))
