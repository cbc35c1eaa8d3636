"""What the simplex and the sphere share: each row of the data, along the last axis, has a *radius* of one.

The radius of a row is its sum on the simplex, and its length on the sphere. This constraint ties the coordinates, but
the Hyvärinen score differentiates the log density in one coordinate at a time. So the density is *continued* off the
surface: any row y is divided by its radius, and the density is evaluated there. On the scale that is scored, the result
is constant along each ray from the origin. Its ordinary Hyvärinen score is therefore the score on the surface, and it
does not matter what the user's formula would give elsewhere.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.spaces.base import Space

ROUNDING = 0.005  # The largest error of a coordinate that was rounded to two decimals.
LARGEST_MISS = 0.05  # A radius that is further from 1 is refused, however many coordinates were rounded.
EXACT = 1e-6  # A radius that is this close to 1 counts as exact, which allows for single precision.
NUDGE = 1e-3  # The largest relative size of a slight change to a coordinate.


class Surface(Space):
    """The rows whose `radius` is one."""

    radii: ClassVar[str]  # The word for the radius in messages: "sum" or "length".

    @abstractmethod
    def radius[T: (np.ndarray, TensorVariable)](self, y: T) -> T:
        """The radius of each row, with a last axis of length 1."""

    @abstractmethod
    def information(self, squared_slopes: np.ndarray) -> np.ndarray:
        """The divisor of the score's terms under ``weights="auto"``, chosen so that the score stays proper.

        `squared_slopes` estimates, for each coordinate, the mean square of the derivative of the log density in it.
        """

    @abstractmethod
    def _remedy(self, y: np.ndarray) -> str:
        """The advice to give in the error for data that are far from the surface."""

    def canonical(self, y: TensorVariable) -> TensorVariable:
        """The rows moved onto the surface."""
        return y / self.radius(y)

    def continued(self, log_density: TensorVariable, y: TensorVariable) -> TensorVariable:
        """The continued log density at y, given `log_density`, its value at ``canonical(y)``.

        If that has a term for each coordinate, the terms are summed, since a row is a single observation.
        """
        return log_density.sum(axis=-1) if log_density.ndim == y.ndim else log_density

    def nudged(self, y: np.ndarray) -> np.ndarray:
        """Rows on the surface that differ slightly from y."""
        steps = np.random.default_rng(0).uniform(-NUDGE, NUDGE, y.shape)
        return self.canonical(y + steps * np.where(y == 0, 1, y))

    def require_members(self, name: str, y: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Refuse data that are further from the surface than rounding can explain.

        If y holds only some rows of the user's data, `rows` gives their original row numbers for the message.
        """
        if y.ndim == 0 or y.shape[-1] < 2:
            raise ScoreError(
                f"'{name}' lives on {self}, so each observation needs two or more coordinates along the last axis, "
                f"and the data have shape {y.shape}. Give one row for each observation."
            )
        radii = self.radius(np.atleast_2d(y))
        worst_rounding = ROUNDING * self.radius(np.ones(y.shape[-1])).item()
        slack = min(worst_rounding, LARGEST_MISS) + EXACT
        far = np.abs(radii - 1) > slack
        if far.any():
            raise ScoreError(
                f"'{name}' lives on {self}, but {far.sum()} of its rows do not have a {self.radii} of 1: that of row "
                f"{first_row(far, rows)} is {radii[far][0]:.4g}. {self._remedy(y)}"
            )

    def rounding_notes(self, name: str, y: np.ndarray) -> list[str]:
        """A note for the user if the rows were not exactly on the surface, and so had to be rescaled."""
        miss = np.abs(self.radius(y) - 1).max()
        text = (
            f"The rows of '{name}' miss a {self.radii} of 1 by up to {miss:.2g}. Each was divided by its {self.radii}."
        )
        return [text] if miss > EXACT else []


def first_row(marked: np.ndarray, rows: np.ndarray | None) -> int:
    """The number of the first row with a true entry in `marked`. `rows`, if given, holds the number of each row."""
    first = np.argwhere(np.atleast_2d(marked))[0][0]
    return int(first if rows is None else rows[first])
