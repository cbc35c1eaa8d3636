"""The information E[u²] of each one-step predictive, by quadrature. It gives the weights of ``weights="auto"``.

The nodes are found from the particles and the earlier rows alone, so that no weight depends on its own outcome.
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

PROFILED_PARTICLES = 8  # one particle in this many, and at least 48, stand for the posterior
SCOUTS = 6  # particles that are enough to find where the predictive is
MAX_ZOOMS = 30
MOST_MASS = 0.5  # the share that puts a peak into one cell


@dataclass(frozen=True, eq=False)
class Information:
    """For one variable. Like the integrands, it holds no graph, and is sent to workers."""

    index: int
    z: np.ndarray  # the data on the scale scored
    space: Space
    root: bool  # whether the root rule's weights apply
    elementwise: bool  # whether each value has a density of its own
    to_value: ArrayFunction | None  # from rows and their z to the model's variable v and log|dv/dz|

    @classmethod
    def of(cls, outcome: Outcome, response: Transform | None) -> Self:
        o = outcome.observed
        to_value = None
        if outcome.transform is not None or response is not None:
            z = pt.tensor(shape=o.data.shape, dtype="float64")
            rows = pt.lvector()
            v = z if outcome.transform is None else outcome.transform.backward(z)
            v = v if response is None else response.forward(v)
            some = pt.tensor(shape=(None, *o.data.shape[1:]), dtype="float64")
            v = Slicer(rows, len(o.data), {z: some}).take(simplified(v))
            to_value = compile_function([rows, some], [v, pt.log(pt.abs(pt.grad(v.sum(), some)))])
        return cls(
            outcome.index, outcome.z, outcome.support, isinstance(outcome.rule, Root), o.is_elementwise, to_value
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
        """Write the information of the rows of `steps` into `out`. `weights` has a column for each step."""
        schedule = order.schedule
        seen = self.z[schedule.rows[self.index][: schedule.bounds[self.index][order.start]]]  # where to look first
        origin = (np.median(seen, axis=0), float(seen.std()) or 1.0) if len(seen) else (0.0, 1.0)
        for tile in likelihood.tiles(schedule, steps.start, steps.stop):
            own = tile.own[self.index]
            rows = tile.rows[self.index]
            if own.start == own.stop:
                continue
            log_weights = np.zeros((len(theta), len(rows)))
            log_weights[:, own] = np.log(weights[:, tile.steps[self.index] - steps.start])
            centre, width = (np.broadcast_to(part, self.z[rows].shape) for part in origin)
            scouts = np.linspace(0, len(theta) - 1, SCOUTS).astype(int)
            for chosen in (scouts, slice(None)):
                for _ in range(MAX_ZOOMS):
                    grid = self._grid(centre, width, rows)
                    log_q = self._log_predictive(likelihood, theta[chosen], log_weights[chosen], tile, grid)
                    before = (centre, width)
                    (centre, width) = self._bulk(grid, log_q)
                    slack = 3 if chosen is scouts else 4
                    is_near = (np.abs(centre - before[0]) < slack * before[1]) & (
                        np.abs(np.log(width / before[1])) < np.log(slack)
                    )
                    if (is_near | np.isnan(width))[own].all():
                        break
                    centre = np.where(is_near, before[0], centre)
                    width = np.where(is_near, before[1], width)
            out[rows[own]] = np.where(is_near, self._information(grid, log_q, rows), np.nan)[own]

    def _grid(self, centre: np.ndarray, width: np.ndarray, rows: np.ndarray) -> np.ndarray:
        offsets = sinh_nodes(0.0, width, 3.4, 37)[0]
        if self.space.discrete:
            return np.round(centre + offsets).clip(
                np.asarray(self.space.lower)[rows], np.asarray(self.space.upper)[rows]
            )
        return centre + (offsets.clip(-np.pi, np.pi) if isinstance(self.space, Circle) else offsets)

    def _log_predictive(
        self, likelihood: Likelihood, theta: np.ndarray, log_weights: np.ndarray, tile: Tile, grid: np.ndarray
    ) -> np.ndarray:
        """Up to a constant. A row's other coordinates stay in the middle of their grids."""
        values = self.space.canonical(grid)
        log_slope = np.zeros(())
        if self.to_value is not None:
            parts = self.to_value(np.tile(tile.rows[self.index], len(grid)), grid.reshape(-1, *grid.shape[2:]))
            values, log_slope = (np.broadcast_to(part, parts[0].shape).reshape(grid.shape) for part in parts)

        def mixture(values: np.ndarray) -> np.ndarray:
            total = np.array(-np.inf)
            size = max(1, min(8 * tile.batch_size, 2**17 // grid.size))
            for batch in (slice(i, i + size) for i in range(0, len(theta), size)):
                logp = likelihood.profile(self.index, theta[batch], tile.arguments(), values)
                logp = logp if self.elementwise else logp.reshape(*logp.shape[:3], -1).sum(axis=3)
                logp = np.fmax((logp.T + log_weights[batch].T[:, None]).T, -1e300)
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
        """The length that each node stands for."""
        edges = np.concatenate(
            [grid[:1] - self.space.discrete / 2, (grid[1:] + grid[:-1]) / 2, grid[-1:] + self.space.discrete / 2]
        )
        return np.diff(edges, axis=0)

    def _bulk(self, grid: np.ndarray, log_q: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The predictive's centre and width, as far as this grid resolves them."""
        cells = self._cells(grid)
        mass = np.exp(np.fmax(log_q, -1e300) - np.fmax.reduce(log_q)) * cells
        mass /= mass.sum(axis=0)
        centre = (mass * grid).sum(axis=0)
        width = np.maximum(1.25 * (mass * np.abs(grid - centre)).sum(axis=0), (mass * cells).sum(axis=0))
        # A peak at the end of the grid may lie far beyond it.
        at_end = (mass[0] > MOST_MASS) & (grid[0] < grid[1]) | (mass[-1] > MOST_MASS) & (grid[-2] < grid[-1])
        width = np.where(at_end, np.ptp(grid, axis=0) / 2, width)
        return centre, np.maximum(width, self.space.discrete)

    def _information(self, grid: np.ndarray, log_q: np.ndarray, rows: np.ndarray) -> np.ndarray:
        gaps = np.diff(grid, axis=0)
        log_q = np.fmax(log_q - np.fmax.reduce(log_q), -600)
        inverse = np.where(gaps > 0, 1 / gaps, 0)
        roots = np.exp(log_q / 2)
        if not self.space.discrete:
            mass = roots[1:] * roots[:-1] * gaps
            return (mass * (np.diff(log_q, axis=0) * inverse) ** 2).sum(axis=0) / mass.sum(axis=0)
        # On counts, 4Σw(√q(y + 1) − √q(y))² takes the place of 4∫(∂√q)².
        lower = np.asarray(self.space.lower)[rows]
        upper = np.asarray(self.space.upper)[rows]
        weights = root_weight((grid[1:] + grid[:-1] - 1) / 2 - lower, upper - lower) if self.root else 1
        return (
            4
            * (weights * np.diff(roots, axis=0) ** 2 * inverse).sum(axis=0)
            / (roots**2 * self._cells(grid)).sum(axis=0)
        )


class PredictiveInformation(Observer):
    """Keeps the ``information`` of the predictive of each value of the outcomes."""

    is_predictive = True  # a weight must not depend on its own outcome

    def __init__(self, outcomes: list[Outcome], responses: dict[str, Transform | None], particles: int) -> None:
        self.count = max(48, particles // PROFILED_PARTICLES)
        self.parts = [
            PastInformation(o.index, o.z, o.support)
            if isinstance(o.support, Surface)
            else Information.of(o, responses[o.observed.name])
            for o in outcomes
        ]

    def watch(self, chain: Chain, order: Order, first: State, rng: np.random.Generator) -> Watcher:
        chain["information"] = {own.index: np.full(own.z.shape, np.nan) for own in self.parts}
        offset = rng.uniform()

        def see(block: Before | After) -> None:
            likelihood = posterior_of(block.state).likelihood
            for steps, theta, weights in () if isinstance(block, After) else picked(block, order, self.count, offset):
                for own in self.parts:
                    own.fill(chain["information"][own.index], likelihood, order, theta, weights, steps)

        return see
