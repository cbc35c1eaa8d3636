"""Key local rules for continuous data."""

import zlib
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.rules.base import DerivativeRule

ROUNDING = 1e-9  # of a curvature that is zero


class Hyvarinen(DerivativeRule):
    """The Hyvärinen score, 2u′ + u², with u = ∂ log q/∂y. Also written ``rule="hyvarinen"``.

    Examples
    --------
    >>> Hyvarinen().score(y=0.0, u=3.0, du=-1.0)
    7.0
    """

    name = "hyvarinen"
    has_information = True

    def score(self, y: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        return 2 * du + u**2


class LogCosh(DerivativeRule):
    """The key local rule of G = −log cosh u: u tanh u − log cosh u + u′ sech² u. Also ``rule="logcosh"``.

    It is bounded in u, so an outlier has less say than under the Hyvärinen score. It is not invariant
    to the units of y: standardise the data first.

    Examples
    --------
    >>> float(LogCosh().score(y=0.0, u=0.0, du=-1.0).eval())
    -1.0
    """

    name = "logcosh"
    _unit = 1.0

    def _in_units_of(self, unit: float) -> "LogCosh":
        self._unit = unit
        return self

    def score(self, y: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        u = u * np.float64(self._unit)
        du = du * np.float64(self._unit**2)
        near_zero = pt.log1p(2 * pt.sinh(pt.clip(u, -2, 2) / 2) ** 2)  # data in large units have a tiny u
        log_cosh = pt.where(pt.abs(u) < 1, near_zero, pt.softplus(2 * u) - u - np.log(2))
        return u * pt.tanh(u) - log_cosh + du * (1 - pt.tanh(u) ** 2)


class KeyLocal(DerivativeRule):
    """The key local rule G − u·G_u − G_yu − G_uu·u′ of a function G(y, u) that is concave in u.

    Parameters
    ----------
    G : callable
        Maps PyTensor variables ``(y, u)`` elementwise to G. ``-u**2`` gives the Hyvärinen score.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> robust = KeyLocal(lambda y, u: -pt.sqrt(1 + u**2))
    """

    def __init__(self, G: Callable[[TensorVariable, TensorVariable], TensorVariable]) -> None:
        self.G = G

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        # Two lambdas share a name, so tell rules apart by their values.
        y = pt.constant([0.3, 0.7, 1.9])
        u = pt.constant([-1.1, 0.4, 2.3])
        values = pt.as_tensor(self.G(y, u)).eval(mode="FAST_COMPILE")
        return f"keylocal-{zlib.crc32(np.float32(values).tobytes()):08x}"

    @property
    def is_periodic(self) -> bool:
        """Whether G takes the same values at y = −π and y = π, as it must on the circle."""
        u = pt.constant([-1.1, 0.4, 2.3])
        ends = (self._partials(pt.constant(end), u)[0].eval(mode="FAST_COMPILE") for end in (-np.pi, np.pi))
        return bool(np.allclose(next(ends), next(ends)))

    def score(self, y: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        self._require_concave()
        G, G_u, G_yu, G_uu = self._partials(y, u)
        return G - u * G_u - G_yu - G_uu * du

    def _partials(self, y: TensorVariable, u: TensorVariable) -> list[TensorVariable]:
        y, u = (pt.cast(v, "float64") for v in pt.broadcast_arrays(y, u))
        free_y, free_u = y.type(), u.type()  # u is a function of y, and these are partial derivatives
        G = pt.as_tensor(self.G(free_y, free_u))
        G_u = pt.grad(G.sum(), free_u, disconnected_inputs="ignore")
        G_yu, G_uu = pt.grad(G_u.sum(), [free_y, free_u], disconnected_inputs="ignore")
        return graph_replace([G, G_u, G_yu, G_uu], {free_y: y, free_u: u}, strict=False)

    def _require_concave(self) -> None:
        y, u = np.meshgrid([0.1, 0.5, 0.9, 3.0], np.sinh(np.linspace(-4.1, 4, 28)))
        curvature = self._partials(pt.constant(y), pt.constant(u))[3].eval(mode="FAST_COMPILE")
        if (curvature > ROUNDING).any() or not (curvature < 0).any():
            raise ScoreError(
                "KeyLocal needs a G(y, u) that is smooth and concave in u, and this one is not, so the rule "
                "would not be proper. Check its sign: the Hyvärinen score is G = -u**2."
            )
