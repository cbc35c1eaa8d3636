"""The unit sphere: the sample space of directions, given as unit vectors x of d ≥ 2 coordinates.

A density on it is one with respect to surface area. With the gradient g and the Hessian H of the log density, and the
projection P = I − xx′ onto the tangent plane, its Hyvärinen score is 2[tr(PH) − (d − 1)x′g] + ‖Pg‖². See Mardia, Kent
and Laha (2016), Score matching estimators for directional distributions, arXiv:1604.08470.

That formula needs no code of its own. The base class evaluates the density at y/‖y‖ for any vector y, and the ordinary
Hyvärinen score of that function of y is the same thing.
"""

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_scores.spaces.scales import Unbounded
from pymc_scores.spaces.surface import Surface


class Sphere(Surface):
    """Rows, along the last axis, whose Euclidean length is one."""

    kind = "sphere"
    radii = "length"  # Messages use this word for a row's radius.

    @property
    def scale(self) -> Unbounded:
        """The identity, since the coordinates of a direction are scored as they are."""
        return Unbounded()

    def radius(self, y: TensorVariable) -> TensorVariable:
        return (y * y).sum(axis=-1, keepdims=True) ** 0.5

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        """Whether each coordinate is finite. The base class checks the lengths, in `require_members`.

        `ends`, which says whether the bounds of a space count as inside it, has no effect, since a sphere has no edge.
        """
        return np.isfinite(y)

    def information(self, squared_slopes: np.ndarray) -> np.ndarray:
        """The divisor of a whole row's score under ``weights="auto"``, from the mean square of each entry of Pg.

        It is their sum divided by the d − 1 degrees of freedom. That vanishes near the uniform density, where a score
        changes d − 1 times as fast as a deviance does, so the divisor is never less than d − 1.
        """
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
