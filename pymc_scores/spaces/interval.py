"""The real line, and intervals of it."""

import numpy as np

from pymc_scores.spaces.base import Space
from pymc_scores.spaces.scales import on_scale

AT_AN_END = 1e300  # a value on the unbounded scale that stands for infinity


class Interval(Space):
    kind = "continuous"

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        return (y >= self.lower) & (y <= self.upper) if ends else (y > self.lower) & (y < self.upper)

    def nudged(self, y: np.ndarray) -> np.ndarray:
        z = on_scale(y, self.scale).clip(-1e300, 1e300)
        step = 1e-3 * (np.std(z[np.abs(z) < AT_AN_END]) or 1.0) * np.random.default_rng(0).uniform(0.5, 1, z.shape)
        return self.scale.inverse(z + step)[0]


REAL = Interval()
POSITIVE = Interval(0.0)
UNIT = Interval(0.0, 1.0)
