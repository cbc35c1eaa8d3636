"""The kinds of rule, told apart by what each needs to know about a forecast q at the outcome y.

Every formula is written once, on PyTensor variables, and applied elementwise. It serves both a symbolic
density and a predictive density whose local description was averaged over posterior draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable


class Rule:
    """A proper scoring rule. Scores are losses: lower is better."""

    is_local = False  # whether it does without the forecast's normalising constant
    differentiates = False  # whether it needs the forecast's derivatives
    integrates = False  # whether it needs the forecast at every outcome
    has_information = False  # whether its expected score is minus the information, which weights="auto" divides out
    reaches_ends = False  # whether it stays on the data's own scale, and so can score a value at a bound
    expects_outliers = False  # whether searches and sums should follow the bulk of the data, and not all of them

    def __init_subclass__(cls) -> None:
        # A changed formula must not pass for its parent's, when results are compared or terms are weighted.
        cls.has_information = vars(cls).get("has_information", False)
        if "name" not in vars(cls) and isinstance(cls.name, str):
            cls.name = Rule.name  # type: ignore[method-assign]

    @property
    def name(self) -> str:
        """The label kept on results. Only results with the same label are compared."""
        plain = int | float | str | tuple | list | np.generic | np.ndarray | Rule
        settings = ", ".join(f"{k}={v!r}" for k, v in vars(self).items() if isinstance(v, plain))
        return f"{type(self).__name__}({settings})"

    def __repr__(self) -> str:
        return self.name


class DerivativeRule(Rule, ABC):
    """A rule for continuous data that needs only u = ∂ log q/∂y and u′ = ∂² log q/∂y².

    Examples
    --------
    >>> class HalfHyvarinen(DerivativeRule):
    ...     def score(self, y, u, du):
    ...         return du + u**2 / 2
    """

    is_local = differentiates = True

    @abstractmethod
    def score(self, y: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        """The score of each coordinate, with all three arguments on the scale scored."""


class RatioRule(Rule, ABC):
    """A rule for counts that needs only q(y + k)/q(y) for each k in ``offsets``.

    Examples
    --------
    >>> import pytensor.tensor as pt
    >>> class SquareRoot(RatioRule):
    ...     offsets = (-1, 1)
    ...
    ...     def score(self, y, ratio, inside):
    ...         return sum(pt.where(inside[k], pt.sqrt(ratio[k]), 0) for k in self.offsets)
    """

    is_local = True
    offsets: tuple[int, ...]

    @abstractmethod
    def score(
        self, y: TensorVariable, ratio: Mapping[int, TensorVariable], inside: Mapping[int, TensorVariable]
    ) -> TensorVariable:
        """The score of each count. Where y + k leaves the support, ``inside[k]`` is false, ``ratio[k]`` 1."""

    def between(self, lower: "ArrayLike | TensorVariable", upper: "ArrayLike | TensorVariable") -> "RatioRule":
        """The rule for a support with these ends, which matter to few rules."""
        return self
