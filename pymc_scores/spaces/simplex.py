"""The simplex: the sample space of rows of D positive shares that sum to one.

A density q on it is that of all the shares but the last, as the density of ``pm.Dirichlet`` is. It is scored on the
centred log ratios, log x − mean(log x), so that the order of the shares does not matter. Those have the density
q(x)·∏x, up to a constant.

Derivatives are easier to take in coordinates that can vary one at a time. So the density is *continued* to all positive
rows y, through x = y/Σy, in such a way that the density of log y is q(x)·∏x. Adding a constant to log y does not change
this, so scoring log y gives the score of the centred log ratios.
"""

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.spaces.scales import Unbounded
from pymc_scores.spaces.surface import Surface, first_row


class Simplex(Surface):
    """Rows of positive shares, along the last axis, that sum to one."""

    kind = "simplex"
    radii = "sum"  # This is the word for `radius` in messages.

    @property
    def scale(self) -> Unbounded:
        """The log of each share. It is named for the log ratios, whose score it gives."""
        scale = Unbounded(lower=0.0)
        scale.name = "log-ratio"
        return scale

    def radius(self, y: TensorVariable) -> TensorVariable:
        """The sum of each row, which is 1 on the simplex."""
        return y.sum(axis=-1, keepdims=True)

    def continued(self, log_density: TensorVariable, y: TensorVariable) -> TensorVariable:
        """The log density continued to any positive y, given `log_density`, its value at x = y/Σy.

        It is log q(x) − D log Σy. Multiplying that density by ∏y, the Jacobian of the log scale, gives q(x)·∏x.
        """
        log_density = super().continued(log_density, y)  # This adds up a row's terms, if there is one for each share.
        n_shares = y.type.shape[-1] or y.shape[-1]
        # One observation may hold several rows of shares.
        axes_of_rows = tuple(range(log_density.ndim, y.ndim - 1))
        return log_density - n_shares * pt.log(y.sum(axis=-1)).sum(axis=axes_of_rows)

    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        """Whether each share is positive. `require_members` checks the sums.

        `ends`, which says whether the bounds of a space count as inside it, has no effect, since 0 has no log ratio.
        """
        return y > 0

    def information(self, squared_slopes: np.ndarray) -> np.ndarray:
        """The divisor of each coordinate's score under ``weights="auto"``.

        `squared_slopes` is the mean square of the log density's derivative in each log share. It is multiplied by
        D/(D − 1), since D shares have D − 1 degrees of freedom.
        """
        return squared_slopes / (1 - 1 / squared_slopes.shape[-1])

    def require_members(self, name: str, y: np.ndarray, rows: np.ndarray | None = None) -> None:
        """Refuse data with a share that is not positive, or with a row that does not sum to one.

        If y holds only some rows of the user's data, `rows` gives their original row numbers for the message.
        """
        empty = y <= 0
        if y.ndim > 0 and empty.any():
            raise ScoreError(
                f"'{name}' has {empty.sum()} shares that are zero or negative; the first is {y[empty][0]:g}, in row "
                f"{first_row(empty, rows)}. A log ratio needs every share to be positive. Merge rare parts, or drop "
                "those rows. If the shares come from counts, model the counts with pm.DirichletMultinomial."
            )
        super().require_members(name, y, rows)

    def _remedy(self, y: np.ndarray) -> str:
        """The advice in the error for rows whose sums are far from one."""
        if np.allclose(self.radius(y), 100, rtol=0.05):
            return "They look like percentages: divide them by 100."
        return "Put the parts along the last axis, all of them, and pass y / y.sum(axis=-1, keepdims=True)."

    def __str__(self) -> str:
        return "the simplex"


SIMPLEX = Simplex(lower=0.0)
