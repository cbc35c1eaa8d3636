"""The Hyvärinen score with a weight that vanishes at the edge of the sample space.

The Hyvärinen score of a density q is 2u′ + u², where u = ∂ log q/∂y and u′ (`du` in the code) is its derivative. The
proof that the true density has the least expected score integrates by parts, and fails if the support has an edge at
which a boundary term is left. A weight w(y) that is zero at the edge removes that term.
"""

import copy
import zlib
from collections.abc import Callable

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.rules.base import DerivativeRule


class Weighted(DerivativeRule):
    """The weighted Hyvärinen score, w(2u′ + u²) + 2w′u, summed over the coordinates, on the data's own scale.

    It serves data that reach a bound, and data that are truncated to a known region, whose probability is then
    never needed. The weight must be continuous, not negative at the data, and zero wherever the support ends.

    Parameters
    ----------
    w : callable
        Maps the data, as a PyTensor variable, to a weight for each value, or to one for each observation by
        reducing its coordinates. It may not depend on a parameter.

    References
    ----------
    Yu, Drton and Shojaie (2019). Generalized score matching for non-negative data. Journal of Machine Learning
    Research 20.

    Examples
    --------
    >>> import pymc as pm, pymc_scores as pms
    >>> pms.score(pm.Exponential.dist(2), [0.0, 3.0], rule=Weighted(lambda y: y)).eval(mode="FAST_COMPILE")
    array([-4.,  8.])
    >>> in_the_unit_disc = Weighted(lambda y: 1 - (y**2).sum(axis=-1))
    """

    name = "weighted"
    reaches_ends = True  # The rule stays on the data's own scale, and so can score a value that lies at a bound.

    def __init__(self, w: Callable[[TensorVariable], TensorVariable]) -> None:
        if not callable(w):
            raise ScoreError(f"Weighted needs a function of the data, such as lambda y: y, and got {w!r}.")
        self.w = w

    def score(self, y: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        w, dw = self._weights(pt.as_tensor(y))
        return self._from_weights(w, dw, u, du)

    @staticmethod
    def _from_weights(w: TensorVariable, dw: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        """The score, from the weight w and its derivative `dw` at the data."""
        return w * (2 * du + u**2) + 2 * dw * u

    def _weight(self, y: TensorVariable) -> TensorVariable:
        """The weight at y. Axes of length 1 are appended, so that one weight for each row broadcasts against y."""
        w = pt.cast(pt.as_tensor(self.w(y)), "float64")
        return pt.shape_padright(w, y.ndim - w.ndim)

    def _weights(self, y: TensorVariable) -> list[TensorVariable]:
        """The weight at y, and its derivative with respect to each value of y."""
        # y may be a constant or any graph, so the derivative is taken in a new input, which y then replaces.
        free = y.type()
        w = self._weight(free)
        return graph_replace([w, pt.grad(w.sum(), free, disconnected_inputs="ignore")], {free: y}, strict=False)

    def _named_by(self, weights: np.ndarray) -> "Weighted":
        """A copy whose name holds a checksum of the `weights` at the data.

        Results are compared only if their rules have the same name, and the name of a lambda does not identify it.
        """
        other = copy.copy(self)
        # Adding 0.0 turns −0.0 into 0.0, which has other bytes.
        checksum = zlib.crc32(np.float32(weights + 0.0).tobytes())
        # In a subclass, `name` may be a read-only property that lists these attributes, so it is not assigned directly.
        vars(other)["name"] = f"weighted-{checksum:08x}"
        return other
