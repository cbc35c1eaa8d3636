"""Scoring rules for continuous data that do not need the density's normalising constant.

They read a density q only through u = ∂ log q/∂y and u′ = ∂² log q/∂y² at the observed y. Multiplying q by a constant
changes neither. In the code, u′ is `du`.

Every function G(y, u) that is concave in u gives such a rule, and the rule is proper: the true density has the least
expected score. Parry, Dawid and Lauritzen (2012), Proper local scoring rules, call these the *key local* rules.
`KeyLocal` takes any G, and `Hyvarinen` and `LogCosh` are two cases written out.
"""

import zlib
from collections.abc import Callable
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.rules.base import DerivativeRule

ROUNDING = 1e-9  # A second derivative of G that is positive, but smaller than this, is taken for zero.
# Arbitrary values at which a user's G is evaluated, to name it and to see whether it is periodic.
_SOME_Y = [0.3, 0.7, 1.9]
_SOME_U = [-1.1, 0.4, 2.3]
# The concavity of G is checked at every pair of these values. Those of u run from about −30 to 27, densest near zero.
_CHECKED_Y = [0.1, 0.5, 0.9, 3.0]
_CHECKED_U = np.sinh(np.linspace(-4.1, 4, 28))


class Hyvarinen(DerivativeRule):
    """The Hyvärinen score, 2u′ + u², with u = ∂ log q/∂y. Also written ``rule="hyvarinen"``.

    Examples
    --------
    >>> Hyvarinen().score(y=0.0, u=3.0, du=-1.0)
    7.0
    """

    name = "hyvarinen"
    has_information = True  # The true density's expected score is −E[u²], so weights="auto" can divide by E[u²].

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
        """Make this instance score y/`unit` in place of y, and return it.

        A comparison that standardises the response calls this with the response's standard deviation.
        """
        self._unit = unit
        return self

    def score(self, y: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        # These are the derivatives with respect to y/unit.
        u = u * np.float64(self._unit)
        du = du * np.float64(self._unit**2)
        # log cosh u has two forms. The first keeps its precision for a tiny u, which widely spread data have, and is
        # clipped so that it stays finite where it is not used. The second does not overflow for a large u.
        near_zero = pt.log1p(2 * pt.sinh(pt.clip(u, -2, 2) / 2) ** 2)
        far_from_zero = pt.softplus(2 * u) - u - np.log(2)
        log_cosh = pt.where(pt.abs(u) < 1, near_zero, far_from_zero)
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
        # All lambdas have the same name, so the label is a checksum of a few values of G.
        y = pt.constant(_SOME_Y)
        u = pt.constant(_SOME_U)
        values = pt.as_tensor(self.G(y, u)).eval(mode="FAST_COMPILE")
        return f"keylocal-{zlib.crc32(np.float32(values).tobytes()):08x}"

    @property
    def is_periodic(self) -> bool:
        """Whether G takes the same values at y = −π and y = π, as it must on the circle."""
        u = pt.constant(_SOME_U)
        at_minus_pi, *_ = self._partials(pt.constant(-np.pi), u)
        at_pi, *_ = self._partials(pt.constant(np.pi), u)
        return bool(np.allclose(at_minus_pi.eval(mode="FAST_COMPILE"), at_pi.eval(mode="FAST_COMPILE")))

    def score(self, y: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        self._require_concave()
        G, G_u, G_yu, G_uu = self._partials(y, u)
        return G - u * G_u - G_yu - G_uu * du

    def _partials(self, y: TensorVariable, u: TensorVariable) -> list[TensorVariable]:
        """G and its partial derivatives G_u, G_yu and G_uu, at (y, u)."""
        y, u = (pt.cast(v, "float64") for v in pt.broadcast_arrays(y, u))
        # The graph of u depends on y. Partial derivatives must ignore that, so they are taken in new variables.
        free_y = y.type()
        free_u = u.type()
        G = pt.as_tensor(self.G(free_y, free_u))
        G_u = pt.grad(G.sum(), free_u, disconnected_inputs="ignore")
        G_yu, G_uu = pt.grad(G_u.sum(), [free_y, free_u], disconnected_inputs="ignore")
        return graph_replace([G, G_u, G_yu, G_uu], {free_y: y, free_u: u}, strict=False)

    def _require_concave(self) -> None:
        """Refuse a G whose second derivative in u, on a grid of values, is ever positive or never negative."""
        y, u = np.meshgrid(_CHECKED_Y, _CHECKED_U)
        *_, G_uu = self._partials(pt.constant(y), pt.constant(u))
        curvature = G_uu.eval(mode="FAST_COMPILE")
        if (curvature > ROUNDING).any() or not (curvature < 0).any():
            raise ScoreError(
                "KeyLocal needs a G(y, u) that is smooth and concave in u, and this one is not, so the rule "
                "would not be proper. Check its sign: the Hyvärinen score is G = -u**2."
            )
