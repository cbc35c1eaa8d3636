"""The scale on which a continuous response is scored."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable
from scipy.special import expit

from pymc_scores.backend.compiled import evaluate
from pymc_scores.errors import ScoreError

type Bound = float | np.ndarray
type ScaleLike = str | Transform | Callable | None


class Unbounded(Transform):
    """Maps (lower, upper) onto the real line: the log of the distance to one bound, or a logit for two."""

    def __init__(self, lower: Bound = -np.inf, upper: Bound = np.inf) -> None:
        self.below = np.isfinite(lower)
        self.above = np.isfinite(upper)
        self.name = "logit" if (self.below & self.above).any() else "log"
        self.lower, self.upper = np.where(self.below, lower, 0.0), np.where(self.above, upper, 1.0)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        def rise() -> TensorVariable:
            return pt.log(value - self.lower)

        def fall() -> TensorVariable:
            return pt.log(self.upper - value)

        return self._by_case(lambda: rise() - fall(), rise, lambda: -fall(), lambda: value)

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self._by_case(
            lambda: self.lower + (self.upper - self.lower) * pt.sigmoid(value),
            lambda: self.lower + pt.exp(value),
            lambda: self.upper - pt.exp(-value),
            lambda: value,
        )

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self._by_case(
            lambda: np.log(np.abs(self.upper - self.lower)) - pt.softplus(value) - pt.softplus(-value),
            lambda: value,
            lambda: -value,
            lambda: pt.zeros_like(value),
        )

    def inverse(self, z: np.ndarray) -> np.ndarray:
        """`backward` on an array, stacked on its first two derivatives."""
        with np.errstate(over="ignore", invalid="ignore"):
            rise = np.exp(z)
            fall = np.exp(-z)
            s = expit(z)
            width = self.upper - self.lower
            slope = width * s * expit(-z)
            cases = [
                [self.lower + width * s, slope, slope * (1 - 2 * s)],
                [self.lower + rise, rise, rise],
                [self.upper - fall, fall, -fall],
            ]
        return np.select([self.below & self.above, self.below, self.above], cases, np.array([z, z**0, 0 * z]))

    def _by_case(self, *formulas: Callable[[], TensorVariable]) -> TensorVariable:
        """Pick, for each element, the formula for two bounds, a lower, an upper, or none."""
        below = self.below
        above = self.above
        cases = [below & above, below & ~above, ~below & above, ~below & ~above]
        (_, result), *others = [(case, formula()) for case, formula in zip(cases, formulas) if case.any()]
        for case, value in others:
            result = pt.where(case, value, result)
        return result


class SquareRoot(Transform):
    name = "sqrt"

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return pt.sqrt(value)

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return value**2


_BY_NAME = {"log": Unbounded(0.0), "logit": Unbounded(0.0, 1.0), "sqrt": SquareRoot()}


def named_transform(transform: ScaleLike, argument: str) -> Transform | None:
    """Read ``transform=`` or ``response=``. None is the identity."""
    if transform is None or isinstance(transform, Transform):
        return transform
    if isinstance(transform, str) and transform in _BY_NAME:
        return _BY_NAME[transform]
    raise ScoreError(f"{argument}={transform!r} is unknown. Use None, one of {list(_BY_NAME)} or a PyMC transform.")


def on_scale(values: ArrayLike, transform: Transform | None, *, backward: bool = False) -> np.ndarray:
    """A transform, or its inverse, applied to an array."""
    values = np.array(values, float)
    if transform is None:
        return values
    return np.array(evaluate([(transform.backward if backward else transform.forward)(pt.constant(values))])[0])


def derivatives(y: TensorVariable, z: TensorVariable) -> list[TensorVariable]:
    """The first three derivatives of an elementwise function y of z."""
    graphs = [y]
    for _ in range(3):
        graphs.append(pt.grad(graphs[-1].sum(), z, disconnected_inputs="ignore"))
    return graphs[1:]


def change_scale(u: TensorVariable, du: TensorVariable, dy: Sequence[TensorVariable]) -> list[TensorVariable]:
    """From the derivatives of log q in y to those of log q(y(z)) + log |y′(z)| in z, given the `derivatives` of y."""
    bend = dy[1] / dy[0]
    return [u * dy[0] + bend, du * dy[0] ** 2 + u * dy[1] + dy[2] / dy[0] - bend**2]


def sinh_nodes(centre: Any, width: Any, reach: float, count: int) -> tuple[Any, Any]:
    """The nodes and weights of the trapezoid rule after the substitution z = centre + width·sinh(t), |t| ≤ reach.

    They are dense near the centre and thin out exponentially. They run along a new first axis, of arrays or graphs.
    """
    t = np.linspace(-reach, reach, count).reshape(-1, *(1,) * max(getattr(v, "ndim", 0) for v in (centre, width)))
    return centre + width * np.sinh(t), width * np.cosh(t) * (2 * reach / (count - 1))
