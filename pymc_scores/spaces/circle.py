"""The sample space of angles in radians, on which y and y + 2π are the same value."""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_scores.spaces.base import Space
from pymc_scores.spaces.scales import Unbounded

ROUNDING = 1e-6  # Angles may span this much more than one turn.
NUDGE = 1e-3  # The size, in radians, of a slight change to an angle.


class Circle(Space):
    """Angles within any one turn, such as −π to π or 0 to 2π. The space has no bounds."""

    kind = "circular"

    @property
    def scale(self) -> Unbounded:
        """The map from one turn, (−π, π), onto the real line. It serves to integrate and check a density."""
        return Unbounded(-np.pi, np.pi)

    def canonical(self, y: TensorVariable) -> TensorVariable:
        """The same angles between −π and π, where PyMC's circular densities live."""
        where = pt.where if isinstance(y, TensorVariable) else np.where
        # An angle that is already in range is left exactly as it is, π included.
        turns = where(abs(y) > np.pi, (y + np.pi) // (2 * np.pi), 0)
        return y - turns * (2 * np.pi)

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        """Whether each angle lies within one turn of the smallest. This catches angles given in degrees.

        `ends`, which says whether the bounds of a space count as inside it, has no effect on a circle.
        """
        return y <= y.min() + 2 * np.pi + ROUNDING

    def nudged(self, y: np.ndarray) -> np.ndarray:
        """Angles that differ slightly from y, for testing what a density depends on."""
        return self.canonical(y + NUDGE)

    def __str__(self) -> str:
        return "one turn of the circle, in radians"


CIRCLE = Circle()
