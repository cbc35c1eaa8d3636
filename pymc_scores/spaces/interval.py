"""The sample spaces of ordinary continuous data: the real line, and intervals of it."""

import numpy as np

from pymc_scores.spaces.base import Space
from pymc_scores.spaces.scales import on_scale

AT_AN_END = 1e300  # A log or a logit maps a bound to infinity, which this finite number replaces.
NUDGE = 1e-3  # `nudged` moves a value by up to this many standard deviations, both measured on the real line.


class Interval(Space):
    """The real numbers between `lower` and `upper`. Either bound may be infinite."""

    kind = "continuous"

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        """Whether each value lies in the interval, which is closed if `ends` is true and open otherwise."""
        if ends:
            return (y >= self.lower) & (y <= self.upper)
        return (y > self.lower) & (y < self.upper)

    def nudged(self, y: np.ndarray) -> np.ndarray:
        """Values that differ slightly from y, for testing which observations a log density depends on.

        They are moved after `scale` has mapped the interval onto the real line, so that none can cross a bound.
        """
        z = on_scale(y, self.scale).clip(-AT_AN_END, AT_AN_END)
        spread = np.std(z[np.abs(z) < AT_AN_END]) or 1.0
        step = NUDGE * spread * np.random.default_rng(0).uniform(0.5, 1, z.shape)
        moved, _slope, _curvature = self.scale.inverse(z + step)
        return moved


REAL = Interval()
POSITIVE = Interval(0.0)
UNIT = Interval(0.0, 1.0)
