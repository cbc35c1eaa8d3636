"""Angles in radians."""

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_scores.spaces.base import Space
from pymc_scores.spaces.scales import Unbounded


class Circle(Space):
    kind = "circular"

    @property
    def scale(self) -> Unbounded:
        return Unbounded(-np.pi, np.pi)

    def canonical(self, y: TensorVariable) -> TensorVariable:
        """The same angles between −π and π, where PyMC's circular densities live."""
        return y - (abs(y) > np.pi) * ((y + np.pi) // (2 * np.pi)) * (2 * np.pi)

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        return y <= y.min() + 2 * np.pi + 1e-6  # any one turn will do; degrees span more

    def nudged(self, y: np.ndarray) -> np.ndarray:
        return self.canonical(y + 1e-3)

    def __str__(self) -> str:
        return "one turn of the circle, in radians"


CIRCLE = Circle()
