"""Changes of variable for continuous data, such as z = log y.

A score that differentiates the log density is proper only on a sample space without edges. So a bounded y is mapped to
an unbounded z, and the density of z is scored. This file holds those maps, as PyMC transforms, and the chain rule that
carries the derivatives of a log density from y to z. It also holds `sinh_nodes`, a quadrature rule for integrals over
the whole line of z.
"""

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
# A user gives a scale as transform=, on which the data are scored, or as response=, which says that a model observes a
# function of the response that other models observe. Only response= takes a plain function.
type ScaleLike = str | Transform | Callable | None
type Formula = Callable[[], TensorVariable]


class Unbounded(Transform):
    """Maps (lower, upper) onto the real line: the log of the distance to one bound, or a logit for two.

    The bounds may be arrays, so each element can have its own case. `below` and `above` say which elements have a
    finite lower and a finite upper bound. With neither, the map is the identity.
    """

    def __init__(self, lower: Bound = -np.inf, upper: Bound = np.inf) -> None:
        self.below = np.isfinite(lower)
        self.above = np.isfinite(upper)
        self.name = "logit" if (self.below & self.above).any() else "log"
        # An infinite bound gets a finite stand-in, so that the formulas of the other cases do not compute with it.
        self.lower = np.where(self.below, lower, 0.0)
        self.upper = np.where(self.above, upper, 1.0)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self._by_case(
            both=lambda: pt.log(value - self.lower) - pt.log(self.upper - value),
            lower_only=lambda: pt.log(value - self.lower),
            upper_only=lambda: -pt.log(self.upper - value),
            neither=lambda: value,
        )

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self._by_case(
            both=lambda: self.lower + (self.upper - self.lower) * pt.sigmoid(value),
            lower_only=lambda: self.lower + pt.exp(value),
            upper_only=lambda: self.upper - pt.exp(-value),
            neither=lambda: value,
        )

    def log_jac_det(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self._by_case(
            both=lambda: np.log(np.abs(self.upper - self.lower)) - pt.softplus(value) - pt.softplus(-value),
            lower_only=lambda: value,
            upper_only=lambda: -value,
            neither=lambda: pt.zeros_like(value),
        )

    def inverse(self, z: np.ndarray) -> np.ndarray:
        """The inverse map y(z) of a NumPy array, with dy/dz and d²y/dz², in an array of shape (3, *z.shape)."""
        with np.errstate(over="ignore", invalid="ignore"):
            rise = np.exp(z)
            fall = np.exp(-z)
            share = expit(z)
            width = self.upper - self.lower
            slope = width * share * expit(-z)
            both = [self.lower + width * share, slope, slope * (1 - 2 * share)]
            lower_only = [self.lower + rise, rise, rise]
            upper_only = [self.upper - fall, fall, -fall]
        neither = np.array([z, np.ones_like(z), 0 * z])
        return np.select([self.below & self.above, self.below, self.above], [both, lower_only, upper_only], neither)

    def _by_case(self, *, both: Formula, lower_only: Formula, upper_only: Formula, neither: Formula) -> TensorVariable:
        """For each element, the value of the formula that suits its finite bounds. Unused formulas are not built."""
        cases = [
            (self.below & self.above, both),
            (self.below & ~self.above, lower_only),
            (~self.below & self.above, upper_only),
            (~self.below & ~self.above, neither),
        ]
        used = [(applies, formula()) for applies, formula in cases if applies.any()]
        _, result = used[0]
        for applies, value in used[1:]:
            result = pt.where(applies, value, result)
        return result


class SquareRoot(Transform):
    """The map z = √y."""

    name = "sqrt"

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return pt.sqrt(value)

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return value**2


_BY_NAME = {"log": Unbounded(0.0), "logit": Unbounded(0.0, 1.0), "sqrt": SquareRoot()}


def named_transform(transform: ScaleLike, argument: str) -> Transform | None:
    """The transform that a name stands for. None is the identity, and `argument` is the keyword to name in an error."""
    if transform is None or isinstance(transform, Transform):
        return transform
    if isinstance(transform, str) and transform in _BY_NAME:
        return _BY_NAME[transform]
    raise ScoreError(f"{argument}={transform!r} is unknown. Use None, one of {list(_BY_NAME)} or a PyMC transform.")


def on_scale(values: ArrayLike, transform: Transform | None, *, backward: bool = False) -> np.ndarray:
    """A transform, or its inverse if `backward`, applied to an array. A transform of None is the identity."""
    values = np.array(values, float)
    if transform is None:
        return values
    function = transform.backward if backward else transform.forward
    (result,) = evaluate([function(pt.constant(values))])
    return np.array(result)


def derivatives(y: TensorVariable, z: TensorVariable) -> list[TensorVariable]:
    """The first three derivatives of an elementwise function y of z."""
    graphs = [y]
    for _ in range(3):
        graphs.append(pt.grad(graphs[-1].sum(), z, disconnected_inputs="ignore"))
    return graphs[1:]


def change_scale(u: TensorVariable, du: TensorVariable, dy: Sequence[TensorVariable]) -> list[TensorVariable]:
    """The first two derivatives of the log density of z, from those of the log density of y.

    If y has the density q, then z has the log density log q(y(z)) + log |y′(z)|. `u` and `du` are the first two
    derivatives of log q in y, and `dy` holds y′(z), y″(z) and y‴(z).
    """
    log_jacobian_slope = dy[1] / dy[0]
    first = u * dy[0] + log_jacobian_slope
    second = du * dy[0] ** 2 + u * dy[1] + dy[2] / dy[0] - log_jacobian_slope**2
    return [first, second]


def sinh_nodes(centre: Any, width: Any, reach: float, count: int) -> tuple[Any, Any]:
    """The nodes and weights of the trapezoid rule after the substitution z = centre + width·sinh(t), |t| ≤ reach.

    The nodes are dense near the centre and thin out exponentially, so they cover both a peak and long tails. `centre`
    and `width` may be numbers, arrays or graphs. The results have a new first axis of length `count`.
    """
    ndim = max(getattr(centre, "ndim", 0), getattr(width, "ndim", 0))
    t = np.linspace(-reach, reach, count).reshape((-1,) + (1,) * ndim)
    step = 2 * reach / (count - 1)
    return centre + width * np.sinh(t), width * np.cosh(t) * step
