"""Directions, as unit vectors of any length. A density is one with respect to surface area."""

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_scores.spaces.scales import Unbounded
from pymc_scores.spaces.surface import Surface


class Sphere(Surface):
    """With P = I − xx′, and the gradient g and Hessian H, the score is 2[tr(PH) − (d − 1)x′g] + ‖Pg‖².

    See Mardia, Kent and Laha (2016), Score matching estimators for directional distributions, arXiv:1604.08470.
    """

    kind = "sphere"
    radii = "length"

    @property
    def scale(self) -> Unbounded:
        return Unbounded()

    def radius(self, y: TensorVariable) -> TensorVariable:
        return (y * y).sum(axis=-1, keepdims=True) ** 0.5

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        return np.isfinite(y)

    def information(self, squared_slopes: np.ndarray) -> np.ndarray:
        """One number for a whole row. Near the uniform density a score changes d − 1 times as fast as a deviance."""
        freedom = squared_slopes.shape[-1] - 1
        return np.maximum(squared_slopes.sum(axis=-1, keepdims=True) / freedom, freedom)

    def _remedy(self, y: np.ndarray) -> str:
        return (
            "Pass y / np.linalg.norm(y, axis=-1, keepdims=True). Turn a latitude a and a longitude b, in radians, "
            "into (cos a cos b, cos a sin b, sin a)."
        )

    def __str__(self) -> str:
        return "the unit sphere"


SPHERE = Sphere()
