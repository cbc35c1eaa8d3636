"""Sample spaces whose coordinates, along the last axis, are tied by one constraint.

A density on such a surface is continued off it along rays from the origin, so that its coordinates can vary one at
a time. On the space's scale the continuation is flat along each ray, and so its ordinary Hyvärinen score is that of
the surface, whatever the formula gave off it.
"""

from abc import abstractmethod
from typing import ClassVar

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.spaces.base import Space

ROUNDING = 0.005  # of one value that is given to two decimals
EXACT = 1e-6  # single precision is this close


class Surface(Space):
    """The rows whose `radius` is one."""

    radii: ClassVar[str]  # what the radii are called

    @abstractmethod
    def radius[T: (np.ndarray, TensorVariable)](self, y: T) -> T:
        """Of each row, with the last axis kept."""

    @abstractmethod
    def information(self, squared_slopes: np.ndarray) -> np.ndarray:
        """From E[u²] of each coordinate, the information by which its term can be divided and stay proper."""

    @abstractmethod
    def _remedy(self, y: np.ndarray) -> str:
        """For data that are far from the surface."""

    def canonical(self, y: TensorVariable) -> TensorVariable:
        return y / self.radius(y)

    def continued(self, log_density: TensorVariable, y: TensorVariable) -> TensorVariable:
        """The continuation, from the log density at ``canonical(y)``. A row is never more than one observation."""
        return log_density.sum(axis=-1) if log_density.ndim == y.ndim else log_density

    def nudged(self, y: np.ndarray) -> np.ndarray:
        steps = np.random.default_rng(0).uniform(-1e-3, 1e-3, y.shape)
        return self.canonical(y + steps * np.where(y == 0, 1, y))

    def require_members(self, name: str, y: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Refuse data that rounding alone cannot have moved off the surface. `rows` are the user's numbers."""
        if y.ndim == 0 or y.shape[-1] < 2:
            raise ScoreError(
                f"'{name}' lives on {self}, so each observation needs two or more coordinates along the last axis, "
                f"and the data have shape {y.shape}. Give one row for each observation."
            )
        radii = self.radius(np.atleast_2d(y))
        slack = min(ROUNDING * self.radius(np.ones(y.shape[-1])).item(), 0.05) + EXACT
        far = np.abs(radii - 1) > slack
        if far.any():
            raise ScoreError(
                f"'{name}' lives on {self}, but {far.sum()} of its rows do not have a {self.radii} of 1: that of row "
                f"{first_row(far, rows)} is {radii[far][0]:.4g}. {self._remedy(y)}"
            )

    def rounding_notes(self, name: str, y: np.ndarray) -> list[str]:
        miss = np.abs(self.radius(y) - 1).max()
        text = (
            f"The rows of '{name}' miss a {self.radii} of 1 by up to {miss:.2g}. Each was divided by its {self.radii}."
        )
        return [text] if miss > EXACT else []


def first_row(marked: np.ndarray, rows: np.ndarray | None) -> int:
    first = np.argwhere(np.atleast_2d(marked))[0][0]
    return int(first if rows is None else rows[first])
