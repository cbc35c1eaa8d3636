"""The base class of the sample spaces, which say what values an observed variable can take.

The space decides how a variable is scored: counts by ratios of probabilities, and continuous values by derivatives of
the log density, usually after a bounded interval has been mapped onto the real line. Such *local* rules are proper,
which means that they favour the true density, only if the density is smooth and its support is fixed. So a space also
records an *obstacle*: the feature of the density, if it has one, that breaks these conditions.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from pytensor.graph.basic import Variable

from pymc_scores.errors import ScoreError
from pymc_scores.rules.choice import DataKind
from pymc_scores.spaces.scales import Bound, Unbounded

# The possible obstacles. Each is worded to follow a variable's name in a message: "'y' has a kink in its density".
KINK = "has a kink in its density"
JUMP = "has a jump in its density"
ATOM = "has an atom (a value with a probability of its own) among continuous data"
MOVING = "has a support that moves with a parameter"
CONSTRAINED = "has coordinates that are tied by a constraint"
NO_CURVATURE = "has a density without a second derivative in PyMC"


@dataclass(frozen=True, eq=False)
class Space(ABC):
    """A sample space. Its `lower` and `upper` bounds are numbers, or arrays that broadcast against the data."""

    kind: ClassVar[DataKind]
    discrete: ClassVar[bool] = False

    lower: Bound = -np.inf
    upper: Bound = np.inf
    obstacle: str | None = None
    # Whether the space is known, from a PyMC distribution or from support=. If not, the density is one that the user
    # wrote by hand, and the bounds are a guess.
    declared: bool = field(default=True, kw_only=True)
    # For each bound that depends on a pm.Data, and so may change: its graph, and its value when it was read.
    sources: tuple[tuple[Variable, np.ndarray], ...] = field(default=(), kw_only=True)

    @property
    def binary(self) -> bool:
        """Whether the space holds no more than two values."""
        return self.discrete and bool(np.all(np.subtract(self.upper, self.lower) <= 1))

    @property
    def has_lower_end(self) -> bool:
        return bool(np.isfinite(self.lower).all())

    @property
    def bounded(self) -> bool:
        """Whether any lower or upper bound is finite."""
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    @property
    def scale(self) -> Unbounded:
        """The map from the space onto the real line, such as the log for positive values."""
        return Unbounded(self.lower, self.upper)

    def canonical[T](self, y: T) -> T:
        """The values y, an array or a graph, in their standard form: an angle, for example, between −π and π."""
        return y

    @abstractmethod
    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        """Whether each value lies in the space.

        The bounds of a continuous interval count only if `ends` is true, since `scale` maps them to infinity.
        """

    @abstractmethod
    def nudged(self, y: np.ndarray) -> np.ndarray:
        """Values in the space that differ slightly from y, for testing what a density depends on."""

    def __str__(self) -> str:
        return f"({np.min(self.lower):g}, {np.max(self.upper):g})"


def require_inside(
    name: str, y: np.ndarray, inside: np.ndarray, space: Space | str, rows: np.ndarray | None = None
) -> None:
    """Raise an error that names the first value of y for which `inside` is false, if there is one.

    If y holds only some rows of the user's data, `rows` gives their original row numbers for the message.
    """
    if inside.all():
        return
    outside = np.atleast_1d(~inside)
    first_value = np.broadcast_to(y, outside.shape)[outside][0]
    position = np.argwhere(outside)[0][0]
    row = position if rows is None else rows[position]
    raise ScoreError(
        f"'{name}' has {outside.sum()} values outside its support, at an end of it, or outside the domain of its "
        f"transform; the first is {first_value:g}, in row {row}. The support is {space}. Correct the data, support= "
        "or transform=, or use a density that allows such values. If they are exact zeros, a hurdle model with "
        'rule="log" does.'
    )
