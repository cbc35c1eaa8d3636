"""The base classes of the scoring rules.

A scoring rule is the loss of a forecast density q when the value y is observed. The classes differ in what they need to
know about q: a `DerivativeRule` needs the derivatives of log q at y, and a `RatioRule` needs the ratios of the
probabilities of counts near y. Neither needs the normalising constant of q, and such a rule is called *local*.

Every formula is written once, on PyTensor variables, and applied elementwise. The caller supplies the derivatives or
the ratios, either from the graph of a density or, for a posterior predictive density, from averages over posterior
draws.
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
    # Whether a true forecast's expected score is minus a measure of its information, as it is −E[(∂ log q/∂y)²] under
    # the Hyvärinen rule. weights="auto" divides each term of a score by that information, to remove the data's units.
    has_information = False
    reaches_ends = False  # whether it stays on the data's own scale, and so can score a value at a bound
    expects_outliers = False  # whether searches and sums should follow the bulk of the data, and not all of them

    def __init_subclass__(cls) -> None:
        # A subclass may change the formula, so it inherits neither `has_information` nor a fixed `name`. Otherwise its
        # terms could be weighted wrongly, and its results compared with those of its parent's rule.
        cls.has_information = vars(cls).get("has_information", False)
        if "name" not in vars(cls) and isinstance(cls.name, str):
            cls.name = Rule.name  # type: ignore[method-assign]

    @property
    def name(self) -> str:
        """The label kept on results. Only results with the same label are compared."""
        printable = int | float | str | tuple | list | np.generic | np.ndarray | Rule
        settings = ", ".join(f"{key}={value!r}" for key, value in vars(self).items() if isinstance(value, printable))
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

    is_local = True
    differentiates = True

    @abstractmethod
    def score(self, y: TensorVariable, u: TensorVariable, du: TensorVariable) -> TensorVariable:
        """The score of each value in y, given u and its derivative `du` there.

        If the data are scored on another scale, such as the log, then y, u and `du` all refer to that scale.
        """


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
        """The score of each count in y, given ``ratio[k]`` = q(y + k)/q(y) for each offset k.

        Where y + k lies outside the support, ``inside[k]`` is false and ``ratio[k]`` is 1.
        """

    def between(self, lower: "ArrayLike | TensorVariable", upper: "ArrayLike | TensorVariable") -> "RatioRule":
        """The rule to use on the integers from `lower` to `upper`. Only a rule that needs the bounds overrides this."""
        return self
