"""Counts, and labels of categories."""

from typing import ClassVar

import numpy as np

from pymc_scores.rules.choice import DataKind
from pymc_scores.spaces.base import Space


class Integers(Space):
    """The bounds are members."""

    kind: ClassVar[DataKind] = "counts"
    discrete = True

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        return (y >= self.lower) & (y <= self.upper) & (y == np.round(y))

    def nudged(self, y: np.ndarray) -> np.ndarray:
        return np.where(y > y.min(), y - 1, y + 1)

    def __str__(self) -> str:
        return f"the integers in [{np.min(self.lower):g}, {np.max(self.upper):g}]"


class Categories(Integers):
    """Integers whose order means nothing."""

    kind = "categories"


COUNTS = Integers(0.0)
