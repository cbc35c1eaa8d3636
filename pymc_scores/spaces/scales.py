"""The scale on which a continuous response is scored."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from pymc_scores.errors import ScoreError
from pymc_scores.graph.families import Space


class Unbounded(Transform):
    """Maps (lower, upper) onto the real line: the log of the distance to one bound, or a logit for two."""

    def __init__(self, lower: Any = -np.inf, upper: Any = np.inf) -> None:
        self.below, self.above = np.isfinite(lower), np.isfinite(upper)
        self.name = "logit" if (self.below & self.above).any() else "log"
        self.lower, self.upper = np.where(self.below, lower, 0.0), np.where(self.above, upper, 1.0)

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        rise, fall = lambda: pt.log(value - self.lower), lambda: pt.log(self.upper - value)
        return self._by_case(lambda: rise() - fall(), rise, lambda: -fall(), lambda: value)

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return self._by_case(
            lambda: self.lower + (self.upper - self.lower) * pt.sigmoid(value),
            lambda: self.lower + pt.exp(value),
            lambda: self.upper - pt.exp(-value),
            lambda: value,
        )

    def log_jac_det(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return self._by_case(
            lambda: np.log(np.abs(self.upper - self.lower)) - pt.softplus(value) - pt.softplus(-value),
            lambda: value,
            lambda: -value,
            lambda: pt.zeros_like(value),
        )

    def _by_case(self, *formulas: Any) -> TensorVariable:
        """Pick, for each element, the formula for two bounds, a lower, an upper, or none."""
        below, above = self.below, self.above
        cases = [below & above, below & ~above, ~below & above, ~below & ~above]
        (_, result), *others = [(case, formula()) for case, formula in zip(cases, formulas) if case.any()]
        for case, value in others:
            result = pt.where(case, value, result)
        return result


class SquareRoot(Transform):
    name = "sqrt"

    def forward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return pt.sqrt(value)

    def backward(self, value: TensorVariable, *inputs: Any) -> TensorVariable:
        return value**2


_BY_NAME = {"log": Unbounded(0.0), "logit": Unbounded(0.0, 1.0), "sqrt": SquareRoot()}


def named_transform(transform: Any, argument: str) -> Transform | None:
    """Read ``transform=`` or ``response=``. None is the identity."""
    if transform is None or isinstance(transform, Transform):
        return transform
    if isinstance(transform, str) and transform in _BY_NAME:
        return _BY_NAME[transform]
    raise ScoreError(f"{argument}={transform!r} is unknown. Use None, one of {list(_BY_NAME)} or a PyMC transform.")


def choose_transform(transform: Any, support: Space, name: str) -> Transform | None:
    """The map from the response to the scale scored. None is the identity."""
    automatic = isinstance(transform, str) and transform == "auto"
    if support.discrete:
        if not automatic and transform is not None:
            raise ScoreError(f"'{name}' is discrete, so it has no other scale. Leave transform at 'auto'.")
        return None
    if not automatic:
        return named_transform(transform, "transform")
    bounded = np.isfinite(support.lower).any() or np.isfinite(support.upper).any()
    return Unbounded(support.lower, support.upper) if bounded else None
