"""What every sample space says: its bounds, its members, and whether a local rule is proper on it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
from pytensor.graph.basic import Variable

from pymc_scores.errors import ScoreError
from pymc_scores.rules.choice import DataKind
from pymc_scores.spaces.scales import Bound, Unbounded

# Obstacles: what is wrong with a density, worded to follow the variable's name.
KINK = "has a kink in its density"
JUMP = "has a jump in its density"
ATOM = "has an atom (a value with a probability of its own) among continuous data"
MOVING = "has a support that moves with a parameter"
CONSTRAINED = "has coordinates that are tied by a constraint"
NO_CURVATURE = "has a density without a second derivative in PyMC"


@dataclass(frozen=True, eq=False)
class Space(ABC):
    """A sample space, whose bounds broadcast against the data."""

    kind: ClassVar[DataKind]
    discrete: ClassVar[bool] = False

    lower: Bound = -np.inf
    upper: Bound = np.inf
    obstacle: str | None = None
    declared: bool = field(default=True, kw_only=True)  # False if no table of distributions vouches for it
    # The graph and the value of each bound that was read from pm.Data, and so may change.
    sources: tuple[tuple[Variable, np.ndarray], ...] = field(default=(), kw_only=True)

    @property
    def binary(self) -> bool:
        return self.discrete and bool(np.all(np.subtract(self.upper, self.lower) <= 1))

    @property
    def has_lower_end(self) -> bool:
        return bool(np.isfinite(self.lower).all())

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.lower).any() or np.isfinite(self.upper).any())

    @property
    def scale(self) -> Unbounded:
        """The map onto the real line, along which densities are traced and integrated."""
        return Unbounded(self.lower, self.upper)

    def canonical[T](self, y: T) -> T:
        """The values, as an array or a graph, in the form that a density on this space expects."""
        return y

    @abstractmethod
    def contains(self, y: np.ndarray, ends: bool = False) -> np.ndarray:
        """Whether each value can be scored. A derivative rule puts the `ends` of an interval infinitely far away."""

    @abstractmethod
    def nudged(self, y: np.ndarray) -> np.ndarray:
        """Other members of the space, each near its y."""

    def __str__(self) -> str:
        return f"({np.min(self.lower):g}, {np.max(self.upper):g})"


def require_inside(
    name: str, y: np.ndarray, inside: np.ndarray, space: Space | str, rows: np.ndarray | None = None
) -> None:
    """Refuse the values that are not `inside`. `rows` gives the user's number for each row."""
    if inside.all():
        return
    outside = np.atleast_1d(~inside)
    first = np.argwhere(outside)[0][0]
    raise ScoreError(
        f"'{name}' has {outside.sum()} values outside its support, at an end of it, or outside the domain of its "
        f"transform; the first is {np.broadcast_to(y, outside.shape)[outside][0]:g}, in row "
        f"{first if rows is None else rows[first]}. The support is {space}. Correct the data, support= or transform=, "
        'or use a density that allows such values. If they are exact zeros, a hurdle model with rule="log" does.'
    )
