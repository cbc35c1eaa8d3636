"""The Fisher information for ``weights="auto"``, for data that are shares (on a simplex) or directions (on a sphere).

If q is the predictive density and u = ∂ log q/∂z at a value z, the information is E[u²] under q. Dividing a Hyvärinen
score by it frees the score of units. For single values that mean is taken by quadrature, which cannot cover a surface
of many dimensions. So here it is taken over the rows just before the one that is predicted. The weight thus follows
the recent past and not the row's covariates, and it never depends on the row's own value.

The predictive density is a mixture over particles. So its u and its u′ + u² at a row, the two *moments*, are the means
of each particle's own under a posterior that has seen that row. For the earlier rows, the particles' weights give such
a posterior.
"""

from dataclasses import dataclass

import numpy as np

from pymc_scores.graph.likelihood import Likelihood, Schedule
from pymc_scores.predictive.chains.posterior import Order
from pymc_scores.predictive.observers.integrands import Slopes
from pymc_scores.spaces.surface import Surface

WINDOW = 128  # the mean is over the rows of this many earlier steps, where a step is one row or one group of rows


@dataclass(frozen=True, eq=False)
class PastInformation:
    """Estimates one variable's information as the larger of the means of u² and of −u′ over the earlier rows."""

    index: int  # the variable's place among the model's observed variables
    z: np.ndarray  # the data on the scale scored, with the coordinates of a row on the last axis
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
        """Write the information of the rows of `steps` into `out`, which has the shape of the data.

        `theta` holds the particles, and `weights`, with shape (particles, steps), gives the posterior before each step.
        """
        schedule = order.schedule
        rows = schedule.rows[self.index]  # These are in the order of their arrival.
        rows_before = schedule.bounds[self.index]  # Element k is the number of rows in the first k steps.
        # The windows of neighbouring steps overlap, so the moments are computed once for a run of steps.
        for first in steps[::WINDOW]:
            begin = max(first - WINDOW, 0)
            stop = min(first + WINDOW, steps.stop)
            moments = self._moments(likelihood, schedule, theta, begin, stop)
            skipped = rows_before[begin]
            for step in range(first, stop):
                window = slice(rows_before[max(step - WINDOW, 0)] - skipped, rows_before[step] - skipped)
                squared_slopes = _mean_squared_slopes(moments[:, :, window], weights[:, step - steps.start])
                rows_of_step = rows[rows_before[step] : rows_before[step + 1]]
                # The space turns the coordinates' mean squares into a divisor that keeps the score proper.
                out[rows_of_step] = self.space.information(squared_slopes * np.ones(self.z.shape[1:]))

    def _moments(
        self, likelihood: Likelihood, schedule: Schedule, theta: np.ndarray, start: int, stop: int
    ) -> np.ndarray:
        """Each particle's own u and u′ + u² on the scale scored, with shape (particles, 2, rows of these steps, …)."""
        tile = likelihood.tile(schedule, start, stop)  # A tile holds the data of a range of steps.
        own = tile.own[self.index]  # This leaves out the rows that the tile holds only as history.
        # The coordinates of a row interact, so each is differentiated separately. A distinct `colours` label for each
        # coordinate asks for that.
        # `stretch` serves only a diagnostic of heavy tails, which is not computed here.
        slopes = Slopes(self.index, colours=np.arange(self.z.shape[-1]), stretch=None)
        by_batch = [list(slopes.evaluate(likelihood, theta[batch], tile)) for batch in tile.batches(len(theta))]
        # These are g and h + g², for the derivatives g and h of the log likelihood in the data y.
        g, second = np.concatenate(by_batch, axis=1)[:, :, own]
        # The chain rule takes them to z. That is log y or y itself, so the log Jacobian has no second derivative.
        # `dy` and `d2y` are the first two derivatives of y in z, and d2y/dy is the slope of the log Jacobian.
        _, dy, d2y = self.space.scale.inverse(self.z[tile.rows[self.index][own]])
        u = g * dy + d2y / dy
        du = (second - g**2) * dy**2 + g * d2y
        return np.stack([u, du + u**2], axis=1)


def _mean_squared_slopes(moments: np.ndarray, weights: np.ndarray) -> np.ndarray | float:
    """An estimate of E[u²] for each coordinate, from the particles' `moments` at some rows. With no rows it is 1."""
    has_weight = weights > 0
    u, du_plus_u2 = np.tensordot(weights[has_weight] / weights.sum(), moments[has_weight], axes=1)
    if len(u) == 0:
        return 1.0
    # E[u²] and E[−u′] agree under a true model. Under a false one, dividing by the larger keeps the differences between
    # scores from being inflated.
    return np.maximum((u**2).mean(axis=0), (u**2 - du_plus_u2).mean(axis=0))
