"""The Fisher information of each one-step predictive density, which gives the weights of ``weights="auto"``.

If q is the predictive density of a value z and u = ∂ log q/∂z, the information is E[u²] under q. For a Normal q it is
1/σ². Dividing a Hyvärinen score by it frees the score of the data's units.

q is a mixture over the particles that stand for the posterior, and the mean is taken by quadrature. The grid begins
where the first rows lie, and is moved and rescaled until it fits q. It never looks at the value being predicted, since
a weight that depended on that value would make the score improper.

The rows arrive in steps. They are evaluated in tiles: a `Tile` holds the rows of a range of steps, along with any
earlier rows that their density needs. A grid has the shape (nodes, rows of the tile, *values in a row).
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from pymc_scores.backend.compiled import ArrayFunction, compile_function
from pymc_scores.backend.graphs import simplified
from pymc_scores.graph.likelihood import Likelihood, Tile
from pymc_scores.graph.slicing import Slicer
from pymc_scores.predictive.chains.posterior import Order, posterior_of
from pymc_scores.predictive.observers.base import Chain, Observer, Watcher, picked
from pymc_scores.predictive.observers.past_information import PastInformation
from pymc_scores.predictive.read.outcomes import Outcome
from pymc_scores.rules import Root
from pymc_scores.rules.counts import root_weight
from pymc_scores.smc.ibis import After, Before
from pymc_scores.smc.rejuvenation import State
from pymc_scores.spaces.base import Space
from pymc_scores.spaces.circle import Circle
from pymc_scores.spaces.scales import sinh_nodes
from pymc_scores.spaces.surface import Surface

THINNING = 8  # one particle in this many stands for the posterior, since each is evaluated on a whole grid
FEWEST_PARTICLES = 48  # but no fewer than these do
COSTLY_PARTICLES = 16  # or this many, if each value takes an integral over an effect, which smooths the predictive too
SCOUTS = 6  # this many particles place the grid roughly, before the others are evaluated
MAX_ZOOMS = 30  # the most times that a grid is moved; one that still does not fit gives NaN
# A grid fits if q's centre is within this many widths of its own, and if their widths differ by less than this factor.
SCOUT_SLACK = 3
FINAL_SLACK = 4  # This is looser, so that a grid that the scouts accepted seldom moves again.

NODES = 37  # the length of a grid's first axis
REACH = 3.4  # the nodes extend sinh(3.4), or about 15, widths to each side of the centre
SD_PER_DEVIATION = 1.25  # a Normal's standard deviation is about this multiple of its mean absolute deviation
MOST_MASS = 0.5  # if an end node holds more than this share of the mass, the peak may lie beyond the grid
LOG_OF_ZERO = -1e300  # stands in for a log density of −∞ or NaN, so that differences stay defined
LEAST_LOG_RATIO = -600  # log q is cut off this far below its peak, so that q does not underflow to zero
BATCH_VALUES = 2**17  # the most particles × grid points in one evaluation, which is 1 MB an array
TILE_BATCHES = 8  # one evaluation also takes at most this many of a tile's usual batches of particles


@dataclass(frozen=True, eq=False)
class Information:
    """Computes the information of one variable's predictives. It holds no PyTensor graph, so it can be pickled."""

    index: int  # the variable's place among the model's observed variables
    z: np.ndarray  # the data on the scale scored, such as their logarithms
    space: Space
    root: bool  # whether counts are scored by the root rule, which gives each pair of neighbouring counts a weight
    elementwise: bool  # whether each value has a density of its own
    # If the model observes v and not z: the function from row numbers and their z to v and log|dv/dz|.
    to_value: ArrayFunction | None

    @classmethod
    def of(cls, outcome: Outcome, response: Transform | None) -> Self:
        """For a scored variable. `response` is the function of the data that the model observes, if there is one."""
        o = outcome.observed
        to_value = None
        if outcome.transform is not None or response is not None:
            z = pt.tensor(shape=o.data.shape, dtype="float64")
            v = z if outcome.transform is None else outcome.transform.backward(z)
            v = v if response is None else response.forward(v)
            # The transform may have bounds for each row, so its graph is cut down to any choice of rows.
            rows = pt.lvector()
            z_of_rows = pt.tensor(shape=(None, *o.data.shape[1:]), dtype="float64")
            v = Slicer(rows, len(o.data), {z: z_of_rows}).take(simplified(v))
            to_value = compile_function([rows, z_of_rows], [v, pt.log(pt.abs(pt.grad(v.sum(), z_of_rows)))])
        return cls(
            index=outcome.index,
            z=outcome.z,
            space=outcome.support,
            root=isinstance(outcome.rule, Root),
            elementwise=o.is_elementwise,
            to_value=to_value,
        )

    def fill(
        self,
        out: np.ndarray,
        likelihood: Likelihood,
        order: Order,
        theta: np.ndarray,
        weights: np.ndarray,
        steps: range,
    ) -> None:
        """Write the information of the rows of `steps` into `out`, which has the shape of the data.

        `theta` holds the particles, and `weights`, with shape (particles, steps), gives the posterior before each step.
        `likelihood` is the compiled model, and `order` has the schedule that says at which step each row arrives.
        """
        schedule = order.schedule
        first_centre, first_width = self._first_guess(order)
        scouts = np.linspace(0, len(theta) - 1, SCOUTS).astype(int)
        for tile in likelihood.tiles(schedule, steps.start, steps.stop):
            own = tile.own[self.index]  # This leaves out the rows that the tile holds only as history.
            rows = tile.rows[self.index]
            if own.start == own.stop:
                continue
            log_weights = np.zeros((len(theta), len(rows)))
            log_weights[:, own] = np.log(weights[:, tile.steps[self.index] - steps.start])
            centre = np.broadcast_to(first_centre, self.z[rows].shape)
            width = np.broadcast_to(first_width, self.z[rows].shape)
            # The grid is fitted with the few scouts first, and then with all the particles.
            for chosen, slack in ((scouts, SCOUT_SLACK), (slice(None), FINAL_SLACK)):
                for _ in range(MAX_ZOOMS):
                    grid = self._grid(centre, width, rows)
                    log_q = self._log_predictive(likelihood, theta[chosen], log_weights[chosen], tile, grid)
                    q_centre, q_width = self._bulk(grid, log_q)
                    is_centred = np.abs(q_centre - centre) < slack * width
                    is_as_wide = np.abs(np.log(q_width / width)) < np.log(slack)
                    fits = is_centred & is_as_wide
                    if (fits | np.isnan(q_width))[own].all():
                        centre = q_centre
                        width = q_width
                        break
                    centre = np.where(fits, centre, q_centre)
                    width = np.where(fits, width, q_width)
            information = np.maximum(self._information(grid, log_q, rows), self._least_information(rows))
            out[rows[own]] = np.where(fits, information, np.nan)[own]

    def _first_guess(self, order: Order) -> tuple[np.ndarray | float, float]:
        """A centre and a width for the first grid, from the rows of the start, which are never scored."""
        schedule = order.schedule
        # The schedule's `rows` are in their order of arrival, and its `bounds` count those that come before each step.
        n_rows = schedule.bounds[self.index][order.start]
        if n_rows == 0:
            return 0.0, 1.0
        seen = self.z[schedule.rows[self.index][:n_rows]]
        return np.median(seen, axis=0), float(seen.std()) or 1.0

    def _grid(self, centre: np.ndarray, width: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Nodes that are dense at the centre and thin out. For counts they are whole numbers, and may repeat."""
        offsets, _ = sinh_nodes(0.0, width, REACH, NODES)
        if self.space.discrete:
            lower = np.asarray(self.space.lower)[rows]
            upper = np.asarray(self.space.upper)[rows]
            grid = np.round(centre + offsets).clip(lower, upper)
            # The lowest count may have far more mass than the next, as under a hurdle, and must then stand only for
            # itself. So where it has nodes to spare, the last of them moves up by one. Two stay, for `_bulk` to see.
            is_last_of_lowest = (grid[2:-1] == lower) & (grid[3:] > lower)
            grid[2:-1] = np.where(is_last_of_lowest, lower + 1, grid[2:-1])
            return grid
        if isinstance(self.space, Circle):
            offsets = offsets.clip(-np.pi, np.pi)
        return centre + offsets

    def _log_predictive(
        self, likelihood: Likelihood, theta: np.ndarray, log_weights: np.ndarray, tile: Tile, grid: np.ndarray
    ) -> np.ndarray:
        """log q on the grid, up to a constant for each value.

        If a row has several values with one joint density, each is varied with the others at their grids' middle nodes.
        """
        values = self.space.canonical(grid)
        log_slope = np.zeros(())
        if self.to_value is not None:
            # `to_value` takes a plain list of rows, so the axes of nodes and of rows are merged, and then parted again.
            parts = self.to_value(np.tile(tile.rows[self.index], len(grid)), grid.reshape(-1, *grid.shape[2:]))
            values, log_slope = (np.broadcast_to(part, parts[0].shape).reshape(grid.shape) for part in parts)

        def mixture(values: np.ndarray) -> np.ndarray:
            """The log of the weighted sum, over the particles, of their densities at these values."""
            total = np.array(-np.inf)
            batch_size = max(1, min(TILE_BATCHES * tile.batch_size, BATCH_VALUES // grid.size))
            for first in range(0, len(theta), batch_size):
                batch = slice(first, first + batch_size)
                # These are the log densities with the values in place of the data, as (particles, nodes, rows, …).
                logp = likelihood.profile(self.index, theta[batch], tile.arguments(), values)
                if not self.elementwise:
                    logp = logp.reshape(*logp.shape[:3], -1).sum(axis=3)
                # The transposes line weights of shape (particles, rows) up with (particles, nodes, rows, …).
                logp = np.fmax((logp.T + log_weights[batch].T[:, None]).T, LOG_OF_ZERO)
                largest = logp.max(axis=0)
                total = np.logaddexp(total, largest + np.log(np.exp(logp - largest).sum(axis=0)))
            return total

        if self.elementwise:
            return mixture(values) + log_slope
        log_q = np.empty(grid.shape)
        for place in np.ndindex(grid.shape[2:]):
            moved = np.repeat(values[[len(grid) // 2]], len(grid), axis=0)
            moved[..., *place] = values[..., *place]
            log_q[..., *place] = mixture(moved)
        return log_q + log_slope

    def _cells(self, grid: np.ndarray) -> np.ndarray:
        """The length, or the number of counts, that each node stands for."""
        overhang = 0.5 if self.space.discrete else 0.0
        midpoints = (grid[1:] + grid[:-1]) / 2
        return np.diff(np.concatenate([grid[:1] - overhang, midpoints, grid[-1:] + overhang]), axis=0)

    def _bulk(self, grid: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictive's centre and width, as far as this grid resolves them."""
        cells = self._cells(grid)
        mass = np.exp(np.fmax(log_q, LOG_OF_ZERO) - np.fmax.reduce(log_q)) * cells
        mass /= mass.sum(axis=0)
        centre = (mass * grid).sum(axis=0)
        mean_deviation = (mass * np.abs(grid - centre)).sum(axis=0)
        # The grid cannot show a width that is less than that of the cells in which the mass lies.
        width = np.maximum(SD_PER_DEVIATION * mean_deviation, (mass * cells).sum(axis=0))
        # A peak at an end of the grid may lie far beyond it, unless repeated nodes show that the support ends there.
        at_low_end = (mass[0] > MOST_MASS) & (grid[0] < grid[1])
        at_high_end = (mass[-1] > MOST_MASS) & (grid[-2] < grid[-1])
        width = np.where(at_low_end | at_high_end, np.ptp(grid, axis=0) / 2, width)
        least_width = 1 if self.space.discrete else 0
        return centre, np.maximum(width, least_width)

    def _information(self, grid: np.ndarray, log_q: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """E[u²] for each value, from the differences of log q between neighbouring nodes."""
        gaps = np.diff(grid, axis=0)
        inverse_gaps = np.where(gaps > 0, 1 / gaps, 0)
        log_q = np.fmax(log_q - np.fmax.reduce(log_q), LEAST_LOG_RATIO)
        root_q = np.exp(log_q / 2)
        if not self.space.discrete:
            mass = root_q[1:] * root_q[:-1] * gaps
            u = np.diff(log_q, axis=0) * inverse_gaps
            return (mass * u**2).sum(axis=0) / mass.sum(axis=0)
        # E[u²] equals 4∫(∂√q)². On counts, 4Σw(√q(y + 1) − √q(y))² takes its place, with the rule's weights w.
        lower = np.asarray(self.space.lower)[rows]
        upper = np.asarray(self.space.upper)[rows]
        # The gap between two nodes takes the weight of the pair of counts (y, y + 1) at its middle.
        weights = root_weight((grid[1:] + grid[:-1] - 1) / 2 - lower, upper - lower) if self.root else 1
        squared_differences = (weights * np.diff(root_q, axis=0) ** 2 * inverse_gaps).sum(axis=0)
        total_mass = (root_q**2 * self._cells(grid)).sum(axis=0)
        return 4 * squared_differences / total_mass

    def _least_information(self, rows: np.ndarray) -> np.ndarray | float:
        """The floor under the information, for a space on which the predictive can be uniform.

        A uniform density has no information, so its weight would be infinite. Yet between densities that are nearly
        uniform, a gap in score is a fixed multiple of the gap in deviance. That multiple is the right divisor there.
        For the smoothest departure from uniformity it is 1 on a circle. On the counts 0 … n it is 2/n under the root
        rule, and 4 sin²(π/(2n + 2)) under the forward difference. Both are zero if the counts have no upper bound.
        """
        if isinstance(self.space, Circle):
            return 1.0
        if not self.space.discrete:
            return 0.0
        n = np.asarray(self.space.upper)[rows] - np.asarray(self.space.lower)[rows]
        if self.root:
            return 2 / np.maximum(n, 1)
        return 4 * np.sin(np.pi / (2 * n + 2)) ** 2


class PredictiveInformation(Observer):
    """Records the ``information`` of each scored value's predictive while the particle sampler runs through the data.

    Values on a simplex or a sphere are out of reach of quadrature, and take theirs from the earlier rows instead.
    """

    is_predictive = True  # A weight must not depend on the value that it weights.

    def __init__(self, outcomes: list[Outcome], responses: dict[str, Transform | None], particles: int) -> None:
        """`responses` has the `response` of `Information.of` by name, and `particles` is the sampler's number."""
        self.count = max(FEWEST_PARTICLES, particles // THINNING)
        self.parts = [
            PastInformation(o.index, o.z, o.support)
            if isinstance(o.support, Surface)
            else Information.of(o, responses[o.observed.name])
            for o in outcomes
        ]

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        chain["information"] = {own.index: np.full(own.z.shape, np.nan) for own in self.parts}
        offset = rng.uniform()  # `picked` thins the particles by systematic resampling, which needs this one number.

        def see(block: Before | After) -> None:
            if isinstance(block, After):  # A predictive density comes from the posterior before its step.
                return
            likelihood = posterior_of(block.state).likelihood
            count = COSTLY_PARTICLES if likelihood.has_costly_rows else self.count
            for steps, theta, weights in picked(block, order, count, offset):
                for own in self.parts:
                    own.fill(chain["information"][own.index], likelihood, order, theta, weights, steps)

        return see
