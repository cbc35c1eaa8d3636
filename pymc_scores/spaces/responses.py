"""Invert the function that a user passes as ``response=``.

Models can be compared only on a common response y. If one of them observes f(y), such as a Box–Cox transform of y, the
user passes f, and we need its inverse to get back to y. The inverse is found numerically. A function need not be
monotone everywhere (y² is not), so the real line is first cut into *stretches*: the intervals on which f only rises or
only falls. The inverse is then found by bisection on the stretch that holds the data.
"""

from collections.abc import Callable, Sequence
from copy import copy

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform
from pytensor.tensor import TensorVariable

from pymc_scores.backend.compiled import evaluate
from pymc_scores.backend.interpreter import NumPyFunction
from pymc_scores.errors import ScoreError
from pymc_scores.spaces.scales import ScaleLike, named_transform
from pymc_scores.validation import same_values

_SIZES = np.logspace(-30, 30, 2401)  # The function is first evaluated at these values and at their negatives.
NEAR_ZERO = 1e-12  # A stretch that ends this near to zero is taken to reach it.
BISECTIONS = 64  # This many halvings narrow a cell of the grid to the precision of a float.
# A pole shows as a fall between two nodes at which the function rises, or the reverse. A change that is less than this
# share of the function's value is put down to rounding instead.
ROUNDING = 1e-9
# The ends of the stretches are sought in this many passes. Each after the first adds nodes to the cells (the intervals
# between neighbouring nodes) in which the pass before it found an end.
PASSES = 6
NODES_PER_REFINEMENT = 200
MOST_REFINED_CELLS = 50  # This limits the work for a function with very many turns, such as a sine.


def named_response(response: ScaleLike) -> Transform | None:
    """The transform that ``response=`` stands for: a name, a PyMC transform or a function. None is the identity."""
    if callable(response) and not isinstance(response, Transform):
        return Monotone(response)
    return named_transform(response, "response")


class Monotone(Transform):
    """A user's function as a PyMC transform, with a numerical inverse on one stretch.

    The inverse, `backward`, works only on the copy that `fitted` returns. That copy has the `ends` of the stretch, and
    a `grid` of points along it.
    """

    name = "function"

    def __init__(self, function: Callable) -> None:
        self.function = function
        y = pt.dvector()
        try:
            value = pt.as_tensor(function(y))
            # This takes an array of y, and returns the function's values and slopes there.
            self.evaluate = NumPyFunction([y], [value, pt.grad(value.sum(), y)])
        except Exception as error:
            raise ScoreError(
                f"The function in response= could not be differentiated ({type(error).__name__}: {error}). Write it "
                "with arithmetic and pm.math, such as lambda y: (y**0.5 - 1) / 0.5."
            ) from error
        self.grid = np.empty(0)
        self.ends = (-np.inf, np.inf)

    def forward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        return self.function(value.ravel()).reshape(value.shape)

    def backward(self, value: TensorVariable, *inputs: TensorVariable) -> TensorVariable:
        """The y at which the function equals `value`, which must be a constant.

        A value that the function never takes goes to the nearer end of the stretch.
        """
        (wanted,) = evaluate([value])
        levels = self.evaluate(self.grid)[0]
        # Multiplying by this sign makes the function an increasing one.
        sign = 1 if levels[-1] > levels[0] else -1
        target = sign * wanted.ravel()
        # The running maximum removes any dips from rounding, since the search needs a sorted array.
        place = np.searchsorted(np.maximum.accumulate(sign * levels), target)
        low = self.grid[(place - 1).clip(0)]
        high = self.grid[place.clip(max=len(levels) - 1)]
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            is_too_low = sign * self.evaluate(middle)[0] < target
            low = np.where(is_too_low, middle, low)
            high = np.where(is_too_low, high, middle)
        found = np.select([target <= sign * levels[0], target >= sign * levels[-1]], self.ends, default=high)
        return pt.constant(found.reshape(wanted.shape))

    def fitted(self, name: str, observed: np.ndarray, responses: Sequence[np.ndarray]) -> "Monotone":
        """A copy of the transform whose inverse uses the stretch that holds the data.

        `observed` holds the values f(y) of the variable `name`. `responses` holds the data of the other models that
        observe y itself, if there are any. They settle which stretch is meant.
        """

        def gives_observed(y: np.ndarray) -> bool:
            return same_values(self.evaluate(y)[0], observed.ravel())

        responses = [y.ravel().astype(float) for y in responses if y.size == observed.size]
        matching = [y for y in responses if gives_observed(y)]
        if responses and not matching:
            raise ScoreError(f"'{name}' is not that function of the other models' data. Correct response=.")
        possible = []
        for stretch in self._stretches(matching):
            y = stretch.backward(pt.constant(observed.ravel())).data
            if gives_observed(y) and (not matching or same_values(y, matching[0])):
                possible.append(stretch)
        if not matching and len(possible) > 1:
            # Nothing shows which is meant, as for a square, so the response is taken to be positive.
            possible = [stretch for stretch in possible if stretch.ends == (0, np.inf)]
        if len(possible) != 1:
            raise ScoreError(
                f"The function in response= is not monotone on the data of '{name}', or does not take their values. "
                "Correct response=."
            )
        return possible[0]

    def _stretches(self, points: Sequence[np.ndarray]) -> list["Monotone"]:
        """A copy of the transform for each interval on which it is monotone. The `points` are added to the grid."""
        grid = np.concatenate([-_SIZES, _SIZES])
        new_nodes = list(points)
        for _ in range(PASSES):
            grid = np.unique(np.concatenate([grid, *new_nodes]))
            levels, slopes = self.evaluate(grid)
            if not (np.abs(slopes) > 0).any():
                return []
            directions = _directions(levels, slopes)
            # A stretch ends where the direction changes, and at a pole, where the function jumps against its slope.
            with np.errstate(invalid="ignore"):
                jumps_back = directions[1:] * np.diff(levels) < -ROUNDING * np.abs(levels[1:])
            breaks = np.flatnonzero((np.diff(directions) != 0) | jumps_back)
            # A cell that spans zero is narrow enough already.
            cells = [i for i in breaks[:MOST_REFINED_CELLS] if grid[i] * grid[i + 1] > 0]
            new_nodes = [np.linspace(grid[i], grid[i + 1], NODES_PER_REFINEMENT) for i in cells]

        stretches = []
        for nodes, own_directions in zip(np.split(grid, breaks + 1), np.split(directions, breaks + 1)):
            if own_directions[0] != 0 and len(nodes) > 1:
                stretch = copy(self)
                stretch.grid = nodes
                stretch.ends = (_true_end(nodes[0]), _true_end(nodes[-1]))
                stretches.append(stretch)
        return stretches


def _directions(levels: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """At each node of a grid: 1 if the function rises, −1 if it falls, and 0 if it is not defined."""
    # Where overflow or rounding leaves no slope, the next node that has one is used, or else the last that does.
    with_slope = np.flatnonzero(np.abs(slopes) > 0)
    following = np.searchsorted(with_slope, np.arange(len(slopes))).clip(max=len(with_slope) - 1)
    return np.where(np.isnan(levels), 0, np.sign(slopes)[with_slope[following]])


def _true_end(node: float) -> float:
    """The end of a stretch whose outermost node is this one. The grid itself reaches neither zero nor infinity."""
    if abs(node) <= NEAR_ZERO:
        return 0.0
    if abs(node) >= _SIZES[-1]:
        return np.sign(node) * np.inf
    return node
