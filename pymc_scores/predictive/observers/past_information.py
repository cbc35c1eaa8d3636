"""The information of shares and directions, for ``weights="auto"``, from the rows just before each step.

No quadrature reaches over a surface of any dimension, so the weight follows the recent past and not the covariates.
"""

from dataclasses import dataclass

import numpy as np

from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.chains.posterior import Order
from pymc_scores.predictive.observers.integrands import Slopes
from pymc_scores.spaces.surface import Surface

WINDOW = 128  # steps


@dataclass(frozen=True, eq=False)
class PastInformation:
    """The larger of the means of u² and of −u′ at the earlier rows. It stands in for an `Information`."""

    index: int
    z: np.ndarray
    space: Surface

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
        rows = order.schedule.rows[self.index]
        bounds = order.schedule.bounds[self.index]
        for first in steps[::WINDOW]:
            begin = max(first - WINDOW, 0)
            stop = min(first + WINDOW, steps.stop)
            moments = self._moments(likelihood, schedule, theta, begin, stop)
            for step in range(first, stop):
                earlier = moments[:, :, bounds[max(step - WINDOW, 0)] - bounds[begin] : bounds[step] - bounds[begin]]
                w = weights[:, step - steps.start]
                u, second = np.tensordot(w[w > 0] / w.sum(), earlier[w > 0], 1)
                # The two agree under a true model. Under a false one, the larger keeps differences from swelling.
                found = np.maximum((u**2).mean(axis=0), (u**2 - second).mean(axis=0)) if len(u) else 1.0
                out[rows[bounds[step] : bounds[step + 1]]] = self.space.information(found * np.ones(self.z.shape[1:]))

    def _moments(
        self, likelihood: Likelihood, schedule: Schedule, theta: np.ndarray, start: int, stop: int
    ) -> np.ndarray:
        """u and u′ + u² on the scale scored, with shape (particles, 2, rows of these steps, …)."""
        tile = likelihood.tile(schedule, start, stop)
        slopes = Slopes(self.index, np.arange(self.z.shape[-1]), None)
        own = tile.own[self.index]
        batches = (slopes.evaluate(likelihood, theta[batch], tile) for batch in tile.batches(len(theta)))
        g, second = np.concatenate([list(batch) for batch in batches], axis=1)[:, :, own]
        # The scale is the log or the identity, whose Jacobians have no curvature.
        _, slope, bend = self.space.scale.inverse(self.z[tile.rows[self.index][own]])
        u = g * slope + bend / slope
        return np.stack([u, (second - g**2) * slope**2 + g * bend + u**2], axis=1)
