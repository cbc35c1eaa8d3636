"""The information of shares and directions, for ``weights="auto"``, from the rows just before each step.

No quadrature reaches over a surface of any dimension, so the weight follows the recent past and not the covariates.
"""

from dataclasses import dataclass

import numpy as np

from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.spaces.surface import Surface

WINDOW = 128  # steps


@dataclass(frozen=True, eq=False)
class PastInformation:
    """The mean square of the posterior mean slope at the earlier rows. It stands in for an `Information`."""

    index: int
    z: np.ndarray
    space: Surface

    def origin(self, schedule: Schedule, start: int) -> tuple[np.ndarray, float]:
        return np.zeros(0), 1.0

    def fill(
        self,
        out: np.ndarray,
        likelihood: Likelihood,
        schedule: Schedule,
        theta: np.ndarray,
        weights: np.ndarray,
        steps: range,
        origin: tuple[np.ndarray, float],
    ) -> None:
        """Write the information of the rows of `steps` into `out`. `weights` has a column for each step."""
        order, bounds = schedule.rows[self.index], schedule.bounds[self.index]
        for first in steps[::WINDOW]:
            begin, stop = max(first - WINDOW, 0), min(first + WINDOW, steps.stop)
            slopes = self._slopes(likelihood, schedule, theta, begin, stop)
            for step in range(first, stop):
                earlier = slopes[:, bounds[max(step - WINDOW, 0)] - bounds[begin] : bounds[step] - bounds[begin]]
                w = weights[:, step - steps.start]
                squares = np.tensordot(w[w > 0] / w.sum(), earlier[w > 0], 1) ** 2
                mean = squares.mean(axis=0) if len(squares) > 1 else np.ones(self.z.shape[1:])
                out[order[bounds[step] : bounds[step + 1]]] = self.space.information(mean)

    def _slopes(
        self, likelihood: Likelihood, schedule: Schedule, theta: np.ndarray, start: int, stop: int
    ) -> np.ndarray:
        """On the scale scored, with shape (particles, rows of these steps, …)."""
        tile = likelihood.tile(schedule, start, stop)
        y, own = tile.values[self.index], tile.own[self.index]
        parts = [
            likelihood.slopes(self.index, theta[batch], tile.arguments(), np.zeros(y.shape))[0][:, own]
            for batch in tile.batches(len(theta))
        ]
        _, slope, bend = self.space.scale.inverse(self.z[tile.rows[self.index][own]])
        return np.concatenate(parts) * slope + bend / slope
