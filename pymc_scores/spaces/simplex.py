"""Shares of a whole. A density is one of all the shares but the last, as that of ``pm.Dirichlet`` is."""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.spaces.scales import Unbounded
from pymc_scores.spaces.surface import Surface, first_row


class Simplex(Surface):
    """Scored on centred log ratios, on which the density of D shares x is q(x)·∏x."""

    kind = "simplex"
    radii = "sum"

    @property
    def scale(self) -> Unbounded:
        scale = Unbounded(0.0)
        scale.name = "log-ratio"  # the continuation ignores what centring would remove
        return scale

    def radius(self, y: TensorVariable) -> TensorVariable:
        return y.sum(axis=-1, keepdims=True)

    def continued(self, log_density: TensorVariable, y: TensorVariable) -> TensorVariable:
        """Less D log Σy, so that the Jacobian of log y leaves q(x)·∏x."""
        log_density = super().continued(log_density, y)
        parts = y.type.shape[-1] or y.shape[-1]
        return log_density - parts * pt.log(y.sum(axis=-1)).sum(axis=tuple(range(log_density.ndim, y.ndim - 1)))

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        return y > 0

    def information(self, squared_slopes: np.ndarray) -> np.ndarray:
        return squared_slopes / (1 - 1 / squared_slopes.shape[-1])

    def require_members(self, name: str, y: np.ndarray, rows: np.ndarray | None = None) -> None:
        if y.ndim and (empty := y <= 0).any():
            raise ScoreError(
                f"'{name}' has {empty.sum()} shares that are zero or negative; the first is {y[empty][0]:g}, in row "
                f"{first_row(empty, rows)}. A log ratio needs every share to be positive. Merge rare parts, or drop "
                "those rows. If the shares come from counts, model the counts with pm.DirichletMultinomial."
            )
        super().require_members(name, y, rows)

    def _remedy(self, y: np.ndarray) -> str:
        if np.allclose(self.radius(y), 100, rtol=0.05):
            return "They look like percentages: divide them by 100."
        return "Put the parts along the last axis, all of them, and pass y / y.sum(axis=-1, keepdims=True)."

    def __str__(self) -> str:
        return "the simplex"


SIMPLEX = Simplex(0.0)
