"""The sample spaces of discrete data: counts, and categories that are labelled by integers."""

from typing import ClassVar

import numpy as np

from pymc_scores.rules.choice import DataKind
from pymc_scores.spaces.base import Space


class Integers(Space):
    """The integers from `lower` to `upper`, both included. Either bound may be infinite."""

    kind: ClassVar[DataKind] = "counts"
    discrete = True

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        """Whether each value is a whole number within the bounds. The bounds always count, so `ends` is ignored."""
        return (y >= self.lower) & (y <= self.upper) & (y == np.round(y))

    def nudged(self, y: np.ndarray) -> np.ndarray:
        """A neighbour of each value, for testing what a density depends on.

        It is the integer below, unless that is out of bounds. The smallest value in y moves up if it can, since a
        hand-written density may end there without saying so. A value with no neighbour stays.
        """
        can_fall = y > self.lower
        can_rise = y < self.upper
        falls = can_fall & ((y > y.min()) | ~can_rise)
        return np.select([falls, can_rise], [y - 1, y + 1], default=y)

    def __str__(self) -> str:
        return f"the integers in [{np.min(self.lower):g}, {np.max(self.upper):g}]"


class Categories(Integers):
    """Integers whose order means nothing."""

    kind = "categories"


COUNTS = Integers(lower=0.0)
